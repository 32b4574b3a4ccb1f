"""Images for tests, and the parts that hold them."""

import base64
import io
from random import Random

from PIL import Image
from served import ROOT, user

SEEING_TOY = ROOT / "tests/models/seeing-flash-next"
QUESTION = {"type": "text", "text": "What is this?"}


def noise(width, height, seed=0, mode="RGB"):
    return Image.frombytes(mode, (width, height), Random(seed).randbytes(width * height * len(mode)))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def encoded(file):
    return base64.b64encode(file if isinstance(file, bytes) else saved(file)).decode()


def url(file, kind="image/png"):
    return f"data:{kind};base64,{encoded(file)}"


def image_part(file):
    return {"type": "image_url", "image_url": {"url": file if isinstance(file, str) else url(file)}}


def scores(server, *parts):
    """Equal only if the model is given the same rows."""
    return scores_after(server, [user([*parts, QUESTION])])


def scores_after(server, messages):
    reply = server.chat(messages, max_tokens=3, min_tokens=3, enable_thinking=False, logprobs=True, top_logprobs=5)
    tokens = reply["choices"][0]["logprobs"]["content"]
    assert tokens
    return reply["usage"]["prompt_tokens"], tokens


def refusal(server, *parts, path="/v1/chat/completions"):
    return server.json(path, {"messages": [user([QUESTION, *parts])], "max_tokens": 1}, status=400)["error"]["message"]
