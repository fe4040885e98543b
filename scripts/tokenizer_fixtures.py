"""Write the tokenizer's test fixtures, with Hugging Face tokenizers as the oracle.

    python scripts/tokenizer_fixtures.py

Trains a small tokenizer in the pipeline of each supported model family, and records how it and
the real SmolLM2 tokenizer encode and decode 2,000 awkward texts. The output is deterministic.
"""

import gzip
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers
from tokenizers import pre_tokenizers as pre
from tokenizers import processors as post
from tokenizers.trainers import BpeTrainer

TESTDATA = Path(__file__).resolve().parents[1] / "host/internal/tokenizer/testdata"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEED = 2000
TEXTS = 2000
VOCAB_SIZE = 1000
ID_SEQUENCES = 120

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_PATTERN = LLAMA3_PATTERN.replace(r"\p{N}{1,3}", r"\p{N}")
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN_PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# Each string lists fragments, parted by a slash with a space on each side.
FRAGMENTS = [
    group.split(" / ")
    for group in (
        "the / tea / kettle / Hello / world / is / of / and / I / a / HTTPServer / camelCase",
        "  /    /      / \t / \n / \n\n / \r\n / \r /  \n  / \t\t / \r\n\r\n / \x0b / \x0c",
        "\xa0 / \x85 / \u2003 / \u2028 / \u3000 / \u200b / \ufeff / \u180e / \u202f / \xad",
        "\0 / \x01 / \x04 / \x1b[0m / \x1c / \x1f / \x7f / \ufffd / \uffff / \U0010ffff / \ue000",
        "it's / DON'T / we'Re / I'll / 'd / 've / 'M / o'clock / ' / it\u2019s / '\u017fa / ''s",
        "0 / 7 / 42 / 123 / 2024 / 1234567 / 3.14 / 1,000 / x2 / \xbd / \xb2 / ٣٤ / Ⅷ / \uff15",
        '. / , / ! / ?! / ... / ( / )) / {} / -> / // / \\ / " / _ / # / $ / a/b / :\n / === / €',
        "茶 / 你好 / 世界 / 。 / こんにちは / カタカナ / ｶﾞ / 한국어 / 𠮷 / ไทย / हिन्दी",
        "🍵 / 😀 / 👍🏽 / 👩\u200d👩\u200d👧 / 🇳🇴 / ❤\ufe0f / 1\ufe0f\u20e3 / \u200d",
        (
            "caf\xe9 / cafe\u0301 / \u0301 / a\u0323\u0307 / a\u0307\u0323 / \u212b / \u0344 / \u0958"
            " / \u1112\u1161\u11ab / \ud558\u11ab / \u0f73 / \u0b47\u0b3e / e\u034f\u0301 / \uf900"
            " / \U00010041\u0301 / \U0001d15e"
        ),
        "שלום / مرحبا / \u202e / \u200f / Привет / λόγος / İ / Straße / ǅ / ﬁ",
        "▁ / ▁▁ / Ġ / Ċ / <0x41> / <0x0A> / <| / |> / <|im_end / </ / <s",
    )
]
ADDED_SPELLINGS = [
    *("<s>", "</s>", "<unk>", "[INST]", "<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    *("<|begin_of_text|>", "<|eot_id|>", "<think>", "</think>", "<pad>"),
    *("<left>", "<right>", "<both>", "<both>!", "solo", "<\xe9>", "<e\u0301>"),
]
MARKS = "\u0301\u0323\u0308\u0327\u0345\u05b0"


def fragment(rng: random.Random) -> str:
    return rng.choice(rng.choice(FRAGMENTS))


def awkward_text(rng: random.Random) -> str:
    parts = []
    for _ in range(rng.randint(1, 6)):
        kind = rng.random()
        if kind < 0.12:
            parts.append(rng.choice(ADDED_SPELLINGS))
        elif kind < 0.13:
            parts.append(fragment(rng) * rng.randint(2, 40))
        elif kind < 0.132:
            parts.append("o" + "".join(rng.choices(MARKS, k=rng.randint(29, 40))))
        else:
            parts.append(fragment(rng))
        if rng.random() < 0.3:
            parts.append(" ")
    return "".join(parts)


def awkward_texts() -> list[str]:
    rng = random.Random(SEED)
    fixed = ["", "", " ", " ", "a" * 3000, "tea" * 700, " " * 1000, "9" * 500]
    fixed += ["e" + "\u0301" * 100, "\n" * 300 + "x", "茶" * 400]
    return fixed + [awkward_text(rng) for _ in range(TEXTS - len(fixed))]


def train(
    tokenizer: Tokenizer, special: list[str], size: int = VOCAB_SIZE, **options: Any
) -> Tokenizer:
    rng = random.Random(SEED + 1)
    corpus = [
        "".join(fragment(rng) + rng.choice(["", "", " "]) for _ in range(3))
        for _ in range(6000)
    ]
    # Without the near misses, no merge can lead to a special or a byte token.
    corpus = [text.replace("<", "") for text in corpus]
    trainer = BpeTrainer(
        vocab_size=size, special_tokens=special, show_progress=False, **options
    )
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer


def edit(tokenizer: Tokenizer, change: Callable[[Any], None]) -> Tokenizer:
    spec = json.loads(tokenizer.to_str())
    change(spec)
    return Tokenizer.from_str(json.dumps(spec))


def byte_level(
    splitter: Any,
    special: list[str],
    missing: str = "",
    normalizer: Any = None,
    ignore_merges: bool = False,
) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = splitter
    tokenizer.decoder = decoders.ByteLevel()
    train(tokenizer, special, initial_alphabet=pre.ByteLevel.alphabet())

    def remove_missing(spec: Any) -> None:
        model = spec["model"]
        kept = [piece for piece in model["vocab"] if not set(piece) & set(missing)]
        model["vocab"] = {piece: i for i, piece in enumerate(kept)}
        model["merges"] = [m for m in model["merges"] if "".join(m) in model["vocab"]]

    return edit(tokenizer, remove_missing)


def split_then_bytes(pattern: str) -> Any:
    bytes_only = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre.Sequence([pre.Split(Regex(pattern), "isolated"), bytes_only])


def template(tokenizer: Tokenizer, single: str) -> Any:
    names = [name for name in single.split() if name != "$A"]
    special = [(name, tokenizer.token_to_id(name)) for name in names]
    return post.TemplateProcessing(single=single, special_tokens=special)


def sentencepiece(special: list[str]) -> Tokenizer:
    tokenizer = Tokenizer(
        models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    train(tokenizer, special + [f"<0x{b:02X}>" for b in range(256)])

    def make_like_llama(spec: Any) -> None:
        """Byte pieces are not added tokens; newlines and some other characters need them."""
        spec["added_tokens"] = spec["added_tokens"][: len(special)]
        model = spec["model"]
        kept = [p for p in model["vocab"] if not set(p) & set("\n\t\0\u200d茶🍵𠮷ǅ")]
        model["vocab"] = {piece: i for i, piece in enumerate(kept)}
        model["merges"] = [m for m in model["merges"] if "".join(m) in model["vocab"]]

    tokenizer = edit(tokenizer, make_like_llama)
    tokenizer.post_processor = template(tokenizer, "<s> $A")
    return tokenizer


def add_tokens_with_options(tokenizer: Tokenizer) -> None:
    tokenizer.add_special_tokens(
        [
            AddedToken("<left>", lstrip=True, normalized=False),
            AddedToken("<right>", rstrip=True, normalized=False),
            AddedToken("<\xe9>", normalized=True),
        ]
    )
    tokenizer.add_tokens(
        [
            AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
            AddedToken("<both>!", normalized=True),
            AddedToken("solo", single_word=True, normalized=False),
            AddedToken("\n\n", normalized=True),
        ]
    )


def gpt2() -> Tokenizer:
    tokenizer = byte_level(pre.ByteLevel(add_prefix_space=False), [])
    tokenizer.add_special_tokens([AddedToken("<|endoftext|>", normalized=True)])
    tokenizer.post_processor = post.ByteLevel(trim_offsets=False)
    return tokenizer


def smollm2() -> Tokenizer:
    """Like the real one, it has no token for some bytes."""
    splitter = pre.Sequence(
        [pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)]
    )
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    return byte_level(splitter, special, missing="\u0104\xf4\xc0\xff")


def llama2_legacy() -> Tokenizer:
    tokenizer = sentencepiece(["<unk>", "<s>", "</s>"])
    tokenizer.pre_tokenizer = None
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.add_special_tokens([AddedToken("<pad>", normalized=True)])
    return tokenizer


def mistral() -> Tokenizer:
    """Also Llama 2 as newer versions of transformers save it."""
    return sentencepiece(["<unk>", "<s>", "</s>", "[INST]"])


def mistral_tekken() -> Tokenizer:
    special = ["<unk>", "<s>", "</s>", "[INST]"]
    splitter = split_then_bytes(TEKKEN_PATTERN)
    tokenizer = byte_level(splitter, special, ignore_merges=True)
    tokenizer.post_processor = template(tokenizer, "<s> $A")
    return tokenizer


def llama3() -> Tokenizer:
    def strand_tokens(spec: Any) -> None:
        """Only ignore_merges reaches the tokens whose merges are gone."""
        del spec["model"]["merges"][-100:]

    tokenizer = byte_level(split_then_bytes(LLAMA3_PATTERN), [], ignore_merges=True)
    tokenizer = edit(tokenizer, strand_tokens)
    tokenizer.add_special_tokens(["<|begin_of_text|>", "<|eot_id|>"])
    tokenizer.post_processor = post.Sequence(
        [post.ByteLevel(), template(tokenizer, "<|begin_of_text|> $A")]
    )
    return tokenizer


def qwen() -> Tokenizer:
    splitter = split_then_bytes(QWEN_PATTERN)
    tokenizer = byte_level(splitter, [], normalizer=normalizers.NFC())
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    thinking = ["<think>", "</think>"]
    tokenizer.add_tokens([AddedToken(name, normalized=False) for name in thinking])
    tokenizer.post_processor = post.ByteLevel(trim_offsets=False)
    return tokenizer


def byte_level_options() -> Tokenizer:
    """The options that none of the byte-level families above uses."""
    splitter = pre.Sequence(
        [pre.Split(".", "isolated"), pre.Digits(), pre.ByteLevel(add_prefix_space=True)]
    )
    tokenizer = byte_level(splitter, [], normalizer=normalizers.NFC())
    add_tokens_with_options(tokenizer)
    return tokenizer


def metaspace_options() -> Tokenizer:
    """The options that none of the Metaspace families above uses."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="always", split=True)
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="always")
    train(tokenizer, ["<unk>", "<s>", "</s>"])
    add_tokens_with_options(tokenizer)
    tokenizer.post_processor = template(tokenizer, "<s> $A </s>")
    return tokenizer


FAMILIES = [
    *(gpt2, smollm2, llama2_legacy, mistral, mistral_tekken, llama3, qwen),
    *(byte_level_options, metaspace_options),
]
OLD_MERGE_FORMAT = {gpt2, smollm2, llama2_legacy}


def record(tokenizer: Tokenizer, ids: list[int], text: str | None = None) -> Any:
    """Record ids with their decodings, leaving out a decoding that repeats the one before."""
    case: dict[str, Any] = {"ids": ids}
    # tokenizers 0.23, unlike 0.22, fails to skip a special token that its normalizer changes.
    added = tokenizer.get_added_tokens_decoder()
    kept = [
        i for i in ids if not (i in added and added[i].special and added[i].normalized)
    ]
    plain = tokenizer.decode(kept, skip_special_tokens=True)
    full = tokenizer.decode(ids, skip_special_tokens=False)
    if plain != text:
        case["plain"] = plain
    if full != plain:
        case["full"] = full
    return case


def expectations(tokenizer: Tokenizer, texts: list[str]) -> Any:
    """Odd texts get the post-processor's tokens; every tenth is also encoded as a literal."""
    encoded = []
    for i, text in enumerate(texts):
        ids = tokenizer.encode(text, add_special_tokens=i % 2 == 1).ids
        encoded.append(record(tokenizer, ids, text))
        if i % 10 == 0:
            tokenizer.encode_special_tokens = True
            literal = tokenizer.encode(text, add_special_tokens=False).ids
            tokenizer.encode_special_tokens = False
            if literal != ids:
                encoded[-1]["literal"] = literal

    # Low ids are special or single bytes, and the highest are beyond the vocabulary.
    rng = random.Random(SEED + 2)
    size = tokenizer.get_vocab_size()
    ranges = [(0, 260), (0, 260), (0, size), (size - 8, size + 2)]
    sequences = [
        [rng.randrange(*rng.choice(ranges)) for _ in range(rng.randint(1, 8))]
        for _ in range(ID_SEQUENCES)
    ]
    return {
        "vocab_size": size,
        "texts": encoded,
        "sequences": [record(tokenizer, ids) for ids in sequences],
    }


def write(path: Path, value: Any) -> None:
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    path.write_bytes(gzip.compress(text.encode(), mtime=0))


def main() -> None:
    TESTDATA.mkdir(exist_ok=True)
    texts = awkward_texts()
    write(TESTDATA / "texts.json.gz", texts)
    for family in FAMILIES:
        spec = json.loads(family().to_str())
        if family in OLD_MERGE_FORMAT:
            spec["model"]["merges"] = [" ".join(m) for m in spec["model"]["merges"]]
        write(TESTDATA / f"{family.__name__}.tokenizer.json.gz", spec)
        expected = expectations(Tokenizer.from_str(json.dumps(spec)), texts)
        write(TESTDATA / f"{family.__name__}.expected.json.gz", expected)
    real = Tokenizer.from_file(hf_hub_download(REAL_MODEL, "tokenizer.json"))
    write(TESTDATA / "smollm2_real.expected.json.gz", expectations(real, texts))


if __name__ == "__main__":
    main()
