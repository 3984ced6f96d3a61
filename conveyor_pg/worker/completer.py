"""Holds each outcome until the database has recorded it, and only then tells the listeners."""

import asyncio
import logging
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import chain
from typing import Any

from conveyor_pg._ops import Op
from conveyor_pg._ops.claim import Outcome, pause_from_handlers
from conveyor_pg.values.attempts import JobError
from conveyor_pg.values.directives import HandlerPause, PauseGroup
from conveyor_pg.values.events import Events
from conveyor_pg.values.log_fields import job_fields
from conveyor_pg.worker.attempt import Attempt
from conveyor_pg.worker.outcomes import given_back

logger = logging.getLogger("conveyor_pg.worker")

_BATCH_BYTES = 8 * 1024 * 1024
_ERROR_BYTES = 8 * 1024
# Most locks are another claim's, which is about to commit. One that lasts is a console's.
_FIRST_LOCKED_RETRY, _LOCKED_RETRY = 0.005, 0.1
_PAUSES_AT_ONCE = 200  # Each takes an advisory lock.


class Completer:
    def __init__(self, worker_id: str, events: Events, wake_fetcher: Callable[[], None]) -> None:
        self._worker_id, self._events, self._wake_fetcher = worker_id, events, wake_fetcher
        self.unsent: list[Attempt] = []
        self._in_flight: list[list[Attempt]] = []  # a batch for each call, oldest first
        self._locked: set[Attempt] = set()  # Someone else had the job's row locked.
        self._orphans: list[Outcome] = []
        self._pause_requests: list[tuple[Attempt, HandlerPause]] = []

    @property
    def is_empty(self) -> bool:
        return not (self.unsent or self._in_flight or self._locked or self._orphans)

    @property
    def has_pause_requests(self) -> bool:
        return bool(self._pause_requests)

    def pending(self) -> list[Attempt]:
        return [*self.unsent, *chain(*self._in_flight), *self._locked]

    def add(self, attempt: Attempt, outcome: Outcome, error: BaseException | None) -> None:
        attempt.outcome = outcome
        if error is not None:
            if outcome.error is not None:
                attempt.error = error
            elif isinstance(error, HandlerPause):
                self._pause_requests.append((attempt, error))
        if not self.unsent:  # Otherwise it has been woken already.
            self._wake_fetcher()
        self.unsent.append(attempt)

    def give_back_orphans(self, claims: set[tuple[int, int]]) -> None:
        """These were claimed by a call whose reply never came. They have not run."""
        self._orphans = [Outcome(job_id, claim, "waiting") for job_id, claim in claims]

    def forgive_cancellations(self) -> None:
        """The event loop cancelled these handlers as it ended, which is no failure of theirs."""
        for attempt in self.unsent:
            if isinstance(attempt.error, asyncio.CancelledError):
                attempt.outcome, attempt.error = given_back(attempt.claim), None

    def write_pauses(self) -> Op[None]:
        """Makes the pauses that handlers raised, while their claims still prove the right to."""
        while requests := sorted(self._pause_requests, key=lambda request: request[1].seconds):
            longest = {
                _target(attempt, pause): (attempt.claim, pause) for attempt, pause in requests
            }
            too_short: set[int] = set()
            # A name's pause stops every queue's claims while it commits, so groups commit apart.
            for kind in ("name", "group"):
                chosen = [request for target, request in longest.items() if target[0] == kind]
                for start in range(0, len(chosen), _PAUSES_AT_ONCE):
                    batch = chosen[start : start + _PAUSES_AT_ONCE]
                    too_short |= yield from pause_from_handlers(self._worker_id, batch)
            for attempt, pause in requests:
                if longest[_target(attempt, pause)][0].id in too_short:
                    # The job itself waits as long as it asked.
                    attempt.outcome = given_back(attempt.claim, pause.seconds)
            del self._pause_requests[: len(requests)]

    def next_batch(self, most: int) -> list[Outcome]:
        """Each batch must be acknowledged or taken back, in the order that they were made."""
        batch, size = [], 0
        for attempt in self.unsent[:most]:
            assert attempt.outcome is not None
            batch.append(attempt)
            size += len(attempt.outcome.result or b"") if attempt.error is None else _ERROR_BYTES
            if size > _BATCH_BYTES:
                break
        del self.unsent[: len(batch)]
        self._in_flight.append(batch)
        if self.unsent:
            self._wake_fetcher()
        return [attempt.outcome for attempt in batch if attempt.outcome] + self._orphans

    def take_back(self, still_in_flight: int) -> None:
        """Every batch has failed but this many of the newest, and will be sent again."""
        failed = len(self._in_flight) - still_in_flight
        self.unsent[:0] = chain(*self._in_flight[:failed])
        del self._in_flight[:failed]

    def queues_of_batch(self) -> set[str]:
        return {attempt.job.queue_name for attempt in self._in_flight[-1]}

    def acknowledge(self, unrecorded: list[tuple[int, int, bool]]) -> None:
        """The oldest batch has committed, and all of it is on record except `unrecorded`."""
        batch, self._orphans = self._in_flight.pop(0), []
        if not batch:
            return
        is_still_ours = {(job_id, claim): is_ours for job_id, claim, is_ours in unrecorded}
        now = datetime.now(UTC)  # The reply does not say when, and asking would cost a round trip.
        is_heard = self._events._listeners["completed"]
        for attempt in batch:
            claim, job, outcome = attempt.claim, attempt.job, attempt.outcome
            if is_still_ours and is_still_ours.get((claim.id, claim.claim)):
                self._locked.add(attempt)
                delay = _LOCKED_RETRY if attempt.was_locked else _FIRST_LOCKED_RETRY
                attempt.was_locked = True
                asyncio.get_running_loop().call_later(delay, self._send_again, attempt)
                continue
            attempt.is_settled = True
            if attempt.stop_reason is None:  # A stopped handler may be running still.
                job._channel = None  # This breaks a cycle, which spares the garbage collector.
            assert outcome is not None
            if is_still_ours and (claim.id, claim.claim) in is_still_ours:
                self.mark_lost(attempt)
            elif attempt.error is not None:
                job.state = outcome.state
                ran: dict[str, Any] = {"started_at": job.started_at, "worker_id": self._worker_id}
                job.errors = [*job.errors[-49:], JobError(at=now, **ran, **outcome.error or {})]
                job.finished_at = now if job.state == "failed" else None
                self._events._emit_job("failed", job, attempt.error)
                _log_failure(attempt)  # By now, a listener may have marked the error as reported.
            elif outcome.state == "completed":
                job.state, job.finished_at = "completed", now
                if is_heard:
                    self._events._emit_job("completed", job)

    def mark_lost(self, attempt: Attempt) -> None:
        if not attempt.is_lost:
            attempt.is_lost = True
            logger.warning(
                "worker %s no longer owns job %d %r, so nothing from this run counts: it was cut "
                "off for longer than its lease, or someone changed the job",
                self._worker_id,
                attempt.job.id,
                attempt.job.name,
                extra=job_fields(attempt.job, attempt.worker_id),
            )
            self._events._emit_job("stalled", attempt.job)

    def _send_again(self, attempt: Attempt) -> None:
        self._locked.remove(attempt)
        self.unsent.append(attempt)
        self._wake_fetcher()


def _target(attempt: Attempt, pause: HandlerPause) -> tuple[str, str, str | None]:
    job = attempt.job
    if isinstance(pause, PauseGroup):
        return "group", job.queue_name, job.group
    return "name", job.queue_name, attempt.claim.name


def _log_failure(attempt: Attempt) -> None:
    job, is_final = attempt.job, attempt.job.state == "failed"
    assert attempt.outcome is not None and attempt.outcome.error is not None
    logger.log(
        logging.ERROR if is_final else logging.WARNING,
        "job %d %r in %r failed on attempt %d of %d, %s: %s: %r",
        job.id,
        job.name,
        job.queue_name,
        job.attempt,
        job.max_attempts,
        "for good" if is_final else "and will retry",
        attempt.outcome.error["type"],
        attempt.outcome.error["message"],
        exc_info=attempt.error if is_final else None,
        extra=job_fields(job, attempt.worker_id),
    )
