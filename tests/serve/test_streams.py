"""A worker's streams: each answer is the library's, and a message that is not answered changes nothing."""

import json

import pandas as pd
import pyarrow as pa
import pytest

from bench.load import series_of
from dualcast.serve.engine import Engine
from dualcast.serve.wire import ARROW, BULK, FAST, Call, Limits
from tests.serve.test_answers import arrow, rows

HOURS = pd.date_range(end="2025-03-04 01:00", periods=300, freq="h", tz="UTC", unit="us")


@pytest.fixture
def engine(mini):
    return Engine(mini, Limits(body=1, series=3))


def send(engine, route, prices=None, stream=1, lane=BULK, **fields):
    body = json.dumps(fields | ({} if prices is None else {"prices": series_of(prices)})).encode()
    [[(_, reply)]] = engine.answer([Call(route, body, stream=stream)], lane)
    return reply if isinstance(reply, str) else (reply.status, json.loads(reply.body or b"{}"))


def test_each_answer_is_that_of_the_whole_history(engine, mini, bars):
    """One of the bars is at midnight, which alone would pass for a date."""
    prices, book = bars("AB", stamps=HOURS), {"A": 0.6, "B": -0.2}
    event = {"item_id": "A", "timestamp": "2025-03-04", "timing": "during"}
    assert "risk" not in send(engine, "start", prices[prices["timestamp"] < HOURS[-3]], horizon=3)[1]
    send(engine, "update", prices[prices["timestamp"] == HOURS[-3]], events=[event], weights=book)
    send(engine, "update", prices[prices["timestamp"] == HOURS[-2]])
    last = arrow(pa.Table.from_pandas(prices[prices["timestamp"] == HOURS[-1]], preserve_index=False))
    [[(_, reply)]] = engine.answer([Call("update", last, ARROW, stream=1)], FAST)
    answer, known = json.loads(reply.body), {"events": pd.DataFrame([event])}
    assert answer["forecast"] == rows(mini.forecast(prices, 3, **known).to_frame())
    risk = mini.forecast(prices, 10, paths=4096, **known).risk_report(book).to_frame()
    assert pd.DataFrame(answer["risk"])["es"].equals(risk["es"])

    status, answer = send(engine, "update", prices[-1:].assign(close=-1.0))
    assert (status, list(answer["failures"]), "risk" in answer) == (200, ["B"], False)
    assert "there is no risk at this bar" in " ".join(answer["notes"])


def test_closes_without_stamps_follow_the_last(engine, mini, bars):
    closes = bars("A")["close"].tolist()
    for route, some in ("start", closes[:-1]), ("update", closes[-1:]):
        body = json.dumps({"prices": [{"item_id": "series", "close": some}]}).encode()
        [[(_, reply)]] = engine.answer([Call(route, body, stream=1)], FAST)
    assert json.loads(reply.body)["forecast"] == rows(mini.forecast(closes).to_frame())


def test_a_message_that_is_refused_or_moved_changes_nothing(engine, bars):
    prices = bars("AB")
    assert send(engine, "start", prices[:5], horizon=1)[0] == 422
    assert send(engine, "update")[0] == 410
    before = send(engine, "start", prices, horizon=2)
    corrected = prices[-2:].assign(close=lambda own: own["close"] * 1.01)
    news = [{"timestamp": "2025-10-30T13:00Z", "text": f"{at} " + "word " * 30_000} for at in range(8)]
    for status, given, fields in [
        (422, pd.concat([corrected, bars("CD")]), {}),
        (422, pd.concat([corrected, corrected.assign(close=1.0)]), {}),
        (422, corrected, {"horizon": 5}),
        (422, corrected, {"as_of": "2001-01-02T10:00Z", "weights": "equal"}),
        (413, corrected, {"news": news}),
    ]:
        assert send(engine, "update", given, **fields)[0] == status
        assert send(engine, "update") == before
    assert send(engine, "start", prices, stream=2, lane=FAST, paths=65_536) == BULK
    assert send(engine, "update", stream=2)[0] == 410
    assert {row["item_id"] for row in send(engine, "update", drop=["A"])[1]["forecast"]} == {"B"}
    send(engine, "close")
    assert send(engine, "update")[0] == 410


def test_a_workers_streams_are_limited_together(engine, bars):
    news = [{"timestamp": "2025-10-30T13:00Z", "text": f"{at} " + "word " * 30_000} for at in range(6)]

    def start(stream):
        return send(engine, "start", bars("A"), stream, news=news, mode="fast", horizon=1)[0]

    assert list(map(start, range(1, 6))) == [200] * 4 + [503]
    send(engine, "close")
    assert start(5) == 200
