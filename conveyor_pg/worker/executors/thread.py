"""Runs `def` handlers in a pool of threads that grows as it is needed.

Unlike ThreadPoolExecutor's, these are daemon threads, so a handler that will not stop cannot keep
the process alive. Calls that end together cost the event loop one wake-up.
"""

import asyncio
import threading
from queue import SimpleQueue

from conveyor_pg._event_loop import call_on
from conveyor_pg.worker.executors import Call, OnReturn
from conveyor_pg.worker.executors.blocking import BlockingExecutor
from conveyor_pg.worker.executors.event_loop import EventLoopExecutor


class ThreadExecutor(BlockingExecutor):
    def __init__(self, on_return: OnReturn, event_loop: EventLoopExecutor) -> None:
        super().__init__(on_return, event_loop)
        self._loop = asyncio.get_running_loop()
        self._waiting: SimpleQueue[Call | None] = SimpleQueue()
        self._is_report_scheduled = False
        self._threads = self._busy = 0

    def start(self, call: Call) -> None:
        if self._busy == self._threads:
            name = f"conveyor-handler-{self._threads}"
            threading.Thread(target=self._serve, name=name, daemon=True).start()
            self._threads += 1
        self._busy += 1
        self._waiting.put(call)

    def close(self) -> None:
        for _ in range(self._threads):
            self._waiting.put(None)

    def _serve(self) -> None:
        while (call := self._waiting.get()) is not None:
            self._run(call)
            del call  # An idle thread must not keep a payload alive.
            if not self._is_report_scheduled:
                self._is_report_scheduled = True
                call_on(self._loop, self._report)

    def _report(self) -> None:
        self._is_report_scheduled = False
        self._busy -= self._report_ended()
