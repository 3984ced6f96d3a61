"""The connections that a store's workers and their chores share, across threads and event loops.

Each is lent for one operation, so an idle process needs only one, however many workers it has. Nobody
waits for a slow operation: they open another connection, which closes once it is no longer needed.
"""

import asyncio
import threading
from collections import deque
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

import psycopg

from conveyor_pg._db import drivers
from conveyor_pg._db.dedicated import DedicatedConnection
from conveyor_pg._db.endpoint import Endpoint
from conveyor_pg._db.pool import is_ready
from conveyor_pg._db.session import is_alive
from conveyor_pg._db.waiting import Wakeup
from conveyor_pg._event_loop import call_on
from conveyor_pg._ops import Op, T
from conveyor_pg._sql import Schema
from conveyor_pg.errors import DatabaseUnavailable

# A loan that is younger than this is worth waiting for, as a new session's first calls are slow too.
_QUICK_LOAN = 0.03
_WAIT_IF_REFUSED = 1.0
_SURPLUS_SECONDS = 10.0
_LOCK_TIMEOUT = 4.0  # It is under the deadline of every borrower.
_UNCHECKED_SECONDS = 0.25

Connection = psycopg.AsyncConnection[Any]


class _Stock:
    """One store's shared connections. Its lock is never held across a wait."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users: set[SharedConnection] = set()
        self.idle: deque[tuple[Connection, float]] = deque()  # The longest unused is first.
        self.lent_at: dict[SharedConnection, float] = {}
        self.waiters: dict[SharedConnection, tuple[asyncio.AbstractEventLoop, Wakeup]] = {}
        self.losses = 0

    def close_idle(self, keep: int = 0, unused_for: float = 0) -> None:
        while len(self.idle) > keep and monotonic() - self.idle[0][1] >= unused_for:
            connection, _ = self.idle.popleft()  # With no name, it would be deleted while open.
            connection.pgconn.finish()


_stocks: WeakKeyDictionary[Endpoint, _Stock] = WeakKeyDictionary()


class SharedConnection(DedicatedConnection):
    """It holds a session only during `run` or while it is busy, so it may keep no state there."""

    def __init__(self, endpoint: Endpoint, schema: Schema, deadline: float) -> None:
        super().__init__(endpoint, schema, deadline, lock_timeout=_LOCK_TIMEOUT)
        self.is_busy = False
        """A busy user does not wait its turn, and keeps its session until `rest`."""
        self._is_severed = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stock = _stocks.setdefault(endpoint, _Stock())
        self._stock.users.add(self)

    @property
    def losses(self) -> int:
        """Rises whenever one of the store's shared sessions is lost."""
        return self._stock.losses

    async def run(self, op: Op[T]) -> T:
        async with self._lock:
            try:
                if self.raw is None:
                    await self._borrow()
                else:  # Each call renews the loan, so that others know it is worth waiting for.
                    with self._stock.lock:
                        self._stock.lent_at[self] = monotonic()
                return await drivers.drive_async(op, self.execute)
            except DatabaseUnavailable:
                with self._stock.lock:  # The others lead to the same server.
                    self._stock.losses += 1
                    self._stock.close_idle()
                raise
            finally:
                is_sound = self.raw and is_ready(self.raw) and not self._is_severed
                if not (self.is_busy and is_sound) or self._stock.waiters:
                    self._give_back()

    def rest(self) -> None:
        self.is_busy = False
        if self.raw is not None and not self._lock.locked():
            self._give_back()

    async def check(self) -> None:
        """Raises if no connection can be had."""
        await self.run(_nothing())

    def sever(self) -> None:
        self._is_severed = self.raw is not None
        super().sever()

    def leave(self) -> None:
        """The last user to leave closes them all."""
        self.close()
        with self._stock.lock:
            self._stock.users.discard(self)
            self._stock.lent_at.pop(self, None)
            if not self._stock.users:
                self._stock.close_idle()

    async def _borrow(self) -> None:
        if self._is_stopping:
            raise asyncio.CancelledError
        self._loop = asyncio.get_running_loop()
        if await self._wait_for_one(0 if self.is_busy else _QUICK_LOAN):
            return
        try:
            await self.connect()
        except DatabaseUnavailable:  # A server that is full still serves the sessions that we have.
            self._recall_loans()
            if not await self._wait_for_one(_WAIT_IF_REFUSED, only_open=True):
                raise

    def _recall_loans(self) -> None:
        """A busy user may make no call, and so hand nothing over, until ours has ended."""
        with self._stock.lock:
            keepers = [user for user in self._stock.lent_at if user.is_busy and user.raw]
        for keeper in keepers:
            if keeper._loop is not None:
                call_on(keeper._loop, keeper.rest)

    async def _wait_for_one(self, patience: float, only_open: bool = False) -> bool:
        """Takes an idle connection. It waits while some loan is younger than `patience`."""
        stock = self._stock
        while True:
            with stock.lock:
                now = monotonic()
                stock.waiters.pop(self, None)
                stock.lent_at.pop(self, None)
                if self.raw is not None or self._take_idle(now):
                    stock.lent_at[self] = self._used_at = now
                    return True
                loans = [at for user, at in stock.lent_at.items() if user.raw or not only_open]
                if (time_left := max(loans, default=now - patience) + patience - now) <= 1e-6:
                    stock.lent_at[self] = now
                    return False
                stock.waiters[self] = asyncio.get_running_loop(), (turn := Wakeup())
            await turn.wait(time_left)

    def _take_idle(self, now: float) -> bool:
        while self._stock.idle:
            connection, used_at = self._stock.idle.pop()
            if now - used_at < _UNCHECKED_SECONDS or is_alive(connection):
                self.raw = connection
                return True
            self._stock.losses += 1
        return False

    def _give_back(self) -> None:
        stock = self._stock
        with stock.lock:
            stock.waiters.pop(self, None)
            stock.lent_at.pop(self, None)
            if self._is_severed or self not in stock.users or not (self.raw and is_ready(self.raw)):
                self.close()
            connection, self.raw, self._is_severed = self.raw, None, False
            if connection is None:
                return
            if not stock.waiters:
                stock.idle.append((connection, monotonic()))
                stock.close_idle(keep=1, unused_for=_SURPLUS_SECONDS)
                return
            loop, turn = stock.waiters.pop(heir := next(iter(stock.waiters)))
            heir.raw, stock.lent_at[heir] = connection, monotonic()
        call_on(loop, turn.set)


def _nothing() -> Op[None]:
    yield from ()
