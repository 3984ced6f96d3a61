"""Schedules: saving them, and working out their ticks on the database's clock."""

from collections import Counter
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import msgspec

from conveyor_pg import _checks
from conveyor_pg._ops import Op, Statement, statement
from conveyor_pg._ops.enqueue.encoding import Batch
from conveyor_pg._ops.jobs.rows import decode
from conveyor_pg._ops.schedules.timing import Timing
from conveyor_pg.errors import InvalidValue
from conveyor_pg.values.options import NewJob
from conveyor_pg.values.status import Schedule
from conveyor_pg.values.target import Target

_NOT_FOR_SCHEDULES = (
    "delay",
    "run_at",
    "expires_at",
    "dedup_key",
    "dedup_scope",
    "dedup_window",
    "dedup_replace",
)
# A `start` this recent was meant as "now". An older one only says where the ticks fall.
_JUST_PASSED = timedelta(minutes=1)


class QueueSchedules:
    """Saves a `Queue`'s schedules, and keeps one from replacing another that shares its job name."""

    def __init__(self, queue_name: str, defaults: Mapping[str, Any]) -> None:
        self._queue_name = queue_name
        self._defaults = {k: value for k, value in defaults.items() if k not in _NOT_FOR_SCHEDULES}
        self._saved: dict[str, object] = {}  # what was last saved under each job name as a key
        self._saving: Counter[str] = Counter()

    def save(
        self,
        timing: Timing,
        new: NewJob,
        key: str | None,
        start: datetime | None,
        end: datetime | None,
        max_runs: int | None,
    ) -> Op[Schedule]:
        start = None if start is None else _checks.moment("start", start)
        end = None if end is None else _checks.moment("end", end)
        if start and end and end < start:
            raise InvalidValue(f"end, {end}, is before start, {start}")
        if max_runs is not None:
            max_runs = _checks.integer("max_runs", max_runs, 1, 10**9)
        job = self._encode(new)
        stored_key = _checks.name("key", new.name if key is None else key)
        params = {"queue": self._queue_name, "key": stored_key, "job": job, "max_runs": max_runs}
        params["has_key"] = key is not None
        content = (timing, start, decode(job))
        # The first may have been removed since, so only the database can tell if there is a clash.
        is_second = key is None and self._saved.get(stored_key) not in (None, content)
        if is_second and self._saving.get(stored_key):
            raise _second_schedule(stored_key)
        if stored_key != new.name and stored_key not in self._saved:
            return (yield from _save(timing, start, end, params, may_replace=True))
        before = self._saved.get(stored_key)
        self._saved[stored_key] = content
        self._saving[stored_key] += 1
        try:
            return (yield from _save(timing, start, end, params, may_replace=not is_second))
        except BaseException:
            self._saved[stored_key] = before
            raise
        finally:
            self._saving[stored_key] -= 1

    def _encode(self, new: NewJob) -> str:
        for option in new.options.keys() & _NOT_FOR_SCHEDULES:
            raise InvalidValue(f"a schedule cannot take the option {option}")
        if new.children or new.queue_name not in (None, self._queue_name):
            raise InvalidValue("a schedule adds one job, with no children, to its own queue")
        batch = Batch(self._defaults)
        batch.append(new)
        return msgspec.json.encode(batch.runs[0]).decode()


def _second_schedule(key: str) -> InvalidValue:
    return InvalidValue(
        f"this queue has already saved a different schedule under the key {key!r}. "
        f"To keep both, give each its own key=. To replace it, pass key={key!r}"
    )


def _save(
    timing: Timing,
    start: datetime | None,
    end: datetime | None,
    params: dict[str, Any],
    *,
    may_replace: bool,
) -> Op[Schedule]:
    [(now,)] = yield Statement("select statement_timestamp()", {})
    now = now.astimezone(UTC)
    before_start = now if start is None else start - timedelta(microseconds=1)
    first = upcoming = timing.next_tick(start or now, max(now, before_start))
    if upcoming is None:
        raise InvalidValue(f"{timing.cron!r} never comes round")
    if now - _JUST_PASSED < before_start < now:
        first = timing.next_tick(start or now, before_start)
    rows = yield statement(
        "schedules/save_schedule",
        cron=timing.cron,
        tz=timing.tz,
        every=timing.every and timing.every.total_seconds(),
        start=start,
        end=end,
        first=None if first and end and first > end else first,
        upcoming=upcoming,
        may_replace=may_replace,
        **params,
    )
    if not rows:
        raise _second_schedule(params["key"])
    return _from_row(rows[0])


def _from_row(row: tuple[Any, ...]) -> Schedule:
    queue_name, key, job, *rest = row
    template = decode(job)
    [group] = template.get("groups", [None])
    return Schedule(queue_name, key, template["name"], template["data"][0], *rest, group=group)  # type: ignore[misc]


def get_schedules(target: Target) -> Op[list[Schedule]]:
    rows = yield statement("schedules/get_schedules", **target.params)
    return [_from_row(row) for row in rows]


def remove_schedule(queue_name: str, key: str) -> Op[bool]:
    rows = yield statement(
        "schedules/remove_schedule", queue=queue_name, key=_checks.name("key", key)
    )
    return bool(rows)


class Tick(NamedTuple):
    """A schedule that is due, as it was seen at `now`."""

    key: str
    timing: Timing
    due_at: datetime
    now: datetime


def get_due_ticks(queue_name: str, after: Tick | None, limit: int) -> Op[list[Tick]]:
    rows = yield statement(
        "schedules/get_due_schedules",
        queue=queue_name,
        after_time=after.due_at if after else None,
        after_key=after.key if after else None,
        limit=limit,
    )
    return [Tick(key, Timing(*timing), due_at, now) for key, *timing, due_at, now in rows]


def fire(queue_name: str, ticks: list[tuple[Tick, datetime | None]]) -> Op[bool]:
    """Takes each tick with the time of the next, and returns whether any schedule moved on."""
    encoded = msgspec.json.encode(
        [{"key": t.key, "due_at": t.due_at, "next_run_at": following} for t, following in ticks]
    ).decode()
    return (yield statement("schedules/fire_schedules", queue=queue_name, ticks=encoded)) != [(0,)]


def describe_unusable() -> Op[list[str] | None]:
    """Says which schedules cannot fire, and why. None if this role may not read schedules."""
    if (yield statement("schedules/can_read_schedules")) != [(True,)]:
        return None
    problems, now = [], datetime.now(UTC)
    for *timing, (queue_name, key), count in (yield statement("schedules/get_timings")):
        try:
            Timing(*timing).next_tick(now, now)
        except InvalidValue as error:
            others = f" and {count - 1:,} more like it" if count > 1 else ""
            problems.append(f"{key!r} in queue {queue_name!r}{others} cannot fire: {error}")
    return problems
