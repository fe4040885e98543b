"""Drive OpenVINO GenAI on token ids, with either of its kinds of attention."""

import sys
import time
from functools import cached_property
from itertools import count
from typing import Any

import driver
import numpy as np
import openvino as ov
import openvino_genai as genai
from cells import Prompts

BATCH_TOKENS = 4096
KV_CACHE_GB = 1


def greedy(steps: int) -> Any:
    return genai.GenerationConfig(max_new_tokens=1 + steps, ignore_eos=True)


class OpenVino:
    """The flags are paged or stateful, and then properties such as A=b."""

    def __init__(self, folder: str, threads: str, flags: str) -> None:
        attention, *properties = flags.split()
        self.folder, self.paged, self.ids = folder, attention == "paged", count()
        self.properties = dict(p.split("=") for p in properties)
        self.properties |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_MMAP": "NO"}

    @cached_property
    def pipeline(self) -> Any:
        if not self.paged:
            return genai.LLMPipeline(
                self.folder, "CPU", ATTENTION_BACKEND="SDPA", **self.properties
            )
        scheduler = genai.SchedulerConfig()
        scheduler.max_num_batched_tokens = BATCH_TOKENS
        scheduler.cache_size = KV_CACHE_GB
        return genai.ContinuousBatchingPipeline(
            self.folder, scheduler, "CPU", self.properties
        )

    def time(self, prompts: Prompts, steps: int) -> tuple[float, float]:
        return (self._paged if self.paged else self._stateful)(prompts, steps)

    def _paged(self, prompts: Prompts, steps: int) -> tuple[float, float]:
        handles = [
            self.pipeline.add_request(
                next(self.ids), ov.Tensor(np.array([prompt])), greedy(steps)
            )
            for prompt in prompts
        ]
        times = [time.perf_counter()]
        while self.pipeline.has_non_finished_requests():
            self.pipeline.step()
            times.append(time.perf_counter())
        lengths = {len(handle.read_all()[0].generated_ids) for handle in handles}
        if lengths != {1 + steps} or len(times) != 2 + steps:
            raise SystemExit(f"{lengths} tokens came in {len(times) - 1} steps")
        return times[1] - times[0], times[-1] - times[1]

    def _stateful(self, prompts: Prompts, steps: int) -> tuple[float, float]:
        result = self.pipeline.generate(ov.Tensor(np.array(prompts)), greedy(steps))
        if (lengths := set(map(len, result.tokens))) != {1 + steps}:
            raise SystemExit(f"{lengths} tokens came, not {1 + steps}")
        first = result.perf_metrics.get_ttft().mean / 1000
        return first, result.perf_metrics.get_generate_duration().mean / 1000 - first

    def logits(self, tokens: list[int]) -> Any:
        """Run the export in the runtime itself, as the pipelines give no logits."""
        path = f"{self.folder}/openvino_model.xml"
        model = ov.Core().compile_model(path, "CPU", self.properties)
        ids = np.array([tokens])
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(len(tokens))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        return model({i.any_name: inputs[i.any_name] for i in model.inputs})[0][0]


if __name__ == "__main__":
    folder, threads = sys.argv[1:]
    driver.serve(lambda flags: OpenVino(folder, threads, flags))
