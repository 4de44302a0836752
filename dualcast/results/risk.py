"""The risk report: VaR, ES and volatility of each series and of a portfolio, and questions about them."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from dualcast.data.book import Book
from dualcast.data.exposures import Line
from dualcast.data.read.weights import as_book
from dualcast.data.stamps import stamp_text
from dualcast.display import terminal_table, terminal_text
from dualcast.errors import InputError
from dualcast.forecaster import History, check_risk_levels, check_steps, paths_for
from dualcast.grammar import MAX_PATHS, RISK_STEPS
from dualcast.ops.dynamics import sorted_quantiles
from dualcast.results.joint import Joint, simple_returns
from dualcast.results.market import blocks_of, threads
from dualcast.results.portfolio import Portfolio, measures
from dualcast.results.saving import write_table
from dualcast.results.scenarios import book_scenarios

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from dualcast.results.chart import RiskPicture

PORTFOLIO = "portfolio"
COLUMNS = ["item_id", "step", "level", "var", "es", "volatility"]


@dataclass(frozen=True, eq=False, repr=False)
class Risk:
    """Losses are positive fractions of the value at the origin. Printing one gives the terminal's tables."""

    joint: Joint
    failures: Mapping[str, str]
    levels: np.ndarray
    steps: np.ndarray
    series: np.ndarray
    """VaR, ES and volatility [3, series, step, level], each in its own currency."""
    book: Book | None = None
    portfolio: Portfolio | None = None

    @classmethod
    def of(
        cls,
        joint: Joint,
        failures: Mapping[str, str],
        weights: Any,
        levels: Any,
        steps: Any,
        *,
        base: str | None = None,
        nav: float | None = None,
        unpriced: str | None = None,
        proxies: Mapping[str, str] | str | None = None,
    ) -> Self:
        """`base` is the currency of the results, and `nav` the fund's value in it.

        A position with no prices is an error, unless `unpriced` is "omit" or `proxies` names a series for it.
        """
        levels, horizon = check_risk_levels(levels), joint.horizon
        steps = check_steps([RISK_STEPS[0], horizon] if steps is None else steps, horizon)
        if (needed := paths_for(levels)) > (paths := joint.source.number):
            remedy = f"sample {needed:,} or more" if needed <= MAX_PATHS else "no number of them can"
            raise InputError(f"{paths:,} paths cannot resolve the level {levels[-1]:g}; {remedy}")
        if weights is None and (base or nav or unpriced or proxies):
            raise InputError("base, nav, unpriced and proxies concern a portfolio, so they need weights")
        book = None if weights is None else as_book(weights).on_terms(base, nav, unpriced, proxies)
        if book and PORTFOLIO in joint.histories.item_ids:
            raise InputError(f"a series is called {PORTFOLIO}, which names the whole; rename it")
        returns = joint.at(steps, together=False)
        with threads() as each:
            figures = each(
                lambda some: measures(simple_returns(returns[some]), levels), blocks_of(returns, 8)
            )
        report = cls(joint, failures, levels, steps, np.concatenate(figures, 1))
        return report._of_book(book) if book else report

    @property
    def item_ids(self) -> list[str]:
        return self.joint.histories.item_ids + [PORTFOLIO] * bool(self.portfolio)

    @property
    def figures(self) -> np.ndarray:
        """`series`, with any portfolio after them."""
        return np.hstack([self.series, self.portfolio.figures[:, None]]) if self.portfolio else self.series

    @property
    def notes(self) -> list[str]:
        """What was left out, stood in for, or assumed. The printed report begins with them."""
        return self.portfolio.notes if self.portfolio else []

    @property
    def held(self) -> Portfolio:
        if self.portfolio is None:
            raise InputError("that concerns a portfolio, so the report needs weights")
        return self.portfolio

    @property
    def origin(self) -> pd.Index:
        """The one stamp of the portfolio's newest close."""
        lasts = [axis.index[-1:] for axis in self.joint.histories.take(self.held.exposures.rows).axes]
        return max(lasts, key=lambda own: own[0])

    def brief(self) -> pd.DataFrame:
        """COLUMNS alone. So small a table cannot show the notes, and they are logged."""
        for note in self.notes:
            logging.getLogger("dualcast").warning("%s", note)
        return pd.DataFrame(self._columns(self.item_ids, self.figures))

    def to_frame(self) -> pd.DataFrame:
        """A row for each series, step and level. A portfolio adds rows and columns: see docs/risk.md."""
        if (held := self.portfolio) is None:
            return self.brief()
        book, item_ids = held.exposures, self.joint.histories.item_ids
        # A position that is not simply a series, such as cash or an option, follows the series.
        own = np.array(
            [row >= 0 and item_ids[row] == name for row, name in zip(held.rows, book.names, strict=True)]
        )
        rows = np.where(own, held.rows, len(item_ids) + (~own).cumsum() - 1)
        others = self.series[:, held.rows[~own]]
        if (cash := held.rows[~own] < 0).any():
            moves = (
                book.parts(held.scenarios.returns)[held.rows < 0] / book.weights[held.rows < 0, None, None]
            )
            others[:, cash] = measures(moves, self.levels)
        names = [*item_ids, *np.array(book.names, object)[~own], PORTFOLIO]
        figures, value = np.hstack([self.series, others, held.figures[:, None]]), held.value or np.nan

        def column(positions: Any, whole: Any, unheld: Any = 0.0) -> np.ndarray:
            cells = np.full(figures.shape[1:], unheld, object if isinstance(unheld, str) else float)
            cells[rows], cells[-1] = np.reshape(positions, (*np.shape(positions), 1, 1)[:3]), whole
            return cells.ravel()

        weights = column(book.weights, book.weights[held.rows >= 0].sum())
        steps = np.indices(figures.shape[1:])[1].ravel()
        columns = self._columns(names, figures) | {
            "weight": weights,
            "es_share": column(held.shares, 1),
            "kind": column(book.kinds, PORTFOLIO, "not held"),
            "currency": column(book.currencies, book.base, ""),
            "currency_es_share": column(held.currency_shares, held.currency_shares.sum(0)),
            "marginal_var": column(held.marginals[0], np.nan, np.nan),
            "marginal_es": column(held.marginals[1], np.nan, np.nan),
            "date": self.origin.repeat(len(steps)),
            "end": held.scenarios.periods.ends.take(steps),
            "base": book.base,
            "net_value": value,
            "exposure": weights * value,
            "var_amount": column(held.components[0], held.figures[0]) * value,
            "es_amount": column(held.components[1], held.figures[1]) * value,
        }
        return pd.DataFrame(columns)

    def currencies(self) -> pd.DataFrame:
        """For each currency whose rate is used: the book's weight in it, and its moves' share of the ES."""
        held, book = self.held, self.held.exposures
        moving = np.array(book.currencies, object)[book.powers.any(1)]
        members = (codes := np.unique(moving))[:, None] == np.array(book.currencies, object)
        shares = np.tensordot(members, held.currency_shares, 1)
        row, step, level = np.indices(shares.shape).reshape(3, -1)
        columns = (
            codes[row],
            self.steps[step],
            self.levels[level],
            (members @ book.funded)[row],
            shares.ravel(),
        )
        return pd.DataFrame(
            dict(zip(["currency", "step", "level", "weight", "es_share"], columns, strict=True))
        )

    def what_if(self, trades: Any) -> Self:
        """The report after adding some weights, or a table of values or counts. Cash pays for them."""
        if isinstance(trades, Mapping) and not any(trades.values()):
            return self
        return self._after(as_book(trades).lines)

    def hedge(self, item_id: str, step: int | None = None, level: float | None = None) -> float:
        """The weight of a series to add for the least ES, by default at the last step and top level."""
        from scipy.optimize import minimize_scalar

        at = self._place(self.steps, step, "step"), self._place(self.levels, level, "level")

        (line,) = as_book({item_id: 1.0}).lines

        def after(weight: float) -> Portfolio:
            return self._after([line._replace(amount=weight)]).held

        # A hedge that is far more volatile than the book cannot be the best. The probe gives its volatility.
        es, probe = self.held.figures[1, *at], 1e3
        reach = 3 * probe * self.held.figures[2, *at] / after(probe).figures[2, *at]
        found = minimize_scalar(
            lambda weight: after(weight).figures[1, *at],
            bounds=(-reach, reach),
            options={"xatol": reach / 2000},
        )
        return float(found.x) if found.fun < es else 0.0

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_frame()` as CSV, Parquet or JSON, by the path's extension."""
        write_table(self.to_frame(), path)

    def summary(self, most: int = 40) -> str:
        """The portfolio, and for each step the `most` positions and other series that matter most."""
        blocks = [self.opening()] if self.portfolio else []
        for at in range(len(self.steps)):
            blocks += [self._position_lines(at, most)] if self.portfolio else []
            blocks.append(self._series_lines(at, most))
        return "\n\n".join("\n".join(lines) for lines in blocks if lines)

    def opening(self) -> list[str]:
        """The heading, and the portfolio's figures."""
        held = self.held
        weights, value, base = held.weights[held.rows >= 0], held.value, held.exposures.base
        sides = f"{weights.clip(0).sum():.0%} long"
        sides += f" and {-weights.clip(max=0).sum():.0%} short" * bool((weights < 0).any())
        worth = f" of {value:,.0f} {base}".rstrip() if value else f" in {base}" * bool(base)
        rows = [
            ["step", "to", "level", "VaR", "ES", "volatility", *["VaR amount", "ES amount"] * bool(value)]
        ]
        ends = stamp_text(held.scenarios.periods.ends)
        for step, level in np.ndindex(held.figures.shape[1:]):
            figures = held.figures[:, step, level]
            row = [self.steps[step], ends[step], percent(self.levels[level]), *(f"{x:.2%}" for x in figures)]
            rows.append(row + [f"{x * value:,.0f}" for x in figures[:2] if value])
        return [
            f"Portfolio at {stamp_text(self.origin)[0]}: {len(weights):,} "
            f"position{'s' * (len(weights) != 1)}, {sides}",
            f"Losses are shares of its {held.basis}{worth}",
            *(terminal_text(note, 400) for note in self.notes),
            *terminal_table(rows, left=()),
        ]

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """The portfolio's fan and each position's share of its ES, or without one each series' ES."""
        from dualcast.results.chart import fan_chart, save_chart

        figure = fan_chart([], risk=self.picture())
        if path is not None:
            save_chart(figure, path)
        return figure

    def picture(self) -> RiskPicture:
        """At the last step and the highest level."""
        from dualcast.results.chart import Fan, RiskPicture

        portfolio, step = self.portfolio, int(self.steps[-1])
        level, (var, es, _) = float(self.levels[-1]), self.figures[..., -1, -1]
        title = f"{percent(level)} ES at step {step}"
        if portfolio is None:
            return RiskPicture(None, title, dict(zip(self.item_ids, es, strict=True)), adds_up=False)
        book, value = portfolio.exposures, portfolio.value or 100
        scenarios = book_scenarios(self.joint, book.rows, book.slopes, range(1, step + 1))
        levels = np.array([1 - level, 0.1, 0.5, 0.9, level]).round(9)
        returns = sorted_quantiles(np.sort(book.returns(scenarios.returns)), levels).T
        quantiles = dict(zip(levels, value * (1 + returns), strict=True))
        held = list(self.joint.histories.take(book.rows))
        stamps = max((own.timestamps for own in held), key=lambda own: own[-1])[-max(3 * step, 32) :]
        # The past shows what the same holdings were worth.
        closes = np.array(
            [own.close[(own.timestamps.searchsorted(stamps, "right") - 1).clip(0)] for own in held]
        )
        past = value * (1 + book.returns(closes / closes[:, -1:] - 1))
        name = f"Portfolio: {percent(level)} VaR {var[-1]:.1%}, ES {es[-1]:.1%}"
        fan = Fan(History(name, past, stamps), scenarios.periods.ends, quantiles.pop(0.5), quantiles)
        shares = dict(zip(book.names, np.nan_to_num(portfolio.shares[:, -1, -1]), strict=True))
        return RiskPicture(fan, f"Share of the {title}", shares, adds_up=True)

    def __repr__(self) -> str:
        return self.summary(most=10)

    def _of_book(self, book: Book, **kept: Any) -> Self:
        exposures = replace(book.at(self.joint.histories, self.failures), **kept)
        return replace(
            self, book=book, portfolio=Portfolio.of(self.joint, exposures, self.levels, self.steps)
        )

    def _after(self, trades: Sequence[Line]) -> Self:
        """A trade changes neither the book's value nor its currency."""
        before = self.held.exposures
        assert self.book is not None
        book = replace(self.book, lines=[*self.book.lines, *trades], nav=before.value, currency=before.base)
        return self._of_book(book, basis=before.basis)

    @staticmethod
    def _place(choices: np.ndarray, wanted: float | None, name: str) -> int:
        if wanted is not None and wanted not in choices.tolist():
            raise InputError(f"{name} must be one of the report's, {choices.tolist()}; got {wanted!r}")
        return -1 if wanted is None else choices.tolist().index(wanted)

    def _columns(self, item_ids: Sequence[str], figures: np.ndarray) -> dict[str, Any]:
        row, step, level = np.indices(figures.shape[1:]).reshape(3, -1)
        cells = pd.Index(item_ids)[row], self.steps[step], self.levels[level], *figures.reshape(3, -1)
        return dict(zip(COLUMNS, cells, strict=True))

    def _headings(self, first: str) -> list[str]:
        return [
            first,
            *(f"{name} {percent(level)}" for level in self.levels for name in ("VaR", "ES")),
            "volatility",
        ]

    def _cells(self, row: int, at: int) -> list[str]:
        var, es, volatility = self.series[:, row, at]
        return [f"{x:.2%}" if row >= 0 else "" for x in (*np.column_stack([var, es]).ravel(), volatility[0])]

    def _position_lines(self, at: int, most: int) -> list[str]:
        held, level = self.held, percent(self.levels[-1])
        shares, marginals = held.shares[:, at, -1], held.marginals[1, :, at, -1]
        rows = [[*self._headings(f"step {self.steps[at]}"), "weight", f"share of ES {level}", "marginal ES"]]
        for place in np.argsort(-np.abs(shares), kind="stable")[:most]:
            parts = f"{held.weights[place]:.1%}", share(shares[place]), share(marginals[place], 2)
            rows.append(
                [terminal_text(held.exposures.names[place], 20), *self._cells(held.rows[place], at), *parts]
            )
        lines = terminal_table(rows) + [f"... and {len(shares) - most:,} more positions"] * (
            len(shares) > most
        )
        moves = self.currencies()
        moves = moves[(moves["step"] == self.steps[at]) & (moves["level"] == self.levels[-1])]
        parts = [f"{own.currency} {share(own.es_share)}" for own in moves.itertuples()]
        return lines + [f"Of that ES, exchange rates make up: {', '.join(parts)}"] * bool(parts)

    def _series_lines(self, at: int, most: int) -> list[str]:
        """Those that are not held, apart from the positions."""
        order = np.argsort(-self.series[1, :, at, -1], kind="stable")
        order = order[~np.isin(order, self.portfolio.rows)] if self.portfolio else order
        rows = [self._headings("not held" if self.portfolio else f"step {self.steps[at]}")]
        rows += [
            [terminal_text(self.joint.histories.item_ids[row], 20), *self._cells(row, at)]
            for row in order[:most]
        ]
        more = [f"... and {len(order) - most:,} more series"] * (len(order) > most)
        return terminal_table(rows) + more if len(order) else []


def percent(level: float) -> str:
    return f"{100 * level:g}%"


def share(part: float, decimals: int = 1) -> str:
    return f"{part:.{decimals}%}" if np.isfinite(part) else "-"
