"""Keeps track of a worker's own faults, and says how it is."""

import logging
import math
from time import monotonic
from typing import Literal

from conveyor_pg.errors import ConveyorError
from conveyor_pg.values.events import ErrorEvent, Events

logger = logging.getLogger("conveyor_pg.worker")

Health = Literal["ok", "no-database", "stuck", "stopped"]


class HealthMonitor:
    def __init__(self, worker_id: str, lease: float, events: Events) -> None:
        self._worker_id, self._lease, self._events = worker_id, lease, events
        self._loop_ran_at = monotonic()
        self._failing_since: float | None = None
        self._last_logged = ""

    @property
    def health(self) -> Health:
        if monotonic() - self._loop_ran_at > self._lease:
            return "stuck"
        return "ok" if self._failing_since is None else "no-database"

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
        self.report(fault)

    def on_fetch_recovered(self) -> None:
        self._failing_since, self._last_logged = None, ""
        logger.info("worker %s has reached the database again", self._worker_id)

    def report(self, fault: Exception) -> None:
        """Emits a fault that the worker will retry, and logs it unless it repeats the last."""
        if str(fault) != self._last_logged:
            self._last_logged = str(fault)
            unexpected = None if isinstance(fault, ConveyorError) else fault
            logger.warning("worker %s will retry: %s", self._worker_id, fault, exc_info=unexpected)
        self._events._emit(ErrorEvent("error", fault))
