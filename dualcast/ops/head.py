"""The restricted head, whose softmax covers only one token type: its cross-entropy, and draws from it.

Also the frozen text head, which has one type of a whole vocabulary.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dualcast.errors import InputError
from dualcast.ops.backends import (
    buffer,
    check_indices,
    check_shapes,
    choose,
    dense,
    native,
    product_dtype,
    thread_count,
)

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
    # The loss is nearly all matrix products, where C++ gains nothing. So torch also stands for "cpp".
    backend = choose("head_loss", hidden.device, "torch" if backend == "cpp" else backend)
    if backend != "triton":
        scored = targets != IGNORE
        check_indices("types", types[scored], weight.shape[0])
        check_indices("targets", targets[scored], weight.shape[1])
    with torch.autocast(hidden.device.type, enabled=False):
        return (_TritonLoss.apply if backend == "triton" else _loss_reference)(
            hidden, weight, bias, types, targets
        )


def _loss_reference(hidden: Tensor, weight: Tensor, bias: Tensor, types: Tensor, targets: Tensor) -> Tensor:
    order, bounds = _group_rows(types, targets, len(weight))
    sizes = bounds.diff().tolist()
    rows = order[: sum(sizes)]
    inputs = hidden.index_select(0, rows).float().split(sizes)
    groups = zip(inputs, weight.float(), bias.float(), targets[rows].split(sizes), strict=True)
    nats = torch.cat([F.cross_entropy(F.linear(x, w, b), own, reduction="none") for x, w, b, own in groups])
    return nats.new_zeros(len(hidden)).index_copy(0, rows, nats)


def _group_rows(types: Tensor, targets: Tensor, kinds: int) -> tuple[Tensor, Tensor]:
    """Rows sorted by type, and bounds [T + 1]: type t scores `order[bounds[t] : bounds[t + 1]]`."""
    keys, order = types.masked_fill(targets == IGNORE, kinds).sort(stable=True)
    return order, torch.searchsorted(keys, torch.arange(kinds + 1, device=keys.device))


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


def text_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """Float32 logits [N, word] from hidden [N, H], with the product in the type of a frozen weight [word, H].

    A logit of 20 in bfloat16 is rounded to an eighth, and a float32 product leaves the tensor cores idle.
    """
    if weight.is_cuda and weight.dtype != torch.float32:
        return _WideProduct.apply(hidden, weight)
    return F.linear(hidden.to(weight.dtype), weight).float()


def text_nats(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    """Nats [N] of targets [N] under `text_logits` plus bias [word], differentiable in `hidden`."""
    return F.cross_entropy(text_logits(hidden, weight) + bias, targets, reduction="none")


class _WideProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return torch.mm(hidden.to(weight.dtype), weight.T, out_dtype=torch.float32)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (weight,) = ctx.saved_tensors
        return torch.mm(upstream.to(weight.dtype), weight, out_dtype=torch.float32), None


def head_sample(
    hidden: Tensor, weight: Tensor, bias: Tensor, uniforms: Tensor | None, *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Tokens [N] (int64) and probabilities [N, K] (float32) for hidden [N, H], weight [K, H] and bias [K].

    Each of uniforms [N], in [0, 1], picks the first token whose cumulative probability exceeds it, and
    never one of probability zero. None picks the likeliest. A row's result does not depend on the other
    rows, and nothing waits for the device.
    """
    shapes = {"hidden": (hidden, "NH"), "weight": (weight, "KH"), "bias": (bias, "K")}
    if uniforms is not None:
        shapes["uniforms"] = (uniforms, "N")
        uniforms = dense(uniforms)
    check_shapes(**shapes)
    return _SAMPLERS[choose("head_sample", hidden.device, backend)](hidden, weight, bias, uniforms)


def _sample_reference(
    hidden: Tensor, weight: Tensor, bias: Tensor, uniforms: Tensor | None
) -> tuple[Tensor, Tensor]:
    hidden, weight, bias = dense(hidden), dense(weight), dense(bias)
    logits = hidden.new_empty(len(hidden), len(weight))
    # Row by row: a matrix product sums in an order that depends on how many rows it is given.
    for row, out in zip(hidden, logits, strict=True):
        torch.addmv(bias, weight, row.clone(), out=out)
    probs = logits.softmax(1)
    if uniforms is None:
        return logits.argmax(1), probs
    cumulative = probs.cumsum(1)
    tokens = torch.arange(len(weight), device=probs.device)
    last = torch.where(probs > 0, tokens, 0).amax(1, keepdim=True)
    passed = (cumulative > uniforms[:, None] * cumulative[:, -1:]) & (probs > 0)
    return torch.where(passed, tokens, last).amin(1), probs


def _sample_cpp(
    hidden: Tensor, weight: Tensor, bias: Tensor, uniforms: Tensor | None
) -> tuple[Tensor, Tensor]:
    operands = (buffer(tensor.float()) for tensor in (hidden, weight, bias))
    draws = None if uniforms is None else buffer(uniforms)
    tokens, probs = native().head_sample(*operands, draws, thread_count())
    return torch.from_numpy(tokens), torch.from_numpy(probs)


def _sample_triton(
    hidden: Tensor, weight: Tensor, bias: Tensor, uniforms: Tensor | None
) -> tuple[Tensor, Tensor]:
    from dualcast.kernels.head_draw import head_draw
    from dualcast.kernels.head_logits import head_logits

    dtype = product_dtype(hidden, weight)
    with torch.cuda.device_of(hidden):
        values = head_logits(hidden.to(dtype).contiguous(), weight.to(dtype).contiguous(), bias.contiguous())
        return head_draw(values, uniforms), values


_SAMPLERS = {"torch": _sample_reference, "cpp": _sample_cpp, "triton": _sample_triton}
