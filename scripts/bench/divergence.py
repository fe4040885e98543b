"""Measure how far an engine's predictions are from those in float32."""

import math
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

# Belay's API cannot list whole distributions, so every engine lists this many tokens.
TOP = 256
# For each token of a text but the last, the likeliest next ones and their logprobs.
Scores = list[list[tuple[int, float]]]
# Below this, a remainder is the rounding of float32 logprobs.
LEAST_REMAINDER = 1e-7


def kl(reference: list[float], engine: list[float]) -> float:
    """Return KL(reference || engine) over the listed tokens and one for the rest."""
    p, q = ([math.exp(x) for x in logprobs] for logprobs in (reference, engine))
    for side in p, q:
        side.append(max(1 - sum(side), LEAST_REMAINDER))
    # The last two terms sum to 0, except that they cancel errors of normalization.
    return sum(a * math.log(a / b) - a + b for a, b in zip(p, q, strict=True))


def mean_kl(reference: Path, score: Callable[[list[int]], Scores]) -> float:
    import numpy as np

    saved = np.load(reference)
    rows = zip(saved["logprobs"], score(saved["tokens"].tolist()), strict=True)
    return fmean(
        kl(exact[[token for token, _ in top]].tolist(), [x for _, x in top])
        for exact, top in rows
    )
