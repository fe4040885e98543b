"""Write testdata/smollm2.json: what transformers generates, greedily, in float32."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = Path(__file__).resolve().parent.parent / "testdata" / "smollm2.json"
PROMPTS = [
    "Hello, my name is",
    "The president of the United States is",
    "The capital of France is",
    "The future of AI is",
]
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
NUM_TOKENS = 64


def greedy(
    model: Any, prompt: list[int], stop: int | None = None
) -> tuple[list[int], list[float]]:
    """Return NUM_TOKENS tokens with their logprobs, or those up to and with stop."""
    tokens: list[int] = []
    logprobs: list[float] = []
    step, cache = prompt, None
    while len(tokens) < NUM_TOKENS and stop not in tokens:
        out = model(torch.tensor([step]), cache=cache, use_cache=True)
        scores = out.logits[0, -1].log_softmax(-1)
        tokens.append(int(scores.argmax()))
        logprobs.append(round(float(scores.max()), 6))
        step, cache = tokens[-1:], out.cache
    return tokens, logprobs


def main() -> None:
    torch.set_grad_enabled(False)
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def turn(prompt: list[int], tokens: list[int]) -> dict[str, Any]:
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        return {"prompt_token_ids": prompt, "token_ids": tokens, "text": text}

    cases = []
    for text in PROMPTS:
        prompt = tokenizer.encode(text)
        tokens, logprobs = greedy(model, prompt)
        cases.append({"prompt": text, **turn(prompt, tokens), "logprobs": logprobs})

    prompt = tokenizer.apply_chat_template(
        MESSAGES, add_generation_prompt=True, return_dict=False
    )
    tokens, _ = greedy(model, prompt, stop=tokenizer.eos_token_id)
    chat = {"messages": MESSAGES, **turn(prompt, tokens)}
    OUTPUT.write_text(json.dumps({"model": MODEL, "cases": cases, "chat": chat}) + "\n")


if __name__ == "__main__":
    main()
