"""A network's trial on the validation windows, and the calibration that follows from it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import stats

from dualcast.evaluate.inference import CONFIDENCE
from dualcast.moe.checkpoint import Calibration
from dualcast.moe.config import HEADS
from dualcast.moe.network import Network
from dualcast.moe.rollout import outlooks_at_origin, step_roots
from dualcast.train.moe.examples import AHEAD, HeldOut

_LARGEST_MOVE = 5.0
"""In standard deviations. Larger ones are cut to this when weights are fitted, and stay in the bands."""


@dataclass(frozen=True)
class Trial:
    """Each array is [window, step], in the units of `Network.outlooks`."""

    held_out: HeldOut
    actual: np.ndarray
    from_prices: dict[int, np.ndarray]
    from_text: dict[int, np.ndarray]
    """What the text adds to each head's outlook."""

    @classmethod
    def of(cls, network: Network, held_out: HeldOut) -> Self:
        windows = [example.window for example in held_out.examples]
        paths = np.stack([e.future.cumsum() / e.window.volatility[-1] for e in held_out.examples])
        from_prices = outlooks_at_origin(network, [window.without_text() for window in windows])
        from_text = {head: np.zeros_like(outlook) for head, outlook in from_prices.items()}
        rows = [row for row, window in enumerate(windows) if len(window.bars)]
        for head, outlook in outlooks_at_origin(network, [windows[row] for row in rows]).items():
            from_text[head][rows] = outlook - from_prices[head][rows]
        return cls(held_out, paths / step_roots(AHEAD), from_prices, from_text)

    def gains(self) -> np.ndarray:
        """[2, head]: the percentage of no change's squared error saved from prices alone, then with text."""
        gains = np.zeros((2, len(HEADS)))
        for at, head in enumerate(HEADS):
            actual, prices = self._clipped(head), self.from_prices[head]
            for row, outlook in enumerate([prices, prices + self.from_text[head]]):
                plain = np.square(actual).sum()
                gains[row, at] = 100 * (plain - np.square(actual - outlook).sum()) / (plain or 1)
        return gains

    def calibration(self, candidates: int) -> Calibration:
        """The network is the best of `candidates` on these very windows, so it needs that much more proof."""
        weights, residuals = np.zeros((2, len(HEADS))), []
        dates = np.unique(self.held_out.moments, return_inverse=True)[1]
        for at, head in enumerate(HEADS):
            groupings = [dates // head] + [self.held_out.series] * (len(set(self.held_out.series)) > 1)
            unexplained = self._clipped(head)
            for row, outlook in enumerate([self.from_prices[head], self.from_text[head]]):
                weights[row, at] = trust(outlook, unexplained, groupings, candidates)
                unexplained = unexplained - weights[row, at] * outlook
            without = self.actual[:, :head] - weights[0, at] * self.from_prices[head]
            errors = np.stack([without, without - weights[1, at] * self.from_text[head]])
            residuals.append(errors[:, self.held_out.typical] * step_roots(head))
        return Calibration(weights, np.concatenate(residuals, -1).astype(np.float32))

    def _clipped(self, head: int) -> np.ndarray:
        return self.actual[:, :head].clip(-_LARGEST_MOVE, _LARGEST_MOVE)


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
    pulls, margin = (outlook * (actual - slope * outlook)).sum(1) / spread, 0.0
    for grouping in groupings:
        sums = np.bincount(np.unique(grouping, return_inverse=True)[1], pulls)
        if len(sums) < 2:
            return 0.0
        error = np.sqrt(len(sums) * sums.var(ddof=1))
        margin = max(margin, error * stats.t.ppf(1 - (1 - CONFIDENCE) / 2 / candidates, len(sums) - 1))
    return float(np.clip(slope - margin**2 / slope, 0, 1))
