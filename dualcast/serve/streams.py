"""The streams that a worker holds. A message adds to one, and is then answered like any other request."""

from collections.abc import Callable
from typing import Any

from dualcast.data.feed import Feed
from dualcast.display import named_reasons
from dualcast.errors import InputError
from dualcast.serve import bodies
from dualcast.serve.bodies import Inputs, Parsed
from dualcast.serve.wire import BODIES_HELD, SEND_LESS, STREAM_LOST, Call, Limits, RefusedError

_OF_ONE_MESSAGE: dict[str, Any] = {"prices": [], "news": None, "events": None, "drop": []}


class Streams:
    """A connection sends one message at a time, so no two lanes work on one stream."""

    def __init__(self, context: int, limits: Limits) -> None:
        self._context, self._limits = context, limits
        self._open: dict[int, tuple[Feed, Any, int]] = {}
        """By number: what each holds, its options, and its bytes."""

    def close(self, call: Call) -> None:
        self._open.pop(call.stream, None)

    def continued(self, call: Call, parsed: Parsed) -> Parsed:
        """A later message, with the options of the first."""
        if call.stream not in self._open:
            raise RefusedError(STREAM_LOST, "the worker that held this stream has ended; connect again")
        given = {name: value for name, value in vars(parsed.options).items() if value is not None}
        return parsed._replace(options=self._open[call.stream][1].model_copy(update=given))

    def add(self, call: Call, parsed: Parsed) -> tuple[Inputs, Callable[[], None]]:
        """All that the stream then holds, and what undoes the message if it is not answered."""
        options, limits, before = parsed.options, self._limits, self._open.get(call.stream)
        feed = before[0] if before else Feed(self._context)
        inputs = feed.read(bodies.read, parsed, limits)
        if inputs.failures:
            raise InputError(f"some bars cannot be read: {named_reasons(inputs.failures)}")
        if parsed.table is None:
            unnumbered = all(series.timestamp is None for series in options.prices)
        else:
            unnumbered = "timestamp" not in parsed.table.column_names
        news, events = map(inputs.known.get, ("news", "events"))
        restore = feed.add(inputs.panel, news, events, vars(options).get("drop", ()), unnumbered=unnumbered)
        lasting = _OF_ONE_MESSAGE | ({"as_of": before[1].as_of} if before else {})
        self._open[call.stream] = feed, options.model_copy(update=lasting), (size := feed.nbytes)

        def undo() -> None:
            restore()
            self._open.update({call.stream: before}) if before else self.close(call)

        if size > limits.body_bytes:
            undo()
            raise RefusedError(413, f"the stream would hold over the limit of {limits.body} MiB; {SEND_LESS}")
        held = sum(own for _, _, own in list(self._open.values()))
        if size > (before[2] if before else 0) and held > BODIES_HELD * limits.body_bytes:
            undo()
            raise RefusedError(503, "the server's streams hold too much; try again when one has closed")
        inputs.panel, inputs.known["events"] = feed.panel, feed.events
        inputs.known["news"] = None if feed.news is None else feed.indexed(options.calendar)["news"]
        return inputs, undo
