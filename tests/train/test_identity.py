"""What makes a run the same run, and that those of dualcast 0.1.0 still go on."""

import hashlib
import re
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dualcast import DualCast, TextMoE, read_prices
from dualcast.cli import main
from dualcast.config import SamplingConfig
from dualcast.errors import DualcastError
from dualcast.migrations import repr_in_0_1, run_settings_in_0_1
from dualcast.model.checkpoint import Checkpoint
from dualcast.storage import serialise
from dualcast.train import output
from dualcast.train.corpus import Corpus
from dualcast.train.recipe import load_recipe, recipe_path

RUNS = Path(__file__).parent / "runs-0.1"
FORMAT_1 = Path(__file__).parents[1] / "model" / "format-1"
DATA = ["--data", str(RUNS / "data"), "--train-end", "2018-06-29", "--output", "run"]
COMMANDS = {
    "dualcast": ["train", str(RUNS / "dualcast.toml"), *DATA],
    "tuned": ["train", str(RUNS / "dualcast.toml"), *DATA, "--from", "model"],
    "moe": ["train", str(RUNS / "moe.toml"), *DATA],
}


@pytest.fixture
def command(run, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "here"))
    shutil.copytree(RUNS / run, "run")
    return [*COMMANDS[run.partition("-")[0]], "--resume"]


def files():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("run", "stages"),
    [
        ("dualcast-embeddings", ["embeddings", "heads", "sft", "grpo"]),
        ("dualcast-grpo", ["grpo"]),
        ("tuned-heads", ["heads", "sft", "grpo"]),
        ("moe-unfinished", ["moe"]),
    ],
)
def test_an_unfinished_run_of_0_1_goes_on_from_its_last_step(command, stages, capsys):
    before = files()
    assert main([*command, "--train-end", "2018-06-28"]) == 1
    assert "mini-0.1" in capsys.readouterr().err and files() == before

    assert main(command) == 0
    events = EventAccumulator("run/logs").Reload()
    losses = [tag for tag in events.Tags()["scalars"] if tag.endswith("/loss")]
    steps = {tag.partition("/")[0]: [event.step for event in events.Scalars(tag)] for tag in losses}
    assert steps == {stages[0]: [3, 4]} | {stage: [1, 2, 3, 4] for stage in stages[1:]}
    model = (TextMoE if stages == ["moe"] else DualCast).from_pretrained("run")
    assert np.isfinite(model.forecast(read_prices(RUNS / "data" / "prices.csv"), 4).median).all()
    assert main(command) == 0 and "is finished" in capsys.readouterr().err


@pytest.mark.parametrize("run", ["dualcast-finished", "moe-finished"])
def test_a_finished_run_of_0_1_is_recognised_and_left_alone(command, capsys):
    before = files()
    assert main(command) == 0 and "is finished" in capsys.readouterr().err
    assert main([*command, "--train-end", "2018-06-28"]) == 1
    assert files() == before


@pytest.mark.parametrize(
    ("name", "key", "in_0_1"),
    [
        ("mini-0.1", "recipe", "91b981dc0aff5fe5"),
        ("qwen3-8b", "recipe", "177655bf1ddfb819"),
        ("moe-mini", "moe_recipe", "189f93ee12842e7a"),
        ("moe-113m", "moe_recipe", "445b5cf7618dfa6d"),
    ],
)
def test_the_recipes_of_0_1_keep_their_values_and_defaults(name, key, in_0_1):
    recipe = load_recipe(name)
    if name == "qwen3-8b":  # Without the four keys that the changelog names.
        model = replace(recipe.model, slow=replace(recipe.model.slow, dated=False))
        grpo = replace(recipe.grpo, horizons=(64,), score_weight=0.0)
        recipe = replace(recipe, model=model, grpo=grpo, data=replace(recipe.data, as_of="close"))
    assert hashlib.sha256(repr_in_0_1(recipe, key).encode()).hexdigest()[:16] == in_0_1


class Renamed(SamplingConfig):
    added: int = 0


def test_a_new_field_changes_an_identity_only_once_it_is_set():
    recipe, start = load_recipe(str(RUNS / "dualcast.toml")), Checkpoint.load(FORMAT_1 / "model")
    corpus = Corpus({"data": read_prices(RUNS / "data" / "prices.csv")}, recipe.data)

    def identities(**added):
        def changed(model):
            return replace(model, sampling=Renamed(**asdict(model.sampling), **added)) if added else model

        own = replace(recipe, model=changed(recipe.model))
        runs = (own, None), (recipe, replace(start, config=changed(start.config)))
        old = {run_settings_in_0_1(*run, corpus.provenance, serialise) for run in runs}
        return old | {output._identity(*run, corpus, {}) for run in runs}

    assert identities() == identities(added=0)
    assert len(identities() | identities(added=1)) == 8


def test_an_identity_follows_prices_and_weights_but_not_a_last_bit_or_a_learning_rate():
    recipe, start = load_recipe(str(RUNS / "moe.toml")), Checkpoint.load(FORMAT_1 / "model")
    corpus = Corpus({"data": read_prices(RUNS / "data" / "prices.csv")}, recipe.data)
    first, close = output._identity(recipe, start, corpus, {}), corpus.given[0]
    close[:] = np.nextafter(close, np.inf)
    slower = replace(recipe, schedule=replace(recipe.schedule, learning_rate=1e-9, micro_batch=1))
    assert output._identity(slower, start, corpus, {}) == first
    close[7] *= 1 + 1e-5
    second = output._identity(recipe, start, corpus, {})
    with torch.no_grad():
        next(start.vocabulary.parameters()).add_(1e-3)
    assert len({first, second, output._identity(recipe, start, corpus, {})}) == 3


def test_a_fine_tune_of_the_bundled_model_resumes_and_goes_on(tmp_path, monkeypatch, capsys):
    recipe = recipe_path("mini").read_text().replace("steps = 100, batch = 32", "steps = 2, batch = 2")
    (tmp_path / "quick.toml").write_text(re.sub(r"_windows = \d+", "_windows = 4", recipe))
    monkeypatch.chdir(tmp_path)
    command = ["train", "quick.toml", "--from", "dualcast-mini", *DATA, "--stage", "fast"]

    def killed(*_):
        raise DualcastError("killed")

    with monkeypatch.context() as patch:
        patch.setattr("dualcast.train.run._publish", killed)
        assert main(command) == 1 and "killed" in capsys.readouterr().err
    assert main([*command, "--resume"]) == 0
    tuned = Checkpoint.load("run")
    assert main(command) == 0
    assert Checkpoint.load("run").digest() == tuned.digest() and tuned.config.name == "dualcast-mini-tuned"


def test_an_identity_follows_volumes_but_not_the_traded_close():
    recipe, prices = load_recipe("mini"), read_prices(RUNS / "data" / "prices.csv")
    data = load_recipe(str(RUNS / "dualcast.toml")).data

    def identity(**columns):
        corpus = Corpus({"data": prices.assign(**columns)}, data, recipe.model.sampling)
        return output._identity(recipe, None, corpus, {})

    assert identity() == identity(traded_close=2 * prices["close"]) != identity(volume=prices["close"])
