"""The cases of GRPO's rewards. They need no torch."""

import numpy as np

from dualcast.bench.case import Case, on_both, within
from dualcast.ops import rewards

_REFERENCE = "NumPy reference"


def _rollouts(rows: int) -> list[np.ndarray]:
    """Forecast, fast and realised returns, volatility and horizon, in groups of eight as in training."""
    random, group = np.random.default_rng(0), np.arange(rows) // 8
    volatility = random.uniform(0.008, 0.03, rows)[group]
    forecast, fast, realised = random.standard_t(5, (3, rows))
    returns = (8 * volatility * own for own in (forecast, fast[group], realised[group]))
    return [*returns, volatility, np.full(rows, 64.0)]


def improvement_rewards(rows: int) -> Case:
    return Case(on_both(rewards.improvement_rewards, *_rollouts(rows), reference=_REFERENCE), within(1e-12))


def rank_rewards(rows: int) -> Case:
    from scipy.stats import rankdata

    forecast, _, realised, volatility, horizon = _rollouts(rows)

    def with_scipy() -> np.ndarray:
        """The equations and nothing else: no check for NaN or zero volatility."""
        scale = 2 * volatility * np.sqrt(horizon)
        said, came = (rankdata(own / scale) - (rows + 1) / 2 for own in (forecast, realised))
        return 4 * said * came / max(rows - 1, 1) ** 2

    both = on_both(rewards.rank_rewards, forecast, realised, volatility, horizon, reference=_REFERENCE)
    return Case(both | {"scipy": with_scipy}, within(1e-12))


def format_rewards(rows: int, steps: int) -> Case:
    random = np.random.default_rng(0)
    # So few words that some triples repeat.
    rationales, closed = (
        random.integers(12, size=(rows, steps)).tolist(),
        (random.random(rows) < 0.9).tolist(),
    )
    return Case(on_both(rewards.format_rewards, rationales, closed, reference=_REFERENCE), within(1e-12))
