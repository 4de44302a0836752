"""Writing replies on a runner. The grammar is enforced at each token, so a reply always parses."""

import threading
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dualcast.decode.branches import Branches, Heads, inverse_cdf
from dualcast.decode.runners import Runner
from dualcast.grammar import REVISED_PATCHES
from dualcast.grammar import TOKENS_PER_PATCH as TYPES
from dualcast.model.adapter import Tilt
from dualcast.ops.backends import beside_torch
from dualcast.slow.policy import FORECAST_TOKENS, Language, Question, Regimes, Reply
from dualcast.slow.prompt import Turn


class Written(NamedTuple):
    reply: Reply
    text_nats: np.ndarray
    forecast_nats: np.ndarray
    """[patch, type]"""
    regimes: np.ndarray
    """[patch, code]: the distribution behind each summary token."""


class Text(NamedTuple):
    ids: list[int]
    closed: bool
    nats: np.ndarray


class Replies:
    """Prompts of ids, each with `count` replies that grow by up to `room` tokens."""

    def __init__(
        self, runner: Runner, language: Language, prompts: Sequence[list[int]], count: int, room: int
    ) -> None:
        self._embed = language.embed
        ids = torch.tensor([token for prompt in prompts for token in prompt], device=language.device)
        self._branches = Branches(runner, self._embed(ids), list(map(len, prompts)), count, room)
        self.states = self._branches.states.repeat_interleave(count, 0).float()
        """[reply, width]: after each reply's last token."""
        self._total = torch.zeros_like(self.states)
        self._lengths = ids.new_zeros(len(self.states), 1)

    def feed(self, ids: Tensor, which: Tensor | slice = slice(None)) -> None:
        """Append ids [reply, n] to the chosen replies."""
        offsets = self._lengths[which] + torch.arange(ids.shape[1], device=ids.device)
        states = self._branches.run(self._embed(ids), offsets, which).float()
        self.states[which] = states[:, -1]
        self._total[which] += reduce(torch.add, states.unbind(1))
        self._lengths[which] += ids.shape[1]

    def mean_states(self) -> Tensor:
        """[reply, width]: over all that was fed."""
        return self._total / self._lengths


class Writer:
    """Uniforms in [0, 1) decide each token; without them the likeliest is taken."""

    def __init__(
        self,
        language: Language,
        regimes: Regimes,
        runner: Runner,
        text_logits: Callable[[Tensor], Tensor],
        tilt: Tilt | None = None,
    ) -> None:
        self.language, self.runner = language, runner
        self._regimes, self._text_logits, self._tilt = regimes, text_logits, tilt
        self._heads = None if tilt else Heads(language.vocabulary)
        self._lock = threading.Lock()

    @torch.no_grad()
    @beside_torch()
    def texts(
        self, prompts: Sequence[list[int]], turn: Turn, most: int, uniforms: Tensor, temperature: float
    ) -> list[Text]:
        """Only text, of up to `most` tokens for each prompt. `uniforms` is [prompt, most]."""
        with self._lock:
            return self._text(
                Replies(self.runner, self.language, prompts, 1, most), turn, most, uniforms, temperature
            )

    @torch.no_grad()
    @beside_torch()
    def write(
        self, questions: Sequence[Question], uniforms: Tensor | None = None, *, central: bool = False
    ) -> list[Written]:
        """A reply to each question, or a group for uniforms [question, reply, rationale + forecast tokens].

        A `central` summary token is the nearest to its distribution's mean. The likeliest carries a drift.
        """
        prompter, device = self.language.prompter, self.language.device
        turn, most = prompter.turn, prompter.config.rationale_tokens
        count = 1 if uniforms is None else uniforms.shape[1]
        draws = (
            (None, None)
            if uniforms is None
            else uniforms.flatten(0, 1).to(device).split([most, FORECAST_TOKENS], 1)
        )
        anchors = torch.stack([question.anchor for question in questions]).repeat_interleave(count, 0)
        with self._lock:
            room = most + len(turn.closing) + FORECAST_TOKENS
            replies = Replies(self.runner, self.language, [own.prompt for own in questions], count, room)
            texts = self._text(replies, turn, most, draws[0])
            replies.feed(torch.tensor(turn.closing, device=device).expand(len(texts), -1))
            tokens, shares = self._forecast(replies, anchors.to(device).float(), draws[1], central)
        nats = -np.log(np.take_along_axis(shares, tokens[..., None], -1)[..., 0].clip(1e-38))
        return [
            Written(Reply(text.ids, text.closed, tokens[at]), text.nats, nats[at], shares[at, :, 0].copy())
            for at, text in enumerate(texts)
        ]

    def _text(
        self, replies: Replies, turn: Turn, most: int, uniforms: Tensor | None, temperature: float = 1.0
    ) -> list[Text]:
        bias, device, total = self.language.text_bias(turn), self.language.device, len(replies.states)
        words, nats = (
            torch.full((total, most), turn.stop, device=device),
            torch.zeros(total, most, device=device),
        )
        live = torch.arange(total, device=device)
        for position in range(most):
            scores = ((self._text_logits(replies.states[live]) + bias) / temperature).log_softmax(-1)
            if uniforms is None:
                chosen = scores.argmax(-1, keepdim=True)
            else:
                chosen = inverse_cdf(scores.exp(), uniforms.to(device)[live, position, None])
            words[live, position], nats[live, position] = (
                chosen[:, 0],
                -scores.take_along_dim(chosen, 1)[:, 0],
            )
            (going,) = torch.where(chosen[:, 0] != turn.stop)
            if not len(live := live[going]):
                break
            replies.feed(chosen[going], live)
        lengths = (words != turn.stop).sum(1).tolist()
        return [
            Text(ids[:length], length < most, own[: length + 1])
            for ids, own, length in zip(words.tolist(), nats.cpu().numpy(), lengths, strict=True)
        ]

    def _forecast(
        self, replies: Replies, anchors: Tensor, uniforms: Tensor | None, central: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Tokens [reply, patch, type], and the probabilities [reply, patch, type, code] behind them."""
        tilt, codes = self._tilt, anchors.shape[-1]
        shares = tilt(replies.mean_states(), anchors, self.language.points).softmax(-1) if tilt else anchors
        tokens = torch.zeros(len(anchors), REVISED_PATCHES, TYPES, dtype=torch.int64, device=anchors.device)
        for position in range(FORECAST_TOKENS):
            patch, kind = divmod(position, TYPES)
            if self._heads:
                shares[:, patch, kind] = self._heads.draw(replies.states, kind, None)[1]
            own = shares[:, patch, kind]
            if uniforms is not None:
                chosen = inverse_cdf(own, uniforms[:, position, None])[:, 0]
            elif central and kind == 0:
                chosen = self._central(shares[:, : patch + 1, 0], tokens[:, :patch, 0])
            else:
                chosen = own.argmax(-1)
            tokens[:, patch, kind] = chosen
            if not tilt and position + 1 < FORECAST_TOKENS:
                replies.feed(-1 - kind * codes - tokens[:, patch, kind, None])
        return tokens.cpu().numpy(), shares.cpu().numpy()

    def _central(self, shares: Tensor, earlier: Tensor) -> Tensor:
        returns, log_volatility = self._regimes.expect(shares.cpu().numpy())
        aims = returns.sum(1), log_volatility[:, -1], earlier.cpu().numpy()
        return torch.tensor(list(map(self._regimes.nearest, *aims)), device=shares.device)
