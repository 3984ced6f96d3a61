"""Which jobs a list, a count or a bulk change is about, and what each of those returns."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple, Self, TypedDict

import msgspec

from conveyor_pg import _checks, _payloads
from conveyor_pg._display import either
from conveyor_pg.errors import InvalidType, InvalidValue
from conveyor_pg.values.job import STATES, JobState, parse_state
from conveyor_pg.values.options import Duration
from conveyor_pg.values.target import Target

States = JobState | Collection[JobState]

SEARCH_TIMEOUT = "10s"
UNSTARTED: tuple[JobState, ...] = ("waiting", "delayed", "waiting-children")  # where `purge` looks
UNFINISHED: tuple[JobState, ...] = (*UNSTARTED, "active")
NOT_RUNNING = tuple(state for state in STATES if state != "active")


class Where(TypedDict, total=False):
    """The keywords that [choose jobs](finding.md#the-filter). A job must match all that are given."""

    group: str | None
    data: Any
    """Its payload contains this: `{"customer": "cus_7"}`."""
    text: str | None
    """In any letter case, in its name, group, `dedup_key`, payload, meta, result or errors."""
    meta: Mapping[str, str] | None
    """Its meta has these entries."""
    error: str | None
    """The type of its last error: "KeyError"."""
    since: datetime | Duration | None
    """It finished or, if it has not, was added at this time or later. A duration means so long ago."""
    until: datetime | Duration | None
    """The same, at this time or earlier."""
    parent_id: int | None
    ids: Iterable[int] | None
    """It is one of these. An empty list matches no job."""


class BulkOptions(Where, total=False):
    """The keywords of a change to many jobs: those of `Where`, none of which may be None, and these."""

    on_progress: Callable[[int, float], object] | None
    """After each batch, it gets the count so far, and the share of the search that is done."""
    timeout: Duration | None
    """After this long, it stops between two batches and raises `SearchTimeout`."""
    after: int
    """Only jobs with a higher id. It goes on from a `SearchTimeout`."""
    through: int
    """Only jobs with this id or a lower one. It spares those that were added after a dry run."""


class BulkCount(int):
    """How many matching jobs a bulk change has changed, or a dry run would. It is an `int`."""

    descendants: int = 0
    """The jobs below them in flows that do not match, but go along."""
    running: int = 0
    """Of all those, the ones that a cancel can only ask to stop."""
    skipped: int = 0
    """The jobs that matched but are left alone, such as a child that its parent needs."""


class Failure(msgspec.Struct, frozen=True):
    """The failed jobs of one name whose last error is of one type."""

    queue_name: str
    job_name: str
    error: str
    """As `error=` takes it. It is "Unknown" for jobs that were marked failed with no error."""
    count: int
    first_at: datetime | None
    last_at: datetime | None
    example_id: int
    """The job that failed last."""
    example_message: str
    """The first 500 characters of that job's error."""


class JobFilter(NamedTuple):
    """A filter that has been checked. A part that is None matches every job."""

    queue_name: str | None = None
    job_name: str | None = None
    states: tuple[JobState, ...] | None = None
    group: str | None = None
    data: str | None = None  # as JSON
    text: str | None = None
    meta: dict[str, str] | None = None
    error: str | None = None
    since: datetime | timedelta | None = None
    until: datetime | timedelta | None = None
    parent_id: int | None = None
    ids: frozenset[int] | None = None

    @classmethod
    def parse(
        cls,
        queue_name: str | None,
        state: object,
        job_name: str | None,
        where: Mapping[str, object],
    ) -> Self:
        if unknown := sorted(where.keys() - _CHECKS.keys()):
            close = difflib.get_close_matches(
                unknown[0], {"state", "job_name", *_CHECKS} - {unknown[0]}, 1, 0.7
            )
            hint = f"did you mean {close[0]!r}?" if close else f"use {', '.join(_CHECKS)}"
            raise InvalidType(f"{unknown[0]!r} is not a filter of this call: {hint}")
        parts = {key: _CHECKS[key](key, value) for key, value in where.items() if value is not None}
        since, until = parts.get("since"), parts.get("until")
        if since is not None and until is not None and type(since) is type(until):
            start, end = (since, until) if isinstance(since, datetime) else (until, since)
            if start > end:
                raise InvalidValue("since is later than until, so no job could match")
        target = Target.parse(queue_name, job_name)
        states = None if state is None else check_states(state)
        return cls(target.queue_name, target.job_name, states, **parts)


def check_states(value: object, allowed: Sequence[str] = STATES) -> tuple[JobState, ...]:
    """One state or several, in the order of `STATES`."""
    given = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    for state in given or [value]:
        if parse_state(state) not in allowed:
            raise InvalidValue(f"state must be one of {either(allowed)}, not {state!r}")
    return tuple(state for state in STATES if state in map(parse_state, given))


def _empty(what: str) -> InvalidValue:
    return InvalidValue(f"{what} is empty: leave it out to match every job")


def _check_data(what: str, value: object) -> str:
    encoded = _payloads.encode(what, value).decode()
    if _is_hollow(msgspec.json.decode(encoded)):
        raise _empty(f"{what} {encoded:.60}")
    return encoded


def _is_hollow(value: object) -> bool:
    """Whether it holds no scalar at any depth. As a filter, that would match far too many jobs."""
    parts = list(value.values()) if isinstance(value, dict) else value
    return isinstance(parts, list) and all(map(_is_hollow, parts))


def _check_text(what: str, value: object, max_bytes: int = 1000) -> str:
    if not (checked := _checks.text(what, value, max_bytes)).strip():
        raise _empty(what)
    return checked


def _check_meta(what: str, value: object) -> dict[str, str]:
    if not isinstance(value, Mapping):
        raise _checks.wrong_type(what, "a mapping of strings to strings", value)
    if not value:
        raise _empty(what)
    return {
        _checks.text(f"a key of {what}", key, 255): _checks.text(f"{what}[{key!r}]", item, 16384)
        for key, item in value.items()
    }


def _check_time(what: str, value: object) -> datetime | timedelta:
    if isinstance(value, str) and re.match(r"\s*[0-9]{4}-", value):
        value = _checks.parse_moment(what, value)
    if isinstance(value, datetime):
        return _checks.moment(what, value)
    seconds = _checks.seconds(what, value)
    if isinstance(value, str) and not re.search("[A-Za-z:]", value):
        raise InvalidValue(f"{what} {value!r} has no unit: write it like '2h', or as a whole time")
    if isinstance(value, int | float) and seconds >= 10**9:
        raise InvalidValue(f"{what} {value} would be that many seconds ago: give a datetime")
    return timedelta(seconds=seconds)


def _check_ids(what: str, value: object) -> frozenset[int]:
    if not isinstance(value, Iterable) or isinstance(value, str | bytes):
        raise _checks.wrong_type(what, "a list of job ids", value)
    return frozenset(_checks.job_id(each, f"each of {what}") for each in value)


_CHECKS: dict[str, Callable[[str, object], Any]] = {
    "group": _checks.name,
    "data": _check_data,
    "text": _check_text,
    "meta": _check_meta,
    "error": lambda what, value: _check_text(what, value, 100_000),
    "since": _check_time,
    "until": _check_time,
    "parent_id": lambda what, value: _checks.job_id(value, what),
    "ids": _check_ids,
}
