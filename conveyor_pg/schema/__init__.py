"""Our revisions inside an application's Alembic history. Importing this loads Alembic."""

from typing import Any

from alembic.operations import Operations

from conveyor_pg.errors import ConveyorError
from conveyor_pg.schema.install import Install
from conveyor_pg.schema.runner import apply_revisions

__all__ = ["Install", "downgrade", "include_object", "upgrade"]


def upgrade(
    op: Operations | Any, revision: str, *, schema: str | None = None, start: str = "base"
) -> None:
    """Apply our revisions up to `revision`, from an application's own revision file.

        def upgrade():
            conveyor_pg.schema.upgrade(op, "0002")

    A first install is part of the application's transaction. An upgrade commits that transaction
    and goes on in short ones of its own, so that the queue keeps running.

    `start` matters only with `--sql`, where the current revision cannot be read.
    """
    apply_revisions(op.get_context(), Install(schema), revision, start=start)


def downgrade(
    op: Operations | Any,
    revision: str,
    *,
    schema: str | None = None,
    force: bool = False,
    start: str | None = None,
) -> None:
    """The reverse of `upgrade`. It refuses to lose data unless `force` is true."""
    context = op.get_context()
    if context.as_sql and start is None:
        raise ConveyorError("with --sql there is no database to ask: pass the revision as start=")
    apply_revisions(context, Install(schema, force=force), revision, start=start, is_upgrade=False)


def include_object(
    item: Any, name: str | None, type_: str, reflected: bool, compare_to: Any
) -> bool:
    """Hides our tables from an application's autogenerate, when its env.py passes it on.

        context.configure(..., include_object=conveyor_pg.schema.include_object)

    It goes by the tables' comments, so it needs no schema name, and works when ours is the default.
    """
    existing = item if reflected else compare_to
    return type_ != "table" or not (getattr(existing, "comment", "") or "").startswith(
        "conveyor-pg:"
    )
