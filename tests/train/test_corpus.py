"""The split by time, and the windows on each side of it."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualcast.errors import InputError
from dualcast.train.corpus import Corpus
from dualcast.train.recipe import DataConfig
from dualcast.train.simulate import simulate

DAYS = pd.date_range("2020-01-01", periods=900)
PLAIN = {"flipped": 0.0, "rescale": 0.0, "resampled": 0.0, "simulated": 0.0}


def numbered(item_id="a"):
    """The return into bar n is n / 10,000, so a window shows which bars it holds."""
    return pd.DataFrame(
        {"item_id": item_id, "timestamp": DAYS, "close": np.exp(np.arange(900).cumsum() / 1e4)}
    )


def bars(returns):
    return np.rint(returns * 1e4).astype(int)


def split(cut, last, **options):
    return DataConfig(str(DAYS[cut].date()), str(DAYS[last].date()), **options)


@given(st.integers(32, 700), st.integers(65, 199), st.integers(2, 30))
def test_training_ends_at_the_cut_and_validation_targets_follow_it(cut, span, patches):
    corpus, random = Corpus({"set": numbered()}, split(cut, cut + span, **PLAIN)), np.random.default_rng(0)
    assert max(bars(corpus.training_window(random, patches).returns).max() for _ in range(30)) <= cut
    assert bars(corpus.plain_patches("set")).max() == cut
    targets = np.stack(
        [bars(w.returns)[-64:] for w in corpus.validation_bars(corpus.validation_origins("set", 1000))]
    )
    assert (targets.min(), targets.max(), len(targets)) == (cut + 2, cut + span, span - 64)
    assert bars(corpus.validation_patches(1000))[:, -1].tolist() == list(range(cut + 1, cut + span + 1))


def test_no_augmentation_reads_past_the_cut():
    altered = numbered()
    altered.loc[601:, "close"] *= np.linspace(2, 3, 299)
    first, second = (
        Corpus({"set": frame}, split(600, 800, resampled=0.5)) for frame in (numbered(), altered)
    )
    pairs = zip(first.training_patches(20_000, 0), second.training_patches(20_000, 0), strict=True)
    assert all(np.array_equal(a, b) for a, b in pairs)


def test_provenance_names_the_dates_and_series_seen():
    frame = pd.concat([numbered("a"), numbered("oil_1"), numbered("b")])
    seen = Corpus({"set": frame}, DataConfig(exclude=("oil_*",))).provenance
    assert (seen.train_start, seen.train_end, seen.validation_end) == (
        "2020-01-01",
        "2022-02-03",
        "2022-06-18",
    )
    assert seen.series == ("a", "b")


@pytest.mark.parametrize(
    ("frame", "config", "cause"),
    [
        (numbered(), split(800, 860), "65 rows after .* the longest has 60"),
        (numbered(), split(20, 860), "33 rows up to .* the longest has 21"),
        (numbered().assign(close=-1.0), DataConfig(), "a has the price -1 on 2020-01-01"),
        (numbered().assign(timestamp=range(900)), DataConfig(), "dated"),
        (numbered(), DataConfig(exclude=("*",)), "every series is excluded"),
        (numbered(), DataConfig(exclude=("typo",)), "no series matches typo"),
    ],
)
def test_unusable_data_is_refused_before_training(frame, config, cause):
    with pytest.raises(InputError, match=cause):
        Corpus({"set": frame}, config)


def test_simulated_cycles_repeat_their_largest_moves():
    def repetition(kind):
        random = np.random.default_rng(0)
        sizes = [np.abs(simulate(random, 1000, kind)) for _ in range(30)]
        return np.mean([max(np.corrcoef(x[lag:], x[:-lag])[0, 1] for lag in range(20, 101)) for x in sizes])

    assert repetition("cycles") > 0.2 > repetition("jumps")


@pytest.mark.parametrize(
    ("kind", "low", "high"), [("momentum", 0.3, 0.6), ("reversion", -0.3, -0.05), ("jumps", -0.03, 0.03)]
)
def test_simulated_series_have_their_autocorrelation(kind, low, high):
    random = np.random.default_rng(0)
    series = [simulate(random, 500, kind) for _ in range(50)]
    assert low < np.mean([np.corrcoef(x[1:], x[:-1])[0, 1] for x in series]) < high


@pytest.mark.parametrize(("jumps", "pieces"), [(None, 3), ("adjust", 2), ("keep", 2)])
def test_no_window_holds_a_fault(jumps, pieces):
    close = 100 * np.exp(np.random.default_rng(0).normal(0, 0.01, 900).cumsum())
    close[100] *= 30
    close[300:] /= 4
    close[560:] *= 1.3
    frame = pd.DataFrame({"item_id": "a", "timestamp": DAYS, "close": close}).drop(range(480, 560))
    corpus = Corpus({"set": frame}, split(700, 899, jumps=jumps, **PLAIN))
    moves = np.concatenate([np.diff(stretch.log_close) for stretch in corpus.sets["set"]])
    assert len(corpus.sets["set"]) == pieces and len(moves) == 819 - pieces
    assert (np.abs(moves) > 0.06).sum() == (jumps == "keep")
    assert sum(stretch.training_bars for stretch in corpus.sets["set"]) == 701 - 81
