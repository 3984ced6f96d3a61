"""What the executors of `def` handlers share: making the call, and passing on how it ended."""

import inspect
from collections import deque
from contextvars import Context, copy_context
from typing import Any

from conveyor_pg.worker import forks
from conveyor_pg.worker.executors import Call, OnReturn
from conveyor_pg.worker.executors.event_loop import EventLoopExecutor, is_ctrl_c


class BlockingExecutor:
    def __init__(self, on_return: OnReturn, event_loop: EventLoopExecutor) -> None:
        self._on_return, self._event_loop = on_return, event_loop
        self._context, self._fork_depth = copy_context(), forks.depth
        self._ended: deque[tuple[Call, Any, BaseException | None, Context]] = deque()

    def interrupt(self, call: Call) -> None:
        """A thread cannot be interrupted, but the coroutine that it returns can."""
        self._event_loop.interrupt(call)

    def _run(self, call: Call) -> None:
        """Blocks until the handler ends, so it must be called outside the event loop."""
        context = self._context.copy()
        try:
            self._ended.append((call, context.run(call.invoke), None, context))
        except BaseException as error:
            if is_ctrl_c(error):
                raise
            if forks.depth != self._fork_depth:
                forks.end_child(error)
            self._ended.append((call, None, error, context))
        if forks.depth != self._fork_depth:
            forks.end_child(None)

    def _report_ended(self) -> int:
        """Runs on the event loop. Returns how many calls had ended."""
        for _ in range(count := len(self._ended)):
            call, result, error, context = self._ended.popleft()
            if result is not None and inspect.isawaitable(result):
                self._event_loop.take_over(call, result, context)
            else:
                self._on_return(call, result, error)
        return count
