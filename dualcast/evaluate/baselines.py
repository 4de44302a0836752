"""The simple forecasters that any model must beat. They work on log returns, blind to the price level."""

import warnings
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from scipy import special

from dualcast.errors import BackendError
from dualcast.forecaster import History

SHORT_CONTEXT = 97


class Baseline(ABC):
    """A forecaster that treats one series at a time."""

    name: str
    context: int = SHORT_CONTEXT

    @abstractmethod
    def log_quantiles(self, returns: np.ndarray, horizon: int, levels: np.ndarray) -> np.ndarray:
        """Quantiles of the log return since the origin, [step, quantile]."""

    def predict(self, histories: Sequence[History], horizon: int, quantiles: Sequence[float]) -> np.ndarray:
        """Price quantiles, [series, step, quantile]."""
        levels = np.asarray(quantiles, dtype=np.float64)
        forecasts = np.empty((len(histories), horizon, len(levels)))
        for row, history in enumerate(histories):
            close = history.close[-self.context :]
            returns = np.log(close[1:] / close[:-1])
            forecasts[row] = close[-1] * np.exp(self.log_quantiles(returns, horizon, levels))
        return forecasts


def random_walk(drift: float, volatility: float, horizon: int, levels: np.ndarray) -> np.ndarray:
    """Quantiles of a Gaussian random walk, [step, quantile]."""
    steps = np.arange(1, horizon + 1)[:, None]
    return drift * steps + volatility * np.sqrt(steps) * special.ndtri(levels)


class NoChange(Baseline):
    """The last price, with Gaussian bands from the standard deviation of recent returns."""

    name = "no-change"

    def log_quantiles(self, returns: np.ndarray, horizon: int, levels: np.ndarray) -> np.ndarray:
        return random_walk(0.0, returns.std(ddof=1), horizon, levels)


class Drift(Baseline):
    """The mean of recent returns carried forward, with the bands of `NoChange`."""

    name = "drift"

    def log_quantiles(self, returns: np.ndarray, horizon: int, levels: np.ndarray) -> np.ndarray:
        return random_walk(returns.mean(), returns.std(ddof=1), horizon, levels)


class Ewma(Baseline):
    """The last price, with Gaussian bands from an exponentially weighted variance (RiskMetrics' decay)."""

    name = "ewma"
    decay = 0.94

    def log_quantiles(self, returns: np.ndarray, horizon: int, levels: np.ndarray) -> np.ndarray:
        variance = np.average(returns**2, weights=self.decay ** np.arange(len(returns))[::-1])
        return random_walk(0.0, np.sqrt(variance), horizon, levels)


class GarchT(Baseline):
    """Zero-mean GARCH(1,1) with Student's t errors, refitted at every origin and simulated forward.

    A history too short or too flat to fit gets the bands of `NoChange`.
    """

    name = "garch-t"
    context = 500
    paths = 4096
    fewest_moves = 48

    @property
    def fingerprint(self) -> str:
        return f"{self.paths} paths"

    def log_quantiles(self, returns: np.ndarray, horizon: int, levels: np.ndarray) -> np.ndarray:
        if np.count_nonzero(returns) < self.fewest_moves:
            return NoChange().log_quantiles(returns[1 - SHORT_CONTEXT :], horizon, levels)
        scale = np.sqrt(np.mean(returns**2))
        # Rounding keeps the last bits of the price level out of the optimiser and the seed.
        unit = np.round(returns / scale, 6) + 0.0
        omega, alpha, beta, freedom, variance = _fit_garch(unit)

        # Each step draws every one of the same equally likely shocks once (a Latin hypercube).
        upper = special.stdtrit(freedom, 0.5 + (np.arange(self.paths // 2) + 0.5) / self.paths)
        shocks = np.concatenate([-upper, upper]) * np.sqrt(1 - 2 / freedom)
        rng = np.random.default_rng(zlib.crc32(unit.tobytes()))
        variances, total = np.full(self.paths, variance), np.zeros(self.paths)
        distances = np.empty((horizon, self.paths), dtype=np.float32)
        for step in range(horizon):
            move = np.sqrt(variances) * rng.permutation(shocks)
            variances = omega + alpha * move**2 + beta * variances
            total += move
            distances[step] = np.abs(total)

        # The distribution is symmetric, so each path serves both tails and the median is exactly zero.
        distances.sort(axis=1)
        ranks = (np.abs(2 * levels - 1) * self.paths).astype(int)
        return scale * np.sign(levels - 0.5) * distances[:, ranks]


def _fit_garch(returns: np.ndarray) -> tuple[float, float, float, float, float]:
    """Omega, alpha, beta, the degrees of freedom and the next bar's variance, for unit-variance returns."""
    try:
        from arch import arch_model
    except ImportError as error:
        raise BackendError("garch-t needs the arch package: pip install arch") from error

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = arch_model(returns, mean="zero", dist="t", rescale=False)
        estimate = model.fit(disp="off", show_warning=False)
        # Where the optimiser gave up may be absurd; values typical of asset returns are not.
        fit = model.fix([0.05, 0.05, 0.9, 5.0]) if estimate.convergence_flag else estimate
    omega, alpha, beta, freedom = fit.params
    variance = omega + alpha * returns[-1] ** 2 + beta * np.asarray(fit.conditional_volatility)[-1] ** 2
    return omega, alpha, beta, freedom, variance
