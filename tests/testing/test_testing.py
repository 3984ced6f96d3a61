"""The helpers that applications test with, and `drain` and `using` beneath them."""

import asyncio
import os
import re
import signal
import sys
import threading
from dataclasses import dataclass

import pytest

from conveyor_pg import (
    AsyncQueue,
    AsyncStore,
    AsyncWorker,
    DatabaseError,
    DatabaseUnavailable,
    InvalidType,
    InvalidValue,
    JobTimeout,
    NewJob,
    Queue,
    SchemaError,
    Snooze,
    Store,
    Worker,
    migrate,
)
from conveyor_pg.testing import assert_enqueued, get_enqueued, make_job, run_due_jobs
from tests.support import ROOT, Recorder, run, wait_for


@dataclass
class Email:
    to: str


def test_a_made_job_takes_progress_and_logs_with_no_database():
    job = make_job(Email("ada"), attempt=3, meta={"a": "b"})
    job.update_progress(50)
    job.log("halfway")
    assert (job.data.to, job.attempt, job.progress, job.logs) == ("ada", 3, 50, ["halfway"])
    assert not job.should_stop and make_job(1, should_stop=True).should_stop
    with pytest.raises(InvalidType, match="set"):
        make_job({1})


@pytest.mark.slow
def test_due_jobs_run_in_this_thread_with_those_that_they_make_due(sync_app):
    queue, threads = sync_app.queue(), set()

    def plain(job):
        threads.add(threading.current_thread())
        asyncio.run(asyncio.sleep(0))  # so no loop is running
        job.log("ran")
        if job.data:
            queue.add("plain", job.data - 1)

    async def awaiting(job):
        threads.add(threading.current_thread())
        if job.data:
            raise Snooze("1h")

    leaf = NewJob("awaiting", children=[NewJob("plain")])
    root = sync_app.store.add_flow(NewJob("plain", queue_name="q", children=[leaf]))
    queue.add("plain", 2, priority=1)
    left = [queue.add("awaiting", True), queue.add("plain", delay="1h"), queue.add("held")]
    queue.pause("held")
    handlers = {"plain": plain, "awaiting": awaiting, "held": plain}
    worker = sync_app.worker(handlers, start=False, concurrency=50)
    ran = run_due_jobs(worker)
    assert [job.data for job in ran if job.priority == 0 and job.data is not None] == [1, 0]
    assert [job.id for job in ran if job.data is None] == [root.id + 2, root.id + 1, root.id]
    assert threads == {threading.current_thread()}
    assert queue.get_job(root.id).logs == ["ran"]
    assert [job.id for job in get_enqueued(queue)] == [job.id for job in left]
    assert run_due_jobs(worker) == [] and sync_app.store.get_workers() == []


def test_a_handlers_error_fails_the_test_after_the_rest_have_run(sync_app):
    queue = sync_app.queue(backoff="1h")
    worker = sync_app.worker(lambda job: 1 / job.data, start=False)
    queue.add_bulk([NewJob("a", 0), NewJob("a", 1)])
    with pytest.raises(ZeroDivisionError) as caught:
        run_due_jobs(worker)
    assert "in the handler of <Job 1" in caught.value.__notes__[0]
    assert queue.get_job(2).result == 1
    queue.promote(1)
    assert [(j.state, j.attempt) for j in run_due_jobs(worker, raise_errors=False)] == [
        ("delayed", 2)
    ]


def test_a_drained_handler_is_told_of_its_timeout_and_its_progress_is_seen(sync_app):
    queue = sync_app.queue()

    def handler(job):
        job.update_progress(1)
        wait_for(lambda: queue.get_job(job.id).progress and job.stop_reason == "timeout")

    queue.add("a", timeout=0.05, max_attempts=1)
    with pytest.raises(JobTimeout) as caught:
        run_due_jobs(sync_app.worker(handler, start=False))
    assert caught.value.__cause__ is None


async def interrupted(job):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("handler", [lambda job: signal.raise_signal(signal.SIGINT), interrupted])
def test_ctrl_c_ends_a_drain_and_gives_the_job_back(sync_app, handler):
    queue = sync_app.queue()
    queue.add_bulk([NewJob("a"), NewJob("a")])
    with pytest.raises(KeyboardInterrupt):
        sync_app.worker(handler, start=False).drain()
    assert [(job.state, job.attempt) for job in queue.get_jobs()] == [("waiting", 0)] * 2


def test_a_drain_waits_for_a_quick_rate_limit_but_not_a_slow_one(sync_app):
    queue = sync_app.queue()
    queue.add_bulk([NewJob("quick"), NewJob("slow")] * 5)
    queue.set_limit("quick", rate="50/s")
    worker = sync_app.worker(Recorder(), start=False)
    queue.set_limit("slow", rate="1/h")
    assert sorted(job.name for job in run_due_jobs(worker)) == ["quick"] * 5 + ["slow"]


@pytest.mark.slow
def test_a_drain_gives_up_on_a_database_that_stays_away(app, sql):
    app.queue().add("a")
    hide = "alter procedure conveyor.fetch_next_jobs rename to hidden"
    with pytest.raises(DatabaseError, match="fetch_next_jobs"):
        app.worker(lambda job: sql(hide), start=False, lease=1).drain()


def test_the_schema_is_read_from_the_environment_with_the_url(url, sql, monkeypatch):
    migrate(url, schema="late")
    with Store() as store:
        monkeypatch.setenv("DATABASE_URL", url)
        monkeypatch.setenv("CONVEYOR_SCHEMA", "late")
        Queue("q", store=store).add("a")
    assert sql.value("select count(*) from late.jobs") == 1


def test_a_drain_says_why_it_cannot_run(app, empty_url):
    with pytest.raises(InvalidValue, match="running already"):
        app.worker(Recorder()).drain()
    with pytest.raises(SchemaError):
        app.worker(Recorder(), store=app.new_store(empty_url), start=False).drain()


def test_assertions_match_part_of_the_data_and_show_what_is_there(sync_app, console):
    queue = sync_app.queue()
    queue.add_bulk(NewJob("other", n) for n in range(150))
    job = queue.add("send", {"to": "ada", "cc": None}, priority=2)
    assert assert_enqueued(queue, "send", Email("ada"), priority=2)[0].id == job.id
    assert_enqueued(queue, "send", {"bcc": None}, count=0)
    assert_enqueued(queue, "other", count=150)
    with pytest.raises(AssertionError, match=r"(?s)found 0. It has 151 in all.*'other' in 'q'"):
        assert_enqueued(queue, "send", priority=1)
    with pytest.raises(TypeError, match="no field 'delay'"):
        assert_enqueued(queue, delay=1)
    queue.add("uncommitted", connection=console)
    assert_enqueued(queue, "uncommitted", count=0)
    assert_enqueued(queue, "uncommitted", connection=console)


def test_a_store_made_at_import_can_be_pointed_elsewhere_and_back(url, sql):
    store = Store()
    queue, worker = Queue("q", store=store), Worker("q", Recorder(), store=store)
    with store.using(url):
        queue.add("a")
        assert len(run_due_jobs(worker)) == 1
        worker.start()
        with pytest.raises(InvalidValue, match="running workers"), store.using(url):
            pass
    assert worker.health == "stopped" and sql("select * from conveyor.workers") == []
    with pytest.raises(InvalidValue, match="no database was given"):
        queue.add("a")


def test_so_can_an_async_one_across_event_loops(url):
    store = AsyncStore(f"postgresql://nobody@/none?host={os.devnull}")
    queue = AsyncQueue("q", store=store)

    async def handler(job):
        return threading.current_thread().name

    async def test():
        await queue.add("a")
        assert_enqueued(queue, "a")
        return await run_due_jobs(AsyncWorker("q", handler, store=store))

    for _ in range(2):
        with store.using(url):
            assert [job.result for job in asyncio.run(test())] == ["MainThread"]
    with pytest.raises(DatabaseUnavailable):
        queue.sync.add("a")


@pytest.mark.slow
def test_the_manuals_tests_pass_with_the_fixtures_each_on_its_own_database(tmp_path, server_url):
    manual = (ROOT / "docs/guides/testing.md").read_text("utf-8")
    for name, source in re.findall(r"```py\n# (\w+\.py)\n(.*?)```", manual, re.S):
        (tmp_path / name).write_text(source)
    (tmp_path / "test_isolation.py").write_text(
        "import conveyor_pg, pytest\n"
        "@pytest.mark.parametrize('n', range(2))\n"
        "def test_first(conveyor_store, n):\n"
        "    assert conveyor_pg.Queue('q', store=conveyor_store).add('a').id == 1\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error"]
    # The application's own database is out of reach, so a test that used it would fail.
    done = run(command, f"host={os.devnull}", cwd=tmp_path, TEST_DATABASE_URL=server_url)
    assert "5 passed" in done.stdout and done.returncode == 0, done.stdout
