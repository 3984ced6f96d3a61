"""What the parts of one running worker share. Only the worker's event loop changes it."""

import asyncio
import logging
from collections import deque
from typing import Any

from conveyor_pg._db.waiting import Wakeup
from conveyor_pg._event_loop import call_on
from conveyor_pg._ops.claim import Claim, Lease, Outcome
from conveyor_pg.errors import ConveyorError, JobTimeout
from conveyor_pg.values.directives import PauseJobName
from conveyor_pg.values.events import ErrorEvent, Events
from conveyor_pg.values.job import Job, StopReason
from conveyor_pg.worker._threads import Lender

logger = logging.getLogger("conveyor_pg.worker")


class Run:
    """One claim of one job, from the claim until its outcome is on record."""

    __slots__ = (
        "_state", "claim", "error", "is_lost", "is_settled", "job", "outcome", "stop_reason", "task", "timer"
    )  # fmt: skip

    def __init__(self, state: "WorkerState", claim: Claim, job: Job[Any]) -> None:
        self._state, self.claim, self.job = state, claim, job
        self.is_settled = False
        self.outcome: Outcome | None = None
        self.error: BaseException | None = None
        self.stop_reason: BaseException | None = None
        self.is_lost = False  # the database no longer counts this claim
        self.task: asyncio.Task[None] | None = None
        self.timer: asyncio.TimerHandle | None = None

    @property
    def why_stop(self) -> StopReason | None:
        return _STOP_REASONS[type(self.stop_reason)] if self.stop_reason else None

    def note(self, progress: bytes | None = None, line: str | None = None) -> None:
        """From any thread."""
        state = self._state
        state.notes.append((self, progress, line))
        if not state.has_new_notes:
            state.has_new_notes = True
            state.ring_from_any_thread()


class Interrupted(Exception):
    """The reason to stop a run through no fault of its own. Its attempt is not spent."""


class CancelRequested(Exception):
    """The reason to stop a run whose job someone has cancelled."""


_STOP_REASONS: dict[type, StopReason] = {
    JobTimeout: "timeout",
    CancelRequested: "cancel",
    Interrupted: "release",
}


class WorkerState:
    def __init__(self, lease: Lease, events: Events, poll_interval: float) -> None:
        self.lease, self.events, self.poll_interval = lease, events, poll_interval
        self.running: set[Run] = set()  # each takes a slot
        self.finished: list[Run] = []  # for the fetcher to record
        self.bell = Wakeup()  # wakes the fetcher
        self.loop: asyncio.AbstractEventLoop | None = None
        self.notes: deque[tuple[Run, bytes | None, str | None]] = deque()  # progress, or a log line
        self.has_new_notes = False
        self.pause_requests: list[tuple[Run, PauseJobName]] = []
        self.is_closing = False
        self.is_exiting = False  # the interpreter is, so a handler's failure is not its own
        self.is_draining = False  # it closes by itself once nothing is due
        self.cut_off_at: float | None = None  # since when calls to the database have been failing
        self.gave_up: Exception | None = None  # why a drain ended early
        self.lender: Lender | None = None
        self._last_fault = ""

    @property
    def is_accepting(self) -> bool:
        return not (self.is_closing or self.lease.paused_locally)

    @property
    def tick(self) -> float:
        """The period of the heartbeat and of all upkeep."""
        return min(self.lease.lease / 6, 5)

    def ring_from_any_thread(self) -> None:
        if self.loop is not None:
            call_on(self.loop, self.bell.set)

    def report(self, fault: Exception) -> None:
        """A fault of the worker's own, which it will retry. A repeat is not logged again."""
        if str(fault) != self._last_fault:
            self._last_fault = str(fault)
            unexpected = None if isinstance(fault, ConveyorError) else fault
            logger.warning("worker %s will retry: %s", self.lease.id, fault, exc_info=unexpected)
        self.events._emit(ErrorEvent("error", fault))

    def report_recovery(self) -> None:
        self._last_fault = ""
        logger.info("worker %s has reached the database again", self.lease.id)
