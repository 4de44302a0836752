"""Writes that either finish or leave the target as it was."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dualcast.errors import InputError

SCRATCH_PREFIX = ".dualcast-"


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
            if (scratch / final.name).is_file():
                # Otherwise a power cut could keep the new name and lose the bytes.
                with (scratch / final.name).open("r+b") as file:
                    os.fsync(file.fileno())
            os.replace(scratch / final.name, final)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
