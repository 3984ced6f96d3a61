"""Editing a job that is not running."""

from collections.abc import Mapping
from typing import Any

import msgspec

from conveyor_pg import _checks, _payloads
from conveyor_pg._ops import Op, statement
from conveyor_pg._ops.enqueue.encoding import check_options, check_priority
from conveyor_pg._payloads.round_trip import write_instance
from conveyor_pg.errors import InvalidType, InvalidValue
from conveyor_pg.values.job import FINISHED
from conveyor_pg.values.options import JobChanges, JobOptions, NewJob

_INTERVALS = ("timeout", "backoff", "max_backoff")


def update_job(
    queue_name: str, job_id: int, changes: Mapping[str, Any], dry_run: bool = False
) -> Op[bool]:
    params = {"id": _checks.job_id(job_id), "changes": _encode(changes), "dry_run": dry_run}
    [(is_changed,)] = yield statement("jobs/update_job", queue=queue_name, **params)
    return bool(is_changed)


def change_priority(queue_name: str, job_id: int, priority: int) -> Op[bool]:
    changes = {"priority": check_priority("priority", priority)}
    rows = yield statement("jobs/locate_job", queue=queue_name, id=_checks.job_id(job_id))
    if not rows or rows[0][0] in FINISHED:
        return False
    return (yield from update_job(queue_name, job_id, changes))


def _encode(changes: Mapping[str, Any]) -> str:
    known = list(JobChanges.__annotations__)
    if not changes:
        raise InvalidValue(f"there is nothing to change: give any of {known}")
    for key in changes.keys() - known:
        if key in ("name", "queue_name", *JobOptions.__annotations__):
            raise InvalidType(f"a job's {key} cannot be changed: cancel it, and add another")
        raise InvalidType(f"there is no {key!r} to change; there are {known}")
    options = {key: value for key, value in changes.items() if key != "data"}
    checked = dict.fromkeys(options) | check_options(options)
    for key in _INTERVALS:
        if checked.get(key) is not None:
            checked[key] = f"{checked[key]:f} seconds"
    if "data" in changes:
        data, origin = changes["data"], None
        if isinstance(data, NewJob):
            checked["name"], data, origin = data.name, data.data, data._origin
        encoded = origin.encode(data) if origin else _payloads.encode("data", data, write_instance)
        checked["data"] = msgspec.Raw(encoded)
    return msgspec.json.encode(checked).decode()
