"""The text of each bar: which items first bear on it, and which of those are kept."""

import numpy as np
import pandas as pd

from dualcast.data import NewsIndex, schedule_of
from dualcast.data.calendar.schedule import all_stamps, moments_of
from dualcast.errors import InputError
from dualcast.forecaster import History
from dualcast.moe.config import TextConfig
from dualcast.moe.relevance import MEMORY, relevance
from dualcast.moe.summary import summarise


def select(
    news: NewsIndex, item_id: str, closes: pd.DatetimeIndex, config: TextConfig, *, all_known: bool = False
) -> pd.DataFrame:
    """The kept items of one series in order of bar, with the added columns bar, relevance and summary.

    `closes` holds the moment at which each price is known. Bar 0 is the return from the first price to the
    second, and an item belongs to the first bar that closes after it. Items that are later than the last
    close are dropped, unless the caller vouches that they are `all_known` by then.
    """
    items, moments = news.timeline(item_id, closes.tz)
    bars = closes.tz_convert(None).to_numpy("M8[us]").searchsorted(moments, side="right") - 1
    if all_known:
        bars = np.minimum(bars, len(closes) - 2)
    first, stop = bars.searchsorted([0, len(closes) - 1])
    tagged = items["item_id"].notna().to_numpy()
    rows = np.concatenate([np.flatnonzero(tagged[:first])[-MEMORY:], np.arange(first, stop)])
    texts = items["text"].take(rows).tolist()
    scores = relevance(item_id, texts, tagged[rows].tolist())

    kept: dict[int, dict[str, int]] = {}
    # Best first, and the newer of two equals. Two items with one summary take one place.
    for at in np.lexsort((-rows, -scores, bars[rows])).tolist():
        if rows[at] >= first and scores[at] > 0:
            own = kept.setdefault(int(bars[rows[at]]), {})
            if len(own) < config.keep:
                own.setdefault(summarise(texts[at], config.summary_characters), at)
    chosen = np.array([at for own in kept.values() for at in own.values()], np.intp)
    summaries = pd.array([summary for own in kept.values() for summary in own], dtype="string")
    table = items.take(rows[chosen]).reset_index(drop=True)
    return table.assign(bar=bars[rows[chosen]], relevance=scores[chosen], summary=summaries)


def select_known(history: History, bars: int, config: TextConfig) -> pd.DataFrame | None:
    """The kept items of a history's last `bars` returns, or None if it has no news."""
    if history.news is None or history.news.empty:
        return None
    if not isinstance(history.timestamps, pd.DatetimeIndex):
        raise InputError("news can be matched only to prices that have dates")
    schedule = schedule_of(all_stamps(history), history.calendar, history.item_id)
    closes = moments_of(history.timestamps[-bars - 1 :], schedule)
    return select(NewsIndex(history.news), history.item_id, closes, config, all_known=True)
