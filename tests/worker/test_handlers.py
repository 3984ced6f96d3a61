"""Definitions, what a handler can say, results, cancelling and watching."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

import pytest

from conveyor_pg import (
    Job,
    JobCancelled,
    JobFailed,
    NewJob,
    NotFound,
    Snooze,
    Unrecoverable,
    WaitTimeout,
)
from conveyor_pg._ops import Wait
from tests.conftest import Sql
from tests.support import PROMPTLY, Blocking, Recorder, stays, wait_for, wait_for_state


@dataclass
class Charge:
    cents: int


def test_a_definition_carries_the_name_type_and_policy(app, sql):
    queue = app.queue(priority=5, max_attempts=2, delay="1h")
    charge = queue.define("charge", Charge, max_attempts=8, timeout=30, delay=0)

    @charge.handler
    def pay(job):
        return job.data.cents

    adder = Blocking(charge, app.loop) if app.is_async else charge
    app.worker([charge])
    job = adder.add(Charge(500), priority=1)
    assert queue.wait_until_finished(job.id, 5) == 500 and (job.priority, job.max_attempts) == (
        1,
        8,
    )
    assert [job.priority for job in adder.add_bulk([Charge(1), Charge(2)])] == [5, 5]
    plain = queue.add("plain", run_at=job.created_at)
    assert (plain.state, plain.priority, plain.max_attempts) == ("waiting", 5, 2)
    with pytest.raises(TypeError, match=r"does not fit the job 'charge'.*cents"):
        adder.add({"cents": "many"})
    for handlers, queue_name, message in [
        ([queue.define("bare", int)], "q", "has no handler"),
        ([charge], "other", "not for this worker's queue"),
        ([charge, charge], "q", "two definitions"),
    ]:
        with pytest.raises(ValueError, match=message):
            app.worker(handlers, queue_name)


def test_progress_and_logs_are_stored_while_it_runs_and_by_the_end(app, queue):
    gate = threading.Event()

    def handler(job):
        if job.attempt == 2:
            return job.progress
        job.update_progress({"done": 1})
        job.log("began \0")
        gate.wait(20)
        for n in range(1200):
            job.log(f"line {n}")
            job.update_progress(n)
        raise RuntimeError

    app.worker(handler)
    job = queue.add("a", backoff=0)
    running = wait_for(lambda: (now := queue.get_job(job.id)).logs and now, PROMPTLY)
    assert (running.progress, running.logs) == ({"done": 1}, ["began \\x00"])
    gate.set()
    assert queue.wait_until_finished(job.id, 10) == 1199
    assert queue.get_job(job.id).logs == [f"line {n}" for n in range(200, 1200)]
    with pytest.raises(ValueError, match="not in a handler"):
        running.log("from outside")


def test_snooze_spends_no_attempt_and_unrecoverable_spends_them_all(app, queue):
    runs = []

    def handler(job):
        runs.append((job.attempt, time.monotonic()))
        raise Snooze("100ms") if len(runs) < 3 else Unrecoverable("no such user")

    app.worker(handler)
    with pytest.raises(JobFailed, match="Unrecoverable: no such user") as caught:
        queue.wait_until_finished(queue.add("a").id, 5)
    assert [attempt for attempt, _ in runs] == [1, 1, 1] and runs[2][1] - runs[0][1] >= 0.2
    assert len(caught.value.job.errors) == 1


def test_custom_backoff_and_its_fallback(sync_app):
    def retry_delay(job, error):
        return (
            {"custom": f"{job.attempt}h", "default": None}[job.name]
            if isinstance(error, KeyError)
            else 0
        )

    queue = sync_app.queue(backoff="5m", max_backoff="5m")
    sync_app.worker(lambda job: {}["key"], retry_delay=retry_delay)
    for name, minutes in [("custom", 60), ("default", 5), ("makes it raise", 5)]:
        job = wait_for_state(queue, queue.add(name), "delayed")
        assert job.run_at - job.errors[0].at == timedelta(minutes=minutes)


@pytest.mark.slow
def test_wait_until_finished_hears_of_a_long_job_in_another_process(
    app, queue, spawn, sql, tmp_path, monkeypatch
):
    spawn("""
        def handler(job):
            while not os.path.exists("finish"):
                time.sleep(0.01)
            return "done"
        worker = Worker("q", handler, store=Store())
    """)
    job = wait_for_state(queue, queue.add("a"), "active")
    with pytest.raises(WaitTimeout, match="still active"):
        queue.wait_until_finished(job.id, timeout=0)
    # Once it is watching it hardly polls, so only a notification can end its wait in time.
    monkeypatch.setattr(
        "conveyor_pg._ops.jobs.Wait",
        lambda seconds, changed: Wait(30 if seconds > 0.01 else seconds, changed),
    )
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(queue.wait_until_finished, job.id, 60)
        wait_for(lambda: sql("select * from conveyor.watchers"))
        (tmp_path / "finish").touch()
        assert waiting.result(20) == "done"
    wait_for(lambda: sql("select * from conveyor.watchers") == [])
    with pytest.raises(NotFound):
        app.queue("other").wait_until_finished(job.id)


def test_cancel_stops_waiting_and_running_jobs(app, queue):
    async def coroutine(job):
        await asyncio.sleep(60)

    plain = Recorder(is_open=False)
    app.cleanup.callback(plain.gate.set)
    app.worker({"async": coroutine, "plain": plain}, concurrency=2)
    on_loop, in_thread, waiting = queue.add_bulk(
        [NewJob("async"), NewJob("plain"), NewJob("plain")]
    )
    wait_for(lambda: plain.jobs)
    assert all(queue.cancel(job.id) for job in (waiting, on_loop, in_thread))
    with pytest.raises(JobCancelled):
        queue.wait_until_finished(on_loop.id, PROMPTLY)
    wait_for(lambda: plain.jobs[0].should_stop, PROMPTLY)
    stays(lambda: queue.get_job(in_thread.id).state == "active")
    plain.gate.set()
    wait_for(lambda: queue.get_job_counts()["cancelled"] == 3)
    assert len(plain.jobs) == 1 and not queue.cancel(waiting.id) and not queue.cancel(999)


def test_a_cancelled_job_does_not_come_back_by_retry_or_rescue(sync_app, sql):
    queue = sync_app.queue()

    def cancelled_unnoticed(job):
        sql("update conveyor.jobs set cancel_requested = true where id = %s", job.id)
        raise RuntimeError

    sql(
        "insert into conveyor.jobs (queue_name, name, state, worker_id) values ('q', 'a', 'active', 'gone')"
    )
    queue.cancel(1)
    queue.add("a")
    sync_app.worker(cancelled_unnoticed, lease=1)
    wait_for(lambda: queue.get_job_counts()["cancelled"] == 2)


def test_watching_a_queue_or_a_job(app, queue):
    def handler(job: Job[int]):
        job.update_progress(50 * job.attempt)
        return 1 / (job.attempt - job.data)

    queue.pause()
    flaky, _, cancelled = queue.add_bulk(
        [NewJob("a", 1, backoff=0.05), NewJob("a", 0), NewJob("a")]
    )
    one, every = [], []
    queue.watch(one.append, flaky.id)
    app.queue(store=app.new_store()).watch(every.append)
    queue.cancel(cancelled.id)
    app.worker(handler, store=app.new_store())
    queue.resume()
    wait_for(lambda: len(every) == 11 and len(one) == 7)
    expected = ["active", "progress", "delayed", "waiting", "active", "progress", "completed"]
    assert [change.type for change in one] == expected
    assert (one[-1].job_id, one[-1].attempt, one[-1].progress) == (flaky.id, 2, 100)
    assert (every[0].type, every[0].job_id) == ("cancelled", cancelled.id)


@pytest.mark.slow
def test_with_no_watcher_no_notify_is_spent(sync_app, sql, url):
    queue = sync_app.queue()
    sync_app.worker(Recorder())
    with Sql.connect(url, autocommit=True) as spy:
        spy(f"listen conveyor_pg_{sql.value('select md5(%s)', 'conveyor')}")

        def notifications():
            wait_for_state(queue, queue.add("a"), "completed")
            return len(list(spy.notifies(timeout=0.2)))

        assert notifications() == 0
        with queue.watch(print, 999), sync_app.queue("other").watch(print):
            assert notifications() == 0
        with queue.watch(lambda change: None):
            assert notifications() == 2
        wait_for(lambda: sql("select * from conveyor.watchers") == [])
        assert notifications() == 0
