"""Windows with their text and what followed them, from each side of a corpus's split."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from dualcast.data import BarTimes, NewsIndex
from dualcast.errors import InputError
from dualcast.grammar import PATCH, patches_for
from dualcast.moe.config import HEADS, MoeConfig
from dualcast.moe.rollout import FLAT, MoeWindow
from dualcast.moe.text import select
from dualcast.train.corpus import Corpus, Stretch
from dualcast.train.recipe import MoeRecipe

AHEAD = max(HEADS)


@dataclass(frozen=True)
class MoeExample:
    window: MoeWindow
    future: np.ndarray
    """Up to AHEAD log returns after the window."""


@dataclass(frozen=True)
class HeldOut:
    """Validation windows, whose origins and targets all follow the training dates."""

    examples: list[MoeExample]
    series: np.ndarray
    moments: np.ndarray
    typical: np.ndarray
    """Which were drawn with no regard to text. Only these give the bands."""


@dataclass(frozen=True)
class Annotated:
    """A series with its kept items, in order of bar. Bar `n` is the return that ends at price `n + 1`."""

    series: Stretch
    bars: np.ndarray
    fresh: np.ndarray
    summaries: list[str]

    @classmethod
    def bare(cls, series: Stretch) -> Self:
        return cls(series, np.empty(0, np.intp), np.empty(0, bool), [])

    @property
    def training_origins(self) -> np.ndarray:
        """The prices that close a bar with text and have a training price after them."""
        origins = np.unique(self.bars) + 1
        return origins[(origins >= PATCH) & (origins < self.series.training_bars - 1)]

    @property
    def validation_origins(self) -> np.ndarray:
        return np.arange(max(self.series.training_bars, PATCH), len(self.series.log_close) - AHEAD)

    @property
    def validation_marks(self) -> np.ndarray:
        """Which of those close a bar with text: with fresh text, if the series has any."""
        return np.isin(
            self.validation_origins, (self.bars[self.fresh] if self.fresh.any() else self.bars) + 1
        )


def model_of(recipe: MoeRecipe) -> MoeConfig:
    """The recipe's model, on the clock of its data."""
    return replace(recipe.moe, as_of=recipe.data.as_of)


def annotate(corpus: Corpus, news: Mapping[str, pd.DataFrame], recipe: MoeRecipe) -> list[Annotated]:
    """Every series of the corpus. Those beyond `text.training_items` keep only what validation reads."""
    config, indexes = model_of(recipe), {name: NewsIndex(items) for name, items in news.items()}
    members = [(series, indexes.get(name)) for name, own in corpus.sets.items() for series in own]
    annotated, room = [Annotated.bare(series) for series, _ in members], config.text.training_items or np.inf
    for at in np.random.default_rng(recipe.seed).permutation(len(members)).tolist():
        series, index = members[at]
        if index is not None and index.concerns(series.item_id) and len(series.stamps) > PATCH:
            prices = BarTimes(series.stamps, corpus.config.calendar, series.item_id)
            items = select(index, series.item_id, prices, config)
            if room <= 0:
                items = items[items["bar"] >= series.training_bars - config.context]
            bars = items["bar"].to_numpy()
            annotated[at] = Annotated(series, bars, items["fresh"].to_numpy(), items["summary"].tolist())
            room -= int((bars < series.training_bars - 2).sum())
    return annotated


class Examples:
    def __init__(
        self,
        recipe: MoeRecipe,
        corpus: Corpus,
        annotated: Sequence[Annotated],
        embed: Callable[[list[str]], np.ndarray],
    ) -> None:
        self.recipe, self.corpus, self.annotated = recipe, corpus, annotated
        self._text_origins = _pairs([own.training_origins for own in annotated])
        self.has_text = bool(len(self._text_origins) and recipe.text_share)
        if not self.has_text:
            self.annotated = [Annotated.bare(own.series) for own in annotated]
        vectors = embed([summary for own in self.annotated for summary in own.summaries])
        self._embeddings = np.split(vectors, np.cumsum([len(own.bars) for own in self.annotated])[:-1])

    def draw(self, random: np.random.Generator) -> MoeExample:
        """A training example. One with text is left as it happened, since news cannot be mirrored."""
        context = self.recipe.moe.context
        if not (self.has_text and random.random() < self.recipe.text_share):
            returns = self.corpus.training_window(random, patches_for(context + AHEAD)).returns
            cut = min(context, len(returns) - 1)
            return MoeExample(MoeWindow(returns[:cut]), returns[cut : cut + AHEAD])
        number, origin = random.choice(self._text_origins)
        known = self.annotated[number].series.training_bars
        example = self._at(number, min(origin + random.integers(context // 2), known - 2), known)
        # A network can learn by heart what followed each item. Noise leaves it only what items share.
        clean = example.window.embeddings
        noise = random.standard_normal(clean.shape, np.float32) / np.float32(clean.shape[1] ** 0.5)
        return replace(
            example, window=replace(example.window, embeddings=clean + self.recipe.text_noise * noise)
        )

    def held_out(self) -> HeldOut:
        """Windows that end anywhere, then up to as many again that end at a bar with text."""
        count = self.recipe.validation_windows
        pairs = _pairs([own.validation_origins for own in self.annotated])
        at_text = np.concatenate([own.validation_marks for own in self.annotated])
        anywhere, others = np.split(np.random.default_rng(0).permutation(len(pairs)), [count])
        examples, facts = [], []
        for at, (number, origin) in enumerate(pairs[np.r_[anywhere, others[at_text[others]][:count]]]):
            series = self.annotated[number].series
            example = self._at(number, origin, len(series.log_close))
            if example.window.volatility[-1] > FLAT:
                examples.append(example)
                facts.append((number, series.stamps[origin].value, at < count))
        if not any(typical for *_, typical in facts):
            raise InputError("no price moves in the validation windows, so there is nothing to fit bands to")
        return HeldOut(examples, *map(np.array, zip(*facts, strict=True)))

    def _at(self, number: int, origin: int, known: int) -> MoeExample:
        """The window that ends at price `origin`, with a future from the first `known` prices."""
        own, start = self.annotated[number], max(origin - self.recipe.moe.context, 0)
        returns = np.diff(own.series.log_close[start : min(origin + AHEAD + 1, known)])
        items = slice(*own.bars.searchsorted([start, origin]))
        window = MoeWindow(
            returns[: origin - start],
            own.bars[items] - start,
            self._embeddings[number][items],
            own.fresh[items],
        )
        return MoeExample(window, returns[origin - start :])


def _pairs(origins: Sequence[np.ndarray]) -> np.ndarray:
    """[pair, 2]: a series' number, and one of its origins."""
    numbers = np.arange(len(origins)).repeat([len(own) for own in origins])
    return np.stack([numbers, np.concatenate(origins)], axis=1)
