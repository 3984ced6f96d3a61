"""A dedicated connection for a long-lived service: it reconnects, and no call on it can hang."""

import asyncio
import socket
import time
from contextlib import suppress
from typing import Any

import psycopg

from conveyor_pg._db import drivers
from conveyor_pg._db.endpoint import Endpoint, translate
from conveyor_pg._db.session import begin_setup, finish_setup, is_alive, split_role
from conveyor_pg._ops import Op, Rows, Statement, T
from conveyor_pg._sql import Schema
from conveyor_pg.errors import DatabaseUnavailable

_TICK = 0.25


class DedicatedConnection:
    def __init__(
        self,
        endpoint: Endpoint,
        schema: Schema,
        deadline: float,
        *,
        has_state: bool = False,
        lock_timeout: float | None = None,
    ) -> None:
        """A session that was closed while idle is quietly replaced, unless it `has_state` to lose."""
        self._endpoint, self._schema, self.deadline = endpoint, schema, deadline
        self._has_state, self._used_at, self._lock_timeout = has_state, 0.0, lock_timeout
        self.raw: psycopg.AsyncConnection[Any] | None = None
        self._lock = asyncio.Lock()
        self._time_left: float | None = None  # until the deadline of the call in flight, if any
        self._has_watchdog = self._is_stopping = False
        # A statement that timed out may only be slow, so it gets twice as long the next time.
        self._deadline_factors: dict[str, int] = {}

    async def run(self, op: Op[T]) -> T:
        async with self._lock:
            return await drivers.drive_async(op, self.execute)

    async def connect(self) -> psycopg.AsyncConnection[Any]:
        params, role = split_role(await self._endpoint.params_async())
        try:
            connection = await psycopg.AsyncConnection.connect(**params, autocommit=True)
        except psycopg.Error as error:
            raise translate(error, self._schema, connected=False) from error
        self.raw, self._used_at = connection, time.monotonic()
        try:
            # A backend that waits for a lock does not notice that we have disconnected, so its
            # wait must end before our deadline does.
            lock_timeout = self._lock_timeout or 0.8 * self.deadline
            reply = await self.execute(begin_setup(connection, role, lock_timeout))
            finish_setup(connection, reply, self._schema)
        except BaseException:
            self.close()
            raise
        return connection

    async def execute(self, step: Statement) -> Rows:
        """Any error drops the connection, so that the next call finds the current primary."""
        if self._is_stopping:
            raise asyncio.CancelledError
        was_idle = time.monotonic() - self._used_at > _TICK
        if was_idle and not self._has_state and self.raw is not None and not is_alive(self.raw):
            self.raw = None
        connection = self.raw or await self.connect()
        factor = self._deadline_factors.get(step.sql, 1)
        self._time_left = deadline = self.deadline * factor
        if not self._has_watchdog:
            self._has_watchdog = True
            asyncio.get_running_loop().call_later(_TICK, self._check_deadline)
        try:
            rows = await drivers.execute_async(connection, step, self._schema)
            if factor > 1 and deadline - self._time_left < self.deadline / 2:
                del self._deadline_factors[step.sql]
            return rows
        except psycopg.Error as error:
            self.close()
            if self._is_stopping:  # We ended this call ourselves, so there is no fault to report.
                raise asyncio.CancelledError from None
            if self._time_left <= 0:
                self._deadline_factors[step.sql] = min(2 * factor, 32)
                raise DatabaseUnavailable(f"PostgreSQL did not answer in {deadline:g} s") from None
            raise translate(error, self._schema) from error
        finally:
            self._time_left, self._used_at = None, time.monotonic()

    def _check_deadline(self) -> None:
        # This counts ticks and reads no clock, so that time which a handler spends blocking the
        # event loop is not blamed on the server.
        if self._time_left is None:
            self._has_watchdog = False
            return
        self._time_left -= _TICK
        if self._time_left <= 0:
            self.sever()
        asyncio.get_running_loop().call_later(_TICK, self._check_deadline)

    def sever(self) -> None:
        """Shuts the socket, so a call in flight fails now. A cancel would wait for the server."""
        if self.raw is not None:
            with (
                suppress(OSError, psycopg.Error),
                socket.socket(fileno=socket.dup(self.raw.fileno())) as duplicate,
            ):
                duplicate.shutdown(socket.SHUT_RDWR)

    async def stop(self, *tasks: asyncio.Task[Any]) -> None:
        """Ends the tasks that use this connection, without waiting on the network, and closes it."""
        self._is_stopping = True
        try:
            if self._time_left is not None:
                self.sever()
            await asyncio.sleep(0.005)  # This gives a severed call time to fail.
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        finally:
            self._is_stopping = False
            self.close()

    def close(self) -> None:
        if self.raw is not None:
            self.raw.pgconn.finish()
            self.raw = None
