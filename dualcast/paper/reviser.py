"""The slow path that writes, as the paper's does: from the fast forecast and news to a reply and its move."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from dualcast.config import SlowConfig
from dualcast.data import recent_items
from dualcast.decode.runners import Runner, make_runner, text_projection
from dualcast.forecaster import History
from dualcast.grammar import DECILES, PATCH, REVISED_PATCHES, REVISED_STEPS, TOKENS_PER_PATCH
from dualcast.model.adapter import Adapter
from dualcast.model.checkpoint import Checkpoint
from dualcast.model.move import Move
from dualcast.model.weights import Frozen
from dualcast.news.items import bar_hours, hours_since_close, one_line, period_name
from dualcast.news.rationale import contradicts, describe_move
from dualcast.news.slow_path import NO_NEWS, FastForecast, Revised, SlowPath
from dualcast.paper.policy import Language, Question, Regimes
from dualcast.paper.prompt import Chat, Digest, Prompter
from dualcast.paper.writer import Writer, Written

_TEMPLATE_TOKENS = 512
"""Room for the chat template, the headings and the question, even in a tokenizer of single bytes."""


def slow_positions(config: SlowConfig) -> int:
    """Tokens in the longest prompt with its reply."""
    patches = config.history_patches + 2 * REVISED_PATCHES
    wording = len((config.system + config.question + config.bridge).encode())
    wording += 4 * PATCH * config.history_patches * config.teacher_prices
    return (
        _TEMPLATE_TOKENS + wording + config.news_tokens + config.rationale_tokens + patches * TOKENS_PER_PATCH
    )


class FastView(NamedTuple):
    """The fast path's view of one series over REVISED_STEPS, in the units of the tokens."""

    history: np.ndarray
    """[patch, type]"""
    fast: np.ndarray
    """[patch, type]: the median path, with the volatility that the fast path expects."""
    anchor: torch.Tensor
    centre: np.ndarray
    """[step]: the log return since the origin that a plain drift or persistence gives."""
    scale: np.ndarray
    """[step]: the size of the series' returns, relative to those that tokens spell."""
    deciles: np.ndarray
    """[step, decile] of the log return beyond `centre`, at the series' own scale."""
    shown: np.ndarray
    """[step]: the log return that the fast forecast gives as its median, or as its one path."""


class Signal(NamedTuple):
    """How a reply's distributions differ from the fast path's."""

    drift: float
    """In the mean return, in units of `spread`."""
    volatility: float
    """In the mean log volatility."""
    spread: float
    """The fast path's standard deviation of the log return."""


class WriterPath(SlowPath):
    """It runs the whole backbone on runners of its own, so the fast path never meets an adapter."""

    needs_tokens, has_gate = True, False

    def __init__(self, checkpoint: Checkpoint, backbone: Frozen, int8: bool) -> None:
        super().__init__(checkpoint, backbone, int8)
        self.tokenizer = checkpoint.tokenizer
        self._writers: dict[str, Writer] = {}

    @cached_property
    def chat(self) -> Chat:
        return Chat.load(self.checkpoint.config)

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.chat, self.config, self.tokenizer.config.codes)

    @cached_property
    def language(self) -> Language:
        return Language(self.backbone, self.prompter, self.checkpoint.vocabulary, self.tokenizer)

    @cached_property
    def regimes(self) -> Regimes:
        return Regimes(self.tokenizer)

    @cached_property
    def _runner(self) -> Runner:
        return make_runner(self.backbone, None, slow_positions(self.config), self.int8)

    @cached_property
    def _text_logits(self) -> Callable[[torch.Tensor], torch.Tensor]:
        return text_projection(self.backbone, self._runner)

    @property
    def series_at_once(self) -> int:
        return self._runner.series_at_once

    def passed_over(self, history: History, stage: str, greedy: bool) -> str | None:
        return None if recent_items(history, self.config.recent_bars) else NO_NEWS

    def weights(self, stage: str) -> dict[str, Any]:
        return asdict(self.checkpoint.adapters[stage][1])

    def writer(self, adapter: Adapter | None) -> Writer:
        if adapter is not None:
            adapter.to(self.language.device)
        runner, tilt = self._runner.adapted(adapter), adapter.tilt if adapter else None
        return Writer(self.language, self.regimes, runner, self._text_logits, tilt)

    def views(self, forecast: FastForecast) -> list[FastView]:
        """One for each series. Its prompt shows the median, or else the greedy path."""
        tokens, views = forecast.tokens, []
        assert tokens is not None
        for at, (centre, scale) in enumerate(zip(forecast.centres, forecast.scales, strict=True)):
            deciles = forecast.quantiles[at, :REVISED_STEPS, : len(DECILES)] - centre[:, None]
            shares, median = tokens.shares[at][:REVISED_PATCHES], deciles[:, len(DECILES) // 2]
            if tokens.greedy is None:
                fast = self._as_tokens(np.diff(median, prepend=0.0) / scale, shares[:, 0])
            else:
                fast = tokens.greedy[at, :REVISED_PATCHES].astype(np.int64)
            anchor = torch.from_numpy(np.log(shares.clip(1e-30))).half()
            shown = forecast.median[at, :REVISED_STEPS]
            views.append(FastView(tokens.history[at], fast, anchor, centre, scale, deciles, shown))
        return views

    def _as_tokens(self, returns: np.ndarray, summaries: np.ndarray) -> np.ndarray:
        tokens, totals = (
            self.tokenizer.operator().encode(returns.reshape(-1, PATCH)),
            returns.cumsum()[PATCH - 1 :: PATCH],
        )
        for patch, log_volatility in enumerate(self.regimes.expect(summaries)[1]):
            tokens[patch, 0] = self.regimes.nearest(totals[patch], log_volatility, tokens[:patch, 0])
        return tokens

    def question(self, view: FastView, news: Digest) -> Question:
        return Question(self.prompter.prompt(view.history, view.fast, news), view.anchor)

    def digest(self, history: History) -> Digest:
        if not (recent := recent_items(history, self.config.recent_bars)):
            return self.prompter.digest(None)
        if not self.config.dated:
            return self.prompter.digest(recent.frame())
        name, period = one_line(history.item_id, 2), period_name(bar_hours(history))
        subject = f" {name}, for the next {REVISED_STEPS} {period}s"
        return self.prompter.digest(recent.frame(), subject, hours_since_close(history, recent))

    def answer(
        self, writer: Writer, questions: Sequence[Question], central: bool = True, seed: int = 0
    ) -> list[Written]:
        size = self.series_at_once
        batches = (questions[first : first + size] for first in range(0, len(questions), size))
        return [written for batch in batches for written in writer.write(batch, central=central, seed=seed)]

    def revise(
        self,
        histories: Sequence[History],
        fast: FastForecast,
        stage: str,
        horizon: int,
        greedy: bool,
        seed: int,
    ) -> list[Revised]:
        (adapter, blend), views = self.checkpoint.adapters[stage], self.views(fast)
        if stage not in self._writers:
            self._writers[stage] = self.writer(adapter)
        digests = list(map(self.digest, histories))
        questions = list(map(self.question, views, digests))
        replies = self.answer(self._writers[stage], questions, not greedy, seed)
        held, revised = np.minimum(np.arange(horizon), REVISED_STEPS - 1), []
        for view, digest, question, written in zip(views, digests, questions, replies, strict=True):
            raw = view.centre + self.raw_path(written.reply.tokens, view.scale)
            move = proposed = Move.even()._replace(shifts=np.diff(raw - view.shown, prepend=0.0))
            if self.config.blend:
                drift, volatility, spread = self.signal(question, written, view.scale)
                shift, factor = blend.weighted(drift, volatility)
                move = Move.even(shift * spread, 1.0 if greedy else factor)
            text = self.chat.decode(written.reply.rationale) + " ..." * (not written.reply.closed)
            agrees = not contradicts(text, *(own.offsets(horizon)[-1] for own in (move, proposed)))
            # The paper's model is there to be studied, so its words always stand.
            if not (kept := agrees or not self.config.blend):
                text = describe_move(move.within(horizon), proposed.within(horizon))
            said = kept, kept and not agrees, written.reply.rationale
            revised.append(Revised(move, raw[held], text, digest.items, *said))
        return revised

    def signal(self, question: Question, written: Written, scale: np.ndarray) -> Signal:
        before = question.anchor[:, 0].double().softmax(-1).numpy()
        returns, log_volatility = np.subtract(
            self.regimes.expect(written.regimes), self.regimes.expect(before)
        )
        spread = max(self.regimes.spread(before), 1e-12)
        return Signal(
            float(returns.sum() / spread),
            float(log_volatility.mean()),
            spread * float(np.sqrt(np.mean(scale**2))),
        )

    def raw_path(self, tokens: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """The log returns [REVISED_STEPS] since the origin that tokens spell."""
        return (scale * self.tokenizer.decode(tokens).ravel()).cumsum()
