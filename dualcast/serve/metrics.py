"""What /metrics shows. No label holds anything that a client wrote."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily

_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "dualcast_requests", "Requests answered", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "dualcast_request_seconds",
            "From a request's head to its answer",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.batches = Histogram(
            "dualcast_batch_requests",
            "Requests that a worker took at once",
            ["lane"],
            buckets=(1, 2, 4, 8, 16, 32),
            registry=registry,
        )
        self.restarts = Counter(
            "dualcast_worker_restarts", "Workers that ended and were replaced", registry=registry
        )
        series = Counter(
            "dualcast_series", "Series, by the path that they took", ["outcome"], registry=registry
        )
        self._series = [series.labels(outcome) for outcome in ("fast", "slow", "failed")]
        self._pids: Mapping[int, int] = {}
        ProcessCollector(registry=registry)

    def count(self, series: Iterable[int]) -> None:
        """A reply's `series`."""
        for counter, count in zip(self._series, series, strict=True):
            counter.inc(count)

    def watch(self, queues: Mapping[str, Callable[[], int]], pids: Mapping[int, int], streams: Sized) -> None:
        waiting = Gauge("dualcast_queue_requests", "Requests that wait", ["lane"], registry=self.registry)
        for lane, length in queues.items():
            waiting.labels(lane).set_function(length)
        Gauge("dualcast_workers_ready", "Workers that are warm", registry=self.registry).set_function(
            pids.__len__
        )
        Gauge("dualcast_streams_open", "Streams", registry=self.registry).set_function(streams.__len__)
        self._pids = pids
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        memory = GaugeMetricFamily("dualcast_worker_resident_bytes", "A worker's memory", labels=["worker"])
        for number, pid in self._pids.items():
            for metric in ProcessCollector(pid=pid.__int__, registry=None).collect():
                if metric.name == "process_resident_memory_bytes":
                    memory.add_metric([str(number)], metric.samples[0].value)
        yield memory
