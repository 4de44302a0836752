"""The small k-means problems of AFE: one for each overloaded entry, over that entry's residuals."""

import numpy as np
import torch
from torch import Tensor

from dualcast.ops.arguments import buffer
from dualcast.ops.backends import native

ITERATIONS = 8


def split_entries(
    residuals: Tensor,
    codes: Tensor,
    counts: np.ndarray,
    parents: np.ndarray,
    parts: np.ndarray,
    random: np.random.Generator,
    backend: str,
) -> tuple[np.ndarray, np.ndarray]:
    """Sub-centres [C, D] and their sizes [C], family by family: `parts[i]` of them for entry `parents[i]`."""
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
    for _ in range(ITERATIONS):
        nearest = torch.cdist(points, centres, compute_mode="donot_use_mm_for_euclid_dist").argmin(1)
        sizes = torch.bincount(nearest, minlength=len(centres))
        sums = torch.zeros_like(centres).index_add_(0, nearest, points)
        centres = _means(sums, sizes, centres)
    return centres, sizes


def _cpp(points: Tensor, members: np.ndarray, centres: Tensor, parts: np.ndarray) -> tuple[Tensor, Tensor]:
    fitted, sizes = native().split_families(
        buffer(points), _starts(members), buffer(centres), _starts(parts), ITERATIONS, torch.get_num_threads()
    )
    return torch.from_numpy(fitted), torch.from_numpy(sizes).long()


def _triton(points: Tensor, members: np.ndarray, centres: Tensor, parts: np.ndarray) -> tuple[Tensor, Tensor]:
    from dualcast.kernels.afe_assign import afe_assign

    families = torch.from_numpy(np.repeat(np.arange(len(parts)), members)).to(points.device)
    starts = torch.from_numpy(_starts(parts)).to(points.device)
    with torch.cuda.device_of(points):
        for _ in range(ITERATIONS):
            sizes, sums = afe_assign(points, families, centres, starts)
            centres = _means(sums, sizes, centres)
    return centres, sizes


def _means(sums: Tensor, sizes: Tensor, previous: Tensor) -> Tensor:
    return torch.where(sizes[:, None] > 0, sums / sizes[:, None], previous)


def _starts(lengths: np.ndarray) -> np.ndarray:
    """Where each of consecutive runs starts, and then where the last one ends."""
    return np.concatenate([[0], lengths.cumsum()])


_BACKENDS = {"torch": _reference, "cpp": _cpp, "triton": _triton}
