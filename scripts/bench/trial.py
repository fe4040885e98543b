"""Convert the checkpoint for the peers, and find each one's fastest settings."""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

from cells import Cell, Rates, Workload
from commands import BenchError, note, output
from peers import LlamaCpp

WEIGHT_TYPES = {"16-bit": ("f16", "bf16"), "int8": ("q8_0",)}
# A challenger must win by this much, or noise would choose.
MARGIN = 1.02
# A setting counts at its fastest of so many runs, since noise only slows one.
RUNS = 2

# A choice for each of a peer's settings, and a weight type under "weights".
Settings = dict[str, str]


def describe(settings: Settings) -> str:
    return " ".join(choice for choice in settings.values() if choice)


@dataclass
class Workshop:
    """A folder that keeps one checkpoint's GGUF files and the peers' best settings."""

    folder: Path
    checkpoint: Path
    converter: Path
    _trials: dict[tuple[str, Workload, str], list[Rates]] = field(default_factory=dict)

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
        fastest = self._try(peer, cell, best)
        for name, options in choices.items():
            for option in options:
                challenger = best | {name: option}
                if (rate := self._try(peer, cell, challenger)) > fastest * MARGIN:
                    best, fastest = challenger, rate
        if not fastest:
            raise BenchError(f"{peer.name} cannot run {cell.name} with any flags")
        return best

    def _try(self, peer: LlamaCpp, cell: Cell, settings: Settings) -> float:
        """Return the rate in the cell's trial, or 0 if the peer fails there."""
        key = (peer.name, cell.trial, describe(settings))
        if key not in self._trials:
            self.gguf(settings["weights"])  # The converter's failure is not the peer's.
            try:
                runs = [self.run(peer, cell.trial, settings) for _ in range(RUNS)]
            except BenchError as error:
                note(str(error))
                runs = [Rates(0, 0)]
            self._trials[key] = runs
            rates = " ".join(f"{cell.rate(run):.1f}" for run in runs)
            note(f"trial, {cell.name}: {peer.name} {describe(settings)}: {rates}")
        return max(cell.rate(run) for run in self._trials[key])
