"""Every model's scores at one horizon, and the comparisons between them."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from dualcast.evaluate import scores
from dualcast.evaluate.inference import compare
from dualcast.evaluate.windows import Windows
from dualcast.grammar import DECILES

BANDS = {"20": (3, 5), "40": (2, 6), "60": (1, 7), "80": (0, 8)}
"""The deciles that bound each central band."""
FEWEST_RANKED = 5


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
        median = forecast[..., scores.MEDIAN]
        losses["mape"][name] = scores.mape(actual, median)
        losses["pinball"][name] = scores.pinball(actual, forecast)
        predicted = scores.forecast_return(last, median)
        cards[name] = {
            **{score: float(by_model[name].mean()) for score, by_model in losses.items()},
            "coverage": {
                band: float(scores.coverage(actual, forecast[..., low], forecast[..., high]).mean())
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
    hits, base = scores.direction_hits(predicted, realised), scores.base_rate_hits(realised)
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
    correlations = scores.rank_ic(predicted, realised, dates)[wide]
    return {"dates": int(wide.sum()), **asdict(compare(correlations, days[wide], overlap))}
