"""The connections of a migration that does not borrow an application's."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psycopg
import sqlalchemy

from conveyor_pg._db.endpoint import connection_params, log_notice, translate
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


@contextmanager
def connect(url: str | None) -> Iterator[sqlalchemy.Connection]:
    """A connection that is in no transaction yet, so that Alembic can begin and commit them."""
    try:
        raw = psycopg.connect(**connection_params(url), prepare_threshold=None)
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
                psycopg.connect(**connection_params(url), autocommit=True) as connection,
            ):
                for [progress] in connection.execute(_BUILD_PROGRESS + builds):
                    logger.warning("%s: %s", step, progress)

    threading.Thread(target=report, name="conveyor-pg-migration", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
