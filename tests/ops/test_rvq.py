import numpy as np
import pytest
import torch

from dualcast.errors import InputError
from dualcast.ops import rvq_encode


def assert_nearest(latents, codebooks, codes):
    """Every code is the nearest in float64, or so close to it that float32 cannot tell."""
    assert codes.shape == (len(latents), len(codebooks))
    assert codes.dtype == torch.int64
    residuals = latents.double()
    for codebook, chosen in zip(codebooks.double(), codes.T, strict=True):
        distances = torch.cdist(residuals, codebook).square()
        rounding = 1e-6 * (residuals.norm(dim=1) + codebook.norm(dim=1).max()).square()
        assert (distances.gather(1, chosen[:, None])[:, 0] <= distances.amin(1) + rounding).all()
        residuals = residuals - codebook[chosen]


@pytest.mark.parametrize(
    ("rows", "levels", "size", "dim"),
    [(507, 3, 1024, 16), (130, 2, 507, 13), (65, 1, 1024, 2), (1, 4, 1, 1), (0, 2, 8, 4), (20, 2, 37, 100)],
)
def test_finds_the_nearest_codewords(run, rows, levels, size, dim):
    latents, codebooks = torch.randn(rows, dim), 0.6 * torch.randn(levels, size, dim)
    assert_nearest(latents, codebooks, run(rvq_encode, latents, codebooks))


def test_ties_go_to_the_lowest_index(run):
    # Small integers make the arithmetic exact, and distinct codewords tie often.
    latents, codebooks = torch.randint(-2, 3, (200, 6)), torch.randint(-1, 2, (1, 333, 6))
    distances = (latents[:, None] - codebooks).square().sum(2)
    assert ((distances == distances.amin(1, keepdim=True)).sum(1) > 1).any()
    assert torch.equal(run(rvq_encode, latents, codebooks)[:, 0], distances.argmin(1))


def test_codewords_that_tf32_would_confuse_are_told_apart(run):
    codebooks = torch.tensor([[[1.0, 0.0], [0.0, 1.0]]])
    assert run(rvq_encode, torch.tensor([[1.0, 1.0001]]), codebooks).item() == 1


def test_layout_type_and_autocast_do_not_matter(run):
    latents, codebooks = torch.randn(8, 80).T[::2], torch.randn(2, 50, 8)
    expected = run(rvq_encode, latents.contiguous(), codebooks)
    with torch.autocast(run.device, dtype=torch.bfloat16):
        assert torch.equal(run(rvq_encode, latents, codebooks.double().requires_grad_()), expected)


def test_a_row_has_the_same_codes_alone():
    latents, codebooks = torch.randn(300, 16), torch.randn(3, 1024, 16)
    alone = torch.cat([rvq_encode(row, codebooks) for row in latents.split(1)])
    assert torch.equal(rvq_encode(latents, codebooks), alone)


def test_numpy_arrays_give_numpy_codes():
    latents, codebooks = torch.randn(30, 4), torch.randn(2, 9, 4)
    frozen = latents.numpy().astype(">f8")[::-1]
    frozen.flags.writeable = False
    codes = rvq_encode(frozen, codebooks.numpy())
    assert isinstance(codes, np.ndarray)
    assert np.array_equal(codes[::-1], rvq_encode(latents, codebooks))


@pytest.mark.parametrize(
    ("latents", "codebooks", "message"),
    [
        (np.zeros(4), np.zeros((1, 2, 4)), r"latents must have shape \[N, D\]"),
        (np.zeros((3, 4)), np.zeros((1, 2, 5)), "codebooks must have shape .*D=4"),
        (np.zeros((3, 4)), np.zeros((1, 0, 4)), "empty"),
        (np.full((3, 4), np.nan), np.zeros((1, 2, 4)), "latents must be finite"),
        (np.zeros((3, 4)), np.full((1, 2, 4), np.inf), "codebooks must be finite"),
        (np.zeros((3, 4), complex), np.zeros((1, 2, 4)), "real numbers"),
        ("prices", np.zeros((1, 2, 4)), "real numbers"),
        (torch.zeros(3, 4), torch.zeros(1, 2, 4, device="meta"), "codebooks is on meta"),
    ],
)
def test_bad_arguments_are_named(latents, codebooks, message):
    with pytest.raises(InputError, match=message):
        rvq_encode(latents, codebooks)
