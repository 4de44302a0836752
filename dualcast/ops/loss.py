"""Cross-entropy of the restricted head: each row's softmax covers only its own token type."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dualcast.ops.arguments import check_shapes
from dualcast.ops.backends import choose

IGNORE = -100
"""The target of a row that is not scored."""


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor,
    types: Tensor,
    targets: Tensor,
    *,
    backend: str | None = None,
) -> Tensor:
    """Nats [N] (float32) of targets [N], differentiable in hidden [N, H], weight [T, K, H] and bias [T, K].

    Row n uses only `weight[types[n]]`. A target of `IGNORE` gives 0 and no gradient.
    """
    check_shapes(
        hidden=(hidden, "NH"),
        weight=(weight, "TKH"),
        bias=(bias, "TK"),
        types=(types, "N"),
        targets=(targets, "N"),
    )
    choose("head_loss", hidden.device, backend)
    with torch.autocast(hidden.device.type, enabled=False):
        return _reference(hidden, weight, bias, types, targets)


def _reference(hidden: Tensor, weight: Tensor, bias: Tensor, types: Tensor, targets: Tensor) -> Tensor:
    nats = hidden.new_zeros(len(hidden), dtype=torch.float32)
    for kind, (rows_of_kind, offsets) in enumerate(zip(weight.float(), bias.float(), strict=True)):
        (rows,) = torch.where((types == kind) & (targets != IGNORE))
        logits = F.linear(hidden[rows].float(), rows_of_kind, offsets)
        nats = nats.index_copy(0, rows, F.cross_entropy(logits, targets[rows], reduction="none"))
    return nats
