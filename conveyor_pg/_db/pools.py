"""The pools behind a store's own calls.

psycopg-pool hides a failed connect behind a timeout, and then backs off without a cap. So a failed
connect retires a pool that has no other connection: its waiters get the real cause at once, and
the next call starts afresh.
"""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Self

import psycopg
from psycopg_pool import AsyncConnectionPool, ConnectionPool, PoolClosed, PoolTimeout

from conveyor_pg._db import drivers
from conveyor_pg._db.endpoint import Endpoint, translate
from conveyor_pg._db.session import begin_setup, finish_setup, is_alive, split_role
from conveyor_pg._event_loop import call_on
from conveyor_pg._ops import Rows, Statement
from conveyor_pg._sql import Schema
from conveyor_pg.errors import ConveyorError, DatabaseUnavailable

_WAIT_SECONDS = 30

# Pools are closed by weakref's exit hook, which the first `finalize` registers. Exit hooks run in
# reverse order, so registering it now makes it run after those that let workers finish their jobs.
weakref.finalize(weakref, int)


class _Connection(psycopg.Connection[Any]):
    @classmethod
    def connect(cls, conninfo: str = "", **kwargs: Any) -> Self:
        state: _PoolState = kwargs["state"]
        connection = None
        try:
            params, role = split_role(state.endpoint.params())
            connection = super().connect(**params, autocommit=True)
            reply = drivers.execute(connection, begin_setup(connection, role), state.schema)
            finish_setup(connection, reply, state.schema)
        except (psycopg.Error, ConveyorError) as error:
            state.fail(error, connection)
            raise
        state.connections.add(connection)
        return connection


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
            "timeout": _WAIT_SECONDS,
            "max_idle": 60,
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
            return DatabaseUnavailable(
                f"no connection came free in {_WAIT_SECONDS} s; pool_size is {self.size}"
            )
        if isinstance(error, PoolClosed):
            if self.failure is None:
                return DatabaseUnavailable("the store was closed during this call")
            return translate(self.failure[0], self.schema, connected=self.failure[1])
        ours = translate(error, self.schema)
        if isinstance(ours, DatabaseUnavailable) and connection is not None:
            connection.pgconn.finish()  # Its server may no longer be the primary.
        return ours


def _close_if_ours(pool: ConnectionPool[_Connection], owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # In a forked child, that would end the parent's sessions.
        pool.close(1)


class Pool:
    def __init__(self, endpoint: Endpoint, schema: Schema, size: int) -> None:
        self.state = state = _PoolState(endpoint, schema, size)
        self._pool = pool = ConnectionPool(
            connection_class=_Connection, open=True, **state.pool_options()
        )
        # It closes from a new thread, because closing waits for the thread that calls `retire`.
        state.retire = lambda: threading.Thread(target=pool.close, daemon=True).start()
        self.close = weakref.finalize(self, _close_if_ours, pool, os.getpid())

    def _get_live(self) -> _Connection:
        while not is_alive(connection := self._pool.getconn()):
            self._pool.putconn(connection)
        return connection

    def execute(self, step: Statement) -> Rows:
        connection = None
        try:
            connection = self._get_live()
            return drivers.execute(connection, step, self.state.schema)
        except psycopg.Error as error:
            raise self.state.translate_error(error, connection) from _cause(error)
        finally:
            if connection is not None:
                self._pool.putconn(connection)


class AsyncPool:
    """A pool that belongs to one event loop."""

    def __init__(self, endpoint: Endpoint, schema: Schema, size: int) -> None:
        self.state = _PoolState(endpoint, schema, size)
        self._pool = AsyncConnectionPool(
            connection_class=_AsyncConnection, open=False, **self.state.pool_options()
        )
        self._is_new = True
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

    async def _get_live(self) -> _AsyncConnection:
        while not is_alive(connection := await self._pool.getconn()):
            await self._pool.putconn(connection)
        return connection

    async def execute(self, step: Statement) -> Rows:
        connection = None
        try:
            if self._is_new:
                await self._pool.open()
                self._is_new = False
            connection = await self._get_live()
            return await drivers.execute_async(connection, step, self.state.schema)
        except psycopg.Error as error:
            raise self.state.translate_error(error, connection) from _cause(error)
        finally:
            if connection is not None:
                await self._pool.putconn(connection)


def _cause(error: psycopg.Error) -> psycopg.Error | None:
    return None if isinstance(error, PoolClosed) else error
