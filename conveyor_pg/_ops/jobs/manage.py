"""Changing jobs by hand. Large changes go in batches, so that no lock is held for long."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from conveyor_pg import _checks
from conveyor_pg._ops import Op, statement
from conveyor_pg._ops.jobs import check_state
from conveyor_pg.errors import InvalidValue
from conveyor_pg.values.job import FINISHED, STATES, JobState
from conveyor_pg.values.options import Duration
from conveyor_pg.values.steps import StepKind
from conveyor_pg.values.target import Target

_BATCH = 1000
_AFRESH_BATCH = 50  # Each job may have 10,000 steps to delete.


def _change(operation: str, ids: list[int], size: int = _BATCH, **params: Any) -> Op[int]:
    """Returns how many of `ids` it changed. A batch also reaches later ones, through their flows."""
    changed: set[int] = set()
    pending = (job_id for job_id in ids if job_id not in changed)
    while batch := list(islice(pending, size)):
        [(reached,)] = yield statement(operation, ids=batch, **params)
        changed.update(reached)
    if changed:
        yield from _advance_flows()
    return len(changed.intersection(ids))


def _advance_flows() -> Op[None]:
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
        yield from _advance_flows()
    return bool(count)


def _restart(ids: list[int], afresh: bool, completed: bool = False) -> Op[int]:
    """Unless `completed`, a job that has completed since it was chosen is left alone."""
    operation = "jobs/restart_afresh" if _checks.flag("afresh", afresh) else "jobs/restart_jobs"
    size = _AFRESH_BATCH if afresh or completed else _BATCH
    return _change(operation, ids, size, completed=completed)


def retry(queue_name: str, job_id: int, afresh: bool = False, completed: bool = True) -> Op[bool]:
    if not (yield from _is_in_queue(queue_name, job_id)):
        return False
    return bool((yield from _restart([job_id], afresh, completed)))


def count_descendants(ids: list[int], states: Sequence[JobState]) -> Op[int]:
    [(count,)] = yield statement("jobs/count_descendants", ids=ids, states=list(states))
    return int(count)


def remove(queue_name: str, job_id: int) -> Op[bool]:
    if not (
        rows := (yield statement("jobs/locate_job", queue=queue_name, id=_checks.job_id(job_id)))
    ):
        return False
    [(state, parent_id, is_needed)] = rows
    if state == "active":
        raise InvalidValue(f"job {job_id} is running: cancel it first")
    if is_needed:
        raise InvalidValue(
            f"job {job_id} is needed by its parent, job {parent_id}: cancel it, or remove the parent"
        )
    states = [state for state in STATES if state != "active"]
    return bool((yield from _change("jobs/remove_jobs", [job_id], states=states, action="remove")))


def promote(queue_name: str, job_id: int) -> Op[bool]:
    [(is_due,)] = yield statement("jobs/promote_job", queue=queue_name, id=_checks.job_id(job_id))
    return bool(is_due)


def end_waits(queue_name: str, job_id: int, kind: StepKind, name: str | None) -> Op[bool]:
    params = {"queue": queue_name, "id": _checks.job_id(job_id), "kind": kind, "name": name}
    return (yield statement("steps/end_waits", **params)) == [(True,)]


def _find(
    target: Target, action: str, states: list[str], age: float | None = None
) -> Op[list[int]]:
    [(ids,)] = yield statement(
        "jobs/find_jobs", **target.params, action=action, states=states, age=age
    )
    return list(ids)


def retry_jobs(target: Target, state: JobState, dry_run: bool, afresh: bool = False) -> Op[int]:
    ids = yield from _find(target, "retry", [check_state(state, ("failed", "cancelled"))])
    return len(ids) if dry_run else (yield from _restart(ids, afresh))


def clean(target: Target, state: JobState, older_than: Duration, dry_run: bool) -> Op[int]:
    age = _checks.seconds("older_than", older_than)
    return (yield from _remove(target, "clean", [check_state(state, FINISHED)], age, dry_run))


def purge(target: Target, dry_run: bool) -> Op[int]:
    return _remove(target, "purge", ["waiting-children", "delayed", "waiting"], None, dry_run)


def _remove(
    target: Target, action: str, states: list[str], age: float | None, dry_run: bool
) -> Op[int]:
    ids = yield from _find(target, action, states, age)
    if dry_run:
        return len(ids)
    return (yield from _change("jobs/remove_jobs", ids, states=states, action=action))
