"""DualCast: a checkpoint on its backbone. The fast path forecasts, and the slow path may revise that."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from dualcast.config import ModelConfig
from dualcast.data import no_news, rhythm
from dualcast.decode.sampler import Paths, Sample, Sampler
from dualcast.display import progress_bar
from dualcast.errors import CheckpointError, InputError
from dualcast.forecaster import DELAYED, REMOVED, SHUFFLED, History, check_levels, paths_for
from dualcast.grammar import DECILES, MAX_PATHS, PATCH, REVISED_STEPS
from dualcast.model.adapter import Move
from dualcast.model.checkpoint import Checkpoint
from dualcast.model.weights import Frozen
from dualcast.ops.decoder_int8 import gains_from_int8
from dualcast.pipeline.base import Configured, Outcome, Pipeline, Request, check_choice
from dualcast.results.joint import prices_from
from dualcast.results.revision import Revision
from dualcast.slow.prompt import Chat
from dualcast.slow.reviser import Outset, Revised, SlowPath, recent_items

_METHOD = 2
"""Raise it when one checkpoint and seed come to give other forecasts, so that stored ones are made again."""
_SPELLED_AT_ONCE = 2**18
_MOST_PATH_STEPS = 2**32
"""Their tokens take 2 GB."""
_MEDIAN = len(DECILES) // 2


class Start(NamedTuple):
    """The fast forecast of some series that are about to be revised."""

    forecast: Sample
    """Its levels are the deciles, and then those asked for."""
    outsets: list[Outset]


class DualCast(Pipeline):
    kind = "DualCast"
    independent = True
    checkpoint: Checkpoint
    config: ModelConfig

    def __init__(self, checkpoint: Checkpoint, backbone: Frozen, *, int8: bool = False) -> None:
        self.checkpoint, self.config, self.backbone = checkpoint, checkpoint.config, backbone
        config, start = checkpoint.config, backbone.start
        if len(start) != checkpoint.vocabulary.width:
            raise CheckpointError(
                f"{config.name} was trained on a backbone of width {checkpoint.vocabulary.width}, and "
                f"{config.backbone} has width {len(start)}"
            )
        self.precision = "int8" if int8 else f"{backbone.bits}bit" if backbone.bits else "full"
        self.sampler = Sampler(checkpoint, backbone, int8)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, device: torch.device, precision: str = "auto") -> Self:
        config = checkpoint.config
        bits = {"auto": config.bits, "4bit": 4, "8bit": 8}.get(precision)
        int8 = config.int8 and gains_from_int8(device) if precision == "auto" else precision == "int8"
        dtype = None if int8 else torch.bfloat16 if device.type == "cuda" else torch.float32
        backbone = Frozen.open(replace(config, bits=bits), device, dtype)
        if config.adapters:
            Chat.fetch(config)
        return cls(checkpoint, backbone, int8=int8)

    @classmethod
    def _load(
        cls, folder: Path, device: torch.device, precision: str, backbone: str | os.PathLike[str] | None
    ) -> Self:
        checkpoint = Checkpoint.load(folder)
        if backbone is not None:
            checkpoint = replace(checkpoint, config=checkpoint.config.on(backbone))
        return cls.from_checkpoint(checkpoint, device, precision)

    @cached_property
    def slow(self) -> SlowPath:
        """It is set up on first use."""
        return SlowPath(self.checkpoint, self.backbone, Chat.load(self.config), self.precision == "int8")

    @property
    def context(self) -> int:
        sampling = self.config.sampling
        return max(sampling.context_patches * PATCH + 1, rhythm.CONTEXT * sampling.rhythm)

    def context_on(self, stamps: np.ndarray, with_events: bool) -> int:
        """The prices that it reads of bars like these, which for daily ones is less than `context`."""
        sampling = self.config.sampling
        scale = rhythm.prices_read(stamps, with_events) * sampling.rhythm
        return max(sampling.context_patches * PATCH + 1, scale)

    @cached_property
    def identity(self) -> str:
        return f"{self.checkpoint.digest()} {self.sampler.decoder.runner.name} {self.precision} {_METHOD}"

    def run(
        self, histories: Sequence[History], horizon: int, levels: np.ndarray, request: Request, progress: bool
    ) -> Outcome:
        if not request.greedy:
            self._check_paths(request.paths or self.sampler.paths, levels, len(histories) * horizon)
        count, last = len(histories), np.array([history.close[-1] for history in histories], np.float64)
        quantiles, rise = np.empty((count, horizon, len(levels))), np.empty(count)
        paths, revisions = PricePaths([], {}, self.config.sampling.rhythm), {}
        wanted = np.array([self.wants_revision(history, request) for history in histories], bool)

        with progress_bar("forecast", count, "series", progress) as advance:
            for rows in _in_batches(np.flatnonzero(~wanted), self.sampler.batch(horizon)):
                past = self.sampler.read([histories[row] for row in rows], horizon)
                sample = (
                    self.sampler.greedy(past, horizon, levels)
                    if request.greedy
                    else self.sampler.sample(past, horizon, levels, request.seed, request.paths)
                )
                quantiles[rows], rise[rows] = prices_from(last[rows], sample.quantiles), sample.rise[:, -1]
                paths.parts.append((rows, sample.paths))
                advance(len(rows))

            for rows in _in_batches(np.flatnonzero(wanted), self.slow.series_at_once) if wanted.any() else ():
                own = [histories[row] for row in rows]
                fast, outsets = self.start(own, horizon, levels, request)
                replies = self.slow.revise(own, outsets, self._stage(request), horizon, request.greedy)
                paths.parts.append((rows, fast.paths))
                for at, (row, revised) in enumerate(zip(rows.tolist(), replies, strict=True)):
                    before = fast.quantiles[at, :horizon]
                    change = paths.changes[row] = Change.of(revised, before[:, _MEDIAN], request.greedy)
                    after = change.apply(before)
                    quantiles[row] = prices_from(last[row], after[:, len(DECILES) :])
                    returns = fast.paths.log_returns(horizon, slice(at, at + 1))[0].astype(np.float64)
                    rise[row] = np.mean(change.apply(returns)[-1] > 0)
                    revisions[own[at].item_id] = _revision(own[at], revised, change, after[:, _MEDIAN])
                advance(len(rows))

        notes = self._unused_news(histories) if request.mode == "auto" and not revisions else []
        return Outcome(quantiles, rise, paths, revisions, notes)

    def wants_revision(self, history: History, request: Request) -> bool:
        if not self.config.adapters or request.mode == "fast":
            return False
        return request.mode == "slow" or recent_items(history, self.config.slow) is not None

    def start(
        self, histories: Sequence[History], horizon: int, levels: np.ndarray, request: Request
    ) -> Start:
        """One fast forecast serves both the prompt and the result."""
        sampler, steps, levels = self.sampler, max(horizon, REVISED_STEPS), np.array([*DECILES, *levels])
        past = sampler.read(histories, steps)
        sample = sampler.sample(past, steps, levels, request.seed, request.paths)
        greedy = sampler.greedy(past, steps, levels) if request.greedy or self.config.slow.greedy else None
        return Start(greedy if greedy and request.greedy else sample, self.slow.outsets(past, sample, greedy))

    def _stage(self, request: Request) -> str:
        return request.adapter or self.config.adapters[-1]

    def _check(self, request: Request) -> None:
        if not self.config.adapters and (request.mode == "slow" or request.adapter):
            raise InputError(
                f"{self.name} has no slow path; use the mode auto or fast, or train it with news"
            )
        if request.adapter:
            check_choice("adapter", request.adapter, *self.config.adapters)

    def _check_paths(self, paths: int, levels: np.ndarray, steps: int) -> None:
        if (needed := paths_for(levels)) > paths:
            remedy = (
                f"ask for {needed:,} or more with --paths" if needed <= MAX_PATHS else "no number of them can"
            )
            level = levels[np.abs(levels - 0.5).argmax()]
            raise InputError(f"{paths:,} paths cannot resolve the level {level:g}; {remedy}")
        if paths > self.sampler.paths and paths * steps > _MOST_PATH_STEPS:
            raise InputError(
                f"series times steps times paths may be at most {_MOST_PATH_STEPS:,}; ask for fewer"
            )

    def _configured(self, name: str, request: Request) -> Configured:
        return Studied(self, name, request)

    def _unused_news(self, histories: Sequence[History]) -> list[str]:
        if all(own.held_news is None for own in histories):
            return []
        if not self.config.adapters:
            return [f"{self.name} reads prices only, so the news is not used"]
        bars = self.config.slow.recent_bars
        return [f"no series is revised: none has news from the {bars} bars up to its origin"]


class Change(NamedTuple):
    """What a revision does to a series' log returns since the origin."""

    move: Move
    median: np.ndarray
    """[step], of the fast path."""
    replacement: np.ndarray | None
    """A single greedy path gives way to its raw revision."""

    @classmethod
    def of(cls, revised: Revised, median: np.ndarray, greedy: bool) -> Self:
        return cls(revised.move, median.copy(), revised.raw if greedy else None)

    def apply(self, values: np.ndarray) -> np.ndarray:
        """To paths or quantiles [step, n] of the first steps."""
        if self.replacement is not None:
            return np.broadcast_to(self.replacement[: len(values), None], values.shape)
        return self.move.apply(values, self.median[: len(values), None])


@dataclass(frozen=True)
class PricePaths:
    """All that is needed to spell a forecast's paths."""

    parts: list[tuple[np.ndarray, Paths]]
    """Each batch's rows and paths."""
    changes: dict[int, Change]
    heeds_events: bool

    @property
    def persistence(self) -> np.ndarray:
        rows = np.concatenate([rows for rows, _ in self.parts])
        return np.concatenate([part.dynamics.start[:, 1] for _, part in self.parts])[rows.argsort()]

    def log_returns(self, steps: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for rows, part in self.parts:
            size = max(_SPELLED_AT_ONCE // (steps * part.tokens.shape[-1]), 1)
            for some in (slice(first, first + size) for first in range(0, len(rows), size)):
                returns = part.log_returns(steps, some)
                if self.changes:
                    returns = returns.astype(np.float64)
                    for own, row in zip(returns, rows[some].tolist(), strict=True):
                        own[:] = self.changes[row].apply(own) if row in self.changes else own
                yield rows[some], returns


@dataclass(frozen=True)
class Studied(Configured):
    """It also meets the Reviser protocol, if it `revises`."""

    model: DualCast
    independent = True

    def request_for(self, levels: np.ndarray) -> Request:
        """A Forecaster's caller cannot ask for more paths, so it gets those that its levels need."""
        needed = min(paths_for(levels), MAX_PATHS)
        enough = self.request.paths or self.request.greedy or needed <= self.model.sampler.paths
        return self.request if enough else replace(self.request, paths=needed)

    def context_on(self, stamps: np.ndarray, with_events: bool) -> int:
        return self.model.context_on(stamps, with_events)

    @property
    def lowest_level(self) -> float:
        return 1 / (self.request.paths or MAX_PATHS)

    @property
    def revises(self) -> bool:
        return self.request.mode != "fast" and bool(self.model.config.adapters) and not self.request.greedy

    @property
    def variants(self) -> list[str]:
        earlier = self.model._stage(self.request) != "sft"
        return ["fast", *["SFT"] * earlier, "slow", REMOVED, SHUFFLED, DELAYED]

    @property
    def weights(self) -> dict[str, dict[str, Any]]:
        return {stage: asdict(trained.blend) for stage, trained in self.model.checkpoint.adapters.items()}

    def study(
        self,
        histories: Sequence[History],
        controls: Mapping[str, Sequence[History]],
        horizon: int,
        quantiles: Sequence[float],
    ) -> dict[str, np.ndarray]:
        """Every variant starts from the same fast paths. With news removed, the slow path still runs."""
        model, levels = self.model, np.array([*check_levels(horizon, quantiles), 0.5])
        request = self.request_for(levels)
        wanted = np.array([model.wants_revision(history, request) for history in histories], bool)
        plain = [history for history, revised in zip(histories, wanted, strict=True) if not revised]
        results = {name: np.empty((len(histories), horizon, len(levels))) for name in self.variants}
        unrevised = model.run(plain, horizon, levels, replace(request, mode="fast"), False).quantiles
        for prices in results.values():
            prices[~wanted] = unrevised

        for rows in _in_batches(np.flatnonzero(wanted), model.slow.series_at_once):
            fast, outsets = model.start([histories[row] for row in rows], horizon, levels, request)
            last, before = np.array([histories[row].close[-1] for row in rows]), fast.quantiles[:, :horizon]
            results["fast"][rows] = prices_from(last, before[..., len(DECILES) :])
            for name in self.variants[1:]:
                seen = [controls.get(name, histories)[row] for row in rows]
                stage = "sft" if name == "SFT" else model._stage(request)
                for at, revised in enumerate(model.slow.revise(seen, outsets, stage, horizon, False)):
                    moved = revised.move.apply(before[at, :, len(DECILES) : -1], before[at, :, -1:])
                    results[name][rows[at]] = prices_from(last[at], np.column_stack([moved, revised.raw]))
        return results


def _in_batches(rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
    return (rows[first : first + size] for first in range(0, len(rows), size))


def _revision(history: History, revised: Revised, change: Change, final: np.ndarray) -> Revision:
    last = np.float64(history.close[-1])
    fast, raw, moved = (prices_from(np.asarray(last), path) for path in (change.median, revised.raw, final))
    widening = float(revised.move.widening(len(final))[-1, 0]) if change.replacement is None else 1.0
    items = no_news() if revised.items is None else revised.items
    return Revision(history.item_id, float(last), fast, raw, moved, widening, revised.rationale, items)
