"""The record of a job's attempts."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated

import msgspec

_ERRORS_KEPT = 50  # The SQL function with_error keeps this many.


class JobError(msgspec.Struct, frozen=True):
    """Why one attempt failed."""

    type: str
    message: str
    at: Annotated[datetime, msgspec.Meta(tz=True)]
    """When the failure was recorded. For a stall, that is when the job was rescued."""
    attempt: int | None = None
    traceback: str | None = None
    started_at: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    """When the attempt began. Like `worker_id`, it is None if no attempt failed, as at an expiry."""
    worker_id: str | None = None
    logs_end: int | None = None
    """How many of the job's `logs` had been written by then."""


class JobAttempt(msgspec.Struct, frozen=True):
    """One attempt at a job. Runs that were given back, as by a snooze, are part of the next."""

    number: int | None
    """It starts again from 1 after a `retry`. None for an error of no attempt, such as `Expired`."""
    started_at: datetime | None
    finished_at: datetime | None
    worker_id: str | None
    error: JobError | None
    logs: Sequence[str]


def list_attempts(
    errors: Sequence[JobError], logs: Sequence[str], latest: JobAttempt | None
) -> list[JobAttempt]:
    """One attempt for each error, and `latest`, the job's last run, unless an error ended that run.

    Each error's `logs_end` divides the log among them. Where that is missing, or earlier errors have
    been dropped, the lines in doubt go to no attempt.
    """
    attempts: list[JobAttempt] = []
    start = None if len(errors) >= _ERRORS_KEPT else 0
    for error in errors:
        lines = [] if start is None or error.logs_end is None else logs[start : error.logs_end]
        attempts.append(
            JobAttempt(error.attempt, error.started_at, error.at, error.worker_id, error, lines)
        )
        if error.attempt is not None:
            start = error.logs_end
    if latest is not None and (began := latest.started_at) is not None:
        later = [error for error in errors if error.at > began]
        if all(error.attempt is None for error in later):
            latest = msgspec.structs.replace(latest, logs=[] if start is None else logs[start:])
            attempts.insert(len(attempts) - len(later), latest)
    return attempts
