"""How far to trust a model's signal: a weight fitted on validation, and shrunk by its clustered error.

`fit_blend` weighs DualCast's revisions, and `trust` the heads of an FTS-Text-MoE.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.optimize import minimize_scalar

from dualcast.evaluate.inference import CONFIDENCE
from dualcast.grammar import DECILES, REVISED_STEPS
from dualcast.model.adapter import Blend

_EVIDENCE = 2.0
"""Standard errors by which a signal must help before it gets any weight."""
_PERIODS = 12
_FEWEST_CLUSTERS = 8


class BlendFit(NamedTuple):
    blend: Blend
    evidence: tuple[float, float]
    """How clearly drift and volatility help, in standard errors."""
    gain: float
    """The share of the fast path's pinball loss that the blend removes, on the windows it was fitted to."""


def fit_blend(signals: np.ndarray, deciles: np.ndarray, future: np.ndarray, places: np.ndarray) -> BlendFit:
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
    return BlendFit(blend, (on_drift, on_volatility), float(1 - losses(blend).mean() / losses(none).mean()))


def _fit_one(losses: Callable[[float], np.ndarray], size: float, places: np.ndarray) -> tuple[float, float]:
    """The weight of a signal whose standard deviation is `size`, and the evidence for it."""
    if not size > 1e-6:
        return 0.0, 0.0
    clarity = _standard_errors(losses(-0.02 / size) - losses(0.02 / size), _clusterings(places))
    if clarity <= _EVIDENCE:
        return 0.0, clarity
    best = minimize_scalar(lambda weight: losses(weight).mean(), bounds=(0, 1.5 / size), method="bounded").x
    return _shrunk(best, _EVIDENCE / clarity), clarity


def _clusterings(places: np.ndarray) -> list[np.ndarray]:
    """Windows of one series overlap, and those of one period move together."""
    source, origin, moment = places.T
    _, stretches = np.unique(np.c_[source, origin // (2 * REVISED_STEPS)], axis=0, return_inverse=True)
    return [stretches.ravel(), np.asarray(np.searchsorted(np.sort(moment), moment)) * _PERIODS // len(moment)]


def _standard_errors(values: np.ndarray, clusterings: Sequence[np.ndarray]) -> float:
    """The mean over its standard error, by the clustering that leaves most doubt; 0 if one is small."""
    errors, counts = _clustered_errors(values - values.mean(), clusterings)
    return 0.0 if counts.min() < _FEWEST_CLUSTERS else float(values.sum() / max(errors.max(), 1e-150))


def trust(outlook: np.ndarray, actual: np.ndarray, groupings: list[np.ndarray], candidates: int = 1) -> float:
    """The least-squares weight of an outlook, from 0 to 1, shrunk to 0 as its interval reaches 0.

    Windows overlap and series move together, so the interval is the widest that clustering by any of the
    `groupings` gives. Means are removed first: a constant call of a rise earns nothing from a rising market.
    """
    outlook, actual = outlook - outlook.mean(0), actual - actual.mean(0)
    spread = np.square(outlook).sum()
    slope = (outlook * actual).sum() / spread if spread > 1e-12 else 0.0
    if slope <= 0:
        return 0.0
    errors, counts = _clustered_errors((outlook * (actual - slope * outlook)).sum(1) / spread, groupings)
    if counts.min() < 2:
        return 0.0
    margins = errors * stats.t.ppf(1 - (1 - CONFIDENCE) / 2 / candidates, counts - 1)
    return min(_shrunk(slope, margins.max() / slope), 1.0)


def _clustered_errors(pulls: np.ndarray, clusterings: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """For each clustering, the standard error of the sum of centred `pulls`, and the number of clusters."""
    sums = [np.bincount(np.unique(clusters, return_inverse=True)[1], pulls) for clusters in clusterings]
    counts = np.array([len(own) for own in sums])
    return np.sqrt([own @ own for own in sums] * counts / np.maximum(counts - 1, 1)), counts


def _shrunk(weight: float, doubt: float) -> float:
    """`doubt` is the margin of an effect over its size, and at 1 leaves no weight."""
    return float(weight * max(1 - doubt**2, 0))
