"""The paths and quantiles of a model that runs trajectories: drawing, decoding, summing and selecting.

C++ takes NumPy arrays. The reference takes the same tuples with tensors in them, and never waits for their
device, so on a GPU it runs inside a graph, around Triton kernels. All is in log returns since the origin.

Sampling noise is larger than any skill, and a trajectory through the backbone is dear. So paths are drawn
from the distributions that a few trajectories have produced. A path takes its summary token from the
trajectory whose summary tokens so far are most like its own, which keeps the dependence between patches, and
its first shape token from the distribution that was worked out for the nearest summary.
"""

from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dualcast.errors import InputError
from dualcast.grammar import PATCH, TOKENS_PER_PATCH
from dualcast.ops.backends import choose, native, thread_count
from dualcast.ops.dense import COLUMNS
from dualcast.ops.dynamics import Array, Dynamics

SHAPE_BINS, SHAPE_RANGE, _RETURN_BINS = 32, 4.0, 1024  # As in csrc/paths.h.
_SORTED_AT_ONCE = 2**23
"""Returns on a device. Sorting takes about 30 bytes for each."""

Parts = TypeVar("Parts", "DecodingTables", "Distributions", "Dynamics")


class DecodingTables(NamedTuple):
    """What tokens decode to, in float32."""

    regimes: Array
    """[code, 2]: each summary token's drift and volatility."""
    points: Array
    """[code, 2]: the summary codebook."""
    codebooks: Array
    """[level, code, latent], with zeros up to a multiple of PATCH dimensions."""
    up: Array
    """[hidden, latent + 1]: the shape decoder's first layer, with its bias last."""
    down: Array
    """[PATCH, latent + 1 + hidden]: from that layer's inputs and outputs to a shape of zero mean."""
    order: Array
    """[type, rank] in int32: the codes by how far they lift the price, so that even draws cover the range."""
    first_bars: Array
    """[code, COLUMNS]: for each L0, the share of its shapes whose first bar falls in each of SHAPE_BINS."""
    first_lifts: Array
    """[2, code]: how far each L1 and L2 moves the first bar from where that table has it."""
    likeness: tuple[float, float]
    """The `memory` and `drift_likeness` of the model's sampling."""


class Distributions(NamedTuple):
    """What a decoder knows of some series' coming patches, in float32."""

    summaries: Array
    """[series, patch, trajectory, code]. In the first patch, all trajectories have the same."""
    nodes: Array
    """[series, patch, trajectory, 2]: the summary with which each trajectory went on, as a point."""
    coarse: Array
    """[series, patch, centre, code]: L0, given the summary at each of `centres`."""
    centres: Array
    """[series, patch, centre, 2]"""
    fine: Array
    """[series, patch, 2, code]: L1 and L2."""


class Drawn(NamedTuple):
    tokens: np.ndarray
    """[series, patch, type, path] in uint16."""
    first: np.ndarray
    """[series, path]: the first step's returns in rising order. They are summed over the tokens and not
    drawn, so they have no sampling noise, and they take the place of those that the paths decode."""
    quantiles: np.ndarray
    """[series, step, level]"""
    rise: np.ndarray
    """[series, step]: the share of the paths that lie above the origin."""


def draw_paths(
    tables: DecodingTables,
    distributions: Distributions,
    dynamics: Dynamics,
    uniforms: np.ndarray,
    steps: int,
    levels: np.ndarray,
    *,
    backend: str | None = None,
) -> Drawn:
    """Every series draws with the same uniforms [patch, type, path], which lie in [0, 1)."""
    series, patches, sources, codes = distributions.summaries.shape
    centres, count = distributions.coarse.shape[2], uniforms.shape[-1]
    ends = (sources, len(tables.points)), (sources, 2), (centres, codes), (centres, 2), (2, codes)
    if not (
        [part.shape for part in distributions] == [(series, patches, *end) for end in ends]
        and uniforms.shape == (patches, TOKENS_PER_PATCH, count)
        and min(sources, centres, count) > 0
        and 0 < steps <= patches * PATCH
        and ((levels >= 0) & (levels <= 1)).all()
    ):
        raise InputError("the distributions, uniforms, steps and levels do not fit each other")
    _check_dynamics(dynamics, series, patches)
    if (backend := choose("paths", "cpu", backend)) != "cpp":
        words, given, moves = placed(tables), placed(distributions), placed(dynamics)
        draws = torch.tensor(uniforms), torch.tensor(levels)
        # A series at a time, since torch's last bits depend on a value's place in its array.
        return as_drawn(
            [part.numpy() for part in draw_tensors(words, given, moves, *draws, backend, 1)], steps
        )
    if count % COLUMNS:
        uniforms = np.pad(uniforms, ((0, 0), (0, 0), (0, -count % COLUMNS)))
    threads = thread_count()
    return Drawn(
        *native().draw_paths(tables, distributions, dynamics, uniforms, count, steps, levels, threads)
    )


def decode_paths(
    tables: DecodingTables, tokens: np.ndarray, dynamics: Dynamics, *, backend: str | None = None
) -> np.ndarray:
    """Returns [series, step, path] in float32, from tokens [series, patch, type, path] in uint16."""
    if tokens.ndim != 4 or tokens.shape[2] != TOKENS_PER_PATCH or tokens.max(initial=0) >= len(tables.points):
        raise InputError("tokens must have the shape [series, patch, type, path], and lie in the vocabulary")
    _check_dynamics(dynamics, *tokens.shape[:2])
    if (backend := choose("paths", "cpu", backend)) == "cpp":
        return native().decode_paths(tables, tokens, dynamics, thread_count())
    words, moves, patches = placed(tables), placed(dynamics), tokens.shape[1]
    each = enumerate(torch.from_numpy(tokens.astype(np.int64)).split(1))
    return torch.cat(
        [_decode(words, own, moves.take(slice(at, at + 1), patches * PATCH), backend) for at, own in each]
    ).numpy()


def quantiles_of(ordered: Tensor, levels: Tensor) -> Tensor:
    """As `sorted_quantiles`."""
    count = ordered.shape[-1]
    rank = (levels * count - 0.5).clamp(0, count - 1)
    below = rank.long()
    low, high = ordered[..., below].double(), ordered[..., (below + 1).clamp_max(count - 1)]
    return low + (rank - below) * (high - low)


def _check_dynamics(dynamics: Dynamics, series: int, patches: int) -> None:
    if dynamics.scales.shape != (series, patches * PATCH) or dynamics.start.shape != (series, 6):
        raise InputError(f"the dynamics must be those of {series} series and {patches} whole patches")


def placed(parts: Parts, device: torch.device | None = None) -> Parts:
    """With tensors in place of its arrays."""
    moved: list[Any] = [
        torch.tensor(own, device=device) if isinstance(own, np.ndarray) else own for own in parts
    ]
    return type(parts)(*moved)


def draw_tensors(
    tables: DecodingTables,
    distributions: Distributions,
    dynamics: Dynamics,
    uniforms: Tensor,
    levels: Tensor,
    backend: str | None = None,
    at_once: int | None = None,
) -> list[Tensor]:
    """As `draw_paths`, on the tensors' device and for every step of whole patches. See `as_drawn`."""
    backend, (patches, _, count) = choose("paths", uniforms.device, backend), uniforms.shape
    size, parts = at_once or max(_SORTED_AT_ONCE // (patches * PATCH * count), 1), []
    for rows in (slice(first, first + size) for first in range(0, len(dynamics.start), size)):
        given, moves = (
            Distributions(*(part[rows] for part in distributions)),
            dynamics.take(rows, patches * PATCH),
        )
        tokens = _tokens(tables, given, uniforms, backend)
        ordered = _decode(tables, tokens, moves, backend).sort().values
        ordered[:, 0] = _first_step(tables, given, moves, count)
        rise = (ordered > 0).sum(-1).double() / count
        parts.append((tokens.short(), ordered[:, 0].clone(), quantiles_of(ordered, levels), rise))
    return [torch.cat(own) if len(own) > 1 else own[0] for own in zip(*parts, strict=True)]


def as_drawn(arrays: list[np.ndarray], steps: int) -> Drawn:
    """What `draw_tensors` gave, once it is on the host."""
    tokens, first, quantiles, rise = arrays
    return Drawn(tokens.astype(np.uint16), first.copy(), quantiles[:, :steps].copy(), rise[:, :steps].copy())


def _nearest(places: Tensor, targets: Tensor) -> Tensor:
    """[..., n] for places [..., n, 2] among targets [..., m, 2]."""
    return (places[..., None, :] - targets[..., None, :, :]).square().sum(-1).argmin(-1)


def _tokens(tables: DecodingTables, given: Distributions, uniforms: Tensor, backend: str) -> Tensor:
    """[series, patch, type, path]"""
    if backend == "triton":
        from dualcast.kernels import paths_pick

        parts, words = tuple(part.contiguous() for part in given), (tables.order, tables.points)
        with torch.cuda.device_of(uniforms):
            return paths_pick.pick(parts, uniforms.contiguous(), *words, *tables.likeness)

    def cumulative(kind: int, probabilities: Tensor) -> Tensor:
        """Of [..., row, code], with each row above the one before. Integers sum the same in any order."""
        sums = (probabilities[..., tables.order[kind]] * 2**30).long().cumsum(-1)
        return sums + torch.arange(0, 2**31 * sums.shape[-2], 2**31, device=sums.device)[:, None]

    def pick(kind: int, sums: Tensor, rows: Tensor, draws: Tensor) -> Tensor:
        floors = 2**31 * rows
        totals = sums[..., -1].gather(-1, rows) - floors
        marks = torch.minimum((draws * totals.float()).long(), totals - 1) + floors
        ranks = torch.searchsorted(sums.flatten(-2).contiguous(), marks, right=True)
        return tables.order[kind][ranks % sums.shape[-1]]

    def faded(earlier: Tensor, points: Tensor) -> Tensor:
        memory, drift_weight = tables.likeness
        return memory * earlier + torch.stack([drift_weight * points[..., 0], points[..., 1]], -1)

    tokens = uniforms.new_zeros(len(given.nodes), *uniforms.shape, dtype=torch.int64)
    likeness, trail = uniforms.new_zeros(len(tokens), uniforms.shape[-1], 2), 0 * given.nodes[:, 0]
    for patch, sums in enumerate(cumulative(0, given.summaries).unbind(1)):
        tokens[:, patch, 0] = summaries = pick(0, sums, _nearest(likeness, trail), uniforms[patch, 0])
        likeness, trail = faded(likeness, tables.points[summaries]), faded(trail, given.nodes[:, patch])
    centres = _nearest(tables.points[tokens[:, :, 0]], given.centres)
    tokens[:, :, 1] = pick(1, cumulative(1, given.coarse), centres, uniforms[:, 1])
    for kind, shares in enumerate(given.fine.split(1, 2), start=2):
        tokens[:, :, kind] = pick(kind, cumulative(kind, shares), 0 * centres, uniforms[:, kind])
    return tokens


def _decode(tables: DecodingTables, tokens: Tensor, dynamics: Dynamics, backend: str) -> Tensor:
    """[series, step, path]"""
    scales, start, rates = dynamics
    if backend == "triton":
        from dualcast.kernels.paths_decode import decode

        words = tables.regimes, tables.codebooks, tables.up, tables.down
        with torch.cuda.device_of(tokens):
            return decode(tokens, *words, scales.contiguous(), start.contiguous(), rates)
    latents: Any = sum(codebook[tokens[:, :, 1 + level]] for level, codebook in enumerate(tables.codebooks))
    inputs = F.pad(latents, (0, 1), value=1)
    shapes = torch.cat([inputs, (inputs @ tables.up.T).relu()], -1) @ tables.down.T
    shapes /= (shapes.square().mean(-1, keepdim=True) + 1e-8).sqrt()
    regimes = tables.regimes[tokens[:, :, 0]]
    values = (regimes[..., :1] + regimes[..., 1:] * shapes).mT.flatten(1, 2)
    return torch.stack([*dynamics.totals(values, regimes.norm(dim=-1))], 1)


def _first_step(tables: DecodingTables, given: Distributions, dynamics: Dynamics, count: int) -> Tensor:
    """[series, count]: the first return at the middle of each of `count` equal strata."""
    summaries, (drifts, volatilities) = given.summaries[:, 0, 0, :, None], tables.regimes.T[..., None]
    centres = _nearest(tables.points, given.centres[:, 0])[..., None].expand(-1, -1, SHAPE_BINS)
    shares = (given.coarse[:, 0] @ tables.first_bars[:, :SHAPE_BINS]).gather(1, centres)
    middles = (torch.arange(SHAPE_BINS, device=shares.device) + 0.5) * (2 * SHAPE_RANGE / SHAPE_BINS)
    lift = (given.fine[:, 0] * tables.first_lifts).sum((1, 2), keepdim=True)
    centre, factor, ceiling = dynamics.first_bar()
    kept = (ceiling / factor / tables.regimes.norm(dim=-1)).clamp_max(1)[..., None]
    values = (kept * (drifts + volatilities * (middles - SHAPE_RANGE + lift))).flatten(1)
    # x / (|x| + width) brings every value between -1 and 1, with the finest bins where most of them lie.
    width = 2 * (summaries * volatilities).sum(1)
    at = ((values / (values.abs() + width) + 1) * (_RETURN_BINS / 2)).long().clamp(0, _RETURN_BINS - 1)
    # In integers, since a GPU adds to the bins in no fixed order.
    masses = (summaries * 2.0**40 * shares).long().flatten(1)
    bins = masses.new_zeros(len(at), _RETURN_BINS).scatter_add_(1, at, masses)
    sums = bins.cumsum(1).double()
    marks = (torch.arange(count, dtype=sums.dtype, device=sums.device) + 0.5) / count * sums[:, -1:]
    found = torch.searchsorted(sums, marks, right=True).clamp_max(_RETURN_BINS - 1)
    places = (found + 1 - (sums.gather(1, found) - marks) / bins.gather(1, found)) / (_RETURN_BINS / 2) - 1
    size = dynamics.scales[:, :1] * factor
    return centre + size * width * places / (1 - places.abs())
