"""News is known up to as_of, which lies from the last bar's end until just before the next bar's."""

import datetime
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dualcast.data import (
    BarTimes,
    NewsIndex,
    WindowBuilder,
    as_prices,
    check_forecastable,
    histories_at,
    known_at,
    recent_items,
)
from dualcast.data.panel import tracks_of
from dualcast.errors import InputError

NEW_YORK = "America/New_York"
DAYS = pd.bdate_range("2024-01-22", "2024-03-08").drop("2024-02-19")
CLOSE, NEXT_CLOSE = (
    pd.Timestamp("2024-03-08 16:00", tz=NEW_YORK),
    pd.Timestamp("2024-03-11 16:00", tz=NEW_YORK),
)
"""The clocks change between them."""
MINUTES = 71 * 60


def prices(stamps=DAYS, name="A"):
    return as_prices(pd.Series(np.linspace(10, 11, len(stamps)), stamps, name=name))


def news(*stamps, ticker="A"):
    return pd.DataFrame({"timestamp": stamps, "ticker": ticker, "text": stamps})


def prepare(as_of, items=None, frame=None, calendar="XNYS", origin=None, **options):
    items = news("2024-01-02") if items is None else items
    frame = prices() if frame is None else frame
    return histories_at(frame, origin, 97, news=items, as_of=as_of, calendar=calendar, **options)


def intraday(first, last, bar="5min"):
    times = pd.timedelta_range(f"{first}:00", f"{last}:00", freq=bar)
    return pd.DatetimeIndex([day + time for day in DAYS[-12:] for time in times])


published = st.tuples(
    st.integers(-1500, MINUTES + 1500) | st.integers(-2, 2),
    st.sampled_from(["%F %R:01%z", "%F %R", "%F"]),
    st.sampled_from(["UTC", NEW_YORK]),
    st.sampled_from(["A", None]),
)


@settings(max_examples=40)
@given(st.lists(published, min_size=1, max_size=8), st.integers(0, MINUTES - 1), st.integers(0, MINUTES - 1))
def test_nothing_is_known_early_and_more_is_known_later(items, one, other):
    times = [CLOSE + pd.Timedelta(minutes=minutes) for minutes, *_ in items]
    table = {
        "timestamp": [
            time.tz_convert(zone).strftime(how) for time, (_, how, zone, _) in zip(times, items, strict=True)
        ],
        "text": [f"n{at}" for at in range(len(items))],
    }
    parts = [pd.DataFrame(table).iloc[[at]].assign(ticker=item[3]) for at, item in enumerate(items)]
    index, before = NewsIndex(pd.concat(NewsIndex(part).frame for part in parts)), []
    for as_of in "close", *(CLOSE + pd.Timedelta(minutes=minutes) for minutes in sorted([one, other])):
        (history,) = prepare(as_of, index).histories
        assert history.as_of == (CLOSE if as_of == "close" else as_of) and history.bar_end == CLOSE
        seen = history.news["text"].tolist()
        assert seen[: len(before)] == before
        for text, time, (_, how, *_) in zip(table["text"], times, items, strict=True):
            if time >= history.as_of or "%z" in how:
                assert (text in seen) == (time < history.as_of)
        before = seen


def test_the_default_is_the_last_bars_end():
    items = news("2024-03-08 15:59-05:00", "2024-03-08 16:00-05:00")
    (default,) = histories_at(prices(), None, 97, news=items, calendar="XNYS").histories
    assert default.as_of == known_at(DAYS, "XNYS")[-1] == CLOSE and default.news_count == 1
    for as_of in None, "close", CLOSE:
        assert prepare(as_of, items).histories[0].news.equals(default.news)
    assert histories_at(prices(), None, 97, as_of="open").histories[0].as_of is None


@pytest.mark.parametrize(
    ("as_of", "expected"),
    [
        ("open", "03-11 09:00"),
        ("2024-03-11T09:15-04:00", "03-11 09:15"),
        ("2024-03-11T13:15Z", "03-11 09:15"),
        ("2024-03-11 15:59", "03-11 15:59"),
        (datetime.datetime(2024, 3, 9, 8), "03-09 08:00"),
        (pd.Timestamp("2024-03-11"), "03-11 00:00"),
        (pd.Timestamp("2024-03-11 22:00", tz="Asia/Tokyo"), "03-11 09:00"),
        ("2024-03-10 02:30", "03-10 01:59"),
        ("2024-03-08", "03-09 00:00"),
        ("2024-03-10", "03-11 00:00"),
        ("2024-03-11", "03-11 09:00"),
        (datetime.date(2024, 3, 11), "03-11 09:00"),
    ],
)
def test_a_moment_as_users_write_it(as_of, expected):
    assert f"{prepare(as_of).histories[0].as_of:%m-%d %R}" == expected


@pytest.mark.parametrize(
    ("as_of", "message"),
    [
        (NEXT_CLOSE, "not before its next bar's end, 2024-03-11T16:00-04:00"),
        ("2024-03-12", "not before its next bar's end"),
        ("now", "not before its next bar's end"),
        ("2024-03-08 15:59", "before its last bar's end, 2024-03-08T16:00-05:00; --origin"),
        ("2024-03-07", "before its last bar's end"),
        *((text, "cannot read as_of") for text in ("morning", "", "09:00", 5, pd.NaT)),
    ],
)
def test_a_moment_outside_the_gap_is_refused(as_of, message):
    with pytest.raises(InputError, match=message):
        check_forecastable(prices(), None, "XNYS", as_of=as_of)


def test_a_moment_needs_dates_and_a_market():
    with pytest.raises(InputError, match="as_of needs prices that have dates"):
        histories_at(prices(pd.RangeIndex(40)), None, 97, as_of="open")
    august = prices(pd.bdate_range("2024-08-01", "2024-08-30"))  # fits New York and Shanghai alike
    assert "--calendar" in prepare("2024-08-31T09:00Z", frame=august, calendar=None).failures["A"]
    (history,), _, (note,) = prepare("open", frame=august, calendar=None)
    assert history.as_of == pd.Timestamp("2024-08-30", tz="UTC") and "--calendar" in note


def test_a_market_that_has_closed_again_fails_alone():
    frame = as_prices(
        pd.concat([prices(name="A.US"), prices(pd.bdate_range("2024-01-22", "2024-03-08"), "B.L")])
    )
    histories, failures, _ = prepare("2024-03-11T17:00Z", frame=frame, calendar=None)
    assert [own.item_id for own in histories] == ["A.US"] and "2024-03-11T16:30+00:00" in failures["B.L"]


@pytest.mark.parametrize(
    ("stamps", "calendar", "end", "opens"),
    [
        (DAYS[:20], "XNYS", "02-16 16:00", "02-20 09:00"),
        (pd.date_range(end="2024-03-08", periods=30, freq="W-FRI"), "XNYS", "03-08 16:00", "03-11 09:00"),
        ((DAYS + pd.Timedelta(minutes=570)).tz_localize(NEW_YORK), "XNYS", "03-08 16:00", "03-11 09:00"),
        (intraday("09:35", "16:00"), "XNYS", "03-08 16:00", "03-11 09:00"),
        (intraday("09:30", "15:55"), "XNYS", "03-08 16:00", "03-11 09:00"),
        (intraday("09:35", "16:00")[:-1], "XNYS", "03-08 15:55", "03-08 15:55"),
        (intraday("04:30", "19:30", "1h"), "XNYS", "03-08 19:30", "03-08 19:30"),
        (intraday("04:30", "19:30", "1h")[:-11], "XNYS", "03-08 08:30", "03-08 08:30"),
        (pd.bdate_range("2024-01-22", "2024-03-08"), "24/5", "03-09 00:00", "03-09 00:00"),
        (pd.date_range("2024-01-22", "2024-03-08"), "24/7", "03-09 00:00", "03-09 00:00"),
    ],
)
def test_the_open_is_taken_only_where_the_next_bar_begins_a_session(stamps, calendar, end, opens):
    (history,), _, notes = prepare("open", frame=prices(stamps), calendar=calendar)
    assert (f"{history.bar_end:%m-%d %R}", f"{history.as_of:%m-%d %R}") == (end, opens)
    assert bool(notes) == (end == opens)


def test_a_holiday_that_the_user_adds_moves_the_open():
    assert f"{prepare('open', holidays=['2024-03-11']).histories[0].as_of:%d %R}" == "12 09:00"


@pytest.mark.parametrize("stamps", [DAYS, intraday("10:00", "16:00", "30min")])
def test_training_sees_every_bar_as_a_forecast_would(stamps):
    times = pd.date_range("2024-02-01 00:01", "2024-03-12", freq="317min", tz="UTC")
    index = NewsIndex(pd.DataFrame({"time": times, "ticker": ["A", None] * 91, "text": times.astype(str)}))
    bars, (track,) = BarTimes(stamps, "XNYS"), tracks_of(prices(stamps))
    counts = index.count_between("A", bars.ends, bars.opens)
    origins = range(len(stamps) - 15, len(stamps))
    tracks, moments = [track.take(slice(at + 1)) for at in origins], [bars.at(at, "open") for at in origins]
    for at, own, cutoff in zip(origins, tracks, moments, strict=True):
        history = WindowBuilder(news=index).history(own, 97, cutoff)
        (forecast,) = prepare("open", index, prices(stamps[: at + 1])).histories
        assert (forecast.as_of, forecast.bar_end) == (history.as_of, history.bar_end)
        assert forecast.news.equals(history.news)
        assert recent_items(forecast, 5).fresh.sum() == len(recent_items(forecast, 0)) == counts[at]
    assert counts[-1] == 12


def test_a_bar_on_a_holiday_keeps_the_news_from_passing_it():
    bars = BarTimes(pd.bdate_range("2024-01-22", "2024-03-08"), "XNYS")
    assert (bars.opens <= bars.limits).all() and bars.opens[19] == bars.known[19]


def test_recent_items_say_how_old_and_how_fresh_they_are():
    stamps = [
        "2024-02-01",
        "2024-03-08T15:00-05:00",
        "2024-03-08T16:00-05:00",
        "2024-03-08",
        "2024-03-11T12:00Z",
    ]
    tickers = ["A", "A", None, "A", "A"]
    items = pd.concat(NewsIndex(news(at, ticker=own)).frame for at, own in zip(stamps, tickers, strict=True))
    (history,) = prepare("open", items).histories
    for own in history, replace(history, news=history.news):
        recent = recent_items(own, 5)
        assert recent.texts == recent.frame()["text"].tolist() == stamps[1:]
        assert recent.hours.round(3).tolist() == [65, 64, 56, 1]
        assert recent.fresh.tolist() == [False, True, True, True]
        assert recent.clock.tolist() == ["exact", "exact", "date", "exact"]
        assert recent.tagged.tolist() == [True, False, True, True]


@pytest.mark.parametrize(
    ("later", "count", "let_in"),
    [
        (["2024-03-08 16:00-05:00", "2024-03-11 08:59-04:00", "2024-03-12 08:00-04:00"], "3 news items", 2),
        (["2024-03-11 11:00-04:00"], "1 news item", 1),
    ],
)
def test_a_note_counts_the_later_items_and_names_a_moment_that_works(later, count, let_in):
    items, frame = news(*later, ticker=None), as_prices(pd.concat([prices(), prices(name="B")]))
    (note,) = prepare("close", items, frame).notes
    histories, failures, notes = prepare(re.search(r"--as-of (\S+)", note)[1], items, frame)
    assert note.startswith(count) and histories[0].news_count == let_in and not failures and not notes


def test_news_after_the_next_bar_is_noted_only_if_the_prices_end_there():
    items = news("2024-03-12 08:00-04:00")
    assert "later prices" in prepare("close", items).notes[0]
    assert not prepare("close", items, origin="2024-03-07").notes
