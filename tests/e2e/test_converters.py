"""Whole checkpoints as auto-round and mlx-vlm write them, config and all, score as they do in those tools.

Each tool runs in a process of its own, since its import patches transformers.
"""

import json
import os
import sys
from pathlib import Path

import pytest
from packed_checks import expect_close, golden_text, scores_of, served
from served import DENSE_TOY, TOY, run

pytestmark = pytest.mark.skipif(os.environ.get("LOCKSTEP_FULL") != "1", reason="it needs PyTorch; set LOCKSTEP_FULL=1")

# By the packing that the config must then announce: its packing_format, or else its quant_method.
AUTO_ROUND = {
    "auto_round:auto_gptq": {"format": "auto_round", "bits": 4, "group_size": 128, "sym": True},
    "auto_round": {"format": "auto_round", "bits": 3, "group_size": 32, "sym": False},
    "auto_round:auto_awq": {"format": "auto_round:auto_awq", "bits": 4, "group_size": 64, "sym": False},
    "gptq": {"format": "auto_gptq", "bits": 4, "group_size": 32, "sym": False},
    "awq": {"format": "auto_awq", "bits": 4, "group_size": 32, "sym": False},
}
MLX_VLM = {
    "its own layout": {"bits": 4, "group_size": 64},
    "mlx-lm's layout": {"bits": 6, "group_size": 32, "mlx_lm_layout": True},
}


def convert(script, toy, cases, folder):
    """Returns each case's folder."""
    folders = {case: folder / str(index) for index, case in enumerate(cases)}
    jobs = {str(folders[case]): options for case, options in cases.items()}
    arguments = [Path(__file__).parent / "converters" / script, toy, json.dumps(golden_text(toy)[0]), json.dumps(jobs)]
    result = run([sys.executable, *arguments], {"HF_HUB_OFFLINE": "1"}, timeout=600, cwd=folder)
    assert result.returncode == 0, result.stderr
    return folders


@pytest.fixture(scope="module")
def by_auto_round(tmp_path_factory):
    return convert("with_auto_round.py", DENSE_TOY, AUTO_ROUND, tmp_path_factory.mktemp("auto-round"))


@pytest.fixture(scope="module")
def by_mlx_vlm(tmp_path_factory):
    return convert("with_mlx_vlm.py", TOY, MLX_VLM, tmp_path_factory.mktemp("mlx-vlm"))


def expect_the_tools_scores(folder, toy):
    ids, limit = golden_text(toy)
    with served(folder) as server:
        expect_close(scores_of(server, ids), json.loads((folder / "scores.json").read_text()), limit)


@pytest.mark.parametrize("packing", AUTO_ROUND)
def test_a_toy_quantized_by_auto_round_scores_as_it_unpacks(by_auto_round, packing):
    folder = by_auto_round[packing]
    written = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert written.get("packing_format", written["quant_method"]) == packing
    expect_the_tools_scores(folder, DENSE_TOY)


@pytest.mark.parametrize("layout", MLX_VLM)
def test_flash_next_converted_by_mlx_vlm_scores_as_in_mlx_vlm(by_mlx_vlm, layout):
    expect_the_tools_scores(by_mlx_vlm[layout], TOY)
