"""`dualcast bench`: time operators beside their references and peers, and check that they agree."""

from __future__ import annotations

import argparse
import logging
from importlib.util import find_spec
from typing import TYPE_CHECKING

from dualcast.bench.case import FLOATS, OPERATORS
from dualcast.cli.reading import show
from dualcast.errors import DualcastError, InputError
from dualcast.ops.backends import needs_torch

if TYPE_CHECKING:
    from dualcast.bench.run import Run, Work

_AXES = list(dict.fromkeys(axis for operator in OPERATORS.values() for axis in operator.shape))
_LARGEST = 2**31 - 1

log = logging.getLogger("dualcast")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("operators", nargs="*", metavar="OPERATOR", help="(default: all, or those of --compare)")
    add("--dtype", choices=FLOATS, help="of the inputs and weights (default: float32)")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add("--seconds", type=float, default=0.5, help="for each contender (default: %(default)s)")
    add("--save", metavar="FILE", help="write the run as JSON")
    add("--compare", nargs="+", metavar="FILE", help="a saved run to compare with; or two, to time nothing")
    group = parser.add_argument_group("shapes")
    for axis in _AXES:
        group.add_argument(_flag(axis), type=_size, metavar="N")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "operators, and their default shapes:\n" + "\n".join(
        f"  {name:<20}" + " ".join(f"{_flag(axis)} {size}" for axis, size in operator.shape.items())
        for name, operator in OPERATORS.items()
    )


def run(args: argparse.Namespace) -> int:
    from dualcast.bench.run import Run

    saved = [Run.load(path) for path in args.compare or ()]
    if len(saved) > 2 or (len(saved) == 2 and (args.operators or args.save or _asked(args))):
        raise InputError("--compare takes one saved run, or else two and no other argument")
    latest = saved[1] if len(saved) == 2 else _measured(args, saved[0] if saved else None)
    if saved:
        show(latest.beside(saved[0]))
    if wrong := [own.work.operator for own in latest.timings if not all(own.agrees.values())]:
        raise DualcastError(f"the results disagree for {', '.join(wrong)}")
    return 0


def _measured(args: argparse.Namespace, earlier: Run | None) -> Run:
    from dualcast.bench import machine
    from dualcast.bench.run import Run, Timing
    from dualcast.results.saving import check_output

    if args.save is not None:
        check_output(args.save, [".json"])
    if not 0 <= args.seconds <= 3600:
        raise InputError(f"--seconds must lie between 0 and 3600, not {args.seconds}")
    works, device = _works(args, earlier), _device(args.device)
    latest = Run(machine.hardware(device), machine.versions(), [])
    show(f"On {latest.hardware}. Each time is one call's, and each ratio is over dualcast's.\n")
    for work in works:
        try:
            latest.timings.append(Timing.of(work, device, args.seconds))
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "allocate" not in str(error):
                raise
            raise InputError(f"there is not enough memory for {work}") from error
        show(f"{latest.timings[-1]}\n")
        if args.save is not None:
            latest.save(args.save)  # A run that is cut short keeps what it measured.
    if noisy := sum(timing.noise() is not None for timing in latest.timings):
        show(f"The machine was too noisy to tell small differences in {noisy} of {len(works)} timings.")
    return latest


def _works(args: argparse.Namespace, earlier: Run | None) -> list[Work]:
    """A size comes from the options, or else the earlier run, or else the operator's default."""
    from dualcast.bench.run import Work

    before = {own.work.operator: own.work for own in earlier.timings} if earlier else {}
    names = [name.lower().replace("-", "_") for name in args.operators] or list(before)
    if unknown := [name for name in names if name not in OPERATORS]:
        raise InputError(f"there is no operator {unknown[0]!r}; choose from {', '.join(OPERATORS)}")
    if not names:
        names = [name for name, own in OPERATORS.items() if own.module == "rewards" or find_spec("torch")]
        if len(names) < len(OPERATORS):
            log.info("the other operators need torch: pip install 'dualcast[torch]'")
    asked, works = _asked(args), []
    for name in dict.fromkeys(names):
        operator, old = OPERATORS[name], before.get(name)
        sizes = {**operator.shape, **(old.shape if old else {}), **asked}
        dtype = next(
            own for own in (args.dtype, old and old.dtype, *operator.dtypes) if own in operator.dtypes
        )
        works.append(Work(name, {axis: sizes[axis] for axis in operator.shape}, str(dtype)))
    unused = [_flag(axis) for axis in asked if not any(axis in work.shape for work in works)]
    if args.dtype and all(work.dtype != args.dtype for work in works):
        unused.append(f"--dtype {args.dtype}")
    if args.device not in (None, "cpu") and not any(OPERATORS[name].on_gpu for name in names):
        unused.append(f"--device {args.device}")
    if unused:
        raise InputError(f"{unused[0]} does not apply to {', '.join(names)}; --help lists the shapes")
    return works


def _asked(args: argparse.Namespace) -> dict[str, int]:
    return {axis: size for axis in _AXES if (size := getattr(args, axis)) is not None}


def _device(name: str | None) -> str:
    if name in (None, "cpu") and not find_spec("torch"):
        return "cpu"
    with needs_torch(f"the device {name}"):
        from dualcast.model.backbone import pick_device

    return str(pick_device(name))


def _size(text: str) -> int:
    if (
        not text.replace(",", "").replace("_", "").isdecimal()
        or not 0 < int(text.replace(",", "")) <= _LARGEST
    ):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {_LARGEST:,}")
    return int(text.replace(",", ""))


def _flag(axis: str) -> str:
    return "--" + axis.replace("_", "-")
