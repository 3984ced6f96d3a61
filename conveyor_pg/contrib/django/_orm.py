"""Looks after the ORM's connections around each handler. They belong to threads, not to jobs."""

import asyncio
import threading
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import connections

from conveyor_pg import InvalidValue, Job, Middleware
from conveyor_pg.contrib.django import _internals


class ORMMiddleware(Middleware):
    """Does for a job what Django does for a request: `Store(url, middleware=[ORMMiddleware()])`.

    A handler starts with live connections and an empty query log. Afterwards CONN_MAX_AGE decides
    which stay open, and those close with their thread. A transaction that was open before the
    handler, such as a test's, is left alone.
    """

    @contextmanager
    def around_handler(self, job: Job[Any]) -> Iterator[None]:
        borrowed = _prepare()
        try:
            yield
        finally:
            _release(borrowed)

    @asynccontextmanager
    async def around_async_handler(self, job: Job[Any]) -> AsyncIterator[None]:
        # As under ASGI, each job's ORM calls get a thread, and so connections, of their own.
        async with ThreadSensitiveContext():
            user = object()
            try:
                await sync_to_async(_join)(user)
                yield
            finally:
                await asyncio.shield(sync_to_async(_leave)(user))

    def _check_can_isolate(self) -> None:
        if _internals.is_testing():
            raise InvalidValue(
                "tests are running, but a child process would load Django's settings afresh and "
                'reach the real database: call drain(), or leave out isolation="process"'
            )


class _KeptConnections:
    """The connections that a thread keeps between jobs. They close when this dies with it.

    Django's wrappers are in reference cycles, so they would stay open until a full collection.
    """

    def __init__(self) -> None:
        self.by_alias: dict[str, Any] = {}
        weakref.finalize(self, _close, self.by_alias, threading.get_ident()).atexit = False


def _close(by_alias: dict[str, Any], owner: int) -> None:
    if threading.get_ident() == owner:  # In a forked child, the sessions are the parent's.
        for connection in by_alias.values():
            connection.close()


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.kept = _KeptConnections()
        # Async handlers do share a thread if their worker runs under async_to_sync() or a request.
        self.users: set[object] = set()
        self.borrowed: set[str] = set()


_thread = _ThreadState()


def _prepare(*, is_shared: bool = False) -> set[str]:
    """Returns the aliases that are in somebody else's transaction."""
    borrowed = set()
    for connection in connections.all(initialized_only=True):
        _internals.clear_query_log(connection)
        if _internals.is_in_transaction(connection):
            borrowed.add(connection.alias)
            continue
        if not is_shared:
            _internals.close_if_obsolete(connection)
        _internals.close_if_broken(connection)
    return borrowed


def _release(borrowed: set[str]) -> None:
    for connection in connections.all(initialized_only=True):
        if connection.alias in borrowed:
            continue
        if _internals.is_in_transaction(connection):
            # The handler never left an atomic(), so this wrapper would refuse to reconnect.
            connection.close()
            del connections[connection.alias]
        else:
            _internals.close_if_obsolete(connection)
            _thread.kept.by_alias[connection.alias] = connection


def _join(user: object) -> None:
    borrowed = _prepare(is_shared=bool(_thread.users))
    if not _thread.users:
        _thread.borrowed = borrowed
    _thread.users.add(user)


def _leave(user: object) -> None:
    if _thread.users == {user}:
        _thread.users.clear()
        _release(_thread.borrowed)
    _thread.users.discard(user)
