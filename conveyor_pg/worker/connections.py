"""The connections that a worker claims on. A large batch is shared between two server processes."""

import asyncio
from time import monotonic
from typing import TypeVar

from conveyor_pg._db.dedicated import DedicatedConnection
from conveyor_pg._ops.claim import (
    Answer,
    Ask,
    Claim,
    Fetched,
    Outcome,
    Turns,
    fetch_from_queues,
    fetch_next_jobs,
    newest_first,
)
from conveyor_pg._ops.workers import Lease
from conveyor_pg.worker import last_stall

_JOBS_WORTH_SPLITTING = 32  # Below this, a second call costs more than it gains.
_NO_SPLIT_AFTER_A_FAULT = 30.0  # The server may have no connection to spare.
_NO_SPLIT_AFTER_A_REFUSAL = 1.0  # A queue with limits, or one group, admits one call at a time.

_T = TypeVar("_T", float, tuple[float, float])


def _least(first: _T | None, second: _T | None) -> _T | None:
    return first if second is None else second if first is None else min(first, second)


class ClaimConnections:
    def __init__(
        self, lease: Lease, main: DedicatedConnection, second: DedicatedConnection
    ) -> None:
        self._lease, self.main, self._second = lease, main, second
        self._may_split_at = 0.0

    async def fetch(
        self,
        outcomes: list[Outcome],
        slots: int,
        cursor: Claim | None,
        turns: Turns | None,
        stride: int,
    ) -> Fetched:
        """Acts as one `fetch_next_jobs`. A cursor means that the last claim filled every slot."""
        lease, turnover = self._lease, min(slots, len(outcomes))
        rest = cursor, last_stall.is_taken(), turns, stride
        # Where batches fill the slots, a few of them are many jobs.
        jobs = len(outcomes) if lease.queues[0].batches and slots > 1 else turnover
        if jobs < _JOBS_WORTH_SPLITTING or cursor is None or monotonic() < self._may_split_at:
            return await self.main.run(fetch_next_jobs(lease, outcomes, slots, *rest))
        # The second call claims no more than it records, so the worker never has too many active.
        share = turnover // 2
        ended = jobs * share // turnover
        first, second = await asyncio.gather(
            self.main.run(fetch_next_jobs(lease, outcomes[ended:], slots - share, *rest)),
            self._second.run(fetch_next_jobs(lease, outcomes[:ended], share, *rest)),
            return_exceptions=True,
        )
        if isinstance(first, BaseException) or isinstance(second, BaseException):
            self._may_split_at = monotonic() + _NO_SPLIT_AFTER_A_FAULT
            raise next(half for half in (first, second) if isinstance(half, BaseException))
        throttled_for = _least(first.throttled_for, second.throttled_for)
        if first.claims is None or second.claims is None or throttled_for == 0:
            self._may_split_at = monotonic() + _NO_SPLIT_AFTER_A_REFUSAL
        claims = (first.claims or []) + (second.claims or [])
        return Fetched(
            sorted(claims, key=newest_first if lease.is_lifo else None),
            first.unrecorded + second.unrecorded,
            _least(first.next_due, second.next_due),
            first.chores_due or second.chores_due,
            throttled_for,
            _least(first.ticket_cursor, second.ticket_cursor),
            _least(first.check_due, second.check_due),
            first.is_tripping or second.is_tripping,
        )

    async def fetch_from_queues(
        self, outcomes: list[Outcome], slots: int, asks: list[Ask]
    ) -> tuple[list[tuple[int, int, bool]], list[Answer]]:
        """A worker of several queues claims on one connection."""
        skips_last_stalls = last_stall.is_taken()
        return await self.main.run(
            fetch_from_queues(self._lease, outcomes, slots, asks, skips_last_stalls)
        )

    async def stop(self, *tasks: asyncio.Task[None] | None) -> None:
        """Ends the tasks that use them, without waiting on the network."""
        self._second.sever()
        await self.main.stop(*filter(None, tasks))

    def close(self) -> None:
        self.main.close()
        self._second.close()
