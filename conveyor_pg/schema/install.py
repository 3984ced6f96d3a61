"""What a revision file is given to change the database with."""

import logging
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import sqlalchemy
from alembic.runtime.migration import MigrationContext

from conveyor_pg._db.endpoint import translate
from conveyor_pg._sql import Schema
from conveyor_pg.errors import ConveyorError, DatabaseError, SchemaError
from conveyor_pg.schema.steps import UNFINISHED, CreateIndex, Step, read_statements

logger = logging.getLogger("conveyor_pg.schema")

# Not alembic_version: an application's own must stay unambiguous whatever its search_path.
VERSION_TABLE = "conveyor_pg_version"

# Citus would copy our objects to its other nodes, or on a data node refuse to make them. The setting
# ends with the transaction, or sooner, as an application's own revisions may follow ours in it.
_PREPARE = """do $$ begin
  perform pg_advisory_xact_lock(hashtextextended('conveyor', 1));  -- one migration at a time
  if current_setting('citus.enable_ddl_propagation', true) = 'on' then
    set local citus.enable_ddl_propagation = off;
    set local conveyor_pg.was_propagating = on;
  end if;
  if not exists (select from pg_namespace where nspname = 'conveyor') then
    create schema conveyor;
  end if;
end $$"""
_FINISH = """do $$ begin if current_setting('conveyor_pg.was_propagating', true) = 'on' then
  set local citus.enable_ddl_propagation = on;
  set local conveyor_pg.was_propagating = off;
end if; end $$"""
# True if this transaction has created the tables, and has queued no trigger by writing to them.
_IS_NEW = """
select exists (select from pg_locks where pid = pg_backend_pid() and mode = 'AccessExclusiveLock'
                 and relation = to_regclass(format('%I.jobs', 'conveyor')))
   and not exists (select from conveyor.jobs) and not exists (select from conveyor.pause_history)"""
_FORGET_PROGRESS = "comment on column conveyor.conveyor_pg_version.version_num is null"
_COULD_NOT_LOCK = ("40P01", "55P03")

# Behind a pooler, a session's setting would reach other clients. A pooler makes up the pid that it
# gives a client, so there these two do nothing.
LIFT_TIMEOUTS = """do $$ begin if pg_backend_pid() = {pid} then
  perform set_config('conveyor_pg.timeouts', json_object_agg(name, setting)::text, false) from pg_settings
  where name in ('statement_timeout', 'lock_timeout', 'transaction_timeout',
                 'idle_in_transaction_session_timeout', 'idle_session_timeout');
  perform set_config(key, '0', false) from json_each_text(current_setting('conveyor_pg.timeouts')::json);
end if; end $$"""
_RESTORE_TIMEOUTS = """do $$ begin if pg_backend_pid() = {pid} then
  perform set_config(key, value, false)
  from json_each_text(nullif(current_setting('conveyor_pg.timeouts', true), '')::json);
end if; end $$"""

# Reports on an index build, which keeps the migration's own connection busy.
BuildWatcher = Callable[[str, str], AbstractContextManager[object]]


class Overtaken(Exception):
    """Another process has finished the revision that this one was applying."""


class Install:
    """One schema's install, as the revision files see it.

    Revisions get this rather than Alembic's global `op`, so that they can run inside an
    application's own revision, and in several threads.
    """

    def __init__(
        self,
        schema: str | None = None,
        *,
        force: bool = False,
        watch_build: BuildWatcher = lambda name, builds: nullcontext(),
    ) -> None:
        self.schema, self.force, self._watch_build = Schema(schema), force, watch_build
        self._has_run_a_file = False

    def run(self, context: MigrationContext, migrations: Callable[[], object]) -> None:
        """Calls `migrations`, which reads the current revision and applies the ones after it."""
        self._context = context
        try:
            while True:
                self.execute(_PREPARE)
                try:
                    migrations()
                except Overtaken:
                    continue
                except ConveyorError:  # The caller may go on with its transaction.
                    self.execute(_FINISH)
                    raise
                return self.execute(_FINISH)
        except sqlalchemy.exc.DBAPIError as error:
            raise self._translate(error) from None

    def run_file(self, name: str) -> None:
        """Runs a file as it is, in the caller's transaction."""
        self._has_run_a_file = True
        for statement in read_statements(name):
            self.execute(statement)

    def upgrade(self, start: str, *steps: Step) -> None:
        """Runs the steps on a database at the revision `start`, without stopping its queues."""
        is_first_install = self._has_run_a_file if self._context.as_sql else self.query(_IS_NEW)
        if is_first_install:  # Nobody else can see the tables yet.
            for step in steps:
                for statement in step.statements:
                    self.execute(statement)
            return
        with self._outside_a_transaction(), self._without_timeouts():
            for step in steps:
                logger.info("%s", step.name)
                if isinstance(step, CreateIndex):
                    self._build_index(start, step)
                else:
                    self._run_block(start, step)
        self.execute(_PREPARE)
        if not self._context.as_sql and self.current_revision() != start:
            raise Overtaken
        self.execute(_FORGET_PROGRESS)

    def downgrade(self, start: str, step: Step) -> None:
        """Runs one step in the caller's transaction, so that a later refusal undoes it too."""
        self.execute(step.block(start, commits=False, returns_to_report=False))
        self.execute(_FORGET_PROGRESS)

    def current_revision(self) -> str | None:
        if self.query("select to_regclass(format('%I.conveyor_pg_version', 'conveyor')) is null"):
            return None
        revision: str | None = self.query(
            "select max(version_num) from conveyor.conveyor_pg_version"
        )
        return revision

    def execute(self, statement: str) -> None:
        self._context.execute(self._as_written(statement))

    def query(self, statement: str) -> Any:
        assert self._context.connection is not None
        return self._context.connection.execute(self._as_written(statement)).scalar()

    def _as_written(self, statement: str) -> sqlalchemy.DDL:
        """Unlike text(), DDL takes no colon for a parameter."""
        return sqlalchemy.DDL(self.schema.render(statement).replace("%", "%%"))  # type: ignore[no-untyped-call]

    @contextmanager
    def _outside_a_transaction(self) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                stack.enter_context(self._context.autocommit_block())
            except AssertionError:  # how Alembic says that the transaction is not its own
                raise SchemaError(
                    "this upgrade must commit as it goes, but env.py began a transaction before it "
                    "called context.configure(): commit that first, or run `conveyor-pg migrate` "
                    "before your own migrations"
                ) from None
            try:
                yield
            except BaseException:
                # On a connection that has been lost, leaving the block would raise in its turn.
                with suppress(sqlalchemy.exc.SQLAlchemyError):
                    stack.close()
                raise

    @contextmanager
    def _without_timeouts(self) -> Iterator[None]:
        """An index build that a timeout cancels starts again from nothing, and so never ends."""
        pid = self._pid_known_to_client()
        self.execute(LIFT_TIMEOUTS.format(pid=pid))
        try:
            yield
        finally:
            with suppress(sqlalchemy.exc.SQLAlchemyError):  # The connection may have been lost.
                self.execute(_RESTORE_TIMEOUTS.format(pid=pid))

    def _pid_known_to_client(self) -> str:
        if self._context.as_sql:  # A script cannot tell, and is meant for a direct connection.
            return "pg_backend_pid()"
        assert self._context.connection is not None
        driver: Any = self._context.connection.connection.driver_connection
        if hasattr(driver, "get_server_pid"):  # asyncpg
            return str(driver.get_server_pid())
        return str(driver.info.backend_pid) if hasattr(driver, "info") else "null"

    def _run_block(self, start: str, step: Step) -> None:
        block = step.block(start, commits=True, returns_to_report=not self._context.as_sql)
        while True:
            try:
                return self.execute(block)
            except sqlalchemy.exc.DBAPIError as error:
                if _sqlstate(error) != UNFINISHED:
                    raise
                logger.warning("%s", _message(error))

    def _build_index(self, start: str, index: CreateIndex) -> None:
        if self._context.as_sql:
            index.stand_for_election("script")
            self._run_block(start, index)
            self.execute(index.build)
            self.execute(
                f"do $$ begin if not {index.is_built} then "
                f"raise '{index.name} did not finish: run this script again'; end if; end $$"
            )
            return
        with self._watch_build(index.name, self.schema.render(index.builds_under_way)):
            while not self.query(f"select {index.is_built}") and self.current_revision() == start:
                is_elected = index.stand_for_election(secrets.token_hex(8))
                self._run_block(start, index)
                if not self.query(f"select {is_elected}"):
                    time.sleep(0.2)  # here, because a build waits for every running statement
                    continue
                try:
                    self.execute(index.build)
                except sqlalchemy.exc.DBAPIError as error:
                    if _sqlstate(error) not in _COULD_NOT_LOCK:
                        raise
                    logger.warning("%s: %s; trying again", index.name, _message(error))

    def _translate(self, error: sqlalchemy.exc.DBAPIError) -> ConveyorError:
        if (code := _sqlstate(error)) in ("42P01", "42501"):  # the usual advice is for clients
            return DatabaseError(_message(error), code)
        return translate(error, self.schema)


def _sqlstate(error: sqlalchemy.exc.DBAPIError) -> str | None:
    return getattr(error.orig, "sqlstate", None) or getattr(error.orig, "pgcode", None)


def _message(error: sqlalchemy.exc.DBAPIError) -> str:
    diagnostic = getattr(error.orig, "diag", None)  # asyncpg has none, but is the error's cause
    return str(diagnostic.message_primary if diagnostic else getattr(error.orig, "__cause__", ""))
