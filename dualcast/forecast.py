"""The result of a forecast."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from dualcast.data import future_timestamps, write_table
from dualcast.forecaster import History


@dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """Price forecasts for one or more series."""

    histories: Sequence[History]
    levels: Sequence[float]
    quantiles: np.ndarray
    median: np.ndarray
    rise: np.ndarray | None
    band: np.ndarray | None
    make_paths: Callable[[], np.ndarray]
    failures: dict[str, str] = field(default_factory=dict)
    calendar: str | None = None

    @property
    def item_ids(self) -> list[str]:
        return [history.item_id for history in self.histories]

    @cached_property
    def paths(self) -> np.ndarray:
        return self.make_paths()

    def to_frame(self) -> pd.DataFrame:
        horizon = self.median.shape[1]
        stamps = [future_timestamps(history, horizon, self.calendar) for history in self.histories]
        columns = {str(level): self.quantiles[:, :, i].ravel() for i, level in enumerate(self.levels)}
        ids = np.repeat(self.item_ids, horizon)
        return pd.DataFrame(
            {
                "item_id": ids,
                "timestamp": stamps[0].append(stamps[1:]),
                "predictions": self.median.ravel(),
                **columns,
            }
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        write_table(self.to_frame(), path)
