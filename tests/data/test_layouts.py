"""Every vendor's layout gives the prices of a clean file."""

import bz2
import gzip
import json
import lzma
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dualcast.data import as_prices, read_prices, scan_prices

DAYS = pd.bdate_range("2024-03-04", periods=20, unit="us")  # New York's clocks change on the 10th
CLOSE = 990.25 + 1.5 * np.arange(20)
BARS = list(zip(DAYS, CLOSE.tolist(), strict=True))
CLEAN = ["date,close", *(f"{d:%F},{c}" for d, c in BARS)]


def assert_clean(frame, item_id="MSFT", stamps=DAYS, close=CLOSE):
    expected = pd.DataFrame({"item_id": item_id, "timestamp": stamps, "close": close})
    pd.testing.assert_frame_equal(frame.iloc[:, :3].reset_index(drop=True), expected)


def german(price):
    return f"{price:,.2f}".translate(str.maketrans(",.", ".,"))


def lines(header, row, order=1):
    return [*header.split("\n"), *(row(d, c) for d, c in BARS[::order])]


LAYOUTS = {
    "yahoo": [
        *lines("Date,Open,High,Low,Close,Adj Close,Volume", lambda d, c: f"{d:%F},1,2,1,{2 * c},{c},9"),
        "2024-04-01,null,null,null,null,null,null",
    ],
    "yfinance download": [
        *lines(
            "Price,Close,High,Low,Open,Volume\nTicker" + ",MSFT" * 5 + "\nDate,,,,,",
            lambda d, c: f"{d:%F},{c},2,1,1,9",
        ),
        "2024-04-01,,,,,",
    ],
    "yfinance history": lines(
        "Date,Open,High,Low,Close,Volume,Dividends,Stock Splits",
        lambda d, c: f"{d.tz_localize('America/New_York')},1,2,1,{c},9,0.0,0.0",
    ),
    "yfinance history in Tokyo": lines("Date,Close", lambda d, c: f"{d.tz_localize('Asia/Tokyo')},{c}"),
    "nasdaq": lines("Date, Close/Last, Volume, Open", lambda d, c: f"{d:%m/%d/%Y}, ${c}, 9, $1", -1),
    "nasdaq lower case": lines("date,last,volume,open", lambda d, c: f'{d:%m/%d/%Y},"${c:,}",9,$1', -1),
    "investing": lines(
        '\ufeff"Date","Price","Open","High","Low","Vol.","Change %"',
        lambda d, c: f'"{d:%m/%d/%Y}","{c:,}","1","2","1","1.2M","0.1%"',
        -1,
    ),
    "stooq bulk": lines(
        "<TICKER>,<PER>,<DATE>,<TIME>,<OPEN>,<CLOSE>", lambda d, c: f"MSFT,D,{d:%Y%m%d},000000,1,{c}"
    ),
    "fred": [*lines("observation_date,MSFT", lambda d, c: f"{d:%F},{c}"), "2024-04-01,.", "2024-04-02,"],
    "tushare": lines(
        ",ts_code,trade_date,open,close,pre_close", lambda d, c: f"0,MSFT,{d:%Y%m%d},1,{c},3", -1
    ),
    "metatrader 5": lines(
        "<DATE>\t<OPEN>\t<HIGH>\t<LOW>\t<CLOSE>\t<TICKVOL>", lambda d, c: f"{d:%Y.%m.%d}\t1\t2\t1\t{c}\t9"
    ),
    "metatrader 4": [f"{d:%Y.%m.%d},00:00,{c - 1},{c + 1},{c - 2},{c},9" for d, c in BARS],
    "binance daily": [
        f"{d.value // 10**6},1,2,1,{c},9,{d.value // 10**6 + 86399999},1,1,1,1,0" for d, c in BARS
    ],
    "gluonts": lines("item_id,timestamp,target", lambda d, c: f"MSFT,{d},{c}"),
    "nixtla": lines("unique_id,ds,y", lambda d, c: f"MSFT,{d:%F},{c}"),
    "quantmod": lines('"Index","X.Open","X.Close","X.Volume","X.Adjusted"', lambda d, c: f"{d:%F},1,2,9,{c}"),
    "unnamed index": lines(",close", lambda d, c: f"{d:%F},{c}"),
    "row numbers called id": lines("id,date,close", lambda d, c: f"{d.day},{d:%F},{c}"),
    "no header": CLEAN[1:],
    "title and footer": [
        "Prices, daily",
        "Exported:,2024-05-01",
        "",
        *CLEAN,
        "",
        "Total,20090",
        "(c) 2024 Vendor",
    ],
    "empty rows": [",", *CLEAN[:5], "", ",", *CLEAN[5:], ","],
    "repeated header": [*CLEAN[:9], CLEAN[0], *CLEAN[7:]],
    "short rows": lines("date,close,remark", lambda d, c: f"{d:%F},{c}" + ",ex-dividend" * (d.day == 6)),
    "semicolons": lines("sep=;\nDatum;Schlusskurs", lambda d, c: f"{d:%d.%m.%Y};{german(c)} €"),
    "day first": lines("DATE|CLOSE", lambda d, c: f"{d:%d/%m/%y}|{c}"),
    "month names": lines("Date,Close*", lambda d, c: f'"{d:%b %d, %Y}",{c}'),
    "short month names": lines("Date,Close (USD)", lambda d, c: f"{d:%d-%b-%y},{c}"),
    "day counts": lines("Date,Close", lambda d, c: f"{(d - pd.Timestamp('1899-12-30')).days},{c}"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(write, layout):
    assert_clean(read_prices(write(LAYOUTS[layout])))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-8", "gbk", "utf-16"])
def test_akshare_keeps_leading_zeros(write, encoding):
    rows = lines("日期,股票代码,开盘,收盘,最高,最低", lambda d, c: f"{d:%F},000001,1,{c},2,1")
    assert_clean(read_prices(write(rows, encoding=encoding)), "000001")


def test_netease_drops_suspended_days(write):
    rows = lines(
        "日期,股票代码,名称,收盘价", lambda d, c: f"{d.year}/{d.month}/{d.day},'600519,贵州茅台,{c}", -1
    )
    reading = scan_prices(write([*rows, "2024/3/1,'600519,贵州茅台,0.0"], encoding="gbk"))
    assert_clean(reading.frame, "600519")
    assert reading.files[0].dropped == {"price 0 and no trading": 1}


@pytest.mark.parametrize("name", ["Nestlé", "Société Générale", "Müller €", "L’Oréal", "Acme (£)"])
def test_windows_western_text(write, name):
    rows = lines("ticker,date,close", lambda d, c: f"{name},{d:%F},{c}")
    assert_clean(read_prices(write(rows, encoding="cp1252")), name)


@pytest.mark.parametrize(
    ("header", "encoding"), [("日付,終値", "cp932"), ("日期,收盤價", "big5"), ("Дата,Цена", "cp1251")]
)
def test_other_windows_text(write, header, encoding):
    assert_clean(read_prices(write(lines(header, lambda d, c: f"{d:%F},{c}"), encoding=encoding)))


@pytest.mark.parametrize("by_ticker", [False, True])
def test_yfinance_with_several_tickers(write, by_ticker):
    columns = {("Close", "NA"): CLOSE, ("Close", "LOW"): 2 * CLOSE, ("Open", "NA"): 1.0, ("Open", "LOW"): 1.0}
    frame = pd.DataFrame(columns, DAYS.rename("Date")).rename_axis(columns=["Price", "Ticker"])
    frame = frame.swaplevel(axis=1) if by_ticker else frame
    for prices in (
        read_prices(write(frame.to_csv())),
        as_prices(frame),
        read_prices(write(frame.to_parquet())),
    ):
        assert_clean(prices[:20], "LOW", close=2 * CLOSE)
        assert_clean(prices[20:], "NA")


def test_wide_file_whose_tickers_look_like_fields(write):
    rows = lines(
        "date,LOW,OPEN,NA,Y,C,000001", lambda d, c: f"{d:%F},{c},{c},{c},{c},{c}," + f"{c}" * (d.day > 5)
    )
    prices = dict(list(read_prices(write(rows)).groupby("item_id")))
    assert list(prices) == ["000001", "C", "LOW", "NA", "OPEN", "Y"]
    assert_clean(prices["NA"], "NA")
    assert_clean(prices["000001"], "000001", DAYS[2:], CLOSE[2:])


@pytest.mark.parametrize(
    ("header", "ids"),
    [("date,NAV,AAPL", ["AAPL", "NAV"]), ("date,NAV,Change", ["MSFT"]), ("ds,target,rain", ["MSFT"])],
)
def test_a_name_that_may_be_a_field_or_a_series(write, header, ids):
    assert read_prices(write([header, "2024-01-02,5,6"]))["item_id"].tolist() == ids


def test_binance_changes_unit_and_is_known_at_each_bars_end(write):
    opens = pd.date_range("2024-12-31 14:00", periods=20, freq="h", tz="UTC", unit="us")
    rows = [
        f"{t.value // (10**6 if t.year < 2025 else 10**3)},1,2,1,{c},9,0,1,1,1,1,0"
        for t, c in zip(opens, CLOSE, strict=True)
    ]
    months = [write(rows[:10], "BTCUSDT-1h-2024-12.csv"), write(rows[10:], "BTCUSDT-1h-2025-01.csv")]
    assert_clean(read_prices(months), "BTCUSDT", opens + pd.Timedelta(hours=1))
    assert_clean(read_prices(write(rows, "BTCUSDT.csv"), stamped="end"), "BTCUSDT", opens)


def test_investing_weeks_are_stamped_on_their_friday(write):
    sundays = pd.date_range("2024-01-07", periods=20, freq="7D", unit="us")
    rows = [f"{d:%m/%d/%Y},{c},1,0.1%" for d, c in zip(sundays, CLOSE, strict=True)]
    assert_clean(
        read_prices(write(["Date,Price,Open,Change %", *rows])), stamps=sundays + pd.Timedelta(days=5)
    )


@pytest.mark.parametrize(
    ("header", "spelling"),
    [
        ("timestamps,close", "%Y-%m-%d %H:%M:%S"),
        ("<DATE>,<TIME>,<CLOSE>", "%Y.%m.%d,%H:%M:%S"),
        ("<DATE>,<TIME>,<CLOSE>", "%Y%m%d,%H%M%S"),
        ("Date,Time,Close", "%m/%d/%Y,%I:%M %p"),
        ("datetime,close", "%d.%m.%Y %H:%M"),
        ("datetime,close", "%Y%m%d%H%M"),
    ],
)
def test_local_intraday_times(write, header, spelling):
    stamps = pd.date_range("2024-03-14 09:35", periods=20, freq="15min", unit="us")
    rows = [f"{t:{spelling}},{c}" for t, c in zip(stamps, CLOSE, strict=True)]
    assert_clean(read_prices(write([header, *rows])), stamps=stamps)


def test_offsets_that_change_keep_their_zone(write):
    stamps = (DAYS + pd.Timedelta(hours=16)).tz_localize("America/New_York")
    prices = read_prices(write(["time,close", *(f"{t},{c}" for t, c in zip(stamps, CLOSE, strict=True))]))
    assert_clean(prices, stamps=stamps)


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        (".gz", gzip.compress),
        (".bz2", bz2.compress),
        (".xz", lzma.compress),
        (".zst", lambda b: pa.compress(b, "zstd", asbytes=True)),
    ],
)
def test_compressed(write, suffix, compress):
    assert_clean(read_prices(write(compress("\n".join(CLEAN).encode()), f"MSFT.csv{suffix}")))


def test_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "download.zip", "w") as archive:
        archive.writestr("daily/MSFT.csv", "\n".join(CLEAN))
        archive.writestr("__MACOSX/._MSFT.csv", "\0\5")
    assert_clean(read_prices(tmp_path / "download.zip"))


@pytest.mark.parametrize("orient", ["records", "split", "columns", "index", "table", "lines"])
@pytest.mark.parametrize("indexed", [False, True])
def test_json_from_pandas(write, orient, indexed):
    frame = pd.DataFrame({"date": DAYS, "close": CLOSE})
    frame = frame.set_index("date") if indexed and orient not in ("records", "lines") else frame
    text = frame.to_json(
        orient=orient.replace("lines", "records"), lines=orient == "lines", date_format="iso"
    )
    assert_clean(read_prices(write(text, "MSFT.json")))


def test_json_in_an_envelope(write):
    days = {f"{d:%F}": {"1. open": "1", "4. close": str(c)} for d, c in BARS}
    assert_clean(
        read_prices(write(json.dumps({"Meta Data": {"1. Note": "daily"}, "Series": days}), "MSFT.json"))
    )
    listed = {"symbol": "X", "historical": [{"date": f"{d:%F}", "close": c} for d, c in BARS]}
    assert_clean(read_prices(write(json.dumps(listed), "X.json")), "X")


def test_workbook_with_a_title_and_a_sheet_of_notes(tmp_path):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter(tmp_path / "MSFT.xlsx") as book:
        pd.DataFrame({"About": ["Daily closes"]}).to_excel(book, sheet_name="Notes")
        pd.DataFrame({"Date": DAYS, "Close": CLOSE}).to_excel(
            book, sheet_name="Data", startrow=3, startcol=1, index=False
        )
        book.sheets["Data"]["A1"] = "Microsoft"
    assert_clean(read_prices(tmp_path / "MSFT.xlsx"))


def test_folder_gives_each_file_its_name_and_passes_over_news(write, tmp_path):
    write(CLEAN, "B.csv"), write(CLEAN, "A.CSV"), write("notes", "README.txt")
    write(["date,headline", "2024-03-04,Up"], "headlines.csv")
    prices = read_prices(tmp_path)
    assert_clean(prices[:20], "A")
    assert_clean(prices[20:], "B")


OBJECTS = {
    "series": pd.Series(CLOSE, DAYS, name="MSFT")[::-1],
    "series at local midnight": pd.Series(CLOSE, DAYS.tz_localize("Asia/Tokyo"), name="MSFT"),
    "series with text dates": pd.Series(CLOSE, DAYS.strftime("%F"), name="MSFT"),
    "series of periods": pd.Series(CLOSE, DAYS.to_period("D"), name="MSFT"),
    "wide": pd.DataFrame({"MSFT": CLOSE}, DAYS),
    "long": pd.DataFrame(
        {"symbol": pd.Categorical(["MSFT"] * 20), "date": DAYS.date, "close": CLOSE.astype("f4")}
    ),
    "integer dates": pd.DataFrame(
        {"ticker": "MSFT", "date": DAYS.strftime("%Y%m%d").astype(int), "close": CLOSE}
    ),
    "two-level index": pd.DataFrame({"ticker": "MSFT", "date": DAYS, "close": CLOSE}).set_index(
        ["ticker", "date"]
    ),
    "shuffled": pd.DataFrame({"item_id": "MSFT", "timestamp": DAYS, "close": CLOSE}).sample(
        frac=1, random_state=0
    ),
}


@pytest.mark.parametrize("kind", OBJECTS)
def test_objects_in_memory(kind):
    before = OBJECTS[kind].copy()
    prices = as_prices(OBJECTS[kind])
    assert_clean(prices)
    assert as_prices(prices) is prices
    assert OBJECTS[kind].equals(before)


@pytest.mark.parametrize(
    "numbers", [CLOSE, CLOSE.tolist(), CLOSE[:, None], pd.Series(CLOSE), pd.DataFrame({"close": CLOSE})]
)
def test_numbers_alone_are_numbered(numbers):
    assert_clean(as_prices(numbers), "series", np.arange(20))
    assert_clean(as_prices(as_prices(numbers)), "series", np.arange(20))


def test_rows_of_an_array_keep_their_order():
    prices = as_prices([np.full(3 + row, row + 1.0) for row in range(12)])
    assert prices.groupby("item_id")["close"].first().tolist() == list(range(1, 13))


def test_masked_values_are_missing():
    masked = np.ma.masked_equal([[10, 11, 12, 8], [20, 8, 21, 22]], 8)
    for data in masked, list(masked), masked.astype(float):
        assert as_prices(data)["close"].tolist() == [10, 11, 12, 20, 21, 22]
    for data in masked[0], {"date": pd.bdate_range("2024-01-02", periods=4), "close": masked[0]}:
        assert as_prices(data)["close"].tolist() == [10, 11, 12]
