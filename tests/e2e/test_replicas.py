"""The routers' set-ups in deploy/, each in front of two servers on loopback."""

import contextlib
import os
import socket
import subprocess
from pathlib import Path

import pytest
from served import (
    DENSE_TOY,
    ENDLESS,
    ROOT,
    STORY,
    Client,
    Server,
    chat_body,
    environment,
    ids,
    message,
    parse_events,
    program,
    user,
    wait_until,
)

CHAT = "/v1/chat/completions"
KEY = "sesame"
SYSTEM = {"role": "system", "content": "Be brief."}


class Keyed(Client):
    def send(self, path, body=None, headers=None, **options):
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}", **(headers or {})}
        return super().send(path, body, headers=headers, **options)


def free_ports(count):
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def haproxy(port, _, servers, folder):
    config = (ROOT / "deploy/haproxy.cfg").read_text()
    for shipped, used in zip((8000, 8081, 8082), (port, *(server.port for server in servers)), strict=True):
        assert config.count(f"127.0.0.1:{shipped}\n") == 1
        config = config.replace(f"127.0.0.1:{shipped}\n", f"127.0.0.1:{used}\n")
    (folder / "haproxy.cfg").write_text(config)
    return [program("haproxy"), "-db", "-f", folder / "haproxy.cfg"]


def vllm_router(port, metrics_port, servers, _):
    path = f"PATH={Path(program('vllm-router')).parent}{os.pathsep}{os.environ['PATH']}"
    flags = ["--port", str(port), "--prometheus-port", str(metrics_port), "--api-key", KEY]
    return ["env", path, ROOT / "deploy/vllm-router.sh", *(server.url for server in servers), *flags]


class Replicas:
    def __init__(self, router, servers):
        self.router = router
        self.servers = servers
        self.clients = [Keyed(server.port) for server in servers]

    def counts(self, metric):
        return [client.metric(metric) for client in self.clients]

    def ask(self, path, body, **options):
        """The reply, which replica gave it, and how many tokens that found in its cache."""
        read, cached = self.counts("lockstep_prompt_tokens_total"), self.counts("lockstep_cached_tokens_total")
        reply = self.router.json(path, body, **options)
        (which,) = [i for i, now in enumerate(self.counts("lockstep_prompt_tokens_total")) if now > read[i]]
        return reply, which, self.counts("lockstep_cached_tokens_total")[which] - cached[which]

    def busy(self):
        return [client.health()["running"] for client in self.clients]


@contextlib.contextmanager
def replicas_behind(router, folder):
    with contextlib.ExitStack() as stack:
        flags = ("--context", 32768, "--api-key", KEY)
        servers = [stack.enter_context(Server(*flags, model=DENSE_TOY)) for _ in range(2)]
        port, metrics_port = free_ports(2)
        process = subprocess.Popen(router(port, metrics_port, servers, folder), env=environment(), cwd=folder)
        stack.callback(process.wait)
        stack.callback(process.kill)

        def is_up():
            assert process.poll() is None
            with contextlib.suppress(ConnectionError):
                return Keyed(port).fetch("/health")[0] == 200

        wait_until(is_up)
        yield Replicas(Keyed(port), servers)


def opening(number):
    return f"{number} " * 40 + STORY


def as_chat(messages):
    return CHAT, chat_body(messages, max_tokens=2)


def as_response(messages):
    return "/v1/responses", {"input": messages, "max_output_tokens": 2}


def as_anthropic(messages):
    blocks = [{**one, "content": [{"type": "text", "text": one["content"]}]} for one in messages if one != SYSTEM]
    return "/v1/messages", {"system": SYSTEM["content"], "messages": blocks, "max_tokens": 2}


@pytest.mark.parametrize(
    ("router", "dialects"), [(haproxy, [as_chat, as_response, as_anthropic]), (vllm_router, [as_chat, as_response])]
)
def test_a_chat_stays_on_the_replica_that_holds_its_prefix(tmp_path, router, dialects):
    with replicas_behind(router, tmp_path) as replicas:
        for index, dialect in enumerate(dialects):
            chats = [[SYSTEM] * (number % 2) + [user(opening(10 * index + number))] for number in range(8)]
            homes = [replicas.ask(*dialect(chat))[1] for chat in chats[:4]]
            # An idle vllm-router sends every new chat to one replica, so the rest start while that one is busy.
            with contextlib.closing(replicas.router.send("/v1/completions", {**ENDLESS, "prompt": "x" * index + "y"})):
                wait_until(lambda: any(replicas.busy()))
                homes += [replicas.ask(*dialect(chat))[1] for chat in chats[4:]]
            wait_until(lambda: not any(replicas.busy()))
            assert set(homes) == {0, 1}

            for turn in range(2):
                for chat, home in zip(chats, homes, strict=True):
                    chat.extend([{"role": "assistant", "content": "Once."}, user(f"And then, {turn}?")])
                    _, which, cached = replicas.ask(*dialect(chat))
                    assert which == home
                    assert cached >= 40


def test_haproxy_knows_a_chat_by_a_name_and_past_its_buffer(tmp_path):
    def homes(request):
        """Of eight chats. Each is asked twice running, which taking turns would split."""
        found = []
        for number in range(8):
            (home,) = {replicas.ask(CHAT, **request(number, turn))[1] for turn in range(2)}
            found.append(home)
        return set(found)

    def body(text, **fields):
        return chat_body(text, max_tokens=1, **fields)

    with replicas_behind(haproxy, tmp_path) as replicas:
        assert homes(lambda n, turn: {"body": body(f"{n} {turn}"), "headers": {"X-Session-ID": f"chat {n}"}}) == {0, 1}
        assert homes(lambda n, turn: {"body": body(f"{n} {turn}", prompt_cache_key=f"chat {n}")}) == {0, 1}
        assert homes(lambda n, turn: {"body": body(f"{n} {turn}", metadata={"user_id": f"chat {n}"})}) == {0, 1}
        assert homes(lambda n, turn: {"body": body(opening(n), unknown=str(turn) * 1000000)}) == {0, 1}


@pytest.mark.parametrize("router", [haproxy, vllm_router])
def test_when_a_replica_is_killed_the_other_gives_the_same_reply(tmp_path, router):
    body = chat_body(STORY, temperature=1.5, top_p=0.95, seed=7, max_tokens=60)
    with replicas_behind(router, tmp_path) as replicas:
        first, which, _ = replicas.ask(CHAT, body)
        assert ids(replicas.router.json(CHAT, {**body, "seed": 8})) != ids(first)
        killed = replicas.servers[which]
        killed.expected_status = -9
        killed.process.kill()
        killed.process.wait()

        again = replicas.router.json(CHAT, body)
        assert (ids(again), message(again)) == (ids(first), message(first))
        status, stream = replicas.router.fetch(CHAT, {**body, "stream": True})
        assert (status, ids(parse_events(stream)[-1])) == (200, ids(first))
        replicas.router.json(CHAT, body, status=401, headers={"Authorization": "Bearer wrong"})


def test_a_rendered_prompt_is_the_one_that_is_served(server):
    tokens = server.prompt_ids(STORY)
    assert server.json(f"{CHAT}/render", chat_body(STORY, stream=True))["token_ids"] == tokens
    assert server.json("/v1/responses/render", {"input": STORY})["token_ids"] == tokens
    prompts = server.json("/v1/completions/render", {"prompt": [[1, 2], [3]], "cache_salt": "mine"})
    assert [(one["token_ids"], one["cache_salt"]) for one in prompts] == [([1, 2], "mine"), ([3], "mine")]
