"""Scores of price forecasts, one value per window.

`actual` is [window, step], `median` is [window, step] and `forecast` is [window, step, quantile].
Slice the steps to score a shorter horizon.
"""

from collections.abc import Sequence

import numpy as np
from scipy import stats

DECILES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)

# A forecast return smaller than this is rounding (a float32 copy of the last price), not a call.
NO_MOVE = 1e-6


def mape(actual: np.ndarray, median: np.ndarray) -> np.ndarray:
    """Mean of |actual - median| / actual over the steps, in percent."""
    return 100 * np.mean(np.abs(actual - median) / actual, axis=-1)


def pinball(actual: np.ndarray, forecast: np.ndarray, levels: Sequence[float] = DECILES) -> np.ndarray:
    """Twice the quantile loss over the actual price, averaged over steps and levels, in percent."""
    error = 1 - forecast / actual[..., None]
    return 200 * np.mean(error * (np.asarray(levels) - (error < 0)), axis=(-2, -1))


def coverage(actual: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """The share of steps whose price lies in the band, in percent."""
    return 100 * np.mean((lower <= actual) & (actual <= upper), axis=-1)


def forecast_return(last: np.ndarray, median: np.ndarray) -> np.ndarray:
    """The return from the last known price to the median at the last step; exactly 0 where there is no call."""
    change = median[..., -1] / last - 1
    return np.where(np.abs(change) < NO_MOVE, 0.0, change)


def direction_hits(predicted: np.ndarray, realised: np.ndarray) -> np.ndarray:
    """100 where two returns have the same sign, 0 where they differ, and a coin toss's 50 where either is 0."""
    return 50 * (1 + np.sign(predicted) * np.sign(realised))


def rank_ic(predicted: np.ndarray, realised: np.ndarray) -> float:
    """Spearman's correlation across the series of one date; 0 where either side has no order."""
    if np.ptp(predicted) == 0 or np.ptp(realised) == 0:
        return 0.0
    return float(np.corrcoef(stats.rankdata(predicted), stats.rankdata(realised))[0, 1])
