"""${message}"""

from conveyor_pg.schema.install import Install
from conveyor_pg.schema.steps import Transaction

revision = ${repr(up_revision)}
down_revision = ${repr(down_revision)}


def upgrade(install: Install) -> None:
    files = ["generated/upgrade_drop", "tables", "generated/upgrade_create"]
    install.upgrade(down_revision, _transaction("replacing the routines", files))


def downgrade(install: Install) -> None:
    files = ["generated/downgrade_drop", "downgrade", "generated/downgrade_create"]
    install.downgrade(revision, _transaction("downgrading", files))


def _transaction(name: str, files: list[str]) -> Transaction:
    files = ["save_grants", *files, "restore_grants"]
    return Transaction(name, *(f"{revision}/{file}.sql" for file in files))
