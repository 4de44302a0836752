"""From what a user names (files, folders, archives) to the bytes of each table."""

import bz2
import gzip
import lzma
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import pyarrow as pa

from dualcast.data.read.options import MAX_BYTES, check_size
from dualcast.errors import InputError

PathLike = str | os.PathLike[str]
Source = PathLike | Iterable[PathLike]

_TABLES = (
    ".csv",
    ".tsv",
    ".txt",
    ".xlsx",
    ".xlsm",
    ".xlsb",
    ".xls",
    ".ods",
    ".parquet",
    ".pq",
    ".json",
    ".jsonl",
    ".ndjson",
)
_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.input_stream, compression="zstd"),
}
_NOT_DATA = (".", "_", "~$", "readme", "license")
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)


@dataclass(frozen=True)
class Document:
    """One table's bytes."""

    label: str
    """How messages name it."""
    name: PurePath
    """Its file name, less any suffix of compression."""
    content: bytes
    listed: bool
    """Whether it was found in a folder or an archive, where files of another kind may lie too."""


def files_in(source: Source) -> list[Path]:
    """The files that a source names. A folder gives the tables directly inside it."""
    return [file for path in _paths(source) for file in _expand(path)]


def documents_in(source: Source) -> Iterator[Document]:
    for path in _paths(source):
        for file in _expand(path):
            with blamed_on(str(file)):
                if file.suffix.lower() == ".zip":
                    yield from _members(file)
                else:
                    name = PurePath(file.stem if file.suffix.lower() in _DECOMPRESSORS else file.name)
                    yield Document(str(file), name, _content(file), listed=file != path)


@contextmanager
def blamed_on(label: str) -> Iterator[None]:
    """Name the file in whatever goes wrong while it is read."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{label}: {error}") from None
    except _DAMAGE as error:
        raise InputError(f"{label}: cannot be read: {getattr(error, 'strerror', None) or error}") from error


def _paths(source: Source) -> list[Path]:
    named = [source] if isinstance(source, str | os.PathLike) else list(source)
    if not named or "" in named:
        raise InputError("no file was named")
    return [Path(path).expanduser() for path in named]


def _expand(path: Path) -> list[Path]:
    with blamed_on(str(path)):
        if not path.exists():
            raise InputError("no such file or folder")
        if not path.is_dir():
            return [path]
        files = sorted(file for file in path.iterdir() if _is_table(file) and file.is_file())
        if not files:
            raise InputError(f"the folder holds no file that ends in {', '.join(_TABLES)}")
        return files


def _is_table(path: PurePath) -> bool:
    name = PurePath(path.name.lower())
    inner = PurePath(name.stem) if name.suffix in _DECOMPRESSORS else name
    return inner.suffix in (*_TABLES, ".zip") and not name.name.startswith(_NOT_DATA)


def _content(file: Path) -> bytes:
    decompress = _DECOMPRESSORS.get(file.suffix.lower())
    if decompress is None:
        check_size(file.stat().st_size)
        with file.open("rb") as stream:
            # A pipe has no size to check beforehand.
            content = stream.read() if file.is_file() else stream.read(MAX_BYTES + 1)
        check_size(len(content))
        return content
    # Measure first, so that a file past the limit is refused without filling the memory.
    size = 0
    with decompress(file) as stream:
        while block := stream.read(2**22):
            size += len(block)
            check_size(size)
    with decompress(file) as stream:
        return stream.read(size)


def _members(file: Path) -> Iterator[Document]:
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if _is_table(PurePath(member.filename))]
        if not members:
            raise InputError("the archive holds no table")
        if any(member.flag_bits & 1 for member in members):
            raise InputError("the archive is encrypted; unpack it first")
        check_size(sum(member.file_size for member in members))
        for member in members:
            name = PurePath(PurePath(member.filename).name)
            yield Document(f"{file}/{member.filename}", name, archive.read(member), listed=len(members) > 1)
