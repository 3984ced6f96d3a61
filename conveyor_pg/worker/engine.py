"""One run of one worker, on asyncio: it builds the parts, starts them, and shuts them down."""

import asyncio
import hashlib
import logging
import math
import os
import secrets
import socket
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

from conveyor_pg._database import Database
from conveyor_pg._db.lending import SharedConnection
from conveyor_pg._db.waiting import Wakeup
from conveyor_pg._event_loop import call_on, running_loop
from conveyor_pg._notify.pause_events import WorkerFollower
from conveyor_pg._notify.sleep_locks import Sleeper
from conveyor_pg._notify.watch import Candidate
from conveyor_pg._ops import Op, Wait
from conveyor_pg._ops.limits import tend_breakers
from conveyor_pg._ops.statistics import count_finished_jobs
from conveyor_pg._ops.workers import Lease, ServedQueue, forget_dead_workers, retire_worker
from conveyor_pg._sql import REVISION
from conveyor_pg.errors import ConveyorError
from conveyor_pg.values.events import Events, WorkerEvent
from conveyor_pg.values.job import current_job
from conveyor_pg.values.pauses import PauseChange
from conveyor_pg.worker import last_stall
from conveyor_pg.worker.completer import Completer
from conveyor_pg.worker.connections import ClaimConnections
from conveyor_pg.worker.draining import Drain, DrainingFetcher
from conveyor_pg.worker.executors.process.plan import Plan
from conveyor_pg.worker.fetcher import Fetcher
from conveyor_pg.worker.handlers import HandlerTable
from conveyor_pg.worker.health import Health, HealthMonitor
from conveyor_pg.worker.heartbeat import Heartbeat, Renewal
from conveyor_pg.worker.loader import Loader
from conveyor_pg.worker.maintenance import Chore, Chores, Maintenance
from conveyor_pg.worker.maintenance.announcer import Announcer
from conveyor_pg.worker.maintenance.expirer import Expirer
from conveyor_pg.worker.maintenance.group_sweeper import GroupSweeper
from conveyor_pg.worker.maintenance.history_pruner import HistoryPruner
from conveyor_pg.worker.maintenance.pruner import Pruner
from conveyor_pg.worker.maintenance.rescuer import Rescuer
from conveyor_pg.worker.maintenance.scheduler import Scheduler
from conveyor_pg.worker.maintenance.turns import Turn
from conveyor_pg.worker.own_loop import OwnLoop
from conveyor_pg.worker.pacing import Pacing
from conveyor_pg.worker.pause_state import PauseState
from conveyor_pg.worker.progress import ProgressWriter
from conveyor_pg.worker.reconciler import Reconciler
from conveyor_pg.worker.rotation import Rotation
from conveyor_pg.worker.runner import Runner
from conveyor_pg.worker.settings import Settings
from conveyor_pg.worker.slots import Slots
from conveyor_pg.worker.source import Source
from conveyor_pg.worker.step_writer import StepWriter

logger = logging.getLogger("conveyor_pg.worker")

_CLEANUP_SECONDS = 1.0  # for the `finally` of a handler that has been cancelled
_LAST_WRITE_SECONDS = 2.0  # for each of the last writes, if the database does not answer


def _served_queue(handlers: HandlerTable, is_draining: bool) -> ServedQueue:
    """A worker that closes once nothing can start does not wait for a batch to fill."""
    batches = {name: (b.size, 0 if is_draining else b.wait) for name, b in handlers.batches.items()}
    names, options = list(handlers.by_name), handlers.job_options
    return ServedQueue(handlers.queue_name, names or None, options or None, batches or None)


def _kind_of(lease: Lease) -> str:
    """Workers that have the same kind would take the same jobs."""
    takes = sorted(
        (q.queue_name, sorted(q.job_names or ()), sorted((q.batches or {}).items()))
        for q in lease.queues
    )
    return hashlib.sha256(repr((int(REVISION), takes)).encode()).hexdigest()[:16]


async def _succeed(service_round: Future[Exception | None]) -> None:
    if error := await asyncio.shield(asyncio.wrap_future(service_round)):
        raise error


class Engine:
    """`run` lasts from start to shutdown. The other methods may be called from any thread."""

    def __init__(
        self,
        database: Database,
        settings: Settings,
        handlers: dict[str, HandlerTable],
        events: Events,
        pause_state: PauseState,
        drain: Drain | None,
        plan: Plan | None,
    ) -> None:
        """With `drain`, it closes by itself once nothing more can start.

        With `plan`, handlers run in child processes.
        """
        self._drain, self._plan, self._pause_state = drain, plan, pause_state
        self._database, self._settings = database, settings
        self._handlers, self._events = handlers, events
        # With no URL or a bad schema, this raises in the caller of start().
        self._endpoint, self._schema = database.endpoint, database.schema
        self.lease = Lease(
            secrets.token_hex(6),
            [_served_queue(table, drain is not None) for table in handlers.values()],
            socket.gethostname(),
            os.getpid(),
            settings.concurrency,
            settings.lease,
            is_lifo=settings.is_lifo,
        )
        self.started: Future[None] = Future()
        self.stopped: Future[None] = Future()
        self._heartbeat = database.shared(Heartbeat, lambda: database.endpoint)
        self._maintenance = database.shared(Maintenance, lambda: database.endpoint)
        self._renewal = Renewal(self.lease, settings.heartbeat_interval)
        self._slots = Slots(settings.concurrency)
        self._monitor = HealthMonitor(self.lease.id, settings, self._slots, events)
        self._fetcher_wakeup, self._shutdown_wakeup = Wakeup(), Wakeup()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._release_at = math.inf

    @property
    def health(self) -> Health:
        if not self.started.done() or self.stopped.done():
            return "stopped"
        heartbeat = self._heartbeat.current
        return self._monitor.health(heartbeat.failure if heartbeat else None)

    @property
    def has_hung_handlers(self) -> bool:
        return self._monitor.has_hung_handlers

    @property
    def is_closing(self) -> bool:
        return self._slots.is_closing

    def set_paused(self, is_paused: bool) -> None:
        self._slots.is_paused = self.lease.paused_locally = is_paused
        self._wake(self._fetcher_wakeup)
        if heartbeat := self._heartbeat.current:
            heartbeat.poke()

    def emit(self, event: WorkerEvent) -> None:
        """Listeners run on the worker's loop, while there is one."""
        if self._loop is None or self.stopped.done() or self.lease.pid != os.getpid():
            self._events._emit(event)
        else:
            call_on(self._loop, self._events._emit, event)

    def on_interpreter_exit(self) -> None:
        if self.started.done():
            self._runner.is_interpreter_exiting = True

    def stop(self, timeout: float | None, is_blocking: bool = False) -> Op[None]:
        """Begins to close now, and returns the wait for the end. A second call can hurry it."""
        self._slots.is_closing = True
        if timeout is not None:
            self._release_at = min(self._release_at, monotonic() + timeout)
        self._wake(self._fetcher_wakeup)
        self._wake(self._shutdown_wakeup)
        return self.wait(is_blocking)

    def wait(self, is_blocking: bool = False, until: float = math.inf) -> Op[None]:
        if is_blocking and self._loop is not None and running_loop() is self._loop:
            return  # An event listener is asking, and would block the loop that it waits for.
        caller = current_job.get()
        if caller is not None and any(each.job is caller for _, each in self._slots.running()):
            return  # One of our own handlers is asking, and the shutdown is waiting for it.
        while not self.stopped.done() and (time_left := until - monotonic()) > 0:
            yield Wait(min(time_left, 1), self.stopped)

    def raise_if_gave_up(self) -> None:
        """Raises what kept it from starting, or a drain from finishing."""
        self.started.result()
        if isinstance(self._fetcher, DrainingFetcher) and self._fetcher.gave_up is not None:
            raise self._fetcher.gave_up

    def _wake_fetcher(self) -> None:
        self._wake(self._fetcher_wakeup)

    def _wake(self, wakeup: Wakeup) -> None:
        if self._loop is not None:
            call_on(self._loop, wakeup.set)

    async def run(self, inline_loop: OwnLoop | None = None) -> None:
        """With `inline_loop`, handlers run in the thread that runs that loop."""
        self._loop = asyncio.get_running_loop()
        self._build(inline_loop)
        try:
            await self._register()
            self.started.set_result(None)
            await self._work()
        except BaseException as error:
            if self.started.done():
                raise
            self.started.set_exception(error)
        finally:
            try:
                self._steps.close()
                self._runner.close()
                await self._unregister()
            finally:
                self._connections.close()
                self.mark_stopped()

    def mark_stopped(self) -> None:
        """Ends every wait for it. That is also needed if `run` is cancelled before its first line."""
        self._database.running_workers.pop(self, None)
        self.started.cancel()
        if not self.stopped.done():
            self.stopped.set_result(None)

    def _build(self, inline_loop: OwnLoop | None) -> None:
        settings, lease, events, slots = self._settings, self.lease, self._events, self._slots
        interval = settings.heartbeat_interval
        new_connection = partial(
            SharedConnection, self._endpoint, self._schema, max(2 * interval, 5)
        )
        self._connections = ClaimConnections(new_connection(), new_connection())
        self._completer = completer = Completer(lease.id, events, self._fetcher_wakeup.set)
        progress = ProgressWriter(lease.id, self._fetcher_wakeup.set)
        self._loader = Loader(self._connections.main, self._database.run)
        self._steps = StepWriter(lease.id, self._schema.name, self._connections, slots)
        self._runner = runner = Runner(
            lease.id,
            self._handlers,
            slots,
            self._loader,
            completer,
            progress.report,
            self._steps.ask,
            events,
            self._monitor,
            inline_loop,
        )
        self._follower = WorkerFollower(lease.id, self._on_pause_from_outside)
        self._sources = sources = [self._build_source(table) for table in self._handlers.values()]
        self._candidate = Candidate(
            _kind_of(lease),
            [source.sleeper for source in sources],
            is_paused=lambda: self._pause_state.is_from_outside,
            polls_often=settings.poll_interval <= 2,
        )
        kind: Callable[..., Fetcher] = Fetcher
        if self._drain is not None:
            own_chores = {source.name: self._build_chores(source) for source in sources}
            kind = partial(DrainingFetcher, self._drain, self._wake_fetcher, own_chores)
        # Reconciling is also the safety net under a cancel's NOTIFY, so it keeps up with the polls.
        reconcile_interval = min(interval, max(settings.poll_interval, 0.25))
        self._fetcher: Fetcher = kind(
            lease=lease,
            connections=self._connections,
            slots=slots,
            sources=sources,
            rotation=Rotation(sources, settings.weights) if sources[1:] else None,
            runner=runner,
            completer=completer,
            progress=progress,
            reconciler=Reconciler(
                lease,
                reconcile_interval,
                slots,
                runner,
                completer,
                lambda: self._connections.main.losses,
            ),
            monitor=self._monitor,
            wakeup=self._fetcher_wakeup,
            candidate=self._candidate,
        )

    def _on_pause_from_outside(self, change: PauseChange) -> None:
        self._pause_state.on_change(change)
        for source in self._sources:
            source.sleeper.on_wake()

    def _build_source(self, handlers: HandlerTable) -> Source:
        loop = asyncio.get_running_loop()
        source = Source(
            handlers.queue_name, Pacing(self._settings.poll_interval), self._fetcher_wakeup.set
        )

        def wake() -> None:
            self._candidate.on_wake()
            call_on(loop, source.look_from_the_head)

        source.sleeper = Sleeper(
            source.name,
            on_wake=wake,
            on_cancel=lambda: call_on(loop, self._fetcher.check_for_cancels),
        )
        source.chores = self._build_chores(source)
        return source

    def _build_chores(self, source: Source) -> Chores:
        settings, queue_name = self._settings, source.name
        # It is periodic too, as a worker with no free slot seldom fetches.
        expirer = Expirer(queue_name)
        turn = partial(Turn, self.lease.id, interval=settings.heartbeat_interval)
        periodic: dict[Turn, list[Chore]] = {
            turn(partial(self._name_turn, queue_name)): [
                Rescuer(queue_name, self._events, self._seconds_connected),
                partial(count_finished_jobs, queue_name),
                Pruner(queue_name, settings.retention, settings.heartbeat_interval),
                GroupSweeper(queue_name),
                expirer,
            ]
        }
        if queue_name == self.lease.queue_name:
            periodic[turn(lambda: "__all__")] = [HistoryPruner(), forget_dead_workers]
        return Chores(
            periodic=periodic,
            on_request=[
                partial(tend_breakers, queue_name),
                Scheduler(queue_name),
                Announcer(queue_name, self._events),
                expirer,
            ],
            interval=settings.heartbeat_interval,
            wake_worker=source.look_from_the_head,
            report=partial(self._monitor.on_chores_done, queue_name),
        )

    def _name_turn(self, queue_name: str) -> str:
        """A worker that may not rescue yet must not take the turn from those that may."""
        is_new = self._seconds_connected() < 3 * self._settings.heartbeat_interval
        return f"{queue_name} {sorted(self._settings.retention.items())}{' new' if is_new else ''}"

    def _seconds_connected(self) -> float:
        """For how long heartbeats have reached the database without a break."""
        heartbeat = self._heartbeat.current
        if heartbeat and self._drain:
            heartbeat.poke()  # A drain is waiting on the answer, which grows only with each beat.
        return heartbeat.seconds_connected() if heartbeat else 0

    async def _register(self) -> None:
        """Joins the store's services, and returns once the lease exists and wake-ups can arrive."""
        await self._connections.main.check()
        if self._plan is not None:
            size, wake = self._settings.concurrency, self._fetcher_wakeup.set
            await self._runner.start_processes(self._plan, size, wake)
            self._monitor.on_loop_turn()
        # The listener is ready before the lease exists, so it hears of every pause of this worker.
        listener = self._database.listener.join(self._follower)
        self._candidate.on_change = self._database.listener.join(self._candidate).poke
        for source in self._sources:
            source.sleeper.on_change = listener.poke
            last_stall.on_free.add(source.sleeper.on_wake)
        first_rounds = [listener.next_round()]
        # A drain does its chores itself, but a long one needs rescue and retention on the way.
        if self._drain is None or not self._drain.is_one_at_a_time:
            for source in self._sources:
                maintenance = self._maintenance.join(source.chores)
                source.chores.wake_service = maintenance.poke
            first_rounds.append(maintenance.next_round())
        for first_round in first_rounds:
            await _succeed(first_round)
        await _succeed(self._heartbeat.join(self._renewal).next_round())
        noun, names = "queues" if self._sources[1:] else "queue", map(repr, self._handlers)
        logger.info("worker %s started on %s %s", self.lease.id, noun, ", ".join(names))

    async def _work(self) -> None:
        fetching = asyncio.create_task(self._fetcher.run())
        fetching.add_done_callback(lambda _: self._shutdown_wakeup.set())
        try:
            while not fetching.done() and (time_left := self._time_before_release()) > 0:
                self._monitor.on_loop_turn()
                self._database.close_unused()
                await self._shutdown_wakeup.wait(min(self._settings.heartbeat_interval, time_left))
        finally:
            self._slots.is_closing = True
            self._monitor.on_shutdown()
            if fetching.cancelled() or fetching.cancelling():
                # The loop is ending, and has cancelled every task, the handlers among them.
                await asyncio.wait([fetching])
                self._completer.forgive_cancellations()
                fetching = asyncio.create_task(self._fetcher.run())
            if running := len(self._slots.calls):
                logger.warning("worker %s is releasing %d running jobs", self.lease.id, running)
            await self._runner.release_all(_CLEANUP_SECONDS)
            self._fetcher_wakeup.set()
            await asyncio.wait([fetching], timeout=_LAST_WRITE_SECONDS)
            await self._connections.stop(
                fetching, self._loader.task, self._steps.task, self._steps.second_task
            )

    def _time_before_release(self) -> float:
        """A shutdown that has a time limit does not wait for handlers that have hung."""
        is_all_hung = 0 < len(self._slots.calls) == self._monitor.count_hung_calls()
        return 0 if is_all_hung and self._release_at < math.inf else self._release_at - monotonic()

    async def _unregister(self) -> None:
        if self._drain is not None:
            self._drain.leave(self._wake_fetcher)
        listener = self._database.listener
        leaving: list[Future[Any]] = [self._heartbeat.leave(self._renewal)]
        for source in self._sources:
            source.sleeper.stay_awake()
            last_stall.on_free.discard(source.sleeper.on_wake)
        # Only the last departure is awaited, as a service that stops leaves earlier ones unanswered.
        leaving.append([self._maintenance.leave(source.chores) for source in self._sources][-1])
        listener.leave(self._candidate)
        leaving.append(listener.leave(self._follower))
        await asyncio.wait([asyncio.wrap_future(each) for each in leaving], timeout=1)
        retiring = asyncio.create_task(self._retire())
        await asyncio.wait([retiring], timeout=_LAST_WRITE_SECONDS)
        await self._connections.stop(retiring)

    async def _retire(self) -> None:
        # With no lease, any job that is still in our name is rescued without the usual wait.
        with suppress(ConveyorError):
            await self._connections.main.run(retire_worker(self.lease))
            logger.info("worker %s stopped", self.lease.id)
