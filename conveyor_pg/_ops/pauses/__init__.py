"""Pausing and resuming. The rules live in the database, so SQL gets the same ones."""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from conveyor_pg import _checks
from conveyor_pg._checks import ALL
from conveyor_pg._ops import Op, T, statement
from conveyor_pg.errors import InvalidValue
from conveyor_pg.values.options import Duration
from conveyor_pg.values.pauses import Pause, PauseChange, Resumed, this_user


def from_row(kind: Callable[..., T], row: tuple[Any, ...]) -> T:
    """A row that begins with queue_name and job_name, with None for the marker."""
    return kind(*(None if name == ALL else name for name in row[:2]), *row[2:])


def who_and_why(actor: str | None, reason: str | None) -> dict[str, str | None]:
    return {
        "actor": _checks.text("actor", this_user() if actor is None else actor, 255),
        "reason": None if reason is None else _checks.text("reason", reason, 4096),
    }


def target(queue_name: str | None, job_name: str | None) -> dict[str, str]:
    return {
        "queue": _checks.target("queue_name", queue_name),
        "name": _checks.target("job_name", job_name),
    }


def one_queue(queue_name: str) -> str:
    """None must not quietly mean every queue: that takes the marker, or `pause_all`."""
    return _checks.text("queue_name", queue_name, _checks.MAX_NAME_BYTES)


def pause(
    queue_name: str,
    job_name: str | None,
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
        **target(queue_name, job_name),
        **who_and_why(actor, reason),
        seconds=_checks.optional_seconds("duration", duration, at_least=0.001),
        until=None if until is None else _checks.moment("until", until),
        hold=_checks.name("hold", hold),
    )
    return from_row(Pause, rows[0])


def resume(
    queue_name: str,
    job_name: str | None,
    reason: str | None = None,
    hold: str = "default",
    force: bool = False,
    actor: str | None = None,
    ramp: Duration | None = None,
) -> Op[Resumed]:
    rows = yield statement(
        "pauses/resume",
        **target(queue_name, job_name),
        **who_and_why(actor, reason),
        hold=_checks.name("hold", hold),
        ramp=_checks.optional_seconds("ramp", ramp, at_least=0.001),
        force=_checks.flag("force", force),
    )
    remaining = yield from get_pauses(queue_name, job_name)
    return Resumed([from_row(Pause, row) for row in rows], remaining)


def get_pauses(queue_name: str | None, job_name: str | None = None) -> Op[list[Pause]]:
    """The pauses that hold any of the target's jobs."""
    rows = yield statement("pauses/get_pauses", **target(queue_name, job_name))
    return [from_row(Pause, row) for row in rows]


def is_paused(queue_name: str, job_name: str | None) -> Op[bool]:
    pauses = yield from get_pauses(queue_name, job_name)
    return any(pause.covers(queue_name, job_name) for pause in pauses)


def get_paused_job_names(queue_name: str) -> Op[list[str]]:
    pauses = yield from get_pauses(queue_name)
    names = {pause.job_name or ALL for pause in pauses if pause.queue_name in (None, queue_name)}
    return sorted(names, key=lambda name: (name != ALL, name))


def get_history(queue_name: str | None, job_name: str | None, limit: int) -> Op[list[PauseChange]]:
    """The latest changes, oldest first."""
    rows = yield statement(
        "pauses/get_pause_history",
        **target(queue_name, job_name),
        after=0,
        since=None,
        limit=_checks.integer("limit", limit, 1, 1_000_000),
    )
    return [from_row(PauseChange, row) for row in reversed(rows)]


def get_changes(after_id: int, since: datetime | None) -> Op[list[PauseChange]]:
    rows = yield statement(
        "pauses/get_pause_history", queue=ALL, name=ALL, after=after_id, since=since, limit=None
    )
    return [from_row(PauseChange, row) for row in reversed(rows)]
