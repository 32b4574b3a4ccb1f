"""A golden's log-probabilities, and how far ours may lie from them."""

from typing import Any

import torch


def record(prefix: str, want: torch.Tensor, noisy: torch.Tensor) -> dict[str, Any]:
    """`want` is in float32 and `noisy` in bfloat16. The mean and the worst token may lose twice what that does."""
    loss = (want - noisy).abs()
    return {
        f"{prefix}logprobs": [round(value, 4) for value in want.tolist()],
        f"{prefix}limit": round(2 * loss.mean().item(), 4),
        f"{prefix}worst_limit": round(2 * loss.max().item(), 4),
    }


def share_worst_limits(cases: list[dict[str, Any]]) -> None:
    """Gives each of a model's cases the largest worst limit among them.

    The worst token is one whose router or indexer chose otherwise, which is too rare for one short text to show.
    """
    for key in ("worst_limit", "draft_worst_limit"):
        having = [case for case in cases if key in case]
        for case in having:
            case[key] = max(other[key] for other in having)
