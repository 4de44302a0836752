"""The next bar at every origin: dualcast-mini from a table of prices, and the fastest peer."""

from importlib.util import find_spec

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view

from bench import bolt, prices
from bench.harness import OURS

TABLE = "forecasts"
PEER = "Chronos-Bolt-tiny, OpenVINO"


@pytest.mark.filterwarnings("ignore")
def test_rolling(bench, mini):
    if bench.device.type != "cpu":
        pytest.skip("the peer is compared with dualcast-mini, on a CPU")
    (count, origins), blocks = bench.size((128, 128), toy=(2, 3)), 3
    frames = [prices.daily_bars(count, 600 + origins, turn * origins) for turn in range(blocks + 1)]

    def ours(frame):
        return mini.rolling(frame, start=frame["timestamp"].iloc[-origins], progress=False)

    def windows(frame):
        closes = frame["close"].to_numpy(np.float32).reshape(count, -1)
        return sliding_window_view(closes, bolt.CONTEXT, 1)[:, -origins:].reshape(-1, bolt.CONTEXT)

    table, queue = ours(frames[0]), iter(frames[1:])
    each = {OURS: lambda: ours(next(queue))}
    if find_spec("chronos") and find_spec("openvino") and not bench.toy:
        first, *inputs = map(windows, frames)
        # Its settings are chosen on 512 windows, and it is then given that many at a time.
        peer, settings = bolt.under_openvino(first[:512], torch.get_num_threads(), False)
        each[PEER] = lambda: [peer(part) for part in inputs.pop().reshape(-1, 512, bolt.CONTEXT)]
    bench.race(f"The next bar at {count * origins:,} origins", each, blocks=blocks, targets={PEER: 6})
    for row in bench.rows:
        row.rate, row.unit = count * origins / row.seconds, "origins"
    if PEER in each:
        bench.note(PEER, hint=settings)

    known = table.dropna()
    assert len(table) == count * origins
    assert known["actual"].between(known["0.01"], known["0.99"]).mean() > bench.size(0.95, toy=0.5)
