"""One token per row from the restricted head of one token type."""

import torch
from torch import Tensor

from dualcast.ops.arguments import check_shapes, dense
from dualcast.ops.backends import choose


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
    choose("head_sample", hidden.device, backend)
    return _reference(dense(hidden), dense(weight), dense(bias), uniforms)


def _reference(
    hidden: Tensor, weight: Tensor, bias: Tensor, uniforms: Tensor | None
) -> tuple[Tensor, Tensor]:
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
