"""The API's GET requests. Each function's keyword arguments are its query."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, Unpack

import msgspec

from conveyor_pg import InvalidValue, Job, Queue, Store
from conveyor_pg.client.actions.jobs import find_job
from conveyor_pg.client.filters import FilterFields, Selection
from conveyor_pg.dashboard._export import export
from conveyor_pg.values.pauses import OfGroups

_IDS = ("id", "example_id", "job_id", "parent_id", "last_job_id", "failed_job_id")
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


def suggestions(store: Store, *, queue_name: str | None = None, text: str = "") -> object:
    known = store.get_job_names()
    of_queue = {name for queue in known if queue_name in (None, queue) for name in known[queue]}
    matches = sorted(name for name in of_queue if text.casefold() in name.casefold())
    return {"queues": list(known), "job_names": matches[:100]}


def run_times(
    store: Store,
    *,
    queue_name: str | None = None,
    job_name: str | None = None,
    last: str = "24h",
    limit: int = 100,
) -> object:
    return store.get_run_times(queue_name, job_name, last=last, limit=limit)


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


def groups(
    store: Store, *, queue_name: str | None = None, containing: str = "", limit: int = 50
) -> object:
    return store.get_groups(queue_name, containing=containing, limit=limit)


def schedules(store: Store, *, queue_name: str | None = None) -> object:
    return store.get_schedules(queue_name)


def jobs(
    store: Store,
    *,
    after: int | None = None,
    limit: int = 50,
    timeout: str = "10s",
    **fields: Unpack[FilterFields],
) -> object:
    chosen = Selection.parse(fields).arguments
    return store.get_jobs(**chosen, after=after, limit=limit, timeout=timeout, brief=True)


def count(
    store: Store, *, after: int | None = None, timeout: str = "10s", **fields: Unpack[FilterFields]
) -> object:
    return store.count_jobs(**Selection.parse(fields).arguments, after=after, timeout=timeout)


def failures(
    store: Store, *, after: int | None = None, timeout: str = "10s", **fields: Unpack[FilterFields]
) -> object:
    queue_name, states, job_name, where = Selection.parse(fields)
    if states not in (None, ("failed",)):
        raise InvalidValue("failures are of failed jobs, so leave state out")
    return store.get_failures(queue_name, job_name, **where, after=after, timeout=timeout)


def job(store: Store, *, id: int) -> Job[Any]:
    return find_job(store, id)


def attempts(store: Store, *, id: int) -> object:
    return find_job(store, id).attempts


def steps(store: Store, *, id: int) -> object:
    return Queue(find_job(store, id, brief=True).queue_name, store=store).get_steps(id)


def explain(store: Store, *, id: int) -> object:
    return store.explain(id)


READS: list[Callable[..., object]] = [
    status,
    names,
    suggestions,
    run_times,
    activity,
    history,
    groups,
    schedules,
    jobs,
    count,
    failures,
    export,
    job,
    attempts,
    steps,
    explain,
]
