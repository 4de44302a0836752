"""The short ways to a panel and along a time axis give what the long ways do."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dualcast.data import Panel, Windows, as_events, as_prices, histories_at, market_named
from dualcast.data.calendar.axis import TimeAxis
from dualcast.data.histories import WindowBuilder
from dualcast.data.typed import typed_prices
from dualcast.errors import InputError
from dualcast.features.seasonality import bar_scales
from dualcast.seasonality_config import SeasonalityConfig

DAYS = pd.bdate_range("2022-01-03", periods=400)


def ohlcv(ids=("A", "B", "C"), stamps=DAYS, seed=0):
    close = (
        100 * np.exp(np.random.default_rng(seed).normal(0, 0.01, (len(ids), len(stamps))).cumsum(1)).ravel()
    )
    bars = {"open": close * 1.001, "high": close * 1.01, "low": close * 0.99, "close": close}
    rows = {
        "item_id": np.repeat(ids, len(stamps)),
        "timestamp": stamps[np.tile(np.arange(len(stamps)), len(ids))],
    }
    return pd.DataFrame(rows | bars | {"volume": np.arange(len(close)) % 7 * 1e5})


def assert_same(short, long):
    assert (short.ids, short.dtype, list(short.fields)) == (long.ids, long.dtype, list(long.fields))
    for one, other in zip(
        *([own.offsets, own.stamps, own.close, *own.fields.values()] for own in (short, long)), strict=True
    ):
        np.testing.assert_array_equal(one, other, strict=True)


FORMS = {
    "frame": lambda frame: frame,
    "sliced": lambda frame: frame[3:],
    "pieces": lambda frame: pd.concat([frame[:9], frame[9:]]),
    "renamed": lambda frame: frame.rename(
        columns={"item_id": "Ticker", "timestamp": "Date", "close": "Close"}
    ),
    "closes": lambda frame: frame[["timestamp", "close", "item_id"]],
    "types": lambda frame: frame.astype({"open": "float32"}).assign(
        timestamp=frame["timestamp"].dt.as_unit("ns")
    ),
    "whole numbers": lambda frame: frame.assign(volume=np.arange(len(frame))),
    "indexed": lambda frame: frame[:12].drop(columns="item_id").set_index("timestamp"),
    "series": lambda frame: frame[:12].set_index("timestamp")["close"],
    "named series": lambda frame: frame[:12].set_index("timestamp")["close"].rename("KO"),
    "polars": pl.from_pandas,
    "array": lambda frame: frame["close"].to_numpy(),
    "rows": lambda frame: frame["close"].to_numpy().reshape(-1, 3),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_clean_data_takes_the_short_way(form, zone):
    stamps = DAYS[:12] if zone is None else (DAYS[:12] + pd.Timedelta(hours=15)).tz_localize(zone)
    data = FORMS[form](ohlcv(("b", "AA", "C"), stamps))
    assert_same(Panel(*typed_prices(data)), Panel.of_frame(as_prices(data)))


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(["A", "B", "a", "AB", "é", " A", "'1", "", "B."]), min_size=1, max_size=3),
    st.sampled_from(["B", "h", "W-MON", "MS"]),
    st.sampled_from([None, "UTC", "America/New_York"]),
    st.lists(
        st.tuples(
            st.sampled_from([0, 1, 5, 11, 12, -2, -1]),
            st.sampled_from(["close", "open", "low", "volume"]).flatmap(
                lambda name: st.tuples(st.just(name), st.sampled_from([np.nan, 0.0, -0.0, -1.0, np.inf, 5.0]))
            )
            | st.tuples(st.just("timestamp"), st.sampled_from([None, -4000, -5, -1, 1, 4000]))
            | st.tuples(st.just("item_id"), st.sampled_from([None, "A", "Z"])),
        ),
        max_size=2,
    ),
    st.sampled_from(list(FORMS)),
)
def test_the_short_way_gives_what_the_reader_would(ids, step, zone, faults, form):
    frame = ohlcv(ids, pd.date_range("2022-01-03", periods=12, freq=step, tz=zone))
    for row, (name, value) in faults:
        row %= len(frame)
        shifted = name == "timestamp" and value
        frame.loc[row, name] = frame.loc[row, name] + pd.Timedelta(days=value) if shifted else value
    if short := typed_prices(data := FORMS[form](frame)):
        assert_same(Panel(*short), Panel.of_frame(as_prices(data)))


@settings(max_examples=150)
@given(
    st.sampled_from(["XNYS", "XSHG", "XHKG", "XSAU", None]),
    st.sampled_from(["named", "hinted", "unknown"]),
    st.dates(pd.Timestamp("2001-06-01").date(), pd.Timestamp("2029-01-01").date()),
    st.sampled_from([17, 25, 60, 300, 600]),
    st.lists(st.integers(1, 600), max_size=3),
    st.booleans(),
)
def test_a_run_of_sessions_gives_what_inference_would(name, clue, last, count, halts, with_events):
    last = np.datetime64(last)
    days = market_named(name or "24/5").sessions(last - np.timedelta64(1000, "D"), last)[
        -count - len(halts) :
    ]
    stamps = pd.DatetimeIndex(np.delete(days, [at % len(days) for at in halts])).as_unit("us")
    suffix = {"XNYS": ".US", "XSHG": ".SH", "XHKG": ".HK", "XSAU": ".SR", None: ""}[name] * (clue == "hinted")
    events = pd.DataFrame(
        {"item_id": "A" + suffix, "timestamp": [stamps[-9], stamps[-1] + pd.Timedelta(days=9)]}
    )
    known = {"calendar": name if clue == "named" else None, "events": events if with_events else None}
    if name is None or name == "XNYS" or clue != "unknown":
        short = histories_at(ohlcv(["A" + suffix], stamps), None, 300, **known).histories
        if short and short.axes[0].run:
            long = Windows(**vars(short) | {"axes": [short.axes[0]._replace(run=None)]})
            (one,), (other,) = short.axes, long.axes
            assert one.run.market == other.schedule.market and one.notes(256) == other.notes(256)
            assert np.array_equal(one.future(256), other.future(256)) and one.is_even(364) == other.is_even(
                364
            )
            (table, rows), (expected, places) = bar_scales(short, 256, 256), bar_scales(long, 256, 256)
            np.testing.assert_allclose(table[rows], expected[places], rtol=1e-12)


def test_usual_daily_stamps_are_a_run_of_sessions(sessions):
    days = sessions("XNYS", "2022-01-03", "2023-08-01")
    for stamps in days, days.delete([200, 201]), DAYS:
        assert TimeAxis.of_index(stamps, None, None, None, ()).run
    assert not TimeAxis.of_index(days[::5], None, None, None, ()).run


def test_windows_are_a_copy_of_the_bars_up_to_the_origin_alone():
    close = ohlcv(["A"])["close"].to_numpy().copy()
    windows = histories_at(close, 299, 100).histories
    expected, close[:] = close[200:300].copy(), 1
    assert np.array_equal(windows.close, expected) and len(pickle.dumps(windows)) < close.nbytes + 2000
    windows[0].close[:] = 1
    assert np.array_equal(windows[0].close, expected) and windows.last_close == expected[-1]


def test_overlapping_windows_share_the_columns_until_one_is_mended():
    frame, ends = ohlcv(["A"]), np.array([200, 250, 390])
    panel = Panel.of(frame)
    assert WindowBuilder().build(panel, np.zeros(3, int), ends, 100).windows.close is panel.close
    frame.loc[220, ["open", "high", "low", "close"]] *= 3
    panel = Panel.of(frame)
    windows, failures, notes = WindowBuilder().build(panel, np.zeros(3, int), ends, 100)
    assert not failures and list(notes) == [1] and np.array_equal(panel.close, frame["close"])
    assert np.array_equal(windows[1].close, np.delete(panel.close[149:250], 71))
    assert windows[1].timestamps.equals(DAYS[149:250].delete(71))
    assert np.array_equal(windows[0].close, panel.close[100:200])


def test_windows_that_are_taken_joined_or_made_from_histories_keep_their_factors():
    events = as_events(pd.DataFrame({"item_id": ["A", "C", None], "timestamp": DAYS[[-9, -3, -5]]}))
    daily = histories_at(ohlcv(), DAYS[-12], 300, events=events).histories
    hours = pd.date_range("2024-01-01", periods=200, freq="h")
    hourly = histories_at(ohlcv(["X"], hours)[["item_id", "timestamp", "close"]], None, 150).histories

    def factors(windows):
        table, rows = bar_scales(windows, 32, 16)
        return table[rows]

    expected = np.vstack([factors(daily), factors(hourly)])
    assert len(daily.axes) == 1 and len({row.tobytes() for row in expected}) == 4
    joined = Windows.joined([daily, hourly])
    assert np.array_equal(factors(joined), expected) and np.isnan(joined[3].open).all()
    assert np.array_equal(factors(Windows.of([*daily, *hourly])), expected)
    assert np.array_equal(factors(joined.take([3, 0])), expected[[3, 0]]) and joined[2:].item_ids == [
        "C",
        "X",
    ]
    assert Windows.of(joined) is joined and not joined.has_news.any()


def test_daily_series_without_events_share_a_row_of_factors_that_follow_the_config():
    windows = histories_at(ohlcv(), None, 300).histories
    table, rows = bar_scales(windows, 5, 5, SeasonalityConfig(rest_elsewhere=0.5))
    assert rows.tolist() == [0, 0, 0] and table[0].tolist() == [np.sqrt(2), 1, 1, 1, 1] * 2
    with pytest.raises(InputError, match="aftermath_days"):
        SeasonalityConfig(aftermath_days=(0, 1))
