"""Reading a long CSV of daily prices, beside pandas told each column, and the work around a model."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest

from bench.harness import OURS
from dualcast.data import as_prices, histories_at, read_prices
from dualcast.grammar import DECILES
from dualcast.results.forecast import Forecast


def long_table(series, days):
    steps = np.random.default_rng(0).normal(0, 0.01, (series, days))
    return pa.table(
        {
            "symbol": pa.array([f"S{number:05}" for number in range(series)]).take(
                np.arange(series).repeat(days)
            ),
            "date": np.tile(np.busday_offset("2015-01-01", np.arange(days)), series),
            "close": (100 * np.exp(steps.cumsum(1))).round(4).ravel(),
        }
    )


@pytest.fixture(scope="module", params=[1_000_000, 10_000_000])
def price_file(request, settings, tmp_path_factory):
    rows = settings.size(request.param, toy=request.param // 200)
    path = tmp_path_factory.mktemp("reading") / "prices.csv"
    pyarrow.csv.write_csv(long_table(rows // 2500, 2500), path)
    yield path, rows
    path.unlink()


def read_with_pandas(path):
    return pd.read_csv(path, parse_dates=["date"], date_format="ISO8601").sort_values(["symbol", "date"])


@pytest.mark.parametrize("contender", [OURS, "pandas read_csv and sort"])
def test_read(bench, price_file, contender):
    path, rows = price_file
    read = read_prices if contender == OURS else read_with_pandas
    work = f"Read a CSV of {rows:,} prices"
    prices = bench.time(work, contender, lambda: read(path), items=(rows, "rows"), rounds=3, warm_up=False)
    assert len(prices) == rows


@pytest.mark.parametrize("series", [1, 5000])
def test_around_the_model(bench, series):
    series, horizon = bench.size(series, toy=min(series, 20)), 64
    prices = as_prices(long_table(series, 300).to_pandas())
    quantiles = np.ones((series, horizon, len(DECILES)))

    def frame():
        histories, *_ = histories_at(as_prices(prices), None, 97)
        return Forecast(
            histories, DECILES, quantiles, quantiles[..., 4], None, None, quantiles.copy
        ).to_frame()

    work = f"Histories, stamps and result frame, {series:,} series"
    assert len(bench.time(work, OURS, frame, items=(series, "series"))) == series * horizon
