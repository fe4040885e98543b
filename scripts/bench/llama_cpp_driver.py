"""Time llama-cpp-python as llama-batched-bench times llama.cpp, and print the rates."""

import argparse
import json
import random
import time
from collections.abc import Callable
from dataclasses import asdict

import llama_cpp
from cells import WARM_UP_TOKENS, Rates, Workload

BATCH_TOKENS = 2048
# Computes that many random tokens for each stream, from a position on.
Advance = Callable[[int, int], None]


def one_stream(args: argparse.Namespace, workload: Workload) -> Advance:
    """Use the Llama class."""
    llama = llama_cpp.Llama(
        args.gguf,
        n_ctx=workload.context,
        n_batch=BATCH_TOKENS,
        n_ubatch=args.ub,
        n_threads=args.threads,
        n_threads_batch=args.threads,
        flash_attn=args.fa == "on",
        use_mmap=False,
        verbose=False,
    )
    vocabulary = range(llama.n_vocab())

    def advance(position: int, count: int) -> None:
        if position == 0:
            llama.reset()
        llama.eval(random.choices(vocabulary, k=count))
        llama_cpp.llama_synchronize(llama.ctx)

    return advance


def many_streams(args: argparse.Namespace, workload: Workload) -> Advance:
    """Use the low-level API, as the Llama class holds only one sequence."""
    llama_cpp.llama_backend_init()
    loading = llama_cpp.llama_model_default_params()
    loading.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE  # Not mapped.
    model = llama_cpp.llama_model_load_from_file(args.gguf.encode(), loading)
    params = llama_cpp.llama_context_default_params()
    params.n_ctx, params.n_seq_max = workload.context, workload.streams
    params.n_batch, params.n_ubatch = workload.context, args.ub
    params.n_threads = params.n_threads_batch = args.threads
    params.flash_attn_type, params.kv_unified = int(args.fa == "on"), args.kvu
    context = model and llama_cpp.llama_init_from_model(model, params)
    if not context:
        raise SystemExit(f"cannot load {args.gguf}")
    vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
    batch = llama_cpp.llama_batch_init(workload.context, 0, 1)

    def advance(position: int, count: int) -> None:
        if position == 0:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        batch.n_tokens = workload.streams * count
        for i in range(batch.n_tokens):
            stream, offset = divmod(i, count)
            batch.token[i] = random.randrange(vocab_size)
            batch.pos[i], batch.logits[i] = position + offset, offset == count - 1
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, stream
        if status := llama_cpp.llama_decode(context, batch):
            raise SystemExit(f"llama_decode returned {status}")
        llama_cpp.llama_synchronize(context)

    return advance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf")
    for name in ("threads", "streams", "prompt", "steps"):
        parser.add_argument(name, type=int)
    parser.add_argument("-fa", choices=("on", "off"), default="on", metavar="on|off")
    parser.add_argument("-ub", type=int, default=512)
    parser.add_argument("-kvu", action="store_true")
    args = parser.parse_args()
    workload = Workload(args.streams, args.prompt, args.steps)

    advance = (one_stream if workload.streams == 1 else many_streams)(args, workload)
    advance(0, max(1, WARM_UP_TOKENS // workload.streams))
    start = time.perf_counter()
    advance(0, workload.prompt)
    prefilled = time.perf_counter()
    for step in range(workload.steps):
        advance(workload.prompt + step, 1)
    rates = Rates(
        workload.streams * workload.prompt / (prefilled - start),
        workload.streams * workload.steps / (time.perf_counter() - prefilled),
    )
    print(json.dumps(asdict(rates)))


if __name__ == "__main__":
    main()
