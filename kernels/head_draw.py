"""Softmax, cumulative sum and draw in one pass, one row per program."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _head_draw(values, uniforms, chosen, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    row, tokens = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits = tl.load(values + row * SIZE + tokens, tokens < SIZE, other=float("-inf"))
    top = tl.max(logits)
    powers = tl.exp(logits - top)
    probs = powers / tl.sum(powers)
    tl.store(values + row * SIZE + tokens, probs, tokens < SIZE)
    if uniforms is None:
        token = tl.min(tl.where(logits == top, tokens, SIZE - 1))
    else:
        # Rounding can leave the last cumulative probability below the uniform.
        last = tl.max(tl.where(probs > 0, tokens, 0))
        passed = (tl.cumsum(probs, 0) > tl.load(uniforms + row)) & (probs > 0)
        token = tl.min(tl.where(passed, tokens, last))
    tl.store(chosen + row, token)


def head_draw(values: Tensor, uniforms: Tensor | None) -> Tensor:
    """Tokens [N] by inverse CDF, or by argmax without uniforms. Turns logits [N, K] into probabilities."""
    count, size = values.shape
    chosen = values.new_empty(count, dtype=torch.int64)
    _head_draw[(count,)](values, uniforms, chosen, size, triton.next_power_of_2(size))
    return chosen
