"""Whole forecasts with the default settings, from prices to quantiles."""

import subprocess
import sys
from itertools import cycle

import numpy as np
import pandas as pd
import pytest
import torch

from bench import models
from bench.harness import OURS
from bench.memory import resident_mb
from dualcast.decode import randomness
from dualcast.grammar import DECILES

# Chronos-2's history in prices, and its type. 257 prices are what dualcast-mini reads.
PEERS = {
    "Chronos-2": (257, torch.float32),
    "Chronos-2, bfloat16": (257, torch.bfloat16),
    "Chronos-2, 97 prices": (97, torch.float32),
}


@pytest.fixture(scope="module")
def model(settings):
    return models.load(settings, held_acceptance=True)


def with_chronos(length, dtype):
    pipeline = pytest.importorskip("chronos").Chronos2Pipeline.from_pretrained(
        "amazon/chronos-2", dtype=dtype
    )

    def forecast(closes):
        inputs = list(closes[:, -length:].astype(np.float32))
        return torch.cat(pipeline.predict_quantiles(inputs, models.HORIZON, list(DECILES))[0]).numpy()

    return forecast


def long_frame(closes):
    count, length = closes.shape
    days = pd.bdate_range(end="2025-12-31", periods=length)
    ids = np.repeat([f"s{i:05}" for i in range(count)], length)
    return pd.DataFrame({"item_id": ids, "timestamp": np.tile(days, count), "close": closes.ravel()})


@pytest.mark.parametrize("contender", [OURS, *PEERS])
@pytest.mark.parametrize("batched", [False, True])
def test_forecast(bench, model, batched, contender):
    if contender != OURS and not models.uses_mini(bench):
        pytest.skip("Chronos-2 is compared with dualcast-mini")
    count, rounds = (bench.size(256, toy=3), 3) if batched else (1, bench.size(31, toy=1))
    batches = np.split(models.histories(count * rounds, 257), rounds)
    if contender == OURS:
        queue = cycle(map(long_frame, batches))

        def forecast(prices):
            return model.forecast(prices, models.HORIZON, progress=False).quantiles
    else:
        queue, forecast = cycle(batches), with_chronos(*PEERS[contender])
    bench.time(
        f"Default forecast, horizon 64, {f'{count} series' if batched else 'one series'}",
        contender,
        lambda: forecast(next(queue)),
        target=0.2 if batched else 1,
        items=(count, "series"),
        rounds=rounds,
    )
    closes = np.concatenate(batches)[:31]
    if contender == OURS:
        sampler, size = model.sampler, min(count, model.sampler.decoder.runner.series_at_once)
        tokens = [sampler.encode(close)[0] for close in closes]
        chunks = [tokens[i : i + size] for i in range(0, len(tokens), size)]
        drawn = [sampler.trajectories(c, 4, [randomness.stream(0, t) for t in c]) for c in chunks]
        bench.note(
            **{name: float(np.mean([getattr(d, name) for d in drawn])) for name in ("passes", "acceptance")}
        )
    if models.uses_mini(bench):
        # Different models cannot agree exactly, but each band must be about that of a random walk.
        low, high = np.log(forecast(long_frame(closes) if contender == OURS else closes)[:, -1, [0, -1]]).T
        assert 0.5 < np.median((high - low) / (2.56 * 8 * np.diff(np.log(closes)).std(1))) < 1.5


def test_memory_over_repeated_calls(bench, model):
    queue = cycle(models.histories(200, 257))
    for _ in range(bench.size(10, toy=1)):
        model.forecast(next(queue), models.HORIZON)
    before = resident_mb()
    bench.time("200 calls in a row", OURS, lambda: model.forecast(next(queue), models.HORIZON), rounds=200)
    bench.note(memory_gained_MB=resident_mb() - before)
    assert resident_mb() - before < 50


MEASURED = """
import re, sys
from dualcast.cli import main
status = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
sys.exit(status)
"""


@pytest.mark.parametrize("series", [1, 5000])
def test_command(bench, tmp_path, series):
    if not (models.uses_mini(bench) and sys.platform == "linux"):
        pytest.skip("the command is timed with dualcast-mini, on Linux")
    prices, output = tmp_path / "prices.csv", tmp_path / "forecast.parquet"
    long_frame(models.histories(series, 257)).to_csv(prices, index=False)
    words = [
        sys.executable,
        "-c",
        MEASURED,
        "forecast",
        prices,
        "--horizon=64",
        "--device=cpu",
        "--output",
        output,
    ]
    peak_kb = bench.time(
        f"`dualcast forecast` from a cold start, {series:,} series",
        OURS,
        lambda: int(subprocess.check_output(words)),
        rounds=5 if series == 1 else 1,
        warm_up=series == 1,
    )
    bench.note(peak_memory_GB=peak_kb * 1024 / 1e9)
    assert len(pd.read_parquet(output)) == series * models.HORIZON


@pytest.mark.parametrize(
    ("work", "words"),
    [
        ("`dualcast --help`", ["-m", "dualcast", "--help"]),
        (
            "Importing torch, pandas and transformers' Llama",
            ["-c", "import pandas, transformers as t; t.LlamaModel"],
        ),
    ],
)
def test_start(bench, work, words):
    if not models.uses_mini(bench):
        pytest.skip("starting is timed with dualcast-mini")
    result = bench.time(
        work, OURS, lambda: subprocess.run([sys.executable, *words], capture_output=True), rounds=5
    )
    assert result.returncode == 0
