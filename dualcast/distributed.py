"""Processes: forked ones, and those of one job.

A job's processes share no disk: the first reads and writes, and tells the others. torch is imported only
where it is used, because `import dualcast` runs this module.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar
from weakref import WeakSet

from dualcast.devices import usable_gpus
from dualcast.errors import DualcastError

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
U = TypeVar("U")

_FORKED_WITHOUT_EXEC = 0x40
"""A bit of the flags in /proc/PID/stat."""


class ForkSafeLock:
    """A lock that is free in a forked child, where the thread that held it does not exist.

    What it guards must be usable when left half done, as a cache or a scratch buffer is.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        _LOCKS.add(self)

    def __enter__(self) -> None:
        self.lock.acquire()

    def __exit__(self, *error: object) -> None:
        self.lock.release()


_LOCKS: WeakSet[ForkSafeLock] = WeakSet()


def _renew_locks() -> None:
    for own in _LOCKS:
        own.lock = threading.Lock()
    if sys.version_info < (3, 12):  # Until then, each cached_property holds a lock while it computes.
        modules = [module for name, module in sys.modules.items() if name.startswith("dualcast.") and module]
        classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
        for member in (member for kind in classes for member in vars(kind).values()):
            if isinstance(member, cached_property):
                vars(member)["lock"] = threading.RLock()


def allow_forks() -> None:
    """A forked child has none of torch's threads, and GNU OpenMP would wait for them for ever.

    So they are dismissed before each fork, and parent and child start their own when they next need them.
    A child that was forked before this call may already lack them, and must keep to one thread.
    """
    os.register_at_fork(after_in_child=_renew_locks)
    if "torch" in sys.modules and _inherited_openmp():
        sys.modules["torch"].set_num_threads(1)
    else:
        os.register_at_fork(before=_dismiss_openmp_workers)


def _dismiss_openmp_workers() -> None:
    if "torch" in sys.modules:
        import ctypes

        if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
            pause(1)  # omp_pause_soft


def _inherited_openmp() -> bool:
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
        forked = bool(flags & _FORKED_WITHOUT_EXEC)
        return forked and b"libgomp" in Path(f"/proc/{os.getppid()}/maps").read_bytes()
    except OSError:
        return False


@dataclass(frozen=True)
class World:
    """A job's processes, which must all make the same calls in the same order. `World()` is one alone."""

    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> Self:
        loaded = sys.modules.get("torch.distributed")
        if loaded and loaded.is_available() and loaded.is_initialized():
            return cls(loaded.get_rank(), loaded.get_world_size())
        return cls()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every process's result, which must hold no GPU tensor. An error in one is raised in all."""
        if self.size == 1:
            return [work()]
        from torch.distributed import all_gather_object

        own: T | DualcastError
        try:
            own = work()
        except DualcastError as error:
            own = error
        results: list[Any] = [None] * self.size
        all_gather_object(results, own)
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

    def add_up(self, tensor: "Tensor") -> "Tensor":
        """Replace a tensor by its sum over the processes."""
        if self.size > 1:
            from torch.distributed import all_reduce

            all_reduce(tensor)
        return tensor

    def add_up_each(self, tensors: list["Tensor"]) -> list["Tensor"]:
        """Their sums over the processes, in one exchange: LoRA alone has hundreds of small gradients."""
        if self.size == 1:
            return tensors
        import torch

        sums = self.add_up(torch.cat([own.flatten() for own in tensors])).split(
            [own.numel() for own in tensors]
        )
        return [total.view_as(own) for total, own in zip(sums, tensors, strict=True)]

    def agree(self, *tensors: "Tensor") -> None:
        """Give each tensor the first process's values."""
        if self.size > 1:
            from torch.distributed import broadcast

            for tensor in tensors:
                broadcast(tensor.detach(), 0)


ALONE = World()


_PATIENCE = timedelta(hours=6)
"""The others wait while the first process validates or downloads."""


def is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def new_accelerator() -> Any:
    """Accelerate's handle on this job. Processes other than the first say only what goes wrong."""
    from accelerate import Accelerator, InitProcessGroupKwargs

    on_gpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() != "true" and usable_gpus()
    group = InitProcessGroupKwargs(timeout=_PATIENCE)
    accelerator = Accelerator(cpu=not on_gpu, kwargs_handlers=[group])
    if not accelerator.is_main_process:
        logging.getLogger("dualcast").setLevel(logging.ERROR)
    return accelerator
