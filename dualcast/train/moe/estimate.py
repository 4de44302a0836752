"""What a run would train on, and the memory that it would need."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from dualcast.display import terminal_table, terminal_text
from dualcast.grammar import PATCH
from dualcast.moe.config import HEADS, MoeConfig
from dualcast.moe.network import parameter_counts
from dualcast.train.corpus import Corpus
from dualcast.train.moe.examples import Annotated
from dualcast.train.recipe import MoeRecipe

_BYTES_PER_PARAMETER = 20
"""The weight, its best value so far, its gradient and AdamW's two moments."""


def describe(recipe: MoeRecipe, corpus: Corpus, annotated: Sequence[Annotated]) -> str:
    config, schedule, seen = recipe.moe, recipe.schedule, corpus.provenance
    rows = [["set", "series", "training windows", "ending at text", "validation windows", "ending at text"]]
    remaining = iter(annotated)
    for name, members in corpus.sets.items():
        counts = sum(map(_window_counts, islice(remaining, len(members))), np.zeros(4, np.int64))
        rows.append([terminal_text(name), *(f"{count:,}" for count in (len(members), *counts))])
    (total, active), items = parameter_counts(config), sum(len(own.bars) for own in annotated)
    at_once = min(schedule.micro_batch or schedule.batch, schedule.batch)
    memory = {
        "weights and optimiser": _BYTES_PER_PARAMETER * total,
        "activations": at_once * config.context * activation_bytes(config),
        "embeddings": 2 * items * config.text.width,
    }
    parts = ", ".join(f"{name} {size / 1e6:,.0f}" for name, size in memory.items())
    return "\n".join(
        [
            f"Training to {seen.train_end}, validation to {seen.validation_end}",
            *terminal_table(rows),
            f"Parameters: {total:,}, all trained; {active:,} active on a bar",
            f"Work: {items:,} items to embed, then {schedule.steps:,} steps of {schedule.batch:,} windows",
            f"Memory: about {sum(memory.values()) / 1e6:,.0f} MB ({parts}), besides code and the encoder",
        ]
    )


def activation_bytes(config: MoeConfig) -> int:
    """What the backward pass keeps for one bar, in float32."""
    hidden = config.routed * config.expert_width + config.shared_width
    layer = (13 + 2 * config.routed) * config.width + 4 * hidden
    return 4 * (config.layers * layer + 6 * config.width + 3 * sum(HEADS))


def _window_counts(own: Annotated) -> np.ndarray:
    training, marks = max(own.series.training_bars - 1 - PATCH, 0), own.validation_marks
    return np.array([training, len(own.training_origins), len(marks), marks.sum()])
