"""Finished forecasts on disk, each batch under a hash of all that produced it, so that a backtest resumes."""

import hashlib
import json
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dualcast import migrations
from dualcast.config import canonical
from dualcast.data.clock import KnownNews
from dualcast.errors import InputError
from dualcast.forecaster import Forecaster, History

_FORMAT = "2:"
"""Begins each key."""
_SECONDS_UNSAVED = 2.0
"""The most work that a killed run loses besides its call in hand. Each write waits for the disk."""


class Answer(NamedTuple):
    """What a model gave for one batch."""

    values: np.ndarray
    """Flattened."""
    seconds: float


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._unsaved: list[tuple[str, str, float, bytes]] = []
        self._saved_at = time.monotonic()
        self._events: dict[str, bytes] = {}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path)
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"cannot write to the folder {path.parent}: {error}") from error
        with self._transaction() as database:
            database.execute("PRAGMA auto_vacuum = FULL")
            database.execute("CREATE TABLE IF NOT EXISTS batches (key PRIMARY KEY, model, seconds, forecast)")
            self._saved_by_0_1 = migrations.models_saved_by_0_1(database)

    def find(
        self,
        name: str,
        model: Forecaster,
        horizon: int,
        levels: Sequence[float],
        batches: Iterable[Sequence[History]],
    ) -> list[tuple[str, Answer | None]]:
        """Each batch's key, and the answer that is stored for it."""
        found: list[tuple[str, Answer | None]] = []
        old = migrations.model_identity_in_0_1(name, model, horizon) if name in self._saved_by_0_1 else None
        query = "SELECT forecast, seconds FROM batches WHERE key = ?"
        with self._transaction() as database:
            for histories in batches:
                key = batch_key(name, model, horizon, levels, histories, self._events)
                row = database.execute(query, [key]).fetchone()
                if row is None and old and not any(own.sees_past_its_bar for own in histories):
                    row = database.execute(query, [migrations.batch_key_in_0_1(old, histories)]).fetchone()
                found.append((key, Answer(np.frombuffer(row[0], "<f8"), row[1]) if row else None))
        return found

    def keep(self, name: str, answers: Mapping[str, Answer]) -> None:
        for key, (values, seconds) in answers.items():
            self._unsaved.append((key, name, seconds, values.astype("<f8").tobytes()))
        if time.monotonic() - self._saved_at > _SECONDS_UNSAVED:
            self._save()

    def forget(self, *names: str) -> None:
        self._unsaved = [row for row in self._unsaved if row[1] not in names]
        with self._transaction() as database:
            database.executemany("DELETE FROM batches WHERE model = ?", [[name] for name in names])

    def close(self) -> None:
        try:
            self._save()
        finally:
            self._database.close()

    def _save(self) -> None:
        with self._transaction() as database:
            database.executemany("REPLACE INTO batches VALUES (?, ?, ?, ?)", self._unsaved)
        self._unsaved, self._saved_at = [], time.monotonic()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._database:
                yield self._database
        except sqlite3.Error as error:
            # Only a damaged file is a bare DatabaseError. A full disk or a lock leaves it sound.
            damaged = type(error) is sqlite3.DatabaseError
            remedy = "delete it to start afresh" if damaged else "mend that, and the same command resumes"
            raise InputError(f"cannot use {self.path} ({error}): {remedy}") from error


def batch_key(
    name: str,
    model: Forecaster,
    horizon: int,
    levels: Sequence[float],
    histories: Iterable[History],
    events: dict[str, bytes],
) -> str:
    """A hash of values alone. What is unset or empty is left out, so a new field or column orphans nothing.

    A user's class counts too, since a subclass inherits the name and fingerprint of its parent. `events`
    keeps the hash of each series' events, which are the same at every origin of a run.
    """
    kind = type(model)
    own_class = None if kind.__module__.startswith("dualcast.") else kind.__qualname__
    fingerprint = str(getattr(model, "fingerprint", None))
    digest = hashlib.sha256(canonical([name, own_class, fingerprint, horizon, list(levels)]).encode())
    for history in histories:
        # The traded close only values positions.
        skipped = ("traded_close", *(() if history.sees_past_its_bar else ("as_of", "bar_end")))
        for field in sorted(fields(history), key=lambda field: field.name):
            value = None if field.name in skipped else vars(history)[field.name]
            if value is not None and not (isinstance(value, tuple) and not value):
                known = events if field.name == "events" else {}
                if history.item_id not in known:
                    known[history.item_id] = hashlib.sha256(_as_bytes(value)).digest()
                digest.update(field.name.encode() + known[history.item_id])
    return _FORMAT + digest.hexdigest()


def _as_bytes(value: Any) -> bytes:
    """The same for equal values in any unit of time, width of number or type of text."""
    if isinstance(value, KnownNews):
        return canonical([len(value), value.mark]).encode()
    if isinstance(value, pd.Timestamp):
        return value.isoformat().encode()
    if isinstance(value, pd.DataFrame):
        filled = [name for name in sorted(value) if value[name].notna().any()]
        return b"".join(name.encode() + hashlib.sha256(_as_bytes(value[name])).digest() for name in filled)
    if not hasattr(value, "dtype"):
        return canonical(value).encode()
    if value.dtype.kind == "M":
        return str(getattr(value.dtype, "tz", "")).encode() + value.to_numpy("<M8[us]").tobytes()
    if value.dtype.kind in "biuf":
        return np.asarray(value, "<f8").tobytes()
    return json.dumps(value.to_numpy(object, na_value=None).tolist(), default=str).encode()
