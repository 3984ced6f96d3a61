"""Puts back the jobs of workers that have died, and tells this worker's listeners of each.

A rescue reads every active job of the queue. So it runs when a worker has gone, and otherwise rarely.
"""

import asyncio
import logging
from collections.abc import Callable
from time import monotonic
from typing import Any

from conveyor_pg._event_loop import call_on
from conveyor_pg._ops import Op, workers
from conveyor_pg._ops.jobs import PAYLOADS_AT_ONCE, get_jobs_by_id
from conveyor_pg.errors import Stalled
from conveyor_pg.values.events import Events
from conveyor_pg.values.job import Job

logger = logging.getLogger("conveyor_pg.worker")

_SWEEP_INTERVAL = 60.0
# Until the database has been in reach for this long, a rescue may spare the dead.
_SURE_AFTER = 30.0
_LOOKS_PER_DEATH = 3  # A job whose row is locked is passed over.


class Rescuer:
    def __init__(self, queue_name: str, events: Events, connected_for: Callable[[], float]) -> None:
        """`connected_for` gives the seconds for which this process has reached the database."""
        self._queue_name, self._events, self._connected_for = queue_name, events, connected_for
        self._loop = asyncio.get_running_loop()
        self._alive: set[str] = set()
        self._last_lapse: float | None = None  # It shows a worker that we never saw alive.
        self._looks_owed, self._sweep_at = 0, 0.0

    def __call__(self) -> Op[bool]:
        connected_for = self._connected_for()
        alive, last_lapse = yield from workers.get_live_workers(self._queue_name)
        if self._alive - alive or last_lapse != self._last_lapse or connected_for < _SURE_AFTER:
            self._looks_owed = _LOOKS_PER_DEATH
        self._alive, self._last_lapse = alive, last_lapse
        if not self._looks_owed and monotonic() < self._sweep_at:
            return False
        ids = yield from workers.rescue_jobs(self._queue_name, connected_for)
        self._looks_owed = _LOOKS_PER_DEATH if ids else max(0, self._looks_owed - 1)
        self._sweep_at = monotonic() + _SWEEP_INTERVAL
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
