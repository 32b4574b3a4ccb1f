import os

import pytest
from pictures import SEEING_TOY
from served import BACKEND, BINARY, TOY, Server, run

# The client packages must reach the test's own server, and nothing else.
os.environ.update(NO_PROXY="127.0.0.1", no_proxy="127.0.0.1", OPENAI_AGENTS_DISABLE_TRACING="1")


@pytest.fixture(scope="session", autouse=True)
def backend_runs():
    assert os.path.exists(BINARY), f"{BINARY} is missing: build it, or set LOCKSTEP_BINARY"
    result = run([BINARY, "info", TOY, "--backend", BACKEND])
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="session")
def server():
    # A fixed depth, since the automatic one follows measured costs and may fall to none.
    with Server("--context", 2048, "--parallel", 8, "--drafts", 4, "--confidence", 0) as running:
        yield running


@pytest.fixture(scope="session")
def openai_client(server):
    import openai

    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="unused", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


@pytest.fixture(scope="session")
def anthropic_client(server):
    import anthropic

    with anthropic.Anthropic(
        base_url=server.url, api_key="unused", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


@pytest.fixture(scope="session")
def seeing():
    with Server("--context", 2048, "--drafts", 4, model=SEEING_TOY) as running:
        yield running
