from dataclasses import replace
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from dualcast import DualCast, backtest
from dualcast.errors import BackendError, InputError
from dualcast.evaluate import peers
from dualcast.evaluate.baselines import Har
from dualcast.evaluate.models import Withheld, load_models, match_peers
from dualcast.evaluate.panel import TAILS, Panel
from dualcast.forecaster import History
from tests.evaluate.markets import Spy, walks


def test_specs_name_models_and_the_simple_baselines_come_last():
    models = load_models(["drift", "GARCH-t", "tests.evaluate.markets:Spy, name=mine", Spy()])
    assert list(models) == ["garch-t", "mine", "spy", "no-change", "drift", "ewma"]


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (["garch"], "unknown model 'garch'.*garch-t"),
        ([""], "unknown model"),
        (["garch-t,decode=greedy"], "takes only name="),
        (["dualcast,speed=11"], "not speed"),
        (["dualcast,without=prices"], "without takes events, ranges, volume, dates"),
        (["no_such_module:Model"], "cannot import"),
        (["math:pi"], "not a forecaster"),
        (["tests.evaluate.markets:frame"], "needs arguments"),
        ([Spy], "not a forecaster"),
        ([Spy(context=0)], "not a forecaster"),
        ([Spy(), Spy()], "two models are called 'spy'"),
        ([Spy(name="no-change")], "two models"),
        ([Spy(name="a\x1b[2J")], "printable"),
    ],
)
def test_bad_specs_are_named(specs, message):
    with pytest.raises(InputError, match=message):
        load_models(specs)


def test_checkpoint_options_reach_the_model(monkeypatch, tmp_path):
    def load_model(folder, **loading):
        model = DualCast.__new__(DualCast)
        model.forecaster = lambda **asked: Spy(asked={"folder": folder, **loading, **asked})
        return model

    monkeypatch.setattr("dualcast.pipeline.loading.load_model", load_model)
    folder = tmp_path / "a,b"
    models = load_models(["dualcast", f"{folder},decode=greedy,name=other"], seed=3, device="cpu")
    assert load_models(["dualcast-mini"])["spy"].asked["folder"] is None
    shared = {"device": "cpu", "precision": "auto", "backbone": None, "seed": 3}
    assert models["spy"].asked == {"folder": None, **shared}
    assert models["other"].asked == {"folder": str(folder), "decode": "greedy", **shared}


@pytest.mark.parametrize(
    ("inputs", "emptied"),
    [
        (["events"], {"events"}),
        (["volume", "ranges"], {"open", "high", "low", "volume"}),
        (["dates"], {"events", "news", "all_timestamps", "as_of", "bar_end"}),
    ],
)
def test_withheld_inputs_never_reach_the_model(inputs, emptied):
    days, close, table = pd.bdate_range("2024-01-01", periods=9), np.arange(1.0, 10), pd.DataFrame({"a": [1]})
    whole = History("x", close, days, table, "XNYS", (), close, close, close, close, table, days, *days[-2:])
    whole = replace(whole, traded_close=close)
    model = Withheld(spy := Spy(provenance=None, fingerprint="a"), inputs)
    model.predict([whole], 1, [0.5])
    assert {name for name, value in vars(spy.seen[0]).items() if value is None} == emptied
    assert isinstance(spy.seen[0].timestamps, pd.DatetimeIndex) == ("dates" not in inputs)
    assert model.fingerprint != spy.fingerprint


def test_a_checkpoint_takes_paths_and_withholds_inputs(patch_checkpoint):
    prices, small = walks(1), {"horizons": [1], "windows": 4, "allow_in_sample": True}
    specs = [
        f"{patch_checkpoint},{own}" for own in ("name=all", "paths=128,name=few", "without=dates,name=bare")
    ]
    result = backtest(prices, specs, quantiles=[0.05], **small)
    whole, few, bare = (result.forecasts[name] for name in ("all", "few", "bare"))
    assert whole.has(whole.levels) and few.has(TAILS) and not few.has([0.0025])
    assert bare.has(whole.levels)
    with pytest.raises(InputError, match=r"few cannot resolve the level 0\.001.*paths="):
        backtest(prices, specs[1], quantiles=[0.001], **small)


def test_a_missing_peer_package_names_the_extra(monkeypatch):
    monkeypatch.setattr(peers.Chronos2, "package", "no-such-package")
    with pytest.raises(BackendError, match=r"dualcast\[peers\]"):
        load_models(["chronos-2"])


@pytest.mark.parametrize("name", ["chronos-2", "chronos-bolt-tiny"])
def test_a_peer_reads_as_much_as_any_model_and_answers_in_prices(monkeypatch, name):
    def predict_quantiles(inputs, horizon, quantiles):
        """Chronos-2 gives a list of [variate, step, quantile], and Bolt one tensor."""
        rows = [torch.full((1, horizon, len(quantiles)), len(row) * row[-1]) for row in inputs]
        return rows if name == "chronos-2" else torch.cat(rows), None

    monkeypatch.setattr(metadata, "version", lambda package: "1")
    monkeypatch.setattr(
        peers._Chronos, "_load", lambda *_: SimpleNamespace(predict_quantiles=predict_quantiles)
    )
    peer = load_models([name])[name]
    panel = Panel.of(walks())
    match_peers([peer, Spy(context=700), Har()], panel, False)
    histories = [History("x", np.full(length, 1e-8), pd.RangeIndex(length)) for length in (900, 100)]
    expected = np.array([700e-8, 100e-8]).repeat(6).reshape(2, 3, 2)
    np.testing.assert_allclose(peer.predict(histories, 3, [0.1, 0.5]), expected)
    match_peers([peer, Spy(context=4096)], panel, False)
    assert peer.context == (4096 if name == "chronos-2" else 2048)
