"""From returns and their text to a path of any horizon, joined greedily from the four heads."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from scipy.signal import lfilter
from torch import Tensor
from tqdm import tqdm

from dualcast.moe.config import HEADS
from dualcast.moe.network import Inputs, Network

FLAT = 1e-9
"""A volatility below this is a price that has not moved."""
_DECAY = 0.94


@dataclass(frozen=True)
class MoeWindow:
    returns: np.ndarray
    """Log returns, oldest first. The last ends at the origin."""
    bars: np.ndarray = field(default_factory=lambda: np.empty(0, np.intp))
    """For each text item, the index of the return at whose close it was first known."""
    embeddings: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float16))
    """[item, text width]"""

    @cached_property
    def volatility(self) -> np.ndarray:
        """At each bar, from that bar and earlier ones: half a decaying variance and half the plain one."""
        squares, count = self.returns**2, np.arange(1, len(self.returns) + 1)
        recent = lfilter([1 - _DECAY], [1, -_DECAY], squares) / (1 - _DECAY**count)
        return np.sqrt((recent + squares.cumsum() / count) / 2)

    def without_text(self) -> "MoeWindow":
        return MoeWindow(self.returns)

    def without(self, item: int) -> "MoeWindow":
        return replace(self, bars=np.delete(self.bars, item), embeddings=np.delete(self.embeddings, item, 0))


def stack(windows: Sequence[MoeWindow], text_width: int) -> Inputs:
    """A batch. Shorter windows are padded at the end, where a causal network does not look."""
    shape = len(windows), max(len(window.returns) for window in windows)
    points, items = torch.zeros(shape), torch.zeros(shape)
    text = torch.zeros(*shape, text_width)
    for row, window in enumerate(windows):
        scaled = window.returns / np.maximum(window.volatility, FLAT)
        points[row, : len(scaled)] = torch.from_numpy(scaled)
        if len(window.bars):
            counts = np.bincount(window.bars, minlength=shape[1])
            shares = window.embeddings.astype(np.float32) / counts[window.bars, None].astype(np.float32)
            text[row].index_add_(0, torch.tensor(window.bars), torch.from_numpy(shares))
            items[row] = torch.from_numpy(counts)
    return Inputs(points, text, items > 0)


def step_roots(horizon: int) -> np.ndarray:
    """How a random walk's spread grows over steps 1 to `horizon`."""
    return np.sqrt(np.arange(1, horizon + 1))


BARS_PER_PASS = 4096


def plan(horizon: int) -> list[int]:
    """The heads that add up to `horizon`: each time, the longest that fits in what is left."""
    heads: list[int] = []
    for head in sorted(HEADS, reverse=True):
        heads += [head] * ((horizon - sum(heads)) // head)
    return heads


@torch.inference_mode()
def roll_out(
    network: Network, windows: Sequence[MoeWindow], horizon: int, progress: bool = False
) -> np.ndarray:
    """The log return of each step, [window, step], in units of the volatility at the window's origin."""
    moves = np.empty((len(windows), horizon))
    with tqdm(None, "forecast", len(windows), False, unit="window", delay=2, disable=not progress) as bar:
        for rows, inputs in _batches(network, windows):
            moves[rows] = _moves(network, inputs, horizon).cpu().numpy()
            bar.update(len(rows))
    return moves


@torch.inference_mode()
def outlooks_at_origin(network: Network, windows: Sequence[MoeWindow]) -> dict[int, np.ndarray]:
    """`Network.outlooks` at each window's last bar, [window, step] for each head."""
    outlooks = {head: np.empty((len(windows), head)) for head in HEADS}
    for rows, inputs in _batches(network, windows):
        for head, outlook in network.outlooks(network(inputs)[0][:, -1]).items():
            outlooks[head][rows] = outlook.cpu().numpy()
    return outlooks


def _batches(network: Network, windows: Sequence[MoeWindow]) -> Iterator[tuple[list[int], Inputs]]:
    """Windows of one length, so that each ends at the batch's last bar."""
    by_length = defaultdict(list)
    for row, window in enumerate(windows):
        by_length[len(window.returns)].append(row)
    size = max(BARS_PER_PASS // network.config.context, 1)
    for rows in by_length.values():
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            inputs = stack([windows[row] for row in batch], network.config.text.width)
            yield batch, inputs.to(network.device)


def _moves(network: Network, inputs: Inputs, horizon: int) -> Tensor:
    """Each head's returns are appended as bars with no text, and the oldest bars drop out of the context."""
    pieces: list[Tensor] = []
    for head in plan(horizon):
        if pieces:
            added = pieces[-1].shape[1]
            longer = (
                torch.cat([inputs.points, pieces[-1]], 1),
                F.pad(inputs.text, (0, 0, 0, added)),
                F.pad(inputs.has_text, (0, added)),
            )
            inputs = Inputs(*(part[:, -network.config.context :] for part in longer))
        last = network(inputs)[0][:, -1]
        path = network.outlooks(last)[head] * last.new_tensor(step_roots(head))
        pieces.append(path.diff(prepend=torch.zeros_like(path[:, :1])))
    return torch.cat(pieces, 1)
