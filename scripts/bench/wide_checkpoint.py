"""Write two layers of Qwen3-8B's width with random weights, for timing alone."""

import argparse
import json
from pathlib import Path

import sentencepiece
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

# The head is 8% of the weights that a step reads, as it is in the whole model.
VOCAB, LAYERS = 8192, 2
HIDDEN, INTERMEDIATE, HEADS, KV_HEADS, HEAD = 4096, 12288, 32, 8, 128
TEXT = Path(__file__).parents[2] / "testdata" / "perplexity.txt"
CONFIG = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "random_weights": True,
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def shapes() -> dict[str, tuple[int, ...]]:
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
        "self_attn.q_norm": (HEAD,),
        "self_attn.k_norm": (HEAD,),
        "self_attn.q_proj": (HEADS * HEAD, HIDDEN),
        "self_attn.k_proj": (KV_HEADS * HEAD, HIDDEN),
        "self_attn.v_proj": (KV_HEADS * HEAD, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HEADS * HEAD),
        "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
        "mlp.up_proj": (INTERMEDIATE, HIDDEN),
        "mlp.down_proj": (HIDDEN, INTERMEDIATE),
    }
    return {
        "model.embed_tokens": (VOCAB, HIDDEN),
        "model.norm": (HIDDEN,),
        "lm_head": (VOCAB, HIDDEN),
    } | {f"model.layers.{i}.{n}": s for i in range(LAYERS) for n, s in layer.items()}


def write_tokenizer(folder: Path) -> None:
    """Write one in both forms, as the converter takes no BPE that it does not know."""
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            input=TEXT,
            model_writer=file,
            model_type="char",
            byte_fallback=True,
            minloglevel=2,
        )
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    vocabulary = {
        pieces.id_to_piece(i) if i < len(pieces) else f"[PAD{i}]": i
        for i in range(VOCAB)
    }
    bpe = models.BPE(vocabulary, [], byte_fallback=True)
    Tokenizer(bpe).save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(CONFIG, indent=2) + "\n")

    torch.manual_seed(0)
    weights = {
        f"{name}.weight": torch.empty(shape).normal_("norm" in name, 0.02).bfloat16()
        for name, shape in shapes().items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main()
