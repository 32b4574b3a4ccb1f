"""Models in GGUF files score as the same weights in safetensors do."""

import re
import shutil

import numpy as np
import pytest
from checkpoint_files import info
from gguf_files import Blocks, converted, converted_tower, decoded, quantized, random_blocks
from packed_checks import expect_equalities, golden_text, served
from pictures import SEEING_TOY, image_part, noise, scores
from served import DENSE_TOY, ROOT, TOY, Server, ids
from training import adapter, prompt_scores

TOYS = ROOT / "tests/models"
TYPES = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_0 IQ4_NL MXFP4 NVFP4 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_XS".split()  # noqa: SIM905
TYPES += [f"IQ{name}" for name in ("3_S", "3_XXS", "2_S", "2_XS", "2_XXS", "1_S", "1_M")]
COUNT = "Count from 1 to 30."


def scores_of(model, prompt, /, *flags, **fields):
    with Server("--context", 1024, *flags, model=model) as server:
        return prompt_scores(server, prompt, **fields)


def expect_as_toy(model, toy):
    prompt, limit = golden_text(toy)
    assert np.abs(scores_of(model, prompt[:300]) - scores_of(toy, prompt[:300])).mean() < limit / 2


def joined(model):
    """As newer files are."""
    pairs = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
        "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
        "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
        "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    }
    for whole, parts in pairs.items():
        for name in [name for name in model.tensors if f".{parts[1]}." in name]:
            own = [model.tensors.pop(name.replace(parts[1], part)) for part in parts]
            model.tensors[name.replace(parts[1], whole)] = np.vstack(own)
    return model


@pytest.mark.parametrize("name", ["flash-next", "qwen3.5", "tiny-qwen3.5-moe", "tiny-qwen3", "tiny-llama"])
@pytest.mark.parametrize("form", [joined, lambda model: model], ids=["joined", "apart"])
def test_every_architecture(tmp_path, name, form):
    expect_as_toy(form(converted(TOYS / name)).write(tmp_path / "model.gguf"), TOYS / name)


def wide_llama():
    """Its rows hold blocks of 256."""
    model = converted(TOYS / "tiny-llama")
    random = np.random.default_rng(1)
    for name, values in model.tensors.items():
        shape = [256 if size == 96 else size * 4 // 3 if size == 192 else size for size in values.shape]
        if values.ndim == 2 or "norm" in name:
            model.tensors[name] = np.ones(shape) if values.ndim == 1 else random.normal(0, 0.04, shape)
    model.tensors["output.weight"] = random.normal(0, 0.2, (300, 256))
    sizes = {"embedding_length": 256, "feed_forward_length": 256, "attention.head_count": 4}
    model.keys |= {f"llama.{key}": size for key, size in sizes.items()}
    return model


def twin_scores(folder, model):
    """With its blocks, and with the values that the `gguf` package makes of them."""
    prompt = list(range(300))
    found = scores_of(model.write(folder / "blocks.gguf"), prompt)
    model.tensors = {name: decoded(own) if isinstance(own, Blocks) else own for name, own in model.tensors.items()}
    return found, scores_of(model.write(folder / "values.gguf"), prompt)


@pytest.mark.parametrize("kind", TYPES)
def test_an_embedding_of_each_type_has_the_reference_values_to_the_bit(tmp_path, kind):
    model = wide_llama()
    model.tensors["token_embd.weight"] = random_blocks(kind, (300, 256), 0.1)
    found, wanted = twin_scores(tmp_path, model)
    assert found.std() > 1
    assert found.tolist() == wanted.tolist()


@pytest.mark.parametrize("first", [0, 11])
def test_products_of_mixed_types(tmp_path, first):
    model = wide_llama()
    names = [name for name, values in model.tensors.items() if values.ndim == 2 and name.startswith("blk.")]
    for index, name in enumerate(names):
        kind = TYPES[(first + index) % len(TYPES)]
        model.tensors[name] = random_blocks(kind, model.tensors[name].shape, 0.04, index)
    found, wanted = twin_scores(tmp_path, model)
    assert np.abs(found - wanted).mean() < wanted.std() / 50


def test_a_scale_beside_a_tensor_multiplies_it(tmp_path):
    model = converted(TOY)
    wanted = scores_of(model.write(tmp_path / "plain.gguf"), list(range(200)))
    gains = 2.0 ** np.arange(8)
    for name in ("blk.0.ffn_down_exps", "blk.0.ssm_out"):
        values = model.tensors[f"{name}.weight"]
        model.tensors[f"{name}.scale"] = scales = gains if values.ndim == 3 else gains[3:4]
        model.tensors[f"{name}.weight"] = quantized(values / scales.reshape(-1, *[1] * (values.ndim - 1)), "Q8_0")
    found = scores_of(model.write(tmp_path / "scaled.gguf"), list(range(200)))
    assert np.abs(found - wanted).mean() < wanted.std() / 30


@pytest.fixture(scope="module")
def small_flash_next():
    model = converted(TOY)
    for name, values in model.tensors.items():
        if values.ndim > 1 and values.shape[-1] % 32 == 0 and not re.search("gate_inp|indexer.q", name):
            model.tensors[name] = quantized(values, "Q5_1" if "_exps" in name else "Q8_0")
    return model


def test_a_split_file_chats_drafts_and_keeps_every_equality(tmp_path, small_flash_next):
    for name, data in small_flash_next.files("toy-Q8_0", 3).items():
        (tmp_path / name).write_bytes(data)
    with served(TOY) as server:
        prompt, wanted = server.prompt_ids("Cafe\u0301, 12 tries"), server.chat(COUNT)
    with served(tmp_path / "toy-Q8_0-00002-of-00003.gguf") as server:
        assert server.prompt_ids("Cafe\u0301, 12 tries") == prompt
        reply = server.chat(COUNT)
    assert (ids(reply), reply["model"]) == (ids(wanted), "toy-Q8_0")
    assert reply["speculative"]["accepted"] > reply["speculative"]["drafted"] * 0.7
    expect_equalities(tmp_path)


def test_sampling_defaults_come_from_the_file(tmp_path):
    defaults = {"temp": 5.5, "top_k": 40, "top_p": 0.9, "min_p": 0.001}
    model = converted(DENSE_TOY).only(bool, **{f"general.sampling.{key}": value for key, value in defaults.items()})
    with Server("--context", 512, model=model.write(tmp_path / "toy.gguf")) as server:
        usual, same, other = (
            ids(server.chat(COUNT, seed=5, max_tokens=40, **fields))
            for fields in (
                {"temperature": None},
                {"temperature": 5.5, "top_k": 40, "top_p": 0.9, "min_p": 0.001},
                {"temperature": 1},
            )
        )
    assert usual == same != other


def test_the_head_comes_from_a_file_beside_it_or_from_a_flag(tmp_path, small_flash_next):
    def is_head(name):
        return name.startswith("blk.6.")

    def reply_of(*flags):
        with Server("--context", 512, "--drafts", 3, "--confidence", 0, *flags, model=trunk) as server:
            reply = server.chat(COUNT)
        return ids(reply), reply["system_fingerprint"], reply["speculative"]["accepted"]

    keys = {"qwen4exp.block_count": 6, "qwen4exp.nextn_predict_layers": 0}
    trunk = small_flash_next.only(lambda name: not is_head(name), **keys).write(tmp_path / "Q8_0" / "toy-Q8_0.gguf")
    other = converted(DENSE_TOY).write(tmp_path / "mtp-another-shared-Q8_0.gguf")
    *alone, few = reply_of()
    head = small_flash_next.only(is_head).write(tmp_path / "head.gguf")
    *given, many = reply_of("--draft-model", head)
    assert given == alone
    assert many > few + 30
    assert "general.architecture differs" in info(trunk, "--draft-model", other).stderr
    assert "--draft-model" in info(head).stderr
    (tmp_path / "MTP").mkdir()
    shutil.move(head, tmp_path / "MTP" / "mtp-toy-Q4_0.gguf")
    assert reply_of() == (*given, many)


def test_the_tower_comes_from_its_own_file_and_never_from_another_models(tmp_path):
    def seen(model, *flags):
        with Server("--context", 512, *flags, model=model) as server:
            count, tokens = scores(server, image_part(noise(256, 256)))
        return count, np.array([[rank["logprob"] for rank in token["top_logprobs"]] for token in tokens])

    def sees(*flags):
        return "pictures" in info(model, *flags).stdout

    model = converted(SEEING_TOY).write(tmp_path / "toy.gguf")
    tower = converted_tower(SEEING_TOY)
    other = tower.only(bool, **{"general.name": "another"}).write(tmp_path / "mmproj-BF16.gguf")
    assert (sees(), sees("--mmproj", other)) == (False, True)
    tower.write(tmp_path / "mmproj-F32.gguf")
    assert (sees(), sees("--no-vision")) == (True, False)
    (count, found), (wanted_count, wanted) = seen(model), seen(SEEING_TOY)
    assert count == wanted_count
    assert np.abs(found - wanted).max() < 0.2


def test_an_adapter_meets_the_heads_that_it_was_trained_on(tmp_path):
    adapter(tmp_path / "change", 1, ("in_proj_qkv", "in_proj_z", "out_proj", "index_qk_proj"), 20)
    model = converted(TOY).write(tmp_path / "toy.gguf")
    prompt = golden_text(TOY)[0][:300]
    found, wanted = (scores_of(own, prompt, "--lora", tmp_path / "change", model="change") for own in (model, TOY))
    assert np.abs(found - wanted).mean() < np.abs(scores_of(TOY, prompt) - wanted).mean() / 5
