"""Runs llama.cpp's converter on a toy: SOURCE_FOLDER PRE_TOKENIZER, then the converter's own arguments."""

import runpy
import sys

source, pre_tokenizer, *arguments = sys.argv[1:]
sys.path[:0] = [source, f"{source}/gguf-py"]

from conversion.base import TextModel  # noqa: E402

# It knows tokenizers by a hash of their output, and so does not know a toy's.
TextModel.get_vocab_base_pre = lambda *_: pre_tokenizer
sys.argv = ["convert_hf_to_gguf.py", *arguments]
runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
