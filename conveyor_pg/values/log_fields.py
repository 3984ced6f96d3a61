"""The fields that say which job a log record is about."""

import logging
from typing import Any

from conveyor_pg.values.job import Job, current_job

# The prefix keeps clear of an application's record factory: `extra` raises if a name is taken.
FIELDS = (
    "conveyor_job_id",
    "conveyor_job_name",
    "conveyor_queue",
    "conveyor_attempt",
    "conveyor_group",
    "conveyor_worker_id",
)


def job_fields(job: Job[Any] | None, worker_id: str | None = None) -> dict[str, object]:
    """The `extra` of a record about `job`. A job that is in a handler knows its own worker."""
    if job is None:
        return {}
    if channel := job._channel:
        worker_id = channel.worker_id
    values = job.id, job.name, job.queue_name, job.attempt, job.group, worker_id
    return dict(zip(FIELDS, values, strict=True))


class JobLogFilter(logging.Filter):
    """Puts the current job's fields on your own log records: `handler.addFilter(JobLogFilter())`.

    They are `conveyor_job_id`, `conveyor_job_name`, `conveyor_queue`, `conveyor_attempt`,
    `conveyor_group` and `conveyor_worker_id`. Outside a job each is None, so a format may name them.
    """

    def __init__(self) -> None:
        super().__init__()  # It takes no logger's name, since it lets every record through.

    def filter(self, record: logging.LogRecord) -> bool:
        """Sets the fields that the record does not have already, and lets it through."""
        fields = job_fields(current_job.get())
        for name in FIELDS:
            vars(record).setdefault(name, fields.get(name))
        return True
