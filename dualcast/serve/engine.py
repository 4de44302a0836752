"""What a worker does with the requests in a lane: prepare each, run them together, and answer each."""

import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from dualcast.data import Panel, nothing_to_forecast
from dualcast.data.histories import UnforecastableError
from dualcast.data.read.options import SizeError
from dualcast.errors import BackendError, CheckpointError, InputError
from dualcast.grammar import DECILES
from dualcast.pipeline.base import Outcome, Pipeline, Request
from dualcast.pipeline.dualcast import DualCast
from dualcast.serve import answers, bodies
from dualcast.serve.batching import BatchItem, run_together, runs_of
from dualcast.serve.bodies import Inputs, Parsed, check_limit
from dualcast.serve.schema import DEFAULT_HORIZON
from dualcast.serve.wire import BULK, FAST, SEND_LESS, SLOW, Call, Limits, RefusedError, Reply

_FAST_SERIES, _FAST_PATH_STEPS, _FAST_NUMBERS = 32, 2**21, 2**15
"""The most in the fast lane. With dualcast-mini, each is about 25 ms of work."""
_MOST_NUMBERS = 10**7
"""In an answer: about 250 MB of JSON."""
_IN_A_ROW_OF_RISK = 7
_MOE_PATHS = 1024
"""What an FTS-Text-MoE's paths count as. Their number cannot be asked for."""
_HELD_AS_NUMBERS = 8
"""Risk holds its steps of each path as floats, which take this many times the bytes of tokens."""

_notes: ContextVar[list[str] | None] = ContextVar("notes", default=None)
log = logging.getLogger("dualcast.serve")


class NotesToAnswers(logging.Filter):
    """The library's notes quote prices and news. Those of a request go into its answer, and not to a log."""

    def filter(self, record: logging.LogRecord) -> bool:
        if (notes := _notes.get()) is not None:
            notes.append(record.getMessage())
        return notes is None


logging.getLogger("dualcast").addFilter(NotesToAnswers())


@dataclass
class _Task:
    """A request on its way. Each step fills in a field, or ends it with a reply."""

    at: int
    call: Call
    lane: str
    notes: list[str] = field(default_factory=list)
    parsed: Parsed = field(init=False)
    inputs: Inputs = field(init=False)
    item: BatchItem = field(init=False)
    outcome: Outcome = field(init=False)


Replies = list[tuple[int, Reply | str]]
"""Some requests' positions, each with its answer or with the lane that it belongs in."""


class Engine:
    """One model. Each lane calls it from its own thread."""

    def __init__(self, model: Pipeline, limits: Limits) -> None:
        self.model, self.limits = model, limits
        self._usual_paths = model.runtime.paths if isinstance(model, DualCast) else _MOE_PATHS

    def answer(self, calls: Sequence[Call], lane: str) -> Iterator[Replies]:
        """The replies after each step, so that a refusal waits for no model, and no run for a later one.

        All take a step before any takes the next, while its code is still in the processor's cache.
        """
        tasks = [_Task(at, call, lane) for at, call in enumerate(calls)]
        for step in self._parse, self._read, self._prepare:
            replies, tasks = _take(step, tasks)
            if replies:
                yield replies
        for run in runs_of([task.item for task in tasks]):
            yield from self._run([tasks[at] for at in run])

    def _parse(self, task: _Task) -> str | None:
        task.parsed = bodies.parse(task.call, self.limits)
        options = task.parsed.options
        if options.mode == "slow" and task.lane != SLOW:
            return SLOW
        # Reading news, and judging it, takes longer than a forecast.
        return BULK if task.lane == FAST and options.news and options.mode != "fast" else None

    def _read(self, task: _Task) -> None:
        task.inputs = bodies.read(task.parsed, self.limits)
        if not task.inputs.tracks:
            raise nothing_to_forecast(task.inputs.failures)

    def _prepare(self, task: _Task) -> str | None:
        options, inputs, route, limits = task.parsed.options, task.inputs, task.call.route, self.limits
        steps, quantiles = getattr(options, "steps", None), getattr(options, "quantiles", DECILES)
        horizon, series = options.horizon or max(steps or [DEFAULT_HORIZON]), len(inputs.tracks)
        paths = series * (options.paths or self._usual_paths)
        numbers = series * horizon * (1 + len(quantiles)) * (route != "risk")
        check_limit("series times steps times paths", paths * horizon, limits.path_steps, "--max-path-steps")
        if route != "forecast":
            asked = len(steps or {1, horizon})
            held = (
                horizon if route == "report" and inputs.book else asked
            )  # A portfolio's fan takes them all.
            most = limits.path_steps // _HELD_AS_NUMBERS
            check_limit("series times steps of risk times paths", paths * held, most, "--max-path-steps")
            numbers += series * asked * len(options.levels) * _IN_A_ROW_OF_RISK
        check_limit("the answer's numbers", numbers, _MOST_NUMBERS)
        is_small = series <= _FAST_SERIES and paths * horizon <= _FAST_PATH_STEPS and numbers <= _FAST_NUMBERS
        if task.lane == FAST and not is_small:
            return BULK

        decode = getattr(options, "decode", "sample")
        request = Request(options.mode, decode, options.seed, paths=options.paths)
        known = {name: getattr(options, name) for name in ("origin", "as_of", "calendar", "jumps")}
        try:
            panel = Panel.of_tracks(inputs.tracks)
            prepared = self.model.prepare(panel, horizon, quantiles, request, **known, **inputs.known)
        except UnforecastableError as error:
            raise nothing_to_forecast(error.failures | inputs.failures) from None
        if inputs.failures:
            prepared = replace(prepared, failures=dict(sorted((prepared.failures | inputs.failures).items())))
        told = prepared.histories if prepared.histories.news or request.mode == "slow" else ()
        revised = frozenset(own.item_id for own in told if self.model.wants_revision(own, request))
        check_limit("series for the slow path", len(revised), limits.revised, "--max-revised")
        task.item = BatchItem(prepared, revised, paths * horizon, route != "forecast")
        return SLOW if revised and task.lane != SLOW else None

    def _run(self, tasks: list[_Task]) -> Iterator[Replies]:
        try:
            with _noted_in(tasks[0].notes if len(tasks) == 1 else []):
                outcomes = run_together(self.model, [task.item for task in tasks])
        except Exception as error:
            if len(tasks) == 1:
                yield [(tasks[0].at, _refusal(error))]
                return
            outcomes = None
        if outcomes is None:
            # An error or a note may concern any of them, so each gets its own.
            for task in tasks:
                yield from self._run([task])
        else:
            for task, outcome in zip(tasks, outcomes, strict=True):
                task.outcome = outcome
            yield _take(self._assemble, tasks)[0]

    def _assemble(self, task: _Task) -> Reply:
        call, options, forecast = task.call, task.parsed.options, task.item.prepared.assemble(task.outcome)
        task.notes += forecast.notes
        # The risk comes first, since it may add notes.
        columns, risk = {} if call.route == "risk" else forecast.columns(), None
        if call.route != "forecast" and forecast.band is not None:
            risk = forecast.risk_report(task.inputs.book, options.levels, options.steps)
        said = answers.remarks(forecast, task.notes)
        if call.route == "report":
            reply = answers.report_answer(forecast, risk, task.inputs, said)
        else:
            table = columns if risk is None else dict(risk.to_frame().items())
            reply = answers.table_answer(call.route, table, said, call.accept)
        slow = len(forecast.revisions)
        return reply._replace(series=(len(forecast.histories) - slow, slow, len(forecast.failures)))


def _take(step: Callable[[_Task], Reply | str | None], tasks: list[_Task]) -> tuple[Replies, list[_Task]]:
    """The replies of those that a step ends, and the others."""
    replies, others = [], []
    for task in tasks:
        try:
            with _noted_in(task.notes):
                reply = step(task)
        except Exception as error:
            reply = _refusal(error)
        if reply is None:
            others.append(task)
        else:
            replies.append((task.at, reply))
    return replies, others


@contextmanager
def _noted_in(notes: list[str]) -> Iterator[None]:
    token = _notes.set(notes)
    try:
        yield
    finally:
        _notes.reset(token)


def _refusal(error: Exception) -> Reply:
    if isinstance(error, SizeError):
        return RefusedError(413, f"{error}; {SEND_LESS}").reply()
    if isinstance(error, InputError):
        return RefusedError(422, str(error), getattr(error, "failures", None)).reply()
    if isinstance(error, CheckpointError | BackendError):
        log.error("%s", error)  # It speaks of the server's own files and packages.
    else:
        # Its message may quote a price or a headline. Its type and its place cannot.
        place = "".join(traceback.format_tb(error.__traceback__))
        log.error("a request failed with %s at:\n%s", type(error).__name__, place.rstrip())
    return RefusedError(500, "the server failed on this request; its log says where").reply()
