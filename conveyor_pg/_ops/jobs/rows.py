"""Jobs from the database's rows."""

from collections.abc import Sequence
from datetime import datetime
from functools import cache
from typing import Any

import msgspec

from conveyor_pg._ops import Statement, load_sql
from conveyor_pg.values.attempts import JobError
from conveyor_pg.values.job import Job, build_job

# The columns of the function job_fields that this release reads: first the arguments of
# `build_job`, in order, and then the details.
_CORE = (
    "id", "queue_name", "name", "data", "state", "priority", "attempt", "max_attempts",
    "created_at", "run_at", "started_at",
)  # fmt: skip
_DETAILS = (
    "stalls", "finished_at", "parent_id", "dedup_key", "result", "errors", "progress", "logs", "meta"
)  # fmt: skip
# The details that job_fields cannot return, as they are read from the table.
_FROM_TABLE = {
    "group": "group_name",
    "ordered": "ordered",
    "expires_at": "case when isfinite(expires_at) then to_json(expires_at at time zone 'UTC') #>> '{}' end",
    "worker_id": "worker_id",
    "cancel_requested": "cancel_requested",
}
_ALL_DETAILS = (*_DETAILS, *_FROM_TABLE)
_TIMES = {column: at for at, column in enumerate(_CORE + _ALL_DETAILS) if column.endswith("_at")}
_JSON_DETAILS = {
    "result": (Any, None),
    "progress": (Any, None),
    "errors": (list[JobError], list),
    "logs": (list[str], list),
    "meta": (dict[str, str], dict),
}
_decode_exactly = msgspec.json.Decoder(float_hook=msgspec.Raw).decode


def select_jobs(name: str, /, **params: object) -> Statement:
    """A statement whose `{job_columns}` are the columns for `job_from_row`.

    It must call job_fields `f`, and have the columns of `_FROM_TABLE` in scope.
    """
    return Statement(_with_columns(name), params)


@cache
def _with_columns(name: str) -> str:
    # A time travels as ISO text, which a borrowed connection can read whatever its DateStyle.
    columns = (
        f"to_json(f.{column} at time zone 'UTC') #>> '{{}}'" if column in _TIMES else f"f.{column}"
        for column in _CORE + _DETAILS
    )
    return load_sql(name).replace("{job_columns}", ", ".join([*columns, *_FROM_TABLE.values()]))


def job_from_row(row: Sequence[Any], payloads: dict[str, Any] | None = None) -> Job[Any]:
    """`payloads` are fields, as JSON text, that were read apart from the row."""
    row = list(row)
    for at in _TIMES.values():
        row[at] = row[at] and datetime.fromisoformat(f"{row[at]}Z")
    core, details = list(row[: len(_CORE)]), dict(zip(_ALL_DETAILS, row[len(_CORE) :], strict=True))
    details.update(payloads or ())
    core[3] = decode(details.pop("data", core[3]))
    return build_job(*core, decode_details(details))  # type: ignore[call-arg]


def exact_job_from_row(row: Sequence[Any]) -> Job[Any]:
    """For writing out as JSON: a fraction in its payload or result keeps every digit."""
    texts = {field: row[(_CORE + _DETAILS).index(field)] for field in ("data", "result")}
    job = job_from_row(row, dict.fromkeys(texts))
    for field, text in texts.items():
        try:
            setattr(job, field, _decode_exactly(text or "null"))
        except (msgspec.MsgspecError, RecursionError):
            setattr(job, field, decode(text))
    return job


def decode_details(details: dict[str, Any]) -> dict[str, Any]:
    """Decodes, in place, those of a job's details that the database sends as JSON text."""
    for field, (kind, empty) in _JSON_DETAILS.items():
        if field in details:
            details[field] = decode(details[field], kind, empty and empty())
    return details


def decode(text: str | None, kind: Any = Any, otherwise: Any = None) -> Any:
    """Only SQL can have written JSON that does not fit: that gives `otherwise`, or else its text."""
    try:
        return otherwise if text is None else msgspec.json.decode(text, type=kind)
    except (msgspec.MsgspecError, RecursionError):
        return text if otherwise is None else otherwise
