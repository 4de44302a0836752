import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dualcast.data import Windows, as_book, read_weights
from dualcast.errors import InputError
from dualcast.forecaster import History

CLOSES = {"000001": 10.0, "AAPL": 200.0, "BRK-B": 400.0, "XOM": 100.0}
FAILURES = {"NEW": "it has 3 prices"}


def weights_of(book, closes=CLOSES, failures=FAILURES):
    histories = [History(name, np.full(2, close), pd.RangeIndex(2)) for name, close in closes.items()]
    exposures = book.at(Windows.of(histories), failures)
    return dict(zip(exposures.names, exposures.weights.tolist(), strict=True))


def from_text(tmp_path, text, name="book.csv", encoding="utf-8"):
    (tmp_path / name).write_text(text, encoding)
    return weights_of(read_weights(tmp_path / name))


@pytest.mark.parametrize(
    "text",
    [
        "ticker,weight\nAAPL,1.25\nXOM,-0.25\n",
        "AAPL,1.25\nXOM,-0.25",
        "AAPL\t125\nXOM\t-25\n",
        ",0\nAAPL,1.25\nXOM,-0.25\n",
        ",shares\nAAPL,250\nXOM,-100\n",
        "AAPL,XOM\n1.25,-0.25\n",
        "Symbol,Weight\naapl , 125%\nxom,(25%)\n,\nTotal,100%\n",
        "Symbol,Weight (%)\nAAPL,125\nXOM,-25\n,100\n",
        "Symbol,% of NAV\nAAPL,1.25\nXOM,-0.25\n",
        "Ticker;Gewicht\nAAPL;125,0 %\nXOM;−25,0 %\n",
        'Ticker,Market Value\nAAPL US Equity,"$50,000"\nXOM US Equity,"($10,000)"\n',
        "name,amount\nAAPL,$50k\nXOM,-$10k\n",
        'Symbol,Shares\nAAPL,"2,500"\nXOM,"-1,000"\n',
        "Symbol,Position\nAAPL,250\nXOM,-100\n",
        "Symbol,Side,Qty\nAAPL,Long,250\nXOM,Short,100\n",
        *(
            f"Symbol,{heading},Qty\nAAPL,{long},250\nXOM,{short},100\n"
            for heading, long, short in [
                ("Side", "B", "SS"),
                ("Side", "BOT", "SLD"),
                ("Side", "1", "-1"),
                ("Side", "Long", "Short Sell"),
                ("B/S", "B", "S"),
                ("Action", "Buy", "Sell Short"),
                ("Book", "L", "S"),
                ("Position Type", "Margin", "Short Sale"),
                ("Short", "N", "Y"),
                ("Is Short", "False", "True"),
                ("Is Long", "1", "0"),
            ]
        ),
        "Symbol,Term,Rating,Qty\nAAPL,Short,Sell,250\nXOM,Long,Buy,-100\n",
        "Long Positions\nSymbol,Qty\nAAPL,250\n\nShort Positions\nSymbol,Qty\nXOM,-100\n",
        "Long/Short Equity Fund\nSymbol,Qty\nAAPL,250\nXOM,-100\n",
        "Symbol,Weight (bps)\nAAPL,12500\nXOM,-2500\n",
        "Symbol,Level,Qty\nAAPL,SUMMARY,250\nAAPL,LOT,150\nAAPL,LOT,100\nXOM,SUMMARY,-100\n",
        "Symbol,Quantity,Value\nAAPL,1,50000\nXOM,-1,10000\n",
        "Symbol,Bought,Shares\nAAPL,2021-03-01,100\nXOM,2022-01-05,-100\nAAPL,2023-05-02,150\n",
        "symbol,weight\nAAPL,1.25\nXOM,-0.25\nNEW,0\nGONE,0\n",
        "Positions as of 04/22/2024,\nAccount,X-1\n\nName,Symbol,Quantity,Last Price\nApple,AAPL,250,1\n"
        'Exxon,XOM,-100,1\n,Cash,--,\n,Account Total,--,\n"Prices may be delayed, and are not advice",,,\n',
        "Symbol,Shares\nAAPL,250\nXOM,100-\n",
        "Symbol,Currency,Value (USD)\nAAPL,USD,500\nXOM,EUR,-100\n",
        "Symbol,Multiplier,Notional\nAAPL,1,500\nXOM,50,-100\nCash,,-100\n",
        "Symbol,Name,Multiplier,Shares\nAAPL,Top 100 Covered Call ETF,1,250\nXOM,Target 2030 Class C,,-100\n",
        "证券代码,持仓市值\nAAPL,5万\nXOM,-1万\n",
    ],
)
def test_one_book_in_many_forms(tmp_path, text):
    assert from_text(tmp_path, text) == pytest.approx({"AAPL": 1.25, "XOM": -0.25})


def test_other_formats_and_objects(tmp_path):
    wanted = {"AAPL": 0.6, "XOM": 0.4}
    frame = pd.DataFrame({"ticker": list(wanted), "weight %": [0.6, 0.4]})
    frame.to_excel(tmp_path / "book.xlsx", index=False, startrow=2)
    frame.to_parquet(tmp_path / "book.parquet")
    frame.to_json(tmp_path / "records.json", orient="records")
    pd.Series(wanted).to_json(tmp_path / "object.json")
    shares = pd.Series({"AAPL": 30, "XOM": 40}, name="shares")
    given = [*tmp_path.iterdir(), frame, frame.set_index("ticker"), wanted, pd.Series(wanted), shares]
    for data in [*given, {"AAPL": 60, "XOM": 40}, {"AAPL": "60%", "XOM": "40%"}]:
        assert weights_of(as_book(data)) == pytest.approx(wanted)


def test_ids_as_a_spreadsheet_or_a_vendor_spells_them(tmp_path):
    assert from_text(tmp_path, "code,weight\n1,0.5\nBRK.B,0.5\n") == {"000001": 0.5, "BRK-B": 0.5}
    assert from_text(tmp_path, "000001,1\n") == {"000001": 1}


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("id,weight\nAAPL,0.3\nXOM,0.2\n", [0.3, 0.2]),
        ("id,weight\nAAPL,30\nXOM,20\nCash,50\n", [0.3, 0.2]),
        ("id,weight\nAAPL,1\nXOM,-1\n", [1, -1]),
        ("id,value\nAAPL,300\nXOM,200\nUSD,500\n", [0.3, 0.2]),
        ("id,value\nAAPL,300\nXOM,-300\ncash,300\n", [1, -1]),
        ("id,value\nAAPL,301\nXOM,-299\n", [301 / 600, -299 / 600]),
        ("id,shares\nAAPL,-3\nXOM,-4\n", [-0.6, -0.4]),
    ],
)
def test_what_the_weights_are_shares_of(tmp_path, text, wanted):
    assert list(from_text(tmp_path, text).values()) == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,weight\nAAPL,0.5\nNEW,0.5\n", r"NEW \(it has 3 prices\)"),
        ("id,weight\nAAPL,0.5\nAPPL,0.5\n", r"APPL \(the prices have no such series\)"),
        ("id,weight\nAAPL,0.5\nXOM,\n", "row 3, 'XOM', has no amount"),
        ("id,weight\nAAPL,0.5\nXOM,inf\n", "row 3"),
        ("id,weight\nAAPL,0.5\nXOM,half\n", "row 3: 'half' is not a number"),
        ("id,weight\nAAPL,0.5\n,0.2\nXOM,0.3\n", "row 3: '0.2' has no id"),
        ("id,weight\nAAPL,50%\nXOM,0.5\n", "row 3: '0.5' has no % sign"),
        ("AAPL,100\nXOM,250\n", "unit is unclear"),
        ("AAPL,3\nXOM,2\n", "unit is unclear"),
        ("id,weight\nAAPL,6000\nXOM,4000\n", "unit is unclear"),
        ("id;shares\nAAPL;1.200\nXOM;2.500\n", "decimals or thousands"),
        ("id,side,shares\nAAPL,long,-5\n", "beside a negative amount"),
        ("date,id,weight\n2024-01-02,AAPL,1\n2024-01-03,AAPL,1\n", "several dates"),
        ("id,weight,target weight\nAAPL,1,0.5\n", "keep one"),
        ("id,a,b\nAAPL,1,2\nXOM,3,4\n", "no column called weight"),
        ("AAPL\nXOM\n", "needs a column of ids and one of weights"),
        ("id,weight\n", "empty"),
        ("id,weight\ncash,1\nAAPL,0\n", "nothing but cash"),
        ("id,weight\nAAPL,5\nXOM,4\n", "unit is unclear"),
        ("id,weight\nAAPL,5.5\nXOM,-3.5\n", "unit is unclear"),
        ("id,weight (%)\nAAPL,1.5\nXOM,1.0\n", "may be 2.5% or 250%"),
        ("id,side,qty\nAAPL,1,5\nXOM,2,5\n", "row 3: '2' under 'side' is no known side"),
        ("id,short,qty\nAAPL,N,5\nXOM,maybe,5\n", "no known side"),
        ("Longs\nid,qty\nAAPL,5\n\nShort Positions\nid,qty\nXOM,5\n", "'XOM' is positive under a title"),
        ("Short Positions\nid,qty\nXOM,5\n\nLongs\nid,qty\nAAPL,5\n", "'XOM' is positive under a title"),
        ("id,level,qty\nAAPL,Summary,100\nAAPL,Lot,60\n", "do not add up"),
        ("id,value ($m)\nAAPL,1.2M\n", "has a unit"),
        ("id,value\nAAPL,$500\nXOM,€400\n", "several currencies"),
        ("id,shares,ccy\nAAPL,5,GBp\nXOM,4,EUR\n", "several currencies, EUR and GBP"),
        ("id,type,shares\nAAPL,Stock,100\nAAPL,Put,5\n", r"AAPL \(it is an option"),
        ("id,shares,strike\nAAPL,100,\nAAPL,5,180\n", r"AAPL \(it is an option"),
        ("id,description,value\nAAPL,APPLE INC,100\nAAPL,AAPL 20JUN25 180 P,5\n", "is an option"),
        ("id,description,weight\nAAPL,PUT APPLE INC $180 EXP 06/20/25,0.1\n", "is an option"),
        ("id,asset class,qty\nAAPL,Equity,100\nXOM,FUT,-1\n", "is a future"),
        ("account,id,weight\nA,AAPL,1\nB,XOM,1\n", "several accounts"),
    ],
)
def test_what_is_unclear_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        from_text(tmp_path, text)


@pytest.mark.parametrize(
    ("heading", "wanted"),
    [
        ("Weight (bps)", 0.025),
        ("weight_bp", 0.025),
        ("Market Value ($000)", 250e3),
        ("Shares (in thousands)", 250e3),
        ("Value (EURm)", 250e6),
        ("市值(万元)", 250e4),
        ("Market Value (USD)", 250),
        ("Value (31 Dec 2000)", 250),
    ],
)
def test_a_heading_gives_the_unit(heading, wanted):
    assert as_book(pd.DataFrame({"id": ["AAPL"], heading: [250]})).amounts == pytest.approx({"AAPL": wanted})


def test_tickers_are_not_sides():
    assert as_book(pd.DataFrame({"ticker": ["S", "L"], "shares": [5, 7]})).amounts == {"S": 5, "L": 7}


def test_equal_weights_need_every_series():
    assert weights_of(as_book("equal"), {"A": 1, "B": 2}, {}) == {"A": 0.5, "B": 0.5}
    with pytest.raises(InputError, match="NEW"):
        weights_of(as_book("equal"))


def test_a_ticker_that_reads_like_cash_or_a_total_is_a_position():
    book = as_book({"CASH": 0.2, "Cash": 0.5, "SUM": 0.3})
    assert weights_of(book, {"CASH": 1, "SUM": 1}) == {"CASH": 0.2, "SUM": 0.3}


@pytest.mark.parametrize("name", ["Market Value", "shares", "exposure"])
def test_a_series_name_never_rescales_what_may_be_weights(name):
    for amounts in [0.25, 0.25], [60, 40], [1, -1]:
        with pytest.raises(InputError, match="may be weights"):
            as_book(pd.Series(amounts, ["AAPL", "XOM"], name=name))
    assert as_book(pd.Series([6000, 4000], ["AAPL", "XOM"], name=name)).kind != "weight"


def test_two_series_that_are_spelled_alike_stay_apart():
    ids = ["BRK-B", "BRK.B", "ab", "AB"]
    assert as_book({"BRK.B": 0.6, "ab": 0.4}).needs(ids, {}).tolist() == [1, 2]
    with pytest.raises(InputError, match="it may be BRK"):
        as_book({"BRK/B": 1}).needs(ids, {})


@settings(max_examples=60)
@given(
    st.dictionaries(
        st.sampled_from(["A", "B", " A", "'7", "cash", "Total", "sum", "SUM", "short", "", "-", "put"]),
        st.floats(-2, 2) | st.sampled_from([float("nan"), 1e-300, 60.0]),
        max_size=4,
    )
)
def test_a_dict_of_weights_is_read_as_its_table_is(weights):
    def read(data):
        try:
            book = as_book(data)
        except InputError as error:
            return str(error)
        return repr((book.kind, book.lines, book.worth))

    assert read(weights) == read(pd.DataFrame(weights.items(), columns=["item_id", "weight"], dtype=object))
