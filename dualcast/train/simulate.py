"""Simulated returns, which teach a model to read momentum, reversion, jumps and cycles in its context."""

import numpy as np
from scipy.signal import lfilter

KINDS = ("momentum", "reversion", "jumps", "cycles")
_BURN_IN = 200


def simulate(random: np.random.Generator, length: int, kind: str | None = None) -> np.ndarray:
    """Log returns [length] with clustered volatility and fat tails. Their spread is about 1."""
    kind = kind or random.choice(KINDS, p=(0.5, 0.14, 0.14, 0.22))
    total = length + _BURN_IN
    log_volatility = sum(
        _autoregression(random.standard_normal(total), random.uniform(*memory)) * random.uniform(0.05, 0.35)
        for memory in ((0.7, 0.93), (0.97, 0.997))
    )
    shocks = random.standard_t(random.uniform(3.5, 12), total) * np.exp(log_volatility)
    if kind == "momentum":
        returns = _autoregression(shocks, random.uniform(0.15, 0.75))
    elif kind == "reversion":
        # The log price is pulled back to a level, and quotes bounce around it.
        level = lfilter([1], [1, -random.uniform(0.9, 0.99)], shocks)
        returns = np.diff(level + random.uniform(0, 0.7) * random.standard_normal(total), prepend=0.0)
    elif kind == "cycles":
        # Risk arrives on a timetable, as at a market's open or a company's report, and then fades.
        period = int(random.integers(20, 101))
        age = (np.arange(total) + random.integers(period)) % period
        fading = random.uniform(0, 2) * np.exp(-age / (period * random.uniform(0.03, 0.2)))
        returns = shocks * (1 + fading + (age == 0) * random.uniform(1, 7))
    else:
        jumps = random.random(total) < random.uniform(0.005, 0.03)
        returns = shocks + jumps * random.standard_normal(total) * random.uniform(3, 8)
    # Scaled on the burn-in, so that the window's early part says nothing extra about its late part.
    return returns[_BURN_IN:] / returns[:_BURN_IN].std()


def staled(random: np.random.Generator, returns: np.ndarray) -> np.ndarray:
    """The returns of a price that is not always quoted afresh. A fresh quote makes up what was missed."""
    if random.random() < 0.6:
        fresh = random.random(len(returns)) > random.uniform(0.2, 0.9)
    else:
        fresh = np.ones(len(returns), bool)
        for start in random.integers(len(returns), size=1 + len(returns) // 200):
            fresh[start : start + random.integers(4, 33)] = False
        returns = returns * np.where(fresh, 1, random.random())  # Little may have happened in a halt.
    stale = np.zeros(len(returns))
    stale[fresh] = np.diff(returns.cumsum()[fresh], prepend=0)
    return stale


def _autoregression(shocks: np.ndarray, memory: float) -> np.ndarray:
    """An AR(1) series with the variance of its shocks."""
    return lfilter([np.sqrt(1 - memory**2)], [1, -memory], shocks)
