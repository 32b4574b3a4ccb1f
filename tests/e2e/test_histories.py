"""Every turn, part, item and tool of a request reaches the model, or is refused by name."""

import json

import pytest
from dialects import CHAT, CONVERSATIONAL, MESSAGES, RESPONSES, body_for, call_text, forcing, prompt_of, refusal
from served import FUNCTIONS, SUM, WEATHER, user

WEATHER_TOOL, WRITE_TOOL, ADD_TOOL = ({"type": "function", **function} for function in FUNCTIONS)
SEARCH = {"type": "tool_search", "execution": "client", "description": "Find tools.", "parameters": {"type": "object"}}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def forced_call(server, name, **arguments):
    """Fields that make the model's text this call."""
    return {**forcing(server, call_text(name, **arguments)), "think": False, "max_tokens": 200}


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_parts_do_not_run_together(server, path):
    turns = [
        {"role": "system", "content": parts("Be", "brief")},
        user(parts("Room 4", "12 guests ", "", "at", "\u3000noon")),
        {"role": "assistant", "content": parts("Boo", "ked")},
        user([{"type": "tool_result", "tool_use_id": "a", "content": parts("1", "2")}]),
    ]
    prompt = prompt_of(server, path, turns)
    for text in ("Be\nbrief", "Room 4\n12 guests at\u3000noon", "Booked", "1\n2"):
        assert text in prompt


def test_parts_do_not_run_together_in_messages(server):
    def count(system, content):
        return server.json(f"{MESSAGES}/count_tokens", {"system": system, "messages": [user(content)]})

    assert count(parts("4", "1"), parts("4", "1")) == count("4\n1", "4\n1") != count("41", "41")


@pytest.mark.parametrize(
    ("turn", "named"),
    [
        ({"role": "user", "text": "Hi"}, "content"),
        ({"role": "user"}, "content"),
        ({"role": "user", "content": None, "parts": [{"text": "Hi"}]}, "content"),
        ({"role": "assistant", "message": "Hi"}, "content"),
        ({"role": "tool", "result": "19"}, "content"),
        (user([{"type": "text", "content": "Hi"}]), "content[0].text"),
        ({"role": "user", "content": "Look", "images": ["AAAA"]}, "images"),
        ({"role": "assistant", "tool_calls": "add"}, "tool_calls"),
    ],
)
def test_text_in_the_wrong_place_is_named(server, turn, named):
    for path in CONVERSATIONAL:
        assert f"[1].{named} " in refusal(server, path, body_for(path, [user("Hello"), turn]))


def test_blocks_of_every_kind_reach_the_model(server):
    found = {"type": "web_search_result", "title": "Fjords", "encrypted_content": "opaque"}
    document = {"type": "document", "title": "Notes", "source": {"type": "content", "content": parts("page one")}}
    turns = [
        user([document]),
        {
            "role": "assistant",
            "content": [
                {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "Oslo"}},
                {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]},
                {"type": "tool_use", "id": "t", "name": "add", "input": {"numbers": [1]}},
            ],
        },
        user([{"type": "tool_result", "tool_use_id": "t", "content": "too few", "is_error": True}]),
        {"role": "system", "content": "Once only.", "clear_at": "next_user_message"},
        user(SUM),
    ]
    prompt = prompt_of(server, CHAT, turns)
    texts = ["Notes\n\npage one", "<function=web_search>", "Fjords", "<function=add>", "Error: too few"]
    assert sorted(texts, key=prompt.index) == texts
    assert "opaque" not in prompt
    assert "Once only." not in prompt
    assert "Once only." in prompt_of(server, CHAT, turns[:-1])


def test_a_turn_marked_as_a_prefix_is_continued(server):
    assert prompt_of(server, CHAT, [user(SUM), {"role": "assistant", "content": "12", "prefix": True}]).endswith("\n12")


def test_items_of_other_servers(server):
    call = {"type": "mcp_call", "id": "m", "name": "roll", "arguments": '{"sides": 6}', "output": "a five"}
    prompt = prompt_of(server, RESPONSES, [user("Roll"), call, user(SUM)])
    assert prompt.index("<function=roll>") < prompt.index("a five")
    for item in ({"type": "compaction", "encrypted_content": "opaque"}, {"type": "mcp_approval_response"}):
        message = refusal(server, RESPONSES, body_for(RESPONSES, [item, user(SUM)]))
        assert "input[0]" in message
        assert item["type"] in message


@pytest.mark.parametrize("streamed", [False, True])
def test_an_item_reference_stands_for_its_item(server, streamed):
    def output(**fields):
        body = body_for(RESPONSES, WEATHER, tools=[WEATHER_TOOL, WRITE_TOOL, ADD_TOOL], max_tokens=200, **fields)
        return (server.events(RESPONSES, body)[-1]["response"] if streamed else server.json(RESPONSES, body))["output"]

    def history(items):
        return [user(WEATHER), *items, user(SUM)]

    items = output()
    whole = prompt_of(server, RESPONSES, history(items))
    assert "<function=get_weather>" in whole
    assert prompt_of(server, RESPONSES, history({"type": "item_reference", "id": i["id"]} for i in items)) == whole
    assert prompt_of(server, RESPONSES, history({"id": item["id"]} for item in items)) == whole
    for unknown in ("msg_1", output(store=False)[0]["id"]):
        message = refusal(server, RESPONSES, body_for(RESPONSES, history([{"type": "item_reference", "id": unknown}])))
        assert unknown in message
        assert "store: false" in message


def test_a_clients_tool_search(server, openai_client):
    tools = [WRITE_TOOL, SEARCH, {**ADD_TOOL, "defer_loading": True}]
    before = prompt_of(server, RESPONSES, WEATHER, tools=tools, think=False)
    assert "Find tools." in before
    assert '"add"' not in before

    request = {
        "model": "toy",
        "input": WEATHER,
        "tools": tools,
        "extra_body": forced_call(server, "tool_search", query="sky"),
    }
    *_, added, done, completed = openai_client.responses.create(**request, stream=True)
    (call,) = completed.response.output
    assert (added.type, done.item) == ("response.output_item.added", call)
    assert (call.type, call.execution, call.arguments) == ("tool_search_call", "client", {"query": "sky"})

    found = {"type": "namespace", "name": "sky", "description": "All weather.", "tools": [WEATHER_TOOL]}
    history = [user(WEATHER), call.to_dict(), {"type": "tool_search_output", "call_id": call.call_id, "tools": [found]}]
    after = prompt_of(server, RESPONSES, history, tools=tools)
    assert after.startswith(before)
    result = after[after.index("<tool_response>") :]
    assert '"name": "sky__get_weather"' in result
    assert "All weather." in result

    body = body_for(RESPONSES, history, tools=tools, **forced_call(server, "sky__get_weather", days=3))
    (call,) = server.json(RESPONSES, body)["output"]
    assert (call["namespace"], call["name"], json.loads(call["arguments"])) == ("sky", "get_weather", {"days": 3})


def test_a_deferred_tool_is_written_where_it_is_referred_to(server):
    def tool(function, **more):
        return {"name": function["name"], "input_schema": function["parameters"], **more}

    def ask(turns, tools, **fields):
        return server.json(MESSAGES, body_for(MESSAGES, turns, tools=tools, cache_salt="deferred", **fields))

    search, unused = {"name": "ToolSearch", "input_schema": {}}, tool(ADD_TOOL, defer_loading=True)
    first = ask([user(WEATHER)], [search, unused, tool(WRITE_TOOL)], **forced_call(server, "ToolSearch", query="sky"))
    reference = {"type": "tool_reference", "tool_name": "get_weather"}
    result = user([{"type": "tool_result", "tool_use_id": first["content"][0]["id"], "content": [reference]}])
    turns = [user(WEATHER), {"role": "assistant", "content": first["content"]}, result]
    tools = [search, tool(WEATHER_TOOL, defer_loading=True), unused, tool(WRITE_TOOL)]
    second = ask(turns, tools, **forced_call(server, "get_weather", days=3))
    assert second["usage"]["cache_read_input_tokens"] >= first["usage"]["input_tokens"] - 1
    assert second["content"][0]["input"] == {"days": 3}

    prompt = prompt_of(server, CHAT, [*turns, *turns[1:]], tools=tools)
    assert prompt.count('"name": "get_weather"') == 1
    assert '"add"' not in prompt
    assert prompt.index('"name": "get_weather"') > prompt.index("<tool_response>")


def test_deferred_tools_are_shown_where_only_a_hosted_search_could_load_them(server):
    tools = [WRITE_TOOL, {"type": "tool_search"}, {**ADD_TOOL, "defer_loading": True}]
    assert prompt_of(server, RESPONSES, SUM, tools=tools) == prompt_of(
        server, RESPONSES, SUM, tools=[WRITE_TOOL, ADD_TOOL]
    )


def test_tools_that_come_and_go_in_the_history(server):
    def change(kind, tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}

    turns = [
        user("Add up [3, 14, 15]."),
        change("addition", {"type": "tool_definition", "definition": WEATHER_TOOL}),
        change("removal", {"type": "tool_reference", "name": "add"}),
    ]
    prompt = prompt_of(server, CHAT, turns, tools=[ADD_TOOL])
    assert prompt.index("Add up [3") < prompt.index('"name": "get_weather"') < prompt.index("no longer call add")
    body = body_for(MESSAGES, turns, tools=[ADD_TOOL], tool_choice={"type": "any"}, think=False)
    assert {block["name"] for block in server.json(MESSAGES, body)["content"]} == {"get_weather"}


@pytest.mark.parametrize(
    ("path", "hosted", "choice"),
    [
        (MESSAGES, {"type": "web_search_20250305", "name": "web_search"}, {"type": "tool", "name": "web_search"}),
        (RESPONSES, {"type": "web_search"}, {"type": "web_search"}),
    ],
)
def test_a_hosted_tool_is_refused_where_the_request_depends_on_it(server, path, hosted, choice):
    for fields in ({"tools": [hosted]}, {"tools": [hosted, ADD_TOOL], "tool_choice": choice}):
        assert "hosted tools are not served" in refusal(server, path, body_for(path, SUM, **fields))
    server.json(path, body_for(path, SUM, tools=[hosted, ADD_TOOL], max_tokens=1))


def test_built_in_tools_that_the_client_runs(server):
    body = body_for(
        MESSAGES, SUM, tools=[{"type": "bash_20250124", "name": "bash"}], **forced_call(server, "bash", command=7)
    )
    assert server.json(MESSAGES, body)["content"][0]["input"] == {"command": "7"}
    body = body_for(RESPONSES, SUM, tools=[{"type": "shell"}], **forced_call(server, "shell", commands='["ls"]'))
    (call,) = server.json(RESPONSES, body)["output"]
    assert (call["type"], call["action"]) == ("shell_call", {"commands": ["ls"]})
    for path, kind in ((MESSAGES, "computer_20250124"), (RESPONSES, "local_shell"), (RESPONSES, "mcp")):
        assert kind in refusal(server, path, body_for(path, SUM, tools=[ADD_TOOL, {"type": kind, "name": "a"}]))
