"""Scores of the tails, and coverage by condition."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from bench import false_edge
from dualcast.errors import InputError
from dualcast.evaluate import backtest, tails
from dualcast.evaluate.conditions import CALM, OPENING_BAR, OVERNIGHT, WILD
from dualcast.evaluate.panel import SHORTFALL, Settings
from dualcast.grammar import DECILES
from tests.evaluate.markets import Spy, frame, sessions, walks


@pytest.mark.parametrize("law", [stats.norm(), stats.t(6), stats.t(3)])
def test_three_quantiles_give_the_expected_shortfall(law):
    exact = law.expect(ub=law.ppf(0.025)) / 0.025
    assert tails.expected_shortfall(law.ppf(SHORTFALL)) == pytest.approx(exact, rel=0.02)


def test_fz0_is_lowest_at_the_true_quantile_and_shortfall():
    actual = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    truth = np.array([-1.96, -2.338])
    nudges = ([1, 1], [0.9, 1], [1.1, 1], [1, 0.9], [1, 1.1])
    best, *others = (tails.fz0(actual, *truth * nudge, 0.025).mean() for nudge in nudges)
    assert best == pytest.approx(np.log(2.338), abs=1e-3) and best < min(others)


def test_fz0_is_taken_where_every_model_with_bands_has_a_loss_in_its_tail():
    bands = np.tile([-0.02, -0.03, -0.04], (10, 1))
    rising = bands + 0.1 * (np.arange(10) < 2)[:, None]
    losses, rows = tails.joint_scores(np.zeros(10), {"a": bands, "b": rising, "path": bands[:, [0, 0, 0]]})
    assert list(losses) == ["a", "b"] and rows.sum() == 8 and (losses["a"] == losses["b"]).all()


def test_the_histogram_splits_a_tie():
    prices = {level: np.full(4, level) for level in DECILES}
    pit = tails.histogram(np.array([0.05, 0.5, 0.5, 0.95]), prices)
    assert pit["edges"] == [0, *DECILES, 1] and pit["shares"] == [25, 0, 0, 0, 25, 25, 0, 0, 0, 25]


def one_series(hits, copies=1):
    count = len(hits) * copies
    layout = tails.Overlaps(np.arange(count) // copies, 1.0, np.maximum(np.arange(count) - copies, -1))
    return tails.breach_tests(hits.repeat(copies), hits.repeat(copies), 0.01, layout)


def test_on_one_series_the_tests_are_the_textbooks():
    hits = np.zeros(5000, bool)
    hits[np.arange(70) * 70 + 5] = True
    hits[[6, 76, 146]] = True
    card = one_series(hits)
    kupiec = stats.power_divergence([73, 4927], [50, 4950], lambda_="log-likelihood").pvalue
    table = pd.crosstab(hits[:-1], hits[1:])
    bunching = stats.chi2_contingency(table, correction=False, lambda_="log-likelihood").pvalue
    assert (card["kupiec"], card["christoffersen"]) == pytest.approx((kupiec, bunching), rel=0.02)
    assert card["verdict"] == "too many"
    assert one_series(hits[:19])["verdict"] == "too little data"


def test_copies_of_a_series_add_no_evidence_and_runs_of_breaches_are_found():
    hits = np.arange(1000) % 250 < 3
    alone, copied = one_series(hits), one_series(hits, copies=10)
    assert copied["design_effect"] == pytest.approx(10)
    assert (copied["kupiec"], copied["christoffersen"]) == pytest.approx(
        (alone["kupiec"], alone["christoffersen"])
    )
    assert alone["verdict"] == "plausible" and alone["christoffersen"] < 1e-6


def test_a_breach_is_paired_with_the_last_outcome_known_of_its_series():
    windows = backtest(walks(3), [], horizons=[5]).windows
    earlier = tails.Overlaps.of(windows, 5).earlier
    later = earlier >= 0
    assert (later == (windows.origin >= windows.origin[0] + 5)).all()
    assert (windows.series[earlier] == windows.series)[later].all()
    assert (windows.origin[earlier] + 5 == windows.origin)[later].all()


def test_series_that_crash_together_seldom_fail_a_correct_model():
    settings = Settings(horizons=(1, 16), windows=1500)
    rates = false_edge.tail_study(false_edge.SHAPES["daily"], 100, settings=settings)
    assert (rates[["kupiec", "christoffersen"]] <= 8).all().all()
    assert (rates["plain_kupiec"] > 15).all()


def test_a_model_must_give_the_levels_that_it_is_asked_for():
    fixed = Spy(predict=lambda histories, horizon, _: Spy().predict(histories, horizon, DECILES))
    with pytest.raises(InputError, match=r"returned shape \(1, 1, 9\)"):
        backtest(walks(1), fixed, horizons=[1], windows=40)


def test_a_model_is_not_asked_for_levels_beyond_its_reach():
    result = backtest(walks(1), Spy(name="modest", lowest_level=0.01), horizons=[1], windows=40)
    modest, plain = map(result.scores["horizons"]["1"]["models"].get, ("modest", "no-change"))
    assert modest["tails"] == plain["tails"] and modest["at_step"]["fz0_long"] is None


def rows_of(result, scope="next_bar"):
    return {row["name"]: row for row in result.scores["conditions"][scope]}


def test_bands_that_miss_the_open_are_shown_on_the_markets_clock():
    """The dates span a change of the clocks, which moves the open in UTC."""
    result = backtest(sessions(2, 40), [], horizons=[3], windows=900)
    rows, table = rows_of(result), result.to_frame().query("model == 'no-change'")
    assert [name for name in rows if name.startswith("to ")][::12] == ["to 10:00", "to 16:00"]
    assert rows[OPENING_BAR]["models"] == rows["to 10:00"]["models"]
    assert (
        rows[OPENING_BAR]["models"]["no-change"]["80"]
        < 50
        < 85
        < rows["to 12:00"]["models"]["no-change"]["80"]
    )

    opens = table[(table["timestamp"].dt.tz_convert("America/New_York").dt.strftime("%R") == "10:00")]
    late, row = opens.query("step <= 2"), rows_of(result, "all_steps")[OVERNIGHT]
    assert row["prices"] == len(late)
    inside = late["actual"].between(late["0.1"], late["0.9"])
    assert row["models"]["no-change"]["80"] == pytest.approx(100 * inside.mean())


def test_event_bars_are_shown_and_can_be_sampled_alone():
    returns, days = (
        np.random.default_rng(0).normal(0, 0.01, (2, 400)),
        pd.bdate_range("2020-01-01", periods=400),
    )
    returns[0, 120::30] = 0.08
    events = pd.DataFrame({"item_id": "S000", "timestamp": days[119::30][:10], "timing": "after_close"})
    options = {"events": events.assign(kind="earnings"), "horizons": [1]}
    whole, only = (backtest(frame(returns), [], **options, events_within=bars) for bars in (None, 1))
    assert list(only.windows.origin) == list(range(119, 399, 30))
    for result in whole, only:
        row = rows_of(result)["earnings bars"]
        assert (row["prices"], row["models"]["no-change"]["80"]) == (10, 0)


def test_calm_and_wild_days_are_a_tenth_each_and_known_at_the_origin():
    rng = np.random.default_rng(1)
    returns = rng.normal(0, 0.01, (2, 500))
    independent = rows_of(backtest(frame(returns), [], horizons=[1]))
    returns *= np.exp(rng.normal(0, 0.7, (2, 100))).repeat(5, axis=1)
    clustered = rows_of(backtest(frame(returns), [], horizons=[1], jumps="keep"))
    for name in CALM, WILD:
        assert independent[name]["prices"] == pytest.approx(80, abs=25)
        assert independent[name]["models"]["no-change"]["80"] == pytest.approx(80, abs=12)
    assert (
        clustered[WILD]["models"]["no-change"]["80"] < 65 < 88 < clustered[CALM]["models"]["no-change"]["80"]
    )
