"""The server's Prometheus metrics."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from esmm.history.observing import Observed
from esmm.serving.watched import Watched

_LATENCY_BUCKETS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 5)
# Several workers' samples are summed, unless the metric is a gauge, of which the largest is given.
_COMBINED_BY: dict[str, Callable[[Iterable[float]], float]] = {
    "esmm_reloads": min,
    "process_open_fds": sum,
    "process_resident_memory_bytes": sum,
    "process_virtual_memory_bytes": sum,
}


class Combined(Collector):
    """The metrics of several workers, as those of one server."""

    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._by_name = defaultdict[str, list[Metric]](list)
        for metric in metrics:
            self._by_name[metric.name].append(metric)

    def collect(self) -> Iterator[Metric]:
        for name, (first, *others) in self._by_name.items():
            combine = _COMBINED_BY.get(name, max if first.type == "gauge" else sum)
            values = defaultdict[tuple[str, tuple[tuple[str, str], ...]], list[float]](list)
            for sample in (sample for metric in (first, *others) for sample in metric.samples):
                values[sample.name, tuple(sample.labels.items())].append(sample.value)
            combined = Metric(name, first.documentation, first.type)
            for (sample_name, labels), each in values.items():
                value = min(each) if sample_name.endswith("_created") else combine(each)
                combined.add_sample(sample_name, dict(labels), value)
            yield combined


class Monitoring(Collector):
    def __init__(self, watched: Watched) -> None:
        self.watched, self.registry = watched, (registry := CollectorRegistry())
        self.requests = Counter(
            "esmm_requests", "Requests to /predict.", ["status"], registry=registry
        )
        self.rows = Counter("esmm_rows", "Rows scored.", registry=registry)
        self.seconds = Histogram(
            "esmm_request_seconds",
            "Time to answer /predict.",
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self.event_requests = Counter(
            "esmm_event_requests", "Requests to /events.", ["status"], registry=registry
        )
        self._events = Counter(
            "esmm_events", "Rows sent to /events, by their result.", ["result"], registry=registry
        )
        self._late_events = Counter(
            "esmm_late_events", "New or updated rows that came late.", registry=registry
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def count_events(self, observed: Observed) -> None:
        for result, count in observed._asdict().items():
            (self._late_events if result == "late" else self._events.labels(result)).inc(count)

    def collect(self) -> Iterator[Metric]:
        reloads = CounterMetricFamily(
            "esmm_reloads", "Changes of the model file.", labels=["result"]
        )
        for result, count in self.watched.reloads.items():
            reloads.add_metric([result], count)
        yield reloads
        gauges = [
            GaugeMetricFamily(name, meaning, labels=["column"])
            for name, meaning in {
                "esmm_unseen_or_missing_share": "The share among a column's recent values.",
                "esmm_unseen_or_missing_usual_share": "The same share at validation.",
                "esmm_drift": "1 where a column's recent values differ from training's.",
            }.items()
        ]
        served = self.watched.current
        alarms = served.alarms()
        for column, shares in served.pipeline.drift.shares().items():
            for gauge, value in zip(gauges, (*shares, column in alarms), strict=True):
                gauge.add_metric([column], value)
        for key in (
            alarms.keys() - served.pipeline.drift.check.names
        ):  # alarms about a side table's key
            gauges[-1].add_metric([key], 1)
        yield from gauges
        if (clock := served.clock()) is not None:
            meaning = "The time that the history has reached, in the events' own times."
            yield GaugeMetricFamily("esmm_history_clock_seconds", meaning, clock)
            meaning = "The size of the stored events and their snapshot on disk."
            yield GaugeMetricFamily("esmm_state_bytes", meaning, self.watched.store.size())
