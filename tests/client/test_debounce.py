"""Jobs of one key run one at a time, and the newest data is the last."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from conveyor_pg import NewJob, Snooze, Unrecoverable
from tests.conftest import Sql
from tests.support import PROMPTLY, Recorder, stays, wait_for, wait_for_state


def debounce(queue, data, name="sync", **options):
    return queue.add(name, data, dedup_key="k", dedup_replace=True, **options)


def test_a_job_that_waits_to_retry_is_superseded(sync_app):
    queue, written = sync_app.queue(), []
    sync_app.worker(lambda job: written.append(1 / job.data))
    old = debounce(queue, 0, backoff="1h")
    wait_for_state(queue, old, "delayed")
    new = debounce(queue, 1)
    wait_for_state(queue, new, "completed", PROMPTLY)
    assert queue.get_job(old.id).state == "cancelled" and written == [1]
    assert f"job {new.id} has superseded it" in queue.explain(old.id).text


ENDINGS = {
    "returns": (None, "completed"),
    "fails": (ConnectionError(), "cancelled"),
    "fails for good": (Unrecoverable("no"), "failed"),
    "snoozes": (Snooze(0), "cancelled"),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_new_data_waits_for_the_running_job_which_then_never_starts_again(sync_app, ending, caplog):
    queue, started, (error, state) = sync_app.queue(), Recorder(is_open=False), ENDINGS[ending]

    def handle(job):
        started(job)
        if job.data == "old" and error:
            raise error

    sync_app.worker(handle, concurrency=5)
    sync_app.cleanup.callback(started.gate.set)
    old = debounce(queue, "old", backoff=0)
    wait_for(lambda: started.jobs)
    newer, newest = debounce(queue, "newer"), debounce(queue, "newest")
    assert (newest.id, newest.state) == (newer.id, "waiting-children")
    explanation = queue.explain(newest.id)
    assert explanation.obstacles == ["same-key"] and f"for job {old.id}," in explanation.text
    assert not queue.promote(newest.id)
    stays(lambda: len(started.jobs) == 1, 0.1)
    started.gate.set()
    wait_for_state(queue, newest, "completed", PROMPTLY)
    assert [job.data for job in started.jobs] == ["old", "newest"]
    assert queue.get_job(old.id).state == state and not queue.retry(old.id)
    assert "no longer owns" not in caplog.text


@pytest.mark.parametrize("fate", ["released", "rescued", "deleted"])
def test_new_data_runs_once_the_running_job_is_taken_away(sync_app, sql, fate):
    queue, first, second = sync_app.queue(), Recorder(is_open=False), Recorder()
    old = debounce(queue, "old")
    if fate == "released":
        worker = sync_app.worker(first)
        wait_for(lambda: first.jobs)
    else:
        sql("update conveyor.jobs set state = 'active', claim = 1, worker_id = 'dead'")
    new = debounce(queue, "new")
    if fate == "released":
        worker.close(0)
    elif fate == "deleted":
        sql("delete from conveyor.jobs where id = %s", old.id)
    sync_app.worker(second, lease=0.6)
    wait_for_state(queue, new, "completed")
    assert [job.data for job in second.jobs] == ["new"]


def test_a_job_that_had_failed_cannot_bring_its_old_data_back(sync_app, sql):
    queue = sync_app.queue()
    old = debounce(queue, "old")
    sql("update conveyor.jobs set state = 'failed', claim = 1")
    queue.remove(debounce(queue, "new").id)
    assert queue.retry_jobs(dry_run=True) == queue.retry_jobs() == 0 and not queue.retry(old.id)


@pytest.mark.parametrize("scope", ["name", "queue"])
def test_jobs_that_are_retried_by_hand_take_turns_with_their_keys_job(sync_app, scope):
    queue, handler, jobs = sync_app.queue(dedup_scope=scope), Recorder(is_open=False), []
    for name in "aaaa" if scope == "name" else "abcd":
        queue.cancel(jobs[-1].id) if jobs else None
        jobs.append(queue.add(name, dedup_key="k"))
    sync_app.worker(handler, concurrency=5)
    wait_for(lambda: handler.jobs)
    assert queue.retry_jobs(state="cancelled") == 3 and queue.remove(jobs[0].id)
    for job in jobs[1:3]:
        assert queue.explain(job.id).obstacles == ["same-key"]
    handler.gate.set()
    done = [wait_for_state(queue, jobs[n], "completed", PROMPTLY) for n in (3, 1, 2)]
    assert done[0].finished_at <= done[1].started_at and done[1].finished_at <= done[2].started_at


def test_a_key_of_the_whole_queue_waits_for_a_job_of_another_name_that_came_later(sync_app, sql):
    queue = sync_app.queue()
    first = queue.add("a", dedup_key="k")
    sql("update conveyor.jobs set state = 'active', claim = 1")
    waiter, later = debounce(queue, 1, dedup_scope="queue"), queue.add("b", dedup_key="k")
    sql("update conveyor.jobs set state = 'completed' where id = %s", first.id)
    sync_app.worker(handler := Recorder(), concurrency=5)
    wait_for_state(queue, waiter, "completed", PROMPTLY)
    assert handler.ids == [later.id, waiter.id]


def test_a_transaction_of_several_adds_outlasts_a_purge_that_wants_its_jobs(sync_app, console, sql):
    queue = sync_app.queue(dedup_replace=True)
    queue.add_bulk([NewJob("a", dedup_key=key) for key in "xy"])
    queue.add("a", dedup_key="y", connection=console)
    with ThreadPoolExecutor() as threads:
        purged = threads.submit(queue.purge)  # It takes x, and then waits for y.
        wait_for(lambda: sql("select from pg_locks where not granted and %s = any (pg_blocking_pids(pid))",
                             console.info.backend_pid))  # fmt: skip
        assert queue.add("a", dedup_key="x", connection=console).is_duplicate
        console.commit()
        assert purged.result() == 2


@pytest.mark.slow
def test_debounced_batches_beside_every_other_change_neither_deadlock_nor_overlap(sync_app, url):
    queue, running, overlaps, written = sync_app.queue(backoff=0), set(), [], {}
    is_over = threading.Event()

    def handle(job):
        overlaps.extend({job.dedup_key} & running)
        running.add(job.dedup_key)
        time.sleep(0.002)
        running.discard(job.dedup_key)
        assert random.random() < 0.8
        written[job.dedup_key] = job.data

    def manage():
        while not is_over.is_set():
            for job in queue.get_jobs(limit=3):
                queue.cancel(job.id)
            queue.retry_jobs(state="cancelled"), queue.purge(), queue.clean("completed")

    def add(connection, data, keys):
        batch = [NewJob("a", data, dedup_key=str(key), dedup_replace=True) for key in keys]
        queue.add_bulk(batch, connection=connection)
        connection.commit()

    sync_app.worker(handle, concurrency=8)
    with ThreadPoolExecutor() as threads, Sql.connect(url) as connection:
        managing = threads.submit(manage)
        try:
            for n in range(60):
                add(connection, n, random.sample(range(30), 20))
        finally:
            is_over.set()
        managing.result()
        add(connection, "last", range(30))
        wait_for(lambda: not connection("select from conveyor.jobs where finished_at is null"))
    assert set(written.values()) == {"last"} and len(written) == 30 and not overlaps


RUNNABLE = "select name, runnable from conveyor.backlog where runnable > 0"


@pytest.mark.parametrize("waits_for", ["its key", "its child"])
def test_a_job_that_the_last_worker_unblocks_as_it_closes_counts_as_runnable(
    sync_app, sql, waits_for
):
    queue = sync_app.queue()
    if waits_for == "its key":
        first = debounce(queue, "old")
    else:
        flow = NewJob("sync", queue_name="q", children=[NewJob("child")])
        [first] = sync_app.store.add_flow(flow).children
    sql("update conveyor.jobs set state = 'active', claim = 1 where id = %s", first.id)
    sql("insert into conveyor.worker_leases values ('w', 'q', null, 'h', 1, 1, false, '1h')")
    sql("update conveyor.jobs set worker_id = 'w' where id = %s", first.id)
    if waits_for == "its key":
        debounce(queue, "new")
    sql("insert into conveyor.flow_checks (parent_id) select id from conveyor.jobs")
    assert sql(RUNNABLE) == []
    sql("delete from conveyor.flow_checks")
    sql("update conveyor.jobs set state = 'completed' where id = %s", first.id)
    assert sql(RUNNABLE) == [("sync", 1)]


def test_an_operator_sees_a_job_with_a_key_as_runnable_once_a_console_retries_it(
    new_role, sync_app, sql
):
    debounce(sync_app.queue(), "old")
    sql("update conveyor.jobs set state = 'failed', claim = 1")
    sql("select conveyor.retry_jobs('q')")
    sql("select conveyor.grant_access(%s, 'operator')", role := new_role())
    sql(f"set role {role}")
    assert sql(RUNNABLE) == [("sync", 1)]


def test_a_batch_that_debounces_one_key_many_times_writes_only_the_first_and_the_last(
    sync_app, sql
):
    queue, options = sync_app.queue(), {"dedup_key": "k", "dedup_replace": True}
    sql("""create table writes (data jsonb);
           create function note() returns trigger language plpgsql as
             'begin insert into public.writes values (new.data); return null; end';
           create trigger note after insert or update on conveyor.jobs
             for each row execute function note()""")
    added = queue.add_bulk([NewJob("a", n, priority=n, **options) for n in range(500)])
    assert {job.id for job in added} == {added[0].id}
    assert [job.is_duplicate for job in added] == [False] + [True] * 499
    assert [(job.data, job.priority) for job in queue.get_jobs()] == [(499, 499)]
    assert sql("select distinct data from writes order by 1") == [(0,), (499,)]
