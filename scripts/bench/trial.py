"""Find each peer's fastest flags, and remember them."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

from commands import note
from peers import Choices

# A challenger must win by this much, or noise would choose.
MARGIN = 1.02
# A lead this large in the first pair of runs needs no second.
ROUT = 1.5

# A choice for each of a peer's settings.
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


def search(choices: Choices, rate: Callable[[str], float]) -> Settings:
    """Vary one setting at a time, and keep each change that helps."""

    def pairs(*sides: str) -> Iterator[tuple[float, float]]:
        for order in cycle((1, -1)):
            a, b = [rate(side) for side in sides[::order]][::order]
            note(f"  {a:.1f} with {sides[0]}, {b:.1f} with {sides[1]}")
            yield a, b

    best = {name: options[0] for name, options in choices.items()}
    for name, options in choices.items():
        for option in options[1:]:
            challenger = best | {name: option}
            if beats(pairs(describe(challenger), describe(best))):
                best = challenger
    return best


@dataclass(frozen=True)
class Winners:
    """The file of the trials' winners, by peer, weights and cell, and then by model."""

    path: Path

    def _read(self) -> dict[str, dict[str, Settings]]:
        return json.loads(self.path.read_text()) if self.path.exists() else {}

    def has(self, key: str, model: str) -> bool:
        return model in self._read().get(key, {})

    def put(self, key: str, model: str, settings: Settings) -> None:
        known = self._read()
        known.setdefault(key, {})[model] = settings
        self.path.write_text(json.dumps(known, indent=2) + "\n")

    def flags(self, key: str, model: str, choices: Choices) -> str:
        """Return the model's winners, or the first model's, or the likeliest ones.

        A micro-batch suits only the model that it won on, so it is never borrowed.
        """
        known = self._read().get(key, {})
        likeliest = {name: options[0] for name, options in choices.items()}
        first = next(iter(known.values()), {})
        borrowed = {name: flag for name, flag in first.items() if name != "micro-batch"}
        return describe(likeliest | known.get(model, borrowed))
