"""LoRA adapters."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from served import BINARY, DENSE_TOY, TOY, Server, cached, command, run
from training import PROMPT, adapter, essence, prompt_scores, rollout, trained

DENSE = tuple(f"{name}_proj" for name in ("q", "k", "v", "o", "out", "gate", "up", "down", "index_qk"))
DENSE += tuple(f"in_proj_{name}" for name in ("qkv", "z", "a", "b"))


@pytest.fixture(scope="module", params=[TOY, DENSE_TOY], ids=["flash-next", "qwen3.5"])
def adapted(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    changes = adapter(root / "all", 1, DENSE, 20, request.param)
    adapter(root / "few", 2, ("v_proj", "up_proj"), 4, request.param)
    flags = ("--lora", root / "all", "--lora", f"second={root / 'few'}", "--allow-updates", root, "--drafts", 3)
    with Server(*flags, "--parallel", 3, model=request.param) as server:
        server.root, server.model, server.changes = root, request.param, changes
        yield server


def test_it_scores_as_the_merged_weights_do(adapted):
    def merge(tensors):
        tensors.update({name: tensors[name] + change for name, change in adapted.changes.items()})

    with Server(model=trained(adapted.root / "merged", 0, adapted.model, merge, settings=True)) as merged:
        wanted = prompt_scores(merged)
    gap, effect = (np.abs(prompt_scores(adapted, **fields) - wanted).mean() for fields in ({"model": "all"}, {}))
    assert gap < effect / 5


def test_streams_with_different_adapters_share_rounds_and_keep_every_equality(adapted):
    names = ["all", "second", adapted.model.name] * 2
    alone = [rollout(adapted, model=name, max_tokens=120, draft=False, cache=False) for name in names]
    with Server(model=adapted.model) as plain:
        assert essence(rollout(plain, max_tokens=120)) == essence(alone[2])
    rounds = adapted.metric("lockstep_rounds_total")
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda name: rollout(adapted, model=name, max_tokens=120), names))
    assert list(map(essence, together)) == list(map(essence, alone))
    assert adapted.metric("lockstep_rounds_total") - rounds < sum(one["speculative"]["rounds"] for one in together)
    listed = {model["id"]: model["system_fingerprint"] for model in adapted.json("/v1/models")["data"]}
    assert listed == {name: reply["system_fingerprint"] for name, reply in zip(names, alone, strict=True)}
    assert len(set(listed.values())) == 3


def test_a_name_that_is_loaded_again_leaves_its_cache_behind(adapted):
    replies = []
    for seed in (5, 6, 7, 8, 5):
        adapter(adapted.root / "step", seed, ("o_proj",), model=adapted.model)
        adapted.json("/load_lora_adapter", {"lora_name": "policy", "lora_path": "step"})
        replies.append(rollout(adapted, model="policy"))
    assert [cached(reply) > 0 for reply in replies] == [False] * 4 + [True]
    assert essence(replies[0]) == essence(replies[4]) != essence(replies[1])
    adapted.json("/sleep", b"")
    adapted.json("/wake_up", b"")
    assert essence(rollout(adapted, model="policy")) == essence(replies[0])
    adapted.json("/v1/unload_lora_adapter", {"lora_name": "policy"})
    assert (
        adapted.json("/v1/completions", {"prompt": PROMPT, "model": "policy"}, status=404)["error"]["code"]
        == "model_not_found"
    )


def test_refusals(adapted):
    for modules, rank, config, reason in (
        (("o_proj",), 4, {"use_dora": True}, "use_dora"),
        (("o_proj",), 300, {}, "a rank from 1 to 256"),
        (("o_proj", "embed_tokens"), 4, {}, "embed_tokens.lora_A.weight: an adapter may change only"),
        (("nothing",), 4, {}, "holds no lora_A"),
    ):
        adapter(adapted.root / "bad", 1, modules, rank, adapted.model, **config)
        answer = adapted.json("/v1/load_lora_adapter", {"lora_name": "bad", "lora_path": "bad"}, status=400)
        assert reason in answer["error"]["message"]


def test_on_quantized_weights_and_in_a_batch(tmp_path):
    assert run([BINARY, "quantize", DENSE_TOY, tmp_path / "q", "--format", "affine8", "--no-loss"]).returncode == 0
    adapter(tmp_path / "a", 1, DENSE, model=DENSE_TOY)
    effects = []
    for model in (DENSE_TOY, tmp_path / "q"):
        with Server("--lora", tmp_path / "a", model=model) as server:
            effects.append(prompt_scores(server, model="a") - prompt_scores(server))
            expected = server.complete(PROMPT, model="a")
    assert np.corrcoef(*effects)[0, 1] > 0.9

    body = {"prompt": PROMPT, "model": "a", "temperature": 0, "max_tokens": 24}
    (tmp_path / "in").write_text(json.dumps({"custom_id": "a", "url": "/v1/completions", "body": body}))
    words = command("batch", tmp_path / "q", "--lora", tmp_path / "a", tmp_path / "in", tmp_path / "out")
    assert run(words).returncode == 0
    assert expected["system_fingerprint"] in (tmp_path / "out").read_text()
    adapter(tmp_path / "a", 2, DENSE, model=DENSE_TOY)
    assert "fingerprint" in run(words).stderr
