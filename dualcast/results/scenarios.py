"""A book's scenarios: its positions' returns over the same holding periods, from those positions alone."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dualcast.data.alignment import Periods, closing_ticks, cohorts_of, holding_periods
from dualcast.display import named_reasons
from dualcast.results.dependence import dependence_of
from dualcast.results.joint import Joint, simple_returns
from dualcast.results.market import join


class Scenarios(NamedTuple):
    returns: np.ndarray
    """[position, step, path]: simple returns from each position's last close to the period's end."""
    periods: Periods
    notes: list[str]


def book_scenarios(
    joint: Joint,
    rows: np.ndarray,
    weights: np.ndarray,
    steps: Sequence[int] | np.ndarray,
    *,
    dependence_from: Joint | None = None,
    events: bool = True,
) -> Scenarios:
    names = [joint.histories.item_ids[row] for row in rows]
    order = np.array(sorted(range(len(rows)), key=names.__getitem__))
    rows, back = np.asarray(rows)[order], order.argsort()
    held = joint.pasts.take(rows)
    cohorts = cohorts_of(held)
    periods = holding_periods(held, steps, cohorts)
    margins = joint.margins(rows, periods.bars)
    if len(rows) > 1 and joint.source.number > 1:
        dependence = dependence_of(held, cohorts[0], joint.source.seasonality)
        ticks = closing_ticks(cohorts[0], int(periods.bars.max()))
        join(margins, np.arange(len(rows)), dependence, ticks, (joint.seed, 0))
    periods = periods._replace(bars=periods.bars[back], missing=periods.missing[back])
    late = {
        name: f"{count} bar{'s' * (count > 1)}"
        for name, count in zip(names, periods.missing.tolist(), strict=True)
        if count
    }
    notes = [
        f"these late positions are carried forward, with the risk of what they lack: {named_reasons(late)}"
    ] * bool(late)
    return Scenarios(simple_returns(margins.values[back]), periods, notes)


def parts_at(parts: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """[position, step, level]: the mean of each part [position, step, path] where their sum is `totals`.

    It is read off each part's regression on the sum. All the paths tell that, and only a few lie in a tail.
    """
    means = parts.mean(-1)
    centred = parts.sum(0) - means.sum(0)[:, None]
    slopes = np.einsum("rsp,sp->rs", parts, centred) / np.square(centred).sum(-1).clip(1e-200)
    return means[..., None] + slopes[..., None] * (totals - means.sum(0)[:, None])
