"""What a checkpoint's files decide, and what happens when they change."""

import json
import mmap
import os
import shutil
import struct

import pytest
from served import STORY, TOY, Server, command, finish, ids, message, run, user

SMALL = ("--context", 256, "--parallel", 1, "--drafts", 0)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    return shutil.copytree(TOY, tmp_path / "model")


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def place_of(path, name):
    """The range in the file of the first tensor whose name holds `name`."""
    with path.open("rb") as file:
        start = 8 + struct.unpack("<Q", file.read(8))[0]
        header = json.loads(file.read(start - 8))
    return [start + offset for offset in next(t for key, t in header.items() if name in key)["data_offsets"]]


def change_in_place(path, name, whole=False):
    """Changes one bit of a tensor, or zeroes it all, and sets the file's times back."""
    before = path.stat()
    start, end = place_of(path, name)
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        if whole:
            data[start:end] = bytes(end - start)
        else:
            data[start + (end - start) // 14 * 2] ^= 1
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def fingerprint(model, *flags):
    with Server(*SMALL, *flags, model=model) as server:
        return server.json("/v1/models")["data"][0]["system_fingerprint"]


def test_the_fingerprint_follows_each_file_and_each_default(model):
    seen = [fingerprint(model)]
    assert fingerprint(TOY, "--top-k", 20, "--name", "other") == seen[0]
    template = model / "chat_template.jinja"
    for edit in (
        lambda: change_in_place(model / "model.safetensors", "lm_head.weight"),
        lambda: template.write_text("<|im_start|>system\nBe brief.<|im_end|>\n" + template.read_text()),
        lambda: update_json(model / "generation_config.json", repetition_penalty=3),
        lambda: update_json(model / "tokenizer_config.json", eos_token="<|endoftext|>"),
    ):
        edit()
        seen.append(fingerprint(model))
    seen += [fingerprint(model, *flags) for flags in (["--min-p", 0.1], ["--max-tokens", 5], ["--no-thinking"])]
    assert len(set(seen)) == len(seen)


def test_a_hash_is_kept_and_a_damaged_record_is_made_again(model):
    first = fingerprint(model)
    (record,) = (model.parent / "home/assets/lockstep/hashes").iterdir()
    state, digest = record.read_text().split()
    record.write_text(f"{state} {digest[::-1]}\n")
    assert fingerprint(model) != first, "the weights were read again"
    record.write_text(f"{state} {digest[:20]}")
    assert fingerprint(model) == first


def test_a_home_that_cannot_be_written_costs_only_time(model):
    (model.parent / "home").write_text("")
    with Server(*SMALL, model=model) as server:
        assert "hash the weights again" in server.log()


def copy_over(path):
    path.write_bytes(path.read_bytes())


@pytest.mark.parametrize(
    "damage",
    [lambda path: os.truncate(path, 4096), lambda path: change_in_place(path, "ngram_embedding", True), copy_over],
    ids=["truncated", "other-table", "same-bytes"],
)
def test_a_written_table_fails_by_name(model, damage):
    with Server(*SMALL, model=model) as server:
        server.chat(STORY, max_tokens=2)
        damage(model / "model.safetensors")
        status, text = server.fetch("/v1/completions", {"prompt": "Once upon", "max_tokens": 1})
        assert status == 500
        assert "model.safetensors was changed" in text
        server.expected_status = 1


def test_files_that_are_renamed_replaced_or_deleted_serve_on(model):
    weights = model / "model.safetensors"
    with Server(*SMALL, model=model) as server:
        expected = ids(server.chat(STORY, max_tokens=8, cache=False))
        (model / "new").write_text("other weights")
        for change in (
            lambda: weights.chmod(0o600),
            lambda: os.link(weights, model / "link"),
            lambda: (model / "new").replace(weights),
            lambda: shutil.rmtree(model),
        ):
            change()
            assert ids(server.chat(STORY, max_tokens=8, cache=False)) == expected


def test_a_model_without_a_table_serves_on_from_memory(tmp_path):
    model = shutil.copytree(TOY.parent / "qwen3.5", tmp_path / "model")
    with Server(*SMALL, model=model, HF_HOME=str(tmp_path)) as server:
        expected = ids(server.chat(STORY, max_tokens=8, cache=False))
        os.truncate(model / "model.safetensors", 0)
        assert ids(server.chat(STORY, max_tokens=8, cache=False)) == expected


def test_qwen2s_split_pattern_gives_way(model):
    file = json.loads((model / "tokenizer.json").read_text())
    pattern = file["pre_tokenizer"]["pretokenizers"][0]["pattern"]
    pattern["Regex"] = pattern["Regex"].replace(r"[\p{L}\p{M}]+", r"\p{L}+").replace(r"\p{M}", "")
    (model / "tokenizer.json").write_text(json.dumps(file))
    update_json(model / "tokenizer_config.json", tokenizer_class="Qwen2Tokenizer")
    with Server(*SMALL, model=model) as server:
        assert [server.json("/tokenize", {"prompt": text})["count"] for text in ("नमस्ते.txt", "ไม้.txt")] == [19, 10]


def answers(server, **fields):
    """The text that each dialect gives for the story."""
    fields = {"temperature": 0, "chat_template_kwargs": {"enable_thinking": False}, **fields}
    chat = server.json("/v1/chat/completions", {"messages": [user(STORY)], **fields})
    prompt = server.prompt_ids(STORY, enable_thinking=False)
    return [
        message(chat)["content"],
        server.json("/v1/completions", {"prompt": prompt, "temperature": 0})["choices"][0]["text"],
        server.json("/v1/responses", {"input": STORY, **fields})["output"][0]["content"][0]["text"],
        server.json("/v1/messages", {"messages": [user(STORY)], **fields})["content"][0]["text"],
    ]


@pytest.mark.parametrize("key", ["max_new_tokens", "stop_strings", "suppress_tokens"])
def test_the_generation_config_gives_defaults(server, model, key):
    plain = {"enable_thinking": False, "max_tokens": 12}
    free = server.chat(STORY, **plain)
    tokens, words = ids(free), message(free)["content"].split()
    value, same, lifted = {
        "max_new_tokens": (3, {"max_tokens": 3}, {}),
        "stop_strings": (words[2], {"stop": words[2]}, {"stop": []}),
        "suppress_tokens": ([tokens[1], 10**6], {"logit_bias": {tokens[1]: -100}}, {"logit_bias": {tokens[1]: 0}}),
    }[key]
    expected = message(server.chat(STORY, **plain | same))["content"]
    assert expected != message(free)["content"]
    update_json(model / "generation_config.json", **{"max_new_tokens": 12, key: value}, no_repeat_ngram_size=3)
    with Server(*SMALL, model=model) as other:
        assert answers(other) == [expected] * 4
        asked = other.chat(STORY, **plain | lifted)
        assert (ids(asked), finish(asked)) == (tokens, "length")
        assert "no_repeat_ngram_size is not served" in other.log()


@pytest.mark.parametrize("name", ["chat_template.jinja", "generation_config.json", "sample.txt"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_text_that_is_not_utf8_is_refused(model, name, encoding):
    (model / "sample.txt").write_text("Some text.")
    (model / name).write_text('{"café": 1}', encoding=encoding)
    result = run(
        command("quantize", model, model.parent / "out", "--format", "mxfp8", "--loss-text", model / "sample.txt")
    )
    assert result.returncode == 1
    assert f"{name} is not UTF-8" in result.stderr
