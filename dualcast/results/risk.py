"""Value at risk, expected shortfall and volatility, of each series and of a portfolio."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd

from dualcast.data import Windows, joined_future
from dualcast.data.alignment import Cohort, abroad, strays_of
from dualcast.data.book import Holdings
from dualcast.data.calendar.schedule import all_stamps, schedule_of
from dualcast.data.locales import locale_table
from dualcast.data.read.weights import as_book
from dualcast.data.stamps import stamp_text
from dualcast.display import named_reasons, terminal_table, terminal_text
from dualcast.errors import InputError
from dualcast.forecaster import History, check_risk_levels, check_steps, paths_for
from dualcast.grammar import MAX_PATHS
from dualcast.ops.dynamics import sorted_quantiles
from dualcast.results.joint import Joint, blocks_of, simple_returns, threads
from dualcast.results.saving import write_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from dualcast.results.chart import RiskPicture

PORTFOLIO = "portfolio"
COLUMNS = ["item_id", "step", "level", "var", "es", "volatility"]
_AT_ONCE = 64
_MINOR_UNITS = {"XLON": "pence", "XJSE": "cents", "XTAE": "agorot"}


def tail_weights(paths: int, levels: np.ndarray) -> np.ndarray:
    """[rank, level]: the part of each of the worst paths, worst first, in the mean beyond each level."""
    tails = paths * (1 - levels)
    return (tails - np.arange(math.ceil(tails.max()))[:, None]).clip(0, 1) / tails


def measures(returns: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """VaR, ES and volatility [3, ..., level] of simple returns [..., path]."""
    weights = tail_weights(returns.shape[-1], levels)
    ordered = np.partition(returns, min(len(weights), returns.shape[-1] - 1))
    ordered[..., : len(weights)].sort()
    shortfall = np.einsum("...r,rl->...l", ordered[..., : len(weights)], weights)
    volatility = np.broadcast_to(ordered.std(-1, keepdims=True), shortfall.shape)
    return np.stack([0 - sorted_quantiles(ordered, 1 - levels), 0 - shortfall, volatility])


def portfolio_returns(log_returns: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """[..., step, path] of weights [..., row] that are held from the origin, from [series, step, path]."""
    total = np.zeros(weights.shape[:-1] + log_returns.shape[1:])
    for some in (slice(first, first + _AT_ONCE) for first in range(0, len(rows), _AT_ONCE)):
        total += np.einsum("...s,stp->...tp", weights[..., some], simple_returns(log_returns[rows[some]]))
    return total


def weights_at(
    histories: Windows, cohorts: Sequence[Cohort], holdings: Holdings
) -> tuple[np.ndarray, float | None, str]:
    """`Holdings.at` the origin, once it is known that they can be added up."""
    if strays := strays_of(histories, cohorts, holdings.rows):
        raise InputError(
            f"these positions cannot be aligned with the others: {named_reasons(strays)}. Give all the same "
            "bar size, and an --origin at which all have a price"
        )
    if holdings.kind != "shares":
        return holdings.at(np.ones(len(holdings.rows)))
    held = histories.take(holdings.rows)
    if markets := abroad(histories, cohorts, holdings.rows):
        raise InputError(
            f"shares in several markets may be priced in several currencies: {named_reasons(markets)}. Give "
            "weights, or values in one currency"
        )
    if holdings.cash:
        _check_cash(held[0], holdings.currency)
    return holdings.at(np.array([_traded_price(history) for history in held]))


def _traded_price(history: History) -> float:
    """An adjusted close is that of a share after later splits and dividends."""
    traded = np.nan if history.traded_close is None else history.traded_close[-1]
    return traded if traded > 0 else history.close[-1]


def _check_cash(history: History, currency: str | None) -> None:
    """Cash is added to the shares' value, so it must be in the unit of their prices."""
    if not isinstance(history.timestamps, pd.DatetimeIndex):
        return
    schedule = schedule_of(all_stamps(history), history.calendar, history.item_id)
    if schedule.market is None or not schedule.is_certain():
        return
    name, market = terminal_text(history.item_id), schedule.market.name
    if market in _MINOR_UNITS:
        raise InputError(
            f"{name} trades on {market}, where prices may be in {_MINOR_UNITS[market]} and cannot be "
            "added to cash. Give weights, or values in one currency"
        )
    own = locale_table("currencies").get(str(schedule.market.zone))
    if currency and own and currency != own:
        raise InputError(f"the cash is in {currency}, and {name} trades in {own}; convert the cash")


class Portfolio(NamedTuple):
    rows: np.ndarray
    weights: np.ndarray
    value: float | None
    """What the weights are shares of, where the book gives amounts."""
    basis: str
    """The name of that value."""
    shares: np.ndarray
    """[position, step, level]: its part of the portfolio's ES. They add up to 1."""


@dataclass(frozen=True, eq=False, repr=False)
class Risk:
    """Losses are positive fractions of the value at the origin. Printing one gives the terminal's tables."""

    joint: Joint
    levels: np.ndarray
    steps: np.ndarray
    figures: np.ndarray
    """VaR, ES and volatility [3, series, step, level], with any portfolio after the series."""
    portfolio: Portfolio | None

    @classmethod
    def of(cls, joint: Joint, failures: Mapping[str, str], weights: Any, levels: Any, steps: Any) -> Self:
        levels = check_risk_levels(levels)
        steps = check_steps([1, joint.horizon] if steps is None else steps, joint.horizon)
        item_ids, held = joint.histories.item_ids, np.zeros(len(joint.histories))
        if weights is not None:
            if PORTFOLIO in item_ids:
                raise InputError(f"a series is called {PORTFOLIO}, which names the whole; rename it")
            holdings = as_book(weights).among(item_ids, failures)
            sizes, value, basis = weights_at(joint.histories, joint.cohorts, holdings)
            held[holdings.rows] = sizes
        returns = joint.at(steps, together=weights is not None)
        if (needed := paths_for(levels)) > returns.shape[-1]:
            remedy = f"sample {needed:,} or more" if needed <= MAX_PATHS else "no number of them can"
            raise InputError(f"{returns.shape[-1]:,} paths cannot resolve the level {levels[-1]:g}; {remedy}")

        def measure(block: slice) -> tuple[np.ndarray, np.ndarray]:
            simple = simple_returns(returns[block])
            return measures(simple, levels), np.tensordot(held[block], simple, 1)

        with threads() as each:
            figures, parts = map(list, zip(*each(measure, blocks_of(returns, 8)), strict=True))
        if weights is None:
            return cls(joint, levels, steps, np.concatenate(figures, 1), None)

        total: np.ndarray = sum(parts[1:], parts[0])
        figures.append(measures(total[None], levels))
        tail = tail_weights(total.shape[-1], levels)
        worst = returns[
            holdings.rows[:, None, None], np.arange(len(steps))[:, None], total.argsort()[:, : len(tail)]
        ]
        losses = -sizes[:, None, None] * (simple_returns(worst) @ tail)
        whole = figures[-1][1]
        # A perfect hedge has no shortfall to share out.
        shares = losses / np.where(np.abs(whole) > 1e-9 * np.abs(losses).sum(0), whole, np.nan)
        portfolio = Portfolio(holdings.rows, sizes, value, basis, shares)
        return cls(joint, levels, steps, np.concatenate(figures, 1), portfolio)

    @property
    def item_ids(self) -> list[str]:
        return self.joint.histories.item_ids + [PORTFOLIO] * bool(self.portfolio)

    def to_frame(self) -> pd.DataFrame:
        """A row for each series, step and level. A portfolio adds its rows, `weight` and `es_share`."""
        row, step, level = np.indices(self.figures.shape[1:])
        labels = pd.Index(self.item_ids)[row.ravel()], self.steps[step], self.levels[level]
        columns = dict(zip(COLUMNS, (*labels, *self.figures), strict=True))
        if portfolio := self.portfolio:
            weights, shares = np.zeros((2, *self.figures.shape[1:]))
            weights[portfolio.rows], weights[-1] = portfolio.weights[:, None, None], portfolio.weights.sum()
            shares[portfolio.rows], shares[-1] = portfolio.shares, 1
            columns |= {"weight": weights, "es_share": shares}
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_frame()` as CSV, Parquet or JSON, by the path's extension."""
        write_table(self.to_frame(), path)

    def summary(self, most: int = 40) -> str:
        """The portfolio, and for each step the `most` series that matter most."""
        blocks = [self._opening(self.portfolio)] if self.portfolio else []
        blocks += [self._series_lines(at, most) for at in range(len(self.steps))]
        return "\n\n".join("\n".join(lines) for lines in blocks)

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

        histories, portfolio, step = self.joint.histories, self.portfolio, int(self.steps[-1])
        level, (var, es, _) = float(self.levels[-1]), self.figures[..., -1, -1]
        title = f"{percent(level)} ES at step {step}"
        if portfolio is None:
            return RiskPicture(None, title, dict(zip(self.item_ids, es, strict=True)), adds_up=False)
        held, value = [histories[row] for row in portfolio.rows], portfolio.value or 100
        returns = portfolio_returns(self.joint.at(range(1, step + 1)), portfolio.rows, portfolio.weights)
        levels = np.array([1 - level, 0.1, 0.5, 0.9, level]).round(9)
        quantiles = dict(zip(levels, value * (1 + sorted_quantiles(np.sort(returns), levels).T), strict=True))
        stamps = held[0].timestamps[-max(3 * step, 32) :]
        # The past shows what the same holdings were worth.
        growth = [own.close[(own.timestamps.searchsorted(stamps, "right") - 1).clip(0)] for own in held]
        past = value * (1 + portfolio.weights @ (np.array(growth) / np.array(growth)[:, -1:] - 1))
        name = f"Portfolio: {percent(level)} VaR {var[-1]:.1%}, ES {es[-1]:.1%}"
        fan = Fan(History(name, past, stamps), joined_future(held[:1], step), quantiles.pop(0.5), quantiles)
        names = [history.item_id for history in held]
        shares = dict(zip(names, np.nan_to_num(portfolio.shares[:, -1, -1]), strict=True))
        return RiskPicture(fan, f"Share of the {title}", shares, adds_up=True)

    def __repr__(self) -> str:
        return self.summary(most=10)

    def _opening(self, portfolio: Portfolio) -> list[str]:
        weights, value, histories = portfolio.weights, portfolio.value, self.joint.histories
        origin = max(str(stamp_text(axis.index[-1:])[0]) for axis in histories.take(portfolio.rows).axes)
        held = f"{weights.clip(0).sum():.0%} long" + f" and {-weights.clip(max=0).sum():.0%} short" * bool(
            weights.min() < 0
        )
        worth = "" if value is None else f" of {value:,.0f}"
        rows = [["step", "level", "VaR", "ES", "volatility", *["VaR amount", "ES amount"] * bool(worth)]]
        for step, level in np.ndindex(self.figures.shape[2:]):
            figures = self.figures[:, -1, step, level]
            row = [str(self.steps[step]), percent(self.levels[level]), *(f"{x:.2%}" for x in figures)]
            rows.append(row + ([] if value is None else [f"{x * value:,.0f}" for x in figures[:2]]))
        return [
            f"Portfolio at {origin}: {len(weights):,} position{'s' * (len(weights) > 1)}, {held}",
            f"Losses are shares of its {portfolio.basis}{worth}",
            *terminal_table(rows, left=()),
        ]

    def _series_lines(self, at: int, most: int) -> list[str]:
        item_ids, portfolio = self.item_ids, self.portfolio
        var, es, volatility = self.figures[:, :, at]
        order = np.argsort(-es[: len(self.joint.histories), -1], kind="stable").tolist()
        held: dict[int, list[str]] = {}
        if portfolio:
            shares = portfolio.shares[:, at, -1]
            for place in np.argsort(-np.abs(shares), kind="stable"):
                share = f"{shares[place]:.1%}" if np.isfinite(shares[place]) else "-"
                held[int(portfolio.rows[place])] = [f"{portfolio.weights[place]:.1%}", share]
            order = [*held, *(row for row in order if row not in held)]
        names = [f"{name} {percent(level)}" for level in self.levels for name in ("VaR", "ES")]
        parts = ["weight", f"share of ES {percent(self.levels[-1])}"] * bool(portfolio)
        rows = [[f"step {self.steps[at]}", *names, "volatility", *parts]]
        for row in order[:most]:
            figures = [*np.column_stack([var[row], es[row]]).ravel(), volatility[row, 0]]
            cells = held.get(row, [""] * len(parts))
            rows.append([terminal_text(item_ids[row], 20), *(f"{x:.2%}" for x in figures), *cells])
        return terminal_table(rows) + [f"... and {len(order) - most:,} more series"] * (len(order) > most)


def percent(level: float) -> str:
    return f"{100 * level:g}%"
