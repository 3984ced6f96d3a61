"""Ends the waits of jobs in a test's database. Each helper fails if there is nothing for it to do."""

from typing import Any

from conveyor_pg import AsyncQueue, Job, Queue
from conveyor_pg.client.actions.jobs import end_waits
from conveyor_pg.values.steps import StepKind


def send_signal(
    queue: Queue | AsyncQueue, job: Job[Any] | int, name: str, data: Any = None
) -> None:
    """`queue.signal`, which fails unless the signal is sent."""
    __tracebackhide__ = True
    source, job_id = _locate(queue, job)
    if not (result := source.signal(job_id, name, data)):
        raise AssertionError(f"the signal {name!r} was not sent to job {job_id}: {result}")


def skip_sleep(queue: Queue | AsyncQueue, job: Job[Any] | int, name: str | None = None) -> None:
    """End the sleep that a job is in, so that the next `run_due_jobs` goes on from there."""
    __tracebackhide__ = True
    _end_waits(queue, job, "sleep", name, "sleep")


def time_out(queue: Queue | AsyncQueue, job: Job[Any] | int, name: str | None = None) -> None:
    """Make a job's `wait_for` raise `SignalTimeout` in the next `run_due_jobs`. It must have a timeout."""
    __tracebackhide__ = True
    _end_waits(queue, job, "signal", name, "wait with a timeout")


def _locate(queue: Queue | AsyncQueue, job: Job[Any] | int) -> tuple[Queue, int]:
    source = queue.sync if isinstance(queue, AsyncQueue) else queue
    return source, job.id if isinstance(job, Job) else job


def _end_waits(
    queue: Queue | AsyncQueue, job: Job[Any] | int, kind: StepKind, name: str | None, what: str
) -> None:
    __tracebackhide__ = True
    source, job_id = _locate(queue, job)
    if not end_waits(source, job_id, kind, name):
        named = "" if name is None else f" named {name!r}"
        raise AssertionError(f"job {job_id} is in no {what}{named}.\n{source.explain(job_id)}")
