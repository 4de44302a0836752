"""Writing replies on a runner. The grammar is enforced at each token, so a reply always parses."""

import threading
from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dualcast.decode.runners import Runner
from dualcast.decode.trajectories import inverse_cdf, whole_segments
from dualcast.grammar import REVISED_PATCHES
from dualcast.grammar import TOKENS_PER_PATCH as TYPES
from dualcast.model.adapter import Tilt
from dualcast.model.vocabulary import rectify
from dualcast.ops import head_sample
from dualcast.ops.decoder import project
from dualcast.slow.policy import FORECAST_TOKENS, Language, Question, Reply
from dualcast.slow.prompt import Turn
from dualcast.slow.regimes import Regimes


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


class Branches:
    """Prompts read once on a runner, each with `count` continuations of up to `room` tokens."""

    def __init__(
        self,
        runner: Runner,
        embed: Callable[[Tensor], Tensor],
        prompts: Sequence[Tensor],
        count: int,
        room: int,
    ) -> None:
        self._runner, self._embed, device = runner, embed, prompts[0].device
        lengths, span = torch.tensor([len(prompt) for prompt in prompts]), whole_segments(room)
        sizes = whole_segments(lengths) + count * span
        starts = sizes.cumsum(0) - sizes
        runner.reserve(int(sizes.sum()))
        rows = torch.zeros(int(lengths.sum()), 4, dtype=torch.int32)
        rows[:, 2] = starts.repeat_interleave(lengths)
        rows[:, 3] = torch.cat([torch.arange(len(prompt)) for prompt in prompts])
        states = runner(embed(torch.cat(list(prompts))), rows.to(device))
        self.states = states[(lengths.cumsum(0) - 1).repeat_interleave(count)].float()
        """[branch, width]: after each branch's last token."""
        self._total = torch.zeros_like(self.states)
        own = (starts + whole_segments(lengths))[:, None] + span * torch.arange(count)
        columns = [starts.repeat_interleave(count), lengths.repeat_interleave(count), own.flatten()]
        self._rows = torch.stack([*columns, torch.zeros_like(columns[0])], 1).int().to(device)

    def feed(self, ids: Tensor, which: Tensor | slice = slice(None)) -> None:
        """Append ids [branch, n] to the chosen branches."""
        rows = self._rows[which, None].repeat(1, ids.shape[1], 1)
        rows[..., 3] += torch.arange(ids.shape[1], dtype=torch.int32, device=ids.device)
        states = self._runner(self._embed(ids.flatten()), rows.flatten(0, 1)).unflatten(0, ids.shape).float()
        self.states[which] = states[:, -1]
        self._total[which] += reduce(torch.add, states.unbind(1))
        self._rows[which, 3] += ids.shape[1]

    def mean_states(self) -> Tensor:
        """[branch, width]: over all that was fed."""
        return self._total / self._rows[:, 3:]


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
        vocabulary = language.vocabulary
        with torch.no_grad():
            self._heads = vocabulary.heads()
            self._readout = vocabulary.readout.folded() if vocabulary.readout else None
        self._lock = threading.Lock()

    @torch.no_grad()
    def texts(
        self, prompts: Sequence[list[int]], turn: Turn, most: int, uniforms: Tensor, temperature: float
    ) -> list[Text]:
        """Only text, of up to `most` tokens for each prompt. `uniforms` is [prompt, most]."""
        with self._lock:
            return self._text(self._read(prompts, 1, most), turn, most, uniforms, temperature)

    @torch.no_grad()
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
            branches = self._read([question.prompt for question in questions], count, room)
            texts = self._text(branches, turn, most, draws[0])
            branches.feed(torch.tensor(turn.closing, device=device).expand(len(texts), -1))
            tokens, shares = self._forecast(branches, anchors.to(device).float(), draws[1], central)
        nats = -np.log(np.take_along_axis(shares, tokens[..., None], -1)[..., 0].clip(1e-38))
        return [
            Written(Reply(text.ids, text.closed, tokens[at]), text.nats, nats[at], shares[at, :, 0].copy())
            for at, text in enumerate(texts)
        ]

    def _read(self, prompts: Sequence[list[int]], count: int, room: int) -> Branches:
        ids = [torch.tensor(prompt, device=self.language.device) for prompt in prompts]
        return Branches(self.runner, self.language.embed, ids, count, room)

    def _text(
        self, branches: Branches, turn: Turn, most: int, uniforms: Tensor | None, temperature: float = 1.0
    ) -> list[Text]:
        bias, device, total = self.language.text_bias(turn), self.language.device, len(branches.states)
        words, nats = (
            torch.full((total, most), turn.stop, device=device),
            torch.zeros(total, most, device=device),
        )
        live = torch.arange(total, device=device)
        for position in range(most):
            scores = ((self._text_logits(branches.states[live]) + bias) / temperature).log_softmax(-1)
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
            branches.feed(chosen[going], live)
        lengths = (words != turn.stop).sum(1).tolist()
        return [
            Text(ids[:length], length < most, own[: length + 1])
            for ids, own, length in zip(words.tolist(), nats.cpu().numpy(), lengths, strict=True)
        ]

    def _forecast(
        self, branches: Branches, anchors: Tensor, uniforms: Tensor | None, central: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Tokens [reply, patch, type], and the probabilities [reply, patch, type, code] behind them."""
        tilt, codes = self._tilt, anchors.shape[-1]
        shares = tilt(branches.mean_states(), anchors, self.language.points).softmax(-1) if tilt else anchors
        tokens = torch.zeros(len(anchors), REVISED_PATCHES, TYPES, dtype=torch.int64, device=anchors.device)
        for position in range(FORECAST_TOKENS):
            patch, kind = divmod(position, TYPES)
            if not tilt:
                shares[:, patch, kind] = self._frozen_head(branches.states, kind)
            own = shares[:, patch, kind]
            if uniforms is not None:
                chosen = inverse_cdf(own, uniforms[:, position, None])[:, 0]
            elif central and kind == 0:
                chosen = self._central(shares[:, : patch + 1, 0], tokens[:, :patch, 0])
            else:
                chosen = own.argmax(-1)
            tokens[:, patch, kind] = chosen
            if not tilt and position + 1 < FORECAST_TOKENS:
                branches.feed(-1 - kind * codes - tokens[:, patch, kind, None])
        return tokens.cpu().numpy(), shares.cpu().numpy()

    def _frozen_head(self, states: Tensor, kind: int) -> Tensor:
        if self._readout:
            states = rectify(project(states, self._readout.weight[kind]) + self._readout.bias[kind])
        return head_sample(states, self._heads.weight[kind], self._heads.bias[kind], None)[1]

    def _central(self, shares: Tensor, earlier: Tensor) -> Tensor:
        returns, log_volatility = self._regimes.expect(shares.cpu().numpy())
        aims = returns.sum(1), log_volatility[:, -1], earlier.cpu().numpy()
        return torch.tensor(list(map(self._regimes.nearest, *aims)), device=shares.device)
