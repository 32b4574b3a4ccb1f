"""EXL3 packs score as the weights that they stand for do."""

import hashlib
import importlib.util
import json
import os
import sys
import zipfile

import numpy as np
import pytest
from checkpoint_files import assert_refused, info, lockstep
from exl3_files import codebook, decode, make_pack, table_rows
from mock_hub import NAME, MockHub
from packed_checks import expect_equalities
from pictures import SEEING_TOY, image_part, noise, scores
from safetensors.numpy import load_file, save_file
from served import ROOT, TOY, Server, run
from training import prompt_scores

TINY = ROOT / "tests/models/tiny-flash-next"
PROMPT = list(range(5, 205))


@pytest.fixture(scope="module")
def tiny_pack(tmp_path_factory):
    return make_pack(TINY, tmp_path_factory.mktemp("exl3"))[0]


def test_the_codebooks_of_these_tests_are_the_formats():
    digests = {"3inst": "ad88de2dcff5bb05", "mcg": "95383563929baa9d", "mul1": "bc48d02cb1c14939"}
    assert {name: hashlib.sha256(codebook(name).tobytes()).hexdigest()[:16] for name in digests} == digests


def test_the_matrices_of_these_tests_are_exllamav3s():
    """tools/toy/exl3_golden.py wrote the file. exllamav3 rounds to F16 four times on the way."""
    golden = json.loads((ROOT / "tests/e2e/exl3_golden.json").read_text())
    assert len(golden) == 27
    for case, wanted in golden.items():
        book, bits = case.split()
        words = np.frombuffer(hashlib.shake_128(case.encode()).digest(1 << 16), np.int16)
        scales = (words[-384:] / 32768).astype(np.float16)
        trellis = words[: int(2048 * float(bits))].reshape(16, 8, -1)
        weights = decode(trellis, codebook(book), scales[:256], scales[256:])
        assert weights.T[::67, ::17].flatten() == pytest.approx(wanted, abs=0.003), case


def test_a_pack_of_every_width_and_codebook_reads_and_sees_as_its_twin(tmp_path):
    results = []
    for folder in make_pack(SEEING_TOY, tmp_path):
        with Server("--context", 512, model=folder) as server:
            first = scores(server, image_part(noise(96, 64)))[1][0]
            results.append((prompt_scores(server, PROMPT), [rank["logprob"] for rank in first["top_logprobs"]]))
    (found, seen), (wanted, wanted_seen) = results
    assert np.abs(found - wanted).mean() < wanted.std() / 20
    assert seen == pytest.approx(wanted_seen, abs=0.15)


def test_the_table_has_its_values_to_the_bit(tmp_path):
    results = []
    for folder in make_pack(TOY, tmp_path, matrices=False):
        with Server("--context", 512, model=folder) as server:
            results.append(prompt_scores(server, PROMPT).tolist())
    assert results[0] == results[1]


def test_it_keeps_every_equality(tiny_pack):
    expect_equalities(tiny_pack)


def test_a_pack_is_a_branch_with_files_that_its_index_lacks(tmp_path, tiny_pack):
    hub = MockHub({path.name: path.read_bytes() for path in tiny_pack.iterdir()})
    hub.branch = "3.05bpw_h5_ng5"
    variables = {"HF_ENDPOINT": hub.url, "HF_HOME": tmp_path}
    try:
        assert "EXL3" in info(f"{NAME}@{hub.branch}", **variables).stdout
        assert hub.downloads() == []
        snapshot = lockstep("pull", f"{NAME}@{hub.branch}", **variables).stdout.strip()
        assert "files missing" not in lockstep("models", **variables).stdout
        assert info(f"{NAME}@{hub.branch}", HF_HOME=tmp_path).returncode == 0
        os.remove(f"{snapshot}/ngram_embedding.safetensors")
        assert "files missing" in lockstep("models", **variables).stdout
        hub.name, hub.branch, hub.files = "owner/model-exl3", "main", {"README.md": b"See the branches."}
        assert_refused(lockstep("pull", hub.name, **variables), f"{hub.name}@BRANCH")
    finally:
        hub.close()


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        ("trellis", lambda values: values[..., :12], "1 to 8 bits"),
        ("trellis", lambda values: values[:, 1:], "expected the shape"),
        ("svh", lambda values: values[:100], "expected the shape"),
        ("mul1", lambda values: values + 1, "multiplier"),
    ],
)
def test_a_damaged_matrix_is_refused_by_name(tmp_path, tiny_pack, part, change, words):
    for path in tiny_pack.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    tensors = load_file(tmp_path / "model-1.safetensors")
    name = min(name for name in tensors if name.endswith(".mul1")).replace("mul1", part)
    save_file(tensors | {name: np.array(change(tensors[name]), order="C")}, tmp_path / "model-1.safetensors")
    assert_refused(info(tmp_path), name, words)


@pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="it needs PyTorch; set LOCKSTEP_FULL=1")
@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_the_table_of_these_tests_is_exllamav3s(tmp_path, bits):
    """Its package cannot be imported without a GPU, but this one file of it can."""
    import torch

    fetch = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "exllamav3==1.7.4"]
    assert run(fetch, cwd=tmp_path).returncode == 0
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        path = wheel.extract("exllamav3/modules/quant/exl3_lib/ngram_codec.py", tmp_path)
    found = importlib.util.spec_from_file_location("ngram_codec", path)
    found.loader.exec_module(theirs := importlib.util.module_from_spec(found))
    rings = np.random.default_rng(bits).integers(-32768, 32768, (50, 1 + 10 * bits), np.int16)
    rings[:, 0] = np.float16(0.37).view(np.int16)
    wanted = theirs.dequant_rows(torch.from_numpy(rings), bits, theirs.mul1_codebook("cpu"))
    assert table_rows(rings, bits).tolist() == wanted.tolist()
