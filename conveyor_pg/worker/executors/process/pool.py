"""Keeps one child for each slot, gives each call to one that is ready, and replaces those that end."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from functools import partial
from time import monotonic

import msgspec

from conveyor_pg._ops.claim import Outcome
from conveyor_pg.errors import InvalidValue, MemoryExceeded, NotFound, ProcessCrashed
from conveyor_pg.values.job import current_job
from conveyor_pg.worker.attempt import Attempt
from conveyor_pg.worker.executors import Call, OnReturn
from conveyor_pg.worker.executors.process import channel, errors, jobs, logs
from conveyor_pg.worker.executors.process.handle import Handle
from conveyor_pg.worker.executors.process.plan import Plan

logger = logging.getLogger("conveyor_pg.worker")


async def _ask_for_steps(attempt: Attempt, request: bytes) -> bytes:
    replies: asyncio.Queue[bytes] = asyncio.Queue()
    attempt.ask_for_steps(request, replies.put_nowait)  # Asked on the loop, it answers there.
    return await replies.get()


# What a handler may ask of its worker. Each takes the attempt and the request, and gives the reply.
_ANSWERS: dict[str, Callable[[Attempt, bytes], Awaitable[bytes]]] = {
    "children": jobs.read_children,
    "steps": _ask_for_steps,
}

_WATCH_INTERVAL, _MEMORY_WATCH_INTERVAL = 1.0, 0.05
_MEASURE_INTERVAL = 0.002  # Between the quickest jobs, memory is measured only this often.
_FAR_OVER = 1.5  # This many times `max_memory` leaves a job no time to finish.
_TIME_TO_EXIT, _TIME_TO_EXIT_AT_SHUTDOWN = 10.0, 2.0  # for `atexit`, which may flush traces
_FIRST_RETRY, _LONGEST_RETRY = 0.25, 30.0
_SLOW_START = 60.0  # An import that hangs would otherwise take a slot away in silence.

OnDecided = Callable[[Call, list[tuple[Attempt, Outcome, BaseException | None]]], None]


class NoChildReady(Exception):
    """The child that a call was claimed for has died since."""


class _Child:
    handle: Handle

    def __init__(self, failures: int) -> None:
        self.failures = failures  # of its slot's children, in a row, before each ran a job
        self.is_starting = True
        self.is_slow_at = monotonic() + _SLOW_START
        self.has_slot = True  # It has not been replaced.
        self.call: Call | None = None
        self.calls = self.jobs = 0
        self.done: channel.Done | None = None  # It is kept while the child's group is killed.
        self.fault: Exception | None = None
        self.measured_at = 0.0
        self.over_since: float | None = None  # when it passed `max_memory`
        self.kill_timer: asyncio.TimerHandle | None = None
        self.middleware: ExitStack | None = None


class ProcessExecutor:
    def __init__(
        self,
        plan: Plan,
        size: int,
        worker_id: str,
        *,
        on_decided: OnDecided,
        on_crash: OnReturn,
        on_room: Callable[[int, Exception | None], None],
        on_fault: Callable[[Exception], None],
    ) -> None:
        """A child decides its calls' outcomes, as only it has the real result or exception.

        `on_room` takes how many slots lack a child, and if all do, why the last could not start.
        """
        self._plan, self._options, self._size = plan, plan.options, size
        self._worker_id = worker_id
        self._on_decided, self._on_crash = on_decided, on_crash
        self._on_room, self._on_fault = on_room, on_fault
        self._loop = asyncio.get_running_loop()
        self._children: set[_Child] = set()
        self._idle: list[_Child] = []
        self._busy: dict[Call, _Child] = {}
        self._answering: set[asyncio.Task[None]] = set()
        self._opened: asyncio.Future[Exception | None] = self._loop.create_future()
        self._start_fault: Exception | None = None
        self._is_closing = False
        self._count_room()
        self._watch()

    async def open(self, is_closing: Callable[[], bool]) -> None:
        """Starts the children and waits, however long, for the first. Raises if it cannot start."""
        for _ in range(self._size):
            self._spawn(0)
            await asyncio.sleep(0)
        while not (self._opened.done() or is_closing()):
            await asyncio.wait([self._opened], timeout=0.05)
        # The signal that is closing the worker may have ended a child that was still importing.
        if not is_closing() and (fault := self._opened.result()):
            raise fault

    def start(self, call: Call) -> None:
        attempts = call.attempts
        claims, details = [attempt.claim for attempt in attempts], jobs.pack_details(attempts)
        while self._idle:
            child = self._idle.pop()
            child.calls += 1
            run = channel.Run(child.calls, attempts[0].job.queue_name, claims, details)
            if not child.handle.is_killed and child.handle.calls.send(run):
                break
            child.handle.kill()
            self._count_room()
        else:
            raise NoChildReady
        child.call, self._busy[call] = call, child
        for attempt in attempts:
            attempt.claim.data = None
            for each in self._plan.in_worker:
                child.middleware = child.middleware or ExitStack()
                child.middleware.enter_context(each.around_handler(attempt.job))
        if len(attempts) > 1 and any(attempt.stop_reason for attempt in attempts):
            self.pass_on_reasons(call)

    def pass_on_reasons(self, call: Call) -> None:
        """Lets the handler see `should_stop` on those of its jobs that have a reason to."""
        if child := self._busy.get(call):
            child.handle.take_stack()  # That was an earlier call's.
            reasons = [attempt.stop_reason for attempt in call.attempts]
            child.handle.control.send(channel.Stop(child.calls, reasons))

    def interrupt(self, call: Call) -> None:
        call.is_interrupted = True
        if child := self._busy.get(call):
            self.pass_on_reasons(call)
            self._kill_within(child, self._options.kill_after)

    async def shut_down(self, cleanup_seconds: float) -> None:
        """Every call has been interrupted. Returns when no child is left, or one cannot be killed."""
        self._is_closing = True
        for child in list(self._children):
            if child.call is not None:
                self._kill_within(child, cleanup_seconds)
            elif child.is_starting:
                child.handle.kill()
            else:
                self._retire(child)
        gives_up_at = monotonic() + cleanup_seconds + _TIME_TO_EXIT_AT_SHUTDOWN + 0.5
        while self._children and monotonic() < gives_up_at:
            await asyncio.sleep(0.005)

    def close(self) -> None:
        self._is_closing = True
        self._watcher.cancel()
        for child in self._children:
            child.handle.kill()
        while self._children:
            self._children.pop().handle.close()

    def _spawn(self, failures: int) -> None:
        if self._is_closing:
            return
        child = _Child(failures)
        try:
            child.handle = Handle(partial(self._on_message, child), partial(self._on_exit, child))
        except OSError as error:
            self._on_failure_to_start(child, error)
            return
        self._children.add(child)
        child.handle.calls.send(
            channel.Start(self._worker_id, self._plan.packed, logs.describe_loggers())
        )

    def _on_failure_to_start(self, child: _Child, cause: Exception) -> None:
        fault = InvalidValue(f"a process for handlers could not start: {cause}")
        fault.__notes__ = getattr(cause, "__notes__", [])
        self._start_fault = fault
        self._count_room()
        if not self._opened.done():
            self._is_closing = True
            self._opened.set_result(fault)
        elif not self._is_closing:
            self._on_fault(fault)
            wait = min(_FIRST_RETRY * 2 ** min(child.failures, 10), _LONGEST_RETRY)
            self._loop.call_later(wait, self._spawn, child.failures + 1)

    def _count_room(self) -> None:
        lacking = self._size - len(self._idle) - len(self._busy)
        self._on_room(lacking, self._start_fault if lacking == self._size else None)

    def _on_message(self, child: _Child, message: channel.FromChild) -> None:
        match message:
            case channel.Done():
                self._on_done(child, message)
            case channel.Reported():
                if attempt := self._attempt_of(child, message):
                    if message.progress is not None:
                        attempt.job.progress = msgspec.json.decode(message.progress)
                    attempt.report(attempt, message.progress, message.line)
            case channel.Logged():
                self._log(child, message.record)
            case channel.Request():
                self._answering.add(task := self._loop.create_task(self._answer(child, message)))
                task.add_done_callback(self._answering.discard)
            case channel.Ready():
                self._on_ready(child)
            case channel.CannotStart():
                child.fault = InvalidValue(message.reason)
                child.fault.__notes__ = [message.traceback] if message.traceback else []
                child.handle.kill()

    def _attempt_of(
        self, child: _Child, message: channel.Reported | channel.Request
    ) -> Attempt | None:
        is_current = child.call is not None and message.number == child.calls
        return child.call.attempts[message.place] if child.call and is_current else None

    def _log(self, child: _Child, record: bytes) -> None:
        """The application's filters may ask which job is running."""
        token = current_job.set(child.call.attempts[0].job if child.call else None)
        try:
            logs.handle_record(record)
        except Exception as error:
            self._on_fault(error)
        finally:
            current_job.reset(token)

    async def _answer(self, child: _Child, request: channel.Request) -> None:
        try:
            if (attempt := self._attempt_of(child, request)) is None:
                raise NotFound("this job's handler has returned, so it can ask nothing more")
            reply = channel.Reply(
                request.id, await _ANSWERS[request.kind](attempt, request.body), False
            )
        except Exception as error:
            reply = channel.Reply(request.id, errors.pack(error), True)
        child.handle.control.send(reply)

    def _on_ready(self, child: _Child) -> None:
        limit = self._options.max_memory
        if limit is not None and (used := child.handle.measure_memory()) > limit:
            child.fault = InvalidValue(f"before its first job, it {_too_much(used, limit)}")
            child.handle.kill()
        if not child.handle.is_killed:
            child.is_starting, self._start_fault = False, None
            self._idle.append(child)
            self._count_room()
            if not self._opened.done():
                self._opened.set_result(None)

    def _on_done(self, child: _Child, done: channel.Done) -> None:
        call, handle = child.call, child.handle
        assert call is not None
        # What a stopped handler has started must stop too, though the handler itself gave way.
        if handle.is_killed or (call.is_interrupted and handle.has_started_others()):
            child.done = done
            handle.kill()
            return
        self._end_call(child)
        if self._is_closing or self._is_worn_out(child):
            self._retire(child)
        else:
            self._idle.append(child)
        self._deliver(call, done)

    def _is_worn_out(self, child: _Child) -> bool:
        most_jobs, limit = self._options.max_jobs, self._options.max_memory
        if most_jobs is not None and child.jobs >= most_jobs:
            return True
        if limit and (child.over_since or monotonic() - child.measured_at > _MEASURE_INTERVAL):
            child.over_since = None
            return self._measure(child) > limit
        return False

    def _end_call(self, child: _Child) -> None:
        assert child.call is not None
        del self._busy[child.call]
        child.jobs += len(child.call.attempts)
        child.call = None
        if child.kill_timer is not None:
            child.kill_timer.cancel()
            child.kill_timer = None
        if child.middleware is not None:
            child.middleware.close()

    def _deliver(self, call: Call, done: channel.Done) -> None:
        decisions = []
        for attempt, (outcome, error) in zip(call.attempts, done.decisions, strict=True):
            decisions.append((attempt, outcome, None if error is None else errors.unpack(error)))
        self._on_decided(call, decisions)

    def _retire(self, child: _Child) -> None:
        """Lets a child that has no call exit as a program does, while another takes its slot."""
        child.handle.calls.finish_sending()
        self._kill_within(child, _TIME_TO_EXIT_AT_SHUTDOWN if self._is_closing else _TIME_TO_EXIT)
        self._vacate(child)
        if child.has_slot:
            child.has_slot = False
            self._spawn(0)

    def _vacate(self, child: _Child) -> None:
        with suppress(ValueError):
            self._idle.remove(child)
        self._count_room()

    def _kill_within(self, child: _Child, seconds: float) -> None:
        at = self._loop.time() + seconds
        if child.kill_timer is None or at < child.kill_timer.when():
            if child.kill_timer is not None:
                child.kill_timer.cancel()
            child.kill_timer = self._loop.call_at(at, child.handle.kill)

    def _on_exit(self, child: _Child) -> None:
        self._children.remove(child)
        call, fault = child.call, child.fault or _describe_exit(child)
        if call is not None:
            self._end_call(child)
        elif child.kill_timer is not None:
            child.kill_timer.cancel()
        self._vacate(child)
        if call is not None and child.done is not None:
            self._deliver(call, child.done)
        elif call is not None:
            if stack := child.handle.take_stack():
                fault.__cause__ = errors.RemoteTraceback(f"\n{stack}".rstrip())
            for attempt in call.attempts:
                attempt.is_told = attempt.stop_reason is not None
            self._on_crash(call, None, fault)
        if not child.has_slot or self._is_closing:
            return
        if not child.jobs:  # Its replacement may do no better, so that one waits.
            self._on_failure_to_start(child, fault)
            return
        if call is None:
            self._on_fault(fault)
        self._spawn(0)

    def _watch(self) -> None:
        """Looks for hogs, slow starts, and a death that another holder of the socket hides."""
        limit = self._options.max_memory
        interval = _WATCH_INTERVAL if limit is None else _MEMORY_WATCH_INTERVAL
        self._watcher: asyncio.TimerHandle = self._loop.call_later(interval, self._watch)
        for child in self._children:
            if child.handle.exit_code is not None:
                child.handle.kill()
            elif child.is_starting and monotonic() > child.is_slow_at:
                child.is_slow_at += _SLOW_START
                logger.warning(
                    "process %d is still importing the handlers, so its slot runs no jobs",
                    child.handle.pid,
                )
            elif limit is not None and child.call and (used := self._measure(child)) > limit:
                # The job may only be the last of many that leaked, so it has a moment to finish.
                child.over_since = child.over_since or monotonic()
                if (
                    used > _FAR_OVER * limit
                    or monotonic() - child.over_since >= self._options.kill_after
                ):
                    child.fault = MemoryExceeded(f"the handler's process {_too_much(used, limit)}")
                    child.handle.kill()
            elif child.call:
                child.over_since = None

    def _measure(self, child: _Child) -> int:
        child.measured_at = monotonic()
        return child.handle.measure_memory()


def _too_much(used: int, limit: int) -> str:
    return f"used {used / 2**20:,.0f} MiB, and max_memory is {limit / 2**20:,.0f} MiB"


def _describe_exit(child: _Child) -> ProcessCrashed:
    code = child.handle.exit_code or 0
    if code >= 0:
        return ProcessCrashed(f"the handler's process exited with status {code}", code)
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    if name == "SIGKILL" and child.call is not None and child.call.is_interrupted:
        name += ", as it did not stop when asked"
    elif name == "SIGKILL":
        name += ", which the system sends when it is out of memory"
    return ProcessCrashed(f"the handler's process was killed by {name}", code)
