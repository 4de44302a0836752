"""GRPO in return space: sampled replies, their rewards (equations 5 to 10), and a clipped loss."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from dualcast import ops
from dualcast.distributed import ALONE, Team
from dualcast.grammar import REVISED_STEPS
from dualcast.slow.policy import FORECAST_TOKENS, Nats, Scorer
from dualcast.slow.reviser import SlowPath
from dualcast.slow.writer import Writer, Written
from dualcast.train.loop import Stage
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


_BIAS_HASTE = 15.0
"""Every rollout informs a tilt's four biases, so they can take longer steps than the other weights."""


def grpo_stage(
    config: GrpoConfig,
    slow: SlowPath,
    policy: Scorer,
    reference: Scorer,
    examples: Sequence[Example],
    held_out: Sequence[Example],
    seed: int,
    accelerator: Accelerator,
) -> Stage:
    """`examples` come in runs of one batch that share a date. `reference` carries the SFT adapter."""
    schedule, team, device = config.schedule, Team.current(), slow.language.device
    metrics: dict[str, float] = {}

    def losses(step: int) -> Iterator[Tensor]:
        first = step % -(-len(examples) // schedule.batch) * schedule.batch
        batch = examples[first : first + schedule.batch]
        groups = roll_out(slow.writer(policy.adapter), batch, config.group, [seed, 6, step], team)
        earned = rewards(slow, config, batch, groups)
        advantages = earned.total - earned.total.mean(1, keepdims=True)
        choices = sum(len(written.text_nats) + FORECAST_TOKENS for group in groups for written in group)
        divergence = torch.zeros((), device=device)
        for rows in schedule.parts(range(len(batch)), accelerator):
            inputs = [batch[row].question for row in rows], [[w.reply for w in groups[row]] for row in rows]
            flat, own = [written for row in rows for written in groups[row]], advantages[list(rows)].ravel()
            sampled = np.concatenate([*(w.text_nats for w in flat), *(w.forecast_nats.ravel() for w in flat)])
            credit = np.concatenate(
                [own.repeat([len(w.text_nats) for w in flat]), own.repeat(FORECAST_TOKENS)]
            )
            with torch.no_grad():
                anchored = _joined(reference(*inputs))
            nats = _joined(policy(*inputs))
            kl = kl_estimate(nats, anchored).sum() / choices
            divergence += kl.detach()
            surrogate = clipped_loss(nats, nats.new_tensor(sampled), nats.new_tensor(credit), config.clip)
            yield surrogate.sum() / choices + config.kl_weight * kl
        metrics.update(earned.means(), kl=team.add_up(divergence).item())

    def validate() -> dict[str, float]:
        groups = roll_out(slow.writer(policy.adapter), held_out, 2, [seed, 7], ALONE)
        return rewards(slow, config, held_out, groups).means()

    return Stage("grpo", schedule, policy.adapter, losses, validate, metrics, {"tilt.bias": _BIAS_HASTE})


def clipped_loss(nats: Tensor, sampled: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """For each token. `sampled` is its nats in the decoder, which may run in another precision."""
    ratio = (sampled - nats).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def kl_estimate(nats: Tensor, reference: Tensor) -> Tensor:
    """An estimate of KL(policy, reference) from tokens drawn by the policy. It is never negative."""
    gap = (nats - reference).clamp_max(10)
    return gap.expm1() - gap


def _joined(nats: Nats) -> Tensor:
    return torch.cat([nats.text, nats.forecast.flatten()])
