"""That tools/random_gguf.py writes a model that runs."""

import json
import math
import subprocess
import sys

import random_gguf
from checkpoint_files import BINARY


def test_the_file_gives_finite_scores_that_depend_on_the_prompt(monkeypatch, tmp_path):
    model, requests, replies = (tmp_path / name for name in ("random.gguf", "in.jsonl", "out.jsonl"))
    monkeypatch.setattr(random_gguf, "VOCABULARY", 512)
    monkeypatch.setattr(sys, "argv", ["random_gguf.py", str(model), "--layers", "4", "--experts", "10"])
    random_gguf.main()
    bodies = [{"prompt": prompt, "max_tokens": 1, "logprobs": 1, "temperature": 0} for prompt in ("ab", "cd")]
    lines = [{"custom_id": body["prompt"], "url": "/v1/completions", "body": body} for body in bodies]
    requests.write_text("".join(json.dumps(line) + "\n" for line in lines))
    subprocess.run([BINARY, "batch", model, requests, replies, "--backend", "cpu", "--context", "64"], check=True)
    model.unlink()
    choices = [json.loads(line)["response"]["body"]["choices"][0] for line in replies.read_text().splitlines()]
    first, second = (choice["logprobs"]["token_logprobs"][0] for choice in choices)
    assert -math.log(512) < min(first, second) < max(first, second) < 0
