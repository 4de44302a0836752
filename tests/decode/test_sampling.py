"""Speculation and redraws must leave the model's distribution as it is."""

import os

import numpy as np
import pytest
import torch
from scipy import stats

from dualcast.config import VocabularyConfig
from dualcast.decode import randomness
from dualcast.decode.paths import PathSampler
from dualcast.decode.runners import make_runner
from dualcast.decode.sampler import sorted_quantiles
from dualcast.decode.trajectories import Decoder, correct_drafts
from dualcast.model.backbone import start_embedding
from dualcast.model.fast import FastModel
from dualcast.model.vocabulary import Vocabulary, token_features
from dualcast.tokenizer import Tokenizer, TokenizerConfig

CODES = 8
DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


@pytest.fixture(scope="module")
def tokenizer():
    random = np.random.default_rng(0)
    patches = random.standard_normal((2000, 16)) * random.lognormal(-4, 0.5, (2000, 1))
    return Tokenizer.fit(patches, TokenizerConfig(codes=CODES, steps=20, batch=256, candidates=2))


@pytest.fixture(scope="module")
def model(make_backbone, tokenizer):
    """Strong random heads, so that the model is far from its drafts and many are refused."""
    backbone = make_backbone().model
    vocabulary = Vocabulary(VocabularyConfig(head_rank=8), token_features(tokenizer), 64, 1.0)
    vocabulary.requires_grad_(False).head.direct.normal_(std=1.5)
    vocabulary.readout.narrow.normal_()
    vocabulary.log_frequency.normal_(std=0.3)
    return FastModel(backbone, vocabulary, start_embedding(backbone)).to(DEVICE)


@pytest.fixture(scope="module")
def decoder(model):
    return Decoder(make_runner(model.backbone, 64, int8=DEVICE == "cpu"), model.vocabulary, model.start)


HISTORIES = [torch.tensor([[1, 2, 3, 4], [5, 6, 7, 0]]), torch.tensor([[7, 7, 1, 0]])]


def uniforms(*shape):
    return torch.rand(*shape, 4, 3, generator=torch.Generator().manual_seed(0))


def test_a_corrected_draft_follows_the_model():
    p, q = torch.tensor([0.5, 0.0, 0.1, 0.4]), torch.tensor([0.1, 0.4, 0.3, 0.2])
    torch.manual_seed(0)
    drafts = torch.multinomial(q, 40_000, replacement=True)
    tokens = correct_drafts(p.expand(40_000, 4), q[None], drafts, torch.rand(40_000, 3))
    counts = tokens.bincount()
    assert counts[1] == 0
    assert stats.chisquare(counts[[0, 2, 3]], [20_000, 4_000, 16_000]).pvalue > 0.001
    assert (tokens == drafts).float().mean().item() == pytest.approx(0.4, abs=0.01)  # The sum of min(p, q).


def test_speculation_gives_the_tokens_of_plain_decoding_in_fewer_passes(decoder):
    quick, plain = (
        decoder.generate(HISTORIES, 3, uniforms(2, 5, 3), speculate) for speculate in (True, False)
    )
    assert torch.equal(quick.tokens, plain.tokens)
    assert torch.equal(quick.probabilities, plain.probabilities)
    assert 0.3 < quick.acceptance < 0.9
    assert quick.passes < plain.passes == 12


def test_a_large_int8_batch_skips_speculation_and_gets_the_same_tokens(decoder):
    draws = uniforms(2, 8, 3)
    together, alone = decoder.generate(HISTORIES, 3, draws), decoder.generate(HISTORIES[:1], 3, draws[:1])
    assert torch.equal(together.tokens[:1], alone.tokens)
    assert DEVICE != "cpu" or alone.passes < together.passes == 12


def test_perfect_drafts_take_one_pass_a_patch(model, tokenizer):
    vocabulary = Vocabulary(VocabularyConfig(), token_features(tokenizer), 64, 1.0).requires_grad_(False)
    vocabulary.head.direct.zero_()
    decoder = Decoder(make_runner(model.backbone, 64, int8=False), vocabulary.to(DEVICE), model.start)
    drawn = decoder.generate(HISTORIES, 4, uniforms(2, 3, 4))
    assert (drawn.passes, drawn.acceptance) == (5, 1.0)


def test_the_sampler_and_the_loss_agree_on_every_probability(model):
    decoder = Decoder(make_runner(model.backbone, 64, int8=False), model.vocabulary, model.start)
    drawn = decoder.generate(HISTORIES[:1], 3, uniforms(1, 4, 3))
    sequences = torch.cat([HISTORIES[0].expand(4, -1, -1).to(DEVICE), drawn.tokens[0]], 1)
    sampled = drawn.probabilities[0].take_along_dim(drawn.tokens[0, ..., None], -1)[..., 0]
    torch.testing.assert_close(-sampled.log(), model(sequences)[:, -3:], atol=1e-3, rtol=1e-3)


def test_speculative_trajectories_have_the_models_joint_distribution(model, decoder):
    """All 8^4 first patches are scored through transformers, and two pairs of their tokens are counted."""
    patches = torch.cartesian_prod(*[torch.arange(CODES)] * 4)[:, None]
    sequences = torch.cat([HISTORIES[1].expand(len(patches), -1, -1), patches], 1).to(DEVICE)
    joint = (-model(sequences).sum((1, 2))).exp().view([CODES] * 4).double().cpu()
    tokens = decoder.generate(HISTORIES[1:], 1, uniforms(1, 4000, 1)).tokens[0, :, 0].cpu()
    for first, expected in ((0, joint.sum((2, 3))), (2, joint.sum((0, 1)))):
        counts = (tokens[:, first] * CODES + tokens[:, first + 1]).bincount(minlength=CODES**2)
        assert stats.chisquare(counts, 4000 * expected.flatten() / expected.sum()).pvalue > 0.001


def test_greedy_takes_the_likeliest_token_each_time(decoder):
    drawn = decoder.generate(HISTORIES, 2, None)
    assert drawn.tokens.shape == (2, 1, 2, 4)
    assert torch.equal(drawn.tokens, drawn.probabilities.argmax(-1))


def test_redraws_keep_the_dependence_between_patches(tokenizer):
    """In this chain a summary token repeats nine times in ten."""
    tokens = np.zeros((CODES, 2, 4), np.int64)
    tokens[..., 0] = np.arange(CODES)[:, None]
    probabilities = np.full((CODES, 2, 4, CODES), 1 / CODES, np.float32)
    probabilities[:, 1, 0] = 0.1 / 7 + (0.9 - 0.1 / 7) * np.eye(CODES)
    draws = randomness.for_paths(np.random.default_rng(0), 2048, 2)
    paths = PathSampler(tokenizer).redraw(tokens, probabilities, draws)[CODES:]
    assert np.mean(paths[:, 0, 0] == paths[:, 1, 0]) == pytest.approx(0.9, abs=0.02)
    assert np.bincount(paths[:, 0, 0]).tolist() == [256] * CODES


def test_stratified_draws_fill_every_stratum_and_each_is_uniform():
    draws = np.stack([randomness.stratified(np.random.default_rng(seed), 8, 2) for seed in range(500)])
    assert (np.sort((draws * 8).astype(int), 1) == np.arange(8)[:, None, None]).all()
    assert stats.kstest(draws[:, 3, 1, 2], "uniform").pvalue > 0.001
    assert abs(np.corrcoef(draws[:, 3, 0, 0], draws[:, 3, 1, 0])[0, 1]) < 0.15


def test_quantiles_are_numpys():
    values, levels = (
        np.sort(np.random.default_rng(0).normal(size=(3, 11))),
        np.array([0.001, 0.3, 0.5, 0.999]),
    )
    np.testing.assert_allclose(
        sorted_quantiles(values, levels), np.quantile(values, levels, 1, method="hazen").T
    )
