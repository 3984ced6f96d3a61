"""Turns claims into calls of their handlers, and stops calls that must end early.

Every attempt that it starts goes to the completer exactly once.
"""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Any

import msgspec

from conveyor_pg._ops.claim import Claim, Outcome, job_from_claim
from conveyor_pg.errors import JobTimeout, PayloadError
from conveyor_pg.values.events import Events
from conveyor_pg.values.job import StopReason
from conveyor_pg.worker import batches, last_stall, outcomes
from conveyor_pg.worker.attempt import AskForSteps, Attempt, Report
from conveyor_pg.worker.completer import Completer
from conveyor_pg.worker.executors import Call, Executor
from conveyor_pg.worker.executors.event_loop import EventLoopExecutor
from conveyor_pg.worker.executors.inline import InlineExecutor
from conveyor_pg.worker.executors.process.plan import Plan
from conveyor_pg.worker.executors.process.pool import NoChildReady, ProcessExecutor
from conveyor_pg.worker.executors.thread import ThreadExecutor
from conveyor_pg.worker.handlers import HandlerTable
from conveyor_pg.worker.health import HealthMonitor
from conveyor_pg.worker.loader import Loader
from conveyor_pg.worker.own_loop import OwnLoop
from conveyor_pg.worker.slots import Slots

# A handler that is past its timeout is reported after this long, which is time enough to stop.
_TIME_TO_STOP = 0.25
_TIME_TO_DIE = 10  # The same, for a process that has been killed but is held up in the kernel.


class Runner:
    def __init__(
        self,
        worker_id: str,
        handlers: dict[str, HandlerTable],
        slots: Slots,
        loader: Loader,
        completer: Completer,
        report: Report,
        ask: AskForSteps,
        events: Events,
        monitor: HealthMonitor,
        inline_loop: OwnLoop | None,
    ) -> None:
        """With `inline_loop`, handlers run in the thread that runs that loop."""
        self._handlers, self._slots, self._completer = handlers, slots, completer
        self._report, self._events, self._monitor = report, events, monitor
        self._worker_id, self._loader, self._ask = worker_id, loader, ask
        self._loop = asyncio.get_running_loop()
        self._on_last_stall: Call | None = None
        self.is_interpreter_exiting = False
        self.has_batches = any(table.batches for table in handlers.values())

        on_loop = EventLoopExecutor(
            self._on_return, self._mark_told, is_inline=inline_loop is not None
        )
        blocking = (
            ThreadExecutor(self._on_return, on_loop)
            if inline_loop is None
            else InlineExecutor(self._on_return, on_loop, inline_loop)
        )
        self._for_async_def: Executor = on_loop
        self._for_def: Executor = blocking
        self._processes: ProcessExecutor | None = None
        self._time_to_stop = _TIME_TO_STOP

    async def start_processes(
        self, plan: Plan, size: int, wake_fetcher: Callable[[], None]
    ) -> None:
        """Handlers will run in child processes. Returns once the first is ready."""

        def on_room(unready: int, fault: Exception | None) -> None:
            if unready < self._slots.unready or fault is not None:
                wake_fetcher()
            self._slots.unready, self._slots.fault = unready, fault

        self._for_async_def = self._for_def = self._processes = ProcessExecutor(
            plan,
            size,
            self._worker_id,
            on_decided=self._on_decided,
            on_crash=self._on_return,
            on_room=on_room,
            on_fault=self._monitor.report,
        )
        self._time_to_stop = plan.options.kill_after + _TIME_TO_DIE
        await self._processes.open(lambda: self._slots.is_closing)

    def start(self, queue_name: str, claims: list[Claim]) -> int:
        """Returns how many of the jobs needed no slot of their own, as they joined a batch."""
        slots, handlers = self._slots, self._handlers[queue_name]
        gathered = batches.OpenBatches()
        for claim in claims:
            job = job_from_claim(handlers.queue_name, claim)
            job.worker_id = self._worker_id
            attempt = job._channel = Attempt(claim, job, self._worker_id, self._report, self._ask)
            handler = handlers.default or handlers.by_name[claim.name]
            is_on_last_stall = claim.stalls and claim.stalls >= claim.max_stalls - 1
            if handler.batch and slots.is_accepting and not is_on_last_stall:
                is_last_retry = claim.attempt >= max(2, claim.max_attempts)
                gathered.add(handler, 1 if is_last_retry else handler.batch.size, attempt)
                continue
            slots.calls[call := Call(handler, [attempt])] = None
            if slots.is_paused or slots.is_closing:
                self._give_back(call)  # The worker was paused meanwhile.
            elif is_on_last_stall:
                self._begin_on_last_stall(call)
            else:
                self._begin(call)
        joined = 0
        for call in gathered.calls:
            slots.calls[call] = None
            joined += len(call.attempts) - 1
            self._begin(call)
        return joined

    def stop(self, call: Call, reason: StopReason, only: Attempt | None = None) -> None:
        """Asks a handler to stop. It keeps its slot until it does, and the first reason stands.

        A batch is not interrupted while any of its jobs is still wanted.
        """
        if call.is_interrupted:
            return
        for attempt in call.attempts if only is None else [only]:
            attempt.stop_reason = attempt.stop_reason or reason
        if all(attempt.stop_reason for attempt in call.attempts):
            self._executor_of(call).interrupt(call)
        elif self._processes is not None:
            self._processes.pass_on_reasons(call)

    async def release_all(self, cleanup_seconds: float) -> None:
        """Stops every handler and gives its jobs back, whether or not it has returned."""
        calls = self._slots.calls
        if self._processes is None:
            self._for_def.close()  # No handler may begin on a job that is given back.
        for call in calls:
            self.stop(call, "release")
        if self._processes is not None:
            await self._processes.shut_down(cleanup_seconds)
        elif tasks := [call.task for call in calls if call.task is not None]:
            await asyncio.wait(tasks, timeout=cleanup_seconds)
        for call in list(calls):
            self._abandon(call)

    def close(self) -> None:
        self._for_def.close()

    def _executor_of(self, call: Call) -> Executor:
        return self._for_async_def if call.handler.is_async else self._for_def

    def _begin_on_last_stall(self, call: Call) -> None:
        if last_stall.try_to_take():
            self._on_last_stall = call
            # Others on their last stall must have been given back before this one can crash.
            self._loop.call_later(0.25, self._begin, call)
        else:
            self._give_back(call)

    def _begin(self, call: Call) -> None:
        if call.is_interrupted:
            return self._abandon(call)
        attempts, timeout = call.attempts, 0.0
        for attempt in attempts:
            if attempt.claim.data is None:
                return self._loader.add(call, self._on_loaded)
        for attempt in attempts:
            claim = attempt.claim
            try:
                attempt.job.data = call.handler.decode(claim.data or "")
            except Exception as problem:
                # It is retried, because in a rolling deploy a newer worker may be able to read it.
                self._refuse(call, attempt, f"the job's data does not fit its handler: {problem}")
                continue
            if self._processes is None:  # Otherwise the child needs it too.
                claim.data = None
            if self._events._listeners["active"]:
                self._events._emit_job("active", attempt.job)
            if claim.timeout:
                timeout = min(timeout or claim.timeout, claim.timeout)
        if not call.attempts:
            return None
        if timeout:
            for attempt in call.attempts:  # A batch has the shortest timeout of its jobs.
                attempt.claim.timeout = timeout
            call.timer = self._loop.call_later(timeout, self._time_out, call)
        try:
            return self._executor_of(call).start(call)
        except NoChildReady:
            return self._give_back(call)
        except RuntimeError as error:  # The system has no more threads.
            self._monitor.report(error)
            return self._give_back(call, delay=1)

    def _on_loaded(self, call: Call, problems: dict[Attempt, Exception]) -> None:
        if call.is_interrupted:
            return self._abandon(call)
        for attempt in call.attempts:
            if problem := problems.get(attempt):
                reason = f"the job's data or children could not be loaded: {problem!r}"
                self._refuse(call, attempt, reason)
            elif attempt.claim.data is None or not self._slots.is_accepting:
                # It was deleted, or the worker paused or cut off.
                self._take_out(call, attempt, (outcomes.given_back(attempt.claim), None))
        return self._begin(call) if call.attempts else None

    def _refuse(self, call: Call, attempt: Attempt, reason: str) -> None:
        error = PayloadError(reason)
        self._take_out(call, attempt, outcomes.failed(attempt.claim, error, is_final=False))

    def _take_out(self, call: Call, attempt: Attempt, decision: outcomes.Decision) -> None:
        """Ends one job of a call that has not begun."""
        call.attempts = [each for each in call.attempts if each is not attempt]
        if not call.attempts:
            self._free_slot(call)
        self._completer.add(attempt, *decision)

    def _time_out(self, call: Call) -> None:
        self.stop(call, "timeout")
        call.timer = self._loop.call_later(self._time_to_stop, self._report_overdue, call)

    def _report_overdue(self, call: Call) -> None:
        self._slots.overdue_since[call] = monotonic()
        for attempt in call.attempts:
            job, timeout = attempt.job, attempt.claim.timeout
            fault = JobTimeout(
                f"job {job.id} {job.name!r} is past its timeout of {timeout:g} s and has not "
                "stopped, so it keeps its slot. A `def` handler should check job.should_stop"
            )
            self._monitor.report_overdue(job, fault)

    def _mark_told(self, call: Call) -> None:
        if call in self._slots.calls:
            for attempt in call.attempts:
                attempt.is_told = True

    def _abandon(self, call: Call) -> None:
        """Ends a call that has been stopped, though its handler has not returned or never began."""
        self._mark_told(call)
        self._on_return(call, None, None)

    def _on_return(self, call: Call, result: Any, error: BaseException | None) -> None:
        if call not in self._slots.calls:  # It was released at shutdown.
            return
        attempts = self._free_slot(call)
        if error is not None and self.is_interpreter_exiting:  # That is not the job's fault.
            for attempt in attempts:
                attempt.stop_reason, attempt.is_told = attempt.stop_reason or "release", True
        if call.handler.batch is None:
            outcome, cause = outcomes.decide(attempts[0], call.handler, result, error)
            self._completer.add(attempts[0], outcome, cause)
        else:
            for attempt, (outcome, cause) in batches.decide(call, result, error):
                self._completer.add(attempt, outcome, cause)

    def _on_decided(
        self, call: Call, decisions: list[tuple[Attempt, Outcome, BaseException | None]]
    ) -> None:
        """A child process has made its call, and has decided the outcomes."""
        if call not in self._slots.calls:
            return
        self._free_slot(call)
        for attempt, outcome, error in decisions:
            if outcome.result is not None and self._events._listeners["completed"]:
                attempt.job.result = msgspec.json.decode(outcome.result)
            self._completer.add(attempt, outcome, error)

    def _give_back(self, call: Call, delay: float = 0) -> None:
        for attempt in self._free_slot(call):
            self._completer.add(attempt, outcomes.given_back(attempt.claim, delay), None)

    def _free_slot(self, call: Call) -> list[Attempt]:
        call.task = None
        if call.timer is not None:
            call.timer.cancel()
            self._slots.overdue_since.pop(call, None)
        if call is self._on_last_stall:
            self._on_last_stall = None
            last_stall.release()
        del self._slots.calls[call]
        return call.attempts
