"""A worker's connections. Under a deep backlog, a large batch is shared between two backends."""

import asyncio
from time import monotonic

from conveyor_pg._db.dedicated import DedicatedConnection
from conveyor_pg._ops.claim import Claim, Fetched, Lease, Outcome, fetch_next_jobs

_WORTH_SPLITTING = 32  # slots; below this, the cost of a second call outweighs the gain
_AFTER_A_FAULT = 30.0  # the server may have no connection to spare
_AFTER_A_CLASH = 1.0  # a queue with limits admits one call at a time


class Lanes:
    def __init__(self, lease: Lease, main: DedicatedConnection, extra: DedicatedConnection) -> None:
        self._lease, self.main, self.extra = lease, main, extra
        self._split_from = 0.0

    async def fetch(self, outcomes: list[Outcome], slots: int, cursor: Claim | None) -> Fetched:
        """As one `fetch_next_jobs`. A cursor means that the last claim filled every slot."""
        if (
            min(slots, len(outcomes)) < _WORTH_SPLITTING
            or cursor is None
            or monotonic() < self._split_from
        ):
            return await self.main.run(fetch_next_jobs(self._lease, outcomes, slots, cursor))
        # The extra lane claims no more than it settles, so the worker never owns more than it may.
        share = min(len(outcomes), slots) // 2
        first, second = await asyncio.gather(
            self.main.run(fetch_next_jobs(self._lease, outcomes[share:], slots - share, cursor)),
            self.extra.run(fetch_next_jobs(self._lease, outcomes[:share], share, cursor)),
            return_exceptions=True,
        )
        if isinstance(first, BaseException) or isinstance(second, BaseException):
            self._split_from = monotonic() + _AFTER_A_FAULT
            raise next(half for half in (first, second) if isinstance(half, BaseException))
        if first.claims is None or second.claims is None:
            self._split_from = monotonic() + _AFTER_A_CLASH
        return Fetched(
            sorted((first.claims or []) + (second.claims or [])),
            first.unrecorded + second.unrecorded,
            min(
                (due for due in (first.next_due, second.next_due) if due is not None), default=None
            ),
            first.chores_due or second.chores_due,
            first.throttled_for or second.throttled_for,
        )
