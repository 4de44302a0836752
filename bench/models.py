"""The models that the whole-job suites time: dualcast-mini on a CPU, Qwen3-8B's shape on a GPU."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from bench import chat
from bench.harness import Settings
from dualcast import DualCast
from dualcast.config import ModelConfig, SlowConfig, VocabularyConfig
from dualcast.forecaster import History
from dualcast.model.adapter import Adapter, Blend
from dualcast.model.backbone import without_text_head
from dualcast.model.checkpoint import Checkpoint, Trained
from dualcast.model.vocabulary import Vocabulary
from dualcast.model.weights import Frozen
from dualcast.slow.prompt import Chat
from dualcast.slow.reviser import SlowPath
from dualcast.train.estimate import QWEN3_8B
from dualcast.train.simulate import simulate

HORIZON = 64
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


def load(settings: Settings, *, held_acceptance: bool = True, slow: bool = False) -> DualCast:
    """dualcast-mini, or random weights. Their heads say nothing of acceptance, so it can be held fixed."""
    if uses_mini(settings):
        return DualCast.from_pretrained(device="cpu")
    shape, dtype = (TOY, torch.float32) if settings.toy else (QWEN3_8B, torch.bfloat16)
    torch.manual_seed(0)
    with settings.device:
        whole = AutoModelForCausalLM.from_config(Qwen3Config(**shape), dtype=dtype)
    backbone = without_text_head(whole.eval().requires_grad_(False))
    # It never ends a rationale itself, so every one has the full length.
    words = Chat(chat.small_tokenizer())
    backbone.text_head.bias = torch.nn.Parameter(backbone.norm.weight.new_zeros(shape["vocab_size"]), False)
    backbone.text_head.bias[words.turn("", reasons=True).stop] = -1e4
    mini = Checkpoint.load()
    sizes = SlowConfig(
        news_tokens=settings.size(512, toy=16), rationale_tokens=settings.size(PAPERS_RATIONALE, toy=3)
    )
    adapters = {
        stage: Trained(Adapter.new(backbone, sizes), Blend(1.0, 1.0)) for stage in ("sft", "grpo") * slow
    }
    config = ModelConfig(
        "random", vocabulary=VocabularyConfig(free_rows=True), slow=sizes, adapters=tuple(adapters)
    )
    vocabulary = Vocabulary(config.vocabulary, mini.vocabulary.features, shape["hidden_size"], 0.02)
    vocabulary.requires_grad_(False).head.normal_(std=0.0 if held_acceptance else 1.0)
    model = DualCast(
        replace(mini, config=config, vocabulary=vocabulary, adapters=adapters), Frozen.of(backbone)
    )
    if slow:
        model.slow = SlowPath(model.checkpoint, model.backbone, words, int8=False)
    if held_acceptance:
        # The heads are now uniform. A draft that wastes a share of its mass on one token loses that share.
        draft = model.sampler.decoder.draft
        draft *= ACCEPTANCE
        draft[:, 0] += 1 - ACCEPTANCE
    return model


def by_token(settings: Settings, precision: str = "auto", *, held_acceptance: bool) -> DualCast:
    """A model with the paper's full depth and four positions a patch."""
    if uses_mini(settings):
        return DualCast.from_pretrained(FULL_DEPTH, device="cpu", precision=precision)
    return load(settings, held_acceptance=held_acceptance)


def tokens_of(model: DualCast, closes: np.ndarray) -> list[torch.Tensor]:
    each = [History("", close, pd.RangeIndex(len(close))) for close in closes]
    return list(map(torch.from_numpy, model.sampler.read(each, HORIZON).tokens))


def histories(count: int, length: int) -> np.ndarray:
    """Simulated daily prices [count, length]."""
    random = np.random.default_rng(0)
    return 100 * np.exp(np.cumsum([0.017 * simulate(random, length, "jumps") for _ in range(count)], 1))


def weight_bytes(model: DualCast) -> int:
    """What one pass through the layers reads."""
    layers = model.backbone.weights(model.config.exit_layer, 1).layers
    matrices = [getattr(layer, name) for layer in layers for name in ("qkv", "out", "gate_up", "down")]
    return sum(weight.numel() if model.precision == "int8" else weight.nbytes for weight in matrices)
