"""Backtests with news: the study, its controls, and the prompted baseline."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dualcast import backtest
from dualcast.data import as_news
from dualcast.errors import InputError
from dualcast.evaluate.baselines import NoChange
from dualcast.evaluate.controls import CONTROLS, shuffled
from dualcast.evaluate.models import load_models
from dualcast.forecaster import History

SMALL = {"horizons": [16], "windows": 6, "allow_in_sample": True}


class Reader(NoChange):
    def __init__(self, word):
        self.name, self.control, self.seen = word, CONTROLS.get(word), []

    def predict(self, histories, horizon, quantiles):
        self.seen += histories
        return super().predict(histories, horizon, quantiles)


def test_controls_see_nothing_that_the_real_run_does_not(walks, headlines):
    readers = [Reader(word) for word in ("real", "none", "shuffled", "delayed")]
    backtest(walks, readers, news=headlines, horizons=[16], windows=120, news_within=1)
    for real, none, mixed, late in zip(*(reader.seen for reader in readers), strict=True):
        newest = real.news["timestamp"].iloc[-1]
        assert real.timestamps[-2] <= newest.tz_localize(None) < real.timestamps[-1]
        assert none.news.empty
        assert late.news.equals(real.news.iloc[:-1])
        assert mixed.news["timestamp"].iloc[-1] == newest
        assert int(mixed.news["text"].iloc[-1].split()[-1]) < int(real.news["text"].iloc[-1].split()[-1])


@given(st.integers(1, 1199), st.integers(0, 9))
def test_shuffling_does_not_depend_on_later_news(headlines, count, seed):
    news = as_news(headlines)
    earlier = shuffled(news.iloc[:count], seed)
    assert earlier.equals(shuffled(news, seed).iloc[: len(earlier)])


def test_the_study_scores_what_the_separate_models_forecast(revising, walks, headlines, tmp_path):
    revising.save_pretrained(tmp_path / "m")
    options = {"fast": "mode=fast", "SFT": "adapter=sft", "news removed": "mode=slow,news=none"}
    specs = [f"{tmp_path / 'm'},{option},name={name}" for name, option in options.items()]
    result = backtest(
        walks, [tmp_path / "m", *specs], news=headlines, news_within=3, output=tmp_path / "out", **SMALL
    )
    cards, study = result.scores["horizons"]["16"]["models"], result.scores["news"]["tiny"]
    variants = study["horizons"]["16"]["variants"]
    assert study["windows_revised"] == result.scores["protocol"]["windows_scored"]
    for variant, model in {"slow": "tiny", **{name: name for name in options}}.items():
        assert variants[variant]["pinball"] == pytest.approx(cards[model]["pinball"], rel=1e-12)
    assert variants["slow"]["raw_mape"] != variants["slow"]["mape"] != variants["fast"]["mape"]
    for text in (" ".join(str(result).split()), (tmp_path / "out" / "report.html").read_text()):
        assert all(
            part in text for part in ("Fast, SFT and slow", "news shuffled", "GRPO drift 1, volatility 0.5")
        )


def test_windows_with_news_need_news(walks, headlines):
    with pytest.raises(InputError, match="needs --news"):
        backtest(walks, [], news_within=1)
    with pytest.raises(InputError, match="no origin has recent news"):
        backtest(walks, [], news=headlines.assign(item_id="other"), news_within=1)


def test_the_prompted_backbone_always_gives_prices_at_any_scale(tiny_checkpoint, walks):
    model = load_models([f"prompted,of={tiny_checkpoint}"])["prompted"]
    close = walks["close"].to_numpy()[:97]
    small, large = model.predict([History("", close * k, pd.RangeIndex(97)) for k in (1, 1e6)], 5, [0.1, 0.9])
    assert small.shape == (5, 2)
    assert (small > 0).all()
    np.testing.assert_allclose(large, 1e6 * small)
