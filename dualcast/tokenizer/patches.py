"""Patches of log returns: checked, and read from a corpus in bounded memory."""

import os
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dualcast.errors import InputError
from dualcast.grammar import PATCH
from dualcast.ops.codec import NOT_FINITE

Corpus = np.ndarray | Iterable[np.ndarray]
"""Log returns as [N, PATCH]: one array, which may be memory-mapped, or chunks of any size."""

_HIGHEST_YIELD, _LONGEST_RISE = 0.005, 6.0
"""Only cash rises in every bar for long, and by less than the first. A new listing's run of limit moves adds
up to less than the second, a factor of 400."""


def as_array(patches: Any) -> np.ndarray:
    """A frame's rows may be dates as well as patches, so it is refused."""
    if hasattr(patches, "columns") or isinstance(patches, str | os.PathLike):
        raise InputError(
            "patches are an array of log returns, not a frame or a file: to_patches(prices) makes them from "
            "prices, and frame.to_numpy() from a frame with a patch in each row"
        )
    patches = np.asarray(patches)
    if patches.dtype.kind not in "fiu":
        raise InputError(f"patches must be numbers, not {patches.dtype}")
    return patches


def refuse_prices(patches: np.ndarray) -> None:
    # The first patch nearly always holds a fall, which spares a pass over the rest.
    only_rises = (patches.flat[:PATCH] > 0).all() and (patches > 0).all()
    if only_rises and patches.sum() > max(_LONGEST_RISE, _HIGHEST_YIELD * patches.size):
        raise InputError(
            f"these look like prices, not log returns: all are positive, around {np.median(patches):.3g}. "
            "to_patches(prices) makes patches of them"
        )


def batches(corpus: Corpus, size: int) -> Iterator[Tensor]:
    """The corpus in order, as float64 batches of `size` patches; the last may be smaller."""
    for number, patches in enumerate(_regrouped(corpus, size)):
        if not np.isfinite(patches).all():
            raise InputError(NOT_FINITE)
        if not number:
            refuse_prices(patches)
        yield torch.from_numpy(patches)


def _regrouped(corpus: Corpus, size: int) -> Iterator[np.ndarray]:
    held = np.empty((0, PATCH))
    is_whole = hasattr(corpus, "shape") or isinstance(corpus, str | os.PathLike)
    for chunk in map(as_array, [corpus] if is_whole else corpus):
        if chunk.ndim != 2 or chunk.shape[1] != PATCH:
            raise InputError(f"patches must have the shape [N, {PATCH}], not {list(chunk.shape)}")
        while len(chunk):
            room = size - len(held)
            held, chunk = np.concatenate([held, chunk[:room]], dtype=np.float64), chunk[room:]
            if len(held) == size:
                yield held
                held = held[:0]
    if len(held):
        yield held


class Reservoir:
    """A uniform sample of the rows added so far, whatever their order."""

    def __init__(self, capacity: int, width: int, seed: int, device: torch.device) -> None:
        self._rows = torch.empty(capacity, width, device=device)
        self._random = np.random.default_rng(seed)
        self.seen = 0

    def add(self, rows: Tensor) -> None:
        capacity = len(self._rows)
        if self.seen + len(rows) <= capacity:
            self._rows[self.seen : self.seen + len(rows)] = rows
        else:
            numbers = np.arange(self.seen, self.seen + len(rows))
            slots = np.where(numbers < capacity, numbers, self._random.integers(numbers + 1))
            # Of several rows that draw one slot the last wins, on every device.
            slots, last = np.unique(slots[::-1], return_index=True)
            kept = slots < capacity
            self._rows[torch.from_numpy(slots[kept])] = rows[torch.from_numpy(len(rows) - 1 - last[kept])]
        self.seen += len(rows)

    def sample(self, count: int) -> Tensor:
        picks = self._random.integers(min(self.seen, len(self._rows)), size=count)
        return self._rows.index_select(0, torch.from_numpy(picks).to(self._rows.device))
