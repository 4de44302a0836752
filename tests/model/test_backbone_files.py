"""A backbone's weights in NumPy, against torch's arithmetic on the same files."""

import hashlib
import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from dualcast.config import ModelConfig
from dualcast.errors import CheckpointError
from dualcast.model.backbone_files import array_of, mark_of
from dualcast.model.weights import Frozen
from dualcast.ops import backends
from dualcast.ops.decoder_int8 import PANEL, pack

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
COMMIT = "1" * 40


def flat(layers):
    return [part for field in layers for part in (field if isinstance(field, tuple) else [field])]


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_mark_rounds_to_bfloat16_as_torch_does(dtype):
    table = torch.randn(200, 64).to(dtype)
    table[0, :2] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])  # Ties.
    expected = hashlib.sha256(table[::3].bfloat16().float().numpy().tobytes()).hexdigest()[:16]
    assert mark_of(table) == mark_of(array_of(table)) == expected


@pytest.mark.parametrize("dtype", DTYPES)
def test_packing_rounds_the_rotated_weights_alike_on_every_instruction_set(dtype):
    from scipy.linalg import hadamard

    weight, native = torch.randn(70, 128).to(dtype), backends.native()
    weight[5] = 0
    before, results = native.isa(), []
    for isa in [*native.supported_isas(), before]:
        native.set_isa(isa)
        results.append(pack([[array_of(weight[:50]), array_of(weight[50:])]]))
    assert all(map(np.array_equal, flat(results[:-1]), flat(results[1:])))
    panels, scales, sums = (part[0] for part in results[0])
    rounded = panels.transpose(0, 2, 1, 3).reshape(2 * PANEL, 128)
    rotated = (weight.double().numpy().reshape(-1, 64) @ hadamard(64) / 64).reshape(70, 128)
    assert np.all(np.abs(rounded[:70] * scales[:70, None] - rotated) <= 0.5001 * scales[:70, None])
    assert np.abs(rounded).max(1).tolist() == [127] * 5 + [0] + [127] * 64 + [0] * 26
    assert np.array_equal(sums, rounded.sum(1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_files_and_a_loaded_model_give_the_same_layers(make_backbone, tmp_path, architecture, dtype):
    model = make_backbone(architecture).to(dtype)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    saved, loaded = Frozen.open(ModelConfig(str(tmp_path))), Frozen.of(model.model)
    assert saved.model is None and saved.width == loaded.width == 64
    assert all(map(np.array_equal, *(flat(own.int8_layers(None, 9)) for own in (saved, loaded))))
    ids = np.array([3, 0, 3])
    expected = model.model.embed_tokens.weight[ids].float().detach().numpy()
    assert all(np.array_equal(own.embeddings(ids), expected) for own in (saved, loaded))


@pytest.mark.parametrize("shard", ["200KB", "1GB"])
def test_a_cached_backbone_opens_without_torch_or_the_hubs_client(make_backbone, tmp_path, shard):
    folder = tmp_path / "models--someone--tiny" / "snapshots" / COMMIT
    make_backbone().bfloat16().save_pretrained(folder, max_shard_size=shard)
    code = (
        "import sys; from dualcast.config import ModelConfig; from dualcast.model.weights import Frozen;"
        f"print(len(Frozen.open(ModelConfig('someone/tiny', '{COMMIT}')).int8_layers(1, 8).mlp_norm),"
        "*{'torch', 'transformers', 'huggingface_hub.file_download'} & {*sys.modules})"
    )
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["1"]


def test_without_transformers_a_bad_backbone_is_named_with_its_cause(make_backbone, tmp_path, monkeypatch):
    make_backbone().save_pretrained(tmp_path)
    config = ModelConfig(str(tmp_path))
    monkeypatch.setattr("dualcast.model.weights.find_spec", lambda name: None)
    with pytest.raises(CheckpointError, match="its weights differ"):
        Frozen.open(replace(config, backbone_mark="0" * 16))
    with pytest.raises(CheckpointError, match="no such folder"):
        Frozen.open(ModelConfig(str(tmp_path / "gone")))
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-8])
    with pytest.raises(CheckpointError, match="cannot load"):
        Frozen.open(config)


def test_settings_that_disagree_with_the_weights_are_refused(make_backbone, tmp_path):
    make_backbone(num_attention_heads=4, num_key_value_heads=2).save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"num_key_value_heads": 4}))
    layers = Frozen.open(ModelConfig(str(tmp_path))).int8_layers(1, 8)
    with pytest.raises(ValueError, match="do not fit one another"):
        layers(np.zeros((1, 64), np.float32), np.zeros((1, 4), np.int32), layers.new_cache(16))
