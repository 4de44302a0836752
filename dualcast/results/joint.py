"""Joint paths: each series keeps its own values at each step, in the order of a simulated market's.

A model draws every series with the same random numbers, so its own paths say nothing about dependence.
Random numbers are used step by step here, so a shorter forecast's paths are the start of a longer one's.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import count, islice
from operator import call
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dualcast.data.alignment import Cohort, cohorts_of, lengthened, strays_of
from dualcast.data.panel import Panel, Windows
from dualcast.display import named_reasons
from dualcast.features.seasonality import own_event_factors
from dualcast.ops.backends import ONE_BLAS_THREAD, thread_count
from dualcast.ops.forecast import Marginals
from dualcast.results.dependence import Dependence, dependence_of
from dualcast.seasonality_config import SeasonalityConfig

_DEGREES = 5.0
"""Of the Student's t whose one scale all series share, so that they crash together. 10 scores the same."""
_REACTION, _MEMORY, _LEVERAGE = 0.08, 0.88, 0.6
"""That scale follows a GJR-GARCH, whose clustering is about that of a model's own paths."""
_WILDEST = 5.0  # Of its variance. A wilder path would leap from the lowest value to the highest.
_POOL = 32
"""Random numbers for each series and step. A series reads its own shocks from its own place among them."""
_FEW = 32
"""Up to so many series, their own shocks are drawn as factors are, and so freed of chance correlations."""
_AT_ONCE = 2**16
"""Values that are worked on together, so that they stay in the cache."""
_MADE_AT_ONCE = 2**20  # Returns of the series' own paths.
_MOST_KEPT = 2**22  # Random numbers: 16 MB.
_MEASURED = 256  # The paths from which the size of a step is taken.
_LARGEST_LOG_PRICE = 700.0


class PathSource(Protocol):
    """Plain data from which each series' own paths can be made."""

    def marginals(self, rows: slice, steps: np.ndarray, kept: int) -> Marginals:
        """Of some series that it has, at some rising steps, with up to `kept` walks."""

    @property
    def number(self) -> int:
        """Of paths."""

    @property
    def persistence(self) -> np.ndarray:
        """[series]: the share of a step's return that the next repeats."""

    @property
    def seasonality(self) -> SeasonalityConfig | None:
        """By which the paths were widened at events, if they were."""


@dataclass(frozen=True, eq=False)
class Joint:
    """A forecast's paths in log returns since the origin. Steps count from 1."""

    histories: Windows
    source: PathSource
    horizon: int
    seed: int
    earlier: Panel | None
    """As `earlier_bars` gives them."""

    @cached_property
    def _pasts(self) -> Windows:
        return lengthened(self.histories, self.earlier)

    @property
    def last_close(self) -> np.ndarray:
        return self.histories.last_close

    @cached_property
    def cohorts(self) -> list[Cohort]:
        return cohorts_of(self._pasts)

    def strays(self) -> dict[str, str]:
        """The series that cannot be aligned with most of the others, and why."""
        return strays_of(self.histories, self.cohorts, np.arange(len(self.histories)))

    @cached_property
    def whole(self) -> np.ndarray:
        """[series, step, path]"""
        return self.at(range(1, self.horizon + 1))

    def prices(self) -> np.ndarray:
        """[series, path, step]"""
        returns, last_close = self.whole, self.last_close
        prices = np.empty(returns.shape)

        def fill(block: slice) -> None:
            prices_from(last_close[block], returns[block], prices[block])

        with threads() as each:
            each(fill, blocks_of(returns))
        return prices.swapaxes(1, 2)

    def at(self, steps: Sequence[int] | np.ndarray, *, together: bool = True) -> np.ndarray:
        """[series, step, path] at some rising steps. Unless `together`, the paths are in no useful order."""
        wanted, source = np.asarray(steps, np.int64), self.source
        if "whole" in vars(self):
            return self.whole[:, wanted - 1]
        if not together:
            return self._own(wanted)[0]
        if len(self.histories) == 1:
            return source.marginals(slice(0, 1), wanted, source.number).paths(wanted)
        with threads() as each:
            jobs: list[Callable[[], Any]] = [partial(self._own, wanted), lambda: self._dependences]
            (values, sizes), dependences = each(call, jobs)
            events = np.ones_like(sizes)
            if source.seasonality:
                events[:] = own_event_factors(self.histories, sizes.shape[1], source.seasonality)
            for number, (cohort, dependence) in enumerate(zip(self.cohorts, dependences, strict=True)):
                rows, seed, paths = cohort.rows, (self.seed, number), values.shape[-1]
                if dependence is None or paths == 1:
                    values[rows] = values[rows][..., np.random.default_rng(seed).permutation(paths)]
                    continue
                market = _Market(dependence, source.persistence[rows], paths)
                for step, draw in enumerate(market.draws(seed, sizes.shape[1])):
                    advance = market.step(draw, sizes[rows, step], events[rows, step])
                    target = values[:, wanted.searchsorted(step + 1)] if step + 1 in wanted else None
                    each(partial(_follow, advance, target, rows), market.blocks)
        return values

    @cached_property
    def _dependences(self) -> list[Dependence | None]:
        if strays := self.strays():
            logging.getLogger("dualcast").warning(
                "these series cannot be aligned with the rest, so their paths are drawn apart: %s",
                named_reasons(strays),
            )
        pasts, config = self._pasts, self.source.seasonality
        return [dependence_of(pasts, own, config) if len(own.rows) > 1 else None for own in self.cohorts]

    def _own(self, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The model's sorted returns at those steps, and the shocks' size [series, step] up to the last."""
        count, persistence = len(self.histories), self.source.persistence.astype(np.float32)
        values, sizes = None, np.empty((count, wanted[-1]), np.float32)
        for first in range(0, count, size := max(_MADE_AT_ONCE // (wanted[-1] * self.source.number), 1)):
            rows = slice(first, min(first + size, count))
            ordered, walks = self.source.marginals(rows, wanted, _MEASURED)
            if values is None:
                values = np.empty((count, *ordered.shape[1:]), ordered.dtype)
            values[rows] = ordered
            shocks = np.diff(walks.astype(np.float32), axis=1, prepend=np.float32(0))
            if persistence[rows].any():
                shocks[:, 1:] -= persistence[rows, None, None] * shocks[:, :-1]
            shocks -= shocks.mean(-1, keepdims=True)
            sizes[rows] = np.abs(shocks, out=shocks).mean(-1)
        assert values is not None
        return values, sizes.clip(1e-12)


class _Market:
    """Simulated returns of one cohort. Only their ranks are used."""

    def __init__(self, dependence: Dependence, persistence: np.ndarray, paths: int) -> None:
        self._paths, self._twins = paths, dependence.twins
        loadings, series = dependence.loadings, len(persistence)
        self._links, self._parents = dependence.links, dependence.parents
        self._persistence = persistence.astype(np.float32)[:, None]
        self._own_size: np.ndarray | None = np.sqrt((1 - np.square(loadings).sum(1)).clip(0))
        if series <= _FEW:
            shocks = np.eye(series, dtype=np.float32)
            for row, mixed in self._linked(shocks.__getitem__).items():
                shocks[row] = mixed
            loadings, self._own_size = np.hstack([loadings, self._own_size[:, None] * shocks]), None
        self._totals = np.zeros((series, paths), np.float32)
        self._common = np.empty_like(self._totals)
        self._moves = np.zeros((series, paths), np.float32)
        hours, groups = np.unique(dependence.earliness, return_inverse=True)
        # Each closing hour has factors of its own, in columns of its own.
        self._loadings = np.hstack([loadings * (groups == at)[:, None] for at in range(len(hours))])
        self._shape = series, loadings.shape[1], tuple(hours.tolist()), paths

    def draws(self, seed: tuple[int, int], steps: int) -> Iterable["_Draw"]:
        """They depend on no price, so a book that is asked about again, as in a backtest, reuses them."""
        small = steps * (self._loadings.shape[1] * self._paths + _POOL * len(self._totals)) <= _MOST_KEPT
        return (_kept_draws if small else _draws)(seed, steps, *self._shape)

    @property
    def blocks(self) -> list[slice]:
        return blocks_of(self._totals)

    def step(self, draw: "_Draw", sizes: np.ndarray, events: np.ndarray) -> Callable[[slice], np.ndarray]:
        """Begin one step. The result moves a block of series on, and gives their sums [series, path]."""
        factors, scale, windows, places, spare = draw
        # What an event adds is the series' own news, and leaves its share of the market's as it was.
        ordinary, rows = sizes / events, np.flatnonzero(events > 1)
        common = np.matmul((ordinary[:, None] * self._loadings).astype(np.float32), factors, out=self._common)
        added = np.sqrt(sizes**2 - ordinary**2)[rows, None]
        common[rows] += added * windows[spare[self._twins[rows]]] * scale
        linked = {} if self._own_size is None else self._linked(lambda row: windows[places[row]])

        def advance(block: slice) -> np.ndarray:
            moves = common[block]
            if self._own_size is not None:
                own = windows[places[block]]
                for at in np.flatnonzero(self._links[block]).tolist():
                    own[at] = linked[block.start + at]
                own *= (ordinary[block] * self._own_size[block])[:, None]
                moves += np.multiply(own, scale, out=own)
            if self._persistence[block].any():
                moves = self._moves[block] = moves + self._persistence[block] * self._moves[block]
            self._totals[block] += moves
            return self._totals[block]

        return advance

    def _linked(self, independent: Callable[[int], np.ndarray]) -> dict[int, np.ndarray]:
        """The own shocks of the series that follow another's."""
        shocks: dict[int, np.ndarray] = {}
        for row in np.flatnonzero(self._links).tolist():
            parent, link = int(self._parents[row]), self._links[row]
            followed = shocks[parent] if parent in shocks else independent(parent)
            shocks[row] = link * followed + np.sqrt(1 - link**2) * independent(row)
        return shocks


class _Draw(NamedTuple):
    """One step's random numbers."""

    factors: np.ndarray
    scale: np.ndarray
    windows: np.ndarray
    """[place, path], of one pool. Each series takes its own shock at `places`, and its event's at `spare`."""
    places: np.ndarray
    spare: np.ndarray


def _draws(
    seed: tuple[int, int], steps: int, series: int, factors: int, hours: tuple[float, ...], paths: int
) -> Iterator[_Draw]:
    random = np.random.default_rng(seed)
    for shocks in islice(_factor_shocks(factors, np.array(hours), paths, random), steps):
        windows = sliding_window_view(random.standard_normal(_POOL * series + paths, np.float32), paths)
        yield _Draw(*shocks, windows, *random.choice(_POOL * series, (2, series), replace=False))


@lru_cache(maxsize=2)
def _kept_draws(*settings: Any) -> list[_Draw]:
    return list(_draws(*settings))


def _factor_shocks(
    factors: int, hours: np.ndarray, paths: int, random: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each step, the factors' shocks at each closing hour [hour * factor, path], and the scale [path]."""
    variance, total = np.ones(paths), np.zeros((0, paths), np.float32)
    late = np.zeros((len(hours), factors, paths), np.float32)
    for step in count(0 if hours.any() else 1):
        # The largest factor takes evenly spread values, and the scale is drawn given those.
        leading = random.permutation(_student_quantiles(_DEGREES, paths))
        mixing = (_DEGREES + leading**2) / random.chisquare(_DEGREES + 1, paths)
        scale = np.sqrt(variance * mixing / np.mean(variance * mixing))
        shocks = random.standard_normal((factors, paths), np.float32)
        shocks *= scale.astype(np.float32)
        shocks[0] = leading * np.sqrt(variance / np.mean(variance * mixing))
        shocks = _balanced(shocks, total)
        energy = (shocks[0] ** 2 * (1 - _LEVERAGE * np.sign(shocks[0])) + scale**2) / 2
        variance = np.minimum(1 - _REACTION - _MEMORY + _REACTION * energy + _MEMORY * variance, _WILDEST)

        seen = shocks + late
        if hours.any():
            # A Brownian bridge gives the part of each shock that comes after each close.
            widths = np.diff(hours, append=1.0)[:, None, None]
            pieces = (random.standard_normal(late.shape) * scale).swapaxes(0, 1).reshape(-1, paths)
            pieces = _balanced(pieces, shocks).reshape(factors, -1, paths).swapaxes(0, 1) * np.sqrt(widths)
            pieces += widths * (shocks - pieces.sum(0))
            late = pieces.cumsum(0) - pieces
            seen -= late
        if step:
            total = total + shocks if len(total) else shocks
            yield seen.reshape(-1, paths).astype(np.float32, copy=False), scale.astype(np.float32)


def _balanced(shocks: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Without the means and the correlations, among themselves and with `others`, that chance gave them."""
    most = shocks.shape[1] // 8
    stack = np.vstack([np.ones(shocks.shape[1]), others[:most], shocks[:most]], dtype=np.float32)
    inverse = np.linalg.inv(np.linalg.cholesky(stack @ stack.T / stack.shape[1]))
    shocks[:most] = inverse[1 + len(others[:most]) :] @ stack
    return shocks


@lru_cache(maxsize=4)
def _student_quantiles(degrees: float, paths: int) -> np.ndarray:
    from scipy.special import stdtrit

    return stdtrit(degrees, (np.arange(paths) + 0.5) / paths)


def _follow(
    advance: Callable[[slice], np.ndarray], values: np.ndarray | None, rows: np.ndarray, block: slice
) -> None:
    """Move a block of the market on, and put its sorted rows of `values`, if any are wanted, in its order."""
    guide = advance(block)
    if values is None:
        return
    paths = guide.shape[1]
    # With each path's number in its last bits a plain sort will do, in a quarter of argsort's time.
    keys = guide.astype(np.float32 if paths <= 4096 else np.float64)
    bits, mask = keys.view(f"i{keys.itemsize}"), 2 ** (paths - 1).bit_length() - 1
    bits &= ~mask
    bits |= np.arange(paths, dtype=bits.dtype)
    keys.sort()
    for row, places in zip(rows[block].tolist(), (bits & mask).astype(np.intp), strict=True):
        own = values[row]
        own[places] = own.copy()


def blocks_of(values: np.ndarray, least: int = 1) -> list[slice]:
    rows = max(_AT_ONCE // values[0].size, least)
    return [slice(first, first + rows) for first in range(0, len(values), rows)]


@contextmanager
def threads() -> Iterator[Callable[[Callable[[Any], Any], list[Any]], list[Any]]]:
    """Yield a `map` that runs on as many threads as a forecast has. NumPy's loops release the lock."""
    most = thread_count()
    with ONE_BLAS_THREAD, ThreadPoolExecutor(most) as pool:
        yield lambda work, parts: list((pool.map if min(most, len(parts)) > 1 else map)(work, parts))


def prices_from(last_close: np.ndarray, log_returns: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """From returns since the origin, whose leading axes are those of `last_close`."""
    level = np.log(last_close).reshape(last_close.shape + (1,) * (log_returns.ndim - last_close.ndim))
    log_prices = np.add(level, log_returns, out=out)
    return np.exp(log_prices.clip(-_LARGEST_LOG_PRICE, _LARGEST_LOG_PRICE, out=log_prices), out=log_prices)


def simple_returns(log_returns: np.ndarray) -> np.ndarray:
    returns = np.minimum(log_returns, _LARGEST_LOG_PRICE / 4, dtype=np.float64)  # Their squares stay finite.
    return np.expm1(returns, out=returns)
