"""The fast path as it is trained: windows of patches through the frozen backbone, and equation 4."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from dualcast.config import SamplingConfig
from dualcast.decode.branches import Branches
from dualcast.decode.runners import Runner
from dualcast.features.standardise import SUMMARY_FEATURES, Returns, standardise
from dualcast.grammar import PATCH, TOKENS_PER_PATCH
from dualcast.model.backbone import Backbone
from dualcast.model.vocabulary import Vocabulary
from dualcast.ops import IGNORE
from dualcast.tokenizer import Tokenizer

_SHAPELESS = 0.4
"""The share of training windows that lose their shapes from some patch on, as a trajectory has none."""


class Batch(NamedTuple):
    """Windows, padded at the end. Each one's first patch is context only."""

    tokens: Tensor
    """[window, patch, type], with ops.IGNORE for padding."""
    features: Tensor
    """[window, patch, feature]"""

    @classmethod
    def of(
        cls, windows: Sequence[Returns], tokenizer: Tokenizer, config: SamplingConfig, device: torch.device
    ) -> Self:
        patches = standardise(
            windows, config, max(len(own.returns) for own in windows) // PATCH, to_forecast=False
        )
        tokens = np.full((*patches.is_real.shape, TOKENS_PER_PATCH), IGNORE)
        tokens[patches.is_real] = tokenizer.operator().encode(patches.values[patches.is_real])
        return cls(torch.from_numpy(tokens).to(device), torch.from_numpy(patches.features()).to(device))

    @property
    def lengths(self) -> Tensor:
        return (self.tokens[..., 0] != IGNORE).sum(1)

    def shapeless(self, draws: np.ndarray) -> Self:
        """Some windows without their later shapes, as uniform draws [window] decide."""
        cuts = 1 + torch.from_numpy(draws).to(self.tokens.device) / _SHAPELESS * (self.lengths - 1)
        features = self.features.clone()
        features[..., SUMMARY_FEATURES:] *= (
            torch.arange(features.shape[1], device=cuts.device) < cuts[:, None]
        )[..., None]
        return self._replace(features=features)

    def ahead(self, leads: int) -> Tensor:
        """[window, patch - 1, lead, type]: the tokens that follow each patch but the last, or ops.IGNORE.

        Far leads are dear and teach little, so they count after only every second, fourth or eighth patch.
        """
        tokens = (
            nn.functional.pad(self.tokens[:, 1:], (0, 0, 0, leads - 1), value=IGNORE).unfold(1, leads, 1).mT
        )
        patch, lead = np.indices(tokens.shape[1:3])
        skipped = (patch + lead) % 2 ** np.log2(np.maximum(lead, 1)).astype(int) > 0
        return tokens.masked_fill(torch.from_numpy(skipped[..., None]).to(tokens.device), IGNORE)

    def targets(self, last: int = 0) -> Tensor:
        """[window, patch - 1]: each window's `last` patches, or by default all but its first."""
        lengths, at = self.lengths[:, None], torch.arange(1, self.tokens.shape[1], device=self.tokens.device)
        return (at < lengths) & (at >= (lengths - last if last else 0))


class FastNetwork(nn.Module):
    start: Tensor

    def __init__(self, backbone: Backbone, vocabulary: Vocabulary, start: Tensor) -> None:
        super().__init__()
        self.backbone, self.vocabulary = backbone, vocabulary
        self.register_buffer("start", start, persistent=False)

    def states(self, batch: Batch, runner: Runner | None = None) -> Tensor:
        """[window, patch - 1, positions, width]: the states that lead to each patch from the second on.

        They come from transformers, with gradients, or else from a `runner`.
        """
        inputs, positions = self.vocabulary.embed(*batch, self.start)[:, :-1], self.vocabulary.positions
        if runner is None:
            dtype = next(self.backbone.parameters()).dtype
            states = self.backbone(inputs_embeds=inputs.to(dtype), use_cache=False).last_hidden_state
        else:
            lengths = [inputs.shape[1]] * len(inputs)
            states = Branches(runner, inputs.flatten(0, 1), lengths, 0, 0, every=True).states.view(
                inputs.shape
            )
        return states[:, positions:].float().unflatten(1, (-1, positions))

    def taught(self, batch: Batch, draws: np.ndarray) -> Batch:
        """A model with trajectories must learn to do without shapes, which they lack."""
        return batch if self.vocabulary.config.one_pass else batch.shapeless(draws)

    def forward(self, batch: Batch, runner: Runner | None = None) -> Tensor:
        """Nats of each token from the second patch on, [window, patch - 1, type]; 0 for padding."""
        return self.vocabulary.nats(self.states(batch, runner), batch.ahead(self.vocabulary.leads))


def weighted_loss(nats: Tensor, weights: tuple[float, ...], patches: int) -> Tensor:
    """Equation 4: the weighted sum of each type's mean cross entropy over `patches` target patches."""
    return nats.flatten(0, -2).sum(0) @ nats.new_tensor(weights) / patches
