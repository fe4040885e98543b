"""The engines to beat, and the settings of theirs that are worth a trial."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, Protocol

from cells import Cell, Prompts, Rates, Width
from commands import BenchError, last_line, output
from divergence import Scores
from model import HERE, Model

# Belay asks for huge pages. A peer gets them too, if it mallocs its weights.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# Each setting's alternative flags, the likeliest winner first.
Choices = dict[str, tuple[str, ...]]


class Peer(Protocol):
    name: str

    def build(self) -> str:
        """Describe the build, and refuse one that is no fair peer."""

    def weights(self, model: Model, width: Width) -> Path | None:
        """Return the peer's file for a width, if it has one."""

    def command(self, weights: Path, threads: int) -> list[object]:
        """Return the arguments of Python that start the peer's driver."""

    def choices(self, model: Model, cell: Cell) -> Choices: ...


@dataclass
class Driver:
    """A peer's process, which keeps its weights loaded and sleeps between runs."""

    name: str
    process: "subprocess.Popen[str]"
    log: IO[str]

    def time(self, prompts: Prompts, steps: int, flags: str) -> Rates:
        return Rates(**self._ask(prompts=prompts, steps=steps, flags=flags))

    def score(self, tokens: list[int], flags: str) -> Scores:
        return list(self._ask(score=tokens, flags=flags))

    def _ask(self, **request: object) -> Any:
        assert self.process.stdin and self.process.stdout
        print(json.dumps(request), file=self.process.stdin, flush=True)
        if reply := self.process.stdout.readline():
            return json.loads(reply)
        self.log.seek(0)
        cause = last_line(self.log.read())
        raise BenchError(
            f"{self.name}, given `{request['flags']}`, "
            f"ended with status {self.process.wait()}: {cause}"
        )


@contextmanager
def start(peer: Peer, weights: Path, threads: int) -> Iterator[Driver]:
    with (
        TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [sys.executable, *map(str, peer.command(weights, threads))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=os.environ | HUGE_PAGES,
        ) as process,
    ):
        try:
            yield Driver(peer.name, process, log)
        finally:
            process.kill()


class LlamaCppPython:
    name = "llama-cpp-python"

    def build(self) -> str:
        return self._system_info(
            "import llama_cpp as c; print(c.__version__, c.llama_print_system_info())"
        )

    def _system_info(self, program: str) -> str:
        info = output(sys.executable, "-c", program).strip()
        if platform.machine() == "x86_64" and "AVX2 = 1" not in info:
            raise BenchError(f"{self.name} was built without AVX2: {info}")
        return info

    def weights(self, model: Model, width: Width) -> Path:
        has_bf16 = "bf16" in Path("/proc/cpuinfo").read_text()
        return model.gguf("bf16" if has_bf16 and width.gguf == "f16" else width.gguf)

    def command(self, weights: Path, threads: int) -> list[object]:
        return [HERE / "llama_driver.py", weights, threads]

    def choices(self, model: Model, cell: Cell) -> Choices:
        choices = _llama_choices(cell)
        return choices | {"cache": ("-kvu", "")} if cell.short.streams > 1 else choices


class IkLlamaCpp(LlamaCppPython):
    name = "ik_llama.cpp"

    def __init__(self, source: Path, cache: Path) -> None:
        built = int((source / "build" / "src" / "libllama.so").stat().st_mtime)
        self.binding = cache / f"ik-binding-{built}"
        if not any(self.binding.glob("*.so")):
            output(sys.executable, HERE / "ik_binding.py", source, self.binding)

    def build(self) -> str:
        return self._system_info(
            f"import sys; sys.path.append({str(self.binding)!r});"
            "from ik_llama import ffi, lib;"
            "print(ffi.string(lib.llama_print_system_info()))"
        )

    def command(self, weights: Path, threads: int) -> list[object]:
        return [*super().command(weights, threads), self.binding]

    def choices(self, model: Model, cell: Cell) -> Choices:
        choices = _llama_choices(cell) | {"repack": ("-rtr", ""), "qkv": ("", "-mqkv")}
        if {"num_local_experts", "num_experts"} & model.config.keys():
            choices["experts"] = ("", "-muge")
        return choices


def _llama_choices(cell: Cell) -> Choices:
    choices: Choices = {"attention": ("-fa on", "-fa off")}
    if cell.phase == "prefill":
        choices["micro-batch"] = ("-ub 512", "-ub 128")
    return choices


class OpenVino:
    name = "OpenVINO GenAI"

    def build(self) -> str:
        return version("openvino-genai")

    def weights(self, model: Model, width: Width) -> Path | None:
        if not width.openvino:
            return None
        return model.openvino(width.openvino) / "openvino_model.bin"

    def command(self, weights: Path, threads: int) -> list[object]:
        return [HERE / "openvino_driver.py", weights.parent, threads]

    def choices(self, model: Model, cell: Cell) -> Choices:
        return {
            "attention": ("paged", "stateful"),
            "cache": ("KV_CACHE_PRECISION=f16", "KV_CACHE_PRECISION=u8"),
        }
