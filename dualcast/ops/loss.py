"""Cross-entropy of the restricted head: each row's softmax covers only its own token type."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dualcast.errors import InputError
from dualcast.ops.arguments import buffer, check_indices, check_shapes, product_dtype
from dualcast.ops.backends import choose, native
from dualcast.ops.matmul import matmul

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

    Row n uses only `weight[types[n]]`. A target of `IGNORE` gives 0 and no gradient. A type or target out
    of range is an error; Triton gives NaN for it instead, so as not to wait for the device.
    """
    check_shapes(
        hidden=(hidden, "NH"),
        weight=(weight, "TKH"),
        bias=(bias, "TK"),
        types=(types, "N"),
        targets=(targets, "N"),
    )
    if types.dtype != torch.int64 or targets.dtype != torch.int64:
        raise InputError(f"types and targets must be int64; got {types.dtype} and {targets.dtype}")
    backend = choose("head_loss", hidden.device, backend)
    if backend != "triton":
        scored = targets != IGNORE
        check_indices("types", types[scored], weight.shape[0])
        check_indices("targets", targets[scored], weight.shape[1])
    with torch.autocast(hidden.device.type, enabled=False):
        return _BACKENDS[backend](hidden, weight, bias, types, targets)


def _reference(hidden: Tensor, weight: Tensor, bias: Tensor, types: Tensor, targets: Tensor) -> Tensor:
    nats = hidden.new_zeros(len(hidden), dtype=torch.float32)
    for kind, (rows_of_kind, offsets) in enumerate(zip(weight.float(), bias.float(), strict=True)):
        (rows,) = torch.where((types == kind) & (targets != IGNORE))
        logits = F.linear(hidden[rows].float(), rows_of_kind, offsets)
        nats = nats.index_copy(0, rows, F.cross_entropy(logits, targets[rows], reduction="none"))
    return nats


def _group_rows(types: Tensor, targets: Tensor, kinds: int) -> tuple[Tensor, Tensor]:
    """Rows sorted by type, and bounds [T + 1]: type t scores `order[bounds[t] : bounds[t + 1]]`."""
    keys, order = types.masked_fill(targets == IGNORE, kinds).sort(stable=True)
    return order, torch.searchsorted(keys, torch.arange(kinds + 1, device=keys.device))


class _CppLoss(torch.autograd.Function):
    """Library matrix products around one C++ pass that turns the logits into their own gradient."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, types: Tensor, targets: Tensor
    ) -> Tensor:
        order, bounds = _group_rows(types, targets, len(weight))
        weight, bias = weight.float(), bias.float()
        nats = torch.zeros(len(hidden), dtype=torch.float32)
        saved = []
        for kind, (start, end) in enumerate(pairwise(bounds.tolist())):
            rows = order[start:end]
            inputs = hidden.index_select(0, rows).float()
            logits = matmul(inputs, weight[kind].T).add_(bias[kind])
            scores = native().cross_entropy(buffer(logits), buffer(targets[rows]), torch.get_num_threads())
            nats[rows] = torch.from_numpy(scores)
            saved += [rows, inputs, logits]
        ctx.save_for_backward(weight, *saved)
        return nats

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        weight, *saved = ctx.saved_tensors
        to_hidden = weight.new_zeros(len(upstream), weight.shape[2])
        to_weight = weight.new_empty(weight.shape) if ctx.needs_input_grad[1] else None
        to_bias = weight.new_empty(weight.shape[:2])
        for kind in range(len(weight)):
            rows, inputs, slopes = saved[3 * kind : 3 * kind + 3]
            slopes = slopes * upstream[rows, None]
            if ctx.needs_input_grad[0]:
                to_hidden.index_copy_(0, rows, matmul(slopes, weight[kind]))
            if to_weight is not None:
                matmul(slopes.T, inputs, out=to_weight[kind])
            to_bias[kind] = slopes.sum(0)
        return to_hidden, to_weight, to_bias, None, None


class _TritonLoss(torch.autograd.Function):
    """One launch per step for all the types together. Rows are gathered inside the kernels."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, types: Tensor, targets: Tensor
    ) -> Tensor:
        from dualcast.kernels.head_grouped import head_grouped
        from dualcast.kernels.head_nats import head_nats

        dtype = product_dtype(hidden, weight)
        hidden, weight = hidden.to(dtype).contiguous(), weight.to(dtype).contiguous()
        types, targets = types.contiguous(), targets.contiguous()
        groups = _group_rows(types, targets, len(weight))
        logits = hidden.new_empty(len(hidden), weight.shape[1], dtype=torch.float32)
        with torch.cuda.device_of(hidden):
            head_grouped(hidden, weight.mT, *groups, logits)
            nats = head_nats(logits, bias.contiguous(), types, targets, IGNORE)
        ctx.save_for_backward(hidden, weight, logits, *groups)
        return nats

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        from dualcast.kernels.head_grouped import head_grouped
        from dualcast.kernels.head_outer import head_outer

        hidden, weight, slopes, order, bounds = ctx.saved_tensors
        slopes = torch.mul(slopes, upstream[:, None], out=torch.empty_like(slopes, dtype=hidden.dtype))
        to_hidden = to_weight = to_bias = None
        if ctx.needs_input_grad[0]:
            to_hidden = torch.zeros_like(hidden)
            head_grouped(slopes, weight, order, bounds, to_hidden)
        if ctx.needs_input_grad[1]:
            to_weight = head_outer(slopes, hidden, order, bounds)
        if ctx.needs_input_grad[2]:  # A bias is the weight of an input that is always 1.
            to_bias = head_outer(slopes, hidden.new_ones(len(hidden), 1), order, bounds).squeeze(2)
        return to_hidden, to_weight, to_bias, None, None


_BACKENDS: dict[str, Callable[..., Tensor]] = {
    "torch": _reference,
    "cpp": _CppLoss.apply,
    "triton": _TritonLoss.apply,
}
