"""Upgrading a database that is in use: waiting, interruptions, rivals and downgrades."""

import contextlib
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext

from conveyor_pg import SchemaError, migrate, schema
from conveyor_pg._sql import REVISION
from conveyor_pg.schema.steps import MIGRATIONS
from conveyor_pg.testing.fixtures import new_database
from tests.conftest import Sql
from tests.releases.rolling import open_reader
from tests.schema.test_migrations import ALEMBIC, AWKWARD
from tests.schema.test_revision import assert_same_schema, downgrade
from tests.support import CLI, changed, dump, engine_url, environment, run, wait_for

FAILED_PARENTS = """
insert into conveyor.jobs (queue_name, name, state, finished_at, on_child_failure, claim)
select 'q', 'a', 'failed', now(), 'fail', n % 2 from generate_series(1, 12000) n"""
CAUSES = "select claim, failure_cause, count(*) from conveyor.jobs group by 1, 2 order by 1"
SESSIONS = "select from pg_stat_activity where datname = current_database()"
BUILDER = """select pid from pg_stat_progress_create_index
             where datname = current_database() and phase = 'waiting for old snapshots'"""


@pytest.fixture
def old(old_url):
    with Sql.connect(old_url, autocommit=True) as connection:
        yield connection


def revision_of(sql):
    return sql.value("select version_num from conveyor.conveyor_pg_version")


class Interrupted(Exception):
    pass


@pytest.mark.slow
def test_an_upgrade_that_is_interrupted_before_each_step_goes_on_from_there(
    old_url, old, url, before_each_step
):
    old(FAILED_PARENTS)
    reached = []

    def interrupt_once(step):
        if step not in reached:
            reached.append(step)
            raise Interrupted

    before_each_step(interrupt_once)
    while revision_of(old) != REVISION:
        with contextlib.suppress(Interrupted):
            migrate(old_url)
    assert len(reached) > 3 and old(CAUSES) == [(0, "child", 6000), (1, None, 6000)]
    assert_same_schema(old_url, url)


@pytest.mark.slow
def test_an_index_build_names_who_holds_it_up_and_survives_being_ended(old_url, old, url, caplog):
    with ThreadPoolExecutor() as threads, Sql.connect(old_url) as reader:
        reader("set transaction isolation level repeatable read; select 1")  # it locks nothing
        migration = threads.submit(migrate, old_url)
        wait_for(lambda: f"held up by process {reader.info.backend_pid} " in caplog.text)
        old("select pg_terminate_backend(%s)", wait_for(lambda: old(BUILDER))[0][0])
        assert "connection to PostgreSQL was lost" in str(migration.exception(60))
    assert old.value("select count(*) from pg_index where not indisvalid") == 1
    migrate(old_url)
    assert old.value("select count(*) from pg_index where not indisvalid") == 0
    assert_same_schema(old_url, url)


@pytest.mark.slow
def test_a_backfill_keeps_its_batches_while_it_waits_for_a_row(
    old_url, old, before_each_step, caplog
):
    old(FAILED_PARENTS)
    with ThreadPoolExecutor() as threads, Sql.connect(old_url) as console:
        lock = "select from conveyor.jobs where id = 12000 for update"
        before_each_step(lambda step: step == "filling in jobs.failure_cause" and console(lock))
        migration = threads.submit(migrate, old_url)
        wait_for(lambda: "filling in jobs.failure_cause: waiting" in caplog.text, 60)
        wait_for(lambda: old.value("select count(failure_cause) from conveyor.jobs") == 5000)
    migration.result()
    assert old(CAUSES) == [(0, "child", 6000), (1, None, 6000)]


def test_a_waiting_cycle_enters_the_new_routines_only(old_url, old, before_each_step):
    def stop_before_the_routines(step):
        if step == "replacing the routines":
            raise Interrupted

    before_each_step(stop_before_the_routines)
    with pytest.raises(Interrupted):
        migrate(old_url)
    cycle = "call conveyor.fetch_next_jobs('w', 'q', 1, null, null, null, null, null, null)"
    with ThreadPoolExecutor() as threads, Sql.connect(old_url) as migration:
        migration("lock table conveyor.jobs")
        reply = threads.submit(old.value, cycle)
        wait_for(
            lambda: migration(
                "select from pg_locks where relation = 'conveyor.jobs'::regclass and not granted"
            )
        )
        migration((MIGRATIONS / "versions/0002/bypass_gate.sql").read_text())
        migration("""drop function conveyor.claim_jobs, conveyor.settle_and_claim;
                     create function conveyor.settle_and_claim(text, text, int, int, bigint, bigint[],
                       bigint[], jsonb, jsonb) returns text language sql return 'new'""")
    assert reply.result() == "new"


@pytest.mark.slow
def test_eight_processes_upgrade_at_once_whatever_the_defaults(old_url, old, url):
    old(FAILED_PARENTS)
    for setting in ("default_transaction_isolation = serializable", "lock_timeout = 1"):
        old(f"alter database {old.info.dbname} set {setting}")
    with open_reader(old_url):
        commands = [[*CLI, "migrate"], [*ALEMBIC, "upgrade", "head"]] * 4
        processes = [subprocess.Popen(command, env=environment(old_url)) for command in commands]
        wait_for(lambda: old(f"{SESSIONS} and query like 'do $step$%'") == 8, 120, 0.1)
    assert [process.wait(120) for process in processes] == [0] * 8
    assert old(CAUSES) == [(0, "child", 6000), (1, None, 6000)]
    assert_same_schema(old_url, url)


@pytest.mark.slow
def test_the_sql_script_waits_for_a_reader_and_can_be_run_again(old_url, old, url, psql):
    script = run([*ALEMBIC, "upgrade", "0001:head", "--sql"]).stdout
    with ThreadPoolExecutor() as threads, open_reader(old_url):
        upgrade = threads.submit(psql, script, old_url)
        wait_for(lambda: old(f"{SESSIONS} and wait_event = 'PgSleep'"))
        old(FAILED_PARENTS)
    assert upgrade.result().returncode == 0, upgrade.result().stderr
    assert psql(script, old_url).returncode == 0
    assert old(CAUSES) == [(0, "child", 6000), (1, None, 6000)]
    assert_same_schema(old_url, url)


@pytest.mark.slow
@pytest.mark.slow
@pytest.mark.parametrize("way", ["script", "host"])
def test_an_index_build_outlasts_the_sessions_timeouts_which_are_then_put_back(
    old_url, old, psql, way
):
    timeouts = "set statement_timeout = '2s'; set lock_timeout = '1s';"
    show = "select current_setting('statement_timeout') || ' ' || current_setting('lock_timeout')"

    def script():
        upgrade = run([*ALEMBIC, "upgrade", "0001:head", "--sql"]).stdout
        done = psql(f"{timeouts}\n{upgrade}\n{show}", old_url)
        return done.stdout + done.stderr

    def host():
        url = engine_url(old_url, "psycopg")
        with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).connect() as connection:
            context = MigrationContext.configure(connection)
            with context.begin_transaction():
                context.execute(timeouts)
                schema.upgrade(Operations(context), REVISION)
                return connection.exec_driver_sql(show).scalar()

    long_build = (
        f"{SESSIONS} and query like 'create index%' and state = 'active'"
        " and query_start < now() - interval '2.5 s'"
    )
    with ThreadPoolExecutor() as threads, Sql.connect(old_url) as reader:
        reader("set transaction isolation level repeatable read; select 1")
        upgrade = threads.submit({"script": script, "host": host}[way])
        wait_for(lambda: upgrade.done() or old(long_build), 60, 0.1)
    assert "2s 1s" in upgrade.result()
    assert revision_of(old) == REVISION


@pytest.mark.slow
def test_an_install_in_another_schema_upgrades_alone(old_url, old, url):
    migrate(old_url, schema=AWKWARD, revision="0001")
    migrate(old_url, schema=AWKWARD)
    assert revision_of(old) == "0001"
    migrate(old_url)
    migrate(url, schema=AWKWARD)
    assert_same_schema(old_url, url)


@pytest.mark.slow
def test_a_superusers_upgrade_leaves_everything_with_its_owner(new_role, server_url):
    role = new_role()
    with (
        new_database(server_url, f"owner {role}") as mixed,
        new_database(server_url, f"owner {role}") as own,
    ):
        migrate(changed(mixed, user=role, password="secret"), revision="0001")
        migrate(mixed)
        migrate(changed(own, user=role, password="secret"))
        assert_same_schema(mixed, own)


@pytest.mark.slow
def test_a_downgrade_keeps_jobs_and_loses_data_only_when_forced(sync_app, url, sql):
    sync_app.queue().every("1h", "a", group="acme")
    sql("insert into conveyor.jobs (queue_name, name, min_revision) values ('q', 'a', 2)")
    assert "would lose data: 1 jobs" in (done := downgrade(url)).stdout + done.stderr
    assert "1 schedules whose jobs expire or have a group" in done.stdout + done.stderr
    assert revision_of(sql) == REVISION
    assert downgrade(url, "0001", "-x", "force=true").returncode == 0
    assert revision_of(sql) == "0001" and sql("select name from conveyor.jobs") == [("a",)]


@pytest.mark.slow
def test_a_downgrade_waits_for_jobs_that_take_turns_and_keeps_keys_held(sync_app, url, sql):
    queue = sync_app.queue()
    old = queue.add("a", dedup_key="k")
    sql("update conveyor.jobs set state = 'active', claim = 1")
    new = queue.add("a", dedup_key="k", dedup_replace=True)
    queue.remove(queue.add("b", dedup_key="k").id)
    refusal = (done := downgrade(url)).stdout + done.stderr
    assert "1 jobs that wait for another" in refusal and "1 running jobs that newer" in refusal
    sql("update conveyor.jobs set state = 'completed' where id = %s", old.id)
    assert downgrade(url).returncode == 0
    assert sql.value("select id from conveyor.job_with_key('q', 'k')") == new.id
    sql("select conveyor.advance_flows()")
    assert sql.value("select state from conveyor.jobs where id = %s", new.id) == "waiting"


@pytest.mark.slow
def test_a_downgrade_that_a_later_revision_refuses_changes_nothing(url, sql):
    sql("insert into conveyor.jobs (queue_name, name) values ('q', 'a')")
    before = dump(url)
    assert downgrade(url, "base").returncode and dump(url) == before


def test_an_older_target_or_a_newer_database_is_left_alone(url, sql):
    migrate(url, revision="0001")
    assert revision_of(sql) == REVISION
    sql("update conveyor.conveyor_pg_version set version_num = '9999'")
    migrate(url)
    with pytest.raises(SchemaError, match="cannot migrate to 'nowhere'"):
        migrate(url, schema="other", revision="nowhere")
