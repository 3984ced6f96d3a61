"""Helpers for an application's tests. The pytest fixtures are in `conveyor_pg.testing.fixtures`."""

import itertools
import reprlib
from collections.abc import Awaitable, Generator, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar, overload

import msgspec

from conveyor_pg import (
    AsyncQueue,
    AsyncWorker,
    ChildFailed,
    Job,
    JobEvent,
    Queue,
    Worker,
    _payloads,
)
from conveyor_pg._payloads.round_trip import write_instance
from conveyor_pg.client.definitions import BaseDefinition
from conveyor_pg.client.steps.in_memory import InMemoryChannel
from conveyor_pg.client.tasks import BaseTask
from conveyor_pg.testing.waits import send_signal, skip_sleep, time_out
from conveyor_pg.values.job import build_job, current_job
from conveyor_pg.values.options import DEFAULT_MAX_ATTEMPTS
from conveyor_pg.values.search import UNSTARTED

__all__ = [
    "assert_enqueued",
    "get_enqueued",
    "get_step_results",
    "make_job",
    "run_due_jobs",
    "running",
    "send_signal",
    "skip_sleep",
    "time_out",
]

T = TypeVar("T")
_ANY: Any = object()
_ids = itertools.count(1)


def make_job(
    data: T,
    *,
    should_stop: bool = False,
    steps: Mapping[str, Any] | None = None,
    signals: Mapping[str, Any] | None = None,
    skip_waits: bool = False,
    **fields: Any,
) -> Job[T]:
    """An active job, for calling a handler with no database: `send(make_job(Email("ada")))`.

    `fields` are any of a job's. What the handler reports ends up in `job.progress` and `job.logs`.

    `steps` has the results of steps that have finished, and `signals` the data of those that have
    come, by name. Any other wait raises `Suspended`. With `skip_waits`, a sleep returns at once, and
    a wait that has a timeout raises `SignalTimeout`.
    """
    _payloads.encode("data", data, write_instance)  # refuses what `add` would
    now = datetime.now(UTC)
    channel = InMemoryChannel(should_stop, steps or {}, signals or {}, skip_waits)
    job = build_job(
        next(_ids), "test", "test", data, "active", 0, 1, DEFAULT_MAX_ATTEMPTS, now, now, now, None
    )
    job._channel, job.logs = channel, channel.logs
    return msgspec.structs.replace(job, **fields)


def get_step_results(job: Job[Any]) -> dict[str, Any]:
    """What the steps of a job from `make_job` have stored. Pass it as `steps` to test a replay."""
    if not isinstance(job._channel, InMemoryChannel):
        raise ValueError(f"{job!r} is not from make_job: use queue.get_steps(job.id)")
    return {name: msgspec.json.decode(result) for name, result in job._channel.results.items()}


@contextmanager
def running(job: Job[Any] | None = None) -> Generator[Job[Any], None, None]:
    """Inside this block, `get_current_job()` gives `job`, or else a new one from `make_job`.

    It is for calling a task with no database: `with running() as job: resize(7)`.
    """
    job = make_job({}) if job is None else job
    token = current_job.set(job)
    try:
        yield job
    finally:
        current_job.reset(token)


@overload
def run_due_jobs(worker: Worker, *, raise_errors: bool = True) -> list[Job[Any]]: ...
@overload
def run_due_jobs(
    worker: AsyncWorker, *, raise_errors: bool = True
) -> Awaitable[list[Job[Any]]]: ...
def run_due_jobs(
    worker: Worker | AsyncWorker, *, raise_errors: bool = True
) -> list[Job[Any]] | Awaitable[list[Job[Any]]]:
    """`worker.drain()`, returning the jobs that completed or failed. Await it for an AsyncWorker.

    Afterwards it raises the first error of any handler, unless `raise_errors` is false.
    """
    if isinstance(worker, AsyncWorker):
        return _run_due_jobs_async(worker, raise_errors)
    with _recording(worker, raise_errors) as jobs:
        worker.drain()
    return jobs


async def _run_due_jobs_async(worker: AsyncWorker, raise_errors: bool) -> list[Job[Any]]:
    with _recording(worker, raise_errors) as jobs:
        await worker.drain()
    return jobs


@contextmanager
def _recording(worker: Worker | AsyncWorker, raise_errors: bool) -> Iterator[list[Job[Any]]]:
    jobs: list[Job[Any]] = []
    errors: list[BaseException] = []

    def record(event: JobEvent) -> None:
        jobs.append(event.job)
        if event.error is not None and not isinstance(event.error, ChildFailed):
            event.error.add_note(f"in the handler of {event.job!r}")
            errors.append(event.error)

    for type in ("completed", "failed"):
        worker.events.on(type, record)
    try:
        yield jobs
    finally:
        for type in ("completed", "failed"):
            worker.events.off(type, record)
    if errors and raise_errors:
        raise errors[0]


def get_enqueued(
    queue: Queue | AsyncQueue,
    name: str | BaseDefinition[Any] | None = None,
    data: Any = _ANY,
    *,
    connection: Any = None,
    **fields: Any,
) -> list[Job[Any]]:
    """The jobs that have yet to run, oldest first, with this name, data and fields.

    `name` may be a task or a definition. A dict matches data that has at least its keys.
    With `connection`, uncommitted jobs count too.
    """
    for unknown in fields.keys() - Job.__struct_fields__:
        raise TypeError(f"a job has no field {unknown!r}")
    encode = (
        name._origin.encode if isinstance(name, BaseTask) else partial(_payloads.encode, "data")
    )
    wanted = data if data is _ANY else msgspec.json.decode(encode(data))
    if isinstance(name, BaseDefinition):
        if name.queue_name != queue.name:
            raise ValueError(f"{name!r} is not of the queue {queue.name!r}")
        name = name.name
    source = queue.sync if isinstance(queue, AsyncQueue) else queue
    found: list[Job[Any]] = []
    while page := source.get_jobs(
        None, name, after=found[-1].id if found else None, oldest_first=True, connection=connection
    ):
        found += page
    return [
        job
        for job in found
        if job.state in UNSTARTED
        and _contains(job.data, wanted)
        and all(getattr(job, field) == value for field, value in fields.items())
    ]


def _contains(data: Any, wanted: Any) -> bool:
    if isinstance(data, dict) and isinstance(wanted, dict):
        return all(key in data and data[key] == value for key, value in wanted.items())
    return wanted is _ANY or bool(data == wanted)


def assert_enqueued(
    queue: Queue | AsyncQueue,
    name: str | BaseDefinition[Any] | None = None,
    data: Any = _ANY,
    *,
    count: int = 1,
    connection: Any = None,
    **fields: Any,
) -> list[Job[Any]]:
    """Fails unless `get_enqueued` finds exactly `count` jobs, and returns them."""
    __tracebackhide__ = True
    found = get_enqueued(queue, name, data, connection=connection, **fields)
    if len(found) == count:
        return found
    wanted = ({"name": name} if name else {}) | ({} if data is _ANY else {"data": data}) | fields
    present = get_enqueued(queue, connection=connection)
    shown = reprlib.Repr()
    shown.maxdict, shown.maxstring = 20, 200
    raise AssertionError(
        f"expected {count} enqueued in {queue.name!r} with {wanted}, but found {len(found)}. "
        f"It has {len(present)} in all"
        + "".join(f"\n  {job!r} {shown.repr(job.data)}" for job in present[:20])
    )
