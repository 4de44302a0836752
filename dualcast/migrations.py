"""All that exists only to open the checkpoints, training runs and backtests of earlier releases."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from dualcast.config import canonical

# dualcast 0.1 identified runs and models by the repr of their settings. These are its classes and the fields
# that they showed, by the key that holds each.
_SHOWN_IN_0_1 = {
    "recipe": "Recipe model fast fine_tune sft grpo seed data tokenizer tokenizer_patches report_windows "
    "int8_windows news_windows",
    "model": "ModelConfig backbone revision name vocabulary sampling int8 provenance slow adapters bits "
    "backbone_mark",
    "vocabulary": "VocabularyConfig free_rows head_rank embedding_scale drift_weight",
    "sampling": "SamplingConfig context_patches trajectories paths volatility_range",
    "provenance": "Provenance train_start train_end validation_end series",
    "slow": "SlowConfig rank layers tilt greedy history_patches recent_bars news_tokens item_tokens "
    "rationale_tokens system question bridge",
    **dict.fromkeys(
        ["fast", "fine_tune"],
        "FastConfig embeddings heads head_windows window_patches loss_weights validation_windows",
    ),
    **dict.fromkeys(["embeddings", "heads", "schedule"], "Schedule steps batch weight_decay"),
    "sft": "SftConfig schedule examples trend_share silent_share rationale_weight",
    "grpo": "GrpoConfig schedule prompts group reward_weights delta clip kl_weight",
    "data": "DataConfig train_end validation_end validation_share exclude calendar flipped rescale resampled "
    "simulated simulated_volatility",
    "tokenizer": "TokenizerConfig codes latent hidden candidates steps batch learning_rate commitment "
    "ema_decay afe afe_every afe_pool afe_low afe_high seed",
    "blend": "Blend drift_weight volatility_weight drift_centre volatility_centre",
    "moe_recipe": "MoeRecipe moe schedule seed data text_share text_noise huber_delta balance_weight "
    "validation_windows",
    "moe": "MoeConfig name context layers width attention_heads experts routed expert_width shared_width "
    "text reads_news provenance",
    "text": "TextConfig encoder revision width keep summary_characters",
}


def repr_in_0_1(value: object, key: str) -> str:
    """A later field shows only if it is set, and then nothing that 0.1 saved matches."""
    if not is_dataclass(value):
        return repr(value)
    kind, *names = _SHOWN_IN_0_1[key].split()
    shown = [f"{name}={repr_in_0_1(getattr(value, name), name)}" for name in names]
    later = sorted(json.loads(canonical(value)).keys() - names)
    return f"{kind}({', '.join(shown + later)})"


# The keys that each format added, by the table or part that holds them. Format 1 wrote those shown above.
_KEYS_ADDED = {
    1: {key: shown.partition(" ")[2] for key, shown in _SHOWN_IN_0_1.items()},
    2: {
        "model": "exit_layer",
        "vocabulary": "position",
        "sampling": "rhythm follows_trends echo_share echo_half_lives leverage range_share",
    },
    3: {
        "slow": "dated teacher_prices blend reader",
        "reader": "layer items hidden",
        "blend": "weights centres threshold bar_hours",
    },
}


def missing_keys(part: str, version: int, saved: Mapping[str, Any], parsed: Any) -> Iterator[str]:
    """The keys that a format from before the settings' checksum always wrote, and that `saved` lacks."""
    table = "blend" if part in ("sft", "grpo") else part
    written = " ".join(keys.get(table, "") for since, keys in _KEYS_ADDED.items() if since <= version).split()
    for key in (own.name for own in fields(parsed) if own.name in written):
        if key not in saved:
            yield key
        elif is_dataclass(inner := getattr(parsed, key)):
            yield from (f"{key}.{name}" for name in missing_keys(key, version, saved[key], inner))
