"""Runs handlers. Every run that it starts ends in `_finish`, exactly once."""

import asyncio
import inspect
import random
import threading
from collections.abc import Awaitable
from contextvars import Context
from typing import Any

from conveyor_pg._checks import optional_seconds
from conveyor_pg._ops.claim import Claim, Outcome
from conveyor_pg.errors import JobTimeout, PayloadError
from conveyor_pg.values.directives import PauseJobName, Snooze, Unrecoverable
from conveyor_pg.values.job import Job, current_job
from conveyor_pg.worker import _outcomes
from conveyor_pg.worker._handlers import Route, Routes
from conveyor_pg.worker._state import CancelRequested, Interrupted, Run, WorkerState, logger
from conveyor_pg.worker._threads import Threads

_Ending = tuple[Any, BaseException | None]  # a result, or an error

# A job that kills its process stalls every job beside it too. So that only the culprit uses up its
# last stall, a process runs one job at a time of those that are on their last.
_last_chance = threading.Lock()


class Executor:
    def __init__(self, state: WorkerState, routes: Routes) -> None:
        self._state, self._routes = state, routes
        self._loop = asyncio.get_running_loop()
        self._threads = Threads(self._call_in_thread, self._after_thread, state.lender)
        self._suspect: Run | None = None

    def start(self, claims: list[Claim]) -> list[Run]:
        state = self._state
        queue_name = state.lease.queue_name
        runs = []
        for c in claims:
            job: Job[Any] = Job(c.id, queue_name, c.name, None, "active", c.priority, c.attempt,
                                c.max_attempts, c.created_at, c.run_at, c.started_at)  # fmt: skip
            run = job._attempt = Run(state, c, job)
            runs.append(run)
            state.running.add(run)
            if c.parent_id:
                job.parent_id = c.parent_id
            if c.extras:
                for field, value in c.extras.items():
                    setattr(job, field, value)
            if not state.is_accepting or c.data is None:  # paused with the claim in flight
                self._finish(run, _outcomes.given_back(c))
            elif c.stalls and c.stalls >= c.max_stalls - 1:
                self._admit_suspect(run)
            else:
                self._begin(run)
        return runs

    def _admit_suspect(self, run: Run) -> None:
        if _last_chance.acquire(blocking=False):
            self._suspect = run
            # Time for the other suspects of this batch to be given back before it can crash.
            self._loop.call_later(0.25, self._begin, run)
        else:
            self._finish(run, _outcomes.given_back(run.claim, delay=random.uniform(0.3, 1.5)))

    def _begin(self, run: Run) -> None:
        if run.stop_reason is not None:
            return self._conclude(run, None, None)
        job, claim = run.job, run.claim
        route = self._routes.default or self._routes.by_name[claim.name]
        try:
            job.data = route.decode(claim.data or "")
        except Exception as problem:
            error = PayloadError(f"the job's data does not fit its handler: {problem}")
            return self._finish(run, _outcomes.failed(claim, error, is_final=True), error)
        claim.data = None
        self._state.events._emit_job("active", job)
        if claim.timeout:
            run.timer = self._loop.call_later(claim.timeout, self._time_out, run)
        if route.is_async:
            run.task = self._loop.create_task(self._call_async(run, route))
            return None
        try:
            return self._threads.submit((run, route))
        except RuntimeError as error:  # the system has no more threads
            self._state.report(error)
            return self._finish(run, _outcomes.given_back(claim, delay=1))

    async def _call_async(self, run: Run, call: Route | Awaitable[object]) -> None:
        current_job.set(run.job)
        try:
            result = await (call.call(run.job) if isinstance(call, Route) else call)
        except GeneratorExit as error:
            if self._loop.is_running():  # else this is the garbage collector, not the handler
                self._conclude(run, None, error)
        except BaseException as error:
            if self._is_ctrl_c(error):
                raise
            self._conclude(run, None, error)
        else:
            self._conclude(run, result, None)

    def _call_in_thread(self, item: tuple[Run, Route]) -> _Ending:
        run, route = item
        current_job.set(run.job)
        try:
            return route.call(run.job), None
        except BaseException as error:
            if self._is_ctrl_c(error):
                raise
            return None, error

    def _is_ctrl_c(self, error: BaseException) -> bool:
        """A drain runs handlers on its caller's thread, where Ctrl-C is no fault of theirs."""
        is_callers = self._state.lender and threading.current_thread() is threading.main_thread()
        return isinstance(error, KeyboardInterrupt) and bool(is_callers)

    def _after_thread(self, item: tuple[Run, Route], ending: _Ending, context: Context) -> None:
        run = item[0]
        if ending[0] is not None and inspect.isawaitable(ending[0]):
            # A lambda or a decorator's wrapper around an `async def`.
            run.task = self._loop.create_task(self._call_async(run, ending[0]), context=context)
            if run.stop_reason is not None:
                self._loop.call_soon(run.task.cancel)
        else:
            self._conclude(run, *ending)

    def _time_out(self, run: Run) -> None:
        self.stop(run, JobTimeout(f"the job ran past its timeout of {run.claim.timeout:g} s"))

    def stop(self, run: Run, reason: BaseException) -> None:
        """Cancels an `async def` handler. A thread is only told, and keeps its slot."""
        if run.stop_reason is None:
            run.stop_reason = reason
            if run.task is not None:
                # After its first step: a task that is cancelled before it never runs its body.
                self._loop.call_soon(run.task.cancel)

    def abandon(self, run: Run) -> None:
        """Ends a run whose handler has been stopped but has not returned."""
        self._conclude(run, None, None)

    def forgive_cancellations(self) -> None:
        """The event loop cancelled these handlers as it ended, which is no failure of theirs."""
        for run in self._state.finished:
            if isinstance(run.error, asyncio.CancelledError):
                run.outcome, run.error = _outcomes.given_back(run.claim), None

    def _conclude(self, run: Run, result: object, error: BaseException | None) -> None:
        if run.outcome is not None:  # abandoned earlier
            return None
        reason = run.stop_reason
        if reason is not None:
            # Whatever a stopped handler returns, it may have stopped halfway.
            if isinstance(reason, Interrupted):
                return self._finish(run, _outcomes.given_back(run.claim))
            if isinstance(reason, CancelRequested):
                return self._finish(run, _outcomes.cancelled(run.claim))
            reason.__cause__, error = error, reason  # the traceback shows where it was stuck
        if error is not None:
            return self._conclude_raised(run, error)
        try:
            outcome = _outcomes.completed(run.claim, result)
        except Exception as problem:  # the work is done, so running it again would not help
            return self._finish(run, _outcomes.failed(run.claim, problem, is_final=True), problem)
        run.job.result = result
        return self._finish(run, outcome)

    def _conclude_raised(self, run: Run, error: BaseException) -> None:
        if isinstance(error, Snooze):
            return self._finish(run, _outcomes.given_back(run.claim, error.seconds))
        if isinstance(error, PauseJobName):
            self._state.pause_requests.append((run, error))
        if self._state.is_exiting or isinstance(error, PauseJobName):
            return self._finish(run, _outcomes.given_back(run.claim))
        outcome = _outcomes.failed(run.claim, error, is_final=isinstance(error, Unrecoverable))
        route = self._routes.default or self._routes.by_name[run.claim.name]
        if outcome.state == "delayed" and route.retry_delay is not None:
            try:
                outcome.delay = optional_seconds(
                    "retry_delay's result", route.retry_delay(run.job, error)
                )
            except Exception:
                logger.exception(
                    "retry_delay failed for job %d, so its own backoff applies", run.job.id
                )
        return self._finish(run, outcome, error)

    def _finish(self, run: Run, outcome: Outcome, error: BaseException | None = None) -> None:
        run.outcome, run.error, run.task = outcome, error, None
        if run.timer is not None:
            run.timer.cancel()
        if run is self._suspect:
            self._suspect = None
            _last_chance.release()
        state = self._state
        state.running.discard(run)
        state.finished.append(run)
        state.bell.set()

    def close(self) -> None:
        self._threads.close()
