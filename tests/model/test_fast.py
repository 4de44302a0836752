import numpy as np
import pytest
import torch

from dualcast.config import VocabularyConfig
from dualcast.features.standardise import PATCH_FEATURES
from dualcast.model.checkpoint import BUNDLED
from dualcast.model.one_pass import vocabulary_class
from dualcast.model.vocabulary import FEATURES, Vocabulary, rectify, token_features
from dualcast.model.weights import Frozen
from dualcast.ops import IGNORE
from dualcast.tokenizer import Tokenizer
from dualcast.train.fast.network import Batch, FastNetwork, weighted_loss

ONE_PASS = {"head_rank": 16, "position": "patch", "one_pass": True}


@pytest.fixture(scope="module")
def tokenizer(tiny_checkpoint):
    return Tokenizer.load(tiny_checkpoint)


def build(backbone, tokenizer, **config):
    config = VocabularyConfig(**config)
    vocabulary = vocabulary_class(config)(config, token_features(tokenizer), 64, 0.1)
    if config.position == "patch":
        vocabulary.adopt(tokenizer, np.random.default_rng(0).integers(32, size=(5000, 4)))
    return FastNetwork(backbone, vocabulary, Frozen.of(backbone).start)


def batch(tokens):
    return Batch(
        tokens, torch.randn(*tokens.shape[:2], PATCH_FEATURES, generator=torch.Generator().manual_seed(0))
    )


@pytest.mark.parametrize(
    "config", [{"head_rank": 16}, {"free_rows": True}, {"head_rank": 16, "position": "patch"}, ONE_PASS]
)
@pytest.mark.parametrize("architecture", ["qwen3", "gpt2"])
def test_training_lowers_the_loss_and_changes_no_backbone_weight(
    make_backbone, tokenizer, architecture, config
):
    model = build(make_backbone(architecture).base_model, tokenizer, **config)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    tokens, losses = torch.randint(32, (4, 3, 4)), []
    optimiser = torch.optim.AdamW(model.parameters(), 0.05)
    for _ in range(10):
        optimiser.zero_grad()
        losses.append(weighted_loss(model(batch(tokens)), (1, 0.5, 0.25, 0.125), 8))
        losses[-1].backward()
        optimiser.step()
    changed = {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])}
    assert losses[-1] < 0.95 * losses[0]
    assert changed == {f"vocabulary.{name}" for name, _ in model.vocabulary.named_parameters()}


def test_the_loss_is_equation_4_without_the_first_patch_or_padding(make_backbone, tokenizer):
    model, tokens = build(make_backbone().model, tokenizer), torch.randint(32, (2, 3, 4))
    tokens[1, 2] = IGNORE
    rows, heads = model.vocabulary.embeddings(), model.vocabulary.heads()
    weights, expected = (1, 0.5, 0.25, 0.125), 0
    for window in (tokens[0].flatten(), tokens[1, :2].flatten()):
        inputs = torch.stack([model.start, *(rows[i % 4, token] for i, token in enumerate(window))])
        states = model.backbone(inputs_embeds=inputs[None]).last_hidden_state[0]
        for i in range(4, len(window)):
            logits = heads.weight[i % 4] @ states[i] + heads.bias[i % 4]
            expected -= weights[i % 4] * logits.log_softmax(0)[window[i]] / 3
    torch.testing.assert_close(weighted_loss(model(batch(tokens)), weights, 3), expected)


def test_no_token_is_predicted_from_itself_or_later_ones(make_backbone, tokenizer):
    model, tokens = build(make_backbone().model, tokenizer), torch.randint(1, 32, (1, 4, 4))
    altered = tokens.clone()
    altered.view(-1)[10:] = 0
    same = (model.states(batch(tokens)) == model.states(batch(altered))).all(-1).flatten()
    assert same.tolist() == [True] * 7 + [False] * 5


def test_a_patchs_heads_see_only_earlier_patches_and_its_earlier_tokens(make_backbone, tokenizer):
    model = build(make_backbone().model, tokenizer, head_rank=16, position="patch").requires_grad_(False)
    model.vocabulary.shapes_into_shapes.normal_()
    first = batch(torch.randint(1, 32, (1, 4, 4)))
    for kind in range(4):
        second = Batch(first.tokens.clone(), first.features.clone())
        second.tokens.view(-1)[8 + kind :], second.features[:, 2:] = 0, 0
        one, other = (
            model.vocabulary.head_inputs(model.states(own)[0], own.tokens[0, 1:]) for own in (first, second)
        )
        assert (one == other).all(-1).flatten().tolist() == [True] * (5 + kind) + [False] * (7 - kind)


def test_each_lead_is_taught_its_own_later_patch():
    tokens = torch.arange(20)[None, :, None].expand(1, -1, 4)
    ahead = batch(tokens).ahead(16)[0, ..., 0]
    patch, lead = (ahead != IGNORE).nonzero().T
    assert torch.equal(ahead[patch, lead], 1 + patch + lead) and set(lead.tolist()) == set(range(16))
    assert (ahead[:, 0] != IGNORE).all()


def test_one_pass_gives_each_token_type_a_whole_distribution(make_backbone, tokenizer):
    vocabulary = build(make_backbone().model, tokenizer, **ONE_PASS).vocabulary.requires_grad_(False)
    vocabulary.log_frequency.copy_(torch.randn(4, 32).log_softmax(-1))
    for parameter in (vocabulary.given, vocabulary.groups, vocabulary.own, vocabulary.head.direct):
        parameter.normal_()
    for kind in range(4):
        tokens = torch.full((32, 3, 4), IGNORE)
        tokens[:, 2], tokens[:, 2, kind] = 5, torch.arange(32)
        nats = vocabulary.nats(torch.randn(64).expand(32, 1, -1), tokens)
        assert float(nats[:, kind].neg().exp().sum()) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("free_rows", [False, True])
def test_near_codewords_start_with_near_rows(make_backbone, free_rows):
    """With rows drawn independently the ratio is 1."""
    tokenizer = Tokenizer.load(BUNDLED)
    vocabulary = build(make_backbone().model, tokenizer, free_rows=free_rows).vocabulary.requires_grad_(False)
    for kind, codebook in enumerate([tokenizer.summary_codebook, *tokenizer.codec.codebooks]):
        nearest = torch.cdist(codebook, codebook).fill_diagonal_(torch.inf).argmin(1)
        for rows in (vocabulary.embeddings()[kind], vocabulary.heads().weight[kind]):
            assert (rows - rows[nearest]).norm(dim=1).mean() / torch.pdist(rows).mean() < 0.85


@pytest.mark.parametrize("weight", [0.0, 0.5])
def test_drift_weight_shrinks_only_the_preference_for_a_direction(make_backbone, tokenizer, weight):
    vocabulary = build(make_backbone().model, tokenizer).vocabulary.requires_grad_(False)
    whole = vocabulary.heads().weight
    vocabulary.config = VocabularyConfig(drift_weight=weight)
    shrunk, points = vocabulary.heads().weight, tokenizer.summary_codebook
    opposite = [points.tolist().index([-drift, volatility]) for drift, volatility in points.tolist()]
    torch.testing.assert_close(shrunk[0] + shrunk[0, opposite], whole[0] + whole[0, opposite])
    torch.testing.assert_close(shrunk[0] - shrunk[0, opposite], weight * (whole[0] - whole[0, opposite]))
    assert torch.equal(shrunk[1:], whole[1:])


def test_free_rows_at_the_papers_width_have_its_parameter_count():
    with torch.device("meta"):
        vocabulary = Vocabulary(VocabularyConfig(free_rows=True), torch.empty(4, 1024, FEATURES), 4096, 1.0)
    assert sum(parameter.numel() for parameter in vocabulary.parameters()) == 33_554_432


def test_the_folded_readout_is_the_trained_one(make_backbone, tokenizer):
    readout, states = (
        build(make_backbone().model, tokenizer, head_rank=16).vocabulary.readout,
        torch.randn(9, 4, 64),
    )
    readout.calibrate(3 * states + 1)
    weight, bias = readout.folded()
    torch.testing.assert_close(rectify(torch.einsum("ntw,trw->ntr", states, weight) + bias), readout(states))
