"""No item is known before it could have been published."""

import os
import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualcast.data import NewsIndex, as_news, as_prices, histories_at, known_at, known_news
from dualcast.errors import InputError

zones = st.sampled_from(
    ["America/New_York", "Europe/London", "Asia/Shanghai", "Asia/Kolkata", "Australia/Sydney", "UTC"]
).map(ZoneInfo)
CLOCK_CHANGES = [
    "2024-03-10 07:00",
    "2024-11-03 06:00",
    "2024-03-31 01:00",
    "2024-10-27 01:00",
    "2024-04-06 16:00",
]
moments = st.builds(
    lambda change, minutes: datetime.fromisoformat(change).replace(tzinfo=UTC) + timedelta(minutes=minutes),
    st.sampled_from(CLOCK_CHANGES),
    st.integers(-120, 120) | st.integers(-3000, 3000),
)
delays = (st.integers(-90, 90) | st.integers(-3000, 3000)).map(lambda minutes: timedelta(minutes=minutes))


def is_known(stamp, origin, zone, **options):
    news = as_news(pd.DataFrame({"timestamp": [stamp], "text": "x"}), **options)
    return len(known_news(news, "A", pd.Timestamp(origin).tz_convert(zone))) == 1


def used(stamps, headlines, item_id="A", origin=None):
    prices = as_prices(pd.Series(np.linspace(10, 11, len(stamps)), stamps, name=item_id))
    news = pd.DataFrame({"timestamp": headlines, "text": headlines})
    return histories_at(prices, origin, 97, news=news)[0][0].news["text"].tolist()


@given(moments, delays, zones, zones)
def test_a_stated_moment_is_known_exactly_when_it_has_passed(published, delay, written_in, market):
    local = published.astimezone(written_in)
    known = is_known(local.isoformat(), published + delay, market)
    if local.hour or local.minute:
        assert known == (delay > timedelta(0))
    else:
        assert not known or delay >= timedelta(hours=23)


@given(moments, delays, zones, st.booleans(), st.sampled_from(["%F %R", "%F"]), st.booleans())
def test_an_uncertain_time_is_never_early(published, delay, market, in_utc, spelling, zone_given):
    written_in = ZoneInfo("UTC") if in_utc else market
    stamp = published.astimezone(written_in).strftime(spelling)
    options = {"timezone": written_in.key} if zone_given else {}
    assert not is_known(stamp, published - abs(delay), market, **options)
    assert is_known(stamp, published + timedelta(hours=40), market, **options)


@given(
    st.lists(st.tuples(moments, st.sampled_from(["A", "a", "B", None])), min_size=1, max_size=12),
    moments,
    zones,
)
def test_index_agrees_with_a_plain_filter(published, origin, market):
    stamps, tickers = zip(*published, strict=True)
    news = pd.DataFrame(
        {"timestamp": stamps, "ticker": tickers, "text": [f"n{n}" for n in range(len(stamps))]}
    )
    news["timestamp"] += pd.Timedelta(seconds=1)
    known = known_news(NewsIndex(news), "A", pd.Timestamp(origin).tz_convert(market))
    assert set(known["text"]) == set(news["text"][(news["timestamp"] < origin) & (news["ticker"] != "B")])
    assert known["timestamp"].is_monotonic_increasing


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="the host's zone cannot be set")
@given(moments, delays, zones, zones, st.sampled_from(["%F %R", "%F", "%F %R%z", "unix"]))
def test_the_hosts_zone_never_matters(published, delay, market, host, spelling):
    stamp = int(published.timestamp()) if spelling == "unix" else published.strftime(spelling)
    expected = is_known(stamp, published + delay, market)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(os.environ, "TZ", host.key)
            time.tzset()
            assert is_known(stamp, published + delay, market) == expected
    finally:
        time.tzset()


@pytest.mark.parametrize(
    ("last", "before", "after"),
    [
        ("2024-03-08", "2024-03-08 15:55-05:00", "2024-03-08 16:05-05:00"),
        ("2024-03-11", "2024-03-11 19:55Z", "2024-03-11 20:05Z"),
        ("2024-07-03", "2024-07-03 12:55-04:00", "2024-07-03 14:00-04:00"),
        ("2024-07-02", "2024-07-02 15:59", "2024-07-02 16:00"),
        ("2024-07-02", "2024-07-01", "2024-07-02"),
    ],
)
def test_new_york_close(sessions, last, before, after):
    days = sessions("XNYS", "2023-10-02", "2024-12-31")
    assert used(days, [before, after], origin=last) == [before]


def test_shanghai_close(sessions):
    headlines = ["2024-09-29", "2024-09-30 14:59+08:00", "2024-09-30 15:01+08:00", "2024-09-30"]
    assert used(sessions("XSHG", "2024-01-02", "2024-09-30"), headlines) == headlines[:2]


def test_a_market_in_doubt_gets_the_earliest_close(sessions):
    august = pd.bdate_range("2024-08-01", "2024-08-30")  # fits New York and Shanghai alike
    headlines = ["2024-08-29", "2024-08-30 05:00Z", "2024-08-30 08:00Z"]
    assert used(august, headlines) == headlines[:1]
    assert used(august, headlines, "600519.SH") == headlines[:2]


def test_weekends_count_for_coins_but_not_for_shares_filled_forward(sessions):
    days, headlines = pd.date_range("2024-06-01", "2024-08-31"), ["2024-08-29 12:00Z", "2024-08-31 12:00Z"]
    assert used(days, headlines, "BTC-USD") == headlines
    assert used(days, headlines, "MSFT") == headlines[:1]


def test_a_bar_stamped_at_its_start_is_known_at_its_end(sessions):
    day = pd.timedelta_range("09:30:00", "15:55:00", freq="5min")
    stamps = pd.DatetimeIndex([d + t for d in sessions("XNYS", "2024-03-04", "2024-03-08") for t in day])
    assert known_at(stamps)[-1] == pd.Timestamp("2024-03-08 16:00", tz="America/New_York")


def test_a_moment_needs_a_zone():
    with pytest.raises(InputError, match="no time zone"):
        known_news(pd.DataFrame({"date": ["2024-01-02"], "text": "x"}), "A", pd.Timestamp("2024-01-03"))
