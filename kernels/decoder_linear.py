"""A projection of a few rows, optionally added to the residual stream.

cuBLAS picks its kernel, and with it the order of each sum, by the number of rows, so a forecast would
depend on its batch. Here one binary serves every row count. The work is reading the weights: 32 outputs a
program give the narrowest projection of an 8B model 128 programs, about one for each SM of an H100.
"""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 32


@triton.jit(do_not_specialize=["count"])
def _linear(
    inputs, weight, out, count,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr,
    BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    has_row, has_column = (rows < count)[:, None], (columns < OUTPUTS)[None, :]
    sums = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(0, INPUTS, BLOCK_K):
        dims = first + tl.arange(0, BLOCK_K)
        x = tl.load(inputs + rows[:, None] * INPUTS + dims[None, :], has_row & (dims < INPUTS)[None, :], 0.0)
        w = tl.load(
            weight + columns[None, :] * INPUTS + dims[:, None], has_column & (dims < INPUTS)[:, None], 0.0
        )
        sums = tl.dot(x, w, sums, input_precision="tf32x3")
    target = out + rows[:, None] * OUTPUTS + columns[None, :]
    if ADD:
        sums += tl.load(target, has_row & has_column, 0.0)
    tl.store(target, sums, has_row & has_column)


def linear(inputs: Tensor, weight: Tensor, onto: Tensor | None = None) -> Tensor:
    """Contiguous inputs [N, in] times weight [out, in] of the same type, added in place to any `onto`."""
    count, (outputs, width) = inputs.shape[0], weight.shape
    out = inputs.new_empty(count, outputs) if onto is None else onto
    _linear[triton.cdiv(count, _BLOCK), triton.cdiv(outputs, _BLOCK)](
        inputs, weight, out, count,
        width, outputs, onto is not None, _BLOCK, 512 // weight.element_size(), num_warps=4, num_stages=4,
    )  # fmt: skip
    return out
