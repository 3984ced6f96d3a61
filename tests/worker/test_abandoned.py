"""Work that only a worker can make waiting: a dead worker's jobs, and schedules that are due."""

import pytest

from conveyor_pg import DatabaseUnavailable, NewJob, Stalled, migrate
from conveyor_pg.doctor import examine
from conveyor_pg.testing.fixtures import new_database
from tests.support import Recorder, changed, stays, wait_for, wait_for_state, wait_until_asleep


def abandon(sql, job, lease="1 s", silent_for="1 hour"):
    sql(
        """insert into conveyor.worker_leases values ('dead', 'q', null, 'host', 1, 1, false, %s, now(),
           now() - %s::interval)""",
        lease,
        silent_for,
    )
    sql(
        "update conveyor.jobs set state = 'active', claim = 1, attempt = 1, worker_id = 'dead' where id = %s",
        job.id,
    )


def test_a_drain_rescues_and_runs_a_dead_workers_job(app, queue, sql):
    abandon(sql, job := queue.add("a"))
    app.worker(Recorder(), start=False).drain()
    finished = queue.get_job(job.id)
    assert (finished.state, finished.stalls) == ("completed", 1)


def test_a_drain_leaves_a_living_workers_job_alone_and_prunes(sync_app, sql):
    queue = sync_app.queue()
    abandon(sql, running := queue.add("a"), lease="1 hour", silent_for="0")
    queue.add("a")
    sync_app.worker(Recorder(), start=False, retention=0).drain()
    assert [(job.id, job.state) for job in queue.get_jobs()] == [(running.id, "active")]


@pytest.mark.slow
def test_they_count_as_runnable_and_the_doctor_names_them(sync_app, sql, cli, url):
    queue = sync_app.queue()
    abandon(sql, queue.add("a"))
    sync_app.queue("only-schedules").every(0.01, "tick")
    wait_for(lambda: len(sync_app.store.get_status().backlog) == 2)
    rows = {
        row.name: (row.runnable, row.held, row.running, row.abandoned, row.due_schedules)
        for row in sync_app.store.get_status().backlog
    }
    assert rows == {"a": (1, 0, 0, 1, 0), "tick": (1, 0, 0, 0, 1)}
    problems = " ".join(finding.message for finding in examine(url) if finding.remedy)
    assert "belong to a dead worker" in problems and "schedules that are due" in problems
    assert "abandoned" in cli("status").stdout
    queue.pause()
    assert [(row.runnable, row.held) for row in queue.get_backlog()] == [(0, 1)]


def test_a_rescue_that_fails_a_job_wakes_a_worker_that_waits_for_its_room(sync_app, sql):
    queue, failures = sync_app.queue(), []
    queue.set_limit(concurrency=1)
    abandon(sql, queue.add("a", max_stalls=1))
    waiting = queue.add("a")
    worker = sync_app.worker(Recorder(), lease=3, start=False)
    worker.events.on("failed", failures.append)
    with sql.cursor() as cursor:
        cursor.execute("listen conveyor")
    worker.start()
    wait_until_asleep(sql)
    assert "jobs:q" in (notify.payload for notify in sql.notifies(timeout=20))
    wait_for_state(queue, waiting, "completed")
    assert isinstance(wait_for(lambda: failures)[0].error, Stalled)


@pytest.mark.slow
def test_jobs_on_their_last_stall_run_one_at_a_time_and_are_not_claimed_meanwhile(sync_app, sql):
    queue, slow = sync_app.queue(), Recorder(is_open=False)
    sync_app.cleanup.callback(slow.gate.set)
    queue.set_limit(rate="200/s")
    suspects = queue.add_bulk([NewJob("slow")] * 4)
    sql("update conveyor.jobs set stalls = 2")
    quick = queue.add_bulk([NewJob("quick")] * 50)
    sync_app.worker({"slow": slow, "quick": Recorder()}, concurrency=10)
    wait_for_state(queue, quick[-1], "completed")
    claims = "select sum(claim) from conveyor.jobs where name = 'slow'"
    stays(lambda: sql.value(claims) <= 4 and len(slow.jobs) <= 1, 1.6)
    slow.gate.set()
    for job in suspects:
        wait_for_state(queue, job, "completed")


@pytest.mark.slow
def test_a_handler_waits_for_another_databases_job_of_the_same_id(sync_app, server_url):
    with new_database(server_url) as other_url:
        migrate(other_url)
        other_store, running = sync_app.new_store(other_url), Recorder(is_open=False)
        here, there = sync_app.queue(), sync_app.queue(store=other_store)

        def maintain(job):
            with pytest.raises(TimeoutError), there.paused(timeout=0.2):
                pass

        sync_app.worker(running, store=other_store)
        theirs = wait_for_state(there, there.add("a"), "active")
        sync_app.worker(maintain)
        assert wait_for_state(here, here.add("a", max_attempts=1), "completed").id == theirs.id
        running.gate.set()
        other_store.close()


def test_a_worker_needs_three_connections_and_no_more(new_role, sync_app, sql):
    role = new_role()
    sync_app.store.grant(role, "worker")
    sql(f"alter role {role} connection limit 2")
    store = sync_app.new_store(changed(sync_app.url, user=role, password="secret"))
    with pytest.raises(DatabaseUnavailable, match="too many connections"):
        sync_app.worker(Recorder(), store=store)
    wait_for(lambda: not sql("select from pg_stat_activity where usename = %s", role))
    sql(f"alter role {role} connection limit 3")
    sync_app.worker(Recorder(), store=store)
    queue = sync_app.queue()
    queue.every(0.01, "tick")  # A chore adds its jobs.
    wait_for(lambda: queue.get_job_counts()["completed"] > 2)


@pytest.mark.slow
def test_a_drain_raises_if_it_cannot_do_a_chore_that_is_due(sync_app, sql):
    sync_app.queue().every(0.01, "tick")
    wait_for(lambda: sync_app.queue().get_backlog())
    sql("alter table conveyor.jobs add constraint no_ticks check (name <> 'tick')")
    with pytest.raises(ValueError, match="no_ticks"):
        sync_app.worker(Recorder(), start=False, lease=0.5).drain()


@pytest.mark.slow
def test_a_drain_runs_a_job_that_fell_due_among_thousands_that_it_cannot_take(sync_app, sql):
    queue, handler = sync_app.queue(), Recorder()
    others = [NewJob("other", delay="1h")] * 2500
    queue.add_bulk([*others, NewJob("ours", delay="1h"), *others])
    sql("update conveyor.jobs set run_at = now() - interval '1 hour' + id * interval '1 ms'")
    sync_app.worker({"ours": handler}, start=False).drain()
    assert handler.names == ["ours"]
