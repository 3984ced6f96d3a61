"""The worker's cycle: one call records what has finished and claims a job for each free slot.

Nothing is claimed ahead of need, so no job waits here where a pause cannot reach it.
"""

import asyncio
from collections.abc import Callable
from time import monotonic

from conveyor_pg._db.waiting import retry_delay
from conveyor_pg._notify.sleep_locks import Sleeper
from conveyor_pg._ops import claim as work
from conveyor_pg._ops.claim import Claim, Outcome
from conveyor_pg._ops.limits import tend_breakers
from conveyor_pg._ops.schedules import fire_due_schedules
from conveyor_pg.worker._lanes import Lanes
from conveyor_pg.worker._ledger import Ledger
from conveyor_pg.worker._notes import Notes
from conveyor_pg.worker._outcomes import given_back
from conveyor_pg.worker._state import Run, WorkerState

_CURSOR_LIFE = 0.1  # the longest that an older job which comes back can be passed over
_CROWDED_FOR = 0.02  # after a claim of several jobs, more are likely: poll, and spare the NOTIFY
_CHORE_RETRY = 0.25
_NEVER = float("inf")


class Fetcher:
    def __init__(
        self,
        state: WorkerState,
        lanes: Lanes,
        alarm: Sleeper,
        ledger: Ledger,
        start: Callable[[list[Claim]], list[Run]],
    ) -> None:
        self._state, self._lanes, self._link, self._alarm = state, lanes, lanes.main, alarm
        self._ledger, self._start = ledger, start
        self._cursor: Claim | None = None
        self._cursor_expires = 0.0
        self._next_due = _NEVER
        self._crowded_until = 0.0
        self._reconcile_at = 0.0
        self._nap = 0.0
        self._notes = Notes(state)
        self._unusable_schedules: set[str] = set()

    def wake(self) -> None:
        """Something has changed in the database, so look again from the head."""
        self._cursor_expires = 0
        self._state.bell.set()

    def reconcile_now(self) -> None:
        self._reconcile_at = 0
        self._state.bell.set()

    async def run(self) -> None:
        """Returns once the worker is closing and every outcome is on record."""
        state = self._state
        failures = 0
        while not (state.is_closing and self._ledger.is_empty and not failures):
            try:
                wake_at = await self._cycle()
            except Exception as error:
                # The call may have committed, and its reply may have named jobs for us.
                failures, self._reconcile_at = failures + 1, 0
                state.cut_off_at = state.cut_off_at or monotonic()
                state.report(error)
                is_hopeless = monotonic() - state.cut_off_at > state.lease.lease
                if state.is_draining and is_hopeless and not state.running:
                    state.gave_up = error
                    return
                if state.is_closing and self._ledger.is_empty:
                    return
                await state.bell.wait(retry_delay(failures))
                continue
            if failures:
                failures, state.cut_off_at = 0, None
                state.report_recovery()
            if state.is_closing and self._ledger.is_empty:
                return
            await asyncio.sleep(0)  # quick handlers all finish in this one turn of the loop
            await state.bell.wait(min(wake_at, self._next_due, self._reconcile_at) - monotonic())

    async def _cycle(self) -> float:
        """Returns the time to run again if nothing happens before then."""
        state = self._state
        now = monotonic()
        if now >= self._reconcile_at:
            # Also the safety net under a cancel's NOTIFY.
            self._reconcile_at = now + min(state.tick, max(state.poll_interval, 0.25))
            self._ledger.reconcile(await self._link.run(work.get_claims(state.lease)))
        if now >= self._cursor_expires or now >= self._next_due or state.is_draining:
            self._cursor, self._cursor_expires = None, _NEVER

        while state.pause_requests:  # in calls of their own, and before those jobs go back
            await self._pause_for_handlers()
        outcomes: list[Outcome] = self._ledger.outcomes_to_send()
        if not self._notes.is_empty:  # before the outcomes, whose claims they need
            await self._link.run(self._notes.flush())
        slots = self._ledger.free_slots() if state.is_accepting else 0
        cursor = self._cursor
        claims, unrecorded, next_due, chores_due, throttled_for = await self._lanes.fetch(
            outcomes, slots, cursor
        )
        # From the end of a scan from the head, which an old transaction can make slow.
        self._cursor_expires = min(self._cursor_expires, monotonic() + _CURSOR_LIFE)
        if next_due is not None:
            self._next_due = monotonic() + next_due
        if outcomes:
            self._ledger.settle(unrecorded)
        if claims:
            if large := [claim for claim in claims if claim.data is None]:
                await self._link.run(work.load_payloads(large))
            self._ledger.add(self._start(claims))
            self._alarm.found_work, self._nap = True, 0
        has_done_chores = chores_due and await self._do_chores()
        is_throttled_briefly = throttled_for is not None and throttled_for < 1
        if (
            state.is_draining
            and claims == []
            and self._ledger.is_empty
            and not is_throttled_briefly
        ):
            # An outcome or a chore may have made another job ready.
            state.is_closing |= not (outcomes or has_done_chores or next_due == 0)
            return now
        wake_at = self._plan_rest(claims, slots, cursor, throttled_for)
        return wake_at if self._notes.is_empty else min(wake_at, self._notes.due_at)

    async def _pause_for_handlers(self) -> None:
        requests = self._state.pause_requests[:]
        requests.sort(key=lambda request: request[1].seconds)
        for run, request in {run.claim.name: (run, request) for run, request in requests}.values():
            op = work.pause_from_handler(
                self._state.lease, run.claim, request.seconds, request.reason
            )
            if not await self._link.run(op):  # at least hold this job back
                run.outcome = given_back(run.claim, request.seconds)
        del self._state.pause_requests[: len(requests)]

    async def _do_chores(self) -> bool:
        queue_name = self._state.lease.queue_name
        has_tended = await self._link.run(tend_breakers(queue_name))
        has_fired = await self._link.run(fire_due_schedules(queue_name, self._unusable_schedules))
        if has_tended or has_fired:
            self.wake()
        else:  # someone else has it in hand, and we do not yet know when it is next due
            self._next_due = min(self._next_due, monotonic() + _CHORE_RETRY)
        return has_tended or has_fired

    def _plan_rest(
        self,
        claims: list[Claim] | None,
        slots: int,
        cursor: Claim | None,
        throttled_for: float | None,
    ) -> float:
        now = monotonic()
        if claims is None:  # a pause is committing, or our lease needs renewing
            return now + self._longer_nap()
        if len(claims) > 1 and throttled_for is None:
            self._crowded_until = now + _CROWDED_FOR
        if len(claims) == slots:  # full, paused or closing: a finished job is the next event
            self._cursor = claims[-1] if claims else cursor
            self._alarm.stay_awake()
            return now + self._state.poll_interval

        self._cursor = None
        if cursor is not None:  # a call with a cursor does not look at delayed jobs
            return now
        if now < self._crowded_until:
            self._alarm.stay_awake()
            return now + self._longer_nap()
        self._nap = 0
        self._alarm.sleep()
        return now + min(self._state.poll_interval, throttled_for or _NEVER)

    def _longer_nap(self) -> float:
        self._nap = min(0.05, self._nap * 2 or 0.001)
        return self._nap
