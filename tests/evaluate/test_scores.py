import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dualcast.evaluate import scores


def test_losses_by_hand():
    actual = np.array([[100.0, 200.0]])
    assert scores.mape(actual, np.array([[110.0, 150.0]])) == pytest.approx([17.5])
    forecast = np.array([[[90.0, 120.0], [220.0, 260.0]]])
    # Step 1: 0.1 x 10 and 0.1 x 20, over 100. Step 2: 0.9 x 20 and 0.1 x 60, over 200.
    expected = 200 * np.mean([0.01, 0.02, 0.09, 0.03])
    assert scores.pinball(actual, forecast, (0.1, 0.9)) == pytest.approx([expected])
    assert scores.coverage(actual, forecast[..., 0], forecast[..., 1]) == [50]


@given(st.integers(0, 10**6), st.floats(1e-8, 7e5))
def test_pinball_of_a_point_forecast_is_its_mape_at_any_price(seed, level):
    actual, median = np.random.default_rng(seed).lognormal(size=(2, 3, 5))
    point = np.repeat(median[..., None], 9, axis=-1)
    assert scores.pinball(level * actual, level * point) == pytest.approx(scores.mape(actual, median))


@given(st.integers(0, 10**6))
def test_rank_ic_is_spearman_by_date_with_ties(seed):
    rng = np.random.default_rng(seed)
    dates = rng.permutation(np.repeat([7, 3, 9], [12, 20, 15]))
    predicted, realised = rng.integers(0, 5, 47), rng.normal(size=47)
    expected = [stats.spearmanr(predicted[dates == d], realised[dates == d])[0] for d in (3, 7, 9)]
    assert scores.rank_ic(predicted, realised, dates) == pytest.approx(expected)


def test_no_call_earns_no_credit():
    last = np.array([123.456789, 50.0])
    predicted = scores.forecast_return(last, np.float32([[123.456789], [51.0]]))
    assert predicted[0] == 0
    assert list(scores.direction_hits(predicted, np.array([0.1, -0.1]))) == [50, 0]
    assert scores.rank_ic(np.zeros(5), np.arange(5), np.zeros(5)) == [0]


@pytest.mark.parametrize("sign", [1, -1])
def test_base_rate_is_the_commoner_direction(sign):
    assert scores.base_rate_hits(sign * np.array([1, 2, 3, -50])).mean() == 75
