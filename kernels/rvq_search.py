"""RVQ search. A block of residuals stays in registers through every level; no score reaches memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

MAX_DIM = 512


@triton.jit
def _split_tf32(values):
    """The nearest TF32 numbers, which have 13 bits fewer than float32, and what they leave over."""
    high = ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, values - high


@triton.jit
def _rvq_search(
    latents, codebooks, norms, codes, count,
    LEVELS: tl.constexpr, SIZE: tl.constexpr, DIM: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    columns, dims = tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_D)
    inside = (rows < count)[:, None] & (dims < DIM)[None, :]
    residuals = tl.load(latents + rows[:, None] * DIM + dims[None, :], inside, other=0.0)
    for level in range(LEVELS):
        # Each column keeps its own best, so that threads exchange nothing until the level ends.
        least = tl.full((BLOCK_N, BLOCK_K), float("inf"), tl.float32)
        least_at = tl.zeros((BLOCK_N, BLOCK_K), tl.int32)
        high, low = _split_tf32(-2.0 * residuals)
        for first in range(0, SIZE, BLOCK_K):
            entries = first + columns
            words = tl.load(
                codebooks + entries.to(tl.int64)[None, :] * DIM + dims[:, None],
                (entries < SIZE)[None, :] & (dims < DIM)[:, None],
                other=0.0,
            )
            # Three TF32 products recover float32's accuracy; one would pick other codewords than a CPU.
            # Triton's own "tf32x3" also guards each score against NaN, which costs as much as the search.
            words_high, words_low = _split_tf32(words)
            scores = tl.dot(low, words_high, input_precision="tf32")
            scores = tl.dot(high, words_low, scores, input_precision="tf32")
            scores = tl.dot(high, words_high, scores, input_precision="tf32")
            scores += tl.load(norms + entries, entries < SIZE, other=float("inf"))[None, :]
            least_at = tl.where(scores < least, first, least_at)
            least = tl.minimum(scores, least)
        winners = least == tl.min(least, 1)[:, None]
        chosen = tl.min(tl.where(winners, least_at + columns[None, :], SIZE - 1), 1).to(tl.int64)
        tl.store(codes + rows * LEVELS + level, chosen, rows < count)
        residuals -= tl.load(codebooks + chosen[:, None] * DIM + dims[None, :], inside, other=0.0)
        codebooks += SIZE * DIM
        norms += SIZE


def rvq_search(latents: Tensor, codebooks: Tensor) -> Tensor:
    """Codes [N, L] of latents [N, D] under codebooks [L, K, D], both contiguous float32."""
    count, (levels, size, dim) = len(latents), codebooks.shape
    codes = latents.new_empty(count, levels, dtype=torch.int64)
    block_d = max(16, triton.next_power_of_2(dim))
    block_n, block_k, stages = (64, 64, 3) if block_d <= 64 else (16, 16, 1)
    _rvq_search[(triton.cdiv(count, block_n),)](
        latents, codebooks, codebooks.square().sum(2), codes, count,
        levels, size, dim, block_n, block_k, block_d, num_warps=4, num_stages=stages,
        maxnreg=168 if block_d == 16 else None,  # Three blocks then fit on an SM.
    )  # fmt: skip
    return codes
