"""Whitening: what is plain in a history is taken out before it becomes tokens, and put back into the paths.

A patch of 16 bars cannot say which of them is the open, nor that yesterday's shock is fading. So each return
loses any plain drift and persistence, and is divided by its bar's scale and by the echo of the shocks before
it. `dualcast.ops.paths.Dynamics` is the inverse. A series' numbers depend on no other series.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dualcast.config import SamplingConfig
from dualcast.errors import InputError
from dualcast.features.seasonality import bar_scales
from dualcast.forecaster import History
from dualcast.grammar import MIN_PRICES, PATCH
from dualcast.ops.paths import Dynamics, Echo
from dualcast.tokenizer import Tokenizer

_FLAT = 1e-9
"""The volatility of a history that never moves."""
_FAINT = 1e-10
"""Added to squared shocks, in the tokens' units, so that the echo of a flat stretch is 1."""
_DRIFT_HALF_LIFE = 48
"""In bars. A cash fund's yield changes over months."""
_DRIFT_EVIDENCE, _PERSISTENCE_EVIDENCE = (3.5, 5.5), (2.5, 4.5)
"""The standard errors from which each counts at all, and in full. A stock's best years stay below 3.5."""
_MOST_PERSISTENCE = 0.9
_LONG_ENOUGH, _HIGHEST_YIELD = 64, 0.005
"""Fewer bars prove only a drift as small as a yield: a new listing's run of limit moves soon ends."""
_ROUNDING, _MOST_BARS = 1.001, 0.9
_WIDEST_RANGE = 100.0
"""A range's energy is cut to this many times that of the recent closes, as a wrong high or low has more."""


class Returns(NamedTuple):
    """One series' log returns, oldest first, and what else is known of their bars."""

    returns: np.ndarray
    scales: np.ndarray | None = None
    ranges: np.ndarray | None = None
    """Each bar's variance as its range suggests. NaN where unknown, as in `volumes`."""
    volumes: np.ndarray | None = None

    def cut(self, rows: slice) -> "Returns":
        return Returns(self.returns[rows], *(None if own is None else own[rows] for own in self[1:]))


def _range_energy(close: np.ndarray, opening: np.ndarray, high: np.ndarray, low: np.ndarray) -> np.ndarray:
    """The gap's square plus Parkinson's estimate. `close` begins a bar earlier than the others.

    It is unknown without the open, which holds the night's move, and where the bar does not enclose its open
    and its close, as when only the close is adjusted.
    """
    with np.errstate(all="ignore"):
        energy = np.square(np.log(high / low)) / (4 * np.log(2)) + np.square(np.log(opening / close[:-1]))
        ends = close[1:], opening
        encloses = (low <= np.minimum(*ends) * _ROUNDING) & (np.maximum(*ends) <= high * _ROUNDING)
    # On another basis, a wide bar may still happen to enclose its close.
    if encloses.sum() < _MOST_BARS * (energy < np.inf).sum():
        return np.full_like(energy, np.nan)
    return np.where(encloses & (energy < np.inf), energy, np.nan)


class Whitened(NamedTuple):
    """Arrays are [series, patch, PATCH] unless they say otherwise, with padding at the end."""

    values: np.ndarray
    """What tokens spell."""
    ranges: np.ndarray | None
    """In the units of the values' squares. NaN where unknown."""
    volumes: np.ndarray | None
    """The log of the volume over its recent level. NaN where unknown."""
    echoes: np.ndarray
    """[series, patch, 4] after each patch: the echo's factor on the variance, the slow mean of squared
    shocks, and the slow and a quicker mean with the ranges mixed in. They move smoothly as patches shift."""
    lengths: np.ndarray
    """[series], in patches."""
    scale: np.ndarray
    """[series]: the size of the shocks, relative to those that the model is shown."""
    start: np.ndarray
    """[series, 6], as in Dynamics."""

    @property
    def is_real(self) -> np.ndarray:
        """[series, patch]: which patches are no padding."""
        return np.arange(self.values.shape[1]) < self.lengths[:, None]


def echo_of(config: SamplingConfig) -> Echo:
    fast, slow = (1 - 0.5 ** (1 / bars) for bars in config.echo_half_lives)
    return Echo(config.echo_share, fast, slow, config.leverage) if config.echo_share else Echo()


def whiten(each: Sequence[Returns], config: SamplingConfig, patches: int, *, to_forecast: bool) -> Whitened:
    """Each series has up to `patches` whole patches.

    Only `to_forecast` is a series taken as a whole, for its drift, its persistence and its scale. Otherwise a
    value depends on nothing after its own patch, so that every patch can be a target.
    """
    counts = np.array([len(bars.returns) for bars in each])
    real = np.arange(patches * PATCH) < counts[:, None]
    returns, scales, ranges, volumes = (
        _padded([bars[at] for bars in each], real, fill) for at, fill in enumerate((0, 1, np.nan, np.nan))
    )
    assert returns is not None
    start, scale = np.zeros((len(each), 6)), np.ones(len(each))
    if to_forecast and config.follows_trends:
        returns = _detrend(returns, real, counts, start)
    divisor = np.ones((1, 1)) if scales is None else scales
    shocks = returns / divisor
    if to_forecast:
        volatility = np.maximum(np.sqrt(np.square(shocks).sum(1) / counts), _FLAT)
        scale = volatility / volatility.clip(*config.volatility_range)
        shocks /= scale[:, None]
    if ranges is not None:
        ranges /= np.square(divisor * scale[:, None])

    echo, energy = echo_of(config), np.square(shocks) + _FAINT
    variance = slow = level = recent = np.ones((len(each), 1 + real.shape[1]))
    if echo.share:
        level = slow = _running_mean(energy, echo.slow_rate)
        if ranges is not None:
            ranges = np.minimum(ranges, _WIDEST_RANGE * slow[:, 1:])
            energy = np.where(np.isnan(ranges), energy, energy + config.range_share * (ranges - energy))
            level = _running_mean(energy, echo.slow_rate)
        fast = _running_mean(energy * (1 - echo.leverage * np.sign(shocks)), echo.fast_rate) / level
        recent = _running_mean(energy, np.sqrt(echo.fast_rate * echo.slow_rate))
        variance = 1 - echo.share + echo.share * fast
        shocks /= np.sqrt(variance[:, :-1])
        last = np.arange(len(each)), counts
        start[:, 3], start[:, 4] = fast[last] * slow[last], slow[last]
    else:
        start[:, 3:5] = energy.sum(1, keepdims=True) / counts[:, None]
    now = start[:, 4] + echo.share * (start[:, 3] - start[:, 4])
    start[:, 5] = np.hypot(config.ceiling_ratio * np.sqrt(now), config.ceiling_margin)

    shape = len(each), patches, PATCH
    echoes = np.stack([means[:, PATCH::PATCH] for means in (variance, slow, level, recent)], -1)
    return Whitened(
        shocks.reshape(shape),
        None if ranges is None else (ranges / variance[:, :-1]).reshape(shape),
        None if volumes is None else _surprise(volumes / divisor).reshape(shape),
        echoes,
        counts // PATCH,
        scale,
        start,
    )


class Past:
    """Some series' histories as a model reads them, for a forecast of up to `patches`."""

    def __init__(
        self, histories: Sequence[History], patches: int, tokenizer: Tokenizer, config: SamplingConfig
    ) -> None:
        self._tokenizer = tokenizer
        context, coming = config.context_patches * PATCH, np.ones((len(histories), patches * PATCH))
        past: Sequence[np.ndarray | None] = [None] * len(histories)
        if config.rhythm:
            table, rows = bar_scales(histories, context, patches * PATCH)
            past, coming = list(table[rows, :context]), table[rows, context:]
        counts = (min((len(history.close) - 1) // PATCH * PATCH, context) for history in histories)
        each = list(map(bars_of, histories, counts, past))
        self.whitened = whitened = whiten(each, config, config.context_patches, to_forecast=True)
        self.lengths = whitened.lengths
        scales = (coming * whitened.scale[:, None]).astype(np.float32)
        self.dynamics = Dynamics(scales, whitened.start.astype(np.float32), echo_of(config))

    @cached_property
    def tokens(self) -> list[np.ndarray]:
        """[patch, type] for each series."""
        tokens = self._tokenizer.encode(self.whitened.values[self.whitened.is_real])
        return np.split(tokens, self.lengths.cumsum()[:-1])


def bars_of(history: History, count: int, scales: np.ndarray | None) -> Returns:
    """A history's last `count` returns. `scales` ends with theirs."""
    close, ranges = np.asarray(history.close[-count - 1 :], np.float64), None
    if not (count > 0 and close.min() > 0 and close.max() < np.inf):
        raise InputError(f"a history needs {MIN_PRICES} prices, all positive and finite")
    if history.open is not None and history.high is not None and history.low is not None:
        ranges = _range_energy(close, history.open[-count:], history.high[-count:], history.low[-count:])
    volumes = None if history.volume is None else history.volume[-count:]
    return Returns(
        np.log(close[1:] / close[:-1]), None if scales is None else scales[-count:], ranges, volumes
    )


def _padded(rows: Sequence[np.ndarray | None], real: np.ndarray, fill: float) -> np.ndarray | None:
    if all(row is None for row in rows):
        return None
    table = np.full(real.shape, fill, np.float64)
    for own, row in zip(table, rows, strict=True):
        if row is not None:
            own[: len(row)] = row
    return table


def _detrend(returns: np.ndarray, real: np.ndarray, counts: np.ndarray, start: np.ndarray) -> np.ndarray:
    """The returns without their plain drift and persistence, which go into the first columns of `start`."""
    weights = real * 0.5 ** (-np.arange(real.shape[1]) / _DRIFT_HALF_LIFE)
    weights /= weights.sum(1, keepdims=True)
    centred = (returns - returns.sum(1, keepdims=True) / counts[:, None]) * real
    products = centred[:, 1:] * centred[:, :-1]
    covariance = products.sum(1)
    slope = (covariance / (np.square(centred).sum(1) + _FLAT**2)).clip(-_MOST_PERSISTENCE, _MOST_PERSISTENCE)
    # White's standard error, since a wild month can fake a slope.
    persistence = slope * _belief(covariance, np.square(products).sum(1), _PERSISTENCE_EVIDENCE)
    mean = (weights * returns).sum(1)
    doubt = np.square(weights * (returns - mean[:, None])).sum(1) * np.maximum((1 + slope) / (1 - slope), 1)
    # A few bars say little about their own spread.
    drift = mean * _belief(mean, doubt * (1 + PATCH / counts), _DRIFT_EVIDENCE)
    drift *= (counts >= _LONG_ENOUGH) | (np.abs(drift) <= _HIGHEST_YIELD)
    deviations = returns - drift[:, None]
    start[:, 0], start[:, 1], start[:, 2] = drift, persistence, deviations[np.arange(len(counts)), counts - 1]
    deviations[:, 1:] -= persistence[:, None] * deviations[:, :-1]
    return deviations * real


def _belief(estimate: np.ndarray, variance: np.ndarray, evidence: tuple[float, float]) -> np.ndarray:
    clarity = np.abs(estimate) / np.sqrt(variance + _FLAT**4)
    return ((clarity - evidence[0]) / (evidence[1] - evidence[0])).clip(0, 1)


def _running_mean(values: np.ndarray, rate: float) -> np.ndarray:
    """[series, 1 + bar]: an exponential mean before each bar and after the last, from the first patch's."""
    if values.shape[1] * -np.log1p(-rate) > 600:
        raise InputError("the echo's half-lives are too short for so long a history")
    growth = (1 - rate) ** -np.arange(values.shape[1] + 1.0)
    sums = np.empty((len(values), len(growth)))
    sums[:, 0] = values[:, :PATCH].sum(1) / PATCH
    np.multiply(values, rate * growth[1:], out=sums[:, 1:])
    return sums.cumsum(1) / growth


def _surprise(volumes: np.ndarray) -> np.ndarray:
    known = (volumes > 0) & (volumes < np.inf)
    logs, rate = np.log(np.where(known, volumes, 1)), 1 / 64
    level = _running_mean(logs, rate) / (_running_mean(known.astype(np.float64), rate) + 1e-9)
    return np.where(known, logs - level[:, 1:], np.nan)
