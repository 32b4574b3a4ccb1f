import json

import pytest
from served import TOY, Server, finish, ids, token_id

COMPLETIONS = "/v1/completions"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_text_and_ids_are_the_same_prompt(server, openai_client):
    text = "<|im_start|>user\nHello<|im_end|>\n"
    tokens = server.json("/tokenize", {"prompt": text, "add_special_tokens": False})["tokens"]
    assert tokens[0] == token_id("<|im_start|>")
    assert server.json("/detokenize", {"tokens": tokens})["prompt"] == text
    by_text, by_ids = (
        openai_client.completions.create(model="toy", prompt=prompt, max_tokens=12, temperature=0, logprobs=2)
        for prompt in (text, tokens)
    )
    assert by_text.choices == by_ids.choices
    assert server.json("/tokenizer_info")["eos_token"] == "<|im_end|>"


def test_scores_are_within_the_golden_limit(server):
    golden = json.loads((TOY / "golden.json").read_text())["scores"][0]
    reply = server.complete(golden["ids"], echo=True, max_tokens=0, logprobs=1)
    first, *scores = reply["choices"][0]["logprobs"]["token_logprobs"]
    errors = [abs(ours - theirs) for ours, theirs in zip(scores, golden["logprobs"], strict=True)]
    assert first is None
    assert sum(errors) / len(errors) < golden["limit"]
    assert (finish(reply), reply["usage"]["completion_tokens"]) == ("length", 0)


def test_echo_over_a_list_gives_what_an_evaluation_reads(server):
    chat = server.chat("Hello")
    to_the_end = chat["choices"][0]["prompt_token_ids"] + ids(chat)[:-1]
    prompts = [[7], to_the_end, to_the_end[:9]]
    reply = server.complete(prompts, echo=True, max_tokens=1, logprobs=1)
    for index, (prompt, choice) in enumerate(zip(prompts, reply["choices"], strict=True)):
        logprobs = choice["logprobs"]
        assert choice["index"] == index
        assert {len(column) for column in logprobs.values()} == {len(prompt) + 1}
        assert logprobs["token_logprobs"][-1] == max(logprobs["top_logprobs"][-1].values())
        assert logprobs == server.complete(prompt, echo=True, max_tokens=1, logprobs=1)["choices"][0]["logprobs"]
    assert reply["choices"][1]["logprobs"]["tokens"][-1] == "<|im_end|>"
    assert reply["usage"]["prompt_tokens"] == sum(map(len, prompts))


def test_offsets_point_into_the_text(server):
    choice = server.complete("Zoë and the owl", echo=True, logprobs=0, max_tokens=5)["choices"][0]
    assert choice["text"].startswith("Zoë and the owl")
    for token, offset in zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True):
        assert token.startswith(("bytes:", "<|")) or choice["text"][offset:].startswith(token)


def test_a_stream_has_a_chunk_a_round_and_joins_to_the_whole(server):
    body = {"prompt": "Once there was", "max_tokens": 20, "seed": 4, "echo": True, "logprobs": 2, "draft": False}
    body["ignore_eos"] = True
    whole = server.json(COMPLETIONS, body)["choices"][0]
    chunks = [chunk["choices"][0] for chunk in server.events(COMPLETIONS, body)]
    assert [chunk["finish_reason"] for chunk in chunks] == [None] * 20 + ["length"]
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"]
    for name, column in whole["logprobs"].items():
        assert [entry for chunk in chunks for entry in chunk["logprobs"][name]] == column


def test_a_byte_that_is_no_character_becomes_a_replacement(server):
    lone = server.json("/tokenize", {"prompt": "\u009c"})["tokens"][-1]
    body = {"prompt": "a", "max_tokens": 2, "temperature": 0, "logit_bias": {lone: 100}, "logprobs": 0}
    chunks = [chunk["choices"][0] for chunk in server.events(COMPLETIONS, body)]
    assert "".join(chunk["text"] for chunk in chunks) == "\ufffd\ufffd"
    assert chunks[0]["logprobs"]["tokens"][0] == "bytes:\\x9c"


def test_a_reply_is_clamped_to_the_room_left_and_a_prompt_is_never_cut():
    with Server("--context", 512, "--drafts", 5) as server:
        for limit in (None, 10**12):
            reply = server.complete([7] * 509, max_tokens=limit, ignore_eos=True)
            assert (len(ids(reply)), finish(reply)) == (3, "length")
        assert ids(server.complete([7] * 512)) == []
        error = server.json(COMPLETIONS, {"prompt": [7] * 513, "stream": True}, status=400)["error"]
        assert error["code"] == "context_length_exceeded"
        assert error["message"] == (
            "prompt is too long: 513 tokens > 512 maximum. This model's maximum context length is 512 tokens."
        )
