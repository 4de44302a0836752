"""Past periods, replayed on today's positions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dualcast.data import Panel, WindowBuilder
from dualcast.data.origin import cut_at
from dualcast.data.read.options import listing
from dualcast.display import terminal_text
from dualcast.errors import InputError
from dualcast.grammar import MIN_PRICES, PERIODS
from dualcast.results.conditioning import Given
from dualcast.results.joint import Joint
from dualcast.results.portfolio import PORTFOLIO
from dualcast.results.risk_tables import RiskTables
from dualcast.results.scenarios import book_scenarios

COLUMNS = ["period", "start", "end", "item_id", "weight", "gain", "amount", "estimated"]
_NAMES_SHOWN = 3


class _UncoveredError(InputError):
    """The prices cannot replay a period."""


def replayed(report: RiskTables, prices: Any, periods: Any, known: dict[str, Any]) -> pd.DataFrame:
    """A gain is a share of today's value. It is `estimated` where a position has no prices of that time."""
    book, panel = report.held.exposures, Panel.of(prices)
    builder, origin = WindowBuilder.of(panel, **known), report.origin
    if not isinstance(origin, pd.DatetimeIndex) or panel.stamps.dtype.kind != "M":
        raise InputError("a period can be replayed only on prices that have dates")
    rows = []
    for name, (start, end) in _named(periods).items():
        try:
            if end.date() > origin[0].date():
                raise _UncoveredError("it ends after the origin")
            past = _moves(panel, builder, start, end).reindex(report.joint.histories.item_ids).to_numpy()
            moves = _completed(report.joint, past, book.rows)
        except _UncoveredError as error:
            if periods is None:
                continue
            raise InputError(f"{listing([name])} cannot be replayed: {error}") from None
        unknown, gains = np.isnan(past[book.rows]), book.parts(moves)
        estimated = (unknown[book.places] & (book.places >= 0)) | (
            not book.is_linear and book.powers[:, unknown].any(1)
        )
        whole = PORTFOLIO, book.weights[book.places >= 0].sum(), gains.sum(), estimated.any()
        for item_id, weight, gain, guessed in [
            *zip(book.names, book.weights, gains, estimated, strict=True),
            whole,
        ]:
            rows.append([name, start, end, item_id, weight, gain, gain * (book.value or np.nan), guessed])
    return pd.DataFrame(rows, columns=COLUMNS)


def stress_rows(table: pd.DataFrame) -> list[list[str]]:
    """A row of text for each period, under a header."""
    money = bool(table["amount"].notna().any())
    rows = [
        [
            "period",
            "from",
            "to",
            "gain",
            *["amount"] * money,
            "worst position",
            "estimated from the others' moves",
        ]
    ]
    for name, own in table.groupby("period", sort=False):
        whole, held = own.iloc[-1], own.iloc[:-1]
        worst, guessed = held.loc[held["gain"].idxmin()], held[held["estimated"]]
        names = [terminal_text(item_id, 20) for item_id in guessed["item_id"][:_NAMES_SHOWN]]
        said = ", ".join(names) + f" and {len(guessed) - len(names):,} more" * (len(guessed) > len(names))
        rows.append(
            [
                terminal_text(name, 30),
                *(str(whole[day].date()) for day in ("start", "end")),
                f"{whole['gain']:+.1%}",
                *[f"{whole['amount']:+,.0f}"] * money,
                f"{terminal_text(worst['item_id'], 20)} {worst['gain']:+.1%}",
                said and f"{said} ({guessed['weight'].abs().sum():.0%} of the value)",
            ]
        )
    return rows if table["estimated"].any() else [row[:-1] for row in rows]


def _named(periods: Any) -> dict[str, tuple[pd.Timestamp, pd.Timestamp]]:
    """A text is a name, or FIRST:LAST."""
    if not isinstance(periods, Mapping):
        asked = PERIODS if periods is None else [periods] if isinstance(periods, str | tuple) else periods
        names = [":".join(map(str, own)) if isinstance(own, tuple) else str(own) for own in asked]
        periods = {name: PERIODS.get(name.lower()) or name.split(":") for name in names}
    found = {}
    for name, days in periods.items():
        try:
            start, end = (pd.to_datetime(str(day)[:10], format="%Y-%m-%d") for day in days)
        except (ValueError, TypeError):
            raise InputError(
                f"{listing([name])} is no period; give two days like 2020-02-19:2020-03-23, "
                f"or one of {', '.join(PERIODS)}"
            ) from None
        if not start < end:
            raise InputError(f"{listing([name])} must end after it begins")
        found[str(name)] = start, end
    return found


def _moves(panel: Panel, builder: WindowBuilder, start: pd.Timestamp, end: pd.Timestamp) -> pd.Series:
    """From close to close, of the series whose prices between pass a forecast's checks, as for splits."""
    try:
        first, last = (cut_at(str(day.date()), panel, builder.calendar) for day in (start, end))
    except InputError as error:
        raise _UncoveredError(str(error)) from None
    series, before, after = np.intersect1d(first.series, last.series, return_indices=True)
    starts, ends = first.ends[before], last.ends[after]
    if not (moved := ends > starts).any():
        raise _UncoveredError("the prices do not reach back to it")
    series, starts, ends = series[moved], starts[moved], ends[moved]
    windows, refused, _ = builder.build(panel, series, ends, int((ends - starts).max()) + MIN_PRICES)
    moves = {}
    for row, tick in enumerate(np.delete(panel.ticks[starts - 1], list(refused))):
        if bars := int(windows.axis(row).stamps.view(np.int64).searchsorted(tick, "right")):
            moves[windows.item_ids[row]] = (
                windows.last_close[row] / windows.close[windows.starts[row] + bars - 1] - 1
            )
    return pd.Series(moves, dtype=float)


def _completed(joint: Joint, past: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The moves of some rows. One that is unknown is its median, given the known moves of all the others."""
    moves, known = past[rows], ~np.isnan(past)
    if not (lacking := np.isnan(moves)).any():
        return moves
    related = next(own.rows for own in joint.cohorts if rows[lacking][0] in own.rows)
    given = tuple(Given(row, joint.horizon, np.log1p(past[row])) for row in related[known[related]].tolist())
    if not given:
        raise _UncoveredError("no series of the forecast has prices of that time")
    # Scenarios are anchored to a book's past. One of a single position leaves each series' own as they are.
    alone, supposed = np.eye(1, lacking.sum())[0], replace(joint, conditions=given)
    scenarios = book_scenarios(supposed, rows[lacking], alone, [joint.horizon], events=False)
    moves[lacking] = np.median(scenarios.returns[:, 0], axis=1)
    return moves
