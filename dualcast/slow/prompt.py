"""The slow path's prompt: prices, the fast forecast and news, each under its own heading.

A prompt is one list of ids. Those from 0 up are the backbone's text tokens. Financial tokens are negative,
so no text can spell one.
"""

import re
import unicodedata
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from dualcast.config import ModelConfig, SlowConfig
from dualcast.errors import CheckpointError
from dualcast.grammar import TOKENS_PER_PATCH
from dualcast.model.backbone import first_line

_TOKENIZER_FILES = ["*token*.json", "*.model", "vocab.json", "merges.txt", "chat_template*"]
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


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        from tokenizers import Tokenizer

        if not tokenizer.chat_template or tokenizer.eos_token_id is None:
            raise CheckpointError(f"the slow path needs a chat model, and {tokenizer.name_or_path} is none")
        self._tokenizer, full = tokenizer, tokenizer.backend_tokenizer
        # It knows no added token. split_special_tokens would not do: Qwen3's <think> is not marked special.
        self._plain = Tokenizer(full.model)
        self._plain.normalizer, self._plain.pre_tokenizer = full.normalizer, full.pre_tokenizer
        self.controls = frozenset([*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids])
        self.size = len(tokenizer)
        self.thinks = {_THINK, _END_THINK} <= tokenizer.get_added_vocab().keys()

    @classmethod
    def load(cls, config: ModelConfig) -> Self:
        from transformers import AutoTokenizer

        try:
            tokenizer = AutoTokenizer.from_pretrained(config.backbone, revision=config.revision)
        except Exception as error:
            raise CheckpointError(
                f"cannot load or download the text tokenizer of {config.backbone}: {first_line(error)}"
            ) from error
        return cls(tokenizer)

    @classmethod
    def fetch(cls, config: ModelConfig) -> None:
        """Cache the tokenizer beside the backbone, so that a later forecast from news needs no network."""
        if Path(config.backbone).is_dir():
            return
        from huggingface_hub import snapshot_download, try_to_load_from_cache

        if not try_to_load_from_cache(config.backbone, "tokenizer_config.json", revision=config.revision):
            with suppress(Exception):  # The fast path can do without.
                snapshot_download(config.backbone, revision=config.revision, allow_patterns=_TOKENIZER_FILES)

    def encode(self, text: str) -> list[int]:
        """Text as text, whatever it spells."""
        ids = self._plain.encode(text.encode(errors="replace").decode()).ids
        return [token for token in ids if token not in self.controls]

    def decode(self, ids: list[int]) -> str:
        """Without the half of a character that a cut may leave."""
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)).strip().rstrip("\ufffd")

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


_CHARACTERS_PER_TOKEN = 16
"""Text is cut to this before it is tokenised, so that a huge item costs no time."""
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

    def digest(self, news: pd.DataFrame | None) -> Digest:
        """From items oldest first, the newest that fit the budget. Of two that say the same, the newer."""
        config, chat = self.config, self.chat
        ids: list[int] = []
        texts: dict[int, str] = {}
        seen = set()
        for row, whole in reversed(list(enumerate([] if news is None else news["text"].tolist()))):
            room = min(config.item_tokens, config.news_tokens - len(ids))
            if ids and room < _SHORTEST_CUT:
                break
            # One line, so that an item cannot pose as a heading.
            text = " ".join(whole[: config.item_tokens * _CHARACTERS_PER_TOKEN].split())
            gist = re.sub(r"\W", "", unicodedata.normalize("NFKC", text.partition(" | ")[0]).casefold())
            if gist and gist not in seen:
                seen.add(gist)
                bullet, words = chat.encode("\n-"), chat.encode(" " + text)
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

    def plain_prompt(self, news: Digest) -> list[int]:
        """The same question for the backbone as it was published, which can read no financial token."""
        encode, turn = self.chat.encode, self.plain_turn
        return [*turn.before, *encode("News:"), *news.ids, *encode("\n" + self.config.question), *turn.after]
