"""Decoding with a position for each patch: one pass a patch, and no draft.

Paths are matched to trajectories by their summaries alone. So a trajectory here has no shapes, which training
has taught the model to do without, and its summaries are not drawn: they are fixed nodes that span the
distribution. Nothing in it depends on the seed.

The heads work on NumPy arrays beside a CPU's runner, and on tensors beside a GPU's, where all the passes of a
forecast are one step.
"""

from collections.abc import Callable, Hashable
from functools import partial
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dualcast.decode.branches import Branches, Decoder, Prompts, over_trajectories
from dualcast.decode.runners import Runner
from dualcast.features.standardise import PATCH_FEATURES, Past
from dualcast.grammar import MAX_HORIZON, PATCH, TOKENS_PER_PATCH
from dualcast.model.patchwise import PatchEmbedding, PatchVocabulary, given_summary, summary_features
from dualcast.ops.dense import Dense
from dualcast.ops.dynamics import Array
from dualcast.ops.paths import Distributions

_CENTRES = np.array(
    [(drift, surprise) for drift in (-1.2, 0, 1.2) for surprise in (-0.5, 0.4, 1.5)], np.float32
)
"""The summaries at which L0 is worked out. A large move in a wild patch is mostly one bar's."""
_ROOM = MAX_HORIZON // PATCH


class PatchReader:
    """Takes histories through the backbone, with a position for each patch."""

    @torch.no_grad()
    def __init__(self, runner: Runner, vocabulary: PatchEmbedding) -> None:
        self._runner, self._width, (first, second) = runner, int(vocabulary.width), vocabulary.entry()
        self.series_at_once = 1 if runner.series_at_once == 1 else 4 * runner.series_at_once
        self.embed = partial(_embed, Dense(*first, rectified=PATCH_FEATURES), Dense(*second))

    def read(self, past: Past, trajectories: int) -> Branches:
        patches = past.standardised
        real = np.arange(1 + patches.values.shape[1]) <= patches.lengths[:, None]
        features = np.zeros((*real.shape, PATCH_FEATURES), np.float32)
        features[:, 1:] = patches.features()
        prompts = Prompts(features[real], self.embed, self._width)
        return Branches(self._runner, prompts, 1 + patches.lengths, trajectories, _ROOM)


class PatchDecoder(Decoder):
    @torch.no_grad()
    def __init__(self, runner: Runner, vocabulary: PatchVocabulary, trajectories: int, memory: float) -> None:
        assert vocabulary.readout is not None
        super().__init__(runner)
        device, self._reader = vocabulary.unit.device, PatchReader(runner, vocabulary)
        self._xp: Any = np if device.type == "cpu" else torch
        self._empty = partial(self._xp.empty, **{} if self._xp is np else {"device": device})
        self._zero = _array(torch.zeros((), device=device))
        self.series_at_once, self._embed = self._reader.series_at_once, self._reader.embed
        weight, bias = vocabulary.readout.folded()
        self._linear = weight.shape[1] // 4
        self._summary_readout = Dense(weight[0], bias[0], rectified=self._linear)
        self._shape_readout = Dense(weight[1:].flatten(0, 1), bias[1:].flatten())
        self._heads = [Dense(*head, softmax=True) for head in zip(*vocabulary.heads(), strict=True)]
        self._moments = Dense(torch.cat([vocabulary.points, vocabulary.points.square()], 1).T)
        self._summary_into_shapes = Dense(vocabulary.summary_into_shapes.mT.flatten(0, 1))
        self._points, self._shapes_into_shapes = map(_array, (vocabulary.points, vocabulary.earlier_shapes()))
        given = given_summary(*torch.tensor([*_CENTRES.tolist(), [0.6, 0]]).T)
        given[-1, 0] = 0  # The usual summary moves either way.
        offsets = self._summary_into_shapes(_array(given.to(device))).reshape(len(given), 3, -1)
        self._given_centres, self._given_usual = offsets[:-1, 0], offsets[-1, 1:]
        self._centres, self._nodes = (
            _array(torch.from_numpy(own).to(device)) for own in (_CENTRES, _nodes(trajectories, memory))
        )

    def greedy(self, past: Past, patches: int) -> tuple[np.ndarray, np.ndarray]:
        with self._lock:
            branches = self._reader.read(past, 1)
            step = partial(self._likeliest, branches, patches)
            chosen = self.runner.graphs(("greedy", branches.key, patches), step)()
        tokens, probabilities = (own.transpose(2, 0, 1)[: len(past.counts)] for own in chosen)
        return tokens, probabilities

    def _begin(self, past: Past, patches: int, seed: int) -> tuple[Hashable, Callable[[], Distributions]]:
        branches = self._reader.read(past, self._nodes.shape[1])
        return branches.key, partial(self._continue, branches, patches)

    def _continue(self, branches: Branches, patches: int) -> Distributions:
        xp, states = self._xp, _array(branches.states)[:, None]
        series, count, codes = len(states), self._nodes.shape[1], len(self._points)
        summaries, nodes = (
            self._empty((series, patches, count, last), dtype=xp.float32) for last in (codes, 2)
        )
        centres = xp.tile(self._centres, (series, patches, 1, 1))
        mean_states = []
        for patch in range(patches):
            summaries[:, patch] = shares = self._heads[0](self._summary_readout(states))
            moments = self._moments(shares)
            means = moments[..., :2]
            spreads = xp.sqrt(xp.maximum(moments[..., 2:] - means * means, self._zero))
            nodes[:, patch] = means + spreads * self._nodes[patch]
            centres[:, patch, :, 1] += over_trajectories(means)[:, 1:]
            mean_states.append(over_trajectories(states))
            if patch + 1 < patches:
                features = summary_features(nodes[:, patch]).reshape(-1, 1, PATCH_FEATURES)
                states = _array(branches.run(self._embed(features), patch)).reshape(series, count, -1)
        before = self._shape_readout(xp.stack(mean_states, 1)).reshape(series, patches, 3, -1)
        coarse = self._heads[1](self._rectified(before[:, :, :1] + self._given_centres))
        # Earlier shape tokens' features have a mean of zero, so leaving them out averages over them.
        finer = self._rectified(before[:, :, 1:] + self._given_usual)
        fine = xp.stack([self._heads[2 + level](finer[:, :, level]) for level in range(2)], 2)
        return Distributions(summaries, nodes, coarse, centres, fine)

    def _likeliest(self, branches: Branches, patches: int) -> list[Tensor]:
        """Tokens [patch, type, series], and their probabilities."""
        states, into = _array(branches.states), self._shapes_into_shapes
        tokens = self._empty((patches, TOKENS_PER_PATCH, len(states)), dtype=self._xp.int64)
        chances = self._empty(tokens.shape, dtype=self._xp.float32)

        def choose(patch: int, kind: int, inputs: Array) -> Array:
            shares = self._heads[kind](inputs)
            tokens[patch, kind], chances[patch, kind] = shares.argmax(-1), self._xp.amax(shares, -1)
            return shares

        for patch, (summary, first, second, _) in enumerate(tokens):
            shares = choose(patch, 0, self._summary_readout(states))
            points = self._points[summary]
            drift, surprise = map(torch.as_tensor, (points[:, 0], points[:, 1] - self._moments(shares)[:, 1]))
            # On a CPU a series at a time, since torch's last bits depend on a value's place in its array.
            given = (
                given_summary(drift, surprise)
                if drift.is_cuda
                else torch.stack([*map(given_summary, drift, surprise)])
            )
            before = self._shape_readout(states) + self._summary_into_shapes(_array(given))
            inputs = self._rectified(before.reshape(len(states), 3, -1))
            choose(patch, 1, inputs[:, 0])
            choose(patch, 2, inputs[:, 1] + into[0, first])
            choose(patch, 3, inputs[:, 2] + into[1, first] + into[2, second])
            if patch + 1 < patches:
                states = _array(branches.run(self._embed(summary_features(points[:, None])), patch))[:, 0]
        return [torch.as_tensor(tokens), torch.as_tensor(chances)]

    def _rectified(self, values: Array) -> Array:
        self._xp.maximum(rest := values[..., self._linear :], self._zero, out=rest)
        return values


def _embed(first: Dense, second: Dense, features: Array) -> Tensor:
    embeddings = second(first(features if isinstance(features, np.ndarray) else _array(features)))
    return torch.from_numpy(embeddings) if isinstance(embeddings, np.ndarray) else embeddings


def _array(values: Tensor) -> Array:
    return values.float() if values.is_cuda else values.float().numpy()


def _nodes(count: int, memory: float) -> np.ndarray:
    """[patch, trajectory, 2]: each one's drift and log variance, in standard deviations from their means.

    Trajectories come in pairs of a fall and a rise, each pair at its own level of volatility. Each keeps to
    its side, so its later steps are shorter: they then stay as far apart as the paths do.
    """
    levels = -(-count // 2)
    # Each level is the mean of an equal share of a normal distribution.
    edges = [0, *(NormalDist().pdf(NormalDist().inv_cdf(at / levels)) for at in range(1, levels)), 0]
    sides = np.stack(
        [np.resize([-0.8, 0.8], count) * (count > 1), (-levels * np.diff(edges)).repeat(2)[:count]], 1
    )
    apart = np.sqrt(np.cumsum(memory ** (2 * np.arange(_ROOM))))
    return ((apart - memory * np.r_[0, apart[:-1]])[:, None, None] * sides).astype(np.float32)
