"""What the slow path may write, and with what probability. Decoding and training both ask here.

A reply is a rationale in text tokens, the closing of the turn, and REVISED_PATCHES patches of forecast. Each
position's softmax covers only the tokens that the grammar allows there.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dualcast.grammar import PATCH, REVISED_PATCHES, TOKENS_PER_PATCH
from dualcast.model.adapter import Adapter
from dualcast.model.backbone import Backbone
from dualcast.model.vocabulary import Vocabulary
from dualcast.model.weights import Frozen
from dualcast.ops import text_nats
from dualcast.paper.prompt import Prompter, Turn, financial_ids
from dualcast.tokenizer import Tokenizer

_BARRED = -1e4
"""A logit's offset that leaves it no probability in float32."""
FORECAST_TOKENS = REVISED_PATCHES * TOKENS_PER_PATCH


class Question(NamedTuple):
    prompt: list[int]
    anchor: Tensor
    """[patch, type, code]: the fast path's log probabilities, in half precision."""


class Reply(NamedTuple):
    rationale: list[int]
    closed: bool
    """Whether the model ended the rationale itself. Only then is the ending a choice, and scored."""
    tokens: np.ndarray
    """[patch, type]"""


class Nats(NamedTuple):
    """Minus the log probability of each choice in some replies."""

    text: Tensor
    """The rationales' tokens, end to end."""
    forecast: Tensor
    """[reply, patch, type]"""


class Language:
    """The slow path's tokens, of both kinds, on one backbone."""

    def __init__(
        self, backbone: Frozen, prompter: Prompter, vocabulary: Vocabulary, tokenizer: Tokenizer
    ) -> None:
        self.backbone, self.prompter, self.vocabulary = backbone, prompter, vocabulary
        self.device = backbone.device
        self.points = tokenizer.summary_codebook.to(self.device)
        with torch.no_grad():
            # The frozen heads need the rows as they were trained.
            rows = (
                vocabulary.embeddings() if prompter.config.needs_heads else vocabulary.prompt_rows(tokenizer)
            )
        self._financial = rows.flatten(0, 1)

    def embed(self, ids: Tensor) -> Tensor:
        """Prompt ids [...] to float32 embeddings [..., width]."""
        text, financial = self.backbone.embed(ids.clamp_min(0)), self._financial[(-1 - ids).clamp_min(0)]
        return torch.where(ids[..., None] < 0, financial, text)

    def text_bias(self, turn: Turn) -> Tensor:
        """Added to the text logits: it bars every control token but the stop, and the head's spare rows."""
        (weight, own), chat = self.backbone.text_head, self.prompter.chat
        bias = torch.zeros(len(weight), device=self.device) if own is None else own.float().clone()
        bias[chat.size :] = _BARRED
        bias[sorted(token for token in chat.controls - {turn.stop} if token < len(bias))] = _BARRED
        return bias


class Scorer:
    """The probability of whole replies, through transformers, with gradients for the adapter."""

    def __init__(self, language: Language, body: Backbone, adapter: Adapter, text_weight: Tensor) -> None:
        """`body` carries the adapter, and `text_weight` is the text head, in float32 on a CPU."""
        self.language, self.body, self.adapter = language, body, adapter
        self._text = text_weight, language.text_bias(language.prompter.turn)

    def __call__(self, questions: Sequence[Question], replies: Sequence[Sequence[Reply]]) -> Nats:
        """`replies` holds a group for each question."""
        language, device, tilt = self.language, self.language.device, self.adapter.tilt
        text_states, states = self.states(questions, replies)
        flat = [reply for group in replies for reply in group]
        stop = language.prompter.turn.stop
        words = torch.tensor([t for r in flat for t in r.rationale + [stop] * r.closed], device=device).long()
        text = text_nats(text_states, *self._text, words)
        tokens = torch.from_numpy(np.stack([reply.tokens for reply in flat])).long().to(device)
        if tilt is None:
            return Nats(text, language.vocabulary.nats(states.view(*tokens.shape, -1), tokens[..., None, :]))
        anchors = torch.stack([q.anchor for q, group in zip(questions, replies, strict=True) for _ in group])
        logits = tilt(states, anchors.to(device).float(), language.points)
        return Nats(text, -logits.log_softmax(-1).take_along_dim(tokens[..., None], -1)[..., 0])

    def states(
        self, questions: Sequence[Question], replies: Sequence[Sequence[Reply]]
    ) -> tuple[Tensor, Tensor]:
        """The states before each text choice [N, width], and what the forecast head reads.

        That is each reply's mean state for a tilt, or else the state before each forecast token. A group's
        replies follow one copy of their prompt, and a mask keeps them from seeing each other.
        """
        prompter, device = self.language.prompter, self.language.device
        fed = 0 if self.adapter.tilt else FORECAST_TOKENS - 1
        rows, text_at, forecast_at = [], [], []
        for number, (question, group) in enumerate(zip(questions, replies, strict=True)):
            start = len(question.prompt)
            row = [(token, position, 0) for position, token in enumerate(question.prompt)]
            for branch, reply in enumerate(group, start=1):
                own = (
                    reply.rationale
                    + prompter.turn.closing
                    + financial_ids(reply.tokens, prompter.codes)[:fed]
                )
                before = [start - 1, *range(len(row), len(row) + len(reply.rationale))]
                text_at += [(number, at) for at in before[: len(reply.rationale) + reply.closed]]
                row += [(token, start + offset, branch) for offset, token in enumerate(own)]
                forecast_at.append(
                    (number, slice(len(row) - (FORECAST_TOKENS if fed else len(own)), len(row)))
                )
            rows.append(torch.tensor(row))
        ids, positions, branches = nn.utils.rnn.pad_sequence(rows, batch_first=True).to(device).unbind(-1)

        dtype = self.body.get_input_embeddings().weight.dtype
        inputs = {"inputs_embeds": self.language.embed(ids).to(dtype), "use_cache": False}
        if any(len(group) > 1 for group in replies):
            seen = ((branches[:, None] == 0) | (branches[:, None] == branches[..., None])).tril()[:, None]
            mask = torch.zeros(seen.shape, dtype=dtype, device=device).masked_fill(
                ~seen, torch.finfo(dtype).min
            )
            inputs |= {"attention_mask": mask, "position_ids": positions}
        states = self.body(**inputs).last_hidden_state
        forecast = [states[at].float() if fed else states[at].float().mean(0) for at in forecast_at]
        return states[torch.tensor(text_at, device=device).unbind(-1)].float(), torch.stack(forecast)


class Regimes:
    """Summary tokens as numbers: what a distribution over them expects, and the token nearest to that."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        drift, volatility = (values.cpu().numpy() for values in tokenizer.regimes())
        self.returns, self.log_volatility = PATCH * drift, np.log(volatility)
        """Of a whole patch, by summary token."""

    def expect(self, probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean return and log volatility under probabilities [..., code]."""
        return (probabilities * self.returns).sum(-1), (probabilities * self.log_volatility).sum(-1)

    def spread(self, probabilities: np.ndarray) -> float:
        """The standard deviation of the return over the patches of probabilities [patch, code]."""
        deviations = self.returns - self.expect(probabilities)[0][:, None]
        return float(np.sqrt((probabilities * deviations**2).sum()))

    def nearest(self, total: float, log_volatility: float, earlier: np.ndarray) -> int:
        """The token that best brings the return of the `earlier` ones to `total`, so errors do not add up."""
        miss = (self.returns[earlier].sum() + self.returns - total) / np.exp(log_volatility) / PATCH**0.5
        return int(np.argmin(miss**2 + (self.log_volatility - log_volatility) ** 2))
