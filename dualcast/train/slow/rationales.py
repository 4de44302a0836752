"""Rationales for supervised examples. The backbone writes them from the news alone, and sees no future."""

import re
from collections.abc import Sequence

import numpy as np
import torch

from dualcast.grammar import PATCH
from dualcast.ops.rewards import repetition
from dualcast.slow.prompt import Digest, Prompter
from dualcast.slow.writer import Writer
from dualcast.train.recipe import SftConfig

_MOST_REPETITION = 0.15
_FEWEST_TOKENS = 3
_SILENCE = "There is no news."
_SENTENCES = re.compile(r".*(?:[.!?](?=\s)|[。！？])", re.DOTALL)


def write_rationales(
    writer: Writer,
    config: SftConfig,
    news: Sequence[Digest],
    closes: Sequence[np.ndarray],
    streams: Sequence[np.random.Generator],
) -> list[list[int] | None]:
    """The tokens of each rationale, or None for a degenerate one."""
    prompter = writer.language.prompter
    most = prompter.config.rationale_tokens
    uniforms = torch.from_numpy(np.stack([random.random(most, np.float32) for random in streams]))
    prompts = [prompter.plain_prompt(digest) for digest in news]
    texts = writer.texts(prompts, prompter.plain_turn, most, uniforms, config.temperature)
    rationales: list[list[int] | None] = []
    for text, digest, close, random in zip(texts, news, closes, streams, strict=True):
        opening = describe_trend(close) + " " if random.random() < config.trend_share else ""
        if digest.items is None:
            rationales.append(fit(prompter, opening, _SILENCE))
        elif is_degenerate(text.ids):
            rationales.append(None)
        else:
            rationales.append(fit(prompter, opening, prompter.chat.decode(text.ids), text.closed))
    return rationales


def is_degenerate(ids: Sequence[int]) -> bool:
    return len(ids) < _FEWEST_TOKENS or repetition(ids) > _MOST_REPETITION


def describe_trend(close: np.ndarray) -> str:
    """Of the last two patches: a move of under half a standard deviation is sideways."""
    returns = np.diff(np.log(close[-2 * PATCH - 1 :]))
    if abs(returns.sum()) <= 0.5 * np.sqrt((returns**2).sum()):
        return "The trend is sideways."
    return "The trend is up." if returns.sum() > 0 else "The trend is down."


def fit(prompter: Prompter, opening: str, text: str, whole: bool = True) -> list[int]:
    """The tokens of a rationale, cut at the end of a sentence if it has one that fits."""
    chat, most = prompter.chat, prompter.config.rationale_tokens
    ending = "\n" * chat.thinks
    ids = chat.encode(opening + text + ending)
    if whole and len(ids) < most:
        return ids
    sentences = _SENTENCES.match(chat.decode(ids[: most - 1 - len(ending)]) + " ", len(opening))
    return (chat.encode(opening + sentences[0] + ending) if sentences else ids)[:most]
