"""Reading jobs, and waiting for one."""

import itertools
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import msgspec

from conveyor_pg import _checks
from conveyor_pg._ops import Op, Wait, statement
from conveyor_pg._ops.jobs.rows import job_from_row, select_jobs
from conveyor_pg.errors import JobCancelled, JobFailed, NotFound, WaitTimeout
from conveyor_pg.values.job import FINISHED, STATES, Job, JobState
from conveyor_pg.values.options import Duration
from conveyor_pg.values.steps import Step

PAYLOADS_AT_ONCE = 32  # so that a reply is at most 512 MiB

Watch = Callable[[str, Callable[[Any], object], int], AbstractContextManager[object]]


def get_jobs_by_id(queue_name: str, ids: list[int]) -> Op[list[Job[Any]]]:
    rows = yield select_jobs("jobs/get_jobs", queue=queue_name, ids=ids)
    return [job_from_row(row) for row in rows]


def get_job(queue_name: str, job_id: int) -> Op[Job[Any] | None]:
    jobs = yield from get_jobs_by_id(queue_name, [_checks.job_id(job_id)])
    return jobs[0] if jobs else None


def get_children(job_id: int) -> Op[list[Job[Any]]]:
    rows = yield select_jobs("jobs/get_children", id=_checks.job_id(job_id))
    return [job_from_row(row) for row in rows]


def take_failed_parents(queue_name: str, brief: bool) -> Op[tuple[list[Job[Any]], bool]]:
    """Some parents whose failure no worker has announced, and whether there may be more."""
    rows = yield select_jobs(
        "jobs/take_failed_parents", queue=queue_name, brief=brief, batch=PAYLOADS_AT_ONCE
    )
    return [job_from_row(row) for row in rows if row[0] is not None], len(rows) == PAYLOADS_AT_ONCE


def count_jobs(queue_name: str) -> Op[dict[JobState, int]]:
    rows = yield statement("jobs/count_jobs", queue=queue_name)
    return dict.fromkeys(STATES, 0) | dict(rows)


def wait_until_finished(
    queue_name: str, job_id: int, timeout: Duration | None, watch: Watch
) -> Op[Any]:
    """Looks at growing intervals. A job that outlasts the first few is watched as well."""
    limit = _checks.optional_seconds("timeout", timeout)
    deadline = time.monotonic() + (float("inf") if limit is None else limit)
    changed: Future[None] = Future()

    def on_change(change: Any) -> None:
        if change.type in FINISHED and not changed.done():
            changed.set_result(None)

    with ExitStack() as watching:
        for look in itertools.count():
            changed = Future()
            rows = yield statement("jobs/locate_job", queue=queue_name, id=_checks.job_id(job_id))
            is_over = not rows or rows[0][0] in FINISHED
            job = (yield from get_job(queue_name, job_id)) if is_over else None
            if is_over and (job is None or job.state in FINISHED):
                return result_of(job, job_id, queue_name)
            if time.monotonic() >= deadline:
                raise WaitTimeout(
                    f"after {limit:g} s, job {job_id} is still {rows[0][0]}", (job_id,)
                )
            if look == 3:
                watching.enter_context(watch(queue_name, on_change, job_id))
            interval = 0.002 * 2 ** min(look, 9)
            yield Wait(min(interval, max(0, deadline - time.monotonic())), changed)
    return None


def result_of(job: Job[Any] | None, job_id: int, queue_name: str) -> Any:
    if job is None:
        raise NotFound(f"there is no job {job_id} in queue {queue_name!r}; it may have been pruned")
    if job.state == "cancelled":
        has_expired = any(e.type == "Expired" and e.at == job.finished_at for e in job.errors[-1:])
        cause = f": Expired: {job.errors[-1].message}" if has_expired else ""
        raise JobCancelled(f"job {job.id} {job.name!r} was cancelled{cause}", job)
    if job.state == "failed":
        cause = "".join(f": {error.type}: {error.message}" for error in job.errors[-1:])
        raise JobFailed(f"job {job.id} {job.name!r} failed{cause}", job)
    return job.result


def get_steps(queue_name: str, job_id: int) -> Op[list[Step]]:
    rows = yield statement("steps/get_steps", queue=queue_name, id=_checks.job_id(job_id))
    return [Step(*[*row[:-1], msgspec.json.decode(row[-1] or "null")]) for row in rows]
