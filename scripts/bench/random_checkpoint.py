"""Write a checkpoint of Qwen2.5-0.5B's shape with random weights, for timing alone."""

import argparse
import json
import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

# The peers' converter takes only tokenizers that it knows, and pads a short one.
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB, HIDDEN, INTERMEDIATE, LAYERS, HEADS, KV_HEADS = 151936, 896, 4864, 24, 14, 2
# With a model_type, transformers would put Qwen's pre-tokenizer in its place.
CONFIG = {
    "architectures": ["Qwen2ForCausalLM"],
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def shapes() -> dict[str, tuple[int, ...]]:
    kv = HIDDEN // HEADS * KV_HEADS
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (HIDDEN,),
        "post_attention_layernorm.weight": (HIDDEN,),
        "self_attn.o_proj.weight": (HIDDEN, HIDDEN),
        "mlp.gate_proj.weight": (INTERMEDIATE, HIDDEN),
        "mlp.up_proj.weight": (INTERMEDIATE, HIDDEN),
        "mlp.down_proj.weight": (HIDDEN, INTERMEDIATE),
    }
    for name, outputs in (("q", HIDDEN), ("k", kv), ("v", kv)):
        layer[f"self_attn.{name}_proj.weight"] = (outputs, HIDDEN)
        layer[f"self_attn.{name}_proj.bias"] = (outputs,)
    return {
        "model.embed_tokens.weight": (VOCAB, HIDDEN),
        "model.norm.weight": (HIDDEN,),
    } | {f"model.layers.{i}.{n}": s for i in range(LAYERS) for n, s in layer.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER, name), folder / name)
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2) + "\n")

    torch.manual_seed(0)
    weights = {
        name: torch.empty(shape).normal_(float("norm" in name), 0.02).bfloat16()
        for name, shape in shapes().items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main()
