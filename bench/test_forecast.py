"""dualcast-mini's default forecast, from a table of prices to quantiles, beside the fastest peers."""

from functools import partial
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from scipy import special

from bench import bolt, prices
from bench.harness import OURS
from dualcast.evaluate.baselines import GarchT
from dualcast.evaluate.filtered import FilteredT
from dualcast.forecaster import History
from dualcast.grammar import DECILES

TABLE = "forecasts"
HORIZON, BLOCKS = 64, 5
OPENVINO = {"Chronos-Bolt-tiny, OpenVINO": False, "Chronos-Bolt-tiny, OpenVINO, int8": True}
TORCH = "Chronos-Bolt-tiny, torch"


def with_scivol(close):
    """It is spared the paths: its quantiles are Student's t at the summed variances."""
    from scivol import GARCH, StudentT

    forecast = (GARCH(1, 1) + StudentT()).fit(100 * np.diff(np.log(close))).forecast(HORIZON)
    sizes = np.sqrt(forecast.variance.cumsum() * (1 - 2 / forecast.nu))
    return close[-1] * np.exp(np.outer(sizes, special.stdtrit(forecast.nu, DECILES)) / 100)


def with_arch(close):
    from arch import arch_model

    fit = arch_model(100 * np.diff(np.log(close)), "Zero", dist="t").fit(disp="off", show_warning=False)
    paths = fit.forecast(horizon=HORIZON, method="simulation").simulations.values[-1]
    return close[-1] * np.exp(np.quantile(paths.cumsum(1), DECILES, 0).T / 100)


def closes_of(frame):
    return frame["close"].to_numpy().reshape(-1, prices.BARS)


def bolt_input(frame):
    return closes_of(frame)[:, -bolt.CONTEXT :].astype(np.float32)


def histories_of(frame):
    columns = {name: frame[name].to_numpy().reshape(-1, prices.BARS) for name in frame.columns[2:]}
    days = frame.set_index("timestamp").index[: prices.BARS]
    return [
        History("", timestamps=days, **dict(zip(columns, own, strict=True)))
        for own in zip(*columns.values(), strict=True)
    ]


def contenders(bench, model, example):
    """For each, what makes its input from a frame, untimed, and its forecast. Then any settings."""
    settings = {}
    each = {
        OURS: (lambda frame: frame, lambda frame: model.forecast(frame, HORIZON, progress=False).quantiles)
    }
    if find_spec("chronos") and not bench.toy:
        for name, int8 in OPENVINO.items() if find_spec("openvino") else ():
            forecast, settings[name] = bolt.under_openvino(bolt_input(example), torch.get_num_threads(), int8)
            each[name] = bolt_input, forecast
        each[TORCH] = bolt_input, bolt.in_torch()
    for own in FilteredT(), GarchT():
        each[f"our `{own.name}`"] = histories_of, partial(own.predict, horizon=HORIZON, quantiles=DECILES)
    for package, one in {"scivol": with_scivol, "arch": with_arch}.items():
        # arch takes several times as long as scivol, which is too long to repeat for a batch.
        if find_spec(package) and (package == "scivol" or len(example) == prices.BARS):
            each[f"GARCH-t, {package}"] = closes_of, lambda closes, one=one: np.stack(list(map(one, closes)))
    return each, settings


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("count", "target"), [(1, 2), (256, 3)])
def test_forecast(bench, mini, count, target):
    if bench.device.type != "cpu":
        pytest.skip("the peers are compared with dualcast-mini, on a CPU")
    count, blocks = bench.size((count, BLOCKS if count == 1 else 3), toy=(min(count, 3), 1))
    quick, slow = bench.size((100, 10) if count == 1 else (5, 1), toy=(1, 1))
    # The dates go forward as a user's do, and no contender meets any twice.
    frames = [prices.daily_bars(count, turn=turn) for turn in range(blocks * (quick + 1), -1, -1)]
    check = prices.daily_bars(count, turn=len(frames))
    each, settings = contenders(bench, mini, check)
    results = {name: forecast(prepare(check)) for name, (prepare, forecast) in each.items()}

    def caller(prepare, forecast):
        queue = iter(list(map(prepare, frames)))
        return lambda: forecast(next(queue))

    bench.race(
        f"{count} series" if count > 1 else "One series",
        {name: caller(*own) for name, own in each.items()},
        blocks=blocks,
        rounds={name: quick if name in (OURS, *OPENVINO) else slow for name in each},
        targets=dict.fromkeys(OPENVINO, target),
    )
    for row in bench.rows:
        row.rate, row.unit = count / row.seconds, "series"

    # Different models cannot agree exactly, but each band must be about that of a random walk.
    walk = 2.56 * 8 * np.diff(np.log(closes_of(check))).std(1)
    for name, own in results.items():
        assert 0.5 < np.median(np.log(own[:, -1, -1] / own[:, -1, 0]) / walk) < 1.5, name
    for name, words in settings.items():
        expected = bolt.in_torch(torch.float32)(bolt_input(check))
        error = np.mean(np.abs(results[name] - expected) / (expected[..., -1:] - expected[..., :1]))
        assert error < (1e-4 if words.startswith("f32") and not OPENVINO[name] else 0.03), name
        bench.note(name, hint=words)
