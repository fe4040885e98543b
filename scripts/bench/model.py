"""Make the files that the peers need of a checkpoint, once each."""

import hashlib
import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from commands import BenchError, note, output

HERE = Path(__file__).parent
# A checkpoint above this size runs the cells' short workloads.
LARGE_BYTES = 500e6
# The default group of 128 does not divide every model's rows.
OPENVINO_FLAGS = {"int4": ["--group-size-fallback", "adjust"]}


@dataclass(frozen=True)
class Model:
    """A checkpoint, and the folder that keeps its other forms."""

    name: str
    checkpoint: Path
    folder: Path
    converter: Path

    @classmethod
    def open(cls, name: str, cache: Path, converter: Path) -> "Model":
        checkpoint = Path(name)
        if not checkpoint.is_dir():
            from huggingface_hub import snapshot_download

            patterns = ["*.json", "*.safetensors", "merges.txt", "tokenizer.model"]
            checkpoint = Path(snapshot_download(name, allow_patterns=patterns))
        # Other weights get another folder, and so never meet stale files.
        files = [f.resolve() for f in sorted(checkpoint.glob("*.safetensors"))]
        identity = repr([(str(f), f.stat().st_mtime_ns) for f in files]).encode()
        name = Path(name).name
        folder = cache / f"{name}-{hashlib.sha256(identity).hexdigest()[:8]}"
        folder.mkdir(parents=True, exist_ok=True)
        return cls(name, checkpoint, folder, converter)

    @cached_property
    def config(self) -> dict[str, Any]:
        return dict(json.loads((self.checkpoint / "config.json").read_text()))

    @property
    def large(self) -> bool:
        files = self.checkpoint.glob("*.safetensors")
        return sum(file.stat().st_size for file in files) > LARGE_BYTES

    @property
    def trained(self) -> bool:
        return not self.config.get("random_weights")

    def gguf(self, kind: str) -> Path:
        """Return the file of a type such as q4_k_m, made by llama.cpp's own tools."""

        def convert(path: Path) -> None:
            flags = "--outtype", kind, "--outfile", path
            output(sys.executable, self.converter, self.checkpoint, *flags)

        def quantize(path: Path) -> None:
            output(sys.executable, HERE / "quantize.py", self.gguf("bf16"), path, kind)

        return self._make(f"{kind}.gguf", convert if kind == "bf16" else quantize)

    def openvino(self, kind: str) -> Path:
        """Return an export's folder. A failure is remembered, as it comes slowly."""

        def export(path: Path) -> None:
            output(
                *(sys.executable, "-m", "optimum.commands.optimum_cli", "export"),
                *("openvino", "--model", self.checkpoint, "--weight-format", kind),
                *("--task", "text-generation-with-past"),
                *(*OPENVINO_FLAGS.get(kind, []), path),
            )

        failure = self.folder / f"openvino-{kind}.failed"
        if failure.exists():
            raise BenchError(f"the export failed; {failure.name} says why")
        try:
            return self._make(f"openvino-{kind}", export)
        except BenchError as error:
            failure.write_text(f"{error}\n")
            raise

    def reference(self) -> Path:
        """Return the file of a text's tokens and their logprobs in float32."""

        def score(path: Path) -> None:
            output(sys.executable, HERE / "reference.py", self.checkpoint, path)

        return self._make("float32.npz", score)

    def _make(self, name: str, write: Callable[[Path], None]) -> Path:
        path, partial = self.folder / name, self.folder / f"partial-{name}"
        if not path.exists():
            note(f"making {path}")
            shutil.rmtree(partial, ignore_errors=True)
            write(partial)
            partial.rename(path)
        return path
