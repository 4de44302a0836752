"""The sparse decoder of moe-113m beside a dense one of the same total size, both with random weights."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from bench.harness import OURS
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
