"""What standardisation takes out of a history, and that the paths put it back."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

from dualcast.config import SamplingConfig
from dualcast.features.standardise import Returns, standardise, volatility_filter
from dualcast.forecaster import History
from dualcast.ops import backends
from dualcast.ops.dynamics import Dynamics

CONFIG = SamplingConfig(follows_trends=True, echo_share=0.4, leverage=0.3, range_share=0.7)


def noisy_bars(seed, count):
    random = np.random.default_rng(seed)
    returns, unknown = 0.02 * random.standard_t(4, count), np.where(random.random(count) < 0.1, np.nan, 1)
    ranges = unknown * (returns**2 + random.exponential(2e-4, count))
    return Returns(returns, random.uniform(0.5, 3, count), ranges, unknown * random.lognormal(10, 1, count))


def test_the_paths_undo_the_filter_and_the_scales():
    bars = noisy_bars(0, 48)._replace(ranges=None)
    values = standardise([bars], CONFIG, 3, to_forecast=False).values[0, 2]
    start = standardise([bars.cut(slice(32))], CONFIG, 2, to_forecast=False).start
    dynamics = Dynamics(np.float32(bars.scales[None, 32:]), start, volatility_filter(CONFIG))
    totals = [*dynamics.totals(values[None, :, None], np.full((1, 1, 1), values.std()))]
    np.testing.assert_allclose(np.ravel(totals), bars.returns[32:].cumsum(), atol=1e-5)


def plainly(bars):
    """The last patch's values and features, a bar at a time."""
    share, fast_rate, slow_rate, leverage = volatility_filter(CONFIG)

    def running(values, rate):
        return np.r_[
            first := values[:16].mean(), lfilter([rate], [1, rate - 1], values, zi=[(1 - rate) * first])[0]
        ]

    shocks, ranges = bars.returns / bars.scales, bars.ranges / bars.scales**2
    slow = running(energy := shocks**2 + 1e-10, slow_rate)
    ranges = np.minimum(ranges, 100 * slow[1:])
    energy = np.where(np.isnan(ranges), energy, 0.3 * energy + 0.7 * ranges)
    level, recent = running(energy, slow_rate), running(energy, (fast_rate * slow_rate) ** 0.5)
    variance = 1 - share + share * running(energy * (1 - leverage * np.sign(shocks)), fast_rate) / level
    logs = np.log(bars.volumes / bars.scales)
    volumes = logs - (running(np.nan_to_num(logs), 1 / 64) / running(1.0 * np.isfinite(logs), 1 / 64))[1:]
    x, ranges, volumes = (
        own[-16:] for own in (shocks / variance[:-1] ** 0.5, ranges / variance[:-1], volumes)
    )

    def mean(values, bars):
        known = np.isfinite(values)
        return np.average(values[known], weights=(0.5 ** (-np.arange(16) / bars))[known])

    power, fading, spans = np.mean(x**2), (1.5, 3, 6), (1.5, 6, np.inf)
    z, drift = x / power**0.5, 4 * x.mean() / x.std()
    drift /= 1 + abs(drift) / 6
    ranged, traded = (np.isfinite(own).mean() for own in (ranges, volumes))
    features = [
        [1, np.log(x.var() / 0.015**2), drift, abs(drift) - 0.7, 1, 4 * np.log(abs(z).mean() + 0.1) + 0.5],
        2.5 / 16 * np.array([z @ abs(z), z[1:] @ z[:-1], z[2:] @ z[:-2]]),
        [1.5 * np.log(mean(z**2, bars) + 0.1) for bars in fading],
        [2 * mean(z, bars) for bars in fading],
        0.3 * np.log(z**2 + 0.5),
        [2 * np.log(variance[-1]), *np.log(np.array([slow[-1], level[-1], recent[-1]]) / 0.015**2)],
        [ranged, *(2 * ranged * min(np.log(mean(ranges, bars) / power + 0.05), 3) for bars in spans)],
        [traded, *(2 * traded * np.clip(mean(volumes, bars), -2, 2) for bars in spans)],
    ]
    return x, np.concatenate(features)


@pytest.mark.parametrize("isa", backends.native().supported_isas())
@given(seed=st.integers(0, 999), patches=st.integers(1, 19))
def test_the_kernel_gives_the_plain_formulas(select_isa, isa, seed, patches):
    select_isa(isa)
    bars = noisy_bars(seed, 16 * patches)
    ours, (values, features) = standardise([bars], CONFIG, patches, to_forecast=False), plainly(bars)
    np.testing.assert_allclose(ours.values[0, -1], values, rtol=1e-5)
    np.testing.assert_allclose(ours.features()[0, -1], features, atol=1e-4)


@given(st.integers(0, 999), st.sampled_from([1e-7, 0.01, 0.3, 40]))
def test_returns_and_ranges_are_exact_at_any_size(seed, size):
    random = np.random.default_rng(seed)
    opening, close = np.exp(size * random.normal(size=(2, 18)))
    high, low = 1.01 * np.maximum(opening, close), np.minimum(opening, close)
    history = History("", close, pd.RangeIndex(18), open=opening, high=high, low=low)
    ours = Returns.of(history, 17, None, CONFIG)
    np.testing.assert_allclose(ours.returns, np.log(close[1:] / close[:-1]), rtol=1e-11, atol=1e-15)
    parkinson = np.log(high / low)[1:] ** 2 / (4 * np.log(2))
    np.testing.assert_allclose(ours.ranges, parkinson + np.log(opening[1:] / close[:-1]) ** 2, rtol=1e-10)


@given(st.integers(0, 999), st.integers(1, 5))
def test_in_training_nothing_depends_on_later_patches(seed, known):
    first, other = noisy_bars(seed, 96), noisy_bars(seed + 1, 96)
    second = Returns(
        *(np.r_[a[: 16 * known], 9 * b[16 * known :]] for a, b in zip(first, other, strict=True))
    )
    one, two = (standardise([bars], CONFIG, 6, to_forecast=False) for bars in (first, second))
    assert np.array_equal(one.values[:, :known], two.values[:, :known])
    assert np.array_equal(one.features()[:, :known], two.features()[:, :known])


@given(st.integers(0, 999), st.integers(1, 6), st.booleans())
def test_a_series_has_the_same_bits_beside_one_with_other_fields(seed, patches, bare):
    own, other = noisy_bars(seed, 16 * patches), noisy_bars(seed + 1, 96)
    own, other = (Returns(own.returns), other) if bare else (own, Returns(other.returns))
    alone, together = (standardise(each, CONFIG, 6, to_forecast=True) for each in ([own], [other, own]))
    assert np.array_equal(alone.features()[0, :patches], together.features()[1, :patches])
    assert np.array_equal(alone.start[0], together.start[1])


def starts(returns):
    return standardise(list(map(Returns, returns)), CONFIG, 16, to_forecast=True).start


def test_a_plain_drift_or_persistence_is_found_and_none_in_a_random_walk():
    noise = 0.01 * np.random.default_rng(0).standard_t(5, (500, 256))
    assert np.mean(starts(noise + 0.013)[:, 0]) == pytest.approx(0.013, rel=0.02)
    assert np.mean(starts(lfilter([1], [1, -0.5], noise))[:, 1]) == pytest.approx(0.5, abs=0.04)
    # A drift of 30% a year is a surviving stock's.
    drift, persistence = starts(noise + 0.001)[:, :2].T
    assert np.mean(drift != 0) < 0.02
    assert np.mean(abs(persistence)) < 0.002


def test_a_fall_counts_for_more_than_a_rise_and_a_wide_range_more_than_a_narrow_one():
    calm = np.resize([0.01, -0.01], 255)
    fall, rise = standardise(
        [Returns(np.r_[calm, last]) for last in (-0.05, 0.05)], CONFIG, 16, to_forecast=False
    ).start[:, 3]
    assert fall > 1.3 * rise
    ranged = [Returns(np.r_[calm, 0], ranges=np.r_[calm**2, last]) for last in (0.05**2, 0.01**2)]
    wide, narrow = standardise(ranged, CONFIG, 16, to_forecast=False).start[:, 3]
    assert wide > 2 * narrow
