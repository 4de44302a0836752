"""The windows that have recent news, on each side of the split."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from dualcast.data import BarTimes, NewsIndex, WindowBuilder, has_recent_news
from dualcast.data.ids import Universe
from dualcast.forecaster import History
from dualcast.grammar import PATCH, REVISED_STEPS
from dualcast.train.corpus import Corpus, Stretch

PLACE = ["source", "origin", "moment"]
"""The columns that say which window a row is."""
_STALE_SHARE = 0.15
"""Of the windows drawn, where there are enough with fresh news. They teach what old news is worth."""


class NewsWindow(NamedTuple):
    history: History
    future: np.ndarray
    """Log returns since the origin, [REVISED_STEPS]. They are NaN past the window's side of the split."""


class _Source(NamedTuple):
    series: Stretch
    builder: WindowBuilder
    bars: BarTimes


class NewsWindows:
    """`training` and `validation` have a row for each window: set, the columns of PLACE, fresh and weight.

    A training window's targets end by the last training day, and a validation window's origin follows it.
    Each has at least `ahead` of them. Where the corpus is as of the open, an origin with news since its close
    also has a *fresh* window, made just before the next session.
    """

    def __init__(
        self,
        corpus: Corpus,
        news: Mapping[str, pd.DataFrame],
        bars: int,
        calendar: str | None,
        ahead: int = REVISED_STEPS,
    ) -> None:
        self.ahead = ahead
        self.shared = False
        """Whether some set's series all have the same news."""
        self._sources: list[_Source] = []
        rows = [np.empty((0, 6), np.int64)]
        for number, (name, members) in enumerate(corpus.sets.items()):
            universe = Universe(sorted({series.item_id for series in members}))
            index = NewsIndex(news[name], universe=universe) if name in news else None
            self.shared |= index is not None and index.untagged and len(universe.ids) > 1
            builder = WindowBuilder(
                news=index, events=corpus.events.get(name), calendar=calendar, mended=True
            )
            for series in members:
                if index is None or not index.concerns(series.item_id) or len(series.stamps) <= PATCH:
                    continue
                clock = BarTimes(series.stamps, calendar, series.item_id)
                kinds = [
                    (clock.known, has_recent_news(index, series.item_id, series.stamps, clock.known, bars))
                ]
                if corpus.config.as_of == "open":
                    kinds.append(
                        (clock.opens, index.count_between(series.item_id, clock.ends, clock.opens) > 0)
                    )
                for fresh, (moments, told) in enumerate(kinds):
                    origins = np.flatnonzero(told)
                    origins = origins[(origins >= PATCH) & (origins + ahead < len(series.log_close))]
                    ticks = moments.to_numpy("M8[us]")[origins].astype(np.int64)
                    columns = (
                        number,
                        len(self._sources),
                        origins,
                        ticks,
                        fresh,
                        origins - series.training_bars,
                    )
                    rows.append(np.stack(np.broadcast_arrays(*columns), 1))
                self._sources.append(_Source(series, builder, clock))
        table = pd.DataFrame(np.concatenate(rows), columns=["set", *PLACE, "fresh", "past_cut"])
        self.training = _weighted(table[table["past_cut"] + ahead < 0])
        self.validation = _weighted(table[table["past_cut"] >= 0])

    def window(self, place: Sequence[int], context: int) -> NewsWindow:
        source, origin, moment = place
        series, builder, clock = self._sources[source]
        known = clock.at(origin)
        if known.as_of.to_datetime64() != np.datetime64(moment, "us"):
            known = clock.at(origin, "open")
        history = builder.history(series.track.take(slice(origin + 1)), context, known)
        allowed = series.log_close[: series.training_bars if origin < series.training_bars else None]
        future, seen = np.full(REVISED_STEPS, np.nan), allowed[origin + 1 : origin + 1 + REVISED_STEPS]
        future[: len(seen)] = seen - allowed[origin]
        return NewsWindow(history, future)


def draw(table: pd.DataFrame, count: int, random: np.random.Generator, cohort: int = 1) -> pd.DataFrame:
    """Up to `count` distinct rows. Each run of `cohort` shares one date, or else takes the nearest dates."""
    order = np.argsort(random.exponential(size=len(table)) / table["weight"].to_numpy())
    fresh = table["fresh"].to_numpy()[order] > 0
    stale = max(round(_STALE_SHARE * count), count - int(fresh.sum()))
    order = order[np.argsort(~fresh & ((~fresh).cumsum() > stale), kind="stable")]
    if cohort == 1:
        return table.take(order[:count])
    free = np.ones(len(table), bool)
    picked: list[np.ndarray] = []
    sets, moments = table["set"].to_numpy(), table["moment"].to_numpy()
    for first in order:
        if len(picked) * cohort >= count:
            break
        if free[first]:
            rest = order[free[order]]
            nearest = rest[
                np.lexsort((abs(moments[rest] - moments[first]), sets[rest] != sets[first]))[:cohort]
            ]
            free[nearest] = False
            picked.append(nearest)
    return table.take(np.concatenate(picked)[:count])


def _weighted(table: pd.DataFrame) -> pd.DataFrame:
    """A set counts as the square root of its windows."""
    return table.assign(weight=table.groupby("set")["origin"].transform("size") ** -0.5).reset_index(
        drop=True
    )
