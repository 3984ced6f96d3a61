"""Loads the jobs whose payloads or children did not travel with their claim.

It works beside the fetcher, a page at a time, while those jobs keep their slots. So the jobs that were
claimed with them start at once, and a job that cannot be loaded fails alone.
"""

import asyncio
import traceback
from collections.abc import Callable

import msgspec

from conveyor_pg._db.dedicated import DedicatedConnection
from conveyor_pg._ops import Op
from conveyor_pg._ops.claim.payloads import Children, Load, RunOp, load_children, load_payloads
from conveyor_pg.errors import DatabaseUnavailable
from conveyor_pg.worker.attempt import Attempt
from conveyor_pg.worker.executors import Call

# A lost connection may be chance. If one job loses it this often, it is the job's doing.
_MOST_LOST_CONNECTIONS = 3

OnLoaded = Callable[[Call, dict[Attempt, Exception]], None]
"""Takes a call and any errors of its jobs' own. A job with neither that nor data must go back."""


class _Request(msgspec.Struct):
    call: Call
    on_loaded: OnLoaded
    unfinished: int = 0
    errors: dict[Attempt, Exception] = msgspec.field(default_factory=dict)


class Loader:
    def __init__(self, connection: DedicatedConnection, run_blocking: RunOp) -> None:
        """`run_blocking` is for a handler's own thread, when it reads what a child came without."""
        self._connection, self._run_blocking = connection, run_blocking
        self._waiting: dict[Load, tuple[Attempt, _Request]] = {}
        self._faults: dict[Load, int] = {}  # Each of these is read alone, to find the culprit.
        self.task: asyncio.Task[None] | None = None

    def add(self, call: Call, on_loaded: OnLoaded) -> None:
        request = _Request(call, on_loaded)
        for attempt in call.attempts:
            if attempt.claim.data is None:
                load = Load(attempt.claim, attempt.job, Children(self._run_blocking))
                self._waiting[load] = attempt, request
                request.unfinished += 1
        if self.task is None or self.task.done():
            self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while self._waiting:
            # New jobs and further children take turns, so that neither kind starves the other.
            await self._read([load for load in self._waiting if load.unread is None], load_payloads)
            await self._read([load for load in self._waiting if load.unread], load_children)

    async def _read(self, loads: list[Load], read: Callable[[list[Load]], Op[None]]) -> None:
        if not loads:
            return
        loads = [load for load in loads if load in self._faults][:1] or loads
        try:
            await self._connection.run(read(loads))
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They may hold all the memory there is.
            await self._on_fault(loads, error)
        for load, (_, request) in list(self._waiting.items()):
            if load.is_done or request.call.is_interrupted:
                self._finish(load, None)

    async def _on_fault(self, loads: list[Load], error: Exception) -> None:
        is_lost = isinstance(error, DatabaseUnavailable)
        if is_lost and not await self._can_reach_database():
            for load in list(self._waiting):
                load.unread = None
                self._finish(load, None)
            return
        for load in loads:
            self._faults[load] = self._faults.get(load, 0) + 1
        if len(loads) == 1 and (not is_lost or self._faults[loads[0]] >= _MOST_LOST_CONNECTIONS):
            self._finish(loads[0], error)

    async def _can_reach_database(self) -> bool:
        try:
            await self._connection.run(load_payloads([]))
        except Exception:
            return False
        return True

    def _finish(self, load: Load, error: Exception | None) -> None:
        attempt, request = self._waiting.pop(load)
        self._faults.pop(load, None)
        if error is not None or not load.is_done:
            load.claim.data = None
            load.children.loaded.clear()
        elif load.children.loaded:
            load.job.children = [child for _, child in sorted(load.children.loaded.items())]
        if error is not None:
            request.errors[attempt] = error
        request.unfinished -= 1
        if not request.unfinished:
            request.on_loaded(request.call, request.errors)
