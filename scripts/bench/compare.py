"""Run Belay and its peers in turn, and report median ratios against the best peer."""

import argparse
import hashlib
import json
import os
import re
import time
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from statistics import median

from belay import Belay
from cells import CELLS, WIDTHS, Cell, Rates, Workload
from commands import BenchError, note, output
from huggingface_hub import snapshot_download
from peers import IkLlamaCpp, LlamaCpp, LlamaCppPython
from report import BELAY, Result, chart, markdown
from trial import Settings, Workshop, describe

# With --prune, a peer stops once it has trailed so far in each of so many rounds.
PRUNE_SHARE, PRUNE_ROUNDS = 0.85, 2


@dataclass
class Contest:
    """One cell at one width, with each peer's settings for it."""

    cell: Cell
    settings: dict[LlamaCpp, Settings]
    result: Result

    def peers(self) -> list[LlamaCpp]:
        """Return the peers with the fastest so far first, to run next to Belay."""
        rates = self.result.rates
        return sorted(self.settings, key=lambda p: -median(rates.get(p.name, [0])))

    def prune(self) -> None:
        rates = self.result.rates
        best = rates[self.result.best_peer]
        self.settings = {
            peer: settings
            for peer, settings in self.settings.items()
            if any(r >= PRUNE_SHARE * b for r, b in zip(rates[peer.name], best))
        }


def prepare(
    workshop: Workshop, peers: list[LlamaCpp], cells: list[Cell], width: str
) -> list[Contest]:
    contests = []
    # Cells with one workload start from the same settings, to share runs if they can.
    latest: dict[Workload, dict[LlamaCpp, Settings]] = {}
    for cell in cells:
        base = latest.get(cell.workload, {})
        settings = {
            p: workshop.best(p, WIDTHS[width], cell, base.get(p, {})) for p in peers
        }
        latest[cell.workload] = settings
        flags = {peer.name: describe(chosen) for peer, chosen in settings.items()}
        contests.append(Contest(cell, settings, Result(cell.title, width, flags)))
    return contests


def run_round(
    number: int, contests: list[Contest], belay: Belay, workshop: Workshop
) -> None:
    """Run every contest once. Even rounds reverse the engines, to cancel drift."""
    done: dict[tuple[str, Workload, str, str | None], Rates] = {}
    for contest in contests:
        cell, result = contest.cell, contest.result
        runs = [(BELAY, partial(belay.run, cell.workload, result.width))]
        for peer in contest.peers():
            run = partial(workshop.run, peer, cell.workload, contest.settings[peer])
            runs.append((peer.name, run))
        for engine, run in runs if number % 2 else reversed(runs):
            key = (engine, cell.workload, result.width, result.flags.get(engine))
            if key not in done:
                done[key] = run()
            result.rates.setdefault(engine, []).append(cell.rate(done[key]))
        latest = ", ".join(f"{e} {result.rates[e][-1]:.1f}" for e, _ in runs)
        note(f"round {number}, {cell.name}, {result.width}: {latest}")


def save(
    args: argparse.Namespace, results: list[Result], builds: dict[str, str]
) -> str:
    """Write the table, its data and the chart, and return the table."""
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    caption = (
        f"{Path(args.model).name}, {args.threads} threads of "
        f"{found[1] if found else os.uname().machine}."
    )
    cells = [
        asdict(r) | {"best_peer": r.best_peer, "ratio": median(r.ratios), "ratios": r.ratios}
        for r in results
    ]  # fmt: skip
    data = {"caption": caption, "builds": builds, "cells": cells}
    table = markdown(caption, results)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{args.out}.json").write_text(json.dumps(data, indent=2) + "\n")
    Path(f"{args.out}.md").write_text(table)
    Path(f"{args.out}.svg").write_text(chart(caption, results))
    return table


def open_workshop(args: argparse.Namespace) -> Workshop:
    checkpoint = Path(args.model)
    if not checkpoint.is_dir():
        patterns = ["*.json", "*.safetensors", "merges.txt", "tokenizer.model"]
        checkpoint = Path(snapshot_download(args.model, allow_patterns=patterns))
    # Other weights get another folder, and so never meet stale GGUF files.
    files = [f.resolve() for f in sorted(checkpoint.glob("*.safetensors"))]
    identity = repr([(str(f), f.stat().st_mtime_ns) for f in files]).encode()
    name = f"{Path(args.model).name}-{hashlib.sha256(identity).hexdigest()[:8]}"
    (args.cache / name).mkdir(parents=True, exist_ok=True)
    return Workshop(args.cache / name, checkpoint, args.converter)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, cells = parser.add_argument, [cell.name for cell in CELLS]
    add("model", help="a checkpoint's folder or hub name")
    add("--belay", type=Path, required=True, help="the belay program")
    add("--converter", type=Path, required=True, help="convert_hf_to_gguf.py")
    add("--ik-llama", type=Path, help="folder of ik_llama.cpp's programs")
    add("--llama", type=Path, help="folder of llama.cpp's programs")
    add("--llama-python", type=Path, help="a Python that has llama-cpp-python")
    add("--cells", nargs="+", choices=cells, default=cells)
    add("--widths", nargs="+", choices=WIDTHS, default=list(WIDTHS))
    add("--rounds", type=int, default=5)
    add("--threads", type=int, default=2)
    add("--prune", action="store_true", help="stop running peers that clearly trail")
    add("--cache", type=Path, required=True, help="folder for GGUF files and flags")
    add("--out", type=Path, required=True, help="gets .md, .json and .svg added")
    args = parser.parse_args()
    if not (args.ik_llama or args.llama or args.llama_python):
        parser.error("name a peer with --ik-llama, --llama or --llama-python")
    if min(args.rounds, args.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    return args


def compare(args: argparse.Namespace) -> None:
    kinds = (
        (IkLlamaCpp, "ik_llama.cpp", args.ik_llama),
        (LlamaCpp, "llama.cpp", args.llama),
        (LlamaCppPython, "llama-cpp-python", args.llama_python),
    )
    peers = [kind(name, path, args.threads) for kind, name, path in kinds if path]
    builds = {peer.name: peer.system_info() for peer in peers}
    builds[BELAY] = output(args.belay, "version").strip()
    workshop = open_workshop(args)
    belay = Belay(args.belay, workshop.checkpoint, args.threads)
    for width in args.widths:
        belay.run(Workload(1, 1, 1), width)  # A refusal should come before the trials.

    cells = [cell for cell in CELLS if cell.name in args.cells]
    contests = [c for w in args.widths for c in prepare(workshop, peers, cells, w)]
    for number in range(1, args.rounds + 1):
        start = time.monotonic()
        run_round(number, contests, belay, workshop)
        table = save(args, [contest.result for contest in contests], builds)
        note(f"round {number} took {time.monotonic() - start:.0f} s; see {args.out}.md")
        if args.prune and number == PRUNE_ROUNDS:
            for contest in contests:
                contest.prune()
    print(table, end="")


if __name__ == "__main__":
    try:
        compare(parse_arguments())
    except (BenchError, OSError) as error:
        raise SystemExit(f"compare.py: {error}") from None
