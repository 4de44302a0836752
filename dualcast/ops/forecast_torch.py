"""The reference of `ops.forecast`, which also runs it on a GPU, around a Triton kernel.

It never waits for its device, so it fits inside a graph. Its sums are products or integers, and never atomic,
so a GPU gives the same result again.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dualcast.grammar import patches_for
from dualcast.ops.backends import choose
from dualcast.ops.dynamics import Dynamics
from dualcast.ops.heads import BANDS, CLASSES, Heads
from dualcast.ops.paths import placed, quantiles_of
from dualcast.ops.tables import LARGEST_BAR, SHAPE_UNIT, SIZE_BINS, SIZE_STEP, TOP_RUNG, Tables

_ON_DEVICE = "regimes", "drift_classes", "shapes", "first_bars", "surprise_edges"


def placed_tables(tables: Tables, device: torch.device | None = None) -> Tables:
    """With tensors in place of the arrays that a step reads."""
    arrays: dict[str, Any] = {name: torch.tensor(getattr(tables, name), device=device) for name in _ON_DEVICE}
    return replace(tables, heads=Heads(*(torch.tensor(own, device=device) for own in tables.heads)), **arrays)


def simulate_on_host(
    tables: Tables,
    readouts: np.ndarray,
    dynamics: Dynamics,
    marks: np.ndarray,
    steps: int,
    levels: np.ndarray,
    backend: str,
) -> list[np.ndarray]:
    """A series at a time, since torch's last bits depend on a value's place in its array."""
    there, question = placed_tables(tables), (torch.tensor(marks), torch.tensor(levels), backend)
    ahead, each = dynamics.scales.shape[1], []
    for at, readout in enumerate(torch.tensor(readouts).split(1)):
        each.append(
            simulate_tensors(there, readout, placed(dynamics.take(slice(at, at + 1), ahead)), *question)
        )
    return [torch.cat(parts)[:, :steps].numpy() for parts in zip(*each, strict=True)]


def simulate_tensors(
    tables: Tables,
    readouts: Tensor,
    dynamics: Dynamics,
    marks: Tensor,
    levels: Tensor,
    backend: str | None = None,
) -> tuple[Tensor, ...]:
    """As `simulate`, for every step of the dynamics, which end at a knot."""
    heads, paths, ahead = tables.heads, marks.shape[-1], dynamics.scales.shape[1]
    summaries, groups = heads.logits(heads.units(readouts, patches_for(ahead)))
    summaries = summaries.softmax(-1).unflatten(-1, (BANDS, -1))
    groups = (groups[:, :, None, None] + heads.given).softmax(-1)
    ladders = _ladder(summaries.sum(-1)), _ladder(summaries), _ladder(groups.flatten(2, 3))
    if choose("paths", readouts.device, backend) == "triton":
        from dualcast.kernels.forecast_walk import walk

        words = tables.regimes, tables.drift_classes, tables.shapes
        with torch.cuda.device_of(marks):
            walks = walk(ladders, marks, *words, SHAPE_UNIT, *dynamics)
    else:
        walks = _walk(tables, ladders, marks.long(), dynamics)
    first = _first_step(tables, summaries[:, 0], groups[:, 0], dynamics, paths)
    ordered = torch.cat([first[:, None], _between_knots(tables.knots, walks, dynamics)], 1)
    return quantiles_of(ordered, levels), (ordered > 0).sum(-1).double() / paths, ordered, walks


def _ladder(weights: Tensor) -> Tensor:
    """Running shares of the last axis, as whole numbers that end at TOP_RUNG."""
    shares = weights * (2**30 / weights.sum(-1, keepdim=True).clamp_min(1e-25))
    return (shares.int().cumsum(-1, dtype=torch.int32) >> 15).clamp_max(TOP_RUNG)


def _walk(tables: Tables, ladders: tuple[Tensor, ...], marks: Tensor, dynamics: Dynamics) -> Tensor:
    """[series, step, path]"""
    bands, summaries, groups = ladders

    def climb(ladder: Tensor, rows: Tensor, draws: Tensor) -> Tensor:
        return (ladder.take_along_dim(rows[..., None], 2) <= draws[..., None]).sum(-1)

    band = (bands[:, :, None] <= marks[:, 0, :, None]).sum(-1)
    rank = climb(summaries, band, marks[:, 1])
    group = climb(groups, CLASSES * marks[:, 4] + tables.drift_classes[band, rank], marks[:, 2])
    drift, volatility, _, inverse_size = tables.regimes[band, rank].unbind(-1)
    values = drift[..., None] + SHAPE_UNIT * volatility[..., None] * tables.shapes[group, marks[:, 3]]
    return torch.stack(
        [*dynamics.totals(values.mT.reshape(len(band), -1, band.shape[-1]), 1 / inverse_size)], 1
    )


def _between_knots(knots: np.ndarray, walks: Tensor, dynamics: Dynamics) -> Tensor:
    """[series, step - 1, path]: the returns of the steps from 2 on, in rising order.

    Between two knots, those of one rank lie on a line against the root of the variance that is due.
    """
    ends = knots[knots <= walks.shape[1]].tolist()
    clock = dynamics.scales.double().square().cumsum(1).sqrt()[..., None]
    centres = dynamics.centres(torch.arange(1, 1 + walks.shape[1], device=walks.device))[..., None]
    ordered = torch.stack([walks[:, end - 1] - centres[:, end - 1] for end in ends], 1).sort().values
    parts = [ordered[:, :1]]
    for at, (start, end) in enumerate(pairwise(ends)):
        since = clock[:, start:end] - clock[:, start - 1, None]
        parts.append(ordered[:, at, None].lerp(ordered[:, at + 1, None], (since / since[:, -1:]).float()))
    return torch.cat(parts, 1) + centres[:, 1:]


def _first_step(tables: Tables, summaries: Tensor, groups: Tensor, dynamics: Dynamics, count: int) -> Tensor:
    """[series, count]: the first return at the middle of each of `count` equal strata.

    A bar is its patch's size times a number that depends only on the classes and the group, so in logs their
    distributions are convolved.
    """
    centre, factor, ceiling = dynamics.first_bar()
    bands, grid = summaries.sum(-1, keepdim=True), torch.arange(2 * SIZE_BINS, device=centre.device)
    overlaps = (tables.surprise_edges - (bands.cumsum(1) - bands)).clamp_min(0).minimum(bands).diff()
    masses = summaries[..., None] * (overlaps / bands.clamp_min(1e-30))[:, :, None]
    masses = masses[..., None] * (tables.drift_classes[..., None, None] == grid[:CLASSES])
    places = ((ceiling / factor).log() - tables.regimes[..., 2].flatten()) / SIZE_STEP
    nearness = (1 - (places.clamp(0, SIZE_BINS - 1.001)[:, None] - grid[:SIZE_BINS, None]).abs()).relu()
    sizes = nearness @ masses.flatten(1, 2).flatten(2)
    numbers = torch.einsum("nsdg,dzgj->nzsdj", groups, tables.first_bars).flatten(2, 3)
    # Reading rows one shorter than they were written shifts each by its number.
    both = F.pad(sizes[:, None] @ numbers, (0, SIZE_BINS + 1)).flatten(2)[..., :-SIZE_BINS]
    falls, rises = both.unflatten(2, (SIZE_BINS, -1)).sum(2).unbind(1)
    sums = F.pad((torch.cat([falls, rises.flip(1)], 1) * 2.0**40).long().cumsum(1), (1, 0)).double()
    edges = F.pad(LARGEST_BAR * (SIZE_STEP * (0.5 - grid.double())).exp(), (0, 1))
    edges = torch.cat([-edges[:-1], edges.flip(0)])

    marks = (torch.arange(count, dtype=sums.dtype, device=sums.device) + 0.5) / count * sums[:, -1:]
    above = torch.searchsorted(sums, marks, right=True).clamp(1, len(edges) - 1)
    low, high = sums.gather(1, above - 1), sums.gather(1, above)
    bars = edges[above - 1].lerp(edges[above], (marks - low) / (high - low))
    return (centre + dynamics.scales[:, :1] * ceiling * bars).float()
