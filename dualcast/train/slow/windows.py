"""The windows that have recent news, on each side of the split."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from dualcast.data import Historian, NewsIndex, has_recent_news, known_at
from dualcast.forecaster import History
from dualcast.grammar import PATCH, REVISED_STEPS
from dualcast.train.corpus import Corpus, Stretch


class NewsWindow(NamedTuple):
    history: History
    future: np.ndarray
    """Log returns since the origin, [REVISED_STEPS]."""


class _Source(NamedTuple):
    series: Stretch
    historian: Historian


class NewsWindows:
    """`training` and `validation` have a row for each window: set, source, origin, moment and weight.

    A training window's targets end by the last training day, and a validation window's origin follows it.
    """

    def __init__(
        self, corpus: Corpus, news: Mapping[str, pd.DataFrame], bars: int, calendar: str | None
    ) -> None:
        self._sources: list[_Source] = []
        rows = [np.empty((0, 5), np.int64)]
        for number, (name, members) in enumerate(corpus.sets.items()):
            index = NewsIndex(news[name]) if name in news else None
            historian = Historian(news=index, events=corpus.events.get(name), calendar=calendar, mended=True)
            for series in members:
                if index is None or not index.concerns(series.item_id):
                    continue
                moments = known_at(series.stamps, calendar, series.item_id)
                origins = np.flatnonzero(has_recent_news(index, series.item_id, series.stamps, moments, bars))
                origins = origins[(origins >= PATCH) & (origins + REVISED_STEPS < len(series.log_close))]
                columns = (
                    number,
                    len(self._sources),
                    origins,
                    moments.to_numpy("M8[us]")[origins].astype(np.int64),
                    origins - series.training_bars,
                )
                rows.append(np.stack(np.broadcast_arrays(*columns), 1))
                self._sources.append(_Source(series, historian))
        table = pd.DataFrame(np.concatenate(rows), columns=["set", "source", "origin", "moment", "past_cut"])
        self.training = _weighted(table[table["past_cut"] + REVISED_STEPS < 0])
        self.validation = _weighted(table[table["past_cut"] >= 0])

    def window(self, source: int, origin: int, context: int) -> NewsWindow:
        series, historian = self._sources[source]
        (entry,) = historian.entries([series.track.take(slice(origin + 1))], context)
        history, ahead = entry.history, slice(origin + 1, origin + 1 + REVISED_STEPS)
        assert history is not None
        return NewsWindow(history, series.log_close[ahead] - series.log_close[origin])


def draw(table: pd.DataFrame, count: int, random: np.random.Generator, cohort: int = 1) -> pd.DataFrame:
    """Up to `count` distinct rows. Each run of `cohort` shares one date, or else takes the nearest dates."""
    order = np.argsort(random.exponential(size=len(table)) / table["weight"].to_numpy())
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
