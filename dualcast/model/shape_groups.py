"""Groups of like shapes, among which a one-pass model's heads choose.

A group holds the tokens of some training patches, so L0, L1 and L2 keep their dependence. Groups come in
pairs of opposite sign, numbered from the most negative skew to the most positive.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dualcast.grammar import PATCH, SHAPE_LEVELS
from dualcast.ops.heads import GROUP_SIZE, GROUPS

_PAIRS, _ROUNDS = GROUPS // 2, 20
_UNSEEN = 0.2
"""The share of a group's L0 tokens that is spread over all of them, since its table is only a sample."""


class ShapeGroups(nn.Module):
    words: Tensor
    """[level, code, PATCH]: about what each token adds to a shape."""
    centres: Tensor
    shares: Tensor
    tokens: Tensor
    """[group, shape, level]"""

    def __init__(self, codes: int) -> None:
        super().__init__()
        self.register_buffer("words", torch.zeros(SHAPE_LEVELS, codes, PATCH))
        self.register_buffer("centres", torch.zeros(_PAIRS, 6))
        self.register_buffer("shares", torch.full((GROUPS,), 1 / GROUPS))
        self.register_buffer("tokens", torch.zeros(GROUPS, GROUP_SIZE, SHAPE_LEVELS, dtype=torch.int32))

    @torch.no_grad()
    def fit(self, words: Tensor, tokens: Tensor) -> None:
        """By k-means on training patches' tokens [N, level]."""
        self.words.copy_(words)
        _, points = self._describe(tokens)
        centres = points[torch.arange(_PAIRS) * len(points) // _PAIRS]
        for _ in range(_ROUNDS):
            members = F.one_hot(torch.cdist(points, centres).argmin(1), _PAIRS).float()
            centres = (members.T @ points + centres) / (members.sum(0)[:, None] + 1)
        self.centres.copy_(centres[centres[:, 0].argsort()])
        groups, first_bars = self(tokens), self._shapes(tokens)[:, 0]
        self.shares.copy_(groups.bincount(minlength=GROUPS) / len(groups))
        for group in groups.unique().tolist():
            # Evenly spread over the first bar, whose distribution is read from these.
            own = tokens[groups == group][first_bars[groups == group].argsort(stable=True)]
            self.tokens[group] = own[(2 * torch.arange(GROUP_SIZE) + 1) * len(own) // (2 * GROUP_SIZE)]

    def forward(self, tokens: Tensor) -> Tensor:
        """The group of each of tokens [N, level]."""
        rises, points = self._describe(tokens)
        nearest = (points[:, None] - self.centres).square().sum(-1).argmin(1)
        return torch.where(rises, _PAIRS + nearest, _PAIRS - 1 - nearest)

    def first_levels(self, frequencies: Tensor) -> Tensor:
        """[group, code]: the distribution of L0 in each, given that [code] of all training patches."""
        seen = self.tokens[..., 0].long()
        counts = (
            torch.zeros_like(frequencies)
            .expand(GROUPS, -1)
            .scatter_add(1, seen, torch.ones_like(seen).float())
        )
        return (1 - _UNSEEN) / GROUP_SIZE * counts + _UNSEEN * frequencies

    def _shapes(self, tokens: Tensor) -> Tensor:
        return F.layer_norm(self.words.take_along_dim(tokens.T[..., None], 1).sum(0), [PATCH])

    def _describe(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each is skewed upwards, and what matters to a forecast of the one of its pair that is."""
        shapes = self._shapes(tokens)
        skew, early = shapes.pow(3).mean(1), 0.5 ** (torch.arange(PATCH, device=shapes.device) / 3)
        shapes = shapes * torch.where(skew >= 0, 1, -1)[:, None]
        # Its skew, how early its variance comes, how few bars hold it, its first bar and its first move.
        # The weights give each about the say that served best on validation.
        points = [
            1.3 * skew.abs(),
            1.8 * (shapes.square() @ early + 0.3).log(),
            9 * shapes.abs().mean(1),
            0.7 * shapes[:, 0],
            1.25 * shapes[:, 0].abs(),
            0.35 * shapes @ early,
        ]
        return skew >= 0, torch.stack(points, 1)
