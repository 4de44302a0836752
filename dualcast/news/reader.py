"""The slow path that reads: the backbone takes each item in one pass, and a `Reader` makes the move."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np

from dualcast.forecaster import History
from dualcast.grammar import DECILES
from dualcast.model.move import Move
from dualcast.model.reader import CASES, SPAN_ENDS, Reader, limited
from dualcast.news.gate import usable, why_no_weight, why_passed_over
from dualcast.news.items import Items, bar_hours, headline, items_of, one_line, period_name
from dualcast.news.rationale import describe_move
from dualcast.news.slow_path import FastForecast, Revised, SlowPath
from dualcast.news.states import Prompt, PromptStates
from dualcast.news.text import TextTokenizer

_NAME_TOKENS = 16
_NEUTRAL = " The company issued a statement"
_FRAME_TOKENS = 112
"""Room for the words around an item, or for _NEUTRAL, even in a tokenizer of single bytes."""
_DECILES_APART = 2.563
"""The standard deviations between a Gaussian's outer deciles."""
_ENDS = np.array(SPAN_ENDS)
_STARTS, _LENGTHS = np.r_[0, _ENDS[:-1]], np.diff(_ENDS, prepend=0)


def span_quantiles(fast: FastForecast) -> np.ndarray:
    """[series, span, level], of each span's own log return. It has the shape of the return up to its end."""
    variances = np.add.reduceat(fast.scales**2, _STARTS, 1)
    shares = np.sqrt(variances / np.maximum(variances.cumsum(1), 1e-300))
    ends = fast.quantiles[:, _ENDS - 1]
    middle = ends[..., len(DECILES) // 2, None]
    return np.diff(middle, axis=1, prepend=0.0) + shares[..., None] * (ends - middle)


def spreads(quantiles: np.ndarray) -> np.ndarray:
    """About the standard deviation, from quantiles [..., level] that begin with the deciles."""
    return np.maximum((quantiles[..., len(DECILES) - 1] - quantiles[..., 0]) / _DECILES_APART, 1e-12)


class ReaderPath(SlowPath):
    """Each item has a prompt of its own, so a signal is a weighted mean of what the items say alone."""

    needs_tokens, has_gate = False, True

    @cached_property
    def text(self) -> TextTokenizer:
        return TextTokenizer.load(self.checkpoint.config)

    @cached_property
    def states(self) -> PromptStates:
        assert self.config.reader is not None
        positions = self.config.item_tokens + _FRAME_TOKENS
        return PromptStates(self.backbone, self.config.reader.layer, positions, self.int8)

    @property
    def series_at_once(self) -> int:
        return self.states.at_once

    def passed_over(self, history: History, stage: str, greedy: bool) -> str | None:
        reader, fitted = self.checkpoint.adapters[stage]
        return why_passed_over(history, self.checkpoint.config, reader, fitted, greedy)

    def weights(self, stage: str) -> dict[str, Any]:
        """They are summed up by those of the next bar, for news since the close and no events."""
        _, fitted = self.checkpoint.adapters[stage]
        drift, volatility = fitted.weights[len(CASES) // 2][0]
        return asdict(fitted) | {"drift_weight": drift, "volatility_weight": volatility}

    def choose(self, history: History, reader: Reader | None) -> Items | None:
        """The most telling items by the gate's guess, newest first. Without a gate, the newest."""
        assert self.config.reader is not None
        if (items := items_of(history, self.checkpoint.config)) is None:
            return None
        moves = reader.expected_move(items.words, items.context, items.case) if reader else 0 * items.rows
        return items.take(np.sort(np.argsort(-moves, kind="stable")[: self.config.reader.items]))

    def prompts(self, history: History, items: Items) -> list[Prompt]:
        """Each ends where a writer would say which way the shares went, so its last state leans that way."""
        encode, most = self.text.encode, self.config.item_tokens
        before = encode(one_line(history.item_id, _NAME_TOKENS))[:_NAME_TOKENS]
        before += encode(" since the close:" if items.fresh else " before the close:")
        after = encode(f"\nNext {period_name(bar_hours(history))} the shares")

        def around(ids: list[int], cut: bool = False, neutral: Prompt | None = None) -> Prompt:
            return Prompt((*before, *ids, *after), slice(len(before), len(before) + len(ids)), cut, neutral)

        neutral, texts = around(encode(_NEUTRAL)), (encode(" " + line) for line in items.lines)
        return [around(ids[:most], len(ids) > most, neutral) for ids in texts]

    def revise(
        self,
        histories: Sequence[History],
        fast: FastForecast,
        stage: str,
        horizon: int,
        greedy: bool,
        seed: int,
    ) -> list[Revised]:
        reader, fitted = self.checkpoint.adapters[stage]
        chosen = [self.choose(history, reader) for history in histories]
        prompts = [self.prompts(h, own) if own else [] for h, own in zip(histories, chosen, strict=True)]
        flat = [prompt for own in prompts for prompt in own]
        states = np.split(self.states(flat) if flat else np.empty(0), np.cumsum(list(map(len, prompts))))
        revised, spread = [], spreads(span_quantiles(fast))
        for at, (history, items) in enumerate(zip(histories, chosen, strict=True)):
            median = fast.median[at, :horizon]
            if items is None:
                revised.append(Revised(Move.even(), median, "There is no recent news.", None))
                continue
            # One series at a time, so that its last bits do not depend on the batch.
            alone, shares = reader(states[at], items.context, case := items.case)
            signal = (shares[:, None, None] * alone).sum(0)
            covered = usable(greedy) & (why_no_weight(history, items, fitted, greedy) is None)
            # What has no weight is noise, which could point against what has. It shows only if that is all.
            counts = np.array(fitted.weights[case]) * covered != 0
            counts |= usable(greedy) & (not counts.any())
            raw = _move(limited(fitted.centred(signal, case)) * counts, spread[at]).within(horizon)
            move = _move(fitted.weighted(signal, case) * covered, spread[at]).within(horizon)
            pulls = (fitted.centred(alone, case) * fitted.centred(signal, case) * counts).sum((1, 2))
            texts = [self.text.decode(list(own.ids[own.item])) + "..." * own.cut for own in prompts[at]]
            cause = headline(texts[int(np.argmax(pulls * shares))])
            read = items.source.frame().take(items.rows).assign(text=texts).reset_index(drop=True)
            summary = f'{describe_move(move, raw)} That rests most on "{cause}"'
            revised.append(Revised(move, median + raw.offsets(horizon), summary, read))
        return revised


def _move(signal: np.ndarray, spread: np.ndarray) -> Move:
    """From a signal [span, 2] and the fast path's spread [span]."""
    return Move((signal[:, 0] * spread / _LENGTHS).repeat(_LENGTHS), np.exp(signal[:, 1]).repeat(_LENGTHS))
