"""Simulated prices with headlines that foretell them, on which a model that reads must gain.

Each series is a Gaussian walk with one headline, published just before its history ends. The HORIZON
bars that follow rise or fall by one standard deviation of their return, double their volatility, or go on
as before, each for a quarter of the headlines.
"""

import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from dualcast.forecaster import History

HORIZON = 64
HISTORY = 257
EFFECTS = {"rise": (1.0, 1.0), "fall": (-1.0, 1.0), "volatility": (0.0, 2.0), "nothing": (0.0, 1.0)}
"""The mean of the horizon's return in standard deviations, and the factor on volatility."""
COHORT = 8
"""Series whose headlines share a day."""
TRAIN_END, VALIDATION_END = "2021-12-31", "2024-06-30"
_HEADLINE_DAYS = {
    "train": ("2012-01-01", "2021-09-01"),
    "validation": ("2022-01-10", "2024-03-01"),
    "test": ("2024-07-08", "2026-08-01"),
}
_SYLLABLES = ["Al", "Bor", "Cal", "Den", "Er", "Fal", "Gor", "Hal", "Kel", "Lan", "Mar", "Nor", "Tal", "Ver"]
_ENDINGS = ["ton", "ex", "ia", "on", "is", "co", "mont", "field"]


def wordings(split: str) -> dict[str, list[str]]:
    table = tomllib.loads(Path(__file__).with_name("planted_headlines.toml").read_text())[split]
    return {kind: [phrase.strip() for phrase in text.split("|")] for kind, text in table.items()}


def simulate(split: str, count: int, seed: int = 0, history: int = HISTORY) -> tuple[pd.DataFrame, ...]:
    """Prices, news, and each series' true kind and volatility."""
    random = np.random.default_rng([seed, list(_HEADLINE_DAYS).index(split)])
    phrases, days = wordings(split), pd.bdate_range("2010-01-01", "2026-12-31")
    cohorts = np.linspace(*days.searchsorted(_HEADLINE_DAYS[split]), -(-count // COHORT)).astype(int)
    origins = cohorts.repeat(COHORT)[:count]
    ids = np.array([f"{split}{number:05}" for number in range(count)])
    kinds = random.permutation(np.resize(list(EFFECTS), count))
    volatility = np.exp(random.uniform(np.log(0.008), np.log(0.025), count))

    returns = random.standard_normal((count, history + HORIZON))
    mean, factor = np.array([EFFECTS[kind] for kind in kinds]).T[..., None]
    returns[:, history:] = returns[:, history:] * factor + mean / HORIZON**0.5
    prices = {
        "item_id": ids.repeat(history + HORIZON),
        "timestamp": days[(origins[:, None] + np.arange(1 - history, HORIZON + 1)).ravel()],
        "close": 100 * np.exp((returns * volatility[:, None]).cumsum(1)).ravel(),
    }
    news = {
        "item_id": ids,
        "timestamp": days[origins].tz_localize("UTC") - pd.Timedelta(hours=1),
        "text": [
            f"{random.choice(_SYLLABLES)}{random.choice(_ENDINGS)} {random.choice(phrases[kind])}"
            for kind in kinds
        ],
    }
    return pd.DataFrame(prices), pd.DataFrame(news), pd.DataFrame({"kind": kinds, "sigma": volatility}, ids)


def write_sets(
    folder: Path, seed: int = 0, train: int = 2400, validation: int = 400, test: int = 400
) -> pd.DataFrame:
    """Write train/ (split at TRAIN_END) and test/, and return the truth about the test series."""
    splits = {"train": {"train": train, "validation": validation}, "test": {"test": test}}
    for name, counts in splits.items():
        prices, news, truth = map(pd.concat, zip(*(simulate(*c, seed) for c in counts.items()), strict=True))
        (folder / name).mkdir(parents=True, exist_ok=True)
        prices.to_parquet(folder / name / "prices.parquet", index=False)
        news.to_parquet(folder / name / "news.parquet", index=False)
    return truth


class Oracle:
    """The true distribution after each series' headline."""

    name = "oracle"
    context = 1

    def __init__(self, truth: pd.DataFrame) -> None:
        self.truth = truth

    def predict(self, histories: Sequence[History], horizon: int, quantiles: Sequence[float]) -> np.ndarray:
        truth = self.truth.loc[[history.item_id for history in histories]]
        mean, factor = np.array([EFFECTS[kind] for kind in truth["kind"]]).T[..., None, None]
        steps = np.arange(1, horizon + 1)[:, None]
        moves = mean * steps / HORIZON**0.5 + factor * steps**0.5 * ndtri(quantiles)
        last = np.array([history.close[-1] for history in histories])
        return last[:, None, None] * np.exp(truth["sigma"].to_numpy()[:, None, None] * moves)


def backtest_options(history: int = HISTORY) -> dict[str, Any]:
    """They give one window for each series, at its headline."""
    return {"horizons": [HORIZON], "min_history": history, "news_within": 1, "windows": 20_000}


def shares_of_oracle(scores: Mapping[str, Any], model: str) -> dict[str, float]:
    """The pinball loss that each variant of a model saves over its fast path, as a share of the oracle's."""
    variants = scores["news"][model]["horizons"][str(HORIZON)]["variants"]
    fast, best = variants["fast"]["pinball"], scores["horizons"][str(HORIZON)]["models"]["oracle"]["pinball"]
    return {name: (fast - card["pinball"]) / (fast - best) for name, card in variants.items()}
