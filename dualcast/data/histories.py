"""What a forecaster may see of each series at an origin."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dualcast.data.calendar.markets import market_named
from dualcast.data.calendar.schedule import moments_of, schedule_of
from dualcast.data.checks import failure, suspects
from dualcast.data.clock import NewsIndex, known_news
from dualcast.data.origin import Cutter
from dualcast.data.read.frames import runs
from dualcast.display import terminal_text
from dualcast.errors import InputError
from dualcast.forecaster import History
from dualcast.grammar import MIN_PRICES

_MOST_WARNINGS = 20


class Prepared(NamedTuple):
    histories: list[History]
    failures: dict[str, str]
    """Why each of the other series has no history."""
    notes: list[str]
    """For the caller to log."""


def histories_at(
    prices: pd.DataFrame,
    origin: Any,
    context: int,
    *,
    news: Any = None,
    events: Any = None,
    calendar: str | None = None,
    holidays: Any = None,
    jumps: str | None = None,
) -> Prepared:
    """Each series' last `context` prices known at the origin, and why the other series have none.

    `prices` is a frame from `as_prices`. `origin` is the last bar that may be seen; a bare date means that
    day's close, and None each series' newest bar. `news` is a path, a frame or a `NewsIndex`.
    """
    if calendar is not None:
        market_named(calendar)
    index = news if news is None or isinstance(news, NewsIndex) else NewsIndex(news)
    if index is not None and prices["timestamp"].dtype.kind != "M":
        raise InputError("news can be matched only to prices that have dates")

    histories: list[History] = []
    failures: dict[str, str] = {}
    warnings: list[str] = []
    notes: list[str] = []
    for item_id, seen, all_close in _seen(prices, origin, calendar, notes):
        stamps, close = seen[-context:], all_close[-context:].copy()
        if reason := failure(close, stamps, at_origin=origin is not None):
            failures[item_id] = reason
            continue
        items = None
        if index is not None:
            items = known_news(index, item_id, moments_of(seen[-1:], schedule_of(seen, calendar, item_id))[0])
        warnings += [f"{terminal_text(item_id)}: {doubt}" for doubt in suspects(close, stamps)]
        histories.append(History(item_id, close, stamps, items, calendar, all_timestamps=seen))

    notes += warnings[:_MOST_WARNINGS]
    if len(warnings) > _MOST_WARNINGS:
        notes.append(f"and {len(warnings) - _MOST_WARNINGS} more such jumps; `dualcast inspect` lists them")
    if index is not None and len(index.frame) and not any(index.concerns(h.item_id) for h in histories):
        example = terminal_text(index.frame["item_id"].iloc[0])
        notes.append(f"no news is used: its ids, such as {example}, match none of the series")
    return Prepared(histories, failures, notes)


def check_forecastable(prices: pd.DataFrame, origin: Any, calendar: str | None = None) -> None:
    """Raise if no model could forecast any series, whatever its context. This needs no model."""
    if calendar is not None:
        market_named(calendar)
    failures = {}
    for item_id, seen, close in _seen(prices, origin, calendar, []):
        reason = failure(close[-MIN_PRICES:], seen[-MIN_PRICES:], at_origin=origin is not None)
        if reason is None:
            return
        failures[item_id] = reason
    raise nothing_to_forecast(failures)


def nothing_to_forecast(failures: dict[str, str]) -> InputError:
    item_id, reason = next(iter(failures.items()))
    others = f" (nor can the other {len(failures) - 1:,} series)" if len(failures) > 1 else ""
    return InputError(f"cannot forecast {terminal_text(item_id)}: {reason}{others}")


def _seen(
    prices: pd.DataFrame, origin: Any, calendar: str | None, notes: list[str]
) -> Iterator[tuple[str, pd.Index, np.ndarray]]:
    """Each series' id, and its stamps and prices up to the origin."""
    stamps, close = pd.Index(prices["timestamp"].array), prices["close"].to_numpy(dtype=np.float64)
    cutter = Cutter(origin, stamps, calendar)
    ids, bounds = runs(prices)
    for item_id, start, stop in zip(ids, bounds[:-1].tolist(), bounds[1:].tolist(), strict=True):
        if origin is not None:
            stop = start + cutter.count(stamps[start:stop], item_id)
        yield item_id, stamps[start:stop], close[start:stop]
    if cutter.unfinished is not None:
        notes.append(
            f"the bar stamped {cutter.unfinished} may end after the origin and is not used; name it to use it"
        )
