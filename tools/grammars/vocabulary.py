"""A vocabulary of Qwen's size that any hub can give: SmolLM2's, filled up with XLM-RoBERTa's pieces."""

import json
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import pre_tokenizers

SIZE = 248_000
END = "<|im_end|>"


def large_tokenizer_json() -> str:
    base, more = (
        json.loads(Path(hf_hub_download(model, "tokenizer.json")).read_text())
        for model in ("HuggingFaceTB/SmolLM2-135M-Instruct", "FacebookAI/xlm-roberta-base")
    )
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    vocabulary = base["model"]["vocab"]
    # SmolLM2 lacks the tokens of a few bytes.
    pieces = (spell(piece.replace("▁", " "))[0][0] for piece, _ in more["model"]["vocab"])
    for piece in (*sorted(pre_tokenizers.ByteLevel.alphabet()), *pieces):
        if len(vocabulary) < SIZE:
            vocabulary.setdefault(piece, len(vocabulary))
    return json.dumps(base)
