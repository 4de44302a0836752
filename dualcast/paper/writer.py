"""Writing replies on a runner. The grammar is enforced at each token, so a reply always parses."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dualcast.decode.branches import Branches, Heads, Prompts, inverse_cdf
from dualcast.decode.graphs import padded
from dualcast.decode.runners import Runner
from dualcast.distributed import ForkSafeLock
from dualcast.grammar import PATCH, REVISED_PATCHES
from dualcast.grammar import TOKENS_PER_PATCH as TYPES
from dualcast.model.adapter import Adapter, Tilt
from dualcast.ops.backends import beside_torch
from dualcast.ops.decoder import SEGMENT
from dualcast.paper.policy import FORECAST_TOKENS, Language, Question, Regimes, Reply
from dualcast.paper.prompt import Turn

_TOKENS_PER_WAIT = 8
"""A graph writes this many before the host asks whether every text has ended."""
_PLAIN_TOP_P = 0.8
"""What Qwen3's card gives for a turn without thinking. Its generation_config.json has only the other."""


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


class Nucleus(NamedTuple):
    """How words are drawn: at a temperature, among the `top_k` likeliest, and of those the first `top_p`."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    def draw(self, scores: Tensor, uniforms: Tensor) -> Tensor:
        """Words [N, 1], from log probabilities [N, word] at this temperature and uniforms [N, 1]."""
        if not self.top_k and self.top_p >= 1:
            return inverse_cdf(scores.exp(), uniforms)
        top, words = scores.topk(min(self.top_k or scores.shape[1], scores.shape[1]))
        shares = top.softmax(-1)
        return words.gather(1, inverse_cdf(shares * (shares.cumsum(-1) - shares < self.top_p), uniforms))


class Replies:
    """Prompts of ids, each with `count` replies that grow by up to `room` tokens. Any padding comes last."""

    def __init__(
        self, runner: Runner, language: Language, prompts: Sequence[list[int]], count: int, room: int
    ) -> None:
        self._embed, self._graphs, self.real = language.embed, runner.graphs, len(prompts) * count
        ids, width = np.concatenate(prompts, dtype=np.int64), language.backbone.text_head[0].shape[1]
        self._branches = Branches(
            runner, Prompts(ids, self._embed, width), list(map(len, prompts)), count, room
        )
        read, self.key = self._branches.states, self._branches.key

        def make() -> list[Tensor]:
            shapes = (width, torch.float32), (width, torch.float32), (1, torch.int64)
            return [read.new_empty(len(read) * count, size, dtype=dtype) for size, dtype in shapes]

        self.states, self._total, self._lengths = self._graphs.hold(("replies", self.key), make)
        """[reply, width]: after each reply's last token."""

        def begin() -> None:
            self.states.copy_(read.repeat_interleave(count, 0))
            self._total.zero_()
            self._lengths.zero_()

        self._graphs(("begin", self.key), begin)

    def feed(self, ids: Tensor, going: Tensor | None = None) -> None:
        """Append ids [reply, n] to every reply, or to those `going`. The others' `states` are lost."""
        which = slice(None) if going is None else self._graphs.live(going)
        if not len(ids := ids[which]):
            return
        offsets = self._lengths[which] + torch.arange(ids.shape[1], device=ids.device)
        states = self._branches.run(self._embed(ids), offsets, which).float()
        counts = 1 if going is None else going[which, None]
        self.states[which] = states[:, -1]
        self._total[which] += counts * reduce(torch.add, states.unbind(1))
        self._lengths[which] += counts * ids.shape[1]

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
        self.language, self.runner, self._graphs = language, runner, runner.graphs
        self._text_logits, self._tilt = text_logits, copy.deepcopy(tilt)
        self._returns, self._log_volatility = (
            torch.from_numpy(own).to(language.device) for own in (regimes.returns, regimes.log_volatility)
        )
        self._biases: dict[int, Tensor] = {}
        self._name, self._lock = object(), ForkSafeLock()
        advice = language.backbone.generation if language.prompter.chat.thinks else {}
        self._thinking = None
        """How the backbone's makers ask that its thinking be drawn, since Qwen3's greedy thinking loops."""
        if advice.get("do_sample"):
            self._thinking = Nucleus(**{key: advice[key] for key in Nucleus._fields if advice.get(key)})

    @cached_property
    def _heads(self) -> Heads:
        """Only a writer that forecasts without a tilt has any: a teacher writes text alone."""
        return Heads(self.language.vocabulary)

    @torch.no_grad()
    def refresh(self, adapter: Adapter) -> None:
        """Take up the new values of the adapter that this writer was made with, and capture nothing anew."""
        with self._lock:
            self.runner.refresh(adapter)
            if self._tilt and adapter.tilt:
                self._tilt.load_state_dict(adapter.tilt.state_dict())

    @torch.no_grad()
    @beside_torch()
    def texts(
        self, prompts: Sequence[list[int]], turn: Turn, most: int, uniforms: Tensor, temperature: float
    ) -> list[Text]:
        """Only text, of up to `most` tokens for each prompt. `uniforms` is [prompt, most]."""
        nucleus = Nucleus(temperature)
        if self._thinking:
            top_p = self._thinking.top_p if turn == self.language.prompter.turn else _PLAIN_TOP_P
            nucleus = Nucleus(temperature, self._thinking.top_k, top_p)
        with self._lock:
            replies = Replies(self.runner, self.language, prompts, 1, most)
            return self._text(replies, turn, most, uniforms.numpy(), nucleus)

    @torch.no_grad()
    @beside_torch()
    def write(
        self,
        questions: Sequence[Question],
        uniforms: Tensor | None = None,
        *,
        central: bool = False,
        seed: int = 0,
    ) -> list[Written]:
        """A reply to each question, or a group for uniforms [question, reply, rationale + forecast tokens].

        Uniforms draw from the whole distribution, which is what GRPO scores. Without them, a backbone whose
        makers warn against greedy thinking draws its rationale as they ask, by the `seed` alone.
        A `central` summary token is the nearest to its distribution's mean. The likeliest carries a drift.
        """
        turn, most = self.language.prompter.turn, self.language.prompter.config.rationale_tokens
        count, room = 1 if uniforms is None else uniforms.shape[1], most + len(turn.closing) + FORECAST_TOKENS
        cells = (
            sum(len(own.prompt) + SEGMENT + count * (room + SEGMENT) for own in questions) + room + SEGMENT
        )
        if cells > self.runner.cells and (half := len(questions) // 2):
            return [
                written
                for part in (slice(half), slice(half, None))
                for written in self.write(
                    questions[part], None if uniforms is None else uniforms[part], central=central, seed=seed
                )
            ]

        words, nucleus, picks = None, Nucleus(), []
        if uniforms is not None:
            words, *picks = np.split(uniforms.flatten(0, 1).numpy(), [most], 1)
        elif self._thinking:
            words, nucleus = np.random.default_rng(seed).random((1, most), np.float32), self._thinking
        anchors = np.stack([question.anchor.numpy() for question in questions]).repeat(count, 0)

        def finish(closing: Tensor, anchors: Tensor, picks: Tensor | None = None) -> tuple[Tensor, Tensor]:
            replies.feed(closing.expand(len(anchors), -1))
            return self._forecast(replies, anchors.to(torch.float32, copy=True), picks, central)

        with self._lock:
            replies = Replies(self.runner, self.language, [own.prompt for own in questions], count, room)
            texts = self._text(replies, turn, most, words, nucleus)
            arrays = (padded(own, len(replies.states)) for own in (anchors, *picks))
            key = "forecast", self._name, replies.key, central
            tokens, shares = self._graphs(key, finish, np.array(turn.closing), *arrays)()
        nats = -np.log(np.take_along_axis(shares, tokens[..., None], -1)[..., 0].clip(1e-38))
        return [
            Written(
                Reply(text.ids, text.closed, tokens[at].copy()), text.nats, nats[at], shares[at, :, 0].copy()
            )
            for at, text in enumerate(texts)
        ]

    def _text(
        self, replies: Replies, turn: Turn, most: int, uniforms: np.ndarray | None, nucleus: Nucleus
    ) -> list[Text]:
        graphs, total, stop, sampled = self._graphs, len(replies.states), turn.stop, uniforms is not None
        if stop not in self._biases:
            self._biases[stop] = self.language.text_bias(turn)
        bias, key = self._biases[stop], (self._name, replies.key, stop, most, sampled, nucleus)

        def make() -> list[Tensor]:
            tables = [bias.new_empty(total, most, dtype=own) for own in (torch.int64, bias.dtype, bias.dtype)]
            return [*tables, bias.new_empty(total, dtype=torch.bool), bias.new_empty(1, dtype=torch.int64)]

        words, nats, draws, going, position = graphs.hold(key, make)

        def begin(uniforms: Tensor | None = None) -> None:
            words.fill_(stop)
            going.fill_(True)
            position.zero_()
            if uniforms is not None:
                draws.copy_(uniforms)

        def write_word() -> tuple[Tensor, Tensor]:
            live = graphs.live(going)
            scores = ((self._text_logits(replies.states[live]) + bias) / nucleus.temperature).log_softmax(-1)
            chosen = (
                nucleus.draw(scores, draws[live, position][:, None])[:, 0] if sampled else scores.argmax(-1)
            )
            words[live, position] = chosen = chosen.where(going[live], stop)
            nats[live, position] = -scores.gather(1, chosen[:, None])[:, 0]
            going[live] = chosen != stop
            replies.feed(words[:, position], going)
            position.add_(1)
            return words, nats

        graphs(("begin", key), begin, *() if uniforms is None else [padded(uniforms, total)])
        for length in range(1, most + 1):
            pending = graphs(("word", key), write_word)
            if length == most or length % _TOKENS_PER_WAIT == 0 or not graphs.fixed:
                written, costs = (own[: replies.real] for own in pending())
                if (written[:, length - 1] == stop).all():
                    break
        return [
            Text(ids[:size].tolist(), size < most, own[: size + 1].copy())
            for ids, own, size in zip(written, costs, (written != stop).sum(1).tolist(), strict=True)
        ]

    def _forecast(
        self, replies: Replies, anchors: Tensor, uniforms: Tensor | None, central: bool
    ) -> tuple[Tensor, Tensor]:
        """Tokens [reply, patch, type], and the probabilities [reply, patch, type, code] behind them."""
        tilt, codes = self._tilt, anchors.shape[-1]
        shares = tilt(replies.mean_states(), anchors, self.language.points).softmax(-1) if tilt else anchors
        tokens = torch.zeros(len(anchors), REVISED_PATCHES, TYPES, dtype=torch.int64, device=anchors.device)
        for position in range(FORECAST_TOKENS):
            patch, kind = divmod(position, TYPES)
            if not tilt:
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
        return tokens, shares

    def _central(self, shares: Tensor, earlier: Tensor) -> Tensor:
        """`Regimes.nearest` to the means of shares [reply, patch, code], without leaving the device."""
        returns, logs = self._returns, self._log_volatility
        gap = returns[earlier].sum(1) - (shares * returns).sum(-1).sum(1)
        aim = (shares[:, -1] * logs).sum(-1, keepdim=True)
        return (((gap[:, None] + returns) / aim.exp()).square() / PATCH + (logs - aim).square()).argmin(1)
