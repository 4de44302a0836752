"""A projection of a few rows, with LoRA, the norm and SwiGLU folded in.

The work is reading the weights: 32 outputs a program give the narrowest projection of an 8B model 128
programs, about one for each SM of an H100. The weights are the product's left side, where the tensor cores
take 16 or 64 lines, so a few rows need little padding. More rows go to cuBLAS.

RMS normalisation is shared between two projections. The one that adds to the residual stream also writes the
stream times the norm's gain, and each program's sum of squares. The next one divides its outputs by the root.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 32
MOST_ROWS, MOST_RANK = 32, _COLUMNS
_TILE = 16 * 1024
"""Bytes of weights that a program reads at once."""
_STAGED, _STAGED_GATED = 96 * 1024, 72 * 1024
"""Shared memory for loads in flight. Every GPU since Ampere has 99 kB, and an H100 holds three of 72."""


class Update(NamedTuple):
    """LoRA's factors down [rank, in] and up [out, rank]."""

    down: Tensor
    up: Tensor
    bands: tuple[int, ...] = ()
    """If `up` is block diagonal with three equal ranks, the outputs at which its later blocks begin."""

    @property
    def rank(self) -> int:
        """What one program needs of it."""
        is_aligned = self.bands and not any(band % _COLUMNS for band in self.bands)
        return len(self.down) // (3 if is_aligned else 1)


@triton.jit(do_not_specialize=["count"])
def _linear(
    inputs, weight, out, count, squares, epsilon, down, up, states, gain, new_squares,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GATED: tl.constexpr, PARTS: tl.constexpr,
    RANKS: tl.constexpr, RANK: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr, SIDES: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_P: tl.constexpr,
):  # fmt: skip
    start, own = tl.program_id(0).to(tl.int64) * BLOCK_O, tl.arange(0, BLOCK_O)
    rows, columns = tl.arange(0, BLOCK_N)[:, None], start + own[None, :]
    has_row, has_column = rows < count, columns < OUTPUTS
    at = rows * OUTPUTS + columns

    # What the end needs is asked for first, so that it arrives while the weights are read.
    if squares is not None:
        parts = tl.arange(0, BLOCK_P)[None, :]
        energy = tl.load(squares + rows * PARTS + parts, has_row & (parts < PARTS), 0.0)
    if states is not None:
        earlier = tl.load(states + at, has_row & has_column, 0.0)
        factors = tl.load(gain + columns, has_column, 0.0)

    # The tile's odd lines are the gated half of the weight, or LoRA's narrow factor, which every program
    # reads from L2. With two products in one loop, Triton would have each warp repeat the others' work.
    lines = tl.arange(0, SIDES * BLOCK_O)[None, :]
    line, is_odd = lines // SIDES, lines % SIDES == 1
    matrix, number, has_line = weight, start + line, start + line < OUTPUTS
    if GATED:
        number += tl.where(is_odd, OUTPUTS, 0)
    if down is not None:
        band = (tl.where(start >= SECOND, 1, 0) + tl.where(start >= THIRD, 1, 0)) * RANK
        # Both start where an allocation does. Unless told so, Triton loads them two bytes at a time.
        matrix = tl.multiple_of(tl.where(is_odd, down, weight), (16, 16))
        number = tl.where(is_odd, band + line, number)
        has_line = tl.where(is_odd, line < RANK, has_line)
        widen = tl.load(up + columns * RANKS + band + own[:, None], has_column & (own < RANK)[:, None], 0.0)

    both = tl.zeros((SIDES * BLOCK_O, BLOCK_N), tl.float32)
    for first in range(0, INPUTS, BLOCK_K):
        dims = first + tl.arange(0, BLOCK_K)
        x = tl.load(inputs + rows * INPUTS + dims[None, :], has_row & (dims < INPUTS)[None, :], 0.0)
        tile = tl.load(matrix + (number * INPUTS + dims[:, None]), has_line & (dims < INPUTS)[:, None], 0.0)
        both = tl.dot(tl.trans(tile), tl.trans(x), both, input_precision="tf32x3")
    both = tl.trans(both)

    if squares is not None:
        both *= tl.rsqrt(tl.sum(energy, 1) / INPUTS + epsilon)[:, None]
    if SIDES == 1:
        sums = both
    else:
        sums, odd = tl.split(tl.reshape(both, (BLOCK_N, BLOCK_O, 2)))
        if GATED:
            sums *= tl.sigmoid(sums) * odd
        else:
            sums = tl.dot(odd.to(widen.dtype), widen, sums, input_precision="tf32x3")
    if states is not None:
        sums += earlier
        tl.store(states + at, sums, has_row & has_column)
        part = rows * tl.num_programs(0) + tl.program_id(0)
        tl.store(new_squares + part, tl.sum(sums * sums, 1)[:, None], has_row)
        sums *= factors.to(tl.float32)
    tl.store(out + at, sums, has_row & has_column)


def linear(
    inputs: Tensor,
    weight: Tensor,
    update: Update | None = None,
    squares: Tensor | None = None,
    epsilon: float = 0.0,
    gated: bool = False,
    states: Tensor | None = None,
    gain: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Contiguous inputs [N, in] times weight [out, in] of the same type, for up to MOST_ROWS.

    Either the weight gains an `update` of up to MOST_RANK, or if `gated`, its first half gates its second.
    With `squares` [N, part], a row is divided by the root of their sum over `in`. With float32
    `states` [N, out], the product is added to those in place, and the result is the states times `gain`,
    with their `squares`.
    """
    (count, width), outputs = inputs.shape, len(weight) // (1 + gated)
    programs, parts = triton.cdiv(outputs, _COLUMNS), 1 if squares is None else squares.shape[1]
    out = inputs.new_empty(count, outputs)
    new_squares = None if states is None else inputs.new_empty(count, programs, dtype=torch.float32)
    down, up, bands = update or (None, None, ())
    ranks, rank = (len(update.down), update.rank) if update else (0, 0)
    block_n, sides = (
        max(16 if update else 8, triton.next_power_of_2(count)),
        1 + (gated or update is not None),
    )
    run = _TILE // (sides * _COLUMNS)
    # With two sides the tile has wgmma's 64 lines. With one, Triton keeps a stage in registers.
    stages = (_STAGED_GATED if gated else _STAGED) // (_TILE + run * block_n) + (sides == 1)
    _linear[(programs,)](
        inputs, weight, out, count, squares, epsilon, down, up, states, gain, new_squares,
        width, outputs, gated, parts, ranks, rank, *(bands if rank < ranks else (outputs, outputs)), sides,
        block_n, _COLUMNS, run // weight.element_size(), triton.next_power_of_2(parts),
        num_warps=2 * sides, num_stages=stages,
    )  # fmt: skip
    return out, new_squares
