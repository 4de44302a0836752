"""Starts `dualcast serve` in another process, and loads it over loopback."""

import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import psutil
import pyarrow as pa

_PATIENCE = 300


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    log: Path

    @property
    def port(self) -> int:
        return int(self.wait_for(r"listening on http://127\.0\.0\.1:(\d+)")[1])

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def resident_mb(self) -> float:
        """Of all its processes."""
        first = psutil.Process(self.process.pid)
        return sum(own.memory_info().rss for own in (first, *first.children())) / 1e6

    def wait_for(self, pattern: str) -> re.Match[str]:
        """The first match in its log."""
        deadline = time.monotonic() + _PATIENCE
        while not (found := re.search(pattern, self.log.read_text())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server never said {pattern!r}:\n{self.log.read_text()}")
            time.sleep(0.02)
        return found


@contextmanager
def started(*options: str, environment: Mapping[str, str] | None = None) -> Iterator[Server]:
    """A server on a free port, in a process group of its own. It may not be ready yet."""
    words = [sys.executable, "-m", "dualcast", "serve", "--port=0", *options]
    variables = {**os.environ, "DUALCAST_API_KEY": "", **(environment or {})}
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(words, stdout=log, stderr=log, env=variables, process_group=0)
        try:
            yield Server(process, Path(log.name))
        finally:
            process.kill()
            process.wait()


def series_of(prices: pd.DataFrame) -> list[dict[str, object]]:
    """The `prices` of a request, from a long frame."""
    from dualcast.data import stamp_text

    return [
        {"item_id": item_id}
        | {name: own[name].tolist() for name in own.columns[2:]}
        | {"timestamp": stamp_text(pd.Index(own["timestamp"]))}
        for item_id, own in prices.groupby("item_id")
    ]


def post(
    body: bytes | Mapping[str, object], route: str = "/v1/forecast", media: str = "application/json"
) -> bytes:
    """A whole HTTP request, which asks for an answer of its own type."""
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {route} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: {media}\r\nAccept: {media}\r\n"
    return f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content


def in_arrow(prices: pd.DataFrame, fields: Mapping[str, object], route: str) -> bytes:
    table = pa.Table.from_pandas(prices, preserve_index=False)
    table, sink = table.replace_schema_metadata({"options": json.dumps(fields)}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return post(sink.getvalue().to_pybytes(), route, "application/vnd.apache.arrow.stream")


@dataclass
class Crowd:
    """Some clients who share a list of requests. Each sends its next when it has read its last answer."""

    requests: Iterable[bytes]
    clients: int = 1
    pause: float = 0
    """Seconds between a client's requests."""
    seconds: list[float] = field(default_factory=list)
    """From each request's first byte to its answer's last."""
    last: bytes = b""

    async def client(self, port: int, requests: Iterator[bytes], over: asyncio.Event) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=2**22)
        try:
            while not over.is_set() and (request := next(requests, None)):
                start = time.perf_counter()
                writer.write(request)
                head = await reader.readuntil(b"\r\n\r\n")
                self.last = await reader.readexactly(int(head.partition(b"content-length: ")[2].split()[0]))
                self.seconds.append(time.perf_counter() - start)
                if not head.startswith(b"HTTP/1.1 200"):
                    raise RuntimeError(f"{head.splitlines()[0]!r}: {self.last[:300]!r}")
                if self.pause:
                    await asyncio.sleep(self.pause)
        finally:
            writer.close()


def load(port: int, crowd: Crowd, beside: Sequence[Crowd] = ()) -> float:
    """The seconds until `crowd` has all its answers. Those `beside` it keep sending until then."""

    import uvloop  # A GPU's machine need not have it.

    async def run() -> float:
        over = asyncio.Event()

        def clients(own: Crowd) -> "asyncio.Future[list[None]]":
            requests = iter(own.requests)
            return asyncio.gather(*(own.client(port, requests, over) for _ in range(own.clients)))

        async with asyncio.timeout(_PATIENCE):
            others, start = list(map(clients, beside)), time.perf_counter()
            await clients(crowd)
            seconds = time.perf_counter() - start
            over.set()
            await asyncio.gather(*others)
        return seconds

    return uvloop.run(run())
