"""Fitting the network: its loss, its scores on the validation windows, and the calibration that follows."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from dualcast.grammar import PATCH
from dualcast.model.backbone import training_dtype
from dualcast.moe.checkpoint import Calibration
from dualcast.moe.config import HEADS
from dualcast.moe.network import Network, balance_loss
from dualcast.moe.rollout import BARS_PER_PASS, FLAT, MoeWindow, outlooks_at_origin, stack, step_roots
from dualcast.train.loop import Stage
from dualcast.train.moe.examples import AHEAD, Examples, HeldOut, MoeExample
from dualcast.train.progress import batches
from dualcast.train.recipe import MoeRecipe
from dualcast.train.shrinkage import trust

_LARGEST_MOVE = 5.0
"""In standard deviations. Larger ones are cut to this when weights are fitted, and stay in the bands."""


def targets(examples: Sequence[MoeExample]) -> Tensor:
    """[window, bar, step] in the units of `Network.outlooks`, and NaN where there is nothing to learn.

    That is past the known future, and on a window's first bars, which say too little about its volatility.
    """
    table = np.full((len(examples), max(len(e.window.returns) for e in examples), AHEAD), np.nan, np.float32)
    for own, example in zip(table, examples, strict=True):
        window, unknown = example.window, np.full(AHEAD - len(example.future), np.nan)
        levels = sliding_window_view(np.r_[window.returns, example.future, unknown].cumsum(), AHEAD + 1)
        volatility = np.where(window.volatility > FLAT, window.volatility, np.nan)
        own[: len(levels)] = (levels[:, 1:] - levels[:, :1]) / (volatility[:, None] * step_roots(AHEAD))
    table[:, : PATCH - 1] = np.nan
    return torch.from_numpy(table)


def window_losses(network: Network, examples: Sequence[MoeExample], recipe: MoeRecipe) -> Tensor:
    """[window]. A window's loss does not depend on the others in its batch."""
    device, windows = network.device, [example.window for example in examples]
    wanted = targets(examples).to(device)
    inputs = stack(windows, network.config).to(device)
    half = device.type == "cuda" and training_dtype(device) == torch.bfloat16
    with torch.autocast(device.type, torch.bfloat16, enabled=half):
        states, routing = network(inputs)
    errors = []
    for head, outlook in network.outlooks(states).items():
        known = wanted[..., :head].isfinite()
        huber = F.huber_loss(
            outlook, wanted[..., :head].nan_to_num(), reduction="none", delta=recipe.huber_delta
        )
        errors.append((huber * known).sum((1, 2)) / known.sum((1, 2)).clamp(min=1))
    lengths = torch.tensor([len(window.returns) for window in windows], device=device)
    present = torch.arange(states.shape[1], device=device) < lengths[:, None]
    return torch.stack(errors).mean(0) + recipe.balance_weight * balance_loss(routing, present)


def _outlooks(network: Network, windows: Sequence[MoeWindow]) -> dict[int, np.ndarray]:
    size = max(BARS_PER_PASS // network.config.context, 1)
    parts = [outlooks_at_origin(network, batch) for batch in batches("validating", windows, size)]
    return {head: np.concatenate([np.empty((0, head)), *(part[head] for part in parts)]) for head in HEADS}


@dataclass(frozen=True)
class Validation:
    """Each array is [window, step], in the units of `Network.outlooks`."""

    held_out: HeldOut
    actual: np.ndarray
    from_prices: dict[int, np.ndarray]
    from_text: dict[int, np.ndarray]
    """What the text adds to each head's outlook."""

    @classmethod
    def of(cls, network: Network, held_out: HeldOut) -> Self:
        windows = [example.window for example in held_out.examples]
        paths = np.stack([e.future.cumsum() / e.window.volatility[-1] for e in held_out.examples])
        from_prices = _outlooks(network, [window.without_text() for window in windows])
        from_text = {head: np.zeros_like(outlook) for head, outlook in from_prices.items()}
        rows = [row for row, window in enumerate(windows) if len(window.bars)]
        for head, outlook in _outlooks(network, [windows[row] for row in rows]).items():
            from_text[head][rows] = outlook - from_prices[head][rows]
        return cls(held_out, paths / step_roots(AHEAD), from_prices, from_text)

    def gains(self) -> np.ndarray:
        """[2, head]: the percentage of no change's squared error saved from prices alone, then with text."""
        gains = np.zeros((2, len(HEADS)))
        for at, head in enumerate(HEADS):
            actual, prices = self._clipped(head), self.from_prices[head]
            for row, outlook in enumerate([prices, prices + self.from_text[head]]):
                plain = np.square(actual).sum()
                gains[row, at] = 100 * (plain - np.square(actual - outlook).sum()) / (plain or 1)
        return gains

    def calibration(self, candidates: int) -> Calibration:
        """The network is the best of `candidates` on these very windows, so it needs that much more proof."""
        weights, residuals = np.zeros((2, len(HEADS))), []
        dates = np.unique(self.held_out.moments, return_inverse=True)[1]
        for at, head in enumerate(HEADS):
            groupings = [dates // head] + [self.held_out.series] * (len(set(self.held_out.series)) > 1)
            unexplained = self._clipped(head)
            for row, outlook in enumerate([self.from_prices[head], self.from_text[head]]):
                weights[row, at] = trust(outlook, unexplained, groupings, candidates)
                unexplained = unexplained - weights[row, at] * outlook
            without = self.actual[:, :head] - weights[0, at] * self.from_prices[head]
            errors = np.stack([without, without - weights[1, at] * self.from_text[head]])
            residuals.append(errors[:, self.held_out.typical] * step_roots(head))
        return Calibration(weights, np.concatenate(residuals, -1).astype(np.float32))

    def _clipped(self, head: int) -> np.ndarray:
        return self.actual[:, :head].clip(-_LARGEST_MOVE, _LARGEST_MOVE)


class BestTracker(nn.Module):
    """The network in training, and the copy of it that has done best in validation."""

    score: Tensor

    def __init__(self, network: Network, held_out: HeldOut) -> None:
        super().__init__()
        self.network, self.best, self.held_out = network, deepcopy(network).requires_grad_(False), held_out
        self.is_reviewed = False
        self._kept: Validation | None = None
        self.register_buffer("score", torch.tensor(-torch.inf, dtype=torch.float64, device=network.device))

    def review(self) -> list[float]:
        """The gains, averaged over the heads. The network is kept if that with text is the best yet."""
        validation, self.is_reviewed = Validation.of(self.network, self.held_out), True
        gains = validation.gains().mean(1).tolist()
        if gains[1] > self.score:
            self.score.fill_(gains[1])
            self.best.load_state_dict(self.network.state_dict())
            self._kept = validation
        return gains

    def validation(self) -> Validation:
        """Of the best network. It is made again only if that was kept before a resume."""
        return self._kept or Validation.of(self.best, self.held_out)


def moe_stage(tracker: BestTracker, examples: Examples, accelerator: Accelerator) -> Stage:
    recipe, schedule, begun = examples.recipe, examples.recipe.schedule, False
    names = ["% of squared error saved by prices", "by prices and text"][: 1 + examples.has_text]

    def losses(step: int) -> Iterator[Tensor]:
        nonlocal begun
        # A state may be saved before its step's review, which a resumed run must then make up.
        if not begun and step and step % schedule.validate_every == 0 and accelerator.is_main_process:
            tracker.review()
        begun = True
        for part in schedule.parts(range(schedule.batch), accelerator):
            drawn = [examples.draw(np.random.default_rng([recipe.seed, step, row])) for row in part]
            yield window_losses(tracker.network, drawn, recipe).sum() / schedule.batch

    return Stage("moe", schedule, tracker, losses, lambda: dict(zip(names, tracker.review(), strict=False)))
