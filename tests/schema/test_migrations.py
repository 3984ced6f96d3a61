import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from conveyor_pg import DatabaseError, migrate
from conveyor_pg._sql import REVISION
from conveyor_pg.testing.fixtures import new_database
from tests.conftest import Sql
from tests.releases.rolling import open_reader
from tests.support import (
    CLI,
    App,
    Recorder,
    changed,
    dump,
    engine_url,
    environment,
    run,
    wait_for,
    wait_for_state,
)

ALEMBIC = [sys.executable, "-m", "alembic"]
AWKWARD = "Odd \"schema\" $$ 'x' 100% %(s)s :p é;"


@pytest.mark.slow
def test_alembic_its_sql_script_and_migrate_make_the_same_schema(server_url, url, empty_url, psql):
    assert run([*ALEMBIC, "upgrade", "head"], empty_url).returncode == 0
    assert run([*ALEMBIC, "current"], empty_url).stdout == f"{REVISION} (head)\n"
    script = run([*ALEMBIC, "upgrade", "head", "--sql"]).stdout
    with new_database(server_url) as scripted:
        assert psql(script, scripted).stderr == ""
        assert dump(url) == dump(empty_url) == dump(scripted)


@pytest.mark.slow
def test_downgrade_refuses_to_destroy_jobs_unless_told_then_leaves_nothing(url, sql):
    sql("insert into conveyor.jobs (queue_name, name) values ('q', 'a')")
    refused = run([*ALEMBIC, "downgrade", "base"], url)
    assert refused.returncode and "would destroy 1 jobs" in refused.stdout + refused.stderr
    assert sql.value("select count(*) from conveyor.jobs") == 1
    assert run([*ALEMBIC, "-x", "force=true", "downgrade", "base"], url).returncode == 0
    left = sql("""select pg_describe_object(classid, objid, 0) from pg_depend
                  where refobjid in ('conveyor'::regnamespace, 'public'::regnamespace)""")
    assert left == [("table conveyor.conveyor_pg_version",)]
    assert run([*ALEMBIC, "upgrade", "head"], url).returncode == 0
    assert run([*ALEMBIC, "downgrade", "base"], url).returncode == 0


@pytest.mark.slow
def test_alembic_with_no_url_says_how_to_give_one():
    done = run([*ALEMBIC, "upgrade", "head"])
    assert done.returncode and "CONVEYOR_DATABASE_URL" in done.stdout + done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_eight_processes_migrate_at_once(empty_url):
    with Sql.connect(empty_url, autocommit=True) as sql:
        sql(f"alter database {sql.info.dbname} set default_transaction_isolation = serializable")
    processes = [subprocess.Popen([*CLI, "migrate"], env=environment(empty_url)) for _ in range(8)]
    assert [process.wait(120) for process in processes] == [0] * 8


def test_migrating_leaves_logging_alone(empty_url):
    mine = logging.getLogger("an.application")
    before = logging.root.handlers[:], logging.root.level
    migrate(empty_url)
    assert (logging.root.handlers, logging.root.level) == before and not mine.disabled


def test_a_database_that_cannot_hold_unicode_is_refused(server_url):
    options = "encoding 'LATIN1' locale 'C' template template0"
    with new_database(server_url, options) as url, pytest.raises(DatabaseError, match="UTF8"):
        migrate(url)


@pytest.mark.slow
def test_two_installs_share_a_database_and_nothing_else(app, url, console):
    migrate(url, schema=AWKWARD)
    odd_store, heard = app.new_store(schema=AWKWARD), []
    usual, odd = app.queue(), app.queue(store=odd_store)
    odd.events.on("paused", heard.append)
    app.worker(Recorder())
    app.worker(Recorder(), store=odd_store)
    usual.pause()
    held = usual.add("held")
    wait_for_state(odd, odd.add("a"), "completed", 3)
    odd.pause("a", duration=60)
    assert [event.job_name for event in heard] == ["a"] and usual.get_job(
        held.id
    ).state == "waiting"
    assert len(odd_store.get_workers()) == len(odd_store.get_status().pauses) == 1
    for arguments in (["-x", "force=true", "downgrade", "base"], ["upgrade", "head"]):
        odd_store.close()
        assert run([*ALEMBIC, *arguments], url, CONVEYOR_SCHEMA=AWKWARD).returncode == 0
    assert console("select queue_name, job_name from paused_job_names") == [("q", "__all__")]


@pytest.mark.parametrize("may_create_in_public", [True, False])
@pytest.mark.slow
def test_an_owner_need_not_be_a_superuser(new_role, empty_url, may_create_in_public, caplog):
    role = new_role()
    with Sql.connect(empty_url, autocommit=True) as admin:
        admin(f"create schema conveyor authorization {role}")
        if may_create_in_public:
            admin(f"grant create on schema public to {role}")
        migrate(as_owner := changed(empty_url, user=role, password="secret"))
        has_view = admin.value("select to_regclass('public.paused_job_names') is not null")
    assert (
        has_view == may_create_in_public == ("write conveyor.paused_job_names" not in caplog.text)
    )
    app = App(as_owner)
    with app.cleanup:
        app.worker(Recorder())
        with app.queue().paused():
            job = app.queue().add("a")
        wait_for_state(app.queue(), job, "completed", 3)


@pytest.mark.slow
def test_an_applications_own_tables_of_the_same_names_are_left_alone(new_role, empty_url, caplog):
    role = new_role()
    with Sql.connect(empty_url, autocommit=True) as sql:
        sql("create table jobs (x int); create table paused_job_names (x int)")
        migrate(empty_url)
        assert "is not ours" in caplog.text
        sql("select conveyor.grant_access(%s, 'operator')", role)
        assert not sql.value("select has_table_privilege(%s, 'paused_job_names', 'select')", role)
        assert run([*ALEMBIC, "downgrade", "base"], empty_url).returncode == 0
        assert sql("select * from jobs, paused_job_names") == []


@pytest.mark.slow
def test_dump_and_restore_keep_jobs_pauses_and_history(sync_app, url, empty_url, psql):
    queue = sync_app.queue()
    with sync_app.worker(lambda job: 1 / job.data, start=False):
        wait_for_state(queue, queue.add("a", 0, max_attempts=1), "failed")
        wait_for_state(queue, queue.add("a", 2), "completed")
    queue.pause("held", reason="why", duration="1h")
    jobs = [queue.add("held", {"é": [1]}), queue.add("a", delay="1h"), queue.add("a", 1)]
    assert psql("\n".join(dump(url, "--inserts")), empty_url).stderr == ""
    assert dump(url) == dump(empty_url)
    store = sync_app.new_store(empty_url)
    restored = sync_app.queue(store=store)
    assert restored.get_pause_history() == queue.get_pause_history()
    sync_app.worker(Recorder(), store=store)
    wait_for_state(restored, jobs[2], "completed")
    assert restored.get_job(jobs[0].id) == jobs[0] and restored.add("a").id == jobs[2].id + 1


APP_ENV = """
import asyncio, os, sqlalchemy as sa
from alembic import context
from sqlalchemy.ext.asyncio import create_async_engine
from conveyor_pg.schema import include_object

metadata = sa.MetaData()
sa.Table("jobs", metadata, sa.Column("title", sa.Text))

def apply(connection=None, **options):
    context.configure(connection, target_metadata=metadata, include_schemas=True,
                      include_object=None if os.environ.get("UNFILTERED") else include_object,
                      **options)
    with context.begin_transaction():
        context.run_migrations()

async def apply_async():
    async with create_async_engine(os.environ["APP_URL"], poolclass=sa.NullPool).connect() as c:
        await c.run_sync(apply)

if context.is_offline_mode():
    apply(dialect_name="postgresql", dialect_opts={"paramstyle": "named"})
elif "asyncpg" in os.environ["APP_URL"]:
    asyncio.run(apply_async())
else:
    with sa.create_engine(os.environ["APP_URL"]).connect() as connection:
        if os.environ.get("OWN_TRANSACTION"):
            connection.begin()
        apply(connection)
        connection.commit()
"""
APP_REVISION = """
import sqlalchemy as sa
from alembic import op
import conveyor_pg.schema

revision, down_revision = "app1", None

def upgrade():
    conveyor_pg.schema.upgrade(op, "0001")
    op.create_table("jobs", sa.Column("title", sa.Text), schema="public")

def downgrade():
    conveyor_pg.schema.downgrade(op, "base")
    op.drop_table("jobs", schema="public")
"""
APP_UPGRADE = """
from alembic import op
import conveyor_pg.schema

revision, down_revision = "app2", "app1"

def upgrade():
    conveyor_pg.schema.upgrade(op, "0002", start="0001")
    op.execute("insert into public.jobs values ('upgraded')")

def downgrade():
    conveyor_pg.schema.downgrade(op, "0001", start="0002")
"""


@pytest.fixture
def app_alembic(tmp_path):
    (tmp_path / "versions").mkdir()
    (tmp_path / "alembic.ini").write_text("[alembic]\nscript_location = .\n")
    (tmp_path / "env.py").write_text(APP_ENV)
    (tmp_path / "versions/app1.py").write_text(APP_REVISION)
    (tmp_path / "versions/app2.py").write_text(APP_UPGRADE)

    def alembic(url, driver, *arguments, **env):
        app_url = engine_url(url, driver).render_as_string(hide_password=False)
        return run([*ALEMBIC, *arguments], cwd=tmp_path, APP_URL=app_url, **env)

    return alembic


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "asyncpg"])
@pytest.mark.slow
def test_life_inside_an_applications_alembic_history(app_alembic, url, empty_url, driver):
    assert app_alembic(empty_url, driver, "upgrade", "head").stderr == ""
    assert dump(empty_url, "-n", "conveyor") == dump(url, "-n", "conveyor")
    assert app_alembic(empty_url, driver, "check").returncode == 0
    assert "remove_table" in app_alembic(empty_url, driver, "check", UNFILTERED="1").stdout
    assert app_alembic(empty_url, driver, "downgrade", "base").returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "asyncpg"])
def test_an_applications_history_upgrades_a_queue_in_use(app_alembic, url, old_url, driver):
    waits = """select count(distinct query_start) from pg_stat_activity
               where datname = current_database() and wait_event = 'PgSleep'
                 and query_start > backend_start + '2 s'"""
    with Sql.connect(old_url, autocommit=True) as sql:
        with ThreadPoolExecutor() as threads, open_reader(old_url) as reader:
            upgrade = threads.submit(app_alembic, old_url, driver, "upgrade", "head")
            wait_for(lambda: upgrade.done() or sql.value(waits), 60)
            sql("insert into conveyor.jobs (queue_name, name) values ('q', 'a')")
            named = f"waiting for process {reader.info.backend_pid} "
        assert upgrade.result().returncode == 0 and named in upgrade.result().stderr
        assert sql("select * from public.jobs") == [("upgraded",)]
    only_ours = ("--schema-only", "-n", "conveyor")
    assert dump(old_url, *only_ours) == dump(url, *only_ours)


@pytest.mark.slow
def test_a_transaction_of_the_applications_own_can_install_but_not_upgrade(app_alembic, empty_url):
    def upgrade():
        return app_alembic(empty_url, "psycopg", "upgrade", "head", OWN_TRANSACTION="1")

    assert upgrade().stderr == ""
    assert app_alembic(empty_url, "psycopg", "downgrade", "app1").returncode == 0
    assert "run `conveyor-pg migrate` before" in upgrade().stderr
    migrate(empty_url)
    assert upgrade().stderr == ""


@pytest.mark.slow
def test_an_applications_offline_script_includes_ours(app_alembic, url, empty_url, psql):
    script = app_alembic(empty_url, "psycopg", "upgrade", "head", "--sql").stdout
    assert (
        script.count("BEGIN;") == script.count("COMMIT;") and psql(script, empty_url).stderr == ""
    )
    assert dump(empty_url, "-n", "conveyor") == dump(url, "-n", "conveyor")


@pytest.mark.slow
def test_autogenerate_spares_our_tables_when_the_login_is_named_like_our_schema(
    new_role, app_alembic, empty_url, tmp_path
):
    role = new_role()
    with Sql.connect(empty_url, autocommit=True) as admin:
        admin(f"grant create on database {admin.info.dbname} to {role}")
        admin(f"grant create on schema public to {role}")
        admin(f"set role {role}; create table public.alembic_version (version_num text)")
    as_role = changed(empty_url, user=role, password="secret")
    assert app_alembic(as_role, "psycopg", "upgrade", "head", CONVEYOR_SCHEMA=role).stderr == ""
    unfiltered = app_alembic(as_role, "psycopg", "check", UNFILTERED="1").stdout
    filtered = app_alembic(as_role, "psycopg", "check").stdout
    for ours in ("conveyor_pg_version", "paused_job_names", "worker_leases", "max_attempts"):
        assert ours in unfiltered and ours not in filtered


def test_an_install_that_would_hide_an_applications_jobs_table_is_refused(empty_url):
    with Sql.connect(empty_url, autocommit=True) as sql:
        sql("create table public.jobs (title text)")
        with pytest.raises(DatabaseError, match="would hide"):
            migrate(empty_url, schema=sql.info.user)
