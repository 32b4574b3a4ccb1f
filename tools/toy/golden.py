"""Write MODEL_DIR/golden.json: what unmodified transformers computes for a checkpoint, in float32.

Usage: python golden.py MODEL_DIR

`scores[i].logprobs[t]` is the log-probability of `ids[t + 1]` after `ids[:t + 1]`, and `draft_logprobs[t]` the MTP
head's for `ids[t + 2]`. A `limit` bounds the mean absolute difference, and a `worst_limit` the largest: see limits.py.
A case's `text_config` overrides those keys of config.json: a budget of 16 makes every choice of the indexer count.
"""

import json
import sys
from pathlib import Path
from random import Random
from typing import Any

import corpus
import torch
from heads import Drafting
from limits import record, share_worst_limits
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerBase

CHATS = [
    ("What is 12 + 7?", False, True),
    ("Count from 1 to 30.", False, False),
    ("Repeat: fox 🦊 你好 golden drum", False, False),
    ("Hello", False, True),
    ("What is the weather in Oslo and Lima for 3 days?", True, True),
    ("Save to key.txt: 42", True, False),
    ("Add up [3, 14, 15].", True, False),
]


def load(folder: Path, dtype: torch.dtype, overrides: dict[str, int]) -> Drafting:
    config = AutoConfig.from_pretrained(folder)
    config.text_config.update(overrides)
    model = Drafting(
        AutoModelForCausalLM.from_pretrained(
            folder, config=config.text_config, dtype=dtype, attn_implementation="eager"
        )
    )
    tensors = load_file(folder / "model.safetensors")
    model.mtp.load_state_dict({name[4:]: t for name, t in tensors.items() if name.startswith("mtp.")})
    model.mtp.to(dtype)
    model.eval()
    return model


def sequences(tokenizer: PreTrainedTokenizerBase) -> dict[str, list[int]]:
    """Text with stray tokens in it: their low log-probabilities show faults that confident predictions hide."""
    r = Random(7)

    def speckled(length: int, share: float) -> list[int]:
        messages, tools = corpus.conversation(r, exchanges=40)
        ids = tokenizer.apply_chat_template(messages, tools=tools, return_dict=False)[:length]
        return [r.randrange(len(tokenizer)) if r.random() < share else token for token in ids]

    resets = [tokenizer.pad_token_id if r.random() < 0.25 else token for token in speckled(120, 0.2)]
    return {
        "short": speckled(120, 0.2),
        "end-of-text": resets,
        "past-budget": speckled(700, 0.2),
        "long": speckled(2200, 0.1),
    }


def score(model: Drafting, ids: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.tensor([ids])
    trunk, head = model.lm(x, use_cache=False).logits[0], model(x, depth=1)[1][0]
    picked = [z[:-d].float().log_softmax(-1).gather(1, x[0, d:, None])[:, 0] for d, z in enumerate([trunk, head], 1)]
    return picked[0], picked[1]


def main(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    exact, texts = load(folder, torch.float32, {}), sequences(tokenizer)
    cases: list[tuple[str, list[int], dict[str, int]]] = [(name, ids, {}) for name, ids in texts.items()]
    if exact.is_flash:
        cases.append(("narrow-index", texts["past-budget"], {"indexer_budget": 16}))
    golden: dict[str, list[dict[str, Any]]] = {"scores": [], "chats": []}
    for name, ids, overrides in cases:
        case: dict[str, Any] = {"name": name, "text_config": overrides, "ids": ids}
        wide, narrow = (score(load(folder, dtype, overrides), ids) for dtype in (torch.float32, torch.bfloat16))
        for prefix, want, noisy in zip(["", "draft_"], wide, narrow, strict=False):
            case |= record(prefix, want, noisy)
        golden["scores"].append(case)
    share_worst_limits(golden["scores"])
    for ask, with_tools, thinking in CHATS:
        request = {
            "messages": [corpus.user(ask)],
            "tools": corpus.TOOLS if with_tools else None,
            "enable_thinking": thinking,
        }
        prompt = tokenizer.apply_chat_template(
            request["messages"],
            tools=request["tools"],
            enable_thinking=thinking,
            add_generation_prompt=True,
            return_dict=False,
        )
        reply = exact.lm.generate(torch.tensor([prompt]), max_new_tokens=300, do_sample=False)[
            0, len(prompt) :
        ].tolist()
        golden["chats"].append({**request, "prompt_ids": prompt, "reply_ids": reply, "reply": tokenizer.decode(reply)})
    (folder / "golden.json").write_text(json.dumps(golden, ensure_ascii=False, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
