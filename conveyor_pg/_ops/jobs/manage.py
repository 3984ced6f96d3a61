"""Changing jobs by hand. Large changes go in batches, so that no lock is held for long."""

from typing import Any

from conveyor_pg import _checks
from conveyor_pg._ops import Op, statement
from conveyor_pg._ops.enqueue.encoding import check_priority
from conveyor_pg._ops.jobs import check_state
from conveyor_pg.errors import InvalidValue
from conveyor_pg.values.job import FINISHED, STATES, JobState
from conveyor_pg.values.options import Duration
from conveyor_pg.values.target import Target

_BATCH = 1000


def _change(operation: str, ids: list[int], **params: Any) -> Op[int]:
    changed = 0
    for start in range(0, len(ids), _BATCH):
        [(count,)] = yield statement(operation, ids=ids[start : start + _BATCH], **params)
        changed += count
    # Pass the changes on to parents in flows now, because no worker may be running to do it. The
    # loop is bounded, since busy workers keep adding such changes, and will handle the rest.
    for _ in range(100 if changed else 0):
        if (yield statement("jobs/advance_flows")) != [(0,)]:
            break
    return changed


def cancel(queue_name: str, job_id: int) -> Op[bool]:
    return _change_one("jobs/cancel_jobs", queue_name, job_id)


def retry(queue_name: str, job_id: int) -> Op[bool]:
    return _change_one("jobs/restart_jobs", queue_name, job_id)


def _change_one(operation: str, queue_name: str, job_id: int) -> Op[bool]:
    if not (yield statement("jobs/locate_job", queue=queue_name, id=_checks.job_id(job_id))):
        return False
    return bool((yield from _change(operation, [job_id])))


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
    return bool(
        (yield from _change("jobs/remove_jobs", [job_id], states=states, if_finished=False))
    )


def promote(queue_name: str, job_id: int) -> Op[bool]:
    return bool((yield statement("jobs/promote_job", queue=queue_name, id=_checks.job_id(job_id))))


def change_priority(queue_name: str, job_id: int, priority: int) -> Op[bool]:
    params = {"id": _checks.job_id(job_id), "priority": check_priority("priority", priority)}
    return bool((yield statement("jobs/change_priority", queue=queue_name, **params)))


def _find(
    target: Target,
    state: str,
    age: float | None = None,
    unstarted: bool = False,
) -> Op[list[int]]:
    [(ids,)] = yield statement(
        "jobs/find_jobs", **target.params, state=state, age=age, unstarted=unstarted
    )
    return list(ids)


def retry_jobs(target: Target, state: JobState, dry_run: bool) -> Op[int]:
    ids = yield from _find(target, check_state(state, ("failed", "cancelled")))
    return len(ids) if dry_run else (yield from _change("jobs/restart_jobs", ids))


def clean(target: Target, state: JobState, older_than: Duration, dry_run: bool) -> Op[int]:
    age = _checks.seconds("older_than", older_than)
    state = check_state(state, FINISHED)
    ids = yield from _find(target, state, age)
    return (
        len(ids)
        if dry_run
        else (yield from _change("jobs/remove_jobs", ids, states=[state], if_finished=True))
    )


def purge(target: Target, dry_run: bool) -> Op[int]:
    found: set[int] = set()
    # Jobs move through the states in this order, so one that moves meanwhile is still found.
    for state in ("waiting-children", "delayed", "waiting"):
        found.update((yield from _find(target, state, unstarted=True)))
    return len(found) if dry_run else (yield from _change("jobs/purge_jobs", sorted(found)))
