"""Every runner against transformers, on histories of unequal length with several continuations each."""

import os
from importlib.util import find_spec

import pytest
import torch

from dualcast.config import ModelConfig
from dualcast.decode.runners import (
    Int8Runner,
    LayerRunner,
    TransformersRunner,
    TritonRunner,
    make_runner,
)
from dualcast.errors import BackendError, CheckpointError
from dualcast.model.backbone import without_text_head
from dualcast.model.weights import Frozen
from dualcast.ops import backends

TRITON_DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="triton is not installed")
# (prefix start, prefix length, own start): the first history has two continuations.
BRANCHES = [(0, 19, 32), (0, 19, 48), (64, 5, 80)]
CELLS, NEW = 96, 3


def shared_weights(backbone, positions):
    return Frozen.of(backbone).weights(None, positions)


def rows_of(prefix_start, prefix_length, own_start, positions):
    return torch.tensor([[prefix_start, prefix_length, own_start, i] for i in positions], dtype=torch.int32)


def decode(runner, cells, branches=BRANCHES):
    """Read the histories, then feed each branch two tokens and one more. Returns [branch, NEW, width]."""
    runner.reserve(CELLS)
    histories = dict.fromkeys(branch[:2] for branch in branches)
    calls = [torch.cat([rows_of(0, 0, start, range(length)) for start, length in histories])]
    calls += [torch.cat([rows_of(*branch, steps) for branch in branches]) for steps in ([0, 1], [2])]
    passes = zip([runner.read, runner, runner], calls, strict=True)
    states = [run(cells[rows[:, 2] + rows[:, 3]], rows.to(cells.device)) for run, rows in passes]
    return torch.cat([part.unflatten(0, (len(branches), -1)) for part in states[1:]], 1).float().cpu()


def expected_logits(model, cells):
    sequences = [torch.cat([cells[start : start + n], cells[own : own + NEW]]) for start, n, own in BRANCHES]
    return torch.stack([model(inputs_embeds=x[None]).logits[0, -NEW:] for x in sequences])


def error(logits, expected):
    return ((logits - expected).norm() / expected.norm()).item()


@pytest.fixture
def cells():
    return torch.randn(CELLS, 64, generator=torch.Generator().manual_seed(1))


@pytest.fixture(params=backends.native().supported_isas())
def isa(request):
    native = backends.native()
    before = native.isa()
    native.set_isa(request.param)
    yield
    native.set_isa(before)


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=needs_triton)])
def test_logits_match_transformers(make_backbone, cells, architecture, backend):
    model = make_backbone(architecture, head_dim=24, num_hidden_layers=1 + (backend == "torch"))
    expected, head = expected_logits(model, cells), model.lm_head.weight.clone()
    device = TRITON_DEVICE if backend == "triton" else "cpu"
    weights = shared_weights(model.model.to(device), 32)
    runner = TritonRunner(weights, capturable=False) if backend == "triton" else LayerRunner(weights)
    assert error(decode(runner, cells.to(device)) @ head.T, expected) < 1e-5


@pytest.mark.skipif(TRITON_DEVICE == "cpu", reason="needs CUDA")
def test_bfloat16_is_close_and_the_same_each_time(make_backbone, cells):
    model = make_backbone().bfloat16().float()
    expected, head = expected_logits(model, cells), model.lm_head.weight.clone()
    runner = TritonRunner(shared_weights(model.model.to("cuda", torch.bfloat16), 32), capturable=False)
    together = decode(runner, cells.cuda())
    assert error(together @ head.T, expected) < 0.03
    assert torch.equal(decode(runner, cells.cuda()), together)
    assert error(decode(runner, cells.cuda(), BRANCHES[2:]), together[2:]) < 0.03


@pytest.mark.parametrize(("architecture", "heads"), [("llama", (6, 2)), ("qwen3", (4, 2)), ("llama", (1, 1))])
def test_int8_logits_are_close_and_do_not_depend_on_the_batch(make_backbone, cells, isa, architecture, heads):
    sizes = {"num_attention_heads": heads[0], "num_key_value_heads": heads[1], "hidden_size": 192}
    model, cells = make_backbone(architecture, initializer_range=0.05, **sizes), cells.repeat(1, 3)
    runner = Int8Runner(Frozen.of(model.model), None, 32)
    together = decode(runner, cells)
    assert error(model.lm_head(together), expected_logits(model, cells)) < 0.03
    for index, branch in enumerate(BRANCHES):
        assert torch.equal(decode(runner, cells, [branch])[0], together[index])


def test_int8_reads_a_long_history_in_pieces_whatever_the_thread_count(make_backbone):
    model, embeddings, before = make_backbone(), torch.randn(333, 64), torch.get_num_threads()
    runner, results = Int8Runner(Frozen.of(model.model), None, 333), []
    runner.reserve(336)
    for threads in (1, 3, before):
        torch.set_num_threads(threads)
        results.append(runner(embeddings, rows_of(0, 0, 0, range(333))))
    assert torch.equal(results[0], results[1])
    assert error(results[0], model.model(inputs_embeds=embeddings[None]).last_hidden_state[0]) < 0.05


@pytest.mark.parametrize("row", [(0, 0, 96, 0), (0, 0, 3, 0), (0, 97, 0, 0), (0, -1, 0, 0), (0, 20, 32, 12)])
def test_int8_refuses_rows_outside_its_buffers(make_backbone, row):
    runner = Int8Runner(Frozen.of(make_backbone().model), None, 32)
    runner.reserve(CELLS)
    with pytest.raises(ValueError, match="do not fit"):
        runner(torch.zeros(1, 64), torch.tensor([row], dtype=torch.int32))


@pytest.mark.parametrize(("architecture", "changes"), [("gpt2", {}), ("llama", {"attention_bias": True})])
def test_other_backbones_decode_through_transformers(make_backbone, cells, architecture, changes):
    model = make_backbone(architecture, **changes)
    runner = make_runner(Frozen.of(model.base_model), None, 32, int8=False)
    assert isinstance(runner, TransformersRunner)
    assert error(model.lm_head(decode(runner, cells)), expected_logits(model, cells)) < 1e-5
    with pytest.raises(BackendError, match="int8 needs"):
        make_runner(Frozen.of(model.base_model), None, 32, int8=True)


def test_fused_weights_are_shared_with_the_loaded_model(make_backbone, cells):
    model = make_backbone()
    before = expected_logits(model, cells)
    first, second = (shared_weights(model.model, 32).layers[1] for _ in range(2))
    up = model.model.layers[1].mlp.up_proj.weight
    assert first.gate_up[len(up) :].data_ptr() == second.gate_up[len(up) :].data_ptr() == up.data_ptr()
    torch.testing.assert_close(expected_logits(model, cells), before)


@needs_triton
def test_triton_reads_many_rows_by_the_library_and_finishes_only_the_wanted(make_backbone):
    model, embeddings = make_backbone(num_attention_heads=2, num_key_value_heads=1), torch.randn(33, 64)
    expected = model.model(inputs_embeds=embeddings[None]).last_hidden_state[0, [7, 32]]
    runner = TritonRunner(shared_weights(model.model.to(TRITON_DEVICE), 48), capturable=False)
    runner.reserve(48)
    given = embeddings, rows_of(0, 0, 0, range(33)), torch.tensor([7, 32])
    assert error(runner.read(*(own.to(TRITON_DEVICE) for own in given)).cpu(), expected) < 1e-5


ROTATIONS = {
    "plain": {"rope_type": "default", "rope_theta": 500.0},
    "linear": {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0},
    "llama3": {
        "rope_type": "llama3",
        "rope_theta": 500.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}


@pytest.mark.parametrize(
    ("architecture", "rotation", "tied"),
    [("qwen3", "plain", False), ("llama", "linear", True), ("llama", "llama3", False)],
)
def test_weights_read_from_shards_are_those_of_transformers(
    make_backbone, cells, tmp_path, architecture, rotation, tied
):
    model = make_backbone(architecture, rope_parameters=ROTATIONS[rotation], tie_word_embeddings=tied)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    backbone = Frozen.open(ModelConfig(str(tmp_path)), torch.device("cpu"), torch.float32)
    assert backbone.model is None
    states = decode(make_runner(backbone, None, 32, int8=False), cells)
    assert error(states @ backbone.text_head[0].T, expected_logits(model, cells)) < 1e-5


def test_a_backbones_advice_on_writing_is_read_from_its_files_or_its_model(make_backbone, tmp_path):
    model, config = make_backbone(), ModelConfig(str(tmp_path))
    model.generation_config.update(do_sample=True, top_k=20)
    model.save_pretrained(tmp_path)
    for backbone in (Frozen.open(config, torch.device("cpu"), None), Frozen.of(without_text_head(model))):
        assert backbone.generation["do_sample"] and backbone.generation["top_k"] == 20
    (tmp_path / "generation_config.json").unlink()
    assert Frozen.open(config, torch.device("cpu"), None).generation == {}


@pytest.mark.parametrize(("architecture", "int8"), [("qwen3", False), ("qwen3", True), ("gpt2", False)])
def test_an_exit_layer_gives_the_states_of_a_shallower_model(make_backbone, cells, architecture, int8):
    deep, shallow = (make_backbone(architecture, num_hidden_layers=depth) for depth in (3, 2))
    shallow.load_state_dict(deep.state_dict(), strict=False)
    states = decode(make_runner(Frozen.of(deep.base_model), 2, 32, int8), cells)
    assert error(shallow.lm_head(states), expected_logits(shallow, cells)) < (0.05 if int8 else 1e-5)
    with pytest.raises(CheckpointError, match="only 3 layers"):
        make_runner(Frozen.of(deep.base_model), 4, 32, int8)


@pytest.mark.parametrize("depth", [1, 2])
def test_unwanted_rows_still_leave_their_keys_and_values(make_backbone, isa, depth):
    runner, embeddings = (
        make_runner(Frozen.of(make_backbone().model), depth, 200, int8=True),
        torch.randn(200, 64),
    )
    results = []
    for wanted in (None, torch.tensor([3, 150, 198])):
        runner = runner.adapted(None)
        runner.reserve(208)
        first = runner(embeddings[:199], rows_of(0, 0, 0, range(199)), wanted)
        results.append((first, runner(embeddings[199:], rows_of(0, 0, 0, [199]))))
    assert torch.equal(results[0][0][wanted], results[1][0])
    assert torch.equal(results[0][1], results[1][1])
