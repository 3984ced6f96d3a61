"""After each fault, work resumes unaided, a pause still holds, and nothing runs twice needlessly."""

import os
import signal
import threading
import time

import psycopg
import pytest

from conveyor_pg import DatabaseUnavailable, NewJob
from tests.cluster import TERMINATE, Cluster
from tests.support import PROMPTLY, App, Recorder, kill, stays, wait_for, wait_for_state

pytestmark = pytest.mark.slow

SLEEP_LOCKS = "select 1 from pg_locks where objsubid = 2 and mode = 'ExclusiveLock'"


@pytest.fixture(scope="module")
def cluster(local_binaries):
    with Cluster({"max_prepared_transactions": 2}) as cluster:
        yield cluster


@pytest.fixture
def url(cluster):
    cluster.sql("truncate conveyor.jobs, conveyor.worker_leases; delete from paused_job_names")
    return cluster.url


@pytest.fixture
def scene(url):
    """A queue with one held job, which no fault may let through."""
    app = App(url)
    with app.cleanup:
        queue = app.queue()
        held = queue.add("held")
        queue.pause("held")
        yield app, queue
        assert (queue.get_job(held.id).attempt, queue.get_paused_job_names()) == (0, ["held"])


def terminate_backends(cluster):
    cluster.sql(TERMINATE)


def restart(cluster):
    cluster.primary.stop()
    cluster.primary.start()


def crash_for_longer_than_the_lease(cluster):
    cluster.primary.stop(crash=True)
    time.sleep(5)
    cluster.primary.start()


def come_back_read_only(cluster):
    cluster.configure("default_transaction_read_only", "on")
    restart(cluster)
    time.sleep(5)
    cluster.configure("default_transaction_read_only", "off")


@pytest.mark.parametrize(
    "fault",
    [
        terminate_backends,
        restart,
        crash_for_longer_than_the_lease,
        come_back_read_only,
        Cluster.fail_over,
    ],
    ids=lambda fault: fault.__name__,
)
def test_a_server_fault_loses_nothing_and_repeats_nothing(scene, cluster, fault):
    app, queue = scene
    outlasts, ends_meanwhile = Recorder(is_open=False), Recorder(is_open=False)
    app.cleanup.callback(outlasts.gate.set)
    handlers = {"outlasts": outlasts, "ends": ends_meanwhile, "held": print, "new": Recorder()}
    for _ in range(2):
        app.worker(handlers, store=app.new_store(), concurrency=4, lease=4)
    jobs = queue.add_bulk([NewJob("outlasts"), NewJob("ends")] * 3)
    wait_for(lambda: len(outlasts.jobs + ends_meanwhile.jobs) == 6)
    threading.Timer(0.05, ends_meanwhile.gate.set).start()
    fault(cluster)
    wait_for(lambda: len(cluster.sql(SLEEP_LOCKS)) and queue.get_job_counts()["completed"] == 3)
    wait_for_state(queue, queue.add("new"), "completed", 3)
    stays(lambda: len(outlasts.jobs) == 3, 3)  # past the time when a rescue could begin
    outlasts.gate.set()
    assert [wait_for_state(queue, job, "completed").stalls for job in jobs] == [0] * 6
    assert len(outlasts.jobs + ends_meanwhile.jobs) == 6


@pytest.fixture
def proxied(scene, cluster):
    """A store behind proxies, and a way to tell all of them something."""
    url, proxies = cluster.proxied()
    return url, proxies, scene[0].new_store(url)


def test_a_claim_whose_reply_is_lost_still_runs_once_and_unspent(scene, proxied):
    (app, queue), (_, proxies, store), handler = scene, proxied, Recorder()
    app.worker(handler, store=store)
    for proxy in proxies:
        proxy.lose_reply(b"unlucky")
    job = wait_for_state(queue, queue.add("unlucky"), "completed", 3)
    assert any(proxy.reply_was_lost.is_set() for proxy in proxies)
    assert (job.attempt, job.stalls, len(handler.jobs)) == (1, 0, 1)


def test_a_result_whose_reply_is_lost_counts_once(scene, proxied):
    (app, queue), (_, proxies, store), events = scene, proxied, []
    handler = Recorder(is_open=False)
    worker = app.worker(handler, store=store)
    for kind in ("completed", "stalled"):
        worker.events.on(kind, lambda event: events.append((event.type, event.job.name)))
    queue.add_bulk([NewJob("first"), NewJob("second")])
    wait_for(lambda: handler.jobs)
    for proxy in proxies:
        proxy.lose_reply(b"second")  # the call that records the first also claims the second
    handler.gate.set()
    wait_for(lambda: len(events) == 2, 3)
    assert events == [("completed", "first"), ("completed", "second")] and len(handler.jobs) == 2


def test_a_reply_that_is_lost_while_two_fetches_overlap_costs_no_job_an_attempt(scene, proxied):
    (app, queue), (_, proxies, store), ran = scene, proxied, []

    async def handle(job):
        ran.append(job.id)

    added = queue.add_bulk([NewJob("unlucky" if n == 300 else "n") for n in range(600)])
    for proxy in proxies:
        proxy.lose_reply(b"unlucky")
    app.worker(handle, store=store, concurrency=40)
    wait_for(lambda: queue.get_job_counts()["completed"] == len(added))
    assert any(proxy.reply_was_lost.is_set() for proxy in proxies)
    assert sorted(ran) == [job.id for job in added]
    assert {(job.attempt, job.stalls) for job in queue.get_jobs(limit=600)} == {(1, 0)}


def test_an_add_whose_reply_is_lost_says_that_it_may_have_committed(scene, proxied):
    (app, queue), (_, proxies, store) = scene, proxied
    app.queue(store=store).add("a")
    for proxy in proxies:
        proxy.lose_reply(b"SELECT 1")
    with pytest.raises(DatabaseUnavailable, match="may or may not have committed"):
        app.queue(store=store).add("a")
    assert queue.get_backlog()[0].runnable == 2


def test_a_silent_listener_is_noticed_and_catches_up(scene, proxied, cluster):
    (app, queue), (_, proxies, store), handler, heard = scene, proxied, Recorder(), []
    app.worker(handler, store=store, lease=600)
    store.subscribe("q", heard.append)
    wait_for(lambda: cluster.sql(SLEEP_LOCKS))
    for proxy in proxies:
        proxy.silence_listeners()
    queue.pause("missed", duration=0.01)
    wait_for(lambda: [event.type for event in heard] == ["queue:paused", "queue:resumed"], 8)
    time.sleep(3.5)  # the old session has timed out, and its sleep lock with it
    wait_for_state(queue, queue.add("a"), "completed", PROMPTLY)


def test_with_default_settings_a_silent_network_and_a_killed_worker_heal(scene, proxied, spawn):
    (app, queue), (_, proxies, store), handler = scene, proxied, Recorder(is_open=False)
    victim = spawn("worker = Worker('q', {'orphan': lambda job: time.sleep(600)}, store=Store())")
    orphan = wait_for_state(queue, queue.add("orphan"), "active")
    app.worker(handler, store=store, poll_interval=1, concurrency=2)
    survivor = wait_for_state(queue, queue.add("survivor"), "active")
    wait_for(lambda: handler.jobs)
    kill(victim)
    for proxy in proxies:
        proxy.partition()
    handler.gate.set()
    new = queue.add("new")
    time.sleep(2)
    for proxy in proxies:
        proxy.heal()
    jobs = [wait_for_state(queue, job, "completed", 60) for job in (survivor, new, orphan)]
    assert [job.stalls for job in jobs] == [0, 0, 1] and len(handler.jobs) == 3


def test_exit_is_bounded_with_the_database_gone(scene, proxied, spawn):
    (_, queue), (url, proxies, _) = scene, proxied
    source = "worker = Worker('q', lambda job: time.sleep(600), store=Store())"
    process = spawn(source, "--shutdown-timeout", "0.5", as_url=url)
    wait_for_state(queue, queue.add("a"), "active")
    for proxy in proxies:
        proxy.partition()
    process.terminate()
    assert process.wait(15) == 0 and "Traceback" not in process.log()


def test_a_thawed_worker_can_write_nothing_and_says_so(scene, spawn):
    app, queue = scene
    frozen = spawn(
        "worker = Worker('q', lambda job: time.sleep(1) or 'stale', store=Store(), lease=1.5)"
    )
    job = wait_for_state(queue, queue.add("a"), "active")
    frozen.send_signal(signal.SIGSTOP)
    successor = Recorder(is_open=False)
    app.worker(successor, lease=1.5)
    wait_for(lambda: successor.jobs)
    frozen.send_signal(signal.SIGCONT)
    wait_for(lambda: "no longer owns job" in frozen.log())
    wait_for_state(queue, queue.add("next"), "completed")
    assert queue.get_job(job.id).state == "active"
    successor.gate.set()
    done = wait_for_state(queue, job, "completed")
    assert (done.result, done.attempt, done.stalls) == (None, 1, 1)


@pytest.mark.parametrize("count, size", [(3000, 1500), (30, 1_000_000)])
def test_a_worker_frozen_with_its_reply_unread_blocks_nobody(scene, cluster, spawn, count, size):
    app, queue = scene
    frozen = spawn("worker = Worker('q', lambda job: None, store=Store(), concurrency=3000)")
    wait_for(app.store.get_workers)
    app.worker(Recorder(), "other")
    queue.pause("big")
    queue.add_bulk([NewJob("big", os.urandom(size // 2).hex()) for _ in range(count)])
    # Slow its next claim, so that it can be frozen between the call and the reply.
    cluster.sql("""create function slow() returns trigger language plpgsql as
                   'begin perform pg_sleep(0.5) from claimed limit 1; return null; end';
                   create trigger slow after update on conveyor.jobs referencing new table as claimed
                   execute function slow()""")
    app.cleanup.callback(cluster.sql, "drop function slow cascade")
    queue.resume("big")
    wait_for(lambda: cluster.sql("select 1 from pg_stat_activity where wait_event = 'PgSleep'"))
    frozen.send_signal(signal.SIGSTOP)
    wait_for(lambda: queue.get_job_counts()["active"] == count, 5)
    queue.pause("anything", duration=0.01)
    wait_for_state(app.queue("other"), app.queue("other").add("a"), "completed", 5)


def test_a_frozen_sleeper_stops_costing_producers_a_notify(scene, cluster, spawn):
    app, queue = scene
    frozen = spawn("worker = Worker('q', print, store=Store())")
    wait_for(lambda: cluster.sql(SLEEP_LOCKS))
    frozen.send_signal(signal.SIGSTOP)
    other = app.worker(Recorder())
    wait_for_state(queue, queue.add("a"), "completed", PROMPTLY)
    other.close()
    wait_for(lambda: not cluster.sql(SLEEP_LOCKS), 10, 0.1)


@pytest.mark.parametrize("hog", ["the event loop", "the pool"])
def test_a_handler_that_hogs_past_its_lease_runs_once(scene, cluster, hog):
    (app, queue), runs = scene, []
    store = app.new_store(pool_size=1)

    async def blocks_the_loop(job):
        runs.append(job)
        time.sleep(4)

    def uses_up_the_pool(job):
        runs.append(job)
        with psycopg.connect(cluster.url, target_session_attrs="read-write") as console:
            console.execute("insert into paused_job_names values ('x')")
            threading.Timer(4, console.rollback).start()
            store.pause_job_name("x", None, duration=0.01)

    handler, errors = blocks_the_loop if hog == "the event loop" else uses_up_the_pool, []
    app.worker(handler, store=store, lease=1.5).events.on("error", errors.append)
    job = wait_for_state(queue, queue.add("a"), "active")
    app.worker(handler, lease=1.5)
    assert wait_for_state(queue, job, "completed").stalls == 0 and len(runs) == 1 and not errors


def test_a_long_table_lock_piles_up_no_connections(scene, cluster):
    app, queue = scene
    app.worker(Recorder(), lease=1.5)
    waiting = "select count(*) from pg_stat_activity where wait_event_type = 'Lock'"
    with psycopg.connect(cluster.url, target_session_attrs="read-write") as console:
        console.execute(
            "lock table conveyor.jobs, conveyor.paused_job_names, conveyor.worker_leases"
        )
        # One each for claims, the heartbeat, its standby, the listener and the chores.
        stays(lambda: cluster.sql(waiting)[0][0] <= 5, 7)
    wait_for_state(queue, queue.add("a"), "completed")


def test_a_result_is_not_forgotten_until_the_replica_has_it(scene, cluster):
    (app, queue), handler, completed = scene, Recorder(is_open=False), []
    app.worker(handler).events.on("completed", completed.append)
    job = wait_for_state(queue, queue.add("a"), "active")
    wait_for(lambda: handler.jobs)
    cluster.replica.stop()
    handler.gate.set()
    waiting = "select 1 from pg_stat_activity where query ~ '^call' and wait_event = 'SyncRep'"
    wait_for(lambda: cluster.sql(waiting))
    cluster.sql(TERMINATE)  # the result is now committed here, and nowhere else
    stays(lambda: not completed, 1)
    cluster.primary.stop(crash=True)
    cluster.replica.start()
    cluster.fail_over()
    wait_for_state(queue, job, "completed")
    assert len(handler.jobs) == 1


def test_two_phase_commit(scene, cluster):
    app, queue = scene
    app.worker(Recorder(), poll_interval=0.2)
    wait_for(lambda: cluster.sql(SLEEP_LOCKS))
    with psycopg.connect(cluster.url, target_session_attrs="read-write") as connection:
        connection.tpc_begin("ours")
        connection.execute("set local conveyor_pg.notify = off")
        job = queue.add("a", connection=connection)
        connection.tpc_prepare()
        assert queue.get_job(job.id) is None
        connection.tpc_commit()
    wait_for_state(queue, job, "completed", 0.2 + PROMPTLY)
