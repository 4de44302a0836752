"""Both paths on a GPU or its stand-in: the CPU's answers, within budgets of launches, waits and captures."""

import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from dualcast import DualCast
from dualcast.data import Windows
from dualcast.decode import branches, graphs
from dualcast.evaluate.prompted import Prompted
from dualcast.forecaster import History
from dualcast.model.backbone import load_backbone
from dualcast.model.checkpoint import Checkpoint
from dualcast.model.weights import Frozen
from dualcast.ops import capture
from tests.gpu.real import DEVICES, LAST

LEVELS = [0.05, 0.5, 0.9]
SAVED = Path(__file__).parents[1] / "model"


@pytest.fixture(scope="module")
def folders(slow_checkpoint, patch_checkpoint, one_pass_checkpoint):
    return {"token": slow_checkpoint, "patch": patch_checkpoint, "one pass": one_pass_checkpoint}


def load(folder, device):
    """In float32, so that it can be held to the CPU."""
    saved = Checkpoint.load(folder)
    return DualCast(saved, Frozen.open(saved.config, torch.device(device), torch.float32))


def histories(*lengths):
    closes = (np.exp(np.random.default_rng(length).normal(0, 0.02, length).cumsum()) for length in lengths)
    return [History(str(at), close, pd.RangeIndex(len(close))) for at, close in enumerate(closes)]


def compare(machine, models, lengths, horizon=32, **settings):
    """The counts of one forecast, which must be the CPU's."""
    with machine.counting() as counts:
        ours, expected = (
            m.forecaster(**settings).predict(histories(*lengths), horizon, LEVELS) for m in models
        )
    np.testing.assert_allclose(ours, expected, rtol=1e-4)
    return counts


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("position", ["token", "patch"])
def test_the_fast_path_is_captured_once_for_like_requests(folders, machine, position, device):
    models = load(folders[position], device), load(folders[position], "cpu")
    assert compare(machine, models, (70, 70, 40, 20))["captures"] <= 4
    counts = compare(machine, models, (80, 66, 90), horizon=20, seed=3)
    assert counts["captures"] == 0
    if position == "patch":  # Two uploads and a download, around two graphs.
        assert (counts["launches"], counts["replays"], counts["waits"]) == (3, 2, 1)
    else:
        passes = counts["replays"] - 2
        assert counts["launches"] <= 2 * passes and counts["waits"] < passes <= 9
    assert compare(machine, models, (20, 40, 20))["captures"] == 1  # Shorter prompts need only be read.

    compare(machine, models, [70], decode="greedy")
    counts = compare(machine, models, [75], decode="greedy")
    assert (counts["captures"], counts["launches"], counts["waits"]) == (0, 2, 1)


@pytest.mark.parametrize("device", DEVICES)
def test_one_pass_is_two_graphs_and_gives_the_cpus_forecast(folders, machine, device):
    """A draw on the very edge of a token may fall to its other side, which moves a quantile by one path."""
    models = load(folders["one pass"], device), load(folders["one pass"], "cpu")
    for lengths in (70, 70, 40, 20), (80, 66, 90):
        with machine.counting() as counts:
            ours, expected = (m.forecaster().predict(histories(*lengths), 20, LEVELS) for m in models)
        np.testing.assert_allclose(ours, expected, rtol=2e-3)
        assert np.median(abs(ours / expected - 1)) < 1e-5
    assert [counts[name] for name in ("captures", "launches", "replays", "waits")] == [0, 3, 2, 1]


def test_a_large_batch_is_read_in_pieces_and_decodes_a_token_a_pass_without_waiting(
    folders, machine, monkeypatch
):
    monkeypatch.setattr(branches, "_READ_AT_ONCE", 8)
    models = load(folders["token"], LAST), load(folders["token"], "cpu")
    assert models[0].runtime.batch(64) > 16
    models[0].runtime.runner.most_speculating = 4
    assert compare(machine, models, (70, 30, 50))["waits"] == 1


@pytest.mark.parametrize("position", ["token", "patch"])
def test_a_sample_holds_the_cpus_arrays(folders, machine, position):
    samplers = [load(folders[position], device).runtime for device in (LAST, "cpu")]
    for lengths in ((70, 40, 20), (41, 21, 71)):  # The second is replayed.
        ours, expected = (
            s.sample(s.read(Windows.of(histories(*lengths)), 32), 20, np.array(LEVELS), 0, 100, shares=True)
            for s in samplers
        )
        assert (
            ours.paths.tokens.dtype == np.uint16
            and np.mean(ours.paths.tokens != expected.paths.tokens) < 0.002
        )
        np.testing.assert_allclose(ours.quantiles, expected.quantiles, atol=2e-3, strict=True)
        np.testing.assert_allclose(ours.rise, expected.rise, atol=0.011, strict=True)
        for own, other in zip(ours.shares(), expected.shares(), strict=True):
            np.testing.assert_allclose(own, other, atol=1e-3, strict=True)


def test_every_positions_state_is_read_in_graphs_and_is_the_callers_own(folders, machine, monkeypatch):
    monkeypatch.setattr(branches, "_READ_AT_ONCE", 16)
    ours, plain = (load(folders["token"], device).runtime.runner for device in (LAST, "cpu"))
    results = []
    for lengths in ([9, 20], [3, 12, 12]):
        embeddings = torch.randn(sum(lengths), 64)
        placed = embeddings.to(LAST)
        with machine.counting() as counts:
            states = branches.Branches(ours, placed, lengths, 0, 0, every=True).states
        results.append((states, branches.Branches(plain, embeddings, lengths, 0, 0, every=True).states))
    assert (counts["replays"], counts["captures"], counts["waits"]) == (2, 0, 0)
    for states, expected in results:
        torch.testing.assert_close(states.cpu(), expected, atol=1e-4, rtol=1e-4)


def test_a_cache_that_is_outgrown_or_crowded_with_graphs_starts_again(folders, machine, monkeypatch):
    machine.memory = 16 * 200 * 1024  # A cache of 200 cells: two series need more.
    models = load(folders["patch"], LAST), load(folders["patch"], "cpu")
    assert [compare(machine, models, own)["captures"] for own in ([70], [75], [70, 70, 70], [70])] == [
        2,
        0,
        2,
        2,
    ]
    monkeypatch.setattr(graphs, "_MOST_GRAPHS", 1)
    assert compare(machine, models, [70])["captures"] == 2


def test_sizes_are_few_and_waste_little():
    sizes = np.array([graphs.Graphs(None).size(count, graphs.CHEAP_TOKENS) for count in range(1, 2049)])
    waste = sizes / np.arange(1, 2049)
    assert waste.min() == 1 and waste[256:].max() < 1.25 and waste[1024:].max() < 1.125
    assert len(set(sizes)) <= 30


def test_two_threads_capture_at_once(folders, machine, monkeypatch):
    expected = load(folders["patch"], "cpu").predict(histories(70), 16, LEVELS)
    models, together = [load(folders["patch"], device) for device in ("cuda:0", LAST)], threading.Barrier(2)
    fill = graphs._Parcel.fill

    def linger(*own):
        """Inside a capture, so that the other thread arrives meanwhile."""
        time.sleep(0.1 * torch.cuda.is_current_stream_capturing())
        fill(*own)

    monkeypatch.setattr(graphs._Parcel, "fill", linger)

    def forecast(model):
        with machine.modes():
            together.wait()
            return [model.predict(histories(70), 16, LEVELS) for _ in range(2)][-1]

    with ThreadPoolExecutor(2) as pool:
        for quantiles in pool.map(forecast, models):
            np.testing.assert_allclose(quantiles, expected, rtol=1e-4)


def test_a_dropped_graph_is_freed_only_while_no_other_thread_can_capture(machine):
    total, locked = torch.zeros(1, device="cuda:0"), []
    graphs = [capture.Graph(total.device, lambda: total.add_(1)) for _ in range(2)]
    weakref.finalize(
        capture._site(total.device).graphs[-1][0], lambda: locked.append(capture._CAPTURING.lock.locked())
    )
    graphs.pop()
    capture.Graph(total.device, lambda: total.add_(2)).replay()
    graphs[0].replay()
    assert locked == [True] and total.item() == 3


@pytest.mark.parametrize("position", ["token", "patch"])
def test_a_gpu_without_bfloat16_or_triton_forecasts_batches_in_float32(folders, machine, position):
    machine.capability = (7, 5)
    model = DualCast.from_pretrained(folders[position], device=LAST)
    runner = model.runtime.runner
    assert (
        model.backbone.text_head[0].dtype == torch.float32
        and runner.name == "torch"
        and runner.series_at_once > 1
    )
    compare(machine, (model, load(folders[position], "cpu")), (70, 30))


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_backbone_decodes_in_batches(folders, request, bits):
    """The stand-in runs bitsandbytes' CPU kernels, so the backbone is quantised first and then moved."""
    pytest.importorskip("bitsandbytes")
    saved = Checkpoint.load(folders["token"])
    body = load_backbone(replace(saved.config, bits=bits), torch.device("cpu"), torch.float32)
    expected = DualCast(saved, Frozen.of(body)).predict(histories(70, 30), 16, LEVELS)
    machine = request.getfixturevalue("machine")
    model = DualCast(saved, Frozen.of(machine.adopt(body, torch.device(LAST).index)))
    assert model.runtime.batch(16) > 16 and model.slow.series_at_once > 1
    with machine.counting() as counts:
        np.testing.assert_allclose(model.predict(histories(70, 30), 16, LEVELS), expected, rtol=0.02)
    assert (counts["captures"] > 0) == (bits == 4)


def same_replies(ours, expected):
    for own, other in zip(ours, expected, strict=True):
        assert own.reply[:2] == other.reply[:2] and np.array_equal(own.reply.tokens, other.reply.tokens)
        for name in ("text_nats", "forecast_nats", "regimes"):
            np.testing.assert_allclose(getattr(own, name), getattr(other, name), atol=1e-3)


@pytest.mark.parametrize(("tilt", "device"), [(False, LAST), (True, "cuda:0")])
def test_rollouts_are_captured_once_and_wait_once_in_eight_words(
    tiny_checkpoint, machine, make_writer, tilt, device
):
    (writer, scorer, questions), (plain, reference, _) = (
        make_writer(runner, tilt, place, 24) for runner, place in (("triton", device), ("torch", "cpu"))
    )
    questions = [*questions, questions[0]._replace(prompt=[7, 8, 9])]
    for step in range(2):
        uniforms = torch.rand(3, 3, 40, generator=torch.Generator().manual_seed(step))
        for own, adapter in ((writer, scorer.adapter), (plain, reference.adapter)):
            for parameter in adapter.parameters():
                parameter.data.mul_(-0.7)
            own.refresh(adapter)
        with machine.counting() as counts:
            written = writer.write(questions, uniforms)
        same_replies(written, plain.write(questions, uniforms))
        assert counts["captures"] == (0 if step else 5)
        questions = [own._replace(prompt=own.prompt[1:]) for own in questions[::-1]]
    assert {own.reply.closed for own in written} == {True, False}
    assert counts["waits"] <= 24 / 8 + 1 and counts["launches"] <= 7 and counts["replays"] == 24 + 4


def test_groups_that_would_outgrow_the_cache_are_written_in_parts(tiny_checkpoint, machine, make_writer):
    machine.memory = 16 * 200 * 2048
    (writer, _, questions), (plain, *_) = make_writer("triton", True, LAST), make_writer("torch", True)
    uniforms = torch.rand(2, 2, 24)
    same_replies(writer.write(questions, uniforms), plain.write(questions, uniforms))
    assert writer.runner._cache.shape[3] == writer.runner.cells == 200


def test_revisions_and_the_prompted_baseline_are_the_cpus(folders, walks, headlines, machine):
    models, prices = (
        [load(folders["token"], own) for own in (LAST, "cpu")],
        walks[walks["item_id"] < "walk03"],
    )
    ours, expected = (model.forecast(prices, 8, news=headlines, mode="slow") for model in models)
    for own, other in zip(ours.revisions.values(), expected.revisions.values(), strict=True):
        assert own.rationale == other.rationale
        np.testing.assert_allclose(own.raw, other.raw, rtol=1e-4)
    np.testing.assert_array_equal(
        *(Prompted(model).predict(histories(5, 7, 4), 3, [0.5]) for model in models)
    )


def test_the_reader_moves_a_forecast_as_on_the_cpu(machine, walks):
    """The model reads "sinks" as bad news. A GPU runs it in bfloat16."""
    prices = walks.pivot(index="timestamp", columns="item_id", values="close").iloc[-40:, :2]
    prices.index, when = pd.bdate_range(end="2024-05-01", periods=40), "2024-05-02T11:00Z"
    models = [
        DualCast.from_pretrained(
            SAVED / "format-3" / "model",
            backbone=SAVED / "format-1" / "backbone",
            device=own,
            precision="full",
        )
        for own in (LAST, "cpu")
    ]
    for texts in (["sinks", "soars"], ["it sinks", "it soars"]):  # The second is replayed.
        news = pd.DataFrame({"item_id": ["walk00", "walk01"], "timestamp": when, "text": texts})
        ours, expected = (
            np.array([own.raw / own.fast - 1 for own in forecast.revisions.values()])
            for forecast in (
                model.forecast(prices, 4, news=news, as_of="open", calendar="XNYS", mode="slow")
                for model in models
            )
        )
        assert np.abs(expected).max() > 1e-3
        np.testing.assert_allclose(ours, expected, atol=0.05 * np.abs(expected).max())
