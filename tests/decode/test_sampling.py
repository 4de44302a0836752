"""Speculation and redraws must leave the model's distribution as it is."""

import os

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from dualcast.config import SamplingConfig, VocabularyConfig
from dualcast.data import Windows
from dualcast.decode.branches import shifted, sobol
from dualcast.decode.patchwise import PatchDecoder
from dualcast.decode.runners import make_runner
from dualcast.decode.trajectories import TokenDecoder, correct_drafts
from dualcast.features.standardise import Past
from dualcast.forecaster import History
from dualcast.model.patchwise import PatchVocabulary, summary_features
from dualcast.model.vocabulary import Vocabulary, token_features
from dualcast.model.weights import Frozen
from dualcast.tokenizer import Tokenizer, TokenizerConfig
from dualcast.train.fast.network import Batch, FastNetwork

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
    return FastNetwork(backbone, vocabulary, Frozen.of(backbone).start).to(DEVICE)


def decoder_of(model, vocabulary, int8=False):
    runner = make_runner(Frozen.of(model.backbone), None, 64, int8)
    return TokenDecoder(
        runner, vocabulary, model.start, Tokenizer(TokenizerConfig(codes=CODES, candidates=1)), 4
    )


def nats(model, tokens):
    return model(Batch(tokens, torch.empty(0)))


@pytest.fixture(scope="module")
def decoder(model):
    return decoder_of(model, model.vocabulary, int8=DEVICE == "cpu")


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
    torch.testing.assert_close(
        quick.probabilities, plain.probabilities, rtol=0, atol=1e-4 * (DEVICE != "cpu")
    )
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
    decoder = decoder_of(model, vocabulary.to(DEVICE))
    drawn = decoder.generate(HISTORIES, 4, uniforms(2, 3, 4))
    assert (drawn.passes, drawn.acceptance) == (5, 1.0)


def test_the_sampler_and_the_loss_agree_on_every_probability(model):
    decoder = decoder_of(model, model.vocabulary)
    drawn = decoder.generate(HISTORIES[:1], 3, uniforms(1, 4, 3))
    sequences = torch.cat([HISTORIES[0].expand(4, -1, -1), drawn.tokens[0]], 1).to(DEVICE)
    sampled = drawn.probabilities[0].take_along_dim(drawn.tokens[0, ..., None], -1)[..., 0]
    torch.testing.assert_close(-sampled.log(), nats(model, sequences)[:, -3:].cpu(), atol=1e-3, rtol=1e-3)


def test_speculative_trajectories_have_the_models_joint_distribution(model, decoder):
    """All 8^4 first patches are scored through transformers, and two pairs of their tokens are counted."""
    patches = torch.cartesian_prod(*[torch.arange(CODES)] * 4)[:, None]
    sequences = torch.cat([HISTORIES[1].expand(len(patches), -1, -1), patches], 1).to(DEVICE)
    joint = (-nats(model, sequences).sum((1, 2))).exp().view([CODES] * 4).double().cpu()
    tokens = decoder.generate(HISTORIES[1:], 1, uniforms(1, 4000, 1)).tokens[0, :, 0]
    for first, expected in ((0, joint.sum((2, 3))), (2, joint.sum((0, 1)))):
        counts = (tokens[:, first] * CODES + tokens[:, first + 1]).bincount(minlength=CODES**2)
        assert stats.chisquare(counts, 4000 * expected.flatten() / expected.sum()).pvalue > 0.001


def test_greedy_takes_the_likeliest_token_each_time(decoder):
    drawn = decoder.generate(HISTORIES, 2, None)
    assert drawn.tokens.shape == (2, 1, 2, 4)
    assert torch.equal(drawn.tokens, drawn.probabilities.argmax(-1))


def test_stratified_draws_fill_every_stratum_and_each_is_uniform():
    draws = np.stack(
        [shifted(sobol(8, 8), np.random.default_rng(seed)).T.reshape(2, 4, 8) for seed in range(500)]
    )
    assert (np.sort((draws * 8).astype(int)) == np.arange(8)).all()
    assert stats.kstest(draws[:, 1, 2, 3], "uniform").pvalue > 0.001
    assert abs(np.corrcoef(draws[:, 0, 0, 3], draws[:, 1, 0, 3])[0, 1]) < 0.15


class TestPatches:
    """The decoder folds the trained layers into its own, and must still give their probabilities."""

    @pytest.fixture
    def parts(self, model, tokenizer):
        config = VocabularyConfig(head_rank=8, position="patch")
        vocabulary = PatchVocabulary(config, token_features(tokenizer), 64, 1.0).requires_grad_(False)
        vocabulary.points.copy_(tokenizer.summary_codebook)
        for parameter in (vocabulary.head.direct, vocabulary.readout.narrow, vocabulary.shapes_into_shapes):
            parameter.normal_()
        closes = [np.exp(np.random.default_rng(n).normal(0, 0.02, n).cumsum()) for n in (50, 33)]
        past = Past(
            Windows.of([History("", close, pd.RangeIndex(len(close))) for close in closes]),
            48,
            SamplingConfig(),
        )
        decoder = PatchDecoder(
            make_runner(Frozen.of(model.backbone), None, 64, False), vocabulary.to(DEVICE), 4, 0.6
        )
        return FastNetwork(model.backbone, vocabulary, model.start), decoder, past

    def logits(self, network, past, points, tokens):
        """For the second series, continued by summaries `points`: those of the next patch's `tokens`."""
        features = np.concatenate(
            [
                past.standardised.features()[1, :2],
                summary_features(points),
                summary_features(np.zeros((1, 2))),
            ]
        )
        states = network.states(Batch(torch.empty(0), torch.from_numpy(features)[None].to(DEVICE)))[:, -1]
        weight, bias = network.vocabulary.heads()
        inputs = network.vocabulary.head_inputs(states, torch.tensor([tokens], device=DEVICE))
        return (torch.einsum("tr,tkr->tk", inputs[0], weight) + bias).cpu()

    def test_summaries_are_the_networks_after_each_trajectorys_nodes(self, parts):
        network, decoder, past = parts
        given = decoder.distributions(past, 3, 0)
        for patch, trajectory in ((0, 0), (1, 3), (2, 1)):
            logits = self.logits(network, past, given.nodes[1, :patch, trajectory], [0] * 4)
            np.testing.assert_allclose(given.summaries[1, patch, trajectory], logits[0].softmax(0), atol=1e-4)

    def test_l0_at_a_centre_is_the_networks_given_that_summary(self, parts):
        network, decoder, past = parts
        # A token too rare to move the mean is put on the centre.
        network.vocabulary.log_frequency[0, 0] = -50
        given = PatchDecoder(decoder.runner, network.vocabulary, 4, 0.6).distributions(past, 1, 0)
        for centre in (0, 5):
            network.vocabulary.points[0] = torch.from_numpy(given.centres[1, 0, centre])
            logits = self.logits(network, past, np.zeros((0, 2)), [0] * 4)
            np.testing.assert_allclose(given.coarse[1, 0, centre], logits[1].softmax(0), atol=1e-4)

    def test_greedy_takes_the_likeliest_token_given_the_earlier_ones(self, parts):
        network, decoder, past = parts
        tokens, probabilities = (own[1] for own in decoder.greedy(past, 3))
        points = network.vocabulary.points.cpu().numpy()
        for patch, own in enumerate(tokens.tolist()):
            shares = self.logits(network, past, points[tokens[:patch, 0]], own).softmax(1)
            assert shares.argmax(1).tolist() == own
            np.testing.assert_allclose(probabilities[patch], shares.amax(1), atol=1e-4)
