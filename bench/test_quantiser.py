"""RVQ search, codebook statistics and AFE rebalancing, at 3 x 1,024 codewords of 16 dimensions."""

from functools import partial

import numpy as np
import pytest
import torch

from bench.harness import OURS
from dualcast.ops import afe_rebalance, codebook_stats, rvq_encode

TABLE = "operators"
LEVELS, SIZE, DIM = 3, 1024, 16


@pytest.fixture(scope="module")
def problem(settings):
    """Gaussian latents, and codebooks fitted to them by k-means, level by level."""
    torch.manual_seed(0)
    latents = torch.randn(settings.size(262_144, toy=4096, cuda=1_048_576), DIM, device=settings.device)
    residuals, books = latents[:65_536], []
    for _ in range(LEVELS):
        book = residuals[None, :SIZE] / 2
        for _ in range(5):
            counts, sums = codebook_stats(residuals, book, rvq_encode(residuals, book))
            book = sums / counts.clamp(min=1)[..., None]
        residuals = residuals - book[0, rvq_encode(residuals, book)[:, 0]]
        books.append(book)
    return latents, torch.cat(books)


def with_faiss(latents, codebooks):
    faiss = pytest.importorskip("faiss")
    if latents.is_cuda:
        pytest.skip("faiss is compared on the CPU")
    faiss.omp_set_num_threads(torch.get_num_threads())
    indexes = [faiss.IndexFlatL2(DIM) for _ in codebooks]
    for index, book in zip(indexes, codebooks.numpy(), strict=True):
        index.add(book)

    def search():
        residuals, codes = latents.numpy(), []
        for level, index in enumerate(indexes):
            if level:
                residuals = residuals - codebooks[level - 1].numpy().take(codes[-1], axis=0)
            codes.append(index.search(residuals, 1)[1][:, 0])
        return torch.from_numpy(np.stack(codes, 1))

    return search


def with_torch(latents, codebooks):
    half_norms = codebooks.square().sum(2) / 2

    def search(residuals):
        codes = []
        for book, half_norm in zip(codebooks, half_norms, strict=True):
            codes.append(torch.addmm(half_norm, residuals, book.T, alpha=-1).argmin(1))
            residuals = residuals - book[codes[-1]]
        return torch.stack(codes, 1)

    return in_blocks(search, latents)


def in_blocks(search, latents):
    """Blocks whose scores stay in a CPU's cache, or that keep a GPU busy."""
    return lambda: torch.cat([search(block) for block in latents.split(262_144 if latents.is_cuda else 1024)])


SEARCHES = {
    OURS: lambda latents, codebooks: partial(rvq_encode, latents, codebooks),
    "faiss flat search": with_faiss,
    "torch addmm + argmin": with_torch,
}


@pytest.mark.parametrize("contender", SEARCHES)
def test_search(bench, problem, contender):
    latents, codebooks = problem
    targets = {"torch addmm + argmin": 5} if latents.is_cuda else {"faiss flat search": 2}
    codes = bench.time(
        f"RVQ search, {len(latents):,} patches",
        contender,
        SEARCHES[contender](latents, codebooks),
        target=targets.get(contender),
        flops=2 * len(latents) * codebooks.numel(),
    )
    # Libraries round differently, so they part on codewords that are equally near to within float32.
    other = rvq_encode(latents, codebooks, backend="torch" if contender == OURS else None)
    differing = int((codes != other).any(1).sum())
    assert differing <= 1 + len(latents) // 10_000


BACKENDS = {OURS: None, "torch reference": "torch"}


@pytest.mark.parametrize("contender", BACKENDS)
def test_statistics(bench, problem, contender):
    latents, codebooks = problem
    codes = rvq_encode(latents, codebooks)
    result = bench.time(
        f"Codebook statistics, {len(latents):,} patches",
        contender,
        partial(codebook_stats, latents, codebooks, codes, backend=BACKENDS[contender]),
        target=5 if latents.is_cuda else None,
    )
    other = codebook_stats(latents, codebooks, codes, backend="torch" if contender == OURS else None)
    torch.testing.assert_close(result, other, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("contender", BACKENDS)
def test_rebalance(bench, problem, contender):
    latents = problem[0][:262_144]
    # Codewords of uneven length: the short ones are overloaded and the long ones starve.
    codebook = problem[1][0] * torch.linspace(0.7, 2.0, SIZE, device=bench.device)[:, None]
    codes = rvq_encode(latents, codebook[None])[:, 0]

    def rebalance(backend):
        state = codebook.clone(), torch.ones_like(codebook[:, 0]), codebook.clone()
        return afe_rebalance(latents, codes, *state, backend=backend), state[0]

    moved, rebalanced = bench.time(
        f"AFE rebalance, pool of {len(latents):,}",
        contender,
        partial(rebalance, BACKENDS[contender]),
        target=5 if latents.is_cuda else None,
    )
    other_moved, other = rebalance("torch" if contender == OURS else None)
    assert moved == other_moved > 0
    # One point that rounds to the other side sends its family's k-means along another path.
    assert torch.isclose(rebalanced, other, atol=1e-3).all(1).float().mean() > 0.97
