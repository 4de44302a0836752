"""The one-pass operator: C++ and Triton against the reference, and that against plain sampling."""

import os
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dualcast.config import VocabularyConfig
from dualcast.model.checkpoint import BUNDLED
from dualcast.model.one_pass import OnePassVocabulary
from dualcast.model.vocabulary import token_features
from dualcast.ops import backends
from dualcast.ops.dynamics import Dynamics, VolatilityFilter, sorted_quantiles
from dualcast.ops.forecast import Marginals, simulate
from dualcast.ops.forecast_torch import placed_tables, simulate_tensors
from dualcast.ops.paths import placed
from dualcast.ops.tables import Tables, decode_shapes
from dualcast.tokenizer import Tokenizer, TokenizerConfig

LEVELS = np.array([0.0, 0.01, 0.3, 0.5, 0.975])


@pytest.fixture(params=backends.native().supported_isas())
def isa(request, select_isa):
    select_isa(request.param)


@torch.no_grad()
def tables_of(tokenizer):
    """With random heads, around a usual volatility."""
    torch.manual_seed(0)
    config, points = (
        VocabularyConfig(head_rank=12, position="patch", one_pass=True),
        tokenizer.summary_codebook,
    )
    vocabulary = OnePassVocabulary(config, token_features(tokenizer), 8, 1.0)
    vocabulary.adopt(tokenizer, np.random.default_rng(0).integers(len(points), size=(20_000, 4)))
    logits = 0.3 * torch.randn(4, len(points))
    logits[0] -= (points - torch.tensor([0, -8])).square() @ torch.tensor([0.3, 0.5])
    vocabulary.log_frequency.copy_(logits.log_softmax(-1))
    for parameter in (vocabulary.own, vocabulary.groups, vocabulary.given):
        parameter.normal_(std=0.7)
    vocabulary.head.direct.normal_(std=0.3)
    return Tables.of(vocabulary.arrays(), tokenizer.arrays(), 0.6)


@pytest.fixture(scope="module")
def tables():
    return tables_of(Tokenizer.load(BUNDLED))


@pytest.fixture(scope="module", params=[8, 1024, 2048])
def any_tables(request, tables):
    """With empty bands and groups, with full ones, and with bands of two vectors."""
    if request.param == 1024:
        return tables
    random = np.random.default_rng(0)
    patches = random.standard_normal((5000, 16)) * random.lognormal(-4, 0.5, (5000, 1))
    config = TokenizerConfig(codes=request.param, latent=11, hidden=7, steps=2, batch=2500, candidates=1)
    return tables_of(Tokenizer.fit(patches, config))


def problem(series=3, seed=0):
    random = np.random.default_rng(seed)
    start = random.uniform(
        [-0.01, -0.5, -0.02, 1e-4, 1e-4, 0.02], [0.01, 0.5, 0.02, 9e-4, 9e-4, 0.08], (series, 6)
    )
    scales, rates = random.uniform(0.5, 3, (series, 256)), VolatilityFilter(0.4, 0.15, 0.02, 0.3)
    return np.float32(random.normal(size=(series, 48))), Dynamics(
        np.float32(scales), np.float32(start), rates
    )


def whole(tables, readouts, dynamics, seed, paths, steps, levels, backend=None):
    wanted = {"chosen": range(1, steps + 1), "kept": paths, "backend": backend}
    return simulate(tables, readouts, dynamics, seed, paths, steps, levels, **wanted)


def assert_alike(ours, expected):
    """A draw on the very edge of a token may fall to its other side, which changes that one path."""
    strays = (abs(ours.walks - expected.walks) > 1e-4).any(1)
    assert strays.mean() <= 0.01
    np.testing.assert_allclose(ours.ordered[:, 0], expected.ordered[:, 0], atol=1e-5)
    same = ~strays.any(1)
    np.testing.assert_allclose(ours.ordered[same], expected.ordered[same], atol=1e-4)
    np.testing.assert_allclose(ours.quantiles[same], expected.quantiles[same], atol=1e-4)
    np.testing.assert_allclose(ours.rise[same], expected.rise[same], atol=1.5 / ours.walks.shape[-1])


@settings(max_examples=6)
@given(st.sampled_from([2, 17, 64, 507]), st.integers(1, 100), st.integers(0, 99))
def test_cpp_gives_the_references_paths_and_quantiles(any_tables, isa, paths, steps, seed):
    question = *problem(seed=seed), seed, paths, steps, LEVELS
    ours, expected = (whole(any_tables, *question, backend=name) for name in ("cpp", "torch"))
    assert_alike(ours, expected)
    assert np.array_equal(np.sort(Marginals(*ours[2:]).paths(np.arange(1, steps + 1))), ours.ordered)
    some = simulate(any_tables, *question, chosen=(chosen := np.arange(steps, 0, -3)[::-1]), kept=70)
    assert np.array_equal(some.ordered, ours.ordered[:, chosen - 1])
    assert np.array_equal(some.walks, ours.walks[..., :70])
    np.testing.assert_allclose(ours.quantiles, sorted_quantiles(ours.ordered, LEVELS), rtol=1e-12, atol=1e-15)
    assert np.array_equal(ours.rise, (ours.ordered > 0).mean(-1))
    assert np.array_equal(ours.quantiles, simulate(any_tables, *question).quantiles)


@pytest.mark.skipif(find_spec("triton") is None, reason="triton is not installed")
@pytest.mark.parametrize("steps", [10, 32])
def test_a_device_draws_what_cpp_draws(tables, steps):
    device = torch.device("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda")
    (readouts, dynamics), marks = problem(series=2), tables.marks(0, 70, steps)[..., :70]
    given, draws, levels = (torch.tensor(own, device=device) for own in (readouts, marks, LEVELS))
    there = placed(dynamics.take(slice(None), steps), device)
    ours = simulate_tensors(placed_tables(tables, device), given, there, draws, levels, "triton")
    expected = whole(tables, readouts, dynamics, 0, 70, steps, LEVELS, backend="cpp")
    assert_alike(expected._make(own.cpu().numpy() for own in ours), expected)


def test_a_series_has_the_same_bits_in_any_batch_and_a_shorter_forecast_begins_a_longer(
    tables, isa, set_threads
):
    readouts, dynamics = problem(series=7)
    set_threads(3)
    together = whole(tables, readouts, dynamics, 1, 100, 256, LEVELS)
    set_threads(1)
    for steps in (1, 2, 7, 16, 17, 70):
        alone = whole(tables, readouts[6:], dynamics.take(slice(6, 7), 256), 1, 100, steps, LEVELS)
        assert all(np.array_equal(long[6:, :steps], own) for long, own in zip(together, alone, strict=True))


def test_the_summed_first_step_is_that_of_many_drawn_paths_whatever_the_seed(tables):
    levels = np.array([0.01, 0.1, 0.5, 0.9, 0.99])
    ours, other = (whole(tables, *problem(), seed, 65_536, 1, levels) for seed in (0, 1))
    errors = (ours.quantiles[:, 0] - np.quantile(ours.walks[:, 0], levels, 1).T) / ours.walks.std(-1)
    assert (abs(errors) < [0.08, 0.03, 0.02, 0.03, 0.08]).all()
    assert np.array_equal(ours.quantiles, other.quantiles)


def test_paths_draw_each_summary_as_often_as_the_head_says_and_remember_their_volatility(tables):
    readouts, _ = problem(series=1)
    plain = Dynamics(np.ones((1, 32), np.float32), np.float32([[0, 0, 0, 1, 1, 9]]), VolatilityFilter())
    walks = whole(tables, readouts, plain, 0, 16_384, 32, LEVELS).walks[0]
    patches = np.diff(walks, axis=0, prepend=0).reshape(2, 16, -1)
    logits = torch.tensor(tables.heads.logits(tables.heads.units(readouts, 2))[0][0])
    shares, regimes, logs = logits.softmax(-1).numpy(), tables.regimes.reshape(-1, 4), np.log(patches.std(1))
    np.testing.assert_allclose(logs.mean(1), shares @ np.log(regimes[:, 1]), atol=0.01)
    np.testing.assert_allclose(abs(patches.mean(1)).mean(1), shares @ abs(regimes[:, 0]), rtol=0.02)
    assert np.corrcoef(logs)[0, 1] == pytest.approx(tables.memory, abs=0.06)


def test_shapes_are_what_the_tokenizer_decodes():
    tokenizer, tokens = Tokenizer.load(BUNDLED), np.random.default_rng(0).integers(1024, size=(5, 3))
    expected = tokenizer.codec.decode(torch.tensor(tokens))
    np.testing.assert_allclose(decode_shapes(tokenizer.arrays(), tokens), expected, atol=1e-5)


def test_what_would_leave_a_buffer_is_refused_and_nan_stays_inside(tables):
    readouts, dynamics = problem()
    for arguments in [
        (readouts[:2], dynamics, 0, 16, 32, LEVELS),
        (readouts, dynamics.take(slice(None), 20), 0, 16, 20, LEVELS),
        (readouts, dynamics, 0, 16, 32, np.array([np.nan])),
    ]:
        with pytest.raises(ValueError, match="must"):
            simulate(tables, *arguments, backend="cpp")
    assert np.isnan(simulate(tables, np.nan * readouts, dynamics, 0, 16, 32, LEVELS).quantiles[:, 0]).all()
