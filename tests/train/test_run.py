"""`dualcast train`, on a tiny random Qwen3."""

import re

import numpy as np
import pytest

from dualcast import DualCast
from dualcast.cli import main
from dualcast.errors import InputError
from dualcast.train.fast import stages
from dualcast.train.recipe import BUILT_IN, load_recipe


@pytest.fixture
def train(tiny_recipe, walks, tmp_path):
    walks.to_parquet(tmp_path / "walks.parquet")
    data = ["--data", str(tmp_path / "walks.parquet"), "--output", str(tmp_path / "model")]
    return lambda *options: main(["train", str(tiny_recipe), *data, *options])


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_the_model_learns_volatility_and_its_card_says_so(tiny_checkpoint):
    card = (tiny_checkpoint / "README.md").read_text()
    ours, unigram = map(float, re.search(r"\| `walks` \| 16 \| (\S+) \(\S+, (\S+)\)", card).groups())
    assert ours < unigram - 0.3
    files = [
        "README.md",
        "logs",
        "model.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer.safetensors",
    ]
    assert sorted(path.name for path in tiny_checkpoint.iterdir()) == files
    assert DualCast.from_pretrained(tiny_checkpoint).provenance.validation_end == "2017-09-06"


def test_stages_in_turn_give_the_same_model_and_never_overwrite_it(train, tiny_checkpoint, tmp_path, capsys):
    assert train("--stage", "tokenizer") == 0
    assert not (tmp_path / "model" / "model.json").exists()
    assert train() == train("--resume", "--exclude", "walk01") == 1
    assert re.search("(?s)go on with --resume.*other data", capsys.readouterr().err)
    assert train("--stage", "fast") == 0
    assert train() == train("--resume", "--exclude", "walk01") == 1
    assert train("--resume") == 0
    assert weights(tmp_path / "model") == weights(tiny_checkpoint)


@pytest.mark.parametrize("stop", [25, 100])
def test_a_run_stopped_by_nan_resumes_to_the_same_weights(
    train, tiny_checkpoint, tmp_path, monkeypatch, capsys, stop
):
    factors, loss = iter([*[1.0] * stop, np.nan]), stages.weighted_loss
    with monkeypatch.context() as patch:
        patch.setattr(stages, "weighted_loss", lambda *arguments: loss(*arguments) * next(factors))
        assert train() == 1
    assert f"not finite at step {stop + 1 - 40 * (stop > 40)}" in capsys.readouterr().err
    assert train("--resume") == 0
    assert weights(tmp_path / "model") == weights(tiny_checkpoint)


def test_a_start_that_failed_does_not_block_the_folder(train, tmp_path):
    assert train("--backbone", str(tmp_path / "missing")) == 1
    assert train("--stage", "tokenizer") == 0


def test_a_folder_with_other_files_is_left_alone(train, tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "README.md").write_text("mine")
    assert train("--resume") == 1
    assert [path.read_text() for path in (tmp_path / "model").iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("head_rank", "head_rnak", "unknown key model.vocabulary.head_rnak"),
        ("batch = 32", "batch = 0", "fast.embeddings.batch must be greater than or equal to 1, not 0"),
        ("batch = 32", "batch = '8'", "fast.embeddings.batch must be a valid integer, not '8'"),
        ("head_rank = 32", "head_rank = -1", "model.vocabulary.head_rank must be greater than or equal to 0"),
        ("int8_windows = 1000", "seed = -1", "seed must be"),
        ("embedding_scale = 2.0", "embedding_scale = nan", "embedding_scale must be"),
        ("centred = true", "simulated_volatility = [0.0, 0.03]", "simulated_volatility"),
        ("backbone =", "# backbone =", "backbone"),
        ("[fast]", "[fast", "line"),
    ],
)
def test_a_wrong_recipe_names_the_key(tmp_path, old, new, cause):
    (tmp_path / "mine.toml").write_text((BUILT_IN / "mini.toml").read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        load_recipe(str(tmp_path / "mine.toml"))
