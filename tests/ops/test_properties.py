import pytest
import torch

from dualcast.ops import afe_rebalance, backends, rvq_encode
from tests.ops.test_afe import changed, pool

# bench/gpu.sh runs this folder on machines without hypothesis.
given = pytest.importorskip("hypothesis").given
st = pytest.importorskip("hypothesis.strategies")


@pytest.mark.parametrize("kind", ["plain", "offset", "outliers", "clustered", "flat", "lattice", "zero"])
def test_the_int8_shortlist_changes_no_code(kind, select_isa):
    if "avx512" not in backends.native().supported_isas():
        pytest.skip("needs AVX-512")

    @given(st.integers(0, 2**31), st.integers(5, 16), st.integers(128, 1100), st.integers(-14, 14))
    def check(seed, dim, size, exponent):
        torch.manual_seed(seed)
        points = torch.randn(300 + 2 * size, dim)
        points = {
            "plain": points,
            "offset": points + 10,
            "outliers": points / torch.rand(len(points), 1).sqrt(),
            "clustered": points[torch.randint(90, (len(points),))] + 1e-3 * points,
            "flat": points * 0.3 ** torch.arange(dim),
            "lattice": points.round(),
            "zero": points * (torch.arange(len(points)) < 300)[:, None],
        }[kind] * 10.0**exponent
        latents, codebooks = points[:300], points[300:].view(2, size, dim)
        select_isa("avx2")
        expected = rvq_encode(latents, codebooks, backend="cpp")
        select_isa("avx512")
        assert torch.equal(rvq_encode(latents, codebooks, backend="cpp"), expected)

    check()


@given(st.lists(st.sampled_from([0, 1, 2, 10, 30, 200]), min_size=1, max_size=30), st.integers(0, 99))
def test_only_overloaded_and_starved_entries_change(counts, seed):
    residuals, codes, codebook, ema_count, ema_sum = pool(counts)
    before, uniform = codebook.clone(), sum(counts) / len(counts)
    moved = afe_rebalance(residuals, codes, codebook, ema_count, ema_sum, seed=seed)
    loads = [counts[entry] / uniform for entry in changed(before, codebook)]
    assert all(load < 0.5 or load > 2 for load in loads)
    assert moved == sum(load < 0.5 for load in loads)
    torch.testing.assert_close(ema_sum / ema_count[:, None], codebook)
