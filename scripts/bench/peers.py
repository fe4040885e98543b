"""The engines to beat, and the settings of theirs that are worth a trial."""

import json
import platform
import re
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from cells import Cell, Rates, Workload
from commands import BenchError, output

MICRO_BATCHES = ("512", "128")
# Belay asks for huge pages. A peer gets them too, if it mallocs its weights.
HUGE_PAGES = ("env", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1")


@dataclass(frozen=True)
class LlamaCpp:
    """llama.cpp, whose path is the folder that holds llama-batched-bench."""

    name: str
    path: Path
    threads: int

    @cached_property
    def library(self) -> Path:
        program = self.path / "llama-batched-bench"
        found = re.search(r"libllama\.so\S* => (/\S+)", output("ldd", program))
        if not found:
            raise BenchError(
                f"{program} has no libllama.so to ask for its system_info; "
                "build it with shared libraries"
            )
        return Path(found[1])

    def system_info(self) -> str:
        """Return the build's instruction sets, which must make it a fair peer."""
        program = (
            "import ctypes, sys;"
            "library = ctypes.CDLL(sys.argv[1]);"
            "library.llama_print_system_info.restype = ctypes.c_char_p;"
            "print(library.llama_print_system_info().decode())"
        )
        info = output(sys.executable, "-c", program, self.library).strip()
        if platform.machine() == "x86_64" and "AVX2 = 1" not in info:
            raise BenchError(f"{self.name} was built without AVX2: {info}")
        return info

    @cached_property
    def usage(self) -> str:
        """The help text, which tells what flags a build of this age takes."""
        return self._bench("--help", check=False)

    def _bench(self, *args: object, check: bool = True) -> str:
        program = self.path.absolute() / "llama-batched-bench"
        with TemporaryDirectory() as folder:  # Some builds leave a log where they run.
            return output(*HUGE_PAGES, program, *args, check=check, cwd=Path(folder))

    def choices(self, cell: Cell) -> dict[str, tuple[str, ...]]:
        """Return each setting's alternative flags, the likeliest winner first."""
        attention = ("-fa on", "-fa off") if "on|off" in self.usage else ("", "-fa")
        choices: dict[str, tuple[str, ...]] = {"attention": attention}
        if cell.phase == "prefill":
            choices["micro-batch"] = tuple(f"-ub {n}" for n in MICRO_BATCHES)
        if cell.workload.streams > 1 and "-kvu" in self.usage:
            choices["cache"] = ("", "-kvu")
        return choices

    def run(self, gguf: Path, workload: Workload, flags: list[str]) -> Rates:
        """Time a workload in a fresh process."""
        text = self._bench(
            *("-m", gguf.absolute(), "--no-mmap", "-c", workload.context),
            *("-t", self.threads, "-tb", self.threads, "-npl", workload.streams),
            *("-npp", workload.prompt, "-ntg", workload.steps, *flags),
        )
        # The columns are PP, TG, B, N_KV, T_PP, S_PP, T_TG, S_TG, T and S.
        row = re.search(r"^\|((?: *[\d.]+ \|){10})", text, re.MULTILINE)
        if not row:
            raise BenchError(f"{self.name} printed no result for {workload}")
        columns = row[1].split("|")
        return Rates(float(columns[5]), float(columns[7]))


class IkLlamaCpp(LlamaCpp):
    """ik_llama.cpp, which can also repack weights and merge Q, K and V."""

    def choices(self, cell: Cell) -> dict[str, tuple[str, ...]]:
        return super().choices(cell) | {"repack": ("-rtr", ""), "merge": ("", "-mqkv")}


class LlamaCppPython(LlamaCpp):
    """llama-cpp-python, whose path is a Python that has the package."""

    DRIVER = Path(__file__).with_name("llama_cpp_driver.py")

    @cached_property
    def library(self) -> Path:
        program = "import llama_cpp; print(llama_cpp.llama_cpp._lib._name)"
        return Path(output(self.path, "-c", program).splitlines()[0])

    @cached_property
    def usage(self) -> str:
        return output(self.path, self.DRIVER, "--help")

    def run(self, gguf: Path, workload: Workload, flags: list[str]) -> Rates:
        text = output(
            *(*HUGE_PAGES, self.path, self.DRIVER, gguf, self.threads),
            *(workload.streams, workload.prompt, workload.steps, *flags),
        )
        return Rates(**json.loads(text.splitlines()[0]))
