"""Token trajectories through the backbone, with the distribution behind every token.

A shape token is drawn by speculative sampling: a draft comes from a fixed distribution q, is kept with
probability min(1, p / q), and is otherwise replaced by a draw from what p has beyond q. The result follows
the model's p exactly. Every random number is fixed beforehand, so a token is a plain function of the tokens
before it. One pass therefore tries a whole patch of drafts, and a patch that comes back unchanged is final.
Decoding one token a pass evaluates the same function, and gives the same tokens.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dualcast.decode.branches import (
    Branches,
    Decoder,
    Heads,
    Prompts,
    inverse_cdf,
    over_trajectories,
    shifted,
    sobol,
)
from dualcast.decode.graphs import padded
from dualcast.decode.runners import Runner
from dualcast.features.standardise import Past
from dualcast.grammar import TOKENS_PER_PATCH as TYPES
from dualcast.model.vocabulary import Vocabulary
from dualcast.ops.backends import beside_torch
from dualcast.ops.paths import Distributions
from dualcast.tokenizer import Tokenizer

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


class _Work(NamedTuple):
    """One call's state. Its first axis runs over all trajectories of all series, and any padding."""

    branches: Branches
    key: Hashable
    sampled: bool
    tokens: Tensor
    drafts: Tensor
    probabilities: Tensor
    uniforms: Tensor
    progress: Tensor
    """The patch at which each trajectory stands."""


class TokenDecoder(Decoder):
    def __init__(
        self, runner: Runner, vocabulary: Vocabulary, start: Tensor, tokenizer: Tokenizer, count: int
    ) -> None:
        """`count` is the number of trajectories."""
        super().__init__(runner)
        self.series_at_once, self._graphs = runner.series_at_once, runner.graphs
        self._points, self._count = tokenizer.summary_codebook.to(start.device), count
        self._encode = tokenizer.operator().encode
        with torch.no_grad():
            table = torch.cat([vocabulary.embeddings().flatten(0, 1), start[None]])
        self._embed, self._embeddings = (
            partial(F.embedding, weight=table),
            table[:-1].unflatten(0, (TYPES, -1)),
        )
        self._heads = Heads(vocabulary)
        self.draft = vocabulary.log_frequency.softmax(-1)
        """[type, code]: the unigram, from which shape tokens are drafted."""
        self._types = torch.arange(TYPES, device=start.device)

    def greedy(self, past: Past, patches: int) -> tuple[np.ndarray, np.ndarray]:
        histories = past.standardised.tokens(self._encode)
        with self._lock:
            work, _ = self._decode(histories, patches, None, False)
            chosen = self._graphs(("chosen", work.key), lambda: [work.tokens, work.probabilities.amax(-1)])
            tokens, probabilities = (own[: len(histories)].copy() for own in chosen())
        return tokens, probabilities

    def generate(
        self, histories: Sequence[Tensor], patches: int, uniforms: Tensor | None, speculate: bool = True
    ) -> Trajectories:
        """Continue each history [patch, type]. The arguments and the results are on the CPU.

        `uniforms` is [series, trajectory, patches, type, 3]; None asks for the one greedy trajectory.
        """
        count = 1 if uniforms is None else uniforms.shape[1]
        with self._lock:
            work, passes = self._decode([own.numpy() for own in histories], patches, uniforms, speculate)
            tokens, drafts, probabilities = (
                own[: len(histories) * count].cpu().unflatten(0, (-1, count))
                for own in (work.tokens, work.drafts, work.probabilities)
            )
        kept = None if uniforms is None else (tokens == drafts)[..., 1:].float().mean().item()
        return Trajectories(tokens, probabilities, passes, kept)

    def _begin(self, past: Past, patches: int, seed: int) -> tuple[Hashable, Callable[[], Distributions]]:
        uniforms = torch.stack(
            [
                trajectory_uniforms(seed, own, self._count, patches)
                for own in past.standardised.tokens(self._encode)
            ]
        )
        work, _ = self._decode(past.standardised.tokens(self._encode), patches, uniforms, True)

        def distributions() -> Distributions:
            tokens, shares = (
                own.unflatten(0, (-1, self._count)) for own in (work.tokens, work.probabilities)
            )
            nodes, fine = self._points[tokens[..., 0].mT], over_trajectories(shares[..., 2:, :])
            summaries, coarse = shares.transpose(1, 2).unbind(3)[:2]
            return Distributions(summaries, nodes, coarse, nodes, fine)

        return work.key, distributions

    @torch.no_grad()
    @beside_torch()
    def _decode(
        self, histories: Sequence[np.ndarray], patches: int, uniforms: Tensor | None, speculate: bool
    ) -> tuple[_Work, int]:
        """The finished work, and the passes that it took."""
        count, (_, codes, width) = 1 if uniforms is None else uniforms.shape[1], self._embeddings.shape
        ids = [np.r_[TYPES * codes, (own + codes * np.arange(TYPES)).ravel()] for own in histories]
        prompts = Prompts(np.concatenate(ids), self._embed, width)
        branches = Branches(self.runner, prompts, list(map(len, ids)), count, patches * TYPES)
        work = self._new_work(branches, count, patches, uniforms is not None)
        draws = [] if uniforms is None else [padded(uniforms.numpy(), len(branches.states))]
        self._graphs(("draft", work.key), partial(self._draft, work), *draws)

        real = len(histories) * count
        if not (speculate and work.sampled and real <= self.runner.most_speculating):
            for position in range(patches * TYPES - 1):
                self._graphs((position % TYPES, work.key), partial(self._next_token, work, position % TYPES))
            return work, patches * TYPES
        for passes in itertools.count(1):
            progress = self._graphs(("patch", work.key), partial(self._try_patch, work))
            # No trajectory can finish sooner, so until then the host does not wait for the device.
            if passes >= patches and progress()[0][:real].min() == patches:
                break
        return work, 1 + passes

    def _new_work(self, branches: Branches, count: int, patches: int, sampled: bool) -> _Work:
        key, shape = (branches.key, patches, sampled), (len(branches.states) * count, patches, TYPES)

        def make() -> list[Tensor]:
            integers, floats = self._types.new_zeros, self.draft.new_zeros
            probabilities, uniforms = floats(*shape, self.draft.shape[1]), floats(*shape, 3)
            return [integers(shape), integers(shape), probabilities, uniforms, integers(shape[0])]

        return _Work(branches, key, sampled, *self._graphs.hold(key, make))

    def _draft(self, work: _Work, uniforms: Tensor | None = None) -> None:
        """Draft every shape token, and draw the first summary tokens."""
        if uniforms is not None:
            picks = work.uniforms.copy_(uniforms.flatten(0, 1))[..., PICK].flatten(0, 1).T.contiguous()
            work.drafts.copy_(inverse_cdf(self.draft, picks).T.reshape(work.drafts.shape))
        work.tokens.copy_(work.drafts)
        states = work.branches.states.repeat_interleave(len(work.tokens) // len(work.branches.states), 0)
        self._draw(work, states, torch.arange(len(states), device=states.device), work.progress.zero_(), 0)

    def _draw(self, work: _Work, states: Tensor, which: Tensor, patch: Tensor, kind: int) -> None:
        """Set the tokens of one type in the given trajectories and patches, from the states before them."""
        uniforms = work.uniforms[which, patch, kind] if work.sampled else None
        picks = uniforms[:, PICK] if uniforms is not None and kind == 0 else None
        tokens, model = self._heads.draw(states, kind, picks)
        if uniforms is not None and kind > 0:
            tokens = correct_drafts(model, self.draft[None, kind], work.drafts[which, patch, kind], uniforms)
        work.tokens[which, patch, kind] = tokens
        work.probabilities[which, patch, kind] = model

    def _next_token(self, work: _Work, kind: int) -> None:
        """Feed every trajectory its token of this type, and draw the one after it."""
        everyone, patch = torch.arange(len(work.tokens), device=work.tokens.device), work.progress
        embeddings = self._embeddings[kind, work.tokens[everyone, patch, kind][:, None]]
        states = work.branches.run(embeddings, patch[:, None] * TYPES + kind)[:, 0]
        if kind == TYPES - 1:
            patch += 1
        self._draw(work, states, everyone, patch, (kind + 1) % TYPES)

    def _try_patch(self, work: _Work) -> list[Tensor]:
        """Each trajectory moves at its own pace, so one that loses a draft does not hold back the others.

        In a graph, one that has finished tries its last patch again, and finds it unchanged.
        """
        last = work.tokens.shape[1] - 1
        live = self._graphs.live(work.progress <= last)
        patch = work.progress[live].clamp_max(last)
        tried = work.tokens[live, patch]
        offsets = patch[:, None] * TYPES + self._types
        states = work.branches.run(self._embeddings[self._types, tried], offsets, live)
        # The next summary token is drawn again if this patch changes. After the last patch there is
        # none: the draw lands on that patch's own summary token, which is then put back.
        own_summary = work.probabilities[live, patch, 0]
        self._draw(work, states[:, -1], live, (patch + 1).clamp_max(last), 0)
        work.tokens[live, patch, 0], work.probabilities[live, patch, 0] = tried[:, 0], own_summary
        for kind in range(1, TYPES):
            self._draw(work, states[:, kind - 1], live, patch, kind)
        same = work.tokens[live, patch] == tried
        work.progress[live] = patch + (same[:, :-1].all(1) & (same[:, -1] | (patch == last)))
        return [work.progress]
