"""The processes of one job. They share no disk: the first reads and writes, and tells the others."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, distributed

from dualcast.errors import DualcastError

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Team:
    """Every process must make the same calls in the same order. `Team()` is one process alone."""

    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> Self:
        joined = distributed.is_available() and distributed.is_initialized()
        return cls(distributed.get_rank(), distributed.get_world_size()) if joined else cls()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every process's result, which must hold no GPU tensor. An error in one is raised in all."""
        if self.size == 1:
            return [work()]
        own: T | DualcastError
        try:
            own = work()
        except DualcastError as error:
            own = error
        results: list[Any] = [None] * self.size
        distributed.all_gather_object(results, own)
        for result in results:
            if isinstance(result, DualcastError):
                raise result
        return results

    def first(self, work: Callable[[], T]) -> T:
        """What `work` gives in the first process, which alone runs it."""
        results: list[Any] = self.each(lambda: work() if self.leads else None)
        return results[0]

    def map(self, work: Callable[[Sequence[T]], Sequence[U]], items: Sequence[T]) -> list[U]:
        """`work(items)`, which gives a result for each item, with the items divided among the processes."""
        shares = self.each(lambda: work(own) if len(own := self.share(items)) else [])
        return [shares[at % self.size][at // self.size] for at in range(len(items))]

    def add_up(self, tensor: Tensor) -> Tensor:
        """Replace a tensor by its sum over the processes."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    @torch.no_grad()
    def agree(self, *tensors: Tensor) -> None:
        """Give each tensor the first process's values."""
        for tensor in tensors if self.size > 1 else ():
            distributed.broadcast(tensor, 0)


ALONE = Team()


_PATIENCE = timedelta(hours=6)
"""The others wait while the first process validates or downloads."""


def is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def new_accelerator() -> Any:
    """Accelerate's handle on this job. Processes other than the first say only what goes wrong."""
    from accelerate import Accelerator, InitProcessGroupKwargs

    on_gpu = torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_CPU", "").lower() != "true"
    group = InitProcessGroupKwargs(timeout=_PATIENCE)
    accelerator = Accelerator(cpu=not on_gpu, kwargs_handlers=[group])
    if not accelerator.is_main_process:
        logging.getLogger("dualcast").setLevel(logging.ERROR)
    return accelerator
