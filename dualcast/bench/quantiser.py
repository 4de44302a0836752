"""The cases of the tokenizer's operators: RVQ search, codebook statistics, AFE, and the codec."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from dualcast import ops
from dualcast.bench.case import OURS, REFERENCE, Case, on_both, within
from dualcast.grammar import PATCH
from dualcast.model.checkpoint import BUNDLED
from dualcast.ops.codec import CodecFit, normalise, to_points
from dualcast.tokenizer import Tokenizer, TokenizerConfig


def _problem(like: Tensor, rows: int, levels: int, codes: int, dim: int) -> tuple[Tensor, Tensor]:
    """Gaussian latents, and codebooks fitted to others by k-means, level by level."""
    residuals, books = torch.randn(max(65_536, 2 * codes), dim).to(like.device), []
    for _ in range(levels):
        book = residuals[None, :codes] / 2
        for _ in range(5):
            counts, sums = ops.codebook_stats(residuals, book, ops.rvq_encode(residuals, book))
            book = sums / counts.clamp(min=1)[..., None]
        residuals = residuals - book[0, ops.rvq_encode(residuals, book)[:, 0]]
        books.append(book)
    return torch.randn(rows, dim).to(like), torch.cat(books).to(like)


def rvq_encode(like: Tensor, rows: int, levels: int, codes: int, dim: int) -> Case:
    given = _problem(like, rows, levels, codes, dim)
    latents, codebooks = (own.float() for own in given)
    contenders = on_both(ops.rvq_encode, *given) | {"torch addmm + argmin": _with_torch(latents, codebooks)}
    if find_spec("faiss") and like.is_cpu:
        contenders["faiss flat search"] = _with_faiss(latents, codebooks)

    def agree(ours: Tensor, theirs: Tensor) -> bool:
        """Libraries round differently, so they may part, but only on codewords that are equally near."""
        residuals = latents
        for level, book in enumerate(codebooks):
            words = book[ours[:, level]], book[theirs[:, level]]
            first, second = ((residuals - own).double().square().sum(1) for own in words)
            if ((first - second).abs() > 1e-5 * (residuals.square() + words[0].square()).sum(1)).any():
                return False
            same = ours[:, level] == theirs[:, level]
            residuals, ours, theirs = (residuals - words[0])[same], ours[same], theirs[same]
        return True

    return Case(contenders, agree, flops=2 * rows * codebooks.numel())


def _with_torch(latents: Tensor, codebooks: Tensor) -> Callable[[], Tensor]:
    half_norms = codebooks.square().sum(2) / 2

    def search(residuals: Tensor) -> Tensor:
        codes = []
        for book, half_norm in zip(codebooks, half_norms, strict=True):
            codes.append(torch.addmm(half_norm, residuals, book.T, alpha=-1).argmin(1))
            residuals = residuals - book[codes[-1]]
        return torch.stack(codes, 1)

    # Blocks whose scores stay in a CPU's cache, or that keep a GPU busy.
    return lambda: torch.cat([search(block) for block in latents.split(262_144 if latents.is_cuda else 1024)])


def _with_faiss(latents: Tensor, codebooks: Tensor) -> Callable[[], Tensor]:
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    books = codebooks.numpy()
    indexes = [faiss.IndexFlatL2(books.shape[2]) for _ in books]
    for index, book in zip(indexes, books, strict=True):
        index.add(book)

    def search() -> Tensor:
        residuals, codes = latents.numpy(), list[np.ndarray]()
        for level, index in enumerate(indexes):
            if level:
                residuals = residuals - books[level - 1].take(codes[-1], axis=0)
            codes.append(index.search(residuals, 1)[1][:, 0])
        return torch.from_numpy(np.stack(codes, 1))

    return search


def codebook_stats(like: Tensor, rows: int, levels: int, codes: int, dim: int) -> Case:
    given = _problem(like, rows, levels, codes, dim)

    def agree(ours: tuple[Tensor, Tensor], theirs: tuple[Tensor, Tensor]) -> bool:
        return torch.equal(ours[0], theirs[0]) and within(1e-4)(ours[1], theirs[1])

    return Case(on_both(ops.codebook_stats, *given, ops.rvq_encode(*given)), agree)


def afe_rebalance(like: Tensor, rows: int, codes: int, dim: int) -> Case:
    latents, (codebook,) = _problem(like, rows, 1, codes, dim)
    # Codewords of uneven length: the short ones are overloaded and the long ones starve.
    codebook = codebook * torch.linspace(0.7, 2.0, codes).to(like)[:, None]
    chosen = ops.rvq_encode(latents, codebook[None])[:, 0]

    def rebalance(backend: str | None = None) -> tuple[int, Tensor]:
        state = codebook.clone(), torch.ones_like(codebook[:, 0]), codebook.clone()
        return ops.afe_rebalance(latents, chosen, *state, backend=backend), state[0]

    def agree(ours: tuple[int, Tensor], theirs: tuple[int, Tensor]) -> bool:
        # One point that rounds to the other side sends its family's k-means along another path.
        strays = int((~torch.isclose(ours[1], theirs[1], atol=1e-3).all(1)).sum())
        return ours[0] == theirs[0] and strays <= 0.03 * codes

    return Case(on_both(rebalance), agree)


def returns(count: int, seed: int) -> np.ndarray:
    """Patches with fat tails, at the volatilities of shares."""
    random = np.random.default_rng(seed)
    return random.standard_t(4, (count, PATCH)) * random.lognormal(-4.2, 0.5, (count, 1))


def _tokenizer(like: Tensor, codes: int, dim: int, candidates: int = 1) -> Tokenizer:
    """The search's speed depends on the codebooks, so they are the bundled ones or are fitted briefly."""
    config = TokenizerConfig(codes=codes, latent=dim, candidates=candidates, steps=50)
    tokenizer = Tokenizer.load(BUNDLED)
    if (tokenizer.config.codes, tokenizer.config.latent) != (codes, dim):
        tokenizer = Tokenizer.fit(
            returns(32 * codes, 0), replace(config, batch=4 * codes), device=like.device
        )
    tokenizer.config = config
    return tokenizer.to(like.device)


def encode(like: Tensor, rows: int, codes: int, dim: int, candidates: int) -> Case:
    codec, patches = _tokenizer(like, codes, dim, candidates).operator(), returns(rows, 2)
    points = to_points(*normalise(torch.from_numpy(patches))[:2]).double().numpy()
    summaries = codec.summary_codebook.numpy(force=True)

    def agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
        """Summaries must be equally near. A near tie sends about one shape in 100,000 another way."""
        first, second = (np.square(points - summaries[own[:, 0]]).sum(1) for own in (ours, theirs))
        strays = (ours[:, 1:] != theirs[:, 1:]).any(1).sum()
        return np.allclose(first, second, rtol=0, atol=1e-4) and strays <= (rows + 9900) // 10_000

    return Case(on_both(codec.encode, patches), agree)


def decode(like: Tensor, rows: int, codes: int, dim: int) -> Case:
    codec = _tokenizer(like, codes, dim).operator()
    return Case(on_both(codec.decode, codec.encode(returns(rows, 2))), within(1e-5))


def fit_step(like: Tensor, rows: int, codes: int, dim: int) -> Case:
    codec, shapes = (
        _tokenizer(like, codes, dim).codec,
        normalise(torch.from_numpy(returns(rows, 2)))[2].to(like),
    )

    def step(fit: CodecFit) -> tuple[Tensor, ...]:
        latents = fit.step(shapes, 1e-3, 0.01)
        return latents, fit.ema_sum, torch.cat([own.flatten() for own in fit.gradients])

    contenders: dict[str, Callable[[], object]] = {
        name: partial(step, CodecFit(copy.deepcopy(codec).weights(), 0.1, backend=backend))
        for name, backend in {OURS: None, REFERENCE: "torch"}.items()
    }
    # At a near tie, one patch's share goes to another codeword.
    return Case(contenders, within(0.05))
