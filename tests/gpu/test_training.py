"""All four stages on a GPU or its stand-in, in bfloat16, and then both paths of what they trained."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from torch.nn import functional as F

from dualcast import DualCast
from dualcast.data import as_news
from dualcast.ops import text_nats
from dualcast.ops.codec import CodecFit
from dualcast.tokenizer import TokenizerConfig
from dualcast.tokenizer.codec import ShapeCodec
from dualcast.train import loop
from dualcast.train.estimate import Counts, estimate_memory
from dualcast.train.recipe import load_recipe
from dualcast.train.run import train
from tests.gpu.real import DEVICES, LAST


@pytest.fixture
def steps(machine, monkeypatch):
    """The counts of each stage's steps. Accelerate forgets the device that it chose, before and after."""
    taken, take_step = defaultdict(list), loop.take_step

    def counted(stage, *arguments):
        with machine.counting() as counts:
            loss = take_step(stage, *arguments)
        taken[stage.name].append(counts)
        return loss

    monkeypatch.setattr(loop, "take_step", counted)
    AcceleratorState._reset_state(reset_partial_state=True)
    yield taken
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen3-8b", "qwen3-8b-fast"])
def test_a_recipe_trains_and_forecasts(
    shrunk_recipe, walks, headlines, steps, tmp_path, monkeypatch, name, device
):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", device)
    attention, with_cudnn = F.scaled_dot_product_attention, set()

    def attend(*arguments, **options):
        with_cudnn.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attention(*arguments, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", attend)
    train(shrunk_recipe(name), {"w": walks}, tmp_path, news={"w": as_news(headlines)}, progress=False)
    assert with_cudnn == {False} and torch.backends.cuda.cudnn_sdp_enabled()
    assert list(steps) == ["embeddings", "sft", "grpo"]
    assert all(counts["launches"] for own in steps.values() for counts in own)
    first, second = steps["grpo"]
    assert first["captures"] <= 5 and second["captures"] == 0 < second["replays"]

    model = DualCast.from_pretrained(tmp_path, device=device)
    assert model.backbone.device == torch.device(device) and model.runtime.runner.name == "triton"
    sft, grpo = (torch.cat([*own.adapter.up.values()]) for own in model.checkpoint.adapters.values())
    assert 0 < sft.norm() != grpo.norm()
    forecast = model.forecast(walks[walks["item_id"] == "walk00"], news=headlines, mode="slow")
    assert np.isfinite(forecast.quantiles).all() and np.isfinite(forecast.revisions["walk00"].raw).all()


def test_the_tokenizers_steps_are_replayed_without_a_wait_and_learn_what_the_cpus_do(machine):
    results = []
    for device, backend in (("cpu", "torch"), (LAST, None)):
        torch.manual_seed(0)
        codec = ShapeCodec(TokenizerConfig(codes=16))
        codec.codebooks.normal_()
        fit, latents = CodecFit(codec.to(device).weights(), 0.1, backend=backend), []
        for step, size in enumerate([64, 64, 20, 64, 20], 1):
            shapes = torch.randn(size, 16).to(device)
            with machine.counting() as counts:
                latents.append(fit.step(shapes, 0.01 / step, 0.5 / step))
        results.append([own.detach().cpu() for own in (*latents, *codec.parameters(), codec.codebooks)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert (counts["launches"], counts["replays"], counts["waits"]) == (4, 1, 0)


def test_the_text_head_multiplies_in_bfloat16_and_keeps_float32_logits(machine):
    torch.manual_seed(0)
    hidden, weight = (4 * torch.randn(size, 64).bfloat16().float() for size in (5, 99))
    bias, targets, results = torch.randn(99), torch.arange(5), []
    for device, dtype in (("cpu", torch.float32), (LAST, torch.bfloat16)):
        own = hidden.to(device, copy=True).requires_grad_()
        nats = text_nats(own, weight.to(device, dtype), bias.to(device), targets.to(device))
        nats.sum().backward()
        results.append((nats.detach().cpu(), own.grad.cpu()))
    (expected, slopes), (nats, gradient) = results
    torch.testing.assert_close(nats, expected)  # Logits of this size would lose half a nat in bfloat16.
    assert (gradient - slopes).norm() < 0.01 * slopes.norm()


def test_a_dry_run_counts_a_gpus_caches(machine):
    machine.memory, recipe, counts = 80 * 2**30, load_recipe("qwen3-8b"), Counts(0, 0, 0, 0)
    gpu, cpu = (estimate_memory(recipe, counts, 2, 8, torch.device(own)) for own in ("cuda", "cpu"))
    cache, text_head = 32_768 * 36 * 2 * 8 * 128 * 2, 151_936 * 4096 * 4
    assert gpu["grpo"] - cpu["grpo"] == 3 * cache - text_head
