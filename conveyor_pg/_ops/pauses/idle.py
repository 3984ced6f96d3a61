"""Waiting until none of a target's jobs is running, and the maintenance window built on that."""

import secrets
import time
from collections.abc import Callable
from typing import Any

from conveyor_pg import _checks
from conveyor_pg._ops import Op, Wait, statement
from conveyor_pg._ops.pauses import get_pauses, pause, resume, target
from conveyor_pg.errors import ConveyorError, WaitTimeout
from conveyor_pg.values.job import Job, current_job
from conveyor_pg.values.options import Duration
from conveyor_pg.values.pauses import Pause, describe_target, resume_command
from conveyor_pg.values.status import RunningJob

Progress = Callable[[list[RunningJob]], object]
Announcing = Callable[[Op[Any]], Op[Any]]
_JOB_HOLD = "maintenance-by-job-"


def wait_until_idle(
    queue_name: str,
    job_name: str | None,
    timeout: Duration | None,
    on_progress: Progress | None = None,
    window: Pause | None = None,
) -> Op[None]:
    queue, name = _checks.target("queue_name", queue_name), _checks.target("job_name", job_name)
    limit = _checks.optional_seconds("timeout", timeout)
    caller = current_job.get()
    started = time.monotonic()
    interval = 0.005
    while True:
        waited = time.monotonic() - started
        rows = yield statement("pauses/get_running_jobs", queue=queue, name=name, observed=waited)
        running = [RunningJob(*row) for row in rows]
        if caller is not None:
            parked = (yield from _parked_behind(window, caller)) if window else set()
            running = [job for job in running if job.id != caller.id and str(job.id) not in parked]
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


def _parked_behind(window: Pause, caller: Job[Any]) -> Op[set[str]]:
    """The jobs that opened a later window and are waiting for this one. The earliest goes first."""
    return {
        other.hold.removeprefix(_JOB_HOLD).partition("-")[0]
        for other in (yield from get_pauses(caller.queue_name, caller.name))
        if other.hold.startswith(_JOB_HOLD)
        and (other.paused_at, other.hold) > (window.paused_at, window.hold)
    }


class Window:
    """A pause under a hold of its own, and the wait until its jobs have stopped."""

    def __init__(self, queue_name: str, job_name: str | None, announcing: Announcing) -> None:
        self._queue_name, self._job_name = target(queue_name, job_name).values()
        self._announcing = announcing
        caller = current_job.get()
        prefix = "maintenance-" if caller is None else f"{_JOB_HOLD}{caller.id}-"
        self._hold = prefix + secrets.token_hex(4)

    def open(self, reason: str | None, timeout: Duration | None) -> Op[Pause]:
        _checks.optional_seconds("timeout", timeout)
        try:
            op = pause(self._queue_name, self._job_name, reason, hold=self._hold)
            taken: Pause = yield from self._announcing(op)
            yield from wait_until_idle(self._queue_name, self._job_name, timeout, window=taken)
        except BaseException as error:  # even a pause that failed may have committed
            yield from self.close(error, resume_on_error=True)
            raise
        return taken

    def close(self, error: BaseException | None, resume_on_error: bool) -> Op[None]:
        if error is not None and not resume_on_error:
            error.add_note(self._how_to_lift("stays paused"))
            return
        try:
            yield from self._announcing(resume(self._queue_name, self._job_name, hold=self._hold))
        except ConveyorError as failure:
            (error or failure).add_note(self._how_to_lift("may still be paused"))
            if error is None:
                raise

    def _how_to_lift(self, state: str) -> str:
        queue, name = (None if n == _checks.ALL else n for n in (self._queue_name, self._job_name))
        return (
            f"conveyor-pg: {describe_target(queue, name)} {state}. "
            f"To resume, run: {resume_command(queue, name, self._hold)}"
        )
