"""A queue's chores, which run on a thread and a connection that all of a store's workers share.

Every worker does the chores of its own queue, in small batches that skip locked rows, so there is
no leader to elect or to lose. None of them runs on a connection that claims.
"""

import asyncio
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from conveyor_pg._db.dedicated import DedicatedConnection
from conveyor_pg._db.service import Service
from conveyor_pg._event_loop import call_on
from conveyor_pg._ops import Op
from conveyor_pg._sql import Schema

Chore = Callable[[], Op[bool]]
"""Does one batch of work, and returns whether it is worth looking again at once."""


class Chores:
    """One worker's chores. Some run at an interval, and the rest when a fetch says they are due."""

    def __init__(
        self,
        periodic: Sequence[Chore],
        on_request: Sequence[Chore],
        interval: float,
        wake_worker: Callable[[], None],
        report_fault: Callable[[Exception], None],
    ) -> None:
        self._periodic, self._on_request = periodic, on_request
        self._interval, self._wake_worker, self._report_fault = interval, wake_worker, report_fault
        self._loop = asyncio.get_running_loop()
        self._request: asyncio.Future[bool] | None = None
        self._is_requested = False
        self.due_at = monotonic() + interval
        self.wake_service: Callable[[], None] = lambda: None

    def request(self) -> asyncio.Future[bool]:
        """Resolves to whether a chore did anything. It joins a request that is under way."""
        if self._request is None or self._request.done():
            self._request = self._loop.create_future()
            self._is_requested = True
            self.wake_service()
        return self._request

    async def run_requested(self, connection: DedicatedConnection) -> None:
        if self._is_requested:
            self._is_requested = False
            call_on(self._loop, self._answer, await self._run(self._on_request, connection))

    async def run_periodic(self, connection: DedicatedConnection) -> None:
        if monotonic() >= self.due_at and not await self._run(self._periodic, connection):
            self.due_at = monotonic() + self._interval

    async def run_periodic_now(self, connection: DedicatedConnection) -> None:
        """For a drain, which may be over before their time comes."""
        while await self._run(self._periodic, connection):
            pass

    def _answer(self, has_acted: bool) -> None:
        if self._request is not None and not self._request.done():
            self._request.set_result(has_acted)
        if has_acted:
            self._wake_worker()

    async def _run(self, chores: Sequence[Chore], connection: DedicatedConnection) -> bool:
        has_acted = False
        for chore in chores:
            try:
                has_acted |= await connection.run(chore())
            except Exception as error:
                call_on(self._loop, self._report_fault, error)
        return has_acted


class Maintenance(Service[Chores]):
    name = "maintenance"

    def __init__(self, params: dict[str, Any], schema: Schema) -> None:
        super().__init__(DedicatedConnection(params, schema, deadline=10))

    async def do_round(self, is_awaited: bool) -> float:
        for chores in self.members:
            for each in self.members:  # A schedule or a breaker does not wait for a whole round.
                await each.run_requested(self.connection)
            await chores.run_periodic(self.connection)
        return min((chores.due_at - monotonic() for chores in self.members), default=3600)
