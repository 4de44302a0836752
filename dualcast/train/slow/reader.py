"""SFT and GRPO of a reader on stored states, and then its weights and its gate."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.sparse.linalg import lsqr
from torch import Tensor

from dualcast.errors import InputError
from dualcast.model.checkpoint import Trained
from dualcast.model.reader import BUCKETS, CASES, SPAN_ENDS, SPANS, Reader, RevisionWeights
from dualcast.pipeline.dualcast import DualCast
from dualcast.train.job import Job
from dualcast.train.loop import Stage
from dualcast.train.recipe import GrpoConfig, ScheduleConfig
from dualcast.train.shrinkage import fit_revision_weights, quantile_losses, span_losses
from dualcast.train.slow.grpo import Rewards, advantages_of, clipped_loss, earn, kl_estimate
from dualcast.train.slow.network import ReaderNetwork
from dualcast.train.slow.sft import picks
from dualcast.train.slow.stored import ReaderExamples, store
from dualcast.train.slow.windows import NewsWindows, draw

_EXPLORATION = 0.2
"""The standard deviation of a rollout's signal about the reader's own."""
_GENTLY = 0.1
"""On the learning rate of a reader that is trained further, which a few examples would overwrite."""
_MICROSECONDS_A_YEAR = 365.25 * 86_400e6
_GATE_DAMPING = 2.0
_CALIBRATION_ITEMS = 20_000


class ReaderRun:
    def __init__(self, job: Job, model: DualCast, windows: NewsWindows) -> None:
        self.job, self.model, self.windows, recipe = job, model, windows, job.recipe
        assert recipe.sft is not None
        self._validation = self._stored("validation", windows.validation, recipe.news_windows, 0)
        self._training = self._stored("sft", windows.training, recipe.sft.examples, 1)
        self._counts = recency(self._training, recipe.sft.half_life_years).to(job.device)

    @property
    def validated(self) -> int:
        return len(np.unique(self._validation.place, axis=0))

    def new(self) -> ReaderNetwork:
        states, reader = self._training.states, self.model.config.slow.reader
        assert reader is not None
        torch.manual_seed(self.job.recipe.seed)
        new = ReaderNetwork(states.shape[1], reader.hidden)
        new.calibrate(torch.from_numpy(states[:: -(-len(states) // _CALIBRATION_ITEMS)]).float())
        return new

    def sft(self, reader: ReaderNetwork, is_new: bool) -> None:
        """The loss is the pinball loss of the moved distribution, at its deciles and in its tails."""
        job, stored, config = self.job, self._training, self.job.recipe.sft
        assert config is not None
        schedule = self._within_passes(config.schedule)
        schedule = replace(schedule, learning_rate=schedule.learning_rate * (1 if is_new else _GENTLY))

        def losses(step: int) -> Iterator[Tensor]:
            batch = picks(len(stored), schedule.batch, step, job.recipe.seed)
            for rows in map(np.array, schedule.parts(batch, job.accelerator)):
                each = losses_of(stored, rows, stored.read(reader, rows).signals)
                yield (each * self._counts[rows]).sum() / len(batch)

        job.run(Stage("sft", schedule, reader.to(job.device), losses, lambda: self._gains(reader)))

    def grpo(self, reader: ReaderNetwork, reference: ReaderNetwork) -> None:
        """A rollout is a signal drawn about the reader's. A batch is a run of neighbouring dates."""
        job, stored, config = self.job, self._training, self.job.recipe.grpo
        assert config is not None
        schedule, metrics = self._within_passes(config.schedule), dict[str, float]()
        reader.to(job.device), reference.to(job.device)

        def losses(step: int) -> Iterator[Tensor]:
            random = np.random.default_rng([job.recipe.seed, 6, step])
            rows = (random.integers(len(stored)) + np.arange(min(schedule.batch, len(stored)))) % len(stored)
            signals = stored.read(reader, rows).signals
            *arrays, earned = roll_out(stored, rows, signals.detach().cpu().numpy(), config, random)
            drawn, counted, credit = map(signals.new_tensor, (*arrays, advantages_of(earned, config)))
            with torch.no_grad():
                anchored = _nats(drawn, stored.read(reference, rows).signals, counted)
            nats = _nats(drawn, signals, counted)
            kl = kl_estimate(nats, anchored)
            metrics.update(earned.means(), kl=kl.mean().item())
            each = clipped_loss(nats, nats.detach(), credit, config.clip) + config.kl_weight * kl
            yield (each * self._counts[rows])[job.world.rank :: job.world.size].sum() / each.numel()

        job.run(Stage("grpo", schedule, reader, losses, lambda: self._gains(reader), metrics))

    def finish(
        self, reader: ReaderNetwork, earlier: RevisionWeights | None
    ) -> tuple[Trained[Reader, RevisionWeights], dict[str, str]]:
        """A reader with its weights and its gate, and its row in the model card."""
        held = self._validation
        signals = held.read_all(reader)[0]
        hours, shared = (float(held.hours.min()), float(held.hours.max())), self.windows.shared
        alike = earlier and all(map(earlier.covers, hours)) and earlier.shared == shared
        fitted = fit_revision_weights(
            signals, held.case, *held.standardised(), held.place, earlier if alike else None
        )
        fitted = replace(fitted, bar_hours=hours, shared=shared)
        reader.gate.copy_(torch.from_numpy(_fit_gate(self._training, reader, fitted)).half())
        saved = reader.saved()

        moves, (items, owners) = fitted.weighted(signals, held.case), held.items(np.arange(len(held)))
        expected, cases = np.full(len(held), -np.inf), held.case[owners]
        for case in np.flatnonzero(np.any(fitted.weights, (1, 2))).tolist():
            own = items[cases == case]
            np.maximum.at(
                expected, owners[cases == case], saved.expected_move(held.words[own], held.context[own], case)
            )
        routed = expected >= fitted.threshold

        fast, moved, gated = (
            self._next_bar(own) for own in (0 * moves, moves, moves * routed[:, None, None])
        )
        row = {
            "pinball saved": f"{1 - moved[0] / fast[0]:.2%}",
            "tail loss saved": f"{1 - moved[1] / fast[1]:.2%}",
            "routed": f"{routed.mean():.0%}",
            "tail loss saved, with the gate": f"{1 - gated[1] / fast[1]:.2%}",
        }
        if config := self.job.recipe.grpo:
            random = np.random.default_rng([self.job.recipe.seed, 7])
            earned = roll_out(held, np.arange(len(held)), signals, config, random)[2]
            row |= {name: f"{mean:+.4f}" for name, mean in earned.means().items() if "format" not in name}
        return Trained(saved, fitted), row

    def weights_table(self, fitted: RevisionWeights) -> pd.DataFrame:
        spans = [
            "next bar",
            *(f"bars {a + 1} to {b}" for a, b in pairwise(SPAN_ENDS)),
        ]
        counts = np.bincount(self._validation.case, minlength=len(CASES))
        rows = [
            [case, f"{count:,}", *(f"{shift:.2f}, {scale:.2f}" for shift, scale in weights)]
            for case, count, weights in zip(CASES, counts, fitted.weights, strict=True)
            if count
        ]
        return pd.DataFrame(rows, columns=["weights of shift and scale", "windows", *spans])

    def _stored(self, name: str, table: pd.DataFrame, count: int, key: int) -> ReaderExamples:
        job, seed = self.job, self.job.recipe.seed
        rows = draw(table, count, np.random.default_rng([seed, 8, key]))
        if (stored := store(self.model, self.windows, rows, job.state / name, seed, job.world)) is None:
            raise InputError("the news has no words in it, so there is nothing to learn from")
        return stored

    def _within_passes(self, schedule: ScheduleConfig) -> ScheduleConfig:
        assert self.job.recipe.sft is not None
        most = -(-self.job.recipe.sft.passes * len(self._training) // schedule.batch)
        return replace(schedule, steps=min(schedule.steps, most))

    def _next_bar(self, signals: np.ndarray) -> np.ndarray:
        """The pinball and tail losses of the next bar over the validation, in returns."""
        held = self._validation
        quantiles, returns = (torch.from_numpy(own[:, 0]) for own in held.standardised())
        losses = quantile_losses(torch.from_numpy(signals[:, 0]), quantiles, returns)
        return np.array([own.numpy() @ held.spreads[:, 0] for own in losses])

    def _gains(self, reader: ReaderNetwork) -> dict[str, float]:
        signals = self._validation.read_all(reader)[0]
        saved = 100 * (1 - self._next_bar(signals) / self._next_bar(0 * signals))
        return {"% of next bar's pinball saved": saved[0], "% of its tail loss saved": saved[1]}


def roll_out(
    stored: ReaderExamples,
    rows: np.ndarray,
    signals: np.ndarray,
    config: GrpoConfig,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray, Rewards]:
    """Signals [forecast, rollout, span, 2], which spans [forecast, span] count, and the rewards.

    A forecast's horizon is the end of one of the spans whose return is known.
    """
    last = random.integers(np.isfinite(stored.returns[rows]).sum(1))
    counted = np.arange(SPANS) <= last[:, None]
    drawn = signals[:, None] + _EXPLORATION * random.standard_normal((len(rows), config.group, SPANS, 2))
    fast, realised = (np.where(counted, own[rows], 0).sum(1) for own in (stored.medians, stored.returns))
    forecast = fast[:, None] + (drawn[..., 0] * (counted * stored.spreads[rows])[:, None]).sum(-1)
    moved, unmoved = (
        losses_of(stored, rows, torch.from_numpy(own)).numpy() for own in (drawn, 0 * drawn[:, :1])
    )
    score = ((unmoved - moved) * counted[:, None]).sum(-1) / (1 + last[:, None])
    outcome = fast, realised, stored.volatility[rows], np.array(SPAN_ENDS)[last]
    return drawn, counted, earn(config, forecast, *outcome, score, np.zeros_like(score))


def recency(stored: ReaderExamples, half_life_years: float | None) -> Tensor:
    """[forecast, 1]: how much each counts. The mean is 1."""
    years = (stored.place[:, 2].max() - stored.place[:, 2]) / _MICROSECONDS_A_YEAR
    counts = 0.5 ** (years / (half_life_years or np.inf))
    return torch.tensor(counts / counts.mean(), dtype=torch.float32)[:, None]


def losses_of(stored: ReaderExamples, rows: np.ndarray, signals: Tensor) -> Tensor:
    """Of signals [forecast, ..., span, 2], for each span. A return that is not known costs nothing."""
    quantiles, returns = map(signals.new_tensor, stored.standardised(rows))
    if signals.ndim > 3:
        quantiles, returns = quantiles[:, None], returns[:, None]
    return span_losses(signals, quantiles, returns.nan_to_num()) * returns.isfinite()


def _nats(drawn: Tensor, signals: Tensor, counted: Tensor) -> Tensor:
    """[forecast, rollout], up to a constant."""
    return ((drawn - signals[:, None]).square().sum(-1) * counted[:, None]).sum(-1) / (2 * _EXPLORATION**2)


def _fit_gate(stored: ReaderExamples, reader: ReaderNetwork, fitted: RevisionWeights) -> np.ndarray:
    """Ridge regression, on an item's words and context, of how far it would move its forecast by itself.

    It shrinks towards the gate that the reader has, which for a new one is zero.
    """
    items, owners = stored.items(np.arange(len(stored)))
    cases = stored.case[owners]
    sizes = np.sqrt(np.square(fitted.weighted(stored.read_all(reader)[1], cases)).sum((1, 2)))
    live = np.any(fitted.weights, (1, 2))[cases]
    start = reader.gate.double().cpu().numpy()
    if not live.any():
        return start
    words, real = stored.words[items[live]], stored.words[items[live]] > 0
    counts = real.sum(1)
    said = sparse.csr_array(
        (np.maximum(counts, 1).repeat(counts) ** -0.5, words[real], np.r_[0, counts.cumsum()]),
        (len(words), BUCKETS),
    )
    design = sparse.hstack([said, stored.context[items[live]], np.eye(len(CASES))[cases[live]]], "csr")
    return start + lsqr(design, sizes[live] - design @ start, _GATE_DAMPING, iter_lim=200)[0]
