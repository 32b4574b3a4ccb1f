"""A short run of tools/soak.py, and proof that its judges can fail."""

import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from served import ROOT, TOY, Server, command, environment, wait_until
from soak import check_growth

from benchmarks.client import Client
from soaking.pool import CHAT, Entry
from soaking.visits import Fault, Visitor
from soaking.watch import Holdings, Watch


def test_a_short_soak(tmp_path):
    log = tmp_path / "server.log"
    serve = shlex.join(command("serve", TOY, "--port", 0, "--context", 1024, "--prompt-cache-gib", 0.01))
    sizes = ["--requests", "500", "--pool", "60", "--stalls", "1"]
    # No time limit here: the tool has its own for each wait, and a kill would leave its server running.
    soak = [sys.executable, ROOT / "tools/soak.py", serve, *sizes, "--server-log", log]
    done = subprocess.run(soak, capture_output=True, text=True, env=environment(), check=False)
    assert done.returncode == 0, done.stdout + done.stderr + log.read_text()[-4000:]
    assert int(re.search(r"500 requests; (\d+) finished replies equal", done.stdout)[1]) > 300


def test_the_memory_of_a_burst_of_large_requests_goes_back():
    with Server("--context", 256) as server:
        watch = Watch(Client(server.url), server.process.pid)
        if watch.sanitized:
            pytest.skip("a sanitizer has its own heap")
        body = {"messages": [{"role": "user", "content": "one two three " * 50_000}]}
        with ThreadPoolExecutor(12) as threads:
            list(threads.map(lambda _: server.json("/v1/chat/completions/render", body), range(36)))
        wait_until(lambda: watch.at_rest().memory_mib < watch.first.memory_mib + 12)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("part", ["token_sha256", "content", "logprob", "finish_reason"])
def test_any_difference_from_the_solo_run_is_a_fault(server, stream, part):
    pool = []
    visitor = Visitor(Client(server.url), pool, context=2048, seed=1)
    body = {"messages": [{"role": "user", "content": "Hi"}], "enable_thinking": False, "stream": stream}
    entry = visitor.solo(CHAT, {**body, "n": 2, "seed": 1, "max_tokens": 3, "logprobs": True})
    pool.append(entry)
    visitor.ask()
    pool[0] = Entry(entry.path, entry.body, {**entry.solo, (1, part): entry.solo[1, part] + "x"})
    with pytest.raises(Fault, match=f"{part} of choice 1"):
        visitor.ask()
    visitor.kept.close()


def test_memory_that_keeps_growing_is_a_fault():
    check_growth([Holdings(min(50 + 5 * lap, 60), 900, 8) for lap in range(10)], limit_mib=4, sanitized=False)
    with pytest.raises(Fault, match="host memory grew by 7"):
        check_growth([Holdings(50 + lap, 900, 8) for lap in range(10)], limit_mib=4, sanitized=False)
    with pytest.raises(Fault, match="GPU memory grew by 14"):
        check_growth([Holdings(50, 900 + 2 * lap, 8) for lap in range(10)], limit_mib=4, sanitized=True)
