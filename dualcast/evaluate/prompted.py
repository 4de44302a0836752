"""The paper's plainest baseline: the backbone reads prices and news as text, and writes the next prices."""

from collections.abc import Sequence

import numpy as np
import torch

from dualcast.config import canonical
from dualcast.decode.runners import make_runner
from dualcast.errors import CheckpointError
from dualcast.evaluate.baselines import SHORT_CONTEXT
from dualcast.forecaster import History
from dualcast.grammar import MAX_HORIZON
from dualcast.paper.reviser import slow_positions
from dualcast.paper.writer import Replies
from dualcast.pipeline.dualcast import DualCast

_QUESTION = "\nWrite the last {past} prices, oldest first, and then the next {horizon}."
_DIGITS = 3
_HIGHEST = 700
"""A history is scaled so that this is its highest price, which leaves a forecast room to rise."""


class Prompted:
    """One greedy path, which every quantile follows. Only digits can be written, so it always parses."""

    name = "prompted"
    context = SHORT_CONTEXT

    def __init__(self, model: DualCast) -> None:
        self._slow, config = model.writer, model.config
        self.fingerprint = canonical(
            [config.backbone, config.revision, config.slow, model.precision, _QUESTION]
        )
        symbols = [self._slow.prompter.chat.encode(symbol) for symbol in "0123456789,"]
        if any(len(ids) != 1 for ids in symbols):
            raise CheckpointError(f"{self.name} needs a backbone with a token for each digit")
        self._symbols = torch.tensor(symbols, device=self._slow.language.device)[:, 0]
        self._head = model.backbone.text_head[0][self._symbols[:10]].float()
        positions = slow_positions(config.slow) + (self.context + MAX_HORIZON) * (_DIGITS + 1)
        self._runner = make_runner(model.backbone, None, positions, model.precision == "int8")

    @torch.no_grad()
    def predict(self, histories: Sequence[History], horizon: int, quantiles: Sequence[float]) -> np.ndarray:
        size = self._runner.series_at_once
        paths = [self._paths(histories[at : at + size], horizon) for at in range(0, len(histories), size)]
        return np.concatenate(paths)[..., None].repeat(len(quantiles), -1)

    def _paths(self, histories: Sequence[History], horizon: int) -> np.ndarray:
        closes = [history.close[-self.context :] for history in histories]
        numbers = [np.rint(close * _HIGHEST / close.max()).astype(int).clip(1) for close in closes]
        prompts = [
            self._prompt(history, own, horizon) for history, own in zip(histories, numbers, strict=True)
        ]
        replies = Replies(self._runner, self._slow.language, prompts, 1, horizon * (_DIGITS + 1))

        def write_number() -> list[torch.Tensor]:
            number = replies.states.new_zeros(len(replies.states))
            for place in range(_DIGITS):
                digits = (replies.states[:, None] * self._head).sum(-1).argmax(1)
                number = 10 * number + digits
                ends = [torch.full_like(digits, 10)] * (place == _DIGITS - 1)
                replies.feed(self._symbols[torch.stack([digits, *ends], 1)])
            return [number]

        steps = [self._runner.graphs(("number", replies.key), write_number)()[0] for _ in range(horizon)]
        written = np.stack(steps, 1)[: len(histories)]
        return written.clip(1) * np.array(
            [[close[-1] / own[-1]] for close, own in zip(closes, numbers, strict=True)]
        )

    def _prompt(self, history: History, numbers: np.ndarray, horizon: int) -> list[int]:
        """The history begins the reply: if it is in the question, a small model copies it out again."""
        prompter = self._slow.prompter
        encode, turn = prompter.chat.encode, prompter.plain_turn
        prices = "".join(f"{number:0{_DIGITS}}," for number in numbers)
        question = _QUESTION.format(past=len(numbers), horizon=horizon)
        news = self._slow.digest(history).ids
        return [*turn.before, *encode("News:"), *news, *encode(question), *turn.after, *encode(prices)]
