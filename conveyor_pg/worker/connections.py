"""The connections that a worker claims on. A large batch is shared between two server processes."""

import asyncio
from time import monotonic

from conveyor_pg._db.dedicated import DedicatedConnection
from conveyor_pg._ops.claim import Claim, Fetched, Outcome, fetch_next_jobs
from conveyor_pg._ops.workers import Lease
from conveyor_pg.worker import last_stall

_SLOTS_WORTH_SPLITTING = 32  # Below this, a second call costs more than it gains.
_NO_SPLIT_AFTER_A_FAULT = 30.0  # The server may have no connection to spare.
_NO_SPLIT_AFTER_A_REFUSAL = 1.0  # A queue with limits admits one call at a time.


class ClaimConnections:
    def __init__(
        self, lease: Lease, main: DedicatedConnection, second: DedicatedConnection
    ) -> None:
        self._lease, self.main, self._second = lease, main, second
        self._may_split_at = 0.0

    async def fetch(self, outcomes: list[Outcome], slots: int, cursor: Claim | None) -> Fetched:
        """Acts as one `fetch_next_jobs`. A cursor means that the last claim filled every slot."""
        lease, skips, turnover = self._lease, last_stall.is_taken(), min(slots, len(outcomes))
        if turnover < _SLOTS_WORTH_SPLITTING or cursor is None or monotonic() < self._may_split_at:
            return await self.main.run(fetch_next_jobs(lease, outcomes, slots, cursor, skips))
        # The second call claims no more than it records, so the worker never has too many active.
        share = turnover // 2
        first, second = await asyncio.gather(
            self.main.run(fetch_next_jobs(lease, outcomes[share:], slots - share, cursor, skips)),
            self._second.run(fetch_next_jobs(lease, outcomes[:share], share, cursor, skips)),
            return_exceptions=True,
        )
        if isinstance(first, BaseException) or isinstance(second, BaseException):
            self._may_split_at = monotonic() + _NO_SPLIT_AFTER_A_FAULT
            raise next(half for half in (first, second) if isinstance(half, BaseException))
        if first.claims is None or second.claims is None:
            self._may_split_at = monotonic() + _NO_SPLIT_AFTER_A_REFUSAL
        due_times = [due for due in (first.next_due, second.next_due) if due is not None]
        return Fetched(
            sorted((first.claims or []) + (second.claims or [])),
            first.unrecorded + second.unrecorded,
            min(due_times, default=None),
            first.chores_due or second.chores_due,
            first.throttled_for or second.throttled_for,
        )

    async def stop(self, *tasks: asyncio.Task[None] | None) -> None:
        """Ends the tasks that use them, without waiting on the network."""
        self._second.sever()
        await self.main.stop(*filter(None, tasks))

    def close(self) -> None:
        self.main.close()
        self._second.close()
