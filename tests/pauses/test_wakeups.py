"""Every worker here polls once a minute, so only a wake-up can start a job promptly."""

import random
import threading
import time

import pytest

from conveyor_pg import NewJob
from conveyor_pg._notify import sleep_locks
from tests.conftest import Sql
from tests.support import PROMPTLY, Recorder, count_sleep_locks, stays, wait_for, wait_until_asleep

INSERT_JOB = "insert into conveyor.jobs (queue_name, name) values ('q', 'a')"


@pytest.fixture(autouse=True)
def no_second_try_at_a_sleep_lock(monkeypatch):
    """Trying again every few seconds would hide a lost handover."""
    monkeypatch.setattr(sleep_locks, "_RECHECK", 60)


def test_an_add_wakes_a_worker(app, queue, sql):
    handler = Recorder()
    app.worker(handler)

    def copy():
        with sql.cursor().copy("copy conveyor.jobs (queue_name, name) from stdin") as rows:
            rows.write("other\ta\nq\ta\nother\ta\n")

    def requeue():
        sql("update conveyor.jobs set state = 'waiting' where id = 1")

    for count, add in enumerate(
        [lambda: queue.add("a"), lambda: sql(INSERT_JOB), copy, requeue], 1
    ):
        wait_until_asleep(sql)
        add()
        wait_for(lambda count=count: len(handler.jobs) == count, PROMPTLY)


def test_a_delay_starts_on_time(app, queue, sql):
    handler = Recorder()
    app.worker(handler)
    queue.add("far", delay="1h")
    wait_until_asleep(sql)
    queue.add("near", delay=0.3)
    [job] = wait_for(lambda: handler.jobs, 0.3 + PROMPTLY)
    assert job.started_at >= job.run_at


@pytest.mark.parametrize(
    "resume",
    [
        None,
        "delete from paused_job_names",
        "update paused_job_names set expires_at = now()",
        "update paused_job_names set job_name = 'other'",
        "update paused_job_names set expires_at = now() + '0.1 s'",
        "truncate conveyor.paused_job_names",
    ],
)
def test_a_resume_fills_every_free_slot_at_once(app, queue, sql, resume):
    handler = Recorder(is_open=False)
    queue.pause("a")
    queue.add_bulk([NewJob("a")] * 9)
    for _ in range(2):
        app.worker(handler, concurrency=3, store=app.new_store())
    wait_until_asleep(sql)
    sql(resume) if resume else queue.resume("a")
    wait_for(lambda: len(handler.jobs) == 6, PROMPTLY)


def test_producers_notify_only_while_a_worker_sleeps(sync_app, sql, url):
    queue, handler = sync_app.queue(), Recorder(is_open=False)

    def notified_by(action):
        with Sql.connect(url, autocommit=True) as listener:
            listener("listen conveyor")
            action()
            return [
                n.payload for n in listener.notifies(timeout=0.2) if n.payload.startswith("jobs")
            ]

    assert notified_by(lambda: sync_app.queue("other").add("a")) == []
    sync_app.worker(handler)
    wait_until_asleep(sql)
    assert notified_by(lambda: queue.add_bulk([NewJob("a")] * 50)) == ["jobs:q"]
    wait_for(lambda: not count_sleep_locks(sql))
    assert notified_by(lambda: queue.add("a")) == []


@pytest.mark.parametrize("ending", ["rollback", "stay open"])
def test_another_producers_fate_loses_no_wakeup(sync_app, sql, console, ending):
    handler = Recorder()
    console(f"set constraints all immediate; {INSERT_JOB}")  # holds the sleep lock, shared
    sync_app.worker(handler)
    if ending == "rollback":
        console.rollback()
    time.sleep(0.3)
    sql(INSERT_JOB)
    wait_for(lambda: handler.jobs, PROMPTLY)


@pytest.mark.slow
def test_a_producer_that_skipped_its_notify_and_commits_late_is_seen(sync_app, console):
    handler = Recorder()
    console(f"set constraints all immediate; {INSERT_JOB}")
    sync_app.worker(handler)
    stays(lambda: not handler.jobs, 1.3)
    console.commit()
    wait_for(lambda: handler.jobs, PROMPTLY)


def test_a_rolled_back_savepoint_loses_no_wakeup(sync_app, sql):
    handler = Recorder()
    sync_app.worker(handler)
    wait_until_asleep(sql)
    sql(f"begin; savepoint s; {INSERT_JOB}; rollback to s; {INSERT_JOB}; commit")
    wait_for(lambda: handler.jobs, PROMPTLY)


@pytest.mark.parametrize("holder_then", ["pauses", "fills up", "closes"])
def test_the_sleep_lock_is_handed_over(sync_app, sql, holder_then):
    queue, first, second = sync_app.queue(), Recorder(is_open=False), Recorder()
    holder = sync_app.worker({"mine": first}, store=sync_app.new_store())
    sync_app.cleanup.callback(first.gate.set)
    wait_until_asleep(sql)
    sync_app.worker({"a": second})
    time.sleep(0.1)
    {"pauses": holder.pause, "fills up": lambda: queue.add("mine"), "closes": holder.close}[
        holder_then
    ]()
    for count in (1, 2):
        queue.add("a")
        wait_for(lambda count=count: len(second.jobs) == count, PROMPTLY)
        time.sleep(0.1)


@pytest.mark.slow
def test_no_wakeup_is_lost_while_workers_toggle_and_producers_abort(sync_app, url):
    queue, handler, rng = sync_app.queue(), Recorder(), random.Random(1)
    queue.pause("held")
    workers = [sync_app.worker(handler, store=sync_app.new_store()) for _ in range(3)]
    is_over = threading.Event()

    def make_noise():
        with Sql.connect(url) as noise:
            while not is_over.wait(0.013):
                queue.add("held", connection=noise)
                noise("set constraints all immediate")
                noise.rollback() if rng.random() < 0.5 else noise.commit()

    noisemaker = threading.Thread(target=make_noise)
    noisemaker.start()
    try:
        for count in range(1, 251):
            awake = rng.sample(workers, rng.randint(1, 3))
            for worker in workers:
                worker.resume() if worker in awake else worker.pause()
            time.sleep(rng.choice([0, 0.002, 0.03]))
            if count == 150:
                is_over.set()  # its NOTIFYs could hide a lost one
            queue.add("a")
            wait_for(lambda count=count: len(handler.jobs) == count, PROMPTLY, 0.001)
    finally:
        is_over.set()
        noisemaker.join()


def test_without_notify_the_poll_finds_everything(sync_app, sql):
    handler = Recorder()
    sync_app.worker(handler, poll_interval=0.2)
    wait_until_asleep(sql)
    sql(f"begin; set local conveyor_pg.notify = off; {INSERT_JOB}; commit")
    wait_for(lambda: handler.jobs, 0.2 + PROMPTLY)
