"""`conveyor-pg worker --until-empty` and `--max-time`, and their exit codes."""

import pytest

from conveyor_pg import NewJob

pytestmark = pytest.mark.slow


def test_until_empty_exits_0_whatever_became_of_the_jobs(sync_app, spawn, sql):
    queue = sync_app.queue()
    queue.add_bulk([NewJob("a", 1)] * 50)
    queue.add("a", 0, max_attempts=1)
    queue.add("a", 1, delay="1h")
    source = "worker = Worker('q', lambda job: 1 / job.data, store=Store(), concurrency=4)"
    process = spawn(source, "--until-empty", "--max-time", "1h", "--processes", "2")
    assert process.wait(60) == 0, process.log()
    counts = sql("select state::text, count(*) from conveyor.jobs group by 1")
    assert dict(counts) == {"completed": 50, "failed": 1, "delayed": 1}
    assert sync_app.store.get_workers() == []


def test_max_time_ends_an_idle_worker(spawn):
    process = spawn("worker = AsyncWorker('q', print, store=AsyncStore())", "--max-time", "0.1s")
    assert process.wait(60) == 0 and "max_time has passed" in process.log()


def test_a_process_that_dies_is_not_replaced_and_fails_the_run(sync_app, spawn):
    sync_app.queue().add("a")
    source = "worker = Worker('q', lambda job: os.kill(os.getpid(), 9), store=Store(), lease=1)"
    process = spawn(source, "--until-empty", "--processes", "2")
    assert process.wait(60) == 1 and "exited with -9" in process.log()
    assert process.log().count("started on") == 2


def test_hung_handlers_fail_the_run(sync_app, spawn):
    job = sync_app.queue().add("a", timeout=0.01, max_attempts=1)
    source = "worker = Worker('q', lambda job: time.sleep(600), store=Store(), lease=1)"
    process = spawn(source, "--until-empty")
    assert process.wait(60) == 1 and process.log().count("started on") == 1
    assert sync_app.queue().get_job(job.id).state == "failed"


def test_a_run_that_cannot_start_keeps_its_exit_code(spawn, cli, empty_url):
    source = "worker = Worker('q', print, store=Store())"
    assert spawn(source, "--until-empty", "--processes", "2", as_url=empty_url).wait(60) == 3
    for wrong in (["--max-time", "0s"], ["--max-time", "soon"], ["--until-empty", "--reload"]):
        done = cli("worker", "app:worker", *wrong)
        assert done.returncode == 2 and wrong[0] in done.stderr
