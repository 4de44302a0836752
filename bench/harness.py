"""Times dualcast beside its peers. A suite is a pytest module, whose TABLE names a table of the page:

    def test_search(bench):
        rows = bench.size(1_000_000, toy=100)        # bench.device and bench.toy are also there
        ours, peer = ...                             # pytest.importorskip("faiss") skips an absent peer
        codes = bench.race("RVQ search", {OURS: ours, "faiss": peer}, targets={"faiss": 2})
        assert agree(codes[OURS], codes["faiss"])    # a test that fails saves no row

Work that takes long, or whose peers may be absent, has a test for each contender and calls `bench.time`.
A contender's ratio is its median time over that of OURS for the same work in the same run. The `settings`
fixture gives device, toy and size to fixtures of wider scope.

    pytest bench [--device=cuda] [--toy] [--results=DIR]

Rows are printed, and merged into DIR if it is given. The published ones are in bench/results/.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from bench import limits
from bench.store import OURS, Row
from dualcast.bench import machine

__all__ = ["OURS", "Bench", "Settings", "toy_shape"]

T = TypeVar("T")

_SECONDS = 1.0
_MIN_ROUNDS, _MAX_ROUNDS = 3, 2000


def toy_shape(shape: Mapping[str, int]) -> dict[str, int]:
    """An operator's shape, cut to sizes that every operator takes."""
    most = {"rows": 100, "layers": 2, "series": 2, "steps": 20, "context": 20}
    return {axis: min(size, most.get(axis, 64)) for axis, size in shape.items()}


@dataclass
class Settings:
    device: torch.device
    toy: bool

    def size(self, full: T, *, toy: T, cuda: T | None = None) -> T:
        """The value for this run; `cuda` stands in for `full` on a GPU."""
        if self.toy:
            return toy
        return cuda if cuda is not None and self.device.type == "cuda" else full


@dataclass
class Bench(Settings):
    benchmark: Callable[[], Any]
    """Gives the test's pytest-benchmark fixture, which can time one function."""
    rows: list[Row] = field(default_factory=list)

    @property
    def row(self) -> Row:
        """The last that was timed."""
        return self.rows[-1]

    def time(
        self,
        work: str,
        contender: str,
        function: Callable[[], T],
        *,
        target: float | None = None,
        items: tuple[int, str] | None = None,
        flops: float = 0,
        dtype: torch.dtype = torch.float32,
        bytes_moved: float = 0,
        rounds: int | None = None,
        warm_up: bool = True,
    ) -> T:
        """Time `function` and return its last result.

        `target` is the least ratio wanted over this peer (0.2 for "within 5 x"). `items` is what one call
        processes, with its unit. `flops` in `dtype` and `bytes_moved` are what one call needs, and give the
        share of the machine's limit. Without `rounds`, it runs for a second, and three times or more.
        """
        machine.settle()
        first = self._rounds(function, 1)[0][0] if warm_up else _SECONDS
        if rounds is None:
            rounds = min(max(int(_SECONDS / first), _MIN_ROUNDS), _MAX_ROUNDS)
        run = self._rounds if self.rows else partial(self._benchmarked, work)
        seconds, result = run(function, 1 if self.toy else rounds)
        row = self.record(work, contender, seconds, target=target, items=items)
        shares = []
        if flops:
            shares.append((flops / row.seconds, limits.matmul_rate(self.device, dtype, self.toy)))
        if bytes_moved:
            shares.append((bytes_moved / row.seconds, limits.bandwidth(self.device, self.toy)))
        if shares:
            row.share, row.limit = max((rate / limit.per_second, limit.label) for rate, limit in shares)
        return result

    def race(
        self,
        work: str,
        functions: Mapping[str, Callable[[], T]],
        *,
        blocks: int = 3,
        rounds: Mapping[str, int] | None = None,
        targets: Mapping[str, float] | None = None,
    ) -> dict[str, T]:
        """Time the contenders in turns, so that drift in the machine hits them all. Returns the last results.

        A block has a contender's `rounds`, by default one, and starts once the threads of the block before
        are asleep. A block of several rounds begins with one more, which fills the caches and is not counted.
        """
        seconds: dict[str, list[float]] = {name: [] for name in functions}
        results = {}
        for _ in range(1 if self.toy else blocks):
            for name, function in functions.items():
                count = 1 if self.toy else (rounds or {}).get(name, 1)
                machine.settle()
                own, results[name] = self._rounds(function, count + (count > 1))
                seconds[name] += own[-count:]
        for name, own in seconds.items():
            self.record(work, name, own, target=(targets or {}).get(name))
        return results

    def record(
        self,
        work: str,
        contender: str,
        seconds: list[float],
        *,
        target: float | None = None,
        items: tuple[int, str] | None = None,
    ) -> Row:
        """A row for rounds that were timed elsewhere."""
        low, median, high = np.percentile(seconds, [25, 50, 75]).tolist()
        row = Row(work, contender, median, high - low, len(seconds))
        row.target = None if contender == OURS else target
        if items is not None:
            row.rate, row.unit = items[0] / median, items[1]
        self.rows.append(row)
        return row

    def note(self, contender: str | None = None, /, **fields: float | str) -> None:
        """Add free fields to a contender's row, or to the last."""
        next(row for row in self.rows[::-1] if contender in (None, row.contender)).notes.update(fields)

    def aim(self, seconds: float, wording: str) -> None:
        """Say whether the last row meets a target that is set for an H100."""
        if self.device.type == "cuda" and not self.toy:
            self.row.goal, self.row.met = wording, self.row.seconds <= seconds

    def _benchmarked(self, work: str, function: Callable[[], T], count: int) -> tuple[list[float], T]:
        """Through pytest-benchmark, so that its options save and compare these rounds."""
        (timer := self.benchmark()).group = work
        seconds: list[float] = []

        def once() -> T:
            own, result = self._rounds(function, 1)
            seconds.extend(own)
            return result

        return seconds, timer.pedantic(once, rounds=count)

    def _rounds(self, function: Callable[[], T], count: int) -> tuple[list[float], T]:
        return machine.timed(function, count, self.device)
