import warnings
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from dualcast.data import as_prices, histories_at
from dualcast.errors import InputError
from dualcast.ops.forecast import Marginals
from dualcast.results.forecast import Forecast

DAYS = pd.date_range("2024-01-01", periods=30)


def make_forecast(ids=("A", "B"), levels=(0.1, 0.5, 0.9), horizon=4, price=100.0, stamps=DAYS):
    """Every series stands at `price`; quantile q at step k is k * q percent higher."""
    histories, *_ = histories_at(as_prices(pd.DataFrame(price, stamps, list(ids))), None, 97)
    steps = np.tile(np.arange(1, horizon + 1), (len(ids), 1))

    def quantiles(levels):
        return price * (1 + steps[..., None] * np.array(levels) / 100)

    return Forecast(
        histories=histories,
        levels=levels,
        quantiles=quantiles(levels),
        median=quantiles([0.5])[..., 0],
        rise=np.full(len(ids), 0.62),
        band=quantiles([0.1, 0.9])[:, -1],
        source=None,
    )


def test_frame():
    frame = make_forecast(levels=np.array([0.025, 0.9])).to_frame()
    assert frame.columns.tolist() == ["item_id", "timestamp", "predictions", "0.025", "0.9"]
    assert frame["item_id"].tolist() == list("AAAABBBB")
    assert frame.iloc[5].tolist()[1:] == [
        pd.Timestamp("2024-02-01"),
        *map(pytest.approx, (101, 100.05, 101.8)),
    ]


def test_editing_the_frame_leaves_the_forecast():
    forecast = make_forecast()
    frame = forecast.to_frame()
    frame.loc[0, "predictions"] = 0
    assert forecast.median[0, 0] == pytest.approx(100.5)


def test_paths_are_made_once_and_only_when_asked_for():
    calls = []

    def marginals(rows, steps, kept):
        calls.append(1)
        return Marginals.of(np.zeros((2, steps[-1], 16)), steps, kept)

    source = SimpleNamespace(
        marginals=marginals, number=16, persistence=np.zeros(2), seasonality=None, moves={}
    )
    forecast = replace(make_forecast(), source=source)
    forecast.to_frame(), forecast.summary(), forecast.plot()
    assert not calls
    assert forecast.paths is forecast.paths and calls == [1]


def test_summary():
    line = " ".join(make_forecast().summary().splitlines()[1].split())
    assert line == "A 2024-01-30 100.00 2024-02-03 102.00 +2.00% 100.40 to 103.60 62%"
    assert "1.0200e-08" in make_forecast(price=1e-8).summary()


def test_the_summary_is_in_the_markets_time():
    stamps = pd.date_range("2024-03-11 13:35", periods=30, freq="5min", tz="UTC")
    line = " ".join(make_forecast(stamps=stamps).summary().splitlines()[1].split())
    assert line.startswith("A 2024-03-11T12:00:00-04:00 New York 100.00 2024-03-11T12:20:00-04:00")


def test_a_single_path_claims_no_range():
    forecast = replace(make_forecast(), band=None, rise=None)
    assert "range" not in forecast.summary() and "chance" not in forecast.summary()
    assert not forecast.plot().axes[0].collections


def test_many_series_are_cut_short():
    forecast = make_forecast([f"S{n:03}" for n in range(300)])
    assert forecast.summary().endswith("and 260 more series")
    figure = forecast.plot()
    assert len(figure.axes) == 9 and figure.get_suptitle() == "The first 9 of 300 series"
    assert forecast.plot(item_ids="S123").axes[0].get_title("left") == "S123"
    with pytest.raises(InputError, match="nope"):
        forecast.plot(item_ids=["nope"])


@pytest.mark.parametrize(
    ("levels", "legend"),
    [((0.5,), []), ((0.05,), ["5% quantile"]), ((0.1, 0.25, 0.5, 0.75, 0.9), ["10 to 90%", "25 to 75%"])],
)
def test_legend_names_the_quantiles(levels, legend):
    figure = make_forecast(levels=levels, horizon=1, stamps=pd.RangeIndex(30)).plot()
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["history", "median", *legend]


def test_the_fan_starts_at_the_last_close():
    history, median = make_forecast().plot().axes[0].lines[:2]
    assert history.get_xydata()[-1].tolist() == median.get_xydata()[0].tolist() == [29, 100]


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_odd_ids_do_not_break_a_chart(tmp_path, suffix, start):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        make_forecast([r"$\frac{$", "贵州茅台", "<b>&\x1b"]).plot(tmp_path / f"fan.{suffix}")
    assert (tmp_path / f"fan.{suffix}").read_bytes().startswith(start)


def test_save(tmp_path):
    forecast = make_forecast()
    forecast.save(tmp_path / "new" / "a.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "new" / "a.parquet"), forecast.to_frame())
