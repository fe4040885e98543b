"""Convert the checkpoint for the peers, and find each one's fastest settings."""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from cells import Cell, Rates, Workload
from commands import BenchError, note, output
from peers import LlamaCpp

WEIGHT_TYPES = {"16-bit": ("f16", "bf16"), "int8": ("q8_0",)}
# A challenger must win by this much, or noise would choose.
MARGIN = 1.02
# A lead this large in the first pair of runs needs no second.
ROUT = 1.5

# A choice for each of a peer's settings, and a weight type under "weights".
Settings = dict[str, str]


def beats(pairs: Iterator[tuple[float, float]]) -> bool:
    """Whether a challenger's rate beats the incumbent's in two pairs out of three.

    The machine's speed drifts, so only runs that follow each other are compared.
    """
    wins = losses = 0
    while max(wins, losses) < 2:
        challenger, incumbent = next(pairs)
        won = challenger > incumbent * MARGIN
        rout = max(challenger, incumbent) >= ROUT * min(challenger, incumbent)
        if rout and not wins + losses:
            return won
        wins, losses = wins + won, losses + (not won)
    return wins > losses


def describe(settings: Settings) -> str:
    return " ".join(choice for choice in settings.values() if choice)


@dataclass
class Workshop:
    """A folder that keeps one checkpoint's GGUF files and the peers' best settings."""

    folder: Path
    checkpoint: Path
    converter: Path
    _trials: dict[tuple[object, ...], list[Rates]] = field(default_factory=dict)

    def gguf(self, weight_type: str) -> Path:
        path = self.folder / f"{weight_type}.gguf"
        if not path.exists():
            note(f"converting to {path}")
            partial = path.with_suffix(".partial")
            output(
                *(sys.executable, self.converter, self.checkpoint),
                *("--outtype", weight_type, "--outfile", partial),
            )
            partial.rename(path)
        return path

    def run(self, peer: LlamaCpp, workload: Workload, settings: Settings) -> Rates:
        weight_type, *flags = describe(settings).split()
        return peer.run(self.gguf(weight_type), workload, flags)

    def best(self, peer: LlamaCpp, width: str, cell: Cell, base: Settings) -> Settings:
        """Return the remembered settings, or search for them, starting from base."""
        path = self.folder / "flags.json"
        known: dict[str, Settings] = (
            json.loads(path.read_text()) if path.exists() else {}
        )
        built = int(peer.library.stat().st_mtime)
        key = f"{peer.name} built {built}, {peer.threads} threads, {width}, {cell.name}"
        if key not in known:
            known[key] = self._search(peer, width, cell, base)
            path.write_text(json.dumps(known, indent=2) + "\n")
        return known[key]

    def _search(
        self, peer: LlamaCpp, width: str, cell: Cell, base: Settings
    ) -> Settings:
        """Vary one setting at a time, and keep each change that helps."""
        choices = {"weights": WEIGHT_TYPES[width]} | peer.choices(cell)
        best = {name: options[0] for name, options in choices.items()} | base
        for name, options in choices.items():
            for option in [o for o in options if o != best[name]]:
                challenger = best | {name: option}
                if beats(self._pairs(peer, cell, challenger, best)):
                    best = challenger
        self.run(peer, cell.trial, best)  # It may have won among failures.
        return best

    def _pairs(
        self, peer: LlamaCpp, cell: Cell, *sides: Settings
    ) -> Iterator[tuple[float, float]]:
        """Yield the two sides' rates in the cell's trial, each first in turn."""
        names = [describe(side) for side in sides]
        for number in count():
            key = (peer.name, cell.trial, number, *names)
            if key not in self._trials:
                order = -1 if number % 2 else 1
                runs = [self._try(peer, cell, side) for side in sides[::order]]
                self._trials[key] = runs[::order]
            a, b = (cell.rate(rates) for rates in self._trials[key])
            note(
                f"trial, {cell.name}: {peer.name}: "
                f"{a:.1f} with {names[0]}, {b:.1f} with {names[1]}"
            )
            yield a, b

    def _try(self, peer: LlamaCpp, cell: Cell, settings: Settings) -> Rates:
        """Return the rates in the cell's trial, which are 0 if the peer fails there."""
        self.gguf(settings["weights"])  # The converter's failure is not the peer's.
        try:
            return self.run(peer, cell.trial, settings)
        except BenchError as error:
            note(str(error))
            return Rates(0, 0)
