"""How the numbers that tokens stand for become returns: the inverse of `features.standardise`.

This is the one statement of the paths' volatility filter beside the kernels. It takes NumPy arrays and
tensors alike.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from dualcast.grammar import PATCH

Array = Any
"""A NumPy array on the host, or a tensor on a device."""


class VolatilityFilter(NamedTuple):
    """A bar's variance is times 1 - share + share * fast / slow, of two means of squared shocks."""

    share: float = 0.0
    fast_rate: float = 0.0
    slow_rate: float = 0.0
    leverage: float = 0.0
    """In the fast mean, a fall counts this much more, and a rise this much less."""

    def variance(self, fast: Array, slow: Array) -> Array:
        return 1 - self.share + self.share * fast / slow


class Dynamics(NamedTuple):
    """A token's number times the filter's factor is a shock. A return is the drift plus a deviation, and
    that is the shock times the bar's scale, plus the persistence times the deviation before. In float32.
    """

    scales: Array
    """[series, step]"""
    start: Array
    """[series, 6]: the drift, the persistence, the last deviation, the filter's fast and slow means, and the
    ceiling: the most that a patch's root mean square times the filter's factor may be. Tokens are drawn apart
    from the filter's state, so without it the two would multiply, and a rare path would run away."""
    filter: VolatilityFilter

    def take(self, rows: slice, steps: int) -> Self:
        return self._replace(scales=self.scales[rows, :steps], start=self.start[rows])

    def totals(self, values: Array, sizes: Array) -> Iterator[Array]:
        """Each step's returns since the origin [series, path].

        `values` is [series, step, path], and `sizes` their patches' root mean squares [series, patch, path].
        """
        drift, persistence, deviation, fast, slow, ceiling = self.start.T[..., None]
        total, (_, fast_rate, slow_rate, leverage) = 0, self.filter
        for step in range(self.scales.shape[1]):
            factor = (self.filter.variance(fast, slow) ** 0.5).clip(max=ceiling / sizes[:, step // PATCH])
            shock = values[:, step] * factor
            fast = fast + fast_rate * (shock * (shock - leverage * abs(shock)) - fast)
            slow = slow + slow_rate * (shock * shock - slow)
            deviation = persistence * deviation + self.scales[:, step, None] * shock
            yield (total := total + (drift + deviation))

    def first_bar(self) -> tuple[Array, Array, Array]:
        """Three of [series, 1]: its centre, the filter's factor, and the ceiling."""
        drift, persistence, deviation, fast, slow, ceiling = self.start.T[..., None]
        return drift + persistence * deviation, self.filter.variance(fast, slow) ** 0.5, ceiling

    def centres(self, ahead: Array) -> Array:
        """[series, step]: the path without shocks. `ahead` counts the steps from 1."""
        drift, persistence, deviation = self.start.T[:3, :, None]
        return (drift + deviation * persistence**ahead).cumsum(1)

    def expected(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """Two of [series, step]: the path without shocks, and about what a unit shock adds in the end."""
        wide, ahead = self._replace(start=self.start.astype(np.float64)), np.arange(steps)
        fading = (1 - (1 - self.filter.share) * self.filter.fast_rate) ** ahead
        factors = np.sqrt(1 + (wide.first_bar()[1] ** 2 - 1) * fading)
        return wide.centres(1 + ahead), self.scales[:, :steps] * factors / (1 - wide.start[:, 1:2])


def sorted_quantiles(ordered: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Quantiles [..., level] of values sorted along [..., path]. A path is the middle of its stratum."""
    count = ordered.shape[-1]
    rank = np.clip(levels * count - 0.5, 0, count - 1)
    below = rank.astype(np.intp)
    low, high = ordered[..., below].astype(np.float64), ordered[..., np.minimum(below + 1, count - 1)]
    return low + (rank - below) * (high - low)
