"""The shape codec's weights, under the names that they are saved by. `ops.codec` has the arithmetic."""

import torch
from torch import Tensor, nn

from dualcast.config import TokenizerConfig
from dualcast.grammar import PATCH, SHAPE_LEVELS
from dualcast.ops.codec import CodecWeights, ProjectionWeights


class Projection(nn.Module):
    """It starts as the identity, where plain RVQ is already good."""

    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.direct = nn.Parameter(torch.eye(inputs, outputs))
        self.up = nn.Linear(inputs, hidden)
        self.down = nn.Parameter(torch.zeros(hidden, outputs))

    def weights(self) -> ProjectionWeights:
        return ProjectionWeights(self.direct, self.up.weight, self.up.bias, self.down)

    def forward(self, x: Tensor) -> Tensor:
        return self.weights()(x)


class ShapeCodec(nn.Module):
    codebooks: Tensor

    def __init__(self, config: TokenizerConfig) -> None:
        super().__init__()
        self.encoder = Projection(PATCH, config.hidden, config.latent)
        self.decoder = Projection(config.latent, config.hidden, PATCH)
        self.register_buffer("codebooks", torch.zeros(SHAPE_LEVELS, config.codes, config.latent))

    def weights(self) -> CodecWeights:
        return CodecWeights(self.encoder.weights(), self.decoder.weights(), self.codebooks)

    def codewords(self, codes: Tensor) -> Tensor:
        """The sum of the codewords of codes [..., level], as [..., latent]."""
        return self.weights().codewords(codes)

    def decode(self, codes: Tensor) -> Tensor:
        """The shapes [..., PATCH] that codes [..., level] stand for."""
        return self.weights().shapes(codes)
