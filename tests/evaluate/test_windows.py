import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualcast.errors import InputError
from dualcast.evaluate.panel import Panel, Quotes, Settings
from dualcast.evaluate.windows import origin_range, sample_windows
from tests.evaluate.markets import walks


def sample(market, **options):
    settings = Settings(**options)
    return sample_windows(market, origin_range(market, settings), settings)


def full(series, stamps):
    bars = np.arange(len(stamps))
    return Panel(pd.Index(stamps), [Quotes(str(n), 1.0 + bars, bars) for n in range(series)])


@given(st.integers(1, 60), st.integers(161, 3000), st.integers(1, 2000))
def test_a_sample_is_a_regular_grid_under_the_cap(series, bars, cap):
    windows = sample(full(series, range(bars)), windows=cap)
    origins = np.unique(windows.origin)
    assert min(cap, series * (bars - 160)) / 2 <= len(windows) <= cap
    assert list(origins) == list(range(96, bars - 64, windows.stride))
    assert list(np.unique(windows.origin[windows.traded])) == list(range(96, bars - 64, windows.rebalance))
    assert len(set(zip(windows.series, windows.origin, strict=True))) == len(windows)
    assert (windows.prices == 1 + windows.origin[:, None] + np.arange(65)).all()


@given(st.integers(1, 100), st.floats(0.003, 1), st.integers(40, 2000))
def test_sparse_news_still_fills_the_cap(series, share, cap):
    market, settings = full(series, range(600)), Settings(windows=cap)
    allowed = np.random.default_rng(0).random((series, 600)) < share
    allowed[0, 300] = True
    windows = sample_windows(market, origin_range(market, settings), settings, list(allowed))
    assert min(cap, windows.available) / 2 <= len(windows) <= cap
    assert allowed[windows.series, windows.position].all()


def test_a_window_covers_only_the_origins_that_were_taken():
    market, settings = full(1, range(2000)), Settings()
    windows = sample_windows(market, origin_range(market, settings), settings, [np.arange(2000) % 16 == 0])
    assert (windows.stride, windows.overlap(16), windows.overlap(64)) == (1, 1, 4)
    assert sample(market, windows=230).overlap(64) == 8


@pytest.mark.parametrize(("horizons", "share"), [([16, 64], 1), ([1, 64], 0.5)])
def test_many_series_are_spread_over_dates_and_the_traded_ones_stay(horizons, share):
    windows = sample(full(500, range(596)), windows=1500, horizons=horizons)
    sizes = np.unique(windows.origin, return_counts=True)[1]
    assert len(sizes) >= 100 and sizes.min() >= 10
    assert len(set(windows.series)) == 500
    assert len(set(windows.series[windows.traded])) == share * sizes[0]


@given(st.integers(1, 60), st.integers(200, 3000), st.integers(80, 2000), st.integers(1, 20))
def test_trades_come_as_near_the_shortest_horizon_as_the_origins_allow(series, bars, cap, shortest):
    windows = sample(full(series, range(bars)), windows=cap, horizons=[shortest, 20])
    assert abs(windows.rebalance - max(shortest, windows.stride)) <= windows.stride / 2


def test_intraday_origins_fall_at_every_time_of_day():
    days = pd.bdate_range("2024-01-01", periods=151).to_numpy()
    stamps = (days[:, None] + pd.timedelta_range("09:35:00", periods=78, freq="5min").to_numpy()).ravel()
    windows = sample(full(25, stamps), windows=1500)  # the cap alone would put origins 78 bars apart
    assert len(set(stamps[windows.origin] - days[windows.origin // 78])) == 78


@pytest.mark.parametrize("cap", [204, 240, 3000])
def test_with_two_calendars_every_series_is_sampled_and_trades_fall_on_weekdays(cap):
    """The start is a Saturday, and a cap of 204 puts origins whole weeks apart."""
    prices = walks(4, 600, stamps=pd.date_range("2021-01-01", periods=600))
    prices = prices[(prices["item_id"] > "S000") | (prices["timestamp"].dt.day_of_week < 5)]
    windows = sample(Panel.of(prices), windows=cap, start="2021-07-03", horizons=[16, 64])
    assert np.mean(windows.series == 0) > 0.15
    assert windows.market.stamps[windows.origin[windows.traded]].day_of_week.max() < 5


def test_a_series_about_to_end_is_traded_but_not_scored():
    prices = walks(3, 400)
    prices = prices.drop(prices.index[250:400])
    windows = sample(Panel.of(prices))
    doomed = (windows.series == 0) & (windows.origin > 249 - 64)
    assert doomed.any() and windows.traded[doomed].all()
    assert (windows.scored == ~doomed).all()


def test_a_halted_series_has_no_origin_and_its_target_steps_over_the_halt():
    windows = sample(Panel.of(walks(2, 300).drop(range(150, 160))))
    assert not np.isin(windows.origin[windows.series == 0], range(150, 160)).any()
    assert windows.bars[(windows.series == 0) & (windows.origin == 149), 1] == [160]


def test_a_run_too_large_for_memory_is_refused():
    with pytest.raises(InputError, match="at most 78125"):
        sample(full(500, range(600)), windows=10**9)
