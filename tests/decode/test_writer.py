"""The decoder's replies against the scorer's, which runs peft's layers through transformers."""

import os
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from dualcast.model.checkpoint import Checkpoint
from dualcast.paper.policy import Regimes
from dualcast.paper.writer import Nucleus

TRITON_DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"


def disagreement(scorer, questions, written):
    size = len(written) // len(questions)
    nats = scorer(
        questions, [[w.reply for w in written[at : at + size]] for at in range(0, len(written), size)]
    )
    text = nats.text.detach().cpu().numpy() - np.concatenate([w.text_nats for w in written])
    return np.abs(
        [*text, *(nats.forecast.detach().cpu().numpy() - [w.forecast_nats for w in written]).ravel()]
    )


@pytest.mark.parametrize("tilt", [False, True])
@pytest.mark.parametrize("runner", ["torch", "transformers", "int8"])
def test_sampling_and_scoring_agree(make_writer, runner, tilt):
    writer, scorer, questions = make_writer(runner, tilt)
    written = writer.write(questions, torch.rand(2, 32, 24, generator=torch.Generator().manual_seed(0)))
    assert {w.reply.closed for w in written} == {True, False}
    errors = disagreement(scorer, questions, written)
    assert errors.mean() < 0.04 if runner == "int8" else errors.max() < 1e-3
    for parameter in scorer.adapter.up.values():
        parameter.data.zero_()
    assert disagreement(scorer, questions, written).mean() > 0.05


@pytest.mark.skipif(find_spec("triton") is None, reason="triton is not installed")
def test_the_triton_runner_agrees_too(make_writer):
    writer, scorer, questions = make_writer(
        "triton", True, TRITON_DEVICE, 2, num_hidden_layers=1, num_attention_heads=2
    )
    assert disagreement(scorer, questions[:1], writer.write(questions[:1], torch.rand(1, 1, 18))).max() < 1e-3


@pytest.mark.parametrize("tilt", [False, True])
def test_every_reply_parses_and_does_not_depend_on_its_batch(make_writer, tilt):
    writer, _, questions = make_writer("int8", tilt)
    chat, uniforms = writer.language.prompter.chat, torch.rand(2, 40, 24)
    uniforms[:, 0], uniforms[:, 1] = 0.0, 1 - 2**-24
    written = writer.write(questions, uniforms)
    for reply in (w.reply for w in written):
        assert all(0 <= token < chat.size and token not in chat.controls for token in reply.rationale)
        assert reply.tokens.shape == (4, 4)
        assert 0 <= reply.tokens.min() <= reply.tokens.max() < 32
    (alone,) = writer.write(questions[1:], uniforms[1:, -1:])
    assert alone.reply.rationale == written[-1].reply.rationale
    assert np.array_equal(alone.regimes, written[-1].regimes)


@pytest.mark.parametrize(("top_k", "top_p"), [(20, 0.95), (5, 1.0), (None, 0.8), (None, 1.0)])
def test_a_nucleus_draws_what_transformers_would(top_k, top_p):
    scores = torch.randn(1, 50, generator=torch.Generator().manual_seed(0)).log_softmax(1)
    kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 50)(None, scores)).softmax(1)[0]
    words = Nucleus(1.0, top_k, top_p).draw(
        scores.expand(4000, -1), (torch.arange(4000.0)[:, None] + 0.5) / 4000
    )
    torch.testing.assert_close(words[:, 0].bincount(minlength=50) / 4000, kept, atol=1 / 4000, rtol=0)


def test_qwen3_thinks_as_its_card_asks_and_by_the_seed_alone(make_writer, monkeypatch):
    used, draw = set(), Nucleus.draw
    monkeypatch.setattr(Nucleus, "draw", lambda self, *given: used.add(self) or draw(self, *given))
    card = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
    writer, _, questions = make_writer("int8", False, generation=card)
    writer.language.backbone.text_head[1].zero_()  # Otherwise most rationales end at once.

    def rationales(questions, seed):
        return [written.reply.rationale for written in writer.write(questions, seed=seed)]

    drawn = [rationales(questions, seed) for seed in range(4)]
    assert len({str(own) for own in drawn}) > 1 and used == {(0.6, 20, 0.95)}
    assert [rationales(questions[1:], seed) for seed in range(4)] == [own[1:] for own in drawn]
    writer.texts([[5, 6]], writer.language.prompter.plain_turn, 1, torch.rand(1, 1), 0.7)
    writer.write(questions, torch.rand(2, 1, 24))  # GRPO scores the whole distribution.
    assert used == {(0.6, 20, 0.95), (0.7, 20, 0.8), (1.0, None, 1.0)}


@pytest.mark.parametrize("runner", ["torch", "transformers", "int8"])
def test_a_refreshed_writer_follows_its_adapter(make_writer, runner):
    writer, scorer, questions = make_writer(runner, True)
    for parameter in scorer.adapter.parameters():
        parameter.data.mul_(-0.5)
    writer.refresh(scorer.adapter)
    errors = disagreement(scorer, questions, writer.write(questions, torch.rand(2, 4, 24)))
    assert errors.mean() < 0.04 if runner == "int8" else errors.max() < 1e-3


def test_a_central_summary_is_the_nearest_to_the_mean(make_writer, tiny_checkpoint):
    writer, _, questions = make_writer("torch", True)
    regimes = Regimes(Checkpoint.load(tiny_checkpoint).tokenizer)
    for written in writer.write(questions, central=True):
        (returns, volatility), tokens = regimes.expect(written.regimes), written.reply.tokens[:, 0]
        aims = zip(returns.cumsum(), volatility, strict=True)
        assert [regimes.nearest(*aim, tokens[:at]) for at, aim in enumerate(aims)] == tokens.tolist()
