"""Whether a worker is paused, by its own process or from outside, and the events that say so."""

import logging
import threading
from collections.abc import Callable

from conveyor_pg.values.events import WorkerEvent
from conveyor_pg.values.pauses import PauseChange

logger = logging.getLogger("conveyor_pg.worker")


class PauseState:
    """It emits `paused` when the first of the two pauses begins, and `resumed` when the last ends."""

    def __init__(self, emit: Callable[[WorkerEvent], None]) -> None:
        self.is_local = False
        self.is_from_outside = False
        self._worker_id: str | None = None
        self._emit = emit
        self._lock = threading.RLock()  # A listener or a signal handler may pause or resume.

    def on_start(self, worker_id: str) -> None:
        """A pause from outside names an id, so none carries over from the worker's last run."""
        self._worker_id, self.is_from_outside = worker_id, False

    def set_local(self, is_paused: bool) -> None:
        with self._lock:
            has_changed, self.is_local = is_paused != self.is_local, is_paused
            if has_changed and not self.is_from_outside:
                self._emit(WorkerEvent("paused" if is_paused else "resumed", self._worker_id))

    def on_change(self, change: PauseChange) -> None:
        logger.info("worker %s was %s by %r", change.worker_id, change.action, change.actor)
        is_paused = change.action == "paused"
        with self._lock:
            has_changed, self.is_from_outside = is_paused != self.is_from_outside, is_paused
            if has_changed and not self.is_local:
                self._emit(
                    WorkerEvent(
                        "paused" if is_paused else "resumed",
                        change.worker_id,
                        change.actor,
                        change.reason,
                    )
                )
