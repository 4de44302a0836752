"""The gradient of the head's weights: for each token type, a sum of outer products over its rows."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _head_outer(
    slopes, hidden, order, bounds, out,
    SIZE: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    tokens = (tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K))[:, None]
    dims = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[None, :]
    kind = tl.program_id(2).to(tl.int64)
    start, end = tl.load(bounds + kind), tl.load(bounds + kind + 1)
    sums = tl.zeros((BLOCK_K, BLOCK_H), tl.float32)
    for first in range(start, end, BLOCK_N):
        slots = first + tl.arange(0, BLOCK_N)
        present = slots < end
        rows = tl.load(order + slots, present, other=0)
        left = tl.load(slopes + rows[None, :] * SIZE + tokens, present[None, :] & (tokens < SIZE), other=0.0)
        right = tl.load(hidden + rows[:, None] * WIDTH + dims, present[:, None] & (dims < WIDTH), other=0.0)
        sums = tl.dot(left, right, sums, input_precision="tf32x3")
    tl.store(out + (kind * SIZE + tokens) * WIDTH + dims, sums, (tokens < SIZE) & (dims < WIDTH))


def head_outer(slopes: Tensor, hidden: Tensor, order: Tensor, bounds: Tensor) -> Tensor:
    """[T, K, H]: `slopes[rows].T @ hidden[rows]` over each type's `order[bounds[t] : bounds[t + 1]]`.

    slopes [N, K] and hidden [N, H] are contiguous. There are no atomics, so every run gives the same bits.
    """
    kinds, size, width = len(bounds) - 1, slopes.shape[1], hidden.shape[1]
    out = hidden.new_empty(kinds, size, width)
    block_k, block_h = 128, 128 if width > 16 else 16
    _head_outer[triton.cdiv(size, block_k), triton.cdiv(width, block_h), kinds](
        slopes, hidden, order, bounds, out,
        size, width, block_k, block_h, 128 // hidden.element_size(), num_warps=8, num_stages=5,
    )  # fmt: skip
    return out
