"""The classical forecasters that a model must beat. They work on log returns, blind to the price level."""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev
from scipy import optimize, special
from scipy.linalg import blas

from dualcast.config import BarConfig
from dualcast.features import seasonality
from dualcast.forecaster import History
from dualcast.grammar import MAX_HORIZON

SHORT_CONTEXT = 97
PATHS = 4096
FEWEST_MOVES = 48
"""With fewer price changes than this, a model that is fitted gives the bands of `NoChange`."""
_WIDEST = 20.0
"""Times a history's own volatility: the limit on resampled shocks, and on what they raise volatility to."""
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
            forecasts[row] = history.close[-1] * np.exp(self._from_history(history, horizon, levels))
        return forecasts

    def _from_history(self, history: History, horizon: int, levels: np.ndarray) -> np.ndarray:
        return self.log_quantiles(_returns(history.close[-self.context :]), horizon, levels)


def _returns(close: np.ndarray) -> np.ndarray:
    return np.log(close[1:] / close[:-1])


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


class _Fitted(Baseline):
    """A model of volatility that is refitted at every origin and simulated forward."""

    fingerprint = f"{PATHS} paths"

    @abstractmethod
    def _simulate(
        self, unit: np.ndarray, horizon: int, levels: np.ndarray, **known: np.ndarray
    ) -> np.ndarray:
        """`log_quantiles` for returns whose mean square is 1."""

    def log_quantiles(
        self, returns: np.ndarray, horizon: int, levels: np.ndarray, **known: np.ndarray
    ) -> np.ndarray:
        if np.count_nonzero(returns) < FEWEST_MOVES:
            return NoChange().log_quantiles(returns[1 - SHORT_CONTEXT :], horizon, levels)
        scale = np.sqrt(np.mean(returns**2))
        # Rounding keeps the last bits of the price level out of the optimiser and the seed.
        return scale * self._simulate(np.round(returns / scale, 6) + 0.0, horizon, levels, **known)


class GarchT(_Fitted):
    """Zero-mean GARCH(1,1) with Student's t errors."""

    name = "garch-t"
    independent = True
    context = 500

    def _simulate(
        self, unit: np.ndarray, horizon: int, levels: np.ndarray, **known: np.ndarray
    ) -> np.ndarray:
        fit = _fit_garch(unit)
        strata, rng = _student_shocks(fit.freedom), np.random.default_rng(zlib.crc32(unit.tobytes()))
        shocks = np.empty((horizon, PATHS), np.float32)
        for row in shocks:
            row[:] = rng.permutation(strata)
        return _symmetric_quantiles(_garch_moves(fit, shocks), levels)


class ScaledGarchT(_Fitted):
    """GARCH-t on returns divided by dualcast's own per-bar scale, which then multiplies the paths."""

    name = "garch-t-scaled"
    independent = True
    context = seasonality.CONTEXT
    fitted = 999

    def context_on(self, stamps: np.ndarray, with_events: bool) -> int:
        return max(self.fitted + 1, seasonality.prices_read(stamps, with_events))

    def _from_history(self, history: History, horizon: int, levels: np.ndarray) -> np.ndarray:
        count = min(self.fitted, len(history.close) - 1)
        table, (row,) = seasonality.bar_scales([history], count, horizon)
        past, coming = np.split(table[row], [count])
        returns = _returns(history.close[-len(past) - 1 :])
        return self.log_quantiles(returns / past, horizon, levels, coming=coming)

    def _simulate(
        self, unit: np.ndarray, horizon: int, levels: np.ndarray, **known: np.ndarray
    ) -> np.ndarray:
        fit = _fit_garch(unit)
        moves = _garch_moves(fit, _shuffled(_student_shocks(fit.freedom), horizon), _WIDEST**2)
        moves *= known.get("coming", np.ones(horizon)).astype(np.float32)[:, None]
        return _symmetric_quantiles(moves, levels)


class GjrFhs(_Fitted):
    """GJR-GARCH(1,1), in which a fall may raise variance more than a rise, driven by its own past shocks."""

    name = "gjr-fhs"
    independent = True
    context = 1000

    def _simulate(
        self, unit: np.ndarray, horizon: int, levels: np.ndarray, **known: np.ndarray
    ) -> np.ndarray:
        fit, variances = _fit_gjr(unit)
        past = np.sort((unit / np.sqrt(variances)).clip(-_WIDEST, _WIDEST))
        shocks = np.interp(_strata(PATHS), _strata(len(past)), past)
        moves = _garch_moves(fit, _shuffled(shocks - shocks.mean(), horizon), _WIDEST**2)
        totals = _accumulated(moves)
        totals.sort(axis=1)
        return totals[:, (levels * PATHS).astype(int)]


class Har(_Fitted):
    """A bar's true range as a sum of its recent means, with each return in proportion to the range expected.

    Paths resample past pairs of a return and a range, each divided by what was expected, with either sign.
    """

    name = "har"
    independent = True
    context = 1000
    spans = (1, 5, 22, 66)
    """Of daily bars, a day, a week, a month and a quarter."""

    def _from_history(self, history: History, horizon: int, levels: np.ndarray) -> np.ndarray:
        returns = _returns(history.close[-self.context :])
        return self.log_quantiles(returns, horizon, levels, ranges=_true_ranges(history, returns))

    def _simulate(
        self, unit: np.ndarray, horizon: int, levels: np.ndarray, **known: np.ndarray
    ) -> np.ndarray:
        ranges = known.get("ranges", np.abs(unit))
        ranges = np.round(ranges / ranges.mean(), 6)
        weights, expected = _fit_har(ranges, self.spans)
        sizes, surprises = np.abs(unit) / expected, ranges / expected
        surprises = surprises.clip(0, _WIDEST)
        drawn = sizes.argsort(kind="stable")[(_strata(PATHS // 2) * len(sizes)).astype(int)]
        signed = np.outer([-1, 1], sizes[drawn].clip(0, _WIDEST)).ravel()
        moves = _shuffled(signed, horizon)
        coming = _shuffled(np.tile(surprises[drawn] / surprises[drawn].mean(), 2), horizon)

        # What each past range adds to each step is the same on every path.
        lags = weights[1:] @ [(np.arange(self.spans[-1]) < span) / span for span in self.spans]
        recent = np.append(ranges[::-1], np.ones(len(lags)))[: len(lags)]
        inherited = np.append(np.correlate(lags, recent, "full")[len(lags) - 1 :], np.zeros(horizon))
        base, lags = (weights[0] + inherited).astype(np.float32), lags[::-1].astype(np.float32)
        for step in range(horizon):
            since = max(step - len(lags), 0)
            level = lags[len(lags) - (step - since) :] @ coming[since:step] + base[step]
            np.minimum(level, _WIDEST, out=level)
            moves[step] *= level
            coming[step] *= level
        return _symmetric_quantiles(moves, levels)


def _true_ranges(history: History, returns: np.ndarray) -> np.ndarray:
    """From the lowest to the highest of a bar's prices and the close before. Without them, its move."""
    moves, count = np.abs(returns), len(returns)
    if history.high is None or history.low is None:
        return moves
    high, low, close = history.high[-count:], history.low[-count:], history.close[-count:]
    given, rules = (low > 0) & (high < np.inf), BarConfig()
    known = given & (low <= close * rules.rounding) & (close <= high * rules.rounding)
    # On another basis, a wide bar may still happen to enclose its close.
    if known.sum() < rules.enclosing_share * given.sum() or not moves[known].any():
        return moves
    prices = np.stack([high, low, close, history.close[-count - 1 : -1]])[:, known]
    ranges = np.log(prices.max(0) / prices.min(0))
    filled = moves * ranges.sum() / moves[known].sum()
    filled[known] = ranges
    return filled


def _fit_har(ranges: np.ndarray, spans: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The constant and each span's weight, and the range expected of each bar, for ranges whose mean is 1.

    Errors grow with the level, so each bar is weighted by its own. No weight is negative.
    """
    sums = np.concatenate([np.arange(spans[-1] + 1), spans[-1] + ranges[:-1].cumsum()])
    means = [(sums[spans[-1] :] - sums[spans[-1] - span : -span]) / span for span in spans]
    inputs = np.column_stack([np.ones(len(ranges)), *means])
    floor = 1 / _WIDEST
    expected = inputs.mean(1)
    for _ in range(2):
        weights, _ = optimize.nnls(inputs / expected[:, None], ranges / expected)
        weights[1:] /= max(weights[1:].sum(), 1)
        expected = np.maximum(inputs @ weights, floor)
    return weights, expected


# Simulation. Each step draws every one of the same equally likely shocks once (a Latin hypercube).


class _Garch(NamedTuple):
    omega: float
    alpha: float
    """The weight of a squared rise."""
    beta: float
    freedom: float
    variance: float
    """The next bar's."""
    gamma: float = 0.0
    """What a fall adds to alpha."""


def _garch_moves(fit: _Garch, shocks: np.ndarray, highest: float = 1e30) -> np.ndarray:
    """Turn shocks [step, path] into returns, in place. The default limit only keeps float32 finite."""
    variances = np.full(PATHS, fit.variance, np.float32)
    for move in shocks:
        move *= np.sqrt(variances)
        variances = fit.omega + fit.alpha * move**2 + fit.beta * variances
        if fit.gamma:
            variances += fit.gamma * np.minimum(move, 0) ** 2
        np.minimum(variances, highest, out=variances)
    return shocks


def _accumulated(moves: np.ndarray) -> np.ndarray:
    """In place, row by row, which is several times as fast as `cumsum` down the columns."""
    for step in range(1, len(moves)):
        moves[step] += moves[step - 1]
    return moves


def _symmetric_quantiles(moves: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Each path serves both tails, and the median is exactly zero."""
    distances = np.abs(_accumulated(moves), out=moves)
    distances.sort(axis=1)
    return np.sign(levels - 0.5) * distances[:, (np.abs(2 * levels - 1) * PATHS).astype(int)]


def _shuffled(shocks: np.ndarray, horizon: int) -> np.ndarray:
    """[step, path]. Every call shuffles alike, so that shocks which belong together stay together."""
    return shocks.astype(np.float32).take(_orders()[:horizon])


@cache
def _orders() -> np.ndarray:
    return np.random.default_rng(0).permuted(np.tile(np.arange(PATHS), (MAX_HORIZON, 1)), axis=1)


def _strata(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) / count


def _student_shocks(freedom: float) -> np.ndarray:
    upper = _upper_shocks(freedom, PATHS)
    return np.concatenate([-upper, upper])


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


# Fitting


class _GarchLikelihood:
    """Of omega, alpha, beta and the degrees of freedom. If `asymmetric`, falls have a second alpha."""

    def __init__(self, returns: np.ndarray, asymmetric: bool = False) -> None:
        self._returns, self.squares = returns, returns**2
        opening = self.squares[:_OPENING_BARS]
        self._before = np.average(opening, weights=Ewma.decay ** np.arange(len(opening)))
        falls = np.append(0.5, returns[:-1] < 0)
        sides = np.array([1 - falls, falls] if asymmetric else [np.ones(len(falls))])
        self._lagged = sides * np.append(self._before, self.squares[:-1])
        self._band = np.ones((2, len(returns)), order="F")

    def variances(self, omega: float, *weights: float) -> np.ndarray:
        *alphas, beta = weights
        pushes = omega + np.dot(alphas, self._lagged)
        pushes[0] += beta * self._before
        return self._carried(pushes, beta)

    def loss(self, parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log likelihood and its gradient."""
        *weights, freedom = parameters.tolist()
        count, half, variances = len(self.squares), (freedom + 1) / 2, self.variances(*weights)
        ratios = self.squares / (variances * (freedom - 2))
        tails, shares = np.log1p(ratios).sum(), ratios / (1 + ratios)
        constant = math.lgamma(freedom / 2) - math.lgamma(half) + math.log(math.pi * (freedom - 2)) / 2
        by_push = self._carried((0.5 - half * shares) / variances, weights[-1], backwards=True)
        gradient = [
            by_push.sum(),
            *self._lagged @ by_push,
            by_push[0] * self._before + by_push[1:] @ variances[:-1],
            count / 2 * (special.digamma(freedom / 2) - special.digamma(half) + 1 / (freedom - 2))
            + tails / 2
            - half * shares.sum() / (freedom - 2),
        ]
        return count * constant + np.log(variances).sum() / 2 + half * tails, np.array(gradient)

    def maximum(self) -> list[float]:
        """The start, bounds and optimiser are the arch package's, so it nearly always finds the same one."""
        sides = len(self._lagged)
        slope = np.array([0.0, *[-1 / sides] * sides, -1, 0])
        stationary = {"type": "ineq", "fun": lambda point: 1 + slope @ point, "jac": lambda _: slope}
        bounds = [(1e-8, 10), *[(0, sides)] * sides, (0, 1), (2.05, 500)]
        climb = partial(
            optimize.minimize, self.loss, method="SLSQP", jac=True, bounds=bounds, constraints=stationary
        )
        # SLSQP stalls on one history in 200, when its curvature goes wrong. A second start forgets that.
        first = climb(self._start())
        found = [fit for fit in (first, climb(first.x)) if fit.success]
        # Where the optimiser gave up may be absurd; values typical of asset returns are not.
        return min(found, key=lambda fit: fit.fun).x.tolist() if found else [0.05, *[0.05] * sides, 0.9, 5.0]

    def _start(self) -> list[float]:
        """The best of a small grid under Gaussian errors, and the freedom that its errors' kurtosis gives."""
        level = self.squares.mean()
        grid = [
            ((1 - persistence) * level, *[alpha] * len(self._lagged), persistence - alpha)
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


def _fit_garch(returns: np.ndarray) -> _Garch:
    likelihood = _GarchLikelihood(returns)
    omega, alpha, beta, freedom = likelihood.maximum()
    variance = omega + alpha * returns[-1] ** 2 + beta * likelihood.variances(omega, alpha, beta)[-1]
    return _Garch(omega, alpha, beta, freedom, variance)


def _fit_gjr(returns: np.ndarray) -> tuple[_Garch, np.ndarray]:
    """With each return's variance. Student's likelihood keeps a few wild bars from deciding the fit."""
    likelihood = _GarchLikelihood(returns, asymmetric=True)
    omega, rise, fall, beta, freedom = likelihood.maximum()
    variances = likelihood.variances(omega, rise, fall, beta)
    variance = omega + (fall if returns[-1] < 0 else rise) * returns[-1] ** 2 + beta * variances[-1]
    return _Garch(omega, rise, beta, freedom, variance, fall - rise), variances
