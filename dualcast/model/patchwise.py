"""The trained part of a fast path in which a whole patch takes one position.

The backbone reads each patch's exact features, since tokens would only add rounding, and with it noise from
one day to the next. Tokens are what comes out.
"""

import numpy as np
import torch
from torch import Tensor, nn

from dualcast.config import SamplingConfig, VocabularyConfig
from dualcast.features.standardise import PATCH_FEATURES, SUMMARY_FEATURES, USUAL_VOLATILITY, patch_features
from dualcast.grammar import SHAPE_LEVELS, TOKENS_PER_PATCH
from dualcast.model.vocabulary import FEATURES, Affine, Vocabulary, rectify, token_shapes
from dualcast.ops.dynamics import Array
from dualcast.tokenizer import Tokenizer

_HIDDEN = 85
"""With the features themselves, 128 numbers lie between a patch and its embedding."""
_GIVEN = 4


def summary_features(points: Array) -> Array:
    """[..., PATCH_FEATURES] for patches of which only the summaries [..., 2] are known."""
    shape = *points.shape[:-1], PATCH_FEATURES
    features: Array = (
        np.zeros(shape, np.float32) if isinstance(points, np.ndarray) else points.new_zeros(shape)
    )
    drift = points[..., 0] / (1 + abs(points[..., 0]) / 6)
    features[..., 0] = 1
    features[..., 1] = (points[..., 1] - 2 * np.log(USUAL_VOLATILITY)).clip(-8, 8)
    features[..., 2], features[..., 3] = drift, abs(drift) - 0.7
    return features


def given_summary(drift: Tensor, surprise: Tensor) -> Tensor:
    """[..., _GIVEN]: what shape heads see of a summary. `surprise` is its log variance less the mean."""
    drift, surprise = 3 * torch.tanh(drift / 3), 4 * torch.tanh(surprise / 3)
    return torch.stack([drift, surprise, drift * surprise, drift.abs()], -1)


class PatchEmbedding(Vocabulary):
    positions = 1
    points: Tensor

    def __init__(self, config: VocabularyConfig, features: Tensor, width: int, embedding_size: float) -> None:
        super().__init__(config, features, width, embedding_size)
        self.register_buffer("points", torch.zeros(features.shape[1], 2))

    def adopt(self, tokenizer: Tokenizer, tokens: np.ndarray) -> None:
        super().adopt(tokenizer, tokens)
        self.points.copy_(tokenizer.summary_codebook)

    def _new_embedding(self, features: Tensor, width: int) -> nn.Module:
        emphasis = torch.full((PATCH_FEATURES + _HIDDEN, 1), 0.4)
        emphasis[:SUMMARY_FEATURES, 0] = torch.tensor([4, 2, 1.2, 1.2])
        emphasis[32:35] = 2
        parts = {
            "up": torch.randn(_HIDDEN, PATCH_FEATURES),
            "offset": 0.5 * torch.randn(_HIDDEN),
            "down": (emphasis * torch.randn(PATCH_FEATURES + _HIDDEN, width)).T.contiguous(),
            "shared": torch.randn(width),
        }
        return nn.ParameterDict({name: nn.Parameter(value) for name, value in parts.items()})

    def entry(self) -> tuple[Affine, Affine]:
        """Two layers from features to embeddings. The first passes them on, and rectifies the rest."""
        parts, passed = (
            dict(self.embedding.named_parameters()),
            torch.eye(PATCH_FEATURES, device=self.unit.device),
        )
        # Dividing by the fan-in here, not in the starting values, lets one learning rate suit every weight.
        first = Affine(torch.cat([passed, parts["up"] / 4]), torch.cat([0 * passed[0], parts["offset"]]))
        return first, Affine(parts["down"] * self.unit / 8, parts["shared"] * self.unit)

    def embed(self, tokens: Tensor, features: Tensor, start: Tensor) -> Tensor:
        """The first position has no features at all, so what it holds is learned."""
        return self._embed(nn.functional.pad(features, (0, 0, 1, 0)))

    def _embed(self, features: Tensor) -> Tensor:
        first, second = self.entry()
        hidden = nn.functional.linear(
            features, first.weight[PATCH_FEATURES:], first.bias[PATCH_FEATURES:]
        ).relu()
        return nn.functional.linear(torch.cat([features, hidden], -1), *second)

    def prompt_rows(self, tokenizer: Tokenizer) -> Tensor:
        """A token stands for the patch that it decodes to alone. A shape token's has the usual volatility."""
        shapes = USUAL_VOLATILITY * token_shapes(tokenizer).numpy()
        bars = np.stack([shapes, *np.full((2, *shapes.shape), np.nan, np.float32)])
        means = np.full((*shapes.shape[:2], 4), [1, *[USUAL_VOLATILITY**2] * 3], np.float32)
        decoded = patch_features(bars, means, SamplingConfig())
        features = np.concatenate([summary_features(tokenizer.summary_codebook.numpy())[None], decoded])
        rows = self._embed(torch.from_numpy(features).to(self.unit.device))
        return rows * self.unit / self.config.embedding_scale / rows.square().mean().sqrt()


class PatchVocabulary(PatchEmbedding):
    """From the state after a patch, small heads give the next one's S, L0, L1 and L2 in turn."""

    def __init__(self, config: VocabularyConfig, features: Tensor, width: int, embedding_size: float) -> None:
        super().__init__(config, features, width, embedding_size)
        self.summary_into_shapes = nn.Parameter(0.5 * torch.randn(SHAPE_LEVELS, _GIVEN, config.head_rank))
        self.shapes_into_shapes = nn.Parameter(torch.zeros(3, FEATURES, config.head_rank))

    def earlier_shapes(self) -> Tensor:
        """[3, code, rank]: what an L0 adds to the inputs of L1 and L2, and an L1 to that of L2."""
        return self.features[[1, 1, 2]] @ self.shapes_into_shapes / FEATURES**0.5

    def head_inputs(self, states: Tensor, tokens: Tensor) -> Tensor:
        assert self.readout is not None
        before, tokens = self.readout.linear(states.expand(-1, TOKENS_PER_PATCH, -1)), tokens.clamp_min(0)
        summary = rectify(before[:, 0])
        with torch.no_grad():
            weight, bias = self.heads()
            expected = nn.functional.linear(summary, weight[0], bias[0]).softmax(-1) @ self.points[:, 1]
            drift, log_variance = self.points[tokens[:, 0]].T
        given = given_summary(drift, log_variance - expected) @ self.summary_into_shapes
        shapes = rectify(before[:, 1:] + given.transpose(0, 1))
        into, first, second = self.earlier_shapes(), tokens[:, 1], tokens[:, 2]
        rows = nn.functional.embedding
        later = (
            shapes[:, 1] + rows(first, into[0]),
            shapes[:, 2] + rows(first, into[1]) + rows(second, into[2]),
        )
        return torch.stack([summary, shapes[:, 0], *later], 1)
