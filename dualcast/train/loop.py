"""The one training loop: AdamW on Accelerate, with a state file from which a run resumes exactly."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
from accelerate import Accelerator
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from dualcast.distributed import World
from dualcast.errors import DualcastError
from dualcast.files import atomic_path, writing
from dualcast.storage import serialise
from dualcast.train.progress import current_watch, is_shown
from dualcast.train.recipe import ScheduleConfig

logger = logging.getLogger("dualcast")
_WARM_UP = 0.03
_DECAY = 0.6

without_cudnn = partial(
    sdpa_kernel, [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
)
"""On Hopper, SDPA prefers cuDNN, which compiles for each length and has given NaN gradients under a mask."""


@dataclass(frozen=True)
class Stage:
    name: str
    schedule: ScheduleConfig
    trained: nn.Module
    """Its parameters that need gradients are optimised, and its whole state is saved."""
    losses: Callable[[int], Iterable[Tensor]]
    """This process's share of the loss at a step, one micro-batch at a time. It depends on the step's number
    and the weights, and on nothing else."""
    validate: Callable[[], Mapping[str, float]]
    """Runs in the main process alone."""
    metrics: dict[str, float] = field(default_factory=dict)
    """What `losses` wants logged for the current step, the same in every process."""
    rate_factors: Mapping[str, float] = field(default_factory=dict)
    """Factors on the learning rate, by a parameter's name."""


def new_optimiser(stage: Stage) -> torch.optim.Optimizer:
    named = [(name, p) for name, p in stage.trained.named_parameters() if p.requires_grad]
    groups = [
        {"params": [p for _, p in run], "factor": factor}
        for factor, run in groupby(named, key=lambda pair: stage.rate_factors.get(pair[0], 1.0))
    ]
    return torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=stage.schedule.weight_decay)


def run(stage: Stage, accelerator: Accelerator, state_file: Path) -> None:
    """Train to the last step, from `state_file` if it exists."""
    schedule, world, optimiser = stage.schedule, World.current(), new_optimiser(stage)
    saved = world.first(lambda: load_file(state_file) if state_file.exists() else None)
    done = 0 if saved is None else _restore(saved, stage.trained, optimiser)
    world.agree(*stage.trained.state_dict().values())

    def record(step: int, loss: float) -> None:
        values, last = {"loss": loss, **stage.metrics}, step == schedule.steps
        if last or step % schedule.checkpoint_every == 0:
            _save(state_file, stage.trained, optimiser, step)
        if last or step % schedule.validate_every == 0:
            scores = stage.validate()
            text = ", ".join(f"{name} {value:+.3f}" for name, value in scores.items())
            logger.info("%s step %d, validation: %s", stage.name, step, text)
            values |= {f"validation {name}": value for name, value in scores.items()}
        with writing(state_file.parents[1]):
            accelerator.log({f"{stage.name}/{name}": value for name, value in values.items()}, step)

    quiet = not is_shown() or done == schedule.steps
    steps = tqdm(range(done, schedule.steps), stage.name, schedule.steps, initial=done, disable=quiet)
    with logging_redirect_tqdm([logger]):
        for step in steps:
            with current_watch().timing(stage.name, schedule.batch):
                loss = take_step(stage, optimiser, step, world)
            shown = {"loss": loss, **stage.metrics}
            steps.set_postfix({name: f"{value:.3f}" for name, value in shown.items()}, refresh=False)
            world.first(partial(record, step + 1, loss))


@without_cudnn()
def take_step(stage: Stage, optimiser: torch.optim.Optimizer, step: int, world: World) -> float:
    """One update, whose loss is returned. One that is not finite changes nothing."""
    parameters = [parameter for group in optimiser.param_groups for parameter in group["params"]]
    optimiser.zero_grad()
    loss = parameters[0].new_zeros(())
    for part in stage.losses(step):
        part.backward()
        loss += part.detach()
    gradients = [torch.zeros_like(own) if own.grad is None else own.grad for own in parameters]
    loss, *gradients = world.add_up_each([loss, *gradients])
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    value, norm = torch.stack([loss, nn.utils.clip_grad_norm_(parameters, 1.0)]).tolist()
    if not math.isfinite(value + norm):
        raise DualcastError(
            f"the {stage.name} loss is not finite at step {step + 1}. The last saved state is kept: lower "
            "the stage's learning_rate and go on with --resume"
        )
    for group in optimiser.param_groups:
        group["lr"] = (
            group["factor"] * stage.schedule.learning_rate * _warm_up_and_decay(step, stage.schedule.steps)
        )
    optimiser.step()
    return value


def _warm_up_and_decay(step: int, steps: int) -> float:
    """Warm up, hold, then fall to zero: the fall averages out the noise that dominates these gradients."""
    return min(1.0, (step + 1) / math.ceil(_WARM_UP * steps), (steps - step) / (_DECAY * steps))


def _save(file: Path, module: nn.Module, optimiser: torch.optim.Optimizer, step: int) -> None:
    tensors = {f"weights/{key}": value for key, value in module.state_dict().items()}
    for index, state in optimiser.state_dict()["state"].items():
        tensors |= {f"optimiser/{index}/{key}": value for key, value in state.items()}
    with atomic_path(file) as scratch:
        scratch.write_bytes(serialise(tensors | {"step": torch.tensor(step)}))


def _restore(tensors: Mapping[str, Tensor], module: nn.Module, optimiser: torch.optim.Optimizer) -> int:
    weights: dict[str, Tensor] = {}
    state: dict[int, dict[str, Tensor]] = {}
    for key, value in tensors.items():
        match key.split("/"):
            case ["weights", name]:
                weights[name] = value
            case ["optimiser", index, name]:
                state.setdefault(int(index), {})[name] = value
    module.load_state_dict(weights)
    optimiser.load_state_dict(optimiser.state_dict() | {"state": state})
    return int(tensors["step"])
