"""Logs each parent that has failed for a child, and tells this worker's listeners of it."""

import asyncio
import logging
from typing import Any

from conveyor_pg._event_loop import call_on
from conveyor_pg._ops import Op
from conveyor_pg._ops.jobs import take_failed_parents
from conveyor_pg.errors import ChildFailed
from conveyor_pg.values.events import Events
from conveyor_pg.values.job import Job
from conveyor_pg.values.log_fields import job_fields

logger = logging.getLogger("conveyor_pg.worker")


class Announcer:
    def __init__(self, queue_name: str, events: Events) -> None:
        self._queue_name, self._events = queue_name, events
        self._loop = asyncio.get_running_loop()

    def __call__(self) -> Op[bool]:
        brief = not self._events._listeners["failed"]
        parents, has_more = yield from take_failed_parents(self._queue_name, brief)
        for job in parents:
            call_on(self._loop, self._announce, job)
        return has_more

    def _announce(self, job: Job[Any]) -> None:
        message = job.errors[-1].message if job.errors else "a child failed"
        logger.error(
            "job %d %r in %r failed: ChildFailed: %r",
            job.id,
            job.name,
            job.queue_name,
            message,
            extra=job_fields(job),
        )
        self._events._emit_job("failed", job, ChildFailed(message))
