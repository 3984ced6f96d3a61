"""The claims that a worker holds, kept in step with the database's view of them."""

import asyncio
import logging
from collections.abc import Callable

from conveyor_pg._ops.claim import Outcome
from conveyor_pg.worker._state import CancelRequested, Interrupted, Run, WorkerState, logger

_BATCH_BYTES = 8 * 1024 * 1024
_ERROR_BYTES = 8 * 1024
_LOCKED_RETRY = 0.1


class Ledger:
    def __init__(self, state: WorkerState, stop: Callable[[Run, BaseException], None]) -> None:
        self._state, self._stop = state, stop
        self._owned: set[Run] = set()
        self._sending: list[Run] = []  # sent again as they are if the call fails
        self._orphans: list[Outcome] = []

    @property
    def is_empty(self) -> bool:
        return not (self._owned or self._orphans)

    def add(self, runs: list[Run]) -> None:
        self._owned.update(runs)

    def free_slots(self) -> int:
        state = self._state
        return max(0, state.lease.concurrency - len(state.running) - len(state.finished))

    def outcomes_to_send(self) -> list[Outcome]:
        finished = self._state.finished
        if not self._sending:
            size = 0
            for run in finished:
                assert run.outcome is not None
                self._sending.append(run)
                size += len(run.outcome.result or b"") if run.error is None else _ERROR_BYTES
                if size > _BATCH_BYTES:
                    break
            del finished[: len(self._sending)]
        if finished:
            self._state.bell.set()
        return [run.outcome for run in self._sending if run.outcome] + self._orphans

    def settle(self, unrecorded: list[tuple[int, int, bool]]) -> None:
        """The call committed. It recorded everything that was sent, except `unrecorded`."""
        sent, self._sending, self._orphans = self._sending, [], []
        still_ours = {(job_id, claim): is_ours for job_id, claim, is_ours in unrecorded}
        events = self._state.events
        for run in sent:
            is_ours = still_ours.get((run.claim.id, run.claim.claim)) if still_ours else None
            if is_ours:  # someone has its row locked
                asyncio.get_running_loop().call_later(_LOCKED_RETRY, self._send_again, run)
                continue
            self._owned.discard(run)
            run.is_settled = True
            job = run.job
            if run.stop_reason is None:  # else its handler may be running still
                job._attempt = None  # spares the cycle collector
            assert run.outcome is not None
            if is_ours is False:
                self._lose(run)
            elif run.error is not None:
                job.state = run.outcome.state
                _log_failure(run)
                events._emit_job("failed", job, run.error)
            elif run.outcome.state == "completed":
                job.state = "completed"
                events._emit_job("completed", job)

    def _send_again(self, run: Run) -> None:
        self._state.finished.append(run)
        self._state.bell.set()

    def reconcile(self, on_record: dict[tuple[int, int], bool]) -> None:
        """`on_record` is each (id, claim) in this worker's name, and whether it is cancelled."""
        known = {(run.claim.id, run.claim.claim): run for run in self._owned}
        # Claimed by a call whose reply never came: they have not run, so they go back unspent.
        self._orphans = [
            Outcome(job_id, claim, "waiting") for job_id, claim in on_record.keys() - known
        ]
        for key, run in known.items():
            if run.outcome is not None:
                continue
            if key not in on_record:
                self._lose(run)
                self._stop(run, Interrupted())
            elif on_record[key]:
                self._stop(run, CancelRequested())

    def _lose(self, run: Run) -> None:
        if not run.is_lost:
            run.is_lost = True
            logger.warning(
                "worker %s no longer owns job %d %r, so nothing from this run counts: it was cut "
                "off for longer than its lease, or someone changed the job",
                self._state.lease.id,
                run.job.id,
                run.job.name,
            )
            self._state.events._emit_job("stalled", run.job)


def _log_failure(run: Run) -> None:
    job, is_final = run.job, run.job.state == "failed"
    assert run.outcome is not None and run.outcome.error is not None
    logger.log(
        logging.ERROR if is_final else logging.WARNING,
        "job %d %r in %r failed on attempt %d of %d, %s: %s: %r",
        job.id,
        job.name,
        job.queue_name,
        job.attempt,
        job.max_attempts,
        "for good" if is_final else "and will retry",
        run.outcome.error["type"],
        run.outcome.error["message"],
        exc_info=run.error if is_final else None,
    )
