"""Examples that all processes build, kept part by part in the run's folder so that a run resumes."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from dualcast.display import progress_bar
from dualcast.distributed import World
from dualcast.files import atomic_path
from dualcast.migrations import are_examples_of_0_1
from dualcast.train.progress import is_shown
from dualcast.train.recipe import chunks

Arrays = dict[str, np.ndarray]
Places = Sequence[list[int]]


def cached_parts(
    build: Callable[[Places], Arrays],
    places: Places,
    per_file: int,
    folder: Path,
    world: World,
) -> Iterator[Arrays]:
    """What `build` makes of each part of the windows at `places`. Every process calls it."""
    parts = chunks(places, per_file)
    with progress_bar(f"all {folder.name} examples", len(parts), "part", is_shown()) as advance:
        for number, part in enumerate(parts):
            file = folder / f"{number}.safetensors"
            arrays = world.first(partial(_read, file))
            if arrays is None or are_examples_of_0_1(arrays):
                arrays = build(part)
                world.first(partial(_write, file, arrays))
            advance(1)
            yield arrays


def _read(file: Path) -> Arrays | None:
    return load_file(file) if file.exists() else None


def _write(file: Path, arrays: Arrays) -> None:
    with atomic_path(file) as scratch:
        scratch.write_bytes(save({name: array.copy() for name, array in arrays.items()}))
