"""The pools behind a store's async calls, one for each event loop.

psycopg-pool hides a failed connect behind a timeout, and then backs off without a cap. So a failed
connect retires a pool that has no other connection: its waiters get the real cause at once, and
the next call starts afresh.
"""

import asyncio
import weakref
from collections.abc import Awaitable, Callable
from typing import Any, Self

import psycopg
from psycopg_pool import AsyncConnectionPool, PoolClosed, PoolTimeout

from conveyor_pg._db import drivers
from conveyor_pg._db.endpoint import Endpoint, translate
from conveyor_pg._db.pool import (
    IDLE_SECONDS,
    WAIT_SECONDS,
    is_ready,
    none_came_free,
    store_closed,
    translate_failure,
)
from conveyor_pg._db.session import begin_setup, finish_setup, is_alive, split_role
from conveyor_pg._db.sharing import AsyncSharing, LateStatement
from conveyor_pg._event_loop import call_on
from conveyor_pg._ops import Rows, Statement
from conveyor_pg._sql import Schema
from conveyor_pg.errors import ConveyorError


class _AsyncConnection(psycopg.AsyncConnection[Any]):
    @classmethod
    async def connect(cls, conninfo: str = "", **kwargs: Any) -> Self:
        state: _PoolState = kwargs["state"]
        connection = None
        try:
            params, role = split_role(await state.endpoint.params_async())
            connection = await super().connect(**params, autocommit=True)
            reply = await drivers.execute_async(
                connection, begin_setup(connection, role), state.schema
            )
            finish_setup(connection, reply, state.schema)
        except (psycopg.Error, ConveyorError) as error:
            state.fail(error, connection)
            raise
        state.connections.add(connection)
        return connection


class _PoolState:
    """What one pool connects to, and why it was retired."""

    retire: Callable[[], object]

    def __init__(self, endpoint: Endpoint, schema: Schema, size: int) -> None:
        self.endpoint, self.schema, self.size = endpoint, schema, size
        self.failure: tuple[Exception, bool] | None = None
        self.connections: weakref.WeakSet[psycopg.BaseConnection[Any]] = weakref.WeakSet()

    def pool_options(self) -> dict[str, Any]:
        return {
            "kwargs": {"state": self},
            "name": "conveyor-pg",
            "min_size": 0,
            "max_size": self.size,
            "timeout": WAIT_SECONDS,
            "max_idle": IDLE_SECONDS,
            "num_workers": 1,
            "reconnect_timeout": 2,
        }

    def fail(self, error: Exception, connection: psycopg.BaseConnection[Any] | None) -> None:
        if connection is not None:
            connection.pgconn.finish()
        # A server that has reached max_connections still serves the connections that we have, so
        # the pool is retired only if it has none.
        if self.failure is None and all(other.closed for other in self.connections):
            self.failure = error, connection is not None
            self.retire()

    def translate_error(self, error: psycopg.Error, connection: Any) -> ConveyorError:
        if isinstance(error, PoolTimeout):
            return none_came_free(self.size)
        if isinstance(error, PoolClosed):
            if self.failure is None:
                return store_closed()
            return translate(self.failure[0], self.schema, connected=self.failure[1])
        if connection is None:
            return translate(error, self.schema)
        return translate_failure(error, connection, self.schema)


class AsyncPool:
    """A pool that belongs to one event loop.

    A call that ends with no other under way keeps its connection for the next, for up to a second.
    That spares a lone caller the cost of psycopg-pool.
    """

    def __init__(self, endpoint: Endpoint, schema: Schema, size: int) -> None:
        self.state = _PoolState(endpoint, schema, size)
        self._pool = AsyncConnectionPool(
            connection_class=_AsyncConnection, open=False, **self.state.pool_options()
        )
        self._is_new = True
        self._sharing = AsyncSharing(size)
        self._calls = 0
        self._kept: _AsyncConnection | None = None
        self._timer: asyncio.TimerHandle | None = None
        self.state.retire = self._retire

    def _retire(self) -> None:
        self._closing = asyncio.create_task(self.close())

    def close_from_outside(self, loop: asyncio.AbstractEventLoop) -> None:
        """Closes the pool from another thread, whether its loop is running, idle or closed."""
        if loop.is_running():
            return call_on(loop, self._retire)
        for connection in self.state.connections:
            connection.pgconn.finish()
        return None

    async def close(self) -> None:
        await self._pool.close(1)
        await self._return_kept()

    async def _return_kept(self) -> None:
        connection, self._kept = self._kept, None
        if connection is not None:
            await self._pool.putconn(connection)

    def _stop_keeping(self) -> None:
        self._timer = None
        if self._kept is not None:
            self._returning = asyncio.create_task(self._return_kept())

    async def _get_pooled(self) -> _AsyncConnection:
        """On Python 3.11, psycopg-pool loses a cancellation that comes along with the connection."""
        task = asyncio.current_task()
        cancellations = task.cancelling() if task else 0
        connection = await self._pool.getconn()
        if task and task.cancelling() > cancellations:
            await self._pool.putconn(connection)
            raise asyncio.CancelledError
        return connection

    async def _get_live(self) -> _AsyncConnection:
        kept, self._kept = self._kept, None
        connection = kept or await self._get_pooled()
        while not is_alive(connection):
            await self._pool.putconn(connection)
            connection = await self._get_pooled()
        return connection

    def execute(self, step: Statement) -> Awaitable[Rows]:
        return self._send(step) if step.share is None else self._sharing.execute(step, self._send)

    async def _send(self, step: Statement | LateStatement) -> Rows:
        connection = None
        self._calls += 1
        try:
            if self._is_new:
                await self._pool.open()
                self._is_new = False
            connection = await self._get_live()
            if not (ready := step() if callable(step) else step):
                return []
            return await drivers.execute_async(connection, ready, self.state.schema)
        except psycopg.Error as error:
            raise self.state.translate_error(error, connection) from _cause(error)
        finally:
            self._calls -= 1
            if connection is None:
                pass
            elif self._calls or self._pool.closed or not is_ready(connection):
                await self._pool.putconn(connection)
            else:
                self._kept = connection
                if self._timer is None:
                    self._timer = asyncio.get_running_loop().call_later(1, self._stop_keeping)


def _cause(error: psycopg.Error) -> psycopg.Error | None:
    return None if isinstance(error, PoolClosed) else error
