"""Write the tiny checkpoints in testdata/models, with what transformers computes.

Each folder has a config.json and an expected.json. One whose expected.json names a
base takes its other files from that folder. Package internal/fixture reads them.
testdata/rope.json holds rows of RoPE tables at the sizes of real models.
"""

import itertools
import json
import shutil
import tempfile
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

ROOT = Path(__file__).resolve().parent.parent / "testdata" / "models"
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS = SPECIAL_TOKENS.index("<|im_end|>")
CHAT_TEMPLATE = (
    "{% for turn in messages %}"
    "<|im_start|>{{ turn['role'] }}\n{{ turn['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHORT_PROMPTS = (5, 19, 67)
LONG_PROMPT = 2100
GREEDY_TOKENS = 12
LOGIT_STD = 1.25


@dataclass(frozen=True)
class Fixture:
    name: str
    config: dict[str, Any]
    dtype: str = "bfloat16"
    # 4 keeps config as it is written here; 5 has transformers spell it.
    spelling: int = 4
    sharded: bool = False
    # Stores the norms in float32 and the K projections in float16.
    mixed: bool = False
    long_prompt: bool = False
    base: str = ""

    def variant(self, name: str, spelling: int, **changes: Any) -> "Fixture":
        """Return a fixture with the same weights and other settings."""
        return replace(
            self,
            name=name,
            config=self.config | changes,
            spelling=spelling,
            long_prompt=False,
            base=self.name,
        )


def config(
    family: str, vocab: int, hidden: int, mlp: int, heads: tuple[int, int], **rest: Any
) -> dict[str, Any]:
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": 2,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "max_position_embeddings": 4096,
        "bos_token_id": None,
        "eos_token_id": EOS,
    } | rest


def accelerator_fixtures() -> list[Fixture]:
    """Return a fixture of each architecture, with a head size of 64 or 128."""
    tied = {"tie_word_embeddings": True, "rope_theta": 1e6}
    llama = config("Llama", 512, 64, 128, (4, 2), head_dim=64, rms_norm_eps=1e-5)
    mistral = config("Mistral", 320, 64, 96, (4, 2), head_dim=128, sliding_window=None)
    qwen2 = config("Qwen2", 320, 64, 96, (6, 2), head_dim=64, **tied)
    qwen2 |= {"sliding_window": 32, "use_sliding_window": False, "max_window_layers": 1}
    qwen3 = config("Qwen3", 320, 64, 96, (4, 2), **tied)
    return [
        Fixture("llama", llama | {"rope_theta": 1e4}, long_prompt=True),
        Fixture("mistral", mistral, "float16", 5, sharded=True, long_prompt=True),
        Fixture("qwen2", qwen2, long_prompt=True),
        Fixture("qwen3", qwen3, spelling=5, long_prompt=True),
    ]


def awkward_fixtures() -> list[Fixture]:
    """Return fixtures whose sizes fill no vector register."""
    odd = config("Llama", 301, 45, 77, (9, 3), head_dim=12)
    odd |= {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}
    small = config("Mistral", 263, 48, 50, (4, 2), tie_word_embeddings=True)
    mixed = config("Qwen3", 277, 37, 51, (4, 2), head_dim=10, attention_bias=True)
    return [
        Fixture("llama-odd", odd, "float32", 5, sharded=True),
        Fixture("mistral-head16", small | {"head_dim": 16, "sliding_window": 128}),
        Fixture("mistral-head12", small | {"head_dim": None}, "float16"),
        Fixture("qwen3-mixed", mixed, mixed=True),
    ]


def rope_fixtures(llama: Fixture, qwen2: Fixture) -> list[Fixture]:
    linear = {"type": "linear", "factor": 2.0}
    llama3 = {"rope_type": "llama3", "factor": 8.0}
    llama3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    llama3 |= {"original_max_position_embeddings": 64}
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    tuned = yarn | {"beta_fast": 16, "beta_slow": 2, "truncate": False}
    tuned |= {"mscale": 1.0, "mscale_all_dim": 0.5}
    explicit = yarn | {"factor": None, "attention_factor": 0.9}
    return [
        llama.variant("llama-linear", 4, rope_theta=25e4, rope_scaling=linear),
        llama.variant("llama-llama3", 4, rope_theta=5e5, rope_scaling=llama3),
        qwen2.variant("qwen2-yarn", 4, rope_scaling=yarn),
        qwen2.variant("qwen2-yarn-tuned", 5, rope_scaling=tuned),
        llama.variant("llama-yarn", 5, rope_scaling=explicit),
    ]


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    separators = None if indent else (",", ":")
    path.write_text(json.dumps(value, indent=indent, separators=separators) + "\n")


def parse_config(fixture: Fixture) -> Any:
    # A copy: transformers edits the RoPE settings in place.
    return AutoConfig.for_model(
        **json.loads(json.dumps(fixture.config)), dtype=fixture.dtype
    )


def write_config(fixture: Fixture, folder: Path) -> None:
    if fixture.spelling == 5:
        parse_config(fixture).save_pretrained(folder)
    else:
        write_json(
            folder / "config.json", fixture.config | {"torch_dtype": fixture.dtype}
        )


def random_parameter(name: str, shape: torch.Size) -> torch.Tensor:
    """Return values that all matter, but do not amplify bfloat16's rounding."""
    if "norm" in name:
        return 0.5 + torch.rand(shape)
    if name.endswith("bias"):
        return torch.randn(shape) * (0.6 if "q_proj" in name else 0.2)
    gain = LOGIT_STD if "embed" in name or "lm_head" in name else 1.0
    if "o_proj" in name or "down_proj" in name:
        gain = 0.7
    return torch.randn(shape) * gain * float(shape[1] ** -0.5)


def write_weights(fixture: Fixture, folder: Path) -> None:
    auto: Any = AutoModelForCausalLM
    model = auto.from_config(parse_config(fixture))
    for name, parameter in model.named_parameters():
        dtype = getattr(torch, fixture.dtype)
        if fixture.mixed and "norm" in name:
            dtype = torch.float32
        if fixture.mixed and "k_proj" in name:
            dtype = torch.float16
        values = random_parameter(name, parameter.shape)
        if name == "model.norm.weight":
            # Otherwise a tied head favours the token just read, for ever.
            values *= torch.randn(parameter.shape).sign()
        parameter.data = values.to(dtype)
    model.save_pretrained(folder, max_shard_size="200KB" if fixture.sharded else "1GB")


def write_tokenizer(vocab_size: int, folder: Path) -> None:
    """Write a byte-level BPE in which every id below vocab_size is a token."""
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    letters = "etaoinshrdlucmfw"
    pairs = itertools.product("Ġ" + letters, letters)
    merges = list(itertools.islice(pairs, vocab_size - len(tokens)))
    tokens += [a + b for a, b in merges]
    assert len(tokens) == vocab_size
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "add_bos_token": False,
        "bos_token": None,
        "eos_token": SPECIAL_TOKENS[EOS],
        "pad_token": SPECIAL_TOKENS[0],
        "chat_template": CHAT_TEMPLATE,
    }
    write_json(folder / "tokenizer_config.json", settings)
    write_json(folder / "generation_config.json", {"eos_token_id": EOS})


def logits_of(model: Any, tokens: list[int]) -> torch.Tensor:
    logits: torch.Tensor = model(torch.tensor([tokens]), use_cache=False).logits
    return logits[0].float()


def prompt_logprobs(logits: torch.Tensor, tokens: list[int]) -> torch.Tensor:
    return logits.log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]


def random_prompt(model: Any, length: int) -> dict[str, list[Any]]:
    """Return a prompt whose greedy continuation has no special token to end it."""
    first = len(SPECIAL_TOKENS)
    while True:
        tokens = torch.randint(first, model.config.vocab_size, (length,)).tolist()
        greedy: list[int] = []
        margins = []
        for _ in range(GREEDY_TOKENS):
            top = logits_of(model, tokens + greedy)[-1].topk(2)
            greedy.append(int(top.indices[0]))
            margins.append(round(float(top.values[0] - top.values[1]), 5))
        if min(greedy) >= first:
            return {"tokens": tokens, "greedy": greedy, "margins": margins}


def expected_values(fixture: Fixture, folder: Path) -> dict[str, Any]:
    """Compute on the files in folder, as transformers loads them."""
    exact = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    rough = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    lengths = SHORT_PROMPTS + ((LONG_PROMPT,) if fixture.long_prompt else ())
    prompts = [random_prompt(exact, length) for length in lengths]
    errors, spreads = [], []
    for prompt in prompts:
        tokens = prompt["tokens"]
        logits = logits_of(exact, tokens)
        logprobs = prompt_logprobs(logits, tokens)
        prompt["logprobs"] = [round(x, 5) for x in logprobs.tolist()]
        errors.append(prompt_logprobs(logits_of(rough, tokens), tokens) - logprobs)
        spreads.append(logits.std(-1))
    error = torch.cat(errors).abs()
    figures = {
        "logit_std": round(float(torch.cat(spreads).mean()), 3),
        "bf16_worst": round(float(error.max()), 4),
        "bf16_mean": round(float(error.mean()), 4),
    }
    print(fixture.name, figures)
    assert figures["logit_std"] > 1
    assert figures["bf16_worst"] <= 0.2 and figures["bf16_mean"] <= 0.02
    return {
        "base": fixture.base,
        "transformers": transformers.__version__,
        "dtype": fixture.dtype,
        "vocab_size": exact.config.vocab_size,
        "head_size": exact.model.layers[0].self_attn.head_dim,
        **figures,
        "prompts": prompts,
    }


def write_fixture(fixture: Fixture) -> None:
    torch.manual_seed(zlib.crc32(fixture.name.encode()))
    folder = ROOT / fixture.name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    if not fixture.base:
        write_weights(fixture, folder)
        write_tokenizer(fixture.config["vocab_size"], folder)
    write_config(fixture, folder)
    with tempfile.TemporaryDirectory() as whole:
        for name in (fixture.base or fixture.name, fixture.name):
            shutil.copytree(ROOT / name, whole, dirs_exist_ok=True)
        expected = expected_values(fixture, Path(whole))
    write_json(folder / "expected.json", expected, indent=None)


def rope_case(name: str, head_size: int, scaling: dict[str, Any]) -> dict[str, Any]:
    """Return a real model's RoPE settings, and its table's row at a late position."""
    settings = config("Llama", 512, 64, 64, (1, 1), head_dim=head_size)
    settings |= {"max_position_embeddings": 131072, "rope_parameters": scaling}
    rotary = LlamaRotaryEmbedding(parse_config(Fixture(name, settings)))
    position = 131071
    cos, sin = rotary(torch.zeros(1), torch.tensor([[position]]))
    row = torch.cat([cos[0, 0, : head_size // 2], sin[0, 0, : head_size // 2]])
    values = [round(x, 7) for x in row.tolist()]
    return {"name": name, "config": settings, "position": position, "row": values}


def write_rope_cases() -> None:
    llama3 = {"rope_type": "llama3", "rope_theta": 5e5}
    llama3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    llama3 |= {"original_max_position_embeddings": 8192}
    yarn = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0}
    yarn |= {"original_max_position_embeddings": 32768}
    cases = [
        rope_case("Qwen2.5", 128, {"rope_theta": 1e6}),
        rope_case("Qwen2.5 with yarn", 128, yarn),
        rope_case("Llama 3.1", 128, llama3 | {"factor": 8.0}),
        rope_case("Llama 3.2", 64, llama3 | {"factor": 32.0}),
        rope_case("linear", 96, {"rope_type": "linear", "factor": 3.0}),
    ]
    write_json(ROOT.parent / "rope.json", cases, indent=None)


def main() -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    logging: Any = transformers.logging
    logging.disable_progress_bar()
    bases = {f.name: f for f in accelerator_fixtures() + awkward_fixtures()}
    for fixture in [*bases.values(), *rope_fixtures(bases["llama"], bases["qwen2"])]:
        write_fixture(fixture)
    write_rope_cases()


if __name__ == "__main__":
    main()
