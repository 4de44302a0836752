"""One token per row from the restricted head of one token type."""

import torch
from torch import Tensor

from dualcast.ops.arguments import buffer, check_shapes, dense, product_dtype
from dualcast.ops.backends import choose, native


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
    return _BACKENDS[choose("head_sample", hidden.device, backend)](hidden, weight, bias, uniforms)


def _reference(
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


def _cpp(hidden: Tensor, weight: Tensor, bias: Tensor, uniforms: Tensor | None) -> tuple[Tensor, Tensor]:
    operands = (buffer(tensor.float()) for tensor in (hidden, weight, bias))
    draws = None if uniforms is None else buffer(uniforms)
    tokens, probs = native().head_sample(*operands, draws, torch.get_num_threads())
    return torch.from_numpy(tokens), torch.from_numpy(probs)


def _triton(hidden: Tensor, weight: Tensor, bias: Tensor, uniforms: Tensor | None) -> tuple[Tensor, Tensor]:
    from dualcast.kernels.head_draw import head_draw
    from dualcast.kernels.head_logits import head_logits

    dtype = product_dtype(hidden, weight)
    with torch.cuda.device_of(hidden):
        values = head_logits(hidden.to(dtype).contiguous(), weight.to(dtype).contiguous(), bias.contiguous())
        return head_draw(values, uniforms), values


_BACKENDS = {"torch": _reference, "cpp": _cpp, "triton": _triton}
