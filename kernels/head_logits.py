"""Logits of a few rows, for sampling. The work is reading the weights, so each program takes few tokens."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 16


# One binary and one block shape serve every row count, so a row's sums never depend on its batch.
@triton.jit(do_not_specialize=["count"])
def _head_logits(
    hidden, weight, bias, logits, count,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, BLOCK_H: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tokens = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    has_row, has_token = (rows < count)[:, None], (tokens < SIZE)[None, :]
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(0, WIDTH, BLOCK_H):
        dims = first + tl.arange(0, BLOCK_H)
        left = tl.load(
            hidden + rows[:, None] * WIDTH + dims[None, :], has_row & (dims < WIDTH)[None, :], other=0.0
        )
        right = tl.load(
            weight + tokens[None, :] * WIDTH + dims[:, None], has_token & (dims < WIDTH)[:, None], other=0.0
        )
        sums = tl.dot(left, right, sums, input_precision="tf32x3")
    sums += tl.load(bias + tokens[None, :], has_token, other=0.0).to(tl.float32)
    tl.store(logits + rows[:, None] * SIZE + tokens[None, :], sums, has_row & has_token)


def head_logits(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Logits [N, K] (float32) for contiguous hidden [N, H], weight [K, H] of the same type, and bias [K]."""
    count, (size, width) = hidden.shape[0], weight.shape
    logits = hidden.new_empty(count, size, dtype=torch.float32)
    _head_logits[triton.cdiv(count, _BLOCK), triton.cdiv(size, _BLOCK)](
        hidden, weight, bias, logits, count,
        size, width, _BLOCK, 512 // hidden.element_size(), num_warps=2, num_stages=5,
    )  # fmt: skip
    return logits
