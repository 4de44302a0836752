"""Saved models: they travel, and damage gives one clear line."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from contextlib import chdir, suppress
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from dualcast import DualCast, storage
from dualcast.cli import main
from dualcast.errors import CheckpointError, InputError
from dualcast.model.checkpoint import Checkpoint
from dualcast.tokenizer import Tokenizer

FORMAT_1 = Path(__file__).parent / "format-1"


def edit(folder, **changes):
    header = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(header | {"config": header["config"] | changes}))


def save_with(folder, **changes):
    checkpoint = Checkpoint.load(folder)
    storage.save_part(
        folder, "model", asdict(checkpoint.config) | changes, checkpoint.vocabulary.state_dict()
    )


def flip_a_byte(folder):
    data = bytearray((folder / "model.safetensors").read_bytes())
    data[-9] ^= 1
    (folder / "model.safetensors").write_bytes(data)


def from_the_future(folder):
    header = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(header | {"format_version": 5}))


def swap_tokenizer(folder):
    config = Tokenizer.load(folder).config
    Tokenizer.fit(np.random.default_rng(0).normal(0, 0.01, (500, 16)), config).save(folder)


DAMAGE = {
    "has format 5 and this dualcast reads up to 4": from_the_future,
    "checksum": flip_a_byte,
    "model.json is not valid": lambda folder: (folder / "model.json").write_text("{"),
    "tokenizer.safetensors": lambda folder: (folder / "tokenizer.safetensors").unlink(),
    "unknown key colour": lambda folder: edit(folder, colour="red"),
    "do not fit its settings": lambda folder: save_with(folder, vocabulary={"head_rank": 8}),
    "settings in model.json were changed": lambda folder: edit(folder, sampling={"paths": 17}),
    "another tokenizer": swap_tokenizer,
    "cannot load or download the backbone": lambda folder: save_with(folder, backbone=str(folder / "absent")),
    "there is no model folder": shutil.rmtree,
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_gives_one_line_and_no_output(tiny_checkpoint, walks, tmp_path, capsys, cause):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "model")
    DAMAGE[cause](folder)
    walks[:100].to_csv(tmp_path / "prices.csv", index=False)
    capsys.readouterr()
    output = tmp_path / "out.csv"
    status = main(["forecast", str(tmp_path / "prices.csv"), "--model", str(folder), "--output", str(output)])
    (line,) = capsys.readouterr().err.splitlines()
    assert (status, output.exists()) == (1, False)
    assert cause in line


def test_another_backbone_is_refused_and_a_moved_one_is_taken(
    slow_checkpoint, tiny_recipe, make_backbone, tmp_path
):
    other = make_backbone(vocab_size=384)
    other.get_input_embeddings().weight.mul_(1.05)
    other.save_pretrained(tmp_path / "other")
    with pytest.raises(CheckpointError, match="is not the backbone that tiny was trained on"):
        DualCast.from_pretrained(slow_checkpoint, backbone=tmp_path / "other")
    moved = shutil.copytree(tiny_recipe.parent / "backbone", tmp_path / "moved")
    assert DualCast.from_pretrained(slow_checkpoint, backbone=moved).config.backbone == str(moved)


def test_a_lost_adapter_is_an_error_and_not_a_quieter_model(slow_checkpoint, tmp_path):
    folder = shutil.copytree(slow_checkpoint, tmp_path / "model")
    (folder / "grpo.json").unlink()
    with pytest.raises(CheckpointError, match=r"grpo\.json"):
        DualCast.from_pretrained(folder)


def test_format_1_opens_whole_and_forecasts_as_it_did():
    """The files in format-1/ are never written again."""
    model = DualCast.from_pretrained(
        FORMAT_1 / "model", backbone=FORMAT_1 / "backbone", device="cpu", precision="full"
    )
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    prices = pd.Series(expected["close"], pd.bdate_range(end="2024-07-01", periods=len(expected["close"])))
    news = pd.DataFrame({"timestamp": ["2024-06-28"], "text": ["Acme soars"]})
    (revision,) = model.forecast(prices, 20, news=news, decode="greedy").revisions.values()
    assert revision.rationale == expected["rationale"] + " ..."  # It runs out of tokens.
    np.testing.assert_allclose([revision.fast, revision.raw], [expected["fast"], expected["raw"]], rtol=1e-4)
    assert {stage: asdict(own.blend) for stage, own in model.checkpoint.adapters.items()} == expected[
        "blends"
    ]
    assert model.provenance.validation_end == "2017-09-06"
    assert "## Slow path" in model.checkpoint.card


def test_format_2_opens_whole_and_forecasts_as_it_did():
    """The files in format-2/ are never written again. Its backbone is that of format 1."""
    folder = FORMAT_1.with_name("format-2")
    model = DualCast.from_pretrained(
        folder / "model", backbone=FORMAT_1 / "backbone", device="cpu", precision="full"
    )
    close = json.loads((FORMAT_1 / "expected.json").read_text())["close"]
    prices = pd.Series(close, pd.bdate_range(end="2024-07-01", periods=len(close)))
    news = pd.DataFrame({"timestamp": ["2024-06-28"], "text": ["Acme soars"]})
    (revision,) = model.forecast(prices, 20, news=news, decode="greedy", calendar="24/5").revisions.values()
    expected = json.loads((folder / "expected.json").read_text())
    assert revision.rationale == expected["rationale"]
    np.testing.assert_allclose([revision.fast, revision.raw], [expected["fast"], expected["raw"]], rtol=1e-4)
    assert (model.config.exit_layer, model.config.vocabulary.position) == (1, "patch")
    assert model.config.adapters == ("sft", "grpo")


def test_format_3_opens_whole_and_forecasts_as_it_did():
    """The files in format-3/ are never written again. Its backbone is that of format 1."""
    folder = FORMAT_1.with_name("format-3")
    model = DualCast.from_pretrained(
        folder / "model", backbone=FORMAT_1 / "backbone", device="cpu", precision="full"
    )
    close = json.loads((FORMAT_1 / "expected.json").read_text())["close"]
    prices = pd.Series(close, pd.bdate_range(end="2024-07-01", periods=len(close)), name="s0")
    news = pd.DataFrame({"timestamp": ["2024-07-02T11:00Z"], "text": ["sinks"]})
    forecast = model.forecast(prices, 4, news=news, as_of="open", decode="greedy", calendar="XNYS")
    revision, expected = forecast.revisions["s0"], json.loads((folder / "expected.json").read_text())
    np.testing.assert_allclose([revision.fast, revision.raw, revision.final], expected, rtol=1e-4)
    assert revision.final[0] < 0.995 * revision.fast[0] and model.config.adapters == ("sft", "grpo")


def forecast_of_format_4(**options):
    model = DualCast.from_pretrained(
        FORMAT_1.with_name("format-4") / "model", backbone=FORMAT_1 / "backbone", **options
    )
    close = json.loads((FORMAT_1 / "expected.json").read_text())["close"]
    prices = pd.Series(close, pd.bdate_range(end="2024-07-01", periods=len(close)), name="s0")
    news = pd.DataFrame({"timestamp": ["2024-07-02T11:00Z"], "text": ["sinks"]})
    sampled = model.forecast(prices, 20, quantiles=[0.1, 0.9], calendar="XNYS").quantiles[0]
    revision = model.forecast(
        prices, 20, news=news, as_of="open", decode="greedy", calendar="XNYS"
    ).revisions["s0"]
    return sampled, np.array([revision.fast, revision.raw, revision.final])


def test_format_4_opens_whole_and_forecasts_as_it_did():
    """The files in format-4/ are never written again. Its backbone is that of format 1."""
    sampled, greedy = map(
        np.array, json.loads((FORMAT_1.with_name("format-4") / "expected.json").read_text())
    )
    ours, revised = forecast_of_format_4(device="cpu", precision="full")
    np.testing.assert_allclose(revised, greedy, rtol=1e-4)
    np.testing.assert_allclose(ours[0], sampled[0], rtol=1e-5)
    # Rounding may move one path across a quantile.
    assert (abs(ours - sampled) < 0.01 * np.ptp(sampled, axis=1, keepdims=True)).all()


def test_an_older_patch_model_still_reads_quiet_bars_for_unchanged_closes(tmp_path):
    old = Checkpoint.load(FORMAT_1.with_name("format-3") / "model")
    old.write(tmp_path)
    assert len(old.config.sampling.bars.still) == 16 and Checkpoint.load(tmp_path).config == old.config
    assert Checkpoint.load().config.sampling.bars.still is None


def test_a_hub_id_loads_offline_from_the_cache(tmp_path):
    """The model and its backbone both lie in a Hub cache, and there is no network."""
    for name in ("model", "backbone"):
        repository = tmp_path / f"models--someone--{name}"
        shutil.copytree(FORMAT_1 / name, repository / "snapshots" / ("a" * 40))
        (repository / "refs").mkdir()
        (repository / "refs" / "main").write_text("a" * 40)
    edit(
        tmp_path / "models--someone--model" / "snapshots" / ("a" * 40),
        backbone="someone/backbone",
        revision="a" * 40,
    )
    code = (
        "from dualcast import DualCast, storage; model = DualCast.from_pretrained('someone/model'); "
        "print(*model.forecast([1.0, 2.0] * 20, mode='slow').revisions)"
    )
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    assert subprocess.run(
        [sys.executable, "-c", code], env=offline, capture_output=True, check=True
    ).stdout.strip()


def test_a_saved_and_moved_model_forecasts_the_same(tiny_checkpoint, walks, tmp_path):
    model = DualCast.from_pretrained(tiny_checkpoint)
    model.save_pretrained(tmp_path / "first")
    loaded = DualCast.from_pretrained((tmp_path / "first").rename(tmp_path / "second"))
    assert np.array_equal(loaded.forecast(walks[:100]).paths, model.forecast(walks[:100]).paths)
    assert loaded.fingerprint == model.fingerprint != model.forecaster(seed=1).fingerprint
    assert loaded.checkpoint.card == (tiny_checkpoint / "README.md").read_text()


def test_nothing_is_overwritten_unasked(tiny_checkpoint, tmp_path):
    model = DualCast.from_pretrained(tiny_checkpoint)
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(InputError, match="overwrite=True"):
        model.save_pretrained(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    model.save_pretrained(tmp_path, overwrite=True)
    assert DualCast.from_pretrained(tmp_path).name == "tiny"


def test_a_backbone_given_by_a_relative_path_is_found_from_elsewhere(tiny_checkpoint, tiny_recipe, tmp_path):
    with chdir(tiny_recipe.parent):
        DualCast.from_pretrained(tiny_checkpoint, backbone="backbone").save_pretrained(tmp_path / "copy")
    assert DualCast.from_pretrained(tmp_path / "copy").name == "tiny"


def cuts(table):
    """The table without each of its keys, at any depth."""
    for key, value in table.items():
        yield {other: table[other] for other in table if other != key}
        if isinstance(value, dict):
            yield from (table | {key: inner} for inner in cuts(value))


@pytest.mark.parametrize("version", [1, 2, 3, "today's"])
def test_settings_that_lack_any_key_are_refused(tmp_path, version):
    source = FORMAT_1.with_name(f"format-{3 if isinstance(version, str) else version}") / "model"
    folder = shutil.copytree(source, tmp_path / "model")
    if isinstance(version, str):
        Checkpoint.load(source).write(folder)
    for path in folder.glob("*.json"):
        header = json.loads(path.read_text())
        for config in cuts(header["config"]):
            path.write_text(json.dumps(header | {"config": config}))
            with pytest.raises(CheckpointError, match="damaged"):
                Checkpoint.load(folder)
        path.write_text(json.dumps(header, indent=4, sort_keys=True))
    assert Checkpoint.load(folder).digest() == Checkpoint.load(source).digest()


def test_a_part_saved_before_a_key_was_added_opens(tmp_path):
    tokenizer = Tokenizer.load(FORMAT_1 / "model")
    settings = {key: value for key, value in asdict(tokenizer.config).items() if key != "afe_low"}
    storage.save_part(tmp_path, "tokenizer", settings, tokenizer.state_dict())
    assert Tokenizer.load(tmp_path).config == tokenizer.config


def test_an_interrupted_save_leaves_the_old_model_or_the_new(tmp_path, monkeypatch):
    old = Checkpoint.load(FORMAT_1 / "model")
    new = DualCast.from_pretrained(FORMAT_1.with_name("format-3") / "model", backbone=FORMAT_1 / "backbone")
    names = {(own.digest(), own.card): name for name, own in (("old", old), ("new", new.checkpoint))}
    rename, found = os.replace, []
    for stop in itertools.count():
        folder, calls = shutil.copytree(FORMAT_1 / "model", tmp_path / str(stop)), itertools.count()
        (folder / "notes.txt").write_text("mine")

        def interrupt(*paths, stop=stop, calls=calls):
            if next(calls) == stop:
                raise KeyboardInterrupt
            rename(*paths)

        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(os, "replace", interrupt)
            new.save_pretrained(folder, overwrite=True)
            break
        left = Checkpoint.load(folder)
        found.append(names[left.digest(), left.card])
        new.save_pretrained(folder, overwrite=True)
        assert set(os.listdir(folder)) == {*os.listdir(FORMAT_1 / "model"), "notes.txt"}
    assert set(found) == {"old", "new"}
