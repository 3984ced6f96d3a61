"""Events and the objects that emit them. A listener takes one argument, the event."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable
from datetime import datetime
from typing import Any, Literal, TypeVar

import msgspec

from conveyor_pg import _checks
from conveyor_pg._display import either
from conveyor_pg._event_loop import running_loop
from conveyor_pg.errors import InvalidValue
from conveyor_pg.values.job import Job
from conveyor_pg.values.log_fields import job_fields

logger = logging.getLogger("conveyor_pg")

Listener = Callable[[Any], object]
_L = TypeVar("_L", bound=Listener)


class PauseEvent(msgspec.Struct, frozen=True):
    """A hold began or ended, or a limit, ramp, canary or breaker was set.

    None for `queue_name` or `job_name` means all of them.
    """

    type: str
    """The prefix "queue:", then one of paused, resumed, limit, ramp, canary and breaker."""
    queue_name: str | None
    job_name: str | None
    hold: str | None
    reason: str | None
    actor: str | None
    happened_at: datetime
    expired: bool
    still_held: bool
    """Whether some pause covered the target after this change."""
    detail: str | None
    group: str | None = None
    """Set if it is about one group, or "__all__" for the default limit of each."""


class JobEvent(msgspec.Struct, frozen=True):
    """Something happened to `job`. For `failed`, `job.state` is "delayed" if it will retry."""

    type: str
    job: Job[Any]
    error: BaseException | None = None


class JobChange(msgspec.Struct, frozen=True, array_like=True):
    """From `queue.watch`: a job entered the state `type`, or `type` is "progress"."""

    type: str
    job_id: int
    queue_name: str
    name: str
    attempt: int
    progress: Any
    """None if it is over 4,000 bytes."""


class ErrorEvent(msgspec.Struct, frozen=True):
    """A worker met a fault of its own, such as a lost connection, and will try again."""

    type: Literal["error"]
    error: Exception
    job: Job[Any] | None = None
    """Set if the fault is a handler that runs on past its timeout."""


class WorkerEvent(msgspec.Struct, frozen=True):
    """A worker was paused or resumed. `worker_id` is None if it has not started yet."""

    type: Literal["paused", "resumed"]
    worker_id: str | None
    actor: str | None = None
    """Who did it from outside, or None for the worker's own `pause()` and `resume()`."""
    reason: str | None = None


class Events:
    """The `events` of a queue or a worker: `worker.events.on("failed", report)`."""

    def __init__(self, *types: str) -> None:
        # Tuples are replaced, never changed, so any thread can emit without a lock.
        self._listeners: dict[str, tuple[Listener, ...]] = dict.fromkeys(types, ())

    def on(self, type: str, listener: _L) -> _L:
        """Call `listener(event)` for each event of this type. Adding it again changes nothing."""
        check_listener(listener)
        if listener not in self._of_type(type):
            self._listeners[type] += (listener,)
        return listener

    def off(self, type: str, listener: Listener) -> None:
        """Stop calling `listener`. It is harmless if it was never added."""
        self._listeners[type] = tuple(other for other in self._of_type(type) if other != listener)

    def _of_type(self, type: str) -> tuple[Listener, ...]:
        if not isinstance(type, str) or type not in self._listeners:
            raise InvalidValue(f"there is no event {type!r}: use {either(list(self._listeners))}")
        return self._listeners[type]

    def _emit(self, event: JobEvent | ErrorEvent | WorkerEvent) -> None:
        for listener in self._listeners[event.type]:
            call_listener(listener, event)

    def _emit_job(self, type: str, job: Job[Any], error: BaseException | None = None) -> None:
        if self._listeners[type]:
            self._emit(JobEvent(type, job, error))


def check_listener(listener: object) -> None:
    if not callable(listener):
        raise _checks.wrong_type("listener", "a function of one argument", listener)


_tasks: set[asyncio.Task[None]] = set()  # An event loop keeps only weak references to its tasks.


def call_listener(listener: Listener, event: object) -> None:
    """Logs whatever the listener raises. Only KeyboardInterrupt reaches the caller."""
    try:
        outcome = listener(event)
        if not inspect.isawaitable(outcome):
            return
        if loop := running_loop():
            task = loop.create_task(_await_listener(listener, event, outcome))
            _tasks.add(task)
            task.add_done_callback(_tasks.discard)
        else:
            asyncio.run(_await_listener(listener, event, outcome))
    except (Exception, SystemExit, asyncio.CancelledError):
        _log_error(listener, event)


async def _await_listener(listener: Listener, event: object, outcome: Awaitable[object]) -> None:
    try:
        await outcome
    except (Exception, SystemExit):
        _log_error(listener, event)


def _log_error(listener: Listener, event: object) -> None:
    job = event.job if isinstance(event, JobEvent | ErrorEvent) else None
    logger.exception("event listener %r raised", listener, extra=job_fields(job))
