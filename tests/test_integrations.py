"""Against the real skfolio and sktime."""

import re
from pathlib import Path

import exchange_calendars
import numpy as np
import pandas as pd
import pytest
from skfolio import RiskMeasure
from skfolio.model_selection import WalkForward, cross_val_predict
from skfolio.optimization import MeanRisk
from skfolio.preprocessing import prices_to_returns
from sktime.utils.estimator_checks import check_estimator

from dualcast import DualCast, integrations
from dualcast.errors import InputError
from dualcast.integrations.skfolio import DualCastPrior
from dualcast.integrations.sktime import DualCastForecaster
from tests.test_joint import one_factor, prices_of

GUIDE = Path(__file__).parents[1] / "docs" / "risk.md"
PRICES = prices_of(one_factor(400, 4, 0.5) * [1, 1, 2, 3], names=["Z", "B", "wild", "A"])


def test_the_priors_scenarios_drive_a_minimum_cvar(patch_checkpoint):
    returns, prior = prices_to_returns(PRICES), DualCastPrior(5, model=patch_checkpoint, paths=1000)
    optimiser = MeanRisk(risk_measure=RiskMeasure.CVAR, cvar_beta=0.95, prior_estimator=prior).fit(returns)
    forecast = DualCast.from_pretrained(patch_checkpoint).forecast(PRICES[1:], 5, paths=1000)
    scenarios = optimiser.prior_estimator_.return_distribution_.returns
    np.testing.assert_allclose(scenarios, forecast.scenarios()[list(PRICES)], atol=1e-4)

    def shortfall(weights):
        return -np.sort(forecast.scenarios()[list(PRICES)] @ weights)[:50].mean()

    best = shortfall(optimiser.weights_)
    assert best == pytest.approx(optimiser.problem_values_["risk"], rel=1e-3)
    # The report anchors the book to its own history, which the prior's scenarios cannot know.
    reported = forecast.risk(dict(zip(PRICES, optimiser.weights_, strict=True)), [0.95], [5])["es"].iloc[-1]
    assert reported == pytest.approx(best, rel=0.15)
    assert all(best < shortfall(other) for other in np.random.default_rng(0).dirichlet(np.ones(4), 10))
    assert len(cross_val_predict(optimiser, returns, cv=WalkForward(test_size=50, train_size=290))) == 2


def test_the_prior_refuses_prices_and_a_column_that_it_cannot_forecast(patch_checkpoint):
    prior, returns = DualCastPrior(model=patch_checkpoint), prices_to_returns(PRICES)
    with pytest.raises(InputError, match="simple returns"):
        prior.fit(PRICES)
    with pytest.raises(InputError, match="have none: B"):
        prior.fit(returns.assign(B=returns["B"][-5:]))
    assert prior.fit(returns.to_numpy()).return_distribution_.covariance.shape == (4, 4)


@pytest.mark.filterwarnings("ignore")
def test_check_estimator(patch_checkpoint):
    forecaster = DualCastForecaster.create_test_instance().set_params(model=str(patch_checkpoint))
    results = check_estimator(forecaster, raise_exceptions=False, verbose=False)
    assert {name: result for name, result in results.items() if result != "PASSED"} == {}
    assert any("predict_quantiles" in name for name in results)


def test_the_forecasters_quantiles_are_the_models(patch_checkpoint):
    forecaster = DualCastForecaster(patch_checkpoint).fit(PRICES[:-20]).update(PRICES[-20:])
    forecast = DualCast.from_pretrained(patch_checkpoint).forecast(PRICES, 5, quantiles=[0.1, 0.9])
    quantiles, at = forecaster.predict_quantiles([2, 5], alpha=[0.9, 0.1]), forecast.item_ids.index("wild")
    np.testing.assert_allclose(quantiles["wild"][[0.1, 0.9]], forecast.quantiles[at, [1, 4]])
    np.testing.assert_allclose(forecaster.predict([2, 5])["wild"], forecast.median[at, [1, 4]])
    with pytest.raises(InputError, match="it has 10 prices"):
        DualCastForecaster(patch_checkpoint).fit(pd.Series(np.arange(50.0, 60))).predict([1])


def test_the_docs_examples_run_on_trading_days(patch_checkpoint, tmp_path, monkeypatch):
    """Holidays leave the index without a frequency. The last bar is two days before Christmas."""
    days = exchange_calendars.get_calendar("XNYS").sessions_in_range("2023-01-01", "2024-12-23")[-400:]
    table = PRICES[-400:].set_axis(days).set_axis(["AAPL", "KO", "MSFT", "XOM"], axis=1)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dualcast.model.checkpoint.BUNDLED", patch_checkpoint)
    monkeypatch.setattr(
        integrations, "_loaded", integrations._loaded.__wrapped__
    )  # It may hold the real one.
    table.stack().rename_axis(["date", "symbol"]).rename("close").to_csv("prices.csv")
    exec(re.search(r"## skfolio and sktime.*?```python(.*?)```", GUIDE.read_text(), re.S)[1], names := {})
    assert names["optimiser"].weights_.sum() == pytest.approx(1)

    forecaster, coming = (
        DualCastForecaster().fit(names["closes"]),
        pd.to_datetime(["2024-12-24", "2024-12-27"]),
    )
    forecast = DualCast.from_pretrained(patch_checkpoint).forecast(table, 3, quantiles=[0.1, 0.9])
    quantiles = forecaster.predict_quantiles([1, 3], alpha=[0.1, 0.9])
    assert list(quantiles.index) == list(forecaster.predict([1, 3]).index) == list(coming)
    np.testing.assert_allclose(quantiles["KO"], forecast.quantiles[1, [0, 2]])
