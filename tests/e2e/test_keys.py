"""API keys: where they come from, and what they keep apart."""

import pytest
from served import STORY, TOY, Server, cached, chat_body, command, run

CHAT = "/v1/chat/completions"


def status_with(server, key):
    return server.fetch("/v1/models", headers={"Authorization": f"Bearer {key}"})[0]


@pytest.fixture(scope="module")
def two_keys(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.txt"
    path.write_bytes(b"\xef\xbb\xbf# API key\r\n\r\n  sesame \r\n#retired\r\nb#rley\t# Bo's\r\n")
    with Server("--context", 256, "--api-key-file", path, LOCKSTEP_API_KEY="overridden") as server:
        yield server


def test_each_line_of_a_file_is_a_key_and_no_comment_is(two_keys):
    assert [status_with(two_keys, key) for key in ("sesame", "b#rley")] == [200, 200]
    assert {status_with(two_keys, key) for key in ("# API key", "#retired", "retired", "b", "", "overridden")} == {401}


def test_each_key_has_its_own_prompt_cache(two_keys):
    def hits(headers, **fields):
        return cached(two_keys.json(CHAT, chat_body(STORY, max_tokens=1, **fields), headers=headers))

    first, second = {"x-api-key": "sesame"}, {"x-api-key": "b#rley"}
    assert [hits(first), hits(second), hits(first, cache_salt="a"), hits(second, cache_salt="a")] == [0] * 4
    assert hits({"Authorization": "Bearer sesame"}) == hits(second) > 0


def test_a_key_from_the_environment_is_trimmed():
    with Server("--context", 64, LOCKSTEP_API_KEY=" sesame\r\n") as server:
        assert (status_with(server, "sesame"), status_with(server, "")) == (200, 401)


def refusal(*flags, **variables):
    # There is no model, so a server that took the setting would stop with status 1.
    result = run(command("serve", TOY / "nowhere", "--port", 0, *flags), variables)
    assert result.returncode == 2, result.stderr
    assert "sesame" not in result.stderr
    return result.stderr


@pytest.mark.parametrize("blank", ["", " ", "\n"])
def test_a_blank_key_never_turns_the_key_off(blank):
    assert "--api-key is empty" in refusal("--api-key", blank)
    assert "--api-key is empty" in refusal("--api-key", blank, "--allow-no-key", LOCKSTEP_API_KEY="sesame")
    assert "LOCKSTEP_API_KEY is empty" in refusal(LOCKSTEP_API_KEY=blank)


def test_a_key_that_was_not_meant_is_refused():
    assert "--api-key-file is empty" in refusal("--api-key-file", "", LOCKSTEP_API_KEY="sesame")
    assert "--api-key" in refusal("--api-key", "--no-thinking")
    assert "line break" in refusal(LOCKSTEP_API_KEY="sesame\nbarley")


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "holds no key"),
        (b"# sesame\n\n", "holds no key"),
        (b"barley\r\nAPI keys\r\nsesame\r\n", "line 2"),
        ("sesame\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_file_that_is_not_a_list_of_keys_is_refused_by_name(tmp_path, contents, cause):
    (tmp_path / "keys.txt").write_bytes(contents)
    error = refusal("--api-key-file", tmp_path / "keys.txt")
    assert cause in error
    assert "keys.txt" in error
