import pytest
import torch

from dualcast.errors import InputError
from dualcast.ops import head_sample


def problem(rows, size, width, dtype=torch.float32):
    tensors = torch.randn(rows, width), torch.randn(size, width) / width**0.5, torch.randn(size)
    return [tensor.to(dtype) for tensor in tensors]


def draw_from(run, logits, uniforms):
    rows = 1 if uniforms is None else len(uniforms)
    return run(head_sample, torch.zeros(rows, 4), torch.zeros(len(logits), 4), logits, uniforms)[0].tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "size", "width"), [(7, 1024, 64), (19, 107, 507), (1, 1, 1), (0, 5, 3)])
def test_draws_invert_the_softmax(run, rows, size, width, dtype):
    hidden, weight, bias = problem(rows, size, width, dtype)
    uniforms = torch.rand(rows)
    tokens, probs = run(head_sample, hidden, weight, bias, uniforms)

    exact = (hidden.double() @ weight.double().T + bias.double()).softmax(1)
    torch.testing.assert_close(probs, exact.float(), rtol=2e-5, atol=0)
    assert tokens.dtype == torch.int64
    upper = exact.cumsum(1)[torch.arange(rows), tokens]
    assert (uniforms <= upper + 1e-5).all()
    assert (uniforms >= upper - exact[torch.arange(rows), tokens] - 1e-5).all()
    assert torch.equal(run(head_sample, hidden, weight, bias, None)[0], exact.argmax(1))


def test_argmax_ties_go_to_the_lowest_token(run):
    assert draw_from(run, torch.tensor([0.0, 2, 1, 2] * 9), None) == [1]


@pytest.mark.parametrize("never", [-torch.inf, -200.0])
def test_a_token_of_zero_probability_is_never_drawn(run, never):
    logits = torch.tensor([never, 0, never, 0, never])
    assert draw_from(run, logits, torch.tensor([0, 0.4999, 0.5, 1 - 2**-24, 1])) == [1, 1, 3, 3, 3]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # From NumPy, in Triton's interpreter.
@pytest.mark.parametrize("uniforms", [None, torch.tensor([0.5])])
def test_nan_logits_give_nan_probabilities_and_a_token_in_range(run, uniforms):
    hidden, weight, bias = problem(1, 37, 8)
    tokens, probs = run(head_sample, hidden * torch.nan, weight, bias, uniforms)
    assert probs.isnan().all()
    assert 0 <= tokens.item() < 37


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_row_does_not_depend_on_its_batch(run, dtype):
    hidden, weight, bias = problem(35, 50, 139, dtype)
    uniforms = torch.rand(35)
    tokens, probs = run(head_sample, hidden, weight, bias, uniforms)
    batches = [[0], [32, 1, 18], list(range(16, 35))]
    # The interpreter multiplies with NumPy's BLAS, whose sums depend on a row's place in its block of 16.
    if (run.backend, run.device) != ("triton", "cpu"):
        batches += [[34], [33, 2, 17], list(range(20, 3, -1))]
    for rows in batches:
        part = run(head_sample, hidden[rows], weight, bias, uniforms[rows])
        assert torch.equal(part[0], tokens[rows])
        assert torch.equal(part[1], probs[rows])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_replayed_graph_reads_fresh_uniforms():
    arguments = [tensor.cuda() for tensor in (*problem(8, 1024, 64), torch.rand(8))]
    first = head_sample(*arguments)[0]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = head_sample(*arguments)[0]
    arguments[-1].copy_(1 - arguments[-1])
    graph.replay()
    assert torch.equal(tokens, head_sample(*arguments)[0])
    assert not torch.equal(tokens, first)


def test_each_row_needs_a_uniform():
    with pytest.raises(InputError, match=r"uniforms must have shape \[N=3\]"):
        head_sample(*problem(3, 5, 4), torch.rand(2))
