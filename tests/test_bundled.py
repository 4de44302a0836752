"""dualcast-mini as it ships, on its real backbone."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from arch.data import nasdaq, sp500, wti
from scipy.signal import lfilter

from dualcast import DualCast
from dualcast.cli import main
from dualcast.model.checkpoint import BUNDLED, Checkpoint
from dualcast.train.recipe import load_recipe
from tests.ops.test_forecast import whole


@pytest.fixture(scope="module")
def mini():
    return DualCast.from_pretrained(device="cpu")


def real_prices():
    closes = {
        "S&P 500": sp500.load()["Adj Close"],
        "NASDAQ": nasdaq.load()["Adj Close"],
        "WTI crude": wti.load()["DCOILWTICO"],
    }
    return pd.DataFrame(closes).loc["2015":"2018"]


def prices_of(returns):
    return 100 * np.exp(np.cumsum(returns, -1))


def band_width(forecast, step):
    return np.log(forecast.quantiles[:, step - 1, -1] / forecast.quantiles[:, step - 1, 0])


def test_it_is_small_and_its_card_has_the_validation_scores(mini):
    assert sum(file.stat().st_size for file in BUNDLED.iterdir()) < 15e6
    assert "us_daily" in mini.checkpoint.card
    assert mini.provenance.validation_end == "2024-06-30"


def test_the_demo_forecasts_simulated_prices_and_draws_them(tmp_path, capsys):
    assert main(["demo", "--plot", str(tmp_path / "demo.png")]) == 0
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
    shown = capsys.readouterr().out
    assert all(
        part in shown
        for part in ("Simulated Bank", "Simulated Oil, slow path", "[invented]", "a lower price")
    )
    assert "summary: The news means" in shown and "rationale" not in shown


def test_the_papers_model_is_small_follows_its_recipe_and_writes_in_the_demo(tmp_path, capsys):
    folder, recipe = BUNDLED.with_name("dualcast-mini-paper"), load_recipe("mini-paper").model
    assert sum(file.stat().st_size for file in folder.iterdir()) < 8e6
    saved = Checkpoint.load(folder.name).config
    assert (saved.vocabulary, saved.sampling, saved.slow) == (recipe.vocabulary, recipe.sampling, recipe.slow)
    assert saved.adapters == ("sft", "grpo") and saved.exit_layer is None
    assert main(["demo", "--model", folder.name, "--plot", str(tmp_path / "demo.png")]) == 0
    assert re.search(r"the model's rationale[^:]*: (\w+\W+){5}", capsys.readouterr().out)


def test_overnight_news_moves_the_next_bar_the_right_way_under_any_name(mini):
    close = real_prices()["NASDAQ"].dropna()["2017":"2017-06-13"]
    texts = {
        "good": "Acme quarterly profit tops Wall Street view, raises guidance",
        "bad": "Acme quarterly profit misses Wall Street view, lowers guidance",
        "routine": "Acme sponsors charity marathon",
    }
    for name in "ACME", "series_1":
        prices, found = close.to_frame(name), {}
        for kind, text in texts.items():
            news = pd.DataFrame({"timestamp": ["2017-06-13T20:30Z"], "text": [text]})
            assert not mini.forecast(prices, 1, news=news, calendar="XNYS").revisions
            found[kind] = mini.forecast(prices, 1, news=news, as_of="open", calendar="XNYS")
        good, bad, routine = found.values()
        assert good.median > routine.median > bad.median
        assert np.ptp(bad.band) > 1.3 * np.ptp(routine.band)


def test_it_reads_english_and_chinese_news_and_keeps_its_fast_forecast(mini):
    prices, texts = real_prices()[["NASDAQ"]], ["Chip makers warn of falling orders", "芯片厂商警告订单下滑"]
    fast, rationales = mini.forecast(prices, 16), set()
    for text in texts:
        news = pd.DataFrame({"timestamp": ["2018-12-28"], "text": [text]})
        revision = mini.forecast(prices, 16, news=news, mode="slow").revisions["NASDAQ"]
        assert revision.items["text"].tolist() == [text]
        assert np.array_equal(revision.fast, fast.median[0])
        said = revision.to_dict()
        assert (said["rationale"], said["model_written_rationale"]) == (revision.rationale, "")
        rationales.add(revision.rationale)
    assert len(rationales) == 2


@pytest.mark.parametrize("volatility", [0.0005, 0.015, 0.08])
def test_bands_are_about_those_of_the_random_walk_that_it_is_shown(mini, volatility):
    returns = volatility * np.random.default_rng(0).standard_normal((6, 257))
    forecast = mini.forecast(prices_of(returns), 256)
    for step in (1, 16, 64, 256):
        assert 0.85 < np.mean(band_width(forecast, step)) / (2.563 * volatility * step**0.5) < 1.25


def test_recent_turmoil_widens_the_band(mini):
    shocks = np.random.default_rng(1).standard_normal((4, 257))
    volatility = np.r_[np.full(225, 0.01), np.full(32, 0.035)]
    stormy, calm = (mini.forecast(prices_of(shocks * v), 16) for v in (volatility, volatility[::-1]))
    assert (band_width(stormy, 16) > 1.5 * band_width(calm, 16)).all()


def test_returns_that_persist_get_wider_bands_than_the_same_returns_shuffled(mini):
    random = np.random.default_rng(2)
    returns = lfilter([0.012], [1, -0.6], random.standard_normal((6, 257)))
    trending, shuffled = (
        mini.forecast(prices_of(r), 64) for r in (returns, random.permuted(returns, axis=1))
    )
    assert band_width(trending, 64).mean() > 1.4 * band_width(shuffled, 64).mean()


def test_the_seed_barely_moves_the_median_and_never_the_next_bar(mini):
    forecasts = [mini.forecast(real_prices(), 64, seed=seed, quantiles=[0.01]) for seed in range(12)]
    medians = np.array([forecast.median[:, -1] for forecast in forecasts])
    assert np.mean(medians.std(0, ddof=1) / forecasts[0].paths[..., -1].std(1)) < 0.04
    assert all(np.array_equal(own.quantiles[:, 0], forecasts[0].quantiles[:, 0]) for own in forecasts)


@pytest.mark.parametrize("turmoil", [1, 6])
def test_no_path_runs_away_in_calm_or_in_a_crash(mini, turmoil):
    """The crash is like March 2020: three weeks of moves six times as large as before, mostly falls."""
    returns = 0.017 * np.random.default_rng(11).standard_t(5, (40, 257))
    returns[:, -16:] = turmoil * returns[:, -16:] - 0.006 * (turmoil - 1)
    ends = np.stack(
        [mini.forecast(prices_of(returns), 10, seed=seed, paths=4096).scenarios() for seed in range(5)]
    )
    volatility, short_book = ends.std(1), np.sort(ends[..., :10].mean(-1))[:, -41:].mean(1)
    assert (volatility.max(0) / volatility.min(0)).max() < 1.25
    assert short_book.max() / short_book.min() < 1.2


def test_stale_closes_keep_most_of_the_tails_of_the_fresh_ones(mini):
    """The 98% band misses about 3.7% of these. That of a model that never saw stale closes misses 6%."""
    random = np.random.default_rng(12)
    prices = pd.DataFrame(prices_of(0.015 * random.standard_t(5, (3000, 258))))
    stale = prices.where(random.random(prices.shape) < 0.2).ffill(axis=1).bfill(axis=1).to_numpy()
    forecast = mini.forecast(stale[:, :-1], 1, quantiles=[0.01, 0.99], jumps="keep")
    (low, high), actual = (
        forecast.quantiles[:, 0].T,
        stale[[int(own) for own in forecast.item_ids], -1],
    )
    assert len(actual) > 2900 and np.mean((actual < low) | (actual > high)) < 0.042


def test_the_fans_edges_are_smooth(mini):
    """From step 5 on, each edge moves outwards, and its slope changes at only a few steps."""
    forecast = mini.forecast(
        prices_of(0.015 * np.random.default_rng(13).standard_normal((9, 257))), 64, quantiles=[0.025, 0.975]
    )
    slopes = np.diff(np.log(forecast.quantiles[:, 4:]), axis=1) / np.diff(np.sqrt(np.arange(5, 65)))[:, None]
    assert (slopes * [-1, 1] > 0).all()
    assert ((abs(np.diff(slopes, axis=1)) > 0.01 * abs(slopes[:, 1:])).sum(1) <= 4).all()


def test_between_knots_quantiles_are_near_those_of_the_walks_even_across_an_event(mini, walks):
    ((_, (tables, readouts, dynamics, *_)),) = mini.forecast(walks[:700], 64).source.parts
    scales, levels = np.ones_like(dynamics.scales), np.array([0.025, 0.1, 0.5, 0.9, 0.975])
    scales[:, 6], scales[:, 40] = 4, 4
    ours = whole(tables, readouts, dynamics._replace(scales=scales), 0, 32_768, 64, levels)
    errors = (ours.quantiles[0] - np.quantile(ours.walks[0], levels, 1).T) / ours.walks[0].std(
        1, keepdims=True
    )
    assert abs(errors).max() < 0.15 and abs(errors).mean() < 0.03


def test_a_cash_funds_drift_is_followed(mini):
    prices = prices_of(1e-4 * (1 + np.random.default_rng(3).standard_normal((200, 257 + 32))))
    band = mini.forecast(prices[:, :257], 32).band
    assert np.mean((band[:, 0] < prices[:, -1]) & (prices[:, -1] < band[:, 1])) > 0.7


@pytest.mark.parametrize(("planted", "low", "high"), [(0.5, 0.3, 0.6), (0.0, -0.03, 0.03)])
def test_the_median_follows_persistence_only_where_there_is_some(mini, planted, low, high):
    returns = lfilter([0.012], [1, -planted], np.random.default_rng(4).standard_normal((200, 257)))
    prices = prices_of(returns)
    moves = np.log(mini.forecast(prices, 1).median[:, 0] / prices[:, -1])
    assert low < np.polyfit(returns[:, -1], moves, 1)[0] < high


def test_a_shock_widens_the_first_bars_most_and_a_fall_more_than_a_rise(mini):
    returns = 0.012 * np.random.default_rng(5).standard_normal((20, 257))
    quiet, fall, rise = (
        mini.forecast(prices_of(np.c_[returns[:, :-1], [last] * 20]), 16) for last in (0, -0.06, 0.06)
    )
    first, later = (np.mean(band_width(fall, step) / band_width(quiet, step)) for step in (1, 16))
    assert first > later > 1.05
    assert band_width(fall, 1).mean() > 1.05 * band_width(rise, 1).mean()


def test_volatility_carries_over_from_one_patch_to_the_next(mini):
    paths = mini.forecast(
        prices_of(0.015 * np.random.default_rng(6).standard_normal(257)), 32, paths=16_384
    ).paths[0]
    sizes = abs(np.diff(np.log(paths)))  # Column 14 is the first patch's last bar.
    within, across = (np.corrcoef(sizes[:, at], sizes[:, at + 1])[0, 1] for at in (9, 14))
    assert across > 0.5 * within > 0.02


def test_a_new_listings_run_of_limit_moves_is_not_carried_on(mini):
    forecast = mini.forecast(prices_of(np.log(1.1) + 1e-4 * np.random.default_rng(0).standard_normal(18)), 32)
    assert forecast.band[0, 0] < forecast.histories[0].close[-1] < forecast.band[0, 1]


@pytest.mark.parametrize("still", [8, 15, 16, 24])
def test_a_price_that_stands_still_for_weeks_keeps_most_of_its_band(mini, still):
    """A halted price may move by all that it has missed."""
    returns = 0.015 * np.random.default_rng(8).standard_normal((10, 257))
    moving, halted = (
        mini.forecast(prices_of(returns * (np.arange(257) < 257 - own)), 16) for own in (0, still)
    )
    assert 0.7 < np.mean(band_width(halted, 16) / band_width(moving, 16)) < 1.2


@pytest.mark.parametrize("fault", ["no open", "another basis", "nearly the same basis"])
def test_ranges_that_would_mislead_are_not_used(mini, fault):
    close = prices_of(0.015 * np.random.default_rng(9).standard_normal(257))
    opening = np.r_[close[0], close[:-1]]
    bars = {
        "open": opening,
        "high": np.maximum(opening, close) * 1.005,
        "low": np.minimum(opening, close) / 1.005,
    }
    factor = {"no open": 1, "another basis": 2, "nearly the same basis": 1.02}[fault]
    closes = pd.DataFrame({"item_id": "a", "timestamp": pd.bdate_range("2024", periods=257), "close": close})
    faulty = closes.assign(**{name: factor * values for name, values in bars.items()})
    faulty = faulty.drop(columns="open") if fault == "no open" else faulty
    assert np.array_equal(mini.forecast(faulty).quantiles, mini.forecast(closes).quantiles)
    assert not np.array_equal(mini.forecast(closes.assign(**bars)).quantiles, mini.forecast(closes).quantiles)


def test_a_price_on_a_coarse_tick_keeps_its_moves(mini):
    forecast = mini.forecast(np.where(np.arange(257) % 45 == 44, 0.06, 0.05), 32)
    assert not forecast.notes
    assert forecast.band[0, 1] > 1.02 * forecast.band[0, 0]


def test_two_bars_a_day_get_the_bands_of_their_returns(mini):
    stamps = pd.bdate_range("2024", periods=200).repeat(2) + pd.to_timedelta(["10:30:00", "15:00:00"] * 200)
    close = prices_of(0.01 * np.random.default_rng(10).standard_normal(400))
    dated, plain = (band_width(mini.forecast(own, 32), 32) for own in (pd.Series(close, stamps), close))
    assert dated == pytest.approx(plain, rel=0.1)


def test_earnings_widen_their_own_bar(mini):
    prices = real_prices()[["NASDAQ"]]
    events = pd.DataFrame(
        {"item_id": "NASDAQ", "timestamp": ["2019-01-03"], "timing": "after_close", "kind": "earnings"}
    )
    plain, eventful = (mini.forecast(prices, 5, events=own, calendar="XNYS") for own in (None, events))
    np.testing.assert_allclose(eventful.quantiles[:, :2], plain.quantiles[:, :2], rtol=1e-3)
    assert band_width(eventful, 3) > 1.3 * band_width(plain, 3)


def test_a_fast_forecast_does_not_import_transformers():
    code = (
        "import sys, dualcast; dualcast.DualCast.from_pretrained(device='cpu').forecast([1.0, 1.01] * 20); "
        "sys.exit('transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_no_bit_depends_on_the_number_of_threads():
    """A server's workers have one each, and must answer as Python does."""
    code = (
        "import dualcast; model = dualcast.DualCast.from_pretrained(); "
        "print(model.forecast([[100 + n * n % k for n in range(99)] for k in (3, 7, 11)]).quantiles.tolist())"
    )
    one, two = (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"OMP_NUM_THREADS": threads})
        for threads in "12"
    )
    assert one == two


def test_its_forecasts_are_pinned():
    """They change only when the model is trained again. Then write tests/dualcast-mini.json anew."""
    model = DualCast.from_pretrained(device="cpu", precision="full")
    expected = json.loads((Path(__file__).parent / "dualcast-mini.json").read_text())
    for decode, values in pinned(model).items():
        np.testing.assert_allclose(values, expected[decode], rtol=2e-4)


def pinned(model):
    prices = prices_of(np.random.default_rng(7).standard_t(5, (3, 257)) * [[0.002], [0.012], [0.04]])
    return {
        decode: model.forecast(prices, 64, decode=decode, quantiles=[0.1, 0.5, 0.9]).quantiles[
            :, [0, 4, 15, 63]
        ]
        for decode in ("sample", "greedy")
    }


def test_a_series_does_not_depend_on_its_batch_or_level(mini):
    prices = real_prices()
    together, alone = mini.forecast(prices, 32), mini.forecast(prices[["NASDAQ"]] * 4, 32)
    np.testing.assert_allclose(
        alone.quantiles[0] / 4, together.quantiles[together.item_ids.index("NASDAQ")], 1e-12
    )


def test_full_precision_gives_nearly_the_same_bands(mini):
    full = DualCast.from_pretrained(device="cpu", precision="full")
    widths = [band_width(model.forecast(real_prices(), 16), 16) for model in (mini, full)]
    np.testing.assert_allclose(*widths, rtol=0.05)


@pytest.mark.parametrize("shock", [1, 8])
def test_a_book_of_close_relatives_has_their_risk_and_no_more_even_in_a_crash(mini, shock):
    random = np.random.default_rng(0)
    returns = 0.015 * random.standard_normal(600) * np.r_[np.ones(585), np.full(15, shock)]
    closes = prices_of(returns + 0.0005 * random.standard_normal((2, 600)))
    forecast = mini.forecast(
        pd.DataFrame(closes.T, pd.bdate_range(end="2024-06-28", periods=600), ["A", "B"]), 10, paths=4096
    )
    table = forecast.risk({"A": 0.5, "B": 0.5}, levels=[0.99]).set_index(["item_id", "step"])[["var", "es"]]
    ratios = table.loc["portfolio"] / (table.loc["A"] + table.loc["B"]) * 2
    assert ratios["es"].between(0.9, 1.005).all() and ratios["var"].between(0.9, 1.03).all()


@pytest.mark.parametrize("origin", ["2015-08-25", "2018-02-09", "2018-12-24"])
def test_marginal_figures_are_the_slopes_of_what_if(mini, origin):
    weights = {"S&P 500": 0.9, "NASDAQ": -0.4, "WTI crude": 0.2}
    report = mini.forecast(real_prices().ffill(), 10, origin=origin, paths=4096).risk_report(
        weights, [0.99], [1, 10]
    )
    table = report.to_frame().set_index("item_id")
    for name in weights:
        more, less = (report.what_if({name: size}).portfolio.figures[:2, :, 0] for size in (0.002, -0.002))
        own = table.loc[name, ["es"]].to_numpy()
        misses = table.loc[name, ["marginal_var", "marginal_es"]].to_numpy() - (more - less).T / 0.004
        assert (np.abs(misses) < 0.1 * own).all(), (name, misses / own)
