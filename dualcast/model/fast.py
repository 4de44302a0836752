"""The fast path as it is trained: financial tokens through the frozen backbone."""

import torch
from torch import Tensor, nn

from dualcast.grammar import TOKENS_PER_PATCH
from dualcast.model.backbone import Backbone
from dualcast.model.vocabulary import Vocabulary
from dualcast.ops import head_loss


class FastModel(nn.Module):
    start: Tensor

    def __init__(self, backbone: Backbone, vocabulary: Vocabulary, start: Tensor) -> None:
        super().__init__()
        self.backbone = backbone
        self.vocabulary = vocabulary
        self.register_buffer("start", start, persistent=False)

    def states(self, tokens: Tensor) -> Tensor:
        """For tokens [window, patch, type], the state before each token from the second patch on.

        The result is [window, patch - 1, type, width]. The first patch is context only, and
        ops.IGNORE pads the end of a short window.
        """
        rows = self.vocabulary.embeddings()
        offsets = torch.arange(TOKENS_PER_PATCH, device=tokens.device) * rows.shape[1]
        embedded = nn.functional.embedding((tokens.clamp_min(0) + offsets).flatten(1), rows.flatten(0, 1))
        inputs = torch.cat([self.start.expand(len(tokens), 1, -1), embedded[:, :-1]], 1)
        dtype = next(self.backbone.parameters()).dtype
        states = self.backbone(inputs_embeds=inputs.to(dtype), use_cache=False).last_hidden_state
        return states[:, TOKENS_PER_PATCH:].float().unflatten(1, (-1, TOKENS_PER_PATCH))

    def forward(self, tokens: Tensor) -> Tensor:
        """Nats of each token from the second patch on, [window, patch - 1, type]; 0 for padding."""
        return token_nats(self.vocabulary, self.states(tokens), tokens[:, 1:])


def token_nats(vocabulary: Vocabulary, states: Tensor, targets: Tensor) -> Tensor:
    """Cross entropy of targets [..., type] under the restricted softmax, from states [..., type, width]."""
    inputs = vocabulary.head_inputs(states.flatten(0, -3))
    types = torch.arange(TOKENS_PER_PATCH, device=targets.device).repeat(len(inputs))
    return head_loss(inputs.flatten(0, 1), *vocabulary.heads(), types, targets.flatten()).view(targets.shape)


def weighted_loss(nats: Tensor, weights: tuple[float, ...], patches: int) -> Tensor:
    """Equation 4: the weighted sum of each type's mean cross entropy over `patches` target patches."""
    return nats.flatten(0, -2).sum(0) @ nats.new_tensor(weights) / patches
