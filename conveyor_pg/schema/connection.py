"""The connections of a migration that does not borrow an application's."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import psycopg
import sqlalchemy
from psycopg.sql import quote

from conveyor_pg._db.endpoint import connection_params, translate
from conveyor_pg._db.session import Preamble, log_notice, split_role
from conveyor_pg._sql import Schema
from conveyor_pg.schema.install import LIFT_TIMEOUTS

logger = logging.getLogger("conveyor_pg.schema")

_REPORT_INTERVAL = 2.0
_BUILD_PROGRESS = """
select concat(coalesce(phase, 'another role is building an index'),
  ', ' || 100 * blocks_done / nullif(blocks_total, 0) || '%',
  ', held up by process ' || nullif(current_locker_pid, 0),
  (select ' (' || concat_ws(', ', 'role ' || to_json(usename),
            'application ' || to_json(nullif(application_name, '')), state) || ')'
   from pg_stat_activity where pid = current_locker_pid))
from """


def _connect(url: str | None, autocommit: bool = False) -> psycopg.Connection[Any]:
    params, role = split_role(connection_params(url))

    class CursorInRole(psycopg.Cursor[Any]):
        """Takes the role before each statement, since a pooler may give each another backend."""

        def execute(self, *args: Any, **kwargs: Any) -> Self:
            plain = psycopg.Cursor(self.connection)
            if not self.connection.autocommit:
                plain.execute(f"set role {quote(role)}")
                return super().execute(*args, **kwargs)
            with self.connection.pipeline():
                for statement in Preamble(role).before(""):
                    plain.execute(statement)
                return super().execute(*args, **kwargs)

    kind = CursorInRole if role else psycopg.Cursor
    return psycopg.connect(
        **params, autocommit=autocommit, prepare_threshold=None, cursor_factory=kind
    )


@contextmanager
def connect(url: str | None) -> Iterator[sqlalchemy.Connection]:
    """A connection that is in no transaction yet, so that Alembic can begin and commit them."""
    try:
        raw = _connect(url)
        raw.execute(LIFT_TIMEOUTS.format(pid=raw.info.backend_pid))
        raw.commit()
    except psycopg.Error as error:
        raise translate(error, Schema(), connected=False) from None
    raw.add_notice_handler(log_notice)
    engine = sqlalchemy.create_engine(
        "postgresql+psycopg://",
        creator=lambda: raw,
        poolclass=sqlalchemy.NullPool,
        isolation_level="READ COMMITTED",  # to see what the migration ahead of us committed
    )
    with engine.connect() as connection:
        yield connection


@contextmanager
def watch_build(url: str | None, step: str, builds: str) -> Iterator[None]:
    """Logs how far a slow index build has come, and whom it waits for, from a second connection."""
    ended = threading.Event()

    def report() -> None:
        while not ended.wait(_REPORT_INTERVAL):
            with (
                suppress(psycopg.Error),  # the build matters, and its progress does not
                _connect(url, autocommit=True) as connection,
            ):
                for [progress] in connection.execute(_BUILD_PROGRESS + builds):
                    logger.warning("%s: %s", step, progress)

    threading.Thread(target=report, name="conveyor-pg-migration", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
