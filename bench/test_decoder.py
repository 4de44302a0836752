"""Decoding: greedy tokens beside transformers' generate, and sampling with and without speculation."""

import copy
from itertools import cycle

import numpy as np
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from bench import models
from bench.harness import OURS
from dualcast import DualCast
from dualcast.decode import randomness
from dualcast.model.backbone import start_embedding
from dualcast.model.fast import FastModel

PATCHES = 4


class FinancialHead(nn.Module):
    """Stands in for the text head, so that generate does the same work as our decoder and no more."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.heads, self.kinds = vocabulary, vocabulary.heads(), cycle(range(4))

    def forward(self, states):
        kind = next(self.kinds)
        inputs = self.vocabulary.head_inputs(states[:, -1:].float().expand(-1, 4, -1))[:, kind]
        logits = torch.full_like(self.heads.bias, -torch.inf)
        logits[kind] = self.heads.weight[kind] @ inputs[0] + self.heads.bias[kind]
        return logits.view(1, 1, -1)


def with_generate(reference, history):
    backbone, rows = reference.backbone, reference.vocabulary.embeddings()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(backbone.config)
    model.model, model.lm_head = copy.copy(backbone), FinancialHead(reference.vocabulary)
    table = torch.cat([rows.flatten(0, 1), reference.start[None]]).to(backbone.dtype)
    model.model._modules = backbone._modules | {"embed_tokens": nn.Embedding.from_pretrained(table)}
    ids = torch.cat([torch.tensor([len(table) - 1]), (history + torch.arange(4) * rows.shape[1]).flatten()])
    options = {"max_new_tokens": 4 * PATCHES, "do_sample": False, "eos_token_id": None, "pad_token_id": None}

    def generate():
        tokens = model.eval().generate(ids[None].to(table.device), **options)
        return tokens[0, len(ids) :].view(PATCHES, 4) % rows.shape[1]

    return generate


class TestGreedy:
    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, settings):
        """The model as it runs by default, and in full precision."""
        model = models.load(settings, held_acceptance=False)
        is_mini = models.uses_mini(settings)
        return model, DualCast.from_pretrained(device="cpu", precision="full") if is_mini else model

    @pytest.mark.parametrize("contender", [OURS, "dualcast, full precision", "transformers generate"])
    def test_greedy(self, bench, pair, contender):
        model, full = pair
        if contender == "dualcast, full precision" and full is model:
            pytest.skip("that is the default here")
        reference = FastModel(full.backbone, full.checkpoint.vocabulary, start_embedding(full.backbone))
        history = torch.from_numpy(model.sampler.encode(models.histories(1, model.context)[0])[0])
        timed = model if contender == OURS else full
        is_peer = contender == "transformers generate"
        tokens = bench.time(
            "16 greedy tokens",
            contender,
            with_generate(reference, history)
            if is_peer
            else lambda: timed.sampler.decoder.generate([history], PATCHES, None).tokens[0, 0],
            target=4 if is_peer and models.uses_mini(bench) else None,
            bytes_moved=4 * PATCHES * models.weight_bytes(timed),
        )
        bench.note(passes=4 * PATCHES, prompt_tokens=1 + history.numel())

        # Rounding may settle a near tie either way, so each token must be all but the likeliest.
        states = reference.states(torch.cat([history.to(tokens.device), tokens])[None])[0, -PATCHES:]
        weight, bias = reference.vocabulary.heads()
        logits = torch.einsum("ptw,tkw->ptk", reference.vocabulary.head_inputs(states), weight) + bias
        shortfall = logits.amax(-1) - logits.take_along_dim(tokens[..., None], -1)[..., 0]
        assert (shortfall / (logits.amax(-1) - logits.mean(-1))).max() < 0.1


class TestSampling:
    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, settings):
        return models.load(settings, held_acceptance=True)

    @pytest.mark.parametrize("contender", [OURS, "without speculation"])
    def test_sampling(self, bench, model, contender):
        sampler, count = model.sampler, bench.size(31, toy=1)
        histories = [sampler.encode(close)[0] for close in models.histories(count, model.context)]

        def draw(history, speculate):
            return sampler.trajectories([history], PATCHES, [randomness.stream(0, history)], speculate)

        drawn = [draw(history, contender == OURS) for history in histories]
        passes, queue = np.mean([d.passes for d in drawn]), cycle(histories)
        bench.time(
            models.DECODING,
            contender,
            lambda: draw(next(queue), contender == OURS),
            rounds=count,
            bytes_moved=passes * models.weight_bytes(model),
        )
        bench.note(passes=float(passes))
        if contender == OURS:
            bench.note(acceptance=float(np.mean([d.acceptance for d in drawn])), model=model.name)
        assert torch.equal(drawn[0].tokens, draw(histories[0], contender != OURS).tokens)
