"""Time the embedding of 256 texts of mixed lengths, from strings to vectors."""

import base64
import json
import os
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

os.environ.update(OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1")

import belay
import numpy as np
import onnxruntime
import openvino
import torch
import turns
from commands import BenchError
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer
from tokenizers import Tokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
WORDS = Path(__file__).resolve().parents[2] / "testdata/perplexity.txt"
BATCH_SIZES = (1, 4, 16, 32)

Feed = dict[str, Any]
# A runtime turns batches of token ids into their hidden states.
Runtime = Callable[[list[Feed]], list[Any]]


def draw_texts() -> list[str]:
    """Lengths are log-uniform from 4 to 190 words: many queries, some passages."""
    rng, words = random.Random(0), WORDS.read_text().split()
    lengths = [round(4 * (190 / 4) ** rng.random()) for _ in range(256)]
    starts = [rng.randrange(len(words) - n) for n in lengths]
    return [" ".join(words[i : i + n]) for i, n in zip(starts, lengths, strict=True)]


def with_belay(server: belay.Server, texts: list[str]) -> Any:
    lines = server.post("/v1/embeddings", input=texts, encoding_format="base64")
    data = json.loads(b"".join(line for _, line in lines))["data"]
    return np.stack(
        [np.frombuffer(base64.b64decode(d["embedding"]), np.float32) for d in data]
    )


def with_runtime(
    run: Runtime, tokenizer: Tokenizer, size: int, texts: list[str]
) -> Any:
    """Batches are sorted by their tokens, so that they have the least padding."""
    rows = [e.ids for e in tokenizer.encode_batch_fast(texts)]
    order = sorted(range(len(rows)), key=lambda i: -len(rows[i]))
    batches = [order[i : i + size] for i in range(0, len(order), size)]
    feeds = []
    for batch in batches:
        ids = np.zeros((len(batch), len(rows[batch[0]])), np.int64)
        for row, i in enumerate(batch):
            ids[row, : len(rows[i])] = rows[i]
        mask = (ids != 0).astype(np.int64)
        feeds.append(
            {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        )
    vectors = np.empty((len(texts), 384), np.float32)
    for batch, feed, hidden in zip(batches, feeds, run(feeds), strict=True):
        mask = feed["attention_mask"].astype(np.float32)
        vectors[batch] = (mask[:, None, :] @ hidden)[:, 0]
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def onnx_runtimes(path: str, threads: int) -> Iterator[tuple[str, Runtime]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    yield "ONNX Runtime", lambda feeds: [session.run(None, f)[0] for f in feeds]


def openvino_runtimes(path: str, threads: int) -> Iterator[tuple[str, Runtime]]:
    def run(queue: Any, feeds: list[Feed]) -> list[Any]:
        results: dict[int, Any] = {}
        queue.set_callback(
            lambda request, i: results.update(
                {i: request.get_output_tensor(0).data.copy()}
            )
        )
        for i, feed in enumerate(feeds):
            queue.start_async(feed, i)
        queue.wait_all()
        return [results[i] for i in range(len(feeds))]

    for streams in (1, threads):
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": threads,
            "NUM_STREAMS": streams,
        }
        model = openvino.Core().compile_model(path, "CPU", settings)
        queue = openvino.AsyncInferQueue(model, 2 * streams)
        yield f"OpenVINO, {streams} streams", partial(run, queue)


def peers(texts: list[str], threads: int) -> dict[str, turns.Job]:
    """Return each peer in float32, with its best settings."""
    torch.set_num_threads(threads)
    model = SentenceTransformer(MODEL, device="cpu")
    best = turns.fastest(
        {
            f"sentence-transformers, batches of {n}": partial(
                model.encode, texts, batch_size=n
            )
            for n in BATCH_SIZES[2:]
        }
    )
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    path = hf_hub_download(ONNX_MODEL, "onnx/model.onnx")
    for runtimes in (onnx_runtimes, openvino_runtimes):
        best |= turns.fastest(
            {
                f"{name}, batches of {n}": partial(
                    with_runtime, run, tokenizer, n, texts
                )
                for name, run in runtimes(path, threads)
                for n in BATCH_SIZES
            }
        )
    return best


def main() -> None:
    args, texts = turns.parse_arguments(__doc__), draw_texts()
    others = peers(texts, args.threads)
    with ExitStack() as servers:
        own: dict[str, turns.Job] = {}
        for name, flags in (("default", []), ("float32", ["--dtype=float32"])):
            launched = belay.launch(args.belay, MODEL, args.threads, flags)
            server = servers.enter_context(launched)
            own[f"Belay, {name}"] = partial(with_belay, server, texts)
        want: Any = next(iter(others.values()))()
        for name, job in (own | others).items():
            if (error := np.abs(job() - want).max()) > 1e-3:
                raise BenchError(f"{name} is {error} from sentence-transformers")
        turns.compare(own, others, args.rounds)


if __name__ == "__main__":
    main()
