"""What is known of a hub model, and refused, before any of its weights are fetched."""

import json
import struct

import pytest
from checkpoint_files import TOYS, assert_refused, info, lockstep, read_tensors, write_tensors
from mock_hub import NAME

WEIGHTS = "model.safetensors"


def publish(hub, folder):
    hub.files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def change_json(hub, name, **fields):
    hub.files[name] = json.dumps(json.loads(hub.files[name]) | fields).encode()


def change_tensors(hub, folder, change):
    tensors = read_tensors(TOYS / "tiny-llama" / WEIGHTS)
    change(tensors)
    write_tensors(folder / WEIGHTS, tensors)
    hub.files[WEIGHTS] = (folder / WEIGHTS).read_bytes()


def assert_same_as_from_the_folder(hub, folder):
    remote = info(NAME, **hub.variables)
    assert remote.returncode == 0, remote.stderr
    unchanging = slice(1, -2)  # less the name, and what follows from the free memory
    assert remote.stdout.splitlines()[unchanging] == info(folder).stdout.splitlines()[unchanging]
    assert hub.downloads() == []


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_info_takes_two_ranges_of_a_shard(hub, takes_ranges):
    publish(hub, TOYS / "flash-next")
    hub.takes_ranges = takes_ranges
    assert_same_as_from_the_folder(hub, TOYS / "flash-next")
    (length,) = struct.unpack_from("<Q", hub.files[WEIGHTS])
    assert hub.ranges_asked_of_store() == ["bytes=0-7", f"bytes=8-{7 + length}"]
    assert not (hub.cache / "refs").exists()


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp8", "affine4"])
def test_info_needs_no_value_of_a_quantized_model(hub, tmp_path, kind):
    folder = tmp_path / "quantized"
    flags = ["--format", kind, "--no-loss", "--backend", "cpu", "--shard-mib", 1]
    assert lockstep("quantize", TOYS / "flash-next", folder, *flags).returncode == 0
    publish(hub, folder)
    assert_same_as_from_the_folder(hub, folder)


def test_many_shards_are_previewed_and_then_pulled(hub, tmp_path):
    del hub.files[WEIGHTS]
    tensors = read_tensors(TOYS / "tiny-llama" / WEIGHTS)
    for name, tensor in tensors.items():
        write_tensors(tmp_path / "shard", {name: tensor})
        hub.files[f"{name}.safetensors"] = (tmp_path / "shard").read_bytes()
    hub.files[f"{WEIGHTS}.index.json"] = json.dumps({"weight_map": {n: f"{n}.safetensors" for n in tensors}}).encode()
    assert_same_as_from_the_folder(hub, TOYS / "tiny-llama")
    assert lockstep("pull", NAME, **hub.variables).returncode == 0
    assert hub.downloads() == [None] * len(tensors)


def test_a_broken_header_request_goes_on(hub):
    hub.header_cuts = [None, 100]
    assert_same_as_from_the_folder(hub, TOYS / "tiny-llama")
    assert hub.ranges_asked_of_store()[-1].startswith("bytes=108-")


FAULTS = {
    "model_type": lambda hub, _: change_json(hub, "config.json", model_type="gpt_oss"),
    "expected the shape": lambda hub, _: change_json(hub, "config.json", intermediate_size=4096),
    "model.norm.weight": lambda hub, folder: change_tensors(hub, folder, lambda t: t.pop("model.norm.weight")),
    "stray": lambda hub, folder: change_tensors(hub, folder, lambda t: t.update(stray=("F32", [1], None))),
    "cut off": lambda hub, _: hub.files.update({WEIGHTS: hub.files[WEIGHTS][:-1]}),
    "it has 3 bytes": lambda hub, _: hub.files.update({WEIGHTS: b"abc"}),
    "not a safetensors file": lambda hub, _: hub.files.update({WEIGHTS: b"<html>" * 100}),
    "Unigram": lambda hub, _: change_json(hub, "tokenizer.json", model={"type": "Unigram"}),
}


@pytest.mark.parametrize("command", [["pull"], ["serve", "--backend", "cpu", "--port", 0]])
@pytest.mark.parametrize("words", FAULTS)
def test_what_the_loader_refuses_is_not_downloaded(hub, tmp_path, command, words):
    FAULTS[words](hub, tmp_path)
    assert_refused(lockstep(*command, NAME, **hub.variables), words)
    assert hub.downloads() == []


def test_a_server_that_cannot_fit_is_stopped_but_the_model_can_be_pulled(hub, tmp_path):
    heads, width, context = 64, 128, 2**24  # half a TiB of keys and values in each layer

    def widen(tensors):
        for name, (dtype, shape, _) in tensors.items():
            if "self_attn" in name:
                tensors[name] = (
                    dtype,
                    [shape[0], heads * width] if "o_proj" in name else [heads * width, shape[1]],
                    None,
                )

    change_tensors(hub, tmp_path, widen)
    sizes = {"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": width}
    change_json(hub, "config.json", max_position_embeddings=context, **sizes)
    flags = ["--backend", "cpu", "--port", 0, "--context", context]
    assert_refused(lockstep("serve", NAME, *flags, **hub.variables), "would not fit", "lockstep pull")
    assert hub.downloads() == []
    assert lockstep("pull", NAME, **hub.variables).returncode == 0
