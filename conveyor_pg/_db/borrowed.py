"""Running a statement in the caller's transaction. We never commit, roll back or reconfigure it."""

import re
import sys
from datetime import datetime
from functools import cache
from typing import Any

import psycopg
from psycopg.rows import tuple_row

from conveyor_pg._db.drivers import AsyncExecute, Execute
from conveyor_pg._db.endpoint import translate
from conveyor_pg._ops import Rows, Statement
from conveyor_pg._sql import Schema
from conveyor_pg.errors import InvalidType

# Classes are listed by module and name, so that we import no library that the caller does not use.
_DJANGO = (
    ("django.db.backends.base.base", "BaseDatabaseWrapper"),
    ("django.utils.connection", "ConnectionProxy"),
)
_SYNC = (
    *_DJANGO,
    ("psycopg", "Connection"),
    ("sqlalchemy", "Connection"),
    ("sqlalchemy.orm", "Session"),
    ("sqlalchemy.orm", "scoped_session"),
)
_ASYNC = (
    ("psycopg", "AsyncConnection"),
    ("sqlalchemy.ext.asyncio", "AsyncConnection"),
    ("sqlalchemy.ext.asyncio", "AsyncSession"),
    ("sqlalchemy.ext.asyncio", "async_scoped_session"),
)


def _is_one_of(connection: object, kinds: tuple[tuple[str, str], ...]) -> bool:
    return any(
        isinstance(connection, getattr(sys.modules.get(module), name, ())) for module, name in kinds
    )


def _wrong_connection(connection: object) -> InvalidType:
    kind = type(connection).__name__
    if _is_one_of(connection, _ASYNC):
        return InvalidType(f"connection is an async {kind}, but this call is sync: use AsyncQueue")
    if _is_one_of(connection, _SYNC):
        return InvalidType(f"connection is a sync {kind}, but this call is async: use queue.sync")
    return InvalidType(
        "connection must be a psycopg or Django connection, or a SQLAlchemy Connection, Session or "
        f"scoped session, not {kind}"
    )


@cache
def _for_sqlalchemy(sql: str) -> Any:
    from sqlalchemy import text

    return text(re.sub(r"%\((\w+)\)s", r"(:\1)", sql))


def _execute_on_django(connection: Any, schema: Schema) -> Execute:
    if connection.vendor != "postgresql":
        raise InvalidType(f"connection is to {connection.vendor}, but the jobs are in PostgreSQL")

    def with_zone(value: object) -> object:
        if isinstance(value, datetime) and value.tzinfo is None:  # USE_TZ is off
            return value.replace(tzinfo=connection.connection.info.timezone)
        return value

    def execute(step: Statement) -> Rows:
        try:
            with connection.cursor() as cursor:
                cursor.execute(schema.render(step.sql), step.params)
                return [tuple(map(with_zone, row)) for row in cursor.fetchall()]
        except Exception as error:
            if type(error).__module__ != "django.db.utils":
                raise  # Django's own errors, such as for a broken atomic(), pass through unchanged.
            raise translate(error, schema) from error

    return execute


def execute_on(connection: Any, schema: Schema) -> Execute:
    if not _is_one_of(connection, _SYNC):
        raise _wrong_connection(connection)
    if _is_one_of(connection, _DJANGO):
        return _execute_on_django(connection, schema)

    def execute(step: Statement) -> Rows:
        sql = schema.render(step.sql)
        try:
            if not isinstance(connection, psycopg.Connection):
                return list(connection.execute(_for_sqlalchemy(sql), step.params))
            # We make our own cursor, because the caller's may use other rows or placeholders. A caller
            # who binds on the client may be avoiding prepared statements, so we do the same.
            on_client = issubclass(connection.cursor_factory, psycopg.ClientCursor)
            kind = psycopg.ClientCursor if on_client else psycopg.Cursor
            with kind(connection, row_factory=tuple_row) as cursor:
                return cursor.execute(sql, step.params).fetchall()
        except Exception as error:
            raise translate(error, schema) from error

    return execute


def execute_on_async(connection: Any, schema: Schema) -> AsyncExecute:
    if not _is_one_of(connection, _ASYNC):
        raise _wrong_connection(connection)

    async def execute(step: Statement) -> Rows:
        sql = schema.render(step.sql)
        try:
            if not isinstance(connection, psycopg.AsyncConnection):
                return list(await connection.execute(_for_sqlalchemy(sql), step.params))
            on_client = issubclass(connection.cursor_factory, psycopg.AsyncClientCursor)
            kind = psycopg.AsyncClientCursor if on_client else psycopg.AsyncCursor
            async with kind(connection, row_factory=tuple_row) as cursor:
                return await (await cursor.execute(sql, step.params)).fetchall()
        except Exception as error:
            raise translate(error, schema) from error

    return execute
