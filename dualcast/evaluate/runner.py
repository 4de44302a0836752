"""Asking one model for every window's forecast, and showing it nothing from after the origin."""

import hashlib
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from tqdm import tqdm

from dualcast import __version__
from dualcast.data import NewsIndex, known_news, schedule_of
from dualcast.data.schedule import moments_of
from dualcast.errors import InputError
from dualcast.evaluate.store import Store
from dualcast.evaluate.windows import Windows
from dualcast.forecaster import Forecaster, History
from dualcast.grammar import DECILES

BATCH = 64

log = logging.getLogger("dualcast")


@dataclass(frozen=True)
class Run:
    quantiles: np.ndarray
    """Price deciles, [window, step, quantile]."""
    seconds: float
    """Wall-clock time per window: the median over batches, which leaves out warming up."""


def news_at_origins(windows: Windows, news: NewsIndex, calendar: str | None) -> list[pd.DataFrame]:
    """The items known at each window's origin."""
    market = windows.market
    if not market.dated:
        raise InputError("news can be matched only to prices that have dates")
    known = []
    for number, position in zip(windows.series, windows.position, strict=True):
        series = market.series[number]
        seen = market.stamps[series.bars[: position + 1]]
        moment = moments_of(seen[-1:], schedule_of(seen, calendar, series.item_id))[0]
        known.append(known_news(news, series.item_id, moment))
    if all(items.empty for items in known):
        log.warning("no news is used: none of it matches a series and precedes an origin")
    return known


@dataclass(frozen=True)
class Runner:
    windows: Windows
    store: Store
    news: list[pd.DataFrame] | None

    def run(self, name: str, model: Forecaster) -> Run:
        """Forecast every window, reusing stored batches.

        A model with no fingerprint may have been edited since they were stored, so its first batch is
        forecast again, and the rest are reused only if that one comes out the same.
        """
        windows = self.windows
        fingerprint = getattr(model, "fingerprint", None)
        identity = repr((__version__, name, type(model).__qualname__, fingerprint, windows.horizon))
        quantiles = np.empty((len(windows), windows.horizon, len(DECILES)))
        times, reused = [], 0
        with tqdm(total=len(windows), desc=name, unit="window", leave=False, disable=None) as progress:
            for rows in self._batches():
                histories = [self._history(row, model.context) for row in rows]
                key = _digest(identity, histories)
                stored = self.store.get(key)
                if stored is not None and (fingerprint is not None or rows[0] > 0):
                    forecast, seconds = stored
                    reused += len(rows)
                else:
                    forecast, seconds = _predict(name, model, histories, windows.horizon)
                    unchanged = stored is not None and np.array_equal(stored[0], forecast.ravel())
                    if fingerprint is None and rows[0] == 0 and not unchanged:
                        self.store.forget(name)
                    self.store.put(key, name, forecast, seconds)
                quantiles[rows] = forecast.reshape(len(rows), windows.horizon, -1)
                times.append(seconds / len(rows))
                progress.update(len(rows))
        log.info(
            "%s: %d forecasts%s", name, len(windows), f", {reused} from an earlier run" if reused else ""
        )
        return Run(quantiles, float(np.median(times)))

    def _batches(self) -> Iterator[np.ndarray]:
        """One origin at a time, oldest first: a later origin's history is an earlier one's future."""
        starts = np.flatnonzero(np.diff(self.windows.origin)) + 1
        for rows in np.split(np.arange(len(self.windows)), starts):
            yield from np.array_split(rows, -(-len(rows) // BATCH))

    def _history(self, row: int, context: int) -> History:
        """Copies, since a view would lead back to the whole series."""
        market = self.windows.market
        series = market.series[self.windows.series[row]]
        stop = self.windows.position[row] + 1
        seen = slice(max(stop - context, 0), stop)
        stamps = market.stamps.take(series.bars[seen])
        news = None if self.news is None else self.news[row].copy()
        return History(series.item_id, series.close[seen].copy(), stamps, news)


def _predict(
    name: str, model: Forecaster, histories: list[History], horizon: int
) -> tuple[np.ndarray, float]:
    expected = (len(histories), horizon, len(DECILES))
    began = time.perf_counter()
    answer = model.predict(list(histories), horizon, DECILES)
    seconds = time.perf_counter() - began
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
    return np.sort(forecast, axis=-1), seconds


def _digest(identity: str, histories: Sequence[History]) -> str:
    digest = hashlib.sha256(identity.encode())
    for history in histories:
        digest.update(repr((history.item_id, history.timestamps.dtype, history.news is None)).encode())
        digest.update(history.close.tobytes() + history.timestamps.astype("int64").to_numpy().tobytes())
        if history.news is not None:
            digest.update(pd.util.hash_pandas_object(history.news, index=False).to_numpy().tobytes())
    return digest.hexdigest()
