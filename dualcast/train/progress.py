"""Progress bars for every phase of a run, and the pace of each, from which a dry run estimates the time."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeVar

from dualcast.display import progress_bar
from dualcast.distributed import World
from dualcast.train.recipe import chunks

T = TypeVar("T")


@dataclass
class Watch:
    shown: bool = False
    most: int | None = None
    """The largest batch that a phase may take, so that a trial is short."""
    pace: dict[str, float] = field(default_factory=dict)
    """Seconds per item in each phase's quickest batch, which leaves out warming up."""

    @contextmanager
    def timing(self, label: str, items: int) -> Iterator[None]:
        began = time.perf_counter()
        yield
        each = (time.perf_counter() - began) / items
        self.pace[label] = min(each, self.pace.get(label, each))


_WATCH: ContextVar[Watch | None] = ContextVar("watch", default=None)


@contextmanager
def watched_by(watch: Watch) -> Iterator[None]:
    token = _WATCH.set(watch)
    try:
        yield
    finally:
        _WATCH.reset(token)


def current_watch() -> Watch:
    return _WATCH.get() or Watch()


def is_shown() -> bool:
    return current_watch().shown and World.current().leads


def batches(label: str, items: Sequence[T], size: int | None, unit: str = "window") -> Iterator[Sequence[T]]:
    """`chunks`, with a bar that advances as the caller finishes each."""
    watch = current_watch()
    with progress_bar(label, len(items), unit, is_shown()) as advance:
        for batch in chunks(items, min(filter(None, (size, watch.most)), default=None)):
            with watch.timing(label, len(batch)):
                yield batch
            advance(len(batch))
