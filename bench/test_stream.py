"""A stream's update, beside the fastest peer and beside a forecast of the whole history; and its memory."""

from importlib.util import find_spec

import numpy as np
import psutil
import torch

from bench import bolt, prices
from bench.harness import OURS
from bench.test_forecast import OPENVINO
from bench.test_jobs import _on_a_cpu  # noqa: F401

TABLE = "forecasts"
BLOCKS = 5


def in_turn(function, arguments):
    queue = iter(arguments)
    return lambda: function(next(queue))


def updates(model, frame, horizon, count):
    """What gives a stream each of the last `count` stamps' bars in turn."""
    new = frame["timestamp"] >= frame["timestamp"].drop_duplicates().iloc[-count]
    stream = model.stream(frame[~new], horizon)
    return in_turn(stream.update, [bars for _, bars in frame[new].groupby("timestamp")])


def test_one_series(bench, mini):
    rounds = bench.size(100, toy=1)
    calls = bench.size(BLOCKS * (rounds + 1), toy=1)
    frame = prices.daily_bars(1, 2500)
    each = {OURS: updates(mini, frame, 1, calls)}
    windows = np.lib.stride_tricks.sliding_window_view(frame["close"].to_numpy(np.float32), bolt.CONTEXT)
    windows = list(windows[-calls:, None].copy())
    for name, int8 in (
        OPENVINO.items() if find_spec("chronos") and find_spec("openvino") and not bench.toy else ()
    ):
        each[name] = in_turn(bolt.under_openvino(windows[0], torch.get_num_threads(), int8)[0], windows)
    results = bench.race(
        "A stream's update: one series, the next bar",
        each,
        blocks=BLOCKS,
        rounds=dict.fromkeys(each, rounds),
        targets=dict.fromkeys(OPENVINO, 3),
    )
    np.testing.assert_array_equal(results[OURS].quantiles, mini.forecast(frame, 1).quantiles)


def test_five_minute_series(bench, mini):
    count, bars, rounds = bench.size((25, 13_000, 8), toy=(2, 300, 1))
    calls = bench.size(BLOCKS * (rounds + 1), toy=1)
    frame = prices.long_frame(prices.closes(count, bars, size=0.0015), prices.five_minutes(bars))
    # The other contender has other dates, or the second would find its time axis worked out.
    other = frame.assign(timestamp=prices.five_minutes(bars, 5)[np.tile(np.arange(bars), count)])
    wholes = [other[other["timestamp"] <= last] for last in other["timestamp"].iloc[-calls:]]
    each = {
        OURS: updates(mini, frame, 12, calls),
        "`forecast` of the whole history": in_turn(lambda whole: mini.forecast(whole, 12), wholes),
    }
    work = f"A stream's update: {count} five-minute series, 12 bars"
    results = bench.race(work, each, blocks=BLOCKS, rounds=dict.fromkeys(each, rounds))
    np.testing.assert_array_equal(results[OURS].quantiles, mini.forecast(frame, 12).quantiles)


def test_memory_is_flat(bench, mini):
    """A million series' bars, after the stream has all that it keeps."""
    count, calls = bench.size((100, 10_000), toy=(2, 4))
    closes = prices.closes(count, 14_000 + calls, size=0.001)
    stream, sizes = mini.stream(closes[:, :-calls], 1), []
    for at, bars in enumerate(closes[:, -calls:].T):
        stream.update(bars)
        sizes += [psutil.Process().memory_info().rss / 1e6] * (at % (calls // 4) == calls // 4 - 1)
    bench.time(f"A stream's update: {count} series, after {calls:,} updates", OURS, stream.update, rounds=20)
    bench.note(MB_gained=round(sizes[-1] - sizes[0], 1))
    assert sizes[-1] < sizes[0] + 20
