"""From token distributions to paths and their quantiles: drawing, decoding, summing and selecting.

It runs on the CPU, and its reference is in NumPy. Everything is in log returns since the origin.

Sampling noise is larger than any skill, and a trajectory through the backbone is dear. So paths are drawn
from the distributions that a few trajectories have produced. A path takes its summary token from the
trajectory whose summary tokens so far are most like its own, which keeps the dependence between patches, and
its first shape token from the distribution that was worked out for the nearest summary.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dualcast.errors import InputError
from dualcast.grammar import PATCH, TOKENS_PER_PATCH
from dualcast.ops.backends import choose, native

MEMORY = 0.6
"""The weight of a patch in the likeness of two paths, relative to the patch after it."""
_AXES = np.array([0.4, 1.0], np.float32)
"""The weights of drift and volatility in that likeness: volatility says more about the next patch."""
COLUMNS, SHAPE_BINS, SHAPE_RANGE, _RETURN_BINS = 64, 32, 4.0, 1024  # As in csrc/paths.h.


class Alphabet(NamedTuple):
    """What tokens spell, in float32."""

    regimes: np.ndarray
    """[code, 2]: each summary token's drift and volatility."""
    points: np.ndarray
    """[code, 2]: the summary codebook."""
    codebooks: np.ndarray
    """[level, code, latent], with zeros up to a multiple of PATCH dimensions."""
    up: np.ndarray
    """[hidden, latent + 1]: the shape decoder's first layer, with its bias last."""
    down: np.ndarray
    """[PATCH, latent + 1 + hidden]: from that layer's inputs and outputs to a shape of zero mean."""
    order: np.ndarray
    """[type, rank] in int32: the codes by how far they lift the price, so that even draws cover the range."""
    first_bars: np.ndarray
    """[code, COLUMNS]: for each L0, the share of its shapes whose first bar falls in each of SHAPE_BINS."""
    first_lifts: np.ndarray
    """[2, code]: how far each L1 and L2 moves the first bar from where that table has it."""


class Distributions(NamedTuple):
    """What a decoder knows of some series' coming patches, in float32."""

    summaries: np.ndarray
    """[series, patch, trajectory, code]. In the first patch, all trajectories have the same."""
    nodes: np.ndarray
    """[series, patch, trajectory, 2]: the summary with which each trajectory went on, as a point."""
    coarse: np.ndarray
    """[series, patch, centre, code]: L0, given the summary at each of `centres`."""
    centres: np.ndarray
    """[series, patch, centre, 2]"""
    fine: np.ndarray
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

    scales: np.ndarray
    """[series, step], for whole patches."""
    start: np.ndarray
    """[series, 5]: the drift, the persistence, the last deviation, and the echo's fast and slow means."""
    echo: Echo

    def expected(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Two of [series, step]: the path without shocks, and about what a unit shock adds in the end."""
        drift, persistence, deviation, fast, slow = self.start.astype(np.float64).T[..., None]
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
    if choose("paths", "cpu", backend) != "cpp":
        return _draw(alphabet, distributions, dynamics, uniforms, steps, levels)
    if count % COLUMNS:
        uniforms = np.pad(uniforms, ((0, 0), (0, 0), (0, -count % COLUMNS)))
    threads = torch.get_num_threads()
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
    if choose("paths", "cpu", backend) == "cpp":
        return native().spell_paths(alphabet, tokens, dynamics, torch.get_num_threads())
    return np.stack(
        [_spell(alphabet, *own, dynamics.echo) for own in zip(tokens, *dynamics[:2], strict=True)]
    )


def sorted_quantiles(ordered: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Quantiles [..., level] of values sorted along [..., path]. A path is the middle of its stratum."""
    count = ordered.shape[-1]
    rank = np.clip(levels * count - 0.5, 0, count - 1)
    below = rank.astype(np.intp)
    low, high = ordered[..., below].astype(np.float64), ordered[..., np.minimum(below + 1, count - 1)]
    return low + (rank - below) * (high - low)


def _check_dynamics(dynamics: Dynamics, series: int, patches: int) -> None:
    if dynamics.scales.shape != (series, patches * PATCH) or dynamics.start.shape != (series, 5):
        raise InputError(f"the dynamics must be those of {series} series and {patches} whole patches")


def _draw(
    alphabet: Alphabet,
    distributions: Distributions,
    dynamics: Dynamics,
    uniforms: np.ndarray,
    steps: int,
    levels: np.ndarray,
) -> Drawn:
    each = [Distributions(*own) for own in zip(*distributions, strict=True)]
    tokens = np.stack([_tokens(alphabet, own, uniforms) for own in each])
    ordered = np.sort(spell_paths(alphabet, tokens, dynamics, backend="torch")[:, :steps])
    drift, persistence, deviation, fast, slow = dynamics.start.T[..., None]
    size = dynamics.scales[:, :1] * np.sqrt(1 + dynamics.echo.share * (fast / slow - 1))
    spelled = np.stack([_first_bar(alphabet, own, uniforms.shape[-1]) for own in each])
    ordered[:, 0] = drift + persistence * deviation + size * spelled
    return Drawn(tokens, ordered[:, 0].copy(), sorted_quantiles(ordered, levels), (ordered > 0).mean(-1))


def _nearest(places: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return np.square(places[:, None] - targets).sum(-1).argmin(1)


def _tokens(alphabet: Alphabet, own: Distributions, uniforms: np.ndarray) -> np.ndarray:
    def pick(patch: int, kind: int, probabilities: np.ndarray, rows: np.ndarray) -> np.ndarray:
        # Integer sums are the same in any order.
        cumulative = (probabilities[:, alphabet.order[kind]] * 2**30).astype(np.int64).cumsum(1)
        totals = cumulative[rows, -1]
        marks = np.minimum((uniforms[patch, kind] * totals.astype(np.float32)).astype(np.int64), totals - 1)
        ranks = (
            (cumulative + 2**31 * np.arange(len(cumulative))[:, None])
            .ravel()
            .searchsorted(marks + 2**31 * rows, side="right")
        )
        return alphabet.order[kind, ranks % cumulative.shape[1]]

    tokens, first_row = np.empty(uniforms.shape, np.uint16), np.zeros(uniforms.shape[-1], np.int64)
    likeness, trail = np.zeros((len(first_row), 2), np.float32), np.zeros_like(own.nodes[0])
    for patch, row in enumerate(tokens):
        row[0] = pick(patch, 0, own.summaries[patch], _nearest(likeness, trail))
        places = alphabet.points[row[0]]
        likeness, trail = MEMORY * likeness + _AXES * places, MEMORY * trail + _AXES * own.nodes[patch]
        row[1] = pick(patch, 1, own.coarse[patch], _nearest(places, own.centres[patch]))
        row[2:] = [pick(patch, 2 + level, own.fine[patch, level, None], first_row) for level in range(2)]
    return tokens


def _spell(
    alphabet: Alphabet, tokens: np.ndarray, scales: np.ndarray, start: np.ndarray, echo: Echo
) -> np.ndarray:
    latents = sum(codebook[tokens[:, 1 + level]] for level, codebook in enumerate(alphabet.codebooks))
    inputs = np.pad(latents, ((0, 0), (0, 0), (0, 1)), constant_values=1)
    shapes = np.concatenate([inputs, (inputs @ alphabet.up.T).clip(0)], -1) @ alphabet.down.T
    shapes /= np.sqrt(np.square(shapes).mean(-1, keepdims=True) + 1e-8)
    regimes = alphabet.regimes[tokens[:, 0]]
    values = (regimes[..., :1] + regimes[..., 1:] * shapes).swapaxes(1, 2).reshape(len(scales), -1)

    drift, persistence, deviation, fast, slow = start
    for row, scale in zip(values, scales, strict=True):
        shock = row * np.sqrt(1 - echo.share + echo.share * fast / slow)
        fast = fast + echo.fast_rate * ((1 - echo.leverage * np.sign(shock)) * shock**2 - fast)
        slow = slow + echo.slow_rate * (shock**2 - slow)
        deviation = persistence * deviation + scale * shock
        row[:] = drift + deviation
    return values.cumsum(0)


def _first_bar(alphabet: Alphabet, own: Distributions, count: int) -> np.ndarray:
    """What the first bar spells at the middle of each of `count` equal strata."""
    drift, volatility = alphabet.regimes.T
    shares = (own.coarse[0] @ alphabet.first_bars[:, :SHAPE_BINS])[_nearest(alphabet.points, own.centres[0])]
    middles = (np.arange(SHAPE_BINS) + 0.5) * (2 * SHAPE_RANGE / SHAPE_BINS) - SHAPE_RANGE
    values = drift[:, None] + volatility[:, None] * (middles + (own.fine[0] * alphabet.first_lifts).sum())
    # x / (|x| + width) brings every value between -1 and 1, with the finest bins where most of them lie.
    width = 2 * own.summaries[0, 0] @ volatility
    at = ((values / (abs(values) + width) + 1) * (_RETURN_BINS / 2)).astype(np.intp).clip(0, _RETURN_BINS - 1)
    bins = np.bincount(at.ravel(), (own.summaries[0, 0, :, None] * shares).ravel(), _RETURN_BINS)
    marks = (np.arange(count) + 0.5) / count * bins.sum()
    places = np.interp(marks, np.r_[0, bins.cumsum()], np.linspace(-1, 1, _RETURN_BINS + 1))
    return width * places / (1 - abs(places))


class Dense:
    """A small float32 layer on the CPU, whose rows do not affect each other even in their last bits."""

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
        whole = np.zeros((outputs + -outputs % COLUMNS, inputs + 1), np.float32)
        whole[:outputs, :-1] = weight.detach().cpu().numpy()
        whole[:outputs, -1] = 0 if bias is None else bias.detach().cpu().numpy()
        self._weight = whole[:, :-1].reshape(-1, COLUMNS, inputs).swapaxes(1, 2).copy()
        self._bias = whole[:, -1].copy()
        self._settings = outputs, outputs if rectified is None else rectified, softmax

    def __call__(self, inputs: np.ndarray, *, backend: str | None = None) -> np.ndarray:
        """[..., in] to [..., out], in float32."""
        if choose("paths", "cpu", backend) == "cpp":
            return native().project(
                inputs, self._weight, self._bias, *self._settings, torch.get_num_threads()
            )
        outputs, rectified, softmax = self._settings
        # einsum without optimisation sums in one order; a matrix product's depends on the number of rows.
        values = np.einsum("...i,pio->...po", inputs, self._weight).reshape(*inputs.shape[:-1], -1)
        values = (values + self._bias)[..., :outputs].copy()
        values[..., rectified:] = values[..., rectified:].clip(0)
        if softmax:
            values = np.exp(values - values.max(-1, keepdims=True))
            values /= values.sum(-1, keepdims=True)
        return values
