"""Adaptive frequency-equalising rebalancing of one codebook (section 3.1 of the paper).

Which entries to split, and where their parts go, is a few thousand integers and is settled on the
host. The k-means over the pooled residuals is the work, and is what differs between back ends.
"""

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

_ITERATIONS = 8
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
        centres, sizes = _split_entries(residuals, codes, counts, parents, parts, random, backend)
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


def _split_entries(
    residuals: Tensor,
    codes: Tensor,
    counts: np.ndarray,
    parents: np.ndarray,
    parts: np.ndarray,
    random: np.random.Generator,
    backend: str,
) -> tuple[np.ndarray, np.ndarray]:
    """K-means within each entry `parents[i]`, into `parts[i]`: sub-centres [C, D] and their sizes [C]."""
    members = counts[parents]
    family_of = np.full(len(counts), len(parents), np.int32)
    family_of[parents] = np.arange(len(parents))
    families = torch.from_numpy(family_of).to(codes.device)[codes]
    (rows,) = torch.where(families < len(parents))
    points = residuals.index_select(0, rows[families[rows].argsort(stable=True)])
    centres = points[torch.from_numpy(_seeds(members, parts, random))]
    centres, sizes = _BACKENDS[backend](points, members, centres, parts)
    return centres.cpu().numpy(), sizes.cpu().numpy()


def _seeds(members: np.ndarray, parts: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Starting points: one random member from each of a family's `parts` equal stretches."""
    family = np.repeat(np.arange(len(parts)), parts)
    stretch = np.arange(len(family)) - _starts(parts)[family]
    offsets = (stretch * members[family] + random.integers(members[family])) // parts[family]
    return _starts(members)[family] + offsets


def _reference(
    points: Tensor, members: np.ndarray, centres: Tensor, parts: np.ndarray
) -> tuple[Tensor, Tensor]:
    families = zip(points.split(members.tolist()), centres.split(parts.tolist()), strict=True)
    fitted, sizes = zip(*(_kmeans(*family) for family in families), strict=True)
    return torch.cat(fitted), torch.cat(sizes)


def _kmeans(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    for _ in range(_ITERATIONS):
        nearest = torch.cdist(points, centres, compute_mode="donot_use_mm_for_euclid_dist").argmin(1)
        sizes = torch.bincount(nearest, minlength=len(centres))
        sums = torch.zeros_like(centres).index_add_(0, nearest, points)
        centres = _means(sums, sizes, centres)
    return centres, sizes


def _cpp(points: Tensor, members: np.ndarray, centres: Tensor, parts: np.ndarray) -> tuple[Tensor, Tensor]:
    fitted, sizes = native().split_families(
        buffer(points),
        _starts(members),
        buffer(centres),
        _starts(parts),
        _ITERATIONS,
        thread_count(),
    )
    return torch.from_numpy(fitted), torch.from_numpy(sizes).long()


def _triton(points: Tensor, members: np.ndarray, centres: Tensor, parts: np.ndarray) -> tuple[Tensor, Tensor]:
    from dualcast.kernels.afe_assign import afe_assign

    families = torch.from_numpy(np.repeat(np.arange(len(parts)), members)).to(points.device)
    starts = torch.from_numpy(_starts(parts)).to(points.device)
    with torch.cuda.device_of(points):
        for _ in range(_ITERATIONS):
            sizes, sums = afe_assign(points, families, centres, starts)
            centres = _means(sums, sizes, centres)
    return centres, sizes


def _means(sums: Tensor, sizes: Tensor, previous: Tensor) -> Tensor:
    return torch.where(sizes[:, None] > 0, sums / sizes[:, None], previous)


def _starts(lengths: np.ndarray) -> np.ndarray:
    """Where each of consecutive runs starts, and then where the last one ends."""
    return np.concatenate([[0], lengths.cumsum()])


_BACKENDS = {"torch": _reference, "cpp": _cpp, "triton": _triton}
