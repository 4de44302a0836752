"""DualCast: a checkpoint on its backbone, from prices to a forecast."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from tqdm import tqdm

from dualcast.configured import Configured
from dualcast.data import as_prices, histories_at, no_news
from dualcast.decode.runners import make_runner
from dualcast.decode.sampler import Sampler, positions_for
from dualcast.decode.trajectories import Decoder
from dualcast.errors import CheckpointError, InputError
from dualcast.forecaster import History, Provenance, check_levels
from dualcast.grammar import DECILES, PATCH, PRECISIONS
from dualcast.model.backbone import Backbone, bits_of, load_backbone, pick_device, start_embedding
from dualcast.model.checkpoint import Checkpoint, save_model
from dualcast.ops.decoder_int8 import gains_from_int8
from dualcast.outlook import Outlook, Request, outlooks
from dualcast.results.forecast import Forecast
from dualcast.results.revision import Revision
from dualcast.slow.prompt import Chat
from dualcast.slow.reviser import SlowPath, slow_positions

logger = logging.getLogger("dualcast")
_EDGES_AND_MEDIAN = 0.1, 0.9, 0.5


class DualCast:
    """One instance may be called from several threads."""

    def __init__(self, checkpoint: Checkpoint, backbone: Backbone, *, int8: bool = False) -> None:
        self.checkpoint, self.backbone = checkpoint, backbone
        config, start = checkpoint.config, start_embedding(backbone)
        if len(start) != checkpoint.vocabulary.width:
            raise CheckpointError(
                f"{config.name} was trained on a backbone of width {checkpoint.vocabulary.width}, and "
                f"{config.backbone} has width {len(start)}"
            )
        self.precision = "int8" if int8 else f"{bits}bit" if (bits := bits_of(backbone)) else "full"
        runner = make_runner(backbone, max(positions_for(config.sampling), slow_positions(config.slow)), int8)
        decoder = Decoder(runner, checkpoint.vocabulary.to(start.device), start)
        self.sampler = Sampler(checkpoint.tokenizer.cpu(), decoder, config.sampling)
        self.slow = SlowPath(checkpoint, backbone, self.sampler)

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str] | None = None,
        *,
        device: str | torch.device | None = None,
        precision: str = "auto",
        backbone: str | os.PathLike[str] | None = None,
    ) -> Self:
        """Load a folder, a Hub id, or by default the bundled dualcast-mini.

        `precision` is that of the backbone: "full" (float32 on a CPU, bfloat16 on a GPU), "int8" (CPU only),
        "4bit" or "8bit" (bitsandbytes), or "auto". That is the bits that the model was trained with, or else
        int8 where the processor gains from it and the model passed its int8 check.
        `backbone` is another folder or Hub id that holds the same weights as the one the model names.
        """
        _check_choice("precision", precision, *PRECISIONS)
        checkpoint = Checkpoint.load(source)
        if backbone is not None:
            checkpoint = replace(checkpoint, config=checkpoint.config.on(backbone))
        return cls.from_checkpoint(checkpoint, pick_device(device), precision)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, device: torch.device, precision: str = "auto") -> Self:
        config = checkpoint.config
        bits = {"auto": config.bits, "4bit": 4, "8bit": 8}.get(precision)
        int8 = config.int8 and gains_from_int8(device) if precision == "auto" else precision == "int8"
        dtype = "auto" if int8 else torch.bfloat16 if device.type == "cuda" else torch.float32
        backbone = load_backbone(replace(config, bits=bits), device, dtype)
        if config.adapters:
            Chat.fetch(config)
        return cls(checkpoint, backbone, int8=int8)

    def save_pretrained(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write the trained parts to a new or empty folder, or with `overwrite` to any folder."""
        save_model(folder, "DualCast", self.checkpoint.write, overwrite)

    @property
    def name(self) -> str:
        return self.checkpoint.config.name

    @property
    def context(self) -> int:
        """The most prices that a forecast reads."""
        return self.checkpoint.config.sampling.context_patches * PATCH + 1

    @property
    def provenance(self) -> Provenance | None:
        return self.checkpoint.config.provenance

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
        mode: str = "auto",
        decode: str = "sample",
        quantiles: Sequence[float] = DECILES,
        seed: int = 0,
        calendar: str | None = None,
        progress: bool = True,
    ) -> Forecast:
        """Forecast each series `horizon` bars past `origin`, which is by default its newest bar.

        `prices` is a path, a Series, a long or wide DataFrame, or an array. A series that cannot be forecast
        is named in the result's `failures`; if none can, that is an error. A run of more than two seconds
        shows a progress bar. The mode "auto" revises the series that have recent `news`, "slow" every series,
        and "fast" none.
        """
        levels = np.unique(check_levels(horizon, quantiles))
        request = self._request(mode, decode, seed)._replace(horizon=horizon)
        histories, failures, notes = histories_at(
            as_prices(prices), origin, self.context, news=news, calendar=calendar
        )
        for note in notes:
            logger.warning("%s", note)
        if not histories:
            item_id, reason = next(iter(failures.items()))
            others = f" (nor can the other {len(failures) - 1:,} series)" if len(failures) > 1 else ""
            raise InputError(f"cannot forecast {item_id}: {reason}{others}")
        if news is not None and mode == "auto":
            self._note_unused_news(histories)

        count, wanted = len(histories), np.array([*levels, *_EDGES_AND_MEDIAN])
        tables, rise = np.empty((count, horizon, len(wanted))), np.empty(count)
        made = outlooks(self.sampler, self.slow, histories, request)
        shown = tqdm(
            made, "forecast", count, False, unit="series", delay=2, disable=not progress or count < 2
        )
        kept, revisions = [], {}
        for at, outlook in enumerate(shown):
            tables[at], rise[at] = outlook.summarise(wanted)
            kept.append(outlook)
            if outlook.revised is not None:
                revisions[histories[at].item_id] = _revision(histories[at], outlook, tables[at, :, -1])

        def make_paths() -> np.ndarray:
            paths = np.empty((count, len(kept[0].sample.tokens), horizon))
            for own, outlook in zip(paths, kept, strict=True):
                own[:] = outlook.sample.prices(outlook.log_returns().T)
            return paths

        return Forecast(
            histories=histories,
            levels=levels.tolist(),
            quantiles=tables[..., :-3],
            median=tables[..., -1],
            rise=None if request.greedy else rise,
            band=None if request.greedy else tables[:, -1, -3:-1],
            make_paths=make_paths,
            failures=failures,
            calendar=calendar,
            revisions=revisions,
        )

    def predict(self, histories: Sequence[History], horizon: int, quantiles: Sequence[float]) -> np.ndarray:
        """Price quantiles [series, step, quantile] with the default settings, as a Forecaster."""
        return self.forecaster().predict(histories, horizon, quantiles)

    def forecaster(
        self,
        mode: str = "auto",
        decode: str = "sample",
        seed: int = 0,
        name: str | None = None,
        adapter: str | None = None,
    ) -> Configured:
        """This model with other settings, for a backtest. `adapter="sft"` revises as it did before GRPO."""
        name = name or self.name + "-greedy" * (decode == "greedy")
        return Configured(self, name, self._request(mode, decode, seed, adapter))

    def _request(self, mode: str, decode: str, seed: int, adapter: str | None = None) -> Request:
        _check_choice("mode", mode, "auto", "fast", "slow")
        _check_choice("decode", decode, "sample", "greedy")
        if not (isinstance(seed, Integral) and seed >= 0):
            raise InputError(f"seed must be a whole number from 0 up; got {seed!r}")
        stages = self.checkpoint.config.adapters
        if not stages and (mode == "slow" or adapter):
            raise InputError(
                f"{self.name} has no slow path; use the mode auto or fast, or train it with news"
            )
        if adapter:
            _check_choice("adapter", adapter, *stages)
        return Request(1, mode, decode == "greedy", seed, adapter or next(reversed(stages), None))

    def _note_unused_news(self, histories: Sequence[History]) -> None:
        known = sum(len(history.news) for history in histories if history.news is not None)
        if not self.checkpoint.adapters:
            logger.warning("%s reads prices only, so the %d known news items are not used", self.name, known)
        elif all(self.slow.recent(history) is None for history in histories):
            logger.warning(
                "no series is revised: none has news from the %d bars up to its origin",
                self.slow.config.recent_bars,
            )


def _revision(history: History, outlook: Outlook, final: np.ndarray) -> Revision:
    revised, sample = outlook.revised, outlook.sample
    assert revised is not None
    fast = replace(outlook, revised=None).summarise(np.array([0.5]))[0][:, 0]
    widening = float(revised.move.widening(outlook.horizon)[-1, 0]) if len(sample.tokens) > 1 else 1.0
    items = no_news() if revised.items is None else revised.items
    raw = sample.prices(revised.raw)
    return Revision(history.item_id, sample.last_close, fast, raw, final, widening, revised.rationale, items)


def _check_choice(name: str, value: str, *choices: str) -> None:
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}; got {value!r}")
