"""Random tables in random dialects read back right or are refused. They never read as something else."""

import csv
import io
import json
import random

import numpy as np
import pandas as pd
import pytest
from babel.dates import format_date
from babel.numbers import format_decimal

from dualcast.data import read_news, read_prices
from dualcast.errors import InputError

HEADERS = {
    "en": "Date Ticker Open High Low Close Volume",
    "de": "Datum Symbol Eröffnung Hoch Tief Schlusskurs Volumen",
    "fr": "Date Symbol Ouverture Haut Bas Clôture Volume",
    "pt_BR": "Data Ticker Abertura Máxima Mínima Último Vol.",
    "pl": "Data Ticker Otwarcie Najwyższy Najniższy Zamknięcie Wolumen",
    "hu": "Dátum Ticker Nyitó Legmagasabb Legalacsonyabb Záró Darab",
    "uk": "Дата Ticker Відкриття Найвища Найнижча Закриття Обсяг",
    "zh": "日期 代码 开盘 最高 最低 收盘 成交量",
    "de_CH": "date symbol o h l c v",
    "en_IN": "DATE SYMBOL OPEN HIGH LOW CLOSE VOLUME",
}
ROLES = ["timestamp", "item_id", "open", "high", "low", "close", "volume"]
TICKERS = ["AAPL", "C", "NA", "000001", "BRK.B", "Y", "0700.HK", "T"]
PATTERNS = ["%F", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%y/%m/%d", "%Y%m%d", "%d-%b-%y", "%b %d, %Y"]
WORDS = [
    "Acme",
    "rises,",
    "falls;",
    '"beats"',
    '27"',
    '"We',
    "5.5%",
    "|",
    "up\nagain",
    "März",
    "2024",
    "上涨",
]


def random_bars(dice, ids):
    rng = np.random.default_rng(dice.getrandbits(32))
    days = pd.date_range(
        pd.Timestamp("1990-01-01") + pd.Timedelta(days=dice.randrange(11_000)),
        periods=dice.choice([8, 20, 45]),
        freq=dice.choice(["B", "D", "W-FRI", "MS"]),
        unit="us",
    )
    parts = []
    for item_id in ids:
        path = 10 ** dice.uniform(1, 4.5) * np.exp(rng.normal(0, [0.002, 0.02], (len(days), 2)).cumsum())
        first, close = path[::2], path[1::2]
        high = np.maximum(first, close) * (1 + rng.exponential(0.005, len(days)))
        low = np.minimum(first, close) * (1 - rng.exponential(0.005, len(days)))
        columns = [days, item_id, first, high, low, close, rng.lognormal(9, 0.6, len(days)).round()]
        parts.append(pd.DataFrame(dict(zip(ROLES, columns, strict=True))))
    return pd.concat(parts, ignore_index=True)


def written(dice, header, rows, quote=True):
    delimiter, end = dice.choice(",;\t|"), dice.choice(["\n", "\r\n"])
    text = io.StringIO()
    rows = [["Daily report"], []] * (dice.random() < 0.2) + [header, *rows]
    if quote:
        quoting = dice.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(text, delimiter=delimiter, lineterminator=end, quoting=quoting).writerows(rows)
    else:
        text.writelines("\t".join(row) + end for row in rows)
    return text.getvalue().encode(dice.choice(["utf-8", "utf-8-sig", "utf-16"]))


def price_file(dice, write):
    """A file, and the item_id, timestamp and close that it holds."""
    locale, shape = dice.choice(list(HEADERS)), dice.choice(["one", "long", "wide"])
    names = dict(zip(ROLES, HEADERS[locale].split(), strict=True))
    places = dice.choice([0, 2, 3])
    bars = random_bars(dice, ["MSFT"] if shape == "one" else sorted(dice.sample(TICKERS, 3)))
    bars = bars.round(dict.fromkeys(ROLES[2:], places))
    if shape == "wide":
        table = bars.pivot(index="timestamp", columns="item_id", values="close").reset_index()
    else:
        roles = [
            "close",
            *dice.choice([[], ["volume"], ["open", "high", "low"], ["open", "high", "low", "volume"]]),
        ]
        table = bars[["timestamp", *["item_id"] * (shape == "long"), *dice.sample(roles, len(roles))]]
    table = dice.choice(
        [table, table[::-1], table.sort_values("timestamp"), table.sample(frac=1, random_state=0)]
    )
    pattern, numerals = dice.choice([*PATTERNS, "medium", "long"]), dice.choice(["#,##0", "0"])

    def spelled(role, cell):
        if role == "timestamp":
            return f"{cell:{pattern}}" if "%" in pattern else format_date(cell, pattern, locale)
        decimals = "." + "0" * places if places and role != "volume" else ""
        return cell if role == "item_id" else format_decimal(cell, numerals + decimals, locale)

    header = [names.get(role, role) for role in table]
    rows = [list(map(spelled, table, row)) for row in table.itertuples(index=False)]
    if dice.random() < 0.15:
        path = write(json.dumps([dict(zip(header, row, strict=True)) for row in rows]), "MSFT.json")
    else:
        path = write(written(dice, header, rows))
    return path, bars[["item_id", "timestamp", "close"]]


def reads_back(seed, write):
    path, expected = price_file(random.Random(seed), write)
    try:
        prices = read_prices(path)
    except InputError as error:
        assert " --" in str(error), seed
        return False
    # A lone column under an unknown name gives the series that name.
    named = 1 if expected["item_id"].nunique() == 1 else 0
    pd.testing.assert_frame_equal(prices.iloc[:, named:3], expected.iloc[:, named:], obj=f"seed {seed}")
    return True


@pytest.mark.parametrize("first", [0, 50])
def test_prices(write, first):
    assert sum(reads_back(seed, write) for seed in range(first, first + 50)) > 33


def news_reads_back(seed, write):
    dice = random.Random(seed)
    quote, zone = dice.random() < 0.5, dice.choice(["America/New_York", "Europe/Berlin", "Asia/Tokyo", "UTC"])
    times = pd.date_range("2024-03-01 13:05", periods=25, freq="29h", tz=zone)
    words = [word for word in WORDS if quote or "\n" not in word]
    texts = [" ".join(dice.choices(words, k=3)) + f" {number}" for number in range(len(times))]
    pattern = dice.choice(["%FT%T%z", "%a, %d %b %Y %T %Z", f"%B %d, %Y %I:%M %p {zone}", "%R %Z %d %B %Y"])
    order = dice.sample(range(3), 3)
    rows = [["published", "ticker", "headline"]] + [
        [f"{at:{pattern}}", "KO", text] for at, text in zip(times, texts, strict=True)
    ]
    header, *rows = [[row[at] for at in order] for row in rows]
    try:
        news = read_news(write(written(dice, header, rows, quote)))
    except InputError as error:
        assert "quotation mark" in str(error) and not quote, seed
        return False
    assert (news["timestamp"].tolist(), news["text"].tolist()) == (times.tolist(), texts), seed
    return True


def test_news(write):
    assert sum(news_reads_back(seed, write) for seed in range(40)) > 35
