"""Residual vector quantisation: the nearest codeword at every level, and the statistics that move them."""

from typing import overload

import numpy as np
import torch
from torch import Tensor

from dualcast.errors import InputError
from dualcast.ops.backends import (
    buffer,
    check_finite,
    check_indices,
    check_shapes,
    choose,
    dense,
    native,
    thread_count,
)

_REFERENCE_ROWS = 4096


@overload
def rvq_encode(latents: Tensor, codebooks: Tensor | np.ndarray, *, backend: str | None = None) -> Tensor: ...
@overload
def rvq_encode(
    latents: np.ndarray, codebooks: Tensor | np.ndarray, *, backend: str | None = None
) -> np.ndarray: ...
def rvq_encode(
    latents: Tensor | np.ndarray, codebooks: Tensor | np.ndarray, *, backend: str | None = None
) -> Tensor | np.ndarray:
    """Codes [N, L] (int64) of latents [N, D] under codebooks [L, K, D], computed in float32.

    Each level takes the codeword nearest to what the earlier levels left. Ties go to the lowest
    index. NumPy latents give NumPy codes.
    """
    points, books = _as_tensor("latents", latents), _as_tensor("codebooks", codebooks)
    if not isinstance(codebooks, Tensor):
        books = books.to(points.device)
    check_shapes(latents=(points, "ND"), codebooks=(books, "LKD"))
    check_finite(latents=points, codebooks=books)
    codes = _SEARCHES[choose("rvq_encode", points.device, backend)](points, books)
    return codes if isinstance(latents, Tensor) else codes.numpy()


def _as_tensor(name: str, values: Tensor | np.ndarray) -> Tensor:
    if isinstance(values, Tensor) and not values.is_complex():
        return dense(values)
    if isinstance(values, np.ndarray) and values.dtype.kind in "fiu":
        return torch.from_numpy(np.require(values, np.float32, ["C", "W", "A"]))
    raise InputError(f"{name} must be a tensor or a NumPy array of real numbers")


def _search_reference(latents: Tensor, codebooks: Tensor) -> Tensor:
    half_norms = codebooks.square().sum(2) / 2
    blocks = []
    with torch.autocast(latents.device.type, enabled=False):
        for residuals in latents.split(_REFERENCE_ROWS):
            codes = []
            for codebook, half_norm in zip(codebooks, half_norms, strict=True):
                # |r - c|^2 / 2, less the |r|^2 / 2 that every codeword shares.
                codes.append(torch.addmm(half_norm, residuals, codebook.T, alpha=-1).argmin(1))
                residuals = residuals - codebook[codes[-1]]
            blocks.append(torch.stack(codes, 1))
    return torch.cat(blocks)


def _search_cpp(latents: Tensor, codebooks: Tensor) -> Tensor:
    return torch.from_numpy(native().rvq_encode(buffer(latents), buffer(codebooks), thread_count()))


def search_triton(latents: Tensor, codebooks: Tensor) -> Tensor:
    from dualcast.kernels.rvq_search import MAX_DIM, rvq_search

    if latents.shape[1] > MAX_DIM:
        raise InputError(f"the triton back end takes up to {MAX_DIM} dimensions; pass backend='torch'")
    with torch.cuda.device_of(latents):
        return rvq_search(latents, codebooks)


_SEARCHES = {"torch": _search_reference, "cpp": _search_cpp, "triton": search_triton}


def codebook_stats(
    latents: Tensor, codebooks: Tensor, codes: Tensor, *, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """Counts [L, K] and sums [L, K, D] (float32) of the residuals that enter each level, per code.

    Takes latents [N, D], codebooks [L, K, D] and codes [N, L]. On a CPU the result does not depend on
    the number of threads.
    """
    check_shapes(latents=(latents, "ND"), codebooks=(codebooks, "LKD"), codes=(codes, "NL"))
    check_indices("codes", codes, codebooks.shape[1])
    run = _STATS[choose("codebook_stats", latents.device, backend)]
    return run(dense(latents), dense(codebooks), codes.contiguous())


def _stats_reference(latents: Tensor, codebooks: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
    counts, sums = codebooks.new_zeros(codebooks.shape[:2]), torch.zeros_like(codebooks)
    residuals = latents
    for level, chosen in enumerate(codes.T.contiguous()):
        counts[level] = torch.bincount(chosen, minlength=codebooks.shape[1])
        sums[level].index_add_(0, chosen, residuals)
        residuals = residuals - codebooks[level, chosen]
    return counts, sums


def _stats_cpp(latents: Tensor, codebooks: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
    counts, sums = native().codebook_stats(buffer(latents), buffer(codebooks), buffer(codes), thread_count())
    return torch.from_numpy(counts), torch.from_numpy(sums)


def stats_triton(latents: Tensor, codebooks: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
    from dualcast.kernels.rvq_stats import rvq_stats

    with torch.cuda.device_of(latents):
        return rvq_stats(latents, codebooks, codes)


_STATS = {"torch": _stats_reference, "cpp": _stats_cpp, "triton": stats_triton}
