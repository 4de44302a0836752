"""The trained part of the fast path: embeddings and heads for the financial tokens.

They live outside the backbone's own vocabulary, so no text can ever become a financial token. Their rows are
learned maps of what each token means, as numbers.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dualcast.config import VocabularyConfig
from dualcast.grammar import PATCH, SHAPE_LEVELS
from dualcast.grammar import TOKENS_PER_PATCH as TYPES
from dualcast.ops import head_loss
from dualcast.ops.codec import renormalise
from dualcast.storage import arrays_of
from dualcast.tokenizer import Tokenizer

FEATURES = 2 * PATCH + 8


def token_shapes(tokenizer: Tokenizer) -> Tensor:
    """[level, code, PATCH]: the shape that each token stands for alone."""
    return renormalise(tokenizer.codec.decoder(tokenizer.codec.codebooks))


def token_features(tokenizer: Tokenizer) -> Tensor:
    """[type, code, FEATURES], each feature standardised over the codes.

    The first features are the codeword itself. The others are functions of it that bear on risk, which a
    short training run would not find by itself.
    """
    shapes = token_shapes(tokenizer)
    features = torch.stack([_regime_features(tokenizer.summary_codebook), *map(_shape_features, shapes)])
    return _standardise(features, dim=1)


def log_frequencies(tokens: np.ndarray, codes: int) -> Tensor:
    """The unigram model of tokens [N, type], as log probabilities [type, code]."""
    counts = np.stack([np.bincount(column, minlength=codes) for column in tokens.T]) + 0.5
    return torch.from_numpy(np.log(counts / counts.sum(1, keepdims=True))).float()


def opposite_regimes(features: Tensor) -> Tensor:
    """For each summary token, the one with the same volatility and the opposite drift."""
    volatility, drift = features[0, :, :2].T
    return ((volatility[:, None] - volatility).abs() + (drift[:, None] + drift).abs()).argmin(1)


def starting_emphasis() -> Tensor:
    """[type, FEATURES]: each feature's starting weight in the embeddings. Finer levels matter less."""
    emphasis = torch.full((1 + SHAPE_LEVELS, FEATURES), 0.03)
    emphasis[0, :3] = torch.tensor([1.0, 0.3, 0.3])
    emphasis[1, :PATCH] = 0.08
    emphasis[1, 2 * PATCH :] = 0.15
    emphasis[2:] = 0.005
    emphasis[2:, :PATCH] = 0.02
    return emphasis


def _standardise(values: Tensor, dim: int) -> Tensor:
    return (values - values.mean(dim, keepdim=True)) / values.std(dim, keepdim=True).clamp_min(1e-6)


def _regime_features(points: Tensor) -> Tensor:
    drift = 2 * torch.asinh(points[:, 0] / 2)
    volatility = _standardise(points[:, 1], 0).clamp(-3.5, 3.5)
    size = torch.log1p(drift.square())
    plain = [volatility, drift, size, volatility**2, drift**2, drift.tanh(), volatility * size, drift**3]
    bumps = (-8 * (volatility[:, None] - torch.linspace(-3, 3, 24).to(points.device)).square()).exp()
    return F.pad(torch.cat([torch.stack(plain, 1), bumps], 1), (0, FEATURES - len(plain) - 24))


def _shape_features(shapes: Tensor) -> Tensor:
    energy = shapes.square() + 0.2
    moments = [
        (shapes[:, 1:] * shapes[:, :-1]).mean(1),
        (shapes[:, 2:] * shapes[:, :-2]).mean(1),
        shapes.cumsum(1).square().mean(1).add(0.1).log(),
        shapes.abs().mean(1),
        shapes.pow(3).mean(1),
        shapes[:, -2:].mean(1),
        energy[:, -4:].mean(1).log(),
        energy[:, -8:].mean(1).log(),
    ]
    return torch.cat([shapes, energy.log(), torch.stack(moments, 1)], 1)


_MAP_WIDTH = 32


class Affine(NamedTuple):
    """One linear layer for each token type: weight [type, out, in] and bias [type, out]."""

    weight: Tensor
    bias: Tensor


class RowMap(nn.Module):
    """Rows [type, code, width] from the tokens' features, so that near codewords get near rows.

    With `by_type`, the rows of each type also share a vector that marks it.
    """

    def __init__(self, width: int, emphasis: Tensor, by_type: bool) -> None:
        super().__init__()
        types = len(emphasis)
        self.shared = nn.Parameter(torch.randn(types, 1, width)) if by_type else 0.0
        self.direct = nn.Parameter(torch.randn(types, FEATURES, width) * emphasis[..., None] * FEATURES**0.5)
        self.up = nn.Parameter(torch.randn(types, FEATURES, _MAP_WIDTH))
        self.down = nn.Parameter(torch.zeros(types, _MAP_WIDTH, width))

    def forward(self, features: Tensor) -> Tensor:
        # Dividing by the fan-in here, not in the starting values, lets one learning rate suit every weight.
        features = features[: len(self.direct)] / FEATURES**0.5
        return self.shared + features @ self.direct + F.silu(features @ self.up) @ self.down / _MAP_WIDTH


class Readout(nn.Module):
    """A small network from the backbone's state to the head's input, one for each token type.

    Its first outputs are linear in the state and the rest are rectified. With them a head can place a
    narrow distribution anywhere on a wide range of volatility, which rows alone cannot.
    """

    mean: Tensor
    whitening: Tensor

    def __init__(self, width: int, rank: int, types: int = TYPES, bottleneck: int = 32) -> None:
        super().__init__()
        self.narrow = nn.Parameter(0.1 * torch.randn(types, bottleneck, width))
        if rank:  # Otherwise the heads begin at the bottleneck.
            self.widen = nn.Parameter(torch.randn(types, rank, bottleneck))
            self.offset = nn.Parameter(torch.zeros(types, rank))
        self.register_buffer("mean", torch.zeros(types, width))
        self.register_buffer("whitening", torch.ones(types, width))

    @torch.no_grad()
    def calibrate(self, states: Tensor) -> None:
        """Standardise the input by a sample of states [N, type or 1, width]."""
        self.mean.copy_(states.mean(0))
        spread = states.std(0)
        self.whitening.copy_(1 / (spread + 0.1 * spread.mean(-1, keepdim=True) + 1e-6))

    def folded(self) -> Affine:
        """Everything before the rectifier, as one layer."""
        weight = self.widen @ (self.narrow * self.whitening[:, None]) / self.narrow[0].numel() ** 0.5
        return Affine(weight, self.offset - (weight @ self.mean[..., None])[..., 0])

    def forward(self, states: Tensor) -> Tensor:
        """[N, type, width] to [N, type, rank]."""
        return rectify(self.linear(states))

    def linear(self, states: Tensor) -> Tensor:
        inputs = ((states - self.mean) * self.whitening).transpose(0, 1)
        outputs = inputs @ self.narrow.mT @ self.widen.mT / self.narrow[0].numel() ** 0.5
        return outputs.transpose(0, 1) + self.offset


def rectify(values: Tensor) -> Tensor:
    linear = values.shape[-1] // 4
    return torch.cat([values[..., :linear], values[..., linear:].relu()], -1)


class Vocabulary(nn.Module):
    """Each token takes a position in the backbone, as in the paper."""

    positions = TYPES
    """For each patch."""
    leads = 1
    """The coming patches whose tokens one state gives."""
    features: Tensor
    log_frequency: Tensor
    unit: Tensor
    width: Tensor

    def __init__(self, config: VocabularyConfig, features: Tensor, width: int, embedding_size: float) -> None:
        """`features` is [type, code, FEATURES]; `embedding_size` is the RMS of the backbone's embeddings."""
        super().__init__()
        self.config = config
        self.register_buffer("features", features)
        self.register_buffer("log_frequency", torch.zeros(features.shape[:2]))
        self.register_buffer("unit", torch.tensor(embedding_size * config.embedding_scale))
        self.register_buffer("width", torch.tensor(width))
        self.readout = self._new_readout(width) if config.head_rank else None
        embedding = self._new_embedding(features, width)
        head = self._new_head(config.head_rank or width)
        self.embedding: Any = embedding
        self.head: RowMap | nn.Parameter = head
        if config.free_rows:
            del self.embedding, self.head
            self.embedding, self.head = (nn.Parameter(rows(features).detach()) for rows in (embedding, head))

    def _new_readout(self, width: int) -> Readout:
        return Readout(width, self.config.head_rank)

    def _new_head(self, width: int) -> RowMap:
        return RowMap(width, torch.full((TYPES, FEATURES), 0.02), by_type=False)

    def adopt(self, tokenizer: Tokenizer, tokens: np.ndarray) -> None:
        """Keep what it needs of its tokenizer, and of a sample of training patches' tokens [N, type]."""
        self.log_frequency.copy_(log_frequencies(tokens, tokenizer.config.codes))

    def arrays(self) -> dict[str, np.ndarray]:
        """As they are saved."""
        return arrays_of(self.state_dict())

    def _new_embedding(self, features: Tensor, width: int) -> nn.Module:
        return RowMap(width, starting_emphasis(), by_type=True)

    def embed(self, tokens: Tensor, described: Tensor, start: Tensor) -> Tensor:
        """The backbone's inputs [window, 1 + patch * positions, width], the first of which is `start`.

        `tokens` is [window, patch, type], padded with ops.IGNORE, and `described` holds their features.
        """
        rows = self.embeddings()
        offsets = torch.arange(TYPES, device=tokens.device) * rows.shape[1]
        embedded = F.embedding((tokens.clamp_min(0) + offsets).flatten(1), rows.flatten(0, 1))
        return torch.cat([start.expand(len(tokens), 1, -1), embedded], 1)

    def prompt_rows(self, tokenizer: Tokenizer) -> Tensor:
        """[type, code, width]: the tokens among text, where rows many times a word's size would derail it."""
        return self.embeddings() / self.config.embedding_scale

    def embeddings(self) -> Tensor:
        """[type, code, width]"""
        return self._rows(self.embedding) * self.unit

    def heads(self) -> Affine:
        """The head of each token type. Its bias is the log frequency, so it starts near the unigram."""
        rows = self._rows(self.head)
        if (weight := self.config.drift_weight) < 1:
            summary = rows[0].lerp(rows[0, opposite_regimes(self.features)], (1 - weight) / 2)
            rows = torch.cat([summary[None], rows[1:]])
        return Affine(rows / rows.shape[-1] ** 0.5, self.log_frequency)

    def head_inputs(self, states: Tensor, tokens: Tensor) -> Tensor:
        """[N, type, rank] from the states [N, positions, width] that lead to the tokens [N, type]."""
        return self.readout(states) if self.readout else states

    def nats(self, states: Tensor, tokens: Tensor) -> Tensor:
        """Cross entropy [..., type] of tokens [..., 1, type], from states [..., positions, width]."""
        tokens = tokens.squeeze(-2)
        inputs = self.head_inputs(states.flatten(0, -3), tokens.flatten(0, -2))
        types = torch.arange(TYPES, device=tokens.device).repeat(len(inputs))
        return head_loss(inputs.flatten(0, 1), *self.heads(), types, tokens.flatten()).view(tokens.shape)

    def _rows(self, source: RowMap | nn.Parameter) -> Tensor:
        return source(self.features) if isinstance(source, RowMap) else source
