"""Lets callers that add at the same time share a statement and its commit.

While few are adding, each sends its own statement. Beyond that, a caller joins the open party, or
opens one. A party has a thread or a task of its own, so nothing that befalls a caller can stop it.
It takes members until it has a connection, and never waits for more to come.
"""

import _thread
import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextvars import Context
from copy import copy
from time import monotonic
from typing import Any

from conveyor_pg._ops import Rows, Statement
from conveyor_pg._ops.enqueue import merging
from conveyor_pg.errors import ConveyorError, DatabaseUnavailable

LateStatement = Callable[[], Statement | None]  # A pool calls it once it has a connection.

_FEW = 10  # Up to this many callers gain less from sharing than a party costs.
_TURN_SECONDS = 0.02
_OPEN_SECONDS = 1  # Members share one wait for a connection, so none may join it much later.
_SETTLE_SECONDS = 1  # An interrupted member waits this long, so that its next add comes after.


class _Member:
    """One caller's add. If it is woken with no outcome, nothing was written and it must go alone."""

    __slots__ = ("is_in_flight", "outcome", "share", "waiter")

    def __init__(self, share: merging.Share, waiter: Any) -> None:
        self.share, self.waiter = share, waiter
        self.is_in_flight = False
        self.outcome: Rows | ConveyorError | None = None

    def result(self) -> Rows | None:
        if isinstance(self.outcome, ConveyorError):
            raise self.outcome
        return self.outcome


class _Party:
    def __init__(self) -> None:
        self.members: list[_Member] = []
        self.closes_at = monotonic() + _OPEN_SECONDS


class _Sharing:
    """The rules. A subclass says how to start a party, and how its members wait."""

    def __init__(self, pool_size: int) -> None:
        self._few = min(_FEW, pool_size)
        self._callers: list[None] = []  # A list counts atomically.
        self._lock = threading.Lock()
        self._open: _Party | None = None

    def _start(self, party: _Party, send: Callable[[LateStatement], Any]) -> None:
        raise NotImplementedError

    def _wake(self, member: _Member) -> None:
        raise NotImplementedError

    def _has_left(self, member: _Member) -> bool:
        raise NotImplementedError

    def _join(self, member: _Member, send: Callable[[LateStatement], Any]) -> bool:
        # With two parties, Python prepares one while the server works on the other.
        room = min(max(len(self._callers) // 2, 16), merging.MAX_SHARES)
        with self._lock:
            party = self._open
            if party is None or len(party.members) >= room or monotonic() > party.closes_at:
                try:
                    self._start(party := _Party(), send)
                except RuntimeError:  # No thread can start, perhaps as the interpreter is exiting.
                    return False
                self._open = party
            party.members.append(member)
        return True

    def _close(self, party: _Party) -> list[_Member]:
        with self._lock:
            if self._open is party:
                self._open = None
            return party.members

    def _statement(self, party: _Party) -> Statement | None:
        members = self._close(party)
        with self._lock:
            for member in members:
                member.is_in_flight = not self._has_left(member)
        shares = [member.share for member in members if member.is_in_flight]
        return merging.merge(shares) if shares else None

    def _settle(self, party: _Party, reply: Rows | BaseException) -> None:
        members = self._close(party)
        sent = [member for member in members if member.is_in_flight]
        if isinstance(reply, list):
            for member, rows in zip(sent, merging.split(reply) if sent else (), strict=True):
                member.outcome = rows
        elif error := _error_for_all(reply, bool(sent)):
            for member in members:
                member.outcome = copy(error)  # Each gets its own traceback.
        for member in members:
            member.is_in_flight = False
            self._wake(member)


def _error_for_all(error: BaseException, was_sent: bool) -> ConveyorError | None:
    """None if it is safe and useful for each member to try alone, as after the server's refusal."""
    if isinstance(error, ConveyorError):
        return error if isinstance(error, DatabaseUnavailable) or not was_sent else None
    if not was_sent:
        return None
    return DatabaseUnavailable(
        f"the add was stopped by {type(error).__name__}, so it may or may not have committed"
    )


class Sharing(_Sharing):
    """For threads, and for the greenlets that gevent makes of them."""

    def __init__(self, pool_size: int) -> None:
        super().__init__(pool_size)
        # Threads arrive one by one, where tasks arrive in bursts. Their parties would be too small
        # to pay for a thread if each went at once, so two take turns unless those are slow.
        self._turns = threading.Semaphore(2)

    def execute(self, step: Statement, send: Callable[[Statement | LateStatement], Rows]) -> Rows:
        assert step.share is not None
        self._callers.append(None)
        try:
            if len(self._callers) <= self._few:
                return send(step)
            member = _Member(step.share, waiter := threading.Lock())
            waiter.acquire()
            try:
                if self._join(member, send):
                    waiter.acquire()
            except BaseException:
                with self._lock:
                    member.waiter = waiter if member.is_in_flight else None
                if member.is_in_flight:
                    waiter.acquire(timeout=_SETTLE_SECONDS)
                raise
            return member.result() or send(step)
        finally:
            self._callers.pop()

    def _start(self, party: _Party, send: Callable[[LateStatement], Rows]) -> None:
        def run() -> None:
            reply: Rows | BaseException
            has_turn = False
            try:
                has_turn = self._turns.acquire(timeout=_TURN_SECONDS)
                reply = send(lambda: self._statement(party))
            except BaseException as error:
                reply = error
            if has_turn:
                self._turns.release()
            self._settle(party, reply)

        _thread.start_new_thread(run, ())  # Thread.start would wait for it, under our lock.

    def _has_left(self, member: _Member) -> bool:
        return member.waiter is None

    def _wake(self, member: _Member) -> None:
        if (waiter := member.waiter) is not None:
            waiter.release()


class AsyncSharing(_Sharing):
    """For the tasks of one event loop."""

    def __init__(self, pool_size: int) -> None:
        super().__init__(pool_size)
        self._tasks: set[asyncio.Task[Rows]] = set()  # A loop holds its tasks only weakly.

    async def execute(
        self, step: Statement, send: Callable[[Statement | LateStatement], Awaitable[Rows]]
    ) -> Rows:
        assert step.share is not None
        self._callers.append(None)
        try:
            if len(self._callers) <= self._few:
                return await send(step)
            loop = asyncio.get_running_loop()
            member = _Member(step.share, loop.create_future())
            try:
                if self._join(member, send):
                    await member.waiter
            except asyncio.CancelledError:
                if member.is_in_flight:
                    member.waiter = loop.create_future()
                    await asyncio.wait([member.waiter], timeout=_SETTLE_SECONDS)
                raise
            return member.result() or await send(step)
        finally:
            self._callers.pop()

    def _start(self, party: _Party, send: Callable[[LateStatement], Any]) -> None:
        def settle(task: asyncio.Task[Rows]) -> None:
            self._tasks.discard(task)
            error = asyncio.CancelledError() if task.cancelled() else task.exception()
            self._settle(party, error or task.result())

        # The loop's own factory may start a task at once, before the party has a member.
        task = asyncio.Task(send(lambda: self._statement(party)), context=Context())
        task.add_done_callback(settle)
        self._tasks.add(task)

    def _has_left(self, member: _Member) -> bool:
        return bool(member.waiter.cancelled())

    def _wake(self, member: _Member) -> None:
        if not member.waiter.done():
            member.waiter.set_result(None)
