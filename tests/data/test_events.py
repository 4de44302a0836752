import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualcast import read_events
from dualcast.data import as_events, as_holidays, as_prices, histories_at, scan_events
from dualcast.data.clock import EventIndex
from dualcast.errors import InputError


def rows(events):
    return [
        (None if pd.isna(item_id) else item_id, f"{day:%F}", timing, kind)
        for item_id, day, timing, kind in events.itertuples(index=False)
    ]


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("symbol,date,hour,epsActual,epsEstimate", "AAPL,2024-05-02,amc,1.53,1.5"),
        ("date,symbol,eps,time,fiscalDateEnding", "2024-05-02,AAPL,1.53,AMC,2024-03-30"),
        ("symbol,fiscalDateEnding,reportedDate,reportTime", "AAPL,2024-03-31,2024-05-02,post-market"),
        ("Symbol,Earnings Date,Earnings Call Time", "AAPL,05/02/2024,After Market Close\nX,05/30/2024,TNS"),
        ("symbol,date,time,fiscalQuarterEnding", "AAPL,2024-05-02,time-after-hours,Mar/2024"),
        ("ticker,date,time", "AAPL,2024-05-02,16:30"),
        ("ticker,date,time", "AAPL,2024-05-02,4:30 PM ET"),
        ("ticker,anndats,anntims", "AAPL,20240502,16:30:00"),
        ("Ticker,Earnings Date,EPS Estimate", "AAPL,2024-05-02 16:00:00-04:00,1.5"),
        ("ticker,earnings_date", "AAPL,2024-05-03T00:30:00Z"),
        ("item_id,timestamp,timing,kind", "AAPL,2024-05-02,after_close,Earnings"),
    ],
)
def test_vendors_layouts(write, header, row):
    events = read_events(write([header, row], "calendar.csv"), date_order="mdy" if "/" in row[:9] else None)
    assert events.columns.tolist() == ["item_id", "timestamp", "timing", "kind"]
    assert rows(events)[0] == ("AAPL", "2024-05-02", "after_close", "earnings")


def test_every_timing_in_one_column(write, notes):
    said = ["bmo", "Before Open", "07:00", "dmh", "09:30", "15:59", "16:00", "", "--", "time-not-supplied"]
    lines = [f"KO,2024-04-{day + 1:02},{when}" for day, when in enumerate(said)]
    expected = ["before_open"] * 3 + ["during"] * 3 + ["after_close"] + ["unknown"] * 3
    assert read_events(write(["symbol,date,time", *lines]))["timing"].tolist() == expected
    assert read_events(write(["symbol,date,time", "KO,2024-04-01,soon"]))["timing"].tolist() == ["unknown"]
    assert "'soon' is no timing" in notes.text


def test_a_clock_time_is_read_on_its_own_market(write, notes):
    lines = [
        "7203.T,2024-05-08T04:55Z",
        "VOD.L,2024-05-14T06:00Z",
        "KO,2024-07-03T17:30Z",
        "7267,2024-05-10T07:00Z",
    ]
    file = write(["symbol,announcement_date", *lines])
    assert [row[2] for row in rows(read_events(file))] == ["during", "unknown", "before_open", "after_close"]
    assert "market is unknown" in notes.text and "hours of XNYS" in notes.text
    assert rows(read_events(file, calendar="XTKS"))[1][:3] == ("7267", "2024-05-10", "after_close")


def test_events_with_no_ids(write):
    fomc = read_events(write(["2024-05-01", "2024-06-12"], "fomc.csv"))
    assert rows(fomc)[0] == (None, "2024-05-01", "unknown", "event")
    own = ["Earnings Date,Reported EPS", "2024-04-30 06:00:00-04:00,0.72"]
    assert rows(read_events(write(own, "KO_earnings.csv"))) == [
        ("KO", "2024-04-30", "before_open", "earnings")
    ]
    with pytest.raises(InputError, match="--id-column ''"):
        read_events(write(own, "earnings.csv"))
    assert rows(read_events(write(own, "earnings.csv"), id_column=""))[0][0] is None


def test_ids_under_an_unknown_name_are_not_passed_over(write):
    for lines, column in (["Kürzel,Datum,Zeitpunkt"], "Kürzel"), ([], "1"):
        file = write([*lines, "KO,2024-04-30,bmo", "AAPL,2024-05-02,amc"])
        assert read_events(file).equals(read_events(file, id_column=column))
        assert rows(read_events(file, id_column=column))[1] == (
            "AAPL",
            "2024-05-02",
            "after_close",
            "earnings",
        )
    with pytest.raises(InputError, match="may hold ids; name it with --id-column"):
        read_events(write(["Nummer,Datum", "7203,2024-04-30"]))


def test_a_repeat_counts_once_and_keeps_its_timing():
    frame = pd.DataFrame({"symbol": "KO", "date": "2024-04-30", "time": ["", "bmo", "bmo"]})
    events = as_events(frame)
    assert rows(events) == [("KO", "2024-04-30", "before_open", "earnings")]
    assert as_events(events) is events and as_events(frame[:0]).empty


def test_a_history_has_its_bars_to_the_origin_and_its_events_beyond():
    days, close = pd.bdate_range("2024-01-01", periods=60), np.linspace(50, 60, 60)
    bars = {"open": close - 0.1, "high": close + 1, "low": close - 1, "volume": np.arange(1.0, 61)}
    prices = as_prices(pd.DataFrame({"item_id": "KO", "timestamp": days, "close": close, **bars}))
    events = pd.DataFrame(
        {
            "item_id": ["ko", "KO", "", "PEP"],
            "timestamp": pd.to_datetime(["2023-10-24", "2024-04-30", "2024-03-20", "2024-02-09"]),
            "timing": ["before_open", "before_open", "during", "unknown"],
            "kind": ["earnings", "earnings", "fomc", "earnings"],
            "surprise": 0.1,
        }
    )
    (history,), *_ = histories_at(prices, days[39], 20, events=events)
    for name, values in bars.items():
        np.testing.assert_array_equal(getattr(history, name), values[20:40])
        assert getattr(history, name).base is None
    assert [row[1] for row in rows(history.events)] == ["2023-10-24", "2024-03-20", "2024-04-30"]
    assert "no events are used" in histories_at(prices, None, 20, events=events[3:]).notes[0]
    with pytest.raises(InputError, match="events can be matched only"):
        histories_at(as_prices(close), None, 20, events=events)


def test_holidays_as_people_list_them(write):
    expected = (("", "2027-01-01"), ("", "2027-02-08"))
    assert as_holidays(write(["2027-02-08", "2027-01-01"], "days.txt")) == expected
    assert as_holidays(write(["Holiday,Date", "New Year,1 Jan 2027", "Spring,8 Feb 2027"])) == expected
    assert as_holidays(pd.to_datetime(["2027-01-01", "2027-02-08"])) == as_holidays(expected) == expected
    named = write(["date,calendar", "2027-01-26,xbom", "2027-01-01,"])
    assert as_holidays(named) == (("", "2027-01-01"), ("XBOM", "2027-01-26"))
    with pytest.raises(InputError, match="unknown calendar 'MARS'"):
        as_holidays(write(["date,market", "2027-01-26,MARS"]))


@pytest.mark.parametrize(
    ("kind", "size"),
    [(kind, "earnings") for kind in ("Q1 2025 Results", "Confirmed", "Earnings Conference Call", "決算", "")]
    + [(kind, "earnings") for kind in ("Interim report and dividend", "Q1 report presentation")]
    + [(kind, "earnings") for kind in ("Quarterly report and AGM", "Q1 2024 presentation", "Q4 & dividend")]
    + [(kind, kind.lower()) for kind in ("Quarterly dividend", "Interim dividend", "Q1 2024 dividend")]
    + [(kind, kind.lower()) for kind in ("Ex-Dividend", "AGM", "Investor Day", "Stock Split")],
)
def test_a_companys_event_has_the_size_of_earnings_unless_it_says_otherwise(kind, size):
    index = EventIndex(
        pd.DataFrame({"symbol": ["KO", ""], "date": "2024-04-30", "event": [kind, "G7"]}), None
    )
    assert sorted(index.of("KO")["kind"]) == sorted([size, "g7"])
    told = [note for note in index.notes() if repr(kind.lower()) in note]
    assert not kind or ("as earnings" if size == "earnings" else "as minor") in told[0]


def test_a_file_with_no_kinds_holds_earnings_unless_its_name_says_otherwise(write):
    lines = ["symbol,date", "KO,2024-04-30"]
    assert EventIndex(write(lines, "calendar.csv"), None).of("KO")["kind"].tolist() == ["earnings"]
    assert EventIndex(write(lines, "us_dividends.csv"), None).of("KO")["kind"].tolist() == ["dividends"]


def test_one_report_under_two_names_and_spellings_counts_once():
    frame = {"symbol": ["BRK.B", "BRK.B", "brk/b"], "date": "2024-05-03", "event": ["Results", "Call", "Q1"]}
    assert rows(EventIndex(pd.DataFrame(frame), None).of("BRK-B")) == [
        ("BRK-B", "2024-05-03", "unknown", "earnings")
    ]


def test_a_timing_is_read_in_capitals_too():
    said = {"symbol": "KO", "date": pd.date_range("2024-04-01", periods=4), "timing": ["AM", "B", "PM", "A"]}
    assert as_events(said)["timing"].tolist() == ["before_open"] * 2 + ["after_close"] * 2


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize(
    ("days", "other"),
    [
        ("Apr 23, 2024 - Apr 26, 2024", "Apr 30, 2024"),
        ("Apr 23, 2024 10:59 AM - Apr 26, 2024 12:00 PM", "Apr 30, 2024"),
        ("2024-04-23 to 2024-04-26", "2024-04-30"),
        ("23.04.2024–26.04.2024", "30.04.2024"),
    ],
)
def test_a_range_of_dates_is_its_first_day(notes, days, other, timed):
    events = as_events(
        {"symbol": ["TSLA", "KO"], "Earnings Date": [days, other]} | ({"when": "amc"} if timed else {})
    )
    assert [row[:3] for row in rows(events)] == [
        ("TSLA", "2024-04-23", "unknown"),
        ("KO", "2024-04-30", "after_close" if timed else "unknown"),
    ]
    assert "is a range" in notes.text


@pytest.mark.parametrize("days", ["Apr 23 - Apr 26, 2024", "Apr 23-26, 2024", "23-26 Apr 2024"])
def test_a_shortened_range_is_refused(days):
    with pytest.raises(InputError, match="range; give one date"):
        as_events({"symbol": ["TSLA", "KO"], "Earnings Date": [days, "Apr 30, 2024"]})


@given(
    rows=st.lists(
        st.tuples(
            st.sampled_from(["KO", "PEP", " ko", "000001", ""]),
            st.sampled_from(["2024-04-30", "2024-05-01", "2024-05-01 16:30", "1970-01-01"]),
            st.sampled_from(["bmo", "After Close", "unknown", "", "8:00 AM"]),
            st.sampled_from(["Earnings", "dividend", ""]),
        ),
        min_size=1,
        max_size=3,
    ),
    width=st.integers(2, 4),
    typed=st.booleans(),
)
def test_a_plain_frame_is_read_as_any_other(rows, width, typed):
    frame = pd.DataFrame(rows, columns=["symbol", "date", "timing", "kind"]).iloc[:, :width]
    frame = frame.assign(date=pd.to_datetime(frame["date"], format="ISO8601")) if typed else frame
    pd.testing.assert_frame_equal(as_events(frame), scan_events(frame).frame)


def test_a_frame_is_read_again_only_once_it_has_changed(monkeypatch):
    frame = pd.DataFrame({"Symbol": ["KO"], "Earnings Date": ["Apr 30, 2024"], "EPS": [0.72]})
    first = as_events(frame)
    first.loc[0, "item_id"] = "PEP"
    with monkeypatch.context() as patch:
        patch.setattr("dualcast.data.read.events.scan_events", None)
        assert rows(as_events(frame.copy())) == [("KO", "2024-04-30", "unknown", "earnings")]
    frame.loc[0, "Earnings Date"] = "May 1, 2024"
    assert rows(as_events(frame))[0][1] == "2024-05-01"
