"""A one-pass model on one layer of its backbone, in one native call and without torch."""

import numpy as np

from dualcast.config import ModelConfig
from dualcast.features.standardise import PATCH_FEATURES, Past, columns_of, filter_settings, volatility_filter
from dualcast.model.checkpoint import Checkpoint
from dualcast.model.weights import Frozen
from dualcast.ops.backends import ONE_BLAS_THREAD, choose, native, thread_count
from dualcast.ops.dense import panels
from dualcast.ops.dynamics import Dynamics
from dualcast.runtime.base import Sample
from dualcast.runtime.one_pass import OnePassRuntime


def runs_natively(config: ModelConfig) -> bool:
    """Whether the native call covers such a model, in int8."""
    return config.vocabulary.one_pass and config.exit_layer == 1 and choose("paths", "cpu") == "cpp"


class CpuRuntime(OnePassRuntime):
    series_at_once = 4096

    def __init__(self, checkpoint: Checkpoint, backbone: Frozen) -> None:
        super().__init__(checkpoint)
        self.name, model = f"native ({native().isa()})", checkpoint.arrays("vocabulary")
        layers, embedding = (
            backbone.int8_layers(1, 1 + self.config.context_patches),
            model["folded.embedding"],
        )
        # An embedding has the rank of its inputs, so that many numbers give its length, and its keys and
        # values need no product at the backbone's width.
        with ONE_BLAS_THREAD:
            rank, short = len(embedding) - 1, np.asarray(np.linalg.qr(embedding.T, "r"))
            keys_and_values = (embedding * layers.attention_norm[0]) @ backbone.keys_and_values().T
        short = np.pad(short, ((0, rank + 1 - len(short)), (0, 0)))
        folded = np.hstack([short[:rank].T, keys_and_values])
        parts = map(panels, (model["folded.entry"][:, PATCH_FEATURES:], embedding, folded))
        self._encoder = *parts, float(short[rank, rank]) ** 2, panels(self.tables.heads.readout), layers
        self._settings, self._filter = filter_settings(self.config), volatility_filter(self.config)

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
        quantiles, rise, deviations, readouts, scales, start = native().forecast_windows(
            self._settings,
            self._encoder,
            self.tables.packed,
            columns_of(past.windows),
            past.windows.ends,
            past.counts,
            *past.scales,
            past.context,
            self.tables.marks(seed, paths, horizon),
            paths,
            horizon,
            levels,
            volatility,
            thread_count(),
        )
        sample = self._sample(quantiles, rise, readouts, Dynamics(scales, start, self._filter), seed, paths)
        return sample._replace(volatility=deviations) if volatility else sample
