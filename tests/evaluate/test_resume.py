import numpy as np
import pytest

from dualcast.errors import InputError
from dualcast.evaluate import Backtest, backtest
from tests.evaluate.markets import Spy, walks

DATES = 35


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
