"""Adaptive frequency-equalising rebalancing of one codebook (section 3.1 of the paper).

Which entries to split, and where their parts go, is a few thousand integers and is settled on the
host. The k-means over the pooled residuals is the work, and is what differs between back ends.
"""

import numpy as np
import torch
from torch import Tensor

from dualcast.errors import InputError
from dualcast.ops.arguments import check_finite, check_indices, check_shapes, dense
from dualcast.ops.backends import choose
from dualcast.ops.split import split_entries

_PERTURBATION = 0.01


@torch.no_grad()
def afe_rebalance(
    residuals: Tensor,
    codes: Tensor,
    codebook: Tensor,
    ema_count: Tensor,
    ema_sum: Tensor,
    *,
    low: float = 0.5,
    high: float = 2.0,
    seed: int = 0,
    backend: str | None = None,
) -> int:
    """Split overloaded entries into the slots of starved ones, in place. Returns the slots rewritten.

    residuals [N, D] and their codes [N] are a pool of recent batches at one level. An entry is overloaded
    above `high` times the uniform load N / K, and starved below `low` times it. Every entry that moves in
    codebook [K, D] gets its share of the parent's ema_count [K], and an ema_sum [K, D] to match.
    """
    check_shapes(
        residuals=(residuals, "ND"),
        codes=(codes, "N"),
        codebook=(codebook, "KD"),
        ema_count=(ema_count, "K"),
        ema_sum=(ema_sum, "KD"),
    )
    check_indices("codes", codes, len(codebook))
    residuals = dense(residuals)
    check_finite(residuals=residuals)
    if not 0 <= low <= 1 <= high:
        raise InputError(f"the thresholds must satisfy 0 <= low <= 1 <= high; got {low} and {high}")
    backend = choose("afe_rebalance", residuals.device, backend)

    counts = torch.bincount(codes, minlength=len(codebook)).cpu().numpy()
    uniform = len(codes) / len(codebook)
    heaviest, lightest = np.argsort(-counts, kind="stable"), np.argsort(counts, kind="stable")
    overloaded = heaviest[counts[heaviest] > high * uniform]  # Equation 2.
    starved = lightest[counts[lightest] < low * uniform]

    random = np.random.default_rng(seed)
    relocated = 0
    # Repeated residuals (flat patches) cannot be told apart, so a split can leave slots for another round.
    while len(overloaded) and relocated < len(starved):
        parts = _parts(counts[overloaded] / uniform, len(starved) - relocated)
        parents, overloaded = np.split(overloaded, [len(parts)])
        centres, sizes = split_entries(residuals, codes, counts, parents, parts, random, backend)
        relocated += _relocate(
            centres, sizes, np.repeat(parents, parts), starved[relocated:], codebook, ema_count, ema_sum
        )
    return relocated


def _parts(loads: np.ndarray, slots: int) -> np.ndarray:
    """Parts for the first few of `loads`: enough to bring each to the uniform load, while slots last."""
    wanted = np.maximum(np.rint(loads).astype(np.int64), 2) - 1
    granted = np.diff(np.minimum(wanted.cumsum(), slots), prepend=0)
    return granted[granted > 0] + 1


def _relocate(
    centres: np.ndarray,
    sizes: np.ndarray,
    parents: np.ndarray,
    slots: np.ndarray,
    codebook: Tensor,
    ema_count: Tensor,
    ema_sum: Tensor,
) -> int:
    """Write the sub-centres that have members: each family's first over its parent, the rest to `slots`."""
    centres, parents, sizes = centres[sizes > 0], parents[sizes > 0], sizes[sizes > 0]
    is_first = np.diff(parents, prepend=-1) != 0
    firsts, family = np.flatnonzero(is_first), is_first.cumsum() - 1
    moved = len(parents) - len(firsts)
    entries = parents.copy()
    entries[~is_first] = slots[:moved]

    # Siblings step away from their midpoint. The steps sum to zero, so a pair moves by +d and -d.
    midpoints = np.add.reduceat(centres, firsts) / np.bincount(family)[:, None]
    centres = centres + _PERTURBATION * (centres - midpoints[family])
    shares = sizes / np.add.reduceat(sizes, firsts)[family]

    rows = torch.from_numpy(entries).to(codebook.device)
    positions = torch.from_numpy(centres).to(codebook)
    weights = ema_count[torch.from_numpy(parents)] * torch.from_numpy(shares).to(ema_count)
    codebook[rows] = positions
    ema_count[rows] = weights
    ema_sum[rows] = (positions * weights[:, None]).to(ema_sum)
    return moved
