"""Dates, zones and the order of rows, however a file writes them."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from dualcast.data import as_news, as_prices, read_prices, scan_prices
from dualcast.errors import InputError


def stamps_of(cells, **options):
    frame = pd.DataFrame({"date": cells, "close": np.arange(1.0, len(cells) + 1)})
    return as_prices(frame, **options).sort_values("close")["timestamp"].tolist()


def published(cell, column="time", **options):
    item = as_news({column: [cell], "text": ["Up"]}, **options).iloc[0]
    return f"{item.timestamp:%F %R}", item.clock


@pytest.mark.parametrize(
    ("cell", "utc"),
    [
        ("2024-07-05 16:05 ET", "20:05"),
        ("2024-07-05 15:05 CT", "20:05"),
        ("2024-07-05 1:05 p.m. PT", "20:05"),
        ("4:05 PM ET Fri, 5 July 2024", "20:05"),
        ("Published July 5th, 2024 at 4:05pm EDT", "20:05"),
        ("Jul. 5, 2024, 4:05 PM Eastern Time", "20:05"),
        ("Fri Jul 05 2024 16:05:00 GMT-0400 (Eastern Daylight Time)", "20:05"),
        ("Fri Jul 05 20:05:00 +0000 2024", "20:05"),
        ("2024-07-05T16:05:00-04:00[America/New_York]", "20:05"),
        ("20240705 16:05:00 America/New_York", "20:05"),
        ("2024-07-05 18:05 Asia/Kolkata", "12:35"),
        ("2024-07-05 18:05 UTC+5:30", "12:35"),
        ("2024-07-05 16:05 BST", "15:05"),
        ("5. Juli 2024 um 16:05 Uhr MESZ", "14:05"),
        ("vendredi 5 juillet 2024 à 16h05 CEST", "14:05"),
        ("2024年7月5日 下午4:05 北京时间", "08:05"),
        ("2024-07-05T20:05:00.123456789Z", "20:05"),
        ("2024-07-05 14:05 CST", "20:05"),
        ("2024-07-05 14:05 IST", "13:05"),
    ],
)
def test_a_zone_is_honoured_and_takes_its_latest_meaning(cell, utc):
    assert published(cell) == (f"2024-07-05 {utc}", "exact")


def test_timezone_settles_a_name_that_is_ambiguous_or_unknown():
    assert published("2024-07-05 14:05 CST", timezone="Asia/Shanghai")[0] == "2024-07-05 06:05"
    assert published("2024-07-05 14:05 CST", timezone="Asia/Tokyo")[0] == "2024-07-05 20:05"
    for name in ("NPT", "Nepal Time", "Asia/Nowhere"):
        with pytest.raises(InputError, match=r"not a known time zone.*--timezone"):
            published(f"2024-07-05 14:05 {name}")
        assert published(f"2024-07-05 14:05 {name}", timezone="Asia/Kathmandu")[0] == "2024-07-05 08:20"


def test_a_zone_in_the_header_or_in_a_column():
    assert published("2024-07-05 13:05", "Time (PT)") == ("2024-07-05 20:05", "exact")
    assert published("2024-07-05 13:05", "published_utc") == ("2024-07-05 13:05", "exact")
    news = as_news({"time": ["2024-07-05 13:05"] * 2, "tz": ["PT", "Asia/Tokyo"], "text": ["a", "b"]})
    assert news["timestamp"].dt.hour.tolist() == [4, 20]


def test_prices_in_an_ambiguous_zone_are_not_made_late():
    """Shanghai's close read as Chicago's would let in 14 hours of later news."""
    cells = ["2024-01-05 14:00 CST", "2024-01-05 15:00 CST"]
    assert stamps_of(cells)[1] == pd.Timestamp("2024-01-05 15:00")
    assert stamps_of(cells, timezone="Asia/Shanghai")[1] == pd.Timestamp("2024-01-05 07:00Z")
    assert stamps_of([*cells, "2024-07-05 15:00 CDT"])[1] == pd.Timestamp("2024-01-05 21:00Z")


@pytest.mark.parametrize("direction", [1, -1])
def test_the_hour_that_the_clocks_repeat_keeps_each_series_in_order(direction):
    times = pd.date_range("2024-11-03 04:00", periods=8, freq="30min", tz="UTC").tz_convert(
        "America/New_York"
    )
    rows = [(name, f"{at:%F %R} ET", step + 1.0) for step, at in enumerate(times) for name in "AB"]
    prices = as_prices(pd.DataFrame(rows[::direction], columns=["ticker", "time", "close"]))
    assert prices["timestamp"].tolist() == 2 * times.tolist()
    assert prices["close"].tolist() == 2 * list(range(1, 9))


@pytest.mark.parametrize("language", "de es fr it pt nl pl cs hr tr ru sv fi el hu ja ko vi th id".split())  # noqa: SIM905
@pytest.mark.parametrize("style", ["medium", "long"])
def test_months_in_any_language(language, style):
    from babel.dates import format_date

    days = pd.date_range("2023-01-15", periods=14, freq="29D")
    assert stamps_of([format_date(day, style, language) for day in days]) == days.tolist()


@pytest.mark.parametrize(
    ("cells", "first"),
    [
        (["2024M06", "2024M07"], "2024-06-01"),
        (["06/2024", "07/2024"], "2024-06-01"),
        (["Jun-24", "Jul-24", "Aug-24"], "2024-06-01"),
        (["2024年6月", "2024年7月"], "2024-06-01"),
        (["Mrz 2024", "Okt 2024"], "2024-03-01"),
        (["2024Q2", "Q3 2024"], "2024-06-30"),
        (["2024-W26", "2024-W27"], "2024-06-28"),
        (["mar, 28 may 2024", "mié, 29 may 2024"], "2024-05-28"),
        (["99/12/31", "100/01/03"], "2010-12-31"),
        (list(range(1130601, 1130621)), "2024-06-01"),
        (["28/06/2567", "01/07/2567"], "2024-06-28"),
        (["H31.4.26", "R1.5.7"], "2019-04-26"),
        (["28JUN2024", "01JUL2024"], "2024-06-28"),
        ([28062024, 1072024], "2024-06-28"),
        (["2024-06-28 07-PM", "2024-06-28 08-PM"], "2024-06-28 19:00"),
        (["2024-06-28 12-AM", "2024-06-28 01-AM"], "2024-06-28 00:00"),
        (["28.6.2024 15.30", "28.6.2024 15.35"], "2024-06-28 15:30"),
        (["20240628093500000", "20240628094000000"], "2024-06-28 09:35"),
        ([2024062815, 2024062816], "2024-06-28 15:00"),
        (['="2024-06-28 15.30.00"', '="2024-06-28 15.35.00"'], "2024-06-28 15:30"),
        (["2024-06-28 24:00", "2024-06-29 01:00"], "2024-06-29 00:00"),
        ([f"01/{month % 12 + 1:02}/{2022 + month // 12}" for month in range(5, 25)], "2022-06-01"),
    ],
)
def test_other_spellings(cells, first):
    assert stamps_of(cells)[0] == pd.Timestamp(first)


@pytest.mark.parametrize(
    "cells",
    [
        ["Jan 13", "Jan 14", "Jan 15"],
        ["3 listopada 2023", "6 listopada 2023"],
        ["2024-01-02", "Jan 2024", "2024-01-04"],
        [*(f"{day}/01/24" for day in range(13, 31)), "30/02/24"],
        ["2024-01-02 10:00", "2024-01-02 25:00"],
        ["1403/04/08", "1403/04/09"],
    ],
)
def test_a_date_is_never_guessed(cells):
    with pytest.raises(InputError, match="is not a date"):
        stamps_of(cells)


@pytest.mark.parametrize("spelling", ["%d-%b-%y", "%m/%d/%y"])
@pytest.mark.parametrize(("first", "last"), [(1962, 2024), (1928, 2024), (1930, 1945), (1896, 2024)])
@pytest.mark.parametrize("direction", [1, -1])
def test_the_century_follows_the_rows(spelling, first, last, direction):
    days = pd.date_range(f"{first}-01-20", f"{last}-12-20", freq="140D")[::direction]
    assert stamps_of(days.strftime(spelling)) == days.tolist()


def test_a_date_in_several_columns(write):
    rows = ["Year,Month,Day,Hour,Gold", "2024,6,28,9,5.5", "2024,6,28,10,6.5"]
    assert read_prices(write(rows)).to_numpy().tolist()[1] == ["Gold", pd.Timestamp("2024-06-28 10:00"), 6.5]


@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
def test_unix_times_are_found_in_any_column_and_volumes_are_not(bars, unit):
    table = bars.assign(size=bars["volume"] * 9001, begins=bars.index.as_unit(unit).asi8)[::-1]
    assert as_prices(table.reset_index(drop=True))["timestamp"].tolist() == bars.index.tolist()


@pytest.mark.parametrize(
    ("spell", "option"),
    [
        (lambda day: float(f"{day:%d.%m%Y}"), {"date_order": "dmy"}),
        (lambda day: (day - pd.Timestamp("1899-12-30")).days, {}),
        (lambda day: int(f"{day:%d%m%Y}"), {}),
        (lambda day: int(f"{day:%y%m%d}"), {"date_order": "ymd"}),
    ],
)
@pytest.mark.parametrize("price", ["Close", "Gold"])
def test_dates_that_became_numbers_are_never_a_series(write, bars, spell, option, price):
    path = write([f"When;{price}", *(f"{spell(day)};{close}" for day, close in bars["close"][::-1].items())])
    with pytest.raises(InputError, match="'When' may hold them; name it with --time-column"):
        read_prices(path)
    prices = read_prices(path, time_column="When", **option)
    assert prices.set_index("timestamp")["close"].to_dict() == bars["close"].to_dict()
    assert read_prices(path, time_column="", price_column=price)["close"].iloc[0] == bars["close"].iloc[-1]


def test_the_time_a_row_was_stored_is_not_its_date(bars):
    table = bars.reset_index().assign(created_at=pd.date_range("2025-01-01", periods=60, freq="s")[::-1])
    with pytest.raises(InputError, match="--time-column"):
        as_prices(table)
    assert as_prices(table, time_column="date")["close"].tolist() == bars["close"].tolist()


@pytest.mark.parametrize("row", [0, 30, 59])
@pytest.mark.parametrize("year", [2014, 2042])
@pytest.mark.parametrize("direction", [1, -1])
def test_a_mistyped_year_is_refused(write, bars, row, year, direction):
    days = bars.index.tolist()
    days[row] = days[row].replace(year=year)
    path = write(bars.set_axis(pd.Index(days, name="date"))[::direction].to_csv())
    with pytest.raises(InputError, match=rf"row \d+ \({days[row]:%F}\).*--order rows.*--order stamps"):
        read_prices(path)
    assert read_prices(path, order="rows")["close"].tolist() == bars["close"].tolist()
    assert read_prices(path, order="stamps")["timestamp"].tolist() == sorted(days)


def walk(length):
    return (100 * np.exp(np.random.default_rng(1).normal(0, 0.01, length).cumsum())).round(3)


HOURS = pd.date_range("2024-06-03", periods=24 * 12, freq="h", unit="us")
SESSION = HOURS[(HOURS.hour >= 9) & (HOURS.hour <= 16)]
YEAR = pd.bdate_range("2023-01-02", "2023-12-29")
CONTRADICTED = {
    "twelve-hour clock": SESSION.strftime("%F %I:%M"),
    "small hours dated by the evening before": [f"{at - pd.Timedelta(hours=3):%F} {at:%R}" for at in HOURS],
    "day and month swapped": [f"{day:%Y-%d-%m}" if day.day <= 12 else f"{day:%F}" for day in YEAR],
    "january typed with last year": YEAR[120:].append(YEAR[:15]).strftime("%F"),
}


@pytest.mark.parametrize("kind", CONTRADICTED)
def test_stamps_that_contradict_a_steady_order_are_refused(kind):
    table = pd.DataFrame({"time": CONTRADICTED[kind], "close": walk(len(CONTRADICTED[kind]))})
    with pytest.raises(InputError, match="--order rows"):
        as_prices(table)
    assert as_prices(table, order="rows")["close"].tolist() == table["close"].tolist()


REARRANGED = {
    "shuffled": lambda table: table.sample(frac=1, random_state=0),
    "by price": lambda table: table.sort_values("close"),
    "pages in reverse": lambda table: pd.concat([table[60:], table[30:62], table[:30]]),
    "a row added late": lambda table: pd.concat([table.drop(40), table[40:41]]),
    "days descending": lambda table: table.sort_values("time", key=lambda t: -t.dt.day, kind="stable"),
    "times as text": lambda table: table.sort_values(
        "time", key=lambda t: t.map(lambda at: f"{at:%F} {at.hour}")
    ),
}


@pytest.mark.parametrize("kind", REARRANGED)
def test_rows_out_of_order_are_sorted_with_a_note(kind, notes):
    table = pd.DataFrame({"time": SESSION, "close": walk(len(SESSION))})
    assert as_prices(REARRANGED[kind](table))["close"].tolist() == table["close"].tolist()
    assert "sorted by time" in notes.text


@pytest.mark.parametrize("direction", [1, -1])
def test_night_bars_get_their_own_dates(direction):
    true = pd.DatetimeIndex(
        eve + pd.Timedelta(hours=hour) if hour > 20 else day + pd.Timedelta(hours=hour)
        for eve, day in pairwise(YEAR[:10])
        for hour in (21, 23, 25, 10, 15)
    )
    written = [f"{day:%F} {at:%R}" for day, at in zip(YEAR[1:10].repeat(5), true, strict=True)]
    assert stamps_of(written[::direction]) == true.tolist()[::direction]


def test_rows_without_dates_keep_their_order(write):
    newest_first = pd.Series(walk(30))
    expected = newest_first.tolist()[::-1]
    turned = newest_first.iloc[::-1]
    for data in (turned, turned.to_frame("close"), write(turned.to_frame("gold").to_csv())):
        assert as_prices(data)["close"].tolist() == expected


@pytest.mark.parametrize(
    ("freq", "live", "folded"),
    [("W-MON", 4, True), ("MS", 17, True), ("W-FRI", 5, False), ("W-SUN", 3, False), ("ME", 10, False)],
)
def test_a_live_row_joins_its_bar_only_if_stamps_mark_starts(write, freq, live, folded):
    days = pd.date_range("2022-01-01", periods=20, freq=freq)
    days = days.append(days[-1:] + pd.Timedelta(days=live))
    path = write(pd.DataFrame({"close": walk(21)}, days).to_csv())
    reading = scan_prices(path)
    assert reading.frame["timestamp"].tolist() == days[: 21 - folded].tolist()
    assert reading.frame["close"].iloc[-1] == walk(21)[-1]
    assert any("latest price" in note for note in reading.files[0].notes) == folded
    assert len(read_prices(path, stamped="end")) == 21
