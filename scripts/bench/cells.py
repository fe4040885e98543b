"""What is measured, and the rates that every engine reports for it."""

import random
from dataclasses import dataclass
from typing import Literal

# Each engine computes this many tokens, untimed, before it is first timed.
WARM_UP_TOKENS = 16
Prompts = list[list[int]]


@dataclass(frozen=True)
class Width:
    """One form of Belay's weights, and the peers' forms that it is set against."""

    name: str
    gguf: str
    openvino: str | None

    @property
    def same_file(self) -> bool:
        """Whether Belay serves the peers' GGUF file, and not the checkpoint."""
        return self.name == self.gguf


WIDTHS = (
    Width("default", "f16", "fp16"),
    Width("q4_0", "q4_0", None),
    Width("int4", "q4_0", "int4"),
    Width("q4_k_m", "q4_k_m", None),
    Width("int8", "q8_0", "int8"),
)


@dataclass(frozen=True)
class Workload:
    """Streams that each prefill a prompt, and then take some decode steps."""

    streams: int
    prompt: int
    steps: int

    def prompts(self, vocab_size: int) -> Prompts:
        """Return new random tokens, which cannot hit a prefix cache."""
        vocabulary = range(vocab_size)
        return [random.choices(vocabulary, k=self.prompt) for _ in range(self.streams)]


@dataclass(frozen=True)
class Rates:
    """Tokens a second, summed over the streams."""

    prefill: float
    decode: float


@dataclass(frozen=True)
class Cell:
    """One rate of one workload. Trials and large models run the short one."""

    name: str
    title: str
    phase: Literal["prefill", "decode"]
    workload: Workload
    short: Workload

    def rate(self, rates: Rates) -> float:
        return rates.prefill if self.phase == "prefill" else rates.decode


_LONG = Workload(1, 4096, 32), Workload(1, 4096, 16)
CELLS = (
    Cell("decode", "Decode, 1 stream", "decode", Workload(1, 16, 128), Workload(1, 16, 32)),
    Cell("batch", "Decode, 16 streams", "decode", Workload(16, 128, 32), Workload(16, 16, 12)),
    Cell("prefill", "Prefill, 512 tokens", "prefill", Workload(1, 512, 1), Workload(1, 512, 1)),
    Cell("long-prefill", "Prefill, 4,096 tokens", "prefill", *_LONG),
    Cell("long-decode", "Decode at 4,096 tokens", "decode", *_LONG),
)  # fmt: skip
