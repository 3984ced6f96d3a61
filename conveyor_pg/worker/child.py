"""The program of a child process under `isolation="process"`. It runs one call at a time."""

import asyncio
import faulthandler
import inspect
import io
import itertools
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any, NoReturn

from conveyor_pg._event_loop import call_on
from conveyor_pg._ops.claim import Outcome, job_from_claim
from conveyor_pg._ops.steps import LOST
from conveyor_pg.errors import ConveyorError, InvalidValue, PayloadError
from conveyor_pg.worker import batches, forks, outcomes
from conveyor_pg.worker.attempt import Attempt
from conveyor_pg.worker.executors import Call
from conveyor_pg.worker.executors.process import channel, errors, jobs, logs, plan
from conveyor_pg.worker.handlers import HandlerTable

_Ending = tuple[Any, BaseException | None]

_loading: "_Uplink | None" = None


def main(calls: int, control: int) -> None:
    global _loading
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True)  # A kill must not lose what was printed.
    uplink, incoming = _Uplink(calls, control), open(calls, "rb", closefd=False)  # noqa: SIM115
    start: channel.Start = channel.read(incoming)
    try:
        _loading = uplink
        handlers = plan.load(start.plan)
        _loading = None
    except ConveyorError as error:
        uplink.give_up(str(error))
    except BaseException as error:
        uplink.give_up(f"{type(error).__name__}: {error}", traceback.format_exc())
    logs.imitate_loggers(start.loggers, lambda record: uplink.send(channel.Logged(record)))
    faulthandler.enable(control, all_threads=False)
    # A service manager signals every process, but only the worker may decide when a job stops.
    with forks.handling([signal.SIGINT, signal.SIGTERM], lambda number, frame: None):
        _Child(uplink, handlers, start.worker_id).serve(incoming)


def refuse_to_start_a_worker() -> None:
    """Ends a child whose imports start a worker, which would start children of its own."""
    if _loading is not None:
        files = [f.filename for f in traceback.extract_stack() if f.name == "<module>"]
        _loading.give_up(plan.NEEDS_A_GUARD.format(files[-1]))


class _Uplink:
    """The child's end of the channel. Any thread may use it."""

    def __init__(self, calls: int, control: int) -> None:
        self.calls, self.control = calls, control
        self._lock = threading.RLock()  # A finalizer or a signal handler may log.
        self._is_open = True
        self._request_ids = itertools.count()
        self._asked: dict[int, Future[bytes]] = {}
        os.register_at_fork(after_in_child=self._close)

    def send(self, message: channel.Message) -> bool:
        if not self._is_open:
            return False
        data = memoryview(channel.frame(message))
        with self._lock:
            while data:
                data = data[os.write(self.calls, data) :]
        return True

    def ask(self, number: int, place: int, kind: str, body: bytes) -> Future[bytes]:
        """Block on the result, or await it through `asyncio.wrap_future`."""
        reply: Future[bytes] = Future()
        reply.set_running_or_notify_cancel()
        self._asked[request := next(self._request_ids)] = reply
        if not self.send(channel.Request(request, number, place, kind, body)):
            raise InvalidValue("a process that a handler has forked cannot reach the worker")
        return reply

    def on_reply(self, reply: channel.Reply) -> None:
        if reply.is_error:
            self._asked.pop(reply.request).set_exception(errors.unpack(reply.body))
        else:
            self._asked.pop(reply.request).set_result(reply.body)

    def give_up(self, reason: str, trace: str = "") -> NoReturn:
        self.send(
            channel.CannotStart(*(t.encode(errors="replace").decode() for t in (reason, trace)))
        )
        os._exit(1)

    def _close(self) -> None:
        if self._is_open:
            self._is_open = False
            faulthandler.disable()
            os.close(self.calls)
            os.close(self.control)


class _Child:
    def __init__(self, uplink: _Uplink, handlers: dict[str, HandlerTable], worker_id: str) -> None:
        self._uplink, self._handlers, self._worker_id = uplink, handlers, worker_id
        self._context, self._fork_depth = copy_context(), forks.depth
        self._current: tuple[int, Call] | None = None
        self._stop: channel.Stop | None = None
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop: asyncio.AbstractEventLoop | None = None  # from the first `async def` on

    def serve(self, incoming: io.BufferedReader) -> None:
        threading.Thread(target=self._listen, name="conveyor-control", daemon=True).start()
        self._uplink.send(channel.Ready())
        while run := channel.read(incoming):
            self._uplink.send(channel.Done(self._run(run)))
            del run  # An idle child must not keep a payload alive.
            if self._loop is not None:
                self._turn_until_readable(self._loop)
        self._runner.close()

    def _listen(self) -> None:
        with open(self._uplink.control, "rb", closefd=False) as incoming, suppress(OSError):
            while message := channel.read(incoming):
                if isinstance(message, channel.Reply):
                    self._uplink.on_reply(message)
                else:
                    self._stop = message
                    self._heed_stop()

    def _heed_stop(self) -> None:
        """Both threads call this, as a stop may overtake its call."""
        stop, current = self._stop, self._current
        if stop is None or current is None or stop.number != current[0]:
            return
        call = current[1]
        for attempt, reason in zip(call.attempts, stop.reasons, strict=True):
            attempt.stop_reason = reason
        if all(stop.reasons):
            call.is_interrupted = True
            if self._loop is not None:
                call_on(self._loop, _cancel, call)
            if frame := sys._current_frames().get(threading.main_thread().ident or 0):
                stack = "".join(
                    ["When asked to stop, it was here:\n", *traceback.format_stack(frame, 30)]
                )
                os.write(self._uplink.control, stack.encode(errors="replace"))

    def _run(self, run: channel.Run) -> list[tuple[Outcome, bytes | None]]:
        call = self._build_call(run)
        self._current = run.number, call
        if self._stop is not None:
            self._heed_stop()
        result, error = self._invoke(call)
        if forks.depth != self._fork_depth:
            forks.end_child(error)
        self._current = None
        if call.handler.batch is None:
            decisions = [outcomes.decide(call.attempts[0], call.handler, result, error)]
        else:
            by_attempt = dict(batches.decide(call, result, error))
            decisions = [by_attempt[attempt] for attempt in call.attempts]
        for attempt in call.attempts:
            attempt.job._channel = None if attempt.stop_reason is None else attempt
        return [
            (
                outcome,
                None
                if cause is None
                else errors.pack(cause, (outcome.error or {}).get("traceback", "")),
            )
            for outcome, cause in decisions
        ]

    def _build_call(self, run: channel.Run) -> Call:
        handlers = self._handlers[run.queue_name]
        call = Call(handlers.default or handlers.by_name[run.claims[0].name], [])
        details = pickle.loads(run.details) if run.details else None
        for place, claim in enumerate(run.claims):
            claim.details, children = details.get(place, (None, ())) if details else (None, ())
            job = job_from_claim(run.queue_name, claim)
            job.worker_id = self._worker_id
            if children:
                ask = partial(self._uplink.ask, run.number, place, "children")
                job.children = jobs.unpack_children(children, ask)
            report = partial(self._report, run.number, place)
            ask_for_steps = partial(self._ask_for_steps, run.number, place)
            job._channel = Attempt(claim, job, self._worker_id, report, ask_for_steps)
            call.attempts.append(job._channel)
        return call

    def _report(
        self, number: int, place: int, _: Attempt, progress: bytes | None, line: str | None
    ) -> None:
        self._uplink.send(channel.Reported(number, place, progress, line))

    def _ask_for_steps(
        self, number: int, place: int, _: Attempt, body: bytes, on_reply: Callable[[bytes], object]
    ) -> None:
        asked = self._uplink.ask(number, place, "steps", body)
        asked.add_done_callback(lambda _: on_reply(LOST if asked.exception() else asked.result()))

    def _invoke(self, call: Call) -> _Ending:
        try:
            for attempt in call.attempts:
                attempt.job.data, attempt.claim.data = (
                    call.handler.decode(attempt.claim.data or ""),
                    None,
                )
        except Exception as problem:
            return None, PayloadError(f"the job's data does not fit its handler: {problem}")
        context = self._context.copy()
        try:
            result = context.run(call.invoke)
        except BaseException as error:
            return None, error
        if result is not None and inspect.isawaitable(result):
            return self._await(call, result, context)
        return result, None

    def _await(self, call: Call, work: Awaitable[object], context: Context) -> _Ending:
        loop = self._loop = self._runner.get_loop()

        async def finish() -> _Ending:
            call.task = asyncio.current_task()
            if call.is_interrupted:
                loop.call_soon(_cancel, call)
            try:
                return await work, None
            except BaseException as error:
                if forks.depth != self._fork_depth:
                    forks.end_child(error)
                return None, error
            finally:
                call.task = None
                if forks.depth != self._fork_depth:
                    forks.end_child(None)

        task = loop.create_task(finish(), context=context)
        _turn_until(loop, task)
        return (None, asyncio.CancelledError()) if task.cancelled() else task.result()

    def _turn_until_readable(self, loop: asyncio.AbstractEventLoop) -> None:
        """Between calls, the tasks and connections that handlers have left on the loop live on."""
        readable: asyncio.Future[None] = loop.create_future()
        loop.add_reader(self._uplink.calls, readable.cancel)
        _turn_until(loop, readable)
        loop.remove_reader(self._uplink.calls)


def _turn_until(loop: asyncio.AbstractEventLoop, future: asyncio.Future[Any]) -> None:
    future.add_done_callback(stop := lambda _: loop.stop())
    while not future.done():
        with suppress(SystemExit, KeyboardInterrupt):  # Whoever awaits that subtask gets the error.
            loop.run_forever()
    future.remove_done_callback(stop)


def _cancel(call: Call) -> None:
    if (task := call.task) is not None:
        call.task = None
        for attempt in call.attempts:
            attempt.is_told = True
        task.cancel()
