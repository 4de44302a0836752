"""The per-bar scale finds what is planted, and reads nothing after the origin but scheduled dates."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dualcast.data import as_events, as_prices, market_named
from dualcast.data.histories import histories_at
from dualcast.features.seasonality import CONTEXT, bar_scales, event_bars, series_scales
from dualcast.forecaster import History

NEW_YORK = "America/New_York"


def series(stamps, sizes=1.0, seed=0, name="KO", **fields):
    """A history whose return into each stamp has the size given."""
    returns = 0.002 * sizes * np.random.default_rng(seed).standard_t(5, len(stamps))
    return History(name, 100 * np.exp(returns.cumsum()), stamps, **fields)


def until(history, count):
    return replace(history, close=history.close[:count], timestamps=history.timestamps[:count])


def scales_of(histories, past, horizon):
    """Of each history's own returns, up to `past`, and [series, step] to come."""
    table, rows = bar_scales(histories, past, horizon)
    known = [min(past, len(history.close) - 1) for history in histories]
    assert all((table[row, : past - count] == 1).all() for row, count in zip(rows, known, strict=True))
    return [table[row, past - count : past] for row, count in zip(rows, known, strict=True)], table[
        rows, past:
    ]


def coming(history, horizon):
    return scales_of([history], 512, horizon)[1][0]


def events_on(days, timing, kind="earnings"):
    return as_events(pd.DataFrame({"item_id": "KO", "timestamp": days, "timing": timing, "kind": kind}))


def bars_on(days, minutes=5, opens=570, closes=960):
    ends = pd.to_timedelta(np.minimum(np.arange(opens, closes, minutes) + minutes, closes), "min").to_numpy()
    return pd.DatetimeIndex((days.to_numpy()[:, None] + ends).ravel()).tz_localize(NEW_YORK)


@pytest.fixture(scope="module")
def days(sessions):
    return sessions("XNYS", "2016-01-01", "2024-06-28")


@pytest.fixture(scope="module")
def spring(days):
    """With a change of the clocks, and no half day."""
    return days[(days >= "2024-01-22") & (days <= "2024-04-09")]


def planted_day(night):
    """Unlike the prior: a slow morning, a wide close, and a release of news at 14:05."""
    sizes = 1 + np.exp(-np.arange(78) / 12) + 0.4 * np.exp((np.arange(78) - 77) / 6)
    sizes[[0, 54, 77]] = night, 3, 2.2
    return sizes


@pytest.mark.parametrize("night", [4, 15])
@pytest.mark.parametrize("zone", [NEW_YORK, "UTC", None])
def test_a_planted_profile_is_recovered(spring, zone, night):
    stamps, truth = bars_on(spring), planted_day(night)
    stamps = stamps.tz_convert(zone) if zone else stamps.tz_localize(None)
    volatility = np.exp(np.sin(np.arange(len(stamps)) / 400))
    histories = [series(stamps, np.tile(truth, len(spring)) * volatility, seed) for seed in range(24)]
    found = scales_of(histories, 512, 78)[1]
    errors = np.log(found / truth)
    errors -= np.median(errors, axis=1, keepdims=True)
    assert np.abs(np.delete(errors.mean(axis=0), 54)).max() < 0.15
    assert np.sqrt((errors**2).mean()) < 0.09
    assert found[:, 54].mean() > 2.2 * found[:, 50].mean()
    assert 0.85 < np.median(found) < 1.15


def test_the_past_and_the_future_are_on_one_footing_and_move_little(spring):
    history = series(bars_on(spring), np.tile(planted_day(10), len(spring)))
    count = len(history.close) - 100
    (past,), (future,) = scales_of([until(history, count)], 512, 90)
    assert len(past) == 512
    np.testing.assert_allclose(past[-20:], future[58:78])
    np.testing.assert_allclose(scales_of([history], 100, 1)[0][0][:90], future, rtol=0.08)
    for step in range(1, 80, 7):
        now, then = coming(until(history, count + step), 64), coming(until(history, count + step - 1), 65)
        assert np.median(np.abs(now / then[1:] - 1)) < 0.005


def test_one_crash_does_not_become_a_habit(spring):
    stamps = bars_on(spring)
    sizes = np.tile(planted_day(8), len(spring))
    calm = series(stamps, sizes)
    crashed = replace(calm, close=calm.close * np.where(np.arange(len(stamps)) < 78 * 40 + 30, 1, 0.7))
    assert coming(crashed, 78)[30] < 1.15 * coming(calm, 78)[30]


def test_a_short_history_falls_back_to_the_prior(spring):
    stamps = bars_on(spring)[-17:]
    first, second = (coming(series(stamps, seed=seed, calendar="XNYS"), 78) for seed in (0, 1))
    assert first[0] > 4 * first[40] and first[1] > 1.5 * first[40]
    np.testing.assert_allclose(first[:70], second[:70], rtol=0.15)


def test_a_half_day_ends_with_a_close_and_is_followed_by_an_open(days):
    stamps = bars_on(days[(days >= "2023-09-15") & (days <= "2023-11-22")])
    future = coming(series(stamps, np.tile(planted_day(10), len(stamps) // 78)), 130)
    assert future[41] == pytest.approx(future[42 + 77]) and future[41] > 1.4 * future[38]
    assert future[42] == pytest.approx(future[42 + 78], rel=0.15) and future[42] > 5


def test_the_regular_open_stands_out_among_extended_hours(spring):
    sizes = np.concatenate([np.full(66, 0.5), planted_day(4), np.full(48, 0.5)])
    history = series(bars_on(spring, opens=240, closes=1200), np.tile(sizes, len(spring)), calendar="XNYS")
    future = coming(history, 192)
    assert future[66] / future[40] == pytest.approx(8, rel=0.35)
    evening = replace(history, events=events_on(["2024-04-10"], "after_close"))
    assert np.flatnonzero(event_bars(evening, 256)[1]).tolist() == list(range(144, 256))


def test_a_lunch_break_and_a_long_holiday_are_wider(sessions):
    days = sessions("XSHG", "2023-09-01", "2023-09-28")
    stamps = bars_on(days, 15, 570, 690).union(bars_on(days, 15, 780, 900)).tz_localize(None)
    future = coming(History("600519.SH", np.ones(len(stamps)), stamps), 32)
    assert future[8] > 1.2 * future[7] and future[0] > 1.5 * future[16] > 4 * future[7]


@pytest.mark.parametrize("zone", ["UTC", NEW_YORK])
def test_a_market_that_never_closes_has_hours_and_weekends(zone):
    stamps = pd.date_range(end="2024-01-28", periods=CONTEXT, freq="h", tz="UTC")
    truth = 1 + 0.4 * np.sin(stamps.hour.to_numpy() / 24 * 2 * np.pi)
    future = coming(series(stamps.tz_convert(zone), truth, name="BTC-USD"), 168)
    np.testing.assert_allclose(future[48:72] / future[48:72].mean(), truth[-24:], rtol=0.22)
    assert (future[:23] < future[48:71]).all()


def test_daylight_saving_is_undone_where_no_market_fits():
    stamps = bars_on(pd.bdate_range("2024-01-29", "2024-04-16"), 15, 380, 1010).tz_convert("UTC")
    sizes = np.ones(42)
    sizes[[0, 41]] = 8, 3
    history = series(stamps, np.tile(sizes, len(stamps) // 42))
    past = scales_of([history], len(stamps) - 42, 1)[0][0].reshape(-1, 42)
    np.testing.assert_allclose(past[0], past[-1])
    assert past[0, 41] > 2 * past[0, 37]


def test_a_return_over_missing_bars_has_their_variance(days, spring):
    for stamps, at in (
        (days, -37),
        (bars_on(spring), -40),
        (pd.date_range("2020", periods=99, freq="W"), -9),
    ):
        whole, holed = (
            series_scales(History("KO", np.ones(len(s)), s)) for s in (stamps, stamps.delete([at, at + 1]))
        )
        assert holed[at + 2] ** 2 == pytest.approx((whole[at : at + 3] ** 2).sum(), rel=0.03)


def test_a_holiday_that_the_user_adds_is_no_missed_session(days):
    plain = series(days[days <= "2024-06-03"])
    assert 1 < coming(replace(plain, holidays=(("", "2024-06-04"),)), 1)[0] < 1.05
    assert coming(plain, 1)[0] == 1


def test_weekends_that_were_filled_forward_do_not_move():
    stamps = pd.date_range("2022-01-03", "2023-12-31")
    future = coming(series(stamps, stamps.day_of_week < 5), 7)
    assert np.abs(future[:5] - 1).max() < 0.05 and 0 < future[5:].max() < 0.1


def test_series_with_no_dates_or_no_bars_get_ones():
    ticks = pd.Timestamp("2024-01-02") + pd.to_timedelta(
        np.random.default_rng(0).exponential(9, 99).cumsum(), "s"
    )
    for history in series(pd.RangeIndex(99)), series(ticks):
        (past,), future = scales_of([history], 512, 9)
        assert past.tolist() == series_scales(history).tolist() == [1] * 98 and future.tolist() == [[1] * 9]
        assert not np.concatenate(event_bars(history, 9)).any()


@pytest.mark.parametrize(
    ("day", "timing", "daily", "intraday", "weekly"),
    [
        ("2024-04-11", "before_open", [1], [13], [0]),
        ("2024-04-11", "during", [1], list(range(13, 26)), [0]),
        ("2024-04-11", "after_close", [2], [26], [0]),
        ("2024-04-09", "after_close", [0], [0], [0]),
        ("2024-04-12", "after_close", [3], [39], [1]),
        ("2024-04-12", "unknown", [2, 3], [26, 39], [0, 1]),
        ("2024-04-13", "unknown", [3], [39], [1]),
    ],
)
def test_an_event_falls_on_the_bar_that_its_timing_gives(days, spring, day, timing, daily, intraday, weekly):
    fridays = pd.date_range(end="2024-04-05", periods=99, freq="W-FRI")
    weeks = [(fridays + pd.Timedelta(days=shift), weekly) for shift in (-4, 0, 2)]
    for stamps, bars in [(days[days <= spring[-1]], daily), (bars_on(spring, 30), intraday), *weeks]:
        plain = series(stamps)
        history = replace(plain, events=events_on([day], timing))
        before, after = event_bars(history, 64)
        assert len(before) == len(stamps) and not before.any() and np.flatnonzero(after).tolist() == bars
        raised = coming(history, 64) / coming(plain, 64)
        assert (raised[: bars[0]] == 1).all() and raised[bars].min() > 1.15


def test_unknown_timing_shares_the_variance_and_volatility_stays_up_after(days):
    plain = series(days[days <= "2024-04-08"])
    known, unknown = (
        coming(replace(plain, events=events_on(["2024-04-10"], timing)), 12) ** 2 - coming(plain, 12) ** 2
        for timing in ("before_open", "unknown")
    )
    assert unknown.sum() == pytest.approx(known.sum()) and unknown[1] == pytest.approx(known[1] / 2)
    assert known[1] > known[2] > known[3] > 0 and known[9] == pytest.approx(0)


@pytest.mark.parametrize("size", [1.5, 3, 7])
def test_an_events_size_is_learnt_from_earlier_ones_of_its_kind(days, size):
    at, sizes = np.arange(len(days) - 10, 60, -63), np.ones(len(days))
    sizes[at] = size
    events = as_events(
        pd.concat([events_on(days[at], "before_open"), events_on(days[at - 9], "during", "fomc")])
    )
    histories = [until(series(days, sizes, seed, events=events), len(days) - 20) for seed in range(20)]
    found = scales_of(histories, 512, 20)[1].mean(axis=0)
    # 32 earlier events, and a prior of 4 that counts as 12.
    assert found[10] == pytest.approx((32 * size + 12 * 4) / 44, rel=0.12)
    assert found[1] < 1.25


@st.composite
def markets(draw):
    """Stamps of any size and zone, with holes; prices, at times stale; and events among and after them."""
    step = draw(st.sampled_from(["30s", "5min", "h", "4h", "D", "B", "W-MON", "MS"]))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    stamps = pd.date_range(
        end="2023-11-14",
        periods=draw(st.integers(120, 220)) * (1 + 4 * (step in ("5min", "h"))),
        freq=step,
        tz=draw(st.sampled_from([None, "UTC", NEW_YORK])),
    )
    if step == "h" and draw(st.booleans()):
        stamps = stamps[(stamps.hour > 9) & (stamps.hour < 17) & (stamps.day_of_week < 5)]
    stamps = stamps[rng.random(len(stamps)) >= draw(st.sampled_from([0, 0.03]))]
    history = series(stamps, rng.random(len(stamps)) < draw(st.sampled_from([0, 0.3, 1])), rng)
    dates = stamps[rng.integers(len(stamps), size=8)].tz_localize(None).normalize()
    timings = rng.choice(["before_open", "after_close", "during", "unknown"], 8)
    return replace(history, events=events_on(dates, timings, rng.choice(["earnings", "fomc"], 8)))


@given(markets(), st.floats(0, 1), st.integers(1, 256))
def test_nothing_after_the_origin_nor_the_batch_nor_the_horizon_changes_a_factor(history, share, horizon):
    stamps, count = history.timestamps, 30 + int(share * (len(history.close) - 40))
    prices = pd.DataFrame({"item_id": "KO", "timestamp": stamps, "close": history.close})
    other = prices.assign(close=history.close * np.where(np.arange(len(stamps)) < count, 1, 1.2))
    other = pd.concat([other.drop(index=count + 2), prices.assign(item_id="A", close=history.close[::-1])])
    alone, batch = (
        histories_at(as_prices(frame), stamps[count - 1], CONTEXT, events=history.events).histories
        for frame in (prices, other)
    )
    (past,), (future,) = scales_of(alone, 64, 256)
    pasts, futures = scales_of(batch, 64, horizon)
    row = [each.item_id for each in batch].index("KO")
    assert np.array_equal(past, pasts[row]) and np.array_equal(future[:horizon], futures[row])
    assert len(past) == min(64, len(alone[0].close) - 1)
    assert all(0.01 < factor < 100 for factor in [*past, *future])


@settings(max_examples=12)
@given(st.integers(70, 900), st.sampled_from(["before_open", "after_close", "unknown"]))
def test_in_training_no_later_return_changes_an_events_size(days, at, timing):
    history = series(days[:1000], events=events_on(days[at % 63 : 1000 : 63], timing))
    known = at + (timing == "after_close")
    later = replace(history, close=np.append(history.close[:known], series(days[:1000], 4, 1).close[known:]))
    scales, changed = series_scales(history), series_scales(later)
    assert np.array_equal(scales[: at + 9], changed[: at + 9]) and not np.array_equal(scales, changed)
    assert scales[at - 1 : at + 1].max() > 1.3


@pytest.mark.parametrize(("calendar", "origin"), [("XNYS", "2001-09-10"), ("XHKG", "2023-09-07")])
def test_a_closure_that_came_without_notice_is_not_foreseen(calendar, origin):
    days = market_named(calendar).sessions(
        np.datetime64(origin) - np.timedelta64(200, "D"), np.datetime64(origin)
    )
    history = History(
        "a", np.resize([1.0, 1.01], len(days)), pd.DatetimeIndex(days).as_unit("us"), calendar=calendar
    )
    assert scales_of([history], 16, 1)[1][0, 0] == 1


@pytest.mark.parametrize(
    ("minutes", "expected"),
    [
        (None, [2.286665562, 2.363956586, 1.21914582, 1.019803903, 1.0]),
        (30, [6.728734732, 2.008778152, 1.470143861, 6.849002176, 1.571193214]),
    ],
)
def test_saved_models_keep_the_factors_that_they_were_trained_with(spring, minutes, expected):
    dates = spring[[15, 25, 35, 45]].append(pd.DatetimeIndex(["2024-04-10"]))
    events = events_on(dates, ["during", "unknown", "after_close", "before_open", "unknown"])
    history = series(bars_on(spring, minutes) if minutes else spring, events=events)
    np.testing.assert_allclose(coming(history, 16)[[0, 1, 2, 13, 15]], expected, rtol=1e-8)


@pytest.mark.parametrize("intraday", [False, True])
def test_a_release_and_its_call_on_one_bar_count_once(intraday):
    days = pd.bdate_range("2024-03-04", "2024-03-22")
    stamps = bars_on(days) if intraday else pd.bdate_range(end=days[-1], periods=300)
    releases, calls = ["2024-03-12", "2024-03-25"], ["2024-03-13", "2024-03-26"]
    release = events_on(releases, "after_close")
    both = as_events(pd.concat([release, events_on(calls, "before_open")]))
    once, twice = (coming(series(stamps, events=own), 100) for own in (release, both))
    np.testing.assert_array_equal(twice, once)
    assert (once / coming(series(stamps), 100)).max() > 2
