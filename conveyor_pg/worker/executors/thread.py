"""Runs `def` handlers in a pool of threads that grows as it is needed.

Unlike ThreadPoolExecutor's, these are daemon threads, so a handler that will not stop cannot keep
the process alive. Calls that end together cost the event loop one wake-up.

Waking a thread costs more than a quick job does. So the loop wakes one, and each thread wakes others
before it makes a call. Quick calls are all made by the first, and every slow call still gets its own.
"""

import asyncio
import threading
from collections import deque
from queue import SimpleQueue

from conveyor_pg._event_loop import call_on
from conveyor_pg.worker.executors import Call, OnReturn
from conveyor_pg.worker.executors.blocking import BlockingExecutor
from conveyor_pg.worker.executors.event_loop import EventLoopExecutor


class ThreadExecutor(BlockingExecutor):
    def __init__(self, on_return: OnReturn, event_loop: EventLoopExecutor) -> None:
        super().__init__(on_return, event_loop)
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[Call] = deque()
        self._wakeups: SimpleQueue[bool] = SimpleQueue()  # False ends a thread.
        self._lock = threading.Lock()
        self._awake = 0  # threads that have been woken, and have not gone back to sleep
        self._waking = 0  # those of them that have yet to look for a call
        self._is_report_scheduled = False
        self._threads = self._busy = 0

    def start(self, call: Call) -> None:
        if self._busy == self._threads:
            name = f"conveyor-handler-{self._threads}"
            threading.Thread(target=self._serve, name=name, daemon=True).start()
            self._threads += 1
        self._busy += 1
        with self._lock:
            self._waiting.append(call)
            if not self._waking:
                self._wake_one()

    def close(self) -> None:
        """A call that no thread has taken yet is never made."""
        with self._lock:
            self._waiting.clear()
        for _ in range(self._threads):
            self._wakeups.put(False)

    def _wake_one(self) -> None:
        self._awake += 1
        self._waking += 1
        self._wakeups.put(True)

    def _serve(self) -> None:
        while self._wakeups.get():
            call = self._take(was_asleep=True)
            while call is not None:
                self._run(call)
                if not self._is_report_scheduled:
                    self._is_report_scheduled = True
                    call_on(self._loop, self._report)
                call = self._take(was_asleep=False)

    def _take(self, was_asleep: bool) -> Call | None:
        """It wakes as many as are in calls, so that handlers which compute cannot delay the rest for long."""
        with self._lock:
            self._waking -= was_asleep
            if not self._waiting:
                self._awake -= 1
                return None
            call = self._waiting.popleft()
            for _ in range(min(len(self._waiting), self._awake - self._waking) - self._waking):
                self._wake_one()
            return call

    def _report(self) -> None:
        self._is_report_scheduled = False
        self._busy -= self._report_ended()
