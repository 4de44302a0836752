import json
import logging
import shutil
import sqlite3
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dualcast.errors import InputError
from dualcast.evaluate import Backtest, backtest
from dualcast.evaluate.baselines import GarchT
from dualcast.evaluate.store import batch_key
from dualcast.forecaster import History
from tests.evaluate.markets import Spy, walks

DATES = 35
RELEASED = Path(__file__).parent / "release-0.1.0"
"""Simulated prices, and a folder in which dualcast 0.1.0 ran the backtests that the tests below repeat."""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(Backtest, "to_html", lambda self: "")

    def run(model, prices=None):
        return backtest(walks(1) if prices is None else prices, model, output=tmp_path, windows=DATES)

    return run


def interrupt(run, **attributes):
    with pytest.raises(KeyboardInterrupt):
        run(Spy(patience=20, **attributes))


@pytest.mark.parametrize(("attributes", "repeated"), [({"fingerprint": "a"}, 0), ({}, 1)])
def test_an_interrupted_run_resumes_to_the_same_scores(run, tmp_path, attributes, repeated):
    interrupt(run, **attributes)
    assert not (tmp_path / "scores.json").exists()
    model = Spy(**attributes)
    resumed = run(model)
    assert len(model.batches) == DATES - 20 + repeated
    assert resumed.scores["horizons"] == backtest(walks(1), Spy(), windows=DATES).scores["horizons"]


@pytest.mark.parametrize(("old", "new"), [({"fingerprint": "a"}, {"fingerprint": "b"}), ({}, {})])
def test_a_changed_model_reuses_nothing(run, old, new):
    interrupt(run, **old)
    result = run(Spy(factor=2, **new))
    np.testing.assert_allclose(result.quantiles["spy"], 2 * result.quantiles["no-change"])


def test_changed_prices_are_forecast_again(run):
    run(Spy(fingerprint="a"))
    prices = walks(1)
    prices.loc[200, "close"] *= 1.01
    model = Spy(fingerprint="a")
    result = run(model, prices)
    assert len(model.batches) == np.count_nonzero(result.windows.origin >= 200)
    assert (result.quantiles["spy"] == result.quantiles["no-change"]).all()


@pytest.mark.parametrize(("attributes", "asked"), [({"fingerprint": "a"}, 0), ({}, DATES)])
def test_a_finished_run_is_reused_only_under_a_fingerprint(run, attributes, asked):
    run(Spy(**attributes))
    run(model := Spy(**attributes))
    assert len(model.batches) == asked


def test_a_failure_while_saving_keeps_the_earlier_results(run, tmp_path, monkeypatch):
    run(Spy())
    earlier = (tmp_path / "scores.json").read_bytes()
    monkeypatch.setattr(Backtest, "to_html", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(Spy(factor=2))
    assert (tmp_path / "scores.json").read_bytes() == earlier


def test_a_damaged_resume_file_is_named(run, tmp_path):
    (tmp_path / "resume.sqlite").write_text("not a database " * 100)
    with pytest.raises(InputError, match=r"resume\.sqlite.*delete it"):
        run(Spy())


def test_an_independent_model_is_asked_only_for_the_windows_that_changed(run):
    run(Spy(fingerprint="a", independent=True))
    prices = walks(1)
    prices.loc[100, "close"] *= 1.01
    result = run(model := Spy(fingerprint="a", independent=True), prices)
    origins = result.windows.origin
    assert [len(batch) for batch in model.batches] == [np.sum((origins >= 100) & (origins < 197))]
    assert (result.quantiles["spy"] == result.quantiles["no-change"]).all()


def test_a_key_follows_values_and_nothing_else():
    @dataclass(frozen=True)
    class Later(History):
        added: object = None

    def key(history, model=None, levels=(0.1, 0.9)):
        return batch_key("m", model or GarchT(), 4, levels, [history], {})

    days = pd.bdate_range("2024-01-01", periods=3)
    news = pd.DataFrame({"timestamp": days[:1], "text": ["up"]})
    history = History("x", np.array([1.0, 2.0, 3.0]), days, news)
    same = [
        Later(**vars(history)),
        replace(history, traded_close=2 * history.close),
        replace(history, timestamps=days.as_unit("s")),
        replace(history, news=news.astype({"text": object}).assign(added=None).iloc[:, ::-1]),
    ]
    assert {key(other) for other in same} == {key(history)}
    assert key(history).startswith("2:f4c7bee19b949c24"), "a new way to make keys orphans every saved run"
    different = [
        Later(**vars(history), added=1),
        replace(history, item_id="y"),
        replace(history, timestamps=days.tz_localize("UTC")),
        replace(history, volume=history.close),
        replace(history, news=None),
        replace(history, news=news[:0]),
        replace(history, news=news.assign(text="down")),
    ]
    keys = [
        *map(key, different),
        key(history),
        key(history, levels=(0.2, 0.9)),
        key(history, type("Heir", (GarchT,), {})()),
    ]
    assert len(set(keys)) == len(keys)


@pytest.fixture
def rerun(tmp_path, monkeypatch):
    monkeypatch.setattr(Backtest, "to_html", lambda self: "")
    shutil.copytree(RELEASED / "results", tmp_path, dirs_exist_ok=True)

    def rerun(models, prices=RELEASED / "prices.csv", **options):
        usual = {"horizons": [1, 3], "windows": 80, "start": "2020-11-23", "output": tmp_path}
        return backtest(prices, models, **usual | options)

    return rerun


def finished_models():
    return ["garch-t", Spy(factor=1.001, fingerprint="a"), RELEASED / "moe"]


def leaves(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, item in pairs for name, leaf in leaves(item, f"{path}/{key}").items()}


def test_a_run_that_0_1_finished_is_reused_whole(rerun, caplog):
    caplog.set_level(logging.INFO, "dualcast")
    for _ in range(2):
        caplog.clear()
        result = rerun(finished_models())
        for name in ("garch-t", "spy", "tiny-moe"):
            assert f"{name}: 48 forecasts, 48 from an earlier run" in caplog.text
    old = pd.read_parquet(RELEASED / "results/forecasts.parquet")
    pd.testing.assert_frame_equal(result.to_frame().iloc[:, : old.shape[1]], old)
    cards = result.scores["horizons"]["1"]["models"]
    assert cards["garch-t"]["tails"] is None and cards["ewma"]["tails"] > 0
    assert "garch-t has only deciles" in caplog.text
    saved = json.loads((RELEASED / "results/scores.json").read_text())
    for part in ("horizons", "portfolios"):
        old, new = leaves(saved[part]), leaves(result.scores[part])
        assert {path: new[path] for path in old} == pytest.approx(old)


def test_forecasts_made_afresh_are_those_of_0_1(rerun):
    fresh = rerun(finished_models(), output=None).to_frame()
    old = pd.read_parquet(RELEASED / "results/forecasts.parquet")
    pd.testing.assert_frame_equal(fresh.iloc[:, : old.shape[1]], old, rtol=2e-5)


def test_0_1s_other_runs_resume(rerun):
    # Its first batch must come out the same to the last bit on any processor, so it only repeats the price.
    interrupted = Spy(
        name="interrupted", log_quantiles=lambda _, steps, levels: np.zeros((steps, len(levels)))
    )
    rerun(interrupted)
    assert len(interrupted.batches) == 24 - 10 + 1
    reader, undated = (Spy(name=name, fingerprint="a") for name in ("reader", "undated"))
    rerun(reader, news=RELEASED / "news.csv", start="2020-10-01", windows=6)
    rerun(undated, pd.read_csv(RELEASED / "prices.csv")["close"].to_numpy()[:260], start=200, windows=6)
    assert reader.batches == undated.batches == []


def test_a_folder_that_0_1_began_keeps_that_releases_windows(rerun):
    """With more series than a date can hold, 0.1 traded on every other date at most."""
    begun, fresh = (rerun([], walks(8), start=None, **own).windows for own in ({}, {"output": None}))
    assert (begun.rebalance, fresh.rebalance) == (2 * begun.stride, fresh.stride)


def test_0_1s_batches_serve_no_other_model(rerun):
    rerun(model := Spy(fingerprint="b"))
    assert len(model.seen) == 48


def test_a_full_disk_keeps_what_was_done_and_says_to_resume(tmp_path, monkeypatch):
    connect, options = sqlite3.connect, {"horizons": [4], "windows": 200, "output": tmp_path}

    def cramped(path):
        database = connect(path)
        database.execute("PRAGMA max_page_count = 12")
        return database

    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"disk is full.*resumes") as failure:
        patch.setattr(sqlite3, "connect", cramped)
        patch.setattr("dualcast.evaluate.store._SECONDS_UNSAVED", -1)
        backtest(walks(2), Spy(fingerprint="a"), **options)
    assert "delete" not in str(failure.value)
    result = backtest(walks(2), model := Spy(fingerprint="a"), **options)
    assert 0 < len(model.seen) < len(result.windows)
