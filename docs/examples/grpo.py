"""Trains a model with TRL's GRPOTrainer, on rollouts from Lockstep. The reward is the share of digits in a reply.

lockstep serve MODEL --allow-updates FOLDER --logprobs-mode processed_logprobs
python grpo.py MODEL FOLDER http://127.0.0.1:8080
"""

import json
import sys
import urllib.request
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

MODEL, FOLDER, URL = sys.argv[1], Path(sys.argv[2]).resolve(), sys.argv[3]
TEMPERATURE, REPLY_TOKENS = 1.3, 16


def post(path: str, body: dict[str, Any]) -> Any:
    with urllib.request.urlopen(URL + path, json.dumps(body).encode()) as answer:
        return json.load(answer)


def distance(model: Any, choice: dict[str, Any]) -> float:
    """The mean gap between the server's log-probabilities and the trainer's own. It should be bf16's rounding."""
    reply = torch.tensor(choice["token_ids"])
    with torch.no_grad():
        logits = model(torch.tensor([choice["prompt_token_ids"] + choice["token_ids"]]), use_cache=False).logits[0]
    own = (logits[-len(reply) - 1 : -1] / TEMPERATURE).log_softmax(-1).gather(1, reply[:, None])[:, 0]
    return float((own - torch.tensor(choice["logprobs"]["token_logprobs"])).abs().mean())


def rollout(prompts: list[str], trainer: Any) -> dict[str, list[Any]]:
    step = trainer.state.global_step
    # Two folders in turn, so that the files which are being served are never written.
    weights = FOLDER / f"weights-{step % 2}"
    trainer.model.save_pretrained(weights)
    post("/update_weights", {"weight_dir": str(weights), "weight_version": str(step)})
    choices, fingerprints = [], []
    for index, prompt in enumerate(prompts):
        settings = {"temperature": TEMPERATURE, "top_k": 0, "top_p": 1, "seed": 1000 * step + index}
        body = {"prompt": prompt, "max_tokens": REPLY_TOKENS, "logprobs": 0, "return_token_ids": True, **settings}
        reply = post("/v1/completions", body)
        choices.append(reply["choices"][0])
        fingerprints.append(reply["tensorfold"]["token_sha"])
    report = {"rollouts": fingerprints, "distance": distance(trainer.model, choices[0])}
    print(json.dumps({"step": step, "reward": sum(digits([one["text"] for one in choices])) / len(choices), **report}))
    return {
        "prompt_ids": [choice["prompt_token_ids"] for choice in choices],
        "completion_ids": [choice["token_ids"] for choice in choices],
        "logprobs": [choice["logprobs"]["token_logprobs"] for choice in choices],
    }


def digits(completions: list[str], **_: Any) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


config = GRPOConfig(
    str(FOLDER / "run"),
    max_steps=30,
    learning_rate=1e-3,
    num_generations=8,
    per_device_train_batch_size=16,
    temperature=TEMPERATURE,
    max_completion_length=REPLY_TOKENS,
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    save_strategy="no",
    logging_strategy="no",
    disable_tqdm=True,
    report_to="none",
)
trainer = GRPOTrainer(
    AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
    reward_funcs=digits,
    args=config,
    train_dataset=Dataset.from_dict({"prompt": ["Once", "The", "Ada has", "What is"] * 16}),
    processing_class=AutoTokenizer.from_pretrained(MODEL),
    rollout_func=rollout,
)
trainer.train()
trainer.model.save_pretrained(FOLDER / "final")
