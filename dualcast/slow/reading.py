"""The slow path that reads: the backbone takes each item in one pass, and a `Reader` makes the move."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from dualcast.config import ModelConfig
from dualcast.decode.branches import Branches
from dualcast.decode.runners import make_runner
from dualcast.decode.sampler import Sample
from dualcast.distributed import ForkSafeLock
from dualcast.forecaster import History
from dualcast.grammar import DECILES, REVISED_STEPS
from dualcast.model.checkpoint import Checkpoint, Trained
from dualcast.model.move import Move
from dualcast.model.reader import SPAN_ENDS, Reader, Trust, limited
from dualcast.model.weights import Frozen
from dualcast.model.whitening import Past
from dualcast.slow.items import Items, bar_hours, headline, items_of, one_line, period_name
from dualcast.slow.prompt import Words
from dualcast.slow.rationale import account
from dualcast.slow.reviser import Revised

_NAME_TOKENS = 16
_NEUTRAL = " The company issued a statement"
_FRAME_TOKENS = 112
"""Room for the words around an item, or for _NEUTRAL, even in a tokenizer of single bytes."""
_DECILES_APART = 2.563
"""The standard deviations between a Gaussian's outer deciles."""
_ENDS = np.array(SPAN_ENDS)
_STARTS, _LENGTHS = np.r_[0, _ENDS[:-1]], np.diff(_ENDS, prepend=0)


class Spans(NamedTuple):
    """The fast path's view of one series."""

    median: np.ndarray
    """[step]: of the log return since the origin."""
    quantiles: np.ndarray
    """[span, level]: of each span's own log return. The first levels are the deciles."""


def spreads(quantiles: np.ndarray) -> np.ndarray:
    """About the standard deviation, from quantiles [..., level] that begin with the deciles."""
    return np.maximum((quantiles[..., len(DECILES) - 1] - quantiles[..., 0]) / _DECILES_APART, 1e-12)


class Prompt(NamedTuple):
    ids: tuple[int, ...]
    item: slice
    """Where the item's own tokens stand."""
    cut: bool
    neutral: "Prompt | None" = None
    """The same words around an item that says nothing."""


def weightless(history: History, items: Items, trust: Trust, greedy: bool) -> str | None:
    """Why these items cannot move this forecast, whatever they say."""
    if not trust.covers(bar_hours(history)):
        return "the model learned what news is worth on bars of another length"
    if items.shared and not trust.shared:
        return "the model knows only the worth of a series' own news, so give each item its ticker"
    if np.any(np.array(trust.weights[items.case]) * _usable(greedy)):
        return None
    if items.fresh:
        return "validation gave such news no weight"
    return "news from before the last close is in the price already"


def passed_over(
    history: History, config: ModelConfig, trained: Trained[Reader, Trust], greedy: bool
) -> str | None:
    """The gate: why the backbone is not worth running. It takes a fraction of a millisecond."""
    reader, trust = trained
    if (items := items_of(history, config)) is None:
        return "it has no recent news with words in it"
    if reason := weightless(history, items, trust, greedy):
        return reason
    if reader.promise(items.words, items.context, items.case).max() >= trust.threshold:
        return None
    return "the gate expects no gain from the words of the news" + ", which is from before the last close" * (
        not items.fresh
    )


def _usable(greedy: bool) -> np.ndarray:
    """Of a signal's shift and scale. One path has no spread."""
    return np.array([True, not greedy])


class ReadingPath:
    """Each item has a prompt of its own, so a signal is a weighted mean of what the items say alone."""

    remembered = 4096
    """Prompts whose states are kept. A morning's forecasts are asked for again as more news comes."""

    def __init__(self, checkpoint: Checkpoint, backbone: Frozen, words: Words, int8: bool) -> None:
        self.config, self._trained = checkpoint.config, checkpoint.adapters
        slow, self._backbone, self.words = self.config.slow, backbone, words
        assert slow.reader is not None
        self.settings = slow.reader
        self._runner = make_runner(backbone, slow.reader.layer, slow.item_tokens + _FRAME_TOKENS, int8)
        self._states: OrderedDict[tuple[int, ...], torch.Tensor] = OrderedDict()
        self._lock = ForkSafeLock()

    @property
    def series_at_once(self) -> int:
        return self._runner.series_at_once

    def outsets(self, past: Past, sample: Sample, greedy: Sample | None, shown: Sample) -> list[Spans]:
        """`sample` covers REVISED_STEPS or more. A span has the shape of the whole return up to its end."""
        variances = np.add.reduceat(past.dynamics.expected(REVISED_STEPS)[1] ** 2, _STARTS, 1)
        shares = np.sqrt(variances / np.maximum(variances.cumsum(1), 1e-300))
        ends = sample.quantiles[:, _ENDS - 1]
        middle = ends[..., len(DECILES) // 2, None]
        quantiles = np.diff(middle, axis=1, prepend=0.0) + shares[..., None] * (ends - middle)
        return list(map(Spans, shown.quantiles[..., len(DECILES) // 2], quantiles))

    def choose(self, history: History, reader: Reader | None) -> Items | None:
        """The most telling items by the gate's guess, newest first. Without a gate, the newest."""
        if (items := items_of(history, self.config)) is None:
            return None
        promise = reader.promise(items.words, items.context, items.case) if reader else 0 * items.rows
        return items.take(np.sort(np.argsort(-promise, kind="stable")[: self.settings.items]))

    def prompts(self, history: History, items: Items) -> list[Prompt]:
        """Each ends where a writer would say which way the shares went, so its last state leans that way."""
        encode, most = self.words.encode, self.config.slow.item_tokens
        before = encode(one_line(history.item_id, _NAME_TOKENS))[:_NAME_TOKENS]
        before += encode(" since the close:" if items.fresh else " before the close:")
        after = encode(f"\nNext {period_name(bar_hours(history))} the shares")

        def around(ids: list[int], cut: bool = False, neutral: Prompt | None = None) -> Prompt:
            return Prompt((*before, *ids, *after), slice(len(before), len(before) + len(ids)), cut, neutral)

        neutral, texts = around(encode(_NEUTRAL)), (encode(" " + line) for line in items.lines)
        return [around(ids[:most], len(ids) > most, neutral) for ids in texts]

    def states(self, prompts: Sequence[Prompt]) -> torch.Tensor:
        """[prompt, 2 * width] in half precision: the mean state over the item, and the last state.

        Each is taken less that of its neutral prompt. Otherwise a series' name alone would tilt its forecast.
        """
        own, neutral = self._read([*prompts, *(each.neutral or each for each in prompts)]).float().chunk(2)
        return (own - neutral).half()

    @torch.no_grad()
    def _read(self, prompts: Sequence[Prompt]) -> torch.Tensor:
        with self._lock:
            kept, size = self._states, self.series_at_once
            new = list({prompt.ids: prompt for prompt in prompts if prompt.ids not in kept}.values())
            for some in (new[first : first + size] for first in range(0, len(new), size)):
                ids = torch.tensor([token for own in some for token in own.ids], device=self._backbone.device)
                lengths = [len(own.ids) for own in some]
                states = Branches(self._runner, self._backbone.embed(ids), lengths, 1, 1, every=True).states
                rows = [
                    torch.cat([own[prompt.item].mean(0), own[-1]])
                    for prompt, own in zip(some, states.float().split(lengths), strict=True)
                ]
                kept.update(zip((own.ids for own in some), torch.stack(rows).half().cpu(), strict=True))
            found = torch.stack([kept[prompt.ids] for prompt in prompts])
            while len(kept) > self.remembered:
                kept.popitem(last=False)
        return found

    @torch.no_grad()
    def revise(
        self,
        histories: Sequence[History],
        outsets: Sequence[Spans],
        stage: str,
        horizon: int,
        greedy: bool,
        seed: int,
    ) -> list[Revised]:
        reader, trust = self._trained[stage]
        chosen = [self.choose(history, reader) for history in histories]
        prompts = [self.prompts(h, own) if own else [] for h, own in zip(histories, chosen, strict=True)]
        flat = [prompt for own in prompts for prompt in own]
        states = self.states(flat).split(list(map(len, prompts))) if flat else [None] * len(prompts)
        revised = []
        for history, outset, items, own, read in zip(
            histories, outsets, chosen, prompts, states, strict=True
        ):
            if items is None:
                revised.append(
                    Revised(Move.even(), outset.median[:horizon], "There is no recent news.", None)
                )
                continue
            # One series at a time, so that its last bits do not depend on the batch.
            owners, case = torch.zeros(len(own), dtype=torch.int64), items.case
            reading = reader(read, torch.from_numpy(items.context), owners, torch.tensor([case]))
            signal, alone = reading.signals[0].double().numpy(), reading.alone.double().numpy()
            covered = _usable(greedy) & (weightless(history, items, trust, greedy) is None)
            # What has no weight is noise, which could point against what has. It shows only if that is all.
            counts = np.array(trust.weights[case]) * covered != 0
            counts |= _usable(greedy) & (not counts.any())
            raw = _move(limited(trust.centred(signal, case)) * counts, outset).within(horizon)
            move = _move(trust.weighted(signal, case) * covered, outset).within(horizon)
            pulls = (trust.centred(alone, case) * trust.centred(signal, case) * counts).sum((1, 2))
            texts = [self.words.decode(list(p.ids[p.item])) + "..." * p.cut for p in own]
            cause = headline(texts[int(np.argmax(pulls * reading.attention.numpy()))])
            revised.append(
                Revised(
                    move,
                    outset.median[:horizon] + raw.offsets(horizon),
                    f'{account(move, raw)} That rests most on "{cause}"',
                    items.source.frame().take(items.rows).assign(text=texts).reset_index(drop=True),
                )
            )
        return revised


def _move(signal: np.ndarray, outset: Spans) -> Move:
    shifts = signal[:, 0] * spreads(outset.quantiles) / _LENGTHS
    return Move(shifts.repeat(_LENGTHS), np.exp(signal[:, 1]).repeat(_LENGTHS))
