import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dualcast.evaluate import baselines, scores
from dualcast.evaluate.baselines import Drift, Ewma, GarchT, NoChange
from dualcast.forecaster import History
from dualcast.grammar import DECILES

every_baseline = pytest.mark.parametrize(
    "model", [NoChange(), Drift(), Ewma(), GarchT()], ids=lambda m: m.name
)


def history(returns, level=100.0):
    close = level * np.exp(np.concatenate([[0], np.cumsum(returns)]))
    return History("x", close, pd.RangeIndex(len(close)))


def garch_returns(rng, series, bars):
    shocks = rng.standard_t(6, (bars, series)) * np.sqrt(4 / 6)
    variance = np.ones(series)
    for shock in shocks:
        shock *= np.sqrt(variance)
        variance = 0.03 + 0.1 * shock**2 + 0.87 * variance
    return 0.01 * shocks.T


def test_gaussian_bands_read_97_prices():
    returns = np.concatenate([np.full(200, 0.5), np.tile([0.012, -0.008], 48)])
    past = history(returns)
    width = np.std(returns[-96:], ddof=1) * 2 * stats.norm.ppf(0.9)
    for model, centre in [(NoChange(), 0), (Drift(), 4 * 0.002)]:
        forecast = np.log(model.predict([past], 4, (0.5, 0.9))[0, -1] / past.close[-1])
        assert forecast == pytest.approx([centre, centre + width])


@pytest.mark.parametrize("model", [Ewma(), GarchT()], ids=lambda m: m.name)
def test_a_recent_storm_widens_the_bands_more_than_an_old_one(model):
    returns = garch_returns(np.random.default_rng(0), 1, 499)[0]
    storm = np.tile([0.05, -0.05], 4)
    recent, old = (history(np.insert(returns, at, storm)) for at in (499, 420))
    forecast = model.predict([recent, old], 1, (0.1, 0.9))[:, 0]
    assert forecast[0, 1] / forecast[0, 0] - 1 > 1.5 * (forecast[1, 1] / forecast[1, 0] - 1)


@every_baseline
def test_price_level_and_company_change_nothing(model):
    returns, other = garch_returns(np.random.default_rng(1), 2, 300)
    alone = model.predict([history(returns, 1e-8)], 16, DECILES)[0] / 1e-8
    among = model.predict([history(other), history(returns, 7e5)], 16, DECILES)[1] / 7e5
    np.testing.assert_allclose(alone, among, rtol=1e-9)


@every_baseline
@pytest.mark.parametrize("moves", [slice(0), slice(10), slice(60), slice(240, None)], ids=str)
def test_flat_stretches_give_finite_positive_ordered_quantiles(model, moves):
    returns = np.zeros(300)
    returns[moves] = np.random.default_rng(2).normal(0, 0.01, 300)[moves]
    forecast = model.predict([history(returns)], 64, DECILES)
    assert np.isfinite(forecast).all() and (forecast > 0).all() and (np.diff(forecast) >= 0).all()


def test_garch_covers_simulated_garch_at_every_horizon():
    returns = garch_returns(np.random.default_rng(3), 150, 563)
    pasts = [history(row[:499]) for row in returns]
    actual = np.array([history(row).close[500:] for row in returns])
    forecast = GarchT().predict(pasts, 64, DECILES)
    assert ([past.close[-1] for past in pasts] == forecast[..., scores.MEDIAN].T).all()
    for h in (16, 32, 64):
        assert scores.coverage(
            actual[:, :h], forecast[:, :h, 0], forecast[:, :h, -1]
        ).mean() == pytest.approx(80, abs=5)


def test_garch_simulation_meets_a_known_distribution(monkeypatch):
    monkeypatch.setattr(baselines, "_fit_garch", lambda returns: baselines._Garch(1.0, 0.0, 0.0, 500.0, 1.0))
    levels = np.array(DECILES)
    simulated = (
        GarchT().log_quantiles(np.tile([1.0, -1.0], 50), 64, levels) / np.sqrt(np.arange(1, 65))[:, None]
    )
    assert np.abs(simulated - stats.norm.ppf(levels)).max() < 0.05


@pytest.mark.parametrize("bars", [250, 499])
def test_garch_finds_the_arch_packages_fit(bars):
    from arch import arch_model

    for returns in garch_returns(np.random.default_rng(4), 10, bars):
        returns /= np.sqrt(np.mean(returns**2))
        theirs = arch_model(returns, mean="zero", dist="t", rescale=False).fit(disp="off")
        *ours, variance, _ = baselines._fit_garch(returns)
        loss = baselines._GarchLikelihood(returns).loss
        assert loss(theirs.params.to_numpy())[0] == pytest.approx(-theirs.loglikelihood, rel=1e-10)
        assert loss(np.array(ours))[0] < -theirs.loglikelihood + 1e-4
        assert variance == pytest.approx(theirs.forecast().variance.iloc[-1, 0], rel=2e-3)
        assert 1 / ours[3] == pytest.approx(1 / theirs.params["nu"], abs=2e-3)


def test_garchs_gradient_is_that_of_its_loss():
    loss = baselines._GarchLikelihood(100 * garch_returns(np.random.default_rng(5), 1, 200)[0]).loss
    point, nudges = np.array([0.1, 0.15, 0.7, 4.5]), 1e-6 * np.eye(4)
    slopes = [(loss(point + nudge)[0] - loss(point - nudge)[0]) / 2e-6 for nudge in nudges]
    np.testing.assert_allclose(loss(point)[1], slopes, rtol=1e-5)


@pytest.mark.parametrize("freedom", [2.05, 3.0, 7.5, 500.0])
def test_garchs_shocks_are_students_quantiles(freedom):
    exact = stats.t.ppf((np.arange(2048, 4096) + 0.5) / 4096, freedom) / stats.t.std(freedom)
    np.testing.assert_allclose(baselines._upper_shocks(freedom, 4096), exact, rtol=1e-8)
