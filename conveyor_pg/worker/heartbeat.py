"""Renews the leases of all of a store's workers, on a thread and a connection of its own."""

import time
from typing import NamedTuple

from conveyor_pg._db.dedicated import DedicatedConnection
from conveyor_pg._db.endpoint import Endpoint
from conveyor_pg._db.service import Service
from conveyor_pg._ops import statement
from conveyor_pg._ops.workers import Lease, renew_leases
from conveyor_pg._sql import Schema
from conveyor_pg.worker.standby import Standby

_BEATS_PER_REFRESH = 6


class Renewal(NamedTuple):
    lease: Lease
    interval: float


class Heartbeat(Service[Renewal]):
    name = "heartbeat"

    def __init__(self, endpoint: Endpoint, schema: Schema) -> None:
        super().__init__(DedicatedConnection(endpoint, schema, deadline=5))
        self._endpoint, self._schema, self._standby = endpoint, schema, Standby()
        self._interval = 5.0
        self._unbroken = (0.0, 0.0)  # The first and the last of the beats since one was missed.

    def seconds_connected(self) -> float:
        """For how long this process has reached the database without a break."""
        first, last = self._unbroken
        return last - first if time.monotonic() - last < 3 * self._interval else 0

    async def do_round(self, is_awaited: bool) -> float:
        renewals = self.members
        self._interval = min((each.interval for each in renewals), default=self._interval)
        self.connection.deadline = max(self._interval, 1)
        extension = statement("workers/extend_leases", ids=[each.lease.id for each in renewals])
        extension = extension._replace(sql=self._schema.render(extension.sql))
        # The standby acts when this process cannot call a URL's function, so it needs a recent token.
        self._endpoint.refresh_if_older_than(_BEATS_PER_REFRESH * self._interval)
        self._standby.beat(self._endpoint.latest, extension, self._interval)
        await self.connection.run(renew_leases([each.lease for each in renewals]))
        now = time.monotonic()
        first, last = self._unbroken
        self._unbroken = (first if now - last < 3 * self._interval else now, now)
        return self._interval

    def on_failure(self, error: Exception) -> None:
        self._unbroken = (0, 0)

    def on_stop(self) -> None:
        self._standby.close()
