"""Each row times the matrix of its own token type: the head's logits, and the gradient of its input."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["kinds"])
def _head_grouped(
    inputs, matrices, order, bounds, out, kinds,
    INNER: tl.constexpr, OUTER: tl.constexpr, INNER_STRIDE: tl.constexpr, OUTER_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_I: tl.constexpr,
):  # fmt: skip
    # Types vary fastest in the grid, so that the programs with nothing to do come last.
    kind, block = tl.program_id(0) % kinds, tl.program_id(0) // kinds
    blocks_across: tl.constexpr = (OUTER + BLOCK - 1) // BLOCK
    start, end = tl.load(bounds + kind) + block // blocks_across * BLOCK, tl.load(bounds + kind + 1)
    if start >= end:
        return
    slots = start + tl.arange(0, BLOCK)
    rows = tl.load(order + slots, slots < end, other=0)[:, None]
    columns = (block % blocks_across * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)[None, :]
    matrix = matrices + kind.to(tl.int64) * INNER * OUTER
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(0, INNER, BLOCK_I):
        inner = first + tl.arange(0, BLOCK_I)
        left = tl.load(inputs + rows * INNER + inner[None, :], inner[None, :] < INNER, other=0.0)
        right = tl.load(
            matrix + inner[:, None] * INNER_STRIDE + columns * OUTER_STRIDE,
            (inner[:, None] < INNER) & (columns < OUTER),
            other=0.0,
        )
        sums = tl.dot(left, right, sums, input_precision="tf32x3")
    tl.store(out + rows * OUTER + columns, sums, (slots < end)[:, None] & (columns < OUTER))


def head_grouped(inputs: Tensor, matrices: Tensor, order: Tensor, bounds: Tensor, out: Tensor) -> None:
    """Set `out[n] = inputs[n] @ matrices[t]` for each n in `order[bounds[t] : bounds[t + 1]]`.

    inputs [N, I] and out [N, O] are contiguous; matrices [T, I, O] is contiguous or a transpose of that.
    """
    kinds, inner, outer = matrices.shape
    block = 128
    # The host does not know the bounds, so the grid allows for every row having any one type.
    _head_grouped[(kinds * triton.cdiv(len(inputs), block) * triton.cdiv(outer, block),)](
        inputs, matrices, order, bounds, out, kinds,
        inner, outer, *matrices.stride()[1:], block, 128 // inputs.element_size(), num_warps=8, num_stages=3,
    )  # fmt: skip
