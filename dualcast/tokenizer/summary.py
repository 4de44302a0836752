"""The summary vocabulary: learned pairs of drift and volatility."""

import torch
from torch import Tensor

from dualcast.grammar import PATCH
from dualcast.ops import codebook_stats, rvq_encode

VOLATILITY_WEIGHT = 2.0
"""Makes an error in log volatility comparable to one in the patch's standardised return."""
_LLOYD_STEPS = 40


def to_points(drift: Tensor, volatility: Tensor) -> Tensor:
    """The space that is clustered, [N, 2]: the patch's standardised return, and log volatility."""
    points = torch.stack([PATCH**0.5 * drift / volatility, VOLATILITY_WEIGHT * volatility.log()], -1)
    # A price that ends where it began has a return of 0 or 1e-17, depending on its level.
    return points.round(decimals=9).float()


def from_points(points: Tensor) -> tuple[Tensor, Tensor]:
    """Drift and volatility in float64."""
    volatility = (points[..., 1].double() / VOLATILITY_WEIGHT).exp()
    return points[..., 0] * volatility / PATCH**0.5, volatility


def fit_codebook(points: Tensor, codes: int, generator: torch.Generator) -> Tensor:
    """K-means codewords [codes, 2] in mirrored pairs, so that rounding to a token favours no direction."""
    folded = torch.stack([points[:, 0].abs(), points[:, 1]], -1)
    centres = _spread_out(folded[: 64 * codes], codes // 2, generator)
    for _ in range(_LLOYD_STEPS):
        counts, sums = codebook_stats(folded, centres[None], rvq_encode(folded, centres[None]))
        used = counts[0] > 0
        centres[used] = sums[0, used] / counts[0, used, None]
    return _tree_order(torch.cat([centres, centres * torch.tensor([-1.0, 1.0], device=points.device)]))


def _spread_out(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """K-means++ seeding, which gives the rare crashes and calms codewords of their own."""
    host = points.cpu()
    chosen = [0]
    distance = torch.full((len(host),), torch.inf)
    for _ in range(count - 1):
        distance = torch.minimum(distance, (host - host[chosen[-1]]).square().sum(-1))
        chosen.append(int(torch.multinomial(distance + 1e-12, 1, generator=generator)))
    return points[chosen].clone()


def _tree_order(centres: Tensor) -> Tensor:
    """Number codewords by halving on volatility and drift in turn.

    Near numbers are then near regimes, so evenly spaced draws of a token cover both evenly.
    """
    groups, axis = centres[None], 1
    while groups.shape[1] > 1:
        order = groups[..., axis].argsort(dim=1, stable=True)
        groups = groups.take_along_dim(order[..., None], 1).reshape(2 * len(groups), -1, 2)
        axis = 1 - axis
    return groups[:, 0]
