"""All that exists only to open the checkpoints, training runs and backtests of earlier releases.

Every layer may import this module, so it takes their objects as they come and imports none of them.
"""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from dualcast.config import canonical
from dualcast.forecaster import History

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
    shown = [f"{name}={repr_in_0_1(getattr(value, name, None), name)}" for name in names]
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


# Before format 4, training showed a model hardly a patch that mostly stands still. Such bars were read as
# these quiet ones, in units of the recent volatility.
_QUIET_BARS = (
    -0.2,
    0.52,
    0.08,
    -0.4,
    -0.04,
    0.32,
    -0.76,
    0.16,
    0.4,
    -0.08,
    -0.32,
    0.76,
    0.04,
    -0.52,
    -0.16,
    0.2,
)


def upgraded(part: str, version: int, saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """A part's saved settings, with those that its release kept in its code."""
    if part == "model" and version < 4 and saved["vocabulary"].get("position") == "patch":
        return {**saved, "sampling": {**saved["sampling"], "bars": {"still": _QUIET_BARS}}}
    return saved


RUN_HINT_0_1 = ". dualcast 0.1 began it: what was the recipe mini is now mini-0.1"
REPORT_SETTINGS = "report_windows", "int8_windows", "validation_windows"
"""Up to format 3, these too identified a training run."""


def run_settings_in_0_1(
    recipe: object, start: Any, provenance: object, serialise: Callable[..., bytes]
) -> str:
    """The text that 0.1 hashed, with the data, to identify a training run from the checkpoint `start`."""
    if start:
        digest = hashlib.sha256(repr_in_0_1(start.config, "model").encode())
        digest.update(serialise(start.tokenizer.state_dict()) + serialise(start.vocabulary.state_dict()))
        for trained in start.adapters.values():
            digest.update(repr_in_0_1(trained.blend, "blend").encode() + serialise(trained.adapter.arrays()))
        start = digest.hexdigest()
    is_moe = hasattr(recipe, "moe")
    run = repr_in_0_1(recipe, "moe_recipe") if is_moe else f"({repr_in_0_1(recipe, 'recipe')}, {start!r})"
    return f"({run}, {repr_in_0_1(provenance, 'provenance')})"


def are_examples_of_0_1(arrays: Mapping[str, Any]) -> bool:
    """Its cached examples for a writer lack the fast path's returns, so they are made again."""
    return "0/prompt" in arrays and "0/fast_returns" not in arrays


def models_saved_by_0_1(database: sqlite3.Connection) -> set[str]:
    """In a backtest's resume.sqlite. Its keys are bare hashes, and its batches hold only the deciles."""
    return {
        name for (name,) in database.execute("SELECT DISTINCT model FROM batches WHERE key NOT LIKE '%:%'")
    }


def backtest_begun_by_0_1(path: Path) -> bool:
    """A file that cannot be read is for the store to name."""
    with suppress(sqlite3.Error):
        if path.is_file():
            with closing(sqlite3.connect(path)) as database:
                return bool(models_saved_by_0_1(database))
    return False


def model_identity_in_0_1(name: str, model: Any, horizon: int) -> str:
    kind, fingerprint = type(model).__qualname__, getattr(model, "fingerprint", None)
    # A TextMoE forecasts as it did then, under another fingerprint. A DualCast does not.
    source = model.source if kind == "Controlled" and hasattr(model, "source") else model
    pipeline = getattr(source, "model", source)
    if type(source).__module__.startswith("dualcast.") and getattr(pipeline, "kind", None) == "TextMoE":
        request = (source if hasattr(source, "request") else source.forecaster()).request
        if request.mode == "auto":
            digest = pipeline.checkpoint.digest(repr_in_0_1(pipeline.config, "moe"))
            fingerprint = hashlib.sha256(repr((digest, request.seed)).encode()).hexdigest()
            kind = "Seeded" if kind == "Configured" else kind
    return repr(("0.1.0", name, kind, fingerprint, horizon))


def batch_key_in_0_1(identity: str, histories: Iterable[History]) -> str:
    from pandas.util import hash_pandas_object

    digest = hashlib.sha256(identity.encode())
    for history in histories:
        news, stamps = history.news, history.timestamps
        about = history.item_id, stamps.dtype, news is None, None if news is None else history.calendar
        digest.update(repr(about).encode())
        digest.update(history.close.tobytes() + stamps.astype("int64").to_numpy().tobytes())
        if news is not None:
            digest.update(hash_pandas_object(news, index=False).to_numpy().tobytes())
    return digest.hexdigest()
