"""Durable steps, in a handler. `core` has their logic, and `journal` what an attempt knows of them."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from queue import SimpleQueue
from typing import Any, Literal, TypeVar, TypeVarTuple, overload

from conveyor_pg._db import borrowed
from conveyor_pg._db.drivers import drive, drive_async
from conveyor_pg._event_loop import call_on, running_loop
from conveyor_pg._ops import Op
from conveyor_pg._sql import Schema
from conveyor_pg.client.steps.core import BaseSteps
from conveyor_pg.errors import InvalidType
from conveyor_pg.values.options import Duration, NewJob

T = TypeVar("T")
Args = TypeVarTuple("Args")

# A branch of a `gather` needs a few turns of the loop to get from one step to the next.
_QUIET_TURNS = 10
_POLL_SECONDS = 0.005


def _run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine with no event loop, which works because a sync step never suspends."""
    if running_loop() is not None:
        work.close()
        raise InvalidType("Steps would block this event loop: use AsyncSteps, and await it")
    try:
        work.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    raise AssertionError("a sync step has awaited")


class Steps(BaseSteps):
    """Durable steps for a running job: `Steps(job)` in a handler, or `Steps()` in a task.

        steps = Steps(job)
        draft = steps.run("draft", call_model, job.data)
        answer = steps.wait_for("approval", timeout="3d")

    Each attempt runs the handler from its first line, and gets back what finished steps stored under
    their names. With `pausable`, the job also gives way between steps while a pause covers it.
    """

    def run(
        self,
        name: str,
        function: Callable[[*Args], T],
        /,
        *args: *Args,
        connection: Any = None,
        result_type: Any = None,
        **kwargs: Any,
    ) -> T:
        """Call the function and store its result, unless an earlier attempt has.

        The result is read back as `result_type`, by default the function's return annotation. With
        `connection`, it is stored in that transaction, and commits with your own writes.
        """
        result: T = _run_to_end(self._run(name, function, args, kwargs, connection, result_type))
        return result

    def sleep(self, name: str, duration: Duration) -> None:
        """Free the slot, and go on once this long has passed since the step was first reached."""
        _run_to_end(self._sleep(name, duration))

    @overload
    def wait_for(self, name: str, timeout: Duration | None = None, *, data_type: type[T]) -> T: ...
    @overload
    def wait_for(
        self, name: str, timeout: Duration | None = None, *, data_type: Any = None
    ) -> Any: ...
    def wait_for(self, name: str, timeout: Duration | None = None, *, data_type: Any = None) -> Any:
        """Free the slot until this signal comes, and return its data. Raises `SignalTimeout`."""
        return _run_to_end(self._wait_for(name, timeout, data_type))

    def children(
        self,
        name: str,
        jobs: Iterable[NewJob],
        *,
        on_child_failure: Literal["fail", "ignore"] = "fail",
    ) -> list[Any]:
        """Add these jobs once, free the slot until all have finished, and return their results in order.

        If one has failed or been cancelled, this raises `ChildFailed`, or with "ignore" returns that
        error in the child's place.
        """
        return _run_to_end(self._children(name, jobs, on_child_failure))

    async def _send(self, request: bytes) -> bytes:
        replies: SimpleQueue[bytes] = SimpleQueue()
        self._channel.ask_for_steps(request, replies.put)
        return replies.get()

    async def _finish_call(self, function: object, returned: Any) -> Any:
        if inspect.iscoroutine(returned):
            returned.close()
            raise InvalidType(f"{function!r} is async: use AsyncSteps, in an `async def` handler")
        return returned

    async def _run_on(self, connection: object, op: Op[T]) -> T:
        return drive(op, borrowed.execute_on(connection, Schema(self._journal.schema)))


class AsyncSteps(BaseSteps):
    """`Steps`, for an `async def` handler. Its steps may run at once, as under `gather`."""

    @overload
    async def run(
        self,
        name: str,
        function: Callable[[*Args], Awaitable[T]],
        /,
        *args: *Args,
        connection: Any = None,
        result_type: Any = None,
        **kwargs: Any,
    ) -> T: ...
    @overload
    async def run(
        self,
        name: str,
        function: Callable[[*Args], T],
        /,
        *args: *Args,
        connection: Any = None,
        result_type: Any = None,
        **kwargs: Any,
    ) -> T: ...
    async def run(
        self,
        name: str,
        function: Callable[[*Args], Any],
        /,
        *args: *Args,
        connection: Any = None,
        result_type: Any = None,
        **kwargs: Any,
    ) -> Any:
        """`Steps.run`. The function is called on the event loop, and awaited if it is async."""
        return await self._run(name, function, args, kwargs, connection, result_type)

    async def sleep(self, name: str, duration: Duration) -> None:
        """`Steps.sleep`."""
        await self._sleep(name, duration)

    @overload
    async def wait_for(
        self, name: str, timeout: Duration | None = None, *, data_type: type[T]
    ) -> T: ...
    @overload
    async def wait_for(
        self, name: str, timeout: Duration | None = None, *, data_type: Any = None
    ) -> Any: ...
    async def wait_for(
        self, name: str, timeout: Duration | None = None, *, data_type: Any = None
    ) -> Any:
        """`Steps.wait_for`."""
        return await self._wait_for(name, timeout, data_type)

    async def children(
        self,
        name: str,
        jobs: Iterable[NewJob],
        *,
        on_child_failure: Literal["fail", "ignore"] = "fail",
    ) -> list[Any]:
        """`Steps.children`."""
        return await self._children(name, jobs, on_child_failure)

    async def _send(self, request: bytes) -> bytes:
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[bytes] = loop.create_future()

        def on_reply(body: bytes) -> None:
            if running_loop() is not loop:
                call_on(loop, on_reply, body)
            elif not reply.done():
                reply.set_result(body)

        self._channel.ask_for_steps(request, on_reply)
        return await reply

    async def _finish_call(self, function: object, returned: Any) -> Any:
        return await returned if inspect.isawaitable(returned) else returned

    async def _run_on(self, connection: object, op: Op[T]) -> T:
        schema = Schema(self._journal.schema)
        return await drive_async(op, borrowed.execute_on_async(connection, schema))

    async def _load(self) -> None:
        """Branches that begin together share one load, or each would read every step."""
        journal = self._journal
        if journal.loading is not None:
            await journal.loading.wait()
        if not journal.claim:
            journal.loading = loading = asyncio.Event()
            try:
                await super()._load()
            finally:
                loading.set()

    async def _let_others_finish(self) -> None:
        journal, quiet = self._journal, 0
        async with journal.suspending:
            while journal.under_way or (quiet < _QUIET_TURNS and not journal.suspension):
                quiet = 0 if journal.under_way else quiet + 1
                await asyncio.sleep(0 if quiet else _POLL_SECONDS)
