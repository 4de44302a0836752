"""CUDA graphs: a pass through the backbone becomes one launch in place of several hundred."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class _Captured(NamedTuple):
    graph: "torch.cuda.CUDAGraph"
    embeddings: Tensor
    rows: Tensor
    states: Tensor


def graph_size(count: int) -> int:
    """Batch sizes share graphs: at most four sizes between one power of two and the next."""
    step = max(1, (1 << (count - 1).bit_length()) // 8)
    return -(-count // step) * step


def padded(values: Tensor, size: int) -> Tensor:
    """Repeat the last token. It writes the same keys and values to the same cell again, which is harmless."""
    return torch.cat([values, values[-1:].expand(size - len(values), -1)])


class Graphs:
    """Wraps a function of (embeddings, rows), and captures one graph for each batch size."""

    def __init__(self, run: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._run = run
        self._pool = torch.cuda.graph_pool_handle()
        self._captured: dict[int, _Captured] = {}

    def __call__(self, embeddings: Tensor, rows: Tensor) -> Tensor:
        count, size = len(rows), graph_size(len(rows))
        embeddings, rows = padded(embeddings, size), padded(rows, size)
        with torch.cuda.device(rows.device):
            if size not in self._captured:
                self._captured[size] = self._capture(embeddings, rows)
            captured = self._captured[size]
            captured.embeddings.copy_(embeddings)
            captured.rows.copy_(rows)
            captured.graph.replay()
        # The graphs share their memory, so the next replay overwrites this output.
        return captured.states[:count].clone()

    def _capture(self, embeddings: Tensor, rows: Tensor) -> _Captured:
        self._run(embeddings, rows)  # Triton compiles on first use, which a capture does not allow.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            states = self._run(embeddings, rows)
        return _Captured(graph, embeddings, rows, states)
