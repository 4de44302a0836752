"""The news that each window is shown: what was known at its origin, or a control in its place."""

import logging
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from dualcast.data import NewsIndex, has_recent_news, known_at, schedule_of
from dualcast.data.calendar.schedule import moments_of
from dualcast.data.clock import KnownNews
from dualcast.errors import InputError
from dualcast.evaluate.panel import Panel
from dualcast.evaluate.windows import Windows
from dualcast.forecaster import DELAYED, REMOVED, SHUFFLED

CONTROLS = {"none": REMOVED, "shuffled": SHUFFLED, "delayed": DELAYED}
"""By the word that a model's spec uses."""
_SURELY_PUBLIC = np.timedelta64(2, "D")
"""An item this much older is known first, whatever the clock and zone of either."""

log = logging.getLogger("dualcast")


@dataclass(frozen=True)
class WindowNews:
    windows: Windows
    index: NewsIndex
    calendar: str | None
    seed: int

    def known(self, row: int, control: str | None = None) -> KnownNews:
        """The items for one window. Delayed news is what was known one bar earlier."""
        item_id = self.windows.market.series[self.windows.series[row]].item_id
        index = self._shuffled if control == SHUFFLED else self._removed if control == REMOVED else self.index
        return index.known(item_id, self._moments[row][0 if control == DELAYED else 1])

    def warn_if_unused(self) -> None:
        if not any(self.known(row) for row in reversed(range(len(self.windows)))):
            log.warning("no news is used: none of it matches a series and precedes an origin")

    @cached_property
    def _moments(self) -> list[pd.DatetimeIndex]:
        """When the bar before each origin, and the origin, became known."""
        market, moments = self.windows.market, []
        for number, position in zip(self.windows.series, self.windows.position, strict=True):
            series = market.series[number]
            seen = market.stamps[series.bars[: position + 1]]
            moments.append(moments_of(seen[-2:], schedule_of(seen, self.calendar, series.item_id)))
        return moments

    @cached_property
    def _shuffled(self) -> NewsIndex:
        return NewsIndex(shuffled(self.index.frame, self.seed), marked=True)

    @cached_property
    def _removed(self) -> NewsIndex:
        return NewsIndex(self.index.frame.iloc[:0], marked=True)


def shuffled(news: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Each item keeps its time and series, and takes a random older text. A plain shuffle would leak."""
    news = news.sort_values("timestamp", kind="stable", ignore_index=True)
    times = news["timestamp"].to_numpy("M8[us]")
    older = times.searchsorted(times - _SURELY_PUBLIC, side="right")
    donors = (np.random.default_rng(seed).random(len(news)) * older).astype(np.intp)
    return news.assign(text=news["text"].array[donors])[older > 0]


def bars_with_news(market: Panel, index: NewsIndex, bars: int, calendar: str | None) -> list[np.ndarray]:
    """For each series, whether each of its bars has news from the last `bars` bars."""
    found = []
    for series in market.series:
        stamps = market.stamps[series.bars]
        if index.concerns(series.item_id):
            found.append(
                has_recent_news(
                    index, series.item_id, stamps, known_at(stamps, calendar, series.item_id), bars
                )
            )
        else:
            found.append(np.zeros(len(stamps), bool))
    return found


def index_news(news: object, market: Panel) -> NewsIndex:
    if not market.dated:
        raise InputError("news can be matched only to prices that have dates")
    return NewsIndex(news, marked=True)
