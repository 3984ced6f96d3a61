"""Publications, logical subscribers and restores."""

from conveyor_pg import NewJob
from tests.support import wait_for, wait_for_state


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
