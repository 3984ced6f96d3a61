"""The pools behind a store's own calls.

psycopg-pool hides a failed connect behind a timeout, and then backs off without a cap. So a failed
connect retires a pool that has no other connection: its waiters get the real cause at once, and
the next call starts afresh.
"""

import asyncio
import threading
import weakref
from collections.abc import Callable
from typing import Any, Self

import psycopg
from psycopg_pool import AsyncConnectionPool, ConnectionPool, PoolClosed, PoolTimeout

from conveyor_pg._db import drivers
from conveyor_pg._db.endpoint import admit, greeting, translate
from conveyor_pg._event_loop import call_on
from conveyor_pg._ops import Rows, Statement
from conveyor_pg._sql import Schema
from conveyor_pg.errors import ConveyorError, DatabaseUnavailable

_WAIT_SECONDS = 30

# Exit hooks run last-in first-out. This registers the one that closes the pools now, so that it
# runs after those that let workers finish their jobs.
weakref.finalize(weakref, int)


class _Connection(psycopg.Connection[Any]):
    @classmethod
    def connect(cls, conninfo: str = "", **kwargs: Any) -> Self:
        source: _Source = kwargs["source"]
        connection = None
        try:
            connection = super().connect(**source.params, autocommit=True)
            reply = drivers.execute(connection, greeting(connection), source.schema)
            admit(connection, reply, source.schema)
        except (psycopg.Error, ConveyorError) as error:
            source.fail(error, connection)
            raise
        source.connections.add(connection)
        return connection


class _AsyncConnection(psycopg.AsyncConnection[Any]):
    @classmethod
    async def connect(cls, conninfo: str = "", **kwargs: Any) -> Self:
        source: _Source = kwargs["source"]
        connection = None
        try:
            connection = await super().connect(**source.params, autocommit=True)
            reply = await drivers.execute_async(connection, greeting(connection), source.schema)
            admit(connection, reply, source.schema)
        except (psycopg.Error, ConveyorError) as error:
            source.fail(error, connection)
            raise
        source.connections.add(connection)
        return connection


class _Source:
    """What one pool connects to, and why it was retired."""

    retire: Callable[[], object]

    def __init__(self, params: dict[str, Any], schema: Schema, size: int) -> None:
        self.params, self.schema, self.size = params, schema, size
        self.failure: tuple[Exception, bool] | None = None
        self.connections: weakref.WeakSet[psycopg.BaseConnection[Any]] = weakref.WeakSet()

    def pool_options(self) -> dict[str, Any]:
        return {
            "kwargs": {"source": self},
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
        # A server that is only full still serves the connections that we have.
        if self.failure is None and all(other.closed for other in self.connections):
            self.failure = error, connection is not None
            self.retire()

    def explain(self, error: psycopg.Error, connection: Any) -> ConveyorError:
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
            connection.pgconn.finish()  # it may be to a server that is no longer the primary
        return ours


def _is_alive(connection: psycopg.BaseConnection[Any]) -> bool:
    """Without a round trip: the first read takes a server's farewell, the second its hang-up."""
    try:
        connection.pgconn.consume_input()
        connection.pgconn.consume_input()
    except psycopg.OperationalError:
        connection.pgconn.finish()
        return False
    return True


class Pool:
    def __init__(self, params: dict[str, Any], schema: Schema, size: int) -> None:
        self.source = source = _Source(params, schema, size)
        self._pool = pool = ConnectionPool(
            connection_class=_Connection, open=True, **source.pool_options()
        )
        # From another thread, because closing joins the one that is connecting.
        source.retire = lambda: threading.Thread(target=pool.close, daemon=True).start()
        self.close = weakref.finalize(self, pool.close, 1)

    def _get_live(self) -> _Connection:
        while not _is_alive(connection := self._pool.getconn()):
            self._pool.putconn(connection)
        return connection

    def execute(self, step: Statement) -> Rows:
        connection = None
        try:
            connection = self._get_live()
            return drivers.execute(connection, step, self.source.schema)
        except psycopg.Error as error:
            raise self.source.explain(error, connection) from _cause(error)
        finally:
            if connection is not None:
                self._pool.putconn(connection)


class AsyncPool:
    """For one event loop."""

    def __init__(self, params: dict[str, Any], schema: Schema, size: int) -> None:
        self.source = _Source(params, schema, size)
        self._pool = AsyncConnectionPool(
            connection_class=_AsyncConnection, open=False, **self.source.pool_options()
        )
        self._is_new = True
        self.source.retire = self._retire

    def _retire(self) -> None:
        self._closing = asyncio.create_task(self.close())

    def close_from_outside(self, loop: asyncio.AbstractEventLoop) -> None:
        """Its loop may be running, idle or closed."""
        if loop.is_running():
            return call_on(loop, self._retire)
        for connection in self.source.connections:
            connection.pgconn.finish()
        return None

    async def close(self) -> None:
        await self._pool.close(1)

    async def _get_live(self) -> _AsyncConnection:
        while not _is_alive(connection := await self._pool.getconn()):
            await self._pool.putconn(connection)
        return connection

    async def execute(self, step: Statement) -> Rows:
        connection = None
        try:
            if self._is_new:
                await self._pool.open()
                self._is_new = False
            connection = await self._get_live()
            return await drivers.execute_async(connection, step, self.source.schema)
        except psycopg.Error as error:
            raise self.source.explain(error, connection) from _cause(error)
        finally:
            if connection is not None:
                await self._pool.putconn(connection)


def _cause(error: psycopg.Error) -> psycopg.Error | None:
    return None if isinstance(error, PoolClosed) else error
