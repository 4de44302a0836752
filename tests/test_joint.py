"""Joint paths on markets whose dependence is known. A source of Student's t walks stands in for a model."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from dualcast import DualCast
from dualcast.data import as_prices, histories_at, market_named
from dualcast.data.alignment import DEPENDENCE_BARS
from dualcast.errors import InputError
from dualcast.ops.forecast import Marginals
from dualcast.results.forecast import Forecast
from dualcast.results.market import threads
from dualcast.seasonality_config import SeasonalityConfig

KNOWN = np.array(
    [
        [1, 0.8, 0.5, 0, -0.4],
        [0.8, 1, 0.4, 0, -0.3],
        [0.5, 0.4, 1, 0.2, -0.2],
        [0, 0, 0.2, 1, 0],
        [-0.4, -0.3, -0.2, 0, 1],
    ]
)


@dataclass
class Walks:
    """Like a model, it gives every series the same random numbers."""

    sizes: np.ndarray
    persistence: np.ndarray
    seasonality: SeasonalityConfig = field(default_factory=SeasonalityConfig)
    number: int = 1024
    moves: dict = field(default_factory=dict)

    def marginals(self, rows, steps, kept):
        return Marginals.of(self.log_returns(steps[-1])[rows], steps, kept)

    def log_returns(self, steps):
        shocks = np.random.default_rng(0).standard_t(6, (steps, self.number)) / np.sqrt(1.5)
        moves = self.sizes[:, :steps, None] * shocks
        for step in range(1, steps):
            moves[:, step] += self.persistence[:, None] * moves[:, step - 1]
        return moves.cumsum(1)


def prices_of(returns, stamps=None, names=None):
    stamps = pd.bdate_range(end="2024-06-14", periods=len(returns)) if stamps is None else stamps
    names = names or [f"S{at:04}" for at in range(returns.shape[1])]
    return pd.DataFrame(100 * np.exp(0.01 * returns.cumsum(0)), stamps, names)


def long(*frames):
    parts = [frame.rename_axis(index="timestamp", columns="item_id").stack().dropna() for frame in frames]
    return pd.concat(parts).rename("close").reset_index()


def forecast_of(*frames, horizon=10, sizes=0.01, persistence=0.0, **known):
    histories, failures, _ = histories_at(as_prices(long(*frames)), None, 4096, **known)
    assert not failures
    shape = len(histories), horizon
    source = Walks(np.broadcast_to(sizes, shape), np.full(shape[0], persistence))
    return Forecast(histories, [0.5], np.ones((*shape, 1)), np.ones(shape), None, None, source)


def one_factor(bars, series, correlation, seed=0):
    random = np.random.default_rng(seed)
    common, own = random.standard_normal((bars, 1)), random.standard_normal((bars, series))
    return np.sqrt(correlation) * common + np.sqrt(1 - correlation) * own


def with_known_correlations(seed):
    """Exactly, over the bars that are read."""
    shocks = np.linalg.qr(np.random.default_rng(seed).standard_normal((DEPENDENCE_BARS, 5)))[0]
    return np.tile(np.sqrt(DEPENDENCE_BARS) * shocks @ np.linalg.cholesky(KNOWN).T, (2, 1))


def correlations(forecast, step):
    return np.corrcoef(np.log(forecast.paths[..., step - 1]))


@pytest.fixture(scope="module")
def model(patch_checkpoint):
    return DualCast.from_pretrained(patch_checkpoint, device="cpu")


@pytest.mark.parametrize("seed", range(3))
def test_known_correlations_are_recovered(seed):
    returns = with_known_correlations(seed)
    forecast = forecast_of(prices_of(returns), horizon=64)
    for step in 1, 10, 64:
        assert np.abs(correlations(forecast, step) - KNOWN).max() < 0.05


def test_a_models_paths_keep_each_series_values_and_join_them(model):
    prices = prices_of(one_factor(1500, 3, 0.6))
    forecast = model.forecast(prices, 20, paths=1024)
    for at, name in enumerate(prices):
        alone = model.forecast(prices[[name]], 20, paths=1024)
        assert np.array_equal(forecast.quantiles[at], alone.quantiles[0])
        assert np.array_equal(np.sort(forecast.paths[at], 0), np.sort(alone.paths[0], 0))
    assert correlations(forecast, 20)[np.triu_indices(3, 1)] == pytest.approx([0.6] * 3, abs=0.07)
    assert np.array_equal(model.forecast(prices, 7, paths=1024).paths, forecast.paths[..., :7])
    assert np.array_equal(pickle.loads(pickle.dumps(forecast)).paths, forecast.paths)
    assert not np.array_equal(model.forecast(prices, 20, paths=1024, seed=1).paths, forecast.paths)


def test_dependence_reads_further_back_than_the_model_and_survives_faults_there(model, monkeypatch):
    returns = with_known_correlations(0)
    prices = prices_of(returns)
    prices.iloc[:600, 0] *= 4
    prices.iloc[530, 1] = -1
    monkeypatch.setattr(model, "context_on", lambda *_, **__: 129)
    forecast = model.forecast(long(prices), 64, paths=1024)
    assert len(forecast.histories[0].close) == 129
    for step in 1, 10, 64:
        assert np.abs(correlations(forecast, step) - KNOWN).max() < 0.05


def test_nothing_after_the_origin_changes_the_paths(model):
    prices = prices_of(one_factor(400, 3, 0.5))
    changed = prices.copy()
    changed.iloc[300:] *= prices_of(one_factor(100, 3, 0.0, seed=1)).to_numpy() / 100
    first, second = (model.forecast(own, 5, origin=prices.index[299]).paths for own in (prices, changed))
    assert np.array_equal(first, second)


@pytest.fixture
def two_blas_threads():
    """Set by a thread that has ended, as at start-up: threadpoolctl leaves a living thread's limit alone."""

    def elsewhere(work):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(work).result()

    limit = elsewhere(lambda: threadpool_limits(2, "blas"))
    yield threadpool_info()
    elsewhere(limit.restore_original_limits)


def test_threads_change_nothing_and_leave_blas_as_it_was(monkeypatch, request):
    prices = prices_of(one_factor(100, 300, 0.3))
    alone = forecast_of(prices, horizon=2).paths
    monkeypatch.setattr("torch.get_num_threads", lambda: 3)
    before = request.getfixturevalue("two_blas_threads")
    with ThreadPoolExecutor(3) as pool:
        found = pool.map(lambda own: own.scenarios(), [forecast_of(prices, horizon=2) for _ in range(3)])
        assert all(np.allclose(own, alone[..., 1].T / prices.to_numpy()[-1] - 1) for own in found)
        assert threadpool_info() == before


def test_blas_is_freed_when_the_last_to_leave_was_not_the_first_to_come(two_blas_threads):
    first, second = threads(), threads()
    with ThreadPoolExecutor(1) as pool:
        first.__enter__()
        pool.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert threadpool_info() != two_blas_threads
        pool.submit(second.__exit__, None, None, None).result()
    assert threadpool_info() == two_blas_threads


def test_a_lone_series_keeps_its_own_paths():
    forecast = forecast_of(prices_of(one_factor(100, 1, 0.0)))
    own = forecast.source.log_returns(10)
    np.testing.assert_allclose(forecast.paths[0], forecast.histories[0].close[-1] * np.exp(own[0].T))


@pytest.mark.parametrize(("bars", "series"), [(20, 2), (300, 6), (60, 100), (300, 600)])
def test_two_copies_move_together(bars, series):
    returns = one_factor(bars, series, 0.3)
    returns[:, -1] = returns[:, 0]
    forecast = forecast_of(prices_of(returns))
    assert min(correlations(forecast, step)[0, -1] for step in (1, 10)) > 0.995


@pytest.mark.parametrize(("bars", "series"), [(40, 200), (250, 700)])
def test_more_series_than_bars_leave_no_riskless_portfolio(bars, series):
    returns = one_factor(bars, series, 0.3)
    scenarios = forecast_of(prices_of(returns), horizon=1).scenarios().to_numpy()
    seen = np.corrcoef(returns.T).mean()
    assert scenarios.mean(1).std() == pytest.approx(0.01 * np.sqrt(seen), rel=0.1)
    # This one had no risk at all in the history.
    hedged = np.linalg.svd(returns - returns.mean(0))[2][-1]
    assert (scenarios @ hedged).std() > 0.75 * 0.01 * np.sqrt(0.7)


def test_sectors_stand_out_in_a_large_batch():
    sectors = np.random.default_rng(1).standard_normal((1000, 8)).repeat(25, 1)
    found = correlations(
        forecast_of(prices_of(np.sqrt(0.7) * one_factor(1000, 200, 3 / 7) + np.sqrt(0.3) * sectors)), 10
    )
    assert found[:25, :25][np.triu_indices(25, 1)].mean() == pytest.approx(0.6, abs=0.05)
    assert found[:25, 25:].mean() == pytest.approx(0.3, abs=0.05)


def test_correlations_that_have_changed_are_followed():
    returns = np.vstack([one_factor(2000, 10, 0.1), one_factor(250, 10, 0.7, seed=1)])
    assert correlations(forecast_of(prices_of(returns)), 1)[np.triu_indices(10, 1)].mean() > 0.6


def test_short_histories_and_halts_do_not_dilute_a_correlation():
    prices = prices_of(one_factor(600, 12, 0.6))
    prices.iloc[:-25, :3] = np.nan
    prices.iloc[:-1, 3:6] = prices.iloc[:-1, 3:6].mask(np.random.default_rng(0).random((599, 3)) < 0.15)
    prices.iloc[500:540, 6] = np.nan
    found = correlations(forecast_of(prices), 10)
    seen = np.log(prices).diff().corr().to_numpy()[:3, 7:].mean()
    assert min(seen, 0.6) - 0.05 < found[:3, 7:].mean() < max(seen, 0.6) + 0.05
    assert found[3:7, 7:].mean() == pytest.approx(0.6, abs=0.05)


def test_series_crash_together_more_than_normal_ones():
    scenarios = forecast_of(prices_of(one_factor(1000, 20, 0.3)), horizon=1).scenarios()
    crashes = (scenarios < scenarios.quantile(0.01)).to_numpy(float)
    together = (crashes.T @ crashes / crashes.sum(0))[np.triu_indices(20, 1)].mean()
    assert together > 0.11  # A normal copula gives 0.056.


def test_steps_keep_their_size_their_persistence_and_their_clustering():
    prices, sizes = prices_of(one_factor(500, 4, 0.5)), np.where(np.arange(24) == 5, 0.04, 0.01)
    moves = np.diff(np.log(forecast_of(prices, horizon=24, sizes=sizes).paths))
    assert moves.std(1).mean(0) == pytest.approx(sizes[1:], rel=0.25)
    calm = moves[..., 6:]
    assert abs(np.corrcoef(calm[..., 1:].ravel(), calm[..., :-1].ravel())[0, 1]) < 0.1
    assert np.corrcoef(abs(calm[..., 1:]).ravel(), abs(calm[..., :-1]).ravel())[0, 1] > 0.05
    moves = np.diff(np.log(forecast_of(prices, horizon=24, persistence=0.5).paths))
    assert np.corrcoef(moves[..., 1:].ravel(), moves[..., :-1].ravel())[0, 1] == pytest.approx(0.5, abs=0.08)


def test_an_earnings_move_is_the_companys_own():
    prices = prices_of(one_factor(600, 3, 0.6))
    events = pd.DataFrame({"item_id": ["S0000"], "timestamp": ["2024-06-14"], "timing": ["after_close"]})
    found = correlations(forecast := forecast_of(prices, events=events), 1)
    assert found[0, 1:] == pytest.approx([0.6 / 4] * 2, abs=0.08) and found[1, 2] > 0.5
    for config, size in (SeasonalityConfig(earnings=2), 2), (None, 1):
        found = correlations(replace(forecast, source=replace(forecast.source, seasonality=config)), 1)
        assert found[0, 1:] == pytest.approx([0.6 / size] * 2, abs=0.08)


def two_markets(names=(("A.T", "B.T"), ("C", "D"))):
    """Tokyo's close comes before 60% of a date's news. Over many bars every pair has a correlation of 0.7."""
    random, days = np.random.default_rng(0), pd.bdate_range("2014-01-01", "2024-06-14")
    early, late = random.standard_normal((2, len(days), 1)) * np.sqrt([0.4, 0.6])[:, None, None]
    commons = early + np.roll(late, 1), early + late
    return [
        prices_of(
            np.sqrt(0.7) * common + np.sqrt(0.3) * random.standard_normal((len(days), 2)), days, list(own)
        )
        for common, own in zip(commons, names, strict=True)
    ]


def on_sessions(prices, code):
    return prices.loc[market_named(code).sessions(*prices.index.to_numpy("M8[D]")[[0, -1]])]


@pytest.mark.parametrize("form", ["dates", "closing times", "one grid"])
def test_markets_with_other_holidays_and_closing_hours(form):
    tokyo, york = two_markets((("A", "B"), ("C", "D"))) if form == "one grid" else two_markets()
    if form != "one grid":
        tokyo, york = on_sessions(tokyo, "XTKS"), on_sessions(york, "XNYS")
    if form == "closing times":
        tokyo.index = market_named("XTKS").closes(tokyo.index.to_numpy("M8[D]")).tz_convert("UTC")
        york.index = market_named("XNYS").closes(york.index.to_numpy("M8[D]")).tz_convert("UTC")
    forecast = forecast_of(tokyo, york)
    assert not forecast.unaligned
    for step, across in (1, 0.7 * 0.4), (10, 0.7 * 0.94):
        found = correlations(forecast, step)
        assert found[:2, 2:].mean() == pytest.approx(across, abs=0.07)
        assert [found[0, 1], found[2, 3]] == pytest.approx([0.7, 0.7], abs=0.05)


def test_a_holiday_or_an_earlier_close_is_no_misalignment():
    tokyo, york = (on_sessions(own, code) for own, code in zip(two_markets(), ("XTKS", "XNYS"), strict=True))
    assert not forecast_of(tokyo[:"2024-05-06"], york[:"2024-05-06"]).unaligned  # Golden Week
    assert not forecast_of(tokyo, york[:-1]).unaligned  # A morning in New York
    assert set(forecast_of(tokyo[["A.T"]], york[:-2]).unaligned) == {"A.T"}


def test_what_cannot_be_aligned_is_named_and_refused(caplog):
    prices = prices_of(one_factor(300, 5, 0.9), names=["A", "B", "C", "halted", "weekly"])
    forecast = forecast_of(prices[["A", "B", "C"]], prices[["halted"]][:-1], prices[["weekly"]][::-5][::-1])
    assert forecast.unaligned == {
        "halted": "its last bar is at 2024-06-13, and the others' at 2024-06-14",
        "weekly": "its bars cover other spans of time than the others'",
    }
    found = correlations(forecast, 1)
    assert "halted" in caplog.text and "weekly" in caplog.text
    assert found[0, 1] > 0.8 and np.abs(found[3:, :3]).max() < 0.15 and abs(found[3, 4]) < 0.15
    for stray in forecast.unaligned:
        with pytest.raises(InputError, match=f"cannot be aligned with the others: {stray} "):
            forecast.risk({"A": 0.4, "B": 0.4, stray: 0.2})
    assert len(forecast.risk({"A": 0.5, "B": 0.5})) == 6 * 4


def test_a_price_that_never_moves_does_no_harm(model):
    prices = prices_of(one_factor(200, 3, 0.6)).assign(S0001=100.0)
    forecast = model.forecast(long(prices), 4, paths=512)
    assert np.isfinite(forecast.paths).all()
    assert np.corrcoef(forecast.paths[[0, 2], :, -1])[0, 1] == pytest.approx(0.6, abs=0.12)
