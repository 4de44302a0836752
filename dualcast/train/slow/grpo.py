"""GRPO in return space: a token-level clipped loss, with advantages centred in each group."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from dualcast.distributed import ALONE, Team
from dualcast.slow.policy import FORECAST_TOKENS, Nats, Scorer
from dualcast.slow.reviser import SlowPath
from dualcast.train.loop import Stage
from dualcast.train.recipe import GrpoConfig
from dualcast.train.slow.examples import Example
from dualcast.train.slow.rollouts import rewards, roll_out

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
