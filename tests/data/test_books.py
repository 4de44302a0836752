"""Invented files in brokers' layouts, and books with currencies and contracts, give the right exposures."""

import numpy as np
import pandas as pd
import pytest

from dualcast import read_prices, read_weights
from dualcast.cli import main
from dualcast.data import ReadOptions, Windows, as_book, histories_at, market_named
from dualcast.data.currencies import pair_of
from dualcast.data.read.book_tables import is_book
from dualcast.data.read.sources import documents_in
from dualcast.errors import InputError
from dualcast.forecaster import History

CLOSES = {"AAPL.US": 200.0, "7203.T": 3000.0, "VOD.L": 80.0, "NK.T": 40_000.0, "SAP.DE": 250.0}
RATES = {"USDJPY": 150.0, "GBP/USD": 1.25, "EURUSD=X": 1.1}
THREE_CURRENCIES = """Symbol,Asset Class,Quantity,Multiplier,Currency
AAPL,Stock,1000,1,USD
7203,Stock,5000,1,JPY
VOD,Stock,100000,1,GBp
NK,Future,-1,500,JPY
JPY,Cash,3000000,,JPY
USD,Cash,80000,,USD
"""


def valued(book, closes=CLOSES | RATES, failures=None, **terms):
    windows = Windows.of(
        [History(name, np.full(2, close), pd.RangeIndex(2)) for name, close in closes.items()]
    )
    return as_book(book, **terms).at(windows, failures or {})


def weights(exposures):
    return dict(zip(exposures.names, exposures.weights.tolist(), strict=True))


def amounts(exposures):
    return {name: weight * exposures.value for name, weight in weights(exposures).items()}


@pytest.fixture(scope="module")
def windows(samples):
    return {
        name: histories_at(read_prices(samples / f"books/{name}.csv"), None, 97).histories
        for name in ("prices", "prices_london")
    }


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("percent_of_each_account.csv", 101_000, {"QAA": 80 / 101, "QBB": 20 / 101, "QCC": 1 / 101}),
        ("pence_beside_pounds.csv", 13_000, {"QAA.L": 2.5 / 13, "QBB.L": 4 / 13}),
        ("contract_multiplier.csv", 100_000, {"QAA": 1, "QBB": -1}),
        ("future_with_notional.csv", 100_000, {"QAA": 1, "QBB": -0.8}),
        ("cash_row_named_like_a_series.csv", 10_000, {"QAA": 0.5}),
        ("name_taken_for_ticker.csv", 100_000, {"QAA": 0.5, "QBB": 0.3, "QCC": 0.2}),
        ("total_outside_the_id_column.csv", 300, {"QAA": 0.4, "QBB": 0.6}),
        ("pending_row_without_percent.csv", 10_000, {"QAA": 0.6, "QBB": 0.3}),
        ("cash_fund_without_ticker.csv", 100_000, {"QAA": 0.6, "QBB": 0.39}),
        ("sweep_collateral_and_class.csv", None, {"QAA": 0.6, "QDD-B": 0.3}),
        ("second_table_below.csv", 10_000, {"QAA": 0.6, "QBB": 0.4}),
        ("a_table_for_each_account.csv", 10_000, {"QAA": 0.6, "QBB": 0.3}),
        ("footnote_over_several_lines.csv", None, {"QAA": 0.6, "QBB": 0.4}),
        ("keyed_by_ticker.json", None, {"QAA": 0.6, "QBB": 0.4}),
        ("quote_dates_beside_lots.csv", 3500, {"QAA": 30 / 35, "QBB": 5 / 35}),
        ("ticker_without_suffix.csv", 650, {"QAA.L": 25 / 65, "QBB.L": 40 / 65}),
        ("statement_in_sections.csv", 10_000, {"QAA": 0.6, "QBB": -0.5, "QDD-B": 0.3}),
        ("fund_with_preamble.csv", 100_000, {"QAA": 0.6, "QBB": 0.1, "QDD-B": 0.3}),
        ("accounts_with_sweep_and_notice.csv", 10_000, {"QAA": 0.6, "QBB": 0.3}),
        ("summary_above_positions.csv", 10_000, {"QAA": 0.6, "QBB": 0.3}),
        ("nested_account.json", 10_000, {"QAA": 0.6, "QBB": 0.3}),
    ],
)
def test_brokers_layouts(samples, windows, name, value, expected):
    prices = windows["prices_london" if name.startswith(("pence", "ticker")) else "prices"]
    exposures = read_weights(samples / "books" / name).at(prices, {})
    assert weights(exposures) == pytest.approx(expected)
    assert exposures.value == pytest.approx(value)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("values_in_two_currencies.csv", "several currencies, JPY and USD. .* --base USD, and give USDJPY"),
        ("cash_in_two_currencies.csv", "several currencies, JPY and USD"),
        ("one_ticker_two_companies.csv", "'9001' is both"),
    ],
)
def test_refused_layouts(samples, windows, name, cause):
    with pytest.raises(InputError, match=cause):
        read_weights(samples / "books" / name).at(windows["prices"], {})


def test_converted_values_keep_each_positions_own_currency(samples):
    book = read_weights(samples / "books/dutch_headings.csv")
    assert (book.kind, book.amounts) == ("value", {"cash": 400, "NL0000000001": 6000, "US0000000002": 3600})
    exposures = valued(book, {"NL0000000001": 100, "US0000000002": 100, "EURUSD": 1.1})
    assert (exposures.base, exposures.value, exposures.currencies) == ("EUR", 10_000, ("EUR", "USD"))
    assert exposures.returns(np.array([0, 0, 0.25])) == pytest.approx(0.36 * (1 / 1.25 - 1))


def test_three_currencies_and_a_future_by_hand(write):
    exposures = valued(write(THREE_CURRENCIES), base="USD")
    # 200,000 + 15,000,000 / 150 + 80,000 * 1.25 + 3,000,000 / 150 + 80,000. The future uses no cash.
    assert exposures.value == pytest.approx(500_000)
    wanted = {"AAPL.US": 200e3, "7203.T": 100e3, "VOD.L": 100e3, "NK.T": -20e6 / 150, "JPY cash": 20e3}
    assert amounts(exposures) == pytest.approx(wanted)

    later = {"AAPL.US": 190, "7203.T": 2700, "VOD.L": 84, "NK.T": 37_000, "USDJPY": 125, "GBP/USD": 1.2}
    now = list((CLOSES | RATES).items())
    moves = np.array([later[now[row][0]] / now[row][1] - 1 for row in exposures.rows])
    gains = {
        "AAPL.US": 1000 * 190 - 200e3,
        "7203.T": 5000 * 2700 / 125 - 100e3,
        "VOD.L": 100_000 * 0.84 * 1.2 - 100e3,
        "NK.T": 500 * 3000 / 125,
        "JPY cash": 3e6 / 125 - 20e3,
    }
    assert dict(zip(exposures.names, 500_000 * exposures.parts(moves), strict=True)) == pytest.approx(gains)
    assert 500_000 * exposures.returns(moves) == pytest.approx(14_800)
    assert exposures.returns(1e-7 * moves) == pytest.approx(1e-7 * exposures.slopes @ moves, rel=1e-5)


def test_a_rate_may_go_through_one_cross(write):
    in_euros = valued(write(THREE_CURRENCIES), base="eur")
    assert in_euros.value == pytest.approx(500_000 / 1.1)
    assert weights(in_euros) == pytest.approx(
        weights(valued(write(THREE_CURRENCIES), base="USD")) | {"USD cash": 0.16}
    )
    euro_rises = 0.1 * (np.array([*CLOSES, *RATES])[in_euros.rows] == "EURUSD=X")
    assert in_euros.returns(euro_rises) == pytest.approx(1 / 1.1 - 1)


@pytest.mark.parametrize(
    "name", ["USDJPY", "usd/jpy", "JPY=X", "USDJPY=X", "USD.JPY", "fx_USDJPY", "USDJPY Curncy"]
)
def test_a_rates_usual_names(name):
    assert pair_of(name) == ("USD", "JPY")


def test_amounts_need_a_rate_and_weights_do_not(write):
    with pytest.raises(InputError, match=r"GBP and JPY cannot be added to USD .* give GBPUSD and USDJPY"):
        valued(write(THREE_CURRENCIES), CLOSES, base="USD")
    with pytest.raises(InputError, match=r"rate for JPY has no forecast: USDJPY \(too short\)"):
        valued({"7203.T": 1.0}, CLOSES, {"USDJPY": "too short"}, base="USD")
    book = {"AAPL.US": 0.5, "7203.T": 0.5}
    for exposures in valued(book), valued(book, CLOSES, base="USD"):
        assert exposures.is_linear and "taken as hedged" in exposures.notes[0]
    assert valued(book, base="USD").slopes.tolist() == [0.5, 0.5, -0.5]


def test_a_currency_comes_from_the_calendar_where_nothing_else_names_it():
    days = market_named("XNYS").sessions(np.datetime64("2023-01-01"), np.datetime64("2024-04-22"))
    histories = [History(name, np.full(len(days), 2.0), pd.DatetimeIndex(days)) for name in ("KO", "EURUSD")]
    exposures = as_book(pd.DataFrame({"id": ["KO"], "shares": [7]}), base="EUR").at(Windows.of(histories), {})
    assert (exposures.value, exposures.slopes.tolist()) == (7, [1, -1])
    assert "No market is known for KO" in valued({"KO": 1.0}, {"KO": 2.0}, base="EUR").notes[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("id,shares\nVOD.L,100", {"VOD.L": 100}),
        ("id,shares,ccy\nVOD.L,100,GBP", {"VOD.L": 100}),
        ("id,shares,ccy,price\nVOD.L,100,GBP,0.81", {"VOD.L": 100}),
        ("id,shares,ccy,price\nVOD.L,100,GBP,81", {"VOD.L": 10_000}),
        ("id,shares,ccy\nVOD.L,100,USD", {"VOD.L": 8000}),
        ("id,shares,ccy\n7203.T,10,USD\nAAPL,1,USD", {"7203.T": 200, "AAPL.US": 200}),
        ("id,value\nVOD LN Equity,£80\n7203 JP,¥30000", {"VOD.L": 100, "7203.T": 200}),
        ("id,value,ccy\nVOD.L,8000,GBX\nSAP,100,EUR", {"VOD.L": 100, "SAP.DE": 110}),
        ("id,value\nAAPL,100\n7203.T,200", {"AAPL.US": 100, "7203.T": 200}),
        ("id,qty,value\nAAPL,1,190\n7203.T,10,28500", {"AAPL.US": 190, "7203.T": 190}),
        ("id,qty,value\nSAP,1,275\n7203.T,10,190", {"SAP.DE": 275, "7203.T": 190}),
        (
            "id,qty,price,value,ccy\nAAPL,1,200,200,USD\n7203.T,10,3000,200,JPY",
            {"AAPL.US": 200, "7203.T": 200},
        ),
        ("id,qty,value,ccy\nSAP,1,275,EUR\nJPY,1500,10,JPY", {"SAP.DE": 275, "JPY cash": 10}),
        ("id,value (EUR)\nAAPL,100\nCash (JPY),10", {"AAPL.US": 110, "JPY cash": 11}),
        ("id,value\nAAPL,100\nJPY,1500", {"AAPL.US": 100, "JPY cash": 10}),
    ],
)
def test_the_unit_of_an_amount(write, text, expected):
    assert amounts(valued(write(text), base="USD")) == pytest.approx(expected)


def test_shares_are_valued_at_the_price_that_they_traded_at(write, samples):
    prices = read_prices(samples / "books/prices.csv")
    later_split = prices["close"] / prices["item_id"].map({"QAA": 10}).fillna(1)
    both = histories_at(write(prices.assign(adj_close=later_split).to_csv(index=False)), None, 97).histories
    assert weights(read_weights(write("id,shares\nQAA,55\nQBB,45")).at(both, {})) == {
        "QAA": 0.55,
        "QBB": 0.45,
    }


def test_nav_states_the_capital(write):
    book = write("id,qty,multiplier\nSAP.DE,4,25")
    guessed, stated = valued(book), valued(book, nav=5000)
    assert (guessed.basis, guessed.value) == ("gross value", 25_000) and "--nav" in guessed.notes[0]
    assert (stated.basis, stated.base, weights(stated)) == ("net value", "EUR", {"SAP.DE": 5})
    assert amounts(valued({"AAPL.US": 0.25}, nav=1000)) == {"AAPL.US": 250}


@pytest.mark.parametrize(
    "row",
    [
        "AAPL,Put,5,100,-0.4,,2000",
        "AAPL 20JUN25 180 P,Option,5,100,-0.4,,2000",
        "-AAPL250620P180,,5,,-0.4,,2000",
        "AAPL 06/20/2025 180.00 P,,5,,-0.4,4,2000",
    ],
)
def test_an_option_counts_by_its_delta_and_apart_from_the_shares(write, row):
    exposures = valued(
        write(f"Symbol,Type,Qty,Multiplier,Delta,Price,Value\nAAPL,Stock,100,,,200,20000\n{row}\n")
    )
    assert amounts(exposures) == pytest.approx({"AAPL.US": 20_000, "AAPL.US option": -40_000})
    assert exposures.value == 22_000 and "curvature" in exposures.notes[-1]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("Put,5,100,", "has no delta"),
        ("Put,5,100,0.4", "for a put from -1"),
        ("Call,5,100,40", "lies from 0"),
        ("Call,5,,0.4", "a multiplier"),
    ],
)
def test_an_option_with_no_clear_delta_is_refused(write, row, cause):
    with pytest.raises(InputError, match=cause):
        valued(write(f"Symbol,Type,Qty,Multiplier,Delta\nAAPL,Stock,100,,\nAAPL,{row}\n"))


def test_a_position_with_no_prices(write):
    book = write("id,qty,price\nAAPL.US,3,200\nNEWCO,10,20\nCash,200,\n")
    with pytest.raises(InputError, match=r"NEWCO .* 25.0% of the gross .*--unpriced omit.*--proxy"):
        valued(book)
    omitted, replaced = valued(book, unpriced="omit"), valued(book, proxies={"newco": "AAPL.US"})
    assert weights(omitted) == {"AAPL.US": 0.6} and "Left out, with no risk: 20.0%" in omitted.notes[0]
    assert weights(replaced) == {"AAPL.US": 0.6, "NEWCO": 0.2} == weights(valued(book, proxies="AAPL.US"))
    assert (
        replaced.slopes.tolist() == [0.8]
        and "20.0% of the net value, in NEWCO (AAPL.US)" in replaced.notes[0]
    )
    with pytest.raises(InputError, match="stand-in needs its price"):
        valued(write("id,qty\nAAPL.US,3\nNEWCO,10\n"), proxies="AAPL.US")


@pytest.mark.parametrize(
    ("terms", "cause"),
    [
        ({"base": "dollars"}, "currency's code"),
        ({"base": "GBX"}, "currency's code"),
        ({"nav": -1}, "above 0"),
        ({"unpriced": "drop"}, "error or omit"),
        ({"proxies": ["SPY"]}, "a series for each id"),
        ({"proxies": {"KO": "SAP.DE"}}, "not in the portfolio"),
        ({"proxies": {"AAPL": "SPY"}}, "proxy 'SPY' has no forecast"),
    ],
)
def test_bad_terms(terms, cause):
    with pytest.raises(InputError, match=cause):
        valued({"AAPL": 1.0}, **terms)


def test_the_column_of_ids_is_the_one_that_the_prices_use(write):
    book = write("Ticker,ISIN,Name,Weight\nAA,US01,Alpha,0.6\nBB,US02,Beta,0.4\n")
    for ids in ("AA", "BB"), ("US01", "US02"), ("Alpha", "Beta"):
        assert weights(valued(book, dict.fromkeys(ids, 1.0))) == dict(zip(ids, (0.6, 0.4), strict=True))
    with pytest.raises(InputError, match="have none: BB"):
        valued(book, {"AA": 1.0, "Beta": 1.0})


def test_an_id_is_matched_loosely_only_where_one_series_fits(write):
    listings = {"BHP.L": 1.0, "BHP.AX": 1.0, "C.L": 1.0}
    for name in "BHP", "BHP.DE", "CL":
        with pytest.raises(InputError, match="have none"):
            valued({name: 1.0}, listings)
    assert valued(write("id,weight,ccy\nBHP,1,AUD"), listings).names == ["BHP.AX"]
    with pytest.raises(InputError, match=r"have none: VOD \("):
        valued({"VOD": 0.5, "VOD.L": 0.5})


def test_fractions_under_a_percent_heading_are_named(write):
    exposures = valued(write("id,Weight (%)\nSAP.DE,0.6\nCash,0.4"))
    assert weights(exposures) == {"SAP.DE": 0.6} and "0.6 is 60%" in exposures.notes[0]


def test_options_name_the_columns_and_a_workbooks_positions_are_found(write, tmp_path):
    book = write("a,b,Weight,Target Weight\nX,AAPL,0.5,1\n")
    assert read_weights(book, id_column="b", column="target weight").amounts == {"AAPL": 1}
    trades = pd.DataFrame(
        {"Settlement Date": pd.date_range("2025-01-06", periods=4), "Symbol": "KO", "Quantity": 1}
    )
    with pd.ExcelWriter(tmp_path / "book.xlsx") as writer:
        trades.to_excel(writer, sheet_name="Activity", index=False)
        pd.DataFrame({"Symbol": ["AAPL"], "Quantity": [7]}).to_excel(
            writer, sheet_name="Holdings", index=False
        )
    assert read_weights(tmp_path / "book.xlsx").amounts == {"AAPL": 7}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "titles.csv",
            "Symbol,Value\nEquities,\nAAPL,6E+02\nSubtotal,600\nMoney funds,\nQMMXX,400\nSubtotal,400\n",
        ),
        (
            "subtotals.csv",
            "Name,Value\nAAPL,600\nTotal Equities,600\nCash,400\nTotal Cash,400\nGrand Total,1000\n",
        ),
        ("par.csv", "ticker,company,shares,value\nAAPL,Apple,3,600\n,TRSY OBLIG INST,400,400\n"),
        ("zero.csv", "Symbol,Value,% of Account\nAAPL,600,60%\nFutures Value,0,--\nFutures Cash,400,40%\n"),
        ("envelope.json", '{"name": "Fund", "value": 1000, "weights": {"AAPL": 0.6, "cash": 0.4}}'),
    ],
)
def test_what_is_no_position_counts_once_or_not_at_all(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert weights(valued(tmp_path / name)) == pytest.approx({"AAPL.US": 0.6})


def test_a_position_that_two_kinds_of_table_show_is_not_doubled(write):
    with pytest.raises(InputError, match="rows 2 and 5 show 'AAPL' in two tables"):
        read_weights(write("Symbol,Value\nAAPL,600\n\nSymbol,Qty,Value\nAAPL,3,600\nSAP,1,250\n"))


def test_inspect_shows_each_row_and_with_prices_each_exposure(samples, capsys):
    book, prices = (str(samples / f"books/{name}.csv") for name in ("statement_in_sections", "prices"))
    assert main(["inspect", book, prices, "--nav", "20k"]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"11 lot QAA USD", "19 cash USD USD 1,000.00 USD", "QBB future USD -25.00% -5,000"} <= {*lines}


def test_a_huge_file_is_refused(write):
    with pytest.raises(InputError, match="limit for a portfolio"):
        read_weights(write("id,weight\n" + "A,1\n" * 200_001))
    with pytest.raises(InputError, match="1,001 tables"):
        read_weights(write("id,weight\nA,1\n" * 1001))


def test_books_are_told_from_prices_events_and_news(samples, write):
    wide_and_short = "".join(f"S{n},2025-01-{day:02},1,5\n" for n in range(30) for day in range(1, 21))
    for path in *samples.glob("*/*"), write("code,date,close,value\n" + wide_and_short):
        expected = path.parent.name == "books" and not path.name.startswith("prices")
        assert is_book(next(documents_in(path)), ReadOptions()) == expected, path.name
