"""Intervals and verdicts for means over dates, when windows overlap and series move together.

All the windows of one date form one observation, and dates are resampled in circular blocks.
bench/false_edge.py measures how often the verdicts are wrong; the constants here answer to it.
"""

from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

import numpy as np

CONFIDENCE = 0.95
RESAMPLES = 2000
FEWEST_SPANS = 5
FEWEST_DATES = 20
MOST_BLOCKS = 24


class Verdict(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    UNDETECTED = "no detectable difference"
    TOO_LITTLE_DATA = "too little data"


@dataclass(frozen=True)
class Comparison:
    """A mean difference and its interval. With too little data the interval's ends are None."""

    difference: float
    low: float | None
    high: float | None
    verdict: Verdict


def compare(
    differences: np.ndarray, dates: np.ndarray, overlap: float, *, lower_is_better: bool = False
) -> Comparison:
    """Judge whether the mean of `differences` is zero.

    `dates` gives each difference's date in any form that sorts by time, and `overlap` is how many
    successive dates one window covers.
    """
    mean = float(differences.mean())
    _, date = np.unique(dates, return_inverse=True)
    count = date.max() + 1
    spans = count / max(overlap, 1)
    if spans < FEWEST_SPANS or count < FEWEST_DATES:
        return Comparison(mean, None, None, Verdict.TOO_LITTLE_DATA)

    # Each date's pull on the mean, which lets dates hold unequal numbers of windows.
    residuals = np.bincount(date, differences - mean) * count / len(differences)
    # Blocks lengthen as data grows, since one model's lead over another outlasts a single window.
    margin = _margin(residuals, blocks=min(round(2.3 * spans**0.5), MOST_BLOCKS))
    if margin is None:
        return Comparison(mean, None, None, Verdict.TOO_LITTLE_DATA)
    if abs(mean) <= margin:
        verdict = Verdict.UNDETECTED
    else:
        verdict = Verdict.BETTER if (mean < 0) == lower_is_better else Verdict.WORSE
    return Comparison(mean, mean - margin, mean + margin, verdict)


def dates_covered(origins: np.ndarray, ends: np.ndarray) -> float:
    """The `overlap` of windows with these origins and ends: the origins' dates that a longish one covers."""
    dates = np.unique(origins)
    return float(np.quantile(dates.searchsorted(ends) - dates.searchsorted(origins), 0.75))


@lru_cache(maxsize=16)
def _resamples(count: int, blocks: int) -> np.ndarray:
    return np.random.default_rng(0).choice(count, (blocks, RESAMPLES))


def _margin(residuals: np.ndarray, blocks: int) -> float | None:
    """Half the width of a symmetric, studentised circular block bootstrap interval for the mean.

    None if so few dates differ from the rest that many resamples have no spread.
    """
    count = len(residuals)
    length = round(count / blocks)
    running = np.cumsum(np.concatenate([[0], residuals, residuals[: length - 1]]))
    block_means = (running[length:] - running[:-length]) / length
    draws = block_means[_resamples(count, blocks)]
    spread = draws.std(axis=0)
    if not spread.any():
        return 0.0
    varied = spread > 1e-6 * block_means.std()
    if varied.mean() < CONFIDENCE:
        return None
    ratios = np.abs(draws.mean(axis=0))[varied] / spread[varied]
    return float(np.quantile(ratios, CONFIDENCE) * block_means.std())
