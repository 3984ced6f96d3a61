"""The filter of jobs as it arrives from a form, a query or a JSON body, and in words."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any, NamedTuple, Self, TypedDict

import msgspec

from conveyor_pg import _checks
from conveyor_pg._display import either, exact_span
from conveyor_pg.errors import InvalidValue
from conveyor_pg.values.job import JobState
from conveyor_pg.values.search import JobFilter, check_states

_NotNull = dict[str, Any] | list[Any] | str | int | float | bool


class FilterFields(TypedDict, total=False):
    """Each part may be given as text: lists with commas, and `data` and `meta` as JSON."""

    queue_name: str | None
    state: str | list[str] | None
    job_name: str | None
    group: str | None
    data: Any
    text: str | None
    meta: str | dict[str, str] | None
    error: str | None
    since: str | float | None
    until: str | float | None
    parent_id: int | None
    ids: str | list[int] | None


class Selection(NamedTuple):
    """A checked filter, as the arguments of `Store.get_jobs` and its like."""

    queue_name: str | None
    states: tuple[JobState, ...] | None
    job_name: str | None
    where: dict[str, Any]

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        where = {key: _from_text(key, value) for key, value in fields.items()}
        queue, state, name = (where.pop(key, None) for key in ("queue_name", "state", "job_name"))
        checked = JobFilter.parse(queue, state, name, where)
        return cls(checked.queue_name, checked.states, checked.job_name, where)

    @property
    def arguments(self) -> dict[str, Any]:
        named = {"queue_name": self.queue_name, "state": self.states, "job_name": self.job_name}
        return named | self.where

    def __str__(self) -> str:
        """Such as "failed jobs named 'send' in queue 'emails'"."""
        parts = [f"{either(self.states)} jobs" if self.states else "jobs"]
        if self.job_name is not None:
            parts.append(f"named {self.job_name!r}")
        parts.append(f"in queue {self.queue_name!r}" if self.queue_name else "in every queue")
        more = [_in_words(key, value) for key, value in self.where.items() if value is not None]
        return ", ".join([" ".join(parts), *more])


def parse_states(text: str) -> tuple[JobState, ...]:
    return check_states(text.split(","))


def _from_text(key: str, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        if key in ("data", "meta"):
            # To the filter, None means that the part was not given.
            return msgspec.json.decode(value, type=_NotNull)
        if key == "ids":
            return [int(each) for each in value.split(",")]
    except (ValueError, RecursionError, msgspec.DecodeError):
        wanted = "job ids with commas" if key == "ids" else 'JSON, such as {"customer": "cus_7"}'
        raise InvalidValue(f"{key} must be {wanted}, not {value!r:.80}") from None
    return parse_states(value) if key == "state" else value


def _in_words(key: str, value: Any) -> str:
    if key in ("data", "meta"):
        return f"whose {key} contains {msgspec.json.encode(value).decode():.200}"
    if key in ("since", "until"):
        try:
            return f"{key} {exact_span(timedelta(seconds=_checks.seconds(key, value)))} ago"
        except (ValueError, TypeError):  # It is a time, and not a duration.
            return f"{key} {value}"
    if key == "ids":
        return f"among the {len(set(value)):,} chosen"
    lead = {
        "group": "of group",
        "text": "with the text",
        "error": "whose last error is",
        "parent_id": "whose parent is job",
    }
    return f"{lead[key]} {value!r:.200}"
