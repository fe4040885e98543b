"""Time SmolVLM's first token for one picture, from the file's bytes."""

import base64
import io
import json
import os
import uuid
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1")

import belay
import torch
import turns
from commands import BenchError
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# The checkpoint's own size cuts this picture into four tiles and an overview.
PICTURE = Path(__file__).resolve().parents[2] / "testdata/smolvlm/sign.png"
QUESTION = {"type": "text", "text": "What does the sign say?"}


def with_belay(server: belay.Server, picture: bytes) -> tuple[int, str]:
    """The salt keeps the prompt out of the prefix cache."""
    url = "data:image/png;base64," + base64.b64encode(picture).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, QUESTION]
    lines = server.post(
        "/v1/chat/completions",
        messages=[{"role": "user", "content": parts}],
        max_tokens=1,
        temperature=0,
        cache_salt=uuid.uuid4().hex,
    )
    reply = json.loads(b"".join(line for _, line in lines))
    return reply["usage"]["prompt_tokens"], reply["choices"][0]["message"]["content"]


def with_transformers(model: Any, processor: Any, picture: bytes) -> tuple[int, str]:
    messages = [{"role": "user", "content": [{"type": "image"}, QUESTION]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    image = Image.open(io.BytesIO(picture))
    inputs = processor(text=prompt, images=[image], return_tensors="pt")
    tokens = model.generate(**inputs, do_sample=False, max_new_tokens=1)[0]
    return len(tokens) - 1, processor.decode(tokens[-1:])


def main() -> None:
    args, picture = turns.parse_arguments(__doc__), PICTURE.read_bytes()
    torch.set_num_threads(args.threads)
    processor = AutoProcessor.from_pretrained(MODEL)
    # bfloat16 is faster only on a processor that has instructions for it.
    dtypes = ["float32", *["bfloat16"] * ("_bf16" in Path("/proc/cpuinfo").read_text())]
    peers: dict[str, turns.Job] = {
        f"transformers, {dtype}": partial(
            with_transformers,
            AutoModelForImageTextToText.from_pretrained(MODEL, dtype=dtype),
            processor,
            picture,
        )
        for dtype in dtypes
    }
    with ExitStack() as servers:
        own: dict[str, turns.Job] = {}
        for name, flags in (("default", []), ("float32", ["--dtype=float32"])):
            launched = belay.launch(args.belay, MODEL, args.threads, flags)
            server = servers.enter_context(launched)
            own[f"Belay, {name}"] = partial(with_belay, server, picture)
        answers = {name: job() for name, job in (own | peers).items()}
        if len(set(answers.values())) > 1:
            raise BenchError(f"the prompts' lengths or first tokens differ: {answers}")
        turns.compare(own, peers, args.rounds)


if __name__ == "__main__":
    main()
