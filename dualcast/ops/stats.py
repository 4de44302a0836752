"""What a k-means or EMA update of the codebooks needs from one batch."""

import torch
from torch import Tensor

from dualcast.ops.arguments import buffer, check_indices, check_shapes, dense
from dualcast.ops.backends import choose, native


def codebook_stats(
    latents: Tensor, codebooks: Tensor, codes: Tensor, *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Counts [L, K] and sums [L, K, D] (float32) of the residuals that enter each level, per code.

    Takes latents [N, D], codebooks [L, K, D] and codes [N, L]. On a CPU the result does not depend on
    the number of threads.
    """
    check_shapes(latents=(latents, "ND"), codebooks=(codebooks, "LKD"), codes=(codes, "NL"))
    check_indices("codes", codes, codebooks.shape[1])
    run = _BACKENDS[choose("codebook_stats", latents.device, backend)]
    return run(dense(latents), dense(codebooks), codes.contiguous())


def _reference(latents: Tensor, codebooks: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
    counts, sums = codebooks.new_zeros(codebooks.shape[:2]), torch.zeros_like(codebooks)
    residuals = latents
    for level, chosen in enumerate(codes.T.contiguous()):
        counts[level] = torch.bincount(chosen, minlength=codebooks.shape[1])
        sums[level].index_add_(0, chosen, residuals)
        residuals = residuals - codebooks[level, chosen]
    return counts, sums


def _cpp(latents: Tensor, codebooks: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
    counts, sums = native().codebook_stats(
        buffer(latents), buffer(codebooks), buffer(codes), torch.get_num_threads()
    )
    return torch.from_numpy(counts), torch.from_numpy(sums)


def _triton(latents: Tensor, codebooks: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
    from dualcast.kernels.rvq_stats import rvq_stats

    with torch.cuda.device_of(latents):
        return rvq_stats(latents, codebooks, codes)


_BACKENDS = {"torch": _reference, "cpp": _cpp, "triton": _triton}
