import copy
import pickle

import numpy as np
import pytest
import torch

from dualcast import Tokenizer
from dualcast.errors import InputError
from dualcast.model.checkpoint import BUNDLED
from dualcast.ops.codec import (
    CodecFit,
    CodecWeights,
    PatchCodec,
    ProjectionWeights,
    normalise,
    rotate_to,
    to_points,
)


def returns(count):
    random = np.random.default_rng(count)
    patches = random.standard_t(3, (count, 16)) * random.lognormal(-4.2, 1, (count, 1))
    patches[:3] = np.stack([np.zeros(16), np.full(16, 0.01), np.r_[np.zeros(15), -30.0]])[:count]
    return patches


def random_weights(codes=64, latent=16, hidden=64, sizes=(0.7, 0.5, 0.35), device="cpu"):
    def network(inputs, outputs):
        direct = torch.eye(inputs, outputs) + 0.1 * torch.randn(inputs, outputs)
        others = 0.2 * torch.randn(hidden, inputs), torch.randn(hidden), 0.02 * torch.randn(hidden, outputs)
        return ProjectionWeights(*(part.to(device) for part in (direct, *others)))

    codebooks = torch.randn(3, codes, latent) * torch.tensor(sizes)[:, None, None]
    return CodecWeights(network(16, latent), network(latent, 16), codebooks.to(device))


def random_codec(candidates=8, device="cpu", **sizes):
    weights = random_weights(device=device, **sizes)
    summary = torch.randn(weights.codebooks.shape[1], 2) * 2 - torch.tensor([0, 8])
    return PatchCodec(weights, summary.to(device), candidates)


def assert_best(codec, patches, tokens):
    """The tokens are those of the search in float64, or as good to within what float32 can tell."""
    assert tokens.shape == (len(patches), 4)
    assert tokens.dtype == np.int64
    tokens, width = torch.from_numpy(tokens), codec.candidates
    drift, volatility, shapes = normalise(torch.from_numpy(patches))
    gaps = torch.cdist(to_points(drift, volatility).double(), codec.summary_codebook.cpu().double()).square()
    assert (gaps.gather(1, tokens[:, :1])[:, 0] <= gaps.amin(1) + 1e-3).all()

    books = codec.weights.codebooks.cpu().double()
    latents = ProjectionWeights(*(part.cpu().double() for part in codec.weights.encoder))(shapes.double())
    errors = []
    for hand in range(width):
        residuals = latents
        for book in books[0, hand::width], books[1], books[2]:
            residuals = residuals - book[torch.cdist(residuals, book).argmin(1)]
        errors.append(residuals.square().sum(1))
    error = (latents - sum(books[level, tokens[:, level + 1]] for level in range(3))).square().sum(1)
    # A tie at an early level sends a candidate another way, about once in a hundred thousand patches.
    differs = ~torch.isclose(error, torch.stack(errors).amin(0), rtol=1e-4, atol=1e-6)
    assert differs.sum() <= len(patches) // 1000


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (67, {"candidates": 4}),
        (21, {"codes": 4, "latent": 3, "hidden": 5, "candidates": 3}),
        (37, {"codes": 256, "latent": 21, "hidden": 70, "candidates": 1}),
        (19, {"codes": 128, "latent": 7, "candidates": 5, "sizes": (1, 0.5, 0.2)}),
        (19, {"candidates": 2, "sizes": (1, 1e-3, 0)}),  # Too small to round, and far from any residual.
        (0, {"candidates": 2}),
    ],
)
def test_encode_finds_the_best_candidate(run, rows, options):
    codec, patches = random_codec(device=run.device, **options), returns(rows)
    assert_best(codec, patches, codec.encode(patches, backend=run.backend))


def test_encode_with_fitted_codebooks(run):
    if run.backend == "triton" and run.device == "cpu":
        pytest.skip("too slow in the interpreter")
    tokenizer, patches = Tokenizer.load(BUNDLED).to(run.device), returns(1500)
    codec = PatchCodec(tokenizer.codec.weights(), tokenizer.summary_codebook, 8)
    assert_best(codec, patches, codec.encode(patches, backend=run.backend))


def test_ties_go_to_the_lowest_index(run):
    """A matrix product may round its last columns another way, so these codewords have exact products."""

    def twice(width):
        axes = torch.cat([torch.eye(width), -torch.eye(width)])
        return torch.cat([axes * 2.0 ** (1 - k) for k in range(32)])[:64].repeat(2, 1).to(run.device)

    weights, summary = random_weights(codes=128, device=run.device), twice(2)
    weights.codebooks[:] = twice(weights.codebooks.shape[-1])
    assert PatchCodec(weights, summary, 2).encode(returns(40), backend=run.backend).max() < 64


def test_a_patch_depends_on_no_other_and_on_no_thread_count(set_threads):
    codec, patches = random_codec(codes=1024), returns(700)
    set_threads(1)
    tokens = np.stack([codec.encode(patch) for patch in patches])
    decoded = np.stack([codec.decode(four) for four in tokens])
    for threads, rows in (1, 700), (2, 700), (3, 41):
        set_threads(threads)
        assert np.array_equal(codec.encode(patches[:rows]), tokens[:rows])
        assert np.array_equal(codec.decode(tokens[:rows]), decoded[:rows])


@pytest.mark.parametrize(("rows", "options"), [(301, {}), (5, {"latent": 21, "hidden": 7}), (0, {})])
def test_decode_agrees_with_float64(run, rows, options):
    codec = random_codec(device=run.device, **options)
    tokens = np.random.default_rng(0).integers(64, size=(rows, 4))
    direct, up, bias, down = (part.cpu().double().numpy() for part in codec.weights.decoder)
    latents = codec.weights.codebooks.cpu().double().numpy()[range(3), tokens[:, 1:]].sum(1)
    shapes = latents @ direct + np.maximum(latents @ up.T + bias, 0) @ down
    shapes = (shapes - shapes.mean(1, keepdims=True)) / shapes.std(1, keepdims=True)
    points = codec.summary_codebook.cpu().double().numpy()[tokens[:, 0]]
    scaled = codec.decode(tokens, backend=run.backend) / np.exp(points[:, 1:] / 2)
    np.testing.assert_allclose(scaled, points[:, :1] / 4 + shapes, atol=1e-5)


def test_layout_and_type_do_not_matter(run):
    codec, patches = random_codec(candidates=1, device=run.device), returns(12).astype(np.float32)
    tokens = codec.encode(patches.astype(np.float64), backend=run.backend)
    frozen = np.asfortranarray(patches[::-1].astype(">f4"))[::-1].reshape(3, 4, 16)
    frozen.flags.writeable = False
    assert np.array_equal(codec.encode(frozen, backend=run.backend), tokens.reshape(3, 4, 4))
    narrow, wide = (codec.decode(tokens.astype(kind), backend=run.backend) for kind in ("u1", "i8"))
    assert np.array_equal(narrow, wide)


@pytest.mark.parametrize("backend", ["torch", "cpp"])
@pytest.mark.parametrize("row", [0, 299])
def test_one_bad_row_is_refused(backend, row):
    codec = random_codec()
    for value in np.nan, -np.inf:
        patches = returns(300)
        patches[row, 5] = value
        with pytest.raises(InputError, match="finite"):
            codec.encode(patches, backend=backend)
        with pytest.raises(InputError, match="finite"):
            CodecFit(codec.weights, 0.1, backend=backend).step(torch.from_numpy(patches), 0.1, 0.1)
    for value in -1, 64:
        tokens = np.zeros((300, 4), int)
        tokens[row, 2] = value
        with pytest.raises(InputError, match="between 0 and 63"):
            codec.decode(tokens, backend=backend)


def test_weights_that_do_not_fit_are_named():
    weights, summary = random_weights(), torch.randn(64, 2)
    with pytest.raises(InputError, match=r"decoder\.direct must have shape"):
        PatchCodec(weights._replace(decoder=random_weights(latent=8).decoder), summary, 8)
    with pytest.raises(InputError, match="weights must be finite"):
        PatchCodec(weights._replace(codebooks=weights.codebooks / 0), summary, 8)
    with pytest.raises(InputError, match="power of two"):
        random_codec(codes=48)
    with pytest.raises(InputError, match="shapes must have shape"):
        CodecFit(weights, 0.1).step(torch.randn(5, 15), 0.1, 0.1)
    with pytest.raises(InputError, match="float32"):
        CodecFit(weights._replace(codebooks=weights.codebooks.double()), 0.1)


def test_a_codec_that_has_run_can_be_copied():
    codec, patches = random_codec(), returns(9)
    tokens = codec.encode(patches)
    for twin in copy.deepcopy(codec), pickle.loads(pickle.dumps(codec)):
        assert np.array_equal(twin.encode(patches), tokens)


def after_two_steps(shapes, backend=None, **options):
    """The latents, the gradients, the averages, and how far each weight has moved."""
    torch.manual_seed(0)
    weights = random_weights(device=shapes.device, **options)
    parts, fit = (
        [*weights.encoder, *weights.decoder, weights.codebooks],
        CodecFit(weights, 0.3, backend=backend),
    )
    before = [part.clone() for part in parts]
    fit.step(shapes[3:], 0.01, 0.5)
    latents = fit.step(shapes, 0.005, 0.2)
    moves = [part - old for part, old in zip(parts, before, strict=True)]
    return [part.cpu() for part in (latents, *fit.gradients, fit.ema_count, fit.ema_sum, *moves)]


@pytest.mark.parametrize(("rows", "options"), [(301, {}), (33, {"codes": 4, "latent": 21, "hidden": 5})])
def test_steps_agree_with_autograd_and_adam(run, rows, options):
    shapes = normalise(torch.from_numpy(returns(rows)))[2]
    steps = after_two_steps(shapes.to(run.device), run.backend, **options)
    for found, expected in zip(steps, after_two_steps(shapes, "torch", **options), strict=True):
        assert (found - expected).norm() < 1e-4 * expected.norm()


def test_steps_have_the_same_bits_on_any_number_of_threads(set_threads):
    shapes, steps = torch.randn(1500, 16), []
    for threads in 1, 3:
        set_threads(threads)
        steps.append(after_two_steps(shapes))
    assert all(map(torch.equal, *steps))


def test_the_rotation_trick_turns_the_gradient_back_by_the_same_rotation():
    latent, quantised = torch.tensor([[2.0, 0, 0]], requires_grad=True), torch.tensor([[0.0, 3, 0]])
    jacobian = torch.autograd.functional.jacobian(lambda x: rotate_to(x, quantised), latent)[0, :, 0]
    assert torch.equal(rotate_to(latent, quantised), quantised)
    torch.testing.assert_close(jacobian, 1.5 * torch.tensor([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]]))
