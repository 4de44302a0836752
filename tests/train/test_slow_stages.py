"""The parts of SFT and GRPO, and a tiny planted-news check of the whole."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import ndtri
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bench import planted
from dualcast import DualCast, backtest
from dualcast.cli import main
from dualcast.data import as_news
from dualcast.distributed import ALONE
from dualcast.grammar import DECILES
from dualcast.train.corpus import Corpus
from dualcast.train.recipe import DataConfig, load_recipe
from dualcast.train.shrinkage import fit_blend
from dualcast.train.slow.examples import ExampleBuilder, describe_trend, fit, is_degenerate
from dualcast.train.slow.grpo import clipped_loss, kl_estimate, roll_out
from dualcast.train.slow.windows import NewsWindows, draw

WORDS = {"rise": "soars", "fall": "sinks", "volatility": "swings", "nothing": "meets"}


def windows_of(prices, news):
    corpus = Corpus({"walks": prices}, DataConfig(train_end="2016-12-30"))
    return NewsWindows(corpus, {"walks": as_news(news)}, 5, None)


def test_targets_never_cross_the_split_and_cohorts_share_a_date(walks, headlines):
    windows, days = windows_of(walks, headlines), walks["timestamp"].unique()
    assert days[windows.training["origin"].max() + 64] <= pd.Timestamp("2016-12-30")
    assert days[windows.validation["origin"].min()] > pd.Timestamp("2016-12-30")
    rows = draw(windows.training, 40, np.random.default_rng(0), cohort=4)
    assert len(rows.drop_duplicates(["source", "origin"])) == 40
    assert np.ptp(rows["moment"].to_numpy().reshape(10, 4), axis=1).max() == 0


def test_examples_are_blind_to_the_future_and_cached(revising, tiny_recipe, walks, headlines, tmp_path):
    config = replace(load_recipe(str(tiny_recipe)).sft, trend_share=0.5)
    cut = walks["timestamp"].unique()[296]
    other = walks.assign(close=walks["close"] * np.where(walks["timestamp"] > cut, 1.5, 1))
    rewritten = headlines.assign(
        text=headlines["text"].mask(headlines["timestamp"] > cut.tz_localize("UTC"), "x")
    )

    def build(prices, news, cache):
        windows = windows_of(prices, news)
        rows = windows.training[windows.training["origin"] == 296]
        return ExampleBuilder(revising, windows, 0, ALONE).build(rows, tmp_path / cache, config)

    first, second, cached = (
        build(walks, headlines, "a"),
        build(other, rewritten, "b"),
        build(other, rewritten, "a"),
    )
    for own, changed, again in zip(first, second, cached, strict=True):
        assert all(
            np.array_equal(getattr(own, f), getattr(changed, f)) for f in ("prompt", "rationale", "anchor")
        )
        assert not np.array_equal(own.target, changed.target)
        assert all(map(np.array_equal, own, again))
    chat = revising.writer.prompter.chat
    assert 0 < sum(chat.decode(e.rationale.tolist()).startswith("Th") for e in first) < len(first)


def test_rationales_are_judged_and_cut_at_a_sentence(revising):
    assert list(map(is_degenerate, [[1], [1, 2, 3] * 3, [1, 2, 3, 4, 1]])) == [True, True, False]
    prompter = revising.writer.prompter
    assert prompter.chat.decode(fit(prompter, "", "Up. And on and on.")) == "Up."
    trends = [describe_trend(np.exp(np.cumsum(x))) for x in ([0.1] * 40, [-0.1] * 40, [0.1, -0.1] * 20)]
    assert [text.split()[-1] for text in trends] == ["up.", "down.", "sideways."]


def test_the_clip_stops_a_gradient_only_in_the_direction_that_it_has_moved():
    nats = torch.tensor([0.0, 0.0, 2.0, 2.0, 1.0], requires_grad=True)
    clipped_loss(nats, torch.ones(5), torch.tensor([1.0, -1, 1, -1, 2]), 0.2).sum().backward()
    assert nats.grad.tolist() == pytest.approx([0, -np.e, 1 / np.e, 0, 2])
    p, q = torch.tensor([0.7, 0.3]), torch.tensor([0.4, 0.6])
    assert (p * kl_estimate(-p.log(), -q.log())).sum() == pytest.approx((p * (p / q).log()).sum())


def test_each_reward_term_reaches_tensorboard(slow_checkpoint):
    events = EventAccumulator(str(slow_checkpoint / "logs")).Reload()
    for name in ("improvement reward", "rank reward", "format reward", "kl", "loss"):
        assert [event.step for event in events.Scalars(f"grpo/{name}")] == [1, 2, 3, 4]
    assert events.Scalars("grpo/kl")[0].value == 0 < events.Scalars("grpo/kl")[-1].value


def fitted(seed, worth, count=240):
    """Signals that foretell `worth` of a deviation, and of the log volatility."""
    random, steps = np.random.default_rng(seed), np.arange(1, 65)
    signals = np.c_[random.standard_normal((count, 2)) + 5, np.full(count, 8.0)]
    drift, volatility = worth * (signals[:, :2, None] - 5).swapaxes(0, 1)
    future = (random.standard_normal((count, 64)) * np.exp(volatility) + drift / 8).cumsum(1)
    deciles = np.broadcast_to(steps[:, None] ** 0.5 * ndtri(DECILES), (count, 64, 9))
    return fit_blend(signals, deciles, future, np.stack([np.arange(count)] * 3, 1)).blend


def test_weights_find_a_real_signal_and_ignore_noise():
    blend = fitted(0, 0.5, 600)
    assert (blend.drift_weight, blend.volatility_weight) == pytest.approx((0.5, 0.5), abs=0.1)
    noise = np.array(
        [(b.drift_weight, b.volatility_weight) for b in (fitted(seed, 0.0) for seed in range(20))]
    )
    assert (noise > 0).mean() < 0.1
    assert noise.max() < 0.1
    assert fitted(0, 0.5, 5).drift_weight == 0


def test_planted_news_is_learned_and_shuffling_removes_the_gain(
    tiny_recipe, tiny_checkpoint, tmp_path, monkeypatch
):
    """A random backbone knows no language, so the test series are unseen and the four words are not."""
    # The card's rewards are of one reply a window, whose noise, about 0.07, is as large as GRPO's gain here.
    monkeypatch.setattr(
        "dualcast.train.slow.run.roll_out", lambda writer, own, _, *rest: roll_out(writer, own, 16, *rest)
    )
    splits = {
        name: planted.simulate(name, count, history=65)
        for name, count in (("train", 400), ("validation", 96), ("test", 384))
    }  # The share of the oracle's gain scatters by 0.13 on 96 test series, and by half that on 384.
    for _, news, truth in splits.values():
        news["text"] = truth["kind"].map(WORDS).to_numpy()
    (tmp_path / "data").mkdir()
    for at, name in enumerate(["prices", "news"]):
        pd.concat([splits["train"][at], splits["validation"][at]]).to_parquet(
            tmp_path / "data" / f"{name}.parquet"
        )
    recipe = tiny_recipe.read_text().replace("rationale_tokens = 8", "rationale_tokens = 3\ntilt = true")
    recipe = recipe.replace("news_windows = 12", "news_windows = 96").partition("[sft]")[0]
    (tmp_path / "recipe.toml").write_text(f"""{recipe}
        [sft]
        temperature = 0.1
        trend_share = 0.0
        schedule = {{ steps = 60, batch = 32, learning_rate = 0.004 }}
        [grpo]
        # A window has one outcome, and with 8 a step their luck outweighs the gradient.
        schedule = {{ steps = 12, batch = 32, learning_rate = 0.0004 }}
    """)
    places = ["--from", tiny_checkpoint, "--data", tmp_path / "data", "--output", tmp_path / "model"]
    options = ["--stage", "sft", "grpo", "--train-end", planted.TRAIN_END]
    assert main(["train", *map(str, [tmp_path / "recipe.toml", *places, *options])]) == 0

    model, (prices, news, truth) = DualCast.from_pretrained(tmp_path / "model"), splits["test"]
    result = backtest(
        prices, [model.forecaster(), planted.Oracle(truth)], news=news, **planted.backtest_options(65)
    )
    share = planted.shares_of_oracle(result.scores, model.name)
    assert share["slow"] > 0.5
    assert share["news shuffled"] < 0.1
    assert max(share["news removed"], share["news delayed"]) < 0.15
    sft, grpo = (
        float(line.split("|")[-2])
        for line in model.checkpoint.card.splitlines()
        if line[:5] in ("| `SF", "| `GR")
    )
    assert grpo > sft
