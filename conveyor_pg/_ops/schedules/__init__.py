"""Schedules: saving them, and working out their ticks on the database's clock."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, cast

import msgspec

from conveyor_pg import _checks
from conveyor_pg._ops import Op, Statement, statement
from conveyor_pg._ops.enqueue.encoding import JobEncoder
from conveyor_pg._ops.jobs.rows import decode
from conveyor_pg._ops.schedules import timing
from conveyor_pg._ops.schedules.timing import Timing
from conveyor_pg.errors import InvalidValue
from conveyor_pg.values.options import NewJob, NewSchedule
from conveyor_pg.values.status import Schedule
from conveyor_pg.values.target import Target

logger = logging.getLogger("conveyor_pg")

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


class _Checked(NamedTuple):
    key: str
    job: str
    timing: Timing
    start: datetime | None
    end: datetime | None
    max_runs: int | None
    overlap: bool

    def as_row(self, now: datetime) -> dict[str, Any]:
        """What the schema's `save_schedule` reads."""
        when, start, end = self.timing, self.start, self.end
        before_start = now if start is None else start - timedelta(microseconds=1)
        first = upcoming = when.next_tick(start or now, max(now, before_start))
        if upcoming is None:
            raise InvalidValue(f"{when.cron!r} never comes round")
        if now - _JUST_PASSED < before_start < now:
            first = when.next_tick(start or now, before_start)
        return {
            "key": self.key,
            "job": msgspec.Raw(self.job),
            "cron": when.cron,
            "tz": when.tz,
            "every": when.every and f"{when.every.total_seconds():f} s",
            "start_at": start,
            "end_at": end,
            "max_runs": self.max_runs,
            "overlap": self.overlap,
            "next_run_at": None if first and end and first > end else first,
            "upcoming": upcoming,
        }


class QueueSchedules:
    """Saves a `Queue`'s schedules, and keeps one from replacing another that shares its job name."""

    def __init__(self, queue_name: str, defaults: Mapping[str, Any]) -> None:
        self._queue_name = queue_name
        self._defaults = _usable(defaults)
        self._saved: dict[str, object] = {}  # what was last saved under each job name as a key
        self._saving: Counter[str] = Counter()

    def save(self, new: NewSchedule) -> Op[Schedule]:
        checked = self._check(new)
        key, has_key = checked.key, new.key is not None
        content = (checked.timing, checked.start, decode(checked.job))
        # The first may have been removed since, so only the database can tell if there is a clash.
        is_second = not has_key and self._saved.get(key) not in (None, content)
        if is_second and self._saving.get(key):
            raise _second_schedule(key)
        if key != new.job.name and key not in self._saved:
            return (yield from self._save(checked, has_key, may_replace=True))
        before = self._saved.get(key)
        self._saved[key] = content
        self._saving[key] += 1
        try:
            return (yield from self._save(checked, has_key, may_replace=not is_second))
        except BaseException:
            self._saved[key] = before
            raise
        finally:
            self._saving[key] -= 1

    def _save(self, checked: _Checked, has_key: bool, *, may_replace: bool) -> Op[Schedule]:
        now = yield from _now()
        rows = yield statement(
            "schedules/save_schedule",
            queue=self._queue_name,
            schedule=msgspec.json.encode(checked.as_row(now)).decode(),
            may_replace=may_replace,
            has_key=has_key,
        )
        if not rows:
            raise _second_schedule(checked.key)
        return _from_row(rows[0])

    def replace_set(
        self, schedules: Iterable[NewSchedule], name: str, version: int | None
    ) -> Op[list[Schedule]]:
        name = _checks.name("the set's name", name)
        version = None if version is None else _checks.integer("version", version, 0, 2**63 - 1)
        if not isinstance(schedules, Iterable) or isinstance(schedules, NewSchedule | str | dict):
            raise _checks.wrong_type("schedules", "a list of NewSchedule", schedules)
        by_key: dict[str, _Checked] = {}
        for checked in map(self._check, schedules):
            if by_key.setdefault(checked.key, checked) is not checked:
                raise InvalidValue(
                    f"two schedules have the key {checked.key!r}: give each its own key="
                )
        now = yield from _now()
        encoded = msgspec.json.encode([each.as_row(now) for each in by_key.values()]).decode()
        params = {"queue": self._queue_name, "name": name}
        [(latest,)] = yield statement(
            "schedules/set_schedules", **params, version=version, schedules=encoded
        )
        if version is not None and version < latest:
            logger.warning(
                "the schedules %r of queue %r were left as they are, as version %d is older than %d",
                name, self._queue_name, version, latest,
            )  # fmt: skip
        return [_from_row(row) for row in (yield statement("schedules/get_set", **params))]

    def _check(self, new: NewSchedule) -> _Checked:
        if not isinstance(new, NewSchedule):
            raise _checks.wrong_type("each schedule", "a NewSchedule", new)
        if new.every is None and new.cron is not None:
            when = timing.cron(new.cron, new.tz)
        elif new.every is None or new.cron is not None:
            raise InvalidValue("a schedule needs either a cron expression or an interval")
        elif new.tz != "UTC":
            raise InvalidValue("tz is for cron, as an interval is the same in every time zone")
        else:
            when = timing.every(new.every)
        start = None if new.start is None else _checks.moment("start", new.start)
        end = None if new.end is None else _checks.moment("end", new.end)
        if start and end and end < start:
            raise InvalidValue(f"end, {end}, is before start, {start}")
        max_runs = (
            None if new.max_runs is None else _checks.integer("max_runs", new.max_runs, 1, 10**9)
        )
        job = self._encode(new.job)
        key = _checks.name("key", new.job.name if new.key is None else new.key)
        return _Checked(key, job, when, start, end, max_runs, _checks.flag("overlap", new.overlap))

    def _encode(self, new: NewJob) -> str:
        if not isinstance(new, NewJob):
            raise _checks.wrong_type("a schedule's job", "a NewJob, such as task.new()", new)
        if new.children or new.queue_name not in (None, self._queue_name):
            raise InvalidValue("a schedule adds one job, with no children, to its own queue")
        options: dict[str, Any] = dict(new.options)
        inherited = new._origin.options if new._origin else {}
        for option in new.options.keys() & _NOT_FOR_SCHEDULES:
            # A default of the job's definition is left out, as one of its queue is.
            if option not in inherited or options.pop(option) != inherited[option]:
                raise InvalidValue(f"a schedule cannot take the option {option}")
        job = NewJob(new.name, new.data, **options)
        if new._origin is not None:
            job._origin = new._origin._replace(queue_defaults=_usable(new._origin.queue_defaults))
        batch = JobEncoder(self._defaults)
        batch.append(job)
        return msgspec.json.encode(batch.runs[0]).decode()


def _usable(defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in defaults.items() if key not in _NOT_FOR_SCHEDULES}


def _second_schedule(key: str) -> InvalidValue:
    return InvalidValue(
        f"this queue has already saved a different schedule under the key {key!r}. "
        f"To keep both, give each its own key=. To replace it, pass key={key!r}"
    )


def _now() -> Op[datetime]:
    [(now,)] = yield Statement("select statement_timestamp()", {})
    return cast(datetime, now).astimezone(UTC)


def _from_row(row: tuple[Any, ...]) -> Schedule:
    queue_name, key, job, *rest, overlap, set_name = row
    template = decode(job)
    name, data, [group] = template["name"], template["data"][0], template.get("groups", [None])
    fields = [queue_name, key, name, data, *rest, group, overlap, set_name]
    return Schedule(*fields)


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
    return [Tick(key, Timing(*when), due_at, now) for key, *when, due_at, now in rows]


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
    for *when, (queue_name, key), count in (yield statement("schedules/get_timings")):
        try:
            Timing(*when).next_tick(now, now)
        except InvalidValue as error:
            others = f" and {count - 1:,} more like it" if count > 1 else ""
            problems.append(f"{key!r} in queue {queue_name!r}{others} cannot fire: {error}")
    return problems
