"""Images in each dialect and command."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import numpy as np
import openai
import pytest
from pictures import QUESTION, SEEING_TOY, encoded, image_part, noise, refusal, saved, scores, scores_after, url
from safetensors.numpy import save_file
from served import BINARY, TOY, Server, cached, command, ids, message, run, user
from training import read_tensors

SHOT = noise(96, 64)
PADS = "<|vision_start|>" + "<|image_pad|>" * 6 + "<|vision_end|>"
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(SHOT)}}
SAMPLED = {"temperature": 1.5, "seed": 4}
CALL = {"id": "call_1", "type": "function", "function": {"name": "look", "arguments": "{}"}}


def test_the_real_clients_send_one_in_a_turn_and_in_a_result(seeing):
    def sent(answer):
        return answer.model_extra["tensorfold"]["token_sha"]

    gpt = openai.OpenAI(base_url=f"{seeing.url}/v1", api_key="unused", max_retries=0)
    claude = anthropic.Anthropic(base_url=seeing.url, api_key="unused", max_retries=0)
    common = {"model": "any", "extra_body": {**SAMPLED, "enable_thinking": False}}
    item = {"type": "input_image", "image_url": url(SHOT), "detail": "auto"}
    chat = [
        user([image_part(SHOT), QUESTION]),
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "call_1", "content": [image_part(SHOT)]},
    ]
    messages = [
        user([BLOCK, QUESTION]),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "call_1", "name": "look", "input": {}}]},
        user([{"type": "tool_result", "tool_use_id": "call_1", "content": [BLOCK]}]),
    ]
    items = [
        user([item, {**QUESTION, "type": "input_text"}]),
        {"type": "function_call", "call_id": "call_1", **CALL["function"]},
        {"type": "function_call_output", "call_id": "call_1", "output": [item]},
    ]
    text = seeing.prompt_text(chat, enable_thinking=False)
    assert f"user\n{PADS}What is this?" in text
    assert f"<tool_response>\n{PADS}\n</tool_response>" in text
    first = gpt.chat.completions.create(messages=chat, max_tokens=20, **common)
    assert sent(claude.messages.create(messages=messages, max_tokens=20, **common)) == sent(first)
    assert sent(gpt.responses.create(input=items, max_output_tokens=20, **common)) == sent(first)
    assert claude.messages.count_tokens(messages=messages, **common).input_tokens == first.usage.prompt_tokens
    assert gpt.responses.input_tokens.count(input=items, **common).input_tokens == first.usage.prompt_tokens

    def result_scores(image):
        return scores_after(seeing, [*chat[:2], {**chat[2], "content": [image_part(image)]}])

    assert result_scores(SHOT) != result_scores(noise(96, 64, 1))


def test_other_shapes_of_a_part(seeing):
    for part in ({"type": "image_url", "image_url": url(SHOT)}, {"type": "image", "image": url(SHOT)}, BLOCK):
        assert scores(seeing, part) == scores(seeing, image_part(SHOT))
    assert f"{PADS}Hello" in seeing.prompt_text([{**user("Hello"), "images": [encoded(SHOT)]}])


def test_a_resent_history_decodes_and_encodes_nothing_twice(seeing):
    def work():
        return [seeing.metric(f"lockstep_{name}_total") for name in ("decoded_files", "encoded_pictures")]

    history = [user([*(image_part(noise(64, 96, 100 + seed)) for seed in range(40)), QUESTION])]
    before = work()
    seeing.prompt_ids(history)
    assert work() == before
    first = seeing.chat(history, max_tokens=4)
    assert work() == [count + 40 for count in before]
    history += [message(first), user("And now?")]
    second = seeing.chat(history, max_tokens=8, **SAMPLED)
    assert work() == [count + 40 for count in before]
    assert cached(second) >= first["usage"]["prompt_tokens"] - 1
    assert ids(seeing.chat(history, max_tokens=8, cache_salt="fresh", **SAMPLED)) == ids(second)


def test_a_typed_pad_is_text(seeing):
    tokens = seeing.prompt_ids([user([{"type": "text", "text": PADS}, image_part(SHOT)])])
    assert tokens.count(1011) == 6


def test_what_it_cannot_see(seeing):
    assert "file ids" in refusal(seeing, {"type": "image", "source": {"type": "file", "file_id": "file_1"}})
    assert "audio input is not served" in refusal(seeing, {"type": "input_audio", "input_audio": {"data": "AA"}})
    for path in (str(SEEING_TOY / "wide.png"), f"file://{SEEING_TOY}/wide.png"):
        assert "the server reads no files" in refusal(seeing, image_part(path))
    large = {**BLOCK, "source": {**BLOCK["source"], "data": encoded(noise(600, 600))}}
    assert "larger than" in refusal(seeing, {**large, "transformations": {"oversized_image": "error"}})


def test_flags(seeing):
    large = image_part(noise(256, 256))
    with Server("--picture-tokens", 16, model=SEEING_TOY) as small, Server("--no-vision", model=SEEING_TOY) as blind:
        assert scores(seeing, large)[0] - scores(small, large)[0] == 64 - 16
        assert "without a vision tower" in refusal(blind, large)
        assert ids(blind.chat("Hello")) == ids(seeing.chat("Hello"))
        models = [one.json("/v1/models")["data"][0] for one in (seeing, small, blind)]
    assert len({model["system_fingerprint"] for model in models}) == 3
    assert ["image" in model["input_modalities"] for model in models] == [True, True, False]
    with Server("--chat-template", TOY / "chat_template.jinja", model=SEEING_TOY) as other:
        assert "does not show each image" in refusal(other, large)


@pytest.fixture
def site():
    class Pages(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            target = self.path.partition("/to/")[2]
            self.send_response(302 if target else 200 if self.path == "/shot" else 404)
            self.send_header("Location", target)
            self.end_headers()
            self.wfile.write(saved(self.server.image))

    with ThreadingHTTPServer(("127.0.0.1", 0), Pages) as listed, ThreadingHTTPServer(("127.0.0.1", 0), Pages) as other:
        for one in (listed, other):
            one.asked, one.image, one.url = [], SHOT, f"http://127.0.0.1:{one.server_port}"
            threading.Thread(target=one.serve_forever, args=(0.01,)).start()
        yield listed, other
        listed.shutdown()
        other.shutdown()


def test_web_addresses_need_their_host_listed(seeing, site):
    listed, other = site
    assert "--media-hosts" in refusal(seeing, image_part(f"{listed.url}/shot"))
    assert listed.asked == []
    with Server("--media-hosts", f"127.0.0.1:{listed.server_port}", model=SEEING_TOY) as server:
        assert scores(server, image_part(f"{listed.url}/to//shot")) == scores(seeing, image_part(SHOT))
        listed.image = noise(96, 64, 1)
        assert scores(server, image_part(f"{listed.url}/to//shot")) == scores(seeing, image_part(listed.image))
        for address in (
            f"{other.url}/shot",
            f"{listed.url}@127.0.0.1:{other.server_port}/shot",
            f"{listed.url}/to/{other.url}/shot",
            f"{listed.url}/to/file://{SEEING_TOY}/wide.png",
        ):
            assert "--media-hosts" in refusal(server, image_part(address))
        assert "404" in refusal(server, image_part(f"{listed.url}/gone"))
    assert other.asked == []


def test_batch_generate_and_chat_take_them(seeing, tmp_path):
    path = tmp_path / "a shot, saved.png"
    SHOT.save(path)
    body = {"messages": [user([image_part(SHOT), image_part(SHOT), QUESTION])], "max_tokens": 12, **SAMPLED}
    expected = seeing.json("/v1/chat/completions", body)["tensorfold"]["token_sha"]
    assert seeing.chat(QUESTION["text"], max_tokens=12, **SAMPLED)["tensorfold"]["token_sha"] != expected
    (tmp_path / "in.jsonl").write_text(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}))
    assert run(command("batch", SEEING_TOY, tmp_path / "in.jsonl", tmp_path / "out.jsonl")).returncode == 0
    assert expected in (tmp_path / "out.jsonl").read_text()

    flags = ("--temperature", "1.5", "--seed", "4", "--max-tokens", "12", "--image", str(path))
    words = command("generate", SEEING_TOY, QUESTION["text"], *flags, "--image", path, "--json")
    assert expected in run(words, input="").stdout
    assert expected in run([BINARY, "chat", seeing.url, *flags], input=f"/image '{path}'\n{QUESTION['text']}\n").stderr
    assert "in.jsonl: it is not a JPEG" in run([BINARY, "chat", seeing.url, "--image", tmp_path / "in.jsonl"]).stderr


def test_a_tower_as_mlx_stores_it(seeing, tmp_path):
    model = shutil.copytree(SEEING_TOY, tmp_path / "mlx")
    tensors = {
        name.replace("model.visual.", "vision_tower."): np.moveaxis(values, 1, -1).copy()
        if values.ndim == 5
        else values
        for name, values in read_tensors(model / "tower.safetensors").items()
    }
    save_file(tensors, model / "tower.safetensors")
    index = model / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model.visual.", "vision_tower."))
    with Server(model=model) as server:
        (found, *_), (expected, *_) = (scores(one, image_part(SHOT))[1] for one in (server, seeing))
    # The patch's columns are summed in another order.
    for one, other in zip(found["top_logprobs"], expected["top_logprobs"], strict=True):
        assert one["logprob"] == pytest.approx(other["logprob"], abs=0.15)

    config = json.loads((model / "config.json").read_text())
    config["vision_config"]["deepstack_visual_indexes"] = [1]
    (model / "config.json").write_text(json.dumps(config))
    error = run([BINARY, "info", model]).stderr
    assert "deepstack_visual_indexes" in error
    assert "--no-vision" in error
    assert run([BINARY, "info", model, "--no-vision"]).returncode == 0
