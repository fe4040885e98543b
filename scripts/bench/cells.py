"""What is measured, and the rates that every engine reports for it."""

from dataclasses import dataclass
from typing import Literal

# Each of Belay's forms of weights, and the peers' width that it is set against.
WIDTHS = {"16-bit": "16-bit", "int16": "16-bit", "int8": "int8"}
# Every run is a fresh process that first computes this many tokens, untimed.
WARM_UP_TOKENS = 16


@dataclass(frozen=True)
class Workload:
    """Streams that each prefill a prompt, and then take some decode steps."""

    streams: int
    prompt: int
    steps: int

    @property
    def context(self) -> int:
        """KV slots for all the streams, in the peers' units of 256."""
        return self.streams * ((self.prompt + self.steps) // 256 + 1) * 256


@dataclass(frozen=True)
class Rates:
    """Tokens a second, summed over the streams."""

    prefill: float
    decode: float


@dataclass(frozen=True)
class Cell:
    """One rate of one workload. The shorter trial chooses a peer's flags."""

    name: str
    title: str
    phase: Literal["prefill", "decode"]
    workload: Workload
    trial: Workload

    def rate(self, rates: Rates) -> float:
        return rates.prefill if self.phase == "prefill" else rates.decode


_LONG = Workload(1, 4096, 32), Workload(1, 1536, 32)
CELLS = (
    Cell("decode", "Decode, 1 stream", "decode", Workload(1, 16, 128), Workload(1, 16, 48)),
    Cell("batch", "Decode, 16 streams", "decode", Workload(16, 128, 64), Workload(16, 64, 8)),
    Cell("prefill", "Prefill, 512 tokens", "prefill", Workload(1, 512, 1), Workload(1, 512, 1)),
    Cell("long-prefill", "Prefill, 4,096 tokens", "prefill", *_LONG),
    Cell("long-decode", "Decode at 4,096 tokens", "decode", *_LONG),
)  # fmt: skip
