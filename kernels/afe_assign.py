"""One k-means step for all of AFE's splits at once: each point chooses among its own family's centres."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["count"])
def _afe_assign(
    points, families, centres, starts, sizes, sums, count,
    DIM: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    dims = tl.arange(0, BLOCK_D)
    inside = (rows < count)[:, None] & (dims < DIM)[None, :]
    values = tl.load(points + rows[:, None] * DIM + dims[None, :], inside, other=0.0)
    family = tl.load(families + rows, rows < count, other=0)
    first = tl.load(starts + family)
    parts = tl.where(rows < count, tl.load(starts + family + 1) - first, 0).to(tl.int32)

    least, nearest = tl.full((BLOCK_N,), float("inf"), tl.float32), first
    for part in range(tl.max(parts)):
        offered = part < parts
        cells = (first + part)[:, None] * DIM + dims[None, :]
        gaps = values - tl.load(centres + cells, inside & offered[:, None], other=0.0)
        distances = tl.sum(gaps * gaps, 1)
        closer = offered & (distances < least)
        least = tl.where(closer, distances, least)
        nearest = tl.where(closer, first + part, nearest)
    tl.atomic_add(sizes + nearest, 1, rows < count, sem="relaxed")
    tl.atomic_add(sums + nearest[:, None] * DIM + dims[None, :], values, inside, sem="relaxed")


def afe_assign(points: Tensor, families: Tensor, centres: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """The number [C] and the sum [C, D] of the points [N, D] nearest to each of centres [C, D].

    A point of family f, as given by families [N], sees only `centres[starts[f] : starts[f + 1]]`.
    """
    count, dim = points.shape
    sizes, sums = centres.new_zeros(len(centres), dtype=torch.int32), torch.zeros_like(centres)
    block_d = triton.next_power_of_2(dim)
    block_n = max(1, 1024 // block_d)
    _afe_assign[(triton.cdiv(count, block_n),)](
        points, families, centres, starts, sizes, sums, count, dim, block_n, block_d
    )
    return sizes, sums
