"""A run of `dualcast bench`: its timings, its file, and what it shows beside an earlier one."""

import os
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Annotated, Self

import pydantic

from dualcast.bench import machine
from dualcast.bench.case import OPERATORS, OURS, build
from dualcast.display import terminal_table, terminal_text
from dualcast.errors import InputError
from dualcast.files import atomic_path
from dualcast.ops.backends import choose
from dualcast.validated import Count, Positive

BLOCKS = 5
"""The fastest and the slowest of five enclose the true median 15 times in 16."""
TOLERANCE = 1.1
"""Times within this factor count as the same."""

Blocks = Annotated[list[Positive], pydantic.Field(min_length=1)]
"""The median seconds of a call, in each block of calls."""


@dataclass(frozen=True)
class Work:
    operator: str
    shape: dict[str, Count]
    dtype: str

    def __str__(self) -> str:
        sizes = " ".join(f"{name}={size}" for name, size in self.shape.items())
        return terminal_text(f"{self.operator}: {sizes} {self.dtype}", 200)


@dataclass(frozen=True)
class Timing:
    work: Work
    backend: str
    seconds: dict[str, Blocks]
    """By contender."""
    agrees: dict[str, bool]
    yardstick: Blocks
    """The CPU seconds of `machine.yardstick` beside each block."""
    free: Positive
    """The share of the cores' time that it was given."""

    @classmethod
    def of(cls, work: Work, device: str, budget: float) -> Self:
        """Each contender has about `budget` seconds. They take turns, so that drift hits them all."""
        operator = OPERATORS[work.operator]
        device = device if operator.on_gpu else "cpu"
        case = build(work.operator, work.shape, work.dtype, device)
        agrees = case.check()
        seconds: dict[str, list[float]] = {name: [] for name in case.contenders}
        marks = []
        for _ in range(BLOCKS):
            for name, run in case.contenders.items():
                machine.settle()
                # The first call fills the caches, and counts only if there is no time for more.
                calls = machine.timed(run, 1, device)[0]
                if more := int(budget / BLOCKS / calls[0]):
                    calls = machine.timed(run, more, device)[0]
                seconds[name].append(median(calls))
            machine.settle()
            marks.append(machine.yardstick())
        yardstick, free = zip(*marks, strict=True)
        return cls(work, choose(operator.family, device), seconds, agrees, list(yardstick), median(free))

    def bounds(self, name: str = OURS) -> tuple[float, float]:
        """Between which a contender's time lies, had the machine been idle."""
        return min(self.seconds[name]) * self.free, max(self.seconds[name])

    def noise(self) -> str | None:
        """Why these times cannot be relied on, if so."""
        if self.free * TOLERANCE < 1:
            return f"other work took {1 - self.free:.0%} of the cores' time"
        spread = max(max(own) / min(own) for own in self.seconds.values())
        return f"times varied by {spread - 1:.0%} from block to block" if spread > TOLERANCE else None

    def __str__(self) -> str:
        ours, rows = self.seconds[OURS], []
        for name, own in self.seconds.items():
            cells = [duration(median(own)), f"±{(max(own) - min(own)) / 2 / median(own):.0%}"]
            if name == OURS:
                rows.append([f"{OURS} ({self.backend})", *cells, "", "", ""])
            else:
                agreement = "agrees" if self.agrees[name] else "DISAGREES"
                rows.append(
                    [
                        name,
                        *cells,
                        f"{median(own) / median(ours):.2f} x",
                        agreement,
                        verdict(self.bounds(name), self.bounds()),
                    ]
                )
        lines = terminal_table(rows, left=(0, 4, 5)) + [f"noisy: {why}" for why in [self.noise()] if why]
        return "\n  ".join([str(self.work), *lines])


def verdict(new: tuple[float, float], old: tuple[float, float], drift: float = 1.0) -> str:
    """Whether `new` is slower than `old`. The machine itself may have slowed by the factor `drift`."""
    lowest, highest = new[0] / old[1] / max(drift, 1), new[1] / old[0] / min(drift, 1)
    if lowest * TOLERANCE >= 1 and highest <= TOLERANCE:
        return "the same"
    # Half the tolerance, so that steady times near it still get an answer.
    if lowest > TOLERANCE**0.5:
        return "slower"
    return "faster" if highest * TOLERANCE**0.5 < 1 else "too noisy to tell"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):,g} {unit}"


@dataclass(frozen=True)
class Run:
    hardware: str
    versions: dict[str, str]
    timings: list[Timing]

    def save(self, path: str | os.PathLike[str]) -> None:
        with atomic_path(path) as scratch:
            scratch.write_bytes(pydantic.TypeAdapter(Run).dump_json(self, indent=1) + b"\n")

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Run":
        try:
            run = pydantic.TypeAdapter(Run).validate_json(Path(path).expanduser().read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        except pydantic.ValidationError:
            run = None
        if run is None or not all(OURS in timing.seconds for timing in run.timings):
            raise InputError(f"{path} is not a run that `dualcast bench --save` wrote")
        return run

    def beside(self, earlier: "Run") -> str:
        """How our time changed, for the work that both runs hold."""
        before = {str(timing.work): timing for timing in earlier.timings}
        rows = [["operator", "before", "now", "change", ""]]
        for new in self.timings:
            if old := before.get(str(new.work)):
                now, then = new.seconds[OURS], old.seconds[OURS]
                # On other hardware the change of speed is the question, and not noise.
                same = self.hardware == earlier.hardware
                drift = median(new.yardstick) / median(old.yardstick) if same else 1
                cells = (
                    duration(median(then)),
                    duration(median(now)),
                    f"{median(now) / median(then) - 1:+.0%}",
                )
                rows.append([new.work.operator, *cells, verdict(new.bounds(), old.bounds(), drift)])
            else:
                rows.append(
                    [new.work.operator, "", duration(median(new.seconds[OURS])), "", "not run at this shape"]
                )
        was, now_is = ({"hardware": run.hardware, **run.versions} for run in (earlier, self))
        changes = [
            f"{name} was {was.get(name)}, and is {own}"
            for name, own in now_is.items()
            if was.get(name) != own
        ]
        return "\n".join(
            [*terminal_table(rows, left=(0, 4)), *(terminal_text(line, 200) for line in changes)]
        )
