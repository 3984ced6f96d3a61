"""The threads that run `def` handlers.

Unlike ThreadPoolExecutor's they are daemons, so a handler that will not stop cannot keep the
process alive, and results that are ready together cost the event loop one wake-up.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextvars import Context, copy_context
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from conveyor_pg._event_loop import call_on

Item = TypeVar("Item")
Lender = Callable[[Callable[[], None], Callable[[], None]], None]
"""In place of our threads: has one function called outside the event loop, then one inside it."""


class Threads(Generic[Item]):
    def __init__(
        self,
        work: Callable[[Item], Any],
        on_done: Callable[[Item, Any, Context], None],
        lender: Lender | None,
    ) -> None:
        """`work` runs in a thread and must not raise; `on_done` runs on this event loop."""
        self._work, self._on_done, self._lender = work, on_done, lender
        self._loop = asyncio.get_running_loop()
        self._context = copy_context()
        self._todo: SimpleQueue[Item | None] = SimpleQueue()
        self._done: deque[tuple[Item, Any, Context]] = deque()
        self._will_collect = False
        self._threads = self._busy = 0

    def submit(self, item: Item) -> None:
        if self._lender is not None:
            return self._lender(lambda: self._do(item), self._collect)
        if self._busy == self._threads:
            name = f"conveyor-handler-{self._threads}"
            threading.Thread(target=self._serve, name=name, daemon=True).start()
            self._threads += 1
        self._busy += 1
        return self._todo.put(item)

    def close(self) -> None:
        for _ in range(self._threads):
            self._todo.put(None)

    def _serve(self) -> None:
        while (item := self._todo.get()) is not None:
            self._do(item)
            del item  # an idle thread must not keep a payload alive
            if not self._will_collect:
                self._will_collect = True
                call_on(self._loop, self._collect)

    def _do(self, item: Item) -> None:
        context = self._context.copy()
        self._done.append((item, context.run(self._work, item), context))

    def _collect(self) -> None:
        self._will_collect = False
        while self._done:
            self._busy -= 1
            self._on_done(*self._done.popleft())
