"""Puts back the jobs of workers that have died, and tells this worker's listeners of each."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from conveyor_pg._event_loop import call_on
from conveyor_pg._ops import Op, workers
from conveyor_pg._ops.jobs import PAYLOADS_AT_ONCE, get_jobs_by_id
from conveyor_pg.errors import Stalled
from conveyor_pg.values.events import Events
from conveyor_pg.values.job import Job

logger = logging.getLogger("conveyor_pg.worker")


class Rescuer:
    def __init__(self, queue_name: str, events: Events, connected_for: Callable[[], float]) -> None:
        """`connected_for` gives the seconds for which this process has reached the database."""
        self._queue_name, self._events, self._connected_for = queue_name, events, connected_for
        self._loop = asyncio.get_running_loop()

    def __call__(self) -> Op[bool]:
        ids = yield from workers.rescue_jobs(self._queue_name, self._connected_for())
        if ids:
            logger.warning("rescued %d jobs of a dead worker in %r", len(ids), self._queue_name)
        if self._events._listeners["stalled"] or self._events._listeners["failed"]:
            for start in range(0, len(ids), PAYLOADS_AT_ONCE):
                some = ids[start : start + PAYLOADS_AT_ONCE]
                for job in (yield from get_jobs_by_id(self._queue_name, some)):
                    call_on(self._loop, self._announce, job)
        return len(ids) == workers.MAINTENANCE_BATCH

    def _announce(self, job: Job[Any]) -> None:
        self._events._emit_job("stalled", job)
        if job.state == "failed" and job.errors[-1:] and job.errors[-1].type == "Stalled":
            self._events._emit_job("failed", job, Stalled(job.errors[-1].message))
