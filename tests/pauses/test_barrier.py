"""Once a pause commits, no job that it covers becomes active."""

import threading
import time

import psycopg
import pytest

from conveyor_pg import NewJob
from tests.conftest import Sql
from tests.support import PROMPTLY, Recorder, wait_for, wait_for_state

# Every job fails and comes straight back, so a small table keeps the workers busy for ever, and
# the sum of `claim` counts every activation that has committed.
BUSY_WORKER = """
    async def again(job):
        raise RuntimeError
    worker = Worker("q", again, store=Store(), concurrency=5)
"""
CLAIMS = "select sum(claim) from conveyor.jobs where name = 'held'"
INSERT = "insert into paused_job_names (queue_name, job_name) values ('q', 'held')"


def count_leaks(sql, pauses, rounds):
    leaks = 0
    for n in range(rounds):
        seen = sql.value(CLAIMS)
        wait_for(lambda seen=seen: sql.value(CLAIMS) > seen, interval=0.001)
        pauses[n % len(pauses)]()
        at_commit = sql.value(CLAIMS)
        time.sleep(0.015)
        leaks += sql.value(CLAIMS) > at_commit
        sql("delete from paused_job_names")
    return leaks


@pytest.fixture
def start_busy_workers(sync_app, spawn):
    def start():
        jobs = [NewJob(name, max_attempts=10**9, backoff=0) for name in ["held"] * 30 + ["free"]]
        sync_app.queue().add_bulk(jobs)
        for _ in range(3):
            spawn(BUSY_WORKER, "--log-level", "ERROR")
        wait_for(lambda: len(sync_app.store.get_workers()) == 3)

    return start


@pytest.mark.parametrize("by", ["api", "sql"])
@pytest.mark.slow
def test_200_pauses_against_busy_workers_let_nothing_through(sync_app, sql, start_busy_workers, by):
    queue = sync_app.queue()
    start_busy_workers()
    pauses = {
        "api": [lambda: queue.pause("held"), queue.pause, sync_app.store.pause_all],
        "sql": [
            lambda: sql(INSERT),
            lambda: sql(
                f"{INSERT} on conflict (queue_name, job_name, hold) do update set reason = 'x'"
            ),
            lambda: sql(f"begin isolation level repeatable read; {INSERT}; commit"),
            lambda: sql(f"begin; set local session_replication_role = replica; {INSERT}; commit"),
            lambda: sql("insert into conveyor.paused_job_names (queue_name) values ('q')"),
        ],
    }
    assert count_leaks(sql, pauses[by], 200) == 0


@pytest.mark.parametrize("isolation", ["repeatable read", "serializable"])
@pytest.mark.slow
def test_the_barrier_holds_under_a_stricter_default_isolation(
    sync_app, sql, start_busy_workers, isolation
):
    sql(f"alter database {sql.info.dbname} set default_transaction_isolation = '{isolation}'")
    start_busy_workers()
    assert count_leaks(sql, [lambda: sync_app.queue().pause("held")], 60) == 0


@pytest.mark.slow
def test_the_count_of_leaks_sees_a_missing_barrier(sync_app, sql, start_busy_workers):
    sql("alter table conveyor.pause_history disable trigger cross_barrier")
    sql("alter table conveyor.pause_history alter still_held set default false")
    sql("""create function slow() returns trigger language plpgsql as
           'begin perform pg_sleep(0.004); return null; end';
           create trigger slow after update on conveyor.jobs execute function slow()""")
    start_busy_workers()
    wait_for(lambda: count_leaks(sql, [lambda: sql(f"{INSERT}; notify conveyor")], 1), 60)


@pytest.mark.parametrize(
    "script",
    [
        INSERT,
        f"set constraints all immediate; {INSERT}",
        f"{INSERT}; set constraints all immediate",
        "delete from paused_job_names",
        "update conveyor.workers set paused = true",
    ],
)
def test_an_uncommitted_console_stalls_no_worker(sync_app, console, script):
    queue = sync_app.queue()
    queue.pause("unrelated")
    sync_app.worker(Recorder(), lease=1)
    console(script)
    wait_for_state(queue, queue.add("held"), "completed", PROMPTLY)
    queue.pause("held", hold="another")
    console.rollback()


@pytest.mark.parametrize(
    "script",
    [
        f"update conveyor.jobs set priority = 1 where id = 1; {INSERT}",
        f"set constraints all immediate; {INSERT}; update conveyor.jobs set priority = 1 where id = 1",
        f"set constraints all immediate; {INSERT}; set constraints all immediate",
        "update conveyor.jobs set priority = 1 where id = 2; update conveyor.jobs set priority = 1 where id = 1",  # noqa: E501
        "truncate conveyor.paused_job_names",
    ],
)
def test_no_console_transaction_deadlocks_with_a_worker_or_blocks_its_results(
    sync_app, console, script
):
    queue, handler, errors = sync_app.queue(), Recorder(is_open=False), []
    queue.pause("unrelated")
    jobs = queue.add_bulk([NewJob("a")] * 4)
    sync_app.worker(handler, concurrency=3).events.on("error", errors.append)
    wait_for(lambda: len(handler.jobs) == 3)
    console(script)
    handler.gate.set()
    wait_for_state(queue, jobs[2], "completed", PROMPTLY)
    console.commit()
    wait_for(lambda: queue.get_job_counts()["completed"] == 4, PROMPTLY)
    assert errors == []


@pytest.mark.slow
def test_concurrent_pauses_of_two_queues_neither_deadlock_nor_collide(url, sql):
    failures = []

    def pause_both(n):
        with Sql.connect(url, autocommit=True) as connection:
            for _ in range(25):
                try:
                    with connection.transaction():
                        for name in "ab" if n % 2 else "ba":
                            connection("select conveyor.pause(%s, hold => %s)", name, f"h{n}")
                    connection("insert into paused_job_names (queue_name) values ('same')")
                    connection(
                        "delete from paused_job_names where hold = %s or queue_name = 'same'",
                        f"h{n}",
                    )
                except psycopg.Error as error:
                    failures.append(error)

    threads = [threading.Thread(target=pause_both, args=[n]) for n in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == []
    assert (
        sql.value(
            "select count(*) from conveyor.pause_history where action = 'paused' and hold like 'h%'"
        )
        == 400
    )
