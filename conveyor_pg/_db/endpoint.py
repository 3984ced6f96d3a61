"""Where the database is, how to set a connection up, and what its errors mean."""

import logging
import os
from typing import Any

import psycopg

from conveyor_pg import _checks
from conveyor_pg._ops import Rows, Statement, statement
from conveyor_pg._sql import REVISION, Schema
from conveyor_pg._url import parse_url
from conveyor_pg.errors import (
    ConveyorError,
    DatabaseError,
    DatabaseUnavailable,
    InvalidValue,
    SchemaError,
)

logger = logging.getLogger("conveyor_pg")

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


def setup_statement(
    connection: psycopg.BaseConnection[Any], lock_timeout: float | None = None
) -> Statement:
    """The first statement on each of our connections. Its reply goes to `finish_setup`."""
    return statement(
        "sessions/set_up_session",
        pid=connection.info.backend_pid,
        lock_timeout=None if lock_timeout is None else f"{round(1000 * lock_timeout)}ms",
    )


def finish_setup(connection: psycopg.BaseConnection[Any], reply: Rows, schema: Schema) -> None:
    """Refuses a schema that is missing or too old, and adapts the connection to a pooler."""
    [(revision, is_direct)] = reply
    if revision is None or revision < REVISION:
        raise _schema_error(
            schema, f"at revision {revision}, not {REVISION}" if revision else "missing"
        )
    if not is_direct:  # A pooler may not keep prepared statements.
        connection.prepare_threshold = None
    connection.add_notice_handler(log_notice)


def log_notice(notice: psycopg.errors.Diagnostic) -> None:
    if notice.severity_nonlocalized == "WARNING":
        logger.warning("%s", notice.message_primary)


def _schema_error(schema: Schema, state: str) -> SchemaError:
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
        return _schema_error(schema, "missing")
    if code == "23514":  # check_violation, which the schema's own checks raise
        return InvalidValue(message)
    if code == "42501":
        return DatabaseError(f"{message}; `conveyor-pg grant` gives a role what it needs", code)
    if not connected and code is None:
        return DatabaseUnavailable(f"cannot connect to PostgreSQL: {message}")
    if code == "25006":
        return DatabaseUnavailable(f"the database is read-only: {message}", code)
    if code.startswith(("08", "57P")) if code else isinstance(error, psycopg.OperationalError):
        return DatabaseUnavailable(
            f"the connection to PostgreSQL was lost, so a write may or may not have committed: {message}",
            code,
        )
    return DatabaseError(message, code)
