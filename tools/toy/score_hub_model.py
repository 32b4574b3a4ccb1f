"""Write what tokenizers and transformers make of a hub model, for tests/models/hub_model_test.cpp to compare with.

Usage: python score_hub_model.py OWNER/NAME > OUT.json

The limits are twice what transformers loses in bfloat16. No weight is written.
"""

import json
import sys
from typing import Any

import torch
from limits import record
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXT = """The harbour's lighthouse was built in 1874, and its keeper climbed 212 steps each night to trim the wick.
"It isn't the stairs," she'd say, "it's the gulls."  Ships from Zürich never called, of course; those from 北京 rarely.

def mean(values: list[float]) -> float:
\tif not values:\r
        raise ValueError("no values")   # 🦊 naïve, but fine
    return sum(values) / len(values)

Water boils at 100 °C at sea level, and at about 93 °C two kilometres up, because the air presses on it less.
"""
CHAT = [
    {"role": "user", "content": "Why does the Moon show phases?"},
    {"role": "assistant", "content": "We see different parts of its sunlit half as it goes round the Earth."},
    {"role": "user", "content": "Summarise this:\n" + TEXT.strip()},
]


def score(model: Any, ids: list[int]) -> torch.Tensor:
    x = torch.tensor([ids])
    return model(x, use_cache=False).logits[0, :-1].float().log_softmax(-1).gather(1, x[0, 1:, None])[:, 0]


def main(name: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    chat_ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    want, noisy = (
        score(AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="eager"), chat_ids)
        for dtype in (torch.float32, torch.bfloat16)
    )
    golden = {
        "model": name,
        "text": TEXT,
        "text_ids": tokenizer.backend_tokenizer.encode(TEXT, add_special_tokens=False).ids,
        "messages": CHAT,
        "ids": chat_ids,
        **record("", want, noisy),
    }
    print(json.dumps(golden, ensure_ascii=False, separators=(",", ":")))


if __name__ == "__main__":
    with torch.no_grad():
        main(sys.argv[1])
