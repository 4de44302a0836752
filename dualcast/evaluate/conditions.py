"""Whether the bands hold when it matters: by time of day, at the open, on events, after calm and wild days.

Each condition is known at the origin, so a calibrated model covers the same share under all of them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from dualcast.data import WindowBuilder, schedule_of
from dualcast.data.checks import Track
from dualcast.data.stamps import usual_gap
from dualcast.errors import InputError
from dualcast.evaluate.inference import compare, dates_covered
from dualcast.evaluate.panel import Panel
from dualcast.evaluate.scores import Quantiles
from dualcast.evaluate.windows import Windows
from dualcast.features.seasonality import event_bars
from dualcast.forecaster import History

TIME_OF_DAY, OPEN, EVENTS, LAST_DAY = GROUPS = "time of day", "open", "events", "last day"
OPENING_BAR, OVERNIGHT = "opening bar", "opening bar, from the last half hour"
CALM, WILD = "after a calm day", "after a wild day"
EXTREME = 0.1
"""The share of a series' days that count as calm, and as wild."""
_DAYS, _FEWEST_DAYS = 250, 20
_MOST_KINDS = 5
_HALF_HOUR, _NIGHT, _DAY = (np.timedelta64(minutes, "m") for minutes in (30, 180, 1440))

Condition = tuple[str, str]
"""Its group and its name."""


def coverage_by_condition(
    windows: Windows, forecasts: Mapping[str, Quantiles], builder: WindowBuilder
) -> dict[str, list[dict[str, Any]]]:
    """A row for each condition that occurs, for the next bar alone and for all steps."""
    scored = windows.scored
    actual, bars = windows.prices[scored, 1:], windows.bars[scored]

    def inside(own: Quantiles, band: tuple[float, float]) -> np.ndarray | None:
        edges = own.at(band)[scored]
        return (edges[..., 0] <= actual) & (actual <= edges[..., 1]) if own.has(band) else None

    bands = {name: (inside(own, (0.1, 0.9)), inside(own, (0.01, 0.99))) for name, own in forecasts.items()}
    found: dict[str, list[dict[str, Any]]] = {"next_bar": [], "all_steps": []}
    for (group, name), mask in conditions_of(windows, builder).items():
        for scope, steps in ("next_bar", 1), ("all_steps", windows.horizon):
            cells = np.nonzero(mask[scored, :steps])
            if len(cells[0]) and (name != OVERNIGHT or scope == "all_steps"):
                dates = bars[cells[0], 0]
                overlap = dates_covered(dates, bars[cells[0], cells[1] + 1])
                models = {model: _covered(*own, cells, dates, overlap) for model, own in bands.items()}
                sizes = {"prices": len(dates), "dates": len(np.unique(dates))}
                found[scope].append({"group": group, "name": name, **sizes, "models": models})
    return found


def _covered(
    narrow: Any, wide: np.ndarray | None, cells: tuple[np.ndarray, ...], dates: np.ndarray, overlap: float
) -> dict[str, float | None]:
    share = compare(100.0 * narrow[cells], dates, overlap)
    outer = None if wide is None else 100 * float(wide[cells].mean())
    return {"80": share.difference, "low": share.low, "high": share.high, "98": outer}


def conditions_of(windows: Windows, builder: WindowBuilder) -> dict[Condition, np.ndarray]:
    """Whether each condition holds of each target, [window, step]."""
    masks: dict[Condition, np.ndarray] = defaultdict(lambda: np.zeros((len(windows), windows.horizon), bool))
    kinds = Counter([] if builder.events is None else builder.events.frame["kind"])
    for number in np.unique(windows.series[windows.scored]):
        track, rows = (
            windows.market.tracks[number],
            np.flatnonzero((windows.series == number) & windows.scored),
        )
        origins = windows.position[rows]
        targets = origins[:, None] + np.arange(1, windows.horizon + 1)
        per_day = 1
        if windows.market.dated and usual_gap(track.stamps) < 0.75 * _DAY:
            per_day = round(len(track.stamps) / len(np.unique(track.stamps.astype("M8[D]"))))
            for condition, holds in _by_clock(track, origins, targets, builder.calendar):
                masks[condition][rows] = holds
        if builder.events is not None:
            events = builder.events.of(track.item_id)
            for kind, _ in kinds.most_common(_MOST_KINDS):
                own = events[events["kind"] == kind]
                masks[EVENTS, f"{kind or 'event'} bars"][rows] = _falls(track, own, builder)[targets]
        ranks = _last_days_rank(windows.market.outcomes[number], origins, per_day)[:, None]
        masks[LAST_DAY, CALM][rows], masks[LAST_DAY, WILD][rows] = ranks < EXTREME, ranks > 1 - EXTREME
    return dict(sorted(masks.items(), key=lambda item: (GROUPS.index(item[0][0]), item[0][1])))


def bars_before_events(market: Panel, builder: WindowBuilder, bars: int) -> list[np.ndarray]:
    """For each series, whether an event falls on one of the `bars` bars after each of its own."""
    if builder.events is None:
        raise InputError("--events-within needs --events")
    found = []
    for track in market.tracks:
        so_far = _falls(track, builder.events.of(track.item_id), builder).cumsum()
        found.append(so_far.take(np.arange(len(so_far)) + min(bars, len(so_far)), mode="clip") > so_far)
    return found


def _falls(track: Track, events: pd.DataFrame, builder: WindowBuilder) -> np.ndarray:
    if events.empty:
        return np.zeros(len(track.close), bool)
    calendar, holidays = builder.calendar, builder.holidays
    return event_bars(
        History(track.item_id, track.close, track.axis(), None, calendar, holidays, events=events), 0
    )[0]


def _by_clock(
    track: Track, origins: np.ndarray, targets: np.ndarray, calendar: str | None
) -> Iterator[tuple[Condition, np.ndarray]]:
    """A bar belongs to the half hour in which it ends, on its market's clock."""
    stamps = pd.DatetimeIndex(track.axis())
    schedule = schedule_of(stamps, calendar, track.item_id)
    local = stamps.tz_convert(schedule.zone) if stamps.tz and schedule.zone else stamps
    ends = local.tz_localize(None).to_numpy("M8[us]")[targets] + schedule.lag
    halves = -((ends.astype("M8[D]") - ends) // _HALF_HOUR)
    halves[halves == 0] = 48
    for half in np.unique(halves):
        yield (TIME_OF_DAY, f"to {half // 2:02}:{half % 2 * 30:02}"), halves == half

    gaps = np.diff(track.stamps, prepend=track.stamps[0])
    opens = (gaps >= usual_gap(track.stamps) + _NIGHT)[targets]
    yield (OPEN, OPENING_BAR), opens
    yield (OPEN, OVERNIGHT), opens & (track.stamps[targets - 1] - track.stamps[origins, None] <= _HALF_HOUR)


def _last_days_rank(close: np.ndarray, origins: np.ndarray, per_day: int) -> np.ndarray:
    """Where the variance of the day up to each origin ranks among the days before, from 0 to 1, or NaN."""
    ends = origins[:, None] - per_day * np.arange(_DAYS + 2)
    known = ends[:, 2:] >= 0
    # A price that is not positive lies before every history, and counts as no move.
    returns = np.diff(np.log(np.where(close > 0, close, np.nan)), prepend=np.nan)
    days = -np.diff(np.nancumsum(returns**2)[ends.clip(0)], axis=1)
    lower = np.sum(known * (1 + np.sign(days[:, :1] - days[:, 1:])) / 2, axis=1)
    return np.where(known.sum(1) >= _FEWEST_DAYS, lower / known.sum(1).clip(1), np.nan)
