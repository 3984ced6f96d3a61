"""How a new connection of ours is set up, whether it is direct or goes through a pooler."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import psycopg
from psycopg.sql import quote

from conveyor_pg._db.endpoint import schema_error
from conveyor_pg._ops import Rows, Statement, statement
from conveyor_pg._sql import REVISION, Schema

logger = logging.getLogger("conveyor_pg")

_ROLE_OPTION = re.compile(r"(?:^|\s)(?:-c\s*|--)role=((?:\\.|\S)+)")


class Preamble(NamedTuple):
    """Settings that travel with each statement, since a pooler may give each another backend."""

    role: str | None = None
    lock_timeout: str | None = None

    def before(self, sql: str) -> list[str]:
        """The statements to send ahead of `sql`, in one pipeline with it."""
        statements = []
        if self.role is not None:
            # The role is set for the session, as Django sets it, and in a transaction of its own.
            # That leaves `sql` free to commit, which a procedure or an index build must.
            statements += ["begin", f"set role {quote(self.role)}", "commit"]
        if self.lock_timeout is not None and not sql.lstrip().startswith("call "):
            # It ends with `sql`, so no other client meets it. Our procedures set their own.
            statements.append(f"select set_config('lock_timeout', '{self.lock_timeout}', true)")
        return statements


preambles: WeakKeyDictionary[psycopg.BaseConnection[Any], Preamble] = WeakKeyDictionary()


def split_role(params: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    """Takes `-c role=...` out of libpq's `options`, where PgBouncer would refuse or ignore it."""
    if not (roles := _ROLE_OPTION.findall(options := params.get("options", ""))):
        return params, None
    others = _ROLE_OPTION.sub("", options).strip()
    return params | {"options": others or None}, re.sub(r"\\(.)", r"\1", roles[-1])


def begin_setup(
    connection: psycopg.BaseConnection[Any], role: str | None, lock_timeout: float | None = None
) -> Statement:
    """Returns the first statement for a new connection. Its reply goes to `finish_setup`."""
    timeout = None if lock_timeout is None else f"{round(1000 * lock_timeout)}ms"
    if role or timeout:
        preambles[connection] = Preamble(role, timeout)
    return statement(
        "sessions/set_up_session", pid=connection.info.backend_pid, lock_timeout=timeout
    )


def finish_setup(connection: psycopg.BaseConnection[Any], reply: Rows, schema: Schema) -> None:
    """Refuses a schema that is missing or too old, and adapts the connection to a pooler."""
    [(revision, is_direct)] = reply
    if revision is None or revision < REVISION:
        raise schema_error(
            schema, f"at revision {revision}, not {REVISION}" if revision else "missing"
        )
    if is_direct:  # The session now has the settings, and will keep them.
        preambles.pop(connection, None)
    else:  # A pooler may not keep prepared statements.
        connection.prepare_threshold = None
    connection.add_notice_handler(log_notice)


_warnings: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """The server's warnings about this block's statements go to the list, and not to the log."""
    heard: list[str] = []
    token = _warnings.set(heard)
    try:
        yield heard
    finally:
        _warnings.reset(token)


def log_notice(notice: psycopg.errors.Diagnostic) -> None:
    if notice.severity_nonlocalized != "WARNING":
        return
    if (heard := _warnings.get()) is None:
        logger.warning("%s", notice.message_primary)
    else:
        heard.append(str(notice.message_primary))


def is_alive(connection: psycopg.BaseConnection[Any]) -> bool:
    """Notices a connection that the server has closed, without a round trip.

    The first read takes the server's last error message, and the second meets the end of the stream.
    """
    try:
        connection.pgconn.consume_input()
        connection.pgconn.consume_input()
    except psycopg.OperationalError:
        connection.pgconn.finish()
        return False
    return True
