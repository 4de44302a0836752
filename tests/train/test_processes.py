"""Two gloo processes on loopback against one, on the same global batches."""

import json
import os
import pickle
import re
import socket
import subprocess
import sys

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from dualcast.cli import main
from dualcast.train.slow import grpo

# The first process keeps the rollouts of every GRPO step.
SCRIPT = """
import json, os, pickle, sys
from dualcast.cli import main
from dualcast.train.slow import grpo, run  # `run` keeps the function as it is, for the card's rewards.

drawn, roll_out = [], grpo.roll_out
grpo.roll_out = lambda *arguments: drawn.append(roll_out(*arguments)) or drawn[-1]
status = max(map(main, json.loads(sys.argv[1])))
if os.environ["RANK"] == "0":
    with open("rollouts.pickle", "wb") as file:
        pickle.dump(drawn, file)
sys.exit(status)
"""


def commands(recipe, data, start, only_grpo):
    """Each starts from saved weights, so that rounding in one stage cannot change a draw in the next."""
    training = ["train", str(recipe), "--data", str(data)]
    every = [
        [*training, "--output", "fast", "--stage", "fast"],
        [*training, "--output", "sft", "--stage", "sft", "--from", str(start)],
        [*training, "--output", "grpo", "--stage", "grpo", "--from", str(start)],
        ["backtest", str(data), "--news", str(data), "--model", str(start), "--output",
         "backtest", "--windows", "9", "--horizons", "16", "--allow-in-sample"],
    ]  # fmt: skip
    return [words for words in every if "grpo" in words or not only_grpo]


@pytest.fixture(scope="module")
def runs(pytestconfig, tmp_path_factory, tiny_recipe, slow_checkpoint, walks, headlines):
    """The folders of one process alone, and of each of two, which also accumulate and checkpoint.

    After GRPO's first step the weights differ in their last bits, which can tip a draw that lies on the edge
    between two tokens. One such token moves the adapter by several percent. So the lone process draws its own
    rollouts, which are compared with the pair's, and then learns from the pair's.
    """
    root, only_grpo = tmp_path_factory.mktemp("processes"), pytestconfig.option.markexpr == "processor"
    data, alone, *pair = (root / name for name in ("data", "alone", "first", "second"))
    for folder in (data, alone, *pair):
        folder.mkdir()
    walks.to_parquet(data / "prices.parquet")
    headlines.to_parquet(data / "news.parquet")
    recipe = tiny_recipe.read_text().replace("steps = 40", "steps = 6").replace("steps = 80", "steps = 6")
    recipe = re.sub(r"(news|report|int8)_windows = \d+", r"\1_windows = 3", recipe)
    (root / "whole.toml").write_text(recipe)
    recipe = recipe.replace("batch = 8,", "batch = 8, micro_batch = 3,").replace(
        "batch = 4,", "batch = 4, micro_batch = 1,"
    )
    (root / "parts.toml").write_text(recipe.replace("[compute]", "[compute]\ngradient_checkpointing = true"))

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "CUDA_VISIBLE_DEVICES": "",
    }
    shared |= {"OMP_NUM_THREADS": "1", "DUALCAST_BACKEND": "torch", "LOCAL_WORLD_SIZE": "2"}
    words = [
        sys.executable,
        "-c",
        SCRIPT,
        json.dumps(commands(root / "parts.toml", data, slow_checkpoint, only_grpo)),
    ]
    children = [
        subprocess.Popen(
            words, cwd=folder, env=os.environ | shared | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
        )
        for rank, folder in enumerate(pair)
    ]
    try:
        assert [child.wait(600) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()
    theirs, own, roll_out = pickle.loads((pair[0] / "rollouts.pickle").read_bytes()), [], grpo.roll_out

    def replay(*arguments):
        own.append(roll_out(*arguments))
        return theirs[len(own) - 1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grpo, "roll_out", replay)
        patch.chdir(alone)
        patch.setenv("DUALCAST_BACKEND", "torch")  # int8 would magnify the last bit of a weight.
        assert not any(map(main, commands(root / "whole.toml", data, slow_checkpoint, only_grpo)))
    (alone / "rollouts.pickle").write_bytes(pickle.dumps(own))
    return alone, *pair


def test_only_the_first_process_writes(runs):
    assert not list(runs[2].iterdir())


def test_the_tokenizer_is_identical(runs):
    alone, together = ((folder / "fast" / "tokenizer.safetensors").read_bytes() for folder in runs[:2])
    assert alone == together


def test_the_fast_path_reaches_the_same_weights(runs):
    """The heads train on states in float16, whose rounding magnifies the embeddings' last bits."""
    alone, together = (load_file(folder / "fast" / "model.safetensors") for folder in runs[:2])
    for name, value in alone.items():
        allowed = 0.02 if name.startswith(("head", "readout")) else 1e-5
        assert (value - together[name]).float().norm() <= allowed * value.float().norm(), name


@pytest.mark.processor
def test_grpo_draws_the_same_rollouts_but_for_a_rare_token_on_an_edge(runs):
    def replies(folder):
        steps = pickle.loads((folder / "rollouts.pickle").read_bytes())
        flat = [written.reply for groups in steps for group in groups for written in group]
        return [(reply.rationale, reply.tokens.tolist()) for reply in flat]

    alone, together = map(replies, runs[:2])
    assert len(set(map(str, alone))) >= 48
    assert sum(own != other for own, other in zip(alone, together, strict=True)) <= 2


@pytest.mark.parametrize("stage", ["sft", pytest.param("grpo", marks=pytest.mark.processor)])
def test_an_adapter_reaches_the_same_weights(runs, slow_checkpoint, stage):
    def flat(path):
        return torch.cat([value.float().flatten() for _, value in sorted(load_file(path).items())])

    alone, together = (flat(folder / stage / f"{stage}.safetensors") for folder in runs[:2])
    assert (alone - together).norm() < 0.01 * (alone - flat(slow_checkpoint / "sft.safetensors")).norm()


def test_a_backtest_gives_the_same_forecasts(runs):
    alone, together = (folder / "backtest" for folder in runs[:2])
    pd.testing.assert_frame_equal(
        *(pd.read_parquet(f / "forecasts.parquet") for f in (alone, together)), rtol=1e-4
    )
    first, second = (json.loads((f / "scores.json").read_text())["news"]["tiny"] for f in (alone, together))
    assert first["windows_revised"] == second["windows_revised"] > 0
    assert first["horizons"]["16"]["variants"]["slow"] == pytest.approx(
        second["horizons"]["16"]["variants"]["slow"], 1e-4
    )
