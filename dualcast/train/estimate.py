"""A dry run: a plan's windows, parameters and memory, from the backbone's settings alone."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dualcast.config import ModelConfig
from dualcast.decode.runners import cache_cells
from dualcast.display import terminal_table, terminal_text
from dualcast.errors import CheckpointError
from dualcast.grammar import REVISED_PATCHES, TOKENS_PER_PATCH
from dualcast.model.adapter import Adapter
from dualcast.model.backbone import pick_device, without_text_head
from dualcast.model.backbone_files import first_line
from dualcast.model.one_pass import vocabulary_class
from dualcast.model.vocabulary import FEATURES
from dualcast.train.corpus import Corpus
from dualcast.train.plan import Plan
from dualcast.train.recipe import Recipe, ScheduleConfig
from dualcast.train.slow.network import ReaderNetwork

QWEN3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151_936,
}
_WORDING_TOKENS = 60
_USUAL_ITEMS = 2
OPTIMISED_BYTES = 16
"""A float32 weight, its gradient and Adam's two moments."""


class Counts(NamedTuple):
    backbone: int
    layers: int
    """Those of the backbone that bitsandbytes quantises."""
    vocabulary: int
    adapter: int


def backbone_settings(model: ModelConfig) -> Any:
    """Qwen3-8B's are known. For any other backbone this reads config.json."""
    from transformers import AutoConfig

    if model.backbone == "Qwen/Qwen3-8B":
        return AutoConfig.for_model("qwen3", **QWEN3_8B)
    try:
        return AutoConfig.from_pretrained(model.backbone, revision=model.revision)
    except Exception as error:
        raise CheckpointError(f"cannot read the settings of {model.backbone}: {first_line(error)}") from error


def count_parameters(recipe: Recipe) -> Counts:
    """On the meta device, so nothing is allocated."""
    from transformers import AutoModelForCausalLM

    settings = backbone_settings(recipe.model)
    with torch.device("meta"):
        whole = AutoModelForCausalLM.from_config(settings)
        features = torch.empty(TOKENS_PER_PATCH, recipe.tokenizer.codes, FEATURES)
        vocabulary = vocabulary_class(recipe.model.vocabulary)(
            recipe.model.vocabulary, features, settings.hidden_size, 1.0
        )
        body = without_text_head(whole)
        adapter, slow = torch.nn.Module(), recipe.model.slow
        if recipe.sft:
            adapter = (
                ReaderNetwork(2 * settings.hidden_size, slow.reader.hidden)
                if slow.reader
                else Adapter.new(body, slow)
            )
    sizes = [sum(p.numel() for p in module.parameters()) for module in (whole, body, vocabulary, adapter)]
    return Counts(sizes[0], sizes[1] - body.get_input_embeddings().weight.numel(), *sizes[2:])


def estimate_memory(
    recipe: Recipe, counts: Counts, number_bytes: int, processes: int, device: torch.device
) -> dict[str, float]:
    """Peak bytes in one process for each stage: weights, optimiser, activations, logits and caches."""
    settings, slow = backbone_settings(recipe.model), recipe.model.slow
    width, depth, words = settings.hidden_size, settings.num_hidden_layers, settings.vocab_size
    narrow = recipe.model.bits / 8 if recipe.model.bits else number_bytes
    weights = (counts.backbone - counts.layers) * number_bytes + counts.layers * narrow
    # Kept for the backward pass, by token: the MLP's two products and their gate, attention's inputs and
    # output, and the norms' float32 inputs.
    per_layer = (
        number_bytes * (3 * getattr(settings, "intermediate_size", 4 * width) + 6 * width) + 16 * width
    )

    def activations(schedule: ScheduleConfig, tokens: int, layers: int) -> float:
        kept = (
            per_layer + layers * width * number_bytes
            if recipe.compute.gradient_checkpointing
            else layers * per_layer
        )
        return schedule.at_once(processes) * tokens * kept

    def cache(layers: int) -> int:
        if device.type != "cuda":
            return 0
        heads = settings.num_attention_heads
        kv_width = getattr(settings, "num_key_value_heads", heads) * getattr(
            settings, "head_dim", width // heads
        )
        cell = 2 * layers * kv_width * number_bytes
        return cell * cache_cells(torch.cuda.get_device_properties(device).total_memory, cell)

    fast_cache = cache(recipe.model.exit_layer or depth)
    fast, positions = recipe.fast, vocabulary_class(recipe.model.vocabulary).positions
    stages = {
        "fast": weights
        + OPTIMISED_BYTES * counts.vocabulary
        + 2 * fast_cache
        + max(
            activations(fast.embeddings, fast.window_patches * positions, recipe.model.exit_layer or depth),
            bool(fast.heads)
            * fast.head_windows
            / processes
            * (fast.window_patches - 1)
            * positions
            * width
            * 2,
        )
    }
    if slow.reader and recipe.sft:
        # Two states of two bytes for each item, held twice while the parts are joined.
        stored = (
            (recipe.sft.examples + recipe.news_windows) * min(slow.reader.items, _USUAL_ITEMS) * width * 8
        )
        return stages | dict.fromkeys(
            ["sft", "grpo"], weights + fast_cache + cache(slow.reader.layer or depth) + stored
        )
    prompt = _WORDING_TOKENS + slow.news_tokens + (slow.history_patches + REVISED_PATCHES) * TOKENS_PER_PATCH
    reply = slow.rationale_tokens + REVISED_PATCHES * TOKENS_PER_PATCH
    fixed = weights + 4 * counts.vocabulary + OPTIMISED_BYTES * counts.adapter
    # A CPU copies the text head to float32. A GPU keeps a cache for the backbone's text and one for replies.
    fixed += fast_cache + 2 * cache(depth) if device.type == "cuda" else 4 * words * width
    for name, config, group in (
        ("sft", recipe.sft, 1),
        ("grpo", recipe.grpo, recipe.grpo and recipe.grpo.group),
    ):
        if config and group:
            logits = config.schedule.at_once(processes) * group * slow.rationale_tokens * words * 4 * 3
            stages[name] = (
                fixed + logits + activations(config.schedule, prompt + group * reply, slow.layers or depth)
            )
    return stages


def describe(plan: Plan, dtype: torch.dtype, processes: int) -> str:
    recipe, corpus, counts = plan.recipe, plan.corpus, count_parameters(plan.recipe)
    splits = () if plan.windows is None else (plan.windows.training, plan.windows.validation)
    windows = [
        [
            *corpus.window_counts(name, recipe.fast.window_patches),
            *([(table["set"] == number).sum() for table in splits] or [0, 0]),
        ]
        for number, name in enumerate(corpus.sets)
    ]
    quantised = f"{recipe.model.bits} bits, computing in " * bool(recipe.model.bits)
    facts = [
        f"stages: {', '.join(plan.stages)}",
        f"backbone: {terminal_text(recipe.model.backbone, 200)}, "
        f"{counts.backbone:,} frozen parameters in {quantised}{str(dtype).removeprefix('torch.')}",
        f"trainable parameters: {counts.vocabulary + counts.adapter:,} "
        f"(embeddings and heads {counts.vocabulary:,}, adapter {counts.adapter:,})",
    ]
    memory = estimate_memory(recipe, counts, dtype.itemsize, processes, pick_device(None))
    needs = {stage: memory[stage] for stage in plan.stages if stage in memory}
    return "\n".join([dry_run(corpus, windows, facts, needs, processes), *plan.notes])


def dry_run(
    corpus: Corpus,
    windows: Sequence[Iterable[int]],
    facts: Sequence[str],
    memory: Mapping[str, float],
    processes: int,
) -> str:
    """What a dry run of any model prints. `windows` has each set's counts, and `memory` is in bytes."""
    rows = [["windows", "series", "training", "validation", "training with news", "validation with news"]]
    for (name, members), counts in zip(corpus.sets.items(), windows, strict=True):
        rows.append([terminal_text(name, 30), *(f"{count:,}" for count in (len(members), *counts))])
    needs = ", ".join(
        f"{name} {size / 1e9:.1f} GB" if size >= 1e9 else f"{name} {size / 1e6:.0f} MB"
        for name, size in memory.items()
    )
    return "\n".join(
        [
            f"training to {corpus.provenance.train_end}, validation to {corpus.provenance.validation_end}",
            *terminal_table(rows),
            *facts,
            f"estimated memory for tensors, per process of {processes}: {needs or 'little'}",
        ]
    )
