"""The queues, and the worker processes that empty them.

There is no timer. An idle worker takes a request at once, and those that arrive meanwhile are its next batch.
"""

import asyncio
import logging
import multiprocessing
import pickle
import socket
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from typing import Any, NamedTuple

from dualcast.errors import DualcastError
from dualcast.serve.metrics import Metrics
from dualcast.serve.wire import FAST, LANES, LENGTH, Call, RefusedError, Reply, Service, framed
from dualcast.serve.worker import work

_BATCH_REQUESTS, _BATCH_BYTES = 32, 2**21
_GONE = 499
"""nginx's status for a client that left. Only the metrics see it."""

log = logging.getLogger("dualcast.serve")


class _Pending(NamedTuple):
    call: Call
    departure: "asyncio.Future[object] | None"
    """Done once the client has left."""
    reply: "asyncio.Future[Reply | str]"
    worker: int | None
    """The one that holds its stream. Any may take another request."""

    def settle(self, reply: Reply | str) -> None:
        if not self.reply.done():
            self.reply.set_result(reply)


class _Queue:
    """A lane's queue. Of several idle workers, the last to answer is woken first: its caches are warm."""

    def __init__(self) -> None:
        self.waiting: deque[_Pending] = deque()
        self._idle: dict[int, asyncio.Future[None]] = {}

    def put(self, pending: _Pending) -> None:
        self.waiting.append(pending)
        for worker, idle in reversed(self._idle.items()):
            if pending.worker in (None, worker) and not idle.done():
                return idle.set_result(None)

    async def take(self, worker: int) -> list[_Pending]:
        """A batch, once there is a request that this worker may take."""
        while not (taken := self._batch(worker)):
            self._idle[worker] = asyncio.get_running_loop().create_future()
            try:
                await self._idle[worker]
            finally:
                del self._idle[worker]
        return taken

    def _batch(self, worker: int) -> list[_Pending]:
        taken: list[_Pending] = []
        others, size = [], 0
        while self.waiting and len(taken) < _BATCH_REQUESTS and size < _BATCH_BYTES:
            if (pending := self.waiting.popleft()).worker in (None, worker):
                taken.append(pending)
                size += len(pending.call.body)
            else:
                others.append(pending)
        self.waiting.extendleft(reversed(others))
        return taken


class Pool:
    def __init__(self, service: Service, metrics: Metrics) -> None:
        self.service, self._metrics = service, metrics
        self.model: str | None = None
        self.pids: dict[int, int] = {}
        """Of the workers that are ready, by number."""
        self.warm = asyncio.Event()
        """Set once all have been ready."""
        self._streams: dict[int, int] = {}
        """The worker of each open stream, by its number."""
        self._numbers = count(1)
        self._queues = {lane: _Queue() for lane in LANES}
        metrics.watch(
            {lane: queue.waiting.__len__ for lane, queue in self._queues.items()}, self.pids, self._streams
        )

    @property
    def is_ready(self) -> bool:
        return self.warm.is_set() and bool(self.pids)

    async def answer(self, call: Call, leaves: Callable[[], Awaitable[object]] | None = None) -> Reply:
        """`leaves` returns when the client does. Only long work is worth watching for that."""
        reply: Reply | str = call.first_lane
        departure = None
        try:
            while isinstance(reply, str):
                self.admit(reply)
                if leaves and reply != FAST and departure is None:
                    departure = asyncio.ensure_future(leaves())
                reply = await self._put(reply, call, departure)
        finally:
            if departure is not None:
                departure.cancel()
        return reply

    @contextmanager
    def stream(self) -> Iterator[int]:
        """The number of a new stream, which the worker with the fewest holds until the block ends."""
        self.admit()
        if len(self._streams) >= (most := self.service.limits.streams):
            raise RefusedError(503, f"{most:,} streams are open, which is the limit; see --max-streams")
        number = next(self._numbers)
        self._streams[number] = min(self.pids, key=list(self._streams.values()).count)
        try:
            yield number
        finally:
            self._put(FAST, Call("close", b"", stream=number), None)
            del self._streams[number]

    def _put(self, lane: str, call: Call, departure: Any) -> "asyncio.Future[Reply | str]":
        reply = asyncio.get_running_loop().create_future()
        self._queues[lane].put(_Pending(call, departure, reply, self._streams.get(call.stream)))
        return reply

    def admit(self, lane: str | None = None) -> None:
        if not self.is_ready:
            raise RefusedError(503, "the model is warming up; try again when /health answers 200")
        if lane and len(self._queues[lane].waiting) >= (most := self.service.limits.queue):
            raise RefusedError(503, f"the {lane} queue is full, at {most:,} requests; try again shortly")

    async def run(self) -> None:
        """Keep the workers running until cancelled. Raises if one cannot start."""
        keepers = [asyncio.create_task(self._keep(number)) for number in range(self.service.workers)]
        try:
            await asyncio.gather(*keepers)
        finally:
            await _cancel(keepers)
            for queue in self._queues.values():
                while queue.waiting:
                    queue.waiting.popleft().settle(RefusedError(503, "the server is stopping").reply())

    async def _keep(self, number: int) -> None:
        while True:
            status = await self._live(number)
            log.error("worker %d ended with status %s; starting another", number, status)
            self._metrics.restarts.inc()

    async def _live(self, number: int) -> int | None:
        """One worker process, from its start to its exit status."""
        ours, theirs = zip(*(socket.socketpair() for _ in range(1 + len(LANES))), strict=True)
        arguments = self.service, number, theirs[0], list(zip(LANES, theirs[1:], strict=True))
        process = multiprocessing.get_context("spawn").Process(target=work, args=arguments)
        feeders: list[asyncio.Task[None]] = []
        with ExitStack() as stack:
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            for end in theirs:
                end.close()
            streams = [await asyncio.open_connection(sock=end, limit=2**22) for end in ours]
            for _, writer in streams:
                stack.callback(writer.close)
            control = streams[0][0]
            try:
                said = await _receive(control)
            except (EOFError, ConnectionError):
                raise DualcastError(
                    "a worker ended while it loaded the model; is there enough memory?"
                ) from None
            if isinstance(said, DualcastError):
                raise said
            try:
                for lane, (reader, writer) in zip(LANES, streams[1:], strict=True):
                    feeders.append(asyncio.create_task(self._feed(lane, number, reader, writer)))
                self.model, self.pids[number] = said, process.pid or 0
                if len(self.pids) == self.service.workers:
                    self.warm.set()
                with suppress(ConnectionError):
                    await control.read()
            finally:
                self.pids.pop(number, None)
                await _cancel(feeders)
        return process.exitcode

    async def _feed(
        self, lane: str, number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with suppress(EOFError, ConnectionError):
            while True:
                await self._send_batch(lane, number, reader, writer)

    async def _send_batch(
        self, lane: str, number: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        taken = await self._queues[lane].take(number)
        try:
            for pending in taken:
                if pending.departure is not None and pending.departure.done():
                    pending.settle(Reply(_GONE, b""))
            if batch := [pending for pending in taken if not pending.reply.done()]:
                self._metrics.batches.labels(lane).observe(len(batch))
                writer.write(framed([pending.call for pending in batch]))
            awaited = len(batch)
            while awaited:
                for at, reply in await _receive(reader):
                    batch[at].settle(reply)
                    awaited -= 1
        except BaseException:
            for pending in taken:
                pending.settle(RefusedError(500, "the worker ended while it held this request").reply())
            raise


async def _receive(reader: asyncio.StreamReader) -> Any:
    (length,) = LENGTH.unpack(await reader.readexactly(LENGTH.size))
    return pickle.loads(await reader.readexactly(length))


async def _cancel(tasks: "list[asyncio.Task[None]]") -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
