"""Handlers that are asked to stop, that will not stop, and that keep the interpreter to themselves."""

import asyncio
import signal
import threading

import psutil
import pytest

from conveyor_pg import JobTimeout, Middleware, NewJob, Unrecoverable
from conveyor_pg.worker.executors.thread import ThreadExecutor
from tests.support import Recorder, stays, wait_for, wait_for_state


class ReadsTheReason(Middleware):
    """As tracing does, once the handler has returned."""

    def __init__(self):
        self.seen = []

    def around_handler(self, job):
        self._job = job
        return self

    def __enter__(self):
        pass

    def __exit__(self, *exc_info):
        self.seen.append(self._job.stop_reason)


@pytest.mark.parametrize("reason", ["timeout", "cancel"])
@pytest.mark.parametrize("middleware", [[], [ReadsTheReason()]], ids=["plain", "with middleware"])
def test_the_result_of_a_handler_that_was_never_told_to_stop_stands(app, queue, reason, middleware):
    handler = Recorder(is_open=False)
    app.cleanup.callback(handler.gate.set)
    app.worker(lambda job: handler(job) or "done", middleware=middleware)
    job = queue.add("a", timeout=0.01 if reason == "timeout" else None)
    [running] = wait_for(lambda: handler.jobs)
    if reason == "cancel":
        queue.cancel(job.id)
    wait_for(lambda: running._channel.stop_reason == reason)
    handler.gate.set()
    finished = wait_for_state(queue, job, "completed")
    assert (finished.result, finished.attempt, finished.errors) == ("done", 1, [])
    assert all(each.seen[-1] is None for each in middleware)


def test_so_does_its_own_error(sync_app):
    def handler(job):
        wait_for(lambda: job._channel.stop_reason)
        raise Unrecoverable("no such user")

    queue = sync_app.queue()
    sync_app.worker(handler)
    failed = wait_for_state(queue, queue.add("a", timeout=0.01), "failed")
    assert [error.type for error in failed.errors] == ["Unrecoverable"]


def test_so_does_that_of_one_which_ends_just_as_a_shutdown_releases_it(sync_app):
    async def slow_to_clean_up(job):
        try:
            await asyncio.sleep(60)
        finally:
            await asyncio.sleep(0.9)

    def finishes(job):
        begun.set()
        wait_for(lambda: job._channel.stop_reason)
        return "done"

    queue, begun = sync_app.queue(), threading.Event()
    cancelled, finished = queue.add_bulk([NewJob("async"), NewJob("def")])
    worker = sync_app.worker({"async": slow_to_clean_up, "def": finishes}, concurrency=2)
    assert begun.wait(20)
    worker.close(0)
    assert [queue.get_job(job.id).state for job in (cancelled, finished)] == [
        "waiting",
        "completed",
    ]


@pytest.mark.slow
def test_handlers_that_hang_are_reported_and_make_an_embedded_worker_stuck(app, queue, caplog):
    handler, errors = Recorder(is_open=False), []
    worker = app.worker(handler, concurrency=2, lease=3)
    worker.events.on("error", errors.append)
    first = queue.add("a", timeout=0.01)
    [event] = wait_for(lambda: errors)
    assert isinstance(event.error, JobTimeout) and event.job.id == first.id
    assert f"job {first.id} 'a' is past its timeout" in caplog.text
    stays(lambda: worker.health == "ok", 0.8)  # It has another slot.
    second = queue.add("a", timeout=0.01)
    wait_for(lambda: worker.health == "stuck")
    handler.gate.set()
    wait_for_state(queue, second, "completed")
    assert worker.health == "ok"


@pytest.mark.slow
@pytest.mark.parametrize("api, processes", [("", 1), ("Async", 1), ("", 2)])
def test_the_command_replaces_a_process_whose_slots_have_all_hung(sync_app, spawn, api, processes):
    queue = sync_app.queue()
    hanging = queue.add_bulk([NewJob("a", 600, timeout=0.01, max_attempts=1)] * processes)
    source = (
        f"worker = {api}Worker('q', lambda job: time.sleep(job.data), store={api}Store(), lease=3)"
    )
    process = spawn(source, "--processes", str(processes))
    for job in hanging:
        assert wait_for_state(queue, job, "failed", 60).errors[0].type == "JobTimeout"
    wait_for_state(queue, queue.add("a", 0), "completed", 60)
    assert "will be replaced" in process.log()
    process.terminate()
    assert process.wait(30) == 0


MOVES_AND_HANGS = """
    def handler(job):
        os.chdir("/")
        os.environ["CONVEYOR_DATABASE_URL"] = "not a URL"
        time.sleep(job.data)
    worker = Worker("q", handler, store=Store(), lease=3)
"""


@pytest.mark.slow
def test_a_process_restarts_in_the_folder_and_environment_that_it_began_with(sync_app, spawn):
    queue = sync_app.queue()
    queue.add("a", 600, timeout=0.01, max_attempts=1)
    spawn(MOVES_AND_HANGS)
    wait_for_state(queue, queue.add("a", 0), "completed", 60)


IGNORES_CANCELLATION = """
    async def handler(job):
        while job.data:
            try:
                await asyncio.sleep(600)
            except BaseException:
                pass
    worker = AsyncWorker("q", handler, store=AsyncStore(), lease=3)
"""


@pytest.mark.slow
def test_an_async_handler_that_ignores_cancellation_stops_no_restart_or_exit(sync_app, spawn):
    queue = sync_app.queue()
    queue.add("a", True, timeout=0.01, max_attempts=1)
    process = spawn(IGNORES_CANCELLATION, "--shutdown-timeout", "0.1s")
    job = wait_for_state(queue, queue.add("a", True), "active", 60)
    assert "will be replaced" in process.log()
    process.terminate()
    assert process.wait(30) == 0
    assert queue.get_job(job.id).state == "waiting"


HOLDS_THE_GIL = """
    import ctypes
    def handler(job):
        print("run", file=open("runs", "a"), flush=True)
        ctypes.PyDLL(None).sleep(job.data)  # PyDLL does not release the GIL.
    # The lease leaves a busy machine time to start the standby, as the job begins at once.
    worker = Worker("q", handler, store=Store(), lease=12)
"""


@pytest.mark.slow
def test_a_handler_that_holds_the_gil_past_its_lease_runs_once(sync_app, spawn, tmp_path):
    queue, rescuer = sync_app.queue(), Recorder()
    spawn(HOLDS_THE_GIL)
    job = queue.add("a", 20)
    wait_for((tmp_path / "runs").exists, 60)
    sync_app.worker(rescuer, lease=1)
    assert wait_for_state(queue, job, "completed", 60).stalls == 0
    assert (tmp_path / "runs").read_text() == "run\n" and not rescuer.jobs


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_its_job_is_still_rescued_if_its_process_is_stopped_or_killed(
    sync_app, spawn, tmp_path, number
):
    queue = sync_app.queue()
    process, job = spawn(HOLDS_THE_GIL), queue.add("a", 600)
    wait_for((tmp_path / "runs").exists, 60)
    [standby] = psutil.Process(process.pid).children()
    process.send_signal(number)
    sync_app.worker(Recorder(), lease=1)
    assert wait_for_state(queue, job, "completed", 60).stalls == 1
    process.kill()
    wait_for(lambda: not standby.is_running() or standby.status() == psutil.STATUS_ZOMBIE)


def test_a_def_handler_does_not_begin_after_its_job_is_released(sync_app, monkeypatch):
    """Beside handlers that compute, a thread can wait seconds for its turn to take a call."""
    threads, turn, serve = [], threading.Event(), ThreadExecutor._serve

    def serve_late(executor):
        threads.append(threading.current_thread())
        turn.wait(60)
        serve(executor)

    monkeypatch.setattr(ThreadExecutor, "_serve", serve_late)
    queue, handler = sync_app.queue(), Recorder()
    worker, job = sync_app.worker(handler), queue.add("a")
    wait_for(lambda: threads)
    worker.close(0)
    turn.set()
    threads[0].join(20)
    assert not handler.jobs
    assert queue.get_job(job.id).state == "waiting"
