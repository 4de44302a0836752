"""Whole backtests with the default models, and GARCH-t's fit beside arch's."""

import json
import subprocess
import sys
from itertools import count

import numpy as np
import pytest

from bench.harness import OURS
from bench.prices import daily_prices
from dualcast import backtest
from dualcast.evaluate.baselines import _fit_garch
from dualcast.evaluate.models import DEFAULT


@pytest.mark.parametrize(("series", "windows"), [(1, 100), (500, 1000)])
@pytest.mark.parametrize("through", ["Python", "command"])
def test_backtest(bench, tmp_path, through, series, windows):
    if bench.toy and series == 1:
        pytest.skip("one toy size is enough")
    series, windows = bench.size((series, windows), toy=(2, 4))
    # The last 264 days are the origins and their targets. Each origin has GARCH-t's 500 prices behind it.
    prices, file = daily_prices(series, 763), tmp_path / "prices.csv"
    prices.to_csv(file)
    start, names = str(prices.index[499].date()), bench.size(DEFAULT, toy=DEFAULT[1:])
    # A folder that was used before would be resumed.
    folders = (tmp_path / str(number) for number in count())

    def run():
        folder = next(folders)
        if through == "Python":
            backtest(prices, names, start=start, windows=windows, output=folder, device=str(bench.device))
        else:
            words = [f"--start={start}", f"--windows={windows}", f"--device={bench.device}"]
            words += [f"--model={name}" for name in names]
            subprocess.check_output(
                [sys.executable, "-m", "dualcast", "backtest", file, "--output", folder, *words]
            )
        return json.loads((folder / "scores.json").read_text())

    name = "`backtest()`" if through == "Python" else "`dualcast backtest` from a cold start"
    work = f"{name}, default models, {windows:,} windows of {series:,} series"
    scores = bench.time(work, OURS, run, items=(windows, "windows"), rounds=3, warm_up=False)
    featured = list(scores["models"].items())[: len(names)]
    bench.note(**{f"{name}_ms_per_window": about["ms_per_forecast"] for name, about in featured})
    assert scores["protocol"]["windows"] == windows
    if not bench.toy:
        assert all(60 < card["coverage"]["80"] < 95 for card in scores["horizons"]["16"]["models"].values())


def fit_with_arch(returns):
    from arch import arch_model

    fit = arch_model(returns, mean="zero", dist="t", rescale=False).fit(disp="off", show_warning=False)
    omega, alpha, beta, _ = fit.params
    return *fit.params, omega + alpha * returns[-1] ** 2 + beta * fit.conditional_volatility[-1] ** 2


@pytest.mark.parametrize("contender", [OURS, "arch"])
def test_garch_fit(bench, contender):
    returns = np.diff(np.log(daily_prices(bench.size(50, toy=2), 500).to_numpy().T))
    returns /= np.sqrt(np.mean(returns**2, 1, keepdims=True))
    fit, other = (_fit_garch, fit_with_arch) if contender == OURS else (fit_with_arch, _fit_garch)
    work, items = "GARCH-t's fit to 500 prices", (len(returns), "fits")
    variances = bench.time(work, contender, lambda: [fit(own)[4] for own in returns], items=items)
    assert np.median(np.abs(np.divide(variances, [other(own)[4] for own in returns]) - 1)) < 1e-3
