"""Waiting until none of a target's jobs is running, and the maintenance window built on that."""

import secrets
import time
from collections.abc import Callable
from typing import Any

from conveyor_pg import _checks
from conveyor_pg._ops import Op, Wait, statement
from conveyor_pg._ops.pauses import get_pauses, pause, resume
from conveyor_pg.errors import ConveyorError, WaitTimeout
from conveyor_pg.values.job import Job, current_job
from conveyor_pg.values.options import Duration
from conveyor_pg.values.pauses import Pause
from conveyor_pg.values.status import RunningJob
from conveyor_pg.values.target import Target

Progress = Callable[[list[RunningJob]], object]
WithEvents = Callable[[Op[Any]], Op[Any]]
_JOB_HOLD = "maintenance-by-job-"


def wait_until_idle(
    target: Target,
    timeout: Duration | None,
    on_progress: Progress | None = None,
    window: Pause | None = None,
) -> Op[None]:
    limit = _checks.optional_seconds("timeout", timeout)
    caller = current_job.get()
    started = time.monotonic()
    interval = 0.005
    while True:
        waited = time.monotonic() - started
        rows = yield statement("pauses/get_running_jobs", **target.params, observed=waited)
        running = [RunningJob(*row) for row in rows]
        if caller is not None:
            waiting = (yield from _jobs_waiting_for(window, caller)) if window else set()
            waiting.add(_name_of(caller))
            running = [job for job in running if f"{job.id}-{job.worker_id}" not in waiting]
        if on_progress is not None:
            on_progress(running)
        if not running:
            return
        if limit is not None and waited >= limit:
            raise WaitTimeout(_still_running(running, limit), tuple(job.id for job in running))
        yield Wait(interval if limit is None else min(interval, limit - waited))
        interval = min(interval * 2, 0.2)


def _still_running(running: list[RunningJob], limit: float) -> str:
    named = ", ".join(
        f"job {job.id} {job.name!r} in {job.queue_name!r} on worker {job.worker_id}"
        for job in running[:10]
    )
    more = f", and {len(running) - 10:,} more" if len(running) > 10 else ""
    return f"after {limit:g} s, {len(running):,} still running: {named}{more}"


def _name_of(caller: Job[Any]) -> str:
    """A job's id is not enough, as the handler may be waiting on another database than its own."""
    return f"{caller.id}-{caller._channel and caller._channel.worker_id}"


def _jobs_waiting_for(window: Pause, caller: Job[Any]) -> Op[set[str]]:
    """The jobs that opened a later window, and are now waiting for the caller to end.

    Two handlers that each waited for the other would deadlock, so the earlier window goes first.
    """
    return {
        other.hold.removeprefix(_JOB_HOLD).rpartition("-")[0]
        for other in (yield from get_pauses(Target.of_job(caller)))
        if other.hold.startswith(_JOB_HOLD)
        and (other.paused_at, other.hold) > (window.paused_at, window.hold)
    }


class MaintenanceWindow:
    """A pause under a hold of its own, and the wait until its jobs have stopped."""

    def __init__(self, target: Target, with_events: WithEvents) -> None:
        self._target = target
        self._with_events = with_events
        caller = current_job.get()
        prefix = "maintenance-" if caller is None else f"{_JOB_HOLD}{_name_of(caller)}-"
        self._hold = prefix + secrets.token_hex(4)

    def open(self, reason: str | None, timeout: Duration | None) -> Op[Pause]:
        _checks.optional_seconds("timeout", timeout)
        try:
            op = pause(self._target, reason, hold=self._hold)
            taken: Pause = yield from self._with_events(op)
            yield from wait_until_idle(self._target, timeout, window=taken)
        except BaseException as error:  # A pause that raised may still have committed.
            yield from self.close(error, resume_on_error=True)
            raise
        return taken

    def close(self, error: BaseException | None, resume_on_error: bool) -> Op[None]:
        if error is not None and not resume_on_error:
            error.add_note(self._how_to_lift("stays paused"))
            return
        try:
            yield from self._with_events(resume(self._target, hold=self._hold))
        except ConveyorError as failure:
            (error or failure).add_note(self._how_to_lift("may still be paused"))
            if error is None:
                raise

    def _how_to_lift(self, state: str) -> str:
        return (
            f"conveyor-pg: {self._target} {state}. "
            f"To resume, run: {self._target.resume_command(self._hold)}"
        )
