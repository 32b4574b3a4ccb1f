"""`lockstep chat` and `lockstep generate`, through a pseudo-terminal and through pipes."""

import contextlib
import fcntl
import http.server
import json
import os
import re
import select
import signal
import stat
import struct
import subprocess
import termios
import threading

import pytest
from endless import endless_toy
from served import BINARY, PATIENCE_SECONDS, STORY, SUM, TOY, Server, command, environment, message, user, wait_until

UP, LEFT, CTRL_A, CTRL_C, CTRL_D, CTRL_R = "\x1b[A", "\x1b[D", "\x01", "\x03", "\x04", "\x12"
PROMPT = r"\x1b\[\?2004h.*?> "
GREEDY = ("--temperature", 0, "--max-tokens", 200)


def arguments(subcommand, target, *flags):
    if isinstance(target, str):
        return [BINARY, subcommand, target, *map(str, flags)]
    return command(subcommand, target, *flags)


class Terminal:
    """A program that has a pseudo-terminal as its controlling one, so that Ctrl-C is a signal."""

    def __init__(self, words, home, **variables):
        self.keys, device = os.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
        variables = environment(HOME=str(home), XDG_STATE_HOME="", TERM="xterm", LC_ALL="C", **variables)
        # A test run in the background would pass on its ignoring of SIGINT.
        command = ["env", "--default-signal=INT", "setsid", "--ctty", *words]
        self.process = subprocess.Popen(command, stdin=device, stdout=device, stderr=device, env=variables)
        os.close(device)
        self.unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.keys)

    def _read(self):
        assert select.select([self.keys], [], [], PATIENCE_SECONDS)[0], self.unread
        try:
            self.unread += os.read(self.keys, 65536)
        except OSError:
            return False
        return True

    def until(self, pattern):
        """What was shown up to the end of the next match."""
        while not (found := re.search(pattern.encode(), self.unread, re.DOTALL)):
            assert self._read(), f"it ended before {pattern!r}: {self.unread!r}"
        shown, self.unread = self.unread[: found.end()], self.unread[found.end() :]
        return shown.decode(errors="replace")

    def press(self, keys):
        os.write(self.keys, keys.encode())

    def type(self, keys):
        self.until(PROMPT)
        wait_until(lambda: not termios.tcgetattr(self.keys)[3] & termios.ICANON)
        self.press(keys)

    def say(self, keys):
        """Returns the fingerprint of the reply."""
        self.type(keys + "\r")
        return self.until(r"fingerprint \w{12}")[-12:]

    def status(self):
        while self._read():
            pass
        return self.process.wait(PATIENCE_SECONDS)


def fingerprint(server, messages, **fields):
    return server.chat(messages, **fields)["tensorfold"]["token_sha"]


def history_file(home):
    return home / ".local/state/lockstep/chat_history"


def pipe(words, text=b"", variables=None, **options):
    options = {"stdout": subprocess.PIPE, **options}
    variables = environment(**variables or {})
    return subprocess.run(
        words, input=text, stderr=subprocess.PIPE, env=variables, timeout=PATIENCE_SECONDS, check=False, **options
    )


def assert_fails(result, status, cause):
    assert (result.returncode, result.stdout or b"") == (status, b"")
    assert result.stderr.decode().splitlines()[-1].startswith("error: ")
    assert cause in result.stderr.decode()


@contextlib.contextmanager
def answering(body, status=200):
    """The URL of a server that gives every request this answer."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as mock:
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{mock.server_port}"
        mock.shutdown()


def chunk(text):
    return f"data: {json.dumps({'choices': [{'delta': {'content': text}}]})}\n\n"


@pytest.fixture(params=["model", "url"])
def target(request, server):
    return TOY if request.param == "model" else server.url


def test_a_chat_keeps_its_turns(target, server, tmp_path):
    system = {"role": "system", "content": "Be kind."}
    settings = {"seed": 7, "temperature": 1.5}
    flags = ("--seed", 7, "--temperature", 1.5, "--max-tokens", 200, "--system", "Be kind.")
    first = server.chat([system, user(STORY)], **settings)
    with Terminal(arguments("chat", target, *flags), tmp_path) as terminal:
        terminal.until("Chatting with [^ ]*flash-next")
        terminal.type(STORY + "\r")
        assert message(first)["content"] in terminal.until(first["tensorfold"]["token_sha"] + ", seed 7")
        assert terminal.say(STORY) == fingerprint(
            server, [system, user(STORY), message(first), user(STORY)], **settings
        )
        terminal.type("/new\r")
        assert terminal.say(STORY) == first["tensorfold"]["token_sha"]
        terminal.type("/quit\r")
        assert terminal.status() == 0


def test_editing_pasting_and_the_history(server, tmp_path):
    words = arguments("chat", server.url, *GREEDY)
    pasted = "Repeat: 你好\\n\n\tdrum"
    with Terminal(words, tmp_path) as terminal:
        assert terminal.say(f"is 12 + ?{LEFT}7{CTRL_A}What ") == fingerprint(server, SUM)
        terminal.type("/new\r")
        assert terminal.say("\x1b[200~" + pasted.replace("\n", "\r") + "\x1b[201~") == fingerprint(server, pasted)
        terminal.say("one\x1b\rtwo")
        terminal.type(CTRL_D)
        assert terminal.status() == 0
    history = history_file(tmp_path)
    assert history.read_text().splitlines() == [SUM, "/new", "Repeat: 你好\\\\n\\n\tdrum", "one\\ntwo"]
    assert (stat.S_IMODE(history.stat().st_mode), stat.S_IMODE(history.parent.stat().st_mode)) == (0o600, 0o700)

    with Terminal(words, tmp_path) as terminal:
        assert terminal.say(UP + UP) == fingerprint(server, pasted)
        terminal.type("/new\r")
        assert terminal.say(CTRL_R + "12 + ") == fingerprint(server, SUM)

    kept = history.read_text()
    with Terminal([*words, "--no-history"], tmp_path) as terminal:
        terminal.say("a secret")
    assert history.read_text() == kept


def test_a_history_as_an_editor_left_it(server, tmp_path):
    history = history_file(tmp_path)
    history.parent.mkdir(parents=True)
    history.write_bytes(f"\ufeff{SUM}\r\n\r\nopen line".encode())
    history.chmod(0o644)
    with Terminal(arguments("chat", server.url, *GREEDY), tmp_path) as terminal:
        assert terminal.say(UP + UP) == fingerprint(server, SUM)
    assert history.read_text().splitlines()[-2:] == ["open line", SUM]
    assert stat.S_IMODE(history.stat().st_mode) == 0o600


def test_the_chat_outlives_a_refusal_and_a_history_that_cannot_be_kept(server, tmp_path):
    history_file(tmp_path).mkdir(parents=True)
    with Terminal(arguments("chat", server.url, *GREEDY), tmp_path) as terminal:
        terminal.type("\x1b[200~" + "~" * 3000 + "\x1b[201~\r")
        terminal.until("warning: messages are not being kept.*error: prompt is too long")
        assert terminal.say(SUM) == fingerprint(server, SUM)


@pytest.mark.parametrize("remote", [False, True])
def test_ctrl_c_stops_the_reply_and_not_the_program(tmp_path, remote):
    model = endless_toy(tmp_path)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server(model=model)) if remote else None
        words = arguments("chat", server.url if server else model, "--temperature", 0)
        terminal = stack.enter_context(Terminal(words, tmp_path))
        for _ in range(2):
            terminal.type(STORY + "\r")
            terminal.until("Once")
            terminal.press(CTRL_C)
            terminal.until(r"\[stopped, seed \d+\]")
            wait_until(lambda: not server or server.health()["running"] == 0)
        terminal.type("dropped")
        terminal.until("dropped")
        assert termios.tcgetattr(terminal.keys)[6][termios.VINTR] != CTRL_C.encode(), "a signal could be lost here"
        terminal.press(CTRL_C)
        terminal.type(CTRL_D)
        assert terminal.status() == 0
    assert history_file(tmp_path).read_text() == STORY + "\n"


def test_a_chat_from_a_pipe(server, tmp_path):
    result = pipe(arguments("chat", server.url, *GREEDY), f"\ufeff{SUM}\r\n\r\nHello".encode(), {"HOME": str(tmp_path)})
    first = message(server.chat(SUM))
    second = message(server.chat([user(SUM), first, user("Hello")]))
    assert (result.returncode, result.stdout.decode()) == (0, f"{first['content']}\n{second['content']}\n")
    assert first["reasoning_content"] in result.stderr.decode()
    assert not list(tmp_path.iterdir())


def test_generate_prints_the_answer_alone(target, server):
    expected = message(server.chat(STORY, seed=-3, temperature=1, top_k=5, max_tokens=None))["content"] + "\n"
    flags = ("--seed", -3, "--temperature", 1, "--top-k", 5)
    for prompt, text in (([STORY], "\n"), ([], f"{STORY}\n"), (["-"], f"\ufeff{STORY}\r\n")):
        result = pipe(arguments("generate", target, *prompt, *flags), text.encode())
        assert (result.returncode, result.stdout.decode()) == (0, expected), result.stderr


def test_generate_gives_the_model_both_the_piped_text_and_the_prompt(server):
    words = arguments("generate", server.url, SUM, "--json", "--temperature", 0, "--max-tokens", 8)
    expected = server.chat(f"Red fox.\n\n{SUM}", max_tokens=8)
    late = ["sh", "-c", '(sleep 0.3; echo Red fox.) | "$@"', "sh", *words]
    for result in (pipe(words, b"Red fox.\r\n"), pipe(late), pipe([*late, "--wait-for-input"])):
        reply = json.loads(result.stdout)
        assert (reply["usage"]["prompt_tokens"], message(reply)) == (
            expected["usage"]["prompt_tokens"],
            message(expected),
        )
    result = pipe(arguments("generate", server.url, " 3,", "--raw", "--temperature", 0, "--max-tokens", 3), b"1, 2,")
    assert result.stdout.decode() == server.complete("1, 2, 3,", max_tokens=3)["choices"][0]["text"] + "\n"


def test_generate_does_not_hang_on_an_idle_or_closed_input(server):
    words = arguments("generate", server.url, SUM, *GREEDY)
    idle, never_written = os.pipe()
    result = pipe(words, None, stdin=idle)
    os.close(idle)
    os.close(never_written)
    assert (result.stdout, b"--wait-for-input" in result.stderr) == (b"12 + 7 = 19\n", True)
    assert pipe(["sh", "-c", '"$@" <&-', "sh", *words]).stdout == b"12 + 7 = 19\n"


def test_generate_as_json_and_raw(server):
    result = pipe(arguments("generate", server.url + "/v1/", SUM, "--json", "--no-thinking", *GREEDY))
    assert json.loads(result.stdout)["tensorfold"]["token_sha"] == fingerprint(server, SUM, enable_thinking=False)
    assert result.stderr == b""

    result = pipe(arguments("generate", server.url, "--raw", "--temperature", 0, "--max-tokens", 3), b"1, 2, 3,")
    assert result.stdout.decode() == server.complete("1, 2, 3,", max_tokens=3)["choices"][0]["text"] + "\n"
    assert (result.returncode, b"was cut" in result.stderr) == (0, True)


def test_generate_with_a_key():
    with Server("--context", 512, "--api-key", "sesame") as server:
        words = arguments("generate", server.url, SUM, *GREEDY)
        assert_fails(pipe(words), 1, "--api-key")
        assert pipe([*words, "--api-key", "sesame"]).stdout == b"12 + 7 = 19\n"
        assert pipe(words, variables={"LOCKSTEP_API_KEY": "sesame"}).stdout == b"12 + 7 = 19\n"
        assert_fails(pipe([*words, "--api-key", "a\r\nHost: b"]), 1, "control character")
    assert_fails(pipe(words), 1, f"cannot reach {server.url}")


def test_generate_fails_clearly(target):
    words = arguments("generate", target, *(("--context", 512) if target == TOY else ()))
    assert_fails(pipe(words, b"word " * 3000), 1, "prompt is too long")
    assert_fails(pipe(words, b" \n"), 1, "the prompt is empty")
    assert_fails(pipe(words, "Hello".encode("utf-16")), 1, "not UTF-8")
    assert_fails(pipe([*words, "--seed", "many"]), 2, "--seed")
    assert_fails(pipe([*words, "--raw", "--system", "x", "Hi"]), 1, "--raw")
    with open("/dev/full", "wb") as full:
        assert_fails(pipe([*words, SUM], stdout=full), 1, "No space left")


def test_a_url_that_is_misused(server):
    assert_fails(pipe(arguments("generate", server.url, SUM, "--drafts", 0)), 1, "--drafts is for a model")
    assert_fails(pipe(arguments("generate", server.url.removeprefix("http://"), SUM)), 1, f"such as {server.url}")


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (200, chunk(""), "ended before the reply did"),
        (200, 'data: {"error": {"message": "the device is lost"}}\n\ndata: [DONE]\n\n', "the device is lost"),
        (200, "data: <html>\n\n", "not that of OpenAI's API"),
        (307, "", "status 307"),
        (502, "<html>Bad Gateway</html>", "status 502"),
    ],
)
def test_an_answer_that_is_not_a_reply(status, body, cause):
    with answering(body, status) as url:
        assert_fails(pipe(arguments("generate", url, SUM)), 1, cause)


def test_a_reply_cannot_drive_the_terminal(tmp_path):
    text = "a\x1b]0;title\x07b\x9b2J\tc"
    with answering(chunk(text) + "data: [DONE]\n\n") as url:
        assert pipe(arguments("generate", url, SUM)).stdout.decode() == text + "\n"
        with Terminal(arguments("generate", url, SUM), tmp_path) as terminal:
            assert terminal.until("\n") == "a\\x1b]0;title\\x07b\\x9b2J\tc\r\n"
            assert terminal.status() == 0


def test_ctrl_c_ends_generate(tmp_path):
    with Terminal(arguments("generate", endless_toy(tmp_path), "--temperature", 0), tmp_path) as terminal:
        terminal.until("end it with Ctrl-D")
        terminal.press(f"{STORY}\r{CTRL_D}")
        terminal.until("Once")
        terminal.press(CTRL_C)
        assert terminal.status() == -signal.SIGINT
