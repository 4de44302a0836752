"""dualcast-mini without its network: the baseline that shows what the network adds."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from dualcast import storage
from dualcast.config import ModelConfig, canonical
from dualcast.data import Windows
from dualcast.features import seasonality
from dualcast.features.standardise import Past
from dualcast.forecaster import History
from dualcast.grammar import MAX_HORIZON, PATCH
from dualcast.model.checkpoint import BUNDLED

PATHS, FREEDOM = 4096, 5
_STRATA = (np.arange(PATHS) + 0.5) / PATHS
_AT_ONCE = 8
"""Series whose paths stay in the processor's cache."""


class FilteredT:
    """The bundled model's filters, driven by Student's t shocks in place of its tokens."""

    name = "filtered-t"
    independent = True

    def __init__(self) -> None:
        self._config = storage.load_part(BUNDLED, "model", ModelConfig)[0].sampling
        self._fewest = self._config.context_patches * PATCH + 1
        self.context = max(self._fewest, seasonality.CONTEXT)
        self.fingerprint = canonical([self._config, PATHS, FREEDOM])
        # Each step draws every stratum once, and each path has a mirror image, so noise calls no direction.
        upper = special.stdtrit(FREEDOM, _STRATA[PATHS // 2 :]) * np.sqrt(1 - 2 / FREEDOM)
        random, shape = np.random.default_rng(0), (MAX_HORIZON, len(upper))
        half = random.permuted(np.broadcast_to(upper, shape), axis=1) * random.choice([-1, 1], shape)
        self._shocks = np.hstack([half, -half]).astype(np.float32)

    def context_on(self, stamps: np.ndarray, with_events: bool) -> int:
        return max(self._fewest, seasonality.prices_read(stamps, with_events))

    def predict(self, histories: Sequence[History], horizon: int, quantiles: Sequence[float]) -> np.ndarray:
        """Price quantiles, [series, step, quantile]."""
        dynamics = Past(Windows.of(histories), horizon, self._config).dynamics
        below, share = np.divmod(np.interp(quantiles, _STRATA, np.arange(PATHS)), 1)
        ranks = below.astype(int) + np.array([[0], [1]]) * (share > 0)
        returns = np.empty((len(histories), horizon, len(share)))
        for first in range(0, len(histories), _AT_ONCE):
            rows = slice(first, first + _AT_ONCE)
            own = dynamics.take(rows, horizon)
            # Where the network would forecast each patch's volatility, take the filter's slow mean.
            sizes = np.sqrt(own.start[:, 4, None, None]).repeat(-(-horizon // PATCH), 1)
            for step, totals in enumerate(own.totals(sizes[:, :1] * self._shocks[:horizon], sizes)):
                returns[rows, step] = (np.sort(totals)[:, ranks] * [1 - share, share]).sum(1)
        return np.array([history.close[-1] for history in histories])[:, None, None] * np.exp(returns)
