"""What every decoder does with a runner: lay prompts out in its cache, continue them, and draw tokens."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dualcast.decode.graphs import CHEAP_TOKENS, Step, padded
from dualcast.decode.runners import Runner
from dualcast.distributed import ForkSafeLock
from dualcast.features.standardise import Past
from dualcast.model.vocabulary import Vocabulary, rectify
from dualcast.ops import head_sample
from dualcast.ops.decoder import SEGMENT, project
from dualcast.ops.dynamics import Array
from dualcast.ops.paths import Distributions

UNIFORM_BITS = 24  # Exact in float32.
_READ_AT_ONCE = 2048
"""Tokens of prompts in one graph. They fill a GPU, and more would only add sizes and scratch memory."""


class Prompts(NamedTuple):
    """Prompts that are still on the host, so that embedding and reading them is one step."""

    values: np.ndarray
    """[position, ...], end to end."""
    embed: Callable[[Tensor], Tensor]
    """It also names the graphs that follow, so it must equal itself from call to call."""
    width: int


class Branches:
    """Prompts that are read once, each with `count` continuations of up to `room` positions."""

    states: Tensor
    """[prompt, width]: the state after each prompt, or after `every` position."""
    key: Hashable
    """Names these branches in the key of a step."""

    def __init__(
        self,
        runner: Runner,
        prompts: Tensor | Prompts,
        lengths: Sequence[int] | np.ndarray,
        count: int,
        room: int,
        *,
        every: bool = False,
    ) -> None:
        """`prompts` holds their embeddings end to end, [position, width], or else what gives those.

        In the latter case, and unless for `every` position, `states` is padded to a size of the graphs.
        """
        self._runner, graphs = runner, runner.graphs
        sizes, span = np.asarray(lengths), _whole_segments(room)
        cells, ends = _whole_segments(sizes), sizes.cumsum()
        starts, spare = cells.cumsum() - cells, int(cells.sum())
        # After the prompts come spare cells, which all padding shares, and then the branches.
        first = spare + max(span, SEGMENT) * graphs.fixed
        runner.reserve(first + len(sizes) * count * span)

        rows = np.zeros((ends[-1], 4), np.int32)
        rows[:, 2] = starts.repeat(sizes)
        rows[:, 3] = np.arange(len(rows)) - (ends - sizes).repeat(sizes)
        origins = np.zeros((len(sizes), count, 4), np.int32)
        origins[..., 0], origins[..., 1] = starts[:, None], sizes[:, None]
        origins[..., 2] = first + span * np.arange(len(sizes) * count).reshape(len(sizes), count)

        filling = 0, 0, spare, 0
        if isinstance(prompts, Prompts) and graphs.fixed and not every:
            self._read_in_graphs(prompts, rows, ends - 1, origins, filling)
            return
        if isinstance(prompts, Prompts):
            prompts = prompts.embed(graphs.upload(prompts.values))
        self._origins, self.key = graphs.upload(origins.reshape(-1, 1, 4)), None
        if graphs.fixed and every:
            self.states = self._every_in_graphs(prompts, rows, filling)
        else:
            self.states = runner.read(
                prompts, graphs.upload(rows), None if every else graphs.upload(ends - 1)
            )

    def _every_in_graphs(self, embeddings: Tensor, rows: np.ndarray, spare: tuple[int, ...]) -> Tensor:
        graphs, states = self._runner.graphs, torch.empty_like(embeddings, dtype=torch.float32)
        (passing,) = graphs.hold("every", lambda: [states.new_zeros(_READ_AT_ONCE, states.shape[1])])

        def read(rows: Tensor) -> None:
            passing[: len(rows)] = self._runner.read(passing[: len(rows)], rows)

        for piece, size in self._pieces(len(rows)):
            own = passing[: len(rows[piece])].copy_(embeddings[piece].detach())
            graphs("every", read, padded(rows[piece], size, spare))
            states[piece] = own
        return states

    def _pieces(self, positions: int) -> Iterator[tuple[slice, int]]:
        """Each with the size of its graph."""
        for first in range(0, positions, _READ_AT_ONCE):
            count = min(positions - first, _READ_AT_ONCE)
            yield slice(first, first + count), self._runner.graphs.size(count, CHEAP_TOKENS)

    def _read_in_graphs(
        self,
        prompts: Prompts,
        rows: np.ndarray,
        last: np.ndarray,
        origins: np.ndarray,
        spare: tuple[int, ...],
    ) -> None:
        graphs, (values, embed, width) = self._runner.graphs, prompts
        series, count = graphs.size(len(last)), origins.shape[1]
        last, origins = padded(last, series), padded(origins, series, spare).reshape(-1, 1, 4)
        self.key = embed, series, count
        self.states, self._origins = graphs.hold(
            ("branches", self.key),
            lambda: (
                torch.empty(series, width, device=graphs.device),
                torch.empty(origins.shape, dtype=torch.int32, device=graphs.device),
            ),
        )

        def read(values: Tensor, rows: Tensor, last: Tensor, origins: Tensor) -> None:
            """A prompt that ended in an earlier piece keeps its state, and a later one gets its own later."""
            states = self._runner.read(embed(values), rows, last.clamp(0, len(rows) - 1))
            self.states.copy_(states.where(last[:, None] >= 0, self.states))
            self._origins.copy_(origins)

        for piece, size in self._pieces(len(rows)):
            arrays = (
                padded(values[piece], size),
                padded(rows[piece], size, spare),
                last - piece.start,
                origins,
            )
            graphs(("read", self.key), read, *arrays)

    def run(self, embeddings: Tensor, offsets: Tensor | int, which: Tensor | slice | None = None) -> Tensor:
        """The states of embeddings [branch, n, width], placed at offsets [branch, n] in the chosen branches.

        What stood there before is replaced.
        """
        origins = self._origins if which is None else self._origins[which]
        rows = origins.expand(-1, embeddings.shape[1], -1).clone()
        rows[..., 3] = offsets
        return self._runner(embeddings.flatten(0, 1), rows.flatten(0, 1)).view(embeddings.shape)


def _whole_segments(cells: Array) -> Array:
    return -(-cells // SEGMENT) * SEGMENT


class Decoder(ABC):
    """The fast path for one kind of position, from histories to the distributions of the coming tokens."""

    series_at_once: int

    def __init__(self, runner: Runner) -> None:
        self.runner, self._lock = runner, ForkSafeLock()

    def distributions(self, past: Past, patches: int, seed: int) -> Distributions:
        """On the host."""
        if self.runner.graphs.device.type != "cpu":
            return Distributions(*self.finish(past, patches, seed, "distributions", list))
        with self._lock:
            return Distributions(*map(np.asarray, self._begin(past, patches, seed)[1]()))

    def finish(
        self, past: Past, patches: int, seed: int, name: Hashable, step: Step, *arrays: np.ndarray
    ) -> list[np.ndarray]:
        """Each series' results of a `step` that takes the padded batch's distributions, then `arrays`."""
        with self._lock:
            key, distributions = self._begin(past, patches, seed)
            pending = self.runner.graphs(
                (name, key, patches), lambda *given: step(distributions(), *given), *arrays
            )
            return [result[: len(past.counts)] for result in pending()]

    @abstractmethod
    def greedy(self, past: Past, patches: int) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest token each time, [series, patch, type], and its probability."""

    @abstractmethod
    def _begin(self, past: Past, patches: int, seed: int) -> tuple[Hashable, Callable[[], Distributions]]:
        """Do all that needs the host. Returns the rest of the work, which fits in a step, and its key."""


class Heads:
    """The restricted softmax of each token type, on the state just before a token of that type."""

    @torch.no_grad()
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._rows = vocabulary.heads()
        self._readout = vocabulary.readout.folded() if vocabulary.readout else None

    def draw(self, states: Tensor, kind: int, uniforms: Tensor | None) -> tuple[Tensor, Tensor]:
        """Tokens [N] and the probabilities [N, code] behind them. Without uniforms [N], the likeliest."""
        if self._readout:
            states = rectify(project(states, self._readout.weight[kind]) + self._readout.bias[kind])
        return head_sample(states, self._rows.weight[kind], self._rows.bias[kind], uniforms)


def inverse_cdf(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Draws [..., n] from weights [..., code]. Integer sums are the same in any order, so in any batch."""
    cumulative = (weights * 2.0**40).long().cumsum(-1)
    marks = (uniforms.double() * cumulative[..., -1:]).long()
    return torch.searchsorted(cumulative, marks, right=True).clamp_max(weights.shape[-1] - 1)


def over_trajectories(values: Array) -> Array:
    """The mean over axis 1 of [series, trajectory, ...]. A CPU sums it in one order whatever the batch."""
    if not isinstance(values, np.ndarray) and values.is_cuda:
        return values.mean(1)
    return reduce(operator.add, values.swapaxes(0, 1)) / values.shape[1]


@lru_cache(maxsize=8)
def sobol(count: int, dimensions: int) -> np.ndarray:
    """Points [count, dimension] as integers of UNIFORM_BITS. The first dimensions are the most even."""
    points = torch.quasirandom.SobolEngine(dimensions, scramble=True, seed=0).draw(count, dtype=torch.float64)
    return (points.numpy() * 2**UNIFORM_BITS).astype(np.int32)


def shifted(points: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Sobol points [count, ...] as uniforms. A random digital shift makes each, taken alone, a fair draw."""
    shift = random.integers(2**UNIFORM_BITS, size=points.shape[1:], dtype=np.int32)
    return ((points ^ shift) / 2**UNIFORM_BITS).astype(np.float32)
