"""FTS-Text-MoE with random weights: moe-113m beside a dense decoder, and whole forecasts by moe-mini."""

from dataclasses import replace

import numpy as np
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

TABLE = "operators"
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


@pytest.fixture(scope="module")
def passes(settings, networks):
    """The bars in a window, and for each contender a pass over one. A quarter of its bars have text."""
    bars, width = settings.size(512, toy=96), networks[OURS].config.text.width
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
    work = f"`moe-113m`, a pass over {bars} bars"
    outlooks = bench.time(work, contender, run)
    sizes = {name: sum(p.numel() for p in network.parameters()) for name, network in networks.items()}
    bench.note(**{"GFLOP" if contender == OURS else "for_the_peer": flops / 1e9})
    assert sizes[DENSE] == pytest.approx(sizes[OURS], rel=0.005)
    assert all(outlook.isfinite().all() for outlook in outlooks.values())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Of moe-mini. Every head has weight, so the network runs."""
    recipe, folder = load_recipe("moe-mini"), tmp_path_factory.mktemp("moe") / "model"
    torch.manual_seed(0)
    network = Network(replace(recipe.moe, reads_news=True))
    nn.init.normal_(network.heads.weight, std=0.02)
    walks = torch.randn(2, recipe.validation_windows, max(HEADS)).cumsum(-1).numpy()
    errors = np.concatenate([walks[..., :head] for head in HEADS], -1)
    TextMoE(MoeCheckpoint(network, Calibration(np.ones((2, len(HEADS))), errors))).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("series", [1, 256])
def test_forecast(bench, folder, series):
    series, model = (
        bench.size(series, toy=min(series, 3)),
        TextMoE.from_pretrained(folder, device=bench.device),
    )
    wide = daily_prices(series, 257)
    prices, work = as_prices(wide), f"`moe-mini`, horizon 64, {series} series"
    forecast = bench.time(work, OURS, lambda: model.forecast(prices, 64, progress=False))
    assert (forecast.median[:, -1] != wide.iloc[-1]).all() and (np.diff(forecast.quantiles) > 0).all()
