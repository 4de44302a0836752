"""Operators. Each has a torch reference, which is its specification, and faster back ends.

They are imported on first use, so that what needs only the C++ extension does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dualcast.ops import backends

if TYPE_CHECKING:
    from dualcast.ops.afe import afe_rebalance
    from dualcast.ops.head import IGNORE, head_loss, head_sample, text_logits, text_nats
    from dualcast.ops.rewards import format_rewards, improvement_rewards, rank_rewards
    from dualcast.ops.rvq import codebook_stats, rvq_encode

__all__ = [
    "IGNORE",
    "afe_rebalance",
    "backends",
    "codebook_stats",
    "format_rewards",
    "head_loss",
    "head_sample",
    "improvement_rewards",
    "rank_rewards",
    "rvq_encode",
    "text_logits",
    "text_nats",
]

_EXPORTS = {
    "afe": ("afe_rebalance",),
    "head": ("IGNORE", "head_loss", "head_sample", "text_logits", "text_nats"),
    "rewards": ("format_rewards", "improvement_rewards", "rank_rewards"),
    "rvq": ("codebook_stats", "rvq_encode"),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            with backends.needs_torch(name):
                return getattr(import_module(f"dualcast.ops.{module}"), name)
    raise AttributeError(f"module 'dualcast.ops' has no attribute {name!r}")
