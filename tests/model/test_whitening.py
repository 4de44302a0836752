"""What whitening takes out of a history, and that the paths put it back."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter

from dualcast.config import SamplingConfig
from dualcast.model.patchwise import describe
from dualcast.model.whitening import Returns, echo_of, whiten
from dualcast.ops.paths import Alphabet, Dynamics, spell_paths

CONFIG = SamplingConfig(follows_trends=True, echo_share=0.4, leverage=0.3, range_share=0.7)


def noisy_bars(seed, count):
    random = np.random.default_rng(seed)
    returns, unknown = 0.02 * random.standard_t(4, count), np.where(random.random(count) < 0.1, np.nan, 1)
    ranges = unknown * (returns**2 + random.exponential(2e-4, count))
    return Returns(returns, random.uniform(0.5, 3, count), ranges, unknown * random.lognormal(10, 1, count))


def test_the_paths_undo_the_echo_and_the_scales():
    """An alphabet in which summary token 0 and one L0 spell the third patch's whitened values."""
    bars = noisy_bars(0, 48)._replace(ranges=None)
    values = whiten([bars], CONFIG, 3, to_forecast=False).values[0, 2]
    start = whiten([bars.cut(slice(32))], CONFIG, 2, to_forecast=False).start
    codebooks, unused = np.zeros((3, 1, 16)), np.zeros((1, 2))
    codebooks[0, 0] = values - values.mean()
    parts = [[values.mean(), values.std()]], unused, 100 * codebooks, np.zeros((1, 17)), np.eye(16, 18)
    alphabet = Alphabet(*map(np.float32, parts), np.zeros((4, 1), np.int32), *[np.float32(unused)] * 2)
    dynamics = Dynamics(np.float32(bars.scales[None, 32:]), np.float32(start), echo_of(CONFIG))
    spelled = spell_paths(alphabet, np.zeros((1, 1, 4, 1), np.uint16), dynamics)
    np.testing.assert_allclose(spelled[0, :, 0], bars.returns[32:].cumsum(), atol=1e-5)


@given(st.integers(0, 999), st.integers(1, 5))
def test_in_training_nothing_depends_on_later_patches(seed, known):
    first, other = noisy_bars(seed, 96), noisy_bars(seed + 1, 96)
    second = Returns(
        *(np.r_[a[: 16 * known], 9 * b[16 * known :]] for a, b in zip(first, other, strict=True))
    )
    one, two = (whiten([bars], CONFIG, 6, to_forecast=False) for bars in (first, second))
    assert np.array_equal(one.values[:, :known], two.values[:, :known])
    assert np.array_equal(describe(one)[:, :known], describe(two)[:, :known])


@given(st.integers(0, 999), st.integers(1, 6), st.booleans())
def test_a_series_has_the_same_bits_beside_one_with_other_fields(seed, patches, bare):
    own, other = noisy_bars(seed, 16 * patches), noisy_bars(seed + 1, 96)
    own, other = (Returns(own.returns), other) if bare else (own, Returns(other.returns))
    alone, together = (whiten(each, CONFIG, 6, to_forecast=True) for each in ([own], [other, own]))
    assert np.array_equal(describe(alone)[0, :patches], describe(together)[1, :patches])
    assert np.array_equal(alone.start[0], together.start[1])


def starts(returns):
    return whiten(list(map(Returns, returns)), CONFIG, 16, to_forecast=True).start


def test_a_plain_drift_or_persistence_is_found_and_none_in_a_random_walk():
    noise = 0.01 * np.random.default_rng(0).standard_t(5, (500, 256))
    assert np.mean(starts(noise + 0.013)[:, 0]) == pytest.approx(0.013, rel=0.02)
    assert np.mean(starts(lfilter([1], [1, -0.5], noise))[:, 1]) == pytest.approx(0.5, abs=0.04)
    # A drift of 30% a year is a surviving stock's.
    drift, persistence = starts(noise + 0.001)[:, :2].T
    assert np.mean(drift != 0) < 0.02
    assert np.mean(abs(persistence)) < 0.002


def test_a_fall_echoes_more_than_a_rise_and_a_wide_range_more_than_a_narrow_one():
    calm = np.resize([0.01, -0.01], 255)
    fall, rise = whiten(
        [Returns(np.r_[calm, last]) for last in (-0.05, 0.05)], CONFIG, 16, to_forecast=False
    ).start[:, 3]
    assert fall > 1.3 * rise
    ranged = [Returns(np.r_[calm, 0], ranges=np.r_[calm**2, last]) for last in (0.05**2, 0.01**2)]
    wide, narrow = whiten(ranged, CONFIG, 16, to_forecast=False).start[:, 3]
    assert wide > 2 * narrow
