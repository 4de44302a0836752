"""The result of a forecast."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from dualcast.data import future_notes, joined_future, stamp_text
from dualcast.display import terminal_table, terminal_text
from dualcast.errors import InputError
from dualcast.forecaster import History
from dualcast.results.joint import Joint, PathSource
from dualcast.results.revision import Revision
from dualcast.results.saving import check_output, write_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_REVISIONS = 5


@dataclass(frozen=True, eq=False, repr=False)
class Forecast:
    """Price forecasts for one or more series, as plain data. Arrays follow the order of `item_ids`."""

    histories: Sequence[History]
    levels: Sequence[float]
    quantiles: np.ndarray
    """[series, step, level]"""
    median: np.ndarray
    """[series, step]"""
    rise: np.ndarray | None
    """[series]: the chance that the last step is above the last close. None for a single path."""
    band: np.ndarray | None
    """[series, 2]: the 0.1 and 0.9 quantiles at the last step. None for a single path."""
    source: PathSource
    failures: dict[str, str] = field(default_factory=dict)
    """The series that could not be forecast, each with the reason."""
    revisions: dict[str, Revision] = field(default_factory=dict)
    """The series that took the slow path."""
    notes: list[str] = field(default_factory=list)
    """What was left out, mended or not used. Each is also logged."""
    seed: int = 0

    @property
    def item_ids(self) -> list[str]:
        return [history.item_id for history in self.histories]

    @property
    def horizon(self) -> int:
        return self.median.shape[1]

    @cached_property
    def paths(self) -> np.ndarray:
        """The price paths behind the quantiles, [series, path, step]. They are made on first use.

        Path i of every series is one scenario.
        """
        return self._joint.prices()

    @property
    def unaligned(self) -> dict[str, str]:
        """The series whose bars or origins keep them out of the others' scenarios, each with the reason."""
        return self._joint.strays()

    @cached_property
    def _joint(self) -> Joint:
        return Joint(self.histories, self.source, self.horizon, self.seed)

    @cached_property
    def _timestamps(self) -> pd.Index:
        for note in future_notes(self.histories, self.horizon):
            logging.getLogger("dualcast").info("%s", note)
        return joined_future(self.histories, self.horizon)

    def to_frame(self) -> pd.DataFrame:
        """A row for each series and step: item_id, timestamp, predictions (the median), and each quantile."""
        columns = {
            "item_id": pd.Index(self.item_ids).array.repeat(self.horizon),
            "timestamp": self._timestamps,
            "predictions": self.median.ravel(),
        }
        quantiles = {
            str(float(level)): self.quantiles[..., at].ravel() for at, level in enumerate(self.levels)
        }
        return pd.DataFrame(columns | quantiles)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `to_frame()` as CSV, Parquet or JSON, by the path's extension. JSON also holds revisions."""
        frame = self.to_frame()
        if self.revisions and check_output(path) == ".json":
            prices = np.full((2, *self.median.shape), np.nan)
            accounts = np.full(self.median.shape, None)
            for at, item_id in enumerate(self.item_ids):
                if revision := self.revisions.get(item_id):
                    prices[:, at], accounts[at, 0] = (revision.fast, revision.raw), revision.to_dict()
            frame = frame.assign(fast=prices[0].ravel(), raw=prices[1].ravel(), revision=accounts.ravel())
        write_table(frame, path)

    def summary(self, most: int = 40) -> str:
        """A line for each of the first `most` series, on where it may be at the last step."""
        shown = self.histories[:most]
        ends = stamp_text(self._timestamps[self.horizon - 1 :: self.horizon][:most])
        outlook = (
            ["path", "return"] if self.band is None else ["median", "return", "80% range", "chance of a rise"]
        )
        rows = [["series", "origin", "last close", f"step {self.horizon}", *outlook]]
        for at, history in enumerate(shown):
            close, median = history.close[-1], self.median[at, -1]
            row = [terminal_text(history.item_id, 30), stamp_text(history.timestamps[-1:])[0], _price(close)]
            row += [ends[at], _price(median, close), f"{median / close - 1:+.2%}"]
            if self.band is not None and self.rise is not None:
                row += [" to ".join(_price(edge, close) for edge in self.band[at]), f"{self.rise[at]:.0%}"]
            rows.append([cell or "" for cell in row])
        lines = terminal_table(rows)
        if len(self.histories) > most:
            lines.append(f"... and {len(self.histories) - most:,} more series")
        if self.failures:
            lines.append(f"{len(self.failures):,} series could not be forecast")
        revised = list(self.revisions.values())
        lines += [f"\n{revision}" for revision in revised[:_MOST_REVISIONS]]
        if len(revised) > _MOST_REVISIONS:
            lines.append(
                f"\n... and {len(revised) - _MOST_REVISIONS:,} more revisions, which JSON output holds"
            )
        return "\n".join(lines)

    def plot(
        self, path: str | os.PathLike[str] | None = None, *, item_ids: str | Sequence[str] | None = None
    ) -> Figure:
        """A fan chart for each of `item_ids` (by default the first nine series), saved if there is a path."""
        from dualcast.results.chart import MOST_PANELS, Fan, fan_chart, save_chart

        position = {item_id: at for at, item_id in enumerate(self.item_ids)}
        wanted = self.item_ids[:MOST_PANELS] if item_ids is None else item_ids
        wanted = [wanted] if isinstance(wanted, str) else wanted
        if not wanted or any(item_id not in position for item_id in wanted):
            raise InputError(f"cannot plot {wanted!r}: the forecast's series are in its `item_ids`")
        fans = []
        for at in map(position.__getitem__, wanted):
            future = self._timestamps[at * self.horizon : (at + 1) * self.horizon]
            quantiles = {} if self.band is None else dict(zip(self.levels, self.quantiles[at].T, strict=True))
            fans.append(
                Fan(
                    self.histories[at],
                    future,
                    self.median[at],
                    quantiles,
                    self.revisions.get(self.item_ids[at]),
                )
            )
        cut = item_ids is None and len(position) > len(fans)
        figure = fan_chart(fans, f"The first {len(fans)} of {len(position):,} series" if cut else None)
        if path is not None:
            save_chart(figure, path)
        return figure

    def __repr__(self) -> str:
        return self.summary(most=10)


def _price(value: float, like: float | None = None) -> str:
    """With the decimals that show five digits of `like`, and cents where it is in the hundreds."""
    size = int(np.floor(np.log10(value if like is None else like)))
    return f"{value:,.{max(4 - size, 0 if size > 4 else 2)}f}" if -5 < size < 12 else f"{value:.4e}"
