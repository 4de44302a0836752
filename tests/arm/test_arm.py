"""The kernels on Arm, against their references."""

import numpy as np
import pytest
import torch

from dualcast import DualCast
from dualcast.model.backbone_files import array_of
from dualcast.model.weights import Frozen
from dualcast.ops.decoder import run_layers
from dualcast.ops.decoder_int8 import pack

DECODER = "decoder*", "isa", "parallel"
# Two prompts, and a branch that follows the first. 29 rows leave the last tile part full.
ROWS = np.array(
    [[0, 0, 0, at] for at in range(19)]
    + [[0, 0, 32, at] for at in range(7)]
    + [[0, 19, 48, at] for at in range(3)],
    np.int32,
)


def floats(data):
    return np.frombuffer(data, np.float32)


def error(states, expected):
    return np.linalg.norm(states - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(("architecture", "heads"), [("llama", (6, 2)), ("qwen3", (4, 2))])
def test_the_decoder_matches_the_reference_in_any_batch(arm, make_backbone, architecture, heads):
    sizes = {"num_attention_heads": heads[0], "num_key_value_heads": heads[1], "hidden_size": 192}
    backbone = Frozen.of(make_backbone(architecture, initializer_range=0.05, **sizes).model)
    layers, weights = backbone.int8_layers(None, 32), backbone.weights(None, 32)
    embeddings, matrix = torch.randn(len(ROWS), 192), array_of(torch.randn(96, 128).bfloat16())
    expected = run_layers(embeddings, torch.from_numpy(ROWS), weights, torch.zeros(weights.cache_shape(64)))

    def decode(isa, some=slice(None), threads=2, **options):
        given = {"layers": layers, "embeddings": embeddings[some], "rows": ROWS[some], "matrix": matrix}
        saved = arm("decoder", DECODER, **given, cells=64, threads=threads, **options)
        assert saved["isa"] == isa and saved["panels"] == pack([[matrix]])[0].tobytes()
        return floats(saved["states"]).reshape(-1, 192)

    together = decode(b"neon")
    assert error(together, expected.numpy()) < 0.03
    assert np.array_equal(decode(b"neon", slice(19, 26), threads=1), together[19:26])
    assert error(together, layers(embeddings.numpy(), ROWS, layers.new_cache(64))) < 0.01
    assert error(decode(b"portable", cpu="cortex-a72"), expected.numpy()) < 0.03


def test_a_whole_forecast_matches_the_reference_in_any_batch(arm, walks):
    models = DualCast.from_pretrained(), DualCast.from_pretrained(device="cpu", precision="full")
    runtime, levels, reference = models[0].runtime, np.array([0.1, 0.5, 0.9]), models[1].runtime
    past = runtime.read(models[0].forecast(walks[:2100]).histories, 32)
    *encoder, layers = runtime._encoder
    model = {
        "layers": layers,
        "encoder": tuple(encoder),
        "tables": runtime.tables.packed,
        "settings": runtime._settings,
    }
    question = {"close": past.windows.close, "marks": runtime.tables.marks(0, 2048, 32), "levels": levels}

    def forecast(some):
        own = {
            "ends": past.windows.ends[some],
            "counts": past.counts[some],
            "scales": (past.scales[0], past.scales[1][some]),
        }
        saved = arm("forecast", (*DECODER, "forecast", "paths*", "simd*"), **model, **question, **own)
        return np.frombuffer(saved["quantiles"]).reshape(-1, 32, 3)

    together, expected = forecast(slice(None)), reference.sample(past, 32, levels, 0, 2048).quantiles
    assert (abs(together - expected) < 0.03 * np.ptp(expected, axis=-1, keepdims=True)).all()
    assert np.array_equal(forecast(slice(2, 3)), together[2:])


def test_vector_arithmetic(arm):
    random = np.random.default_rng(0)
    a, b = random.normal(size=256).astype(np.float32), np.geomspace(1e-6, 70, 256, dtype=np.float32)
    a[3] = np.nan
    got = {name: floats(data) for name, data in arm("vectors", a=a, b=b).items()}
    np.testing.assert_array_equal(got["fused"], (a.astype(np.float64) * b + 1).astype(np.float32))
    np.testing.assert_array_equal(got["lesser"], np.fmin(a, b))
    np.testing.assert_array_equal(got["greater"], np.fmax(a, b))
    np.testing.assert_allclose(got["total"][::4], b.reshape(-1, 4).sum(1), rtol=1e-6)
    np.testing.assert_allclose(got["root"], b**-0.5, rtol=2**-11)
    np.testing.assert_allclose(got["exp"], np.exp(-b), rtol=1e-6)
