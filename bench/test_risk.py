"""Joint paths and a portfolio's risk, beside the forecasts that they are made from."""

from dataclasses import replace

import numpy as np
import pytest

from bench import models
from bench.harness import OURS
from bench.memory import watching_memory
from bench.test_forecast import long_frame

STEPS, BARS, FORECASTS = 10, 1000, "the forecasts themselves"


@pytest.fixture(scope="module")
def model(settings):
    return models.load(settings)


def market(series):
    """Shares in ten sectors."""
    random = np.random.default_rng(0)
    common = random.standard_normal((11, BARS))
    moves = (
        0.5 * common[10]
        + 0.4 * common[np.arange(series) % 10]
        + 0.77 * random.standard_normal((series, BARS))
    )
    return long_frame(100 * np.exp(0.015 * moves.cumsum(1)))


def is_joint(risk):
    """Independent series would leave a portfolio a far smaller share of their volatility."""
    volatility = risk.groupby("item_id")["volatility"].max()
    return 0.4 < volatility["portfolio"] / volatility.median() < 0.7


@pytest.mark.parametrize("contender", [OURS, FORECASTS])
@pytest.mark.parametrize("every_step", [True, False])
def test_risk(bench, model, contender, every_step):
    series = bench.size(500, toy=40)
    prices = market(series)
    work = f"{'Joint paths and risk' if every_step else 'Risk alone'}, {series} series, {STEPS} steps"

    def forecast():
        return model.forecast(prices, STEPS, progress=False)

    def risk():
        fresh = replace(made)
        assert not every_step or fresh.paths.size
        return fresh.risk("equal")

    if contender == OURS:
        made = forecast()
        assert is_joint(bench.time(work, contender, risk, items=(series, "series")))
    else:
        assert not bench.time(work, contender, forecast, target=1, items=(series, "series")).failures


def test_memory(bench, model):
    series, paths = bench.size((5000, 4096), toy=(40, 256))
    prices = market(series)

    def risk():
        return model.forecast(prices, STEPS, paths=paths, progress=False).risk("equal")

    with watching_memory() as readings:
        work = f"Forecasts and risk, {series:,} series, {paths:,} paths"
        assert is_joint(bench.time(work, OURS, risk, rounds=1, warm_up=False))
    added = max(readings) - readings[0]  # The process still holds the peers of earlier suites.
    bench.note(peak_memory_added_MB=round(added))
    assert bench.toy or added < 2500
