import numpy as np
import pandas as pd
import pytest
from scipy import signal

import dualcast
from dualcast.data import as_prices, histories_at
from dualcast.errors import InputError
from dualcast.evaluate import backtest
from dualcast.forecaster import Provenance
from tests.evaluate.markets import Spy, frame, walks


def verdicts(result, model, horizon="16"):
    card = result.scores["horizons"][horizon]["models"][model]
    found = [*map(card["against_no_change"].get, ("mape", "pinball")), card["direction"], card["rank_ic"]]
    return [comparison["verdict"] for comparison in found]


def test_a_random_walk_shows_no_edge():
    result = dualcast.backtest(walks(12, 700), [])
    assert list(result.scores["models"]) == ["no-change", "drift", "ewma"]
    assert not any("better" in verdicts(result, "drift", horizon) for horizon in ("16", "32", "64"))
    card = result.scores["horizons"]["16"]["models"]["no-change"]
    assert card["coverage"] == pytest.approx({"20": 20, "40": 40, "60": 60, "80": 80}, abs=6)
    assert card["direction"] is None and card["rank_ic"] is None


def test_a_planted_signal_is_found_and_pays():
    rng = np.random.default_rng(0)
    trend = signal.lfilter([0.0003], [1, -0.999], rng.normal(size=(12, 3000)))[:, -700:]
    result = backtest(frame(trend + rng.normal(0, 0.01, trend.shape)), [])
    assert verdicts(result, "drift") == ["better"] * 4
    cards = result.scores["horizons"]["16"]["models"]
    against = cards["no-change"]["against_best_other"]["pinball"]
    assert (against["model"], against["verdict"]) == ("drift", "worse")
    assert against["difference"] == pytest.approx(cards["no-change"]["pinball"] - cards["drift"]["pinball"])
    assert cards["drift"]["against_best_other"]["pinball"]["model"] != "drift"
    (spread,) = (row for row in result.scores["portfolios"] if row["strategy"] == "long-short")
    assert spread["sharpe"]["low"] > 0


def test_later_prices_change_no_forecast_and_no_earlier_equity():
    prices, cut = walks(), pd.Timestamp("2020-09-01")
    changed = prices.assign(close=prices["close"] * np.where(prices["timestamp"] > cut, 10, 1))
    results = [backtest(data, "garch-t", windows=8) for data in (prices, changed)]
    before, after = (
        r.to_frame().drop(columns="actual").set_index("origin").sort_index(kind="stable")[:cut]
        for r in results
    )
    assert len(before) > 0
    pd.testing.assert_frame_equal(before, after, check_exact=True)
    pd.testing.assert_frame_equal(*(result.equity[:cut] for result in results))


def test_a_batch_holds_one_origin_and_nothing_that_leads_to_the_future():
    spy, prices = Spy(context=120), walks()
    backtest(prices, spy, windows=300)
    origins = [{history.timestamps[-1] for history in batch} for batch in spy.batches]
    assert {len(origin) for origin in origins} == {1}
    assert [min(origin) for origin in origins] == sorted(map(min, origins))
    closes = prices.set_index(["item_id", "timestamp"])["close"]
    for history in spy.seen[::25]:
        assert history.close.base is None
        assert list(history.close) == list(closes[history.item_id][: history.timestamps[-1]].tail(120))


def test_origins_share_a_call_only_where_the_models_own_class_allows_it():
    class Independent(Spy):
        independent = True

    class Heir(Independent):
        pass

    models = [Independent(name="independent"), Heir(name="heir")]
    result = backtest(walks(), models, windows=600)
    together, apart = ([len(batch) for batch in model.batches] for model in models)
    assert (together, set(apart)) == ([6, 252, 162], {6})
    assert (result.quantiles["independent"] == result.quantiles["heir"]).all()


def test_a_model_that_overwrites_its_input_harms_no_other():
    class Vandal(Spy):
        def predict(self, histories, horizon, quantiles):
            for history in histories:
                history.close[:] = 1
            return super().predict(histories, horizon, quantiles)

    harmed, clean = (backtest(walks(), models, windows=50) for models in ([Vandal()], []))
    assert (harmed.quantiles["drift"] == clean.quantiles["drift"]).all()


def test_news_arrives_only_once_it_is_known():
    spy, prices = Spy(), walks(2)
    news = pd.DataFrame(
        {
            "item_id": "S000",
            "timestamp": pd.to_datetime(["2020-07-15 15:55", "2020-07-15 16:05"]).tz_localize(
                "America/New_York"
            ),
            "text": ["before the close", "after the close"],
        }
    )
    backtest(prices, spy, news=news, calendar="XNYS", start="2020-07-14", end="2020-07-17", horizons=1)
    known = {(h.item_id, h.timestamps[-1].day): list(h.news["text"]) for h in spy.seen}
    assert known["S000", 14] == known["S001", 16] == []
    assert known["S000", 15] == ["before the close"]
    assert known["S000", 16] == ["before the close", "after the close"]


@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Tokyo"])
def test_bare_dates_bound_origins_and_targets_by_whole_days(zone):
    stamps = pd.date_range("2024-01-01", periods=400, freq="h", tz=zone)
    table = backtest(walks(1, 400, stamps=stamps), [], start="2024-01-08", end="2024-01-14").to_frame()
    assert table["origin"].min() == pd.Timestamp("2024-01-08 00:00", tz=zone)
    assert table["timestamp"].max() == pd.Timestamp("2024-01-14 23:00", tz=zone)


def test_one_undated_series(tmp_path):
    result = backtest(walks(1)["close"].to_numpy(), [], output=tmp_path, start=200, horizons=[5])
    assert result.scores["protocol"]["windows"] == 95
    assert [row["strategy"] for row in result.scores["portfolios"]] == ["equal weight", "long"]
    assert result.scores["horizons"]["5"]["models"]["drift"]["rank_ic"] is None


def test_flat_prices_give_finite_results(tmp_path):
    result = backtest(frame(np.zeros((5, 200))), "garch-t", output=tmp_path, cost=0)
    assert result.scores["horizons"]["16"]["models"]["garch-t"]["pinball"] == 0
    assert (result.equity == 1).all().all()


def test_halts_and_delistings_leave_the_equity_curve_whole():
    prices = walks(3, 400).drop([*range(170, 180), *range(650, 800)])
    result = backtest(prices, [])
    assert np.isfinite(result.equity).all().all()
    assert result.equity.index[-1] > prices.query("item_id == 'S001'")["timestamp"].max()
    assert (result.equity["", "equal weight"].diff().iloc[2:] != 0).all()


def test_equal_weight_of_one_series_is_that_series_from_the_next_bar():
    prices = walks(1, 600)
    result = backtest(prices, [], cost=0)
    close = prices.set_index("timestamp")["close"][result.equity.index].iloc[1:]
    assert list(result.equity["", "equal weight"].iloc[1:]) == pytest.approx(list(close / close.iloc[0]))
    benchmark, years = result.scores["portfolios"][0], (close.index[-1] - close.index[0]).days / 365.25
    assert benchmark["turnover"] == pytest.approx(0.5 / years, rel=0.01)
    assert (1 + benchmark["annual_return"] / 100) ** years == pytest.approx(
        close.iloc[-1] / close.iloc[0], rel=0.01
    )


def test_a_negative_price_matters_only_where_it_is_used():
    prices = walks(1, 500, names=["WTI"])
    prices.loc[prices["timestamp"] == "2020-04-20", "close"] = -37.63
    with pytest.raises(InputError, match=r"WTI has a price of -37.63 at 2020-04-20.*--start"):
        backtest(prices, [], min_history=17)
    protocol = backtest(prices, [], min_history=17, start="2020-04-21", windows=20).scores["protocol"]
    assert (protocol["first_origin"], protocol["windows_refused"]) == ("2020-04-21", 0)


def test_a_split_leaves_out_the_windows_whose_history_holds_it_and_no_others(caplog):
    clean, day = walks(1), pd.Timestamp("2020-08-31")
    prices = clean.assign(close=clean["close"] / np.where(clean["timestamp"] >= day, 4, 1))
    whole, kept = (backtest(data, [], windows=40).to_frame() for data in (clean, prices))
    assert "S000" in caplog.text and "2020-08-31, like a 4:1 split" in caplog.text
    past = clean["timestamp"][clean["timestamp"] >= day].iloc[96]
    assert set(kept["origin"]) == {origin for origin in whole["origin"] if not day <= origin < past}
    assert (kept["actual"] < kept["last_close"] / 3).any()

    adjusted = backtest(prices, [], windows=40, jumps="adjust")
    for column in "actual", "0.9":
        returns = [frame[column] / frame["last_close"] for frame in (adjusted.to_frame(), whole)]
        np.testing.assert_allclose(*returns, rtol=1e-9)
    pd.testing.assert_frame_equal(adjusted.equity, backtest(clean, [], windows=40).equity)


def test_a_backtest_shows_the_histories_that_a_forecast_would():
    prices, spy = walks(2).assign(volume=1e6), Spy(context=120)
    prices.loc[150, "close"] /= 50
    events = pd.DataFrame({"symbol": ["S000"], "date": ["2021-06-01"], "time": ["amc"]})
    backtest(prices, spy, windows=12, events=events, jumps="keep")
    for batch in spy.batches:
        known = histories_at(as_prices(prices), batch[0].timestamps[-1], 120, events=events, jumps="keep")
        for shown in batch:
            (own,) = (history for history in known.histories if history.item_id == shown.item_id)
            assert shown.timestamps.equals(own.timestamps) and shown.events.equals(own.events)
            np.testing.assert_array_equal([shown.close, shown.volume], [own.close, own.volume])


def trained(until, series=("S001.US",)):
    return Spy(provenance=Provenance("2020-07-01", "2020-07-31", until, series))


def test_origins_up_to_the_end_of_validation_are_left_out():
    scores = backtest(walks(), trained("2020-09-15")).scores
    assert (scores["protocol"]["first_origin"], scores["label"]) == ("2020-09-16", "out-of-sample")


@pytest.mark.parametrize(
    ("prices", "series", "label"),
    [
        (walks(), ("s001.us",), "in-sample"),
        (walks(), (), "in-sample"),
        (walks(), ("AAPL",), "unseen series, overlapping dates"),
        (walks(1)["close"].to_numpy(), ("AAPL",), "undated prices, possibly in-sample"),
    ],
)
def test_overlap_is_refused_unless_asked_for_and_then_labelled(prices, series, label):
    model = trained("2024-06-30", series)
    with pytest.raises(InputError, match=r"2024-06-30.*--allow-in-sample"):
        backtest(prices, model)
    result = backtest(prices, model, allow_in_sample=True, windows=40)
    assert result.scores["label"] == result.scores["models"]["spy"]["label"] == label
    assert str(result).startswith(label.upper())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"horizons": [0]}, "from 1 to 256"),
        ({"horizons": [1.5]}, "whole numbers"),
        ({"horizons": 1.5}, "whole numbers"),
        ({"horizons": []}, "horizons"),
        ({"horizons": [256]}, "353 prices.*longest has 300"),
        ({"quantiles": [5]}, "between 0 and 1"),
        ({"quantiles": "0.05"}, "between 0 and 1"),
        ({"events_within": 1}, "needs --events"),
        ({"windows": 0}, "at least 1"),
        ({"cost": float("nan")}, "cost"),
        ({"risk_free": -100}, "risk_free"),
        ({"start": "2021-02-01"}, "earlier --start"),
        ({"start": "soon"}, "soon"),
        ({"end": "2019-01-01"}, "longest has 0 up to 2019-01-01"),
        ({"horizon": 5}, "no option horizon"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(InputError, match=message):
        backtest(walks(), [], **options)


@pytest.mark.parametrize(
    ("answer", "message"),
    [(np.ones((1, 64)), "shape"), (np.full((1, 64, 15), np.nan), "NaN.*'S000' at 2020"), ("up", "array")],
)
def test_a_bad_forecast_is_blamed_on_its_model(answer, message):
    with pytest.raises(InputError, match=f"spy.*{message}"):
        backtest(walks(1), Spy(predict=lambda *_: answer))
