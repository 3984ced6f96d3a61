"""Keeps track of a worker's own faults, and says how it is."""

import logging
import math
from time import monotonic
from typing import Any, Literal

from conveyor_pg.errors import ConveyorError, DatabaseError, DatabaseUnavailable
from conveyor_pg.values.events import ErrorEvent, Events
from conveyor_pg.values.job import Job
from conveyor_pg.values.log_fields import job_fields
from conveyor_pg.worker.settings import Settings
from conveyor_pg.worker.slots import Slots

logger = logging.getLogger("conveyor_pg.worker")

Health = Literal["ok", "no-database", "refused", "stuck", "stopped"]


_LEASES_TO_HANG = 10


class HealthMonitor:
    def __init__(self, worker_id: str, settings: Settings, slots: Slots, events: Events) -> None:
        self._worker_id, self._events, self._slots = worker_id, events, slots
        self._settings, self._lease = settings, settings.lease
        self._loop_ran_at = monotonic()
        self._failing_since: float | None = None
        self._fetch_fault: Exception | None = None
        self._chore_faults: dict[str, Exception] = {}  # by queue
        self._last_logged = ""

    def health(self, heartbeat_fault: Exception | None) -> Health:
        if monotonic() - self._loop_ran_at > self._lease or self.has_hung_handlers:
            return "stuck"
        if self._slots.fault is not None:
            return "stuck"
        chore_faults = list(self._chore_faults.values())
        fault = self._fetch_fault or heartbeat_fault or next(iter(chore_faults), None)
        if fault is None:
            return "ok"
        return "no-database" if isinstance(fault, DatabaseUnavailable) else "refused"

    @property
    def has_hung_handlers(self) -> bool:
        """Whether handlers that ignore their timeouts fill every slot, or one has for very long."""
        is_full = self.count_hung_calls() == self._settings.concurrency
        return is_full or self._slots.count_overdue(monotonic() - _LEASES_TO_HANG * self._lease) > 0

    def count_hung_calls(self) -> int:
        return self._slots.count_overdue(monotonic() - self._settings.heartbeat_interval)

    @property
    def has_failed_for_a_lease(self) -> bool:
        return self._failing_since is not None and monotonic() - self._failing_since > self._lease

    def on_loop_turn(self) -> None:
        self._loop_ran_at = monotonic()

    def on_shutdown(self) -> None:
        """Every step of a shutdown has a time limit, so it cannot be stuck."""
        self._loop_ran_at = math.inf

    def on_fetch_failed(self, fault: Exception) -> None:
        self._failing_since = self._failing_since or monotonic()
        self._fetch_fault = fault
        self.report(fault)

    def on_fetch_recovered(self) -> None:
        self._failing_since = self._fetch_fault = None
        self._chore_faults.clear()
        self._last_logged = ""
        logger.info("worker %s has reached the database again", self._worker_id)

    def on_chores_done(self, queue_name: str, fault: Exception | None) -> None:
        if isinstance(fault, DatabaseError):
            self._chore_faults[queue_name] = fault
        else:
            self._chore_faults.pop(queue_name, None)
        if fault is not None:
            self.report(fault)

    def report_overdue(self, job: Job[Any], fault: Exception) -> None:
        logger.warning("worker %s: %s", self._worker_id, fault, extra=job_fields(job))
        self._events._emit(ErrorEvent("error", fault, job))

    def report(self, fault: Exception) -> None:
        """Emits a fault that the worker will retry, and logs it unless it repeats the last."""
        if str(fault) != self._last_logged:
            self._last_logged = str(fault)
            unexpected = None if isinstance(fault, ConveyorError) else fault
            logger.warning("worker %s will retry: %s", self._worker_id, fault, exc_info=unexpected)
        self._events._emit(ErrorEvent("error", fault))
