"""Run Belay and its peers in turn, and report median ratios against the best peer."""

import argparse
import json
import os
import re
import time
from contextlib import ExitStack
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from statistics import median

from cells import CELLS, WIDTHS, Width
from commands import BenchError, note, output
from contest import Contest
from model import Model
from peers import IkLlamaCpp, LlamaCppPython, OpenVino, Peer
from report import BELAY, chart, markdown
from trial import Winners

PEERS = ("ik", "llama", "openvino")
NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    cells, widths = [cell.name for cell in CELLS], [width.name for width in WIDTHS]
    add("model", help="a checkpoint's folder or hub name")
    add("--belay", type=Path, required=True, help="the belay program")
    add("--converter", type=Path, required=True, help="convert_hf_to_gguf.py")
    add("--ik-llama", type=Path, help="ik_llama.cpp's source, built in build/")
    add("--peers", nargs="+", choices=PEERS, default=PEERS)
    add("--cells", nargs="+", choices=cells, default=cells[:3])
    add("--widths", nargs="+", choices=widths, default=widths[:4])
    add("--rounds", type=int, default=5, help="0 only makes the files")
    add("--threads", type=int, default=2)
    add("--trials", action="store_true", help="search for the peers' best flags")
    add("--prune", action="store_true", help="stop running peers that clearly trail")
    add("--cache", type=Path, required=True, help="folder for the files and flags")
    add("--out", type=Path, required=True, help="gets .md, .json and .svg added")
    args = parser.parse_args()
    if "ik" in args.peers and not args.ik_llama:
        parser.error("give --ik-llama, or leave ik out of --peers")
    if args.rounds < 0 or args.threads < 1:
        parser.error("--rounds must be at least 0, and --threads at least 1")
    return args


def chosen_peers(args: argparse.Namespace) -> list[Peer]:
    peers: list[Peer] = []
    if "ik" in args.peers:
        peers.append(IkLlamaCpp(args.ik_llama, args.cache))
    if "llama" in args.peers:
        peers.append(LlamaCppPython())
    if "openvino" in args.peers:
        peers.append(OpenVino())
    return peers


def prepare(model: Model, peers: list[Peer], widths: list[Width]) -> None:
    """Make every file now, so that nothing is converted between the rounds."""
    if model.trained:
        model.reference()
    for width in widths:
        files = []
        for peer in peers:
            try:
                files.append(peer.weights(model, width))
            except BenchError as error:
                note(f"{peer.name}, {width.name}: {error}")
        if not any(files):
            raise BenchError(f"no peer has weights for the width {width.name}")


def save(
    args: argparse.Namespace, contests: list[Contest], builds: dict[str, str]
) -> str:
    """Write the table, its data and the chart, and return the table."""
    results = [result for contest in contests for result in contest.results()]
    weights = {w: row for contest in contests for w, row in contest.weights.items()}
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    caption = (
        f"{Path(args.model).name}, {args.threads} threads of "
        f"{found[1] if found else os.uname().machine}."
    )
    cells = [
        asdict(r) | {"best_peer": r.best_peer, "ratio": median(r.ratios), "ratios": r.ratios}
        for r in results
    ]  # fmt: skip
    data = {"caption": caption, "builds": builds, "weights": weights, "cells": cells}
    table = markdown(caption, results, weights)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(data, indent=2, default=asdict)
    Path(f"{args.out}.json").write_text(text + "\n")
    Path(f"{args.out}.md").write_text(table)
    Path(f"{args.out}.svg").write_text(chart(caption, results))
    return table


def compare(args: argparse.Namespace) -> None:
    os.environ.update(NO_TELEMETRY)
    model = Model.open(args.model, args.cache, args.converter)
    peers = chosen_peers(args)
    builds = {peer.name: peer.build() for peer in peers}
    builds[BELAY] = output(args.belay, "version").strip()
    widths = [width for width in WIDTHS if width.name in args.widths]
    cells = [cell for cell in CELLS if cell.name in args.cells]
    prepare(model, peers, widths)
    if not args.rounds:
        return

    contests = []
    for _, group in groupby(widths, lambda width: width.gguf):
        with ExitStack() as stack:
            contest = Contest(stack, model, list(group), cells, args.threads)
            contests.append(contest)
            contest.enter_belay(args.belay)
            for peer in peers:
                contest.enter(peer, Winners(args.cache / "flags.json"), args.trials)
            for number in range(1, args.rounds + 1):
                start = time.monotonic()
                contest.run_round(number, args.prune)
                save(args, contests, builds)
                note(f"round {number} took {time.monotonic() - start:.0f} s")
            contest.measure_kl()
            table = save(args, contests, builds)
    print(table, end="")


if __name__ == "__main__":
    try:
        compare(parse_arguments())
    except (BenchError, OSError) as error:
        raise SystemExit(f"compare.py: {error}") from None
