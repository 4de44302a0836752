"""The small k-means problems of AFE: one for each overloaded entry, over that entry's residuals."""

import numpy as np
import torch
from torch import Tensor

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
    points = residuals[families.argsort(stable=True)[: members.sum()]]
    centres = points[torch.from_numpy(_seeds(members, parts, random))]
    centres, sizes = _reference(points, members, centres, parts)
    return centres.cpu().numpy(), sizes.cpu().numpy()


def _seeds(members: np.ndarray, parts: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Starting points: one random member from each of a family's `parts` equal stretches."""
    family = np.repeat(np.arange(len(parts)), parts)
    stretch = np.arange(len(family)) - (parts.cumsum() - parts)[family]
    offsets = (stretch * members[family] + random.integers(members[family])) // parts[family]
    return (members.cumsum() - members)[family] + offsets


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
        centres = torch.where(sizes[:, None] > 0, sums / sizes[:, None], centres)
    return centres, sizes
