"""A run's output folder: whose it is, its state files, and its metrics."""

import hashlib
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
from accelerate import Accelerator
from accelerate.tracking import TensorBoardTracker

from dualcast import migrations
from dualcast.config import canonical
from dualcast.distributed import World
from dualcast.errors import InputError
from dualcast.files import SCRATCH_PREFIX, atomic_path, writing
from dualcast.model.checkpoint import Checkpoint, kind_in
from dualcast.storage import serialise
from dualcast.train.corpus import Corpus

STATE = "training"
"""The folder inside the output that holds an unfinished run."""
LOGS = "logs"
_IDENTITY = f"{LOGS}/run.sha256"
_FIRST_STAGE = f"{STATE}/first-stage"
_BY_VALUES = "values:"
"""Begins an identity, and tells it from those that dualcast 0.1 wrote."""
_NEWS_COLUMNS = ["item_id", "timestamp", "text", "source", "clock"]


class AlreadyFinished(InputError):
    """The run that was to be resumed has nothing left to do."""


@contextmanager
def training_folder(
    output: Path,
    recipe: object,
    corpus: Corpus,
    news: Mapping[str, pd.DataFrame],
    accelerator: Accelerator,
    resume: bool,
    *,
    start: Checkpoint | None = None,
    finishes: bool = True,
    first_stage: str | None = None,
) -> Iterator[Path]:
    """Yield the folder for state files. If the block `finishes` the run, they are removed after it."""
    world, identity = World.current(), _identity(recipe, start, corpus, news)

    def begin() -> None:
        earlier = (output / _IDENTITY).read_text() if (output / _IDENTITY).is_file() else None
        is_same = earlier == identity
        if earlier and not is_same and earlier.startswith(_BY_VALUES):
            is_same = earlier == _identity(recipe, start, corpus, news, migrations.REPORT_SETTINGS)
        elif earlier and not is_same:
            settings = migrations.run_settings_in_0_1(recipe, start, corpus.provenance, serialise)
            is_same = earlier == _hash(settings, corpus, news, np.float64)
        _check(output, earlier, is_same, resume)
        with writing(output):
            (output / STATE).mkdir(parents=True, exist_ok=True)
            for scratch in list(output.rglob(SCRATCH_PREFIX + "*")):  # Left by a run that was killed.
                shutil.rmtree(scratch, ignore_errors=True)
            with atomic_path(output / _IDENTITY) as file:
                file.write_text(identity)
            if first_stage:
                with atomic_path(output / _FIRST_STAGE) as file:
                    file.write_text(first_stage)
            accelerator.log_with = [TensorBoardTracker(LOGS, output)]
            accelerator.init_trackers(LOGS)

    world.first(begin)
    try:
        yield output / STATE
    finally:
        while accelerator.trackers:
            with suppress(OSError):
                accelerator.trackers.pop().finish()
    if finishes:
        world.first(lambda: _discard(output / STATE))


def first_stage_in(output: Path) -> str | None:
    """Where the unfinished run in a folder began, if it started from a checkpoint."""
    file = output / _FIRST_STAGE
    return file.read_text() if file.is_file() and _has_progress(output) else None


def _has_progress(output: Path) -> bool:
    return any(output.rglob("*.safetensors"))


def _discard(folder: Path) -> None:
    """In one move, so that a kill leaves all of the state or none."""
    with writing(folder):
        shutil.rmtree(folder.rename(folder.parent / LOGS / f"{SCRATCH_PREFIX}state"))


def _check(output: Path, earlier: str | None, is_same: bool, resume: bool) -> None:
    if kind_in(output) and not (earlier and (output / STATE).is_dir()):
        if resume and is_same:
            raise AlreadyFinished(f"the run in {output} is finished")
        raise InputError(f"{output} already holds a finished model; choose another --output")
    if earlier is None:
        if output.exists() and not (output.is_dir() and _holds_nothing(output)):
            raise InputError(f"{output} is not an empty folder; choose another --output")
    elif not _has_progress(output):
        return
    elif not resume:
        raise InputError(f"{output} holds an unfinished run; go on with --resume, or choose another --output")
    elif not is_same:
        hint = "" if earlier.startswith(_BY_VALUES) else migrations.RUN_HINT_0_1
        raise InputError(
            f"the run in {output} began with another recipe or other data, so it cannot go on{hint}"
        )


def _holds_nothing(output: Path) -> bool:
    """Nothing but what a run makes before it writes its identity."""
    return all(
        path.name in (STATE, LOGS)
        and path.is_dir()
        and all(inner.name.startswith(SCRATCH_PREFIX) for inner in path.iterdir())
        for path in output.iterdir()
    )


def _identity(
    recipe: object,
    start: Checkpoint | None,
    corpus: Corpus,
    news: Mapping[str, pd.DataFrame],
    keeping: tuple[str, ...] = (),
) -> str:
    """In float32, since the last bit of a log can depend on the processor, and a run may move to another."""
    settings = canonical((recipe, start and start.digest(), corpus.provenance), keeping)
    return _BY_VALUES + _hash(settings, corpus, news, np.float32)


def _hash(settings: str, corpus: Corpus, news: Mapping[str, pd.DataFrame], dtype: type) -> str:
    digest = hashlib.sha256(settings.encode())
    for close in corpus.given:
        digest.update(np.log(close[close > 0]).astype(dtype).tobytes())
    if corpus.sampling.rhythm or corpus.sampling.range_share:
        for series in (own for members in corpus.sets.values() for own in members):
            for name, values in series.track.fields.items():
                if name != "traded_close":  # It only values positions.
                    digest.update(values.tobytes())
        for events in corpus.events.values():
            digest.update(pd.util.hash_pandas_object(events, index=False).to_numpy().tobytes())
    for items in news.values():
        digest.update(
            pd.util.hash_pandas_object(items.filter(_NEWS_COLUMNS), index=False).to_numpy().tobytes()
        )
    return digest.hexdigest()
