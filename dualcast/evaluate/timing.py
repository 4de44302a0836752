"""When a backtest's forecasts are made, and the first price at which each can be acted on."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from dualcast.data import BarTimes, Cutoff
from dualcast.data.as_of import BEFORE_OPEN
from dualcast.data.calendar.markets import hinted_market
from dualcast.data.calendar.schedule import evidence_in
from dualcast.evaluate.panel import Panel, Quotes
from dualcast.forecaster import Holidays

_ROUNDING = 1.001
_SAME_PRICE = 1e-5
_NIGHTS, _FEWEST_NIGHTS = 64, 8
_NIGHTS_SHARE = 0.15, 1.5
"""The mean size of the gaps over that of their bars' returns. For shares it is about a half. Far less, and
the opens repeat the last close, or are those of a market that trades all night. Far more, and they are not
adjusted as the closes are."""


class WindowCutoffs(NamedTuple):
    own: Cutoff
    before: pd.Timestamp
    """The `as_of` of a forecast from the bar before."""


@dataclass(frozen=True)
class Clock:
    market: Panel
    as_of: str
    calendar: str | None
    holidays: Holidays

    def whole(self, number: int) -> BarTimes:
        """Of every bar of a series. Its market is inferred with hindsight, so no model is shown these."""
        track = self.market.tracks[number]
        return BarTimes(track.axis(), self.calendar, track.item_id, self.holidays)

    def of(self, numbers: Iterable[int], positions: Iterable[int]) -> list[WindowCutoffs]:
        """For some series, at a bar of each: the moments that a forecast would have had.

        They stop short of the bar that really came next, even if the calendar did not expect it.
        """
        found: list[WindowCutoffs] = []
        shared: dict[Hashable, WindowCutoffs] = {}
        latest = None
        for number, position in zip(numbers, positions, strict=True):
            track, stop = self.market.tracks[number], position + 1
            if track.stamps[position] != latest:
                shared, latest = {}, track.stamps[position]
            start = max(stop - evidence_in(track.stamps[:stop]), 0)
            key = track.stamps[start : stop + 1].tobytes(), hinted_market(track.item_id)
            if key not in shared:
                seen, then = track.axis(slice(start, stop)), track.axis(slice(stop, stop + 1))
                bars = BarTimes(
                    seen,
                    self.calendar,
                    track.item_id,
                    self.holidays,
                    last=2,
                    then=then if len(then) else None,
                )
                shared[key] = WindowCutoffs(bars.at(1, self.as_of), bars.as_of(self.as_of)[0])
            found.append(shared[key])
        return found


class ExecutionPrices:
    """Each series' opens and closes in turn, with their times. Slot 2n is bar n's open, and 2n + 1 its close.

    A portfolio weighs all of a date's forecasts, so it acts only after the last of them: what is known in New
    York's morning must not trade at that day's open in Tokyo.
    """

    def __init__(self, clock: Clock, origins: np.ndarray, moments: Sequence[WindowCutoffs]) -> None:
        """`origins` are the windows' bars on the market's axis."""
        self.market, self.moments, self._clock = clock.market, moments, clock
        as_of = pd.Series([own.as_of.to_datetime64() for own, _ in moments])
        self._decided = as_of.groupby(origins).max().to_dict()
        self._slots: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def opens(self, number: int) -> np.ndarray:
        """As outcomes are adjusted; NaN where a bar cannot be entered at its open."""
        return self._of(number)[0][::2]

    def first(self, number: int, position: int, origin: int) -> tuple[int, float]:
        """The slot and price at which a series can first act on that origin's forecasts; else NaN."""
        (prices, times), decided = self._of(number), self._decided[origin].to_datetime64()
        for slot in range(2 * position + 2, len(prices)):
            if times[slot] > decided and prices[slot] > 0:
                return slot, prices[slot]
        return len(prices), np.nan

    def _of(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        if number not in self._slots:
            series, bars, close = (
                self.market.series[number],
                self._clock.whole(number),
                self.market.outcomes[number],
            )
            begins, ends = bars.opens.to_numpy("M8[us]") + BEFORE_OPEN, bars.limits.to_numpy("M8[us]")
            after_night = np.append(False, (bars.opens > bars.ends)[:-1])
            prices = np.column_stack([sound_opens(series, close, after_night), close])
            times = np.roll(np.column_stack([begins, ends]), 1, axis=0)  # Those are of the bar after.
            self._slots[number] = prices.ravel(), times.ravel()
        return self._slots[number]


def sound_opens(series: Quotes, close: np.ndarray, after_night: np.ndarray) -> np.ndarray:
    """The opens that can be believed of the bars that begin a session, in the unit of `close`; else NaN."""
    sound = np.full(len(close), np.nan)
    if "open" not in series.fields:
        return sound
    given, rows = series.fields["open"], np.flatnonzero(after_night)
    with np.errstate(all="ignore"):
        opens = given * (close / series.close)
        gaps, moves = (np.abs(np.log(own[rows] / close[rows - 1])) for own in (opens, close))
    known = np.isfinite(gaps) & np.isfinite(moves)
    rows, gaps, moves = rows[known], gaps[known], moves[known]
    usual_gap, usual_move = (
        pd.Series(own).rolling(_NIGHTS, _FEWEST_NIGHTS).mean().shift().to_numpy() for own in (gaps, moves)
    )
    least, most = _NIGHTS_SHARE
    rows = rows[(gaps > _SAME_PRICE) & (least * usual_move < usual_gap) & (usual_gap < most * usual_move)]
    sound[rows] = opens[rows]
    if "low" in series.fields:
        sound[series.fields["low"] > np.minimum(given, series.close) * _ROUNDING] = np.nan
    if "high" in series.fields:
        sound[series.fields["high"] * _ROUNDING < np.maximum(given, series.close)] = np.nan
    return sound
