"""The dualcast-mini of format 1, against what the release that saved it forecast in float32."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dualcast import DualCast

SAVED = Path(__file__).parent / "format-1" / "dualcast-mini"
EXPECTED = json.loads(SAVED.with_suffix(".json").read_text())
STEPS = EXPECTED["steps"]
RETURNS = np.random.default_rng(7).standard_t(5, (257, 3)) * [0.002, 0.012, 0.04]
DAYS = pd.bdate_range(end="2024-07-01", periods=257)
PRICES = pd.DataFrame(100 * np.exp(RETURNS.cumsum(0)), DAYS, ["calm", "usual", "wild"])
NEWS = pd.DataFrame(
    {"item_id": ["usual"], "timestamp": ["2024-06-28"], "text": ["Acme raises its outlook as orders climb"]}
)


@pytest.fixture(scope="module")
def mini():
    return DualCast.from_pretrained(SAVED, device="cpu", precision="full")


def test_greedy_forecasts(mini):
    forecast = mini.forecast(PRICES, 64, decode="greedy")
    np.testing.assert_allclose(forecast.median[:, STEPS], EXPECTED["greedy"], rtol=1e-5)


def test_sampled_forecasts_and_a_revision(mini):
    forecast = mini.forecast(PRICES, 64, news=NEWS, quantiles=[0.1, 0.5, 0.9])
    # That release drew other random numbers, so the two agree only to within its sampling noise.
    now, then = np.log(forecast.quantiles[:, STEPS]), np.log(EXPECTED["sampled"])
    assert (abs(now - then) < 0.06 * np.ptp(then, axis=-1, keepdims=True)).all()
    assert "raising its outlook" in forecast.revisions["usual"].rationale
