"""Pausing and resuming. The rules live in the database, so SQL gets the same ones."""

from datetime import datetime
from typing import get_args

from conveyor_pg import _checks
from conveyor_pg._checks import ALL
from conveyor_pg._ops import Op, statement
from conveyor_pg.errors import InvalidValue
from conveyor_pg.values.options import Duration
from conveyor_pg.values.pauses import OfGroups, Pause, PauseChange, Resumed, this_user
from conveyor_pg.values.target import Target, from_row

_GROUPS_REMAINING = 10  # how many pauses of groups a resume lists as still in force
_KINDS = get_args(OfGroups)  # in the order of `conveyor.kind_of_entry`


def who_and_why(actor: str | None, reason: str | None) -> dict[str, str | None]:
    return {
        "actor": _checks.text("actor", this_user() if actor is None else actor, 255),
        "reason": None if reason is None else _checks.text("reason", reason, 4096),
    }


def pause(
    target: Target,
    reason: str | None = None,
    duration: Duration | None = None,
    until: datetime | None = None,
    hold: str = "default",
    actor: str | None = None,
) -> Op[Pause]:
    if duration is not None and until is not None:
        raise InvalidValue("give duration or until, not both")
    rows = yield statement(
        "pauses/pause",
        **target.params,
        **who_and_why(actor, reason),
        seconds=_checks.optional_seconds("duration", duration, at_least=0.001),
        until=None if until is None else _checks.moment("until", until),
        hold=_checks.name("hold", hold),
    )
    return from_row(Pause, rows[0])


def resume(
    target: Target,
    reason: str | None = None,
    hold: str = "default",
    force: bool = False,
    actor: str | None = None,
    ramp: Duration | None = None,
) -> Op[Resumed]:
    rows = yield statement(
        "pauses/resume",
        **target.params,
        **who_and_why(actor, reason),
        hold=_checks.name("hold", hold),
        ramp=_checks.optional_seconds("ramp", ramp, at_least=0.001),
        force=_checks.flag("force", force),
    )
    may_remain = not rows or rows[0][-1]
    remaining = (yield from get_pauses(target, limit=100)) if may_remain else []
    if target.group is None:
        del remaining[sum(pause.group is None for pause in remaining) + _GROUPS_REMAINING :]
    return Resumed([from_row(Pause, row[:-1]) for row in rows], remaining)


def get_pauses(target: Target, limit: int = 0, after: str | None = None) -> Op[list[Pause]]:
    """The pauses that hold any of the target's jobs.

    Unless the target has a group, those of groups come last, by group, and `limit` bounds them.
    """
    if after is not None and target.group is not None:
        raise InvalidValue("give group or after, not both")
    rows = yield statement(
        "pauses/get_pauses",
        **target.params,
        limit=_checks.integer("limit", limit, 0, 1_000_000),
        after="" if after is None else _checks.name("after", after),
    )
    return [from_row(Pause, row) for row in rows]


def is_paused(target: Target) -> Op[bool]:
    [(is_held,)] = yield statement("pauses/is_paused", **target.params)
    return bool(is_held)


def get_paused_job_names(queue: Target) -> Op[list[str]]:
    names = {
        pause.job_name or ALL
        for pause in (yield from get_pauses(queue))
        if pause.covers(queue.queue_name, pause.job_name)
    }
    return sorted(names, key=lambda name: (name != ALL, name))


def get_history(target: Target, limit: int, of_groups: OfGroups) -> Op[list[PauseChange]]:
    """The latest changes, oldest first."""
    if of_groups not in _KINDS:
        raise InvalidValue(f"of_groups must be one of {_KINDS}, not {of_groups!r}")
    rows = yield statement(
        "pauses/get_pause_history",
        **target.params,
        limit=_checks.integer("limit", limit, 1, 1_000_000),
        last_kind=_KINDS.index(of_groups),
    )
    return [from_row(PauseChange, row) for row in reversed(rows)]


def get_changes(after_id: int, limit: int) -> Op[list[PauseChange]]:
    """The changes that follow an id, oldest first."""
    rows = yield statement("pauses/get_changes", after=after_id, limit=limit)
    return [from_row(PauseChange, row) for row in rows]


def get_worker_changes(
    worker_ids: list[str], after_id: int, until_id: int
) -> Op[list[PauseChange]]:
    """The pauses and resumes of these workers between two ids, oldest first."""
    rows = yield statement(
        "pauses/get_worker_changes", workers=worker_ids, after=after_id, until=until_id
    )
    return [from_row(PauseChange, row) for row in rows]


def get_history_id_at(moment: datetime) -> Op[int]:
    [(last_id,)] = yield statement("pauses/get_history_id_at", moment=moment)
    return int(last_id)


def prune_history(after_id: int) -> Op[int]:
    """Prunes one batch of the entries that follow an id, and returns the id to go on from."""
    [(last_id,)] = yield statement("pauses/prune_history", after=after_id)
    return int(last_id)
