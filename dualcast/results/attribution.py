"""Why a portfolio's risk changed: one cause at a time is switched from the earlier report's to the later's.

News and events are taken out of both first. Then the positions change, then each series' volatility, and
then the correlations. Every figure in that chain is counted once with each sign, so the parts add up.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from dualcast.data.exposures import Exposures
from dualcast.errors import InputError
from dualcast.results.joint import Joint
from dualcast.results.portfolio import Portfolio, percent
from dualcast.results.risk_tables import RiskTables

CAUSES = ("positions", "volatility", "correlation", "events", "news")
_MEASURES = ["var", "es", "var_amount", "es_amount"]


def changes(earlier: RiskTables, later: RiskTables) -> pd.DataFrame:
    """In shares of each report's value, and in money where both have a value."""
    if not isinstance(earlier, RiskTables):
        raise InputError(f"explain takes an earlier risk report, not a {type(earlier).__name__}")
    if (earlier.steps.tolist(), earlier.levels.tolist()) != (later.steps.tolist(), later.levels.tolist()):
        raise InputError("the two reports must have the same steps and levels")
    before, after = earlier.held.exposures, later.held.exposures
    if before.base and after.base and before.base != after.base:
        raise InputError(f"one report is in {before.base} and the other in {after.base}; give both one base")
    place = {name: at for at, name in enumerate(dict.fromkeys([*after.names, *before.names]))}

    def losses(joint: Joint, book: Exposures, **how: Any) -> np.ndarray:
        """[measure, position, step, level]"""
        parts = np.zeros((2, len(place), len(later.steps), len(later.levels)))
        if len(book.names):
            own = Portfolio.of(joint, book, later.levels, later.steps, **how)
            parts[:, [place[name] for name in book.names]] = own.components
        return np.concatenate([parts, parts * (book.value or np.nan)])

    def stages(report: RiskTables) -> tuple[Joint, np.ndarray, np.ndarray, np.ndarray]:
        """Its joint without news; its losses with neither events nor news; and what each of those adds."""
        quiet, book = _without_news(report.joint), report.held.exposures
        plain, scheduled = losses(quiet, book, events=False), losses(quiet, book)
        return quiet, plain, scheduled - plain, losses(report.joint, book) - scheduled

    (then, plain_then, events_then, news_then), (now, plain_now, events_now, news_now) = map(
        stages, (earlier, later)
    )
    # A position that the earlier forecast lacks counts wholly as a change of positions.
    rows = pd.Index(then.histories.item_ids).get_indexer(pd.Index(now.histories.item_ids)[after.rows])
    shared = after.moved(np.where(rows < 0, -1, after.rows))
    traded = losses(then, after.moved(rows), events=False)
    rescaled = losses(now, shared, events=False, dependence_from=then)
    recorrelated = losses(now, shared, events=False)
    parts = np.stack(
        [
            traded - plain_then + plain_now - recorrelated,
            rescaled - traded,
            recorrelated - rescaled,
            events_now - events_then,
            news_now - news_then,
        ],
        1,
    )
    cause, position, step, level = np.indices(parts.shape[1:]).reshape(4, -1)
    labels = {
        "since": earlier.origin.repeat(len(cause)),
        "cause": np.array(CAUSES)[cause],
        "item_id": np.array(list(place), object)[position],
        "step": later.steps[step],
        "level": later.levels[level],
    }
    return pd.DataFrame(labels | dict(zip(_MEASURES, parts.reshape(4, -1), strict=True)))


def change_rows(table: pd.DataFrame) -> list[list[str]]:
    """A row of text for each cause at the first step and the highest level, under a header."""
    step, level = table["step"].min(), table["level"].max()
    table = table[(table["step"] == step) & (table["level"] == level)]
    money = bool(table["es_amount"].notna().all())
    rows = [
        [f"step {step}, {percent(level)}", "VaR", "ES", *["VaR amount", "ES amount"] * money, "largest in ES"]
    ]
    for cause, own in [*table.groupby("cause", sort=False), ("in all", table)]:
        sums, by_id = own[_MEASURES].sum(), own.groupby("item_id")["es"].sum()
        largest = by_id.abs().idxmax()
        cells = [f"{x:+z.2%}" for x in sums[:2]] + [f"{x:+z,.0f}" for x in sums[2:]] * money
        rows.append(
            [
                str(cause),
                *cells,
                f"{str(largest)[:20]} {by_id[largest]:+.2%}" * bool(by_id.abs().max() >= 5e-5),
            ]
        )
    return rows


def _without_news(joint: Joint) -> Joint:
    """DualCast keeps what news did apart from its paths, as a move for each revised series."""
    source: Any = joint.source
    moves = getattr(source, "moves", None)
    return replace(joint, source=replace(source, moves={})) if isinstance(moves, dict) and moves else joint
