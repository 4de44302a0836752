"""The slow path: rank rewards beside scipy, and a revised forecast from start to end."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata

from bench import models
from bench.harness import OURS
from dualcast.ops import rank_rewards
from dualcast.pipeline.base import Request
from dualcast.slow.policy import FORECAST_TOKENS
from dualcast.slow.reviser import recent_items

PEER = "NumPy with scipy's rankdata"


def with_scipy(forecast, realised, volatility, horizon):
    """The equations and nothing else: no check for NaN or zero volatility."""
    scale, last = 2 * volatility * np.sqrt(horizon), len(forecast) - 1
    return (
        4 * ((rankdata(forecast / scale) - 1) / last - 0.5) * ((rankdata(realised / scale) - 1) / last - 0.5)
    )


@pytest.mark.parametrize("contender", [OURS, PEER])
@pytest.mark.parametrize(("rollouts", "target"), [(512, 5), (1_000_000, 1)])
def test_rank_rewards(bench, rollouts, target, contender):
    """In groups of eight that share an outcome, as in training."""
    count, random = bench.size(rollouts, toy=64), np.random.default_rng(0)
    volatility = random.uniform(0.008, 0.03, count // 8).repeat(8)
    forecast, realised = random.standard_t(5, count), random.standard_t(5, count // 8).repeat(8)
    columns = 8 * volatility * forecast, 8 * volatility * realised, volatility, np.full(count, 64.0)
    rank = rank_rewards if contender == OURS else with_scipy
    work = f"Rank rewards, {rollouts:,} rollouts"
    rewards = bench.time(work, contender, lambda: rank(*columns), target=target, items=(count, "rollouts"))
    np.testing.assert_allclose(rewards, with_scipy(*columns), atol=1e-12)


def test_revision(bench):
    """With the fast paths, the prompt and the final quantiles."""
    model = models.load(bench, held_acceptance=True, slow=True)
    prices = pd.Series(models.histories(1, 257)[0], pd.bdate_range(end="2024-07-01", periods=257))
    days = prices.index[-4:-1]
    news = pd.DataFrame(
        {"timestamp": days, "text": [f"{d:%A}: Acme raises its outlook as orders climb" for d in days]}
    )
    forecast = bench.time(
        "Slow path, one series", OURS, lambda: model.forecast(prices, models.HORIZON, news=news)
    )

    (revision,), reviser = forecast.revisions.values(), model.slow
    digest = reviser.prompter.digest(recent_items(forecast.histories[0], reviser.config))
    (outset,) = model.start(forecast.histories, models.HORIZON, np.empty(0), Request()).outsets
    question = reviser.question(outset, digest)
    (written,) = reviser.answer(reviser.writer(model.checkpoint.adapters["grpo"].adapter), [question])
    words = len(written.reply.rationale)
    bench.note(prompt_tokens=len(question.prompt), rationale_tokens=words, forecast_tokens=FORECAST_TOKENS)
    if bench.device.type == "cuda" and not bench.toy:
        bench.note(target="1.3 s: " + ("met" if bench.row.seconds <= 1.3 else "**missed**"))
    text = reviser.prompter.chat.decode(written.reply.rationale)
    assert revision.rationale == (text if written.reply.closed else f"{text} ...")
    assert models.uses_mini(bench) or words == reviser.config.rationale_tokens


def test_many_revisions(bench):
    model, count = models.load(bench, slow=True), bench.size(50, toy=2)
    prices = pd.DataFrame(
        models.histories(count, 257).T, pd.bdate_range(end="2024-07-01", periods=257)
    ).add_prefix("s")
    news = pd.DataFrame({"item_id": prices.columns, "timestamp": "2024-06-28"})
    news["text"] = news["item_id"] + " cuts its outlook as orders fall"
    model.forecast(prices[["s0"]], news=news)
    forecast = bench.time(
        f"Slow path, {count} series",
        OURS,
        lambda: model.forecast(prices, models.HORIZON, news=news, progress=False),
        items=(count, "series"),
        rounds=1,
        warm_up=False,
    )
    assert len(forecast.revisions) == count
