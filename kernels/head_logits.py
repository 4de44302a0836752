"""Logits of a few rows, for sampling. The work is reading the weights, so each program takes few tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _WARPS = 16, 8


# One binary and one block shape serve every row count, so a row's sums never depend on its batch.
@triton.jit(do_not_specialize=["count"])
def _head_logits(
    hidden, weight, bias, logits, count,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, BLOCK_H: tl.constexpr, WARPS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tokens = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    has_row, has_token = (rows < count)[:, None], (tokens < SIZE)[None, :]
    # The tile is one warp's worth, so the warps divide the width among them.
    parts = tl.zeros((WARPS, BLOCK, BLOCK), tl.float32)
    for first in range(0, WIDTH, WARPS * BLOCK_H):
        starts, own = first + tl.arange(0, WARPS)[:, None, None] * BLOCK_H, tl.arange(0, BLOCK_H)
        across, down = starts + own[None, None, :], starts + own[None, :, None]
        left = tl.load(hidden + rows[:, None] * WIDTH + across, has_row & (across < WIDTH), other=0.0)
        right = tl.load(weight + tokens[None, :] * WIDTH + down, has_token & (down < WIDTH), other=0.0)
        parts = tl.dot(left, right, parts, input_precision="tf32x3")
    sums = tl.sum(parts, 0)
    sums += tl.load(bias + tokens[None, :], has_token, other=0.0).to(tl.float32)
    tl.store(logits + rows[:, None] * SIZE + tokens[None, :], sums, has_row & has_token)


def head_logits(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Logits [N, K] (float32) for contiguous hidden [N, H], weight [K, H] of the same type, and bias [K]."""
    count, (size, width) = hidden.shape[0], weight.shape
    logits = hidden.new_empty(count, size, dtype=torch.float32)
    _head_logits[triton.cdiv(count, _BLOCK), triton.cdiv(size, _BLOCK)](
        hidden, weight, bias, logits, count,
        size, width, _BLOCK, 128 // hidden.element_size(), _WARPS, num_warps=_WARPS, num_stages=3,
    )  # fmt: skip
    return logits
