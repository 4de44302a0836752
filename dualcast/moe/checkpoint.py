"""A trained FTS-Text-MoE: its network, what validation says of it, and its files.

The text encoder is named, not held.
"""

import hashlib
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from dualcast import storage
from dualcast.config import canonical
from dualcast.errors import CheckpointError
from dualcast.files import atomic_path, latest
from dualcast.model.checkpoint import CARD, locate_kind
from dualcast.moe.config import HEADS, MoeConfig
from dualcast.moe.network import Network, parameter_counts
from dualcast.moe.rollout import plan

PART = "moe"
_CALIBRATION = ("calibration.weights", "calibration.residuals")


@dataclass(frozen=True, eq=False)
class Calibration:
    """How far to trust the network's path, and how far prices stray from it."""

    weights: np.ndarray
    """[2, head], from 0 to 1: the shares kept of the moves from prices alone, and of what text adds."""
    residuals: np.ndarray
    """[2, window, each head's steps]: validation errors without text and with it, over the volatility."""

    def __post_init__(self) -> None:
        shape = self.residuals.shape
        if (
            self.weights.shape != (2, len(HEADS))
            or len(shape) != 3
            or shape[::2] != (2, sum(HEADS))
            or 0 in shape
        ):
            raise ValueError("the calibration has the wrong shape")

    def step_weights(self, horizon: int) -> np.ndarray:
        """[2, step]: the weights of the head that forecasts each step."""
        heads = plan(horizon)
        return self.weights[:, [HEADS.index(head) for head in heads]].repeat(heads, axis=1)

    def strays(self, with_text: bool, horizon: int, seed: int) -> np.ndarray:
        """Errors [path, step]: those of the plan's first head, then the longest head's on the same window.

        Past that head's steps, each path goes on with a random other. Every path has its mirror image, so the
        drift of the validation dates does not enter the median.
        """
        by_head = np.split(self.residuals[int(with_text)].astype(np.float64), np.cumsum(HEADS)[:-1], axis=1)
        head = plan(horizon)[0]
        first, longest = by_head[HEADS.index(head)], by_head[-1]
        pieces = [np.concatenate([first, first[:, -1:] + longest[:, head:] - longest[:, [head - 1]]], 1)]
        random = np.random.default_rng(seed)
        while len(pieces) * max(HEADS) < horizon:
            signs = random.choice([-1.0, 1.0], (len(longest), 1))
            pieces.append(pieces[-1][:, -1:] + signs * random.permutation(longest))
        half = np.concatenate(pieces, 1)[:, :horizon]
        return np.concatenate([half, -half])


@dataclass(frozen=True)
class MoeCheckpoint:
    network: Network
    calibration: Calibration
    card: str = ""

    def write(self, folder: Path) -> None:
        """Write the files into `folder`. The one that marks it as a model comes last."""
        with atomic_path(folder / CARD) as card:
            card.write_text(self.card, encoding="utf-8")
        storage.save_part(folder, PART, asdict(self.network.config), self._tensors())

    @classmethod
    def load(cls, source: str | os.PathLike[str], device: torch.device) -> Self:
        """From a folder or a Hub id."""
        folder = locate_kind(source, "TextMoE")
        config, tensors = storage.load_part(folder, PART, MoeConfig)
        try:
            calibration = Calibration(*(tensors.pop(key) for key in _CALIBRATION))
        except (KeyError, ValueError) as error:
            raise CheckpointError(f"{folder} is damaged: {PART}.safetensors lacks its calibration") from error
        if parameter_counts(config)[0] != sum(values.size for values in tensors.values()):
            raise CheckpointError(f"{folder} is damaged: its tensors do not fit its settings")
        with torch.device("meta"):
            network = Network(config)
        # `to_empty` would import sympy, which takes longer than all the rest.
        weights = {name: torch.tensor(own, device=device).float() for name, own in tensors.items()}
        storage.fill(network, weights, folder, assign=True).requires_grad_(False)
        card = latest(folder, CARD)
        return cls(network, calibration, card.read_text("utf-8", "replace") if card.exists() else "")

    def digest(self, settings: str | None = None) -> str:
        """A hash of all that decides the forecasts. `settings` stands in for the usual text of its own."""
        settings = settings or canonical(self.network.config)
        return hashlib.sha256(settings.encode() + storage.serialise(self._tensors())).hexdigest()

    def _tensors(self) -> dict[str, Tensor]:
        fitted = map(torch.tensor, (self.calibration.weights, self.calibration.residuals))
        return self.network.state_dict() | dict(zip(_CALIBRATION, fitted, strict=True))
