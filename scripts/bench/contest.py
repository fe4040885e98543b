"""Run the engines in turn on the widths that share the peers' GGUF file."""

import json
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median

import belay
from cells import Cell, Prompts, Rates, Width
from commands import BenchError, note
from divergence import mean_kl
from model import Model
from peers import Driver, Peer, start
from report import BELAY, Result, Weights
from trial import Winners, search

# An engine's threads spin for a moment after a run.
REST_SECONDS = 0.1
# With pruning, a peer stops once it has trailed so far in each of so many rounds.
PRUNE_SHARE, PRUNE_ROUNDS = 0.85, 2


@dataclass(eq=False)
class Entrant:
    """An engine with some weights loaded, and its flags and rates in each cell."""

    name: str
    engine: belay.Server | Driver
    widths: list[Width]
    weights: Weights
    flags: dict[Cell, str] = field(default_factory=dict)
    rates: dict[Cell, list[float]] = field(default_factory=dict)

    def time(self, cell: Cell, prompts: Prompts, steps: int) -> Rates:
        time.sleep(REST_SECONDS)
        if isinstance(self.engine, Driver):
            return self.engine.time(prompts, steps, self.flags[cell])
        return self.engine.time(prompts, steps)


@dataclass
class Contest:
    """The engines stay loaded until the stack closes."""

    stack: ExitStack
    model: Model
    widths: list[Width]
    cells: list[Cell]
    threads: int
    entrants: list[Entrant] = field(default_factory=list)
    # For each width, the weights of every engine, even one that cannot enter.
    weights: dict[str, dict[str, Weights]] = field(default_factory=dict)

    def enter_belay(self, binary: Path) -> None:
        for width in self.widths:
            serving = belay.serve(binary, self.model, width, self.threads)
            server = self.stack.enter_context(serving)
            weights = Weights(server.resident_bytes, "in memory")
            self.entrants.append(Entrant(BELAY, server, [width], weights))
            self.weights[width.name] = {BELAY: weights}

    def enter(self, peer: Peer, winners: Winners, trials: bool) -> None:
        """Start a peer once for each of its files."""
        files: dict[Path, list[Width]] = {}
        for width in self.widths:
            try:
                if path := peer.weights(self.model, width):
                    files.setdefault(path, []).append(width)
            except BenchError as error:
                note(f"{peer.name}, {width.name}: {error}")
                self.weights[width.name][peer.name] = Weights(failure="No export")
        for path, widths in files.items():
            driver = self.stack.enter_context(start(peer, path, self.threads))
            weights = Weights(path.stat().st_size, "file")
            entrant = Entrant(peer.name, driver, widths, weights)
            keys = {
                cell: f"{peer.name}, {self.threads} threads, {widths[0].gguf}, {cell.name}"
                for cell in self.cells
            }
            if trials:
                self._try(peer, path, keys, winners)
            for cell, key in keys.items():
                choices = peer.choices(self.model, cell)
                entrant.flags[cell] = winners.flags(key, self.model.name, choices)
                # The peer loads now, so that it cannot do so beside another's run.
                driver.time([[0]], 1, entrant.flags[cell])
            self.entrants.append(entrant)
            for width in widths:
                self.weights[width.name][peer.name] = weights

    def _try(
        self, peer: Peer, path: Path, keys: dict[Cell, str], winners: Winners
    ) -> None:
        """Run the missing trials in their own process, which takes the losers with it."""
        cells = [c for c, key in keys.items() if not winners.has(key, self.model.name)]
        if not cells:
            return
        warm: set[tuple[Cell, str]] = set()
        with start(peer, path, self.threads) as driver:

            def rate(cell: Cell, flags: str) -> float:
                prompts = cell.short.prompts(self.model.config["vocab_size"])
                if (cell, flags) not in warm:  # A new shape's first run is slower.
                    warm.add((cell, flags))
                    driver.time(prompts, 1, flags)
                return cell.rate(driver.time(prompts, cell.short.steps, flags))

            for cell in cells:
                note(f"trial: {keys[cell]}")
                best = search(peer.choices(self.model, cell), partial(rate, cell))
                winners.put(keys[cell], self.model.name, best)

    def run_round(self, number: int, prune: bool) -> None:
        """Run every cell once. Even rounds reverse the engines, to cancel drift."""
        for cell in self.cells:
            workload = cell.short if self.model.large else cell.workload
            prompts = workload.prompts(self.model.config["vocab_size"])
            # The fastest peer so far runs next to Belay.
            order = sorted(
                (e for e in self.entrants if not (prune and self._trails(e, cell))),
                key=lambda e: (e.name != BELAY, -median(e.rates.get(cell, [0]))),
            )
            for entrant in order if number % 2 else reversed(order):
                rates = entrant.time(cell, prompts, workload.steps)
                entrant.rates.setdefault(cell, []).append(cell.rate(rates))
            latest = (
                f"{e.name} {e.widths[0].name} {e.rates[cell][-1]:.1f}" for e in order
            )
            note(f"round {number}, {cell.name}: {', '.join(latest)}")

    def _trails(self, entrant: Entrant, cell: Cell) -> bool:
        """Whether another peer, at all of this one's widths, has clearly led it."""
        rates = entrant.rates.get(cell, [])[:PRUNE_ROUNDS]
        if entrant.name == BELAY or len(rates) < PRUNE_ROUNDS:
            return False
        return any(
            all(a < PRUNE_SHARE * b for a, b in zip(rates, other.rates[cell]))
            for other in self.entrants
            if other.name != BELAY and set(entrant.widths) <= set(other.widths)
        )

    def measure_kl(self) -> None:
        """Score a text with the flags of the prefill cell, if that ran.

        A peer's figure is kept, but Belay's is measured each time, as Belay changes.
        """
        cell = next((cell for cell in self.cells if cell.name == "prefill"), None)
        if not cell or not self.model.trained:
            return
        reference, path = self.model.reference(), self.model.folder / "kl.json"
        known = json.loads(path.read_text()) if path.exists() else {}
        for entrant in self.entrants:
            if not isinstance(entrant.engine, Driver):
                entrant.weights.kl = mean_kl(reference, entrant.engine.score)
                continue
            flags = entrant.flags[cell]
            key = f"{entrant.name}, {entrant.widths[0].gguf}, {flags}"
            if key not in known:
                score = partial(entrant.engine.score, flags=flags)
                known[key] = mean_kl(reference, score)
                path.write_text(json.dumps(known, indent=2) + "\n")
            entrant.weights.kl = known[key]

    def results(self) -> list[Result]:
        results = []
        for width in self.widths:
            entrants = [e for e in self.entrants if width in e.widths]
            for cell in self.cells:
                flags = {e.name: e.flags[cell] for e in entrants if e.name != BELAY}
                rates = {e.name: e.rates[cell] for e in entrants}
                results.append(Result(cell.title, width.name, flags, rates))
        return results
