"""What the HTTP process and its workers tell each other, and the settings that they share."""

import json
import pickle
import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

JSON, ARROW, CSV, FORM = (
    "application/json",
    "application/vnd.apache.arrow.stream",
    "text/csv",
    "multipart/form-data",
)
ARROW_FILE, HTML = "application/vnd.apache.arrow.file", "text/html"

FAST, BULK, SLOW = LANES = "fast", "bulk", "slow"
"""Each has its own queue, and its own thread in every worker. A request only ever moves to the right."""
SMALL_BODY = 2**19
"""The most bytes in the fast lane. One series of 4,096 full bars takes about 400,000."""

BODIES_HELD = 4
"""The bodies in memory may come to this many of the largest, and so may one worker's streams."""
LONGEST_MESSAGE = 32 * 2**20
"""Of a stream. It is in memory before the server can weigh it against the others."""
STREAM_LOST = 410

SEND_LESS = "send less at a time, or start the server with a higher --max-body"

LENGTH = struct.Struct("!Q")


@dataclass(frozen=True)
class Limits:
    """Each is an option of the command, such as --max-body."""

    body: int = field(default=256, metadata={"about": "MiB in a request, after decompression"})
    series: int = field(default=10_000, metadata={"about": "series in a request"})
    revised: int = field(default=1000, metadata={"about": "series of a request that take the slow path"})
    path_steps: int = field(default=2**30, metadata={"about": "series times steps times paths in a request"})
    queue: int = field(default=256, metadata={"about": "requests that wait in each lane"})
    streams: int = field(default=32, metadata={"about": "open streams"})

    @property
    def body_bytes(self) -> int:
        return self.body * 2**20


@dataclass(frozen=True)
class Service:
    """What the operator chose. No request can change it."""

    model: str | None = None
    devices: tuple[str, ...] = ()
    """Workers take them in turn. With none, a model that runs on torch takes the GPUs in turn."""
    precision: str = "auto"
    backbone: str | None = None
    workers: int = 1
    limits: Limits = Limits()


class Call(NamedTuple):
    """A request whose body has been decompressed, and not yet parsed."""

    route: str
    """One of "forecast", "risk", "report" and "kinds"; or for a stream "start", "update" and "close"."""
    body: bytes
    media: str = JSON
    accept: str = JSON
    boundary: str = ""
    """Between the parts of a form."""
    query: tuple[tuple[str, str], ...] = ()
    stream: int = 0
    """The number of the stream that it belongs to, from 1 up."""

    @property
    def first_lane(self) -> str:
        return FAST if self.media != FORM and len(self.body) <= SMALL_BODY else BULK


class Reply(NamedTuple):
    status: int
    body: bytes
    media: str = JSON
    headers: dict[str, str] | None = None
    series: tuple[int, int, int] = (0, 0, 0)
    """How many took the fast path alone, took the slow path, and failed."""


class RefusedError(Exception):
    """A request that gets an error. Its words go to its sender, and never to a log."""

    def __init__(self, status: int, detail: str, failures: dict[str, str] | None = None) -> None:
        super().__init__(status, detail, failures)
        self.status, self.detail, self.failures = status, detail, failures

    def reply(self) -> Reply:
        body = {"detail": self.detail} | ({"failures": self.failures} if self.failures else {})
        headers = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}.get(self.status)
        return Reply(self.status, json.dumps(body).encode(), JSON, headers, (0, 0, len(self.failures or ())))


def framed(message: Any) -> bytes:
    """For a socket pair between the server's own processes. What a client sent stays bytes within it."""
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(payload)) + payload
