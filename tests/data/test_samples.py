"""Invented files in the layouts of vendors and brokers give the right values, or a refusal with the cause."""

import pandas as pd
import pytest

from dualcast import read_events, read_news, read_prices
from dualcast.data import histories_at
from dualcast.errors import InputError
from dualcast.features.seasonality import bar_scales


@pytest.fixture(scope="module")
def prices(samples):
    return read_prices(samples / "books/prices.csv")


@pytest.mark.parametrize(
    ("name", "count", "last"),
    [
        ("QAA_earnings.csv", 4, ["QAA 04-29 after_close"]),
        (
            "timing_under_unknown_name.csv",
            3,
            ["QAA 04-29 after_close", "QBB 04-30 before_open", "QCC 05-01 unknown"],
        ),
        ("midnight_utc_in_new_york.csv", 2, ["QAA 01-29 unknown", "QAA 04-30 unknown"]),
        ("unknown_timing_word.json", 2, ["QAA 04-29 unknown", "QBB 04-29 after_close"]),
        ("many_blank_dates.csv", 11, ["QAA 05-27 unknown"]),
        ("undecided_and_footnote.csv", 30, ["9030 05-15 unknown"]),
        ("next_and_last_dates.json", 2, ["QAA 01-28 after_close", "QAA 04-29 after_close"]),
    ],
)
def test_events(samples, name, count, last):
    events = read_events(samples / "events" / name)
    found = [f"{row.item_id} {row.timestamp:%m-%d} {row.timing}" for row in events.itertuples()]
    assert (len(found), found[-len(last) :], set(events["kind"])) == (count, last, {"earnings"})


def test_last_years_date_is_not_this_years(samples):
    with pytest.raises(InputError, match="'lastYearRptDt' holds earlier reports' dates"):
        read_events(samples / "events/last_years_date.csv")


@pytest.mark.parametrize(
    ("name", "moved"),
    [
        ("called_results", ["QAA"]),
        ("status_as_kind", ["QAA"]),
        ("calendar_layout", ["QAA"]),
        ("share_class_spelling", ["QAA", "QDD-B"]),
    ],
)
def test_tomorrow_has_the_size_of_earnings(samples, prices, name, moved):
    histories = histories_at(prices, None, 97, events=samples / f"events/{name}.csv").histories
    table, rows = bar_scales(histories, 0, 1)
    scales = table[rows, 0]
    assert [own.item_id for own, scale in zip(histories, scales, strict=True) if scale > 2.5] == moved


def test_news_finds_its_series_however_it_is_spelled(samples, prices):
    news = samples / "news_share_class_spelling.csv"
    histories = histories_at(prices, None, 97, news=news, as_of="open", calendar="XNYS").histories
    assert [own.item_id for own in histories if own.news_count] == ["QAA", "QDD-B"]


def test_an_id_that_nearly_matches_is_named_and_not_used(prices):
    events = pd.DataFrame({"symbol": ["QAA", "QDDB", "NYSE:QBB", "QDD-A", "KO"], "date": "2025-04-29"})
    histories, _, notes = histories_at(prices, None, 97, events=events)
    assert [own.item_id for own in histories if len(own.events)] == ["QAA"]
    assert notes[-1].endswith("not used: 'NYSE:QBB for QBB', 'QDDB for QDD-B'")


@pytest.mark.parametrize(
    ("name", "tickers"),
    [
        ("related_tickers.json", ["QAA", "QBB", "QCC"]),
        ("entities.json", ["QAA", "QBB"]),
        ("korean_heading.csv", ["", ""]),
    ],
)
def test_news(samples, name, tickers):
    assert read_news(samples / f"news_{name}")["item_id"].fillna("").tolist() == tickers


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("numbered_adjusted_close.json", 96.44, 100),
        ("japanese_adjusted_close.csv", 96.44, 100),
        ("cp949.csv", 48220, 50000),
    ],
)
def test_prices(samples, name, first, last):
    assert read_prices(samples / name)["close"].iloc[[0, -1]].tolist() == [first, last]
