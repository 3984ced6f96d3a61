"""The API's GET requests. Each function's keyword arguments are its query."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import msgspec

from conveyor_pg import Job, JobState, Queue, Store
from conveyor_pg.client.actions.jobs import find_job
from conveyor_pg.values.pauses import OfGroups

_IDS = ("id", "job_id", "parent_id", "last_job_id")
_USERS_OWN = ("data", "result", "progress", "meta")


def as_json(value: Any) -> Any:
    """Ids become strings, which JavaScript cannot round, and durations become seconds."""
    if isinstance(value, list):
        return [as_json(item) for item in value]
    if isinstance(value, timedelta):
        return value.total_seconds()
    if not isinstance(value, msgspec.Struct):
        return value
    fields = value.as_dict() if isinstance(value, Job) else msgspec.structs.asdict(value)
    for key, field in fields.items():
        if key in _IDS and field is not None:
            fields[key] = str(field)
        elif key not in _USERS_OWN:
            fields[key] = as_json(field)
    return fields


def status(store: Store, *, queue_name: str | None = None) -> object:
    return store.get_status(queue_name)


def names(store: Store) -> object:
    return store.get_job_names()


def activity(
    store: Store,
    *,
    queue_name: str | None = None,
    job_name: str | None = None,
    last: str = "1h",
    points: int = 60,
) -> object:
    return store.get_activity(queue_name, job_name, last=last, points=points)


def history(
    store: Store,
    *,
    queue_name: str | None = None,
    job_name: str | None = None,
    group: str | None = None,
    of_groups: OfGroups = "people",
    limit: int = 100,
) -> object:
    return store.get_pause_history(
        queue_name, job_name, group=group, limit=limit, of_groups=of_groups
    )


def schedules(store: Store, *, queue_name: str | None = None) -> object:
    return store.get_schedules(queue_name)


def jobs(
    store: Store,
    *,
    queue_name: str | None = None,
    state: JobState | None = None,
    job_name: str | None = None,
    parent_id: int | None = None,
    after: int | None = None,
    limit: int = 50,
) -> object:
    return store.get_jobs(
        queue_name, state, job_name, parent_id=parent_id, after=after, limit=limit, brief=True
    )


def job(store: Store, *, id: int) -> Job[Any]:
    return find_job(store, id)


def attempts(store: Store, *, id: int) -> object:
    return find_job(store, id).attempts


def steps(store: Store, *, id: int) -> object:
    return Queue(find_job(store, id).queue_name, store=store).get_steps(id)


def explain(store: Store, *, id: int) -> object:
    return store.explain(id)


READS: list[Callable[..., object]] = [
    status,
    names,
    activity,
    history,
    schedules,
    jobs,
    job,
    attempts,
    steps,
    explain,
]
