"""TextMoE: FTS-Text-MoE as a forecaster, from prices and text to a forecast and its explanation."""

import hashlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from dualcast.data import as_prices, histories_at
from dualcast.display import terminal_text
from dualcast.errors import InputError
from dualcast.forecaster import History, Provenance, check_levels
from dualcast.grammar import DECILES
from dualcast.model.backbone import pick_device
from dualcast.model.checkpoint import save_model
from dualcast.moe.checkpoint import MoeCheckpoint
from dualcast.moe.outlook import ITEM_COLUMNS, Explanation, MoeOutlook, expert_use, item_effects
from dualcast.moe.rollout import MoeWindow
from dualcast.moe.text import Embedder, select_known
from dualcast.results.forecast import Forecast

logger = logging.getLogger("dualcast")


class _Reading(NamedTuple):
    windows: list[MoeWindow]
    items: list[pd.DataFrame | None]


class TextMoE:
    """One instance may be called from several threads."""

    def __init__(self, checkpoint: MoeCheckpoint) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.network.config
        self.embedder = Embedder(self.config.text, checkpoint.network.device)

    @classmethod
    def from_pretrained(
        cls, source: str | os.PathLike[str], *, device: str | torch.device | None = None
    ) -> Self:
        """Load a folder or a Hub id. The text encoder waits until there is new text to embed."""
        return cls(MoeCheckpoint.load(source, pick_device(device)))

    def save_pretrained(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the model to a new or empty folder, or with `overwrite` to any folder."""
        save_model(folder, "TextMoE", self.checkpoint.write, overwrite)

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def context(self) -> int:
        """The most prices that a forecast reads."""
        return self.config.context + 1

    @property
    def provenance(self) -> Provenance | None:
        return self.config.provenance

    @property
    def reads_news(self) -> bool:
        return self.config.reads_news

    @property
    def fingerprint(self) -> str:
        return self.forecaster().fingerprint

    def forecast(
        self,
        prices: Any,
        horizon: int = 32,
        *,
        news: Any = None,
        origin: Any = None,
        quantiles: Sequence[float] = DECILES,
        seed: int = 0,
        calendar: str | None = None,
        progress: bool = True,
    ) -> Forecast:
        """As `DualCast.forecast`. The seed matters only past 64 steps, where errors are joined at random."""
        levels = np.unique(check_levels(horizon, quantiles))
        _check_seed(seed)
        histories, failures = self._histories(prices, news, origin, calendar)
        if news is not None and not self.reads_news:
            logger.warning("%s was trained without text, so the news is not used", terminal_text(self.name))
        elif news is not None and not self._heeds_text(horizon):
            logger.info("text showed no gain in validation at this horizon, so it leaves the forecast alone")
        outlook = self._outlook(histories, horizon, seed, progress)
        table = outlook.quantiles(np.array([*levels, 0.1, 0.9, 0.5]))
        return Forecast(
            histories=histories,
            levels=levels.tolist(),
            quantiles=table[..., :-3],
            median=table[..., -1],
            rise=outlook.rise(),
            band=table[:, -1, -3:-1],
            make_paths=outlook.paths,
            failures=failures,
            calendar=calendar,
        )

    def predict(self, histories: Sequence[History], horizon: int, quantiles: Sequence[float]) -> np.ndarray:
        """Price quantiles [series, step, quantile] with the default seed, as a Forecaster."""
        return self.forecaster().predict(histories, horizon, quantiles)

    def forecaster(self, seed: int = 0, name: str | None = None) -> "Seeded":
        """This model with another seed or name, for a backtest."""
        _check_seed(seed)
        return Seeded(self, name or self.name, seed)

    def explain(
        self,
        prices: Any,
        horizon: int = 32,
        *,
        news: Any = None,
        origin: Any = None,
        calendar: str | None = None,
        progress: bool = True,
    ) -> Explanation:
        """What lies behind `forecast` with the same arguments. It costs a forecast for each kept item."""
        check_levels(horizon, DECILES)
        histories, _ = self._histories(prices, news, origin, calendar)
        network, weights = self.checkpoint.network, self.checkpoint.calibration.step_weights(horizon)
        reading = self._read(histories, self.reads_news, progress)
        effects, experts = [], []
        rows = zip(histories, *reading, strict=True)
        bar = tqdm(rows, "explain", len(histories), False, unit="series", delay=2, disable=not progress)
        for history, window, items in bar:
            experts.append(expert_use(network, window))
            experts[-1].insert(0, "item_id", history.item_id)
            if items is not None and len(items):
                table = item_effects(network, window, items, weights[1])
                effects.append(table.assign(item_id=history.item_id)[ITEM_COLUMNS])
        found = pd.concat(effects, ignore_index=True) if effects else pd.DataFrame(columns=ITEM_COLUMNS)
        return Explanation(horizon, found, pd.concat(experts, ignore_index=True))

    @cached_property
    def _digest(self) -> str:
        return self.checkpoint.digest()

    def _heeds_text(self, horizon: int) -> bool:
        return self.reads_news and bool(self.checkpoint.calibration.step_weights(horizon)[1].any())

    def _histories(
        self, prices: Any, news: Any, origin: Any, calendar: str | None
    ) -> tuple[list[History], dict[str, str]]:
        histories, failures, notes = histories_at(
            as_prices(prices), origin, self.context, news=news, calendar=calendar
        )
        for note in notes:
            logger.warning("%s", note)
        if not histories:
            item_id, reason = next(iter(failures.items()))
            others = f" (nor can the other {len(failures) - 1:,} series)" if len(failures) > 1 else ""
            raise InputError(f"cannot forecast {terminal_text(item_id)}: {reason}{others}")
        return histories, failures

    def _read(self, histories: Sequence[History], with_text: bool, progress: bool) -> _Reading:
        config = self.config
        kept = [
            select_known(history, config.context, config.text) if with_text else None for history in histories
        ]
        summaries: list[list[str]] = [[] if items is None else items["summary"].tolist() for items in kept]
        vectors = self.embedder([summary for own in summaries for summary in own], progress)
        shares = np.split(vectors, np.cumsum([len(own) for own in summaries])[:-1])
        windows = []
        for history, items, embeddings in zip(histories, kept, shares, strict=True):
            returns = np.diff(np.log(history.close[-self.context :]))
            bars = np.empty(0, np.intp) if items is None else items["bar"].to_numpy()
            windows.append(MoeWindow(returns, bars, embeddings))
        return _Reading(windows, kept)

    def _outlook(self, histories: Sequence[History], horizon: int, seed: int, progress: bool) -> MoeOutlook:
        windows = self._read(histories, self._heeds_text(horizon), progress).windows
        last = np.array([history.close[-1] for history in histories], np.float64)
        return MoeOutlook.of(self.checkpoint, windows, last, horizon, seed, progress)


@dataclass(frozen=True)
class Seeded:
    """A TextMoE with a fixed seed. It meets the Forecaster protocol."""

    model: TextMoE
    name: str
    seed: int

    @property
    def context(self) -> int:
        return self.model.context

    @property
    def provenance(self) -> Provenance | None:
        return self.model.provenance

    @property
    def reads_news(self) -> bool:
        return self.model.reads_news

    @property
    def fingerprint(self) -> str:
        """Changes with anything that changes the forecasts."""
        return hashlib.sha256(repr((self.model._digest, self.seed)).encode()).hexdigest()

    def predict(self, histories: Sequence[History], horizon: int, quantiles: Sequence[float]) -> np.ndarray:
        levels = check_levels(horizon, quantiles)
        return self.model._outlook(histories, horizon, self.seed, False).quantiles(levels)


def _check_seed(seed: int) -> None:
    if not (isinstance(seed, Integral) and seed >= 0):
        raise InputError(f"seed must be a whole number from 0 up; got {seed!r}")
