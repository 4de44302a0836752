"""How far to trust a model's signal: a weight fitted on validation, and shrunk by its clustered error.

`fit_blend` weighs a writer's revisions, `fit_revision_weights` a reader's, and `trust` the heads of an
FTS-Text-MoE.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from scipy.optimize import minimize_scalar
from torch import Tensor

from dualcast.evaluate.inference import CONFIDENCE
from dualcast.evaluate.panel import TAILS
from dualcast.grammar import DECILES, REVISED_STEPS
from dualcast.model.adapter import Blend
from dualcast.model.reader import SPAN_ENDS, RevisionWeights

_EVIDENCE = 2.0
"""Standard errors by which a signal must help before it gets any weight."""
_EVIDENCE_OF_MANY = 3.0
"""The same for a reader, which has 36 weights: at 2, one of them would be noise more often than not."""
_PERIODS = 12
"""Into which a validation is cut for returns over REVISED_STEPS. Shorter ones overlap less, and get more."""
_FEWEST_CLUSTERS = 8
_ENOUGH_TO_CENTRE = 500
_TAIL_WEIGHT = 0.5
"""In a reader's loss, where the deciles have 1. More costs pinball loss, and gains nothing in the tails."""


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
    clusterings = _clusterings(places, REVISED_STEPS)

    def losses(blend: Blend) -> np.ndarray:
        shift, factor = blend.weighted(drift, volatility)
        return moved_pinball(deciles, future, shift * spread, factor) / np.maximum(
            spread, 0.1 * np.median(spread)
        )

    none = Blend(drift_centre=float(np.median(drift)), volatility_centre=float(np.median(volatility)))
    weight, on_volatility = _fit_one(
        lambda w: losses(replace(none, volatility_weight=w)), volatility.std(), clusterings
    )
    # A shift shows more clearly in units of the revised spread, where wild windows do not drown the calm.
    scaled = replace(none, volatility_weight=weight)
    _, factor = scaled.weighted(drift, volatility)
    weight, on_drift = _fit_one(
        lambda w: losses(replace(scaled, drift_weight=w)) / factor, drift.std(), clusterings
    )
    blend = replace(scaled, drift_weight=weight)
    return BlendFit(blend, (on_drift, on_volatility), float(1 - losses(blend).mean() / losses(none).mean()))


def moved_pinball(
    deciles: np.ndarray, future: np.ndarray, shift: np.ndarray, factor: np.ndarray
) -> np.ndarray:
    """[N]: the loss of deciles [N, step, decile] after a shift, spread over the steps, and a factor."""
    levels, median = np.array(DECILES), deciles[..., len(DECILES) // 2, None]
    ramp = np.linspace(0, 1, future.shape[1] + 1)[1:, None]
    miss = (
        future[..., None] - median - shift[:, None, None] * ramp - factor[:, None, None] * (deciles - median)
    )
    return np.maximum(levels * miss, (levels - 1) * miss).mean((1, 2))


def quantile_losses(signals: Tensor, quantiles: Tensor, returns: Tensor) -> tuple[Tensor, Tensor]:
    """The pinball and tail losses [...] of standardised quantiles [..., level] after signals [..., 2]."""
    levels = signals.new_tensor([*DECILES, *TAILS])
    miss = returns[..., None] - signals[..., :1] - signals[..., 1:].exp() * quantiles
    losses = 2 * torch.maximum(levels * miss, (levels - 1) * miss)
    return losses[..., : len(DECILES)].mean(-1), losses[..., len(DECILES) :].mean(-1)


def span_losses(signals: Tensor, quantiles: Tensor, returns: Tensor) -> Tensor:
    """A proper score of the whole distribution, as a sum of quantile losses is."""
    pinball, tails = quantile_losses(signals, quantiles, returns)
    return pinball + _TAIL_WEIGHT * tails


def fit_revision_weights(
    signals: np.ndarray,
    cases: np.ndarray,
    quantiles: np.ndarray,
    returns: np.ndarray,
    places: np.ndarray,
    earlier: RevisionWeights | None = None,
) -> RevisionWeights:
    """A weight for the shift and the scale of each span in each case, fitted and shrunk as in `fit_blend`.

    A few windows can prove nothing either way. So where they earn no weight, those of an `earlier` validation
    stand, unless they detectably hurt.
    """
    weights, centres = (
        np.array((earlier or RevisionWeights()).weights),
        np.array((earlier or RevisionWeights()).centres),
    )
    for case in np.unique(cases):
        if not weights[case].any() or (cases == case).sum() >= _ENOUGH_TO_CENTRE:
            centres[case] = np.median(signals[cases == case], 0)
        for span, steps in enumerate(SPAN_ENDS):
            if (rows := (cases == case) & np.isfinite(returns[:, span])).any():
                own = signals[rows, span] - centres[case, span], quantiles[rows, span], returns[rows, span]
                weights[case, span] = _fit_pair(*own, _clusterings(places[rows], steps), weights[case, span])
    return RevisionWeights(weights.round(4).tolist(), centres.round(4).tolist())


def _fit_pair(
    signals: np.ndarray,
    quantiles: np.ndarray,
    returns: np.ndarray,
    clusterings: Sequence[np.ndarray],
    earlier: np.ndarray,
) -> tuple[float, float]:
    """The scale first: a shift shows more clearly once the wild nights are known."""

    def losses(shift: float, scale: float) -> np.ndarray:
        return span_losses(*map(torch.from_numpy, (signals * [shift, scale], quantiles, returns))).numpy()

    sizes = signals.std(0)
    scale = _fit_one(lambda weight: losses(0, weight), sizes[1], clusterings, _EVIDENCE_OF_MANY)[0]
    shift = _fit_one(lambda weight: losses(weight, scale), sizes[0], clusterings, _EVIDENCE_OF_MANY)[0]
    kept = shift or float(earlier[0]), scale or float(earlier[1])
    return (
        (shift, scale)
        if _standard_errors(losses(*kept) - losses(shift, scale), clusterings) > _EVIDENCE
        else kept
    )


def _fit_one(
    losses: Callable[[float], np.ndarray],
    size: float,
    clusterings: Sequence[np.ndarray],
    needed: float = _EVIDENCE,
) -> tuple[float, float]:
    """The weight of a signal whose standard deviation is `size`, and the evidence for it."""
    if not size > 1e-6:
        return 0.0, 0.0
    clarity = _standard_errors(losses(-0.02 / size) - losses(0.02 / size), clusterings)
    if clarity <= needed:
        return 0.0, clarity
    best = minimize_scalar(lambda weight: losses(weight).mean(), bounds=(0, 1.5 / size), method="bounded").x
    return _shrunk(best, _EVIDENCE / clarity), clarity


def _clusterings(places: np.ndarray, steps: int) -> list[np.ndarray]:
    """Windows of one series overlap, and those of one period move together."""
    source, origin, moment = places.T
    _, stretches = np.unique(np.c_[source, origin // (2 * steps)], axis=0, return_inverse=True)
    periods = _PERIODS * REVISED_STEPS // steps
    return [stretches.ravel(), np.asarray(np.searchsorted(np.sort(moment), moment)) * periods // len(moment)]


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
