"""The simple forecasters that any model must beat. They work on log returns, blind to the price level."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, partial
from itertools import product

import numpy as np
from numpy.polynomial import chebyshev
from scipy import optimize, special
from scipy.linalg import blas

from dualcast.forecaster import History

SHORT_CONTEXT = 97
_OPENING_BARS = 75
"""GARCH's variance before the first bar is a decaying mean of this many squared returns."""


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
    independent = True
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
        upper = _upper_shocks(freedom, self.paths)
        shocks, rng = np.concatenate([-upper, upper]), np.random.default_rng(zlib.crc32(unit.tobytes()))
        variances, total = np.full(self.paths, variance), np.zeros(self.paths)
        distances = np.empty((horizon, self.paths), dtype=np.float32)
        for distance in distances:
            move = np.sqrt(variances) * rng.permutation(shocks)
            variances = omega + alpha * move**2 + beta * variances
            total += move
            np.abs(total, out=distance)

        # The distribution is symmetric, so each path serves both tails and the median is exactly zero.
        distances.sort(axis=1)
        ranks = (np.abs(2 * levels - 1) * self.paths).astype(int)
        return scale * np.sign(levels - 0.5) * distances[:, ranks]


def _upper_shocks(freedom: float, paths: int) -> np.ndarray:
    """The middles of the upper half of `paths` equally likely strata of Student's t, at unit variance."""
    levels, spread = _interpolation(paths)
    return np.sinh(spread @ np.arcsinh(special.stdtrit(freedom, levels))) * np.sqrt(1 - 2 / freedom)


@cache
def _interpolation(paths: int, nodes: int = 32) -> tuple[np.ndarray, np.ndarray]:
    """A few levels, and the matrix that takes a smooth function from them to every upper stratum.

    Inverting t at each stratum takes longer than the fit. Its quantile's arcsinh is nearly a parabola in the
    normal's quantile, and Chebyshev's nodes give it to nine digits.
    """
    normal = special.ndtri(0.5 + (np.arange(paths // 2) + 0.5) / paths)
    points = chebyshev.chebpts1(nodes)
    known, wanted = (chebyshev.chebvander(at, nodes - 1) for at in (points, 2 * normal / normal[-1] - 1))
    return special.ndtr((points + 1) / 2 * normal[-1]), wanted @ np.linalg.inv(known)


class _GarchLikelihood:
    """Of omega, alpha, beta and the degrees of freedom, given returns."""

    def __init__(self, returns: np.ndarray) -> None:
        self._returns, self.squares = returns, returns**2
        opening = self.squares[:_OPENING_BARS]
        self._before = np.average(opening, weights=Ewma.decay ** np.arange(len(opening)))
        self._lagged = np.append(self._before, self.squares[:-1])
        self._band = np.ones((2, len(returns)), order="F")

    def variances(self, omega: float, alpha: float, beta: float) -> np.ndarray:
        pushes = omega + alpha * self._lagged
        pushes[0] += beta * self._before
        return self._carried(pushes, beta)

    def loss(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log likelihood and its gradient."""
        omega, alpha, beta, freedom = parameters.tolist()
        count, half, variances = len(self.squares), (freedom + 1) / 2, self.variances(omega, alpha, beta)
        ratios = self.squares / (variances * (freedom - 2))
        tails, shares = np.log1p(ratios).sum(), ratios / (1 + ratios)
        constant = math.lgamma(freedom / 2) - math.lgamma(half) + math.log(math.pi * (freedom - 2)) / 2
        by_push = self._carried((0.5 - half * shares) / variances, beta, backwards=True)
        gradient = [
            by_push.sum(),
            by_push @ self._lagged,
            by_push[0] * self._before + by_push[1:] @ variances[:-1],
            count / 2 * (special.digamma(freedom / 2) - special.digamma(half) + 1 / (freedom - 2))
            + tails / 2
            - half * shares.sum() / (freedom - 2),
        ]
        return count * constant + np.log(variances).sum() / 2 + half * tails, np.array(gradient)

    def start(self) -> list[float]:
        """The best of a small grid under Gaussian errors, and the freedom that its errors' kurtosis gives."""
        level = self.squares.mean()
        grid = [
            ((1 - persistence) * level, alpha, persistence - alpha)
            for alpha, persistence in product((0.01, 0.05, 0.1, 0.2), (0.5, 0.7, 0.9, 0.98))
        ]
        variances = np.array([self.variances(*point) for point in grid])
        best = (np.log(variances) + self.squares / variances).sum(1).argmin()
        errors = self._returns / np.sqrt(variances[best])
        deviations = (errors - errors.mean()) ** 2
        kurtosis = np.mean(deviations**2) / deviations.mean() ** 2
        return [*grid[best], (4 * kurtosis - 6) / (kurtosis - 3) if kurtosis > 3.75 else 12.0]

    def _carried(self, values: np.ndarray, beta: float, backwards: bool = False) -> np.ndarray:
        """Each value plus beta times the result before it, solved as a banded triangular system."""
        self._band[1] = -beta
        return blas.dtbsv(1, self._band, values, lower=True, trans=backwards, diag=True)


def _fit_garch(returns: np.ndarray) -> tuple[float, float, float, float, float]:
    """Omega, alpha, beta, the degrees of freedom and the next bar's variance, for unit-variance returns.

    The start, bounds and optimiser are the arch package's, so it nearly always finds the same optimum.
    """
    likelihood = _GarchLikelihood(returns)
    slope = np.array([0.0, -1, -1, 0])
    stationary = {"type": "ineq", "fun": lambda parameters: 1 + slope @ parameters, "jac": lambda _: slope}
    bounds = [(1e-8, 10), (0, 1), (0, 1), (2.05, 500)]
    climb = partial(
        optimize.minimize, likelihood.loss, method="SLSQP", jac=True, bounds=bounds, constraints=stationary
    )
    # SLSQP stalls on about one history in 200, when its curvature goes wrong. A second start forgets that.
    first = climb(likelihood.start())
    found = [fit for fit in (first, climb(first.x)) if fit.success]
    # Where the optimiser gave up may be absurd; values typical of asset returns are not.
    omega, alpha, beta, freedom = min(found, key=lambda fit: fit.fun).x if found else (0.05, 0.05, 0.9, 5.0)
    variance = omega + alpha * returns[-1] ** 2 + beta * likelihood.variances(omega, alpha, beta)[-1]
    return omega, alpha, beta, freedom, variance
