"""The restricted head: at SmolLM2-135M's shape in float32 on a CPU, and Qwen3-8B's in bfloat16 on a GPU."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from bench.harness import OURS
from dualcast.ops import head_loss, head_sample

TABLE = "operators"
KINDS, SIZE = 4, 1024
FULL, EAGER = "torch, full vocabulary", "torch on the subset"


def head(bench, rows):
    """hidden, weight and bias."""
    width = bench.size(576, toy=32, cuda=4096)
    dtype = torch.bfloat16 if bench.device.type == "cuda" else torch.float32
    tensors = torch.randn(rows, width), torch.randn(KINDS, SIZE, width) / width**0.5, torch.randn(KINDS, SIZE)
    return [tensor.to(bench.device, dtype) for tensor in tensors]


def subset_loss(hidden, weight, bias, types, targets):
    """torch's best case: it is told that the types take turns, so one batched product serves them all."""
    by_type = hidden.unflatten(0, (-1, KINDS)).transpose(0, 1)
    logits = torch.baddbmm(bias[:, None], by_type, weight.mT).flatten(0, 1).float()
    return (
        F.cross_entropy(logits, targets.view(-1, KINDS).T.flatten(), reduction="none")
        .view(KINDS, -1)
        .T.flatten()
    )


def full_vocabulary_loss(text_rows, hidden, weight, bias, types, targets):
    """Logits for the frozen text tokens too, as a resized language model gives them, and then a mask."""
    financial = F.linear(hidden, weight.flatten(0, 1), bias.flatten())
    logits = torch.cat([financial, F.linear(hidden, text_rows)], 1).float()
    token_types = torch.arange(logits.shape[1], device=logits.device) // SIZE
    logits = logits.masked_fill_(token_types != types[:, None], -torch.inf)
    return F.cross_entropy(logits, types * SIZE + targets, reduction="none")


def loss_of(bench, contender, hidden):
    if contender == FULL:
        text_rows = hidden.new_empty(bench.size(49_152, toy=100, cuda=151_936), hidden.shape[1]).normal_()
        return partial(full_vocabulary_loss, text_rows)
    return head_loss if contender == OURS else subset_loss


@pytest.mark.parametrize("contender", [OURS, FULL, EAGER])
def test_loss(bench, contender):
    rows = bench.size(1024, toy=16, cuda=8192)
    leaves = [tensor.requires_grad_() for tensor in head(bench, rows)]
    hidden = leaves[0]
    types = torch.arange(rows, device=bench.device) % KINDS
    targets = torch.randint(SIZE, (rows,), device=bench.device)

    def step(loss):
        nats = loss(*leaves, types, targets)
        return nats, *torch.autograd.grad(nats.sum(), leaves)

    results = bench.time(
        f"Head loss and gradients, {rows:,} rows",
        contender,
        partial(step, loss_of(bench, contender, hidden)),
        target=1.5 if contender == EAGER else None,
    )
    expected = step(subset_loss if contender == OURS else head_loss)
    for got, wanted in zip(results, expected, strict=True):
        assert (got - wanted).float().norm() <= (2e-2 if hidden.is_cuda else 1e-5) * wanted.float().norm()


def eager_sample(hidden, weight, bias, uniforms):
    probs = F.linear(hidden, weight, bias).softmax(1, dtype=torch.float32)
    return torch.searchsorted(probs.cumsum(1), uniforms[:, None], right=True)[:, 0].clamp_(
        max=SIZE - 1
    ), probs


def replayed(function):
    """`function` as a CUDA graph, which is how the decoder calls it."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return lambda: (graph.replay(), result)[1]


@pytest.mark.parametrize("contender", [OURS, EAGER])
@pytest.mark.parametrize(("rows", "graphed"), [(1, False), (128, False), (8, True)])
def test_sampling(bench, contender, rows, graphed):
    if graphed and bench.device.type != "cuda":
        pytest.skip("needs CUDA")
    hidden, weight, bias = head(bench, rows)
    arguments = hidden, weight[0], bias[0], torch.rand(rows, device=bench.device)
    sample = partial(head_sample if contender == OURS else eager_sample, *arguments)
    tokens, probs = bench.time(
        f"Head sampling, batch {rows}" + (", in a CUDA graph" if graphed else ""),
        contender,
        replayed(sample) if graphed else sample,
        target=3 if hidden.is_cuda else 1.5,
    )
    # torch rounds bfloat16 logits, which moves a draw to a neighbouring token now and then.
    other_tokens, other_probs = (eager_sample if contender == OURS else head_sample)(*arguments)
    torch.testing.assert_close(probs, other_probs, rtol=5e-2 if hidden.is_cuda else 1e-4, atol=0)
    assert (tokens - other_tokens).abs().max() <= (8 if hidden.is_cuda else 1)
