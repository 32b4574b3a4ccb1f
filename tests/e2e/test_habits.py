"""What people type and send who come from other servers."""

import json

import pytest
from served import BINARY, DENSE_TOY, ROOT, STORY, SUM, Server, chat_body, command, finish, ids, run, user, wait_until


def refusal(*words):
    result = run([BINARY, *map(str, words)])
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1), result
    return result.stderr


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("serve M --max-model-len 4096", "`--context`"),
        ("serve M --max_model_len=4096", "`--context`"),
        ("serve -m M -c 4096", "without a flag"),
        ("serve -hf OWNER/NAME", "OWNER/NAME`"),
        ("serve M -np 4", "`--parallel`"),
        ("serve M -ngl 99", "every layer"),
        ("serve M --served-model-name x", "`--name`"),
        ("serve M --gpu-memory-utilization 0.9", "`--gpu-memory-gib`"),
        ("run M", "`lockstep chat MODEL`"),
        ("list", "`lockstep models`"),
        ("help", "`lockstep --help`"),
        ("serve M --paralel 4", "Did you mean `--parallel`?"),
        ("serve M --contxet 4", "Did you mean `--context`?"),
        ("srve M", "Did you mean `serve`?"),
        ("serve M --zebra", "`lockstep serve --help` lists them"),
        ("serve M --port 1 --port 2", "--port is given twice"),
        ("serve M --thinking --thinking", "--thinking is given twice"),
        ("serve M --context 4096m", "--context takes a whole number"),
    ],
)
def test_a_habit_is_answered_with_what_to_type(words, advice):
    assert advice in refusal(*words.split())


def test_the_page_for_people_who_switch_holds_the_same_table():
    assert run([BINARY, "--switching"]).stdout in (ROOT / "docs/switching.md").read_text()


def test_a_file_of_flags_as_notepad_saves_it(tmp_path):
    lines = [f'model = "{DENSE_TOY}"', "context = 2k  # tokens", "parallel = 3", "prompt_chunk = 64", "json = true", ""]
    (tmp_path / "flags.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    result = run([BINARY, "info", "--backend", "cpu", "--config", tmp_path / "flags.toml", "--parallel", "2"])
    facts = json.loads(result.stdout)
    assert (facts["architecture"], facts["fits"]) == ("qwen3_5", True)
    assert (facts["plan"]["context"], facts["plan"]["lanes"]) == (2048, 2)
    assert sum(facts["format_bytes"].values()) <= facts["weight_bytes"]

    (tmp_path / "flags.toml").write_text("max-model-len = 4096\n")
    assert "`--context`" in refusal("info", DENSE_TOY, "--config", tmp_path / "flags.toml")
    assert "absent.toml" in refusal("info", DENSE_TOY, "--config", tmp_path / "absent.toml")


def test_a_list_may_be_given_twice():
    with Server("--allow-host", "a.example", "--allow-host", "b.example") as server:
        statuses = [server.fetch("/health", headers={"Host": f"{name}.example"})[0] for name in "abc"]
    assert statuses == [200, 200, 403]


def test_defaults_for_penalties_and_effort_and_a_cap_that_requests_cannot_raise(server):
    settings = {
        "repetition_penalty": 1.7,
        "presence_penalty": 1.5,
        "frequency_penalty": 0.5,
        "reasoning_effort": "none",
    }
    flags = [word for name, value in settings.items() for word in ("--" + name.replace("_", "-"), value)]
    with Server(*flags, "--max-tokens-cap", 40) as capped:
        reply = capped.chat(STORY, max_tokens=500, ignore_eos=True)
        assert (len(ids(reply)), finish(reply)) == (40, "length")
        assert ids(reply) == ids(server.chat(STORY, max_tokens=40, ignore_eos=True, **settings))
        assert reply["system_fingerprint"] != server.chat(SUM)["system_fingerprint"]
        assert capped.prompt_ids(STORY, enable_thinking=True) == server.prompt_ids(STORY, enable_thinking=True)
        assert capped.json("/v1/models")["data"][0]["max_tokens"] == 40


def test_a_template_of_ones_own(server, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{% for m in messages %}[{{ m.role }}: {{ m.content }}]{% endfor %}", encoding="utf-8-sig")
    with Server("--chat-template", template) as own:
        assert own.prompt_text("Hi") == "[user: Hi]"
        assert own.chat(SUM)["system_fingerprint"] != server.chat(SUM)["system_fingerprint"]
    template.write_text("{% for %}")
    result = run(command("serve", DENSE_TOY, "--chat-template", template))
    assert (result.returncode, "--chat-template" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/chat/completions", "lacks /v1"),
        ("/v1/v1/messages", "one /v1 too many"),
        ("/api/tags", "/v1/models lists"),
        ("/props", "/tokenizer_info"),
        ("/v1/embeddings", "/v1/chat/completions"),
    ],
)
def test_a_foreign_route_says_what_is_served(server, path, advice):
    assert advice in server.json(path, {}, status=404)["error"]["message"]


def test_the_log_gives_a_refusals_reason_and_quotes_nothing():
    schema = {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/secret"}}}
    reasons = {
        "prompt is too long": chat_body("secret " * 400),
        "messages[0].role must be": chat_body([{"role": "secret", "content": "x"}]),
        "logit_bias takes token ids": chat_body([user("x")], logit_bias={"secret": 1}),
        "refused by the grammar compiler": chat_body("x", response_format=schema),
    }
    with Server("--context", 256) as server:
        for reason, body in reasons.items():
            server.json("/v1/chat/completions", body, status=400)
            wait_until(lambda reason=reason: reason in server.log())
        assert "secret" not in server.log()


def test_chat_knows_ollamas_commands_and_sends_no_unknown_one(server):
    def chat(*lines):
        return run([BINARY, "chat", server.url, "--temperature", "0"], input="\n".join(lines))

    alone = chat(SUM).stdout
    assert chat(STORY, "/clear", SUM, "/bye", STORY).stdout == chat(STORY).stdout + alone
    unknown = chat("/set verbose")
    assert (unknown.returncode, unknown.stdout, "no command /set" in unknown.stderr) == (1, "", True)
    assert all(chat(line).returncode == 0 for line in ("//set", "/etc/hosts is what?"))


@pytest.fixture
def cache(tmp_path):
    """Two snapshots of one model, which share their config."""
    folder = tmp_path / "models--owner--name"
    for name in ("blobs", "refs"):
        (folder / name).mkdir(parents=True)
    for revision, commit in (("main", "a" * 40), ("old", "b" * 40)):
        (folder / "refs" / revision).write_text(commit)
        (folder / "snapshots" / commit).mkdir(parents=True)
        for file, blob in (("config.json", "shared"), ("model.safetensors", revision)):
            (folder / "blobs" / blob).write_text(blob * 100)
            (folder / "snapshots" / commit / file).symlink_to(f"../../blobs/{blob}")
    return folder


def test_rm_asks_and_keeps_what_another_revision_needs(cache):
    def lockstep(*words, answer=""):
        return run([BINARY, *words], {"HF_HUB_CACHE": str(cache.parent)}, input=answer)

    assert [model["bytes"] for model in json.loads(lockstep("models", "--json").stdout)] == [1000, 900]
    for answer in ("", "n\n"):
        assert lockstep("rm", "owner/name", answer=answer).returncode == 1
    assert "not a hub name" in lockstep("rm", str(cache), "--yes").stderr
    assert lockstep("rm", "https://huggingface.co/owner/name/tree/old?x=1", answer="y\n").stdout == "Freed 340 bytes\n"
    assert sorted(blob.name for blob in (cache / "blobs").iterdir()) == ["main", "shared"]
    assert [model["name"] for model in json.loads(lockstep("models", "--json").stdout)] == ["owner/name"]
    assert lockstep("rm", "hf.co/owner/name", "--yes").returncode == 0
    assert not cache.exists()
    assert "is not in" in lockstep("rm", "owner/name", "--yes").stderr
