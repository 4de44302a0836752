"""Invented files in the layouts of vendors and brokers give the right values, or a refusal with the cause."""

import pandas as pd
import pytest

from dualcast import read_events, read_news, read_prices, read_weights
from dualcast.data import histories_at
from dualcast.data.alignment import cohorts_of
from dualcast.errors import InputError
from dualcast.features.seasonality import bar_scales
from dualcast.results.risk import weights_at


def weights(book, prices):
    histories = histories_at(prices, None, 97).histories
    holdings = book.among([history.item_id for history in histories], {})
    sizes = weights_at(histories, cohorts_of(histories), holdings)[0]
    return {histories[row].item_id: size for row, size in zip(holdings.rows, sizes, strict=True)}


@pytest.fixture(scope="module")
def prices(samples):
    return read_prices(samples / "books/prices.csv")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("percent_of_each_account", {"QAA": 80 / 101, "QBB": 20 / 101, "QCC": 1 / 101}),
        ("cash_row_named_like_a_series", {"QAA": 0.5}),
        ("name_taken_for_ticker", {"QAA": 0.5, "QBB": 0.3, "QCC": 0.2}),
        ("total_outside_the_id_column", {"QAA": 0.4, "QBB": 0.6}),
        ("pending_row_without_percent", {"QAA": 0.6, "QBB": 0.3}),
        ("cash_fund_without_ticker", {"QAA": 0.6, "QBB": 0.39}),
        ("a_table_for_each_account", {"QAA": 0.6, "QBB": 0.3}),
        ("footnote_over_several_lines", {"QAA": 0.6, "QBB": 0.4}),
    ],
)
def test_books(samples, prices, name, expected):
    assert weights(read_weights(samples / f"books/{name}.csv"), prices) == pytest.approx(expected)


def test_dutch_book(samples):
    book = read_weights(samples / "books/dutch_headings.csv")
    assert (book.kind, book.amounts) == ("value", {"cash": 400, "NL0000000001": 6000, "US0000000002": 3600})


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("values_in_two_currencies.csv", "several currencies, 'JPY', 'USD'"),
        ("cash_in_two_currencies.csv", "cash is in JPY and USD"),
        ("pence_beside_pounds.csv", "may be in pence"),
        ("contract_multiplier.csv", "'QBB' has a 'Multiplier'"),
        ("future_with_notional.csv", "'QBB' has a 'Notional Value'"),
        ("one_ticker_two_companies.csv", "'9001' is both"),
        ("sweep_collateral_and_class.csv", r"none: QDDB \(it may be QDD-B\)$"),
        ("second_table_below.csv", "row 7 seems to begin another table"),
        ("keyed_by_ticker.json", "no column called weight"),
        ("quote_dates_beside_lots.csv", "several dates"),
        ("ticker_without_suffix.csv", r"QAA \(it may be QAA.L\)"),
    ],
)
def test_refused_books(samples, prices, name, cause):
    if name.startswith(("pence", "ticker")):
        prices = read_prices(samples / "books/prices_london.csv")
    with pytest.raises(InputError, match=cause):
        weights(read_weights(samples / "books" / name), prices)


def test_cash_must_be_in_the_shares_currency(write, prices):
    listed = prices.assign(item_id=prices["item_id"] + ".US")
    assert weights(read_weights(write("id,shares\nQAA.US,50\nUSD,5000")), listed) == {"QAA.US": 0.5}
    with pytest.raises(InputError, match=r"cash is in JPY, and QAA\.US trades in USD"):
        weights(read_weights(write("id,shares\nQAA.US,50\nJPY,5000")), listed)


def test_shares_are_valued_at_the_price_that_they_traded_at(write, prices):
    later_split = prices["close"] / prices["item_id"].map({"QAA": 10}).fillna(1)
    both = read_prices(write(prices.assign(adj_close=later_split).to_csv(index=False)))
    assert weights(read_weights(write("id,shares\nQAA,55\nQBB,45")), both) == {"QAA": 0.55, "QBB": 0.45}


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
