"""Alembic's entry point. `-x url=`, `-x schema=` and `-x force=true` are understood."""

from functools import partial
from typing import Any

from alembic import context
from alembic.util import CommandError

from conveyor_pg import ConveyorError
from conveyor_pg.schema.connection import connect, watch_build
from conveyor_pg.schema.install import VERSION_TABLE, Install


def run(**options: Any) -> None:
    install = Install(
        arguments.get("schema"),
        force=arguments.get("force") == "true",
        watch_build=partial(watch_build, arguments.get("url")),
    )
    context.configure(
        **options, version_table=VERSION_TABLE, version_table_schema=install.schema.name
    )
    with context.begin_transaction():
        context.execute("set local statement_timeout = 0")  # which is safe behind a pooler
        install.run(context.get_context(), partial(context.run_migrations, install=install))


arguments = context.get_x_argument(as_dictionary=True)
try:
    if context.is_offline_mode():
        run(dialect_name="postgresql", dialect_opts={"paramstyle": "named"})
    else:
        with connect(arguments.get("url")) as connection:
            run(connection=connection)
except ConveyorError as error:
    raise CommandError(str(error)) from None
