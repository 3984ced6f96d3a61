"""Everything that one store holds open. A sync store and its async twin share one of these."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from conveyor_pg import _checks
from conveyor_pg._db import borrowed
from conveyor_pg._db.async_pool import AsyncPool
from conveyor_pg._db.drivers import drive, drive_async
from conveyor_pg._db.endpoint import Endpoint, Url, connection_params
from conveyor_pg._db.pool import Pool
from conveyor_pg._db.service import S, SharedService
from conveyor_pg._event_loop import running_loop
from conveyor_pg._notify.job_events import JobSubscription
from conveyor_pg._notify.listener import Listener
from conveyor_pg._notify.pause_events import PauseSubscription
from conveyor_pg._notify.subscription import Subscription, on_events_thread
from conveyor_pg._ops import Op, Rows, Statement, T, Wait
from conveyor_pg._sql import Schema
from conveyor_pg.errors import ConveyorError, InvalidValue
from conveyor_pg.values.events import Listener as EventListener
from conveyor_pg.values.events import check_listener
from conveyor_pg.values.target import Target

_inherited: list[object] = []  # what a parent process opened, kept from the garbage collector


class _Opened:
    """What one process has opened for a store."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = threading.Lock()
        self.endpoint: Endpoint | None = None
        self.pool: Pool | None = None
        self.async_pools: dict[asyncio.AbstractEventLoop, AsyncPool] = {}
        self.services: dict[object, SharedService[Any]] = {}
        self.running_workers: dict[object, Callable[[bool], Op[None]]] = {}
        self.in_children: dict[int, _Opened] = {}


class Database:
    is_redirected = False

    def __init__(self, url: Url, schema: str | None, pool_size: int, listen_url: Url) -> None:
        self._pool_size = _checks.integer("pool_size", pool_size, 1, 10_000)
        self._configure(url, schema, listen_url)

    def _configure(self, url: Url, schema: str | None, listen_url: Url) -> None:
        for given in (url, listen_url):
            if given is not None and not callable(given):
                connection_params(given)  # A bad URL is refused now, not at first use.
        self._url, self._listen_url = url, listen_url
        self._schema = None if schema is None else Schema(schema)
        self._last_opened = _Opened()

    @property
    def _opened(self) -> _Opened:
        """A forked child starts afresh. It goes by the pid, since uWSGI forks without Python's hooks."""
        opened, pid = self._last_opened, os.getpid()
        if opened.pid != pid:
            _inherited.append(opened)
            # With setdefault, two threads that notice at once end up with the same one.
            opened = self._last_opened = opened.in_children.setdefault(pid, _Opened())
        return opened

    @property
    def endpoint(self) -> Endpoint:
        """Made when first needed, which may be after the application has loaded its settings."""
        opened = self._opened
        opened.endpoint = endpoint = opened.endpoint or Endpoint(self._url)
        return endpoint

    @property
    def listen_endpoint(self) -> Endpoint:
        return self.endpoint if self._listen_url is None else Endpoint(self._listen_url)

    @property
    def schema(self) -> Schema:
        """If none was given, it is read from the environment when first needed."""
        if self._schema is None:
            self._schema = Schema()
        return self._schema

    @property
    def listener(self) -> SharedService[Listener]:
        return self.shared(Listener, lambda: self.listen_endpoint)

    @property
    def running_workers(self) -> dict[object, Callable[[bool], Op[None]]]:
        """For each running worker, a function that starts to close it and returns the wait for that."""
        return self._opened.running_workers

    @contextmanager
    def redirected(self, url: str, schema: str | None) -> Iterator[None]:
        """Uses another database inside the block, and closes whatever the block opened."""
        if self.running_workers:
            raise InvalidValue("this store has running workers: close them before you move it")
        before = vars(self) | {"is_redirected": self.is_redirected}
        self._configure(url, schema, None)
        self.is_redirected = True
        try:
            yield
        finally:
            try:
                self.run(self.close())
                for pool in self._opened.async_pools.values():
                    pool.close_from_outside()
            finally:
                vars(self).update(before)

    def shared(
        self, kind: Callable[[Endpoint, Schema], S], endpoint: Callable[[], Endpoint]
    ) -> SharedService[S]:
        """This store's one service of a kind, such as its listener or its heartbeat."""
        service = SharedService(lambda: kind(endpoint(), self.schema))
        return self._opened.services.setdefault(kind, service)

    def run(self, op: Op[T], connection: object = None) -> T:
        if connection is None:
            return drive(op, self._execute)
        return drive(op, borrowed.execute_on(connection, self.schema))

    async def run_async(self, op: Op[T], connection: object = None) -> T:
        if connection is None:
            return await drive_async(op, self._execute_async)
        return await drive_async(op, borrowed.execute_on_async(connection, self.schema))

    def close_unused(self) -> None:
        if pool := self._opened.pool:
            pool.close_unused()

    def _execute(self, step: Statement) -> Rows:
        opened = self._opened
        if (pool := opened.pool) is None or pool.failure:
            with opened.lock:
                if opened.pool is None or opened.pool.failure:
                    opened.pool = Pool(self.endpoint, self.schema, self._pool_size)
                pool = opened.pool
        return pool.execute(step)

    def _execute_async(self, step: Statement) -> Awaitable[Rows]:
        opened, loop = self._opened, asyncio.get_running_loop()
        pool = opened.async_pools.get(loop)
        if pool is None or pool.failure:
            pool = AsyncPool(self.endpoint, self.schema, self._pool_size)
            with opened.lock:
                pools = opened.async_pools | {loop: pool}
                for ended in [each for each in pools if each.is_closed()]:
                    pools.pop(ended).close_from_outside()
                opened.async_pools = pools
        return pool.execute(step)

    def subscribe(
        self,
        queue_name: str | None,
        listener: EventListener,
        loop: asyncio.AbstractEventLoop | None,
    ) -> Subscription:
        check_listener(listener)
        target = Target.parse(queue_name)
        subscription = PauseSubscription(target, listener, loop, self.listener.leave)
        self.listener.join(subscription)
        return subscription

    def watch(
        self,
        queue_name: str,
        listener: EventListener,
        job_id: int | None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> JobSubscription:
        subscription = JobSubscription(Target(queue_name), listener, loop, self.listener.leave)
        subscription.job_id = job_id
        self.listener.join(subscription)
        return subscription

    def start_watching(
        self, queue_name: str, listener: EventListener, job_id: int | None, is_async: bool
    ) -> Op[Subscription]:
        """Returns once the database knows of the subscriber."""
        check_listener(listener)
        job_id = None if job_id is None else _checks.job_id(job_id)
        subscription = self.watch(
            queue_name, listener, job_id, running_loop() if is_async else None
        )
        try:
            service = self.listener.current
            assert service is not None
            registered = service.next_round()
            yield Wait(60, registered)
            if error := registered.result(0):
                raise error
            if not service.can_listen:
                raise ConveyorError(
                    "behind a transaction pooler, watching jobs takes a direct listen_url="
                )
        except BaseException:
            subscription.close()
            raise
        return subscription

    def with_events(self, change: Op[T]) -> Op[T]:
        """Makes a change to pauses or limits, then waits until this store's subscribers hear it."""
        result = yield from change
        yield from self._flush_events()
        return result

    def _flush_events(self) -> Op[None]:
        listener = self.listener.current
        if listener is not None and listener.pause_subscriptions() and not on_events_thread():
            yield Wait(1, listener.flush())

    def close(self, is_blocking: bool = True) -> Op[None]:
        """Closes all but the async pools. A later call opens what it needs again."""
        for closing in [begin(is_blocking) for begin in list(self.running_workers.values())]:
            yield from closing
        yield from self._flush_events()
        if listener := self.listener.current:
            for subscription in listener.subscriptions():
                subscription.close()
            if not listener.members:
                yield Wait(1, listener.stopped)
        opened = self._opened
        with opened.lock:
            pool, opened.pool = opened.pool, None
            opened.endpoint = opened.endpoint if opened.running_workers else None
        if pool is not None:
            pool.close()

    async def close_async(self) -> None:
        await self.run_async(self.close(is_blocking=False))
        if pool := self._opened.async_pools.pop(asyncio.get_running_loop(), None):
            await pool.close()
