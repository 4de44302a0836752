"""The reader on NumPy, against the network that trains it and against the backbone in full precision."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from dualcast.model.reader import CASES, CONTEXT, Reader
from dualcast.model.weights import Frozen
from dualcast.news.states import Prompt, PromptStates
from dualcast.train.slow.network import ReaderNetwork


@pytest.fixture
def reader():
    random, blank = np.random.default_rng(0), ReaderNetwork(12, 5).saved().arrays()
    return Reader({name: random.normal(size=own.shape).astype(np.float16) for name, own in blank.items()})


@pytest.mark.parametrize("case", range(len(CASES)))
def test_a_reader_gives_the_signals_of_its_network_and_of_torchs_own_layers(reader, case):
    network, states, context = ReaderNetwork.of(reader), torch.randn(3, 12).half(), torch.randn(3, CONTEXT)
    alone, shares = reader(states.numpy(), context.numpy(), case)
    with torch.no_grad():
        trained = network(states, context, torch.tensor([1, 1, 1]), torch.tensor([0, case]))
        inputs = (states - network.mean) * network.whitening / 12**0.5
        hidden = F.pad(F.gelu(inputs @ network.topics.T + network.context(context)), (0, 1), value=1.0)
        reach, scale, interest = (hidden @ (network.outputs[0] + network.outputs[1 + case] / 2).T).split(3, 1)
        expected = torch.stack([6 * reach.sigmoid() * (inputs[:, 6:] @ network.direction.T), scale], -1)
    close = {"rtol": 1e-4, "atol": 1e-5}
    np.testing.assert_allclose(alone, expected, **close)
    np.testing.assert_allclose(shares, interest[:, 0].clamp(-20, 20).softmax(0), **close)
    np.testing.assert_allclose(np.tensordot(shares, alone, 1), trained.signals[1], **close)


def test_a_reader_keeps_its_saved_arrays_and_refuses_others(reader):
    arrays, again = reader.arrays(), ReaderNetwork.of(reader).saved().arrays()
    assert arrays.keys() == again.keys() and all(np.array_equal(arrays[name], again[name]) for name in arrays)
    with pytest.raises(ValueError, match="shapes"):
        Reader(arrays | {"gate": arrays["gate"][1:]})


def test_int8_states_are_near_torchs_and_the_same_in_any_batch(make_backbone):
    backbone, random = Frozen.of(make_backbone(initializer_range=0.05).model), np.random.default_rng(0)
    neutral = Prompt((5, 6, 7, 8), slice(1, 3), False)
    prompts = [
        Prompt(tuple(random.integers(96, size=size).tolist()), slice(1, size - 1), False, neutral)
        for size in random.integers(3, 40, 20).tolist()
    ]
    together, full = (PromptStates(backbone, 2, 40, int8)(prompts).astype(float) for int8 in (True, False))
    assert np.linalg.norm(together - full) < 0.03 * np.linalg.norm(full)
    alone = PromptStates(backbone, 2, 40, int8=True)
    assert np.array_equal(np.concatenate([alone([prompt]) for prompt in prompts[::-1]])[::-1], together)


def test_reading_imports_no_torch(make_backbone, tmp_path):
    make_backbone().bfloat16().save_pretrained(tmp_path)
    code = f"""
import sys
import numpy as np
from dualcast.config import ModelConfig
from dualcast.model.reader import CONTEXT, Reader, shapes_of
from dualcast.model.weights import Frozen
from dualcast.news.reader import Prompt, PromptStates

backbone = Frozen.open(ModelConfig({str(tmp_path)!r}))
states = PromptStates(backbone, 1, 8, True)([Prompt((1, 2), slice(1), False)])
reader = Reader({{name: np.zeros(shape) for name, shape in shapes_of(128, 4).items()}})
print(*reader(states, np.zeros((1, CONTEXT)), 0)[1], "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["1.0", "False"]
