"""A field of another dialect or server is served, or refused by name."""

import json

import pytest
from dialects import (
    CHAT,
    COMPLETIONS,
    CONVERSATIONAL,
    MESSAGES,
    RESPONSES,
    body_for,
    call_text,
    forcing,
    prompt_of,
    refusal,
    say,
)
from served import STORY, SUM, TOOLS, WEATHER, calls, ids, user

ALL = [*CONVERSATIONAL, COMPLETIONS]
SCHEMA = {"enum": ["north", "south"]}
OFF = {"enable_thinking": False}


def tokens(server, path, **fields):
    return ids(server.json(path, body_for(path, SUM, **{"max_tokens": 24, **fields})))


@pytest.mark.parametrize(
    ("foreign", "own"),
    [
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"max_new_tokens": 3}, {"max_tokens": 3}),
        ({"max_output_tokens": 3}, {"max_tokens": 3}),
        ({"max_completion_tokens": 3}, {"max_tokens": 3}),
        ({"options": {"num_predict": 3, "num_ctx": 4096}}, {"max_tokens": 3}),
        ({"repeat_penalty": 100}, {"repetition_penalty": 100}),
        ({"options": {"repeat_penalty": 100}}, {"repetition_penalty": 100}),
        ({"temperature": None, "options": {"temperature": 9, "seed": 4}}, {"temperature": 9, "seed": 4}),
        ({"json_schema": SCHEMA, **OFF}, {"guided_json": SCHEMA, **OFF}),
        ({"format": SCHEMA, **OFF}, {"guided_json": SCHEMA, **OFF}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}, **OFF}, {"guided_json": SCHEMA, **OFF}),
        ({"text": {"format": {"type": "json_schema", "schema": SCHEMA}}, **OFF}, {"guided_json": SCHEMA, **OFF}),
        ({"response_format": {"type": "json_object", "schema": {}}, **OFF}, {"format": "json", **OFF}),
        ({"format": "json", **OFF}, {"response_format": {"type": "json_object"}, **OFF}),
    ],
)
def test_another_name_for_a_setting(server, foreign, own):
    for path in ALL:
        assert tokens(server, path, **foreign) == tokens(server, path, **own) != tokens(server, path)


@pytest.mark.parametrize("path", CONVERSATIONAL)
def test_stop_strings_under_every_name(server, path):
    for fields in ({"stop": " ="}, {"stop_sequences": [" ="]}, {"stop": "zz", "options": {"stop": [" ="]}}):
        assert say(server, path, SUM, **fields).content == "12 + 7"
    assert say(server, path, SUM, stop=" =", include_stop_str_in_output=True).content == "12 + 7 ="


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"])
def test_minus_one_is_no_limit(server, name):
    for path in CONVERSATIONAL:
        assert say(server, path, SUM, **{"max_tokens": None, name: -1}).content == "12 + 7 = 19"


def test_a_seed_of_minus_one_is_no_seed(server):
    seeds = {server.chat(STORY, seed=-1, max_tokens=1)["tensorfold"]["seed"] for _ in range(2)}
    assert len(seeds) == 2
    assert server.chat(STORY, seed=-2, max_tokens=1)["tensorfold"]["seed"] == 2**64 - 2


@pytest.mark.parametrize(
    "fields",
    [
        {"think": False},
        {"options": {"think": False}},
        {"chat_template_kwargs": {"thinking": False}},
        {"thinking": {"enabled": False}},
        {"thinking": {"type": "off"}},
        {"reasoning": "off"},
        {"reasoning_budget": 0},
        {"thinking_token_budget": 0},
        {"thinking_budget_tokens": 0},
    ],
)
def test_other_ways_to_turn_thinking_off(server, fields):
    for path in (CHAT, RESPONSES):
        assert prompt_of(server, path, SUM, **fields).endswith("</think>\n\n")
    assert say(server, MESSAGES, SUM, **{"thinking": None, **fields}).reasoning == ""


@pytest.mark.parametrize("path", CONVERSATIONAL)
def test_reasoning_can_be_left_out(server, path):
    plain = say(server, path, SUM)
    for fields in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}):
        hidden = say(server, path, SUM, **fields)
        assert (hidden.reasoning, hidden.content, hidden.ids) == ("", plain.content, plain.ids)


def test_omitted_thinking_comes_back_through_its_signature(server):
    def next_turn(display):
        body = body_for(MESSAGES, SUM, thinking={"type": "adaptive", "display": display})
        content = server.json(MESSAGES, body)["content"]
        turns = [user(SUM), {"role": "assistant", "content": content}, user("Hello")]
        return content[0]["thinking"], prompt_of(server, CHAT, turns)

    (shown, prompt), (omitted, same_prompt) = next_turn("summarized"), next_turn("omitted")
    assert (omitted, same_prompt) == ("", prompt)
    assert shown in prompt
    assert say(server, MESSAGES, SUM, thinking={"type": "adaptive", "display": "omitted"}).reasoning == ""


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": "start: WORD"},
        {"grammar_lazy": True},
        {"structured_outputs": {"whitespace_pattern": " "}},
        {"truncate_prompt_tokens": 4},
        {"typical_p": 0.5},
        {"mirostat": 2},
        {"dry_multiplier": 0.8},
        {"options": {"tfs_z": 0.5}},
        {"repeat_last_n": 64, "repeat_penalty": 1.1},
        {"repeat_penalty": 1.1, "repetition_penalty": 1.2},
        {"repetition_context_size": 20, "repetition_penalty": 1.1},
        {"max_length": 9},
        {"response_schema": SCHEMA},
        {"stop_regex": "a+"},
        {"bad_words": ["a"]},
        {"lora_path": "a"},
        {"n_probs": 3},
        {"input_ids": [1]},
        {"format": "yaml"},
        {"extra_body": {"top_k": 1}},
        {"previous_response_id": "a"},
        {"web_search_options": {}},
        {"documents": [{"text": "a"}]},
    ],
)
def test_what_is_not_served_is_named(server, fields):
    for path in ALL:
        assert next(iter(fields)) in refusal(server, path, body_for(path, SUM, **fields))


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"input": "a"}),
        (CHAT, {"reasoning_format": "none"}),
        (CHAT, {"thinking": {"type": "sometimes"}}),
        (RESPONSES, {"n": 2}),
        (RESPONSES, {"messages": [user("a")]}),
        (RESPONSES, {"context_management": [{"type": "compaction"}]}),
        (MESSAGES, {"n": 2}),
        (MESSAGES, {"logprobs": True}),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}),
        (COMPLETIONS, {"system": "a"}),
        (COMPLETIONS, {"tools": TOOLS}),
        (COMPLETIONS, {"thinking_token_budget": 5}),
    ],
)
def test_what_one_dialect_cannot_serve_is_named(server, path, fields):
    assert next(iter(fields)) in refusal(server, path, body_for(path, SUM, **fields))


def test_values_that_ask_for_nothing_pass(server):
    idle = {
        "typical_p": 1.0,
        "mirostat": 0,
        "mirostat_tau": 5,
        "dry_multiplier": 0,
        "top_n_sigma": -1,
        "n": 1,
        "grammar": "",
        "lora": [],
        "extra_body": {},
        "repeat_last_n": 64,
        "truncate_prompt_tokens": -1,
        "keep_alive": "5m",
        "user": "ada",
        "verbosity": "medium",
        "repeat_penalty": 1,
        "repetition_penalty": 1.0,
    }
    for path in ALL:
        assert tokens(server, path, **idle) == tokens(server, path)


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_fields_that_add_to_the_system_turn(server, path):
    for name in ("system", "instructions"):
        assert prompt_of(server, path, SUM, **{name: "Be kind."}).startswith("<|im_start|>system\nBe kind.<|im_end|>")
    assert "system\nBe kind.\n\nKeep" in prompt_of(server, path, SUM, system="Be kind.", text={"verbosity": "low"})


def test_earlier_reasoning_is_cleared_on_request(server):
    turns = [turn for n in "12" for turn in (user("Hi"), {"role": "assistant", "reasoning": f"Hm{n}", "content": "a"})]

    def kept(**fields):
        prompt = prompt_of(server, CHAT, [*turns, user(SUM)], **fields)
        return [n for n in "12" if f"Hm{n}" in prompt]

    def edit(keep):
        return {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}

    assert kept(context_management=edit("all")) == ["1", "2"]
    assert kept(context_management=edit({"type": "thinking_turns", "value": 1})) == ["2"]
    assert kept(reasoning={"context": "current_turn"}) == []


def test_max_tool_calls(server):
    def cities(most):
        return [arguments["city"] for _, arguments in calls(server.chat(WEATHER, tools=TOOLS, max_tool_calls=most))]

    assert [cities(most) for most in range(3)] == [[], ["Oslo"], ["Oslo", "Lima"]]
    forced = {**forcing(server, call_text("add") * 3), **OFF}
    assert len(calls(server.chat(SUM, tools=TOOLS, max_tool_calls=2, **forced))) == 2


def test_tokens_by_name_and_by_id(server):
    named = server.json("/tokenize", {"prompt": "red fox", "return_token_strs": True})
    assert (len(named["token_strs"]), "".join(named["token_strs"])) == (named["count"], "red fox")
    reply = server.complete("Once", logprobs=0, return_tokens_as_token_ids=True)
    assert reply["choices"][0]["logprobs"]["tokens"] == [f"token_id:{token}" for token in ids(reply)]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_a_body_that_is_not_utf8(server, encoding):
    for path in ALL:
        body = json.dumps(body_for(path, "café", user="café"), ensure_ascii=False).encode(encoding)
        assert "not UTF-8" in server.json(path, body, status=400)["error"]["message"]


@pytest.mark.parametrize("field", ["grammar", "guided_grammar", "ebnf"])
def test_a_grammar_in_llama_cpps_notation_holds(server, field):
    assert say(server, CHAT, SUM, **{field: 'root ::= "yes" | "no"'}).content in ("yes", "no")
