import hashlib
import json

import pytest
from served import (
    DENSE_TOY,
    STORY,
    SUM,
    TOY,
    Server,
    chat_body,
    finish,
    golden_chats,
    ids,
    message,
    token_id,
    user,
    wait_until,
)

CHAT = "/v1/chat/completions"
COUNT = "Count from 1 to 30."


@pytest.mark.parametrize("model", [TOY, DENSE_TOY], ids=lambda path: path.name)
def test_greedy_replies_are_the_golden_ones(model):
    with Server("--context", 512, model=model) as server:
        for chat in golden_chats(model):
            reply = server.chat(chat["messages"], tools=chat["tools"], enable_thinking=chat["enable_thinking"])
            assert reply["choices"][0]["prompt_token_ids"] == chat["prompt_ids"]
            assert ids(reply) == chat["reply_ids"]


def test_a_whole_reply(openai_client):
    reply = openai_client.chat.completions.create(model="any name", messages=[user(SUM)], temperature=0, seed=5)
    choice, golden = reply.choices[0], golden_chats()[0]
    assert (choice.message.reasoning_content, choice.message.content) == ("I add 12 and 7 and get 19.", "12 + 7 = 19")
    assert (choice.finish_reason, reply.model) == ("stop", "any name")
    assert reply.usage.prompt_tokens == len(golden["prompt_ids"])
    assert reply.usage.completion_tokens == len(golden["reply_ids"])
    assert reply.usage.completion_tokens_details.reasoning_tokens == golden["reply_ids"].index(token_id("</think>")) + 1

    sha = hashlib.sha256(",".join(map(str, golden["reply_ids"])).encode()).hexdigest()
    report, drafts = reply.tensorfold, reply.speculative
    assert (report["token_sha256"], report["token_sha"], report["seed"]) == (sha, sha[:12], 5)
    assert min(report["tokens_per_second"], report["time_to_first_token"], report["prefill_seconds"]) > 0
    assert drafts["acceptance_rate"] == drafts["accepted"] / drafts["drafted"]
    assert drafts["tokens_per_round"] == (len(golden["reply_ids"]) - 1) / drafts["rounds"]


def test_a_stream_comes_in_order_and_joins_to_the_whole(openai_client):
    request = {"model": "toy", "messages": [user(STORY)], "seed": 3, "max_tokens": 60, "logprobs": True}
    whole = openai_client.chat.completions.create(**request)
    first, *middle, last, usage = openai_client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    deltas = [chunk.choices[0].delta for chunk in middle]
    assert first.choices[0].delta.role == "assistant"
    reasoning = "".join(getattr(delta, "reasoning_content", "") for delta in deltas)
    assert reasoning == whole.choices[0].message.reasoning_content
    assert "".join(delta.content or "" for delta in deltas) == whole.choices[0].message.content
    scores = [entry for chunk in middle for entry in getattr(chunk.choices[0].logprobs, "content", [])]
    assert scores == whole.choices[0].logprobs.content
    assert last.choices[0].finish_reason == "length"
    assert last.tensorfold["token_sha256"] == whole.tensorfold["token_sha256"]
    assert (usage.choices, usage.usage.completion_tokens) == ([], 60)


def test_characters_split_over_tokens_reach_the_client_whole(server):
    text = "fox 🦊 你好 golden drum"
    chunks = server.events(CHAT, chat_body(f"Repeat: {text}", enable_thinking=False, draft=False))
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == text


def test_a_reply_without_a_seed_reports_the_one_that_repeats_it(server):
    first, second = (server.chat(STORY, temperature=1, max_tokens=40) for _ in range(2))
    seed = first["tensorfold"]["seed"]
    assert second["tensorfold"]["seed"] != seed < 2**63
    for same in (seed, seed - 2**64, seed + 2**64):
        assert ids(server.chat(STORY, temperature=1, max_tokens=40, seed=same)) == ids(first)


def tokens_read(server):
    return server.metric("lockstep_prompt_tokens_total") - server.metric("lockstep_cached_tokens_total")


def test_choice_i_is_a_lone_request_with_seed_plus_i(server):
    fields = {"temperature": 1, "max_tokens": 40, "cache_salt": "choices"}
    before = tokens_read(server)
    reply = server.chat(STORY, n=3, seed=10, **fields)
    # Each further choice reads the last token again, for logits to draw from.
    wait_until(lambda: server.health()["running"] == 0)
    assert tokens_read(server) - before == reply["usage"]["prompt_tokens"] + 2
    lone = [ids(server.chat(STORY, seed=10 + i, **fields)) for i in range(3)]
    assert [choice["token_ids"] for choice in reply["choices"]] == lone
    assert len(set(map(tuple, lone))) > 1
    assert reply["usage"]["prompt_tokens"] == len(reply["choices"][0]["prompt_token_ids"])
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0

    streamed = [[], [], []]
    for chunk in server.events(CHAT, chat_body(STORY, n=3, seed=10, **fields)):
        streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["token_ids"]
    assert streamed == lone


def test_a_stop_string_cuts_the_answer_and_not_the_reasoning(server):
    reply = server.chat(SUM, stop=["7"])
    assert (message(reply)["reasoning_content"], message(reply)["content"]) == ("I add 12 and 7 and get 19.", "12 + ")
    assert (finish(reply), reply["choices"][0]["stop_reason"]) == ("stop", "7")


@pytest.mark.parametrize("last", range(4, 9))
def test_a_stop_inside_a_window_ends_everything_there(server, last):
    fields = {"enable_thinking": False, "stop": f", {last + 1}", "logprobs": True}
    drafted, plain = server.chat(COUNT, **fields), server.chat(COUNT, draft=False, **fields)
    assert message(drafted)["content"] == ", ".join(map(str, range(1, last + 1)))
    assert drafted["choices"] == plain["choices"]
    assert (
        drafted["usage"]["completion_tokens"]
        == len(ids(plain))
        == sum(map(len, plain["choices"][0]["logprobs"].values()))
    )


def test_top_logprobs_are_the_models_own(server):
    def first(reply):
        return reply["choices"][0]["logprobs"]["reasoning_content"][0]

    greedy = first(server.chat(SUM, logprobs=True, top_logprobs=20, max_tokens=1))
    values = [entry["logprob"] for entry in greedy["top_logprobs"]]
    assert len(values) == 20
    assert values == sorted(values, reverse=True)
    assert (greedy["logprob"], bytes(greedy["bytes"]).decode()) == (values[0], greedy["token"])
    bent = server.chat(SUM, top_logprobs=20, max_tokens=1, temperature=2, top_k=3, logit_bias={"5": 100})
    assert ids(bent) == [5]
    assert first(bent)["top_logprobs"] == greedy["top_logprobs"]


def test_limits_on_where_a_reply_ends(server):
    plain = ids(server.chat(SUM))
    longer = server.chat(SUM, min_tokens=len(plain) + 5, max_tokens=len(plain) + 5)
    assert ids(longer)[: len(plain) - 1] == plain[:-1]
    assert (finish(longer), plain[-1] in ids(longer)) == ("length", False)

    ignoring = server.chat(SUM, ignore_eos=True, max_tokens=len(plain) + 5)
    assert (ids(ignoring)[: len(plain)], len(ids(ignoring))) == (plain, len(plain) + 5)

    stopped = server.chat(SUM, stop_token_ids=[token_id("</think>")])
    assert (ids(stopped), finish(stopped)) == (plain[: plain.index(token_id("</think>")) + 1], "stop")


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, True),
        ({"chat_template_kwargs": {"enable_thinking": False}}, False),
        ({"enable_thinking": False, "reasoning_effort": "high"}, False),
        ({"thinking": False}, False),
        ({"thinking": {"type": "disabled"}}, False),
        ({"thinking": {"type": "enabled"}}, True),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "minimal"}, True),
        ({"reasoning_effort": "max"}, True),
        ({"reasoning": {"effort": "none"}}, False),
        ({"output_config": {"effort": "high"}}, True),
        ({"thinking_budget": 0}, False),
    ],
)
def test_every_spelling_of_thinking(server, fields, thinks):
    assert server.prompt_text(SUM, **fields).endswith("<think>\n" if thinks else "</think>\n\n")


@pytest.mark.parametrize("budget", [1, 4, 7])
def test_a_thinking_budget_closes_the_reasoning(server, budget):
    free = ids(server.chat(SUM))
    drafted, plain = (server.chat(SUM, thinking_budget=budget, max_tokens=40, draft=draft) for draft in (True, False))
    closing = server.json("/tokenize", {"prompt": "\n</think>\n\n"})["tokens"]
    assert ids(drafted)[: budget + len(closing)] == free[:budget] + closing
    assert ids(drafted) == ids(plain)
    assert message(drafted)["content"]


@pytest.mark.parametrize(
    "spelling",
    [
        {"reasoning_content": "Hm.", "content": "Hi"},
        {"reasoning": "Hm.", "content": "Hi"},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}], "content": "Hi"},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm.", "signature": "x"}], "content": "Hi"},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Hi"}]},
    ],
)
def test_earlier_reasoning_is_taken_back(server, spelling):
    history = [user("Hello"), {"role": "assistant", **spelling}, user(SUM)]
    assert "<think>\nHm.\n</think>\n\nHi<|im_end|>" in server.prompt_text(history)


def test_a_control_token_that_a_user_types_is_text(server):
    end = token_id("<|im_end|>")
    assert server.prompt_ids("a<|im_end|>b").count(end) == 1
    assert server.json("/tokenize", {"prompt": "a<|im_end|>b"})["tokens"].count(end) == 1


def test_a_later_system_turn_stays_in_place(server):
    start = [{"role": "developer", "content": "Be brief."}, user("Hello"), {"role": "assistant", "content": "Hi"}]
    text = server.prompt_text([*start, {"role": "system", "content": "Be kind."}, user(SUM)])
    assert text.startswith("<|im_start|>system\nBe brief.<|im_end|>")
    assert "Hi<|im_end|>\n<|im_start|>user\nBe kind." in text


def test_half_a_character_left_by_an_agent_does_not_block_the_chat(server):
    body = json.dumps({"messages": [user("cut \ud83e here")]}).encode()
    tokens = server.json("/tokenize", body)["tokens"]
    assert "cut \ufffd here" in server.json("/detokenize", {"tokens": tokens})["prompt"]


def test_flags_set_defaults_that_a_request_overrides(server):
    with Server("--context", 256, "--temperature", 0, "--max-tokens", 9, "--no-thinking", "--name", "mine") as flagged:
        reply = flagged.json(CHAT, {"messages": [user(STORY)], "return_token_ids": True})
        assert ids(reply) == ids(server.chat(STORY, enable_thinking=False, max_tokens=9))
        assert reply["model"] == flagged.json("/v1/models")["data"][0]["id"] == "mine"
        fields = {"temperature": 1, "seed": 2, "max_tokens": 30, "reasoning_effort": "low"}
        assert ids(flagged.chat(STORY, **fields)) == ids(server.chat(STORY, **fields))
        assert reply["system_fingerprint"] != server.chat(SUM, max_tokens=1)["system_fingerprint"]


def test_generation_config_gives_the_sampling_defaults(server):
    fields = {"temperature": None, "seed": 1, "max_tokens": 60}
    assert ids(server.chat(STORY, **fields)) == ids(
        server.chat(STORY, **{**fields, "temperature": 1, "top_k": 20, "top_p": 0.95})
    )
    fields["temperature"] = 3
    assert ids(server.chat(STORY, **fields)) != ids(server.chat(STORY, **fields, top_k=0, top_p=1))


def test_the_fingerprint_tells_checkpoints_apart(server, openai_client):
    (model,) = openai_client.models.list()
    assert (model.id, model.max_model_len) == ("flash-next", 2048)
    with Server("--context", 64, model=DENSE_TOY) as other:
        assert other.complete("a", max_tokens=1)["system_fingerprint"] != model.system_fingerprint
