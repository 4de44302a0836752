"""The slow path's rank rewards beside scipy."""

import numpy as np
import pytest
from scipy.stats import rankdata

from bench.harness import OURS
from dualcast.ops import rank_rewards

TABLE = "operators"
PEER = "scipy"


def with_scipy(forecast, realised, volatility, horizon):
    """The equations and nothing else: no check for NaN or zero volatility."""
    scale, last = 2 * volatility * np.sqrt(horizon), len(forecast) - 1
    return (
        4 * ((rankdata(forecast / scale) - 1) / last - 0.5) * ((rankdata(realised / scale) - 1) / last - 0.5)
    )


@pytest.mark.parametrize("contender", [OURS, PEER])
def test_rank_rewards(bench, contender):
    """In groups of eight that share an outcome, as in training."""
    count, random = bench.size(512, toy=64), np.random.default_rng(0)
    volatility = random.uniform(0.008, 0.03, count // 8).repeat(8)
    forecast, realised = random.standard_t(5, count), random.standard_t(5, count // 8).repeat(8)
    columns = 8 * volatility * forecast, 8 * volatility * realised, volatility, np.full(count, 64.0)
    rank = rank_rewards if contender == OURS else with_scipy
    work = f"Rank rewards, {count} rollouts"
    rewards = bench.time(work, contender, lambda: rank(*columns), target=5)
    np.testing.assert_allclose(rewards, with_scipy(*columns), atol=1e-12)
