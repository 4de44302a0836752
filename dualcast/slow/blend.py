"""How a revision moves the fast paths.

GRPO rewards a point error, so the slow path's own samples are too narrow to be a forecast. Its reply only
shifts the fast paths and scales them about their median, by as much as validation supports.
"""

from typing import NamedTuple

import numpy as np

from dualcast.config import Validated
from dualcast.grammar import REVISED_STEPS

_LARGEST_SHIFT = 3.0
"""In standard deviations."""
_LARGEST_FACTOR = 4.0


class Move(NamedTuple):
    """Both hold one value, or one for each window."""

    shift: np.ndarray
    """Of the log price after REVISED_STEPS."""
    factor: np.ndarray
    """On the volatility up to then."""

    def widening(self, horizon: int) -> np.ndarray:
        """The factor on the spread at each step, [..., step, 1]. Later steps add their usual variance."""
        steps = np.arange(1, horizon + 1)[:, None]
        return np.sqrt(1 + (self.factor[..., None, None] ** 2 - 1) * np.minimum(REVISED_STEPS / steps, 1))

    def apply(self, log_returns: np.ndarray, median: np.ndarray) -> np.ndarray:
        """Move paths or quantiles [..., step, n] whose median is [..., step, 1]. Their order is kept."""
        horizon = log_returns.shape[-2]
        ramp = np.minimum(np.arange(1, horizon + 1)[:, None] / REVISED_STEPS, 1)
        return (
            log_returns
            + (self.widening(horizon) - 1) * (log_returns - median)
            + self.shift[..., None, None] * ramp
        )


class Blend(Validated):
    """Fitted on validation. A weight of zero means that the signal showed no detectable worth there."""

    drift_weight: float = 0.0
    volatility_weight: float = 0.0
    drift_centre: float = 0.0
    """The median signal, which moves nothing; likewise for volatility."""
    volatility_centre: float = 0.0

    def move(
        self, drift: np.ndarray | float, volatility: np.ndarray | float, spread: np.ndarray | float
    ) -> Move:
        shift = np.clip(self.drift_weight * (drift - self.drift_centre), -_LARGEST_SHIFT, _LARGEST_SHIFT)
        limit = np.log(_LARGEST_FACTOR)
        factor = np.exp(
            np.clip(self.volatility_weight * (volatility - self.volatility_centre), -limit, limit)
        )
        return Move(np.asarray(shift * spread), np.asarray(factor))
