"""The loop of a worker that closes once nothing more can start."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any

from conveyor_pg._ops import Op
from conveyor_pg._ops.claim import Fetched, Outcome
from conveyor_pg._ops.workers import has_abandoned_jobs, has_due_jobs
from conveyor_pg.worker.fetcher import Fetcher
from conveyor_pg.worker.maintenance import Chore, Chores
from conveyor_pg.worker.source import Reply

_RESCUE_RETRY = 0.25

Wake = Callable[[], None]


class Drain:
    """The workers that run until empty together, on any threads.

    One worker's job may add a job for another. So none closes until every one of them has found
    nothing, in a look that began after the last work that any of them did.
    """

    def __init__(self, workers: int = 1, is_one_at_a_time: bool = False) -> None:
        self.is_one_at_a_time = is_one_at_a_time
        self.last_work = object()
        self.is_over = False
        self._workers, self._lock = workers, threading.Lock()
        self._idle: dict[Wake, object] = {}

    def on_work(self) -> None:
        self.last_work = object()

    def on_idle(self, wake: Wake, last_work: object) -> None:
        """`last_work` is as it was when the worker began the look that found nothing."""
        with self._lock:
            self._idle[wake] = last_work
            self._review()

    def leave(self, wake: Wake) -> None:
        with self._lock:
            self._workers -= 1
            self._idle.pop(wake, None)
            self._review()

    def _review(self) -> None:
        if len(self._idle) == self._workers:
            outdated = [wake for wake, seen in self._idle.items() if seen is not self.last_work]
            self.is_over = self.is_over or not outdated
            for wake in outdated or list(self._idle):
                del self._idle[wake]
                wake()


def _may_start_soon(fetched: Fetched) -> bool:
    waits = (fetched.throttled_for, fetched.check_due)
    return fetched.claims is None or any(wait is not None and wait < 1 for wait in waits)


class DrainingFetcher(Fetcher):
    """It also closes the worker when the database stays away, or no child process can start."""

    gave_up: Exception | None = None

    def __init__(self, drain: Drain, wake: Wake, chores: dict[str, Chores], **parts: Any) -> None:
        """`chores` are by queue, and no other thread runs them."""
        super().__init__(**parts)
        self._drain, self._wake, self._chores = drain, wake, chores
        self._last_work = drain.last_work
        self._is_tidy = False

    @property
    def _is_done(self) -> bool:
        return self.gave_up is not None or super()._is_done

    async def _cycle(self) -> float:
        self._last_work = self._drain.last_work
        if self._drain.is_over:
            self._slots.is_closing = True
        if self._drain.is_one_at_a_time or self._has_no_jobs:
            for source in self._sources:
                source.forget_position()
        return await super()._cycle()

    async def _after_fetch(
        self, outcomes: list[Outcome], slots: int, replies: list[Reply]
    ) -> float:
        has_acted = False
        for reply in replies:
            chores = self._chores[reply.source.name].on_request
            if reply.fetched.chores_due and await self._do(chores):
                has_acted = True
                reply.source.forget_position()
        rest_until = await super()._after_fetch(outcomes, slots, replies)
        fetches = [reply.fetched for reply in replies]
        if outcomes or has_acted or any(fetched.claims for fetched in fetches):
            self._drain.on_work()
            self._is_tidy = False
            return monotonic() if has_acted or self._has_no_jobs else rest_until
        if self._has_no_jobs and self._slots.fault is not None:
            self.gave_up = self._slots.fault
        has_no_room = not slots and self._slots.is_accepting
        if (
            has_no_room
            or any(map(_may_start_soon, fetches))
            or not self._has_no_jobs
            or self._is_done
        ):
            return rest_until
        # A fetch promotes one batch, and ours may be in a later one.
        if any(fetched.next_due == 0 for fetched in fetches) or await self._any(has_due_jobs):
            return monotonic()
        if not self._is_tidy:
            return await self._tidy_up()
        self._drain.on_idle(self._wake, self._last_work)
        return rest_until

    async def _request_chores(self, reply: Reply) -> None:
        """A drain has done them already, on its own connection, so that it sees them fail."""

    async def _do(self, chores: Sequence[Chore]) -> bool:
        return any([await self._connections.main.run(chore()) for chore in chores])

    async def _any(self, question: Callable[[str], Op[bool]]) -> bool:
        """Whether the answer is yes for any of the worker's queues."""
        return await self._do([partial(question, source.name) for source in self._sources])

    async def _tidy_up(self) -> float:
        """Rescues and prunes. A rescue must wait until a worker that is alive would have spoken."""
        has_abandoned = await self._any(has_abandoned_jobs)
        if await self._do([chore for each in self._chores.values() for chore in each.periodic]):
            return monotonic()
        self._is_tidy = not has_abandoned
        return monotonic() + (_RESCUE_RETRY if has_abandoned else 0)

    def _on_failure(self, error: Exception) -> float:
        rest_until = super()._on_failure(error)
        if self._monitor.has_failed_for_a_lease and not self._slots.calls:
            self.gave_up = error
        return rest_until
