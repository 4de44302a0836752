"""The large models that are timed: SmolLM2 at full depth on a CPU, and Qwen3-8B's shape on a GPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from bench import chat
from bench.harness import Settings
from dualcast import DualCast
from dualcast.config import SlowConfig
from dualcast.data import Windows
from dualcast.decode.graphs import Graphs
from dualcast.forecaster import History
from dualcast.model.adapter import Adapter, Blend
from dualcast.model.backbone import without_text_head
from dualcast.model.checkpoint import Checkpoint, Trained
from dualcast.model.one_pass import vocabulary_class
from dualcast.model.weights import Frozen
from dualcast.paper.prompt import Chat
from dualcast.train.estimate import QWEN3_8B
from dualcast.train.recipe import load_recipe
from dualcast.train.simulate import simulate

HORIZON = 64
RECIPES = ("qwen3-8b", "qwen3-8b-fast")
FULL_DEPTH = Path(__file__).parents[1] / "tests" / "model" / "format-1" / "dualcast-mini"
"""A trained model on SmolLM2's 30 layers, with a position for each token."""
ACCEPTANCE = 0.9
"""The share of drafts that that model keeps."""

TOY = QWEN3_8B | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "vocab_size": chat.VOCABULARY,
}
PAPERS_RATIONALE = 167


def uses_mini(settings: Settings) -> bool:
    return settings.device.type == "cpu" and not settings.toy


@cache
def random_backbone(device: torch.device, toy: bool) -> Frozen:
    """Made once, since a GPU has room for few. It never ends a rationale, so each has the full length."""
    shape, dtype = (TOY, torch.float32) if toy else (QWEN3_8B, torch.bfloat16)
    torch.manual_seed(0)
    with device:
        whole = AutoModelForCausalLM.from_config(Qwen3Config(**shape), dtype=dtype)
    whole.generation_config.update(do_sample=True, temperature=0.6, top_k=20, top_p=0.95)  # As Qwen3-8B's.
    backbone = without_text_head(whole.eval().requires_grad_(False))
    backbone.text_head.bias = torch.nn.Parameter(backbone.norm.weight.new_zeros(shape["vocab_size"]), False)
    backbone.text_head.bias[Chat(chat.small_tokenizer()).turn("", reasons=True).stop] = -1e4
    return Frozen.of(backbone)


def load(
    settings: Settings, recipe: str = RECIPES[0], *, held_acceptance: bool = True, slow: bool = False
) -> DualCast:
    """A recipe's model with random weights. That of `qwen3-8b-fast` forecasts in one pass.

    Random heads say nothing of how many drafts are kept, so that share can be held fixed.
    """
    backbone, mini = random_backbone(settings.device, settings.toy), Checkpoint.load()
    config, width = load_recipe(recipe).model, backbone.settings["hidden_size"]
    by_patch = config.vocabulary.position == "patch"
    sizes = SlowConfig(
        tilt=by_patch,
        news_tokens=settings.size(512, toy=16),
        rationale_tokens=settings.size(PAPERS_RATIONALE, toy=3),
    )
    torch.manual_seed(0)
    adapters = {
        stage: Trained(Adapter.new(backbone.model, sizes), Blend(1.0, 1.0))
        for stage in ("sft", "grpo") * slow
    }
    depth = settings.size(config.exit_layer, toy=None)
    config = replace(config, backbone="random", slow=sizes, adapters=tuple(adapters), exit_layer=depth)
    vocabulary = vocabulary_class(config.vocabulary)(config.vocabulary, mini.vocabulary.features, width, 0.02)
    vocabulary.requires_grad_(False)
    if by_patch:
        vocabulary.adopt(mini.tokenizer, np.random.default_rng(0).integers(1024, size=(20_000, 4)))
    else:
        vocabulary.head.normal_(std=0.0 if held_acceptance else 1.0)
    model = DualCast(replace(mini, config=config, vocabulary=vocabulary, adapters=adapters), backbone)
    if slow:
        model.writer.chat = Chat(chat.small_tokenizer())
    if held_acceptance and not by_patch:
        # The heads are now uniform. A draft that wastes a share of its mass on one token loses that share.
        draft = model.runtime.decoder.draft
        draft *= ACCEPTANCE
        draft[:, 0] += 1 - ACCEPTANCE
    return model


@contextmanager
def captures() -> Iterator[list[None]]:
    """Yields a list that gains an item for each CUDA graph that the block captures."""
    made, capture = [], Graphs._run_and_capture
    with patch.object(Graphs, "_run_and_capture", lambda *given: made.append(None) or capture(*given)):
        yield made


def by_token(settings: Settings, precision: str = "auto", *, held_acceptance: bool) -> DualCast:
    """A model with the paper's full depth and four positions a patch."""
    if uses_mini(settings):
        return DualCast.from_pretrained(FULL_DEPTH, device="cpu", precision=precision)
    return load(settings, held_acceptance=held_acceptance)


def tokens_of(model: DualCast, closes: Sequence[np.ndarray]) -> list[torch.Tensor]:
    each = [History("", close, pd.RangeIndex(len(close))) for close in closes]
    past = model.runtime.read(Windows.of(each), HORIZON)
    return list(map(torch.from_numpy, past.standardised.tokens(model.checkpoint.tokenizer.encode)))


def histories(count: int, length: int) -> np.ndarray:
    """Simulated daily prices [count, length]."""
    random = np.random.default_rng(0)
    return 100 * np.exp(np.cumsum([0.017 * simulate(random, length, "jumps") for _ in range(count)], 1))


def weight_bytes(model: DualCast) -> int:
    """What one pass through the layers reads."""
    layers = model.backbone.weights(model.config.exit_layer, 1).layers
    matrices = [getattr(layer, name) for layer in layers for name in ("qkv", "out", "gate_up", "down")]
    return sum(weight.numel() if model.precision == "int8" else weight.nbytes for weight in matrices)
