"""Every series on one shared axis of bars."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from dualcast.data.stamps import parse_stamps, stamp_text
from dualcast.errors import InputError

YEAR = pd.Timedelta(days=365.25)
UNDATED_BARS_PER_YEAR = 252.0


@dataclass(frozen=True)
class Series:
    item_id: str
    close: np.ndarray
    bars: np.ndarray
    """Where each price lies on the market's axis. A halt is a gap here."""


@dataclass(frozen=True)
class Market:
    stamps: pd.Index
    """Every moment at which any series has a price, oldest first."""
    series: list[Series]

    @classmethod
    def of(cls, prices: pd.DataFrame, end: Any = None) -> Self:
        """From the frame that `read_prices` gives, without the bars after `end`."""
        if end is not None:
            stamps = pd.Index(prices["timestamp"])
            prices = prices[stamps <= _bounds(end, stamps, "end")[1]]
        bars, stamps = pd.factorize(prices["timestamp"], sort=True)
        close = prices["close"].to_numpy(np.float64)
        groups = sorted(prices.groupby("item_id").indices.items())
        return cls(pd.Index(stamps), [Series(str(name), close[rows], bars[rows]) for name, rows in groups])

    @property
    def dated(self) -> bool:
        return isinstance(self.stamps, pd.DatetimeIndex)

    @property
    def days(self) -> pd.DatetimeIndex:
        """The date of each bar of a dated market."""
        return pd.DatetimeIndex(self.stamps).tz_localize(None).normalize()

    @property
    def bars_per_day(self) -> int:
        return int(self.days.value_counts().mode().max()) if self.dated else 1

    @property
    def bars_per_year(self) -> float:
        if not self.dated:
            return UNDATED_BARS_PER_YEAR
        return float((len(self.stamps) - 1) / ((self.stamps[-1] - self.stamps[0]) / YEAR))

    def first_bar_from(self, start: Any) -> int:
        return int(np.count_nonzero(self.stamps < _bounds(start, self.stamps, "start")[0]))

    def when(self, bar: int | np.integer) -> str:
        return str(stamp_text(self.stamps[[bar]])[0])


def _bounds(moment, stamps, option):
    if not isinstance(stamps, pd.DatetimeIndex):
        return int(moment), int(moment)
    t = pd.Timestamp(moment).tz_localize(stamps.tz)
    return t, t + pd.Timedelta(days=1) - pd.Timedelta(microseconds=1)
