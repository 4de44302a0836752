"""How series move together, from their past alone: a few factors, and links between close relatives.

No table of all pairs is held. docs/risk-accuracy.md has the method, and bench/risk.py scores a change.
"""

from typing import NamedTuple

import numpy as np

from dualcast.data.alignment import DEPENDENCE_BARS, Cohort
from dualcast.data.panel import Windows
from dualcast.features.seasonality import event_returns
from dualcast.ops.backends import ONE_BLAS_THREAD
from dualcast.seasonality_config import SeasonalityConfig

_BLOCK = 16  # A return is measured against the volatility of its block of bars and the two beside it.
_CLIP, _JUMP = 4.0, 8.0  # In units of that volatility, and of the series' mean move.
_HALF_LIFE = 60.0  # In bars, of the recent correlations. 30 scores the same, and 150 a little worse.
_TRUST = 8.0  # The returns that count as much as the mean correlation of all pairs.
_MOST_FACTORS, _BARS_A_FACTOR = 32, 8
_ANCHORS = 512  # The most series from which factors are taken, and the most in a block of pairs.
_PROBES = 48  # The most series that are asked whether correlations have changed.
_TWINS = 0.95
_LEAST_LAG = 0.2  # In bars. Less is a slow stock and no other hour.
_LAG_EVIDENCE = 3.0, 4.0
"""Standard errors from which a market, and a single series, is believed to close at another hour."""


class Dependence(NamedTuple):
    """A series' shock is its loadings times the factors' shocks, plus its own. All have unit variance."""

    loadings: np.ndarray
    """[series, factor]. The first factor is the largest, and most series rise with it."""
    parents: np.ndarray
    """[series]: an earlier series whose own shock this one's follows, or itself."""
    links: np.ndarray
    """[series]: the correlation of those two own shocks."""
    twins: np.ndarray
    """[series]: the first series that is all but the same, or itself."""
    earliness: np.ndarray
    """[series]: the share of a bar's news that comes after its close, and so falls in its next bar."""


def dependence_of(histories: Windows, cohort: Cohort, config: SeasonalityConfig | None = None) -> Dependence:
    """For the cohort's rows, in their order."""
    if len(cohort.rows) == 1:
        return Dependence(np.ones((1, 1), np.float32), *np.zeros((4, 1), np.intp))
    with ONE_BLAS_THREAD:  # More would round differently, and so swap the ranks of some paths.
        return _fitted(_Pairs(histories, cohort, config))


def _fitted(pairs: "_Pairs") -> Dependence:
    count = len(pairs.evidence)
    anchors = np.sort(np.argsort(-pairs.evidence.round(-1) - _spread(count), kind="stable")[:_ANCHORS])
    among = pairs.correlations(anchors, anchors)
    blocks = np.split(np.arange(count), range(_ANCHORS, count, _ANCHORS))

    projection = _factors(among, float(np.median(pairs.evidence[anchors])))
    rows = [among] if count <= _ANCHORS else (pairs.correlations(block, anchors) for block in blocks)
    loadings = np.concatenate([part @ projection for part in rows])
    # A short history would fit the lesser factors by chance.
    loadings[:, 1:] *= np.arange(2, loadings.shape[1] + 1) * _BARS_A_FACTOR <= pairs.evidence[:, None]
    loadings /= np.maximum(np.linalg.norm(loadings, axis=1, keepdims=True), 1)
    own = np.sqrt(np.maximum(1 - np.square(loadings).sum(1), 1e-4))

    parents, twins, links = np.arange(count), np.arange(count), np.zeros(count, np.float32)
    for block in blocks:
        earlier, at = np.arange(block[-1] + 1), np.arange(len(block))
        whole = among if count <= _ANCHORS else pairs.correlations(block, earlier)
        before = earlier < block[:, None]
        twins[block] = ((whole > _TWINS) | ~before).argmax(1)
        left = (whole - loadings[block] @ loadings[earlier].T) / (own[block, None] * own[earlier]) * before
        evidence = np.minimum(pairs.evidence[block, None], pairs.evidence[earlier])
        clarity = np.arctanh(np.minimum(np.abs(left), 1 - 1e-6)) * np.sqrt(evidence)
        best = clarity.argmax(1)
        # The largest of so many chance correlations stays below this.
        linked = clarity[at, best] > 1 + np.sqrt(4 * np.log(count))
        parents[block[linked]], links[block[linked]] = best[linked], left[at, best][linked].clip(-1, 1)
    return Dependence(loadings, parents, links, twins, pairs.earliness)


class _Pairs:
    """Correlations, each over the returns of two series that cover the same time."""

    def __init__(self, histories: Windows, cohort: Cohort, config: SeasonalityConfig | None) -> None:
        rows = cohort.rows
        shocks = _standardised(histories.take(rows), DEPENDENCE_BARS, config)
        spans = [timing.spans[-shocks.shape[1] :] for timing in cohort.timings]
        sizes = np.repeat([len(timing.rows) for timing in cohort.timings], list(map(len, spans)))
        columns = np.unique(np.concatenate(spans), return_inverse=True)[1]
        shared = np.bincount(columns, sizes) > 1
        # What a series shares with no other goes to a last column, which is dropped.
        columns = np.where(shared, shared.cumsum() - 1, shared.sum())[columns]
        now, before = np.empty((2, len(rows), shared.sum() + 1), np.float32)
        ages, markets = np.zeros(now.shape[1]), np.zeros(len(rows), np.intp)
        examples = {timing.market: timing for timing in cohort.timings}
        codes, hours = (
            list(examples),
            np.array([own.closing_hour for own in examples.values()] if len(examples) > 1 else [0]),
        )
        places = np.split(columns, np.cumsum(list(map(len, spans)))[:-1])
        for timing, place in zip(cohort.timings[::-1], places[::-1], strict=True):
            at = rows.searchsorted(timing.rows)
            # Columns that the series lack, and the bar before their first, take a column of NaN.
            own = np.full((len(at), 1 + len(place)), np.nan, np.float32)
            own[:, 1:], source = shocks[at, -len(place) :], np.zeros(now.shape[1], np.intp)
            source[place] = np.arange(1, len(place) + 1)
            now[at], before[at] = own.take(source, axis=1), own.take(source - 1, axis=1, mode="clip")
            ages[place], markets[at] = np.arange(len(place))[::-1], codes.index(timing.market)

        self._known = ~np.isnan(now[:, :-1])
        self._complete = bool(self._known.all())
        self._now, self._before = (np.where(np.isnan(x), np.float32(0), x)[:, :-1] for x in (now, before))
        self.earliness = _earliness(self._now, self._before, markets, hours)
        probes = np.sort(np.argsort(-_spread(len(rows)))[:_PROBES])
        self._weights = self._blend(probes, 0.5 ** (ages[:-1] / _HALF_LIFE))
        self.evidence = self._count(slice(None), self._weights)
        """[series]: how many returns of equal weight its own are worth."""
        sample = self._plain(probes, probes, self._weights)[np.triu_indices(len(probes), 1)]
        self._usual = np.arctanh(sample.mean().clip(-0.9, 0.9))

    def correlations(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """[left, right]: of returns over many bars, by when a market that closes early has caught up."""
        plain = self._plain(left, right, self._weights, lagged=bool(self.earliness.any()))
        evidence = np.minimum(self.evidence[left, None], self.evidence[right])
        # On Fisher's scale, where a perfect correlation stays so.
        fisher = np.arctanh(plain.clip(-1 + 1e-7, 1 - 1e-7))
        shrunk = np.tanh(self._usual + (fisher - self._usual) * (evidence / (evidence + _TRUST)))
        shrunk[left[:, None] == right] = 1
        return shrunk

    def _plain(
        self, left: np.ndarray, right: np.ndarray, weights: np.ndarray, lagged: bool = False
    ) -> np.ndarray:
        x, y = self._now[left], self._now[right]
        weighted = x * weights
        products = weighted @ y.T
        if lagged:
            lead = self.earliness[left, None] - self.earliness[right]
            products += (lead > 0) * (weighted @ self._before[right].T)
            products += (lead < 0) * ((self._before[left] * weights) @ y.T)
        if self._complete:
            energy = (weighted * x).sum(1)[:, None] * (np.square(y) @ weights)
        else:
            energy = (weighted * x) @ self._known[right].T.astype(np.float32)
            energy *= (self._known[left] * weights) @ np.square(y).T
        return products / np.sqrt(energy + np.float32(1e-20))

    def _count(self, rows: np.ndarray | slice, weights: np.ndarray) -> np.ndarray:
        known = self._known[rows].astype(np.float32)
        return np.square(known @ weights) / (known @ np.square(weights) + np.float32(1e-20))

    def _blend(self, probes: np.ndarray, recent: np.ndarray) -> np.ndarray:
        """Recent bars weigh more only as far as their correlations differ by more than chance."""
        recent = (recent / recent.sum()).clip(1e-12).astype(np.float32)
        even, upper = np.full_like(recent, 1 / len(recent)), np.triu_indices(len(probes), 1)
        new, old = (self._plain(probes, probes, weights)[upper] for weights in (recent, even))
        doubt = 1 / (self._count(probes, recent) + 1) - 1 / (self._count(probes, even) + 1)
        chance = (np.square(1 - old**2) * np.maximum.outer(doubt, doubt)[upper]).sum()
        # A few pairs often differ by several times the expected amount.
        share = np.clip(1 - (1 + 12 / len(probes)) * chance / (np.square(new - old).sum() + 1e-12), 0, 1)
        return (even + share * (recent - even)).astype(np.float32)


def _spread(count: int) -> np.ndarray:
    """Numbers between 0 and 1, whose largest few are scattered evenly."""
    return np.arange(count) * 0.6180339887 % 1


def _standardised(windows: Windows, bars: int, config: SeasonalityConfig | None) -> np.ndarray:
    """[series, bar]: the last returns in units of their volatility. NaN before the first, and on events."""
    lengths = windows.ends - windows.starts - 1
    bars = -(-min(bars, int(lengths.max())) // _BLOCK) * _BLOCK
    logs = np.log(
        windows.close[np.maximum(windows.ends[:, None] + np.arange(-bars - 1, 0), windows.starts[:, None])]
    )
    returns, counts = np.diff(logs).astype(np.float32), np.minimum(lengths, bars, dtype=np.float32)[:, None]
    # One jump, such as a split, would otherwise silence the bars around it.
    widest = _JUMP * np.abs(returns).sum(1, keepdims=True) / counts
    returns = returns.clip(-widest, widest)
    returns -= returns.sum(1, keepdims=True) / counts
    returns[(np.arange(bars) < bars - lengths[:, None]) | event_returns(windows, bars, 0, config)] = np.nan
    blocks = returns.reshape(len(windows), -1, _BLOCK)
    known = ~np.isnan(blocks)
    sums = np.stack([np.square(np.where(known, blocks, np.float32(0))), known]) @ np.ones(_BLOCK, np.float32)
    sums = np.pad(sums, ((0, 0), (0, 0), (1, 1)))
    energy, counts = sums[..., :-2] + sums[..., 1:-1] + sums[..., 2:]
    blocks /= np.sqrt(energy / np.maximum(counts, 1) + np.float32(1e-24))[..., None]
    return returns.clip(-_CLIP, _CLIP, out=returns)


def _factors(among: np.ndarray, evidence: float) -> np.ndarray:
    """[anchor, factor]: what turns a series' correlations with the anchors into its loadings."""
    count, most = len(among), min(_MOST_FACTORS, len(among) - 1)
    kept = int(np.clip(evidence // _BARS_A_FACTOR, 1, most))
    basis = np.random.default_rng(0).standard_normal((count, min(count, kept + 16)), np.float32)
    for _ in range(3):
        basis = np.linalg.qr(among @ basis)[0]
    values, vectors = np.linalg.eigh(basis.T @ among @ basis)
    values, vectors = values[::-1][:kept].clip(1e-6), basis @ vectors[:, ::-1][:, :kept]
    # Each eigenvalue holds the series' own variance, and a bias that grows with series over bars.
    noise = max(count - values.sum(), 0) / (count - kept) * (1 + count / max(evidence, 1))
    scales = np.sqrt((values - noise).clip(0)) / values * np.where(vectors.sum(0) < 0, -1, 1)
    # The same number of columns takes the same random numbers, so that tomorrow's figure is like today's.
    return np.pad(vectors * scales, ((0, 0), (0, most - kept))).astype(np.float32)


def _earliness(now: np.ndarray, before: np.ndarray, markets: np.ndarray, hours: np.ndarray) -> np.ndarray:
    """From the returns, since news does not come evenly, and many files name no market.

    Where they are unclear, each market's closing hour says which is the earlier.
    """
    clarity = _lag(now, before, now.sum(0) - now, before.sum(0) - before)[1]
    labels = 3 * markets + np.sign(clarity).astype(np.intp) * (np.abs(clarity) > _LAG_EVIDENCE[1])
    labels, groups = np.unique(labels, return_inverse=True)
    if not groups.any():
        return np.zeros(len(now))
    members = (groups == np.arange(groups.max() + 1)[:, None]).astype(np.float32)
    now, before, largest = members @ now, members @ before, members.sum(1).argmax()
    lags, clarity = _lag(now, before, now[largest], before[largest])
    hours = hours[(labels + 1) // 3]
    sooner = np.sign(np.nan_to_num(hours[largest] - hours).round())
    later = np.where(sooner > 0, now @ before[largest], before @ now[largest])
    share = (later / (later + now @ now[largest] + 1e-9)).clip(0, 1)
    lags = np.where(np.abs(clarity) > _LAG_EVIDENCE[0], lags, sooner * share)
    lags = (lags * (np.abs(lags) > _LEAST_LAG)).clip(-1, 1)
    return (lags - lags.min()).clip(0, 1).round(1)[groups].astype(np.float64)


def _lag(x: np.ndarray, x_before: np.ndarray, y: np.ndarray, y_before: np.ndarray) -> tuple[np.ndarray, ...]:
    """The centre of the cross-covariance, in bars by which x follows y, and that in standard errors."""
    follows, leads = x * y_before, x_before * y
    total, excess = (x * y + follows + leads).sum(1), follows - leads
    signed = excess.sum(1) * np.sign(total)
    return signed / (np.abs(total) + 1e-9), signed / np.sqrt(np.square(excess).sum(1) + 1e-9)
