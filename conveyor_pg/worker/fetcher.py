"""A worker's loop. Each fetch records what has finished and claims for the free slots, in one commit."""

import asyncio
from contextlib import suppress
from time import monotonic

from conveyor_pg._db.waiting import Wakeup, retry_delay
from conveyor_pg._notify.sleep_locks import Sleeper
from conveyor_pg._ops.claim import Claim, Fetched, Outcome
from conveyor_pg.worker.completer import Completer
from conveyor_pg.worker.connections import ClaimConnections
from conveyor_pg.worker.health import HealthMonitor
from conveyor_pg.worker.maintenance import Chores
from conveyor_pg.worker.pacing import Pacing
from conveyor_pg.worker.progress import ProgressWriter
from conveyor_pg.worker.reconciler import Reconciler
from conveyor_pg.worker.runner import Runner
from conveyor_pg.worker.slots import Slots

_WAIT_FOR_A_BREAKER = 0.1
_STARTS_AT_ONCE = 64


class Fetcher:
    def __init__(
        self,
        *,
        connections: ClaimConnections,
        slots: Slots,
        pacing: Pacing,
        runner: Runner,
        completer: Completer,
        progress: ProgressWriter,
        reconciler: Reconciler,
        chores: Chores,
        monitor: HealthMonitor,
        sleeper: Sleeper,
        wakeup: Wakeup,
    ) -> None:
        self._connections, self._slots, self._pacing = connections, slots, pacing
        self._runner, self._completer, self._progress = runner, completer, progress
        self._reconciler, self._chores, self._monitor = reconciler, chores, monitor
        self._sleeper, self._wakeup = sleeper, wakeup
        self._failures = 0

    async def run(self) -> None:
        """Returns once the worker is closing and every outcome is on record."""
        while self._failures or not self._is_done:  # A failed call may have claimed jobs for us.
            try:
                rest_until = await self._cycle()
            except Exception as error:
                rest_until = self._on_failure(error)
            if self._is_done:
                return
            await asyncio.sleep(0)  # Quick handlers all finish in this one turn of the loop.
            await self._wakeup.wait(rest_until - monotonic())

    def look_from_the_head(self) -> None:
        """Something has changed in the database."""
        self._pacing.drop_cursor()
        self._wakeup.set()

    def check_for_cancels(self) -> None:
        self._reconciler.request()
        self._wakeup.set()

    @property
    def _has_no_jobs(self) -> bool:
        return not self._slots.calls and self._completer.is_empty

    @property
    def _is_done(self) -> bool:
        return self._slots.is_closing and self._has_no_jobs

    async def _cycle(self) -> float:
        """Returns the time to run again, if nothing happens before then."""
        outcomes = await self._prepare_outcomes()
        slots = self._slots.count_free(len(self._completer.unsent))
        cursor = self._pacing.before_fetch(monotonic())
        fetched = await self._connections.fetch(outcomes, slots, cursor, self._pacing.turns)
        if outcomes:
            self._completer.acknowledge(fetched.unrecorded)
        if fetched.claims:
            slots += await self._start(fetched.claims)  # From here on, it counts room for jobs.
            self._sleeper.found_work = True
        rest_until = await self._after_fetch(outcomes, slots, fetched)
        if self._failures:
            self._failures = 0
            self._monitor.on_fetch_recovered()
        return rest_until

    async def _start(self, claims: list[Claim]) -> int:
        """Lets the loop turn now and then, so that quick handlers leave the collector nothing to walk."""
        try:
            while len(claims) > _STARTS_AT_ONCE and not self._runner.has_batches:
                self._runner.start(claims[:_STARTS_AT_ONCE])
                claims = claims[_STARTS_AT_ONCE:]
                await asyncio.sleep(0)
        finally:  # Even if this task is cancelled, the runner must account for every claim.
            joined = self._runner.start(claims)
        return joined

    async def _prepare_outcomes(self) -> list[Outcome]:
        """First makes the writes that need a job's claim, which recording its outcome ends."""
        run = self._connections.main.run
        if monotonic() >= self._reconciler.due_at:
            await run(self._reconciler.reconcile())
        while self._completer.has_pause_requests:
            await run(self._completer.write_pauses())
        outcomes = self._completer.next_batch()
        if not self._progress.is_empty:
            await run(self._progress.flush())
        return outcomes

    async def _after_fetch(self, outcomes: list[Outcome], slots: int, fetched: Fetched) -> float:
        if fetched.chores_due:
            await self._request_chores(fetched)
        rest = self._pacing.after_fetch(monotonic(), slots, fetched)
        if rest.wants_notify:
            self._sleeper.sleep()
        elif rest.wants_notify is not None:
            self._sleeper.stay_awake()
        return min(rest.until, self._reconciler.due_at, self._progress.due_at)

    async def _request_chores(self, fetched: Fetched) -> None:
        done = self._chores.request()
        if fetched.is_tripping:
            # Claiming on would only add to the failures. For one group's, the others do not wait.
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(done), _WAIT_FOR_A_BREAKER)

    def _on_failure(self, error: Exception) -> float:
        self._failures += 1
        self._reconciler.request()  # The call may have committed, and claimed jobs for us.
        self._monitor.on_fetch_failed(error)
        return monotonic() + retry_delay(self._failures)
