"""Whole jobs: a cold start, reading a file, a backtest, and a server under load."""

import json
import sys
from itertools import cycle, islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest

from bench import prices
from bench.harness import OURS
from bench.load import Crowd, load, post, series_of
from bench.test_features import CASES, command, peak_mb, request
from dualcast import backtest, read_prices
from dualcast.evaluate.models import DEFAULT

TABLE = "jobs"
CLIENTS = 32


@pytest.fixture(autouse=True)
def _on_a_cpu(settings):
    if settings.device.type != "cpu":
        pytest.skip("dualcast-mini is timed on a CPU")


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_cold_start(bench, tmp_path):
    (run, output), peer = command(CASES["Horizon 64"], 1, tmp_path), "`import pandas`"
    starts = {OURS: run, peer: lambda: peak_mb("import pandas")}
    peaks = bench.race("`dualcast forecast`, cold, one series", starts, blocks=7, targets={peer: 1 / 3})
    bench.note(OURS, MB_at_peak=peaks[OURS])
    bench.note(peer, MB_for_pandas=peaks[peer])
    bench.rows[0].goal, bench.rows[0].met = "250 MB", peaks[OURS] <= 250
    assert len(pd.read_parquet(output)) == 64


def test_read(bench, tmp_path):
    frame, path = prices.daily_bars(bench.size(400, toy=2), 2500), tmp_path / "prices.csv"
    pyarrow.csv.write_csv(pa.table(frame.astype({"timestamp": "date32[pyarrow]"})), path)

    def with_pandas():
        table = pd.read_csv(path, parse_dates=["timestamp"], date_format="ISO8601")
        return table.sort_values(["item_id", "timestamp"])

    readers = {OURS: lambda: read_prices(path), "pandas, with no checks": with_pandas}
    for table in bench.race(f"Read a CSV of {len(frame):,} bars", readers).values():
        assert np.allclose(table["close"], frame["close"])


def test_backtest(bench, tmp_path):
    series, windows = bench.size((500, 1000), toy=(2, 4))
    # The last 264 days are the origins and their targets. Each origin has GARCH-t's 500 prices behind it.
    table = prices.daily_prices(series, 763)
    start = str(table.index[499].date())
    bench.time(
        f"Backtest of the default models, {windows:,} windows",
        OURS,
        lambda: backtest(table, DEFAULT, start=start, windows=windows, output=tmp_path / "run", device="cpu"),
        rounds=1,
        warm_up=False,
    )
    scores = json.loads((tmp_path / "run" / "scores.json").read_text())
    assert scores["protocol"]["windows"] == windows
    if not bench.toy:
        assert all(60 < card["coverage"]["80"] < 95 for card in scores["horizons"]["16"]["models"].values())


@pytest.fixture(scope="module")
def market():
    return prices.daily_bars(256)


def singles(market, number):
    return islice(cycle([post({"prices": [own], "horizon": 64}) for own in series_of(market)]), number)


def check(model, market, crowd):
    rows = pd.DataFrame(json.loads(crowd.last)["forecast"])
    expected = model.forecast(market[market["item_id"] == rows["item_id"][0]], 64)
    np.testing.assert_array_equal(rows.iloc[:, 3:], expected.quantiles[0])


def test_many_clients(bench, mini, server, market):
    """Its memory is read after a first crowd, once the caches are full."""
    number = bench.size(8192, toy=40)
    load(server.port, Crowd(singles(market, number // 4), CLIENTS))
    crowd, before = Crowd(singles(market, number), CLIENTS), server.resident_mb
    rate = number / load(server.port, crowd)
    row = bench.record(f"Server, {CLIENTS} clients, a series a request", OURS, crowd.seconds)
    row.rate, row.unit = rate, "requests"
    bench.note(ms_at_p99=1e3 * np.percentile(crowd.seconds, 99), MB_in_all=round(server.resident_mb))
    assert server.resident_mb < 1.1 * before
    check(mini, market, crowd)


def test_fast_requests_beside_news(bench, mini, server, market):
    if bench.toy:
        pytest.skip("the reader takes long to load")
    load(server.port, Crowd([request(CASES["News"], 1, turn) for turn in range(4)], 4))
    readers = Crowd([request(CASES["News"], 1, turn) for turn in range(300)], 4)
    crowd = Crowd(singles(market, 1000), 4, pause=0.005)
    load(server.port, crowd, [readers])
    row = bench.record("Server, 4 clients beside 4 that send news", OURS, crowd.seconds)
    slowest = float(np.percentile(crowd.seconds, 99))
    row.goal, row.met = "100 ms at p99", slowest < 0.1
    bench.note(ms_at_p99=1e3 * slowest)
    assert json.loads(readers.last)["revisions"]
    check(mini, market, crowd)
