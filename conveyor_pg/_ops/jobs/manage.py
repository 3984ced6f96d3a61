"""Changing one job by hand. Changes to many are in _ops/search."""

from collections.abc import Sequence
from typing import Any

from conveyor_pg import _checks
from conveyor_pg._ops import Op, statement
from conveyor_pg.errors import InvalidValue
from conveyor_pg.values.job import JobState
from conveyor_pg.values.search import NOT_RUNNING
from conveyor_pg.values.steps import StepKind


def _change(operation: str, job_id: int, **params: Any) -> Op[bool]:
    [(reached,)] = yield statement(operation, ids=[job_id], **params)
    if reached:
        yield from advance_flows()
    return job_id in reached


def advance_flows() -> Op[None]:
    """Passes changes on to parents now, because no worker may be running to do it.

    The loop is bounded, since busy workers keep adding such changes, and will handle the rest.
    """
    for _ in range(1000):
        if (yield statement("jobs/advance_flows")) != [(0,)]:
            break


def _is_in_queue(queue_name: str, job_id: int) -> Op[bool]:
    return bool((yield statement("jobs/locate_job", queue=queue_name, id=_checks.job_id(job_id))))


def cancel(queue_name: str, job_id: int) -> Op[bool]:
    if not (yield from _is_in_queue(queue_name, job_id)):
        return False
    [(count,)] = yield statement("jobs/cancel_jobs", ids=[job_id])
    if count:
        yield from advance_flows()
    return bool(count)


def retry(queue_name: str, job_id: int, afresh: bool = False, completed: bool = True) -> Op[bool]:
    if not (yield from _is_in_queue(queue_name, job_id)):
        return False
    operation = "jobs/restart_afresh" if _checks.flag("afresh", afresh) else "jobs/restart_jobs"
    return (yield from _change(operation, job_id, completed=completed))


def count_descendants(ids: list[int], states: Sequence[JobState]) -> Op[int]:
    [(count,)] = yield statement("jobs/count_descendants", ids=ids, states=list(states))
    return int(count)


def remove(queue_name: str, job_id: int) -> Op[bool]:
    rows = yield statement("jobs/locate_job", queue=queue_name, id=_checks.job_id(job_id))
    if not rows:
        return False
    [(state, parent_id, is_needed)] = rows
    if state == "active":
        raise InvalidValue(f"job {job_id} is running: cancel it first")
    if is_needed:
        raise InvalidValue(
            f"job {job_id} is needed by its parent, job {parent_id}: cancel it, or remove the parent"
        )
    return (yield from _change("jobs/remove_jobs", job_id, states=list(NOT_RUNNING)))


def promote(queue_name: str, job_id: int) -> Op[bool]:
    [(is_due,)] = yield statement("jobs/promote_job", queue=queue_name, id=_checks.job_id(job_id))
    return bool(is_due)


def end_waits(queue_name: str, job_id: int, kind: StepKind, name: str | None) -> Op[bool]:
    params = {"queue": queue_name, "id": _checks.job_id(job_id), "kind": kind, "name": name}
    return (yield statement("steps/end_waits", **params)) == [(True,)]
