"""Forecasts in other processes, after this one has used two threads. The timeouts only catch a hang."""

import multiprocessing
import re
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
import torch

from dualcast import DualCast
from dualcast.distributed import ForkSafeLock
from dualcast.results.forecast import Forecast

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

PATIENCE = 300
INHERITED = {}


def wake_threads():
    """The tiny models might not."""
    torch.set_num_threads(2)
    assert torch.ones(1 << 20).sum() == 1 << 20


def forecast(folders, prices, news):
    """A fast forecast and a revised one. A forked child uses its parent's models."""
    wake_threads()
    fast, slow = INHERITED.get("models") or [DualCast.from_pretrained(f, device="cpu") for f in folders]
    return fast.forecast(prices, progress=False), slow.forecast(
        prices, news=news, mode="slow", progress=False
    )


@pytest.fixture(scope="module")
def job(patch_checkpoint, slow_checkpoint, walks, headlines):
    """Its arguments, and what it gives in this process."""
    threads, folders = torch.get_num_threads(), (patch_checkpoint, slow_checkpoint)
    INHERITED["models"] = [DualCast.from_pretrained(folder, device="cpu") for folder in folders]
    arguments = folders, walks[walks["item_id"] == "walk00"], headlines
    yield arguments, forecast(*arguments)
    INHERITED.clear()
    torch.set_num_threads(threads)


def in_a_pool(context, arguments):
    with context.Pool(1) as pool:
        return pool.apply_async(forecast, arguments).get(PATIENCE)


def in_an_executor(context, arguments):
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(1, context) as executor:
        try:
            return executor.submit(forecast, *arguments).result(PATIENCE)
        finally:  # Shutting down would wait for a worker that hangs.
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()


@pytest.mark.parametrize(
    ("method", "run"),
    [
        ("fork", in_a_pool),
        ("fork", in_an_executor),
        ("forkserver", in_an_executor),
        ("spawn", in_an_executor),
    ],
)
def test_another_process_gives_the_same_forecasts(job, method, run):
    arguments, expected = job
    wake_threads()
    fast, slow = run(multiprocessing.get_context(method), arguments)
    assert np.array_equal(fast.quantiles, expected[0].quantiles)
    assert np.array_equal(slow.quantiles, expected[1].quantiles)
    assert list(slow.revisions) == ["walk00"]


def test_a_child_forked_while_another_thread_forecasts_does_not_hang(job):
    arguments, expected = job
    done = threading.Event()

    def keep_forecasting():
        while not done.is_set():
            forecast(*arguments)

    (thread := threading.Thread(target=keep_forecasting)).start()
    try:
        for _ in range(4):
            fast, slow = in_a_pool(multiprocessing.get_context("fork"), arguments)
            assert np.array_equal(fast.quantiles, expected[0].quantiles)
            assert np.array_equal(slow.quantiles, expected[1].quantiles)
    finally:
        done.set()
        thread.join()


def are_free():
    """Asked from a new thread, since a lock may be re-entrant."""
    with ThreadPoolExecutor(1) as other:
        return other.submit(lambda: all(own.acquire(False) for own in INHERITED["locks"]())).result()


def test_held_locks_are_free_in_a_child():
    lock = ForkSafeLock()
    cached = [own for own in vars(Forecast).values() if isinstance(own, cached_property)]
    INHERITED["locks"] = lambda: [own.lock for own in (lock, *cached) if hasattr(own, "lock")]
    with ExitStack() as held:
        for own in INHERITED["locks"]():
            held.enter_context(own)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply_async(are_free).get(PATIENCE)


def test_no_module_makes_a_lock_that_a_fork_would_strand():
    sources = (Path(__file__).parents[1] / "dualcast").rglob("*.py")
    makers = [path.name for path in sources if re.search(r"\bR?Lock\(", path.read_text())]
    assert makers == ["distributed.py"]


LATE_IMPORT = f"""
import multiprocessing, torch

def work():
    import dualcast
    return torch.ones(1 << 20).sum().item()

torch.set_num_threads(2)
torch.ones(1 << 20).sum()
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(work).get({PATIENCE}))
"""


def test_a_child_may_be_the_first_to_import_dualcast():
    result = subprocess.run([sys.executable, "-c", LATE_IMPORT], capture_output=True, text=True, check=True)
    assert float(result.stdout) == 1 << 20
