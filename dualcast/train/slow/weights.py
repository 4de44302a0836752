"""Fitting how far a revision moves the fast paths, on validation windows with news."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from dualcast.grammar import DECILES, REVISED_STEPS
from dualcast.model.adapter import Blend

_EVIDENCE = 2.0
"""Standard errors by which a signal must help before it gets any weight."""
_PERIODS = 12
_FEWEST_CLUSTERS = 8


class Fit(NamedTuple):
    blend: Blend
    evidence: tuple[float, float]
    """How clearly drift and volatility help, in standard errors."""
    gain: float
    """The share of the fast path's pinball loss that the blend removes, on the windows it was fitted to."""


def fit_blend(signals: np.ndarray, deciles: np.ndarray, future: np.ndarray, places: np.ndarray) -> Fit:
    """From signals [N, 3], and the deciles, futures and places of their examples.

    Each weight minimises the pinball loss, and then shrinks by the doubt about its signal, to zero if that is
    large. So news that says nothing costs nothing.
    """
    drift, volatility, spread = signals.T
    levels, median = np.array(DECILES), deciles[..., len(DECILES) // 2, None]

    def losses(blend: Blend) -> np.ndarray:
        miss = future[..., None] - blend.move(drift, volatility, spread).apply(deciles, median)
        return np.maximum(levels * miss, (levels - 1) * miss).mean((1, 2)) / np.maximum(
            spread, 0.1 * np.median(spread)
        )

    none = Blend(drift_centre=float(np.median(drift)), volatility_centre=float(np.median(volatility)))
    weight, on_drift = _fit_one(lambda w: losses(replace(none, drift_weight=w)), drift.std(), places)
    shifted = replace(none, drift_weight=weight)
    weight, on_volatility = _fit_one(
        lambda w: losses(replace(shifted, volatility_weight=w)), volatility.std(), places
    )
    blend = replace(shifted, volatility_weight=weight)
    return Fit(blend, (on_drift, on_volatility), float(1 - losses(blend).mean() / losses(none).mean()))


def _fit_one(losses: Callable[[float], np.ndarray], size: float, places: np.ndarray) -> tuple[float, float]:
    """The weight of a signal whose standard deviation is `size`, and the evidence for it."""
    if not size > 1e-6:
        return 0.0, 0.0
    clarity = standard_errors(losses(-0.02 / size) - losses(0.02 / size), _clusterings(places))
    if clarity <= _EVIDENCE:
        return 0.0, clarity
    best = minimize_scalar(lambda weight: losses(weight).mean(), bounds=(0, 1.5 / size), method="bounded").x
    return float(best * (1 - (_EVIDENCE / clarity) ** 2)), clarity


def _clusterings(places: np.ndarray) -> list[np.ndarray]:
    """Windows of one series overlap, and those of one period move together."""
    source, origin, moment = places.T
    stretches = np.unique(np.stack([source, origin // (2 * REVISED_STEPS)], 1), axis=0, return_inverse=True)[
        1
    ]
    return [stretches.ravel(), np.asarray(np.searchsorted(np.sort(moment), moment)) * _PERIODS // len(moment)]


def standard_errors(values: np.ndarray, clusterings: Sequence[np.ndarray]) -> float:
    """The mean over its standard error, by the clustering that leaves most doubt; 0 if one is small."""
    variances = []
    for clusters in clusterings:
        if (count := len(np.unique(clusters))) < _FEWEST_CLUSTERS:
            return 0.0
        variances.append(np.square(np.bincount(clusters, values - values.mean())).sum() * count / (count - 1))
    return float(values.sum() / max(*variances, 1e-300) ** 0.5)
