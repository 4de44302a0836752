"""What every request passes first: who may ask, and how much of a body is taken."""

import asyncio
import gzip
import hmac
import io
import logging
import re
import time
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from dualcast.serve.metrics import Metrics
from dualcast.serve.wire import BODIES_HELD, SEND_LESS, SMALL_BODY, RefusedError, Reply

KEY_VARIABLE = "DUALCAST_API_KEY"
ASSETS, STREAM = "/docs/assets", "/v1/stream"

_OPEN = ("/", "/health", "/docs", "/openapi.json")
"""These hold nothing of any request, and a browser or a probe opens them without a key."""
_ROUTES = ("/v1/forecast", "/v1/risk", "/v1/report", "/v1/kinds", STREAM, "/metrics", *_OPEN)
_HOST = re.compile(r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]+))(?::\d{1,5})?")
PATIENCE = 60
"""Seconds for a body to arrive, or a stream's first message."""

log = logging.getLogger("dualcast.serve")


@dataclass(frozen=True)
class Access:
    on_loopback: bool = True
    key: str | None = field(default=None, repr=False)
    hosts: tuple[str, ...] = ()
    """Names that a proxy may pass on to a server on loopback."""

    def check(self, path: str, headers: Headers) -> None:
        if self.on_loopback:
            # A page elsewhere can make a browser send here, and can point its own name at this address.
            host = headers.get("host", "").lower()
            if not self._is_ours(host):
                raise RefusedError(
                    403, "the Host is not this machine; behind a proxy, name it with --allow-host"
                )
            origin = headers.get("origin")
            if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
                raise RefusedError(403, "a page from another origin may not use this server")
        if self.key and path not in _OPEN and not path.startswith(f"{ASSETS}/"):
            scheme, _, given = headers.get("authorization", "").partition(" ")
            if not (
                hmac.compare_digest(given.strip().encode(), self.key.encode()) and scheme.lower() == "bearer"
            ):
                raise RefusedError(401, "send the server's API key in the header `Authorization: Bearer KEY`")

    def _is_ours(self, host: str) -> bool:
        if not (parts := _HOST.fullmatch(host)):
            return False
        name = parts["address"] or parts["name"]
        try:
            return name == "localhost" or name in self.hosts or ip_address(name).is_loopback
        except ValueError:
            return False


def response_of(reply: Reply) -> Response:
    return Response(reply.body, reply.status, reply.headers, reply.media)


@dataclass(frozen=True)
class Guard:
    """ASGI middleware that checks access, and counts and times each answer."""

    app: ASGIApp
    access: Access
    metrics: Metrics
    logs_requests: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), 500

        async def marked(message: Message) -> None:
            nonlocal status
            if message["type"] == "websocket.accept":
                status = 101
            elif message["type"].endswith("http.response.start"):
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-content-type-options", b"nosniff")]
            await send(message)

        try:
            self.access.check(scope["path"], Headers(scope=scope))
            await self.app(scope, receive, marked)
        except RefusedError as error:
            await response_of(error.reply())(scope, receive, marked)
        finally:
            route, seconds = (
                scope["path"] if scope["path"] in _ROUTES else "other",
                time.perf_counter() - started,
            )
            self.metrics.requests.labels(route, status).inc()
            if status != 101:  # A stream's messages are timed one by one.
                self.metrics.seconds.labels(route).observe(seconds)
            if self.logs_requests:
                log.info("%s %s %d %.1f ms", (scope["client"] or "-")[0], route, status, 1e3 * seconds)


class TimedProtocol(HttpToolsProtocol):
    """Uvicorn times only silence after an answer. This closes a connection whose next head never ends."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head(True)

    def on_headers_complete(self) -> None:
        self._expect_head(False)
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        self._expect_head(not self.pipeline)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._expect_head(False)
        super().connection_lost(exc)

    def _expect_head(self, expected: bool) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = (
            self.loop.call_later(self.timeout_keep_alive, self.transport.close) if expected else None
        )


class BodyReader:
    """Reads bodies within the limit on each, and within one on all that the server holds at once."""

    def __init__(self, most: int) -> None:
        self._most, self._held = most, 0

    @asynccontextmanager
    async def body(self, request: Request) -> AsyncIterator[bytes]:
        """The body, decompressed. It counts as held until the block ends."""
        coding = request.headers.get("content-encoding", "identity").lower()
        if coding not in ("identity", "gzip"):
            raise RefusedError(415, "the only Content-Encoding that is taken is gzip")
        size = 0

        def hold(total: int) -> None:
            nonlocal size
            self._check(total)
            self._held, size = self._held + total - size, total
            if total > SMALL_BODY and self._held > BODIES_HELD * self._most:
                raise RefusedError(503, "the server holds too many large requests; try again shortly")

        try:
            self._check(int(request.headers.get("content-length", 0)))
            chunks = []
            try:
                async with asyncio.timeout(PATIENCE):
                    async for chunk in request.stream():
                        hold(size + len(chunk))
                        chunks.append(chunk)
            except (TimeoutError, ClientDisconnect):
                raise RefusedError(408, f"the body did not arrive within {PATIENCE} seconds") from None
            if coding == "gzip":
                with gzip.open(io.BytesIO(b"".join(chunks))) as stream:
                    chunks = []
                    hold(0)
                    while chunk := await _inflated(stream):
                        hold(size + len(chunk))
                        chunks.append(chunk)
            body = b"".join(chunks)
            chunks.clear()
            yield body
        finally:
            self._held -= size

    def _check(self, size: int) -> None:
        if size > self._most:
            limit = f"{self._most / 2**20:g} MiB"
            raise RefusedError(413, f"the body holds more than the limit of {limit}; {SEND_LESS}")


async def _inflated(stream: gzip.GzipFile) -> bytes:
    try:
        return await asyncio.to_thread(stream.read, 2**20)
    except (OSError, EOFError, zlib.error):
        raise RefusedError(422, "the body is not valid gzip") from None
