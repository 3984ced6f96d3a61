"""The connections that a worker claims on.

While quick jobs drain a backlog, two connections take turns: handlers run the jobs of one fetch while the
server works on the other's.
"""

import asyncio
from collections import deque
from time import monotonic
from typing import NamedTuple

from conveyor_pg._db.lending import SharedConnection
from conveyor_pg._ops import Op
from conveyor_pg._ops.claim import Fetched, Outcome

FEWEST_TO_OVERLAP = 16  # With fewer jobs in each, a second call costs more than it gains.
_REST_AFTER_A_FAULT = 30.0  # The server may have no connection to spare.
_REST_AFTER_A_REFUSAL = 1.0  # A queue with limits, or one group, admits one call at a time.


class Flight(NamedTuple):
    """A fetch that has been sent, and whose reply has not been used."""

    connection: SharedConnection
    task: asyncio.Task[Fetched]
    outcomes: list[Outcome]
    slots: int
    priority: int
    """Of its cursor."""


class ClaimConnections:
    def __init__(self, main: SharedConnection, second: SharedConnection) -> None:
        self.main, self.second = main, second
        self.flights: deque[Flight] = deque()  # oldest first
        self._may_overlap_at = 0.0

    @property
    def may_use_second(self) -> bool:
        return monotonic() >= self._may_overlap_at

    def on_fault(self) -> None:
        self._may_overlap_at = monotonic() + _REST_AFTER_A_FAULT

    @property
    def may_send(self) -> bool:
        return len(self.flights) < 2 and self.may_use_second

    def send(self, fetch: Op[Fetched], outcomes: list[Outcome], slots: int, priority: int) -> None:
        is_main_busy = bool(self.flights) and self.flights[0].connection is self.main
        connection = self.second if is_main_busy else self.main
        connection.is_busy = True
        task = asyncio.create_task(connection.run(fetch))
        task.add_done_callback(_mark_as_read)
        self.flights.append(Flight(connection, task, outcomes, slots, priority))

    async def receive(self) -> Fetched:
        """The reply to the oldest flight, which is over once this returns or raises."""
        try:
            fetched = await self.flights[0].task
        except Exception:
            self.on_fault()
            raise
        finally:
            self.flights.popleft()
        if fetched.claims is None or fetched.throttled_for == 0:
            self._may_overlap_at = monotonic() + _REST_AFTER_A_REFUSAL
        return fetched

    def rest(self) -> None:
        """Lets the store's other workers and chores have them."""
        self.main.rest()
        self.second.rest()

    async def stop(self, *tasks: asyncio.Task[None] | None) -> None:
        """Ends the tasks that use them, without waiting on the network."""
        self.second.sever()
        await self.main.stop(*filter(None, tasks), *[flight.task for flight in self.flights])

    def close(self) -> None:
        self.main.leave()
        self.second.leave()


def _mark_as_read(task: asyncio.Task[Fetched]) -> None:
    """At a shutdown nobody may be left to read its error, and asyncio would log that."""
    if not task.cancelled():
        task.exception()
