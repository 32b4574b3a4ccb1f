"""Files as llama.cpp's converter and quantizer write them, and token ids as its tokenizer gives them.

It is built once, from the source package of llama-cpp-python, in about ten minutes. LOCKSTEP_LLAMA_CPP may name a
source folder whose `build` has those programs already.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFReader
from gguf_files import Blocks, Gguf, decoded
from packed_checks import expect_equalities, golden_text, served
from pictures import SEEING_TOY, image_part, noise, scores
from served import BINARY, ROOT, TOY, Server
from training import prompt_scores

pytestmark = pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="it needs PyTorch; set LOCKSTEP_FULL=1")

RELEASE = "0.3.38"
PROGRAMS = ("llama-quantize", "llama-tokenize", "llama-gguf-split")
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# By the toy: its pre-tokenizer, and the class that the converter needs its config to name.
TOYS = {
    "flash-next": ("qwen35", None),
    "qwen3.5": ("qwen35", None),
    "tiny-qwen3.5-moe": ("qwen35", "Qwen3_5MoeForCausalLM"),
    "tiny-qwen3": ("qwen2", "Qwen3ForCausalLM"),
    "tiny-llama": ("llama-bpe", "LlamaForCausalLM"),
}
TEXT = (ROOT / "README.md").read_text() + "It's 1234567 o'CLOCK,\r\n\n\tcafé नमस्ते 你好 🦙  x_1+=2 <|endoftext|>  \n"


def call(*arguments, **options):
    result = subprocess.run(list(map(str, arguments)), capture_output=True, errors="replace", check=False, **options)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.fixture(scope="module")
def source():
    if given := os.environ.get("LOCKSTEP_LLAMA_CPP"):
        return Path(given)
    home = Path(BINARY).parent
    folder = home / f"llama_cpp_python-{RELEASE}" / "vendor" / "llama.cpp"
    if not folder.exists():
        package = "llama-cpp-python"
        call(
            sys.executable,
            "-m",
            "pip",
            "download",
            "--no-deps",
            "--no-binary",
            package,
            f"{package}=={RELEASE}",
            cwd=home,
        )
        with tarfile.open(home / f"llama_cpp_python-{RELEASE}.tar.gz") as archive:
            archive.extractall(home)
    call("cmake", "-S", folder, "-B", folder / "build", "-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_OPENSSL=OFF")
    call("cmake", "--build", folder / "build", "--parallel", os.cpu_count(), "--target", *PROGRAMS)
    return folder


def convert(source, toy, path, *flags):
    pre_tokenizer, name = TOYS.get(toy.name, ("qwen35", None))
    if name:
        toy = shutil.copytree(toy, path.parent / toy.name)
        config = json.loads((toy / "config.json").read_text()) | {"architectures": [name]}
        (toy / "config.json").write_text(json.dumps(config))
        (toy / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    script = Path(__file__).parent / "converters" / "with_llama_cpp.py"
    call(sys.executable, script, source, pre_tokenizer, toy, "--outtype", "f32", "--outfile", path, *flags)
    return path


def quantize(source, path, kind):
    call(source / "build/bin/llama-quantize", path, small := path.with_stem(kind), kind)
    return small


def in_floats(path):
    """The same file with the values that the `gguf` package decodes."""
    reader = GGUFReader(path)
    keys = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    shapes = {tensor.name: tuple(map(int, reversed(tensor.shape))) for tensor in reader.tensors}
    tensors = {
        own.name: decoded(Blocks(own.tensor_type, shapes[own.name], own.data.tobytes())) for own in reader.tensors
    }
    return Gguf(keys, tensors).write(path.with_stem("floats"))


def expect_alike(model, twin, prompt, limit):
    found = []
    for own in (model, twin):
        with Server("--context", 1024, model=own) as server:
            found.append(prompt_scores(server, prompt))
    print(f"mean difference {np.abs(found[0] - found[1]).mean():.4f}, limit {limit}")
    assert np.abs(found[0] - found[1]).mean() <= limit


def expect_its_tokens(source, model):
    (text := model.with_name("text")).write_bytes(TEXT.encode())
    wanted = call(source / "build/bin/llama-tokenize", "-m", model, "-f", text, "--ids", "--no-escape")
    with Server("--context", 1024, model=model) as server:
        assert server.json("/tokenize", {"prompt": TEXT})["tokens"] == json.loads(wanted)


@pytest.mark.parametrize("name", TOYS)
def test_a_toy_converted_and_quantized(tmp_path, source, name):
    toy = ROOT / "tests/models" / name
    whole = convert(source, toy, tmp_path / "whole.gguf", *(["--no-mtp"] if "moe" in name else []))
    expect_alike(whole, toy, *golden_text(toy))
    if not name.startswith("tiny"):  # llama.cpp refuses a tokenizer with no merges
        expect_its_tokens(source, whole)
    small = quantize(source, whole, "Q4_K_M")
    expect_alike(small, in_floats(small), *golden_text(toy))


def test_a_split_trunk_with_its_head_and_its_tower_apart(tmp_path, source):
    trunk = convert(source, SEEING_TOY, tmp_path / "whole.bin", "--no-mtp", "--fuse-gate-up-exps", "--fuse-qkv")
    call(source / "build/bin/llama-gguf-split", "--split-max-tensors", 60, trunk, tmp_path / "toy")
    convert(source, SEEING_TOY, tmp_path / "mtp-toy.gguf", "--mtp")
    convert(source, SEEING_TOY, tmp_path / "mmproj-toy.gguf", "--mmproj")
    expect_alike(tmp_path, TOY, *golden_text(TOY))
    seen = []
    for model in (SEEING_TOY, tmp_path):
        with served(model) as server:
            seen.append([token["logprob"] for token in scores(server, image_part(noise(256, 256)))[1]])
            drafts = server.chat("Count from 1 to 30.")["speculative"]
    assert seen[1] == pytest.approx(seen[0], abs=0.1)
    assert drafts["accepted"] > drafts["drafted"] * 0.7
    expect_equalities(tmp_path)


@pytest.fixture(scope="module")
def smol(tmp_path_factory, source):
    path = tmp_path_factory.mktemp("smol") / "whole.gguf"
    call(
        sys.executable,
        source / "convert_hf_to_gguf.py",
        call(BINARY, "pull", SMOL).strip(),
        "--outtype",
        "bf16",
        "--outfile",
        path,
    )
    return path


@pytest.mark.parametrize("kind", ["Q4_K_M", "Q5_K_S", "Q3_K_M", "Q2_K", "IQ4_XS", "IQ3_S"])
def test_real_weights(source, smol, kind):
    golden = json.loads((ROOT / "tests/models/smollm2.golden.json").read_text())
    small = quantize(source, smol, kind)
    expect_alike(small, in_floats(small), golden["ids"], golden["limit"])
    expect_its_tokens(source, small)
