"""The docs' sequences of training commands run as written, show progress, and can be timed beforehand."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from dualcast.cli import main
from dualcast.data import as_news
from dualcast.errors import InputError
from dualcast.train import duration, output, progress
from dualcast.train.plan import make_plan
from dualcast.train.recipe import load_recipe
from dualcast.train.run import train

DOCS = Path(__file__).parents[2] / "docs"


def opening_commands(page):
    block = re.search(r"^```sh\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)[1].replace("\\\n", " ")
    return [
        shlex.split(line, comments=True)
        for line in re.findall(r"dualcast ((?:train|backtest|forecast) .*)", block)
    ]


@pytest.fixture
def folders(walks, headlines, tmp_path, monkeypatch):
    """The files that the docs name, with dates on both sides of their splits."""
    monkeypatch.chdir(tmp_path)
    later = pd.Timedelta(weeks=391)
    prices = walks[walks["item_id"].isin(["walk03", "walk08"])].assign(
        timestamp=lambda own: own["timestamp"] + later
    )
    news = headlines.assign(timestamp=headlines["timestamp"] + later)
    for name in ("us_daily", "stocknet", "my-data"):
        Path(name).mkdir()
        prices.to_csv(f"{name}/prices.csv", index=False)
        news.to_csv(f"{name}/news.csv", index=False)


def test_the_opening_of_the_gpu_page_runs_on_a_tiny_qwen3(folders, shrunk_recipe, monkeypatch, capsys):
    monkeypatch.setattr("dualcast.train.recipe.load_recipe", shrunk_recipe)
    for words in opening_commands("gpus.md"):
        assert main(words + ["--windows", "2"] * (words[0] == "backtest")) == 0, capsys.readouterr().err
    assert re.search(r"estimated time .*\(tokenizer .*, fast .*, sft .*, grpo .*\)", capsys.readouterr().out)
    assert "out-of-sample" in Path("results/scores.json").read_text()


def test_the_opening_of_the_moe_page_runs(folders, monkeypatch, capsys):
    recipe = load_recipe("moe-mini")
    schedule = replace(recipe.schedule, steps=2, batch=2)
    small = replace(recipe, schedule=schedule, validation_windows=8, text_share=0)
    monkeypatch.setattr("dualcast.train.recipe.load_recipe", lambda name: small)
    commands = opening_commands("moe.md")
    for words in [[*commands[0], "--dry-run"], *commands]:
        assert main(words + ["--windows", "2"] * (words[0] == "backtest")) == 0, capsys.readouterr().err
    assert re.search(r"estimated time .*\(training .*, validation .*\)", capsys.readouterr().out)


def test_every_phase_that_a_dry_run_counts_has_a_bar_and_a_pace(tiny_recipe, walks, headlines, monkeypatch):
    watch, news = progress.Watch(most=4), {"w": as_news(headlines)}
    monkeypatch.setattr(duration, "Watch", lambda most: watch)
    plan = make_plan(load_recipe(str(tiny_recipe)), {"w": walks}, news, None, ())
    duration.duration_of(plan, news)
    work = duration._work(plan)
    assert {label for own in work.values() for label in own} <= set(watch.pace)
    assert work["fast"]["embeddings"] == 40 * 8 and work["sft"]["sft examples"] == 6 * 4


def test_a_dry_run_without_the_weights_downloads_nothing(walks):
    plan = make_plan(load_recipe("qwen3-8b"), {"w": walks}, {}, None, ())
    plan = replace(
        plan, recipe=replace(plan.recipe, model=replace(plan.recipe.model, backbone="nobody/nothing"))
    )
    assert "not on this machine" in duration.duration_of(plan, {})


@pytest.mark.parametrize("begun_by_format_3", [False, True])
def test_settings_that_only_affect_reports_may_change(
    tiny_recipe, walks, tmp_path, monkeypatch, begun_by_format_3
):
    recipe, data = load_recipe(str(tiny_recipe)), {"w": walks}
    fast = replace(recipe.fast, heads=None, embeddings=replace(recipe.fast.embeddings, steps=1))
    recipe = replace(recipe, fast=fast)
    with monkeypatch.context() as patch:
        if begun_by_format_3:
            counted, identity = ("report_windows", "int8_windows", "validation_windows"), output._identity
            patch.setattr(output, "_identity", lambda *given: identity(*given, counted))
        train(recipe, data, tmp_path, stages=["tokenizer"], progress=False)
    with pytest.raises(InputError, match="another recipe"):
        train(replace(recipe, seed=1), data, tmp_path, resume=True, progress=False)
    if not begun_by_format_3:
        recipe = replace(recipe, report_windows=3, int8_windows=2, fast=replace(fast, validation_windows=2))
    train(recipe, data, tmp_path, resume=True, progress=False)
    assert f"| {recipe.report_windows} |" in (tmp_path / "README.md").read_text()
