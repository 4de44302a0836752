"""Token trajectories through the backbone, with the distribution behind every token.

A shape token is drawn by speculative sampling: a draft comes from a fixed distribution q, is kept with
probability min(1, p / q), and is otherwise replaced by a draw from what p has beyond q. The result follows
the model's p exactly. Every random number is fixed beforehand, so a token is a plain function of the tokens
before it. One pass therefore tries a whole patch of drafts, and a patch that comes back unchanged is final.
Decoding one token a pass evaluates the same function, and gives the same tokens.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dualcast.decode.branches import Branches, Heads, inverse_cdf, over_trajectories, shifted, sobol
from dualcast.decode.runners import Runner
from dualcast.grammar import TOKENS_PER_PATCH as TYPES
from dualcast.model.vocabulary import Vocabulary
from dualcast.model.whitening import Past
from dualcast.ops.backends import beside_torch
from dualcast.ops.paths import Distributions

_BLOCK = 4
PICK, ACCEPT, REPLACE = range(3)
"""The three uniform numbers of each token. A summary token uses only the first."""


class Trajectories(NamedTuple):
    tokens: Tensor
    """[series, trajectory, patch, type]"""
    probabilities: Tensor
    """[series, trajectory, patch, type, code]: what each token was drawn from."""
    passes: int
    """Through the backbone, with the one that reads the histories."""
    acceptance: float | None
    """The share of drafts that were kept; None for greedy decoding."""


def trajectory_uniforms(seed: int, history: np.ndarray, count: int, patches: int) -> Tensor:
    """[count, patch, type, 3], whose picks spread evenly over the trajectories.

    So few trajectories err, and numbers from a series' own tokens keep one series' error from being all
    series'. They come in blocks of patches, so that those of a shorter horizon begin those of a longer one.
    """
    random, blocks = np.random.default_rng([int(seed), *history.ravel().tolist()]), []
    points = sobol(count, TYPES * _BLOCK).reshape(count, TYPES, _BLOCK).swapaxes(1, 2)
    for _ in range(0, patches, _BLOCK):
        others = random.random((count, _BLOCK, TYPES, 2), np.float32)
        blocks.append(np.concatenate([shifted(points, random)[..., None], others], -1))
    return torch.from_numpy(np.concatenate(blocks, 1)[:, :patches])


def correct_drafts(model: Tensor, draft: Tensor, drafts: Tensor, uniforms: Tensor) -> Tensor:
    """Turn drafts [...] from `draft` [..., code] into draws from `model` [..., code]; uniforms [..., 3]."""
    p, q = (probabilities.take_along_dim(drafts[..., None], -1)[..., 0] for probabilities in (model, draft))
    # Rounding can leave p below q everywhere. The trace of p then keeps the replacement a draw from p.
    excess = (model - draft).clamp_min(0) + 1e-7 * model
    replacements = inverse_cdf(excess, uniforms[..., REPLACE, None])[..., 0]
    return torch.where(uniforms[..., ACCEPT] * q < p, drafts, replacements)


@dataclass(frozen=True)
class _Work:
    """One call's state. Its first axis runs over all trajectories of all series."""

    tokens: Tensor
    probabilities: Tensor
    uniforms: Tensor | None
    drafts: Tensor
    branches: Branches


class TokenDecoder:
    def __init__(
        self, runner: Runner, vocabulary: Vocabulary, start: Tensor, points: Tensor, count: int
    ) -> None:
        """`points` is the summary codebook, and `count` the number of trajectories."""
        self.runner, self.series_at_once = runner, runner.series_at_once
        self._points, self._count = points.cpu().numpy(), count
        with torch.no_grad():
            self._embeddings = vocabulary.embeddings()
        self._heads = Heads(vocabulary)
        self.draft = vocabulary.log_frequency.softmax(-1)
        """[type, code]: the unigram, from which shape tokens are drafted."""
        self._start = start[None]
        self._types = torch.arange(TYPES, device=start.device)
        self._lock = threading.Lock()

    def distributions(self, past: Past, patches: int, seed: int) -> Distributions:
        uniforms = torch.stack([trajectory_uniforms(seed, own, self._count, patches) for own in past.tokens])
        drawn = self.generate(list(map(torch.from_numpy, past.tokens)), patches, uniforms)
        shares = drawn.probabilities.transpose(1, 2).cpu().numpy()
        nodes = self._points[drawn.tokens[..., 0].transpose(1, 2).cpu().numpy()]
        fine = over_trajectories(shares[..., 2:, :].swapaxes(1, 2))
        return Distributions(shares[..., 0, :], nodes, shares[..., 1, :], nodes, fine)

    def greedy(self, past: Past, patches: int) -> np.ndarray:
        """The likeliest token each time, [series, patch, type]."""
        return (
            self.generate(list(map(torch.from_numpy, past.tokens)), patches, None).tokens[:, 0].cpu().numpy()
        )

    @torch.no_grad()
    @beside_torch()
    def generate(
        self, histories: Sequence[Tensor], patches: int, uniforms: Tensor | None, speculate: bool = True
    ) -> Trajectories:
        """Continue each history [patch, type].

        `uniforms` is [series, trajectory, patches, type, 3]; None asks for the one greedy trajectory.
        """
        count = 1 if uniforms is None else uniforms.shape[1]
        with self._lock:
            work = self._begin(histories, count, patches, uniforms)
            by_patch = speculate and uniforms is not None and len(work.tokens) <= self.runner.most_speculating
            passes = 1 + (self._patch_by_patch(work) if by_patch else self._token_by_token(work))
        kept = None if uniforms is None else (work.tokens == work.drafts)[..., 1:].float().mean().item()
        tokens, probabilities = (x.unflatten(0, (-1, count)) for x in (work.tokens, work.probabilities))
        return Trajectories(tokens, probabilities, passes, kept)

    def _read(self, histories: Sequence[Tensor], count: int, room: int) -> Branches:
        device = self._start.device
        embedded = [self._embeddings[self._types, tokens.to(device)].flatten(0, 1) for tokens in histories]
        prompts = torch.cat([part for own in embedded for part in (self._start, own)])
        return Branches(self.runner, prompts, [1 + len(own) for own in embedded], count, room)

    def _begin(self, histories: Sequence[Tensor], count: int, patches: int, uniforms: Tensor | None) -> _Work:
        """Read each history once, draft every shape token, and draw the first summary tokens."""
        device, total = self._start.device, len(histories) * count
        branches = self._read(histories, count, patches * TYPES)
        drafts = torch.zeros(total, patches, TYPES, dtype=torch.int64, device=device)
        if uniforms is not None:
            uniforms = uniforms.flatten(0, 1).to(device)
            picks = uniforms[..., PICK].flatten(0, 1).T.contiguous()
            drafts = inverse_cdf(self.draft, picks).T.reshape(drafts.shape)
        probabilities = torch.zeros(*drafts.shape, self.draft.shape[1], device=device)
        work = _Work(drafts.clone(), probabilities, uniforms, drafts, branches)
        self._draw(
            work, branches.states.repeat_interleave(count, 0), torch.arange(total, device=device), 0, 0
        )
        return work

    def _draw(self, work: _Work, states: Tensor, which: Tensor, patch: Tensor | int, kind: int) -> None:
        """Set the tokens of one type in the given trajectories and patches, from the states before them."""
        uniforms = None if work.uniforms is None else work.uniforms[which, patch, kind]
        picks = uniforms[:, PICK] if uniforms is not None and kind == 0 else None
        tokens, model = self._heads.draw(states, kind, picks)
        if uniforms is not None and kind > 0:
            tokens = correct_drafts(model, self.draft[None, kind], work.drafts[which, patch, kind], uniforms)
        work.tokens[which, patch, kind] = tokens
        work.probabilities[which, patch, kind] = model

    def _token_by_token(self, work: _Work) -> int:
        everyone = torch.arange(len(work.tokens), device=work.tokens.device)
        passes = work.tokens[0].numel() - 1
        for position in range(passes):
            patch, kind = divmod(position, TYPES)
            states = work.branches.run(self._embeddings[kind, work.tokens[:, patch, kind, None]], position)[
                :, 0
            ]
            self._draw(work, states, everyone, *divmod(position + 1, TYPES))
        return passes

    def _patch_by_patch(self, work: _Work) -> int:
        """Each trajectory moves at its own pace, so one that loses a draft does not hold back the others."""
        total, patches = work.tokens.shape[:2]
        live = torch.arange(total, device=work.tokens.device)
        progress = torch.zeros_like(live)
        passes = 0
        while len(live):
            patch = progress[live]
            tried = work.tokens[live, patch]
            offsets = patch[:, None] * TYPES + self._types
            states = work.branches.run(self._embeddings[self._types, tried], offsets, live)
            # The next summary token is drawn again if this patch changes. After the last patch there is
            # none: the draw lands on that patch's own summary token, which is then put back.
            is_last = patch == patches - 1
            own_summary = work.probabilities[live, patch, 0]
            self._draw(work, states[:, -1], live, torch.where(is_last, patch, patch + 1), 0)
            work.tokens[live, patch, 0], work.probabilities[live, patch, 0] = tried[:, 0], own_summary
            for kind in range(1, TYPES):
                self._draw(work, states[:, kind - 1], live, patch, kind)
            same = work.tokens[live, patch] == tried
            progress[live] = patch + (same[:, :-1].all(1) & (same[:, -1] | is_last))
            passes += 1
            # No trajectory can finish sooner, so until then the host does not wait for the device.
            if passes >= patches:
                live = (progress < patches).nonzero()[:, 0]
        return passes
