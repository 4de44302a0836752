"""Saved models: they travel, and damage gives one clear line."""

import json
import shutil

import numpy as np
import pytest

from dualcast import DualCast
from dualcast.cli import main
from dualcast.errors import CheckpointError, InputError
from dualcast.tokenizer import Tokenizer


def edit(folder, **changes):
    header = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(header | {"config": header["config"] | changes}))


def flip_a_byte(folder):
    data = bytearray((folder / "model.safetensors").read_bytes())
    data[-9] ^= 1
    (folder / "model.safetensors").write_bytes(data)


def swap_tokenizer(folder):
    config = Tokenizer.load(folder).config
    Tokenizer.fit(np.random.default_rng(0).normal(0, 0.01, (500, 16)), config).save(folder)


DAMAGE = {
    "checksum": flip_a_byte,
    "model.json is not valid": lambda folder: (folder / "model.json").write_text("{"),
    "tokenizer.safetensors": lambda folder: (folder / "tokenizer.safetensors").unlink(),
    "unknown key colour": lambda folder: edit(folder, colour="red"),
    "do not fit its settings": lambda folder: edit(folder, vocabulary={"head_rank": 8}),
    "another tokenizer": swap_tokenizer,
    "cannot load or download the backbone": lambda folder: edit(folder, backbone=str(folder / "absent")),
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


def test_a_backbone_of_another_width_is_named(tiny_checkpoint, make_backbone, tmp_path):
    folder = shutil.copytree(tiny_checkpoint, tmp_path / "model")
    make_backbone(hidden_size=128).save_pretrained(tmp_path / "wide")
    edit(folder, backbone=str(tmp_path / "wide"))
    with pytest.raises(CheckpointError, match="has width 128"):
        DualCast.from_pretrained(folder)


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
