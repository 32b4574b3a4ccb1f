"""The five equalities, as a client sees them: tokens and log-probabilities, bit for bit."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from served import STORY, TOOLS, Server, cached, ids, message, user

GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 1, "top_k": 0, "top_p": 0.97, "seed": 11}
PENALIZED = {
    **SAMPLED,
    "frequency_penalty": 1.2,
    "presence_penalty": 0.3,
    "repetition_penalty": 1.1,
    "logit_bias": {"13": -2.5},
    "min_tokens": 50,
}
each_sampling = pytest.mark.parametrize(
    "sampling", [GREEDY, SAMPLED, PENALIZED], ids=["greedy", "sampled", "penalized"]
)


def story(server, messages=STORY, **fields):
    return server.chat(messages, max_tokens=70, logprobs=True, top_logprobs=3, **fields)


def bits(reply):
    return ids(reply), reply["choices"][0]["logprobs"]


def reference(server, messages=STORY, **fields):
    return bits(story(server, messages, draft=False, cache=False, **fields))


@each_sampling
def test_drafted_equals_plain(server, sampling):
    drafted = story(server, **sampling)
    assert 0 < drafted["speculative"]["accepted"] < drafted["speculative"]["drafted"]
    assert bits(drafted) == reference(server, **sampling)
    assert story(server, draft=False, **sampling)["speculative"]["drafted"] == 0


@pytest.mark.parametrize("field", ["frequency_penalty", "presence_penalty", "repetition_penalty", "min_p", "top_p"])
def test_each_setting_reaches_the_sampler(server, field):
    hot = {"temperature": 3, "top_k": 0, "top_p": 1, "seed": 11, "ignore_eos": True}
    value = 2 if field.endswith("penalty") else 0.5
    assert ids(story(server, **{**hot, field: value})) != ids(story(server, **hot))


def test_concurrent_equals_solo(server):
    # More than the lanes, so that some queue.
    settings = [{**(GREEDY, SAMPLED, PENALIZED)[i % 3], "seed": i} for i in range(10)]
    with ThreadPoolExecutor(len(settings)) as pool:
        together = list(pool.map(lambda fields: bits(story(server, **fields)), settings))
    assert together == [reference(server, **fields) for fields in settings]


@each_sampling
def test_resumed_equals_fresh(server, sampling):
    fields = {**sampling, "cache_salt": f"resumed {sampling}"}
    first, again = story(server, **fields), story(server, **fields)
    assert (cached(first), cached(again)) == (0, again["usage"]["prompt_tokens"] - 1)
    assert bits(first) == bits(again) == reference(server, **fields)
    assert cached(story(server, **fields, cache=False)) == 0


def test_each_turn_reads_only_what_is_new(server):
    fields = {"tools": TOOLS, "cache_salt": "turns"}
    history, seen = [], 0
    for question in ("Add up [3, 14, 15].", None, "What is 12 + 7?"):
        history.append(user(question) if question else {"role": "tool", "content": "32"})
        reply = story(server, history, **fields)
        assert cached(reply) >= seen - 1
        assert bits(reply) == reference(server, history, **fields)
        history.append(message(reply))
        seen = reply["usage"]["total_tokens"]

    edited = [*history[:-2], user("What is 2 + 2?")]
    reply = story(server, edited, **fields)
    assert cached(reply) >= len(server.prompt_ids(edited[:-1], tools=TOOLS, add_generation_prompt=False)) - 1
    assert bits(reply) == reference(server, edited, **fields)


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        (["--prompt-chunk", 7, "--prompt-cache-gib", 0, "--threads", 2, "--kv-cache", "bf16"], {}),
        (["--ablate", "sampled-heads,batch-heads,deltanet-lanes", "--drafts", 3], {}),
        (["--drafts", "auto", "--confidence", 0.5], {"TF_FLASHNEXT_BATCH_HEADS": "0", "TF_FLASHNEXT_GDN_LANES": "0"}),
    ],
    ids=["chunked", "ablated", "variables"],
)
def test_no_flag_for_speed_changes_a_reply(server, flags, variables):
    with Server("--context", 512, *flags, **variables) as other:
        assert story(other, n=2, **SAMPLED)["choices"][1]["logprobs"] == reference(server, **{**SAMPLED, "seed": 12})[1]
        assert bits(story(other, **GREEDY)) == reference(server, **GREEDY)


@each_sampling
def test_scored_equals_generated(server, sampling):
    choice = story(server, **sampling)["choices"][0]
    generated = [entry["logprob"] for entries in choice["logprobs"].values() for entry in entries]
    scored = server.complete(choice["prompt_token_ids"] + choice["token_ids"], echo=True, max_tokens=0, logprobs=0)
    assert scored["choices"][0]["logprobs"]["token_logprobs"][len(choice["prompt_token_ids"]) :] == generated
