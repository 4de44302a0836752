"""The paths operator: C++ against the reference, and that against the tokenizer and plain sampling."""

import os
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dualcast.config import SamplingConfig
from dualcast.errors import InputError
from dualcast.model.checkpoint import BUNDLED
from dualcast.ops import backends
from dualcast.ops.dense import Dense
from dualcast.ops.dynamics import Dynamics, VolatilityFilter, sorted_quantiles
from dualcast.ops.paths import (
    Distributions,
    as_drawn,
    decode_paths,
    draw_paths,
    draw_tensors,
    placed,
)
from dualcast.runtime.trajectories import decoding_tables, path_uniforms
from dualcast.tokenizer import Tokenizer, TokenizerConfig

LEVELS = np.array([0.0, 0.01, 0.3, 0.5, 0.975])


@pytest.fixture(params=backends.native().supported_isas())
def isa(request, select_isa):
    select_isa(request.param)


@pytest.fixture(scope="module")
def tokenizer():
    """With sizes that fill no vector."""
    random = np.random.default_rng(0)
    patches = random.standard_normal((2000, 16)) * random.lognormal(-4, 0.5, (2000, 1))
    return Tokenizer.fit(
        patches, TokenizerConfig(codes=8, latent=11, hidden=7, steps=40, batch=256, candidates=2)
    )


@pytest.fixture(scope="module")
def tables(tokenizer):
    return decoding_tables(tokenizer, torch.zeros(4, 8), SamplingConfig())


def problem(tables, series=3, patches=2, sources=3, centres=5, seed=0):
    random, codes = np.random.default_rng(seed), len(tables.points)

    def shares(rows):
        return random.dirichlet(np.ones(codes), (series, patches, rows)).astype(np.float32)

    def points(rows):
        return tables.points[random.integers(codes, size=(series, patches, rows))] + np.float32(
            random.normal(0, 0.1, (series, patches, rows, 2))
        )

    start = random.uniform(
        [-0.01, -0.5, -0.02, 1e-4, 1e-4, 0.01], [0.01, 0.5, 0.02, 9e-4, 9e-4, 0.05], (series, 6)
    )
    scales = random.uniform(0.5, 3, (series, 16 * patches))
    dynamics = Dynamics(np.float32(scales), np.float32(start), VolatilityFilter(0.4, 0.15, 0.02, 0.3))
    return Distributions(
        shares(sources), points(sources), shares(centres), points(centres), shares(2)
    ), dynamics


def plain(series, patches):
    return Dynamics(
        np.ones((series, 16 * patches), np.float32),
        np.float32([[0, 0, 0, 1, 1, 9]] * series),
        VolatilityFilter(),
    )


@settings(max_examples=8)
@given(st.sampled_from([1, 17, 64, 507, 2048]), st.integers(1, 48), st.integers(0, 99))
def test_cpp_gives_the_references_paths_and_quantiles(tables, isa, count, steps, seed):
    patches = -(-steps // 16)
    given, dynamics = problem(tables, patches=patches, seed=seed)
    uniforms = np.random.default_rng(seed).random((patches, 4, count), np.float32)
    ours, expected = (
        draw_paths(tables, given, dynamics, uniforms, steps, LEVELS, backend=name)
        for name in ("cpp", "torch")
    )
    assert np.array_equal(ours.tokens, expected.tokens)
    np.testing.assert_allclose(ours.quantiles[:, 1:], expected.quantiles[:, 1:], atol=2e-5)
    np.testing.assert_allclose(ours.first, expected.first, atol=1e-3)  # A value may fall in the next bin.
    np.testing.assert_allclose(ours.rise, expected.rise, atol=1.5 / count)
    decoded = np.sort(decode_paths(tables, ours.tokens, dynamics, backend="cpp")[:, :steps])
    decoded[:, 0] = ours.first
    np.testing.assert_allclose(ours.quantiles, sorted_quantiles(decoded, LEVELS), rtol=1e-12, atol=1e-15)


@pytest.mark.skipif(find_spec("triton") is None, reason="triton is not installed")
@pytest.mark.parametrize("at_once", [None, 1])
def test_a_device_draws_what_cpp_draws(tables, at_once):
    device = torch.device("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda")
    (given, dynamics), uniforms = problem(tables, series=2), path_uniforms(0, 70)[:2]
    parts = [placed(own, device) for own in (tables, given, dynamics)]
    draws = (torch.tensor(own, device=device) for own in (uniforms, LEVELS))
    ours = as_drawn([own.cpu().numpy() for own in draw_tensors(*parts, *draws, "triton", at_once)], 27)
    expected = draw_paths(tables, given, dynamics, uniforms, 27, LEVELS, backend="cpp")
    assert np.array_equal(ours.tokens, expected.tokens)
    np.testing.assert_allclose(ours.quantiles[:, 1:], expected.quantiles[:, 1:], atol=2e-5)
    np.testing.assert_allclose(ours.first, expected.first, atol=1e-3)
    np.testing.assert_allclose(ours.rise, expected.rise, atol=1.5 / 70)


def test_a_series_has_the_same_bits_in_any_batch_and_on_any_threads(tables, isa, set_threads):
    (given, dynamics), uniforms = problem(tables, series=7), path_uniforms(0, 100)[:2]
    set_threads(3)
    together = draw_paths(tables, given, dynamics, uniforms, 32, LEVELS)
    set_threads(1)
    last = Distributions(*(part[6:] for part in given)), dynamics.take(slice(6, 7), 32)
    for whole, alone in zip(together, draw_paths(tables, *last, uniforms, 32, LEVELS), strict=True):
        assert np.array_equal(whole[6:], alone)


@pytest.mark.parametrize("backend", ["torch", "cpp"])
def test_without_dynamics_paths_are_what_the_tokenizer_decodes(tokenizer, tables, backend):
    tokens = np.random.default_rng(0).integers(8, size=(2, 3, 4, 5), dtype=np.uint16)
    expected = tokenizer.decode(tokens.transpose(0, 3, 1, 2)).reshape(2, 5, -1).cumsum(-1).swapaxes(1, 2)
    np.testing.assert_allclose(
        decode_paths(tables, tokens, plain(2, 3), backend=backend), expected, atol=1e-6
    )


@pytest.mark.parametrize("backend", ["torch", "cpp"])
def test_the_wildest_token_over_and_over_stays_under_the_ceiling(tables, backend):
    _, dynamics = problem(tables, series=1, patches=16)
    dynamics = dynamics._replace(
        scales=1 + 0 * dynamics.scales, start=np.float32([[0, 0, 0, 1e-4, 1e-6, 0.01]])
    )
    tokens = np.random.default_rng(0).integers(8, size=(1, 16, 4, 50), dtype=np.uint16)
    tokens[:, :, 0] = np.hypot(*tables.regimes.T).argmax()
    returns = np.diff(decode_paths(tables, tokens, dynamics, backend=backend)[0], axis=0, prepend=0)
    assert np.sqrt(np.square(returns).reshape(16, 16, -1).mean(1)).max() == pytest.approx(0.01, rel=1e-3)


def test_the_summed_first_step_is_that_of_many_drawn_paths():
    tokenizer, random = Tokenizer.load(BUNDLED), np.random.default_rng(0)
    tables = decoding_tables(tokenizer, torch.zeros(4, 1024), SamplingConfig())
    given, dynamics = problem(tables, series=1, patches=1)
    summaries = np.exp(-np.square(tables.points - [0, -8]) @ [0.5, 1.2], dtype=np.float32)
    fine = np.exp(0.5 * tables.first_lifts)  # They lean towards a rise.
    given = given._replace(
        summaries=0 * given.summaries + summaries / summaries.sum(),
        fine=(fine / fine.sum(1)[:, None])[None, None],
    )
    drawn = draw_paths(tables, given, dynamics, random.random((1, 4, 65_536), np.float32), 1, LEVELS)
    levels, decoded = (
        np.array([0.01, 0.1, 0.5, 0.9, 0.99]),
        decode_paths(tables, drawn.tokens, dynamics)[0, 0],
    )
    errors = (sorted_quantiles(drawn.first[0], levels) - np.quantile(decoded, levels)) / decoded.std()
    assert (abs(errors) < [0.1, 0.04, 0.03, 0.04, 0.1]).all()


@pytest.mark.parametrize("backend", ["torch", "cpp"])
def test_paths_keep_the_dependence_between_patches(tables, backend):
    """In this chain a summary token repeats nine times in ten, and names its L0."""
    even, nodes = np.full((1, 2, 8, 8), 1 / 8, np.float32), np.tile(tables.points, (1, 2, 1, 1))
    summaries = even.copy()
    summaries[0, 1] = 0.1 / 7 + (0.9 - 0.1 / 7) * np.eye(8)
    given = Distributions(summaries, nodes, 0 * even + np.eye(8, dtype=np.float32), nodes, even[:, :, :2])
    tokens = draw_paths(
        tables, given, plain(1, 2), path_uniforms(0, 2048)[:2], 32, LEVELS, backend=backend
    ).tokens[0]
    assert np.mean(tokens[0, 0] == tokens[1, 0]) == pytest.approx(0.9, abs=0.02)
    assert np.bincount(tokens[0, 0]).tolist() == [256] * 8
    assert np.array_equal(tokens[:, 0], tokens[:, 1])


def test_what_would_leave_a_buffer_is_refused(tables):
    (given, dynamics), uniforms = problem(tables), path_uniforms(0, 16)[:2]
    for arguments in [
        (given._replace(fine=given.fine[:, :, :1]), dynamics, uniforms, 32, LEVELS),
        (given, dynamics.take(slice(2), 32), uniforms, 32, LEVELS),
        (given, dynamics, uniforms[:1], 32, LEVELS),
        (given, dynamics, uniforms, 33, LEVELS),
        (given, dynamics, uniforms, 32, np.array([np.nan])),
    ]:
        with pytest.raises(InputError):
            draw_paths(tables, *arguments)
    with pytest.raises(InputError, match="vocabulary"):
        decode_paths(tables, np.full((3, 2, 4, 1), 8, np.uint16), dynamics)


@pytest.mark.parametrize("outputs", [3, 64, 107])
def test_a_projection_is_a_layer_whose_rows_are_independent(isa, outputs):
    weight, bias, inputs = torch.randn(outputs, 37), torch.randn(outputs), torch.randn(3, 7, 37)
    expected = inputs @ weight.T + bias
    expected[..., 2:].relu_()
    for softmax in (False, True):
        layer = Dense(weight, bias, rectified=2, softmax=softmax)
        together = layer(inputs.numpy())
        np.testing.assert_allclose(layer(inputs), together, atol=2e-5)
        np.testing.assert_allclose(together, expected.softmax(-1) if softmax else expected, atol=2e-5)
        assert np.array_equal(layer(inputs[1, 2:3].numpy()), together[1, 2:3])


def test_quantiles_are_numpys():
    values = np.sort(np.random.default_rng(0).normal(size=(3, 11)))
    np.testing.assert_allclose(
        sorted_quantiles(values, LEVELS), np.quantile(values, LEVELS, 1, method="hazen").T
    )
