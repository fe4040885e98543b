"""What the peers' processes share: a JSON request on each line, and a reply to it."""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from typing import Any, Protocol

import numpy as np
from cells import WARM_UP_TOKENS, Prompts, Rates
from divergence import TOP, Scores


class Engine(Protocol):
    """A peer with its weights loaded and its flags set."""

    def time(self, prompts: Prompts, steps: int) -> tuple[float, float]:
        """Return the seconds of the prefill, and of that many greedy decode steps."""

    def logits(self, tokens: list[int]) -> Any:
        """Return an array with a row for each token."""


def likeliest(logits: Any) -> Scores:
    scores = []
    for row in logits[:-1]:
        row = row.astype(np.float64) - row.max()
        top = np.argpartition(row, -TOP)[-TOP:]
        logprobs = row[top] - np.log(np.exp(row).sum())
        scores.append(list(zip(top.tolist(), logprobs.tolist(), strict=True)))
    return scores


def serve(load: Callable[[str], Engine]) -> None:
    """Answer until the input ends. The engine of each set of flags stays loaded."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The engines print, too.

    @cache
    def warm(flags: str) -> Engine:
        engine = load(flags)
        engine.time([list(range(WARM_UP_TOKENS))], 1)
        return engine

    for line in sys.stdin:
        request = json.loads(line)
        flags = request["flags"]
        if "score" in request:
            warm.cache_clear()  # OpenVINO scores with a second copy of the weights.
            reply: object = likeliest(load(flags).logits(request["score"]))
        else:
            prompts, steps = request["prompts"], request["steps"]
            prefill, decode = warm(flags).time(prompts, steps)
            tokens = sum(map(len, prompts))
            reply = asdict(Rates(tokens / prefill, len(prompts) * steps / decode))
        print(json.dumps(reply), file=replies, flush=True)
