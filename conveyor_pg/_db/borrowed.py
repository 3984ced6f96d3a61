"""Running a statement in the caller's transaction. We never commit, roll back or reconfigure it."""

import re
import sys
from functools import cache
from typing import Any, TypeVar

import psycopg
from psycopg.adapt import Buffer, Loader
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
_SCOPED = (("sqlalchemy.orm", "scoped_session"), ("sqlalchemy.ext.asyncio", "async_scoped_session"))

_Cursor = TypeVar("_Cursor", psycopg.Cursor[Any], psycopg.AsyncCursor[Any])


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


def _routing(connection: Any) -> dict[str, Any]:
    """Arguments for `execute` that name the engine, if this is a Session that has only `binds=`."""
    session = connection() if _is_one_of(connection, _SCOPED) else connection
    session = getattr(session, "sync_session", session)
    # SQLAlchemy 2.0 has this attribute only under its private name.
    binds = getattr(session, "binds", None) or getattr(session, "_Session__binds", None)
    if not binds or session.bind is not None:
        return {}
    engines = {bind for bind in binds.values() if bind.dialect.name == "postgresql"}
    if len(engines) != 1:
        raise InvalidType(
            f"connection is a Session with {len(engines)} PostgreSQL engines in its binds. Say which "
            'holds the jobs: connection=session.connection(bind_arguments={"mapper": YourModel})'
        )
    return {"bind_arguments": {"bind": engines.pop()}}


class _Utf8Loader(Loader):
    def load(self, data: Buffer) -> str:
        return bytes(data).decode()


def _reading_text(cursor: _Cursor) -> _Cursor:
    """Under SQL_ASCII, psycopg writes text as UTF-8 but would read it as bytes."""
    if cursor.connection.info.encoding == "ascii":
        cursor.adapters.register_loader("text", _Utf8Loader)
    return cursor


def _execute_on_django(connection: Any, schema: Schema) -> Execute:
    if connection.vendor != "postgresql":
        raise InvalidType(f"connection is to {connection.vendor}, but the jobs are in PostgreSQL")

    def execute(step: Statement) -> Rows:
        try:
            with connection.cursor() as cursor:
                cursor.execute(schema.render(step.sql), step.params)
                return list(cursor.fetchall())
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
    routing = _routing(connection)

    def execute(step: Statement) -> Rows:
        sql = schema.render(step.sql)
        try:
            if not isinstance(connection, psycopg.Connection):
                return list(connection.execute(_for_sqlalchemy(sql), step.params, **routing))
            # We make our own cursor, because the caller's may use other rows or placeholders. A caller
            # who binds on the client may be avoiding prepared statements, so we do the same.
            on_client = issubclass(connection.cursor_factory, psycopg.ClientCursor)
            kind = psycopg.ClientCursor if on_client else psycopg.Cursor
            with kind(connection, row_factory=tuple_row) as cursor:
                return _reading_text(cursor).execute(sql, step.params).fetchall()
        except Exception as error:
            raise translate(error, schema) from error

    return execute


def execute_on_async(connection: Any, schema: Schema) -> AsyncExecute:
    if not _is_one_of(connection, _ASYNC):
        raise _wrong_connection(connection)
    routing = _routing(connection)

    async def execute(step: Statement) -> Rows:
        sql = schema.render(step.sql)
        try:
            if not isinstance(connection, psycopg.AsyncConnection):
                return list(await connection.execute(_for_sqlalchemy(sql), step.params, **routing))
            on_client = issubclass(connection.cursor_factory, psycopg.AsyncClientCursor)
            kind = psycopg.AsyncClientCursor if on_client else psycopg.AsyncCursor
            async with kind(connection, row_factory=tuple_row) as cursor:
                await _reading_text(cursor).execute(sql, step.params)
                return await cursor.fetchall()
        except Exception as error:
            raise translate(error, schema) from error

    return execute
