"""Which columns are prices, which are the rest of a bar, and which are series of their own."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from dualcast.data import as_events, as_news, as_prices, read_events, read_news, read_prices, scan_prices
from dualcast.errors import InputError

FIELDS = ["close", "open", "high", "low", "volume"]


def assert_bars(prices, bars, item_id="MSFT", fields=FIELDS):
    expected = bars[fields].rename_axis("timestamp").reset_index()
    expected.insert(0, "item_id", item_id)
    pd.testing.assert_frame_equal(prices.reset_index(drop=True), expected)


@pytest.mark.parametrize(
    ("name", "rows", "last", "close", "ids"),
    [
        ("dot_thousands.csv", 30, "2024-06-28", 71506, None),
        ("foreign_ohlc_tr.csv", 30, "2024-06-28", 51.69, None),
        ("big5.csv", 30, "2024-06-28", 51.69, None),
        ("roc_years.csv", 30, "2024-06-28", 51.69, None),
        ("epoch_in_late_column.csv", 30, "2024-06-28", 51.69, ["ZEBU"]),
        ("weekly_live_row.csv", 30, "2024-06-24", 51.69, None),
        ("night_session.csv", 36, "2024-06-28 15:00", 3054, None),
        ("id_from_series_column.csv", 30, "2024-06-28", 51.69, None),
        ("adjustment_close.csv", 30, "2024-06-28", 51.69, ["99990"]),
        ("last_and_close.csv", 30, "2024-06-28", 51.69, None),
        ("bars_by_symbol.json", 30, "2024-06-28", 51.69, ["ZEBU"]),
        ("by_ticker.json", 70, "2025-02-28", 173.06, ["AAA", "BBB"]),
        ("wide_lower.csv", 120, "2025-02-28", 173.06, ["aapl", "c", "msft"]),
        ("monthly_M_codes.csv", 56, "2024-06", 51.69, ["Gadget oil", "Widget ore"]),
        ("french_months.csv", 30, "2023-11", 51.69, None),
        ("hour_am_pm.csv", 30, "2024-06-28T19:00Z", 51.69, ["ZEB/USDT"]),
        ("named_zone.csv", 30, "2024-06-28T11:55-04:00", 51.69, None),
        ("headerless_7.csv", 30, "2024-06-28", 51.69, None),
        ("crsp_prc.csv", 30, "2024-06-28", 51.69, ["ZEBU"]),
        ("far_cell.xlsx", 30, "2024-02-12", 129, None),
    ],
)
def test_sample(samples, name, rows, last, close, ids):
    prices = read_prices(samples / name)
    assert (len(prices), *prices.iloc[-1, 1:3]) == (rows, pd.Timestamp(last), close)
    assert prices["item_id"].unique().tolist() == (ids or [name.split(".")[0]])
    assert prices["close"].min() > 0
    assert as_prices(prices) is prices


def test_samples_that_need_an_option(samples):
    with pytest.raises(InputError, match="--date-order"):
        read_prices(samples / "dates_as_numbers.csv")
    mended = read_prices(samples / "dates_as_numbers.csv", date_order="dmy")
    assert mended.iloc[-1].tolist() == ["dates_as_numbers", pd.Timestamp("2024-06-28"), 51.69]
    candles = read_prices(samples / "fx_evening_start.csv", stamped="start")
    assert candles["timestamp"].iloc[-1] == pd.Timestamp("2024-01-19T22:00Z")
    told = read_prices(samples / "id_from_column_name.csv", price_column="Finish")
    assert set(told["item_id"]) == {"id_from_column_name"}


UNKNOWN = {
    "open": "Nyitó",
    "high": "Legmagasabb",
    "low": "Legalacsonyabb",
    "close": "Záró",
    "volume": "Darab",
}


@pytest.mark.parametrize(
    "order",
    [
        "open high low close volume",
        "close open high low volume",
        "open close high low volume",
        "low high open close",
        "volume high close low open",
        "high low close",
    ],
)
@pytest.mark.parametrize("direction", [1, -1])
@pytest.mark.parametrize("header", [True, False])
def test_the_numbers_show_one_bar(write, bars, order, direction, header):
    table = bars[order.split()].rename(columns=UNKNOWN).rename_axis("Nap")[::direction]
    fields = [name for name in FIELDS if name in order]
    assert_bars(read_prices(write(table.to_csv(header=header))), bars, fields=fields)
    assert_bars(as_prices(table), bars, "series", fields)


@pytest.mark.parametrize(
    "names",
    [
        "일자,시가,고가,저가,종가,거래량",
        "Дата,Откр.,Макс.,Мин.,Цена,Объём",
        "日付,始値,高値,安値,終値,出来高",
        "Fecha,Apertura,Máximo,Mínimo,Cierre,Volumen",
        "TARİH,AÇILIŞ,YÜKSEK,DÜŞÜK,KAPANIŞ,HACİM",
        "t,o,h,l,c,v",
        "Date,O,H,L,C,V",
        "Date,X.Open,X.High,X.Low,X.Close,X.Volume",
    ],
)
def test_fields_by_their_names(write, bars, names):
    assert_bars(read_prices(write(f"{names}\n{bars.to_csv(header=False)}")), bars)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda bars: {"Darab": bars["volume"]}, "'Darab' looks like a volume"),
        (lambda bars: {"Változás": bars["close"].diff().fillna(0)}, "another column's change"),
        (lambda bars: {"Alsó": bars["low"], "Felső": bars["high"]}, "no clear close"),
    ],
)
def test_fields_that_are_not_a_whole_bar_are_refused(bars, extra, message):
    table = pd.DataFrame({"Záró": bars["close"], **extra(bars)})
    table = table.iloc[:, [1, 0, 2]] if table.shape[1] == 3 else table
    with pytest.raises(InputError, match=f"{message}.*--price-column.*--wide"):
        as_prices(table)
    assert as_prices(table, price_column="Záró")["close"].tolist() == bars["close"].tolist()
    assert as_prices(table, wide=True)["item_id"].nunique() == table.shape[1]


@pytest.mark.parametrize("seed", range(5))
def test_related_series_are_not_taken_for_a_bar(bars, seed):
    rng = np.random.default_rng(seed)
    level, slope = 4 + rng.normal(0, 0.06, 60).cumsum(), 0.1 + rng.normal(0, 0.003, (4, 60)).cumsum(1)
    curve = pd.DataFrame((level + slope.cumsum(0)).T.round(2), bars.index, ["3 Yr", "5 Yr", "7 Yr", "10 Yr"])
    walks = pd.DataFrame(100 + rng.normal(0, 1, (60, 8)).cumsum(0), bars.index, list("abdefgij"))
    for table in (curve, walks):
        assert set(as_prices(table)["item_id"]) == set(table)


@pytest.mark.parametrize(
    "names", ["aapl,y,v", "nav,msft", "o,c,ko", "Target,Walmart", "LOW,OPEN,ALL", "CODE,AAPL", "DAY,T,TIME"]
)
def test_tickers_that_look_like_fields_are_all_read(write, bars, names):
    table = pd.DataFrame({name: bars["close"] * 3**at for at, name in enumerate(names.split(","))})
    for data in (table, write(table.to_csv())):
        assert set(as_prices(data)["item_id"]) == set(table)


@pytest.mark.parametrize("names", ["aapl,low,msft", "target,walmart,costco", "SLOT,AAPL", "PRIX,OPEN,KO"])
def test_tickers_in_doubt_are_refused(bars, names):
    table = pd.DataFrame({name: bars["close"] * 3**at for at, name in enumerate(names.split(","))})
    with pytest.raises(InputError, match="--wide"):
        as_prices(table)
    assert set(as_prices(table, wide=True)["item_id"]) == set(table)


def test_tickers_that_look_like_a_time_or_an_id_and_are_listed_late(write):
    days = pd.bdate_range("2019-01-01", periods=1100)
    late = np.where(np.arange(1100) < 1050, np.nan, 7.5)
    table = pd.DataFrame({"KO": 5.5, "ORA": late, "TIME": late, "CODE": late}, days)
    assert set(read_prices(write(table.to_csv()))["item_id"]) == set(table)


def test_a_column_that_is_not_used_is_named(write, bars):
    reading = scan_prices(write(bars.assign(rsi=50).to_csv()))
    assert reading.files[0].notes == ["columns not used: 'rsi'"]


def test_files_whose_price_column_has_one_name_stay_apart(write, bars):
    files = [
        write(bars[[name]].set_axis(["Finish"], axis=1).to_csv(), f"{name}.csv") for name in ("high", "low")
    ]
    for options in ({}, {"price_column": "Finish"}):
        assert set(read_prices(files, **options)["item_id"]) == {"high", "low"}
    wide = write(bars[["high", "low"]].set_axis(["Gold", "Silver"], axis=1).to_csv())
    assert set(read_prices(wide, price_column="gold")["item_id"]) == {"Gold"}


@pytest.mark.parametrize(
    "name",
    [
        "Adj Close",
        "AdjustmentClose",
        "close_adjusted",
        "Close (adj.)",
        "調整後終値",
        "5. adjusted close",
        "后复权收盘价",
    ],
)
def test_the_whole_bar_is_on_the_closes_adjustment(write, bars, name):
    split, dividend = np.where(np.arange(60) < 20, 4, 1), np.where(np.arange(60) < 40, 1.02, 1)
    traded = bars.mul(split * dividend, axis=0).assign(volume=bars["volume"] / split)
    prices = read_prices(write(traded.assign(**{name: bars["close"]})[::-1].to_csv()))
    assert_bars(prices, bars.assign(traded_close=traded["close"]), fields=[*FIELDS, "traded_close"])
    pd.testing.assert_frame_equal(read_prices(write(prices.to_csv(index=False))), prices)


def test_adjusted_fields_are_not_adjusted_twice(bars):
    assert_bars(
        as_prices((2 * bars).join(bars.add_prefix("adj"))).drop(columns="traded_close"), bars, "series"
    )


def test_a_cell_that_cannot_be_read_costs_only_itself(bars, notes):
    prices = as_prices(bars.assign(high=[*map(str, bars["high"][:-1]), "halted"]))
    assert_bars(prices, bars.assign(high=[*bars["high"][:-1], np.nan]), "series")
    assert "'halted'" in notes.text


def test_a_range_that_comes_after_the_price_is_left_out(bars):
    assert list(as_prices(bars, price_column="open")) == ["item_id", "timestamp", "close"]


@pytest.mark.parametrize("join", [None, "{0}_{1}", "{1}.{0}"])
def test_each_ticker_has_its_own_fields(write, bars, join):
    table = pd.concat({"KO": bars, "BRK.B": 2 * bars}, axis=1).swaplevel(axis=1)
    table = table if join is None else table.set_axis([join.format(*pair) for pair in table], axis=1)
    for prices in (as_prices(table), read_prices(write(table.to_csv()))):
        assert_bars(prices[:60], 2 * bars, "BRK.B")
        assert_bars(prices[60:], bars, "KO")


def records(bars):
    return json.loads(bars.reset_index().to_json(orient="records", date_format="iso"))


def columns(bars):
    return pd.DataFrame(records(bars)).to_dict("list")


def by_date(bars):
    return {row.pop("date")[:10]: row for row in records(bars)}


SEVERAL = {
    "lists of records": lambda a, b: {"KO": records(a), "C": records(b)},
    "in an envelope": lambda a, b: {
        "time": 1719532800,
        "bars": {"KO": records(a), "C": records(b)},
        "next": None,
    },
    "keyed by date": lambda a, b: {"meta": {"v": 1}, "KO": by_date(a), "C": by_date(b)},
    "columns": lambda a, b: {"KO": columns(a), "C": columns(b)},
    "rows": lambda a, b: {
        name: [list(row.values()) for row in records(x)] for name, x in (("KO", a), ("C", b))
    },
    "an envelope each": lambda a, b: [
        {"symbol": "KO", "values": records(a)},
        {"symbol": "C", "values": records(b)},
    ],
    "dates outside": lambda a, b: {day: {"KO": row, "C": by_date(b)[day]} for day, row in by_date(a).items()},
    "shared dates": lambda a, b: {
        "date": columns(a)["date"],
        "KO": a.to_dict("list"),
        "C": b.to_dict("list"),
    },
}


@pytest.mark.parametrize("layout", SEVERAL)
def test_every_ticker_in_json_is_read(write, bars, layout):
    bars = bars[:9]
    prices = read_prices(write(json.dumps(SEVERAL[layout](bars, 2 * bars)), "a.json"))
    assert_bars(prices[:9], 2 * bars, "C")
    assert_bars(prices[9:], bars, "KO")


def seconds(bars):
    return bars.index.as_unit("s").asi8.tolist()


ONE = {
    "yahoo": lambda bars: {
        "chart": {
            "result": [
                {
                    "meta": {"symbol": "X", "ranges": ["1d"]},
                    "timestamp": seconds(bars),
                    "indicators": {"quote": [bars.to_dict("list")]},
                }
            ],
            "error": None,
        }
    },
    "oanda": lambda bars: {
        "candles": [
            {
                "time": row["date"],
                "volume": row["volume"],
                "mid": {name[0]: str(row[name]) for name in FIELDS[:4]},
            }
            for row in records(bars)
        ]
    },
    "fields and data": lambda bars: {
        "fields": ["date", *bars],
        "data": [list(row.values()) for row in records(bars)],
    },
    "beside dividends": lambda bars: {
        "dividends": [{"date": "2024-01-15", "amount": 1}] * 99,
        "data": records(bars),
    },
}


@pytest.mark.parametrize("layout", ONE)
def test_one_series_in_json(write, bars, layout):
    assert_bars(read_prices(write(json.dumps(ONE[layout](bars)), "MSFT.json")), bars)


def test_prices_beside_other_lists_in_json(write, bars):
    lists = {
        name: list(zip(seconds(bars), bars[field], strict=True))
        for name, field in (("prices", "close"), ("total_volumes", "volume"))
    }
    reading = scan_prices(write(json.dumps(lists), "MSFT.json"))
    assert_bars(reading.frame, bars, fields=["close"])
    assert "total_volumes" in reading.files[0].notes[0]


@pytest.mark.parametrize(
    ("rows", "close"),
    [
        (["date,close", "2024-01-02,151.234"], 151.234),
        (["date,close", '2024-01-02,"1,234"'], 1234),
        (["Datum;Kurs", "2024-01-02;1,234"], 1.234),
        (["date;close;change", "2024-01-02;1.234;0,5"], 1234),
        (["date;close;change", "2024-01-02;1.234;0.5"], 1.234),
        (["date;close;volume", "2024-01-02;1,234;1,234,567"], 1234),
        (["Fecha,Último,% var.", '13.01.2024,"1,234","-0,31%"'], 1.234),
        (["Tanggal,Terakhir,Vol.", '13/01/2024,7.063,"1,5B"'], 7063),
    ],
)
def test_the_whole_table_settles_the_decimal_mark(write, rows, close):
    assert read_prices(write(rows))["close"].tolist() == [close]


@pytest.mark.parametrize(
    "rows",
    [
        ["date,close", "13.01.2024,71.506"],
        ["Data,Último", "13/01/2024,71.506"],
        ["date,close", "2024-01-02,998", "2024-01-03,1.002"],
        ["date,close,a,b", '2024-01-02,71.506,0.5,"0,5"'],
    ],
)
def test_a_mark_that_the_table_leaves_in_doubt(write, rows):
    with pytest.raises(InputError, match="--decimal"):
        read_prices(write(rows))
    as_point, as_comma = (read_prices(write(rows), decimal=mark)["close"].iloc[-1] for mark in ".,")
    assert as_comma == pytest.approx(1000 * as_point) and as_comma > 1000


def test_workbooks_old_and_disguised(write, tmp_path, bars):
    xlwt = pytest.importorskip("xlwt")
    book, day = xlwt.Workbook(), xlwt.easyxf(num_format_str="DD.MM.YYYY")
    sheet = book.add_sheet("Kurse")
    for row, cells in enumerate([("Datum", "Kurs", "Änderung"), (bars.index[0], 71.506, "0,31%")]):
        for column, cell in enumerate(cells):
            sheet.write(row, column, cell, *[day] * isinstance(cell, pd.Timestamp))
    book.save(tmp_path / "a.xls")
    assert read_prices(tmp_path).to_numpy().tolist() == [["a", bars.index[0], 71.506]]
    assert_bars(read_prices(write(bars.to_csv(sep="\t"), "MSFT.xls")), bars)


def test_a_value_in_the_farthest_cell_is_refused_before_the_sheet_is_laid_out(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active["A1"], book.active["XFD1048576"] = "date", 1
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="column XFD and row 1,048,576; the limit"):
        read_prices(tmp_path / "a.xlsx")


LIBRARIES = {
    "polars": pl.from_pandas,
    "lazy polars": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": pa.Table.from_pandas,
    "dict of lists": lambda frame: frame.to_dict("list"),
    "dict of arrays": lambda frame: {name: column.to_numpy() for name, column in frame.items()},
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_other_libraries_frames(bars, library):
    convert = LIBRARIES[library]
    assert_bars(as_prices(convert(bars.reset_index().assign(ticker="MSFT"))), bars)
    assert_bars(as_prices(convert(bars.reset_index(drop=True))), bars.reset_index(drop=True), "series")
    table = pd.DataFrame(
        {"date": bars.index[:2], "ticker": "KO", "headline": ["Up", "Down"], "timing": "amc"}
    )
    pd.testing.assert_frame_equal(as_news(convert(table)), as_news(table))
    pd.testing.assert_frame_equal(as_events(convert(table)), as_events(table))


def test_other_libraries_series_and_a_dict_of_frames(bars):
    assert as_prices(pl.Series("KO", [1.0, None, 3.0])).to_numpy().tolist() == [
        ["KO", 0, 1.0],
        ["KO", 2, 3.0],
    ]
    assert_bars(as_prices({"MSFT": bars}), bars)


def test_the_result_shares_no_memory_with_the_users_frame(bars):
    table = bars.copy()
    prices = as_prices(table)
    prices.iloc[0, 1:] = [pd.Timestamp("2000-01-01"), 1, 1, 1, 1, 1]
    pd.testing.assert_frame_equal(table, bars)
    assert bars.index[0].year == 2024


def test_a_folder_holds_prices_news_and_events(write, tmp_path, bars):
    write(bars.assign(description="x", eps=1.5).to_csv())
    write(["date,ticker,headline,price", "2024-03-04,MSFT,Up,5"], "earnings_news.csv")
    write(["symbol,reportDate,estimate", "MSFT,2024-04-25,2.8"], "calendar.csv")
    write(["Titre,Date,Cours", *(f"Total,2024-03-0{day},5" for day in "456")], "TTE.csv")
    write(["date,kind", "2024-05-01,fomc"], "fed.csv")
    assert read_prices(tmp_path)["item_id"].value_counts().to_dict() == {"MSFT": 60, "TTE": 3}
    assert read_news(tmp_path)["text"].tolist() == ["Up"]
    assert read_events(tmp_path)["timestamp"].dt.month.tolist() == [4, 5]
