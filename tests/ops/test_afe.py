import pytest
import torch

from dualcast.errors import InputError
from dualcast.ops import afe_rebalance, rvq_encode


def pool(counts, dim=5):
    """Well separated clusters of the given sizes: residuals, codes, codebook, ema_count and ema_sum."""
    counts = torch.tensor(counts)
    codebook = 10 * torch.randn(len(counts), dim)
    codes = torch.repeat_interleave(counts)[torch.randperm(counts.sum())]
    ema_count = counts / 64 + 0.01
    return (
        codebook[codes] + torch.randn(len(codes), dim),
        codes,
        codebook,
        ema_count,
        codebook * ema_count[:, None],
    )


def rebalanced(run, arguments, **options):
    placed = [tensor.to(run.device, copy=True) for tensor in arguments]
    moved = afe_rebalance(*placed, backend=run.backend, **options)
    return moved, *(tensor.cpu() for tensor in placed[2:])


def changed(before, after):
    return (before != after).any(1).nonzero().flatten().tolist()


def test_an_entry_splits_into_as_many_parts_as_its_load(run):
    arguments = pool([60, 200, 3, 0, 1, 2, 70, 64])  # The uniform load is 50.
    residuals, codes, before, count_before, _ = arguments
    moved, codebook, ema_count, ema_sum = rebalanced(run, arguments)

    family = [1, 3, 4, 5]  # The parent, and the three emptiest slots.
    assert moved == 3
    assert changed(before, codebook) == family
    sizes = rvq_encode(residuals[codes == 1], codebook[None]).flatten().bincount(minlength=8)[family]
    assert sizes.sum() == 200
    assert sizes.max() < 100
    torch.testing.assert_close(ema_count[family].sum(), count_before[1])
    torch.testing.assert_close(ema_count[family] / count_before[1], sizes / 200, rtol=0, atol=0.03)
    torch.testing.assert_close(ema_sum / ema_count[:, None], codebook)


def test_the_heaviest_entry_gets_scarce_slots_first(run):
    arguments = pool([110, 130, 0, 26, 26, 26, 26, 26])
    moved, codebook, _, _ = rebalanced(run, arguments)
    assert (moved, changed(arguments[2], codebook)) == (1, [1, 2])


def test_siblings_are_pushed_apart_by_opposite_amounts(run):
    residuals = torch.tensor([[2.0], [2.1], [1.9], [4.0], [4.1], [3.9]])
    arguments = (
        residuals,
        torch.zeros(6, dtype=torch.int64),
        torch.zeros(2, 1),
        torch.ones(2),
        torch.zeros(2, 1),
    )
    _, codebook, _, _ = rebalanced(run, arguments, high=1.5)
    torch.testing.assert_close(codebook.flatten().sort().values, torch.tensor([1.99, 4.01]))


@pytest.mark.parametrize(
    "counts", [[20, 20, 20, 20], [45, 12, 12, 11], [30, 30, 20, 0], [40, 20, 20, 0], [0, 0]]
)
def test_nothing_moves_without_both_an_overloaded_and_a_starved_entry(run, counts):
    arguments = pool(counts)
    moved, *state = rebalanced(run, arguments)
    assert moved == 0
    assert all(map(torch.equal, state, arguments[2:]))


def test_identical_residuals_leave_their_slots_to_the_next_entry(run):
    arguments = pool([150, 110, 0, 25, 25, 25, 25, 25])
    residuals, codes, before, _, _ = arguments
    residuals[codes == 0] = before[0]
    moved, codebook, ema_count, _ = rebalanced(run, arguments)
    assert moved == 1
    assert set(rvq_encode(residuals[codes == 1], codebook[None]).flatten().tolist()) == {1, 2}
    assert (ema_count > 0).all()


def test_back_ends_agree(run):
    arguments = pool([170, 90, 120, 30, 40, *range(15)])
    expected = [tensor.clone() for tensor in arguments]
    moved, *state = rebalanced(run, arguments, seed=3)
    assert moved == afe_rebalance(*expected, seed=3, backend="torch") > 5
    torch.testing.assert_close(state, expected[2:], rtol=1e-4, atol=1e-4)


def test_crossed_thresholds_are_refused():
    with pytest.raises(InputError, match="thresholds"):
        afe_rebalance(*pool([3, 1]), low=2, high=0.5)
