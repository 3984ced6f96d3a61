"""Applies revisions without Alembic's env.py, whose global state cannot be nested or shared."""

from functools import partial

from alembic.runtime.migration import MigrationContext
from alembic.script import Script, ScriptDirectory
from alembic.script.revision import RevisionError

from conveyor_pg.errors import SchemaError
from conveyor_pg.schema.connection import connect, watch_build
from conveyor_pg.schema.install import Install
from conveyor_pg.schema.steps import MIGRATIONS

# The table that Alembic would make.
CREATE_VERSION_TABLE = """create table if not exists conveyor.conveyor_pg_version (
  version_num varchar(32) not null, constraint conveyor_pg_version_pkc primary key (version_num))"""


def migrate(url: str | None = None, *, schema: str | None = None, revision: str = "head") -> None:
    install = Install(schema, watch_build=partial(watch_build, url))
    with connect(url) as connection:
        context = MigrationContext.configure(connection)
        with context.begin_transaction():
            context.execute("set local statement_timeout = 0")  # which is safe behind a pooler
            apply_revisions(context, install, revision)


def apply_revisions(
    context: MigrationContext,
    install: Install,
    target: str,
    *,
    start: str | None = None,
    is_upgrade: bool = True,
) -> None:
    """Moves `install` to the revision `target`. With `--sql`, it is taken to be at `start`."""

    def migrations() -> None:
        current = start if context.as_sql else install.current_revision()
        current = None if current == "base" else current
        for script in _plan(current, target, is_upgrade):
            if current is None:
                install.execute(CREATE_VERSION_TABLE)
            (script.module.upgrade if is_upgrade else script.module.downgrade)(install)
            reached = script.revision if is_upgrade else script.module.down_revision
            install.execute(_stamp(current, reached))
            current = reached

    install.run(context, migrations)


def _plan(current: str | None, target: str, is_upgrade: bool) -> list[Script]:
    scripts = ScriptDirectory(str(MIGRATIONS))
    heads = (current,) if current else ()
    try:
        if not is_upgrade:
            return list(scripts.iterate_revisions(heads, target, select_for_downgrade=True))
        if current and current not in {script.revision for script in scripts.walk_revisions()}:
            return []  # a newer release has been here, as happens in a rolling deploy
        return list(scripts.iterate_revisions(target, heads, implicit_base=True))[::-1]
    except RevisionError as error:
        raise SchemaError(f"cannot migrate to {target!r}: {error}") from None


def _stamp(old: str | None, new: str | None) -> str:
    table = "conveyor.conveyor_pg_version"
    if old is None:
        return f"insert into {table} values ('{new}')"
    if new is None:
        return f"delete from {table}"
    return f"update {table} set version_num = '{new}' where version_num = '{old}'"
