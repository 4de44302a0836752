"""What every decoder does with a runner: lay prompts out in its cache, continue them, and draw tokens."""

from collections.abc import Sequence
from functools import lru_cache, reduce

import numpy as np
import torch
from torch import Tensor

from dualcast.decode.runners import Runner
from dualcast.model.vocabulary import Vocabulary, rectify
from dualcast.ops import head_sample
from dualcast.ops.decoder import SEGMENT, project

UNIFORM_BITS = 24  # Exact in float32.


class Branches:
    """Prompts that are read once, each with `count` continuations of up to `room` positions."""

    def __init__(
        self,
        runner: Runner,
        prompts: Tensor,
        lengths: Sequence[int] | np.ndarray,
        count: int,
        room: int,
        *,
        every: bool = False,
    ) -> None:
        """`prompts` holds their embeddings end to end, [position, width]."""
        self._runner, device = runner, prompts.device
        sizes, span = np.asarray(lengths), _whole_segments(np.array(room))
        cells = _whole_segments(sizes) + count * span
        starts, ends = cells.cumsum() - cells, sizes.cumsum()
        runner.reserve(int(cells.sum()))

        rows = np.zeros((ends[-1], 4), np.int32)
        rows[:, 2] = starts.repeat(sizes)
        rows[:, 3] = np.arange(len(rows)) - (ends - sizes).repeat(sizes)
        last = None if every else torch.from_numpy(ends - 1).to(device)
        self.states = runner(prompts, torch.from_numpy(rows).to(device), last)
        """[prompt, width]: the state after each prompt, or after `every` position."""

        origins = np.zeros((len(sizes), count, 4), np.int32)
        origins[..., 0], origins[..., 1] = starts[:, None], sizes[:, None]
        origins[..., 2] = (starts + _whole_segments(sizes))[:, None] + span * np.arange(count)
        self._origins = torch.from_numpy(origins.reshape(-1, 1, 4)).to(device)

    def run(self, embeddings: Tensor, offsets: Tensor | int, which: Tensor | slice = slice(None)) -> Tensor:
        """The states of embeddings [branch, n, width], placed at offsets [branch, n] in the chosen branches.

        What stood there before is replaced.
        """
        rows = self._origins[which].expand(-1, embeddings.shape[1], -1).clone()
        rows[..., 3] = offsets
        return self._runner(embeddings.flatten(0, 1), rows.flatten(0, 1)).unflatten(0, rows.shape[:2])


def _whole_segments(cells: np.ndarray) -> np.ndarray:
    return -(-cells // SEGMENT) * SEGMENT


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


def over_trajectories(values: np.ndarray) -> np.ndarray:
    """The mean over the second axis of [series, trajectory, ...], summed in one order whatever the batch."""
    return reduce(np.add, values.swapaxes(0, 1)) / np.float32(values.shape[1])


@lru_cache(maxsize=8)
def sobol(count: int, dimensions: int) -> np.ndarray:
    """Points [count, dimension] as integers of UNIFORM_BITS. The first dimensions are the most even."""
    points = torch.quasirandom.SobolEngine(dimensions, scramble=True, seed=0).draw(count, dtype=torch.float64)
    return (points.numpy() * 2**UNIFORM_BITS).astype(np.int32)


def shifted(points: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Sobol points [count, ...] as uniforms. A random digital shift makes each, taken alone, a fair draw."""
    shift = random.integers(2**UNIFORM_BITS, size=points.shape[1:], dtype=np.int32)
    return ((points ^ shift) / 2**UNIFORM_BITS).astype(np.float32)
