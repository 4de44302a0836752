"""What is plain in a history is taken out before the model reads it, and put back into the paths.

Each return loses any plain drift and persistence, and is divided by its bar's scale and by the volatility
filter's factor. `dualcast.ops.dynamics` is the inverse. The arithmetic is in csrc/standardise_loops.h, which
training and forecasts share. A series' numbers depend on no other series.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import NamedTuple, Self

import numpy as np

from dualcast.config import SamplingConfig
from dualcast.data import Windows
from dualcast.errors import InputError
from dualcast.features.seasonality import bar_scales
from dualcast.forecaster import History
from dualcast.grammar import MIN_PRICES, PATCH
from dualcast.ops.backends import native, thread_count
from dualcast.ops.dynamics import Dynamics, VolatilityFilter

SUMMARY_FEATURES, PATCH_FEATURES = 4, 43
"""A patch's first features follow from its summary token. Without the others, its shape is unknown."""
USUAL_VOLATILITY = 0.015
_FILLS = np.array([0, 1, np.nan, np.nan])[:, None, None]


class Returns(NamedTuple):
    """One series' log returns, oldest first, and what else is known of their bars."""

    returns: np.ndarray
    scales: np.ndarray | None = None
    ranges: np.ndarray | None = None
    """Each bar's variance as its range suggests. NaN where unknown, as in `volumes`."""
    volumes: np.ndarray | None = None

    @classmethod
    def of(cls, history: History, count: int, scales: np.ndarray | None, config: SamplingConfig) -> Self:
        """A history's last `count` returns. `scales` ends with theirs."""
        returns, ranges, volumes = _bars(Windows.of([history]), np.array([count]), count, config)[:, 0]
        return cls(returns, None if scales is None else scales[-count:], ranges, volumes)

    def cut(self, rows: slice) -> "Returns":
        return Returns(self.returns[rows], *(None if own is None else own[rows] for own in self[1:]))


class Standardised(NamedTuple):
    """Windows of whole patches, with padding at the end."""

    bars: np.ndarray
    """[3, series, patch, PATCH]: the values that tokens stand for; the ranges, in the units of their squares;
    and the log of each volume over its recent level. The last two are NaN where unknown."""
    means: np.ndarray
    """[series, patch, 4] after each patch: the filter's factor on the variance, the slow mean of squared
    shocks, and the slow and a quicker mean with the ranges mixed in. They move smoothly as patches shift."""
    scale: np.ndarray
    """[series]: the size of the shocks, relative to those that the model is shown."""
    start: np.ndarray
    """As in Dynamics."""
    lengths: np.ndarray
    """[series], in patches."""
    config: SamplingConfig

    @property
    def values(self) -> np.ndarray:
        return self.bars[0]

    @property
    def is_real(self) -> np.ndarray:
        """[series, patch]: which patches are no padding."""
        return np.arange(self.values.shape[1]) < self.lengths[:, None]

    def tokens(self, encode: Callable[[np.ndarray], np.ndarray]) -> list[np.ndarray]:
        """[patch, type] for each series."""
        return np.split(encode(self.values[self.is_real]), self.lengths.cumsum()[:-1])

    def features(self) -> np.ndarray:
        """[series, patch, PATCH_FEATURES] in float32, each of about unit size and 0 where it is unknown."""
        return patch_features(self.bars, self.means, self.config)


def patch_features(bars: np.ndarray, means: np.ndarray, config: SamplingConfig) -> np.ndarray:
    return native().patch_features(filter_settings(config), bars, means)


@cache
def volatility_filter(config: SamplingConfig) -> VolatilityFilter:
    fast, slow = (1 - 0.5 ** (1 / bars) for bars in config.echo_half_lives)
    return VolatilityFilter(config.echo_share, fast, slow, config.leverage)


@cache
def filter_settings(config: SamplingConfig) -> np.ndarray:
    """In the order of FilterSettings in csrc/standardise.h."""
    own, trends = config.bars, config.trends
    return np.hstack(
        [
            [*volatility_filter(config), config.range_share, *config.volatility_range],
            [config.ceiling_ratio, config.ceiling_margin, config.follows_trends, trends.half_life],
            [*trends.drift_evidence, *trends.persistence_evidence, trends.most_persistence],
            [trends.fewest_bars, trends.highest_yield, own.rounding, own.enclosing_share, own.widest_range],
            [1 / own.volume_bars, *(own.still or [0] * PATCH)],
        ]
    )


def standardise(
    each: Sequence[Returns], config: SamplingConfig, patches: int, *, to_forecast: bool
) -> Standardised:
    """Each series has up to `patches` whole patches.

    Only `to_forecast` is a series taken as a whole, for its drift, its persistence and its scale. Otherwise a
    value depends on nothing after its own patch, so that every patch can be a target.
    """
    table = np.zeros((len(each), patches * PATCH)) + _FILLS
    for row, bars in enumerate(each):
        for part, values in zip(table, bars, strict=True):
            if values is not None:
                part[row, : len(values)] = values
    return _standardise(table, np.array([len(bars.returns) for bars in each]), config, to_forecast)


def _standardise(
    table: np.ndarray, counts: np.ndarray, config: SamplingConfig, to_forecast: bool
) -> Standardised:
    parts = native().standardise(filter_settings(config), table, counts, to_forecast, thread_count())
    return Standardised._make((*parts, counts // PATCH, config))


def columns_of(windows: Windows) -> tuple[np.ndarray | None, ...]:
    return windows.close, *map(windows.fields.get, ("open", "high", "low", "volume"))


def _bars(windows: Windows, counts: np.ndarray, most: int, config: SamplingConfig) -> np.ndarray:
    """[3, window, most]: returns, ranges and volumes."""
    return native().window_bars(filter_settings(config), columns_of(windows), windows.ends, counts, most)


class Past:
    """Some windows as a model reads them, for a forecast of up to `steps`."""

    def __init__(self, windows: Windows, steps: int, config: SamplingConfig) -> None:
        self.windows, self.config, self.context = windows, config, config.context_patches * PATCH
        self.counts = np.minimum((windows.ends - windows.starts - 1) // PATCH * PATCH, self.context)
        """The returns that are read of each."""
        if not native().are_prices(windows.close, windows.ends, self.counts):
            raise InputError(f"a history needs {MIN_PRICES} prices, all positive and finite")
        self.scales = (
            bar_scales(windows, self.context, steps, config.seasonality)
            if config.rhythm
            else (np.ones((1, self.context + steps)), 0 * self.counts)
        )

    @cached_property
    def standardised(self) -> Standardised:
        (table, rows), context = self.scales, self.context
        returns, *others = _bars(self.windows, self.counts, context, self.config)
        scales = table[rows[:, None], (np.arange(context) - self.counts[:, None]) % context]
        return _standardise(np.stack([returns, scales, *others]), self.counts, self.config, True)

    @cached_property
    def dynamics(self) -> Dynamics:
        (table, rows), own = self.scales, self.standardised
        scales = (table[rows, self.context :] * own.scale[:, None]).astype(np.float32)
        return Dynamics(scales, own.start, volatility_filter(self.config))
