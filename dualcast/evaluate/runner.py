"""Asking one model for every window's forecast, and showing it nothing from after the origin.

Finished forecasts are kept on disk, so that an interrupted backtest resumes.
"""

import hashlib
import logging
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

from dualcast import __version__
from dualcast.distributed import ALONE, Team
from dualcast.errors import InputError
from dualcast.evaluate.controls import CONTROLS, WindowNews
from dualcast.evaluate.windows import Windows
from dualcast.forecaster import Forecaster, History, Reviser
from dualcast.grammar import DECILES

BATCH = 64
_Inputs = dict[str | None, list[History]]
"""A batch's histories under each control; None is the real news."""

log = logging.getLogger("dualcast")


class Store:
    """Batches of forecasts, each under a hash of all that produced it. With no path it keeps nothing."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self._database = None
        if path is not None:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                self._database = sqlite3.connect(path, isolation_level=None)
            except (OSError, sqlite3.Error) as error:
                raise InputError(f"cannot write to the folder {path.parent}: {error}") from error
        self._execute("PRAGMA auto_vacuum = FULL")
        self._execute("CREATE TABLE IF NOT EXISTS batches (key PRIMARY KEY, model, seconds, forecast)")

    def get_all(self, keys: Iterable[str]) -> list[Any]:
        """For each batch, its forecasts, flattened, and the seconds that they took; or None."""
        found = (self._execute("SELECT forecast, seconds FROM batches WHERE key = ?", key) for key in keys)
        return [(np.frombuffer(rows[0][0], "<f8"), rows[0][1]) if rows else None for rows in found]

    def put_all(self, model: str, batches: Mapping[str, tuple[np.ndarray, float]]) -> None:
        for key, (forecast, seconds) in batches.items():
            values = forecast.astype("<f8").tobytes()
            self._execute("REPLACE INTO batches VALUES (?, ?, ?, ?)", key, model, seconds, values)

    def forget(self, *models: str) -> None:
        for model in models:
            self._execute("DELETE FROM batches WHERE model = ?", model)

    def close(self) -> None:
        if self._database is not None:
            self._database.close()

    def _execute(self, statement: str, *values: Any) -> list[Any]:
        if self._database is None:
            return []
        try:
            return self._database.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise InputError(f"cannot use {self.path} ({error}): delete it to start afresh") from error


@dataclass(frozen=True)
class Run:
    quantiles: np.ndarray
    """Price deciles, [window, step, quantile]."""
    seconds: float
    """Wall-clock time per window: the median over batches, which leaves out warming up."""


@dataclass(frozen=True)
class Examiner:
    """In a team, the processes take the batches in turn, and the first keeps the store."""

    windows: Windows
    store: Store
    news: WindowNews | None
    team: Team = ALONE

    def run(self, name: str, model: Forecaster) -> Run:
        horizon, control = self.windows.horizon, getattr(model, "control", None)

        def predict(inputs: _Inputs) -> np.ndarray:
            return _checked(
                name, model.predict(list(inputs[control]), horizon, DECILES), inputs[control], horizon
            )

        rows, seconds = self._walk(name, model, [control], predict)
        return Run(rows.reshape(len(rows), horizon, -1), seconds)

    def study(self, name: str, model: Reviser) -> dict[str, np.ndarray]:
        """Each variant's prices, [window, step, quantile + 1]."""
        horizon, controls = self.windows.horizon, list(CONTROLS.values())

        def predict(inputs: _Inputs) -> np.ndarray:
            tables = model.study(inputs[None], {c: inputs[c] for c in controls}, horizon, DECILES)
            return np.stack([tables[variant] for variant in model.variants], 1)

        rows, _ = self._walk(f"{name}, with and without news", model, [None, *controls], predict)
        tables = rows.reshape(len(rows), len(model.variants), horizon, -1).swapaxes(0, 1)
        return dict(zip(model.variants, tables, strict=True))

    def _walk(
        self,
        name: str,
        model: Forecaster,
        controls: list[str | None],
        predict: Callable[[_Inputs], np.ndarray],
    ) -> tuple[np.ndarray, float]:
        """A flat row of results for every window, reusing stored batches, and the seconds per window.

        A model with no fingerprint may have been edited since they were stored, so its first batch is
        forecast again, and the rest are reused only if that one comes out the same.
        """
        windows, team = self.windows, self.team
        fingerprint = getattr(model, "fingerprint", None)
        identity = repr((__version__, name, type(model).__qualname__, fingerprint, windows.horizon))

        def work(inputs: _Inputs) -> tuple[np.ndarray, float]:
            began = time.perf_counter()
            return predict(inputs).ravel(), time.perf_counter() - began

        first, *later = self._batches()
        rounds = [[first], *(later[at : at + team.size] for at in range(0, len(later), team.size))]
        results, times, reused = [], [], 0
        with tqdm(
            None, name, len(windows), False, unit="window", disable=None if team.leads else True
        ) as bar:
            for batches in rounds:
                inputs = [
                    {c: [self._history(row, model.context, c) for row in rows] for c in controls}
                    for rows in batches
                ]
                keys = [_digest(identity, chain.from_iterable(own.values())) for own in inputs]
                stored = team.first(partial(self.store.get_all, keys))
                recheck = fingerprint is None and batches[0] is first
                wanted = [at for at, found in enumerate(stored) if found is None or recheck]
                fresh = dict(
                    zip(
                        wanted,
                        team.map(lambda own: list(map(work, own)), [inputs[at] for at in wanted]),
                        strict=True,
                    )
                )
                if recheck and not (stored[0] and np.array_equal(stored[0][0], fresh[0][0])):
                    self.store.forget(name)
                team.first(
                    partial(self.store.put_all, name, {keys[at]: result for at, result in fresh.items()})
                )
                for at, rows in enumerate(batches):
                    values, seconds = fresh.get(at) or stored[at]
                    results.append(values.reshape(len(rows), -1))
                    times.append(seconds / len(rows))
                    reused += len(rows) * (at not in fresh)
                    bar.update(len(rows))
        log.info(
            "%s: %d forecasts%s", name, len(windows), f", {reused} from an earlier run" if reused else ""
        )
        return np.concatenate(results), float(np.median(times))

    def _batches(self) -> Iterator[np.ndarray]:
        """One origin at a time, oldest first: a later origin's history is an earlier one's future."""
        starts = np.flatnonzero(np.diff(self.windows.origin)) + 1
        for rows in np.split(np.arange(len(self.windows)), starts):
            yield from np.array_split(rows, -(-len(rows) // BATCH))

    def _history(self, row: int, context: int, control: str | None) -> History:
        """Copies, since a view would lead back to the whole series."""
        market = self.windows.market
        series = market.series[self.windows.series[row]]
        stop = self.windows.position[row] + 1
        seen = slice(max(stop - context, 0), stop)
        stamps = market.stamps.take(series.bars[seen])
        news = () if self.news is None else (self.news.known(row, control), self.news.calendar)
        return History(series.item_id, series.close[seen].copy(), stamps, *news)


def _checked(name: str, answer: Any, histories: list[History], horizon: int) -> np.ndarray:
    expected = (len(histories), horizon, len(DECILES))
    try:
        forecast = np.asarray(answer, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must return an array of prices: {error}") from error
    if forecast.shape != expected:
        raise InputError(f"{name} returned shape {forecast.shape}, not (series, step, quantile) = {expected}")
    if not (finite := np.isfinite(forecast).all(axis=(1, 2))).all():
        history = histories[finite.argmin()]
        raise InputError(
            f"{name} forecast NaN or infinity for {history.item_id!r} at {history.timestamps[-1]}"
        )
    return np.sort(forecast, axis=-1)


def _digest(identity: str, histories: Iterable[History]) -> str:
    digest = hashlib.sha256(identity.encode())
    for history in histories:
        about = history.item_id, history.timestamps.dtype, history.news is None, history.calendar
        digest.update(repr(about).encode())
        digest.update(history.close.tobytes() + history.timestamps.astype("int64").to_numpy().tobytes())
        if history.news is not None:
            digest.update(pd.util.hash_pandas_object(history.news, index=False).to_numpy().tobytes())
    return digest.hexdigest()
