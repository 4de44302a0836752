"""The fast path's second stage: the heads alone, on many more windows than gradients can afford.

Returns are mostly noise, so a head needs far more examples than the embeddings do. With the embeddings
fixed, a window costs one pass through the decoder, and its states can be used many times.
"""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from dualcast.decode.trajectories import Decoder
from dualcast.grammar import TOKENS_PER_PATCH
from dualcast.model.fast import token_nats, weighted_loss
from dualcast.model.vocabulary import Vocabulary
from dualcast.tokenizer import Tokenizer
from dualcast.train.corpus import VALIDATION_PATCHES
from dualcast.train.fast import describe_gain, held_out_patches
from dualcast.train.job import Job
from dualcast.train.loop import Stage
from dualcast.train.recipe import ScheduleConfig

_WINDOWS_AT_ONCE = 4


def read_states(
    decoder: Decoder,
    tokenizer: Tokenizer,
    windows: Sequence[np.ndarray],
    last: int = 0,
    progress: bool = False,
) -> tuple[Tensor, Tensor]:
    """States [N, type, width] in half precision, and the tokens [N, type] that follow them.

    They cover each window's `last` patches, or by default all but its first.
    """
    counts = [last or len(window) - 1 for window in windows]
    targets = torch.empty(sum(counts), TOKENS_PER_PATCH, dtype=torch.int64)
    states = torch.empty(*targets.shape, decoder.width, dtype=torch.float16)
    slots = iter(zip(states.split(counts), targets.split(counts), strict=True))
    starts = range(0, len(windows), _WINDOWS_AT_ONCE)
    for first in tqdm(starts, "states", disable=not progress, unit_scale=_WINDOWS_AT_ONCE, unit="window"):
        sequences = [torch.from_numpy(tokenizer.encode(w)) for w in windows[first : first + _WINDOWS_AT_ONCE]]
        for tokens, own in zip(sequences, decoder.states(sequences), strict=True):
            state_slot, target_slot = next(slots)
            state_slot.copy_(own[:-1].unflatten(0, tokens.shape)[-len(state_slot) :])
            target_slot.copy_(tokens[-len(target_slot) :])
    return states, targets


def heads_stage(
    job: Job, schedule: ScheduleConfig, tokenizer: Tokenizer, vocabulary: Vocabulary, decoder: Decoder
) -> Stage:
    recipe, corpus, team, config, device = job.recipe, job.corpus, job.team, job.recipe.fast, job.device
    vocabulary.embedding.requires_grad_(False)

    @cache
    def stored() -> tuple[np.ndarray, Tensor, Tensor]:
        """The row of every patch among this process's states, or -1; then those states and their targets."""
        random = np.random.default_rng([recipe.seed, 2])
        windows = [corpus.training_window(random, config.window_patches) for _ in range(config.head_windows)]
        is_own = np.repeat(np.arange(len(windows)) % team.size == team.rank, [len(w) - 1 for w in windows])
        states, targets = read_states(decoder, tokenizer, team.share(windows), 0, job.progress and team.leads)
        return np.where(is_own, is_own.cumsum() - 1, -1), states, targets

    @cache
    def held_out() -> tuple[Tensor, Tensor]:
        return read_states(decoder, tokenizer, held_out_patches(recipe, corpus), VALIDATION_PATCHES)

    def nats(states: Tensor, targets: Tensor) -> Tensor:
        return token_nats(vocabulary, states.to(device).float(), targets.to(device))

    def losses(step: int) -> Iterator[Tensor]:
        rows, states, targets = stored()
        picks = rows[np.random.default_rng([recipe.seed, 3, step]).integers(len(rows), size=schedule.batch)]
        for own in torch.from_numpy(picks[picks >= 0]).split(schedule.micro_batch or schedule.batch):
            yield weighted_loss(nats(states[own], targets[own]), config.loss_weights, schedule.batch)

    @torch.no_grad()
    def validate() -> dict[str, float]:
        states, targets = held_out()
        return describe_gain(vocabulary, nats(states, targets), targets.to(device))

    return Stage("heads", schedule, vocabulary, losses, validate)
