"""Decoding with a position for each patch: one pass a patch, and no draft.

Paths are matched to trajectories by their summaries alone. So a trajectory here has no shapes, which training
has taught the model to do without, and its summaries are not drawn: they are fixed nodes that span the
distribution. Nothing in it depends on the seed.
"""

import threading
from statistics import NormalDist

import numpy as np
import torch

from dualcast.decode.branches import Branches, over_trajectories
from dualcast.decode.runners import Runner
from dualcast.grammar import MAX_HORIZON, PATCH, TOKENS_PER_PATCH
from dualcast.model.patchwise import TRAITS, PatchVocabulary, describe, given_summary, summary_traits
from dualcast.model.whitening import Past
from dualcast.ops.paths import MEMORY, Dense, Distributions

_CENTRES = np.array(
    [(drift, surprise) for drift in (-1.2, 0, 1.2) for surprise in (-0.5, 0.4, 1.5)], np.float32
)
"""The summaries at which L0 is worked out. A large move in a wild patch is mostly one bar's."""
_ROOM = MAX_HORIZON // PATCH


class PatchDecoder:
    @torch.no_grad()
    def __init__(self, runner: Runner, vocabulary: PatchVocabulary, trajectories: int) -> None:
        assert vocabulary.readout is not None
        self.runner, self._device = runner, vocabulary.unit.device
        self._points = _on_host(vocabulary.points)
        self.series_at_once = 1 if runner.series_at_once == 1 else 4 * runner.series_at_once
        first, second = vocabulary.entry()
        self._entry = Dense(*first, rectified=TRAITS), Dense(*second)
        weight, bias = vocabulary.readout.folded()
        self._linear = weight.shape[1] // 4
        self._summary_readout = Dense(weight[0], bias[0], rectified=self._linear)
        self._shape_readout = Dense(weight[1:].flatten(0, 1), bias[1:].flatten())
        self._heads = [Dense(*head, softmax=True) for head in zip(*vocabulary.heads(), strict=True)]
        self._moments = Dense(torch.cat([vocabulary.points, vocabulary.points.square()], 1).T)
        self._summary_into_shapes = Dense(vocabulary.summary_into_shapes.mT.flatten(0, 1))
        self._shapes_into_shapes = _on_host(vocabulary.earlier_shapes())
        given = given_summary(*torch.tensor([*_CENTRES.tolist(), [0.6, 0]]).T).numpy()
        given[-1, 0] = 0  # The usual summary moves either way.
        offsets = self._summary_into_shapes(given).reshape(len(given), 3, -1)
        self._given_centres, self._given_usual = offsets[:-1, 0], offsets[-1, 1:]
        self._nodes = _nodes(trajectories)
        self._lock = threading.Lock()

    def distributions(self, past: Past, patches: int, seed: int) -> Distributions:
        series, count, codes = len(past.lengths), self._nodes.shape[1], len(self._points)
        summaries = np.empty((series, patches, count, codes), np.float32)
        nodes = np.empty((series, patches, count, 2), np.float32)
        centres = np.tile(_CENTRES, (series, patches, 1, 1))
        mean_states = []
        with self._lock:
            branches = self._read(past, count)
            states = _on_host(branches.states)[:, None]
            for patch in range(patches):
                summaries[:, patch] = shares = self._heads[0](self._summary_readout(states))
                moments = self._moments(shares)
                means = moments[..., :2]
                spreads = np.sqrt(np.maximum(moments[..., 2:] - means * means, 0))
                nodes[:, patch] = means + spreads * self._nodes[patch]
                centres[:, patch, :, 1] += over_trajectories(means)[:, 1:]
                mean_states.append(over_trajectories(states))
                if patch + 1 < patches:
                    traits = summary_traits(nodes[:, patch]).reshape(-1, 1, TRAITS)
                    states = _on_host(branches.run(self._embed(traits), patch)).reshape(series, count, -1)
        before = self._shape_readout(np.stack(mean_states, 1)).reshape(series, patches, 3, -1)
        coarse = self._heads[1](self._rectified(before[:, :, :1] + self._given_centres))
        # Earlier shape tokens' features have a mean of zero, so leaving them out averages over them.
        finer = self._rectified(before[:, :, 1:] + self._given_usual)
        fine = np.stack([self._heads[2 + level](finer[:, :, level].copy()) for level in range(2)], 2)
        return Distributions(summaries, nodes, coarse, centres, fine)

    def greedy(self, past: Past, patches: int) -> np.ndarray:
        """The likeliest token each time, [series, patch, type]."""
        tokens = np.zeros((patches, TOKENS_PER_PATCH, len(past.lengths)), np.int64)
        with self._lock:
            branches = self._read(past, 1)
            states = _on_host(branches.states)
            for patch, (summary, first, second, third) in enumerate(tokens):
                shares = self._heads[0](self._summary_readout(states))
                summary[:] = shares.argmax(-1)
                points = self._points[summary]
                relative = points - self._moments(shares)[:, :2] * np.array([0, 1], np.float32)
                # A series at a time, since torch's last bits depend on a value's place in its array.
                given = np.stack([given_summary(*torch.from_numpy(own)).numpy() for own in relative])
                before = self._shape_readout(states) + self._summary_into_shapes(given)
                inputs, into = self._rectified(before.reshape(len(states), 3, -1)), self._shapes_into_shapes
                first[:] = self._heads[1](inputs[:, 0]).argmax(-1)
                second[:] = self._heads[2](inputs[:, 1] + into[0, first]).argmax(-1)
                third[:] = self._heads[3](inputs[:, 2] + into[1, first] + into[2, second]).argmax(-1)
                if patch + 1 < patches:
                    states = _on_host(branches.run(self._embed(summary_traits(points[:, None])), patch))[:, 0]
        return tokens.transpose(2, 0, 1)

    def _read(self, past: Past, count: int) -> Branches:
        real = np.arange(1 + past.whitened.values.shape[1]) <= past.lengths[:, None]
        traits = np.zeros((*real.shape, TRAITS), np.float32)
        traits[:, 1:] = describe(past.whitened)
        return Branches(self.runner, self._embed(traits[real]), 1 + past.lengths, count, _ROOM)

    def _embed(self, traits: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(self._entry[1](self._entry[0](traits))).to(self._device)

    def _rectified(self, values: np.ndarray) -> np.ndarray:
        np.maximum(values[..., self._linear :], 0, out=values[..., self._linear :])
        return values


def _nodes(count: int) -> np.ndarray:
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
    apart = np.sqrt(np.cumsum(MEMORY ** (2 * np.arange(_ROOM))))
    return ((apart - MEMORY * np.r_[0, apart[:-1]])[:, None, None] * sides).astype(np.float32)


def _on_host(states: torch.Tensor) -> np.ndarray:
    return states.float().cpu().numpy()
