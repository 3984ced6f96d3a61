"""A queue's chores, which run on a thread and a connection that all of a store's workers share.

Every worker does the chores of its own queue, in small batches that skip locked rows, so there is
no leader to elect or to lose. None of them runs on a connection that claims.
"""

import asyncio
import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from time import monotonic

from conveyor_pg._db.dedicated import DedicatedConnection
from conveyor_pg._db.endpoint import Endpoint
from conveyor_pg._db.service import Service
from conveyor_pg._event_loop import call_on
from conveyor_pg._ops import Op
from conveyor_pg._sql import Schema
from conveyor_pg.errors import DatabaseUnavailable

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
        report: Callable[[Exception | None], None],
    ) -> None:
        """After each run, `report` gets its fault or None. Both callbacks run on this event loop."""
        self.periodic, self.on_request = periodic, on_request
        self._interval, self._wake_worker, self._report = interval, wake_worker, report
        self._loop = asyncio.get_running_loop()
        self._request: asyncio.Future[None] | None = None
        self.is_requested = False
        self.due_at = monotonic() + interval
        self.wake_service: Callable[[], None] = lambda: None

    def request(self) -> asyncio.Future[None]:
        """Resolves after a run that begins after this call."""
        if self._request is None or self._request.done():
            self._request = self._loop.create_future()
        self.is_requested = True
        self.wake_service()
        return self._request

    async def run_requested(self, connection: DedicatedConnection) -> None:
        self.is_requested = False
        call_on(self._loop, self._answer, await self._try(self.on_request, connection))

    async def run_periodic(self, connection: DedicatedConnection) -> None:
        if not await self._try(self.periodic, connection):
            self.due_at = monotonic() + self._interval

    def _answer(self, has_acted: bool) -> None:
        if not self.is_requested and self._request is not None and not self._request.done():
            self._request.set_result(None)
        if has_acted:
            self._wake_worker()

    async def _try(self, chores: Sequence[Chore], connection: DedicatedConnection) -> bool:
        """A chore that the server refuses does not keep the others from running."""
        has_acted, fault = False, None
        for chore in chores:
            try:
                has_acted |= await connection.run(chore())
            except Exception as error:
                fault = error
                if isinstance(error, DatabaseUnavailable):
                    break
        call_on(self._loop, self._report, fault)
        return has_acted


class Maintenance(Service[Chores]):
    name = "maintenance"

    def __init__(self, endpoint: Endpoint, schema: Schema) -> None:
        super().__init__(DedicatedConnection(endpoint, schema, deadline=10))

    async def do_round(self, is_awaited: bool) -> float:
        """Runs one worker's periodic chores at most, so that no request waits for long."""
        if is_awaited and self.members and self.connection.raw is None:
            await self.connection.connect()  # A worker is starting, and must learn if this fails.
        for chores in self.members:
            if chores.is_requested:
                await chores.run_requested(self.connection)
        if self.members and (first := min(self.members, key=_due_at)).due_at <= monotonic():
            await first.run_periodic(self.connection)
        due_at: float = min(map(_due_at, self.members), default=math.inf)
        return due_at - monotonic()


_due_at = attrgetter("due_at")
