"""Patches of log returns: cut from prices, and read from a corpus in bounded memory."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from dualcast.errors import InputError
from dualcast.grammar import MIN_PRICES, PATCH
from dualcast.ops.codec import NOT_FINITE

Corpus = np.ndarray | Iterable[np.ndarray]
"""Log returns as [N, PATCH]: one array, which may be memory-mapped, or chunks of any size."""


def to_patches(close: np.ndarray, most: int | None = None) -> np.ndarray:
    """Log returns as [patch, PATCH] float64, counted back from the last price (equation 1).

    The oldest returns are dropped, so the newest is always used.
    """
    close = np.asarray(close, dtype=np.float64)
    if close.ndim != 1 or len(close) < MIN_PRICES:
        raise InputError(f"a patch needs a series of {MIN_PRICES} prices; got shape {close.shape}")
    count = (len(close) - 1) // PATCH
    used = close[-(min(count, most or count) * PATCH + 1) :]
    if not (np.isfinite(used).all() and (used > 0).all()):
        raise InputError("prices must be positive and finite")
    return np.log(used[1:] / used[:-1]).reshape(-1, PATCH)


def batches(corpus: Corpus, size: int) -> Iterator[Tensor]:
    """The corpus in order, as float64 batches of `size` patches; the last may be smaller."""
    held = np.empty((0, PATCH))
    for chunk in [corpus] if isinstance(corpus, np.ndarray | Tensor) else corpus:
        chunk = np.asarray(chunk)
        if chunk.ndim != 2 or chunk.shape[1] != PATCH:
            raise InputError(f"patches must have the shape [N, {PATCH}], not {list(chunk.shape)}")
        while len(chunk):
            room = size - len(held)
            held, chunk = np.concatenate([held, chunk[:room]], dtype=np.float64), chunk[room:]
            if len(held) == size:
                yield _checked(held)
                held = held[:0]
    if len(held):
        yield _checked(held)


def _checked(patches: np.ndarray) -> Tensor:
    if not np.isfinite(patches).all():
        raise InputError(NOT_FINITE)
    return torch.from_numpy(patches)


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
