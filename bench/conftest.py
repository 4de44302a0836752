"""Options and fixtures of the suites. harness.py says how to use them."""

from collections.abc import Generator
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch

from bench import report, store
from bench.harness import Bench, Settings
from bench.load import Server, started
from dualcast import DualCast
from dualcast.bench import machine

_ROWS = pytest.StashKey[list[store.Row]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="cpu or cuda")
    parser.addoption("--toy", action="store_true", help="tiny sizes, to check that the suites run")
    parser.addoption("--results", type=Path, help="a folder to save the rows in")


def pytest_configure(config: pytest.Config) -> None:
    """pytest-benchmark makes its folder even if nothing is to be saved there."""
    uses = "benchmark_save", "benchmark_autosave", "benchmark_compare"
    if not any(config.getoption(name, None) for name in uses):
        scratch = TemporaryDirectory()
        config.add_cleanup(scratch.cleanup)
        config.option.benchmark_storage = scratch.name


@pytest.fixture(scope="session")
def settings(pytestconfig: pytest.Config) -> Settings:
    return Settings(torch.device(pytestconfig.getoption("device")), pytestconfig.getoption("toy"))


@pytest.fixture
def bench(settings: Settings, request: pytest.FixtureRequest) -> Bench:
    torch.manual_seed(0)
    return Bench(settings.device, settings.toy, lambda: request.getfixturevalue("benchmark"))


@pytest.fixture(scope="session")
def mini() -> DualCast:
    return DualCast.from_pretrained(device="cpu")


@pytest.fixture(scope="session")
def server() -> Generator[Server]:
    with started("--device=cpu") as server:
        server.wait_for("is ready")
        yield server


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Function) -> Generator[None]:
    """Save a test's rows as soon as the test passes, so that a run cut short keeps what it measured."""
    yield
    timer = item.funcargs.get("bench")
    if not isinstance(timer, Bench) or not timer.rows:
        return
    table = store.GPU if timer.device.type == "cuda" else item.module.TABLE
    for row in timer.rows:
        row.table, row.date, row.versions = table, date.today().isoformat(), machine.versions()
    rows = item.config.stash.setdefault(_ROWS, [])
    rows += timer.rows
    store.set_ratios(rows)
    if folder := item.config.getoption("results"):
        store.save(folder, machine.hardware(timer.device) + (", toy sizes" if timer.toy else ""), rows)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    if rows := config.stash.get(_ROWS, []):
        terminalreporter.write_line("\n\n".join(report.tables(rows).values()))
