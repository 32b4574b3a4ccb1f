"""Our token ids and decoded text equal those of the `tokenizers` library."""

import json
import random
import unicodedata
from pathlib import Path

import pytest
from tokenizers import Tokenizer

MODELS = ["flash-next", "qwen3.5", "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]

PIECES = [
    *["the", " quick", "Fox", "'s", "'LL", "'ſ", "don't", "x", "0", "12345", "3.14", "٣", "Ⅷ", "½", "...", "?!", "_"],
    *[" ", "  ", "\t", "\n", "\r\n", "\n\n", " \n", "\x0b", "\x1c", "\x85", "\xa0", "\u180e", "\u2028", "\u3000"],
    *["é", "e\u0301", "\u0301", "\u0323\u0307", "\u0307\u0323", "\u0338", "\u212b", "\u0958", "\u0344", "ﬁ"],
    *[
        "한",
        "\u1112\u1161",
        "\u11ab",
        "하\u11a7",
        "你好",
        "猫",
        "🦊",
        "👩‍👩‍👧",
        "नमस्ते",
        "مرحبا",
        "\0",
        "\x04",
        "\ufeff",
    ],
    *["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<think>", "</think>", "<tool_call>", "<|im_", "<", ">"],
]


def assert_same(probe, reference, text):
    expected = reference.encode(text).ids
    ids, decoded = probe("encode", text)
    assert ids == expected, ascii(text[:300])
    assert decoded == reference.decode(expected, skip_special_tokens=False)


def assert_same_on_mixtures(probe, reference, count):
    generator = random.Random(1)
    for _ in range(count):
        assert_same(probe, reference, "".join(generator.choices(PIECES, k=generator.randrange(24))))


@pytest.fixture(params=MODELS)
def reference(request, probe, tokenizer_files):
    tokenizer, config = tokenizer_files(request.param)
    probe("load", tokenizer, config=config)
    return Tokenizer.from_str(tokenizer)


def test_seeded_mixtures(probe, reference):
    assert_same_on_mixtures(probe, reference, 1500)


def test_source_code(probe, reference):
    for file in sorted((Path(__file__).parents[2] / "src" / "text" / "jinja").iterdir()):
        assert_same(probe, reference, file.read_text())


@pytest.mark.parametrize("model", MODELS[::2])
def test_characters_of_unicode_14(probe, tokenizer_files, model):
    """Debian 12's PCRE2 knows Unicode 14. To it, a letter added since is a symbol."""
    if unicodedata.unidata_version != "14.0.0":
        pytest.skip(f"this Python lists Unicode {unicodedata.unidata_version}")
    tokenizer, config = tokenizer_files(model)
    probe("load", tokenizer, config=config)
    reference = Tokenizer.from_str(tokenizer)
    codes = [code for code in range(0x20000) if unicodedata.category(chr(code)) not in ("Cn", "Cs", "Co")]
    for start in range(0, len(codes), 64):
        assert_same(probe, reference, "".join(f"a{chr(code)}'s {chr(code)}\n" for code in codes[start : start + 64]))


@pytest.mark.parametrize("unit", ["q", "\n", " ", "er", "7", "\u0307\u0323"], ids=ascii)
@pytest.mark.parametrize("model", MODELS[::2])
def test_one_huge_word(probe, tokenizer_files, model, unit):
    tokenizer, config = tokenizer_files(model)
    probe("load", tokenizer, config=config)
    assert_same(probe, Tokenizer.from_str(tokenizer), unit * (400_000 // len(unit.encode())) + "x")


def take_spaces(file):
    for token in file["added_tokens"]:
        token.update(lstrip=token["content"] == "<think>", rstrip=token["content"] == "</think>")


def match_after_normalizing(file):
    for token in file["added_tokens"]:
        token.update(normalized=not token["special"])


def start_with_a_token(file):
    name = "<|endoftext|>"
    file["post_processor"]["single"].insert(0, {"SpecialToken": {"id": name, "type_id": 0}})
    file["post_processor"]["special_tokens"][name] = {"id": name, "ids": [1000], "tokens": [name]}


def take_whole_words(file):
    file["model"].update(ignore_merges=True, merges=file["model"]["merges"][:40])


def group_digits_first(file):
    file["pre_tokenizer"]["pretokenizers"].insert(0, {"type": "Digits", "individual_digits": False})


@pytest.mark.parametrize(
    "change", [take_spaces, match_after_normalizing, start_with_a_token, take_whole_words, group_digits_first]
)
def test_other_pipelines(probe, tokenizer_files, change):
    file = json.loads(tokenizer_files("flash-next")[0])
    change(file)
    probe("load", json.dumps(file))
    assert_same_on_mixtures(probe, Tokenizer.from_str(json.dumps(file)), 500)
