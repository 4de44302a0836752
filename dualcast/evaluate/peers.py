"""Published time-series foundation models, for comparison. They need the `peers` extra."""

import logging
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from typing import Any

import numpy as np

from dualcast.errors import BackendError, CheckpointError
from dualcast.forecaster import History
from dualcast.grammar import DECILES, MAX_HORIZON
from dualcast.ops.backends import needs_torch

CONTEXT = 512


class Peer(ABC):
    """Prices go in as multiples of the last one, so that float32 serves a price of any size."""

    name: str
    package: str
    repository: str
    limit: int
    """The most prices that it can read."""
    is_fixed = False
    """Whether its context was asked for, and so is not matched to the other models'."""
    lowest_level = DECILES[0]
    """It was trained on no quantile further out."""

    def __init__(self, context: int = CONTEXT, device: str | None = None) -> None:
        self.context = min(context, self.limit)
        try:
            version = metadata.version(self.package)
        except metadata.PackageNotFoundError as error:
            raise BackendError(f"{self.name} needs {self.package}: pip install 'dualcast[peers]'") from error
        self.fingerprint = f"{self.repository} on {self.package} {version}"
        try:
            with needs_torch(self.name):
                self._model = self._load(device)
        except OSError as error:
            raise CheckpointError(f"cannot load {self.repository}: {error}") from error

    @abstractmethod
    def _load(self, device: str | None) -> Any: ...

    @abstractmethod
    def _forecast(self, inputs: list[np.ndarray], horizon: int, quantiles: list[float]) -> np.ndarray: ...

    def predict(self, histories: Sequence[History], horizon: int, quantiles: Sequence[float]) -> np.ndarray:
        """Price quantiles, [series, step, quantile]."""
        inputs = [(h.close[-self.context :] / h.close[-1]).astype(np.float32) for h in histories]
        last = np.array([history.close[-1] for history in histories])
        return last[:, None, None] * self._forecast(inputs, horizon, list(quantiles))


class _Chronos(Peer):
    package = "chronos-forecasting"

    def _load(self, device: str | None) -> Any:
        from chronos import BaseChronosPipeline

        from dualcast.model.backbone import pick_device

        return BaseChronosPipeline.from_pretrained(self.repository, device_map=str(pick_device(device)))

    def _forecast(self, inputs: list[np.ndarray], horizon: int, quantiles: list[float]) -> np.ndarray:
        import torch

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "We recommend keeping prediction length")
            forecasts, _ = self._model.predict_quantiles(
                list(map(torch.from_numpy, inputs)), horizon, quantiles
            )
        return np.stack([forecast.reshape(horizon, -1).numpy() for forecast in forecasts])


class Chronos2(_Chronos):
    name = "chronos-2"
    repository = "amazon/chronos-2"
    limit = 8192
    lowest_level = 0.01
    independent = True


class ChronosBolt(_Chronos):
    """Past 64 steps it reads its own forecast."""

    name = "chronos-bolt-tiny"
    repository = "amazon/chronos-bolt-tiny"
    limit = 2048
    independent = True


@contextmanager
def _root_logger_kept() -> Iterator[None]:
    """timesfm logs to the root logger, which would set itself up and then repeat every note of ours."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


class TimesFM(Peer):
    """With the settings that its makers recommend. It chooses its own device."""

    name = "timesfm-2.5"
    package = "timesfm"
    repository = "google/timesfm-2.5-200m-pytorch"
    limit = 16_384 - 2 * MAX_HORIZON
    independent = True

    @_root_logger_kept()
    def _load(self, device: str | None) -> Any:
        import timesfm

        return timesfm.TimesFM_2p5_200M_torch.from_pretrained(self.repository, torch_compile=False)

    @_root_logger_kept()
    def _forecast(self, inputs: list[np.ndarray], horizon: int, quantiles: list[float]) -> np.ndarray:
        import timesfm

        # This only binds the settings. It is redone for each batch, which would otherwise be padded.
        self._model.compile(
            timesfm.ForecastConfig(
                max_context=self.context,
                max_horizon=horizon,
                per_core_batch_size=len(inputs),
                normalize_inputs=True,
                use_continuous_quantile_head=True,
                force_flip_invariance=True,
                infer_is_positive=True,
                fix_quantile_crossing=True,
            )
        )
        _, mean_and_deciles = self._model.forecast(horizon, inputs)
        between = np.array([np.interp(quantiles, DECILES, one) for one in np.eye(len(DECILES))])
        return mean_and_deciles[..., 1:] @ between
