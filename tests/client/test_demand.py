"""The figure to scale on is what runs or could start, and 0 only if no worker is needed."""

from datetime import UTC, datetime

import pytest

from conveyor_pg import InvalidValue, NewJob
from tests.conftest import Sql
from tests.support import Recorder, changed, wait_for

PAST = datetime(2001, 1, 1, tzinfo=UTC)


def activate(sql, *jobs, worker="w"):
    sql("""insert into conveyor.worker_leases (id, queue_name, host, pid, concurrency, paused_locally, lease)
           values ('w', 'q', 'host', 1, 1, false, '1 hour') on conflict do nothing""")
    claim = "update conveyor.jobs set state = 'active', worker_id = %s where id = any (%s)"
    sql(claim, worker, [job.id for job in jobs])


def drain(app):
    seen = Recorder()
    app.worker(seen, start=False).drain()
    return seen.names


def test_it_is_capped_and_needs_only_the_schema(new_role, app, sql, url):
    queue = app.queue()
    assert queue.get_demand() == 0
    queue.add_bulk([NewJob("a")] * 3 + [NewJob("b", group="g")] * 3)
    assert (queue.get_demand(), queue.get_demand(4)) == (6, 4)
    with pytest.raises(InvalidValue, match="most"):
        queue.get_demand(0)

    sql(f"grant usage on schema conveyor to {(role := new_role())}")
    with Sql.connect(changed(url, user=role, password="secret"), autocommit=True) as scaler:
        scaler("set default_transaction_read_only = on")
        assert scaler.value("select conveyor.demand('q')") == 6
        for arguments, message in (("'__all__'", "one queue"), ("'q', null", "most must be")):
            with pytest.raises(Exception, match=message):
                scaler(f"select conveyor.demand({arguments})")


def test_it_allows_for_pauses_limits_rates_ramps_and_canaries(sync_app, sql):
    queue = sync_app.queue()
    jobs = queue.add_bulk([NewJob("a")] * 20 + [NewJob("b")] * 5)
    queue.add("a", delay="1h")
    queue.add("a", expires_at=PAST)
    activate(sql, *jobs[:2])
    assert queue.get_demand() == 25
    queue.set_limit("a", concurrency=3)
    assert queue.get_demand() == 3 + 5
    queue.set_limit(concurrency=4)
    assert queue.get_demand() == 4
    queue.clear_limit()
    queue.set_limit("a", concurrency=None, rate="10/s")
    assert queue.get_demand() == 2 + 10 + 5
    queue.set_limit("a", rate="1/h")
    assert queue.get_demand() == 2 + 1 + 5
    sql("insert into conveyor.buckets values ('q', 'a', 0, now())")
    assert queue.get_demand() == 2 + 5

    queue.pause("b", duration="1h")
    assert queue.get_demand() == 2
    queue.canary(2, "b")
    assert queue.get_demand() == 2 + 2
    queue.resume("b", ramp="1d")
    assert queue.get_demand() == 2 + 1
    queue.pause()
    assert queue.get_demand() == 2  # A pod that is busy must not be taken for idle.
    sql("update conveyor.jobs set state = 'completed' where state = 'active'")
    assert queue.get_demand() == 0
    sql("update conveyor.paused_job_names set expires_at = now()")
    assert queue.get_demand() == 5


def test_it_allows_for_groups(sync_app, sql):
    queue = sync_app.queue()
    line = queue.add_bulk([NewJob("a", group="line", ordered=True)] * 3)
    jobs = queue.add_bulk([NewJob(name, group=group) for name in "aabb" for group in "xy"])
    assert queue.get_demand() == 1 + 8
    queue.set_group_limit(concurrency=3)
    assert queue.get_demand() == 1 + 3 + 3
    activate(sql, line[0], jobs[0])
    assert queue.get_demand() == 1 + 3 + 3
    queue.pause("b", group="y")
    assert queue.get_demand() == 1 + 3 + 2
    sql("update conveyor.jobs set state = 'failed' where state = 'active'")  # It holds the line.
    for group in "xy":
        queue.pause(group=group)
    assert queue.get_demand() == 0
    assert drain(sync_app) == []  # The groups lose their tickets.
    queue.resume(group="x")
    assert queue.get_demand() == 3


def test_it_counts_what_only_a_worker_can_move_on(sync_app, sql):
    queue = sync_app.queue()
    abandoned, due = queue.add("abandoned"), queue.add("due", delay="1h", group="g")
    activate(sql, abandoned, worker="gone")
    sql("update conveyor.jobs set run_at = now() where id = %s", due.id)
    queue.every("1d", "tick", start=datetime.now(UTC))
    child = NewJob("child", queue_name="other")
    sync_app.store.add_flow(NewJob("parent", queue_name="q", children=[child]))
    assert queue.get_demand() == 3
    sql("update conveyor.jobs set state = 'completed' where name = 'child'")
    assert queue.get_demand() == 4
    queue.pause()
    assert queue.get_demand() == 1  # for the rescue
    assert drain(sync_app) == [] and queue.get_demand() == 0


def test_a_held_queue_asks_for_one_worker_while_something_waits_on_a_chore(sync_app, sql):
    queue = sync_app.queue()
    queue.pause()

    def settles():
        return wait_for(queue.get_demand) == 1 and not drain(sync_app) and not queue.get_demand()

    unawaited = queue.add("a", expires_at=PAST)
    assert queue.get_demand() == 0
    with queue.watch(print, unawaited.id):
        assert settles()
    sync_app.store.add_flow(NewJob("a", queue_name="q", children=[NewJob("a", expires_at=PAST)]))
    assert settles()
    child = NewJob("child", queue_name="other")
    sync_app.store.add_flow(NewJob("a", queue_name="q", children=[child]))
    sql("update conveyor.jobs set state = 'failed' where name = 'child'")
    assert settles()


def test_a_breaker_asks_for_a_worker_when_it_is_due_to_try_a_job(sync_app, sql):
    queue = sync_app.queue()
    queue.set_breaker("a", failures=1, cooldown="1h")
    queue.add("a", max_attempts=1)
    sync_app.worker(lambda job: 1 / 0, start=False).drain()
    job = queue.add("a")
    sql("delete from conveyor.breaker_checks")
    assert queue.is_paused("a") and queue.get_demand() == 0
    sql("update conveyor.breakers set retry_at = now()")
    assert queue.get_demand() == 1
    queue.pause("a")
    assert queue.get_demand() == 0
    queue.resume("a")
    queue.remove(job.id)
    assert queue.get_demand() == 0


def test_a_scan_that_gives_up_asks_for_a_worker_to_clear_its_way(sync_app, sql):
    queue = sync_app.queue()
    queue.pause(group="held")
    for name, columns, values in (
        ("expired", "expires_at", "now()"),
        ("due", "group_name, state", "'held', 'delayed'"),
    ):
        sql(f"""insert into conveyor.jobs (queue_name, name, {columns})
                select 'q', '{name}', {values} from generate_series(1, 1100)""")
        assert queue.get_demand(10) == 1
        queue.pause(name)
        assert queue.get_demand(10) == 0
        queue.resume(name)
        assert drain(sync_app) == [] and queue.get_demand(10) == 0
