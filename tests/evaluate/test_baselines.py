from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats

from dualcast.data import as_events
from dualcast.evaluate import baselines, scores
from dualcast.evaluate.baselines import Drift, Ewma, GarchT, GjrFhs, Har, NoChange, ScaledGarchT
from dualcast.evaluate.filtered import FilteredT
from dualcast.forecaster import History
from dualcast.grammar import DECILES
from tests.evaluate.markets import sessions

every_baseline = pytest.mark.parametrize(
    "model",
    [NoChange(), Drift(), Ewma(), GarchT(), ScaledGarchT(), GjrFhs(), Har(), FilteredT()],
    ids=lambda m: m.name,
)


def history(returns, level=100.0):
    close = level * np.exp(np.concatenate([[0], np.cumsum(returns)]))
    return History("x", close, pd.RangeIndex(len(close)))


def garch_returns(rng, series, bars, rise=0.1, fall=0.1):
    shocks = rng.standard_t(6, (bars, series)) * np.sqrt(4 / 6)
    variance = np.ones(series)
    for shock in shocks:
        shock *= np.sqrt(variance)
        variance = 0.03 + np.where(shock < 0, fall, rise) * shock**2 + 0.87 * variance
    return 0.01 * shocks.T


def test_gaussian_bands_read_97_prices():
    returns = np.concatenate([np.full(200, 0.5), np.tile([0.012, -0.008], 48)])
    past = history(returns)
    width = np.std(returns[-96:], ddof=1) * 2 * stats.norm.ppf(0.9)
    for model, centre in [(NoChange(), 0), (Drift(), 4 * 0.002)]:
        forecast = np.log(model.predict([past], 4, (0.5, 0.9))[0, -1] / past.close[-1])
        assert forecast == pytest.approx([centre, centre + width])


@pytest.mark.parametrize("model", [Ewma(), GarchT(), GjrFhs(), Har(), FilteredT()], ids=lambda m: m.name)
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


def test_gjr_finds_the_arch_packages_fit():
    from arch import arch_model

    for returns in garch_returns(np.random.default_rng(6), 4, 999, rise=0.03, fall=0.17):
        returns /= np.sqrt(np.mean(returns**2))
        theirs = arch_model(returns, mean="zero", o=1, dist="t", rescale=False).fit(disp="off")
        ours, variances = baselines._fit_gjr(returns)
        np.testing.assert_allclose(
            [ours.omega, ours.alpha, ours.gamma, ours.beta], theirs.params[:4], atol=2e-3
        )
        np.testing.assert_allclose(variances, theirs.conditional_volatility**2, rtol=1e-2)
        assert ours.variance == pytest.approx(theirs.forecast().variance.iloc[-1, 0], rel=5e-3)


def test_gjr_widens_after_a_fall_and_its_paths_lean_down():
    returns = garch_returns(np.random.default_rng(7), 1, 998, rise=0.0, fall=0.2)[0]
    pasts = [history(np.append(returns, last)) for last in (-0.04, 0.04)]
    fall, rise = (np.log(GjrFhs().predict([past], 16, (0.01, 0.99))[0] / past.close[-1]) for past in pasts)
    assert np.ptp(fall[0]) > 1.5 * np.ptp(rise[0])
    assert -fall[-1, 0] > 1.2 * fall[-1, 1]


def test_filtered_simulation_keeps_the_shape_of_past_shocks():
    past = history(0.01 * (1 - np.random.default_rng(8).exponential(size=999)))
    levels = np.array([0.025, 0.5, 0.975])
    forecast = 100 * np.log(GjrFhs().predict([past], 1, levels)[0, 0] / past.close[-1])
    np.testing.assert_allclose(forecast, 1 + np.log(levels), rtol=0.2)


def test_har_recovers_planted_weights():
    rng, ranges = np.random.default_rng(9), [1.0] * 66
    for surprise in rng.gamma(9, 1 / 9, 10_000):
        ranges.append(
            surprise * (0.1 + 0.2 * ranges[-1] + 0.4 * sum(ranges[-5:]) / 5 + 0.3 * sum(ranges[-22:]) / 22)
        )
    weights, _ = baselines._fit_har(np.array(ranges) / np.mean(ranges), Har.spans)
    np.testing.assert_allclose(weights, [0.1, 0.2, 0.4, 0.3, 0], atol=0.06)


def test_hars_paths_follow_its_recursion(monkeypatch):
    """With no surprises and returns of one size, each move is the range expected."""
    weights, ranges = np.array([0.1, 0.2, 0.3, 0.2, 0.2]), np.linspace(0.5, 1.5, 100)
    monkeypatch.setattr(baselines, "_fit_har", lambda own, spans: (weights, own))
    monkeypatch.setattr(baselines, "_symmetric_quantiles", lambda moves, levels: np.abs(moves))
    coming = list(ranges)
    for _ in range(80):
        coming.append(weights @ [1, *(np.mean(coming[-span:]) for span in Har.spans)])
    moves = Har().log_quantiles(ranges, 80, np.array([0.5]))
    np.testing.assert_allclose(moves[:, 0], coming[100:], rtol=1e-4)


def test_har_knows_volatility_better_with_ranges_and_manages_where_some_are_missing():
    rng = np.random.default_rng(10)
    volatility = 0.01 * np.exp(signal.lfilter([0.15], [1, -0.95], rng.normal(size=900)))
    inside = (volatility[:, None] * rng.normal(0, 0.2, (900, 25))).ravel().cumsum().reshape(900, 25)
    high, low, close = (100 * np.exp(own) for own in (inside.max(1), inside.min(1), inside[:, -1]))
    gappy = np.where(rng.random(900) < 0.2, np.nan, high)

    def error(highs):
        widths = []
        for stop in range(500, 900, 5):
            past = History("x", close[:stop], pd.RangeIndex(stop))
            past = past if highs is None else replace(past, high=highs[:stop], low=low[:stop])
            widths.append(
                np.log(Har().predict([past], 1, [0.9]).item() / close[stop - 1]) / stats.norm.ppf(0.9)
            )
        return np.sqrt(np.mean(np.log(widths / volatility[500::5]) ** 2))

    assert max(error(high), error(gappy)) < 0.95 * error(None)
    assert error(np.full(900, np.nan)) == error(None)


def test_har_ignores_bars_that_do_not_enclose_their_closes():
    close = 100 * np.exp(np.random.default_rng(3).normal(0, 0.01, 600).cumsum())

    def forecast(basis):
        bars = {} if basis is None else {"high": 1.01 * basis * close, "low": basis * close / 1.01}
        return Har().predict([History("x", close, pd.RangeIndex(600), **bars)], 5, [0.9]).tolist()

    assert forecast(np.linspace(1.2, 1, 600)) == forecast(None) != forecast(1)
    is_wrong = np.arange(600) == 597
    assert forecast(np.where(is_wrong, 2, 1)) == forecast(np.where(is_wrong, np.nan, 1))


def test_scaled_garch_knows_the_open():
    prices = sessions(1).iloc[:-14]
    past = History("x", prices["close"].to_numpy(), pd.DatetimeIndex(prices["timestamp"]))
    upper = np.log(ScaledGarchT().predict([past], 3, [0.9])[0, :, 0] / past.close[-1])
    np.testing.assert_allclose(upper, 0.002 * stats.norm.ppf(0.9) * np.sqrt([1, 26, 27]), rtol=0.2)


@pytest.mark.parametrize("point", [[0.1, 0.15, 0.7, 4.5], [0.1, 0.05, 0.2, 0.7, 4.5]])
def test_garchs_gradient_is_that_of_its_loss(point):
    returns = 100 * garch_returns(np.random.default_rng(5), 1, 200)[0]
    loss = baselines._GarchLikelihood(returns, asymmetric=len(point) == 5).loss
    point, nudges = np.array(point), 1e-6 * np.eye(len(point))
    slopes = [(loss(point + nudge)[0] - loss(point - nudge)[0]) / 2e-6 for nudge in nudges]
    np.testing.assert_allclose(loss(point)[1], slopes, rtol=1e-5)


@pytest.mark.parametrize("freedom", [2.05, 3.0, 7.5, 500.0])
def test_garchs_shocks_are_students_quantiles(freedom):
    exact = stats.t.ppf((np.arange(2048, 4096) + 0.5) / 4096, freedom) / stats.t.std(freedom)
    np.testing.assert_allclose(baselines._upper_shocks(freedom, 4096), exact, rtol=1e-8)


def test_filtered_t_gives_students_quantiles_after_steady_returns():
    returns, levels = 0.01 * np.random.default_rng(0).choice([-1, 1], 600), [0.01, 0.1, 0.5, 0.9]
    past = history(np.append(returns, np.tile([0.01, -0.01], 2)))
    forecast = np.log(FilteredT().predict([past], 1, levels)[0, 0] / past.close[-1])
    assert forecast == pytest.approx(0.01 * stats.t.ppf(levels, 5) * 0.6**0.5, rel=0.03, abs=1e-9)


def test_filtered_t_heeds_drift_events_and_ranges():
    random, days = np.random.default_rng(0), pd.bdate_range(end="2024-10-03", periods=601)
    plain = replace(history(random.normal(0, 0.01, 600)), timestamps=days)
    events = as_events(pd.DataFrame({"item_id": "x", "timestamp": ["2024-10-04"], "timing": "before_open"}))
    spread = np.where(np.arange(601) > 596, 1.06, 1.012)
    ranged = replace(plain, open=plain.close, high=plain.close * spread, low=plain.close / spread)
    fund = history(random.normal(2e-4, 2e-5, 600))
    forecast = np.log(FilteredT().predict([plain, replace(plain, events=events), ranged, fund], 20, DECILES))
    widths = np.ptp(forecast[:, 0], axis=1)
    assert widths[1] > 2 * widths[0] and widths[2] > 1.3 * widths[0]
    assert forecast[3, -1, scores.MEDIAN] - np.log(fund.close[-1]) == pytest.approx(20 * 2e-4, rel=0.05)


def test_filtered_t_covers_simulated_garch():
    returns = garch_returns(np.random.default_rng(3), 150, 531)
    actual = np.array([history(row).close[500:] for row in returns])
    forecast = FilteredT().predict([history(row[:499]) for row in returns], 32, (0.1, 0.9))
    assert scores.coverage(actual, forecast[..., 0], forecast[..., 1]).mean() == pytest.approx(80, abs=5)
