"""Writes that either finish or leave the target as it was."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dualcast.errors import InputError

SCRATCH_PREFIX = ".dualcast-"
PENDING = "pending-save"
"""The folder of a complete save whose files have yet to be moved to their places."""


def cache_folder() -> Path:
    """For what can be worked out again."""
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "dualcast"
    return Path(os.path.expanduser(os.environ.get("DUALCAST_CACHE") or shared))


@contextmanager
def writing(target: str | os.PathLike[str]) -> Iterator[None]:
    """A failure of the disk inside the block becomes an error that names the target."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}") from error


@contextmanager
def atomic_path(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path with the target's name, and move it into place if the block succeeds.

    The block may make a file or a folder there. A folder replaces only a missing or empty one.
    """
    final = Path(target).expanduser().resolve()
    with writing(target):
        final.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=final.parent))
        try:
            yield scratch / final.name
            _flush(scratch / final.name)
            os.replace(scratch / final.name, final)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def atomic_files(folder: Path, obsolete: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a scratch folder whose files all replace their namesakes in `folder`, or none do.

    One rename commits them, as PENDING. Whatever interrupts the moves after that, a reader that goes through
    `latest` sees only new files. The folder's other files stay, except the `obsolete` ones.
    """
    folder = folder.expanduser()
    with writing(folder):
        _move_pending(folder)
        with atomic_path(folder / PENDING) as scratch:
            scratch.mkdir()
            yield scratch
            for path in scratch.iterdir():
                _flush(path)
        for name in obsolete:
            (folder / name).unlink(missing_ok=True)
        _move_pending(folder)


def latest(folder: Path, name: str) -> Path:
    """Where to read a file that `atomic_files` wrote."""
    return pending if os.path.exists(pending := folder / PENDING / name) else folder / name


def _move_pending(folder: Path) -> None:
    if (folder / PENDING).is_dir():
        for path in list((folder / PENDING).iterdir()):
            os.replace(path, folder / path.name)
        (folder / PENDING).rmdir()


def _flush(path: Path) -> None:
    """Otherwise a power cut could keep a file's new name and lose its bytes."""
    if path.is_file():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
