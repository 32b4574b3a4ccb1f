"""Give the two trained toys a random vision tower, and a golden.json of what transformers makes of each stage.

Usage: python seeing.py MODELS_DIR    (it also needs Pillow and torchvision)

Each gets a folder seeing-NAME, whose text weights are a link to the toy's. The prompt holds two images that are not
square, a video of three frames, and enough text to pass the indexer's budget. `tower` holds every third value of
the tower's rows, times 100.
"""

import hashlib
import json
import math
import re
import sys
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from limits import record
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoTokenizer,
    Qwen2VLImageProcessorPil,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)
from transformers.video_utils import VideoMetadata

HEAD_WIDTHS = {"flash-next": 72, "qwen3.5": 64}
TOKENS = {"vision_start": 1009, "vision_end": 1010, "image_pad": 1011, "video_pad": 1012}
SIZES = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
IMAGE_SETTINGS = {**SIZES, "size": {"shortest_edge": 4096, "longest_edge": 262144}}
VIDEO_SETTINGS = {**SIZES, "size": {"shortest_edge": 4096, "longest_edge": 1048576}}
FILES = {"wide.png": (230, 100), "tall.png": (75, 170), **{f"frame{index}.png": (96, 64) for index in range(3)}}
PARTS = """{%- for part in content -%}
            {%- set pad = '<|vision_start|><|' ~ part.type ~ '_pad|><|vision_end|>' -%}
            {{- part.text if part.type == 'text' else pad -}}
        {%- endfor -%}"""


def drawing(size: tuple[int, int], r: Random) -> Image.Image:
    image = Image.new("RGB", size, "white")
    for _ in range(25):
        x, y, reach = r.randrange(size[0]), r.randrange(size[1]), r.randrange(4, 40)
        ImageDraw.Draw(image).ellipse((x - reach, y - reach, x + reach, y + reach), tuple(r.randbytes(3)))
    return image


def write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")) + "\n")


def link(path: Path, target: str) -> None:
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def write_settings(toy: Path, folder: Path) -> None:
    config = json.loads((toy / "config.json").read_text())
    config |= {"language_model_only": False}
    config |= {f"{name.removesuffix('_pad')}_token_id": token for name, token in TOKENS.items()}
    config["vision_config"] = {
        "depth": 2,
        "hidden_size": 2 * HEAD_WIDTHS[toy.name],
        "num_heads": 2,
        "intermediate_size": 80,
        "num_position_embeddings": 49,
        "out_hidden_size": config["text_config"]["hidden_size"],
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    write_json(folder / "preprocessor_config.json", IMAGE_SETTINGS)
    write_json(folder / "video_preprocessor_config.json", VIDEO_SETTINGS)
    for name in ("generation_config.json", "tokenizer_config.json"):
        link(folder / name, f"../{toy.name}/{name}")
    link(folder / "text.safetensors", f"../{toy.name}/model.safetensors")
    if toy.name != "flash-next":
        for name in ("tokenizer.json", "chat_template.jinja"):
            link(folder / name, f"../seeing-flash-next/{name}")
        return
    tokenizer = json.loads((toy / "tokenizer.json").read_text())
    special = tokenizer["added_tokens"][0]
    tokenizer["added_tokens"] += [{**special, "id": token, "content": f"<|{name}|>"} for name, token in TOKENS.items()]
    write_json(folder / "tokenizer.json", tokenizer)
    template = (toy / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").write_text(re.sub(r"{{- content \| map.*", PARTS, template))
    r = Random(3)
    for name, size in FILES.items():
        drawing(size, r).save(folder / name, optimize=True)


def randomize_tower(tower: torch.nn.Module, gain: float) -> None:
    """No weight starts neutral, so that a misread one shows. `gain` is the size of the rows that come out."""
    torch.manual_seed(0)
    for name, weight in tower.named_parameters():
        noise = torch.randn(weight.shape)
        if weight.dim() == 1:
            value = 0.2 * noise + (1 if name.endswith("weight") else 0)
        else:
            value = noise * (0.5 if "pos_embed" in name else 1 / math.sqrt(weight[0].numel()))
        weight.copy_((value * (gain if "merger.linear_fc2" in name else 1)).bfloat16())


def write_tower(folder: Path) -> None:
    text = load_file(folder / "text.safetensors")
    tower = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder)).model.visual
    randomize_tower(tower, 2 * text["model.language_model.embed_tokens.weight"].float().std().item())
    tensors = {f"model.visual.{name}": weight.bfloat16() for name, weight in tower.state_dict().items()}
    save_file(tensors, folder / "tower.safetensors", metadata={"format": "pt"})
    shards = dict.fromkeys(text, "text.safetensors") | dict.fromkeys(tensors, "tower.safetensors")
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": shards})


def stages(folder: Path, inputs: dict[str, torch.Tensor], dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """The tower's rows, the positions, and the log-probability of each token but the first."""
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    images = model.model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
    video = model.model.get_video_features(inputs["pixel_values_videos"], inputs["video_grid_thw"]).pooler_output
    named = {name: inputs[name] for name in ("input_ids", "mm_token_type_ids", "image_grid_thw", "video_grid_thw")}
    positions = model.model.get_rope_index(**named)[0][-3:, 0]
    logprobs = model(**inputs, use_cache=False).logits[0, :-1].float().log_softmax(-1)
    return torch.cat([*images, *video]).float(), positions, logprobs.gather(1, inputs["input_ids"][0, 1:, None])[:, 0]


def pixel_digests(inputs: dict[str, torch.Tensor]) -> list[str]:
    """Of each resized image's bytes, as they are found again in the patches."""
    digests = []
    grids = inputs["image_grid_thw"].tolist()
    for patches, (_, rows, columns) in zip(
        inputs["pixel_values"].split([g[1] * g[2] for g in grids]), grids, strict=True
    ):
        first = patches.view(rows // 2, columns // 2, 2, 2, 3, 2, 16, 16)[:, :, :, :, :, 0]
        pixels = (first.permute(0, 2, 5, 1, 3, 6, 4) * 127.5 + 127.5).round().byte().contiguous()
        digests.append(hashlib.sha256(pixels.numpy().tobytes()).hexdigest())
    return digests


def write_golden(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    processor = Qwen3VLProcessor(
        Qwen2VLImageProcessorPil(**IMAGE_SETTINGS), tokenizer, Qwen3VLVideoProcessor(**VIDEO_SETTINGS)
    )
    r = Random(5)
    words = ["red", "fox", "golden", "drum", "Ada", "went", "to", "the", "river", "and", "found", "7", "12", "keys"]
    texts = [" ".join(r.choices(words, k=count)) for count in (2, 9, 150, 60)]
    kinds = [{"type": "image"}, {"type": "image"}, {"type": "video"}]
    content = [
        part
        for text, kind in zip(texts, [*kinds, None], strict=True)
        for part in ({"type": "text", "text": text}, kind)
        if part
    ]
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}], tokenize=False, add_generation_prompt=True
    )
    files = [Image.open(folder.parent / "seeing-flash-next" / name) for name in FILES]
    inputs = processor(
        text=[prompt],
        images=files[:2],
        videos=[np.stack([np.asarray(file) for file in files[2:]])],
        video_metadata=[VideoMetadata(total_num_frames=3, fps=2, frames_indices=[0, 1, 2])],
        do_sample_frames=False,
        return_mm_token_type_ids=True,
        return_tensors="pt",
    )
    (rows, positions, want), (noisy_rows, _, noisy) = (
        stages(folder, inputs, t) for t in (torch.float32, torch.bfloat16)
    )
    golden = {
        "texts": texts,
        "ids": inputs["input_ids"][0].tolist(),
        "pixels": pixel_digests(inputs),
        "positions": positions.tolist(),
        "tower": record("", rows.flatten()[::3] * 100, noisy_rows.flatten()[::3] * 100),
        **record("", want, noisy),
    }
    write_json(folder / "golden.json", golden)


def main(models: Path) -> None:
    for name in HEAD_WIDTHS:
        folder = models / f"seeing-{name}"
        folder.mkdir(exist_ok=True)
        write_settings(models / name, folder)
        write_tower(folder)
        write_golden(folder)


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
