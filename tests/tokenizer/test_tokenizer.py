import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dualcast.errors import CheckpointError, InputError
from dualcast.tokenizer import Tokenizer, TokenizerConfig, compare_afe, load_chart, to_patches
from dualcast.tokenizer.patches import Reservoir, batches

CONFIG = TokenizerConfig(codes=64, steps=150, batch=512, afe_every=25, afe_pool=16)


def returns(count, seed):
    random = np.random.default_rng(seed)
    return random.standard_t(5, (count, 16)) * random.lognormal(-4.2, 0.6, (count, 1))


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.fit(returns(30_000, 0), CONFIG)


@given(st.integers(17, 200), st.integers(1, 8))
def test_patches_are_counted_back_from_the_last_price(length, most):
    close = np.exp(np.arange(length) ** 2 / 1000)
    patches = to_patches(close, most)
    assert patches.shape == (min(most, (length - 1) // 16), 16)
    np.testing.assert_allclose(patches.ravel(), np.diff(np.log(close))[-patches.size :])


@pytest.mark.parametrize(
    "close", [np.ones(16), np.ones((2, 17)), np.r_[np.ones(20), 0], np.r_[np.ones(20), np.nan]]
)
def test_unusable_prices_are_refused(close):
    with pytest.raises(InputError):
        to_patches(close)


def test_each_level_lowers_the_error_and_the_report_agrees_with_decode(tokenizer):
    held_out = returns(5000, 1)
    report, tokens = tokenizer.report(held_out), tokenizer.encode(held_out)
    assert report.error[1] > report.error[2] > report.error[3] == report.shape_error
    assert report.shape_error < 0.3
    assert min(report.active[1:]) == 1

    def shape(x):
        return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)

    assert np.mean((shape(tokenizer.decode(tokens)) - shape(held_out)) ** 2) == pytest.approx(
        report.shape_error
    )
    assert np.bincount(tokens[:, 2]).max() * 64 / 5000 == pytest.approx(report.peak_load[2])
    assert "L2" in str(report)


def test_a_patchs_return_and_volatility_are_its_summary_tokens_alone(tokenizer):
    tokens = np.random.default_rng(0).integers(64, size=(2, 100, 4))
    decoded, (drift, volatility) = tokenizer.decode(tokens), tokenizer.regimes()
    np.testing.assert_allclose(decoded.mean(-1), drift.numpy()[tokens[..., 0]], atol=1e-7)
    np.testing.assert_allclose(decoded.std(-1), volatility.numpy()[tokens[..., 0]], rtol=1e-5)


def test_rounding_to_a_summary_token_favours_no_direction(tokenizer):
    patches = returns(500, 2)
    up, down = (tokenizer.decode(tokenizer.encode(sign * patches)).mean(1) for sign in (1, -1))
    np.testing.assert_allclose(up, -down, atol=1e-7)


def test_more_candidates_lower_the_error(tokenizer):
    greedy = Tokenizer(replace(CONFIG, candidates=1)).requires_grad_(False)
    greedy.load_state_dict(tokenizer.state_dict())
    assert tokenizer.report(returns(3000, 1)).shape_error < 0.97 * greedy.report(returns(3000, 1)).shape_error


def test_afe_evens_out_a_crowded_codebook():
    """Two patches in five share nearly one shape."""
    corpus = returns(30_000, 0)
    corpus[::5] = corpus[1::5] = corpus[0] * (1 + 0.1 * np.random.default_rng(1).standard_normal((6000, 16)))
    corpus[:512] = returns(512, 3)  # The codebooks start from the first batch, which misses the crowd.
    reports = compare_afe(iter([corpus]), iter([corpus]), replace(CONFIG, candidates=1))
    assert reports["with AFE"].peak_load[1] < 0.7 * reports["without AFE"].peak_load[1]
    drawn = [line.get_ydata()[0] for line in load_chart(reports).axes[1].lines[1:]]
    assert drawn == [report.peak_load[1] for report in reports.values()]


def test_a_crowd_is_split_where_no_codeword_starves_only_if_any_light_one_may_move():
    corpus = returns(30_000, 0)
    corpus[::12] = corpus[0] * (1 + 0.1 * np.random.default_rng(1).standard_normal((2500, 16)))
    corpus[:512] = returns(512, 3)
    config = replace(CONFIG, candidates=1)
    without, as_in_equation_2 = compare_afe(corpus, corpus, config).values()
    assert as_in_equation_2 == without and without.peak_load[1] > 4
    assert Tokenizer.fit(corpus, replace(config, afe_low=1.0)).report(corpus).peak_load[1] < 2.5


def test_new_weights_and_settings_take_effect_after_a_first_call(tokenizer):
    patches, other = returns(300, 1), Tokenizer.fit(returns(600, 5), replace(CONFIG, steps=3))
    assert not np.array_equal(other.encode(patches), tokenizer.encode(patches))
    other.load_state_dict(tokenizer.state_dict())
    assert np.array_equal(other.encode(patches), tokenizer.encode(patches))
    other.config = replace(CONFIG, candidates=1)
    assert not np.array_equal(other.encode(patches), tokenizer.encode(patches))


def test_chunks_and_a_memory_map_fit_like_the_array(tmp_path):
    corpus, config = returns(3000, 0), replace(CONFIG, steps=20)
    np.save(tmp_path / "corpus.npy", corpus)
    state = torch.get_rng_state()
    sources = [corpus, iter(np.array_split(corpus, 37)), np.load(tmp_path / "corpus.npy", mmap_mode="r")]
    first, *others = (Tokenizer.fit(source, config).encode(corpus) for source in sources)
    assert all(np.array_equal(first, other) for other in others)
    assert torch.equal(torch.get_rng_state(), state)


@given(st.lists(st.integers(0, 30), max_size=8), st.integers(1, 20))
def test_batches_keep_every_patch_in_order(sizes, size):
    corpus = returns(sum(sizes), 0)
    found = list(batches(np.split(corpus, np.cumsum(sizes, dtype=int)), size))
    assert all(len(batch) == size for batch in found[:-1])
    assert np.array_equal(np.concatenate([corpus[:0], *found]), corpus)


def test_the_reservoir_is_a_uniform_sample_of_a_longer_stream():
    reservoir = Reservoir(4000, 1, 0, torch.device("cpu"))
    for rows in torch.arange(100_000.0)[:, None].split(1500):
        reservoir.add(rows)
    shares = reservoir.sample(20_000).histc(4, 0, 100_000) / 20_000
    np.testing.assert_allclose(shares, 0.25, atol=0.025)


def test_flat_and_steadily_growing_patches_stay_finite(tokenizer):
    odd = np.stack([np.zeros(16), np.full(16, 0.01), np.r_[np.zeros(15), -30.0]])
    decoded = tokenizer.decode(tokenizer.encode(odd))
    assert np.isfinite(decoded).all()
    assert decoded[1].mean() > 0 > decoded[2].mean()
    fitted = Tokenizer.fit(np.concatenate([returns(500, 0), np.zeros((500, 16))]), replace(CONFIG, steps=30))
    assert fitted.report(returns(500, 1)).shape_error < 1


@pytest.mark.parametrize("bad", [np.zeros((5, 15)), np.full((100, 16), np.nan), np.zeros((3, 16)), []])
def test_a_bad_corpus_is_refused(bad):
    with pytest.raises(InputError):
        Tokenizer.fit(bad, CONFIG)


@pytest.mark.parametrize("tokens", [[[0, 0, 0, 64]], [[-1, 0, 0, 0]], [[0, 0, 0]], [[0.5, 0, 0, 0]]])
def test_bad_tokens_are_refused(tokenizer, tokens):
    with pytest.raises(InputError, match="tokens must"):
        tokenizer.decode(tokens)


def test_save_and_load(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    loaded, patches = Tokenizer.load(tmp_path), returns(200, 4)
    assert loaded.config == CONFIG
    assert np.array_equal(loaded.decode(loaded.encode(patches)), tokenizer.decode(tokenizer.encode(patches)))
    header = json.loads((tmp_path / "tokenizer.json").read_text())
    (tmp_path / "tokenizer.json").write_text(json.dumps(header | {"format_version": 99}))
    with pytest.raises(CheckpointError, match="upgrade dualcast"):
        Tokenizer.load(tmp_path)
