"""Renews the leases of all of a store's workers, from a thread that no handler can block."""

import time
from typing import Any

from conveyor_pg._db.dedicated import DedicatedConnection
from conveyor_pg._db.service import Service
from conveyor_pg._ops import claim as work
from conveyor_pg._sql import Schema
from conveyor_pg.worker._state import WorkerState


class Heartbeat(Service[WorkerState]):
    name = "heartbeat"

    def __init__(self, params: dict[str, Any], schema: Schema) -> None:
        super().__init__(DedicatedConnection(params, schema, deadline=5))
        self._tick = 5.0
        self._steady = (0.0, 0.0)  # the first and the last beat of the current unbroken run

    def observed(self) -> float:
        """For how long this process has been in touch with the database without a break."""
        first, last = self._steady
        return last - first if time.monotonic() - last < 3 * self._tick else 0

    async def do_round(self, is_awaited: bool) -> float:
        workers = self.members
        self._tick = min((worker.tick for worker in workers), default=self._tick)
        self.connection.deadline = max(self._tick, 1)
        await self.connection.run(work.renew_leases([worker.lease for worker in workers]))
        now = time.monotonic()
        first, last = self._steady
        self._steady = (first if now - last < 3 * self._tick else now, now)
        return self._tick

    def on_failure(self, error: Exception) -> None:
        self._steady = (0, 0)
