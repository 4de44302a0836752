"""Decoding at full depth: greedy tokens beside llama.cpp and transformers, and what speculation saves."""

import copy
from itertools import cycle

import numpy as np
import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from bench import llama, models
from bench.harness import OURS
from dualcast.decode.trajectories import trajectory_uniforms
from dualcast.model.backbone import load_backbone
from dualcast.train.fast.network import Batch, FastNetwork
from dualcast.train.loop import without_cudnn

TABLE = "operators"
PATCHES = 4
GREEDY = "16 greedy tokens at full depth"


class FinancialHead(nn.Module):
    """Stands in for the text head, so that generate does the same work as our decoder and no more."""

    def __init__(self, vocabulary):
        super().__init__()
        self.vocabulary, self.heads, self.kinds = vocabulary, vocabulary.heads(), cycle(range(4))

    def forward(self, states):
        kind = next(self.kinds)
        inputs = self.vocabulary.head_inputs(states[:, -1:].float().expand(-1, 4, -1), None)[:, kind]
        logits = torch.full_like(self.heads.bias, -torch.inf)
        logits[kind] = self.heads.weight[kind] @ inputs[0] + self.heads.bias[kind]
        return logits.view(1, 1, -1)


def with_generate(reference):
    backbone, rows = reference.backbone, reference.vocabulary.embeddings()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(backbone.config)
    model.model, model.lm_head = copy.copy(backbone), FinancialHead(reference.vocabulary)
    table = torch.cat([rows.flatten(0, 1), reference.start[None]]).to(backbone.dtype)
    model.model._modules = backbone._modules | {"embed_tokens": nn.Embedding.from_pretrained(table)}
    options = {"max_new_tokens": 4 * PATCHES, "do_sample": False, "eos_token_id": None, "pad_token_id": None}

    @without_cudnn()
    def generate(history):
        ids = torch.cat(
            [torch.tensor([len(table) - 1]), (history + torch.arange(4) * rows.shape[1]).flatten()]
        )
        tokens = model.eval().generate(ids[None].to(table.device), **options)
        return tokens[0, len(ids) :].view(PATCHES, 4) % rows.shape[1]

    return generate


class TestGreedy:
    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, settings):
        """The model as it runs by default, and in full precision."""
        model = models.by_token(settings, held_acceptance=False)
        if not models.uses_mini(settings):
            return model, model, model.backbone.model
        body = load_backbone(model.config, settings.device, torch.float32)
        return model, models.by_token(settings, "full", held_acceptance=False), body

    @pytest.mark.parametrize("contender", [OURS, "dualcast in float32", "transformers generate"])
    def test_greedy(self, bench, pair, contender):
        model, full, body = pair
        if contender == "dualcast in float32" and full is model:
            pytest.skip("only a CPU has int8")
        reference = FastNetwork(body, full.checkpoint.vocabulary, full.backbone.start)
        (whole,) = models.tokens_of(model, models.histories(1, model.context))
        # On a GPU the prompts vary, since one that is repeated would hide a graph that is captured anew.
        queue = cycle(whole[cut:] for cut in range(bench.size(1, toy=1, cuda=len(whole))))
        timed = model if contender == OURS else full

        def decode(history):
            return timed.runtime.decoder.generate([history], PATCHES, None).tokens[0, 0]

        decode = with_generate(reference) if contender == "transformers generate" else decode
        history, tokens = bench.time(
            GREEDY,
            contender,
            lambda: (own := next(queue), decode(own)),
            bytes_moved=4 * PATCHES * models.weight_bytes(timed),
            rounds=bench.size(None, toy=1, cuda=len(whole) * (3 if contender == OURS else 1)),
        )
        if contender == OURS:
            bench.aim(0.085, "85 ms")

        # Rounding may settle a near tie either way, so each token must be all but the likeliest.
        history, tokens = history.to(bench.device), tokens.to(bench.device)
        states = reference.states(Batch(torch.cat([history, tokens])[None], None))[0, -PATCHES:]
        weight, bias = reference.vocabulary.heads()
        logits = torch.einsum("ptw,tkw->ptk", reference.vocabulary.head_inputs(states, tokens), weight) + bias
        shortfall = logits.amax(-1) - logits.take_along_dim(tokens[..., None], -1)[..., 0]
        assert (shortfall / (logits.amax(-1) - logits.mean(-1))).max() < 0.1


def test_llama_cpp(bench):
    if reason := llama.absence() or (not models.uses_mini(bench) and "it is compared on a CPU"):
        pytest.skip(reason)
    bench.record(GREEDY, llama.NAME, llama.time_decoding(torch.get_num_threads(), rounds=5), target=1)
    assert bench.row.seconds > 0.001


class TestSampling:
    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, settings):
        return models.by_token(settings, held_acceptance=True)

    @pytest.mark.parametrize("contender", [OURS, "without speculation"])
    def test_sampling(self, bench, model, contender):
        count, trajectories = bench.size(9, toy=1), model.config.sampling.trajectories
        histories = models.tokens_of(model, models.histories(count, model.context))

        def draw(history, speculate):
            uniforms = trajectory_uniforms(0, history.numpy(), trajectories, PATCHES)[None]
            return model.runtime.decoder.generate([history], PATCHES, uniforms, speculate)

        drawn = [draw(history, contender == OURS) for history in histories]
        passes, queue = np.mean([d.passes for d in drawn]), cycle(histories)
        bench.time(
            "Sampling at full depth, horizon 64",
            contender,
            lambda: draw(next(queue), contender == OURS),
            rounds=count,
            bytes_moved=passes * models.weight_bytes(model),
        )
        if contender == OURS:
            bench.note(passes=float(passes))
        assert torch.equal(drawn[0].tokens, draw(histories[0], contender != OURS).tokens)
