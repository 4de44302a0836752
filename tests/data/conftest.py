import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def write(tmp_path):
    """Write lines, text or bytes to a file, and return its path."""

    def write(content, name="MSFT.csv", encoding="utf-8"):
        if not isinstance(content, str | bytes):
            content = "\n".join(content) + "\n"
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return write


@pytest.fixture
def notes(caplog):
    caplog.set_level(logging.INFO, logger="dualcast")
    return caplog


@pytest.fixture(scope="session")
def sessions():
    """An exchange's trading days, as exchange-calendars itself gives them."""
    calendars = pytest.importorskip("exchange_calendars")
    return lambda name, first, last: calendars.get_calendar(name, start=first, end=last).sessions


@pytest.fixture(scope="session")
def samples():
    """Small invented files in the layouts of real ones."""
    return Path(__file__).with_name("samples")


@pytest.fixture(scope="session")
def bars():
    """Sixty days of one series, whose open follows the last close."""
    rng = np.random.default_rng(5)
    close = 50 * np.exp(rng.normal(0, 0.015, 60).cumsum())
    first = np.r_[50, close[:-1]] * np.exp(rng.normal(0, 0.002, 60))
    columns = {
        "open": first,
        "high": np.maximum(first, close) * (1 + rng.exponential(0.005, 60)),
        "low": np.minimum(first, close) * (1 - rng.exponential(0.005, 60)),
        "close": close,
        "volume": rng.lognormal(12, 0.5, 60).round(),
    }
    return pd.DataFrame(columns, pd.bdate_range("2024-01-15", periods=60, unit="us", name="date")).round(2)
