"""The Qwen3-8B recipe, dry runs, quantised backbones and fine-tuning."""

import re
import sys
from dataclasses import asdict, replace
from types import ModuleType

import numpy as np
import pytest
import torch

from dualcast import DualCast
from dualcast.cli import main
from dualcast.data import as_news
from dualcast.errors import BackendError
from dualcast.model import backbone
from dualcast.model.adapter import twin
from dualcast.model.checkpoint import Checkpoint
from dualcast.paper.prompt import Prompter
from dualcast.train import job
from dualcast.train.corpus import Corpus
from dualcast.train.estimate import count_parameters, estimate_memory
from dualcast.train.fast.validation import _verdict
from dualcast.train.plan import make_plan
from dualcast.train.recipe import BUILT_IN, ComputeConfig, DataConfig, load_recipe
from dualcast.train.run import train
from dualcast.train.slow import grpo
from dualcast.train.slow.network import ReaderNetwork


@pytest.fixture
def data(walks, headlines, tmp_path):
    (tmp_path / "data").mkdir()
    walks.to_csv(tmp_path / "data" / "prices.csv", index=False)
    headlines.to_csv(tmp_path / "data" / "news.csv", index=False)
    return ["--data", str(tmp_path / "data"), "--output", str(tmp_path / "model")]


def test_qwen3_8b_trains_the_papers_parameters():
    counts = count_parameters(load_recipe("qwen3-8b"))
    assert (counts.vocabulary + counts.adapter, counts.adapter) == (48_889_856, 15_335_424)
    assert round(counts.backbone / 1e8) == 82


@pytest.mark.processor
@pytest.mark.parametrize(("dtype", "whole", "quantised"), [("bfloat16", 16.4, 6.0), ("float32", 32.8, 8.5)])
def test_a_dry_run_loads_and_writes_nothing(data, tmp_path, capsys, monkeypatch, dtype, whole, quantised):
    """The estimate is for this machine's precision. `whole` and `quantised` are the weights alone, in GB."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: dtype == "bfloat16")
    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", None)
    assert main(["train", "qwen3-8b", *data, "--dry-run", "--train-end", "2016-12-30"]) == 0
    assert main(["train", "qwen3-8b", *data, "--dry-run", "--bits", "4"]) == 0
    shown = capsys.readouterr().out
    # 522 training bars less the 160 of a window; 178 later bars less the 64 of a target.
    assert re.search(rf"data +12 +{12 * 362:,} +{12 * 114:,} ", shown)
    assert "trainable parameters: 48,889,856" in shown
    assert f"parameters in {dtype}" in shown and f"in 4 bits, computing in {dtype}" in shown
    beyond = np.array(re.findall(r"fast (\S+) GB", shown), float) - [whole, quantised]
    assert beyond[0] == pytest.approx(beyond[1], abs=0.15)
    assert 1 < beyond[0] < whole / 8
    assert not (tmp_path / "model").exists()


def test_a_shown_recipe_can_be_copied(tmp_path, capsys):
    for path in BUILT_IN.glob("*.toml"):
        assert main(["train", path.stem, "--show-recipe"]) == 0
        (tmp_path / "mine.toml").write_text(capsys.readouterr().out)
        assert load_recipe(str(tmp_path / "mine.toml")) == load_recipe(path.stem)


@pytest.mark.usefixtures("bfloat16")
@pytest.mark.parametrize("bits", [None, 4, 8])
def test_the_qwen3_8b_recipe_runs_whole_on_a_tiny_qwen3(shrunk_recipe, walks, headlines, tmp_path, bits):
    recipe = shrunk_recipe("qwen3-8b", bits=bits)
    train(recipe, {"w": walks}, tmp_path, news={"w": as_news(headlines)}, progress=False)

    model, prices = DualCast.from_pretrained(tmp_path), walks[walks["item_id"] == "walk00"]
    assert bits is None or model.precision == f"{bits}bit"
    first, second = (torch.cat([*own.adapter.up.values()]) for own in model.checkpoint.adapters.values())
    assert 0 < first.norm() != second.norm()
    forecast = model.forecast(prices, news=headlines, mode="slow")
    assert np.isfinite(forecast.revisions["walk00"].raw).all()


def test_the_papers_recipe_runs_whole_and_forecasts_its_raw_revision(
    shrunk_recipe, walks, headlines, tmp_path, monkeypatch
):
    taught, spreads, plain_prompt, advantages_of = [], [], Prompter.plain_prompt, grpo.advantages_of

    def prompt(self, *given):
        taught.append(self.chat.decode(ids := plain_prompt(self, *given)))
        return ids

    def advantages(*given):
        spreads.extend((own := advantages_of(*given)).std(1))
        return own

    monkeypatch.setattr(Prompter, "plain_prompt", prompt)
    monkeypatch.setattr(grpo, "advantages_of", advantages)
    recipe = shrunk_recipe("qwen3-8b-paper")
    train(recipe, {"w": walks}, tmp_path, news={"w": as_news(headlines)}, progress=False)
    assert taught and all(re.search(r"Prices, .*( \d+){16}", text) for text in taught)
    assert max(spreads) == pytest.approx(1, abs=1e-3)

    model, prices = DualCast.from_pretrained(tmp_path), walks[walks["item_id"] == "walk00"]
    assert model.config.adapters == ("sft", "grpo")
    forecast = model.forecast(prices, news=headlines, mode="slow", decode="greedy")
    np.testing.assert_allclose(forecast.median[0], forecast.revisions["walk00"].raw, rtol=1e-6)
    assert (
        model.runtime.read(forecast.histories, 16).standardised.scale == 1
    )  # Its volatility is not clipped.
    corpus, returns = Corpus({"w": prices}, recipe.data), np.diff(np.log(prices["close"]))
    for seed in range(20):
        window = corpus.training_window(np.random.default_rng(seed), 2).returns
        first = np.abs(returns - window[0]).argmin()
        np.testing.assert_allclose(window, returns[first : first + 32], atol=1e-12)


def test_the_table_of_departures_is_all_that_sets_the_papers_recipe_apart():
    def flat(value, path=""):
        if not isinstance(value, dict):
            return {path[1:]: value}
        return {key: own for name, part in value.items() for key, own in flat(part, f"{path}.{name}").items()}

    ours, papers = (
        flat(asdict(replace(load_recipe(name), fine_tune=None))) for name in ("qwen3-8b", "qwen3-8b-paper")
    )
    section = (
        (BUILT_IN.parents[2] / "docs" / "gpus.md")
        .read_text()
        .partition("## Departures")[2]
        .partition("\n## ")[0]
    )
    listed = re.findall(r"^\| `([\w.]+)`", section, re.MULTILINE)
    assert {key for key in ours if ours[key] != papers[key]} == {*listed, "model.name"}


def test_a_dry_run_counts_a_readers_parameters_and_stored_states(tiny_recipe):
    mini = load_recipe("mini")
    recipe = replace(mini, model=mini.model.on(tiny_recipe.parent / "backbone"))
    counts = count_parameters(recipe)
    assert counts.adapter == sum(own.numel() for own in ReaderNetwork(128, 32).parameters())
    small, large = (
        estimate_memory(
            replace(recipe, sft=replace(recipe.sft, examples=n)), counts, 4, 1, torch.device("cpu")
        )
        for n in (1000, 101_000)
    )
    assert large["sft"] - small["sft"] >= 100_000 * 128 * 2


@pytest.mark.parametrize("precision", ["4bit", "8bit"])
def test_a_quantised_backbone_forecasts_much_as_the_whole_one(tiny_checkpoint, walks, precision):
    models = [DualCast.from_pretrained(tiny_checkpoint, precision=p) for p in ("full", precision)]
    whole, quantised = (m.forecast(walks[walks["item_id"] > "walk08"]) for m in models)
    assert models[1].backbone.bits == int(precision[0])
    # A band's two paths may keep their tokens. The first step is summed, so any change shows there.
    assert not np.array_equal(quantised.quantiles[:, 0], whole.quantiles[:, 0])
    np.testing.assert_allclose(*(np.log(own.band) @ [-1, 1] for own in (quantised, whole)), rtol=0.25)


@pytest.mark.parametrize("bits", [4, 8])
def test_gradients_pass_through_a_quantised_backbone_that_has_forecast(tiny_checkpoint, bits):
    config, inputs, gradients = Checkpoint.load(tiny_checkpoint).config, torch.randn(2, 9, 64), []
    for own in (config, replace(config, bits=bits)):
        body = backbone.load_backbone(own, torch.device("cpu"), torch.float32)
        body(inputs_embeds=inputs)
        tracked = inputs.clone().requires_grad_()
        body(inputs_embeds=tracked).last_hidden_state[:, -1, :8].sum().backward()
        gradients.append(tracked.grad[:, :-1].flatten())  # Only attention leads back to earlier tokens.
    assert torch.cosine_similarity(*gradients, 0) > 0.7


@pytest.mark.parametrize("bits", [4, 8])
def test_twins_of_a_quantised_backbone_agree_whichever_runs_first(tiny_checkpoint, bits):
    config, inputs = replace(Checkpoint.load(tiny_checkpoint).config, bits=bits), torch.randn(2, 9, 64)
    body = backbone.load_backbone(config, torch.device("cpu"), torch.float32)
    first, *later = (make(body)(inputs_embeds=inputs).last_hidden_state for make in (twin, lambda b: b, twin))
    assert all(torch.equal(first, states) for states in later)


def test_a_missing_extra_gives_its_install_command(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(backbone, "find_spec", lambda name: None)
    with pytest.raises(BackendError, match=r"pip install 'dualcast\[bitsandbytes\]'"):
        DualCast.from_pretrained(tiny_checkpoint, precision="4bit")
    monkeypatch.setattr("transformers.utils.is_flash_attn_2_available", lambda: False)
    with pytest.raises(BackendError, match="pip install flash-attn --no-build-isolation"):
        job.attention_for("flash-attn", torch.device("cuda"), torch.bfloat16)


def test_flash_attn_is_chosen_only_where_it_can_run(monkeypatch):
    cuda, half = torch.device("cuda"), torch.bfloat16
    monkeypatch.setattr("transformers.utils.is_flash_attn_2_available", lambda: True)
    assert job.attention_for("auto", cuda, half) == job.FLASH
    others = [
        ("sdpa", cuda, half),
        ("auto", cuda, half, True),
        ("auto", cuda, torch.float32),
        ("auto", torch.device("cpu"), half),
    ]
    assert {job.attention_for(*case) for case in others} == {"sdpa"}
    monkeypatch.setattr("transformers.utils.is_flash_attn_2_available", lambda: False)
    monkeypatch.setitem(
        sys.modules, "flash_attn", ModuleType("flash_attn")
    )  # As FlashAttention-4 installs it.
    assert job.attention_for("auto", cuda, half) == "sdpa"


def test_checkpointing_keeps_less_and_gives_the_same_gradient(make_backbone):
    def run(checkpointing):
        body = job.prepare(twin(make_backbone(attention_dropout=0.5).model), ComputeConfig(checkpointing))
        inputs, kept = torch.randn(2, 30, 64, requires_grad=True), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
            states = body(inputs_embeds=inputs, use_cache=False).last_hidden_state
        return torch.autograd.grad(states.pow(3).sum(), inputs)[0], sum(kept)

    (plain, whole), (recomputed, little) = run(False), run(True)
    assert torch.allclose(plain, recomputed)
    assert little < whole / 5


def test_fine_tuning_reports_beside_the_start_and_remembers_both_histories(
    tiny_recipe, slow_checkpoint, walks, tmp_path, capsys
):
    own = walks.assign(
        item_id="my" + walks["item_id"], timestamp=walks["timestamp"] + np.timedelta64(7 * 200, "D")
    )
    own.to_csv(tmp_path / "mine.csv", index=False)
    places = ["--from", slow_checkpoint, "--data", tmp_path / "mine.csv", "--output", tmp_path / "tuned"]
    assert main(["train", *map(str, [tiny_recipe, *places])]) == 0
    said = capsys.readouterr().err
    assert all(part in said for part in ("fine-tuned", "starting model", "no change", "EWMA", "no slow path"))
    assert re.match("Nothing was gained|No gain is shown", said.splitlines()[-1])
    start, tuned = (DualCast.from_pretrained(folder) for folder in (slow_checkpoint, tmp_path / "tuned"))
    assert tuned.provenance == replace(
        start.provenance,
        train_end="2021-02-10",
        validation_end="2021-07-07",
        series=tuple(sorted({*own["item_id"], *walks["item_id"]})),
    )
    assert torch.equal(
        tuned.checkpoint.tokenizer.summary_codebook, start.checkpoint.tokenizer.summary_codebook
    )
    change = (tuned.checkpoint.vocabulary.head.direct - start.checkpoint.vocabulary.head.direct).abs().max()
    assert 0 < change < 0.11


def test_an_adapter_that_learned_the_validation_dates_is_not_inherited(
    tiny_recipe, slow_checkpoint, walks, headlines
):
    def plan(train_end):
        recipe = replace(load_recipe(str(tiny_recipe)), data=DataConfig(train_end=train_end))
        start = Checkpoint.load(slow_checkpoint)
        return make_plan(recipe, {"w": walks}, {"w": as_news(headlines)}, start, ["grpo"])

    later, earlier = plan("2017-04-28"), plan("2016-12-30")
    assert later.adapter is not None and later.stages == ["grpo"]
    assert earlier.adapter is None and earlier.stages == ["sft", "grpo"]


def test_a_gain_is_claimed_only_when_it_is_detectable():
    random, origins = np.random.default_rng(0), np.arange(200)
    start, noise = random.uniform(4, 6, 200), random.standard_normal(200)
    said = [_verdict(start + noise - noise.mean() + gap, start, origins, 1.0) for gap in (0.01, -0.01, -1)]
    assert [text.partition(":")[0] for text in said] == [
        "Nothing was gained",
        "No gain is shown",
        "Fine-tuning gained",
    ]
