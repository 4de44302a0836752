"""The protocol that every forecaster meets: DualCast, the baselines, the peers and your own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd


@dataclass(frozen=True)
class History:
    """All that a forecaster may see of one series. The last bar is the origin."""

    item_id: str
    close: np.ndarray
    """Positive float64 prices, oldest first."""
    timestamps: pd.Index
    news: pd.DataFrame | None = None
    """The items known at the origin, where news was given."""


@dataclass(frozen=True)
class Provenance:
    """The data that a trained model has seen. Dates are ISO days, inclusive."""

    train_start: str
    train_end: str
    validation_end: str
    series: tuple[str, ...]


class Forecaster(Protocol):
    """A trained model may also have a `provenance` attribute, which backtests respect."""

    @property
    def name(self) -> str: ...

    @property
    def context(self) -> int:
        """The most prices that it reads."""

    def predict(self, histories: Sequence[History], horizon: int, quantiles: Sequence[float]) -> np.ndarray:
        """Price quantiles, [series, step, quantile]."""
