"""GRPO in return space: sampled replies, their rewards (equations 5 to 10), and a clipped loss."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from dualcast import ops
from dualcast.distributed import ALONE, World
from dualcast.grammar import PATCH
from dualcast.paper.policy import FORECAST_TOKENS, Nats, Scorer
from dualcast.paper.reviser import WriterPath
from dualcast.paper.writer import Writer, Written
from dualcast.train.loop import Stage
from dualcast.train.progress import batches
from dualcast.train.recipe import GrpoConfig, chunks
from dualcast.train.shrinkage import moved_pinball
from dualcast.train.slow.examples import Example


class Rewards(NamedTuple):
    """Each is [prompt, rollout]."""

    improvement: np.ndarray
    rank: np.ndarray
    format: np.ndarray
    score: np.ndarray
    total: np.ndarray

    def means(self) -> dict[str, float]:
        return {f"{name} reward": float(values.mean()) for name, values in self._asdict().items()}


def earn(
    config: GrpoConfig,
    forecast: np.ndarray,
    fast: np.ndarray,
    realised: np.ndarray,
    volatility: np.ndarray,
    horizon: np.ndarray,
    score: np.ndarray,
    form: np.ndarray,
) -> Rewards:
    """`forecast`, `score` and `form` are [prompt, rollout], and the rest [prompt]. Ranks are over all."""
    group = forecast.shape[1]
    flat = forecast.ravel()
    fast, realised, volatility, horizon = (own.repeat(group) for own in (fast, realised, volatility, horizon))
    improvement = ops.improvement_rewards(flat, fast, realised, volatility, horizon, config.delta).reshape(
        -1, group
    )
    rank = ops.rank_rewards(flat, realised, volatility, horizon).reshape(-1, group)
    total = np.tensordot(
        (*config.reward_weights, config.score_weight), np.stack([improvement, rank, form, score]), 1
    )
    return Rewards(improvement, rank, form, score, total)


def advantages_of(earned: Rewards, config: GrpoConfig) -> np.ndarray:
    centred = earned.total - earned.total.mean(1, keepdims=True)
    return centred / (centred.std(1, keepdims=True) + 1e-6) if config.normalise else centred


def roll_out(
    writer: Writer,
    examples: Sequence[Example],
    group: int,
    key: list[int],
    world: World,
    label: str = "rollouts",
) -> list[list[Written]]:
    """A group for each example, known to every process. `key` seeds them, however they are divided."""
    shape = len(examples), group, writer.language.prompter.config.rationale_tokens + FORECAST_TOKENS
    uniforms = torch.from_numpy(np.random.default_rng(key).random(shape, np.float32))

    def write(rows: Sequence[int]) -> list[list[Written]]:
        parts = batches(label, rows, writer.runner.series_at_once)
        flat = [
            w
            for part in parts
            for w in writer.write([examples[row].question for row in part], uniforms[list(part)])
        ]
        return [list(own) for own in chunks(flat, group)]

    return world.map(write, range(len(examples)))


def rewards(
    slow: WriterPath, config: GrpoConfig, examples: Sequence[Example], groups: Sequence[Sequence[Written]]
) -> Rewards:
    """A prompt's horizon follows from its window, so it is the same in every pass and every process."""
    rows = []
    for example, group in zip(examples, groups, strict=True):
        steps = int(np.random.default_rng(example.place[:2]).choice(config.horizons))
        fast, shown = example.fast_returns[steps - 1], example.anchor[:, 0].astype(np.float64)
        tokens = np.stack([written.reply.tokens for written in group])
        forecast = np.array([slow.raw_path(own, example.scale)[steps - 1] for own in tokens])
        # A reply's distribution is the fast path's, moved to its return and scaled to its volatility.
        wilder = slow.regimes.log_volatility[tokens[..., 0]] - slow.regimes.expect(np.exp(shown))[1]
        factors = np.exp(wilder[:, : -(-steps // PATCH)].mean(1))
        outcome = example.deciles[None, :steps], example.future[None, :steps]
        saved = moved_pinball(*outcome, np.zeros(1), np.ones(1)) - moved_pinball(
            *outcome, forecast - fast, factors
        )
        score = 2 * saved / max(np.ptp(example.deciles[steps - 1]), 1e-12)
        form = ops.format_rewards(*zip(*((w.reply.rationale, w.reply.closed) for w in group), strict=True))
        rows.append((forecast, fast, example.future[steps - 1], example.volatility, steps, score, form))
    return earn(config, *map(np.array, zip(*rows, strict=True)))


_BIAS_RATE_FACTOR = 15.0
"""Every rollout informs a tilt's four biases, so they can take longer steps than the other weights."""


def grpo_stage(
    config: GrpoConfig,
    slow: WriterPath,
    policy: Scorer,
    reference: Scorer,
    examples: Sequence[Example],
    held_out: Sequence[Example],
    seed: int,
    accelerator: Accelerator,
) -> Stage:
    """`examples` come in runs of one batch that share a date. `reference` carries the SFT adapter."""
    schedule, world, device = config.schedule, World.current(), slow.language.device
    writer, metrics = slow.writer(policy.adapter), dict[str, float]()

    def losses(step: int) -> Iterator[Tensor]:
        first = step % -(-len(examples) // schedule.batch) * schedule.batch
        batch = examples[first : first + schedule.batch]
        writer.refresh(policy.adapter)
        groups = roll_out(writer, batch, config.group, [seed, 6, step], world)
        earned = rewards(slow, config, batch, groups)
        advantages = advantages_of(earned, config)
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
        metrics.update(earned.means(), kl=world.add_up(divergence).item())

    def validate() -> dict[str, float]:
        writer.refresh(policy.adapter)
        groups = roll_out(writer, held_out, 2, [seed, 7], ALONE, "validating")
        return rewards(slow, config, held_out, groups).means()

    return Stage(
        "grpo", schedule, policy.adapter, losses, validate, metrics, {"tilt.bias": _BIAS_RATE_FACTOR}
    )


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
