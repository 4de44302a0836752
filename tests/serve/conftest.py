from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest

from bench import load

DAYS = pd.bdate_range(end="2025-10-30", periods=700)


@pytest.fixture(scope="session")
def mini():
    from dualcast import DualCast

    return DualCast.from_pretrained()


@pytest.fixture(scope="session")
def bars():
    """Makes a long frame of related random walks, with whole bars."""

    def make(ids, seed=0, stamps=DAYS[-300:]):
        random = np.random.default_rng(seed)
        moves = random.normal(0, 0.01, (len(ids), len(stamps))) + random.normal(0, 0.008, len(stamps))
        frames = []
        for item_id, close in zip(ids, 50 * np.exp(moves.cumsum(1)), strict=True):
            opening, wicks = np.r_[close[0], close[:-1]], np.exp(random.exponential(0.004, (2, len(close))))
            high, low = np.maximum(opening, close) * wicks[0], np.minimum(opening, close) / wicks[1]
            columns = {"close": close, "open": opening, "high": high, "low": low}
            volume = random.lognormal(12, 0.3, len(close)).round()
            frames.append(
                pd.DataFrame({"item_id": item_id, "timestamp": stamps, **columns, "volume": volume})
            )
        return pd.concat(frames, ignore_index=True)

    return make


@pytest.fixture(scope="session")
def running():
    """Gives the one server of all these tests, and starts it again if a test has stopped it."""
    with ExitStack() as stack:
        servers = []

        def server():
            if not servers or servers[-1].process.poll() is not None:
                options = "--max-body=1", "--max-queue=8", "--max-series=100", "--max-streams=2"
                servers.append(stack.enter_context(load.started("--workers=1", "--access-log", *options)))
            servers[-1].wait_for("is ready")
            return servers[-1]

        yield server


@pytest.fixture
def server(running):
    return running()
