"""What a k-means or EMA update of the codebooks needs from one batch."""

import torch
from torch import Tensor

from dualcast.ops.arguments import check_indices, check_shapes, dense
from dualcast.ops.backends import choose


def codebook_stats(
    latents: Tensor, codebooks: Tensor, codes: Tensor, *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Counts [L, K] and sums [L, K, D] (float32) of the residuals that enter each level, per code.

    Takes latents [N, D], codebooks [L, K, D] and codes [N, L]. On a CPU the result does not depend on
    the number of threads.
    """
    check_shapes(latents=(latents, "ND"), codebooks=(codebooks, "LKD"), codes=(codes, "NL"))
    check_indices("codes", codes, codebooks.shape[1])
    choose("codebook_stats", latents.device, backend)
    return _reference(dense(latents), dense(codebooks), codes)


def _reference(residuals: Tensor, codebooks: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
    counts, sums = codebooks.new_zeros(codebooks.shape[:2]), torch.zeros_like(codebooks)
    for level, chosen in enumerate(codes.T.contiguous()):
        counts[level] = torch.bincount(chosen, minlength=codebooks.shape[1])
        sums[level].index_add_(0, chosen, residuals)
        residuals = residuals - codebooks[level, chosen]
    return counts, sums
