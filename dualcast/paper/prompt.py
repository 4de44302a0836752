"""A writer's prompt: prices, the fast forecast and news, each under its own heading.

A prompt is one list of ids. Those from 0 up are the backbone's text tokens. Financial tokens are negative,
so no text can spell one.
"""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dualcast.config import ModelConfig, SlowConfig
from dualcast.errors import CheckpointError
from dualcast.grammar import PATCH, TOKENS_PER_PATCH
from dualcast.news.items import gist, one_line
from dualcast.news.text import TextTokenizer
from dualcast.ops.backends import needs_torch

_SLOT = "<the user's turn>"
_THINK, _END_THINK = "<think>", "</think>"


class Turn(NamedTuple):
    """The tokens around what the user says, and around the text that the model writes."""

    before: list[int]
    after: list[int]
    stop: int
    """The token with which the model ends its text."""
    closing: list[int]
    """What follows that text in place of `stop`."""


class Chat(TextTokenizer):
    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is one of transformers'."""
        if not tokenizer.chat_template or tokenizer.eos_token_id is None:
            raise CheckpointError(f"the slow path needs a chat model, and {tokenizer.name_or_path} is none")
        super().__init__(tokenizer.backend_tokenizer)
        self._tokenizer, self.size = tokenizer, len(tokenizer)
        self.controls |= {*tokenizer.all_special_ids}
        self.thinks = {_THINK, _END_THINK} <= tokenizer.get_added_vocab().keys()

    @staticmethod
    def _open(config: ModelConfig) -> Any:
        with needs_torch("a slow path that writes"):
            from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(config.backbone, revision=config.revision)

    def turn(self, system: str, *, reasons: bool, bridge: str = "") -> Turn:
        """A turn in the backbone's own template. One that `reasons` uses the thinking tags, if it has any."""
        thinks = reasons and self.thinks
        messages = [{"role": "system", "content": system}, {"role": "user", "content": _SLOT}]
        before, _, after = self._tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, enable_thinking=thinks
        ).partition(_SLOT)
        if not thinks:
            closing = self.encode("\n" + bridge)
            return Turn(self._marked(before), self._marked(after), self._tokenizer.eos_token_id, closing)
        opening = after if _THINK in after else f"{after}{_THINK}\n"
        closing = self._marked(f"{_END_THINK}\n\n") + self.encode(bridge)
        return Turn(self._marked(before), self._marked(opening), closing[0], closing)

    def _marked(self, text: str) -> list[int]:
        """Our own text, in which control tokens count."""
        return list(self._tokenizer.encode(text, add_special_tokens=False))


_SHORTEST_CUT = 8
"""An item that would be cut to fewer tokens is left out."""


class Digest(NamedTuple):
    """The news that fits in a prompt."""

    ids: list[int]
    items: pd.DataFrame | None
    """Newest first, with each text cut as the model reads it. None if there is no news."""


def financial_ids(tokens: np.ndarray, codes: int) -> list[int]:
    """Tokens [patch, type] as prompt ids."""
    return (-1 - (tokens.astype(np.int64) + codes * np.arange(TOKENS_PER_PATCH))).ravel().tolist()


class Prompter:
    def __init__(self, chat: Chat, config: SlowConfig, codes: int) -> None:
        self.chat, self.config, self.codes = chat, config, codes
        self.turn = chat.turn(config.system, reasons=True, bridge=config.bridge)
        self.plain_turn = chat.turn(config.system, reasons=False)

    def digest(self, news: pd.DataFrame | None, subject: str = "", since: np.ndarray | None = None) -> Digest:
        """From items oldest first, the newest that fit the budget. Of two that say the same, the newer.

        `subject` goes before them all, and `since` holds the hours from the last bar's end to each.
        """
        config, chat = self.config, self.chat
        ids = chat.encode(subject)[: config.news_tokens // 2]
        texts: dict[int, str] = {}
        seen = {""}
        for row, whole in reversed(list(enumerate([] if news is None else news["text"].tolist()))):
            bullet = chat.encode("\n-" + ("" if since is None else _freshness(since[row])))
            room = min(config.item_tokens, config.news_tokens - len(ids))
            if texts and room < max(_SHORTEST_CUT, len(bullet) + 1):
                break
            text = one_line(whole, config.item_tokens)
            if (said := gist(text)) not in seen:
                seen.add(said)
                words = chat.encode(" " + text)
                kept = words[: max(room - len(bullet), 1)]
                ids += bullet + kept
                texts[row] = chat.decode(kept) + "..." * (len(kept) < len(words))
        if news is None or not texts:
            return Digest(chat.encode(" none"), None)
        return Digest(ids, news.take(list(texts)).assign(text=list(texts.values())).reset_index(drop=True))

    def prompt(self, history: np.ndarray, fast: np.ndarray, news: Digest) -> list[int]:
        """For a history and a fast forecast, both as tokens [patch, type]."""
        encode = self.chat.encode
        return [
            *self.turn.before,
            *encode("Prices:"),
            *financial_ids(history[-self.config.history_patches :], self.codes),
            *encode("\nFast forecast:"),
            *financial_ids(fast, self.codes),
            *encode("\nNews:"),
            *news.ids,
            *encode("\n" + self.config.question),
            *self.turn.after,
        ]

    def plain_prompt(self, news: Digest, close: np.ndarray | None = None) -> list[int]:
        """The same question for the backbone as it was published, which can read no financial token."""
        encode, turn, prices = self.chat.encode, self.plain_turn, ""
        if close is not None:
            shown = close[-self.config.history_patches * PATCH :]
            prices = (
                f"Prices, with the highest as 999:{''.join(f' {x:.0f}' for x in 999 * shown / shown.max())}\n"
            )
        question = encode("\n" + self.config.question)
        return [*turn.before, *encode(prices + "News:"), *news.ids, *question, *turn.after]


def _freshness(hours: float) -> str:
    distance = f"{abs(hours):.0f}h" if abs(hours) < 48 else f"{min(abs(hours) / 24, 999):.0f}d"
    return f" {distance} {'after' if hours >= 0 else 'before'} close:"
