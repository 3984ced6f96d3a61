"""Runs each `async def` handler as a task on the worker's event loop."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextvars import Context

from conveyor_pg.worker import forks
from conveyor_pg.worker.executors import Call, OnReturn


def is_ctrl_c(error: BaseException) -> bool:
    return isinstance(error, KeyboardInterrupt) and (
        threading.current_thread() is threading.main_thread()
    )


class EventLoopExecutor:
    def __init__(
        self, on_return: OnReturn, on_cancel: Callable[[Call], None], *, is_inline: bool
    ) -> None:
        """`is_inline` means that the loop runs in the caller's thread, so Ctrl-C is the caller's."""
        self._on_return, self._on_cancel, self._is_inline = on_return, on_cancel, is_inline
        self._loop, self._fork_depth = asyncio.get_running_loop(), forks.depth

    def start(self, call: Call) -> None:
        call.task = self._loop.create_task(self._run(call, None))

    def take_over(self, call: Call, rest: Awaitable[object], context: Context) -> None:
        """Goes on with a call whose `def` handler was only a wrapper around an `async def`."""
        call.task = self._loop.create_task(self._run(call, rest), context=context)
        if call.is_interrupted:
            self.interrupt(call)

    def interrupt(self, call: Call) -> None:
        call.is_interrupted = True
        if call.task is not None:
            # A task that is cancelled before its first step never runs, and so would never report.
            self._loop.call_soon(self._cancel, call)

    def close(self) -> None:
        """It holds nothing."""

    def _cancel(self, call: Call) -> None:
        if call.task is not None:  # It may have ended by itself since.
            self._on_cancel(call)
            call.task.cancel()

    async def _run(self, call: Call, rest: Awaitable[object] | None) -> None:
        try:
            result = await (call.invoke() if rest is None else rest)
        except GeneratorExit as error:
            if self._loop.is_running():  # Otherwise the garbage collector raised it.
                self._on_return(call, None, error)
        except BaseException as error:
            if self._is_inline and is_ctrl_c(error):
                raise
            if forks.depth != self._fork_depth:
                forks.end_child(error)
            self._on_return(call, None, error)
        else:
            if forks.depth != self._fork_depth:
                forks.end_child(None)
            self._on_return(call, result, None)
