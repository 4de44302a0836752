"""How a decoder's steps reach their device: as they are, or as CUDA graphs that are captured once.

A step is a function from NumPy arrays, which it gets as tensors, to the tensors that the host wants back.
Any other tensor that it touches must be a weight or be held. It may not wait for the device, and its key must
name every Python value that it depends on.
"""

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from dualcast.ops.capture import Graph

Held = TypeVar("Held", bound=Sequence[Tensor])
Step = Callable[..., Sequence[Tensor] | None]
Pending = Callable[[], list[np.ndarray]]
"""Waits for a step's results. They last until that step runs again."""

CHEAP_SERIES, CHEAP_TOKENS = 32, 256
"""Up to these a pass is bound by reading the weights, so padding is nearly free."""
_MOST_GRAPHS, _MOST_BYTES = 512, 2**31
"""A process that has met this many shapes of request forgets them all, and captures again as it needs."""


class Eager:
    """Each step runs as it is, at its own sizes."""

    fixed = False
    """Whether shapes are fixed, so that finished rows are carried along."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def size(self, count: int, cheap: int = CHEAP_SERIES) -> int:
        """The size to which a batch is padded."""
        return count

    def hold(self, key: Hashable, make: Callable[[], Held]) -> Held:
        """Tensors that pass from one step to the next. They may still hold an earlier call's values."""
        return make()

    def upload(self, values: np.ndarray) -> Tensor:
        """Without a wait: CUDA has copied pageable memory aside by the time that this returns."""
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    def live(self, going: Tensor) -> Tensor:
        """The numbers of the rows to work on, which include all those that are `going`."""
        return going.nonzero()[:, 0]

    def __call__(self, key: Hashable, step: Step, *arrays: np.ndarray) -> Pending:
        results = step(*map(self.upload, arrays)) or ()
        return lambda: [result.cpu().numpy() for result in results]


def padded(values: np.ndarray, size: int, filling: Sequence[int] | None = None) -> np.ndarray:
    """With further rows of `filling`, or by default of its last row."""
    if len(values) == size:
        return values
    more = np.full(
        (size - len(values), *values.shape[1:]), values[-1] if filling is None else filling, values.dtype
    )
    return np.concatenate([values, more])


class _Parcel:
    """Tensors in one buffer, so that they cross between host and device in one copy."""

    def __init__(self, like: Sequence[Tensor], device: torch.device) -> None:
        *starts, size = accumulate((own.nbytes + -own.nbytes % 256 for own in like), initial=0)
        self._layout = [
            (slice(at, at + own.nbytes), own.dtype, own.shape) for at, own in zip(starts, like, strict=True)
        ]
        self.bytes = torch.empty(size, dtype=torch.uint8, device=device)
        self.tensors = self._views(self.bytes)

    def fill(self, tensors: Sequence[Tensor], buffer: Tensor | None = None) -> None:
        for view, tensor in zip(
            self.tensors if buffer is None else self._views(buffer), tensors, strict=True
        ):
            view.copy_(tensor)

    def upload(self, tensors: Sequence[Tensor]) -> None:
        if tensors:
            self.fill(tensors, host := torch.empty_like(self.bytes, device="cpu"))
            self.bytes.copy_(host, non_blocking=True)

    def download(self) -> list[np.ndarray]:
        return [view.numpy() for view in self._views(self.bytes.cpu())]

    def _views(self, buffer: Tensor) -> list[Tensor]:
        return [buffer[span].view(dtype).view(shape) for span, dtype, shape in self._layout]


class _Captured(NamedTuple):
    graph: Graph
    inputs: _Parcel
    outputs: _Parcel


class Graphs(Eager):
    """Each step is one launch, not several hundred. Batches are padded to a few sizes, which share graphs."""

    fixed = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.forget()

    def forget(self) -> None:
        self._captured: dict[Hashable, _Captured] = {}
        self._held: dict[Hashable, Any] = {}
        self._bytes = 0

    @property
    def is_crowded(self) -> bool:
        return len(self._captured) > _MOST_GRAPHS or self._bytes > _MOST_BYTES

    def size(self, count: int, cheap: int = CHEAP_SERIES) -> int:
        power = 1 << (count - 1).bit_length()
        step = power if power <= cheap else max(cheap // 4, power // 16)
        return -(-count // step) * step

    def hold(self, key: Hashable, make: Callable[[], Held]) -> Held:
        if key not in self._held:
            self._held[key] = make()
            self._bytes += sum(tensor.nbytes for tensor in self._held[key])
        return self._held[key]

    def live(self, going: Tensor) -> Tensor:
        return torch.arange(len(going), device=self.device)

    def __call__(self, key: Hashable, step: Step, *arrays: np.ndarray) -> Pending:
        given = list(map(torch.from_numpy, arrays))
        key = key, *((own.shape, own.dtype) for own in given)
        with torch.cuda.device(self.device):
            if captured := self._captured.get(key):
                captured.inputs.upload(given)
                captured.graph.replay()
            else:
                captured = self._captured[key] = self._run_and_capture(step, given)
        return captured.outputs.download

    def _run_and_capture(self, step: Step, given: Sequence[Tensor]) -> _Captured:
        """The plain run does this call's work, and lets Triton compile."""
        inputs = _Parcel(given, self.device)
        inputs.upload(given)
        results = step(*inputs.tensors) or ()
        outputs = _Parcel(results, self.device)
        outputs.fill(results)
        self._bytes += len(inputs.bytes) + len(outputs.bytes)
        del results
        return _Captured(
            Graph(self.device, lambda: outputs.fill(step(*inputs.tensors) or ())), inputs, outputs
        )
