"""Two processes that forecast at once on the same two cores, with two threads each and with one."""

import multiprocessing
import os
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from bench.harness import OURS
from bench.prices import daily_prices
from dualcast import DualCast

THREADS = {OURS: 2, "dualcast, one thread each": 1}
"""The target, 0.834, lets the two-thread pair take 1.2 times as long."""
PATIENCE = 600

_worker = {}


def start(threads, cores, series):
    """torch is imported before dualcast here, so nothing can rest on a variable that it reads on loading."""
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(threads)
    _worker.update(model=DualCast.from_pretrained(device="cpu"), prices=daily_prices(series, 600))


def forecast(calls):
    for _ in range(calls):
        quantiles = _worker["model"].forecast(_worker["prices"], 64, progress=False).quantiles
    return quantiles


@pytest.mark.parametrize("contender", THREADS)
@pytest.mark.parametrize(("series", "calls"), [(1, 200), (256, 4)])
def test_two_processes(bench, series, calls, contender):
    if bench.device.type != "cpu" or not hasattr(os, "sched_setaffinity"):
        pytest.skip("this needs Linux, and times the CPU")
    series, calls = bench.size((series, calls), toy=(min(series, 2), 1))
    setup = THREADS[contender], sorted(os.sched_getaffinity(0))[:2], series
    with ExitStack() as stack:
        pools = [
            stack.enter_context(multiprocessing.get_context("spawn").Pool(1, start, setup)) for _ in "ab"
        ]

        def both():
            return [job.get(PATIENCE) for job in [pool.apply_async(forecast, [calls]) for pool in pools]]

        work = f"Two processes on two cores, each with {calls} forecasts of {series} series"
        results = bench.time(
            work, contender, both, target=0.834, items=(2 * calls * series, "series"), rounds=5
        )
    assert np.array_equal(*results)
