"""CUDA graphs that any thread may capture, replay or drop, on any GPU."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from dualcast.distributed import ForkSafeLock

_CAPTURING = ForkSafeLock()
"""torch allows one capture at a time in a process, and freeing a graph meanwhile breaks it."""


class _Site(NamedTuple):
    """Where one GPU's graphs are captured. They share a pool, which holds only what dies in a replay."""

    stream: "torch.cuda.Stream"
    graphs: list[tuple["torch.cuda.CUDAGraph", "weakref.ref[Graph]"]]
    """Each with its user. They are owned here, so that they are freed only under the lock."""


@cache
def _site(device: torch.device) -> _Site:
    # torch's own capture stream stays on the GPU that captured first.
    return _Site(torch.cuda.Stream(device), [])


class Graph:
    """What `work` launches on `device`, which must be current. A capture runs nothing.

    The work must have run once, so that Triton has compiled it. It may not wait for the device, and it leaves
    its results in tensors that were made beforehand.
    """

    def __init__(self, device: torch.device, work: Callable[[], object]) -> None:
        with _CAPTURING:
            stream, graphs = _site(device)
            # The first keeps the pool alive: cuBLAS leaves its workspace there for later graphs.
            graphs[1:] = [(graph, user) for graph, user in graphs[1:] if user()]
            graph, pool = torch.cuda.CUDAGraph(), graphs[0][0].pool() if graphs else None
            # The outer context restores the stream even if the capture fails.
            with torch.cuda.stream(stream), torch.cuda.graph(graph, pool, stream, "thread_local"):
                work()
            graphs.append((graph, weakref.ref(self)))
            self._graph = weakref.proxy(graph)

    def replay(self) -> None:
        """Graphs that share a pool must take turns, so all run on the default stream."""
        own, common = torch.cuda.current_stream(), torch.cuda.default_stream()
        if own == common:
            self._graph.replay()
            return
        common.wait_stream(own)
        with torch.cuda.stream(common):
            self._graph.replay()
        own.wait_stream(common)
