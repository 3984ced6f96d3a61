"""A worker's loop. Each fetch records what has finished and claims for the free slots, in one commit."""

import asyncio
from contextlib import suppress
from time import monotonic

from conveyor_pg._db.waiting import Wakeup, retry_delay
from conveyor_pg._notify.watch import Candidate
from conveyor_pg._ops import Op
from conveyor_pg._ops.claim import (
    Answer,
    Claim,
    Fetched,
    Outcome,
    fetch_from_queues,
    fetch_next_jobs,
    sort_claims,
)
from conveyor_pg._ops.workers import Lease
from conveyor_pg.worker import last_stall
from conveyor_pg.worker.completer import Completer
from conveyor_pg.worker.connections import FEWEST_TO_OVERLAP, ClaimConnections
from conveyor_pg.worker.health import HealthMonitor
from conveyor_pg.worker.progress import ProgressWriter
from conveyor_pg.worker.reconciler import Reconciler
from conveyor_pg.worker.rotation import Rotation
from conveyor_pg.worker.runner import Runner
from conveyor_pg.worker.slots import Slots
from conveyor_pg.worker.source import Reply, Source

_WAIT_FOR_A_BREAKER = 0.1
_STARTS_AT_ONCE = 64


class Fetcher:
    def __init__(
        self,
        *,
        lease: Lease,
        connections: ClaimConnections,
        slots: Slots,
        sources: list[Source],
        rotation: Rotation | None,
        runner: Runner,
        completer: Completer,
        progress: ProgressWriter,
        reconciler: Reconciler,
        monitor: HealthMonitor,
        wakeup: Wakeup,
        candidate: Candidate,
    ) -> None:
        """`rotation` is for a worker that has more than one queue."""
        self._lease, self._connections, self._slots = lease, connections, slots
        self._sources, self._rotation = sources, rotation
        self._runner, self._completer, self._progress = runner, completer, progress
        self._reconciler, self._monitor, self._wakeup = reconciler, monitor, wakeup
        self._candidate = candidate
        self._failures = 0

    async def run(self) -> None:
        """Returns once the worker is closing and every outcome is on record."""
        while self._failures or not self._is_done:  # A failed call may have claimed jobs for us.
            try:
                rest_until = await self._cycle()
            except Exception as error:
                rest_until = self._on_failure(error)
            except asyncio.CancelledError:
                self._abandon_flights()
                raise
            if self._is_done:
                return
            await asyncio.sleep(0)  # Quick handlers all finish in this one turn of the loop.
            if self._wakeup.is_set:
                self._wakeup.is_set = False
            elif (rest := rest_until - monotonic()) > 0:
                self._connections.rest()
                await self._wakeup.wait(rest)

    def check_for_cancels(self) -> None:
        self._reconciler.request()
        if self._slots.calls:
            self._wakeup.set()

    @property
    def _has_no_jobs(self) -> bool:
        return not self._slots.calls and self._completer.is_empty

    @property
    def _is_done(self) -> bool:
        return self._slots.is_closing and self._has_no_jobs

    async def _cycle(self) -> float:
        """Returns the time to run again, if nothing happens before then."""
        if len(self._completer.unsent) >= FEWEST_TO_OVERLAP:
            await self._send_ahead()
        if self._connections.flights:
            return await self._receive()
        if monotonic() >= self._reconciler.due_at:
            await self._connections.main.run(self._reconciler.reconcile())
        outcomes = await self._prepare_outcomes()
        slots = self._slots.count_free(len(self._completer.unsent))
        self._connections.main.is_busy = bool(outcomes)
        if self._connections.second.is_busy:
            self._connections.second.rest()
        if self._rotation is None:
            replies = await self._fetch_from_one(outcomes, slots)
        else:
            replies = await self._fetch_from_several(self._rotation, outcomes, slots)
        await self._start(replies)
        self._candidate.after_fetch(self._slots.count_free(len(self._completer.unsent)), slots)
        rest_until = await self._after_fetch(outcomes, slots, replies)
        if self._failures:
            self._failures = 0
            self._monitor.on_fetch_recovered()
        return rest_until

    async def _fetch_from_one(self, outcomes: list[Outcome], slots: int) -> list[Reply]:
        [source] = self._sources
        cursor = source.pacing.before_fetch(monotonic())
        fetched = await self._connections.main.run(self._fetch(outcomes, slots, cursor))
        self._completer.acknowledge(fetched.unrecorded)
        return [Reply(source, slots, fetched)]

    def _fetch(
        self, outcomes: list[Outcome], slots: int, cursor: Claim | None, calls: int = 1
    ) -> Op[Fetched]:
        pacing, skips_last_stalls = self._sources[0].pacing, last_stall.is_taken()
        stride = calls * pacing.stride
        return fetch_next_jobs(
            self._lease, outcomes, slots, cursor, skips_last_stalls, pacing.turns, stride
        )

    async def _fetch_from_several(
        self, rotation: Rotation, outcomes: list[Outcome], slots: int
    ) -> list[Reply]:
        asks = rotation.plan(monotonic(), slots, outcomes, self._completer.queues_of_batch())
        unrecorded: list[tuple[int, int, bool]] = []
        answers: list[Answer] = []
        if asks or outcomes:
            fetch = fetch_from_queues(self._lease, outcomes, slots, asks, last_stall.is_taken())
            unrecorded, answers = await self._connections.main.run(fetch)
        self._completer.acknowledge(unrecorded)
        return rotation.record(monotonic(), slots, answers)

    async def _send_ahead(self) -> None:
        """Sends fetches that overlap, if the last filled every slot and nothing else is due."""
        connections, completer = self._connections, self._completer
        while connections.may_send and self._rotation is None and not self._failures:
            now, parts = monotonic(), 2 - len(connections.flights)
            cursor = self._sources[0].pacing.before_overlap(now)
            share = len(completer.unsent) // parts
            if cursor is None or share < FEWEST_TO_OVERLAP or now >= self._reconciler.due_at:
                break
            outcomes = await self._prepare_outcomes(share)
            # Each call claims no more than it records, so the worker never has too many active.
            taken = sum([flight.slots for flight in connections.flights])
            slots = min(self._slots.count_free(taken) // parts, len(outcomes))
            fetch = self._fetch(outcomes, slots, cursor, calls=2)
            connections.send(fetch, outcomes, slots, cursor.priority)
            await asyncio.sleep(0)  # It is on its way before any more handlers start.

    async def _receive(self) -> float:
        """Uses the reply to the oldest fetch that was sent ahead."""
        [source], flights = self._sources, self._connections.flights
        flight = flights[0]
        reply = await self._land()
        claims, replies = reply.fetched.claims, [reply]
        if flights and claims and claims[-1].priority > flight.priority:
            # The other fetch may have the last jobs of a better priority, which must start first.
            replies.append(other := await self._land())
            claims += other.fetched.claims or []
            sort_claims(self._lease, claims)
            other.fetched.claims = []
        await self._start(replies)
        rest_until = await self._after_fetch(flight.outcomes, flight.slots, replies)
        if claims is None or len(claims) < reply.room or replies[1:]:
            source.forget_position()  # What comes next is for a fetch of its own to find out.
            return 0
        has_more = flights or self._completer.unsent or self._slots.count_free(0)
        return 0 if has_more else rest_until

    async def _land(self) -> Reply:
        slots = self._connections.flights[0].slots
        fetched = await self._connections.receive()
        self._completer.acknowledge(fetched.unrecorded)
        return Reply(self._sources[0], slots, fetched)

    def _abandon_flights(self) -> None:
        """The loop is ending. Should it let this run again, it must make up for their replies."""
        while self._connections.flights:
            self._connections.flights.popleft().task.cancel()
        self._completer.take_back(0)
        self._reconciler.on_fault()

    async def _start(self, replies: list[Reply]) -> None:
        """Lets the loop turn now and then, so that quick handlers leave the collector nothing to walk."""
        for reply in replies:
            if not (claims := reply.fetched.claims):
                continue
            may_yield = reply is replies[-1] and not self._runner.has_batches
            try:
                while len(claims) > _STARTS_AT_ONCE and may_yield:
                    self._runner.start(reply.source.name, claims[:_STARTS_AT_ONCE])
                    claims = claims[_STARTS_AT_ONCE:]
                    await asyncio.sleep(0)
            finally:  # Even if this task is cancelled, the runner must account for every claim.
                reply.room += self._runner.start(reply.source.name, claims)

    async def _prepare_outcomes(self, most: int | None = None) -> list[Outcome]:
        """First makes the writes that need a job's claim, which recording its outcome ends."""
        run = self._connections.main.run
        while self._completer.has_pause_requests:
            await run(self._completer.write_pauses())
        ready = most or len(self._completer.unsent)  # A job that ends later must wait its turn.
        if not self._progress.is_empty:
            await run(self._progress.flush())
        return self._completer.next_batch(ready)

    async def _after_fetch(
        self, outcomes: list[Outcome], slots: int, replies: list[Reply]
    ) -> float:
        for reply in replies:
            if reply.fetched.chores_due:
                await self._request_chores(reply)
            reply.source.rest(monotonic(), reply.room, reply.fetched)
        due_at = (self._rotation or self._sources[0]).due_at
        return min(due_at, self._reconciler.due_at, self._progress.due_at)

    async def _request_chores(self, reply: Reply) -> None:
        done = reply.source.chores.request()
        if reply.fetched.is_tripping:
            # Claiming on would only add to the failures. For one group's, the others do not wait.
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(done), _WAIT_FOR_A_BREAKER)

    def _on_failure(self, error: Exception) -> float:
        self._failures += 1
        self._completer.take_back(len(self._connections.flights))
        self._reconciler.on_fault()
        for source in self._sources:
            source.forget_position()
        self._monitor.on_fetch_failed(error)
        return monotonic() + retry_delay(self._failures)
