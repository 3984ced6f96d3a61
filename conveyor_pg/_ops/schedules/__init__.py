"""Schedules: saving them, and working out their ticks on the database's clock."""

import logging
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
from cronsim import CronSim, CronSimError

from conveyor_pg import _checks
from conveyor_pg._ops import Op, Statement, statement
from conveyor_pg._ops.enqueue.encoding import Batch
from conveyor_pg._ops.jobs.rows import decode
from conveyor_pg.errors import InvalidValue
from conveyor_pg.values.options import Duration, NewJob
from conveyor_pg.values.status import Schedule
from conveyor_pg.values.target import Target

logger = logging.getLogger("conveyor_pg.worker")

_NICKNAMES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_NOT_FOR_SCHEDULES = ("delay", "run_at", "dedup_key", "dedup_window", "dedup_replace")


def next_cron_tick(expression: str, tz: str, after: datetime) -> datetime | None:
    try:
        zone = UTC if tz == "UTC" else ZoneInfo(tz)
    except (KeyError, ValueError, OSError):
        raise InvalidValue(
            f"{tz!r} is not a time zone that this machine knows, such as 'Europe/Paris'"
        ) from None
    try:
        ticks = CronSim(
            _NICKNAMES.get(expression.strip().lower(), expression), after.astimezone(zone)
        )
    except CronSimError as error:
        raise InvalidValue(f"{expression!r} is not a cron expression: {error}") from None
    # When the clocks go back, an hour repeats, and cronsim can offer a time that has already
    # passed. Comparing in UTC skips those.
    return next((tick for local in ticks if (tick := local.astimezone(UTC)) > after), None)


def _next_interval_tick(every: timedelta, anchor: datetime, after: datetime) -> datetime:
    """Counts whole intervals from the anchor, so that ticks do not drift."""
    anchor = anchor.astimezone(UTC)
    return anchor if anchor > after else anchor + ((after - anchor) // every + 1) * every


def cron(expression: str, tz: str | tzinfo) -> dict[str, Any]:
    zone = "UTC" if tz is UTC else getattr(tz, "key", tz)
    return {
        "cron": _checks.text("expression", expression, 500),
        "tz": _checks.text("tz", zone, 100),
        "every": None,
    }


def every(interval: Duration) -> dict[str, Any]:
    return {"cron": None, "tz": None, "every": _checks.seconds("interval", interval, at_least=0.01)}


def save(
    queue_name: str,
    timing: dict[str, Any],
    new: NewJob,
    defaults: Mapping[str, Any],
    key: str | None,
    start: datetime | None,
    end: datetime | None,
    max_runs: int | None,
) -> Op[Schedule]:
    for option in new.options.keys() & _NOT_FOR_SCHEDULES:
        raise InvalidValue(f"a schedule cannot take the option {option}")
    batch = Batch({k: value for k, value in defaults.items() if k not in _NOT_FOR_SCHEDULES})
    batch.append(new)
    start = None if start is None else _checks.moment("start", start)
    end = None if end is None else _checks.moment("end", end)
    if start and end and end < start:
        raise InvalidValue(f"end, {end}, is before start, {start}")
    params = {
        "key": _checks.name("key", new.name if key is None else key),
        "job": msgspec.json.encode(batch.runs[0]).decode(),
        "max_runs": None if max_runs is None else _checks.integer("max_runs", max_runs, 1, 10**9),
    }
    [(now,)] = yield Statement("select statement_timestamp()", {})
    now = now.astimezone(UTC)
    if timing["cron"] is None:
        first: datetime | None = _next_interval_tick(
            timedelta(seconds=timing["every"]), start or now, now
        )
    else:
        after = now if start is None else max(now, start - timedelta(microseconds=1))
        first = next_cron_tick(timing["cron"], timing["tz"], after)
        if first is None:
            raise InvalidValue(f"{timing['cron']!r} never comes round")
    first = None if first and end and first > end else first
    [row] = yield statement(
        "schedules/save_schedule",
        queue=queue_name,
        start=start,
        end=end,
        next_run_at=first,
        **timing,
        **params,
    )
    return _from_row(row)


def _from_row(row: tuple[Any, ...]) -> Schedule:
    queue_name, key, job, *rest = row
    template = decode(job)
    return Schedule(queue_name, key, template["name"], template["data"][0], *rest)


def get_schedules(target: Target) -> Op[list[Schedule]]:
    rows = yield statement("schedules/get_schedules", **target.params)
    return [_from_row(row) for row in rows]


def remove_schedule(queue_name: str, key: str) -> Op[bool]:
    rows = yield statement(
        "schedules/remove_schedule", queue=queue_name, key=_checks.name("key", key)
    )
    return bool(rows)


def fire_due_schedules(queue_name: str, unusable: set[str]) -> Op[bool]:
    """Adds the job of each due schedule, and returns whether it fired any.

    `unusable` collects the keys of the schedules that cannot be read, so that each is logged once.
    """
    ticks = []
    for key, expression, tz, interval, due_at, now in (
        yield statement("schedules/get_due_schedules", queue=queue_name)
    ):
        try:
            after = now.astimezone(UTC)
            if expression is None:
                following: datetime | None = _next_interval_tick(interval, due_at, after)
            else:
                following = next_cron_tick(expression, tz, after)
        except (InvalidValue, ZeroDivisionError) as error:
            # It stays due, because another worker may know its time zone or its syntax.
            if key not in unusable:
                unusable.add(key)
                logger.error("the schedule %r in %r cannot run here: %s", key, queue_name, error)
        else:
            ticks.append({"key": key, "due_at": due_at, "next_run_at": following})
    if not ticks:
        return False
    encoded = msgspec.json.encode(ticks).decode()
    return (yield statement("schedules/fire_schedules", queue=queue_name, ticks=encoded)) != [(0,)]
