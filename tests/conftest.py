import os

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, settings

# Triton reads this when a kernel is defined, so it is set before any test module is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "dualcast",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("dualcast")


def tiny_config(architecture="qwen3", **changes):
    from transformers import AutoConfig

    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    return AutoConfig.for_model(architecture, **sizes | heads | {"initializer_range": 0.1} | changes)


@pytest.fixture(scope="session")
def make_backbone():
    """Builds a tiny causal LM with random weights, norms included."""
    from transformers import AutoModelForCausalLM

    def make(architecture="qwen3", **changes):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(tiny_config(architecture, **changes))
        for name, parameter in model.requires_grad_(False).named_parameters():
            if "norm" in name:
                parameter.uniform_(0.5, 1.5)
        return model.eval()

    return make


@pytest.fixture(scope="session")
def walks():
    """Twelve random walks of 700 business days, whose volatilities differ a lot."""
    random = np.random.default_rng(0)
    returns = random.standard_normal((700, 12)) * np.geomspace(0.005, 0.04, 12)
    days = pd.bdate_range("2015-01-01", periods=700)
    wide = pd.DataFrame(100 * np.exp(returns.cumsum(0)), days, [f"walk{i:02}" for i in range(12)])
    return (
        wide.rename_axis("timestamp").reset_index().melt("timestamp", var_name="item_id", value_name="close")
    )


@pytest.fixture(scope="session")
def tiny_recipe(tmp_path_factory, make_backbone):
    """The path of a recipe that trains on a tiny random Qwen3 in seconds."""
    folder = tmp_path_factory.mktemp("recipe")
    make_backbone().save_pretrained(folder / "backbone")
    (folder / "tiny.toml").write_text(f"""
        tokenizer_patches = 8000
        report_windows = 16
        int8_windows = 4
        [model]
        name = "tiny"
        backbone = '{folder / "backbone"}'
        vocabulary = {{ head_rank = 16, embedding_scale = 10.0 }}
        sampling = {{ context_patches = 4, trajectories = 4, paths = 256 }}
        [tokenizer]
        codes = 32
        steps = 60
        batch = 256
        afe_every = 20
        [fast]
        window_patches = 8
        head_windows = 200
        validation_windows = 8
        embeddings = {{ steps = 40, batch = 8, learning_rate = 0.05, checkpoint_every = 10 }}
        heads = {{ steps = 80, batch = 256, learning_rate = 0.05 }}
    """)
    return folder / "tiny.toml"


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory, tiny_recipe, walks):
    from dualcast.train.recipe import load_recipe
    from dualcast.train.run import train

    folder = tmp_path_factory.mktemp("model")
    train(load_recipe(str(tiny_recipe)), {"walks": walks}, folder, progress=False)
    return folder
