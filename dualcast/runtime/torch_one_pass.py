"""A one-pass model on torch: the reference of the native call, and what runs on a GPU or at any depth."""

import numpy as np
import torch
from torch import Tensor

from dualcast.decode.graphs import padded
from dualcast.decode.patchwise import PatchReader
from dualcast.decode.runners import make_runner
from dualcast.distributed import ForkSafeLock
from dualcast.features.standardise import Past
from dualcast.model.checkpoint import Checkpoint
from dualcast.model.patchwise import PatchEmbedding
from dualcast.model.weights import Frozen
from dualcast.ops.dense import Dense
from dualcast.ops.forecast import simulate
from dualcast.ops.forecast_torch import placed_tables, simulate_tensors
from dualcast.runtime.base import Sample
from dualcast.runtime.one_pass import OnePassRuntime

_MOST_VALUES = 2**25
"""Returns of paths on a GPU at once. Each takes about 20 bytes there."""


class TorchOnePassRuntime(OnePassRuntime):
    def __init__(self, checkpoint: Checkpoint, backbone: Frozen, int8: bool) -> None:
        super().__init__(checkpoint)
        vocabulary, positions = checkpoint.vocabulary.to(backbone.device), 1 + self.config.context_patches
        assert isinstance(vocabulary, PatchEmbedding)
        self.runner = make_runner(backbone, checkpoint.config.exit_layer, positions, int8)
        self._reader, self._lock = PatchReader(self.runner, vocabulary), ForkSafeLock()
        self.name, self.series_at_once = self.runner.name, self._reader.series_at_once
        self._placed = placed_tables(self.tables, backbone.device)
        self._readout = Dense(self._placed.heads.readout[:-1].T, self._placed.heads.readout[-1])

    def sample(
        self,
        past: Past,
        horizon: int,
        levels: np.ndarray,
        seed: int,
        paths: int,
        *,
        shares: bool = False,
        volatility: bool = False,
    ) -> Sample:
        dynamics, graphs = past.dynamics, self.runner.graphs
        with self._lock:
            branches = self._reader.read(past, 0)
            if graphs.device.type == "cpu":
                readouts = self._readout(branches.states.float().numpy())
                quantiles, rise, _, _ = simulate(
                    self.tables, readouts, dynamics, seed, paths, horizon, levels
                )
                return self._sample(quantiles, rise, readouts, dynamics, seed, paths)

            def draw(scales: Tensor, start: Tensor, marks: Tensor, levels: Tensor) -> list[Tensor]:
                there, readouts = (
                    dynamics._replace(scales=scales, start=start),
                    self._readout(branches.states.float()),
                )
                ahead, parts = scales.shape[1], []
                for first in range(0, len(start), size := max(_MOST_VALUES // (ahead * paths), 1)):
                    own = readouts[first : first + size], there.take(slice(first, first + size), ahead)
                    parts.append(simulate_tensors(self._placed, *own, marks, levels)[:2])
                return [*map(torch.cat, zip(*parts, strict=True)), readouts]

            count, marks = len(past.counts), self.tables.marks(seed, paths, horizon)[..., :paths].copy()
            arrays = *(padded(own, graphs.size(count)) for own in dynamics[:2]), marks, levels.copy()
            quantiles, rise, readouts = (
                own[:count] for own in graphs(("paths", branches.key), draw, *arrays)()
            )
        return self._sample(quantiles[:, :horizon], rise[:, :horizon], readouts.copy(), dynamics, seed, paths)
