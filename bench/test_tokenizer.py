"""The tokenizer: fitting beside the same model on vector-quantize-pytorch, coding, and streaming."""

from dataclasses import replace
from functools import partial
from itertools import cycle

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from bench.harness import OURS
from bench.memory import watching_memory
from dualcast.model.checkpoint import BUNDLED
from dualcast.ops import rvq_encode
from dualcast.ops.codec import normalise, renormalise
from dualcast.tokenizer import Tokenizer, TokenizerConfig
from dualcast.tokenizer.codec import ShapeCodec
from dualcast.tokenizer.fitting import CLOSING_SHARE

CHUNK = 100_000


def returns(count, seed):
    random = np.random.default_rng(seed)
    return random.standard_t(4, (count, 16)) * random.lognormal(-4.2, 0.5, (count, 1))


@pytest.fixture(scope="module")
def config(settings):
    """The peer has only the greedy search, so both are scored with that. A short fit needs a low decay."""
    toy = TokenizerConfig(codes=16, steps=30, batch=256, afe_every=10)
    return replace(settings.size(TokenizerConfig(steps=1000, ema_decay=0.95), toy=toy), candidates=1)


def with_vector_quantize(corpus, config, device):
    """Our encoder, decoder, loss and schedule. It is spared the summary codebook and AFE."""
    package = pytest.importorskip("vector_quantize_pytorch")
    codec = ShapeCodec(config).to(device)
    quantiser = package.ResidualVQ(
        dim=config.latent,
        num_quantizers=3,
        codebook_size=config.codes,
        kmeans_init=True,
        decay=0.97,
        threshold_ema_dead_code=0.1,
        rotation_trick=True,
        commitment_weight=config.commitment / 3,
    ).to(device)
    optimiser = torch.optim.Adam(codec.parameters(), config.learning_rate, fused=True)
    shapes = normalise(torch.from_numpy(corpus).to(device))[2]
    for left in range(config.steps, 0, -1):
        optimiser.param_groups[0]["lr"] = config.learning_rate * min(1, left / (CLOSING_SHARE * config.steps))
        batch = shapes[torch.randint(len(shapes), (config.batch,), device=device)]
        quantised, _, commitment = quantiser(codec.encoder(batch)[None])
        optimiser.zero_grad()
        (F.mse_loss(renormalise(codec.decoder(quantised[0])), batch) + commitment.sum()).backward()
        optimiser.step()
    codec.codebooks.copy_(quantiser.codebooks)
    return codec


@pytest.fixture(scope="module")
def errors():
    return {}


@pytest.mark.parametrize("contender", [OURS, "vector-quantize-pytorch", "torch references"])
def test_fit(bench, config, errors, monkeypatch, contender):
    corpus, on_gpu = returns(bench.size(1_000_000, toy=4000), 0), bench.device.type == "cuda"
    if contender == "torch references":
        monkeypatch.setenv("DUALCAST_BACKEND", "torch")

    def fit(corpus=corpus, config=config):
        if contender == "vector-quantize-pytorch":
            return with_vector_quantize(corpus, config, bench.device)
        return Tokenizer.fit(corpus, config, device=bench.device).codec

    fit(corpus[: 2 * config.batch], replace(config, steps=3, afe_every=2))
    targets = {"torch references": 5} if on_gpu else {"vector-quantize-pytorch": 25}
    codec = bench.time(
        f"Tokenizer fit, {config.steps:,} steps of {config.batch:,} patches",
        contender,
        fit,
        target=targets.get(contender),
        items=(config.steps * config.batch, "patches"),
        flops=2 * config.steps * config.batch * 3 * config.codes * config.latent,
        rounds=3 if contender == OURS else 1,
        warm_up=False,
    )
    with torch.no_grad():
        shapes = normalise(torch.from_numpy(returns(CHUNK, 1)).to(bench.device))[2]
        codes = rvq_encode(codec.encoder(shapes), codec.codebooks)
        errors[contender] = F.mse_loss(codec.decode(codes), shapes).item()
    bench.note(error=f"{errors[contender]:.4f}")
    assert errors.get(OURS, 0) < bench.size(1.005, toy=1.2) * errors[contender]


PIECEWISE = "torch around our search"


@pytest.mark.parametrize("contender", [OURS, PIECEWISE])
@pytest.mark.parametrize("count", [16, 4096, 262_144])
@pytest.mark.parametrize("job", ["encode", "decode"])
def test_coding(bench, monkeypatch, job, count, contender):
    """The bundled tokenizer. Its peer is the reference with the native RVQ search, which GPUs run."""
    if contender != OURS and bench.device.type == "cuda":
        pytest.skip("that is the default here")
    tokenizer, rows = Tokenizer.load(BUNDLED).to(bench.device), bench.size(count, toy=count // 4096 + 1)
    inputs = returns(max(rows, bench.size(65_536, toy=1) // rows * rows), 2)
    inputs = tokenizer.encode(inputs) if job == "decode" else inputs
    run, queue = getattr(tokenizer, job), cycle(inputs.reshape(-1, rows, inputs.shape[1]))
    expected = run(inputs[:rows])
    if contender == PIECEWISE:
        monkeypatch.setattr("dualcast.ops.codec._MOST_NATIVE_CODES", 0)
    bench.time(
        f"Tokenizer.{job}, {rows:,} patches",
        contender,
        lambda: run(next(queue)),
        target=3 if job == "encode" else None,
        items=(rows, "patches"),
    )
    assert (~np.isclose(run(inputs[:rows]), expected, atol=1e-6)).any(1).sum() <= rows // 10_000


def test_small_fit(bench):
    corpus, config = (
        returns(bench.size(20_000, toy=500), 0),
        TokenizerConfig(codes=256, batch=512, steps=bench.size(300, toy=5)),
    )
    work = f"Tokenizer fit, {config.steps:,} steps of {config.batch:,} patches, {config.codes} codes"
    tokenizer = bench.time(work, OURS, partial(Tokenizer.fit, corpus, config, device=bench.device))
    error = tokenizer.report(returns(2000, 1)).shape_error
    bench.note(error=f"{error:.4f}")
    assert error < bench.size(0.2, toy=0.6)


@pytest.mark.parametrize("millions", [1, 10])
@pytest.mark.parametrize("job", ["fit", "encode"])
def test_streaming(bench, config, job, millions):
    """The corpus is made a chunk at a time and never held. Fitting takes one step a batch."""
    block = returns(bench.size(CHUNK, toy=100), 0)
    count, config = (
        10 * millions * len(block),
        replace(config, steps=1, candidates=TokenizerConfig.candidates),
    )
    tokenizer = Tokenizer.fit(block, config, device=bench.device)

    def stream():
        chunks = (np.roll(block, shift) for shift in range(10 * millions))
        if job == "fit":
            return Tokenizer.fit(chunks, config, device=bench.device)
        return sum(len(tokens) for tokens in tokenizer.encode_stream(chunks))

    with watching_memory() as readings:
        work = f"Streaming {job}, {count:,} patches"
        result = bench.time(work, OURS, stream, items=(count, "patches"), rounds=1, warm_up=False)
    bench.note(peak_memory_added_MB=max(readings) - readings[0])
    assert result == count if job == "encode" else result.report(block).shape_error < 1
