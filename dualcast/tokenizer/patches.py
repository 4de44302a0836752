"""From prices to patches of log returns, and each patch's split into scale and shape (RevIN)."""

import numpy as np
import torch
from torch import Tensor

from dualcast.errors import InputError
from dualcast.grammar import MIN_PRICES, PATCH

MIN_VOLATILITY = 1e-6
MAX_DRIFT = 4.0
"""Largest drift per bar in units of volatility. Steady growth has no spread to divide by."""


def to_patches(close: np.ndarray, most: int | None = None) -> np.ndarray:
    """Log returns as [patch, PATCH] float64, counted back from the last price (equation 1).

    The oldest returns are dropped, so the newest is always used.
    """
    close = np.asarray(close, dtype=np.float64)
    if close.ndim != 1 or len(close) < MIN_PRICES:
        raise InputError(f"a patch needs a series of {MIN_PRICES} prices; got shape {close.shape}")
    count = (len(close) - 1) // PATCH
    used = close[-(min(count, most or count) * PATCH + 1) :]
    if not (np.isfinite(used).all() and (used > 0).all()):
        raise InputError("prices must be positive and finite")
    return np.log(used[1:] / used[:-1]).reshape(-1, PATCH)


def normalise(patches: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Split float64 [N, PATCH] into drift [N], volatility [N] and a float32 shape [N, PATCH]."""
    drift = patches.mean(-1)
    centred = patches - drift[..., None]
    spread = torch.linalg.vector_norm(centred, dim=-1) / PATCH**0.5
    volatility = torch.maximum(spread, drift.abs() / MAX_DRIFT).clamp_min(MIN_VOLATILITY)
    return drift, volatility, (centred / spread.clamp_min(MIN_VOLATILITY)[..., None]).float()


def renormalise(shapes: Tensor) -> Tensor:
    """Restore zero mean and unit variance, so that a patch's return is its summary token's alone."""
    return torch.nn.functional.layer_norm(shapes, (PATCH,), eps=1e-8)
