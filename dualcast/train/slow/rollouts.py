"""Sampled replies, and their rewards (equations 5 to 10)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from dualcast import ops
from dualcast.distributed import Team
from dualcast.grammar import REVISED_STEPS
from dualcast.slow.policy import FORECAST_TOKENS
from dualcast.slow.reviser import SlowPath
from dualcast.slow.writer import Writer, Written
from dualcast.train.recipe import GrpoConfig, chunks
from dualcast.train.slow.examples import Example


class Rewards(NamedTuple):
    """Each is [prompt, rollout]."""

    improvement: np.ndarray
    rank: np.ndarray
    format: np.ndarray
    total: np.ndarray

    def means(self) -> dict[str, float]:
        return {f"{name} reward": float(values.mean()) for name, values in self._asdict().items()}


def roll_out(
    writer: Writer, examples: Sequence[Example], group: int, key: list[int], team: Team
) -> list[list[Written]]:
    """A group for each example, known to every process. `key` seeds them, however they are divided."""
    shape = len(examples), group, writer.language.prompter.config.rationale_tokens + FORECAST_TOKENS
    uniforms = torch.from_numpy(np.random.default_rng(key).random(shape, np.float32))

    def write(rows: Sequence[int]) -> list[list[Written]]:
        parts = chunks(rows, writer.runner.series_at_once)
        flat = [
            w
            for part in parts
            for w in writer.write([examples[row].question for row in part], uniforms[list(part)])
        ]
        return [list(own) for own in chunks(flat, group)]

    return team.map(write, range(len(examples)))


def rewards(
    slow: SlowPath, config: GrpoConfig, examples: Sequence[Example], groups: Sequence[Sequence[Written]]
) -> Rewards:
    """Ranks are taken over all the rollouts given."""
    pairs = [
        (example, written.reply) for example, group in zip(examples, groups, strict=True) for written in group
    ]
    forecast = [slow.raw_path(reply.tokens, e.scale)[-1] for e, reply in pairs]
    fast, realised, volatility = np.array([(e.fast_return, e.future[-1], e.volatility) for e, _ in pairs]).T
    horizon = np.full(len(pairs), REVISED_STEPS)
    terms = np.stack(
        [
            ops.improvement_rewards(forecast, fast, realised, volatility, horizon, config.delta),
            ops.rank_rewards(forecast, realised, volatility, horizon),
            ops.format_rewards([reply.rationale for _, reply in pairs], [reply.closed for _, reply in pairs]),
        ]
    ).reshape(3, len(examples), -1)
    return Rewards(terms[0], terms[1], terms[2], np.tensordot(config.reward_weights, terms, 1))
