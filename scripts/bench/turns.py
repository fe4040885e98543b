"""Time several ways of doing one job, in turn."""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

Job = Callable[[], object]
# A peer's idle threads spin for a while, and would slow whoever comes next.
REST_SECONDS = 0.3


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--belay", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=2)
    return parser.parse_args()


def seconds(job: Job) -> float:
    time.sleep(REST_SECONDS)
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def fastest(jobs: Mapping[str, Job]) -> dict[str, Job]:
    """Return the one of a peer's settings that wins a trial."""
    name = min(jobs, key=lambda name: min(seconds(jobs[name]) for _ in range(2)))
    return {name: jobs[name]}


def compare(own: Mapping[str, Job], peers: Mapping[str, Job], rounds: int) -> None:
    """Print each one's median time, and its speed over the best peer of each round."""
    jobs = {**own, **peers}
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for i in range(rounds):
        for name in list(jobs)[:: -1 if i % 2 else 1]:
            times[name].append(seconds(jobs[name]))
    best = [min(times[name][i] for name in peers) for i in range(rounds)]
    print("| Engine | Seconds | Over the best peer | Range |\n|---|---|---|---|")
    for name, taken in times.items():
        ratios = [b / t for b, t in zip(best, taken, strict=True)]
        print(
            f"| {name} | {statistics.median(taken):.3f} "
            f"| {statistics.median(ratios):.2f}x "
            f"| {min(ratios):.2f} to {max(ratios):.2f} |"
        )
