"""Prometheus metrics: what the database holds, and what this process's workers have done.

REGISTRY.register(QueueCollector(store))  # in one process for each database
instrument(worker)  # in every process that has workers
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

from conveyor_pg import (
    AsyncStore,
    AsyncWorker,
    AsyncWorkerGroup,
    Duration,
    ErrorEvent,
    Job,
    JobEvent,
    Middleware,
    Queue,
    Status,
    Store,
    Worker,
    WorkerGroup,
    WorkerInfo,
    _checks,
)
from conveyor_pg.values.target import Target

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Histogram
    from prometheus_client.core import GaugeMetricFamily
    from prometheus_client.registry import Collector
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'metrics need prometheus-client: pip install ".[prometheus]"', name=error.name
    ) from error

__all__ = ["QueueCollector", "instrument"]

logger = logging.getLogger("conveyor_pg")

_NAME = ("queue", "job_name")  # Prometheus keeps the label `job` for itself
_PAUSE = (*_NAME, "hold")
_GAUGES: dict[str, tuple[tuple[str, ...], str]] = {
    "up": ((), "1 if this scrape could read the database."),
    "jobs": ((*_NAME, "state"), "Jobs that are runnable, held, delayed, running or failed."),
    "demand": (("queue",), "Jobs that are running or could start now: the figure to scale on."),
    "oldest_runnable_age_seconds": (_NAME, "How long the oldest runnable job has been due."),
    "eligible_workers": (_NAME, "Live, unpaused workers that take this job name."),
    "workers": (("queue", "state"), "Live workers that are active or paused."),
    "worker_slots": (("queue",), "The total concurrency of the active workers."),
    "pause_age_seconds": (_PAUSE, "How long this pause has been in force."),
    "pause_held_jobs": (_PAUSE, "The waiting jobs that this pause covers."),
    "pause_end_timestamp_seconds": (_PAUSE, "When this pause ends by itself, if it does."),
    "paused_groups": (("queue",), "Groups that have a pause of their own."),
    "groups_held_by_failure": (("queue",), "Groups that a failed ordered job holds."),
    "breaker_state": ((*_NAME, "state"), "1 for the state that this breaker is in."),
    "breaker_open_groups": (_NAME, "Groups that this breaker is open for, or is testing."),
}
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600)

_Sample = tuple[str, tuple[str, ...], float]  # a gauge, its labels' values, and its value


class QueueCollector(Collector):
    """Gauges of every queue, read at each scrape: `REGISTRY.register(QueueCollector(store))`.

    If the database fails, or does not answer within `timeout`, the scrape has `conveyor_up 0` and
    no other gauge. Keep `timeout` under Prometheus's `scrape_timeout`, which is 10 s by default.
    `conveyor_demand` stops counting at `most_demand`.
    """

    def __init__(
        self, store: Store | AsyncStore, *, timeout: Duration = 8, most_demand: int = 10_000
    ) -> None:
        if not isinstance(store, Store | AsyncStore):
            raise _checks.wrong_type("store", "a Store or an AsyncStore", store)
        self._store = store.sync if isinstance(store, AsyncStore) else store
        self._timeout = _checks.seconds("timeout", timeout, at_least=0.001)
        self._most_demand = _checks.integer("most_demand", most_demand, 1, 1_000_000)
        self._lock = threading.Lock()
        self._reading: _Reading | None = None

    def describe(self) -> list[GaugeMetricFamily]:
        """The gauges without their values, so that registering does no I/O."""
        return list(_empty_gauges().values())

    def collect(self) -> list[GaugeMetricFamily]:
        """The gauges as they are now."""
        samples, gauges = self._read(), _empty_gauges()
        gauges["up"].add_metric((), samples is not None)
        for gauge, labels, value in samples or ():
            gauges[gauge].add_metric(labels, value)
        return [gauge for gauge in gauges.values() if gauge.samples]

    def _read(self) -> list[_Sample] | None:
        # Scrapes that overlap share one reading, so they cannot pile up on a slow database.
        with self._lock:
            if self._reading is None or not self._reading.is_alive():
                self._reading = _Reading(self._store, self._most_demand)
                self._reading.start()
            reading = self._reading
        reading.join(self._timeout)
        if (samples := reading.samples) is None:
            why = reading.error or f"no answer in {self._timeout:g} s"
            logger.warning("cannot read the metrics from the database: %s", why)
        return samples


class _Reading(threading.Thread):
    def __init__(self, store: Store, most_demand: int) -> None:
        super().__init__(name="conveyor-metrics", daemon=True)
        self._store, self._most_demand = store, most_demand
        self.samples: list[_Sample] | None = None
        self.error: Exception | None = None

    def run(self) -> None:
        try:
            status, known = self._store.get_status(groups=0), self._store.get_job_names()
            self.samples = [
                *_queue_samples(status, known),
                *_pause_samples(status),
                *_group_samples(status, known),
                *map(self._demand_of, sorted({*known, *(b.queue_name for b in status.backlog)})),
            ]
        except Exception as error:
            self.error = error

    def _demand_of(self, queue: str) -> _Sample:
        return "demand", (queue,), Queue(queue, store=self._store).get_demand(self._most_demand)


def _empty_gauges() -> dict[str, GaugeMetricFamily]:
    return {
        name: GaugeMetricFamily(f"conveyor_{name}", meaning, labels=labels)
        for name, (labels, meaning) in _GAUGES.items()
    }


def _queue_samples(status: Status, known: dict[str, list[str]]) -> Iterator[_Sample]:
    """A known name with no backlog has zeros, so that its series do not come and go."""
    backlog = {(row.queue_name, row.name): row for row in status.backlog}
    names = backlog.keys() | {(queue, name) for queue in known for name in known[queue]}
    active: defaultdict[str, list[WorkerInfo]] = defaultdict(list)
    paused: defaultdict[str, list[WorkerInfo]] = defaultdict(list)
    for worker in status.workers:
        for queue in worker.queue_names:
            (paused if worker.paused else active)[queue].append(worker)

    for queue, name in sorted(names):
        row = backlog.get((queue, name))
        for state in ("runnable", "held", "delayed", "running", "failed"):
            yield "jobs", (queue, name, state), getattr(row, state) if row else 0
        age = row.oldest_runnable_age if row else None
        yield "oldest_runnable_age_seconds", (queue, name), age.total_seconds() if age else 0
        eligible = sum(worker._takes(queue, name) for worker in active[queue])
        yield "eligible_workers", (queue, name), eligible
    for queue in sorted({*known, *active, *paused}):
        yield "workers", (queue, "active"), len(active[queue])
        yield "workers", (queue, "paused"), len(paused[queue])
        yield "worker_slots", (queue,), sum(worker.concurrency for worker in active[queue])


def _pause_samples(status: Status) -> Iterator[_Sample]:
    for pause in status.pauses:
        labels = (*Target.of(pause).stored, pause.hold)
        yield "pause_age_seconds", labels, pause.age.total_seconds()
        yield "pause_held_jobs", labels, pause.held
        if pause.expires_at is not None:
            yield "pause_end_timestamp_seconds", labels, pause.expires_at.timestamp()
    for breaker in status.breakers:
        if breaker.group is not None:
            continue
        if breaker.per_group or breaker.open_groups:
            yield "breaker_open_groups", Target.of(breaker).stored, breaker.open_groups
        for state in ("closed", "open", "testing"):
            labels = (*Target.of(breaker).stored, state)
            yield "breaker_state", labels, breaker.state == state


def _group_samples(status: Status, known: dict[str, list[str]]) -> Iterator[_Sample]:
    """Groups are only counted, as a label for each would make series without bound."""
    totals = {each.queue_name or _checks.ALL: each for each in status.group_totals}
    for queue in sorted({*known, *totals}):
        of_queue = totals.get(queue)
        yield "paused_groups", (queue,), of_queue.paused if of_queue else 0
        yield "groups_held_by_failure", (queue,), of_queue.held_by_failure if of_queue else 0


def instrument(
    target: Worker | AsyncWorker | WorkerGroup | AsyncWorkerGroup,
    *,
    registry: CollectorRegistry = REGISTRY,
) -> None:
    """Count the outcomes of a worker or a WorkerGroup, and time its handlers: `instrument(worker)`.

    Call it before the worker starts. Calling it again changes nothing.
    """
    workers = target.workers if isinstance(target, WorkerGroup | AsyncWorkerGroup) else (target,)
    if not all(isinstance(worker, Worker | AsyncWorker) for worker in workers):
        raise _checks.wrong_type("what is instrumented", "a worker or a group", target)
    with _meters_lock:
        if (meter := _meters.get(registry)) is None:
            meter = _meters[registry] = _Meter(registry)
        for worker in workers:
            if meter not in worker.middleware:
                meter.attach(worker)


class _Series:
    """One job name's series. All begin at zero, so that `rate` sees the first failure."""

    def __init__(self, meter: "_Meter", queue: str, name: str) -> None:
        self.completed = meter.attempts.labels(queue, name, "completed")
        self.retried = meter.attempts.labels(queue, name, "retried")
        self.failed = meter.attempts.labels(queue, name, "failed")
        self.stalls = meter.stalls.labels(queue, name)
        self.overdue = meter.overdue.labels(queue, name)
        self.durations = meter.durations.labels(queue, name)


class _Meter(Middleware):
    """Counts outcomes from events, which come after the commit, and times handlers as middleware."""

    _stays_in_worker = True

    def __init__(self, registry: CollectorRegistry) -> None:
        self.attempts = Counter(
            "conveyor_attempts",
            "Attempts whose outcome has committed: completed, retried, or failed for good.",
            (*_NAME, "outcome"),
            registry=registry,
        )
        self.stalls = Counter(
            "conveyor_stalls",
            "Jobs that this worker rescued from a dead one, or lost while it ran them.",
            _NAME,
            registry=registry,
        )
        self.overdue = Counter(
            "conveyor_overdue_handlers",
            "Handlers that ran on past their timeout.",
            _NAME,
            registry=registry,
        )
        self.durations = Histogram(
            "conveyor_handler_duration_seconds",
            "How long handlers ran, whatever the outcome.",
            _NAME,
            registry=registry,
            buckets=_BUCKETS,
        )
        self._series: dict[tuple[str, str], _Series] = {}

    def attach(self, worker: Worker | AsyncWorker) -> None:
        if worker.health != "stopped":
            logger.warning(
                "worker %s has started already, so its handlers are not timed: "
                "call instrument() before start()",
                worker.id,
            )
        worker.middleware.append(self)
        worker.events.on("completed", self._on_completed)
        worker.events.on("failed", self._on_failed)
        worker.events.on("stalled", self._on_stalled)
        worker.events.on("error", self._on_error)

    def around_handler(self, job: Job[Any]) -> AbstractContextManager[object]:
        return self._series_of(job).durations.time()

    def _on_completed(self, event: JobEvent) -> None:
        self._series_of(event.job).completed.inc()

    def _on_failed(self, event: JobEvent) -> None:
        series = self._series_of(event.job)
        (series.failed if event.job.state == "failed" else series.retried).inc()

    def _on_stalled(self, event: JobEvent) -> None:
        self._series_of(event.job).stalls.inc()

    def _on_error(self, event: ErrorEvent) -> None:
        if event.job is not None:
            self._series_of(event.job).overdue.inc()

    def _series_of(self, job: Job[Any]) -> _Series:
        key = job.queue_name, job.name
        if (series := self._series.get(key)) is None:  # Threads that race get the same series.
            series = self._series[key] = _Series(self, *key)
        return series


_meters: WeakKeyDictionary[CollectorRegistry, _Meter] = WeakKeyDictionary()
_meters_lock = threading.Lock()
