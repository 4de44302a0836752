"""Every series on one shared axis of bars."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from dualcast.data import stamp_text
from dualcast.data.origin import Cutter, parse_origin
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
    def of(cls, prices: pd.DataFrame, end: Any = None, calendar: str | None = None) -> Self:
        """From the frame that `read_prices` gives, without the bars that are not known by `end`."""
        bars, stamps = pd.factorize(prices["timestamp"], sort=True)
        try:
            stop = Cutter(end, stamps, calendar).count(stamps, item_id="")
        except InputError as error:
            raise InputError(f"--end: {error}") from None
        close = prices["close"].to_numpy(np.float64)
        series = [
            Series(str(item_id), close[kept], bars[kept])
            for item_id, rows in sorted(prices.groupby("item_id").indices.items())
            if len(kept := rows[bars[rows] < stop])
        ]
        return cls(stamps[:stop], series)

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
        """A time with no zone is read on the clock of the stamps."""
        try:
            origin = parse_origin(start, self.stamps)
        except InputError as error:
            raise InputError(f"--start: {error}") from None
        if isinstance(origin, int):
            return int(self.stamps.searchsorted(origin))
        stamps, moment = pd.DatetimeIndex(self.stamps), origin.moment
        if stamps.tz is None or moment.tz is None:
            stamps, moment = stamps.tz_localize(None), moment.tz_localize(None)
        return int(np.count_nonzero(stamps < moment))

    def when(self, bar: int | np.integer) -> str:
        return str(stamp_text(self.stamps[[bar]])[0])
