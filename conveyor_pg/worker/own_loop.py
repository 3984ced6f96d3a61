"""The event loop of a worker that does not run on the application's."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

_LAST_CHANCE_SECONDS = 1.0


class OwnLoop:
    """`asyncio.run`, except that a handler's subtask cannot end the loop by raising SystemExit."""

    def __init__(self) -> None:
        self._outside_work: deque[tuple[Callable[[], None], Callable[[], object]]] = deque()

    def run_outside(self, work: Callable[[], None], then: Callable[[], object]) -> None:
        """Calls `work` on this thread, outside the loop, and `then` once the loop is back here."""
        self._outside_work.append((work, then))
        asyncio.get_running_loop().stop()

    def run(self, main: Coroutine[Any, Any, None]) -> None:
        on_main_thread = threading.current_thread() is threading.main_thread()
        survivable = (SystemExit,) if on_main_thread else (SystemExit, KeyboardInterrupt)
        runner = asyncio.Runner(loop_factory=asyncio.SelectorEventLoop)
        loop = runner.get_loop()
        task = loop.create_task(main)
        with _closing(runner, task):
            task.add_done_callback(stop := lambda _: loop.stop())
            try:
                while not task.done():
                    try:
                        loop.run_forever()
                    except survivable:
                        continue  # whoever awaits that subtask gets the error
                    while self._outside_work:
                        work, then = self._outside_work.popleft()
                        _run_beside(loop, work)
                        loop.call_soon(then)
            finally:
                task.remove_done_callback(stop)
            task.result()


@contextmanager
def _closing(runner: asyncio.Runner, main: asyncio.Task[None]) -> Iterator[None]:
    """Closing waits for every task, so one that has ignored a cancellation is left to a thread."""
    try:
        yield
    finally:
        if main.done() and any(task.cancelling() for task in asyncio.all_tasks(main.get_loop())):
            closer = threading.Thread(target=runner.close, name="conveyor-worker", daemon=True)
            closer.start()
            closer.join(_LAST_CHANCE_SECONDS)
        else:
            runner.close()


def _run_beside(loop: asyncio.AbstractEventLoop, work: Callable[[], None]) -> None:
    """Another thread keeps the loop turning meanwhile, for timeouts, cancels and progress."""
    keeper = threading.Thread(target=loop.run_forever, name="conveyor-worker", daemon=True)
    keeper.start()
    try:
        work()
    finally:
        stopping = loop.call_soon_threadsafe(loop.stop)
        keeper.join()
        stopping.cancel()  # in case the loop had stopped already
