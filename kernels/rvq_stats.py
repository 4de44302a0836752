"""Codebook statistics for every level in one pass over the latents."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _rvq_stats(
    latents, codebooks, codes, counts, sums, count,
    LEVELS: tl.constexpr, SIZE: tl.constexpr, DIM: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    dims = tl.arange(0, BLOCK_D)
    inside = (rows < count)[:, None] & (dims < DIM)[None, :]
    residuals = tl.load(latents + rows[:, None] * DIM + dims[None, :], inside, other=0.0)
    for level in range(LEVELS):
        entries = level * SIZE + tl.load(codes + rows * LEVELS + level, rows < count, other=0)
        cells = entries[:, None] * DIM + dims[None, :]
        # The totals (200 kB at 3 x 1,024 x 16) stay in L2, where atomics run.
        tl.atomic_add(counts + entries, 1, rows < count, sem="relaxed")
        tl.atomic_add(sums + cells, residuals, inside, sem="relaxed")
        residuals -= tl.load(codebooks + cells, inside, other=0.0)


def rvq_stats(latents: Tensor, codebooks: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
    """Counts [L, K] and sums [L, K, D] for contiguous latents [N, D], codebooks [L, K, D], codes [N, L]."""
    count, (levels, size, dim) = len(latents), codebooks.shape
    counts, sums = codebooks.new_zeros(levels, size, dtype=torch.int32), torch.zeros_like(codebooks)
    block_d = triton.next_power_of_2(dim)
    block_n = max(1, 1024 // block_d)
    _rvq_stats[(triton.cdiv(count, block_n),)](
        latents, codebooks, codes, counts, sums, count, levels, size, dim, block_n, block_d
    )
    return counts.float(), sums
