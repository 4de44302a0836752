"""The tokenizer: fitting beside the torch references, coding, and streaming."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from bench.harness import OURS
from bench.memory import watching_memory
from dualcast.bench.case import REFERENCE, build
from dualcast.bench.quantiser import returns
from dualcast.ops import rvq_encode
from dualcast.ops.codec import normalise
from dualcast.tokenizer import Tokenizer, TokenizerConfig

TABLE = "operators"
CHUNK = 100_000


@pytest.fixture(scope="module")
def config(settings):
    """A short fit needs a low decay."""
    toy = TokenizerConfig(codes=16, steps=30, batch=256, afe_every=10)
    return replace(settings.size(TokenizerConfig(steps=1000, ema_decay=0.95), toy=toy), candidates=1)


@pytest.fixture(scope="module")
def errors():
    return {}


@pytest.mark.parametrize("contender", [OURS, "torch references"])
def test_fit(bench, config, errors, monkeypatch, contender):
    corpus, on_gpu = returns(bench.size(1_000_000, toy=4000), 0), bench.device.type == "cuda"
    if contender == "torch references":
        if not (on_gpu or bench.toy):
            pytest.skip("on a CPU they take a minute")
        monkeypatch.setenv("DUALCAST_BACKEND", "torch")

    def fit(corpus=corpus, config=config):
        return Tokenizer.fit(corpus, config, device=bench.device).codec

    fit(corpus[: 2 * config.batch], replace(config, steps=3, afe_every=2))
    codec = bench.time(
        f"Tokenizer fit, {config.steps:,} steps of {config.batch:,} patches",
        contender,
        fit,
        target=5,
        rounds=3 if contender == OURS else 1,
        warm_up=False,
    )
    with torch.no_grad():
        shapes = normalise(torch.from_numpy(returns(CHUNK, 1)).to(bench.device))[2]
        codes = rvq_encode(codec.encoder(shapes), codec.codebooks)
        errors[contender] = F.mse_loss(codec.decode(codes), shapes).item()
    bench.note(**{"error" if contender == OURS else "for_the_peer": f"{errors[contender]:.4f}"})
    assert errors[contender] < bench.size(0.2, toy=0.6)
    assert errors.get(OURS, 0) < bench.size(1.005, toy=1.2) * errors[contender]


@pytest.mark.parametrize("job", ["encode", "decode"])
def test_coding(bench, job):
    """The bundled tokenizer."""
    rows = bench.size(262_144, toy=65)
    case = build(job, {"rows": rows}, "float64", bench.device)
    result = bench.time(f"Tokenizer.{job}, {rows:,} patches", OURS, case.contenders[OURS])
    assert case.agree(result, case.contenders[REFERENCE]())
    if job == "decode":
        patches = returns(rows, 2)
        assert np.median(np.square(result - patches).sum(1) / np.square(patches).sum(1)) < 0.2


def test_streaming_fit(bench, config):
    """The corpus is made a chunk at a time and never held. Fitting takes one step a batch."""
    block = returns(bench.size(CHUNK, toy=100), 0)
    config = replace(config, steps=1, candidates=TokenizerConfig.candidates)

    def fit():
        return Tokenizer.fit((np.roll(block, shift) for shift in range(50)), config, device=bench.device)

    with watching_memory() as readings:
        work = f"Tokenizer fit, a stream of {50 * len(block):,} patches"
        tokenizer = bench.time(work, OURS, fit, rounds=1, warm_up=False)
    bench.note(MB_added=round(max(readings) - readings[0]))
    assert tokenizer.report(block).shape_error < 1
