"""Migrating a Citus node. No package source has Citus, so an event trigger stands in for it.

Like a data node, it refuses DDL while `citus.enable_ddl_propagation` is on. It lets an index of a
local table through, as Citus does.
"""

import sys

import pytest
import sqlalchemy
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext

import conveyor_pg.schema
from conveyor_pg import SchemaError, Store, migrate
from tests.conftest import Sql
from tests.support import engine_url, run

SETTING = "select current_setting('citus.enable_ddl_propagation', true)"
ALEMBIC = [sys.executable, "-m", "alembic"]


@pytest.fixture
def node(empty_url):
    with Sql.connect(empty_url, autocommit=True) as sql:
        sql(f"""create function refuse() returns event_trigger language plpgsql as $$ begin
                  if ({SETTING}) = 'on' and tg_tag <> 'CREATE INDEX' then
                    raise 'operation is not allowed on this node: %', tg_tag;
                  end if; end $$""")
        sql("create event trigger refuse on ddl_command_start execute function refuse()")
        sql(f"alter database {sql.info.dbname} set citus.enable_ddl_propagation = on")
    return empty_url


@pytest.mark.slow
def test_migrate_grants_alembic_and_its_script(new_role, node, psql):
    role = new_role()
    migrate(node, revision="0001")
    migrate(node)
    with Store(node) as store, Sql.connect(node) as sql:
        store.grant(role, "worker")
        sql("select conveyor.grant_access(%s, 'operator')", role)
        sql("select conveyor.revoke_unwanted_grants()")
        assert sql.value(SETTING) == "on"
    assert run([*ALEMBIC, "downgrade", "0001"], node).returncode == 0
    script = run([*ALEMBIC, "upgrade", "0001:head", "--sql"]).stdout
    done = psql(f"{script}\n{SETTING}", node)
    assert (done.returncode, done.stdout.split()[-1]) == (0, "on"), done.stderr
    assert "not allowed on this node" in psql("create table mine ()", node).stderr


@pytest.mark.slow
def test_an_applications_own_revisions_propagate_as_before(node, sql):
    engine = sqlalchemy.create_engine(engine_url(node, "psycopg"), poolclass=sqlalchemy.NullPool)
    with engine.connect() as connection:
        context = MigrationContext.configure(connection)
        for revision in ("0001", "0002"):
            with context.begin_transaction():
                conveyor_pg.schema.upgrade(Operations(context), revision)
                assert connection.exec_driver_sql(SETTING).scalar() == "on"
                with pytest.raises(SchemaError):
                    conveyor_pg.schema.upgrade(Operations(context), "unknown")
                assert connection.exec_driver_sql(SETTING).scalar() == "on"
    sql("select conveyor.revoke_unwanted_grants()")
    assert sql.value(SETTING) is None  # A server without Citus is not given the setting.
