"""Scores of price forecasts: for each window, for each model at a horizon, and for each variant of news.

`actual` is [window, step], `median` is [window, step] and `forecast` is [window, step, quantile].
Slice the steps to score a shorter horizon.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from dualcast.evaluate.inference import compare
from dualcast.evaluate.windows import Windows
from dualcast.forecaster import DELAYED, REMOVED, SHUFFLED
from dualcast.grammar import DECILES

MEDIAN = DECILES.index(0.5)
BANDS = {"20": (3, 5), "40": (2, 6), "60": (1, 7), "80": (0, 8)}
"""The deciles that bound each central band."""
FEWEST_RANKED = 5
FAST, SLOW = "fast", "slow"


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


def scorecard(
    windows: Windows, forecasts: Mapping[str, np.ndarray], reference: str, horizon: int
) -> dict[str, Any]:
    """Score each model's [window, step, quantile] forecasts over steps 1 to `horizon`."""
    scored = windows.scored
    dates, overlap = windows.origin[scored], windows.overlap(horizon)
    last, actual = windows.prices[scored, 0], windows.prices[scored, 1 : 1 + horizon]
    realised = actual[:, -1] / last - 1

    losses: dict[str, dict[str, np.ndarray]] = {"mape": {}, "pinball": {}}
    cards: dict[str, dict[str, Any]] = {}
    for name, quantiles in forecasts.items():
        forecast = quantiles[scored, :horizon]
        median = forecast[..., MEDIAN]
        losses["mape"][name] = mape(actual, median)
        losses["pinball"][name] = pinball(actual, forecast)
        predicted = forecast_return(last, median)
        cards[name] = {
            **{score: float(by_model[name].mean()) for score, by_model in losses.items()},
            "coverage": {
                band: float(coverage(actual, forecast[..., low], forecast[..., high]).mean())
                for band, (low, high) in BANDS.items()
            },
            "below_quantile": {
                str(level): float(100 * np.mean(actual < forecast[..., column]))
                for column, level in enumerate(DECILES)
            },
            "direction": direction(predicted, realised, dates, overlap),
            "rank_ic": ranking(predicted, realised, dates, overlap),
        }

    def against(name: str, rival: str, score: str) -> dict[str, Any]:
        differences = losses[score][name] - losses[score][rival]
        return {"model": rival, **asdict(compare(differences, dates, overlap, lower_is_better=True))}

    def best_other(name: str, score: str) -> str:
        return min((rival for rival in cards if rival != name), key=lambda rival: cards[rival][score])

    for name, card in cards.items():
        card["against_no_change"] = {
            score: None if name == reference else against(name, reference, score) for score in losses
        }
        card["against_best_other"] = {
            score: against(name, best_other(name, score), score) for score in losses
        }
    return {"spans": len(np.unique(dates)) / overlap, "models": cards}


def direction(
    predicted: np.ndarray, realised: np.ndarray, dates: np.ndarray, overlap: float
) -> dict[str, Any] | None:
    """Directional accuracy against the base rate; None for a model that never calls a direction."""
    if not predicted.any():
        return None
    hits, base = direction_hits(predicted, realised), base_rate_hits(realised)
    comparison = compare(hits - base, dates, overlap)
    return {"accuracy": float(hits.mean()), "base_rate": float(base.mean()), **asdict(comparison)}


def ranking(
    predicted: np.ndarray, realised: np.ndarray, dates: np.ndarray, overlap: float
) -> dict[str, Any] | None:
    """The mean rank IC against zero, over the dates with enough series; None if there is nothing to rank."""
    days, sizes = np.unique(dates, return_counts=True)
    wide = sizes >= FEWEST_RANKED
    if not predicted.any() or not wide.any():
        return None
    correlations = rank_ic(predicted, realised, dates)[wide]
    return {"dates": int(wide.sum()), **asdict(compare(correlations, days[wide], overlap))}


def study_scores(windows: Windows, variants: Mapping[str, np.ndarray], horizon: int) -> dict[str, Any]:
    """Each of `Reviser.study`'s variants against the fast path, and the slow path against each control."""
    scored = windows.scored
    dates, overlap = windows.origin[scored], windows.overlap(horizon)
    last, actual = windows.prices[scored, 0], windows.prices[scored, 1 : 1 + horizon]

    def hits(path: np.ndarray) -> np.ndarray:
        return direction_hits(forecast_return(last, path), actual[:, -1] / last - 1)

    values = {}
    for name, prices in variants.items():
        deciles, raw = prices[scored, :horizon, :-1], prices[scored, :horizon, -1]
        values[name] = {
            "mape": mape(actual, deciles[..., MEDIAN]),
            "pinball": pinball(actual, deciles),
            "coverage": coverage(actual, deciles[..., 0], deciles[..., -1]),
            "direction": hits(deciles[..., MEDIAN]),
            "raw_mape": mape(actual, raw),
            "raw_direction": hits(raw),
        }

    def against(name: str, rival: str) -> dict[str, Any]:
        return {
            score: asdict(
                compare(own - values[rival][score], dates, overlap, lower_is_better="direction" not in score)
            )
            for score, own in values[name].items()
            if score != "coverage"
        }

    return {
        "variants": {
            name: {score: float(own.mean()) for score, own in card.items()} for name, card in values.items()
        },
        "against_fast": {name: against(name, FAST) for name in values if name != FAST},
        "slow_against": {control: against(SLOW, control) for control in (REMOVED, SHUFFLED, DELAYED)},
    }


def revised_windows(windows: Windows, variants: Mapping[str, np.ndarray]) -> int:
    """Those scored windows that took the slow path."""
    return int((variants[SLOW][..., -1] != variants[FAST][..., -1]).any(1)[windows.scored].sum())
