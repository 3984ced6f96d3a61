"""The pool behind a store's sync calls.

Callers open its connections themselves, so a program with one thread keeps to one thread.
psycopg-pool always has threads waiting on locks. When a server such as uWSGI forks such a process
without running Python's hooks, the child can crash as soon as it starts a thread.
"""

import os
import threading
import weakref
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from time import monotonic
from typing import Any

import psycopg

from conveyor_pg._db import drivers
from conveyor_pg._db.endpoint import Endpoint, connection_lost, translate
from conveyor_pg._db.session import begin_setup, finish_setup, is_alive, split_role
from conveyor_pg._db.sharing import LateStatement, Sharing
from conveyor_pg._ops import Rows, Statement
from conveyor_pg._sql import Schema
from conveyor_pg.errors import ConveyorError, DatabaseUnavailable

WAIT_SECONDS = 30
IDLE_SECONDS = 60

Connection = psycopg.Connection[Any]
_IDLE = psycopg.pq.TransactionStatus.IDLE

# Pools are closed by weakref's exit hook, which the first `finalize` registers. Exit hooks run in
# reverse order, so registering it now makes it run after those that let workers finish their jobs.
weakref.finalize(weakref, int)


def none_came_free(size: int) -> DatabaseUnavailable:
    return DatabaseUnavailable(f"no connection came free in {WAIT_SECONDS} s; pool_size is {size}")


def store_closed() -> DatabaseUnavailable:
    return DatabaseUnavailable("the store was closed during this call")


def translate_failure(
    error: psycopg.Error, connection: psycopg.BaseConnection[Any], schema: Schema
) -> ConveyorError:
    """Also closes a connection whose server may no longer be the primary."""
    ours = translate(error, schema)
    if isinstance(ours, DatabaseUnavailable):
        connection.pgconn.finish()
    elif connection.closed:  # Whatever the server's last words were, it may have committed.
        return connection_lost(str(ours), error.sqlstate)
    return ours


class Pool:
    """Callers are served in turn. Each gets a connection, or None as leave to open one."""

    def __init__(self, endpoint: Endpoint, schema: Schema, size: int) -> None:
        self._endpoint, self._schema, self._size = endpoint, schema, size
        self._lock, self._connecting = threading.Lock(), threading.Lock()
        self._idle: deque[tuple[Connection, float]] = deque()  # The longest unused is first.
        self._waiters: deque[Future[Connection | None]] = deque()
        self._open: set[Connection] = set()
        self._unopened = size
        self._sharing = Sharing(size)
        self._timer: threading.Timer | None = None
        self.failure: ConveyorError | None = None
        """Why the pool is finished. Its callers get this, and the next call makes a new pool."""
        weakref.finalize(self, close_idle, self._idle, os.getpid())

    def execute(self, step: Statement) -> Rows:
        return self._send(step) if step.share is None else self._sharing.execute(step, self._send)

    def _send(self, step: Statement | LateStatement) -> Rows:
        connection = self._get()
        try:
            ready = step() if callable(step) else step
            return drivers.execute(connection, ready, self._schema) if ready else []
        except psycopg.Error as error:
            raise translate_failure(error, connection, self._schema) from error
        finally:
            self._put(connection)

    def close(self, failure: ConveyorError | None = None) -> None:
        """A connection that is in use is closed when its call ends."""
        with self._lock:
            self.failure = self.failure or failure or store_closed()
            close_idle(self._idle, os.getpid())
            while self._hand_over(None):
                pass
            if self._timer is not None:
                self._timer.cancel()

    def _get(self) -> Connection:
        may_open = True
        while self.failure is None:
            connection = self._take_turn(may_open)
            if connection is None:
                connection = self._try_to_open()
                may_open = False
            elif not is_alive(connection):
                self._put(connection)
                connection, may_open = None, True
            if connection is not None:
                return connection
        raise copy(self.failure)  # Each caller gets its own traceback.

    def _take_turn(self, may_open: bool) -> Connection | None:
        with self._lock:
            if self._idle:
                return self._idle.pop()[0]
            if self.failure or (self._unopened and (may_open or not self._open)):
                self._unopened -= 1
                return None
            self._waiters.append(turn := Future[Connection | None]())
        try:
            return turn.result(WAIT_SECONDS)
        except BaseException as error:
            if not turn.cancel():  # Its turn came just as it gave up.
                self._put(turn.result())
            if isinstance(error, TimeoutError):
                raise none_came_free(self._size) from None
            raise

    def _try_to_open(self) -> Connection | None:
        """A server that is full still serves the connections that we have, so the caller can wait."""
        try:
            with self._connecting:  # One at a time, so that all learn of a failure from the first.
                if self.failure is None:
                    try:
                        self._open.add(connection := self._connect())
                    except ConveyorError as error:
                        if not self._open:
                            self.close(error)
                    else:
                        return connection
        except BaseException:
            self._put(None)
            raise
        with self._lock:
            self._unopened += 1
        return None

    def _connect(self) -> Connection:
        connection = None
        try:
            params, role = split_role(self._endpoint.params())
            connection = psycopg.connect(**params, autocommit=True)
            reply = drivers.execute(connection, begin_setup(connection, role), self._schema)
            finish_setup(connection, reply, self._schema)
        except BaseException as error:
            if connection is not None:
                connection.pgconn.finish()
            if isinstance(error, psycopg.Error):
                raise translate(error, self._schema, connected=connection is not None) from None
            raise
        return connection

    def _put(self, connection: Connection | None) -> None:
        with self._lock:
            if connection is not None and (self.failure or not is_ready(connection)):
                connection.close()
                self._open.remove(connection)
                connection = None
            if self._waiters and self._hand_over(connection):
                return
            if connection is None:
                self._unopened += 1
                return
            self._idle.append((connection, monotonic()))
            if len(self._idle) > 1 and self._timer is None:
                self._shrink_later()

    def _hand_over(self, connection: Connection | None) -> bool:
        while self._waiters:
            if (turn := self._waiters.popleft()).set_running_or_notify_cancel():
                turn.set_result(connection)
                return True
        return False

    def _shrink_later(self) -> None:
        self._timer = timer = threading.Timer(IDLE_SECONDS, self._shrink)
        timer.name, timer.daemon = "conveyor-pool", True
        with suppress(RuntimeError):  # The interpreter is exiting.
            timer.start()

    def close_unused(self) -> None:
        """Closes even the last connection, if it has long been unused."""
        with self._lock:
            self._close_unused(keep=0)

    def _close_unused(self, keep: int) -> None:
        while len(self._idle) > keep and monotonic() - self._idle[0][1] >= IDLE_SECONDS:
            connection, _ = self._idle.popleft()
            connection.close()
            self._open.remove(connection)
            self._unopened += 1

    def _shrink(self) -> None:
        """It keeps one connection, so that a program with one thread needs no timer."""
        with self._lock:
            self._close_unused(keep=1)
            self._timer = None
            if len(self._idle) > 1:
                self._shrink_later()


def is_ready(connection: psycopg.BaseConnection[Any]) -> bool:
    """False if it is closed, or if an interrupted call has left it in the middle of something."""
    return connection.pgconn.transaction_status == _IDLE


def close_idle(idle: deque[tuple[Any, float]], owner_pid: int) -> None:
    """In a forked child it does nothing, as that would end the parent's sessions."""
    while idle and os.getpid() == owner_pid:
        connection, _ = idle.pop()
        connection.pgconn.finish()
