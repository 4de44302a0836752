"""The slow path for a batch of series: from a fast sample and news to a reply, and what the reply implies."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from dualcast.config import SlowConfig
from dualcast.data import recent_news
from dualcast.decode.runners import text_projection
from dualcast.decode.sampler import Sample, Sampler, sorted_quantiles
from dualcast.forecaster import History
from dualcast.grammar import DECILES, PATCH, REVISED_PATCHES, REVISED_STEPS, TOKENS_PER_PATCH
from dualcast.model.adapter import Adapter
from dualcast.model.backbone import Backbone
from dualcast.model.checkpoint import Checkpoint
from dualcast.model.vocabulary import Vocabulary
from dualcast.slow.blend import Move
from dualcast.slow.policy import Language, Question
from dualcast.slow.prompt import Chat, Digest, Prompter
from dualcast.slow.regimes import Regimes
from dualcast.slow.writer import Writer, Written

_TEMPLATE_TOKENS = 512
"""Room for the chat template, the headings and the question, even in a tokenizer of single bytes."""


def slow_positions(config: SlowConfig) -> int:
    """Tokens in the longest prompt with its reply."""
    patches = config.history_patches + 2 * REVISED_PATCHES
    wording = len((config.system + config.question + config.bridge).encode())
    return (
        _TEMPLATE_TOKENS + wording + config.news_tokens + config.rationale_tokens + patches * TOKENS_PER_PATCH
    )


@dataclass(frozen=True)
class Outset:
    """The fast path's view of one series over REVISED_STEPS, in the units of the tokens."""

    history: np.ndarray
    """[patch, type]"""
    fast: np.ndarray
    """[patch, type]: the median path, with the volatility that the fast path expects."""
    anchor: torch.Tensor
    scale: float
    deciles: np.ndarray
    """[step, decile] of the log return, at the series' own scale."""


class Signal(NamedTuple):
    """How a reply's distributions differ from the fast path's."""

    drift: float
    """In the mean return, in units of `spread`."""
    volatility: float
    """In the mean log volatility."""
    spread: float
    """The fast path's standard deviation of the log return."""


class Reviser:
    def __init__(
        self, backbone: Backbone, chat: Chat, sampler: Sampler, vocabulary: Vocabulary, config: SlowConfig
    ) -> None:
        tokenizer = sampler.tokenizer
        self.backbone, self.sampler, self.config = backbone, sampler, config
        self.prompter = Prompter(chat, config, tokenizer.config.codes)
        self.language = Language(backbone, self.prompter, vocabulary, tokenizer.summary_codebook)
        self.regimes = Regimes(tokenizer)
        self._text_logits = text_projection(backbone, sampler.decoder.runner)

    def writer(self, adapter: Adapter | None) -> Writer:
        """It has its own runner, so the fast path never meets an adapter."""
        if adapter is not None:
            adapter.to(self.language.device)
        runner = self.sampler.decoder.runner.adapted(adapter)
        return Writer(
            self.language, self.regimes, runner, self._text_logits, adapter.tilt if adapter else None
        )

    def outsets(
        self,
        closes: Sequence[np.ndarray],
        seed: int,
        samples: Sequence[Sample] | None = None,
        greedy: bool = False,
    ) -> list[Outset]:
        """`samples` spares work where the caller has those of REVISED_PATCHES, with their shares."""
        drawn = samples or self.sampler.sample(closes, REVISED_STEPS, seed, shares=True)
        outsets = list(map(self._outset, closes, drawn))
        if greedy or self.config.greedy:
            paths = self.sampler.sample(closes, REVISED_STEPS, seed, greedy=True)
            return [
                replace(o, fast=path.tokens[0].astype(np.int64))
                for o, path in zip(outsets, paths, strict=True)
            ]
        return outsets

    def _outset(self, close: np.ndarray, sample: Sample) -> Outset:
        assert sample.shares is not None
        deciles = sorted_quantiles(
            np.sort(self.sampler.log_returns(sample, REVISED_STEPS)), np.array(DECILES)
        )
        median = deciles[:, len(DECILES) // 2]
        fast = self.sampler.tokenizer.encode(np.diff(median, prepend=0.0).reshape(-1, PATCH))
        for patch, log_volatility in enumerate(self.regimes.expect(sample.shares[:, 0])[1]):
            fast[patch, 0] = self.regimes.nearest(
                median[(patch + 1) * PATCH - 1], log_volatility, fast[:patch, 0]
            )
        anchor = torch.from_numpy(np.log(sample.shares.clip(1e-30))).half()
        return Outset(self.sampler.encode(close)[0], fast, anchor, sample.scale, sample.scale * deciles)

    def question(self, outset: Outset, news: Digest) -> Question:
        return Question(self.prompter.prompt(outset.history, outset.fast, news), outset.anchor)

    def answer(self, writer: Writer, questions: Sequence[Question], central: bool = True) -> list[Written]:
        size = writer.runner.series_at_once
        batches = (questions[first : first + size] for first in range(0, len(questions), size))
        return [written for batch in batches for written in writer.write(batch, central=central)]

    def signal(self, question: Question, written: Written, scale: float) -> Signal:
        before = question.anchor[:, 0].double().softmax(-1).numpy()
        returns, log_volatility = np.subtract(
            self.regimes.expect(written.regimes), self.regimes.expect(before)
        )
        spread = max(self.regimes.spread(before), 1e-12)
        return Signal(float(returns.sum() / spread), float(log_volatility.mean()), spread * scale)

    def raw_path(self, tokens: np.ndarray, scale: float, horizon: int) -> np.ndarray:
        """The log returns [step] since the origin that tokens spell. Past their end the price is held."""
        path = scale * self.sampler.tokenizer.decode(tokens).cumsum()
        return path[np.minimum(np.arange(horizon), REVISED_STEPS - 1)]


class Revised(NamedTuple):
    move: Move
    raw: np.ndarray
    """Log returns since the origin, [step]."""
    rationale: str
    items: pd.DataFrame | None


class SlowPath:
    """The text tokenizer and each adapter's runner are set up on first use."""

    def __init__(self, checkpoint: Checkpoint, backbone: Backbone, sampler: Sampler) -> None:
        self._checkpoint, self._backbone, self._sampler = checkpoint, backbone, sampler
        self.config = checkpoint.config.slow
        self._writers: dict[str, Writer] = {}

    @cached_property
    def reviser(self) -> Reviser:
        chat = Chat.load(self._checkpoint.config)
        return Reviser(self._backbone, chat, self._sampler, self._checkpoint.vocabulary, self.config)

    def recent(self, history: History) -> pd.DataFrame | None:
        items = recent_news(history, self.config.recent_bars)
        return None if items is None or items.empty else items

    def revise(
        self,
        histories: Sequence[History],
        outsets: Sequence[Outset],
        stage: str,
        horizon: int,
        greedy: bool = False,
    ) -> list[Revised]:
        reviser, (adapter, blend) = self.reviser, self._checkpoint.adapters[stage]
        if stage not in self._writers:
            self._writers[stage] = reviser.writer(adapter)
        digests = [reviser.prompter.digest(self.recent(history)) for history in histories]
        questions = list(map(reviser.question, outsets, digests))
        replies = reviser.answer(self._writers[stage], questions, central=not greedy)
        return [
            Revised(
                blend.move(*reviser.signal(question, written, outset.scale)),
                reviser.raw_path(written.reply.tokens, outset.scale, horizon),
                reviser.prompter.chat.decode(written.reply.rationale) + " ..." * (not written.reply.closed),
                digest.items,
            )
            for outset, digest, question, written in zip(outsets, digests, questions, replies, strict=True)
        ]
