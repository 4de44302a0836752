"""The fast path's first stage: embeddings and heads, trained through the frozen backbone (equation 4)."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from dualcast.grammar import TOKEN_TYPES, TOKENS_PER_PATCH
from dualcast.model.backbone import Backbone, start_embedding, text_embeddings
from dualcast.model.fast import FastModel, weighted_loss
from dualcast.model.vocabulary import Vocabulary, token_features
from dualcast.ops import IGNORE
from dualcast.tokenizer import Tokenizer, to_patches
from dualcast.train.corpus import VALIDATION_PATCHES, Corpus
from dualcast.train.loop import Stage
from dualcast.train.recipe import Recipe

_FREQUENCY_PATCHES_PER_CODE = 1000


def encode_windows(tokenizer: Tokenizer, windows: Sequence[np.ndarray]) -> Tensor:
    """Windows of patches as tokens [window, patch, type], padded at the end."""
    tokens = torch.from_numpy(tokenizer.encode(np.concatenate(windows))).split([len(w) for w in windows])
    return nn.utils.rnn.pad_sequence(list(tokens), batch_first=True, padding_value=IGNORE)


def log_frequencies(tokens: np.ndarray, codes: int) -> Tensor:
    """The unigram model of tokens [N, type], as log probabilities [type, code]."""
    counts = np.stack([np.bincount(column, minlength=codes) for column in tokens.T]) + 0.5
    return torch.from_numpy(np.log(counts / counts.sum(1, keepdims=True))).float()


def new_model(recipe: Recipe, corpus: Corpus, tokenizer: Tokenizer, backbone: Backbone) -> FastModel:
    """An untrained fast path, which forecasts like the unigram."""
    torch.manual_seed(recipe.seed)
    codes = tokenizer.config.codes
    text = text_embeddings(backbone, list(range(min(1000, backbone.get_input_embeddings().num_embeddings))))
    size = float(text.square().mean().sqrt())
    vocabulary = Vocabulary(recipe.model.vocabulary, token_features(tokenizer), text.shape[1], size)
    patches = corpus.training_patches(_FREQUENCY_PATCHES_PER_CODE * codes, recipe.seed)
    vocabulary.log_frequency.copy_(
        log_frequencies(np.concatenate([*tokenizer.encode_stream(patches)]), codes)
    )
    model = FastModel(backbone, vocabulary, start_embedding(backbone)).to(text.device)
    if vocabulary.readout:
        random = np.random.default_rng(recipe.seed)
        windows = [corpus.training_window(random, recipe.fast.window_patches) for _ in range(32)]
        tokens = encode_windows(tokenizer, windows).to(text.device)
        with torch.no_grad():
            vocabulary.readout.calibrate(model.states(tokens)[tokens[:, 1:, 0] != IGNORE])
    return model


def embeddings_stage(
    recipe: Recipe, corpus: Corpus, tokenizer: Tokenizer, model: FastModel, accelerator: Accelerator
) -> Stage:
    config, device = recipe.fast, accelerator.device
    windows = held_out_patches(recipe, corpus)
    held_out = encode_windows(tokenizer, windows).to(device)
    is_target = target_mask(windows).to(device)

    def losses(step: int) -> Iterator[Tensor]:
        random = np.random.default_rng([recipe.seed, 1, step])
        batch = [
            corpus.training_window(random, config.window_patches) for _ in range(config.embeddings.batch)
        ]
        for own in config.embeddings.parts(batch, accelerator):
            nats = model(encode_windows(tokenizer, own).to(device))
            yield weighted_loss(nats, config.loss_weights, sum(len(window) - 1 for window in batch))

    @torch.no_grad()
    def validate() -> dict[str, float]:
        nats = torch.cat(
            [model(part) for part in held_out.split(config.embeddings.micro_batch or config.embeddings.batch)]
        )
        return describe_gain(model.vocabulary, nats[is_target], held_out[:, 1:][is_target])

    return Stage("embeddings", config.embeddings, model.vocabulary, losses, validate)


def held_out_patches(recipe: Recipe, corpus: Corpus) -> list[np.ndarray]:
    """The validation windows that are checked while training."""
    count, context = recipe.fast.validation_windows, recipe.model.sampling.context_patches
    return [to_patches(window) for window in corpus.mixed_validation_windows(count, context)]


def target_mask(windows: Sequence[np.ndarray]) -> Tensor:
    """[window, patch - 1]: which patches, from the second on, follow the origin of a validation window."""
    lengths = torch.tensor([len(window) for window in windows])[:, None]
    position = torch.arange(1, int(lengths.max()))
    return (position >= lengths - VALIDATION_PATCHES) & (position < lengths)


def describe_gain(vocabulary: Vocabulary, nats: Tensor, targets: Tensor) -> dict[str, float]:
    """Mean nats [N, type] saved against the training unigram."""
    unigram = -vocabulary.log_frequency[torch.arange(TOKENS_PER_PATCH), targets]
    gains = zip(TOKEN_TYPES, (unigram - nats).mean(0).tolist(), strict=True)
    return {f"nats gained on {kind}": gain for kind, gain in gains}
