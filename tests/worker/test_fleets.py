"""What a fleet of workers costs the server. Every worker here polls once a minute."""

import asyncio
import signal
import threading
import time

import pytest

from conveyor_pg import AsyncSteps, NewJob, Snooze
from conveyor_pg._db import drivers, lending
from conveyor_pg._notify import listener, watch
from conveyor_pg._ops import load_sql
from conveyor_pg.worker.heartbeat import Heartbeat
from conveyor_pg.worker.maintenance import rescuer, turns
from tests.support import PROMPTLY, Recorder, changed, count_sleep_locks, wait_for, wait_for_state

HOLDER = "select worker_id from conveyor.chore_turns where chores ~ '^q .*]$'"
DIE_WITH_A_JOB = """
    insert into conveyor.worker_leases
    values ('dead', 'q', null, 'host', 1, 1, false, '1 s', now(), now() - interval '1 min');
    insert into conveyor.jobs (queue_name, name, state, worker_id) values ('q', 'a', 'active', 'dead')"""
SESSIONS = """select count(*) from pg_stat_activity
              where datname = current_database() and application_name = 'conveyor-pg'"""
WATCH_LOCKS = """select count(*) filter (where mode = 'ShareLock'),
                        count(*) filter (where mode = 'ExclusiveLock')
                 from pg_locks where locktype = 'advisory' and objsubid = 1
                   and database = (select oid from pg_database where datname = current_database())"""


@pytest.fixture
def no_safety_nets(monkeypatch):
    """They would hide a call that was never made."""
    monkeypatch.setattr(watch, "_RECHECK", 60)
    monkeypatch.setattr(listener, "_SECOND_LOOK", (60, 60))
    monkeypatch.setattr(listener, "_RESERVE_CHECK_INTERVAL", 1)
    monkeypatch.setattr("conveyor_pg.worker.reconciler.Reconciler.reconcile", _never_again)


def _never_again(reconciler):
    reconciler.due_at = float("inf")
    yield from ()


@pytest.fixture
def sent(monkeypatch):
    """For a statement's name, the arguments that workers have sent it with."""
    steps, execute = [], drivers.execute_async

    def record(connection, step, schema):
        steps.append(step)
        return execute(connection, step, schema)

    monkeypatch.setattr(drivers, "execute_async", record)
    return lambda name: [step.params for step in list(steps) if step.sql == load_sql(name)]


def start_fleet(app, sql, handler, count, queues="q", **options):
    workers = [app.worker(handler, queues, store=app.new_store(), **options) for _ in range(count)]
    wait_for(lambda: sql(WATCH_LOCKS) == [(count, 2)] and count_sleep_locks(sql))
    return workers


@pytest.mark.slow
def test_a_job_wakes_only_the_watch_and_another_queues_pause_wakes_nobody(
    sync_app, sql, sent, no_safety_nets, monkeypatch
):
    monkeypatch.setattr(watch, "_STUCK_AFTER", 60)
    start_fleet(sync_app, sql, Recorder(), 5, concurrency=2)

    def fetches_once_quiet():
        def is_quiet():
            before = len(sent("claim/fetch_next_jobs"))
            threading.Event().wait(0.5)
            return before == len(sent("claim/fetch_next_jobs"))

        wait_for(is_quiet)
        return sent("claim/fetch_next_jobs")

    before = len(fetches_once_quiet())
    sync_app.queue("other").pause()
    sync_app.queue("other").resume()
    assert len(fetches_once_quiet()) == before
    queue = sync_app.queue()
    wait_for_state(queue, queue.add("a"), "completed", PROMPTLY)
    assert len({each["worker"] for each in fetches_once_quiet()[before:]}) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("arrival", ["one by one", "at once", "by a resume"])
def test_a_backlog_reaches_every_reserve(sync_app, sql, no_safety_nets, arrival):
    queue, handler = sync_app.queue(), Recorder(is_open=False)
    if arrival == "by a resume":
        queue.pause()
        queue.add_bulk([NewJob("a")] * 6)
    start_fleet(sync_app, sql, handler, 5, ["q", "r"] if arrival == "at once" else "q")
    sync_app.worker(handler, store=sync_app.store)
    sync_app.cleanup.callback(handler.gate.set)
    if arrival == "one by one":
        for count in range(1, 7):
            queue.add("a")
            wait_for(lambda count=count: len(handler.jobs) == count, PROMPTLY)
    elif arrival == "at once":
        queue.add_bulk([NewJob("a")] * 6)
    else:
        queue.resume()
    wait_for(lambda: len(handler.jobs) == 6, PROMPTLY)


@pytest.mark.slow
@pytest.mark.parametrize(
    "they", ["handle other names", "are paused from outside", "close", "block"]
)
def test_the_first_two_workers_strand_no_job(sync_app, sql, no_safety_nets, they):
    queue, handler, gate, blocked = sync_app.queue(), Recorder(), threading.Event(), []

    async def block(job):
        blocked.append(job)
        gate.wait(60)

    first = {"b": block} if they == "handle other names" else {"a": block}
    workers = start_fleet(sync_app, sql, first, 2, concurrency=2)
    sync_app.cleanup.callback(gate.set)
    if they == "block":
        for count in (1, 2):
            queue.add("a")
            wait_for(lambda count=count: len(blocked) == count)
    sync_app.worker({"a": handler})
    if they == "are paused from outside":
        sql("update conveyor.workers set paused = true where concurrency = 2")
    for worker in workers if they == "close" else ():
        worker.close()
    wait_for_state(queue, queue.add("a"), "completed", 2 * PROMPTLY)


@pytest.mark.slow
def test_a_frozen_or_killed_watch_strands_no_job(sync_app, sql, spawn, monkeypatch):
    monkeypatch.setattr("conveyor_pg.worker.reconciler.Reconciler.reconcile", _never_again)
    queue = sync_app.queue()
    seated = spawn("worker = WorkerGroup(*[Worker('q', print, store=Store()) for _ in 'ab'])")
    wait_for(lambda: sql(WATCH_LOCKS) == [(2, 2)] and count_sleep_locks(sql))
    sync_app.worker(Recorder())
    wait_for(lambda: sql(WATCH_LOCKS) == [(3, 2)])
    for fate in (signal.SIGSTOP, signal.SIGKILL):
        seated.send_signal(fate)
        wait_for_state(queue, queue.add("a"), "completed", 10)


@pytest.mark.slow
def test_one_worker_does_the_chores_and_none_reads_the_others_claims(sync_app, sql, sent):
    queue, handler = sync_app.queue(), Recorder(is_open=False)
    queue.add_bulk([NewJob("a")] * 3)
    workers = [sync_app.worker(handler, store=sync_app.new_store(), lease=3) for _ in range(3)]
    sync_app.cleanup.callback(handler.gate.set)

    def count_askers():
        asks = sent("workers/take_chore_turn")
        return len({each["worker"] for each in asks if each["chores"].endswith("]")})

    wait_for(lambda: count_askers() == 3 and sql(HOLDER))
    asks, sweeps = len(sent("workers/take_chore_turn")), len(sent("workers/sweep_groups"))
    wait_for(lambda: len(sent("workers/take_chore_turn")) >= asks + 18)
    rounds = (len(sent("workers/take_chore_turn")) - asks) / 2
    assert len(sent("workers/sweep_groups")) - sweeps < rounds * 0.8
    assert sent("claim/check_claims") and not sent("claim/get_claims")

    first = sql.value(HOLDER)
    handler.gate.set()
    [leaver] = [worker for worker in workers if worker.id == first]
    leaver.close()
    wait_for(lambda: sql.value(HOLDER) != first)


@pytest.mark.slow
def test_a_worker_that_may_not_rescue_yet_holds_up_no_rescue(sync_app, sql, monkeypatch):
    def seconds_connected(heartbeat, measure=Heartbeat.seconds_connected):
        is_newcomer = any(each.lease.concurrency == 7 for each in heartbeat.members)
        return 0 if is_newcomer else measure(heartbeat)

    monkeypatch.setattr(Heartbeat, "seconds_connected", seconds_connected)
    monkeypatch.setattr(turns, "_INTERVALS_BEFORE_TAKEOVER", 1000)
    sync_app.worker({"other": print}, store=sync_app.new_store(), concurrency=7, lease=1)
    wait_for(lambda: sql("select from conveyor.chore_turns where chores ~ '^q '"))
    sql(DIE_WITH_A_JOB)
    sync_app.worker({"other": print}, lease=1)
    wait_for(lambda: sql.value("select stalls from conveyor.jobs"))


@pytest.mark.slow
def test_a_worker_that_lived_between_two_looks_is_rescued(sync_app, sql, sent, monkeypatch):
    monkeypatch.setattr(rescuer, "_SURE_AFTER", 1)
    monkeypatch.setattr(rescuer, "_SWEEP_INTERVAL", 3600)
    sync_app.worker({"other": print}, lease=1)
    wait_for(lambda: len(sent("workers/get_live_workers")) > len(sent("workers/rescue_jobs")) + 1)
    sql(DIE_WITH_A_JOB)
    wait_for(lambda: sql.value("select stalls from conveyor.jobs"))


@pytest.mark.slow
def test_an_idle_process_holds_three_connections_and_a_slow_chore_delays_nothing(
    sync_app, sql, console, monkeypatch
):
    monkeypatch.setattr(lending, "_SURPLUS_SECONDS", 0.2)
    monkeypatch.setattr("conveyor_pg._db.pool.IDLE_SECONDS", 0.2)
    queue = sync_app.queue("q0")

    async def handler(job):
        await AsyncSteps(job).run("one", int)

    queue.add_bulk([NewJob("a")] * 200)
    for n in range(5):
        sync_app.worker(handler, [f"q{n}", f"r{n}"], concurrency=100, lease=6)
    wait_for(lambda: queue.get_job_counts()["completed"] == 200)
    wait_for(lambda: sql.value(SESSIONS) == 3)

    console("lock table conveyor.chore_turns")
    blocked = (
        "select from pg_locks where not granted and relation = 'conveyor.chore_turns'::regclass"
    )
    wait_for(lambda: sql(blocked))
    last_beat = "select max(seen_at) from conveyor.worker_leases"
    before = sql.value(last_beat)
    wait_for_state(queue, queue.add("a"), "completed", PROMPTLY)
    wait_for(lambda: sql.value(last_beat) > before, PROMPTLY)
    console.rollback()


def test_a_worker_that_never_rests_shares_the_last_connection_of_a_full_server(
    new_role, sync_app, sql, monkeypatch
):
    sync_app.store.grant(role := new_role(), "worker")
    sql(f"alter role {role} connection limit 3")
    store = sync_app.new_store(changed(sync_app.url, user=role, password="secret"))
    ran = []

    async def for_ever(job):
        ran.append(time.monotonic())
        raise Snooze(0)

    sync_app.worker(other := Recorder(), "other", store=store)
    sync_app.worker(for_ever, store=store)
    monkeypatch.setattr(lending, "_WAIT_IF_REFUSED", 0.1)
    sync_app.queue().add("a")
    wait_for(lambda: ran and ran[-1] - ran[0] > 0.4)
    sync_app.queue("other").add("a")
    wait_for(lambda: other.jobs, PROMPTLY)


def test_a_store_forgets_a_worker_that_closes_while_it_is_busy(sync_app):
    sync_app.worker(Recorder(), "other")
    worker = sync_app.worker(handler := Recorder(is_open=False))
    sync_app.queue().add("a")
    wait_for(lambda: handler.jobs)
    worker.close(0)
    stock = lending._stocks[sync_app.store._database.endpoint]
    with stock.lock:
        assert stock.lent_at.keys() <= stock.users


def test_a_full_server_makes_a_busy_worker_give_up_a_connection_that_it_is_not_using(
    new_role, sync_app, sql, monkeypatch
):
    """Its fetcher may be waiting for the other of its two connections, and so cannot rest."""
    monkeypatch.setattr(lending, "_WAIT_IF_REFUSED", PROMPTLY)
    sync_app.store.grant(role := new_role(), "worker")
    sql(f"alter role {role} connection limit 1")
    database = sync_app.new_store(changed(sync_app.url, user=role, password="secret"))._database

    async def take_turns():
        pair = [lending.SharedConnection(database.endpoint, database.schema, 20) for _ in "ab"]
        try:
            for connection in pair * 2:
                connection.is_busy = True
                await connection.check()
        finally:
            for connection in pair:
                connection.leave()

    asyncio.run(take_turns())
