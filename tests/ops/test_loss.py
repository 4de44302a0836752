import pytest
import torch
import torch.nn.functional as F

from dualcast.errors import InputError
from dualcast.ops import IGNORE, head_loss


def problem(rows, size, width, dtype=torch.float32):
    tensors = torch.randn(rows, width), torch.randn(4, size, width) / width**0.5, torch.randn(4, size)
    targets = torch.randint(size, (rows,)).masked_fill(torch.rand(rows) < 0.2, IGNORE)
    # Type 2 has no rows, and type 0 has most of them.
    types = torch.tensor([0, 0, 0, 0, 1, 3])[torch.randint(6, (rows,))]
    return [tensor.to(dtype).requires_grad_() for tensor in tensors], types, targets


def masked_full_vocabulary(hidden, weight, bias, types, targets):
    logits = F.linear(hidden, weight.flatten(0, 1), bias.flatten()).unflatten(1, bias.shape)
    return F.cross_entropy(logits[torch.arange(len(types)), types], targets, reduction="none")


def with_gradients(nats, leaves):
    return [nats, *torch.autograd.grad(nats, leaves, torch.linspace(-1, 2, len(nats)).to(nats))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "size", "width"), [(37, 1024, 64), (301, 150, 139), (2, 3, 1)])
def test_errs_little_more_than_torch_in_the_same_type(run, rows, size, width, dtype):
    leaves, types, targets = problem(rows, size, width, dtype)
    precise = [leaf.double() for leaf in leaves]
    exact = with_gradients(masked_full_vocabulary(*precise, types, targets), precise)
    plain = with_gradients(masked_full_vocabulary(*leaves, types, targets), leaves)
    ours = with_gradients(run(head_loss, *leaves, types, targets), leaves)

    assert [result.dtype for result in ours] == [torch.float32, dtype, dtype, dtype]
    torch.testing.assert_close(ours[0], exact[0].float(), rtol=1e-5, atol=1e-4)
    for got, rival, truth in zip(ours, plain, exact, strict=True):
        assert (got - truth).abs().max() <= 3 * (rival - truth).abs().max() + 1e-5 * truth.abs().max()


def test_an_ignored_row_has_no_effect_even_if_it_is_nan(run):
    (hidden, weight, bias), types, targets = problem(9, 20, 8)
    hidden.data[0], types[0], targets[0] = torch.nan, 77, IGNORE
    nats, *gradients = with_gradients(
        run(head_loss, hidden, weight, bias, types, targets), [hidden, weight, bias]
    )
    assert nats[0] == 0
    assert not gradients[0][0].any()
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("rows", [0, 5])
def test_nothing_to_score_gives_zeros(run, rows):
    leaves, types, targets = problem(rows, 20, 8)
    results = with_gradients(run(head_loss, *leaves, types, targets.fill_(IGNORE)), leaves)
    assert not any(result.any() for result in results)


def test_large_logits_do_not_overflow(run):
    bias = torch.tensor([[500.0, -500.0]])
    nats = run(
        head_loss, torch.zeros(2, 4), torch.zeros(1, 2, 4), bias, torch.tensor([0, 0]), torch.arange(2)
    )
    assert nats.tolist() == [0, 1000]


def test_autocast_and_a_second_backward_change_nothing(run):
    leaves, types, targets = problem(30, 20, 8)
    expected = torch.autograd.grad(run(head_loss, *leaves, types, targets).sum(), leaves)
    with torch.autocast(run.device, dtype=torch.bfloat16):
        total = run(head_loss, *leaves, types, targets).sum()
    for _ in range(2):
        assert all(map(torch.equal, torch.autograd.grad(total, leaves, retain_graph=True), expected))


@pytest.mark.parametrize(("kind", "target"), [(4, 0), (-1, 0), (0, 20), (0, -1)])
def test_an_index_out_of_range_never_passes_for_a_loss(run, kind, target):
    arguments = *problem(1, 20, 8)[0], torch.tensor([kind]), torch.tensor([target])
    if run.backend == "triton":
        assert run(head_loss, *arguments).isnan().all()
    else:
        with pytest.raises(InputError, match="must lie in"):
            run(head_loss, *arguments)
