"""Residual vector quantisation: the nearest codeword at every level."""

from typing import overload

import numpy as np
import torch
from torch import Tensor

from dualcast.errors import InputError
from dualcast.ops.arguments import buffer, check_finite, check_shapes, dense
from dualcast.ops.backends import choose, native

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
    codes = _BACKENDS[choose("rvq_encode", points.device, backend)](points, books)
    return codes if isinstance(latents, Tensor) else codes.numpy()


def _as_tensor(name: str, values: Tensor | np.ndarray) -> Tensor:
    if isinstance(values, Tensor) and not values.is_complex():
        return dense(values)
    if isinstance(values, np.ndarray) and values.dtype.kind in "fiu":
        return torch.from_numpy(np.require(values, np.float32, ["C", "W", "A"]))
    raise InputError(f"{name} must be a tensor or a NumPy array of real numbers")


def _reference(latents: Tensor, codebooks: Tensor) -> Tensor:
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


def _cpp(latents: Tensor, codebooks: Tensor) -> Tensor:
    return torch.from_numpy(native().rvq_encode(buffer(latents), buffer(codebooks), torch.get_num_threads()))


def _triton(latents: Tensor, codebooks: Tensor) -> Tensor:
    from dualcast.kernels.rvq_search import MAX_DIM, rvq_search

    if latents.shape[1] > MAX_DIM:
        raise InputError(f"the triton back end takes up to {MAX_DIM} dimensions; pass backend='torch'")
    with torch.cuda.device_of(latents):
        return rvq_search(latents, codebooks)


_BACKENDS = {"torch": _reference, "cpp": _cpp, "triton": _triton}
