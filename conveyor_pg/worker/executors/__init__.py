"""Executors call handlers: on the event loop, in threads, in child processes, or in the caller's thread.

They know nothing of claims, timeouts or outcomes. Each takes a `Call`, and reports once how it ended.
"""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from conveyor_pg.values.job import Job, current_job
from conveyor_pg.worker.attempt import Attempt
from conveyor_pg.worker.handlers import Handler


class Call(msgspec.Struct, eq=False):
    """One call of a handler, with the jobs that it is given."""

    handler: Handler
    attempts: list[Attempt]
    """One for each job."""
    is_interrupted: bool = False
    task: asyncio.Task[None] | None = None
    """Set while the handler runs on the event loop."""
    timer: asyncio.TimerHandle | None = None
    """Set if the call has a timeout."""
    given: list[Job[Any]] | None = None
    """The list that a batch handler was given, which it may have sorted."""

    def invoke(self) -> Any:
        """Calls the handler here and now. An `async def` handler returns its coroutine."""
        job = self.attempts[0].job
        current_job.set(job)
        if self.handler.batch is None:
            return self.handler.function(job)
        self.given = [attempt.job for attempt in self.attempts]
        return self.handler.function(self.given)


OnReturn = Callable[[Call, Any, BaseException | None], None]
"""Called on the worker's event loop with a call, and with what it returned or else raised."""


class Executor(Protocol):
    def start(self, call: Call) -> None:
        """Returns at once. Raises RuntimeError if the system has no room for the call."""

    def interrupt(self, call: Call) -> None:
        """Does what it can to end a call early. The call is still reported when it ends."""

    def close(self) -> None:
        """Frees what it holds, without waiting for calls that are still running."""
