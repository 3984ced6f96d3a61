"""One life of one worker, on asyncio: wires the parts together, starts them and stops them."""

import asyncio
import math
from concurrent.futures import Future
from contextlib import suppress
from time import monotonic
from typing import Any, Literal

from conveyor_pg._database import Database
from conveyor_pg._db.dedicated import DedicatedConnection
from conveyor_pg._db.waiting import Wakeup
from conveyor_pg._event_loop import call_on, running_loop
from conveyor_pg._notify.sleep_locks import Sleeper
from conveyor_pg._ops import Op, Wait
from conveyor_pg._ops import claim as work
from conveyor_pg.errors import ConveyorError
from conveyor_pg.values.job import current_job
from conveyor_pg.worker._executor import Executor
from conveyor_pg.worker._fetcher import Fetcher
from conveyor_pg.worker._handlers import Routes
from conveyor_pg.worker._heartbeat import Heartbeat
from conveyor_pg.worker._lanes import Lanes
from conveyor_pg.worker._ledger import Ledger
from conveyor_pg.worker._state import Interrupted, WorkerState, logger
from conveyor_pg.worker._upkeep import Upkeep

Health = Literal["ok", "no-database", "stuck", "stopped"]

_CLEANUP_SECONDS = 1.0  # for a stopped handler's `finally`
_FAREWELL_SECONDS = 2.0  # for each of the last writes, if the database does not answer


class Engine:
    """`run` is the whole life. The other methods may be called from any thread."""

    def __init__(
        self,
        database: Database,
        state: WorkerState,
        routes: Routes,
        retention: dict[str, float | None],
    ) -> None:
        self.state = state
        self._params = database.params  # with no URL, this raises in the caller of start()
        self.started: Future[None] = Future()
        self.stopped: Future[None] = Future()
        self._database, self._routes, self._retention = database, routes, retention
        self._heartbeats = database.shared(Heartbeat, lambda: database.params)
        self._bell = Wakeup()
        self._stop_at = math.inf
        self._turned_at = monotonic()

    @property
    def health(self) -> Health:
        if self.stopped.done() or not self.started.done():
            return "stopped"
        if monotonic() - self._turned_at > self.state.lease.lease:
            return "stuck"
        return "ok" if self.state.cut_off_at is None else "no-database"

    def check(self) -> None:
        """After `run`: raises what kept it from starting, or a drain from finishing."""
        self.started.result()
        if self.state.gave_up is not None:
            raise self.state.gave_up

    def set_paused(self, is_paused: bool) -> None:
        self.state.lease.paused_locally = is_paused
        self.state.ring_from_any_thread()
        if heartbeat := self._heartbeats.current:
            heartbeat.poke()

    def stop(self, timeout: float | None, is_blocking: bool = False) -> Op[None]:
        """Begins to close now, and returns the wait for the end. A second call can hurry it."""
        self.state.is_closing = True
        self._stop_at = min(self._stop_at, math.inf if timeout is None else monotonic() + timeout)
        self.state.ring_from_any_thread()
        if self.state.loop is not None:
            call_on(self.state.loop, self._bell.set)
        return self.wait(is_blocking)

    def wait(self, is_blocking: bool = False) -> Op[None]:
        if is_blocking and self.state.loop is not None and running_loop() is self.state.loop:
            return  # an event listener is asking, and would block the loop that it waits for
        job = current_job.get()
        if job is not None and job._attempt in self.state.running:
            return  # one of our own handlers is asking, and we are waiting for it
        while not self.stopped.done():
            yield Wait(1, self.stopped)

    async def run(self) -> None:
        self.state.loop = loop = asyncio.get_running_loop()
        state, database = self.state, self._database
        link, extra = (
            DedicatedConnection(self._params, database.schema, max(2 * state.tick, 5))
            for _ in range(2)
        )
        lanes = Lanes(state.lease, link, extra)
        executor = Executor(state, self._routes)
        alarm = Sleeper(
            state.lease.queue_name,
            lambda: call_on(loop, fetcher.wake),
            lambda: call_on(loop, fetcher.reconcile_now),
        )
        fetcher = Fetcher(state, lanes, alarm, Ledger(state, executor.stop), executor.start)
        try:
            await link.connect()
            heartbeat = self._heartbeats.join(state)
            listener = database.listener.join(alarm)
            alarm.on_change = listener.poke
            for first_round in (heartbeat.next_round(), listener.next_round()):
                if error := await asyncio.shield(asyncio.wrap_future(first_round)):
                    raise error
            upkeep = Upkeep(state, link, heartbeat.observed, self._retention)
            logger.info("worker %s started on queue %r", state.lease.id, state.lease.queue_name)
            self.started.set_result(None)
            await self._serve(lanes, executor, fetcher, upkeep)
        except BaseException as error:
            if self.started.done():
                raise
            self.started.set_exception(error)
        finally:
            try:
                executor.close()
                await self._leave(link, alarm)
            finally:
                link.close()
                extra.close()
                database.running_workers.pop(self, None)
                self.stopped.set_result(None)

    async def _serve(
        self, lanes: Lanes, executor: Executor, fetcher: Fetcher, upkeep: Upkeep
    ) -> None:
        fetching = asyncio.create_task(fetcher.run())
        chores = asyncio.create_task(upkeep.run())
        fetching.add_done_callback(lambda _: self._bell.set())
        try:
            while not fetching.done() and monotonic() < self._stop_at:
                self._turned_at = monotonic()
                await self._bell.wait(min(self.state.tick, self._stop_at - monotonic()))
        finally:
            self.state.is_closing, self._turned_at = True, math.inf  # the rest is bounded in time
            if fetching.cancelled() or fetching.cancelling():
                # The loop is ending, and has cancelled every task, the handlers among them.
                await asyncio.wait([fetching])
                executor.forgive_cancellations()
                fetching = asyncio.create_task(fetcher.run())
            await self._release_jobs(executor, fetching)
            lanes.extra.sever()
            await lanes.main.stop(fetching, chores)

    async def _release_jobs(self, executor: Executor, fetching: asyncio.Task[None]) -> None:
        """The grace period is over: what still runs goes back, its attempt unspent."""
        running = self.state.running
        if running:
            logger.warning(
                "worker %s is releasing %d running jobs", self.state.lease.id, len(running)
            )
        for run in running:
            executor.stop(run, Interrupted())
        if tasks := [run.task for run in running if run.task is not None]:
            await asyncio.wait(tasks, timeout=_CLEANUP_SECONDS)
        for run in list(running):
            executor.abandon(run)
        self.state.bell.set()
        await asyncio.wait([fetching], timeout=_FAREWELL_SECONDS)

    async def _leave(self, link: DedicatedConnection, alarm: Sleeper) -> None:
        alarm.stay_awake()
        database = self._database
        await _briefly(database.listener.leave(alarm), self._heartbeats.leave(self.state))
        retiring = asyncio.create_task(self._retire(link))
        await asyncio.wait([retiring], timeout=_FAREWELL_SECONDS)
        await link.stop(retiring)

    async def _retire(self, link: DedicatedConnection) -> None:
        # With no lease, anything that is still in our name is rescued without the usual wait.
        with suppress(ConveyorError):
            await link.run(work.retire_worker(self.state.lease))
            logger.info("worker %s stopped", self.state.lease.id)


async def _briefly(*futures: Future[Any]) -> None:
    await asyncio.wait([asyncio.wrap_future(future) for future in futures], timeout=1)
