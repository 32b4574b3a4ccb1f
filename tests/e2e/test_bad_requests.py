import json
import socket

import pytest
from served import SUM, TOOLS, chat_body, ids, user

CHAT = "/v1/chat/completions"
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def assert_refused(server, path, body, field):
    error = server.json(path, body, status=400)["error"]
    assert (error["type"], error["param"]) == ("invalid_request_error", field)
    assert field in error["message"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": "Hello"}, "messages"),
        ({"messages": [user("a"), 5]}, "messages[1]"),
        ({"messages": [user("a"), {"role": "robot"}]}, "messages[1].role"),
        ({"messages": [{"content": "a"}]}, "messages[0].role"),
        ({"messages": [user(5)]}, "messages[0].content"),
        ({"messages": [user([{"type": "text", "text": "a"}, IMAGE])]}, "messages[0].content[1]"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": 1.5}, "top_k"),
        ({"min_p": 2}, "min_p"),
        ({"seed": "x"}, "seed"),
        ({"max_tokens": -3}, "max_tokens"),
        ({"min_tokens": 201}, "min_tokens"),
        ({"n": 0}, "n"),
        ({"n": 10**6}, "n"),
        ({"stream": "yes"}, "stream"),
        ({"stop": 5}, "stop"),
        ({"stop": ["a", 5]}, "stop[1]"),
        ({"stop_token_ids": [900000]}, "stop_token_ids[0]"),
        ({"logit_bias": {"900000": 1}}, "logit_bias"),
        ({"logit_bias": {"5": 1000}}, "logit_bias.5"),
        ({"top_logprobs": 21}, "top_logprobs"),
        ({"frequency_penalty": 3}, "frequency_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice.function.name"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "regex"),
        ({"regex": "(a"}, "regex"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"modalities": ["text", "audio"]}, "modalities[1]"),
    ],
)
def test_a_bad_chat_field_is_named(server, fields, named):
    assert_refused(server, CHAT, {**chat_body(SUM), **fields}, named)


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("/v1/completions", {}, "prompt"),
        ("/v1/completions", {"prompt": ""}, "prompt"),
        ("/v1/completions", {"prompt": []}, "prompt"),
        ("/v1/completions", {"prompt": [1, -1]}, "prompt[1]"),
        ("/v1/completions", {"prompt": [[1], [2, 900000]]}, "prompt[1][1]"),
        ("/v1/completions", {"prompt": "a", "suffix": "b"}, "suffix"),
        ("/v1/completions", {"prompt": "a", "best_of": 3}, "best_of"),
        ("/v1/completions", b'{"prompt": "a", "temperature": 1e999}', "temperature"),
        ("/v1/responses", {"input": [5]}, "input[0]"),
        ("/v1/responses", {"input": "a", "background": True}, "background"),
        ("/detokenize", {"tokens": [900000]}, "tokens[0]"),
    ],
)
def test_a_bad_field_is_named_on_other_routes(server, path, body, named):
    assert_refused(server, path, body, named)


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"null", b'{"a": NaN}', b"\xff\xfe", b"[" * 100000])
def test_a_body_that_is_no_json_object(server, body):
    assert "request" in server.json(CHAT, body, status=400)["error"]["message"]
    assert server.json("/v1/messages", body, status=400)["type"] == "error"


def test_extreme_values_that_have_a_meaning(server):
    greedy = ids(server.chat(SUM))
    assert ids(server.chat(SUM, temperature=1e-40, unknown_field={"a": 1}, stop=None, tools=[])) == greedy
    sampled = {"temperature": 2, "seed": 1, "max_tokens": 20}
    assert ids(server.chat(SUM, top_k=4000000000, **sampled)) == ids(server.chat(SUM, top_k=0, **sampled))
    assert ids(server.json(CHAT, b"\xef\xbb\xbf" + json.dumps(chat_body(SUM), indent=2).encode())) == greedy


@pytest.mark.parametrize("character", ["q", "\n"])
def test_a_huge_message_is_counted_and_refused(server, character):
    error = server.json(CHAT, chat_body(f"a{character * 400000}a"), status=400)["error"]
    assert error["code"] == "context_length_exceeded"


def test_routes_methods_and_broken_http(server):
    assert "/v1/embeddings" in server.json("/v1/embeddings", {}, status=404)["error"]["message"]
    assert "POST" in server.json(CHAT, status=405)["error"]["message"]
    too_large = b"POST /tokenize HTTP/1.1\r\nContent-Length: 999999999999\r\n\r\n"
    for request, status in ((b"hello there\r\n\r\n", b"400"), (too_large, b"413")):
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(request)
            assert connection.recv(4096).split()[1] == status


def test_one_connection_serves_a_stream_a_refusal_and_a_chunked_body(server):
    connection = server.send(CHAT, chat_body(SUM, stream=True))
    first = connection.sock
    assert connection.getresponse().read().endswith(b"data: [DONE]\n\n")
    connection.request("POST", CHAT, b"{}")
    assert b"messages" in connection.getresponse().read()
    connection.request("POST", "/tokenize", iter([b'{"prompt"', b': "a"}']), {"Expect": "100-continue"})
    assert json.loads(connection.getresponse().read())["count"] == 1
    assert connection.sock is first
    connection.close()
