"""What each token means, as numbers. Embedding and head rows are learned maps of these features."""

import torch
from torch import Tensor
from torch.nn import functional as F

from dualcast.grammar import PATCH, SHAPE_LEVELS
from dualcast.tokenizer import Tokenizer
from dualcast.tokenizer.patches import renormalise

FEATURES = 2 * PATCH + 8


def token_features(tokenizer: Tokenizer) -> Tensor:
    """[type, code, FEATURES], each feature standardised over the codes.

    The first features are the codeword itself. The others are functions of it that bear on risk, which a
    short training run would not find by itself.
    """
    codec = tokenizer.codec
    shapes = [renormalise(codec.decoder(codebook)) for codebook in codec.codebooks]
    features = torch.stack([_regime_features(tokenizer.summary_codebook), *map(_shape_features, shapes)])
    return _standardise(features, dim=1)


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
    traits = [
        (shapes[:, 1:] * shapes[:, :-1]).mean(1),
        (shapes[:, 2:] * shapes[:, :-2]).mean(1),
        shapes.cumsum(1).square().mean(1).add(0.1).log(),
        shapes.abs().mean(1),
        shapes.pow(3).mean(1),
        shapes[:, -2:].mean(1),
        energy[:, -4:].mean(1).log(),
        energy[:, -8:].mean(1).log(),
    ]
    return torch.cat([shapes, energy.log(), torch.stack(traits, 1)], 1)
