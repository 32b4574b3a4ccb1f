"""lm-evaluation-harness, through the server and through transformers, on a task that is made here."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from served import TOY, Server, environment

pytestmark = pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="needs PyTorch: set LOCKSTEP_FULL=1")


def write_task(folder):
    def document(a, b):
        answers = [a + b, a + b + 1, a + b + 10]
        chance.shuffle(answers)
        question = f"<|im_start|>user\nWhat is {a} + {b}?<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
        choices = [f" = {answer}<|im_end|>" for answer in answers]
        return {"question": f"{question}{a} + {b}", "choices": choices, "label": answers.index(a + b)}

    chance = random.Random(1)
    path = folder / "sums.jsonl"
    path.write_text("".join(json.dumps(document(*chance.sample(range(21), 2))) + "\n" for _ in range(24)))
    task = {
        "task": "sums",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    (folder / "sums.yaml").write_text(json.dumps(task))


def evaluate(folder, model, /, **arguments):
    """The accuracy, and each choice's log-likelihood and whether it is the greedy one."""
    output = tempfile.mkdtemp(dir=folder)
    listed = ",".join(f"{name}={value}" for name, value in arguments.items())
    flags = ["--model", model, "--model_args", listed, "--device", "cpu", "--tasks", "sums", "--include_path", folder]
    subprocess.run(
        [sys.executable, "-m", "lm_eval", *flags, "--log_samples", "--output_path", output],
        env=environment(HF_HOME=str(folder / "cache"), HF_DATASETS_OFFLINE="1", OMP_NUM_THREADS="1"),
        check=True,
    )
    (results,), (log,) = Path(output).rglob("results_*.json"), Path(output).rglob("samples_*.jsonl")
    samples = [json.loads(line) for line in log.read_text().splitlines()]
    choices = [(float(score), greedy) for sample in samples for score, greedy in sample["filtered_resps"]]
    return json.loads(results.read_text())["results"]["sums"]["acc,none"], choices


def mean_error(ours, exact):
    return sum(abs(a - b) for (a, _), (b, _) in zip(ours, exact, strict=True)) / len(exact)


def test_scores_agree_with_transformers_and_do_not_depend_on_concurrency(tmp_path):
    write_task(tmp_path)
    with Server("--context", 512, "--parallel", 16) as server:
        remote = {"model": "toy", "base_url": f"{server.url}/v1/completions", "tokenizer_backend": "remote"}
        alone, together = (evaluate(tmp_path, "local-completions", **remote, num_concurrent=n) for n in (1, 16))
    assert alone == together

    exact, rounded = (evaluate(tmp_path, "hf", pretrained=TOY, dtype=dtype) for dtype in ("float32", "bfloat16"))
    assert alone[0] == exact[0] > 0.5
    assert [greedy for _, greedy in alone[1]] == [greedy for _, greedy in exact[1]]
    ours, theirs = mean_error(alone[1], exact[1]), mean_error(rounded[1], exact[1])
    print(f"accuracy {alone[0]}; mean error {ours:.4f}, and {theirs:.4f} for transformers in bfloat16")
    assert ours <= 2 * theirs
