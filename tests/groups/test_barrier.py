"""A group's pause is a barrier, and no race leaves a job without a ticket."""

import random
import time

import pytest

from conveyor_pg import NewJob
from tests.conftest import Sql
from tests.support import PROMPTLY, Recorder, kill, wait_for, wait_for_state, wait_until_asleep

pytestmark = pytest.mark.slow

# Every job fails and comes straight back, so the sum of `claim` counts every activation.
BUSY_WORKER = """
    async def again(job):
        raise RuntimeError
    worker = Worker("q", again, store=Store(), concurrency=5, poll_interval=60)
"""
CLAIMS = "select sum(claim) from conveyor.jobs where group_name = 'held'"
INSERT = "insert into conveyor.paused_groups (queue_name, group_name) values ('q', 'held')"


@pytest.fixture
def queue(sync_app):
    return sync_app.queue()


@pytest.fixture
def start_busy_workers(sync_app, queue, spawn):
    def start():
        groups = ["held"] * 30 + ["free", None]
        queue.add_bulk([NewJob("job", group=g, max_attempts=10**9, backoff=0) for g in groups])
        for _ in range(3):
            spawn(BUSY_WORKER, "--log-level", "ERROR")
        wait_for(lambda: len(sync_app.store.get_workers()) == 3)

    return start


def count_leaks(sql, pauses, rounds):
    leaks = 0
    for n in range(rounds):
        seen = sql.value(CLAIMS)
        wait_for(lambda seen=seen: sql.value(CLAIMS) > seen, interval=0.001)
        pauses[n % len(pauses)]()
        at_commit = sql.value(CLAIMS)
        time.sleep(0.015)
        leaks += sql.value(CLAIMS) > at_commit
        sql("delete from conveyor.paused_groups; delete from paused_job_names")
    return leaks


def test_200_group_pauses_against_busy_workers_let_nothing_through(
    sync_app, sql, queue, start_busy_workers
):
    start_busy_workers()
    pauses = [
        lambda: queue.pause(group="held"),
        lambda: queue.pause("job", group="held"),
        lambda: sync_app.store.pause_all(group="held"),
        lambda: sql(INSERT),
        lambda: sql(f"begin isolation level repeatable read; {INSERT}; commit"),
        lambda: sql(f"begin; set local session_replication_role = replica; {INSERT}; commit"),
    ]
    assert count_leaks(sql, pauses, 200) == 0
    assert count_leaks(sql, [queue.pause, lambda: queue.pause("job")], 20) == 0


def test_the_count_of_leaks_sees_a_claim_that_skips_the_group_barrier(sql, start_busy_workers):
    source = sql.value("select pg_get_functiondef('conveyor.group_barrier_lock_key'::regproc)")
    sql(source.replace("IMMUTABLE", "").replace("4)::bigint", "random() * 1e9)::bigint"))
    sql("""create function slow() returns trigger language plpgsql as
           'begin perform pg_sleep(0.004); return null; end';
           create trigger slow after update on conveyor.jobs execute function slow()""")
    start_busy_workers()
    wait_for(lambda: count_leaks(sql, [lambda: sql(INSERT)], 1), 60)


@pytest.mark.parametrize("script", [INSERT, "delete from conveyor.paused_groups"])
def test_an_open_transaction_on_a_group_stalls_no_worker(sync_app, queue, console, script):
    queue.pause(group="other")
    console(script)
    console("insert into conveyor.jobs (queue_name, name, group_name) values ('q', 'job', 'held')")
    sync_app.worker(Recorder())
    wait_for_state(queue, queue.add("job", group="held"), "completed", PROMPTLY)


@pytest.mark.parametrize("guard", ["order", "limit"])
def test_an_add_that_commits_while_a_job_finishes_is_not_stranded(sync_app, url, sql, queue, guard):
    """The finisher's commit is slow, so the add, and another worker's claim, fall inside it."""
    sql("""create function slow() returns trigger language plpgsql as
           'begin perform pg_sleep(0.01); return null; end';
           create constraint trigger slow after update on conveyor.jobs initially deferred
           for each row when (new.state = 'completed') execute function slow();
           create or replace function conveyor.sweep_groups(queue text, inout ticket_group text,
             inout gate_group text, out has_acted boolean) language sql as 'select '''', '''', false'""")
    if guard == "limit":
        queue.set_group_limit(concurrency=1)
    rng, add = random.Random(0), """insert into conveyor.jobs (queue_name, name, group_name, ordered)
                                    values ('q', 'job', 'a', %s)"""  # fmt: skip
    for _ in range(2):
        sync_app.worker(Recorder(), store=sync_app.new_store(), concurrency=2)
    with Sql.connect(url) as late:
        for _ in range(40):
            late(add, guard == "order")
            sql(add, guard == "order")
            time.sleep(rng.uniform(0, 0.02))
            late.commit()
            wait_for(
                lambda: not sql("select from conveyor.jobs where state <> 'completed'"), PROMPTLY
            )


def test_a_killed_workers_jobs_are_rescued_in_their_places(sync_app, sql, queue, spawn):
    queue.set_group_limit("limited", concurrency=1)
    ordered = queue.add_bulk([NewJob("job", group="a", ordered=True)] * 3)
    queue.add_bulk([NewJob("job", group="limited")] * 3)
    queue.add_bulk([NewJob("job", group="doomed", ordered=True, max_stalls=1)] * 2)
    victim = spawn(
        'worker = Worker("q", lambda job: time.sleep(60), store=Store(), lease=2, concurrency=9)'
    )
    wait_for(lambda: queue.get_job_counts()["active"] == 3)
    sync_app.worker(recorder := Recorder(), lease=2)
    wait_until_asleep(sql)
    kill(victim)
    wait_for(lambda: queue.get_job_counts()["completed"] == 6)
    assert [job.id for job in recorder.jobs if job.ordered] == [job.id for job in ordered]
    [pause] = queue.get_pauses()
    assert pause.group == "doomed" and pause.reason.endswith("failed: Stalled")
