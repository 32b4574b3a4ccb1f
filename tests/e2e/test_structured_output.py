import json
import re

import pydantic
import pytest
from served import STORY, SUM, TOOLS, WEATHER, calls, chat_body, finish, ids, message, user

PIA = "Describe Pia in JSON."
PET = {
    "type": "object",
    "properties": {"kind": {"enum": ["owl", "yak"]}, "legs": {"type": "integer", "minimum": 2, "maximum": 4}},
    "required": ["kind", "legs"],
    "additionalProperties": False,
}
PET_FORMAT = {"type": "json_schema", "json_schema": {"name": "pet", "schema": PET}}
PETS = [{"kind": kind, "legs": legs} for kind in ("owl", "yak") for legs in (2, 3, 4)]


class Person(pydantic.BaseModel):
    name: str
    age: int
    likes: list[str]


def test_each_client_parses_a_typed_answer(openai_client, anthropic_client):
    common = {"model": "toy", "extra_body": {"temperature": 0, "enable_thinking": False}}
    chat = openai_client.chat.completions.parse(messages=[user(PIA)], response_format=Person, **common)
    response = openai_client.responses.parse(input=PIA, text_format=Person, **common)
    claude = anthropic_client.messages.parse(messages=[user(PIA)], output_format=Person, max_tokens=200, **common)
    assert chat.choices[0].message.parsed == response.output_parsed == claude.parsed_output
    assert claude.parsed_output.name == "Pia"


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "seed": 2}], ids=["greedy", "sampled"])
def test_a_schema_holds_with_drafts_on(server, thinking, sampling):
    fields = {"response_format": PET_FORMAT, "enable_thinking": thinking, "logprobs": True, **sampling}
    drafted, plain = server.chat(SUM, **fields), server.chat(SUM, draft=False, **fields)
    assert drafted["choices"] == plain["choices"]
    assert (json.loads(message(drafted)["content"]) in PETS, finish(drafted)) == (True, "stop")


def test_a_grammar_that_the_model_follows_anyway_changes_nothing(server):
    free, guided = server.chat(PIA), server.chat(PIA, response_format={"type": "json_object"})
    assert message(guided)["reasoning_content"] == "I write one object."
    assert ids(guided) == ids(free)
    assert guided["speculative"]["accepted"] > len(ids(guided)) / 3


def test_a_regex_and_a_list_of_choices(server):
    assert re.fullmatch(r"[A-C]\d{3}", message(server.chat(STORY, regex=r"[A-C]\d{3}"))["content"])
    assert message(server.chat(SUM, choices=["yes", "你好"]))["content"] in ("yes", "你好")
    assert server.complete("a", structured_outputs={"choice": ["only this"]})["choices"][0]["text"] == "only this"


def test_a_grammar_follows_a_spent_thinking_budget(server):
    reply = server.chat(STORY, thinking_budget=3, response_format=PET_FORMAT)
    assert json.loads(message(reply)["content"]) in PETS


def test_min_tokens_and_ignore_eos_put_off_the_end_only_while_the_grammar_can_go_on(server):
    assert len(ids(server.complete("a", regex="[a-z ]+", ignore_eos=True, max_tokens=30))) == 30
    for fields in ({"min_tokens": 20}, {"ignore_eos": True}):
        reply = server.complete("a", regex="ab?", **fields)
        assert (reply["choices"][0]["text"], finish(reply)) == ("ab", "stop")


def test_tools_can_still_be_called_beside_a_format(server):
    assert len(calls(server.chat(WEATHER, tools=TOOLS, response_format=PET_FORMAT))) == 2


def test_a_schema_that_cannot_be_enforced_is_refused_by_keyword(server):
    schema = {"type": "array", "items": {"type": "array", "maxItems": 2}, "uniqueItems": True}
    body = chat_body(SUM, response_format={"type": "json_schema", "json_schema": {"schema": schema}}, stream=True)
    error = server.json("/v1/chat/completions", body, status=400)["error"]
    assert ("uniqueItems" in error["message"], error["param"]) == (True, "response_format")
