"""A queue's chores: rescuing dead workers' jobs, and pruning finished ones.

Every worker does them for its own queue, in small batches that skip locked rows, so there is no
leader to elect or to lose.
"""

import asyncio
from collections.abc import Callable

from conveyor_pg._db.dedicated import DedicatedConnection
from conveyor_pg._ops import claim as work
from conveyor_pg._ops.jobs import get_jobs_by_id
from conveyor_pg.errors import Stalled
from conveyor_pg.worker._state import WorkerState, logger


class Upkeep:
    def __init__(
        self,
        state: WorkerState,
        link: DedicatedConnection,
        observed: Callable[[], float],
        retention: dict[str, float | None],
    ) -> None:
        self._state, self._link, self._observed, self._retention = state, link, observed, retention
        self._queue_name = state.lease.queue_name

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._state.tick)
            try:
                while await self._rescue() | await self._prune():
                    pass
                await self._link.run(work.forget_dead_workers())
            except Exception as error:
                self._state.report(error)

    async def _rescue(self) -> bool:
        """Returns whether there may be more."""
        ids = await self._link.run(work.rescue_jobs(self._queue_name, self._observed()))
        if ids:
            logger.warning("rescued %d jobs of a dead worker in %r", len(ids), self._queue_name)
            await self._announce(ids)
        return len(ids) == work.UPKEEP_BATCH

    async def _announce(self, ids: list[int]) -> None:
        events = self._state.events
        if not (events._listeners["stalled"] or events._listeners["failed"]):
            return
        for start in range(0, len(ids), work.PAYLOADS_AT_ONCE):
            some = get_jobs_by_id(self._queue_name, ids[start : start + work.PAYLOADS_AT_ONCE])
            for job in await self._link.run(some):
                events._emit_job("stalled", job)
                if job.state == "failed" and job.errors[-1:] and job.errors[-1].type == "Stalled":
                    events._emit_job("failed", job, Stalled(job.errors[-1].message))

    async def _prune(self) -> bool:
        """Returns whether there may be more."""
        counts = [
            await self._link.run(work.prune_jobs(self._queue_name, state, seconds))
            for state, seconds in self._retention.items()
            if seconds is not None
        ]
        return work.UPKEEP_BATCH in counts
