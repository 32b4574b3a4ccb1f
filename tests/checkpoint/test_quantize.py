"""`lockstep quantize` as a user meets it. tests/e2e/test_quantized_models.py checks the weights that it writes."""

import json
import os
import resource
import shutil
import signal
import struct
import subprocess
import time

import pytest
from checkpoint_files import BINARY, TOYS, assert_refused, lockstep, read_tensors, write_tensors

LLAMA = TOYS / "tiny-llama"
FORMATS = ["nvfp4", "mxfp8", "affine4", "affine8"]


def quantize(model, out, form, *flags):
    return lockstep("quantize", model, out, "--format", form, "--backend", "cpu", *flags)


def report(result):
    assert result.returncode == 0, result.stderr
    return {line[:14].strip(): line[14:] for line in result.stdout.splitlines()}


def stored(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in read_tensors(path).items()}


def altered(toy, folder, change, **config):
    shutil.copytree(toy, folder)
    tensors = stored(folder)
    change(tensors)
    write_tensors(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(json.loads((toy / "config.json").read_text()) | config))
    return folder


def large_model(folder, tokens):
    """Its embedding and lm_head are holes in the file."""

    def widen(tensors):
        for name in {"model.embed_tokens.weight", "lm_head.weight"} & set(tensors):
            tensors[name] = ("BF16", [tokens, 96], None)

    return altered(LLAMA, folder, widen, vocab_size=tokens)


def start(model, out, **options):
    flags = ["--format", "mxfp8", "--embeddings", "--no-loss", "--backend", "cpu", "--threads", "1"]
    return subprocess.Popen([BINARY, "quantize", model, out, *flags], stderr=subprocess.PIPE, text=True, **options)


def on_one_core():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


@pytest.mark.parametrize("toy", ["tiny-flash-next", "tiny-qwen3.5-moe", "tiny-qwen3", "tiny-llama"])
def test_every_architecture_loses_less_at_eight_bits_than_at_four(tmp_path, toy):
    (tmp_path / "text").write_text("One two three, four five six; seven eight nine ten. " * 6)
    difference = {}
    for form in FORMATS:
        lines = report(quantize(TOYS / toy, tmp_path / form, form, "--loss-text", tmp_path / "text"))
        difference[form] = float(lines["difference"].split()[0])
    print(difference)
    assert 0 < difference["affine8"] < difference["affine4"] / 3
    assert 0 < difference["mxfp8"] < difference["nvfp4"] / 1.5


def test_shards_and_cores_change_no_byte_and_the_text_files_come_along(tmp_path):
    toy = TOYS / "flash-next"
    report(quantize(toy, tmp_path / "a" / "new parent", "mxfp8", "--no-loss", "--embeddings", "--shard-mib", 2))
    whole = tmp_path / "b"
    whole.mkdir()
    assert start(toy, f"{whole}/", preexec_fn=on_one_core).wait() == 0
    sharded = tmp_path / "a" / "new parent"
    assert stored(sharded) == stored(whole)
    index = json.loads((sharded / "model.safetensors.index.json").read_text())
    assert len(set(index["weight_map"].values())) > 2
    assert index["metadata"]["total_size"] == sum(len(data) for _, _, data in stored(whole).values())
    for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"]:
        assert (whole / name).read_bytes() == (toy / name).read_bytes()


def test_a_matrix_that_does_not_fit_a_group_stays_as_it_is(tmp_path):
    lines = report(quantize(LLAMA, tmp_path / "out", "affine4", "--group-size", 64, "--no-loss"))
    assert lines["unchanged"].endswith("more: the width is not a multiple of 64")
    tensors, name = stored(tmp_path / "out"), "model.layers.0.self_attn.{}_proj.weight"
    assert tensors[name.format("q")] == stored(LLAMA)[name.format("q")]
    assert tensors[name.format("o")][:2] == ("U32", [96, 24])
    assert_refused(quantize(LLAMA, tmp_path / "none", "affine4", "--group-size", 128), "nothing to quantize")


@pytest.mark.parametrize("form", ["nvfp4", "affine4"])
def test_experts_one_by_one_in_f32_give_the_same_matrices(tmp_path, form):
    def split(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            _, (experts, rows, columns), data = tensors.pop(name)
            parts = ["gate", "up"] if name.endswith("gate_up_proj") else ["down"]
            wide = b"".join(b"\0\0" + data[at : at + 2] for at in range(0, len(data), 2))
            size = len(wide) // experts // len(parts)
            for index in range(experts * len(parts)):
                module = f"{name.rpartition('.')[0]}.{index // len(parts)}.{parts[index % len(parts)]}_proj"
                tensors[f"{module}.weight"] = ("F32", [rows // len(parts), columns], wide[index * size :][:size])

    toy = TOYS / "tiny-qwen3.5-moe"
    report(quantize(toy, tmp_path / "fused", form, "--no-loss"))
    report(quantize(altered(toy, tmp_path / "in", split), tmp_path / "split", form, "--no-loss"))
    assert stored(tmp_path / "split") == stored(tmp_path / "fused")


def test_a_vision_tower_is_copied_or_said_to_be_left_out(tmp_path):
    tower = {"model.visual.blocks.0.attn.q_proj.weight": ("BF16", [2, 32], bytes(range(128)))}
    model = altered(TOYS / "qwen3.5", tmp_path / "in", lambda tensors: tensors.update(tower))
    report(quantize(model, tmp_path / "kept", "nvfp4", "--no-loss"))
    assert all(stored(tmp_path / "kept")[name] == tensor for name, tensor in tower.items())
    assert report(quantize(model, tmp_path / "mlx", "affine8", "--no-loss"))["left out"] == "the vision tower"


def test_nothing_is_overwritten(tmp_path):
    model = shutil.copytree(LLAMA, tmp_path / "model")
    (tmp_path / "file").write_text("mine")
    (tmp_path / "link").symlink_to(model)
    for out in [model, tmp_path / "file", tmp_path / "link"]:
        assert_refused(quantize(model, out, "nvfp4"), str(out), "exists already")
    assert stored(model) == stored(LLAMA)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "link", "model"]


def test_bad_input_is_refused_by_name_and_leaves_nothing(tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"

    def spoil(tensors):
        dtype, shape, data = tensors[name]
        tensors[name] = (dtype, shape, data[:-2] + struct.pack("<H", 0x7FC0))

    out = tmp_path / "place" / "out"
    out.parent.mkdir()
    (tmp_path / "empty").touch()
    report(quantize(LLAMA, tmp_path / "narrow", "nvfp4", "--no-loss"))
    assert_refused(quantize(tmp_path / "narrow", out, "mxfp8"), "quantized already")
    assert_refused(quantize("synthetic:flash-next-fp4", out, "mxfp8"), "quantized already")
    assert_refused(quantize(altered(LLAMA, tmp_path / "nan", spoil), out, "affine4"), name, "finite")
    assert_refused(quantize(LLAMA, out, "nvfp4", "--loss-text", tmp_path / "absent"), "absent")
    assert_refused(quantize(LLAMA, out, "nvfp4", "--loss-text", tmp_path / "empty"), "at least 2 tokens")
    assert_refused(quantize(LLAMA, out, "nvfp4", "--group-size", 64), "--group-size")
    assert "nvfp4, mxfp8, affine4 or affine8" in quantize(LLAMA, out, "q4_0").stderr
    assert not list(out.parent.iterdir())


def test_a_write_that_fails_leaves_nothing(tmp_path):
    process = start(
        TOYS / "flash-next",
        tmp_path / "out",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20,) * 2),
    )
    assert "cannot write" in process.communicate()[1]
    assert process.returncode == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_nothing_that_looks_like_a_model(tmp_path, number):
    process = start(large_model(tmp_path / "in", 8_000_000), tmp_path / "out", preexec_fn=on_one_core)
    while not list(tmp_path.glob("out.partial-*/tokenizer.json")):
        assert process.poll() is None
        time.sleep(0.005)
    process.send_signal(number)
    process.communicate()
    assert not list(tmp_path.glob("out*/config.json"))
    assert len(list(tmp_path.glob("out*"))) == (number == signal.SIGKILL)


def test_memory_stays_far_under_the_size_of_one_matrix(tmp_path):
    def confine():
        on_one_core()
        resource.setrlimit(resource.RLIMIT_DATA, (48 * 2**20,) * 2)

    process = start(large_model(tmp_path / "in", 1_000_000), tmp_path / "out", preexec_fn=confine)
    assert (process.communicate()[1], process.returncode) == ("", 0)
    assert (tmp_path / "out" / "model.safetensors").stat().st_size > 96_000_000
    shutil.rmtree(tmp_path / "out")
