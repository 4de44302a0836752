"""The slow path's stages in turn, each ending with its weights fitted on validation."""

import copy
import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch

from dualcast.display import terminal_frame
from dualcast.errors import InputError
from dualcast.model.adapter import Adapter, Blend, with_lora
from dualcast.model.backbone import Backbone, twin
from dualcast.model.checkpoint import Checkpoint, Trained
from dualcast.ops.linear_int8 import in_int8
from dualcast.paper.policy import Scorer
from dualcast.pipeline.dualcast import DualCast
from dualcast.train.card import with_slow_path
from dualcast.train.job import Job
from dualcast.train.progress import batches
from dualcast.train.shrinkage import fit_blend
from dualcast.train.slow.examples import Example, ExampleBuilder
from dualcast.train.slow.grpo import grpo_stage, rewards, roll_out
from dualcast.train.slow.network import ReaderNetwork
from dualcast.train.slow.reader import ReaderRun
from dualcast.train.slow.sft import calibrate, sft_stage
from dualcast.train.slow.windows import NewsWindows, draw

logger = logging.getLogger("dualcast")
_CHECKED = 64
"""Validation windows in the checks made while training."""


class SlowRun:
    def __init__(self, job: Job, model: DualCast, windows: NewsWindows) -> None:
        self.job, self.model, self.windows = job, model, windows

    def train(self, stages: Sequence[str], earlier: Any, fitted: Any = None) -> Checkpoint:
        """The model with these stages' adapters. SFT starts from `earlier`, or if not run, is that.

        `fitted` holds the weights that `earlier` had.
        """
        job, checkpoint, reads = self.job, self.model.checkpoint, bool(self.model.config.slow.reader)
        run: Any = (ReaderRun if reads else WriterRun)(job, self.model, self.windows)
        torch.manual_seed(job.recipe.seed)
        sft = run.new() if earlier is None else ReaderNetwork.of(earlier) if reads else copy.deepcopy(earlier)
        if "sft" in stages:
            run.sft(sft.requires_grad_(True), earlier is None)
        adapters = {"sft": _as_saved(sft)}
        if "grpo" in stages:
            run.grpo(policy := copy.deepcopy(sft).requires_grad_(True), sft)
            adapters["grpo"] = _as_saved(policy)
        logger.info("fitting the revision's weights on %d validation windows", run.validated)
        trained, rows = {}, []
        for stage, adapter in adapters.items():
            trained[stage], row = run.finish(adapter, fitted) if reads else run.finish(adapter)
            rows.append({"stage": stage.upper(), **row})
        last = [*trained.values()][-1].blend
        tables = [pd.DataFrame(rows), *([run.weights_table(last)] if reads else [])]
        logger.info("%s", "\n".join(map(terminal_frame, tables)))
        weights = last.weights if reads else (last.drift_weight, last.volatility_weight)
        if checkpoint.config.slow.blend and not np.any(weights):
            logger.info("news brought no detectable gain in validation, so it will not move a forecast")
        card = with_slow_path(checkpoint, job.corpus, self.windows, run.validated, tables)
        config = replace(checkpoint.config, adapters=tuple(trained))
        return replace(checkpoint, config=config, adapters=trained, card=card)


class WriterRun:
    def __init__(self, job: Job, model: DualCast, windows: NewsWindows) -> None:
        self.job, self.windows, self.slow = job, windows, model.writer
        self.builder = ExampleBuilder(model, windows, job.recipe.seed, job.world)

    @property
    def validated(self) -> int:
        return len(self._validation)

    def new(self) -> Adapter:
        return Adapter.new(self.job.backbone, self.slow.config)

    def _examples(
        self, name: str, table: pd.DataFrame, count: int, key: int, cohort: int = 1
    ) -> list[Example]:
        recipe = self.job.recipe
        rows = draw(table, count, np.random.default_rng([recipe.seed, 8, key]), cohort)
        examples = self.builder.build(
            rows, self.job.state / name, recipe.sft if name.startswith("sft") else None
        )
        if len(examples) < len(rows):
            logger.info(
                "%s: dropped %d of %d rationales as degenerate", name, len(rows) - len(examples), len(rows)
            )
        if not examples:
            self.job.world.first(lambda: shutil.rmtree(self.job.state / name))
            raise InputError("every rationale is degenerate: raise sft.temperature and go on with --resume")
        return examples

    @cached_property
    def _validation(self) -> list[Example]:
        return self._examples("validation", self.windows.validation, self.job.recipe.news_windows, 0)

    @cached_property
    def _text_weight(self) -> torch.Tensor:
        weight = self.job.backbone.text_head.weight
        return weight if weight.is_cuda else weight.float()

    @cached_property
    def _body(self) -> Backbone:
        job, body = self.job, twin(self.job.backbone)
        return in_int8(body) if job.recipe.compute.int8 and job.int8 and body.dtype == torch.float32 else body

    def _scorer(self, adapter: Adapter, masked: bool) -> Scorer:
        body = self.job.prepared(with_lora(self._body, adapter.to(self.job.device)), masked=masked)
        return Scorer(self.slow.language, body, adapter, self._text_weight)

    def sft(self, adapter: Adapter, is_new: bool) -> None:
        job, recipe, config = self.job, self.job.recipe, self.job.recipe.sft
        assert config is not None
        count = min(config.examples, config.schedule.steps * config.schedule.batch)
        examples = self._examples("sft", self.windows.training, count, 1)
        held_out = self._examples(
            "sft-validation", self.windows.validation, min(_CHECKED, recipe.news_windows), 0
        )
        scorer = self._scorer(adapter, masked=False)
        if is_new:
            calibrate(scorer, examples, config.schedule.micro_batch)
        job.run(
            sft_stage(
                config, recipe.fast.loss_weights, scorer, examples, held_out, recipe.seed, job.accelerator
            )
        )

    def grpo(self, adapter: Adapter, sft: Adapter) -> None:
        job, config = self.job, self.job.recipe.grpo
        assert config is not None
        batch = config.schedule.batch
        examples = self._examples(
            "grpo", self.windows.training, min(config.prompts, config.schedule.steps * batch), 2, batch
        )
        scorers = self._scorer(adapter, masked=True), self._scorer(sft, masked=True)
        job.run(
            grpo_stage(
                config,
                self.slow,
                *scorers,
                examples,
                self._validation[:_CHECKED],
                job.recipe.seed,
                job.accelerator,
            )
        )

    def finish(self, adapter: Adapter) -> tuple[Trained[Adapter, Blend], dict[str, str]]:
        """An adapter with its fitted weights, and its row in the model card."""
        slow, world, examples = self.slow, self.job.world, self._validation
        writer = slow.writer(adapter)

        def signals(own: Sequence[Example]) -> list[tuple[float, ...]]:
            asked = batches("weighing", [example.question for example in own], slow.series_at_once)
            replies = [written for questions in asked for written in slow.answer(writer, questions)]
            return [slow.signal(e.question, w, e.scale) for e, w in zip(own, replies, strict=True)]

        columns = (np.stack([getattr(e, name) for e in examples]) for name in ("deciles", "future", "place"))
        blend, evidence, gain = fit_blend(np.array(world.map(signals, examples)), *columns)
        row = {
            "drift weight": f"{blend.drift_weight:.3f} ({evidence[0]:+.1f})",
            "volatility weight": f"{blend.volatility_weight:.3f} ({evidence[1]:+.1f})",
            "pinball saved": f"{gain:.2%}",
        }
        if config := self.job.recipe.grpo:
            groups = roll_out(writer, examples, 1, [self.job.recipe.seed, 7], world, "rewarding")
            row |= {
                name: f"{mean:+.3f}" for name, mean in rewards(slow, config, examples, groups).means().items()
            }
        return Trained(adapter, blend), row


def _as_saved(adapter: Any) -> Any:
    """Frozen and rounded, so that what is validated is what is written."""
    return adapter.requires_grad_(False).half().float()
