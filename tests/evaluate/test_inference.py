import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import false_edge
from dualcast.evaluate.inference import Verdict, compare


def test_false_edges_are_about_one_in_twenty_and_a_planted_signal_is_found():
    table = false_edge.study(false_edge.SHAPES["daily"], trials=200, seed=1)
    false = table[["mape", "pinball", "rank_ic", "sharpe"]].to_numpy()
    assert 2.5 < false.mean() < 7.5
    assert false.max() <= 10 and table["direction"].max() <= 5
    assert table["planted_rank_ic"].min() >= 80


@pytest.mark.parametrize(("dates", "overlap"), [(186, 64), (19, 1), (1, 1)])
def test_too_few_spans_get_no_interval_however_large_the_edge(dates, overlap):
    result = compare(100 + np.random.default_rng(0).normal(size=dates), np.arange(dates), overlap)
    assert (result.verdict, result.low, result.high) == (Verdict.TOO_LITTLE_DATA, None, None)


def test_series_that_move_as_one_add_no_evidence():
    values, dates = np.random.default_rng(0).normal(size=100), np.arange(100)
    once, many = compare(values, dates, 4), compare(np.tile(values, 50), np.tile(dates, 50), 4)
    assert (many.low, many.high) == pytest.approx((once.low, once.high))


def test_equal_forecasts_tie():
    assert compare(np.zeros(50), np.arange(50), 1).verdict == Verdict.UNDETECTED


@given(st.integers(0, 10**6), st.floats(-1, 1), st.booleans())
def test_the_verdict_is_what_the_interval_says(seed, shift, lower_is_better):
    rng = np.random.default_rng(seed)
    values = shift + rng.standard_t(3, 300)
    result = compare(values, rng.integers(0, 60, 300), 3, lower_is_better=lower_is_better)
    assert result.low < result.difference == pytest.approx(values.mean())
    above, below = result.low > 0, result.high < 0
    assert (result.verdict == Verdict.BETTER) == (below if lower_is_better else above)
    assert (result.verdict == Verdict.WORSE) == (above if lower_is_better else below)


def test_a_difference_on_a_few_dates_gives_a_sane_interval_or_none():
    rng, margins = np.random.default_rng(0), []
    for count in np.arange(1, 9).repeat(40):
        differences = np.zeros((63, 9))
        differences[rng.choice(63, count, replace=False), 0] = rng.choice([-100, -50, 50, 100], count)
        result = compare(differences.ravel(), np.arange(63).repeat(9), 2.0)
        assert count > 2 or result.verdict is Verdict.TOO_LITTLE_DATA
        if result.high is not None:
            error = differences.mean(1).std(ddof=1) / 63**0.5
            margins.append((result.high - result.difference) / error)
    # In standard errors. A Gaussian interval reaches two, and these lumpy differences need a little more.
    assert len(margins) > 160
    assert 2 < np.median(margins) < 2.6 and min(margins) > 1 and max(margins) < 7


def test_eight_days_of_hits_have_about_their_binomial_interval():
    differences = np.zeros((63, 9))
    differences[[2, 9, 11, 24, 30, 43, 44, 57], 0] = 100
    result = compare(differences.ravel(), np.arange(63).repeat(9), 2.0)
    binomial = 1.96 * 100 / 9 * np.sqrt(8 * 55 / 63**3)
    assert result.difference == pytest.approx(1.41, abs=0.01)
    assert result.high - result.low == pytest.approx(2 * binomial, rel=0.25)
