"""Waits, redirects and tokens: Lockstep and huggingface_hub meet one mock hub, and must do the same."""

import os
import re
import subprocess
import sys

import pytest
from checkpoint_files import BINARY, environment_with
from mock_hub import NAME

LIBRARY = f"""
import sys, time
import huggingface_hub
time.sleep = lambda seconds: print(f"again in {{seconds:.0f}} s", file=sys.stderr, flush=True)
for name in ("config.json", "model.safetensors"):
    huggingface_hub.hf_hub_download("{NAME}", name)
"""


@pytest.fixture(params=["lockstep", "huggingface_hub"])
def start(request, hub):
    command = [BINARY, "pull", NAME] if request.param == "lockstep" else [sys.executable, "-c", LIBRARY]
    settings = {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

    def started(**variables):
        environment = environment_with(settings | hub.variables | variables)
        return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)

    return started


def succeeds(process):
    process.communicate(timeout=120)
    return process.returncode == 0


def waits(process, most):
    seconds = []
    with process:
        for line in process.stderr:
            seconds += map(int, re.findall(r"again in (\d+) s", line))
            if len(seconds) == most:
                process.kill()
                break
    return seconds


@pytest.mark.parametrize(
    ("status", "headers", "expected"),
    [
        (429, {"RateLimit": '"api";r=0;t=55', "Retry-After": 7}, [56]),
        (429, {"RateLimit": '"api";r=10;t=55', "Retry-After": 7}, [8]),
        (503, {"RateLimit": '"api";r=0;t=55', "Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, [1]),
        (501, {"Retry-After": 7}, []),
    ],
)
def test_the_first_wait(hub, start, status, headers, expected):
    hub.statuses, hub.status_headers = [status] * 20, headers
    assert waits(start(), 1) == expected


@pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="waits for 23 s: set LOCKSTEP_FULL=1")
def test_waits_grow_and_then_end(hub, start):
    hub.statuses = [502] * 20
    assert waits(start(), 10) == [1, 2, 4, 8, 8]


def test_redirects_within_the_hub_are_followed_with_the_token(hub, start):
    hub.token = "hf_example"
    hub.detours = ["{url}{path}", "./{name}", "//{host}{path}", "{path}"] * 3
    assert succeeds(start(HF_TOKEN=hub.token))
    assert not any(request["headers"]["Authorization"] for request in hub.requests if request["store"])


def test_endless_redirects_end(hub, start):
    hub.detours = ["{path}"] * 25
    assert not succeeds(start())


def test_a_redirect_that_describes_the_file_is_not_followed(hub, start):
    hub.store_location = "/stored"
    assert succeeds(start())
    assert {request["method"] for request in hub.requests if request["path"].startswith("/stored")} == {"GET"}


@pytest.mark.parametrize(
    "variables",
    [
        {"HF_TOKEN": " right\n", "HUGGING_FACE_HUB_TOKEN": "wrong"},
        {"HF_TOKEN": "", "HUGGING_FACE_HUB_TOKEN": "right"},
        {"HF_TOKEN_PATH": "~/$FIRST/${SECOND}s/$UNSET", "FIRST": "my", "SECOND": "key"},
    ],
)
def test_where_the_token_is_found(hub, start, tmp_path, variables):
    hub.token = "right"
    (tmp_path / "token").write_text("wrong")
    (tmp_path / "my/keys").mkdir(parents=True)
    (tmp_path / "my/keys/$UNSET").write_text("right\r\n")
    assert succeeds(start(HOME=tmp_path, **variables))
