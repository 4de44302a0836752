from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from dualcast import backtest
from dualcast.cli import main
from dualcast.data import histories_at
from dualcast.moe.rollout import MoeWindow
from dualcast.moe.text import Embedder
from dualcast.pipeline.text_moe import TextMoE
from dualcast.train import loop
from dualcast.train.corpus import Corpus
from dualcast.train.moe.examples import Examples, MoeExample, annotate
from dualcast.train.moe.fitting import BestTracker, moe_stage, targets, window_losses
from dualcast.train.moe.run import activation_bytes, describe_moe, train_moe
from dualcast.train.shrinkage import trust


def examples_of(recipe, prices, news):
    corpus, text = Corpus({"set": prices}, recipe.data), recipe.moe.text
    return Examples(
        recipe, corpus, annotate(corpus, {"set": news}, recipe), Embedder(text, torch.device("cpu"))
    )


def train(recipe, market, folder, **options):
    train_moe(recipe, {"set": market.prices}, {"set": market.news}, folder, progress=False, **options)
    return TextMoE.from_pretrained(folder)


def changed_after(market, day):
    prices, news = market.prices, market.news
    noise = np.random.default_rng(1).uniform(40, 60, len(prices))
    return SimpleNamespace(
        prices=prices.assign(close=prices["close"].mask(prices["timestamp"] > day, noise)),
        news=news.assign(text=news["text"].mask(news["timestamp"] > f"{day} 21:00Z", "Bolt meeting again")),
    )


def contents(example):
    window = example.window
    return [part.tolist() for part in (window.returns, window.bars, window.embeddings, example.future)]


@pytest.fixture(scope="module")
def examples(recipe, market):
    return examples_of(recipe, market.prices, market.news)


@pytest.fixture(scope="module")
def trained(recipe, market, tmp_path_factory):
    schedule = replace(recipe.schedule, steps=80, batch=12, validate_every=40, checkpoint_every=80)
    folder = tmp_path_factory.mktemp("trained")
    return train(replace(recipe, schedule=schedule), market, folder), folder


def test_the_text_channel_learns_what_headlines_foretell(trained, market):
    model, folder = trained
    assert model.checkpoint.calibration.weights[1, 0] > 0.5
    specs = [f"{folder},name=text", f"{folder},news=shuffled,name=shuffled", f"{folder},news=none,name=none"]
    result = backtest(market.prices, specs, news=market.news, horizons=1, news_within=1)
    errors = {name: card["mape"] for name, card in result.scores["horizons"]["1"]["models"].items()}
    assert result.scores["label"] == "out-of-sample"
    assert errors["text"] < 0.6 * min(errors["none"], errors["shuffled"], errors["no-change"])


def test_the_bands_hold_on_later_dates(trained, market):
    result = backtest(market.prices, trained[0], news=market.news, horizons=1, windows=150)
    assert 70 < result.scores["horizons"]["1"]["models"]["tiny"]["coverage"]["80"] < 90


def test_no_training_example_sees_the_validation_dates(recipe, market, examples):
    later = changed_after(market, recipe.data.train_end)
    other = examples_of(recipe, later.prices, later.news)
    for seed in range(300):
        assert contents(examples.draw(np.random.default_rng(seed))) == contents(
            other.draw(np.random.default_rng(seed))
        )
    assert contents(examples.held_out().examples[0]) != contents(other.held_out().examples[0])


def test_nothing_after_validation_reaches_the_model(recipe, market, tmp_path):
    later = changed_after(market, recipe.data.validation_end)
    assert (
        train(recipe, market, tmp_path / "a").fingerprint == train(recipe, later, tmp_path / "b").fingerprint
    )


def test_a_validation_window_is_what_a_forecast_reads(recipe, market, examples, model):
    held_out = examples.held_out()
    assert held_out.moments.min() > pd.Timestamp(recipe.data.train_end).value
    for example, number, moment, _ in list(zip(*vars(held_out).values(), strict=True))[:6]:
        origin = pd.Timestamp(moment).date().isoformat()
        histories, *_ = histories_at(market.prices, origin, model.context, news=market.news)
        window = model._read(histories, True, False).windows[number]
        assert contents(example) == contents(replace(example, window=window))


@pytest.fixture(scope="module")
def overnight(recipe, market):
    """The same headlines, the morning after; and again during a later session, when they foretell nothing."""
    morning = market.news.assign(timestamp=market.news["timestamp"] + pd.Timedelta(hours=26))
    stale = morning.assign(timestamp=morning["timestamp"] + pd.Timedelta(days=3, hours=15))
    news = pd.concat([morning, stale[stale["timestamp"].dt.day_of_week < 5]]).sort_values("timestamp")
    return replace(recipe, data=replace(recipe.data, as_of="open", calendar="XNYS")), news


def test_with_the_open_it_learns_from_the_news_since_the_close(overnight, market, tmp_path):
    recipe, news = overnight
    schedule = replace(recipe.schedule, steps=80, batch=12, validate_every=80, checkpoint_every=80)
    model = train(
        replace(recipe, schedule=schedule), SimpleNamespace(prices=market.prices, news=news), tmp_path
    )
    assert model.config.as_of == "open"

    def move(when, text, as_of="open"):
        item = pd.DataFrame({"item_id": ["Acme"], "timestamp": when, "text": f"Acme says {text}"})
        seen = {"origin": "2021-03-02", "calendar": "XNYS", "as_of": as_of}
        forecast = model.forecast(market.prices, 1, news=item, **seen)
        return np.log(forecast.median[0, 0] / forecast.histories[0].close[-1])

    def spread(when, as_of="open"):
        return move(when, "profit soars", as_of) - move(when, "loss deepens", as_of)

    assert spread("2021-03-03 13:00Z") > 0.03
    assert abs(spread("2021-03-02 16:00Z")) < spread("2021-03-03 13:00Z") / 3
    assert spread("2021-03-03 13:00Z", "close") == spread("2021-03-03 14:00Z") == 0


def test_with_the_open_a_validation_window_is_what_a_forecast_reads(overnight, market, model):
    recipe, news = overnight
    held_out = examples_of(recipe, market.prices, news).held_out()
    model.config, fresh = replace(model.config, as_of="open"), 0
    for example, number, moment, _ in list(zip(*vars(held_out).values(), strict=True))[-6:]:
        known = {"news": news, "as_of": "open", "calendar": "XNYS"}
        histories, *_ = histories_at(market.prices, pd.Timestamp(moment).date(), model.context, **known)
        window = model._read(histories, True, False).windows[number]
        assert contents(example) == contents(replace(example, window=window))
        assert window.fresh.tolist() == example.window.fresh.tolist()
        fresh += window.fresh[window.bars == len(window.returns) - 1].any()
    assert fresh == 6


def test_past_the_budget_a_series_gives_only_the_text_that_validation_reads(recipe, market, examples):
    text = replace(recipe.moe.text, training_items=1)
    few = examples_of(replace(recipe, moe=replace(recipe.moe, text=text)), market.prices, market.news)
    assert sorted(len(own.training_origins) for own in few.annotated) == [4, 63]
    assert list(map(contents, few.held_out().examples)) == list(map(contents, examples.held_out().examples))


def test_targets_are_later_returns_over_the_volatility_then():
    window = MoeWindow(np.random.default_rng(0).normal(0, 0.01, 20))
    (table,) = targets([MoeExample(window, np.array([0.02, 0.03]))]).numpy()
    assert table[19, 1] == pytest.approx(0.05 / window.volatility[19] / 2**0.5)
    assert table[17, 0] == pytest.approx(window.returns[18] / window.volatility[17])
    assert np.isfinite(table).sum(1).tolist() == [0] * 15 + [6, 5, 4, 3, 2]


def test_a_windows_loss_ignores_the_padding_that_a_longer_one_causes(recipe, network):
    returns = np.random.default_rng(0).normal(0, 0.01, 99)
    short, long = (MoeExample(MoeWindow(returns[:bars]), returns[bars : bars + 64]) for bars in (20, 32))
    alone, together = (window_losses(network, batch, recipe)[0] for batch in ([short], [short, long]))
    torch.testing.assert_close(alone, together)


@pytest.mark.parametrize(("processes", "micro_batch"), [(1, 4), (2, None), (4, 1), (8, None)])
def test_the_gradient_is_the_same_however_the_batch_is_divided(examples, network, processes, micro_batch):
    def gradient(processes, micro_batch):
        own = SimpleNamespace(draw=examples.draw, has_text=True)
        own.recipe = replace(
            examples.recipe, schedule=replace(examples.recipe.schedule, micro_batch=micro_batch)
        )
        network.zero_grad()
        for rank in range(processes):
            accelerator = SimpleNamespace(process_index=rank, num_processes=processes)
            for loss in moe_stage(BestTracker(network, None), own, accelerator).losses(1):
                loss.backward()
        return {name: p.grad.clone() for name, p in network.named_parameters() if p.grad is not None}

    torch.testing.assert_close(gradient(processes, micro_batch), gradient(1, None))


def test_the_best_network_in_validation_is_kept(examples, network):
    tracker, random_heads = BestTracker(network, examples.held_out()), network.heads.weight.detach().clone()
    for size in (5, 0, 1):
        network.heads.weight.data = size * random_heads
        assert (tracker.review()[1] < 0) == bool(size)
    assert not tracker.best.heads.weight.any()


@pytest.mark.parametrize("saves", [1, 2, 3])
def test_a_run_that_is_cut_off_resumes_to_the_same_model(recipe, market, tmp_path, monkeypatch, saves):
    recipe, save = replace(recipe, validation_windows=20), loop._save

    def save_and_stop(file, module, optimiser, step):
        save(file, module, optimiser, step)
        if step == 2 * saves:
            raise KeyboardInterrupt

    whole = train(recipe, market, tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_save", save_and_stop)
        train(recipe, market, tmp_path / "cut")
    assert not (tmp_path / "cut" / "moe.json").exists()
    assert train(recipe, market, tmp_path / "cut", resume=True).fingerprint == whole.fingerprint


def test_a_weight_needs_evidence():
    random, groups = np.random.default_rng(0), [np.arange(400) // 10]

    def fitted(slope, shared=1, drift=0.0):
        outlook, noise = random.standard_normal((2, 400 // shared, 1)).repeat(shared, axis=1)
        return trust(outlook + drift, slope * outlook + noise + drift, groups)

    assert fitted(0.6) == pytest.approx(0.6, abs=0.15)
    assert (fitted(3), fitted(-1)) == (1, 0)
    for nothing in ({}, {"shared": 10}, {"drift": 2.0}):
        assert np.mean([fitted(0, **nothing) > 0 for _ in range(200)]) < 0.07


def test_the_best_of_many_useless_networks_earns_no_weight():
    random, groups = np.random.default_rng(0), [np.arange(400) // 10]
    trials = random.standard_normal((100, 16, 400, 1))
    best = [max(trust(outlook, actual, groups, 15) for outlook in outlooks) for actual, *outlooks in trials]
    assert np.mean(np.array(best) > 0) < 0.08


def test_the_dry_run_counts_windows_and_loads_no_encoder(recipe, market):
    absent = replace(
        recipe, moe=replace(recipe.moe, text=replace(recipe.moe.text, encoder="/no/such/folder"))
    )
    lines = describe_moe(absent, {"set": market.prices}, {"set": market.news}).splitlines()
    assert lines[2].split() == ["set", "2", "1,010", "396", "126", "50"]


def test_the_memory_estimate_is_near_what_the_backward_pass_keeps(recipe, examples, network):
    config = replace(network.config, width=64, expert_width=128, shared_width=256)
    network, kept = type(network)(config), {}
    weights = {p.data_ptr() for p in network.parameters()}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    batch = [examples.draw(np.random.default_rng(seed)) for seed in range(4)]
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        window_losses(network, batch, recipe)
    measured = sum(size for address, size in kept.items() if address not in weights)
    assert 4 * config.context * activation_bytes(config) == pytest.approx(measured, rel=0.15)


def test_the_commands_train_without_text_then_forecast_and_explain(market, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    market.prices.to_csv("prices.csv", index=False)
    (tmp_path / "own.toml").write_text(
        "validation_windows = 20\nschedule = { steps = 2, batch = 2 }\n"
        "moe = { context = 16, layers = 1, width = 8, attention_heads = 2, text = { encoder = '/no/such' } }"
    )
    assert main(["train", "own.toml", "--data", "prices.csv", "--output", "model"]) == 0
    assert "it reads prices only" in (tmp_path / "model" / "README.md").read_text()
    assert main(["forecast", "prices.csv", "--model", "model", "--explain", "--output", "out.csv"]) == 0
    assert "Acme: each expert's share" in capsys.readouterr().out
    assert len(pd.read_csv("out.csv")) == 2 * 32
