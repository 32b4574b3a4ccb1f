"""The routes that take and give tokens, and the calls of prime-rl and slime in their order."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from served import DENSE_TOY, STORY, Server, cached, ids, wait_until
from training import PROMPT, adapter, rollout, trained

GENERATE = "/inference/v1/generate"


@pytest.fixture(scope="module")
def trainee(tmp_path_factory):
    root = tmp_path_factory.mktemp("steps")
    for step in (1, 2):
        trained(root / f"step{step}", step)
    with Server("--allow-updates", root, "--context", 2048, "--drafts", 3, "--routed-experts", "prime-rl") as server:
        server.root = root
        yield server


def first_scores(server, **settings):
    """The raw, the tempered and the processed log-probabilities of the best 20 first tokens."""
    settings = {"seed": 1, "top_k": 0, "top_p": 1, **settings}
    raw = server.complete(PROMPT, logprobs=20, max_tokens=1, return_tokens_as_token_ids=True, **settings)
    body = {"input_ids": PROMPT, "return_logprob": True, "top_logprobs_num": 20}
    tempered = server.json("/generate", {**body, "sampling_params": {"max_new_tokens": 1, **settings}})
    processed = server.json(
        GENERATE, {"token_ids": PROMPT, "sampling_params": {"max_tokens": 1, "logprobs": 20, **settings}}
    )
    assert ids(raw) == tempered["output_ids"] == processed["choices"][0]["token_ids"]
    return (
        {int(name.split(":")[1]): value for name, value in raw["choices"][0]["logprobs"]["top_logprobs"][0].items()},
        {token: value for value, token, _ in tempered["meta_info"]["output_top_logprobs"][0]},
        {one["token_id"]: one["logprob"] for one in processed["choices"][0]["logprobs"]["content"][0]["top_logprobs"]},
    )


def test_each_route_gives_the_logprobs_that_its_trainers_expect(server):
    raw, tempered, processed = first_scores(server, temperature=1)
    assert tempered == processed == pytest.approx({token: raw[token] for token in processed}, abs=1e-5)

    raw, tempered, processed = first_scores(server, temperature=0.5, top_k=3)
    best = list(raw)[:3]
    weights = np.exp([raw[token] / 0.5 for token in best])
    assert processed == pytest.approx(dict(zip(best, np.log(weights / weights.sum()), strict=True)), abs=1e-5)
    shifts = [tempered[token] - raw[token] / 0.5 for token in raw]
    assert shifts == pytest.approx([shifts[0]] * 20, abs=1e-4)
    assert 0.9 < np.exp(list(tempered.values())).sum() <= 1

    banned = first_scores(server, temperature=0, logit_bias={str(best[0]): -100})[1]
    assert banned[best[1]] == pytest.approx(raw[best[1]] - np.log1p(-np.exp(raw[best[0]])), abs=1e-3)
    with Server("--logprobs-mode", "processed_logprobs") as other:
        assert first_scores(other, temperature=0.5, top_k=3)[0] == pytest.approx(processed)


def routes_of(reply):
    return np.load(io.BytesIO(base64.b64decode(reply["choices"][0]["routed_experts"])))


def test_routed_experts_are_the_same_fresh_cached_and_drafted(server):
    prompt = server.prompt_ids(STORY) * 5
    server.complete(prompt)  # its pages hold no routes
    fresh = server.complete(prompt, return_routed_experts=True, draft=False, max_tokens=60)
    again = server.complete(prompt, return_routed_experts=True, max_tokens=60)
    assert (cached(fresh), cached(again) > 0, again["speculative"]["accepted"] > 0) == (0, True, True)
    routes = routes_of(fresh)
    assert (routes.shape, routes.dtype) == ((len(prompt) + len(ids(fresh)) - 1, 6, 3), np.uint16)
    assert (np.diff(np.sort(routes)) > 0).all()
    assert routes.max() == 7
    read = server.complete(prompt + ids(fresh), return_routed_experts=True, cache=False, max_tokens=0)
    assert (routes_of(again) == routes).all()
    assert (routes_of(read) == routes).all()
    with Server(model=DENSE_TOY) as dense:
        assert "without experts" in dense.fetch("/v1/completions", {"prompt": "a", "return_routed_experts": True})[1]


def test_prime_rl(trainee):
    def generate(version, model="flash-next", **settings):
        settings = {"logprobs": 1, "stop_token_ids": [1002], "max_tokens": 8, "seed": 1, **settings}
        return trainee.json(
            GENERATE, {"model": model, "token_ids": PROMPT, "sampling_params": settings, "cache_salt": version}
        )

    trainee.health()
    assert trainee.json("/v1/models")["data"][0]["id"] == "flash-next"
    for step in (1, 2):
        for route, body in (
            ("/pause?mode=keep&clear_cache=false", b""),
            ("/update_weights", {"weight_dir": str(trainee.root / f"step{step}")}),
            ("/resume", b""),
        ):
            for _ in range(2):
                assert trainee.json(route, body)["status"] in ("paused", "ok", "resumed")
        reply = generate(str(step), routed_experts_prompt_start=70, prompt_logprobs=0)
        (choice,) = reply["choices"]
        assert [one["token"] for one in choice["logprobs"]["content"]] == [
            f"token_id:{token}" for token in choice["token_ids"]
        ]
        assert [None, *(int(next(iter(scores))) for scores in reply["prompt_logprobs"][1:])] == [
            reply["prompt_logprobs"][0],
            *PROMPT[1:],
        ]
        routes = choice["routed_experts"]
        assert (routes["shape"], routes["start"]) == ([len(PROMPT) - 70 + len(choice["token_ids"]) - 1, 6, 3], 70)
        values = np.frombuffer(base64.b64decode(routes["data"]), routes["dtype"]).reshape(routes["shape"])
        same = rollout(trainee, PROMPT + choice["token_ids"], max_tokens=0, return_routed_experts=True)
        assert (values == routes_of(same)[70:]).all()
    adapter(trainee.root / "lora", 1, ("o_proj",))
    trainee.json("/load_lora_adapter", {"lora_name": "policy", "lora_path": str(trainee.root / "lora")})
    assert generate("3", "policy")["choices"][0]["logprobs"] != generate("3")["choices"][0]["logprobs"]


def test_slime(trainee):
    def generate(tokens):
        settings = {
            "temperature": 0.8,
            "top_p": 1,
            "top_k": -1,
            "max_new_tokens": tokens,
            "stop": None,
            "stop_token_ids": None,
            "skip_special_tokens": False,
            "no_stop_trim": True,
            "ignore_eos": True,
        }
        body = {"input_ids": PROMPT, "sampling_params": settings, "return_logprob": True, "return_routed_experts": True}
        return trainee.json("/generate", body)["meta_info"]

    def open_requests():
        return trainee.json("/v1/loads")["aggregate"]["num_reqs"]

    assert trainee.json("/server_info")["context_length"] == 2048
    for step in (1, 2):
        with ThreadPoolExecutor() as pool:
            before = trainee.metric("lockstep_generated_tokens_total")
            late = pool.submit(generate, 1900)
            wait_until(lambda before=before: trainee.metric("lockstep_generated_tokens_total") > before)
            assert open_requests() == 1
            trainee.json("/abort_request", {"abort_all": True})
            wait_until(lambda: open_requests() == 0)
        meta = late.result()
        tokens = len(meta["output_token_logprobs"])
        assert (meta["finish_reason"]["type"], 0 < tokens < 1900) == ("abort", True)
        assert (
            len(np.frombuffer(base64.b64decode(meta["routed_experts"]), np.int32)) == (len(PROMPT) + tokens - 1) * 6 * 3
        )
        trainee.json("/flush_cache")
        trainee.json("/release_memory_occupation", {})
        trainee.json("/resume_memory_occupation", {"tags": ["weights"]})
        trainee.json("/pause_generation", {})
        trainee.json("/flush_cache")
        body = {"model_path": str(trainee.root / f"step{step}"), "weight_version": f"v{step}"}
        assert trainee.json("/update_weights_from_disk", body)["success"]
        trainee.json("/continue_generation", {})
        trainee.json("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})
        meta = generate(5)
        assert (meta["finish_reason"]["type"], meta["weight_version"], meta["completion_tokens"]) == (
            "length",
            f"v{step}",
            5,
        )
