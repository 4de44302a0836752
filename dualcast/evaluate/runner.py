"""Asking one model for every window's forecast, and showing it nothing from after the origin."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from tqdm import tqdm

from dualcast.data import WindowBuilder
from dualcast.data import panel as columnar
from dualcast.distributed import ALONE, World
from dualcast.errors import InputError
from dualcast.evaluate.controls import CONTROLS, WindowNews
from dualcast.evaluate.models import SIMPLE, is_independent, prices_read, within_reach
from dualcast.evaluate.panel import LEVELS
from dualcast.evaluate.scores import STUDIED, Quantiles
from dualcast.evaluate.store import Answer, Store
from dualcast.evaluate.windows import Windows
from dualcast.forecaster import Forecaster, History, Reviser
from dualcast.grammar import DECILES

BATCH = 64
"""The most windows of one origin that are stored together. Changing it orphans the stored batches."""
CALL = 256
"""The most windows that an independent model is given at once. With news, which is slow, that is BATCH."""
_Inputs = dict[str | None, Sequence[History]]
"""A call's histories under each control; None is the real news."""

log = logging.getLogger("dualcast")


@dataclass(frozen=True)
class Run:
    quantiles: Quantiles
    seconds: float
    """Wall-clock time per window: the median over batches, which leaves out warming up."""


@dataclass(frozen=True)
class BacktestRunner:
    """Several processes take the calls in turn, and the first keeps the store."""

    windows: Windows
    store: Store | None
    news: WindowNews | None
    builder: WindowBuilder
    world: World = ALONE
    levels: Sequence[float] = LEVELS

    def run(self, name: str, model: Forecaster) -> Run:
        """The levels that a model cannot give, or that 0.1 did not store, are left as NaN."""
        horizon, control = self.windows.horizon, getattr(model, "control", None)
        asked = self._asked(model)

        def predict(inputs: _Inputs) -> np.ndarray:
            answer = model.predict(copy(inputs[control]), horizon, asked)
            return _checked(name, answer, inputs[control], horizon, len(asked))

        def spread(batch: np.ndarray) -> np.ndarray:
            given = batch.reshape(len(batch), horizon, -1)
            prices = np.full((len(batch), horizon, len(self.levels)), np.nan)
            prices[..., np.isin(self.levels, asked if given.shape[-1] == len(asked) else DECILES)] = given
            return prices

        prices, seconds = self._walk(name, model, [control], asked, predict, spread)
        quantiles = Quantiles(tuple(self.levels), prices)
        if not quantiles.has(asked):
            log.warning(
                "%s has only deciles, and so no scores for its tails: 0.1.0 saved its forecasts, "
                "which another --output would make again",
                name,
            )
        return Run(quantiles, seconds)

    def study(self, name: str, model: Reviser) -> dict[str, np.ndarray]:
        """Each variant's prices, [window, step, STUDIED + 1]. It asks as `run` does, for the same paths."""
        horizon, controls = self.windows.horizon, list(CONTROLS.values())
        asked = self._asked(model)
        kept = [*(asked.index(level) for level in STUDIED if level in asked), -1]

        def predict(inputs: _Inputs) -> np.ndarray:
            tables = model.study(inputs[None], {c: inputs[c] for c in controls}, horizon, asked)
            return np.stack([tables[variant][..., kept] for variant in model.variants], 1)

        title = f"{name}, with news and its controls"
        rows, _ = self._walk(title, model, [None, *controls], asked, predict, lambda batch: batch)
        tables = np.full((len(model.variants), len(rows), horizon, len(STUDIED) + 1), np.nan)
        given = rows.reshape(len(rows), len(model.variants), horizon, -1).swapaxes(0, 1)
        tables[..., [*np.isin(STUDIED, asked), True]] = given
        return dict(zip(model.variants, tables, strict=True))

    def _asked(self, model: Forecaster) -> tuple[float, ...]:
        return tuple(np.compress(within_reach(model, self.levels), self.levels).tolist())

    def _walk(
        self,
        name: str,
        model: Forecaster,
        controls: list[str | None],
        levels: Sequence[float],
        predict: Callable[[_Inputs], np.ndarray],
        unpack: Callable[[np.ndarray], np.ndarray],
    ) -> tuple[np.ndarray, float]:
        """Every window's results, which `unpack` makes from a batch's flat rows, and the seconds per window.

        A model with no fingerprint may have been edited since batches were stored, so its first batch is
        forecast again, and the rest are reused only if that one comes out the same.
        """
        windows, world = self.windows, self.world
        # The simple baselines take less time than a look in the store.
        store = None if name in SIMPLE else self.store
        batches = list(self._batches())
        context = prices_read(model, windows.market, self.builder.events is not None)

        @cache
        def shown(batch: int, control: str | None) -> Sequence[History]:
            return self._histories(batches[batch], context, control)

        def find(wanted: list[int]) -> list[tuple[str, Answer | None]]:
            if store is None:
                return [("", None)] * len(wanted)
            seen = ([history for c in controls for history in shown(batch, c)] for batch in wanted)
            return store.find(name, model, windows.horizon, levels, seen)

        def ask(call: list[int]) -> dict[int, Answer]:
            inputs = {c: _joined([shown(batch, c) for batch in call], model) for c in controls}
            ends, began = np.cumsum([len(batches[batch]) for batch in call]), time.perf_counter()
            parts = np.split(predict(inputs), ends[:-1])
            each = (time.perf_counter() - began) / ends[-1]
            return {at: Answer(part.ravel(), each * len(part)) for at, part in zip(call, parts, strict=True)}

        def unpacked(batch: int, answer: Answer) -> np.ndarray:
            return unpack(answer.values.reshape(len(batches[batch]), -1))

        def agree(old: Answer | None, new: Answer) -> bool:
            if old is None:
                return False
            before, now = unpacked(0, old), unpacked(0, new)
            return before.shape == now.shape and bool(((before == now) | np.isnan(before)).all())

        answers: dict[int, Answer] = {}
        reused, quiet = 0, None if world.leads else True
        with tqdm(None, name, len(windows), False, unit="window", disable=quiet) as bar:
            for calls in self._rounds(batches, model):
                wanted = [batch for call in calls for batch in call]
                keys, stored = (
                    dict(zip(wanted, part, strict=True))
                    for part in zip(*world.first(partial(find, wanted)), strict=True)
                )
                recheck = not answers and getattr(model, "fingerprint", None) is None
                missing = [[batch for batch in call if recheck or stored[batch] is None] for call in calls]
                replies = world.map(lambda own: list(map(ask, own)), list(filter(None, missing)))
                fresh = {batch: answer for reply in replies for batch, answer in reply.items()}
                shown.cache_clear()
                differs = recheck and not agree(stored[0], fresh[0])
                world.first(partial(_update, store, name, {keys[at]: fresh[at] for at in fresh}, differs))
                answers |= stored | fresh
                reused += sum(len(batches[batch]) for batch in wanted if batch not in fresh)
                bar.update(sum(len(batches[batch]) for batch in wanted))
        log.info(
            "%s: %d forecasts%s", name, len(windows), f", {reused} from an earlier run" if reused else ""
        )
        results = [unpacked(at, answers[at]) for at in range(len(batches))]
        times = [answers[at].seconds / len(rows) for at, rows in enumerate(batches)]
        return np.concatenate(results), float(np.median(times))

    def _batches(self) -> Iterator[np.ndarray]:
        """One origin at a time, oldest first: a later origin's history is an earlier one's future."""
        starts = np.flatnonzero(np.diff(self.windows.origin)) + 1
        for rows in np.split(np.arange(len(self.windows)), starts):
            yield from np.array_split(rows, -(-len(rows) // BATCH))

    def _rounds(self, batches: list[np.ndarray], model: Forecaster) -> Iterator[list[list[int]]]:
        """In each round, a call for each process: one batch, or for an independent model a run of them.

        The first batch goes alone, to warm the model up.
        """
        size, most = self.world.size, 0
        if is_independent(model):
            most = min(CALL if self.news is None else BATCH, -(-len(self.windows) // size))
        calls: list[list[int]] = []
        room = 0
        for batch, rows in enumerate(batches[1:], start=1):
            if len(rows) > room:
                calls.append([])
                room = most
            calls[-1].append(batch)
            room -= len(rows)
        yield [[0]]
        yield from (calls[at : at + size] for at in range(0, len(calls), size))

    def _histories(self, rows: np.ndarray, context: int, control: str | None) -> Sequence[History]:
        histories = self.windows.built(rows, context, self.builder).windows
        if self.news is None:
            return histories
        return [self.news.shown(own, row, control) for row, own in zip(rows, histories, strict=True)]


def _joined(parts: list[Sequence[History]], model: Forecaster) -> Sequence[History]:
    """Only dualcast's own models are given columns, in which later prices can be reached."""
    whole = [part for part in parts if isinstance(part, columnar.Windows)]
    if getattr(model, "takes_windows", False) and whole:
        return columnar.Windows.joined(whole)
    return [history for part in parts for history in part]


def _update(store: Store | None, name: str, answers: Mapping[str, Answer], afresh: bool) -> None:
    if store is not None:
        if afresh:
            store.forget(name)
        store.keep(name, answers)


def _checked(name: str, answer: Any, histories: Sequence[History], horizon: int, levels: int) -> np.ndarray:
    expected = (len(histories), horizon, levels)
    try:
        forecast = np.asarray(answer, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must return an array of prices: {error}") from error
    if forecast.shape != expected:
        raise InputError(f"{name} returned shape {forecast.shape}, not (series, step, quantile) = {expected}")
    if not (finite := np.isfinite(forecast).all(axis=(1, 2))).all():
        history = histories[int(finite.argmin())]
        raise InputError(
            f"{name} forecast NaN or infinity for {history.item_id!r} at {history.timestamps[-1]}"
        )
    return np.sort(forecast, axis=-1)
