"""A real model from the hub, served to the real openai client."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
from served import BINARY, ROOT, Server, user

GOLDEN = json.loads((ROOT / "tests/models/smollm2.golden.json").read_text())
STREAMS = 16
SUBJECTS = ("tides", "sourdough", "jet engines", "chess", "monsoons", "vaccines", "glass", "bees")

pytestmark = pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="needs --full")


class Card(pydantic.BaseModel, extra="forbid"):
    title: str = pydantic.Field(max_length=40)
    year: int = pydantic.Field(ge=1000, le=2100)
    is_easy: bool


@pytest.fixture(scope="module")
def client():
    if subprocess.run([BINARY, "pull", GOLDEN["model"]], capture_output=True, check=False).returncode != 0:
        pytest.skip(f"the hub did not give {GOLDEN['model']}")
    with (
        Server("--context", 1024, "--parallel", STREAMS, "--drafts", 4, model=GOLDEN["model"]) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as connected,
    ):
        yield connected


def ask(client, index, **extra):
    """Even requests are chats that repeat their prompt, so that copies are drafted. Odd ones are structured."""
    subject = SUBJECTS[index // 2]
    if index % 2:
        schema = {"name": "card", "schema": Card.model_json_schema(), "strict": True}
        text = f"Write a card about {subject} as JSON."
        fields = {"response_format": {"type": "json_schema", "json_schema": schema}, "max_tokens": 200}
    else:
        text = f"Repeat this sentence three times: Everyone in the old harbour town likes to talk about {subject}."
        fields = {"max_tokens": 48}
    chunks = client.chat.completions.create(
        model="any",
        messages=[user(text)],
        temperature=0.8 if index % 4 > 1 else 0,
        seed=index,
        logprobs=True,
        stream=True,
        extra_body=extra,
        **fields,
    )
    choices = [(chunk, chunk.choices[0]) for chunk in chunks if chunk.choices]
    last, ending = choices[-1]
    reply = {
        "text": "".join(choice.delta.content or "" for _, choice in choices),
        "logprobs": [entry.logprob for _, choice in choices if choice.logprobs for entry in choice.logprobs.content],
        "finish": ending.finish_reason,
        "tokens": last.tensorfold["token_sha256"],
    }
    return reply, last.speculative["accepted"]


def test_each_of_sixteen_streams_equals_its_solo_undrafted_reply(client):
    with ThreadPoolExecutor(STREAMS) as pool:
        together, accepted = zip(*pool.map(lambda index: ask(client, index), range(STREAMS)), strict=True)
    alone = [ask(client, index, draft=False, cache=False)[0] for index in range(STREAMS)]
    assert list(together) == alone
    assert sum(accepted) > 0
    for reply in together[1::2]:
        assert reply["finish"] == "stop"
        Card.model_validate_json(reply["text"])


def test_scores_agree_with_transformers(client):
    reply = client.completions.create(model="any", prompt=GOLDEN["ids"], echo=True, logprobs=0, max_tokens=0)
    ours = reply.choices[0].logprobs.token_logprobs[1:]
    gaps = [abs(found - wanted) for found, wanted in zip(ours, GOLDEN["logprobs"], strict=True)]
    print(f"mean difference {sum(gaps) / len(gaps):.4f}, worst {max(gaps):.4f}")
    assert sum(gaps) / len(gaps) <= GOLDEN["limit"]
    assert max(gaps) <= GOLDEN["worst_limit"]
