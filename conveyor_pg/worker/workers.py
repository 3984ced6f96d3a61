"""Workers. There is one engine, on asyncio; `Worker` runs it on a thread of its own."""

import asyncio
import atexit
import os
import signal
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import ClassVar, Generic, Literal, TypeVar

from conveyor_pg import _checks
from conveyor_pg._event_loop import running_loop
from conveyor_pg._greenlets import threads_patched_by
from conveyor_pg.client.async_store import AsyncStore
from conveyor_pg.client.definitions import Backoff, check_backoff
from conveyor_pg.client.store import Store, check_store
from conveyor_pg.errors import InvalidValue
from conveyor_pg.values.events import Events, WorkerEvent
from conveyor_pg.values.middleware import Middleware, check_middleware
from conveyor_pg.values.options import Duration
from conveyor_pg.worker.child import refuse_to_start_a_worker
from conveyor_pg.worker.draining import Drain
from conveyor_pg.worker.engine import Engine
from conveyor_pg.worker.executors.process.plan import Plan, make_plan
from conveyor_pg.worker.handlers import Handlers
from conveyor_pg.worker.health import Health
from conveyor_pg.worker.isolation import check_isolation
from conveyor_pg.worker.lifecycle import SHUTDOWN_TIMEOUT, AsyncLifecycle, Lifecycle, Member
from conveyor_pg.worker.own_loop import OwnLoop
from conveyor_pg.worker.pause_state import PauseState
from conveyor_pg.worker.queues import check_queues, tables_by_queue
from conveyor_pg.worker.settings import Settings

_Store = TypeVar("_Store", Store, AsyncStore)


class _BaseWorker(Generic[_Store]):
    _store_type: ClassVar[type]
    queue_name: str
    """The first of `queue_names`."""
    queue_names: list[str]
    store: _Store
    concurrency: int
    events: Events
    middleware: list[Middleware]
    """Read, with the store's, at each start."""

    def __init__(
        self,
        queue_name: str | Sequence[str] | Mapping[str, int],
        handler: Handlers,
        *,
        store: _Store,
        concurrency: int = 1,
        lease: Duration = 30,
        poll_interval: Duration = 1,
        retention: Duration | None = "24h",
        failed_retention: Duration | None = None,
        retry_delay: Backoff | None = None,
        middleware: Iterable[Middleware] = (),
        lifo: bool = False,
        isolation: Literal["thread", "process"] = "thread",
        max_jobs_per_process: int | None = None,
        max_memory: int | str | None = None,
        kill_after: Duration | None = None,
    ) -> None:
        check_store(self, store, self._store_type)
        self.queue_names, weights = check_queues(queue_name)
        self.queue_name = self.queue_names[0]
        self.store = store
        self.concurrency = _checks.integer("concurrency", concurrency, 1, 10_000)
        self.events = Events(
            "active", "completed", "failed", "stalled", "error", "paused", "resumed"
        )
        self.middleware = check_middleware(middleware)
        # A child process builds the same table from the same arguments.
        self._build_handlers = partial(
            tables_by_queue, self.queue_names, handler, check_backoff(retry_delay)
        )
        self._handlers = self._build_handlers()
        self._isolation = check_isolation(isolation, max_jobs_per_process, max_memory, kill_after)
        kept_for = {
            "completed": _checks.optional_seconds("retention", retention),
            "cancelled": _checks.optional_seconds("retention", retention),
            "failed": _checks.optional_seconds("failed_retention", failed_retention),
        }
        self._settings = Settings(
            weights,
            self.concurrency,
            _checks.seconds("lease", lease, at_least=0.25),
            _checks.seconds("poll_interval", poll_interval, at_least=0.001),
            {state: seconds for state, seconds in kept_for.items() if seconds is not None},
            _checks.flag("lifo", lifo),
        )
        self._pause_state = PauseState(self._emit)
        self._engine: Engine | None = None
        self._members: Sequence[Member] = [self]

    @property
    def id(self) -> str | None:
        """Its name in `store.get_workers()`: None until it starts, and new at every start."""
        return self._engine.lease.id if self._engine else None

    @property
    def is_paused(self) -> bool:
        """Whether `pause()` is in force."""
        return self._pause_state.is_local

    @property
    def health(self) -> Health:
        """One of "ok", "no-database", "refused" by the server, "stuck" and "stopped"."""
        is_ours = self._engine is not None and self._engine.lease.pid == os.getpid()
        return self._engine.health if self._engine and is_ours else "stopped"

    def pause(self) -> None:
        """Stop this worker from taking jobs. Active jobs finish, and other workers carry on."""
        self._set_paused(True)

    def resume(self) -> None:
        """Undo `pause()`."""
        self._set_paused(False)

    def _set_paused(self, is_paused: bool) -> None:
        if self._engine is not None:
            self._engine.set_paused(is_paused)
        self._pause_state.set_local(is_paused)

    def _emit(self, event: WorkerEvent) -> None:
        self._engine.emit(event) if self._engine else self.events._emit(event)

    def _launch(self, drain: Drain | None) -> Engine:
        """Starts an engine, unless one is running in this process."""
        if self._engine is not None and self._engine in self.store._database.running_workers:
            if self._engine.is_closing:
                raise InvalidValue("this worker is still closing: wait for close() to return")
            if drain is not None:
                raise InvalidValue("this worker is running already: close it to use until_empty")
            return self._engine
        self._spawn(engine := self._new_engine(self.concurrency, drain))
        return engine

    def _draining_engine(self) -> Engine:
        if self._engine in self.store._database.running_workers:
            raise InvalidValue("this worker is running already: close it before drain()")
        return self._new_engine(1, Drain(is_one_at_a_time=True))

    def _new_engine(self, concurrency: int, drain: Drain | None) -> Engine:
        refuse_to_start_a_worker()
        if library := threads_patched_by():
            raise InvalidValue(
                f"a worker needs real threads, but {library} has patched them: run it in a process "
                "that is not monkey-patched, such as `conveyor-pg worker`. Adding jobs works here"
            )
        database = self.store._database
        settings = self._settings._replace(concurrency=concurrency)
        middleware = check_middleware([*self.store.middleware, *self.middleware])
        for each in middleware:
            each._listen_to(self.events)
        handlers = {name: table.wrapped_in(middleware) for name, table in self._handlers.items()}
        plan = None if drain and drain.is_one_at_a_time else self._plan_processes(middleware)
        self._engine = engine = Engine(
            database, settings, handlers, self.events, self._pause_state, drain, plan
        )
        self._pause_state.on_start(engine.lease.id)
        engine.set_paused(self.is_paused)
        database.running_workers[engine] = partial(engine.stop, SHUTDOWN_TIMEOUT)
        return engine

    def _plan_processes(self, middleware: list[Middleware]) -> Plan | None:
        if self._isolation is None:
            return None
        if self.store._database.is_redirected:
            raise InvalidValue(
                "store.using() does not reach a child process, whose handlers would use the real "
                "database: call drain(), or name the test's database in the environment"
            )
        for each in middleware:
            each._check_can_isolate()
        return make_plan(self._isolation, self._handlers, self._build_handlers, middleware)

    def _spawn(self, engine: Engine) -> None:
        raise NotImplementedError


class Worker(_BaseWorker[Store], Lifecycle):
    """Runs the jobs of one queue or of several, at most `concurrency` at a time.

        worker = Worker("emails", send, store=store, concurrency=10)
        worker.run()

    Several queues share the slots. In a list, `["critical", "default"]`, an earlier queue is always
    preferred. A mapping, `{"critical": 6, "default": 3}`, gives each a weight.

    `handler` is a function of the job, a mapping from job names to functions, or a list of
    definitions; with the last two, other names are left for other workers. A `def` handler runs in
    a thread, and an `async def` one on the worker's event loop. What it returns is the job's result.

    If the worker is silent for `lease`, its jobs go to other workers. `poll_interval` is only the
    safety net under NOTIFY. The worker deletes its queue's completed and cancelled jobs after
    `retention`, and failed ones after `failed_retention`; None keeps them.
    `retry_delay(job, error)` may return the wait before a retry, in place of the job's backoff.

    With `isolation="process"`, each slot has a child process, which imports the handlers. One that
    is asked to stop is killed after `kill_after`, by default a second. A child is replaced after
    `max_jobs_per_process` jobs, or when it uses more than `max_memory`, such as "1GiB".
    With `lifo`, the newest jobs of each priority go first.
    """

    _store_type = Store

    def drain(self) -> None:
        """Run the jobs that are due, one at a time and in this thread, and return when none is left."""
        if running_loop() is not None:
            raise InvalidValue(
                "Worker.drain() would block this event loop: use AsyncWorker, or asyncio.to_thread"
            )
        engine, loop = self._draining_engine(), OwnLoop()
        with self._closing_on_os_signals(SHUTDOWN_TIMEOUT, signal.SIGTERM):
            loop.run(engine.run(loop))
        engine.raise_if_gave_up()

    def _spawn(self, engine: Engine) -> None:
        def live() -> None:
            try:
                OwnLoop().run(engine.run())
            finally:
                atexit.unregister(close_at_exit)
                _in_background.discard(engine)

        def close_at_exit() -> None:
            # The first of these hooks stops every worker, so that their timeouts do not add up.
            for each in [each for each in list(_in_background) if each.lease.pid == os.getpid()]:
                each.on_interpreter_exit()
                each.stop(SHUTDOWN_TIMEOUT)
            self.close()

        _in_background.add(engine)
        atexit.register(close_at_exit)
        threading.Thread(target=live, name="conveyor-worker", daemon=True).start()


class AsyncWorker(_BaseWorker[AsyncStore], AsyncLifecycle):
    """`Worker`, on the caller's event loop: `await worker.run()`."""

    _store_type = AsyncStore

    async def drain(self) -> None:
        """Run the jobs that are due, one at a time, and return when none is left."""
        engine = self._draining_engine()
        await engine.run()
        engine.raise_if_gave_up()

    def _spawn(self, engine: Engine) -> None:
        _tasks.add(task := asyncio.create_task(engine.run(), name="conveyor-worker"))
        task.add_done_callback(_tasks.discard)
        task.add_done_callback(lambda _: engine.mark_stopped())


_in_background: set[Engine] = set()
_tasks: set[asyncio.Task[None]] = set()  # the loop keeps only weak references
_Worker = TypeVar("_Worker", Worker, AsyncWorker)


def _check_members(workers: tuple[_Worker, ...], kind: type) -> tuple[_Worker, ...]:
    if not workers:
        raise InvalidValue("a group needs at least one worker")
    for worker in workers:
        if not isinstance(worker, kind):
            raise _checks.wrong_type("each member of this group", kind.__name__, worker)
    return workers


class WorkerGroup(Lifecycle):
    """Workers that start and close together: `WorkerGroup(emails, reports).run()`."""

    def __init__(self, *workers: Worker) -> None:
        self._members = self.workers = _check_members(workers, Worker)


class AsyncWorkerGroup(AsyncLifecycle):
    """`WorkerGroup` for `AsyncWorker`."""

    def __init__(self, *workers: AsyncWorker) -> None:
        self._members = self.workers = _check_members(workers, AsyncWorker)
