"""The fast path's two stages.

The first trains embeddings and heads together, through the frozen backbone. Returns are mostly noise, so a
head may need more examples than gradients through a deep backbone can afford. With the embeddings fixed, a
window costs one pass on a runner, so the second stage trains the heads alone on stored states.
"""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from dualcast.decode.runners import Runner
from dualcast.distributed import World
from dualcast.features.standardise import Returns
from dualcast.grammar import PATCH, TOKEN_TYPES, TOKENS_PER_PATCH
from dualcast.model.backbone import Backbone
from dualcast.model.one_pass import vocabulary_class
from dualcast.model.vocabulary import Vocabulary, token_features
from dualcast.model.weights import Frozen
from dualcast.tokenizer import Tokenizer
from dualcast.train.corpus import VALIDATION_PATCHES, Corpus
from dualcast.train.fast.network import Batch, FastNetwork, weighted_loss
from dualcast.train.loop import Stage
from dualcast.train.progress import batches
from dualcast.train.recipe import Recipe, ScheduleConfig

_FREQUENCY_PATCHES_PER_CODE = 1000
_WINDOWS_AT_ONCE = {"cpu": 4, "cuda": 128}


def new_network(recipe: Recipe, corpus: Corpus, tokenizer: Tokenizer, body: Backbone) -> FastNetwork:
    """An untrained fast path, which forecasts like the unigram."""
    torch.manual_seed(recipe.seed)
    backbone, codes, config = Frozen.of(body), tokenizer.config.codes, recipe.model.vocabulary
    words = min(1000, body.get_input_embeddings().num_embeddings)
    text = backbone.embed(torch.arange(words, device=backbone.device))
    size = float(text.square().mean().sqrt())
    vocabulary = vocabulary_class(config)(config, token_features(tokenizer), text.shape[1], size)
    patches = corpus.training_patches(_FREQUENCY_PATCHES_PER_CODE * codes, recipe.seed)
    vocabulary.cpu().adopt(tokenizer, np.concatenate([*tokenizer.encode_stream(patches)]))
    network = FastNetwork(body, vocabulary, backbone.start).to(text.device)
    if vocabulary.readout:
        random = np.random.default_rng(recipe.seed)
        windows = [corpus.training_window(random, recipe.fast.window_patches) for _ in range(32)]
        batch = Batch.of(windows, tokenizer, corpus.sampling, text.device)
        with torch.no_grad():
            states = network.states(batch)[batch.targets()]
            vocabulary.readout.calibrate(states)
    return network


def embeddings_stage(
    recipe: Recipe, corpus: Corpus, tokenizer: Tokenizer, network: FastNetwork, accelerator: Accelerator
) -> Stage:
    config, schedule = recipe.fast, recipe.fast.embeddings
    held_out = corpus.held_out(config.validation_windows)

    def losses(step: int) -> Iterator[Tensor]:
        random = np.random.default_rng([recipe.seed, 1, step])
        windows = [corpus.training_window(random, config.window_patches) for _ in range(schedule.batch)]
        targets, draws = sum(len(own.returns) // PATCH - 1 for own in windows), random.random(len(windows))
        for rows in schedule.parts(range(len(windows)), accelerator):
            batch = Batch.of([windows[row] for row in rows], tokenizer, corpus.sampling, accelerator.device)
            yield weighted_loss(
                network(network.taught(batch, draws[list(rows)])), config.loss_weights, targets
            )

    def validate() -> dict[str, float]:
        return _gains(network.vocabulary, *read_states(network, None, tokenizer, corpus, held_out))

    return Stage("embeddings", schedule, network.vocabulary, losses, validate)


@torch.no_grad()
def read_states(
    network: FastNetwork,
    runner: Runner | None,
    tokenizer: Tokenizer,
    corpus: Corpus,
    windows: Sequence[Returns],
    draws: np.ndarray | None = None,
    label: str = "validating",
) -> tuple[Tensor, Tensor]:
    """States [N, positions, width] in half precision on the CPU, and the tokens [N, lead, type] after them.

    They cover the targets of validation windows, or of training windows if there are `draws` for them.
    """
    last, done = VALIDATION_PATCHES if draws is None else 0, 0
    total = sum(last or len(own.returns) // PATCH - 1 for own in windows)
    leads = 1 if last else network.vocabulary.leads
    targets = torch.empty(total, leads, TOKENS_PER_PATCH, dtype=torch.int64)
    states = torch.empty(total, network.vocabulary.positions, len(network.start), dtype=torch.float16)
    for rows in batches(label, range(len(windows)), _WINDOWS_AT_ONCE[network.start.device.type]):
        batch = Batch.of([windows[row] for row in rows], tokenizer, corpus.sampling, network.start.device)
        batch = batch if draws is None else network.taught(batch, draws[list(rows)])
        wanted = batch.targets(last)
        own = slice(done, done := done + int(wanted.sum()))
        states[own], targets[own] = network.states(batch, runner)[wanted], batch.ahead(leads)[wanted]
    return states, targets


def heads_stage(
    recipe: Recipe,
    schedule: ScheduleConfig,
    corpus: Corpus,
    tokenizer: Tokenizer,
    network: FastNetwork,
    runner: Runner,
) -> Stage:
    world, config, vocabulary, device = World.current(), recipe.fast, network.vocabulary, network.start.device
    vocabulary.embedding.requires_grad_(False)

    @cache
    def stored() -> tuple[np.ndarray, Tensor, Tensor]:
        """The row of every patch among this process's states, or -1; then those states and their targets."""
        random = np.random.default_rng([recipe.seed, 2])
        windows = [corpus.training_window(random, config.window_patches) for _ in range(config.head_windows)]
        counts = [len(own.returns) // PATCH - 1 for own in windows]
        is_own = np.repeat(np.arange(len(windows)) % world.size == world.rank, counts)
        own = world.share(windows), random.random(len(windows))[world.rank :: world.size]
        states, targets = read_states(network, runner, tokenizer, corpus, *own, "states")
        return np.where(is_own, is_own.cumsum() - 1, -1), states, targets

    @cache
    def held_out() -> tuple[Tensor, Tensor]:
        return read_states(network, runner, tokenizer, corpus, corpus.held_out(config.validation_windows))

    def losses(step: int) -> Iterator[Tensor]:
        rows, states, targets = stored()
        picks = rows[np.random.default_rng([recipe.seed, 3, step]).integers(len(rows), size=schedule.batch)]
        for own in torch.from_numpy(picks[picks >= 0]).split(schedule.micro_batch or schedule.batch):
            nats = vocabulary.nats(states[own].to(device).float(), targets[own].to(device))
            yield weighted_loss(nats, config.loss_weights, schedule.batch)

    return Stage("heads", schedule, vocabulary, losses, lambda: _gains(vocabulary, *held_out()))


@torch.no_grad()
def mean_nats(vocabulary: Vocabulary, states: Tensor, targets: Tensor) -> Tensor:
    """[type], on the CPU."""
    device = vocabulary.unit.device
    return vocabulary.nats(states.to(device).float(), targets.to(device)).mean(0).cpu()


def unigram_nats(log_frequency: Tensor, targets: Tensor) -> Tensor:
    return -log_frequency.cpu()[torch.arange(TOKENS_PER_PATCH), targets[:, 0]].mean(0)


def _gains(vocabulary: Vocabulary, states: Tensor, targets: Tensor) -> dict[str, float]:
    """Against the training unigram."""
    gains = unigram_nats(vocabulary.log_frequency, targets) - mean_nats(vocabulary, states, targets)
    return {f"nats gained on {kind}": gain for kind, gain in zip(TOKEN_TYPES, gains.tolist(), strict=True)}
