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


class RunningOnShard(RunningJob, frozen=True, kw_only=True):
    shard: str


def wait_until_idle(
    target: Target,
    timeout: Duration | None,
    on_progress: Progress | None = None,
    window: Pause | None = None,
) -> Op[None]:
    def look(waited: float) -> Op[list[RunningJob]]:
        running = yield from get_running(target, waited)
        return without((yield from not_waited_for(window)), running)

    yield from wait_until_none(look, _checks.optional_seconds("timeout", timeout), on_progress)


def get_running(target: Target, observed: float) -> Op[list[RunningJob]]:
    rows = yield statement("pauses/get_running_jobs", **target.params, observed=observed)
    return [RunningJob(*row) for row in rows]


def not_waited_for(window: Pause | None) -> Op[set[str]]:
    """A handler waits neither for itself nor for those that are waiting for it."""
    if (caller := current_job.get()) is None:
        return set()
    waiting = (yield from _jobs_waiting_for(window, caller)) if window else set()
    return waiting | {_name_of(caller)}


def without(names: set[str], running: list[RunningJob]) -> list[RunningJob]:
    return [job for job in running if f"{job.id}-{job.worker_id}" not in names]


def wait_until_none(
    look: Callable[[float], Op[list[RunningJob]]],
    limit: float | None,
    on_progress: Progress | None,
    started: float | None = None,
) -> Op[None]:
    """Calls `look` with the seconds since `started` until it finds no job."""
    started = time.monotonic() if started is None else started
    interval = 0.005
    while True:
        waited = time.monotonic() - started
        running = yield from look(waited)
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
        + (f" of {job.shard}" if isinstance(job, RunningOnShard) else "")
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


def new_hold() -> str:
    """A hold for one window. It names the job that opens it, if one does."""
    caller = current_job.get()
    prefix = "maintenance-" if caller is None else f"{_JOB_HOLD}{_name_of(caller)}-"
    return prefix + secrets.token_hex(4)


class MaintenanceWindow:
    """A pause under a hold of its own, and the wait until its jobs have stopped."""

    def __init__(self, target: Target, with_events: WithEvents) -> None:
        self._target = target
        self._with_events = with_events
        self._hold = new_hold()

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
