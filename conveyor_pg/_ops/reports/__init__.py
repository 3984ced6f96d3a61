"""What an operator asks: what is there, who is working, and why is this job not running."""

from typing import Any

import msgspec

from conveyor_pg import _checks
from conveyor_pg._ops import Op, statement
from conveyor_pg._ops.limits import get_breakers, get_group_limits, get_limits, get_ramps
from conveyor_pg._ops.pauses import get_pauses, who_and_why
from conveyor_pg.errors import NotFound
from conveyor_pg.values.pauses import GroupPauseStatus, PauseStatus
from conveyor_pg.values.status import (
    Backlog,
    Explanation,
    GroupStatus,
    GroupTotals,
    Status,
    WorkerInfo,
)
from conveyor_pg.values.target import Target, from_row

_MOST_GROUPS = 1_000_000


def get_queue_names() -> Op[list[str]]:
    rows = yield statement("reports/get_queue_names")
    return [name for (name,) in rows]


def get_job_names() -> Op[dict[str, list[str]]]:
    return dict((yield statement("reports/get_job_names")))


def get_workers(target: Target) -> Op[list[WorkerInfo]]:
    rows = yield statement("workers/get_workers", **target.params)
    return [WorkerInfo(*row) for row in rows]


def set_worker_paused(
    worker_id: str, paused: bool, reason: str | None, actor: str | None
) -> Op[WorkerInfo]:
    rows = yield statement(
        "workers/set_worker_paused",
        id=_checks.text("worker_id", worker_id, 255),
        paused=paused,
        **who_and_why(actor, reason),
    )
    if not rows:
        raise NotFound(f"no live worker has the id {worker_id!r}: see `conveyor-pg workers`")
    return WorkerInfo(*rows[0])


def get_backlog(target: Target) -> Op[list[Backlog]]:
    rows = yield statement("reports/get_backlog", **target.params)
    return [Backlog(*row) for row in rows]


def get_demand(queue_name: str, most: int) -> Op[int]:
    most = _checks.integer("most", most, 1, 1_000_000)
    [(demand,)] = yield statement("reports/get_demand", queue=queue_name, most=most)
    return int(demand)


def get_groups(target: Target, limit: int, containing: str = "") -> Op[list[GroupStatus]]:
    limit = _checks.integer("limit", limit, 1, _MOST_GROUPS)
    containing = _checks.text("containing", containing, _checks.MAX_NAME_BYTES)
    rows = yield statement(
        "reports/get_groups", **target.params, limit=limit, containing=containing
    )
    return [GroupStatus(*row) for row in rows]


def _get_group_pauses(target: Target, limit: int, crowds: str | None) -> Op[list[GroupPauseStatus]]:
    rows = yield statement("reports/get_group_pauses", **target.params, limit=limit, crowds=crowds)
    return [from_row(GroupPauseStatus, row) for row in rows]


def _estimate_backlog(target: Target, crowds: str, kinds: list[list[Any]]) -> Op[list[Backlog]]:
    estimated: dict[tuple[str, str], set[str]] = {}
    for queue_name, name, inexact in kinds:
        estimated.setdefault((queue_name, name), set()).update(filter(None, inexact))
    backlog = []
    for row in (yield statement("reports/estimate_backlog", **target.params, crowds=crowds)):
        counted, fields = Backlog(*row), estimated.get(row[:2], set())
        if counted.paused and "runnable" in fields:
            fields = fields - {"runnable", "oldest_runnable_age"} | {"held"}
        backlog.append(msgspec.structs.replace(counted, estimated=sorted(fields)))
    return backlog


def get_status(target: Target, groups: int = 0, exact: bool = True) -> Op[Status]:
    groups = _checks.integer("groups", groups, 0, _MOST_GROUPS)
    crowds = kinds = None
    if not _checks.flag("exact", exact):
        [(crowds, kinds)] = yield statement("reports/estimate_crowds")
    if crowds is None:
        rows = yield statement("reports/get_pause_status", **target.params)
        backlog = yield from get_backlog(target)
    else:
        rows = yield statement("reports/estimate_pause_status", **target.params, crowds=crowds)
        backlog = yield from _estimate_backlog(target, crowds, kinds or [])
    pauses = [from_row(PauseStatus, row) for row in rows]
    rows = yield statement("reports/get_group_totals", **target.params)
    totals = [GroupTotals(*row) for row in rows]
    return Status(
        pauses,
        backlog,
        workers=(yield from get_workers(target)),
        limits=(yield from get_limits(target)),
        ramps=(yield from get_ramps(target)),
        breakers=(yield from get_breakers(target)),
        groups=(yield from get_groups(target, groups)) if groups and exact else [],
        group_pauses=(yield from _get_group_pauses(target, groups, crowds))
        if groups and totals
        else [],
        group_limits=(yield from get_group_limits(target, groups)) if groups and totals else [],
        group_totals=totals,
    )


def explain(queue_name: str | None, job_id: int) -> Op[Explanation]:
    rows = yield statement("reports/explain_job", id=_checks.job_id(job_id))
    if not rows or queue_name not in (None, rows[0][0]):
        where = "" if queue_name is None else f" in queue {queue_name!r}"
        raise NotFound(f"there is no job {job_id}{where}; a finished job may have been pruned")
    [(queue, name, group, state, text, obstacles)] = rows
    pauses = (yield from get_pauses(Target(queue, name, group))) if "paused" in obstacles else []
    return Explanation(job_id, state, list(dict.fromkeys(obstacles)), pauses, text)
