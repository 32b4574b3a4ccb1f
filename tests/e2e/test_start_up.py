import json
import shlex
import shutil
import socket

import pytest
from served import BINARY, DENSE_TOY, SUM, Server, chat_body, command, run


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(DENSE_TOY, tmp_path / "model")


def assert_one_line(arguments, cause):
    result = run(arguments)
    errors = [line for line in result.stderr.splitlines() if "error" in line]
    assert result.returncode in (1, 2), result.stderr
    assert errors == result.stderr.splitlines()[-1:]
    assert cause in errors[0]


def serve(model, *flags):
    return command("serve", model, *flags)


def edit_config(model, **changes):
    config = json.loads((model / "config.json").read_text())
    for scope in (config, config.get("text_config", {})):
        scope.update({key: value for key, value in changes.items() if key in scope})
    (model / "config.json").write_text(json.dumps(config))


def test_the_welcome_has_the_plan_and_a_request_that_works(server):
    for word in ("weights", "lanes", "pages", "left"):
        assert word in server.welcome.lower()
    words = shlex.split(next(line for line in server.welcome.splitlines() if "curl" in line))
    assert server.json(words[1].removeprefix(server.url), words[-1].encode())["choices"][0]["message"]["content"]


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file(copy, name):
    (copy / name).unlink()
    assert_one_line(serve(copy), name.removeprefix("model"))


def test_a_cut_off_shard(copy):
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1000])
    assert_one_line(serve(copy), "model.safetensors")


def test_a_missing_tensor(copy):
    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes().replace(b"layers.1.mlp.up_proj", b"layers.1.mlp.xx_proj", 1))
    assert_one_line(serve(copy), "layers.1.mlp.up_proj")


def test_a_wrong_shape(copy):
    edit_config(copy, intermediate_size=96)
    assert_one_line(serve(copy), "mlp.")


def test_an_unknown_architecture(copy):
    edit_config(copy, model_type="mystery", architectures=["Mystery"])
    assert_one_line(serve(copy), "ystery")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--parallel", 0], "--parallel"),
        (["--drafts", "many"], "--drafts"),
        (["--confidence", 2], "--confidence"),
        (["--kv-cache", "int4"], "--kv-cache"),
        (["--ablate", "everything"], "--ablate"),
        (["--backend", "tpu"], "--backend"),
        (["--context", 10**9], "context"),
        (["--no-such-flag"], "--no-such-flag"),
    ],
)
def test_a_bad_flag(flags, cause):
    assert_one_line(serve(DENSE_TOY, *flags), cause)


def test_a_model_that_is_nowhere(tmp_path):
    assert_one_line(serve(tmp_path / "nowhere"), "nowhere")
    assert_one_line([BINARY, "pull", "nobody/nothing"], "nobody/nothing")


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_one_line(serve(DENSE_TOY, "--port", port), str(port))


def test_an_error_of_the_template_is_the_requests_and_completions_go_on(copy):
    (copy / "chat_template.jinja").write_text("{{ raise_exception('no chats today') }}")
    with Server("--context", 64, model=copy) as server:
        error = server.json("/v1/chat/completions", chat_body(SUM), status=400)["error"]
        assert "no chats today" in error["message"]
        assert server.complete("a", max_tokens=2)["usage"]["completion_tokens"] > 0
