"""GRPO's rewards for a batch of rollouts, each from -1 to 1. The reference is in NumPy.

Returns are cumulative log returns. A rollout with no volatility, or with a value that is not finite, earns 0
and is left out of the others' ranks.
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import ArrayLike

from dualcast.errors import InputError
from dualcast.ops.backends import choose, native, thread_count


def improvement_rewards(
    forecast: ArrayLike,
    fast: ArrayLike,
    realised: ArrayLike,
    volatility: ArrayLike,
    horizon: ArrayLike,
    floor: float = 0.1,
    *,
    backend: str | None = None,
) -> np.ndarray:
    """Equations 6 and 7: the share of the fast forecast's error that is removed. All arrays are [N]."""
    forecast, fast, realised, volatility, horizon = _columns(forecast, fast, realised, volatility, horizon)
    if not floor > 0:
        raise InputError(f"floor must be positive, not {floor}")
    if choose("rewards", "cpu", backend) == "cpp":
        return native().improvement_rewards(forecast, realised, volatility, horizon, fast, floor)
    usable, (slow_error, fast_error) = _scaled(
        abs(forecast - realised), abs(fast - realised), volatility, horizon
    )
    rewards = np.zeros(len(usable))
    rewards[usable] = np.clip((fast_error - slow_error) / np.maximum(fast_error, floor), -1, 1)
    return rewards


def rank_rewards(
    forecast: ArrayLike,
    realised: ArrayLike,
    volatility: ArrayLike,
    horizon: ArrayLike,
    *,
    backend: str | None = None,
) -> np.ndarray:
    """Equations 8 to 10: whether each forecast ranks where its outcome does. Ties are averaged."""
    columns = _columns(forecast, realised, volatility, horizon)
    if choose("rewards", "cpu", backend) == "cpp":
        return native().rank_rewards(*columns, thread_count())
    from scipy.stats import rankdata

    usable, scaled = _scaled(*columns)
    rewards = np.zeros(len(usable))
    if (count := scaled.shape[1]) > 1:
        rewards[usable] = 4 * ((rankdata(scaled, axis=1) - 1) / (count - 1) - 0.5).prod(0)
    return rewards


def format_rewards(
    rationales: Sequence[Sequence[int]], closed: Sequence[bool], *, backend: str | None = None
) -> np.ndarray:
    """1 for a rationale of three tokens or more that the model closed itself.

    Twice the share of its token triples that repeat is taken off, and 2 if it holds a financial token.
    """
    if len(rationales) != len(closed):
        raise InputError(f"there are {len(rationales)} rationales and {len(closed)} values of closed")
    if choose("rewards", "cpu", backend) == "cpp":
        ids = np.fromiter(chain.from_iterable(rationales), np.int64)
        starts = np.cumsum([0, *map(len, rationales)], dtype=np.int64)
        return native().format_rewards(ids, starts, np.asarray(closed, dtype=bool))
    scores = [
        (ended and len(ids) >= 3) - 2 * repetition(ids) - 2 * any(token < 0 for token in ids)
        for ids, ended in zip(rationales, closed, strict=True)
    ]
    return np.maximum(np.array(scores, dtype=float), -1)


def repetition(ids: Sequence[int]) -> float:
    """The share of a text's token triples that occurred earlier in it."""
    triples = list(zip(ids, ids[1:], ids[2:], strict=False))
    return 1 - len(set(triples)) / len(triples) if triples else 0.0


def _columns(*values: ArrayLike) -> list[np.ndarray]:
    columns = [np.asarray(value, dtype=np.float64) for value in values]
    if columns[0].ndim != 1 or len({column.shape for column in columns}) > 1:
        raise InputError(f"rewards need arrays of one shape [N]; got {[list(c.shape) for c in columns]}")
    return columns


def _scaled(
    a: np.ndarray, b: np.ndarray, volatility: np.ndarray, horizon: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Which rollouts are usable, and their `a` and `b` as [2, usable] over twice the horizon's volatility."""
    with np.errstate(all="ignore"):
        scale = 2 * volatility * np.sqrt(horizon)
        scaled = np.stack([a, b]) / scale
    usable = (scale > 0) & np.isfinite(scale) & np.isfinite(scaled).all(0)
    return usable, scaled[:, usable]
