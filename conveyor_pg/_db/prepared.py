"""Runs the two busiest statements, add and claim, through `psycopg.pq`, the libpq wrapper.

A cursor, even a reused one, makes each of these calls cost noticeably more CPU. `_exchange` does
the protocol without blocking, and `execute` and `execute_async` wait on the socket for it. The
connection must be ours alone.
"""

import asyncio
import re
import select
import time
from collections.abc import Generator
from contextlib import suppress
from functools import cache
from hashlib import sha256
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
from psycopg import pq

from conveyor_pg._db.waiting import Wakeup
from conveyor_pg._ops import Rows, T

# A generator that yields when it must wait to read. It yields True if it is waiting to write too.
_Steps = Generator[bool, None, T]
_Params = dict[str, str | None]

_PLACEHOLDER = re.compile(r"%\((\w+)\)s")
_PIPELINE_SYNC = pq.ExecStatus.PIPELINE_SYNC
_CANCEL_SECONDS = 5.0
_LONGEST_WAIT = 0.1  # Closing a connection does not wake whoever waits on its socket.
_prepared: WeakKeyDictionary[psycopg.BaseConnection[Any], set[bytes]] = WeakKeyDictionary()


def execute(
    connection: psycopg.Connection[Any], sql: str, params: _Params, limit: str | None = None
) -> Rows:
    pgconn = connection.pgconn
    try:
        return _run(pgconn, _exchange(connection, sql, params, limit))
    except BaseException:
        if _is_busy(pgconn):  # It was interrupted, and the statement must not run on unseen.
            try:
                with suppress(psycopg.Error):
                    connection.cancel_safe(timeout=_CANCEL_SECONDS)
                    _run(pgconn, _discard_reply(pgconn))
            finally:
                _close_if_busy(pgconn)
        raise


async def execute_async(
    connection: psycopg.AsyncConnection[Any], sql: str, params: _Params, limit: str | None = None
) -> Rows:
    pgconn = connection.pgconn
    try:
        return await _run_async(pgconn, _exchange(connection, sql, params, limit))
    except GeneratorExit:  # The task is being destroyed, and can await nothing more.
        raise
    except BaseException:
        if _is_busy(pgconn):
            try:
                with suppress(psycopg.Error):
                    await connection.cancel_safe(timeout=_CANCEL_SECONDS)
                    await _run_async(pgconn, _discard_reply(pgconn))
            finally:
                _close_if_busy(pgconn)
        raise


def _is_busy(pgconn: pq.abc.PGconn) -> bool:
    return pgconn.transaction_status == pq.TransactionStatus.ACTIVE or (
        pgconn.status == pq.ConnStatus.OK and bool(pgconn.pipeline_status)
    )


def _close_if_busy(pgconn: pq.abc.PGconn) -> None:
    if _is_busy(pgconn):
        pgconn.finish()


def _run(pgconn: pq.abc.PGconn, steps: _Steps[T]) -> T:
    try:
        while True:
            is_writing = next(steps)
            _wait(pgconn.socket, is_writing)
    except StopIteration as finished:
        result: T = finished.value
        return result


def _wait(socket: int, is_writing: bool) -> None:
    # Windows and eventlet have no poll. Elsewhere, select cannot take a large descriptor.
    if not hasattr(select, "poll"):
        select.select([socket], [socket] if is_writing else [], [socket], _LONGEST_WAIT)
    else:
        poller = select.poll()
        poller.register(socket, select.POLLIN | select.POLLOUT if is_writing else select.POLLIN)
        poller.poll(1000 * _LONGEST_WAIT)


async def _run_async(pgconn: pq.abc.PGconn, steps: _Steps[T]) -> T:
    loop, ready = asyncio.get_running_loop(), Wakeup()
    try:
        while True:
            is_writing, socket = next(steps), pgconn.socket
            loop.add_reader(socket, ready.set)
            if is_writing:
                loop.add_writer(socket, ready.set)
            try:
                await ready.wait(_LONGEST_WAIT)
            finally:
                try:
                    loop.remove_reader(socket)
                    if is_writing:
                        loop.remove_writer(socket)
                except OSError:
                    pass  # The socket was closed meanwhile.
    except StopIteration as finished:
        result: T = finished.value
        return result


@cache
def _compile(sql: str) -> tuple[bytes, bytes, list[str]]:
    """A name for the statement, its text with numbered parameters, and their names in order."""
    params = list(dict.fromkeys(_PLACEHOLDER.findall(sql)))
    query = _PLACEHOLDER.sub(lambda found: f"${params.index(found[1]) + 1}", sql).encode()
    return b"conveyor_pg_" + sha256(query).hexdigest()[:16].encode(), query, params


def time_limit(limit: str) -> str:
    """Limits the next statement of its pipeline, and the waits for locks in their commit.

    Unlike a cancel from here, this cannot cut short a commit's wait for a synchronous replica.
    """
    return (
        f"select set_config('statement_timeout', '{limit}', true), "
        f"set_config('lock_timeout', '{limit}', true)"
    )


def _exchange(
    connection: psycopg.BaseConnection[Any], sql: str, params: _Params, limit: str | None
) -> _Steps[Rows]:
    name, query, order = _compile(sql)
    pgconn = connection.pgconn
    values = [None if (value := params[key]) is None else value.encode() for key in order]
    is_direct = connection.prepare_threshold is not None  # and not behind a pooler
    if is_direct and name not in _prepared.get(connection, ()):
        pgconn.send_prepare(name, query)
        # An earlier call may have been interrupted just after it prepared the statement.
        with suppress(psycopg.errors.DuplicatePreparedStatement):
            yield from _read_reply(pgconn)
        _prepared.setdefault(connection, set()).add(name)
    if limit:
        pgconn.enter_pipeline_mode()
        pgconn.send_query_params(time_limit(limit).encode(), None)
    if is_direct:
        pgconn.send_query_prepared(name, values)
    else:
        pgconn.send_query_params(query, values)
    if limit:
        pgconn.pipeline_sync()
    results = yield from _read_reply(pgconn)
    return [(results[-1].get_value(0, 0),)]


def _read_reply(pgconn: pq.abc.PGconn) -> _Steps[list[pq.abc.PGresult]]:
    """Finishes sending, then reads every result, because a commit that fails does so last."""
    while pgconn.flush():
        yield True
        pgconn.consume_input()
    results = []
    try:
        while True:
            while pgconn.is_busy():
                yield False
                pgconn.consume_input()
            if (result := pgconn.get_result()) is None:
                if not pgconn.pipeline_status:
                    break
                if pgconn.status != pq.ConnStatus.OK:
                    raise psycopg.OperationalError("the connection is closed")
            elif result.status == _PIPELINE_SYNC:
                pgconn.exit_pipeline_mode()
            else:
                results.append(result)
    except psycopg.OperationalError:
        _raise_any_error(results)  # The server may have said why it was closing the connection.
        raise
    _raise_any_error(results)
    return results


def _discard_reply(pgconn: pq.abc.PGconn) -> _Steps[None]:
    """Reads a cancelled statement's reply, if it comes in time, to keep the connection usable."""
    deadline = time.monotonic() + _CANCEL_SECONDS
    for is_writing in _read_reply(pgconn):
        if time.monotonic() > deadline:
            return
        yield is_writing


def _raise_any_error(results: list[pq.abc.PGresult]) -> None:
    for result in results:
        if result.status == pq.ExecStatus.FATAL_ERROR:
            raise _as_error(result)


def _as_error(result: pq.abc.PGresult) -> psycopg.Error:
    def field(which: pq.DiagnosticField) -> str:
        return (result.error_field(which) or b"").decode(errors="replace")

    report = result.error_message.decode(errors="replace").strip()
    if not (sqlstate := field(pq.DiagnosticField.SQLSTATE)):  # It is libpq's, not the server's.
        return psycopg.OperationalError(report)
    try:
        kind = psycopg.errors.lookup(sqlstate)
    except KeyError:
        kind = psycopg.DatabaseError
    error = kind(field(pq.DiagnosticField.MESSAGE_PRIMARY))
    error.sqlstate = sqlstate
    error.add_note(report)  # The detail can quote a payload, so it stays out of the message.
    return error
