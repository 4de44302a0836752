"""Supervised fine-tuning: the prompt is masked, and the loss falls mainly on the realised future's tokens."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor

from dualcast.grammar import REVISED_PATCHES
from dualcast.paper.policy import Question, Reply, Scorer
from dualcast.train.fast.network import weighted_loss
from dualcast.train.loop import Stage
from dualcast.train.progress import batches
from dualcast.train.recipe import SftConfig, chunks
from dualcast.train.slow.examples import Example

_CALIBRATION_EXAMPLES = 64


def sft_stage(
    config: SftConfig,
    weights: tuple[float, ...],
    scorer: Scorer,
    examples: Sequence[Example],
    held_out: Sequence[Example],
    seed: int,
    accelerator: Accelerator,
) -> Stage:
    """`weights` are those of the four token types in equation 4."""
    schedule, most = config.schedule, scorer.language.prompter.config.rationale_tokens

    def losses(step: int) -> Iterator[Tensor]:
        batch = [examples[at] for at in picks(len(examples), schedule.batch, step, seed)]
        words = sum(min(len(example.rationale) + 1, most) for example in batch)
        for part in schedule.parts(batch, accelerator):
            text, forecast = scorer(*_inputs(scorer, part))
            yield (
                weighted_loss(forecast, weights, len(batch) * REVISED_PATCHES)
                + config.rationale_weight * text.sum() / words
            )

    @torch.no_grad()
    def validate() -> dict[str, float]:
        nats = [
            scorer(*_inputs(scorer, part)) for part in batches("validating", held_out, schedule.micro_batch)
        ]
        fast = np.mean([-e.anchor[range(REVISED_PATCHES), 0, e.target[:, 0]].astype(float) for e in held_out])
        return {
            "nats gained on S over the fast path": fast
            - torch.cat([n.forecast[..., 0] for n in nats]).mean().item(),
            "rationale nats": torch.cat([n.text for n in nats]).mean().item(),
        }

    return Stage("sft", schedule, scorer.adapter, losses, validate)


@torch.no_grad()
def calibrate(scorer: Scorer, examples: Sequence[Example], micro_batch: int | None) -> None:
    """Standardise a new tilt's input."""
    if tilt := scorer.adapter.tilt:
        parts = chunks(examples[:_CALIBRATION_EXAMPLES], micro_batch)
        tilt.calibrate(torch.cat([scorer.states(*_inputs(scorer, part))[1] for part in parts]))


def _inputs(scorer: Scorer, examples: Sequence[Example]) -> tuple[list[Question], list[list[Reply]]]:
    most = scorer.language.prompter.config.rationale_tokens
    replies = [[Reply(e.rationale.tolist(), len(e.rationale) < most, e.target)] for e in examples]
    return [example.question for example in examples], replies


def picks(count: int, batch: int, step: int, seed: int) -> list[int]:
    """A step's examples. Each pass takes them all, in a new order."""
    spots = (divmod(at, count) for at in range(step * batch, (step + 1) * batch))
    return [_order(count, seed, epoch)[at] for epoch, at in spots]


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> list[int]:
    return np.random.default_rng([seed, 5, epoch]).permutation(count).tolist()
