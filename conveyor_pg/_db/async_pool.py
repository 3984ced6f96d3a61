"""The pools behind a store's async calls, one for each event loop.

psycopg-pool does not serve here. It hides a failed connect behind a timeout, and on Python 3.11 it can
lose a cancellation, which keeps `asyncio.run` from ending.
"""

import asyncio
import os
import weakref
from collections import deque
from collections.abc import Awaitable
from copy import copy
from time import monotonic
from typing import Any

import psycopg

from conveyor_pg._db import drivers, pool
from conveyor_pg._db.endpoint import Endpoint, translate
from conveyor_pg._db.session import begin_setup, finish_setup, is_alive, split_role
from conveyor_pg._db.sharing import AsyncSharing, LateStatement
from conveyor_pg._event_loop import call_on
from conveyor_pg._ops import Rows, Statement
from conveyor_pg._sql import Schema
from conveyor_pg.errors import ConveyorError

Connection = psycopg.AsyncConnection[Any]

_REST_IF_REFUSED = 1.0


class AsyncPool:
    """Callers are served in turn. A task opens the connections, so a caller takes whichever comes first."""

    def __init__(self, endpoint: Endpoint, schema: Schema, size: int) -> None:
        self._endpoint, self._schema, self._size = endpoint, schema, size
        self._loop = asyncio.get_running_loop()
        self._idle: deque[tuple[Connection, float]] = deque()  # The longest unused is first.
        self._waiters: deque[asyncio.Future[Connection | None]] = deque()
        self._open: set[Connection] = set()
        self._opener: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._sharing = AsyncSharing(size)
        self.failure: ConveyorError | None = None
        """Why the pool is finished. Its callers get this, and the next call makes a new pool."""
        weakref.finalize(self, pool.close_idle, self._idle, os.getpid())

    def execute(self, step: Statement) -> Awaitable[Rows]:
        return self._send(step) if step.share is None else self._sharing.execute(step, self._send)

    async def _send(self, step: Statement | LateStatement) -> Rows:
        connection = await self._get()
        task = asyncio.current_task()
        cancellations = task.cancelling() if task else 0
        try:
            ready = step() if callable(step) else step
            rows = await drivers.execute_async(connection, ready, self._schema) if ready else []
        except psycopg.Error as error:
            raise pool.translate_failure(error, connection, self._schema) from error
        finally:
            self._put(connection)
        if task and task.cancelling() > cancellations:
            raise asyncio.CancelledError  # On Python 3.11, psycopg loses one that comes with a reply.
        return rows

    async def close(self) -> None:
        """A connection that is in use is closed when its call ends."""
        self._end()
        if self._opener is not None:
            await asyncio.wait([self._opener], timeout=1)

    def close_from_outside(self) -> None:
        """Closes the pool from any thread, whether its loop is running, idle or closed."""
        call_on(self._loop, self._end)
        if not self._loop.is_running():
            pool.close_idle(self._idle, os.getpid())

    def _end(self, failure: ConveyorError | None = None) -> None:
        self.failure = self.failure or failure or pool.store_closed()
        pool.close_idle(self._idle, os.getpid())
        while self._hand_over(None):
            pass
        for pending in (self._opener, self._timer):
            if pending is not None:
                pending.cancel()

    async def _get(self) -> Connection:
        while self.failure is None:
            connection = self._idle.pop()[0] if self._idle else await self._wait_for_turn()
            if connection is not None:
                if is_alive(connection):
                    return connection
                self._put(connection)
        raise copy(self.failure)  # Each caller gets its own traceback.

    async def _wait_for_turn(self) -> Connection | None:
        self._waiters.append(turn := self._loop.create_future())
        self._grow()
        try:
            async with asyncio.timeout(pool.WAIT_SECONDS):
                connection: Connection | None = await turn
                return connection
        except BaseException as error:
            turn.cancel()
            if not turn.cancelled() and turn.result():  # Its turn came just as it gave up.
                self._put(turn.result())
            if isinstance(error, TimeoutError):
                raise pool.none_came_free(self._size) from None
            raise

    @property
    def _needs_more(self) -> bool:
        return len(self._open) < self._size and not all(turn.done() for turn in self._waiters)

    def _grow(self) -> None:
        if self._needs_more and (self._opener is None or self._opener.done()):
            self._opener = self._loop.create_task(self._open_for_waiters())

    async def _open_for_waiters(self) -> None:
        while self._needs_more:
            try:
                self._open.add(connection := await self._connect())
            except Exception as error:
                if not self._open:
                    return self._end(translate(error, self._schema, connected=False))
                # A server that is full still serves the connections that we have.
                await asyncio.sleep(_REST_IF_REFUSED)
            else:
                self._put(connection)
        return None

    async def _connect(self) -> Connection:
        connection = None
        try:
            params, role = split_role(await self._endpoint.params_async())
            connection = await psycopg.AsyncConnection.connect(**params, autocommit=True)
            setup = begin_setup(connection, role)
            reply = await drivers.execute_async(connection, setup, self._schema)
            finish_setup(connection, reply, self._schema)
        except BaseException as error:
            if connection is not None:
                connection.pgconn.finish()
            if isinstance(error, psycopg.Error):
                raise translate(error, self._schema, connected=connection is not None) from None
            raise
        return connection

    def _put(self, connection: Connection) -> None:
        if self.failure or not pool.is_ready(connection):
            connection.pgconn.finish()
            self._open.remove(connection)
            self._grow()
        elif not (self._waiters and self._hand_over(connection)):
            self._idle.append((connection, monotonic()))
            if self._timer is None:
                self._timer = self._loop.call_later(pool.IDLE_SECONDS, self._shrink)

    def _hand_over(self, connection: Connection | None) -> bool:
        while self._waiters:
            if not (turn := self._waiters.popleft()).done():
                turn.set_result(connection)
                return True
        return False

    def _shrink(self) -> None:
        self._timer = None
        while self._idle:
            connection, used_at = self._idle[0]
            if (time_left := used_at + pool.IDLE_SECONDS - monotonic()) > 0:
                self._timer = self._loop.call_later(time_left, self._shrink)
                return
            self._idle.popleft()
            connection.pgconn.finish()
            self._open.remove(connection)
