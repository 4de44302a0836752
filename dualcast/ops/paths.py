"""From token distributions to paths and their quantiles: drawing, decoding, summing and selecting.

C++ takes NumPy arrays. The reference takes the same tuples with tensors in them, and never waits for their
device, so on a GPU it runs inside a graph, around Triton kernels. All is in log returns since the origin.

Sampling noise is larger than any skill, and a trajectory through the backbone is dear. So paths are drawn
from the distributions that a few trajectories have produced. A path takes its summary token from the
trajectory whose summary tokens so far are most like its own, which keeps the dependence between patches, and
its first shape token from the distribution that was worked out for the nearest summary.
"""

from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dualcast.errors import InputError
from dualcast.grammar import PATCH, TOKENS_PER_PATCH
from dualcast.ops.backends import choose, native, thread_count

MEMORY = 0.6
"""The weight of a patch in the likeness of two paths, relative to the patch after it."""
_DRIFT_AXIS = 0.4
"""The weight of drift in that likeness, beside volatility, which says more about the next patch."""
COLUMNS, SHAPE_BINS, SHAPE_RANGE, _RETURN_BINS = 64, 32, 4.0, 1024  # As in csrc/paths.h.
_SORTED_AT_ONCE = 2**23
"""Returns on a device. Sorting takes about 30 bytes for each."""

Array = Any
"""A NumPy array on the host, or a tensor on a device."""
Parts = TypeVar("Parts", "Alphabet", "Distributions", "Dynamics")


class Alphabet(NamedTuple):
    """What tokens spell, in float32."""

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


class Echo(NamedTuple):
    """How shocks linger: a bar's variance is times 1 - share + share * fast / slow, of squared shocks."""

    share: float = 0.0
    fast_rate: float = 0.0
    slow_rate: float = 0.0
    leverage: float = 0.0
    """In the fast mean, a fall counts this much more, and a rise this much less."""


class Dynamics(NamedTuple):
    """How the numbers that tokens spell become returns, in float32.

    A number times the echo's factor is a shock. A return is the drift plus a deviation, and that is the shock
    times the bar's scale, plus the persistence times the deviation before.
    """

    scales: Array
    """[series, step], for whole patches."""
    start: Array
    """[series, 6]: the drift, the persistence, the last deviation, the echo's fast and slow means, and the
    ceiling: the most that a token's root mean square times the echo's factor may be."""
    echo: Echo

    def expected(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Two of [series, step]: the path without shocks, and about what a unit shock adds in the end."""
        drift, persistence, deviation, fast, slow, _ = self.start.astype(np.float64).T[..., None]
        ahead, echo = np.arange(steps), self.echo
        fading = echo.share * (fast / slow - 1) * (1 - (1 - echo.share) * echo.fast_rate) ** ahead
        centre = (drift + deviation * persistence ** (1 + ahead)).cumsum(1)
        return centre, self.scales[:, :steps] * np.sqrt(1 + fading) / (1 - persistence)

    def take(self, rows: slice, patches: int) -> Self:
        return self._replace(scales=self.scales[rows, : patches * PATCH], start=self.start[rows])


class Drawn(NamedTuple):
    tokens: np.ndarray
    """[series, patch, type, path] in uint16."""
    first: np.ndarray
    """[series, path]: the first step's returns in rising order. They are summed over the tokens and not
    drawn, so they have no sampling noise, and they take the place of those that the paths spell."""
    quantiles: np.ndarray
    """[series, step, level]"""
    rise: np.ndarray
    """[series, step]: the share of the paths that lie above the origin."""


def draw_paths(
    alphabet: Alphabet,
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
    ends = (sources, len(alphabet.points)), (sources, 2), (centres, codes), (centres, 2), (2, codes)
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
        words, given, moves = placed(alphabet), placed(distributions), placed(dynamics)
        draws = torch.tensor(uniforms), torch.tensor(levels)
        # A series at a time, since torch's last bits depend on a value's place in its array.
        return as_drawn(
            [part.numpy() for part in draw_tensors(words, given, moves, *draws, backend, 1)], steps
        )
    if count % COLUMNS:
        uniforms = np.pad(uniforms, ((0, 0), (0, 0), (0, -count % COLUMNS)))
    threads = thread_count()
    return Drawn(
        *native().draw_paths(alphabet, distributions, dynamics, uniforms, count, steps, levels, threads)
    )


def spell_paths(
    alphabet: Alphabet, tokens: np.ndarray, dynamics: Dynamics, *, backend: str | None = None
) -> np.ndarray:
    """Returns [series, step, path] in float32, from tokens [series, patch, type, path] in uint16."""
    if (
        tokens.ndim != 4
        or tokens.shape[2] != TOKENS_PER_PATCH
        or tokens.max(initial=0) >= len(alphabet.points)
    ):
        raise InputError("tokens must have the shape [series, patch, type, path], and lie in the vocabulary")
    _check_dynamics(dynamics, *tokens.shape[:2])
    if (backend := choose("paths", "cpu", backend)) == "cpp":
        return native().spell_paths(alphabet, tokens, dynamics, thread_count())
    words, moves, patches = placed(alphabet), placed(dynamics), tokens.shape[1]
    each = enumerate(torch.from_numpy(tokens.astype(np.int64)).split(1))
    return torch.cat(
        [_spell(words, own, moves.take(slice(at, at + 1), patches), backend) for at, own in each]
    ).numpy()


def sorted_quantiles(ordered: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Quantiles [..., level] of values sorted along [..., path]. A path is the middle of its stratum."""
    count = ordered.shape[-1]
    rank = np.clip(levels * count - 0.5, 0, count - 1)
    below = rank.astype(np.intp)
    low, high = ordered[..., below].astype(np.float64), ordered[..., np.minimum(below + 1, count - 1)]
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
    alphabet: Alphabet,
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
    rank = (levels * count - 0.5).clamp(0, count - 1)
    below = rank.long()
    for rows in (slice(first, first + size) for first in range(0, len(dynamics.start), size)):
        given, moves = Distributions(*(part[rows] for part in distributions)), dynamics.take(rows, patches)
        tokens = _tokens(alphabet, given, uniforms, backend)
        ordered = _spell(alphabet, tokens, moves, backend).sort().values
        ordered[:, 0] = _first_step(alphabet, given, moves, count)
        low, high = ordered[..., below].double(), ordered[..., (below + 1).clamp_max(count - 1)]
        rise = (ordered > 0).sum(-1).double() / count
        parts.append((tokens.short(), ordered[:, 0].clone(), low + (rank - below) * (high - low), rise))
    return [torch.cat(own) if len(own) > 1 else own[0] for own in zip(*parts, strict=True)]


def as_drawn(arrays: list[np.ndarray], steps: int) -> Drawn:
    """What `draw_tensors` gave, once it is on the host."""
    tokens, first, quantiles, rise = arrays
    return Drawn(tokens.astype(np.uint16), first.copy(), quantiles[:, :steps].copy(), rise[:, :steps].copy())


def _nearest(places: Tensor, targets: Tensor) -> Tensor:
    """[..., n] for places [..., n, 2] among targets [..., m, 2]."""
    return (places[..., None, :] - targets[..., None, :, :]).square().sum(-1).argmin(-1)


def _tokens(alphabet: Alphabet, given: Distributions, uniforms: Tensor, backend: str) -> Tensor:
    """[series, patch, type, path]"""
    if backend == "triton":
        from dualcast.kernels import paths_pick

        parts, words = tuple(part.contiguous() for part in given), (alphabet.order, alphabet.points)
        with torch.cuda.device_of(uniforms):
            return paths_pick.pick(parts, uniforms.contiguous(), *words, MEMORY, _DRIFT_AXIS)

    def cumulative(kind: int, probabilities: Tensor) -> Tensor:
        """Of [..., row, code], with each row above the one before. Integers sum the same in any order."""
        sums = (probabilities[..., alphabet.order[kind]] * 2**30).long().cumsum(-1)
        return sums + torch.arange(0, 2**31 * sums.shape[-2], 2**31, device=sums.device)[:, None]

    def pick(kind: int, sums: Tensor, rows: Tensor, draws: Tensor) -> Tensor:
        floors = 2**31 * rows
        totals = sums[..., -1].gather(-1, rows) - floors
        marks = torch.minimum((draws * totals.float()).long(), totals - 1) + floors
        ranks = torch.searchsorted(sums.flatten(-2).contiguous(), marks, right=True)
        return alphabet.order[kind][ranks % sums.shape[-1]]

    def faded(earlier: Tensor, points: Tensor) -> Tensor:
        return MEMORY * earlier + torch.stack([_DRIFT_AXIS * points[..., 0], points[..., 1]], -1)

    tokens = uniforms.new_zeros(len(given.nodes), *uniforms.shape, dtype=torch.int64)
    likeness, trail = uniforms.new_zeros(len(tokens), uniforms.shape[-1], 2), 0 * given.nodes[:, 0]
    for patch, sums in enumerate(cumulative(0, given.summaries).unbind(1)):
        tokens[:, patch, 0] = summaries = pick(0, sums, _nearest(likeness, trail), uniforms[patch, 0])
        likeness, trail = faded(likeness, alphabet.points[summaries]), faded(trail, given.nodes[:, patch])
    centres = _nearest(alphabet.points[tokens[:, :, 0]], given.centres)
    tokens[:, :, 1] = pick(1, cumulative(1, given.coarse), centres, uniforms[:, 1])
    for kind, shares in enumerate(given.fine.split(1, 2), start=2):
        tokens[:, :, kind] = pick(kind, cumulative(kind, shares), 0 * centres, uniforms[:, kind])
    return tokens


def _spell(alphabet: Alphabet, tokens: Tensor, dynamics: Dynamics, backend: str) -> Tensor:
    """[series, step, path]"""
    scales, start, echo = dynamics
    if backend == "triton":
        from dualcast.kernels.paths_spell import spell

        words = alphabet.regimes, alphabet.codebooks, alphabet.up, alphabet.down
        with torch.cuda.device_of(tokens):
            return spell(tokens, *words, scales.contiguous(), start.contiguous(), echo)
    latents: Any = sum(codebook[tokens[:, :, 1 + level]] for level, codebook in enumerate(alphabet.codebooks))
    inputs = F.pad(latents, (0, 1), value=1)
    shapes = torch.cat([inputs, (inputs @ alphabet.up.T).relu()], -1) @ alphabet.down.T
    shapes /= (shapes.square().mean(-1, keepdim=True) + 1e-8).sqrt()
    regimes = alphabet.regimes[tokens[:, :, 0]]
    values = (regimes[..., :1] + regimes[..., 1:] * shapes).mT.flatten(1, 2)

    drift, persistence, deviation, fast, slow, ceiling = start.T[..., None]
    most = (ceiling[..., None] / regimes.norm(dim=-1)).repeat_interleave(PATCH, 1)
    returns = []
    for value, scale, limit in zip(values.unbind(1), scales.split(1, 1), most.unbind(1), strict=True):
        shock = value * (1 - echo.share + echo.share * fast / slow).sqrt().minimum(limit)
        fast = fast + echo.fast_rate * ((1 - echo.leverage * shock.sign()) * shock**2 - fast)
        slow = slow + echo.slow_rate * (shock**2 - slow)
        deviation = persistence * deviation + scale * shock
        returns.append(drift + deviation)
    return torch.stack(returns, 1).cumsum(1)


def _first_step(alphabet: Alphabet, given: Distributions, dynamics: Dynamics, count: int) -> Tensor:
    """[series, count]: the first return at the middle of each of `count` equal strata."""
    summaries, (drifts, volatilities) = given.summaries[:, 0, 0, :, None], alphabet.regimes.T[..., None]
    centres = _nearest(alphabet.points, given.centres[:, 0])[..., None].expand(-1, -1, SHAPE_BINS)
    shares = (given.coarse[:, 0] @ alphabet.first_bars[:, :SHAPE_BINS]).gather(1, centres)
    middles = (torch.arange(SHAPE_BINS, device=shares.device) + 0.5) * (2 * SHAPE_RANGE / SHAPE_BINS)
    lift = (given.fine[:, 0] * alphabet.first_lifts).sum((1, 2), keepdim=True)
    drift, persistence, deviation, fast, slow, ceiling = dynamics.start.T[..., None]
    factor = (1 + dynamics.echo.share * (fast / slow - 1)).sqrt()
    kept = (ceiling / factor / alphabet.regimes.norm(dim=-1)).clamp_max(1)[..., None]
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
    return drift + persistence * deviation + size * width * places / (1 - places.abs())


class Dense:
    """A small float32 layer. On the host, its rows do not affect each other even in their last bits."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        rectified: int | None = None,
        softmax: bool = False,
    ) -> None:
        """`weight` is [out, in]. The outputs from `rectified` on pass a ReLU; a `softmax` comes last."""
        outputs, inputs = weight.shape
        self._tensors = weight, bias
        whole = np.zeros((outputs + -outputs % COLUMNS, inputs + 1), np.float32)
        whole[:outputs, :-1] = weight.detach().cpu().numpy()
        whole[:outputs, -1] = 0 if bias is None else bias.detach().cpu().numpy()
        self._weight = whole[:, :-1].reshape(-1, COLUMNS, inputs).swapaxes(1, 2).copy()
        self._bias = whole[:, -1].copy()
        self._settings = outputs, outputs if rectified is None else rectified, softmax

    def __call__(self, inputs: Array, *, backend: str | None = None) -> Array:
        """[..., in] to [..., out], in float32. A tensor must be on the weight's device."""
        outputs, rectified, softmax = self._settings
        if not isinstance(inputs, np.ndarray):
            result = F.linear(inputs, *self._tensors)
            result[..., rectified:].relu_()
            return result.softmax(-1) if softmax else result
        if choose("paths", "cpu", backend) == "cpp":
            return native().project(inputs, self._weight, self._bias, *self._settings, thread_count())
        # einsum without optimisation sums in one order; a matrix product's depends on the number of rows.
        values = np.einsum("...i,pio->...po", inputs, self._weight).reshape(*inputs.shape[:-1], -1)
        values = (values + self._bias)[..., :outputs].copy()
        values[..., rectified:] = values[..., rectified:].clip(0)
        if softmax:
            values = np.exp(values - values.max(-1, keepdims=True))
            values /= values.sum(-1, keepdims=True)
        return values
