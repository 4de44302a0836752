"""What a risk manager asks of one step's quantiles: breaches, expected shortfall and a PIT histogram.

Kupiec's and Christoffersen's tests assume independent windows. Here series move together and windows overlap,
so each likelihood ratio is divided by its design effect: the variance of its score, summed by date, over what
independence would give. bench/false_edge.py measures how often they reject a correct model.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from dualcast.evaluate.inference import CONFIDENCE, FEWEST_DATES, FEWEST_SPANS
from dualcast.evaluate.panel import SHORTFALL, TAILS
from dualcast.evaluate.windows import Windows
from dualcast.grammar import DECILES

HISTOGRAM = tuple(sorted({*DECILES, *TAILS}))
_SHORTFALL_WEIGHTS = np.linalg.solve(
    np.vander(np.log(SHORTFALL[0] / np.array(SHORTFALL)), increasing=True).T, [1, 1, 2]
)
"""Exact if the quantile is a parabola in the log of its level, since that log is exponential in the tail."""


class Overlaps(NamedTuple):
    """How the scored windows depend on one another."""

    date: np.ndarray
    """Each window's, numbered from 0."""
    overlap: float
    earlier: np.ndarray
    """The latest window of the same series whose outcome was known at this one's origin, or -1."""

    @classmethod
    def of(cls, windows: Windows, horizon: int) -> Self:
        scored = (own[windows.scored] for own in (windows.series, windows.position, windows.origin))
        return cls.among(horizon, windows.overlap(horizon), *scored)

    @classmethod
    def among(
        cls, horizon: int, overlap: float, series: np.ndarray, position: np.ndarray, origin: np.ndarray
    ) -> Self:
        keys = series * (position.max() + horizon + 1) + position
        order = keys.argsort()
        before = keys[order].searchsorted(keys - horizon, side="right") - 1
        earlier = np.where((before >= 0) & (series[order[before]] == series), order[before], -1)
        return cls(np.unique(origin, return_inverse=True)[1], overlap, earlier)

    @property
    def spans(self) -> float:
        return float(self.date.max() + 1) / self.overlap


def expected_shortfall(returns: np.ndarray) -> np.ndarray:
    """The mean return beyond the first level of SHORTFALL, from the quantiles [..., level] at all of them."""
    return returns @ _SHORTFALL_WEIGHTS


def fz0(actual: np.ndarray, quantile: np.ndarray, shortfall: np.ndarray, level: float) -> np.ndarray:
    """Patton, Ziegel and Chen's loss, which the true quantile and (negative) shortfall minimise."""
    return (quantile - np.maximum(quantile - actual, 0) / level) / shortfall + np.log(-shortfall) - 1


def joint_scores(
    realised: np.ndarray, forecasts: Mapping[str, np.ndarray]
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Each model's FZ0 on returns in percent, and the windows that it is taken on.

    It needs a tail that is a loss. A model that mostly has none, such as a single path, gets no score, and
    the windows are those in which all the others have one.
    """
    shortfalls = {name: expected_shortfall(own) for name, own in forecasts.items()}
    defined = {name: (shortfalls[name] < 0) & (own[:, -1] < own[:, 0]) for name, own in forecasts.items()}
    names = [name for name in forecasts if defined[name].mean() > 0.5]
    rows = np.all([np.ones(len(realised), bool), *(defined[name] for name in names)], axis=0)
    actual = 100 * realised[rows]
    losses = {
        name: fz0(actual, 100 * forecasts[name][rows, 0], 100 * shortfalls[name][rows], SHORTFALL[0])
        for name in names
    }
    return losses if rows.any() else {}, rows


def histogram(actual: np.ndarray, prices: Mapping[float, np.ndarray]) -> dict[str, list[float]]:
    """The percentage of prices between neighbouring levels. One on a quantile counts half to each side."""
    edges = [level for level in HISTOGRAM if level in prices]
    below = [np.mean(1 + np.sign(prices[level] - actual)) / 2 for level in edges]
    return {"edges": [0.0, *edges, 1.0], "shares": (100 * np.diff([0, *below, 1])).tolist()}


def breaches(actual: np.ndarray, prices: Mapping[float, np.ndarray], layout: Overlaps) -> dict[str, Any]:
    """For each level but the deciles, how often the price lay beyond it, and whether that can be chance."""

    def beyond(level: float) -> np.ndarray:
        return actual < prices[level] if level < 0.5 else actual > prices[level]

    return {
        str(level): breach_tests(
            beyond(level), beyond(DECILES[0] if level < 0.5 else DECILES[-1]), min(level, 1 - level), layout
        )
        for level in prices
        if level not in DECILES
    }


def breach_tests(hits: np.ndarray, common: np.ndarray, rate: float, layout: Overlaps) -> dict[str, Any]:
    """The p-values are None with too little data.

    A few breaches may not show how they bunch, so a design effect is at least that of `common`, the breaches
    of the decile on the same side.
    """
    count, number = len(hits), int(hits.sum())
    card: dict[str, Any] = {"count": number, "rate": 100 * number / count, "expected": round(100 * rate, 9)}
    card |= dict.fromkeys(("design_effect", "kupiec", "christoffersen", "conditional_coverage"))
    if layout.spans < FEWEST_SPANS or layout.date.max() + 1 < FEWEST_DATES:
        return card | {"verdict": "too little data"}

    effect = max(_design_effect(own - own.mean(), layout.date, layout.overlap) for own in (hits, common))
    frequency = _ratio(np.array([number, count - number]), count * np.array([rate, 1 - rate])) / effect
    card |= {"design_effect": effect, "kupiec": _p_value(frequency, 1, layout)}

    later = np.flatnonzero(layout.earlier >= 0)
    if len(later):
        before = layout.earlier[later]
        table = np.bincount(2 * hits[before] + hits[later], minlength=4).reshape(2, 2)
        products = (
            (own[before] - own[before].mean()) * (own[later] - own[later].mean()) for own in (hits, common)
        )
        effect = max(_design_effect(own - own.mean(), layout.date[later], layout.overlap) for own in products)
        bunching = _ratio(table, np.outer(table.sum(1), table.sum(0)) / len(later)) / effect
        card["christoffersen"] = _p_value(bunching, 1, layout)
        card["conditional_coverage"] = _p_value(frequency + bunching, 2, layout)
    rejected = card["kupiec"] < 1 - CONFIDENCE
    return card | {
        "verdict": ("too many" if number > rate * count else "too few") if rejected else "plausible"
    }


def _ratio(seen: np.ndarray, expected: np.ndarray) -> float:
    """Twice the log likelihood ratio of some counts."""
    return max(2 * float(special.rel_entr(seen, expected).sum()), 0.0)


def _design_effect(scores: np.ndarray, date: np.ndarray, overlap: float) -> float:
    """At least 1. Bartlett's weights reach twice as far as a window does."""
    sums, reach = np.bincount(date, scores), 2 * math.ceil(overlap) - 1
    together = np.square(np.convolve(sums, np.ones(reach))).sum() / reach
    return max(float(together / apart), 1.0) if (apart := np.square(scores).sum()) > 1e-12 else 1.0


def _p_value(statistic: float, degrees: int, layout: Overlaps) -> float:
    """From F and not chi-squared, since the design effect is estimated from few spans."""
    return float(special.fdtrc(degrees, layout.spans / 2, statistic / degrees))
