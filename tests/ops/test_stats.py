import pytest
import torch
import torch.nn.functional as F

from dualcast.errors import InputError
from dualcast.ops import codebook_stats


@pytest.mark.parametrize(
    ("rows", "levels", "size", "dim"), [(507, 3, 1024, 16), (300, 2, 7, 5), (99, 1, 1, 2), (0, 2, 4, 3)]
)
def test_counts_and_sums_the_residuals_entering_each_level(run, rows, levels, size, dim):
    latents, codebooks = torch.randn(rows, dim), torch.randn(levels, size, dim)
    codes = torch.randint(size, (levels, rows)).T
    counts, sums = run(codebook_stats, latents, codebooks, codes)

    members = F.one_hot(codes, size).double()
    words = torch.einsum("nlk,lkd->nld", members, codebooks.double())
    entering = latents[:, None] - (words.cumsum(1) - words)
    torch.testing.assert_close(counts, members.sum(0).float(), rtol=0, atol=0)
    torch.testing.assert_close(
        sums, torch.einsum("nlk,nld->lkd", members, entering).float(), rtol=1e-5, atol=1e-4
    )


@pytest.mark.parametrize("backend", ["torch", "cpp"])
def test_the_thread_count_changes_no_bit(backend, set_threads):
    arguments = torch.randn(40_000, 16), torch.randn(3, 64, 16), torch.randint(64, (40_000, 3))
    results = []
    for threads in (1, 3):
        set_threads(threads)
        results.append(codebook_stats(*arguments, backend=backend)[1])
    assert torch.equal(*results)


@pytest.mark.parametrize("codes", [torch.tensor([[4]]), torch.tensor([[-1]]), torch.tensor([[1.0]])])
def test_a_code_outside_the_codebook_is_refused(run, codes):
    with pytest.raises(InputError, match="codes must"):
        run(codebook_stats, torch.zeros(1, 2), torch.zeros(1, 4, 2), codes)
