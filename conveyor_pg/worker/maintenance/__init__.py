"""A queue's chores, which run on a thread that all of a store's workers share.

Any worker may do the chores of its own queue, in small batches that skip locked rows, so there is
no leader to elect or to lose. It leaves the periodic ones out while another worker is doing them.
"""

import asyncio
import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from time import monotonic

from conveyor_pg._db.dedicated import DedicatedConnection
from conveyor_pg._db.endpoint import Endpoint
from conveyor_pg._db.lending import SharedConnection
from conveyor_pg._db.service import Service
from conveyor_pg._event_loop import call_on
from conveyor_pg._ops import Op
from conveyor_pg._sql import Schema
from conveyor_pg.errors import DatabaseUnavailable
from conveyor_pg.worker.maintenance.turns import Turn

Chore = Callable[[], Op[bool]]
"""Does one batch of work, and returns whether it is worth looking again at once."""


class Chores:
    """One worker's chores. Some run at an interval, and the rest when a fetch says they are due."""

    def __init__(
        self,
        periodic: dict[Turn, list[Chore]],
        on_request: Sequence[Chore],
        interval: float,
        wake_worker: Callable[[], None],
        report: Callable[[Exception | None], None],
    ) -> None:
        """After each run, `report` gets its fault or None. Both callbacks run on this event loop."""
        self._by_turn, self.on_request = periodic, on_request
        self.periodic = [chore for chores in periodic.values() for chore in chores]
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
        has_acted, fault = await _try(self.on_request, connection)
        call_on(self._loop, self._report, fault)
        call_on(self._loop, self._answer, has_acted)

    async def run_periodic(self, connection: DedicatedConnection) -> None:
        has_more, last_fault = False, None
        for turn, chores in self._by_turn.items():
            is_ours, fault = await _try([turn.take], connection)
            if is_ours:
                has_acted, fault = await _try(chores, connection)
                has_more |= has_acted
            if fault is not None:
                last_fault = fault
                if isinstance(fault, DatabaseUnavailable):
                    break
                turn.on_fault()
        call_on(self._loop, self._report, last_fault)
        if not has_more:
            self.due_at = monotonic() + self._interval

    def _answer(self, has_acted: bool) -> None:
        if not self.is_requested and self._request is not None and not self._request.done():
            self._request.set_result(None)
        if has_acted:
            self._wake_worker()


async def _try(
    chores: Sequence[Chore], connection: DedicatedConnection
) -> tuple[bool, Exception | None]:
    """A chore that the server refuses does not keep the others from running."""
    has_acted, fault = False, None
    for chore in chores:
        try:
            has_acted |= await connection.run(chore())
        except Exception as error:
            fault = error
            if isinstance(error, DatabaseUnavailable):
                break
    return has_acted, fault


class Maintenance(Service[Chores]):
    name = "maintenance"
    connection: SharedConnection

    def __init__(self, endpoint: Endpoint, schema: Schema) -> None:
        super().__init__(SharedConnection(endpoint, schema, deadline=10))

    def on_stop(self) -> None:
        self.connection.leave()

    async def do_round(self, is_awaited: bool) -> float:
        """Runs one worker's periodic chores at most, so that no request waits for long."""
        for chores in self.members:
            if chores.is_requested:
                await chores.run_requested(self.connection)
        if self.members and (first := min(self.members, key=_due_at)).due_at <= monotonic():
            await first.run_periodic(self.connection)
        due_at: float = min(map(_due_at, self.members), default=math.inf)
        return due_at - monotonic()


_due_at = attrgetter("due_at")
