"""The loop of a worker that closes once nothing more can start."""

import threading
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from conveyor_pg._ops.claim import Fetched, Outcome
from conveyor_pg._ops.workers import has_abandoned_jobs, has_due_jobs
from conveyor_pg.worker.fetcher import Fetcher
from conveyor_pg.worker.maintenance import Chore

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


class DrainingFetcher(Fetcher):
    """It also closes the worker when the database stays away."""

    gave_up: Exception | None = None

    def __init__(self, drain: Drain, wake: Wake, **parts: Any) -> None:
        super().__init__(**parts)
        self._drain, self._wake = drain, wake
        self._last_work = drain.last_work
        self._is_tidy = False

    @property
    def _is_done(self) -> bool:
        return self.gave_up is not None or super()._is_done

    async def _cycle(self) -> float:
        self._last_work = self._drain.last_work
        if self._drain.is_over:
            self._slots.is_closing = True
        if self._drain.is_one_at_a_time or (not self._slots.calls and self._completer.is_empty):
            self._pacing.drop_cursor()
        return await super()._cycle()

    async def _after_fetch(self, outcomes: list[Outcome], slots: int, fetched: Fetched) -> float:
        has_acted = fetched.chores_due and await self._do(self._chores.on_request)
        rest_until = await super()._after_fetch(outcomes, slots, fetched)
        if outcomes or has_acted or fetched.claims:
            self._drain.on_work()
            self._is_tidy = False
            if has_acted:
                self._pacing.drop_cursor()
            return monotonic() if has_acted or self._has_no_jobs else rest_until
        waits = (fetched.throttled_for, fetched.check_due)
        is_throttled_briefly = any(wait is not None and wait < 1 for wait in waits)
        has_not_asked = fetched.claims is None or (not slots and self._slots.is_accepting)
        if has_not_asked or is_throttled_briefly or not self._has_no_jobs or self._is_done:
            return rest_until
        # A fetch promotes one batch, and ours may be in a later one.
        run = self._connections.main.run
        if fetched.next_due == 0 or await run(has_due_jobs(self._sleeper.queue_name)):
            return monotonic()
        if not self._is_tidy:
            return await self._tidy_up()
        self._drain.on_idle(self._wake, self._last_work)
        return rest_until

    async def _request_chores(self, fetched: Fetched) -> None:
        """A drain has done them already, on its own connection, so that it sees them fail."""

    async def _do(self, chores: Sequence[Chore]) -> bool:
        return any([await self._connections.main.run(chore()) for chore in chores])

    async def _tidy_up(self) -> float:
        """Rescues and prunes. A rescue must wait until a worker that is alive would have spoken."""
        has_abandoned = await self._connections.main.run(
            has_abandoned_jobs(self._sleeper.queue_name)
        )
        if await self._do(self._chores.periodic):
            return monotonic()
        self._is_tidy = not has_abandoned
        return monotonic() + (_RESCUE_RETRY if has_abandoned else 0)

    def _on_failure(self, error: Exception) -> float:
        rest_until = super()._on_failure(error)
        if self._monitor.has_failed_for_a_lease and not self._slots.calls:
            self.gave_up = error
        return rest_until
