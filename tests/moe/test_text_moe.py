import pickle
import subprocess
import sys
from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dualcast import backtest, storage
from dualcast.data import as_news, histories_at
from dualcast.errors import CheckpointError, InputError
from dualcast.grammar import DECILES
from dualcast.pipeline.loading import load_model
from dualcast.pipeline.text_moe import TextMoE
from tests.test_joint import one_factor, prices_of
from tests.test_rolling import check_rows

ORIGIN = "2019-06-14"


def item(when, text, item_id="Acme"):
    return as_news(pd.DataFrame({"item_id": [item_id], "timestamp": [when], "text": [text]}))


def joined(*parts):
    return pd.concat(parts).sort_values("timestamp", kind="stable", ignore_index=True)


@settings(max_examples=8)
@given(bar=st.integers(20, 800), horizon=st.sampled_from([1, 9, 70]))
def test_nothing_after_the_origin_changes_a_forecast_or_its_explanation(model, market, bar, horizon):
    origin = market.days[bar]
    close = (origin + pd.Timedelta(hours=16)).tz_localize("America/New_York")

    def outcome(prices, news):
        seen = {"news": news, "origin": origin.date().isoformat(), "calendar": "24/5"}
        return model.forecast(prices, horizon, **seen).quantiles, model.explain(prices, horizon, **seen).items

    prices, news = market.prices, market.news
    other_prices = prices.assign(close=prices["close"].mask(prices["timestamp"] > origin, 7.0))
    late = close + pd.Timedelta(hours=9)
    other_news = news.assign(text=news["text"].mask(news["timestamp"] >= late, "Bolt meeting again"))
    before, after = outcome(prices, news), outcome(other_prices, joined(other_news, item(late, "Acme loss")))
    np.testing.assert_array_equal(before[0], after[0])
    pd.testing.assert_frame_equal(before[1], after[1])


def test_an_item_counts_only_if_it_precedes_the_origins_close(model, market):
    def medians(news):
        return model.forecast(market.prices, 8, news=news, origin=ORIGIN, calendar="XNYS").median

    plain = medians(None)
    np.testing.assert_array_equal(medians(item(f"{ORIGIN} 20:00Z", "profit soars")), plain)
    early = medians(item(f"{ORIGIN} 19:59Z", "profit soars"))
    assert (early[0] != plain[0]).all()
    np.testing.assert_allclose(early[1], plain[1], rtol=1e-6)


def test_a_model_trained_to_the_close_reads_later_news_with_its_last_bar(model, market):
    def forecast(when, **options):
        news = item(when, "profit soars")
        return model.forecast(market.prices, 8, news=news, origin=ORIGIN, calendar="XNYS", **options)

    before, after = forecast(f"{ORIGIN} 19:59Z"), forecast(f"{ORIGIN} 22:00Z", as_of="open")
    np.testing.assert_array_equal(before.median, after.median)
    assert not before.notes and "trained without --as-of open" in after.notes[0]
    assert after.as_of["Acme"] == pd.Timestamp("2019-06-17 13:00Z")
    assert "until 2019-06-17T09:00-04:00" in after.summary() and "until" not in before.summary()


def test_paths_are_joint(model):
    prices = prices_of(one_factor(1000, 4, 0.5), names=list("ABCD"))
    forecast = model.forecast(prices, 10)
    assert forecast.scenarios().corr().to_numpy()[np.triu_indices(4, 1)].mean() == pytest.approx(
        0.5, abs=0.05
    )
    risk = forecast.risk({"A": 0.5, "B": 0.5}, steps=[10]).groupby("item_id")["volatility"].first()
    assert risk["portfolio"] / risk[["A", "B"]].mean() == pytest.approx(np.sqrt(0.75), abs=0.04)
    assert 0 < forecast.touch({"A": 1.02 * prices["A"].iloc[-1]})["A"] < 1


@pytest.mark.parametrize("horizon", [1, 41, 256])
def test_quantiles_are_those_of_the_paths(model, market, horizon):
    forecast = model.forecast(market.prices, horizon, news=market.news)
    assert forecast.paths.shape == (2, 400, horizon)
    of_paths = np.quantile(np.log(forecast.paths), DECILES, axis=1, method="hazen").transpose(1, 2, 0)
    np.testing.assert_allclose(np.log(forecast.quantiles), of_paths)
    last = np.array([history.close[-1] for history in forecast.histories])
    np.testing.assert_allclose(forecast.rise, (forecast.paths[..., -1] > last[:, None]).mean(1))
    assert len(forecast.to_frame()) == 2 * horizon
    histories, *_ = histories_at(market.prices, None, model.context, news=market.news)
    np.testing.assert_array_equal(model.predict(histories, horizon, DECILES), forecast.quantiles)


def test_errors_go_on_growing_as_a_walk_past_the_stored_steps(model):
    spread = model.checkpoint.calibration.strays(False, 256, seed=0).std(0)
    assert spread[255] / spread[63] == pytest.approx(2, rel=0.15)


def test_the_errors_are_the_first_heads_and_then_go_on_as_the_longest_heads(model):
    calibration = model.checkpoint.calibration
    residuals = np.concatenate([[9], np.full(8, 5), np.full(32, 7), np.arange(64)]) * np.ones((2, 1, 1))
    strays = replace(calibration, residuals=residuals).strays(True, 10, seed=0)
    assert strays.tolist() == [[5] * 8 + [6, 7], [-5] * 8 + [-6, -7]]


@settings(max_examples=10)
@given(level=st.floats(1e-6, 1e9), power=st.floats(0.01, 10))
def test_a_forecast_scales_with_the_price_and_its_volatility(model, level, power):
    walk = np.random.default_rng(0).normal(0, 0.01, 40).cumsum()
    plain, scaled = (model.forecast(p, 9).quantiles for p in (np.exp(walk), level * np.exp(power * walk)))
    np.testing.assert_allclose(np.log(scaled / level) / power, np.log(plain), atol=1e-6)


def test_a_flat_series_stays_flat_and_a_short_one_is_named(model):
    prices = pd.DataFrame({"flat": np.full(20, 3.0), "short": [np.nan] * 15 + [1, 2, 3, 4, 5]})
    forecast = model.forecast(prices.set_axis(pd.bdate_range("2020-01-01", periods=20)), 5)
    np.testing.assert_allclose(forecast.quantiles, 3.0)
    assert list(forecast.failures) == ["short"]


def test_with_no_weight_on_text_news_changes_nothing(model, market):
    calibration = model.checkpoint.calibration
    deaf = TextMoE(replace(model.checkpoint, calibration=replace(calibration, weights=np.eye(2)[:, [0] * 4])))
    quantiles = [deaf.forecast(market.prices, news=news).quantiles for news in (market.news, None)]
    np.testing.assert_array_equal(*quantiles)
    items = deaf.explain(market.prices, news=market.news).items
    assert not items["effect"].any()
    assert items["raw_effect"].all()


@pytest.mark.parametrize(
    "wrong", [{"horizon": 0}, {"seed": -1}, {"quantiles": [1.5]}, {"origin": "2018-01-03"}]
)
def test_a_wrong_request_is_an_input_error(model, market, wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        model.forecast(market.prices, **wrong)


def test_an_items_effect_is_what_leaving_it_out_of_the_news_does(model, market):
    def ends(news):
        return model.forecast(market.prices, 9, news=news, origin=ORIGIN).median[0, -1]

    items = model.explain(market.prices, 9, news=market.news, origin=ORIGIN).items.query("item_id == 'Acme'")
    assert len(items) == 4
    assert items["effect"].abs().is_monotonic_decreasing
    for row in items.itertuples():
        without = market.news[market.news["timestamp"] != row.timestamp]
        assert row.effect == pytest.approx(100 * (ends(market.news) / ends(without) - 1), abs=1e-4)


def test_expert_shares_add_up_and_two_are_routed_at_the_origin(model, market):
    experts = model.explain(market.prices, news=market.news).experts
    layers = experts[experts["expert"] != "shared"].groupby(["item_id", "layer"])
    assert len(experts) == 2 * 2 * 9
    np.testing.assert_allclose(layers[["share", "text_share"]].sum(), 1)
    assert (layers["origin_weight"].agg(np.count_nonzero) == 2).all()


def test_the_printed_explanation_holds_no_control_character(model, market):
    name = "Ac\x1b[2Jme"
    prices = market.prices.assign(item_id=market.prices["item_id"].astype(str).replace("Acme", name))
    news = item("2019-06-12 10:00Z", "profit \x1b]0;title\x07 soars \u202e", "Acme").assign(item_id=name)
    text = str(model.explain(prices, news=news, origin=ORIGIN))
    assert "profit \\x1b]0;title\\x07 soars" in text
    assert "Bolt: no text was read" in text
    assert text.replace("\n", "").isprintable()


def test_a_saved_model_loads_after_a_move_and_is_not_overwritten(model, market, tmp_path):
    model.save_pretrained(tmp_path / "a")
    loaded = load_model((tmp_path / "a").rename(tmp_path / "b"))
    assert loaded.fingerprint == model.fingerprint != model.forecaster(seed=1).fingerprint
    np.testing.assert_array_equal(
        *(m.forecast(market.prices, news=market.news).paths for m in (model, loaded))
    )
    with pytest.raises(InputError, match="not empty"):
        model.save_pretrained(tmp_path / "b")


def test_settings_that_do_not_fit_the_tensors_are_an_error(model, tmp_path):
    model.save_pretrained(tmp_path)
    config, tensors = storage.load_part(tmp_path, "moe", type(model.config))
    storage.save_part(tmp_path, "moe", asdict(config) | {"expert_width": 10**9}, tensors)
    with pytest.raises(CheckpointError, match="do not fit"):
        TextMoE.from_pretrained(tmp_path)


def test_a_folder_holds_the_kind_of_model_that_was_last_written(model, revising, tmp_path):
    for saved, other in ((model, revising), (revising, model), (model, revising)):
        saved.save_pretrained(tmp_path, overwrite=True)
        assert type(load_model(tmp_path)) is type(saved)
        with pytest.raises(CheckpointError, match=f"holds a {type(saved).__name__}"):
            type(other).from_pretrained(tmp_path)


@pytest.mark.parametrize("calendar", ["XNYS", "XSHG"])
def test_a_backtest_gives_an_item_the_bar_that_a_forecast_does(model, market, calendar):
    """Noon in London is before New York's close and after Shanghai's."""
    prices = market.prices[:200].assign(item_id="Acme")
    origin = prices["timestamp"].iloc[-2]
    news = item(f"{prices['timestamp'].iloc[-3]:%Y-%m-%d} 12:00Z", "Acme soars")
    options = {"news": news, "calendar": calendar}
    result = backtest(prices, model, horizons=[1], start=origin, allow_in_sample=True, **options)
    forecast = model.forecast(prices, 1, origin=origin, **options)
    np.testing.assert_allclose(result.quantiles[model.name], forecast.quantiles, 1e-6)


def test_with_no_weights_the_median_is_exactly_the_last_price(model, market):
    saved = model.checkpoint
    silent = replace(saved, calibration=replace(saved.calibration, weights=0 * saved.calibration.weights))
    median = TextMoE(silent).forecast(market.prices, 70).median
    assert (median == market.prices.groupby("item_id")["close"].last().to_numpy()[:, None]).all()


def test_a_forecast_without_news_waits_for_no_text_library(model, market, tmp_path):
    model.save_pretrained(tmp_path / "model")
    market.prices.to_csv(tmp_path / "prices.csv", index=False)
    words = ["-m", "dualcast", "forecast", tmp_path / "prices.csv", "--model", tmp_path / "model"]
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *words], capture_output=True, text=True, check=True
    )
    imported = set(result.stderr.split())
    assert "torch" in imported
    assert not imported & {"transformers", "sentence_transformers", "scipy.signal", "sympy"}


def test_a_forecast_pickles_without_its_model(model, market):
    forecast = model.forecast(market.prices, 8)
    saved = pickle.dumps(forecast)
    assert b"torch" not in saved
    np.testing.assert_array_equal(pickle.loads(saved).paths, forecast.paths)


def test_each_rolling_row_is_the_single_forecast(model, market):
    known = {"news": market.news, "calendar": "24/5"}
    table = model.rolling(market.prices, 5, start=market.days[-12], **known)
    check_rows(model, table, market.prices, market.days[[-12, -7, -1]], 5, rtol=1e-5, **known)
