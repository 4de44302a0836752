"""FTS-Text-MoE with random weights: moe-113m beside a dense decoder, and whole forecasts by moe-mini."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from bench.harness import OURS
from bench.prices import daily_prices
from dualcast import TextMoE
from dualcast.data import as_prices
from dualcast.moe.checkpoint import Calibration, MoeCheckpoint
from dualcast.moe.config import HEADS
from dualcast.moe.network import Inputs, Network, Routing, SwiGLU
from dualcast.train.recipe import load_recipe

DENSE = "dense, same total size"


class Dense(nn.Module):
    """One feed-forward layer as wide as all the experts together."""

    def __init__(self, config):
        super().__init__()
        self.layer = SwiGLU(config.width, config.experts * config.expert_width + config.shared_width)

    def forward(self, states):
        return self.layer(states), Routing(*states.new_empty(3, 0))


@pytest.fixture(scope="module")
def networks(settings):
    torch.manual_seed(0)
    config = load_recipe(settings.size("moe-113m", toy="moe-mini")).moe
    sparse, dense = Network(config), Network(replace(config, experts=1, routed=1))
    for layer in dense.layers:
        layer.mixture = Dense(config)
    return {OURS: sparse.to(settings.device), DENSE: dense.to(settings.device)}


@pytest.fixture(scope="module", params=[96, 512])
def passes(request, settings, networks):
    """The bars in a window, and for each contender a pass over one. A quarter of its bars have text."""
    bars, width = request.param, networks[OURS].config.text.width
    text = nn.functional.normalize(torch.randn(1, bars, width), dim=-1)
    inputs = Inputs(torch.randn(1, bars), text, torch.rand(1, bars) < 0.25).to(settings.device)

    def bind(network):
        return torch.no_grad()(lambda: network.outlooks(network(inputs)[0][:, -1]))

    return bars, {name: bind(network) for name, network in networks.items()}


@pytest.mark.parametrize("contender", [OURS, DENSE])
def test_pass(bench, networks, passes, contender):
    bars, run = passes[0], passes[1][contender]
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run()  # The fused attention of a CPU is not counted.
    flops = counter.get_total_flops()
    work = f"FTS-Text-MoE, one pass over {bars} bars"
    outlooks = bench.time(work, contender, run, items=(bars, "bars"), flops=flops)
    sizes = {name: sum(p.numel() for p in network.parameters()) for name, network in networks.items()}
    bench.note(parameters=sizes[contender], GFLOP=flops / 1e9)
    assert sizes[DENSE] == pytest.approx(sizes[OURS], rel=0.005)
    assert all(outlook.isfinite().all() for outlook in outlooks.values())


@pytest.fixture(scope="module")
def mini(tmp_path_factory):
    """Its folder. Every head has weight, so the network runs, and runs twice on a series with text."""
    recipe, folder = load_recipe("moe-mini"), tmp_path_factory.mktemp("moe") / "model"
    torch.manual_seed(0)
    network = Network(replace(recipe.moe, reads_news=True))
    nn.init.normal_(network.heads.weight, std=0.02)
    walks = torch.randn(2, recipe.validation_windows, max(HEADS)).cumsum(-1).numpy()
    errors = np.concatenate([walks[..., :head] for head in HEADS], -1)
    TextMoE(MoeCheckpoint(network, Calibration(np.ones((2, len(HEADS))), errors))).save_pretrained(folder)
    return folder


def headlines(prices):
    """One a week for each series, in forty wordings."""
    news = pd.MultiIndex.from_product([prices.columns, prices.index[::5]], names=["item_id", "timestamp"])
    texts = [f"Acme opens plant number {at % 40}. Its shares rose." for at in range(len(news))]
    return news.to_frame(index=False).assign(text=texts)


@pytest.mark.parametrize(("horizon", "with_news"), [(1, False), (64, False), (256, False), (64, True)])
@pytest.mark.parametrize("series", [1, 256])
def test_forecast(bench, mini, monkeypatch, tmp_path, series, horizon, with_news):
    if with_news and bench.toy:
        pytest.skip("the text encoder is a download")
    monkeypatch.setenv("DUALCAST_CACHE", str(tmp_path))
    series, model = bench.size(series, toy=min(series, 3)), TextMoE.from_pretrained(mini, device=bench.device)
    wide = daily_prices(series, 257)
    prices, news = as_prices(wide), headlines(wide) if with_news else None
    work = f"moe-mini's forecast, horizon {horizon}, {series} series{', with cached news' * with_news}"
    forecast = bench.time(
        work,
        OURS,
        lambda: model.forecast(prices, horizon, news=news, progress=False),
        items=(series, "series"),
    )
    assert (forecast.median[:, -1] != wide.iloc[-1]).all() and (np.diff(forecast.quantiles) > 0).all()


@pytest.mark.parametrize("series", [1, 5000])
def test_command(bench, mini, tmp_path, series):
    if bench.toy and series > 1:
        pytest.skip("one toy size is enough")
    prices, output = tmp_path / "prices.csv", tmp_path / "forecast.parquet"
    daily_prices(series, 257).to_csv(prices)
    words = [sys.executable, "-m", "dualcast", "forecast", prices, "--model", mini, "--output", output]
    words += ["--horizon=64", f"--device={bench.device}"]
    work = f"`dualcast forecast` with moe-mini from a cold start, {series:,} series"
    bench.time(work, OURS, lambda: subprocess.check_output(words), rounds=3, warm_up=False)
    assert len(pd.read_parquet(output)) == series * 64
