"""Write the W8A8 checkpoints in testdata/modelslim, with what NumPy computes on them.

Each quantizes a fixture of testdata/models into ModelSlim's format, and takes its
config.json and tokenizer from there. ModelSlim itself is not run. Before it is
trusted, the forward pass must reproduce transformers on the unquantized fixture.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from safetensors.torch import load_file, save_file

TESTDATA = Path(__file__).resolve().parent.parent / "testdata"
STATIC, DYNAMIC, FLOAT = "W8A8", "W8A8_DYNAMIC", "FLOAT"

Array: TypeAlias = npt.NDArray[Any]
Tensors: TypeAlias = dict[str, Array]


@dataclass(frozen=True)
class Fixture:
    name: str
    base: str
    dtype: torch.dtype
    label_of: Callable[[str], str]
    # Shifts each layer's norms by a bias, which the layers that read them undo.
    norm_bias: bool = False
    # What older releases add to the files' names. Without it there are two shards.
    suffix: str = ""


def mixed_label(layer: str) -> str:
    if layer.endswith(("0.mlp.down_proj", "1.self_attn.k_proj")):
        return DYNAMIC
    return (
        FLOAT if layer.endswith(("1.mlp.down_proj", "0.self_attn.v_proj")) else STATIC
    )


FIXTURES = [
    Fixture("static", "llama", torch.float16, lambda _: STATIC, suffix="_w8a8"),
    Fixture("dynamic", "qwen2", torch.bfloat16, lambda _: DYNAMIC),
    Fixture("mixed", "qwen3", torch.bfloat16, mixed_label, norm_bias=True),
]


def to_int8(x: Array) -> Array:
    rounded: Array = np.clip(np.rint(x), -128, 127)
    return rounded


def log_softmax(x: Array) -> Array:
    x = x - x.max(-1, keepdims=True)
    result: Array = x - np.log(np.exp(x).sum(-1, keepdims=True))
    return result


class Model:
    """A decoder in float64. It notes the range of each linear layer's input.

    It rounds each operator's result to dtype, as a device must. Otherwise many inputs
    would fall on the other side of an int8 step than they do there.
    """

    def __init__(self, config: dict[str, Any], tensors: Tensors) -> None:
        self.config, self.tensors, self.dtype = config, tensors, torch.float64
        self.ranges: dict[str, tuple[float, float]] = {}

    def linear(self, layer: str, x: Array) -> Array:
        low, high = self.ranges.get(layer, (0.0, 0.0))
        self.ranges[layer] = min(low, x.min()), max(high, x.max())
        own = {
            name.removeprefix(layer + "."): value
            for name, value in self.tensors.items()
            if name.startswith(layer + ".")
        }
        weight = own["weight"].astype(np.float64).T
        y: Array
        if "deq_scale" in own:
            rounded = to_int8(x / own["input_scale"] + own["input_offset"])
            y = (rounded @ weight + own["quant_bias"]) * own["deq_scale"]
        elif "weight_scale" in own:
            scale = np.abs(x).max(-1, keepdims=True) / 127
            y = to_int8(x / scale) @ weight * scale * own["weight_scale"].T
            y += own.get("bias", 0)
        else:
            y = x @ weight + own.get("bias", 0)
        return rounded_to(self.dtype, y)

    def norm(self, layer: str, x: Array) -> Array:
        eps = self.config.get("rms_norm_eps", 1e-6)
        y = x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)
        y = rounded_to(self.dtype, y * self.tensors[layer + ".weight"])
        return rounded_to(self.dtype, y + self.tensors.get(layer + ".bias", 0))

    def heads(self, prefix: str, name: str, x: Array) -> Array:
        """Return q, k or v by head and token, repeated for each query head."""
        size = self.config["head_dim"]
        y = self.linear(f"{prefix}{name}_proj", x).reshape(len(x), -1, size)
        y = y.transpose(1, 0, 2)
        if f"{prefix}{name}_norm.weight" in self.tensors:
            y = self.norm(f"{prefix}{name}_norm", y)
        if name != "v":
            theta = self.config.get("rope_parameters", self.config)["rope_theta"]
            angles = np.outer(
                np.arange(len(x)), theta ** (-np.arange(0, size, 2) / size)
            )
            a, b = np.split(y, 2, -1)
            cos, sin = rounded_to(
                self.dtype, np.array([np.cos(angles), np.sin(angles)])
            )
            y = np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)
            y = rounded_to(self.dtype, y)
        return y.repeat(self.config["num_attention_heads"] // len(y), 0)

    def attend(self, prefix: str, x: Array) -> Array:
        q, k, v = (self.heads(prefix, name, x) for name in "qkv")
        scores = q @ k.transpose(0, 2, 1) / np.sqrt(q.shape[-1])
        weights = np.exp(log_softmax(np.where(np.tri(len(x)), scores, -np.inf)))
        attended = (weights @ v).transpose(1, 0, 2).reshape(len(x), -1)
        return self.linear(prefix + "o_proj", rounded_to(self.dtype, attended))

    def logprobs(self, tokens: list[int]) -> Array:
        """Score tokens[1:]."""
        embedding = self.tensors["model.embed_tokens.weight"]
        x = embedding[tokens]
        for i in range(self.config["num_hidden_layers"]):
            at = f"model.layers.{i}."
            x = x + self.attend(at + "self_attn.", self.norm(at + "input_layernorm", x))
            x = rounded_to(self.dtype, x)
            normed = self.norm(at + "post_attention_layernorm", x)
            gate = self.linear(at + "mlp.gate_proj", normed)
            gated = gate / (1 + np.exp(-gate)) * self.linear(at + "mlp.up_proj", normed)
            x = x + self.linear(at + "mlp.down_proj", rounded_to(self.dtype, gated))
            x = rounded_to(self.dtype, x)
        head = self.tensors.get("lm_head.weight", embedding)
        scores = log_softmax(
            rounded_to(self.dtype, self.norm("model.norm", x) @ head.T)
        )
        return scores[range(len(tokens) - 1), tokens[1:]]


def rounded_to(dtype: torch.dtype, x: Array) -> Array:
    return torch.from_numpy(x).to(dtype).double().numpy()


def add_norm_biases(fixture: Fixture, tensors: Tensors) -> None:
    rng = np.random.default_rng(1)
    readers = {
        "input_layernorm": [f"self_attn.{name}_proj" for name in "qkv"],
        "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
    }
    for name in sorted(n for n in tensors if n.endswith("layernorm.weight")):
        prefix, norm, _ = name.rsplit(".", 2)
        bias = rounded_to(fixture.dtype, rng.normal(0, 0.3, tensors[name].shape))
        tensors[f"{prefix}.{norm}.bias"] = bias
        for reader in readers[norm]:
            undone = -tensors[f"{prefix}.{reader}.weight"] @ bias
            tensors[f"{prefix}.{reader}.bias"] = rounded_to(fixture.dtype, undone)


def quantize(fixture: Fixture, model: Model, layer: str) -> Tensors:
    """Return the tensors that ModelSlim stores for a layer, besides its bias."""
    weight = model.tensors[layer + ".weight"]
    scale = np.abs(weight).max(1, keepdims=True).astype(np.float32) / np.float32(127)
    rounded = to_int8(weight.astype(np.float32) / scale)
    stored = {
        "weight": rounded.astype(np.int8),
        "weight_scale": scale,
        "weight_offset": np.zeros_like(scale),
    }
    if fixture.label_of(layer) == STATIC:
        low, high = model.ranges[layer]
        input_scale = rounded_to(fixture.dtype, np.array([(high - low) / 255]))
        offset = to_int8(-128 - low / input_scale)
        deq_scale = (input_scale * scale[:, 0]).astype(np.float32)
        if fixture.dtype == torch.float16:
            # For this type the matmul reads only a scale's top 19 bits.
            deq_scale = (deq_scale.view(np.uint32) >> 13 << 13).view(np.float32)
        bias = model.tensors.get(layer + ".bias", 0) / deq_scale
        stored |= {
            "input_scale": input_scale,
            "input_offset": offset.astype(np.int8 if fixture.suffix else np.float32),
            "deq_scale": deq_scale,
            "quant_bias": np.rint(bias - offset * rounded.sum(1)).astype(np.int32),
        }
    return {f"{layer}.{name}": value for name, value in stored.items()}


def as_stored(fixture: Fixture, name: str, value: Array) -> torch.Tensor:
    if name.endswith("deq_scale") and fixture.dtype == torch.float16:
        value = value.view(np.int32).astype(np.int64)
    tensor = torch.from_numpy(value)
    return tensor.to(fixture.dtype) if tensor.dtype == torch.float64 else tensor


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, separators=(",", ":")) + "\n")


def write_weights(fixture: Fixture, tensors: Tensors, folder: Path) -> None:
    files = {
        name: f"quant_model_weight{fixture.suffix}.safetensors"
        if fixture.suffix
        else f"quant_model_weights-0000{1 + i % 2}-of-00002.safetensors"
        for i, name in enumerate(sorted(tensors))
    }
    for file in set(files.values()):
        names = [name for name in files if files[name] == file]
        save_file({n: as_stored(fixture, n, tensors[n]) for n in names}, folder / file)
    if not fixture.suffix:
        index = folder / "quant_model_weights.safetensors.index.json"
        write_json(index, {"weight_map": files})


def write_fixture(fixture: Fixture) -> None:
    base, folder = (
        TESTDATA / "models" / fixture.base,
        TESTDATA / "modelslim" / fixture.name,
    )
    prompts = json.loads((base / "expected.json").read_text())["prompts"][:-1]
    stored = load_file(base / "model.safetensors")
    tensors = {n: t.to(fixture.dtype).double().numpy() for n, t in stored.items()}
    model = Model(json.loads((base / "config.json").read_text()), tensors)
    for prompt in prompts:
        assert (
            np.abs(model.logprobs(prompt["tokens"]) - prompt["logprobs"]).max() < 1e-3
        )

    model.dtype = fixture.dtype
    if fixture.norm_bias:
        add_norm_biases(fixture, tensors)
        model.ranges.clear()
        for prompt in prompts:
            model.logprobs(prompt["tokens"])
    labels = dict.fromkeys(tensors, FLOAT)
    for layer in model.ranges:
        if (label := fixture.label_of(layer)) != FLOAT:
            quantized = quantize(fixture, model, layer)
            tensors |= quantized
            labels |= dict.fromkeys(quantized, label)

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    write_weights(fixture, tensors, folder)
    scheme = STATIC if STATIC in labels.values() else DYNAMIC
    write_json(
        folder / f"quant_model_description{fixture.suffix}.json",
        {"version": "1.0.0", "model_quant_type": scheme, "kv_cache_type": None}
        | labels,
    )
    scored = [
        {
            "tokens": p["tokens"],
            "logprobs": model.logprobs(p["tokens"]).round(5).tolist(),
        }
        for p in prompts
    ]
    dtype = str(fixture.dtype).removeprefix("torch.")
    expected = {"base": fixture.base, "dtype": dtype, "prompts": scored}
    write_json(folder / "expected.json", expected)


if __name__ == "__main__":
    for each in FIXTURES:
        write_fixture(each)
