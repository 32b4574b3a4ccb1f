"""The real TRL and PEFT."""

import json
import os
import statistics
import sys

import numpy as np
import pytest
from served import DENSE_TOY, ROOT, TOY, Server, run
from training import PROMPT, prompt_scores

pytestmark = pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="needs LOCKSTEP_FULL=1")


def test_grpo_raises_the_reward_and_repeats_itself(tmp_path):
    runs = []
    for folder in (tmp_path / "first", tmp_path / "second"):
        folder.mkdir()
        with Server(
            "--allow-updates", folder, "--logprobs-mode", "processed_logprobs", "--context", 256, model=DENSE_TOY
        ) as server:
            done = run(
                [sys.executable, ROOT / "docs/examples/grpo.py", DENSE_TOY, folder, server.url],
                {"OMP_NUM_THREADS": "1"},
            )
        assert done.returncode == 0, done.stderr
        steps = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"step"')]
        runs.append((steps, (folder / "final/model.safetensors").read_bytes()))
    rewards = [step["reward"] for step in steps]
    print(rewards, max(step["distance"] for step in steps))
    assert statistics.mean(rewards[-5:]) > statistics.mean(rewards[:5]) + 0.3
    assert statistics.mean(step["distance"] for step in steps) < 0.03
    assert (len(steps), runs[0] == runs[1]) == (30, True)


@pytest.mark.parametrize(
    ("model", "options"),
    [(TOY, {"use_rslora": True}), (DENSE_TOY, {"rank_pattern": {"o_proj": 24}, "alpha_pattern": {"up_proj": 3}})],
)
def test_an_adapter_scores_as_under_peft(tmp_path, model, options):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    def peft_scores(adapted):
        with torch.no_grad():
            logprobs = adapted(torch.tensor([PROMPT]), use_cache=False).logits[0, :-1].float().log_softmax(-1)
        return logprobs.gather(1, torch.tensor(PROMPT[1:])[:, None])[:, 0].numpy()

    torch.manual_seed(0)
    targets = r".*\.(self_attn|linear_attn|mlp|shared_expert)\.(\w+_proj|in_proj_\w+)"
    config = LoraConfig(r=8, lora_alpha=4, target_modules=targets, **options)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), config)
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    adapted.save_pretrained(tmp_path / "lora")
    wanted = peft_scores(adapted)
    limit = 2 * np.abs(peft_scores(adapted.bfloat16()) - wanted).mean()
    with Server("--lora", tmp_path / "lora", model=model) as server:
        gap, effect = (np.abs(prompt_scores(server, **fields) - wanted).mean() for fields in ({"model": "lora"}, {}))
    assert gap <= limit < effect
