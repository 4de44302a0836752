import json

import pandas as pd
import pytest

from dualcast.data import as_news, read_news
from dualcast.data.read.options import MAX_TEXT_LENGTH
from dualcast.errors import InputError
from dualcast.results.saving import write_table


def items(news):
    return [
        (None if pd.isna(r.item_id) else r.item_id, f"{r.timestamp:%F %R}", r.clock, r.text)
        for r in news.itertuples()
    ]


def test_plain_file_without_tickers(write):
    news = read_news(
        write('timestamp,text\n2024-03-05 10:00,"Rates, ""held""\nagain"\n2024-03-04,=1+1\n2024-03-06,\n')
    )
    assert items(news) == [
        (None, "2024-03-04 00:00", "date", "=1+1"),
        (None, "2024-03-05 10:00", "local", 'Rates, "held"\nagain'),
    ]


def test_fnspid_is_delayed_unless_it_has_only_a_date(write):
    rows = [
        "Date,Article_title,Stock_symbol,Url",
        "2020-06-05 06:30:00 UTC,Timed,NA,u",
        "2020-06-03 00:00:00 UTC,Dated,NA,u",
    ]
    assert items(read_news(write(rows))) == [
        ("NA", "2020-06-03 00:00", "date", "Dated"),
        ("NA", "2020-06-05 16:30", "exact", "Timed"),
    ]


def test_benzinga_mixes_offsets_and_midnights(write):
    rows = [
        ",headline,url,publisher,date,stock",
        "0,Timed,u,p,2020-06-05 10:30:54-04:00,A",
        "1,Dated,u,p,2020-05-22 00:00:00,A",
    ]
    assert items(read_news(write(rows))) == [
        ("A", "2020-05-22 00:00", "date", "Dated"),
        ("A", "2020-06-05 14:30", "exact", "Timed"),
    ]


def test_finnhub(write):
    record = {"datetime": 1709651100, "headline": "Up", "id": 7, "summary": "A lot", "related": "AAPL,MSFT"}
    expected = [(ticker, "2024-03-05 15:05", "exact", "Up | A lot") for ticker in ("AAPL", "MSFT")]
    assert items(read_news(write(json.dumps([record]), "n.json"))) == expected
    assert items(read_news(write(json.dumps(record), "n.jsonl"))) == expected


def test_alpha_vantage(write):
    tickers = [{"ticker": "IBM", "relevance_score": "0.9"}, {"ticker": "T", "relevance_score": "0.5"}]
    feed = [{"title": "Up", "time_published": "20240305T150500", "ticker_sentiment": tickers}]
    expected = [(ticker, "2024-03-05 15:05", "local", "Up") for ticker in ("IBM", "T")]
    assert items(read_news(write(json.dumps({"items": "1", "feed": feed}), "n.json"))) == expected
    assert items(read_news(write(pd.DataFrame(feed).to_csv()))) == expected


@pytest.mark.parametrize(
    "stamp",
    [
        "2024-03-05T21:05:00Z",
        "2024-03-05 16:05 EST",
        '"Tue, 05 Mar 2024 16:05:00 -0500"',
        '"March 5, 2024 4:05 PM GMT-5"',
        "1709672700000",
    ],
)
def test_spellings_of_one_moment(write, stamp):
    assert items(read_news(write(["time,text", f"{stamp},Up"]))) == [
        (None, "2024-03-05 21:05", "exact", "Up")
    ]


def test_timezone_settles_local_times_and_takes_the_later_of_a_repeated_hour(write):
    news = read_news(write("date,time,title\n2024-11-03,01:30,Up"), timezone="America/New_York")
    assert items(news) == [(None, "2024-11-03 06:30", "exact", "Up")]


def test_chinese_news_in_gbk(write):
    news = read_news(write("日期,股票代码,标题\n2024-03-05,000001,平安银行发布年度报告", encoding="gbk"))
    assert items(news) == [("000001", "2024-03-05 00:00", "date", "平安银行发布年度报告")]


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".json"])
def test_saved_news_keeps_its_doubts(write, tmp_path, suffix):
    news = read_news(write("time,text\n2024-03-05 10:00,a\n2024-03-06,b\n2024-03-07 10:00Z,c"))
    write_table(news, tmp_path / f"saved{suffix}")
    assert items(read_news(tmp_path / f"saved{suffix}")) == items(news)
    assert as_news(news) is news


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("timestamp,text\n", "n.csv"),
        ("[]", "n.json"),
        ('{"items": "0", "feed": []}', "n.json"),
        ("time,text\n2024-03-05,", "n.csv"),
    ],
)
def test_a_day_without_news(write, content, name):
    assert read_news(write(content, name)).empty


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("date,close\n2024-03-05,5", "--text-column"),
        ("ticker,text\nA,Up", "--time-column"),
        ("date,text\n2024-03-05,Up\n3 hours ago,Down", "row 3"),
        ("date,text\n2024-03-05," + "a" * (MAX_TEXT_LENGTH + 1), "limit"),
        ('date,text\n2024-03-05,"Up, up\n2024-03-09,Down\n', "row 2 is not closed"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_news(write, content, message):
    with pytest.raises(InputError, match=message):
        read_news(write(content))
