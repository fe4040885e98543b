"""Save a text's tokens, and the logprobs that transformers gives after each."""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = Path(__file__).parents[2] / "testdata" / "perplexity.txt"
TOKENS = 512

if __name__ == "__main__":
    checkpoint, target = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    tokens = tokenizer(TEXT.read_text())["input_ids"][:TOKENS]
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    with torch.inference_mode():
        logits = model(torch.tensor([tokens])).logits[0, :-1]
    logprobs = logits.double().log_softmax(-1).float().numpy()
    np.savez(target, tokens=tokens, logprobs=logprobs)
