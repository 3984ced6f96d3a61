"""Where the database is, and what its errors mean."""

import asyncio
import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from typing import Any

import psycopg

from conveyor_pg import _checks
from conveyor_pg._sql import Schema
from conveyor_pg._url import parse_url
from conveyor_pg.errors import (
    ConveyorError,
    DatabaseError,
    DatabaseUnavailable,
    InvalidValue,
    SchemaError,
)

Url = str | Callable[[], str] | None

_FUNCTION_SECONDS = 30

# libpq's own defaults take minutes or hours to notice a server that has gone.
_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "15000",
    "fallback_application_name": "conveyor-pg",
}
_LIBPQ_VARIABLES = ("PGHOST", "PGHOSTADDR", "PGPORT", "PGDATABASE", "PGUSER", "PGSERVICE")


def connection_params(url: str | None) -> dict[str, Any]:
    """libpq parameters from the argument, else from the environment."""
    if url is None:
        url = os.environ.get("CONVEYOR_DATABASE_URL") or os.environ.get("DATABASE_URL") or ""
    elif not isinstance(url, str):
        raise _checks.wrong_type("url", "a string", type(url))  # Its repr may show a password.
    if not url.strip() and not any(map(os.environ.get, _LIBPQ_VARIABLES)):
        raise InvalidValue(
            "no database was given: pass a URL such as postgresql://user:password@host/dbname, "
            "or set CONVEYOR_DATABASE_URL, DATABASE_URL or libpq's PG* variables. "
            "`conveyor-pg dev` runs a local server"
        )
    given = parse_url(url)
    params = _DEFAULTS | given | {"client_encoding": "UTF8"}
    if "connect_timeout" not in given and "PGCONNECT_TIMEOUT" in os.environ:
        del params["connect_timeout"]
    if "," in params.get("host", os.environ.get("PGHOST", "")):
        params.setdefault("target_session_attrs", "read-write")
    return params


class Endpoint:
    """Gives the parameters for each new connection. A URL that is a function is called each time."""

    def __init__(self, url: Url) -> None:
        self._function = url if callable(url) else None
        # The function runs on our threads, but may need the caller's context, such as Flask's app.
        self._context = copy_context()
        self.latest = {} if callable(url) else connection_params(url)
        self._called_at = -math.inf
        self._refresh: Future[dict[str, Any]] | None = None

    def params(self) -> dict[str, Any]:
        if self._function is None:
            return self.latest
        self._called_at = time.monotonic()
        try:
            url = self._context.copy().run(self._function)
        except ConveyorError:
            raise
        except Exception as error:
            raise DatabaseUnavailable(
                f"the function that gives the database URL raised {type(error).__name__}: {error}"
            ) from error
        self.latest = params = connection_params(url)
        return params

    async def params_async(self) -> dict[str, Any]:
        if self._function is None:
            return self.latest
        try:
            return await asyncio.wait_for(asyncio.wrap_future(self._call()), _FUNCTION_SECONDS)
        except TimeoutError:
            raise DatabaseUnavailable(
                f"the function that gives the database URL did not return in {_FUNCTION_SECONDS} s"
            ) from None

    def refresh_if_older_than(self, seconds: float) -> None:
        """Renews `latest` in the background. If that fails, it stays as it was."""
        is_due = self._function is not None and time.monotonic() - self._called_at > seconds
        if is_due and (self._refresh is None or self._refresh.done()):
            self._refresh = self._call()

    def _call(self) -> Future[dict[str, Any]]:
        """Unlike an executor's thread, this one cannot hold up a loop or a program that is ending."""
        outcome: Future[dict[str, Any]] = Future()
        outcome.set_running_or_notify_cancel()

        def call() -> None:
            try:
                outcome.set_result(self.params())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=call, name="conveyor-url", daemon=True).start()
        return outcome


def schema_error(schema: Schema, state: str) -> SchemaError:
    return SchemaError(
        f"conveyor-pg's tables in the schema {schema.name!r} are {state}: "
        "run `conveyor-pg migrate`, or migrate(url)"
    )


def is_retryable(error: psycopg.Error) -> bool:
    """A serialization failure or a deadlock: the statement did nothing."""
    return error.sqlstate in ("40001", "40P01")


def translate(error: BaseException, schema: Schema, connected: bool = True) -> ConveyorError:
    """Our error for one from psycopg, or from a driver that a caller lent us."""
    if isinstance(error, ConveyorError):
        return error
    error = getattr(error, "orig", None) or error  # SQLAlchemy's wrapper would quote the payload.
    if type(error).__module__ == "django.db.utils":
        error = error.__cause__ or error
    code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    message = getattr(getattr(error, "diag", None), "message_primary", None) or str(error).strip()
    if code in ("42P01", "3F000"):
        return schema_error(schema, "missing")
    if code == "23514":  # check_violation, which the schema's own checks raise
        return InvalidValue(message)
    if code == "42501":
        return DatabaseError(f"{message}; `conveyor-pg grant` gives a role what it needs", code)
    if not connected and code is None:
        return DatabaseUnavailable(f"cannot connect to PostgreSQL: {message}")
    if code == "25006":
        return DatabaseUnavailable(f"the database is read-only: {message}", code)
    if code.startswith(("08", "57P")) if code else isinstance(error, psycopg.OperationalError):
        return connection_lost(message, code)
    return DatabaseError(message, code)


def connection_lost(message: str, code: str | None) -> DatabaseUnavailable:
    return DatabaseUnavailable(
        f"the connection to PostgreSQL was lost, so a write may or may not have committed: {message}",
        code,
    )
