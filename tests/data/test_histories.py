import datetime
import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualcast.data import as_prices, check_forecastable, histories_at, joined_future
from dualcast.errors import InputError

DAYS = pd.bdate_range("2020-01-01", periods=200)


def walk(stamps=DAYS, name="A"):
    steps = np.random.default_rng(0).normal(0, 0.01, len(stamps))
    return pd.Series(100 * np.exp(steps.cumsum()), stamps, name=name)


def last_seen(stamps, origin):
    (history,), *_ = histories_at(as_prices(walk(stamps)), origin, 97)
    return str(history.timestamps[-1])[:16]


@given(st.integers(16, 198), st.integers(17, 300))
def test_nothing_after_the_origin_matters(last, context):
    series = walk()
    altered = series.mask(series.index > DAYS[last], -10 * series)
    seen = [histories_at(as_prices(s), DAYS[last], context)[0][0] for s in (series[: last + 1], altered)]
    for history in seen:
        np.testing.assert_array_equal(history.close, series[: last + 1][-context:])
    assert joined_future([seen[0]], 5).equals(joined_future([seen[1]], 5))


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ("2024-03-05", "05"),
        ("5 March 2024", "05"),
        (20240305, "05"),
        (datetime.date(2024, 3, 5), "05"),
        (pd.Timestamp("2024-03-05", tz="America/New_York"), "05"),
        ("2024-03-10", "08"),
        ("2024-03-05 15:59", "04"),
        ("2024-03-05 16:00", "05"),
        ("2024-03-05T20:59Z", "04"),
        ("2024-03-06T06:00+09:00", "05"),
    ],
)
def test_a_day_is_known_at_its_close(sessions, origin, expected):
    assert last_seen(sessions("XNYS", "2023-06-01", "2024-06-03"), origin) == f"2024-03-{expected} 00:00"


def test_with_no_calendar_a_day_is_known_when_it_ends():
    assert last_seen(DAYS, "2020-06-03 23:00") == "2020-06-02 00:00"


def test_a_bare_date_is_the_markets_day(sessions):
    times = pd.timedelta_range("10:05:00", "16:00:00", freq="5min")
    local = pd.DatetimeIndex(
        [day + time for day in sessions("XASX", "2024-02-05", "2024-02-16") for time in times]
    )
    stamps = local.tz_localize("Australia/Sydney").tz_convert("UTC")  # each session opens at 23:00 UTC
    assert last_seen(stamps, "2024-02-13") == "2024-02-13 05:00"
    assert last_seen(stamps, "2024-02-13 03:02") == "2024-02-13 03:00"
    assert last_seen(local, "2024-02-13T03:02Z") == "2024-02-13 14:00"


def test_a_bar_that_has_not_ended_is_not_seen(sessions):
    times = pd.timedelta_range("09:30:00", "15:55:00", freq="5min")
    starts = pd.DatetimeIndex(
        [day + time for day in sessions("XNYS", "2024-03-04", "2024-03-08") for time in times]
    )
    assert last_seen(starts, "2024-03-07 10:02") == "2024-03-07 09:55"
    assert last_seen(starts, "2024-03-07 10:00") == "2024-03-07 10:00"


@pytest.mark.parametrize(
    ("freq", "origin", "expected"),
    [
        ("W-MON", "2024-03-06", "2024-02-26"),
        ("W-SUN", "2024-03-06", "2024-02-25"),
        ("W-MON", "2024-03-04", "2024-03-04"),
        ("W-FRI", "2024-03-06", "2024-03-01"),
        ("MS", "2024-03-15", "2024-02-01"),
        ("MS", "2024-03-31", "2024-03-01"),
        ("ME", "2024-03-15", "2024-02-29"),
    ],
)
def test_a_period_stamped_at_its_start_is_not_seen_until_it_ends(freq, origin, expected):
    assert last_seen(pd.date_range("2020-01-01", "2024-12-31", freq=freq), origin)[:10] == expected


def test_a_day_stamped_before_its_close_is_not_seen_until_then(sessions):
    midnights = sessions("XNYS", "2023-06-01", "2024-06-03").tz_localize("America/New_York").tz_convert("UTC")
    opens = midnights + pd.Timedelta(minutes=570)
    assert last_seen(opens, "2024-03-05T20:59Z") == "2024-03-04 14:30"
    assert last_seen(opens, "2024-03-05T21:00Z") == last_seen(opens, "2024-03-05") == "2024-03-05 14:30"


def test_numbered_steps():
    assert last_seen(pd.RangeIndex(50), "30") == "30"
    with pytest.raises(InputError, match="step"):
        last_seen(pd.RangeIndex(50), "2024-03-05")


@pytest.mark.parametrize("origin", ["yesterday", "01/02/2020", "", "10:00", 5, pd.NaT])
def test_unreadable_origin(origin):
    with pytest.raises(InputError, match="origin"):
        last_seen(DAYS, origin)


def test_one_negative_print_fails_only_its_own_origin():
    series = walk(name="WTI")
    series["2020-04-20":] /= 2
    series["2020-04-20"] = -36.98
    assert "2020-04-20 is -36.98" in histories_at(series, "2020-04-20", 97).failures["WTI"]
    for origin in "2020-04-21", "2020-06-01":
        (history,), _, notes = histories_at(series, origin, 97)
        np.testing.assert_array_equal(history.close, series[:origin].drop("2020-04-20")[-97:])
        assert notes == ["WTI: its price at 2020-04-20 is -36.98; it is left out"]


def test_negative_prices_fail_only_in_the_history_used():
    series = walk(name="WTI")
    series["2020-04-16":"2020-04-20"] = -36.98
    prices = as_prices(pd.concat([series, walk(), walk(DAYS[:16], "NEW")], axis=1))
    histories, failures, _ = histories_at(prices, "2020-05-01", 97)
    assert [history.item_id for history in histories] == ["A"]
    assert "2020-04-20 is -36.98" in failures["WTI"] and "remove that row" in failures["WTI"]
    assert "16 prices" in failures["NEW"]
    assert list(histories_at(prices, None, 97)[1]) == ["NEW"]


def test_hopeless_prices_are_refused_without_a_model():
    check_forecastable(as_prices(walk()), DAYS[16])
    with pytest.raises(InputError, match="cannot forecast A: it has 16 prices up to the origin"):
        check_forecastable(as_prices(walk()), DAYS[15])


def test_news_that_matches_no_series_is_said(notes):
    news = pd.DataFrame({"date": ["2020-03-02"], "ticker": "A.US", "text": "Up"})
    assert histories_at(as_prices(walk()), None, 97, news=news)[0][0].news.empty
    assert "A.US" in histories_at(as_prices(walk()), None, 97, news=news).notes[0]


@pytest.mark.parametrize("calendar", [None, "24/5"])
@pytest.mark.parametrize("zone", ["UTC", "America/New_York", None])
def test_a_day_stamped_on_its_eve_is_seen_once_it_has_ended(zone, calendar):
    ends = (pd.bdate_range("2023-11-27", "2024-03-15") + pd.Timedelta(hours=17)).tz_localize(None)
    starts = (ends - pd.Timedelta(days=1)).tz_localize("America/New_York")
    stamps = starts.tz_convert(zone) if zone else starts.tz_localize(None)
    prices, tuesday = as_prices(walk(stamps)), stamps[starts.strftime("%F") == "2024-01-16"][0]

    def seen(origin):
        return histories_at(prices, origin, 97, calendar=calendar).histories

    for origin in "2024-01-17", tuesday + pd.Timedelta(hours=24), tuesday + pd.Timedelta(hours=47):
        assert seen(origin)[0].timestamps[-1] == tuesday
    assert seen(tuesday + pd.Timedelta(hours=23))[0].timestamps[-1] == tuesday - pd.Timedelta(days=1)
    assert joined_future(seen("2024-03-08"), 5).equals(stamps[-5:])


def test_shared_news_is_held_once_and_a_pickle_holds_nothing_later():
    times = pd.date_range("2020-01-01", periods=5000, freq="h", tz="UTC") + pd.Timedelta(minutes=1)
    texts = [
        f"{'early' if time < pd.Timestamp('2020-06-03', tz='UTC') else 'later'} {time}" for time in times
    ]
    news = pd.DataFrame({"time": times, "ticker": np.where(np.arange(5000) % 500, "", "S0"), "text": texts})
    prices = as_prices(pd.concat([walk(name=f"S{n}") for n in range(30)], axis=1))
    histories = histories_at(prices, "2020-06-03", 97, news=news).histories
    known = [text for text in texts if text.startswith("early")]
    assert histories[0].news["text"].tolist() == known and histories[0].news_count == len(known)
    assert histories[1].news["text"].tolist() == [text for at, text in enumerate(known) if at % 500]
    saved = pickle.dumps(histories)
    assert len(saved) < 2 * len(pickle.dumps(histories[0])) and b"later" not in saved
    assert pickle.loads(saved)[0].news.equals(histories[0].news)
