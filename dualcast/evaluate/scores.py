"""Scores of price forecasts, one value per window.

`actual` is [window, step], `median` is [window, step] and `forecast` is [window, step, quantile].
Slice the steps to score a shorter horizon.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from dualcast.grammar import DECILES

MEDIAN = DECILES.index(0.5)

# A forecast return smaller than this is rounding (a float32 copy of the last price), not a call.
NO_MOVE = 1e-6


def mape(actual: np.ndarray, median: np.ndarray) -> np.ndarray:
    """Mean of |actual - median| / actual over the steps, in percent."""
    return 100 * np.mean(np.abs(actual - median) / actual, axis=-1)


def pinball(actual: np.ndarray, forecast: np.ndarray, levels: Sequence[float] = DECILES) -> np.ndarray:
    """Twice the quantile loss over the actual price, averaged over steps and levels, in percent."""
    error = 1 - forecast / actual[..., None]
    return 200 * np.mean(error * (np.asarray(levels, dtype=error.dtype) - (error < 0)), axis=(-2, -1))


def coverage(actual: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """The share of steps whose price lies in the band, in percent."""
    return 100 * np.mean((lower <= actual) & (actual <= upper), axis=-1)


def forecast_return(last: np.ndarray, median: np.ndarray) -> np.ndarray:
    """The return from the last known price to the last step's median; exactly 0 where there is no call."""
    change = median[..., -1] / last - 1
    return np.where(np.abs(change) < NO_MOVE, 0.0, change)


def direction_hits(predicted: np.ndarray, realised: np.ndarray) -> np.ndarray:
    """100 where two returns share a sign, 0 where they differ, and a coin toss's 50 where either is 0."""
    return 50 * (1 + np.sign(predicted) * np.sign(realised))


def rank_ic(predicted: np.ndarray, realised: np.ndarray, dates: np.ndarray) -> np.ndarray:
    """Spearman's correlation across the windows of each date, oldest first; 0 where a side has no order."""
    _, date, size = np.unique(dates, return_inverse=True, return_counts=True)
    ranks = pd.DataFrame({"x": predicted, "y": realised}).groupby(date).rank().to_numpy()
    x, y = ranks.T - (size[date] + 1) / 2
    scale = np.sqrt(np.bincount(date, x * x) * np.bincount(date, y * y))
    return np.bincount(date, x * y) / np.where(scale > 0, scale, 1)


def base_rate_hits(realised: np.ndarray) -> np.ndarray:
    """The hits of always calling the direction that turned out to be the more common."""
    return direction_hits(np.full(len(realised), 1 if np.sign(realised).sum() >= 0 else -1), realised)
