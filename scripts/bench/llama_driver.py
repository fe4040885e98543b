"""Drive llama-cpp-python or ik_llama.cpp through llama.h.

llama-batched-bench will not do: its tokens are all 0, so they share their experts.
"""

import argparse
import ctypes
import sys
import time
from functools import cache
from typing import Any

import driver
import numpy as np
from cells import Prompts

BATCH_TOKENS = 4096
FLAGS = argparse.ArgumentParser()
FLAGS.add_argument("-fa", choices=("on", "off"))
FLAGS.add_argument("-ub", type=int, default=512)
for switch in ("-kvu", "-rtr", "-mqkv", "-muge"):
    FLAGS.add_argument(switch, action="store_true")


class Mainline:
    """The calls in which the two libraries differ, as llama-cpp-python has them."""

    def __init__(self, gguf: str) -> None:
        import llama_cpp

        self.api = api = llama_cpp
        api.llama_backend_init()
        params = api.llama_model_default_params()
        params.load_mode = api.LLAMA_LOAD_MODE_NONE  # Not mapped, for huge pages.
        self._model = api.llama_model_load_from_file(gguf.encode(), params)

    def model(self, flags: argparse.Namespace) -> Any:
        return self._model

    def vocab_size(self, model: Any) -> Any:
        return self.api.llama_vocab_n_tokens(self.api.llama_model_get_vocab(model))

    def configure(self, params: Any, flags: argparse.Namespace) -> None:
        params.flash_attn_type, params.kv_unified = int(flags.fa == "on"), flags.kvu

    def clear(self, context: Any) -> None:
        self.api.llama_memory_clear(self.api.llama_get_memory(context), False)

    def logits(self, context: Any, count: int) -> Any:
        return np.ctypeslib.as_array(self.api.llama_get_logits(context), (count,))


class Ik:
    """The same calls in ik_llama.cpp, through the module that ik_binding.py builds."""

    def __init__(self, gguf: str, binding: str) -> None:
        sys.path.append(binding)
        from ik_llama import ffi, lib

        self.api, self._ffi, self._gguf = lib, ffi, gguf
        self._load = cache(self._read)
        lib.llama_backend_init()

    def _read(self, repack: bool, merge_qkv: bool, merge_experts: bool) -> Any:
        params = self.api.llama_model_default_params()
        params.use_mmap, params.repack_tensors = False, repack
        params.merge_qkv, params.merge_up_gate_exps = merge_qkv, merge_experts
        return self.api.llama_model_load_from_file(self._gguf.encode(), params)

    def model(self, flags: argparse.Namespace) -> Any:
        return self._load(flags.rtr, flags.mqkv, flags.muge)

    def vocab_size(self, model: Any) -> Any:
        return self.api.llama_n_vocab(model)

    def configure(self, params: Any, flags: argparse.Namespace) -> None:
        params.flash_attn = flags.fa == "on"

    def clear(self, context: Any) -> None:
        self.api.llama_kv_cache_clear(context)

    def logits(self, context: Any, count: int) -> Any:
        size = count * ctypes.sizeof(ctypes.c_float)
        floats = self._ffi.buffer(self.api.llama_get_logits(context), size)
        return np.frombuffer(floats, np.float32)


class Llama:
    def __init__(self, library: Mainline | Ik, threads: int, flags: str) -> None:
        self.library, self.api, self.threads = library, library.api, threads
        self.flags = FLAGS.parse_args(flags.split())
        self.model = library.model(self.flags)
        if not self.model:
            raise SystemExit("the model did not load")
        self.vocab_size = library.vocab_size(self.model)
        self.batch = self.api.llama_batch_init(BATCH_TOKENS, 0, 1)
        self._context = cache(self._new_context)

    def _new_context(self, streams: int, blocks: int) -> Any:
        params = self.api.llama_context_default_params()
        params.n_ctx, params.n_seq_max = streams * blocks * 256, streams
        params.n_batch, params.n_ubatch = BATCH_TOKENS, self.flags.ub
        params.n_threads = params.n_threads_batch = self.threads
        self.library.configure(params, self.flags)
        context = self.api.llama_init_from_model(self.model, params)
        if not context:
            raise SystemExit("no context could be made")
        return context

    def _empty_context(self, streams: int, length: int) -> Any:
        context = self._context(streams, length // 256 + 1)
        self.library.clear(context)
        return context

    def _decode(self, context: Any, streams: Prompts, position: int, keep: int) -> Any:
        """Compute the streams' next tokens, and return the logits of each one's last."""
        batch, length = self.batch, len(streams[0])
        batch.n_tokens = len(streams) * length
        for i in range(batch.n_tokens):
            stream, offset = divmod(i, length)
            batch.token[i], batch.pos[i] = streams[stream][offset], position + offset
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, stream
            batch.logits[i] = offset >= length - keep
        if status := self.api.llama_decode(context, batch):
            raise SystemExit(f"llama_decode returned {status}")
        count = len(streams) * keep * self.vocab_size
        return self.library.logits(context, count).reshape(-1, self.vocab_size)

    def time(self, prompts: Prompts, steps: int) -> tuple[float, float]:
        length = len(prompts[0])
        context = self._empty_context(len(prompts), length + steps)
        start = time.perf_counter()
        logits = self._decode(context, prompts, 0, 1)
        prefilled = time.perf_counter()
        for step in range(steps):
            tokens = logits.argmax(1, keepdims=True).tolist()
            logits = self._decode(context, tokens, length + step, 1)
        return prefilled - start, time.perf_counter() - prefilled

    def logits(self, tokens: list[int]) -> Any:
        context = self._empty_context(1, len(tokens))
        return self._decode(context, [tokens], 0, len(tokens))


if __name__ == "__main__":
    gguf, threads, *binding = sys.argv[1:]
    library = Ik(gguf, *binding) if binding else Mainline(gguf)
    driver.serve(lambda flags: Llama(library, int(threads), flags))
