import logging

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
