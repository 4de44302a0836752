"""The models that the whole-job suites time: dualcast-mini on a CPU, Qwen3-8B's shape on a GPU."""

from dataclasses import replace

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from bench import chat, store
from bench.harness import Settings
from dualcast import DualCast
from dualcast.config import ModelConfig, SlowConfig, VocabularyConfig
from dualcast.model.adapter import Adapter, Blend
from dualcast.model.backbone import without_text_head
from dualcast.model.checkpoint import Checkpoint, Trained
from dualcast.model.vocabulary import Vocabulary
from dualcast.slow.prompt import Chat
from dualcast.slow.reviser import Reviser
from dualcast.train.estimate import QWEN3_8B
from dualcast.train.simulate import simulate

HORIZON = 64
DECODING = "Sampled trajectories, horizon 64, one series"

TOY = QWEN3_8B | {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "vocab_size": chat.VOCABULARY,
}
PAPERS_RATIONALE = 167


def uses_mini(settings: Settings) -> bool:
    return settings.device.type == "cpu" and not settings.toy


def load(settings: Settings, *, held_acceptance: bool, slow: bool = False) -> DualCast:
    """dualcast-mini, or random weights. Their heads say nothing of acceptance, so it can be held fixed."""
    if uses_mini(settings):
        return DualCast.from_pretrained(device="cpu")
    shape, dtype = (TOY, torch.float32) if settings.toy else (QWEN3_8B, torch.bfloat16)
    torch.manual_seed(0)
    with settings.device:
        whole = AutoModelForCausalLM.from_config(Qwen3Config(**shape), dtype=dtype)
    backbone = without_text_head(whole.eval().requires_grad_(False))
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
    model = DualCast(replace(mini, config=config, vocabulary=vocabulary, adapters=adapters), backbone)
    if slow:
        model.slow.reviser = Reviser(backbone, Chat(chat.small_tokenizer()), model.sampler, vocabulary, sizes)
        # It never ends a rationale itself, so every one has the full length.
        backbone.text_head.bias = torch.nn.Parameter(
            backbone.norm.weight.new_zeros(shape["vocab_size"]), False
        )
        backbone.text_head.bias[model.slow.reviser.prompter.turn.stop] = -1e4
    if held_acceptance:
        # The heads are now uniform. A draft that wastes a share of its mass on one token loses that share.
        draft, rate = model.sampler.decoder.draft, _acceptance_of_mini()
        draft *= rate
        draft[:, 0] += 1 - rate
    return model


def _acceptance_of_mini() -> float:
    rows = [row for rows in store.load(store.RESULTS).values() for row in rows]
    return next(float(row.notes["acceptance"]) for row in rows if row.notes.get("model") == "dualcast-mini")


def histories(count: int, length: int) -> np.ndarray:
    """Simulated daily prices [count, length]."""
    random = np.random.default_rng(0)
    return 100 * np.exp(np.cumsum([0.017 * simulate(random, length, "jumps") for _ in range(count)], 1))


def weight_bytes(model: DualCast) -> int:
    """What one pass through the layers reads."""
    matrices = [weight for weight in model.backbone.layers.parameters() if weight.ndim == 2]
    int8 = model.sampler.decoder.runner.name.startswith("int8")
    return sum(weight.numel() if int8 else weight.nbytes for weight in matrices)
