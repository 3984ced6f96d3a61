"""The two drivers. Each takes an operation through its steps, and knows nothing of its meaning."""

import asyncio
import concurrent.futures
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import psycopg

from conveyor_pg._db import prepared
from conveyor_pg._db.endpoint import is_retryable
from conveyor_pg._db.session import preambles
from conveyor_pg._event_loop import call_on
from conveyor_pg._ops import Op, Rows, Statement, T, Wait
from conveyor_pg._sql import Schema

Execute = Callable[[Statement], Rows]
AsyncExecute = Callable[[Statement], Awaitable[Rows]]

_RETRIES = 200


def drive(op: Op[T], execute: Execute) -> T:
    try:
        step = next(op)
        while True:
            try:
                rows = execute(step) if isinstance(step, Statement) else _wait(step)
            except BaseException as error:
                step = op.throw(error)
            else:
                step = op.send(rows)
    except StopIteration as finished:
        result: T = finished.value
        return result


async def drive_async(op: Op[T], execute: AsyncExecute) -> T:
    try:
        step = next(op)
        while True:
            try:
                rows = await (execute(step) if isinstance(step, Statement) else _wait_async(step))
            except GeneratorExit:
                raise
            except BaseException as error:
                step = op.throw(error)
            else:
                step = op.send(rows)
    except StopIteration as finished:
        result: T = finished.value
        return result


def _wait(step: Wait) -> Rows:
    if step.future is None:
        time.sleep(step.seconds)
    else:
        concurrent.futures.wait([step.future], step.seconds)
    return []


async def _wait_async(step: Wait) -> Rows:
    # With asyncio.wrap_future, cancelling this wait would cancel a future that others share.
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    if step.future is not None:
        step.future.add_done_callback(lambda _: call_on(loop, done.set))
    with suppress(TimeoutError):
        async with asyncio.timeout(step.seconds):
            await done.wait()
    return []


# Our connections are in autocommit, so a statement that lost a race can simply run again. Binary
# results do not depend on the server's DateStyle or IntervalStyle.


def execute(connection: psycopg.Connection[Any], step: Statement, schema: Schema) -> Rows:
    sql, preamble, retries = schema.render(step.sql), preambles.get(connection), _RETRIES
    while True:
        try:
            if preamble and (ahead := preamble.before(sql)):
                ahead += [prepared.time_limit(step.time_limit)] if step.time_limit else []
                with connection.pipeline():
                    for each in ahead:
                        connection.execute(each, prepare=False)
                    cursor = connection.execute(sql, step.params, prepare=False, binary=True)
            elif step.is_prepared:
                return prepared.execute(connection, sql, step.params, step.time_limit)
            else:
                cursor = connection.execute(sql, step.params, prepare=False, binary=True)
            return cursor.fetchall() if cursor.description else []
        except psycopg.Error as error:
            if not is_retryable(error) or not (retries := retries - 1):
                raise


async def execute_async(
    connection: psycopg.AsyncConnection[Any], step: Statement, schema: Schema
) -> Rows:
    sql, preamble, retries = schema.render(step.sql), preambles.get(connection), _RETRIES
    while True:
        try:
            if preamble and (ahead := preamble.before(sql)):
                ahead += [prepared.time_limit(step.time_limit)] if step.time_limit else []
                async with connection.pipeline():
                    for each in ahead:
                        await connection.execute(each, prepare=False)
                    cursor = await connection.execute(sql, step.params, prepare=False, binary=True)
            elif step.is_prepared:
                return await prepared.execute_async(connection, sql, step.params, step.time_limit)
            else:
                cursor = await connection.execute(sql, step.params, prepare=False, binary=True)
            return await cursor.fetchall() if cursor.description else []
        except psycopg.Error as error:
            if not is_retryable(error) or not (retries := retries - 1):
                raise
