"""Runs `def` handlers in the thread that called `drain()`, as a test or a debugger expects."""

from functools import partial

from conveyor_pg.worker.executors import Call, OnReturn
from conveyor_pg.worker.executors.blocking import BlockingExecutor
from conveyor_pg.worker.executors.event_loop import EventLoopExecutor
from conveyor_pg.worker.own_loop import OwnLoop


class InlineExecutor(BlockingExecutor):
    def __init__(self, on_return: OnReturn, event_loop: EventLoopExecutor, loop: OwnLoop) -> None:
        super().__init__(on_return, event_loop)
        self._loop = loop

    def start(self, call: Call) -> None:
        self._loop.run_outside(partial(self._run, call), then=self._report_ended)

    def close(self) -> None:
        """It holds nothing."""
