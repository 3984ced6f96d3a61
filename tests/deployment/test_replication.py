"""Publications, logical subscribers and restores."""

import psycopg
import pytest

from conveyor_pg import NewJob, migrate
from conveyor_pg.embedded import LocalPostgres
from conveyor_pg.testing.fixtures import new_database
from tests.conftest import Sql
from tests.support import App, dump_script, wait_for, wait_for_state

AS_REPLICA = "set session_replication_role = replica"


def test_every_table_has_a_replica_identity(sql):
    tables = sql("""
        select relname, relreplident = 'f' or exists (
          select from pg_index where indrelid = c.oid
            and case relreplident when 'd' then indisprimary else indisreplident end)
        from pg_class c where relnamespace = 'conveyor'::regnamespace and relkind in ('r', 'p')""")
    assert ("jobs", True) in tables
    assert [name for name, has_identity in tables if not has_identity] == []


def test_flows_and_breakers_work_under_a_publication_of_all_tables(sync_app, sql):
    sql("create publication everything for all tables")
    queue = sync_app.queue()
    queue.set_breaker("broken", failures=1)
    worker = sync_app.worker(lambda job: 1 / (job.name != "broken"))
    root = sync_app.store.add_flow(NewJob("parent", queue_name="q", children=[NewJob("child")]))
    wait_for_state(queue, root, "completed")
    queue.add("broken")
    wait_for(lambda: queue.is_paused("broken"))
    queue.resume("broken", force=True)
    assert worker.health == "ok"


def contents(sql):
    tables = ("pause_history", "paused_job_names", "limits", "jobs", "conveyor_pg_version")
    return {table: sql(f"select t::text from conveyor.{table} t order by 1") for table in tables}


def make_history(queue):
    queue.add("a")
    queue.pause("a", reason="first")
    queue.pause("a", reason="second")
    queue.pause("b")
    queue.resume("b")
    queue.set_limit("a", concurrency=1)


@pytest.mark.slow
def test_a_logical_subscriber_gets_the_history_once(local_binaries):
    with (
        LocalPostgres(settings={"wal_level": "logical", "fsync": "off"}) as server,
        new_database(server.url) as copy_url,
        Sql.connect(server.url, autocommit=True) as source,
        Sql.connect(copy_url, autocommit=True) as copy,
    ):
        migrate(server.url)
        migrate(copy_url)
        app = App(server.url)
        with app.cleanup:
            make_history(app.queue("before"))
            source("create publication everything for all tables")
            source("select pg_create_logical_replication_slot('copy', 'pgoutput')")
            copy(f"""create subscription copy connection '{server.url}' publication everything
                     with (create_slot = false)""")
            try:
                wait_for(
                    lambda: not copy("select 1 from pg_subscription_rel where srsubstate <> 'r'"),
                    90,
                )
                make_history(app.queue("after"))
                wait_for(lambda: contents(copy) == contents(source))
                source("truncate conveyor.paused_job_names")
                wait_for(lambda: contents(copy) == contents(source))
            finally:
                copy("drop subscription copy")


@pytest.mark.parametrize("form", [[], ["--inserts"]])
@pytest.mark.slow
def test_a_restore_as_a_replica_copies_the_history_once(sync_app, url, empty_url, sql, psql, form):
    make_history(sync_app.queue())
    sql("insert into paused_job_names (queue_name, expires_at) values ('ended', '2001-01-01')")
    migrate(empty_url)
    done = psql(f"{AS_REPLICA};\n{dump_script(url, '--data-only', *form)}", empty_url)
    assert done.returncode == 0, done.stderr
    with Sql.connect(empty_url) as restored:
        assert contents(restored) == contents(sql)


def test_a_person_who_acts_as_a_replica_is_still_recorded(sync_app, sql):
    sql(AS_REPLICA)
    sql("insert into paused_job_names (queue_name) values ('q')")
    sql("update paused_job_names set reason = 'why'")
    sql("delete from paused_job_names")
    assert sql("select action, still_held from conveyor.pause_history order by id") == [
        ("paused", True),
        ("changed", True),
        ("resumed", False),
    ]


def test_a_pause_that_is_copied_in_still_waits_for_claims_under_way(sql, console):
    console("select pg_advisory_xact_lock_shared(conveyor.barrier_lock_key())")
    sql(f"{AS_REPLICA}; set lock_timeout = '50ms'")
    with pytest.raises(psycopg.errors.LockNotAvailable):
        sql("insert into paused_job_names (queue_name, paused_at) values ('q', '2001-01-01')")
