"""What ends a child, and what that does to its job and to the jobs beside it."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from conveyor_pg import MemoryExceeded, NewJob
from tests.pauses.test_barrier import count_leaks
from tests.processes.conftest import is_alive, pids_of
from tests.support import ROOT, environment, kill, stays, wait_for, wait_for_state

pytestmark = pytest.mark.slow


def test_a_stuck_call_a_segfault_and_a_hog_are_each_ended_while_a_neighbour_completes(
    sync_app, isolated, tmp_path
):
    queue = sync_app.queue(max_attempts=1)
    worker, failures = isolated(concurrency=2, max_memory="200MiB", kill_after=0.1), {}
    worker.events.on("failed", lambda event: failures.update({event.job.name: event.error}))
    worker.start()
    neighbour = queue.add("neighbour", str(tmp_path / "gate"))
    [beside] = pids_of(queue, neighbour)

    def error_of(job):
        [error] = wait_for_state(queue, job, "failed", 60).errors
        return error

    assert error_of(queue.add("stuck_in_c", timeout=0.2)).type == "JobTimeout"
    child, grandchild = pids_of(queue, stuck := queue.add("stuck_in_c"))
    queue.cancel(stuck.id)
    wait_for_state(queue, stuck, "cancelled")
    assert not psutil.pid_exists(child)  # It was reaped before the outcome was recorded.
    wait_for(lambda: not is_alive(grandchild))

    error = error_of(queue.add("segfault"))
    assert (error.type, error.message) == (
        "ProcessCrashed",
        "the handler's process was killed by SIGSEGV",
    )
    assert "in segfault" in error.traceback
    assert error_of(queue.add("exits")).message.endswith("exited with status 3")
    assert "max_memory is 200 MiB" in error_of(queue.add("hog")).message

    (tmp_path / "gate").touch()
    done = wait_for_state(queue, neighbour, "completed")
    assert (done.attempt, done.stalls, is_alive(beside), worker.health) == (1, 0, True, "ok")
    assert failures["segfault"].exit_code == -signal.SIGSEGV
    assert isinstance(failures["hog"], MemoryExceeded)


def test_a_handler_is_asked_first_and_keeps_its_process_unless_it_started_another(
    sync_app, isolated
):
    queue = sync_app.queue()
    isolated(kill_after="1h").start()
    pids = pids_of(queue, job := queue.add("polite"))
    queue.cancel(job.id)
    wait_for_state(queue, job, "cancelled")

    child, grandchild = pids_of(queue, job := queue.add("waits_for_a_process"))
    queue.cancel(job.id)
    assert wait_for_state(queue, job, "cancelled").logs == ["cancel"]
    assert [child] == pids and not psutil.pid_exists(child)
    wait_for(lambda: not is_alive(grandchild))


def test_a_lost_claim_and_a_shutdown_each_kill_a_deaf_handler(sync_app, sql, isolated):
    queue, worker = sync_app.queue(), isolated(kill_after=0.05, poll_interval=0.1)
    worker.start()
    [child] = pids_of(queue, job := queue.add("deaf"))
    sql("update conveyor.jobs set state = 'failed', finished_at = now() where id = %s", job.id)
    wait_for(lambda: not psutil.pid_exists(child))

    [child] = pids_of(queue, job := queue.add("deaf"))
    worker.close(0)
    released = queue.get_job(job.id)
    assert (released.state, released.attempt, psutil.pid_exists(child)) == ("waiting", 0, False)


def test_children_are_recycled_by_count_and_by_memory_with_no_job_failing(sync_app, isolated):
    queue = sync_app.queue(max_attempts=1)

    def pids(name, count):
        return [queue.wait_until_finished(queue.add(name).id, 60) for _ in range(count)]

    with isolated(max_jobs_per_process=2):
        first, second, third = pids("pid", 3)
        assert first == second != third
        wait_for(lambda: not psutil.pid_exists(first))
        at_rest = psutil.Process(third).memory_info().rss
    with isolated(max_memory=at_rest + 25 * 2**20, kill_after="1h"):
        leaky = pids("leak", 5)
        assert leaky[0] == leaky[1] != leaky[4]


SCRIPT = """
import os, time
from conveyor_pg import Store, Worker
from tests.processes.handlers import BY_NAME

worker = Worker("q", BY_NAME, store=Store(), isolation="process")
if os.environ.get("FORK"):
    worker.start()
    if os.fork() == 0:
        os.read(0, 1)
        os._exit(0)
worker.run()
"""


@pytest.fixture
def run_script(url, sync_app):
    def run_script(**env):
        process = subprocess.Popen(
            [sys.executable, "-W", "ignore", "-c", SCRIPT],
            cwd=ROOT,
            env=environment(url, **env),
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        sync_app.cleanup.callback(process.stdin.close)
        sync_app.cleanup.callback(kill, process)
        return process

    return run_script


@pytest.mark.parametrize("system", ["this one", "one whose kernel cannot send the signal"])
def test_nothing_outlives_a_killed_worker_even_in_c_with_the_gil(
    sync_app, run_script, tmp_path, system
):
    if system != "this one":
        (tmp_path / "sitecustomize.py").write_text("import fcntl; vars(fcntl).pop('F_SETSIG', 0)")
    queue, worker = sync_app.queue(), run_script(PYTHONPATH=str(tmp_path), FORK="1")
    child, grandchild = pids_of(queue, queue.add("stuck_in_c"))
    family = [child, *(each.pid for each in psutil.Process(child).children())]
    assert grandchild in family
    kill(worker)
    wait_for(lambda: not any(map(is_alive, family)))


def test_ctrl_c_and_a_service_managers_sigterm_let_jobs_finish(sync_app, run_script, tmp_path):
    queue, worker = sync_app.queue(), run_script()
    [child] = pids_of(queue, job := queue.add("neighbour", str(tmp_path / "gate")))
    os.killpg(worker.pid, signal.SIGINT)
    os.kill(child, signal.SIGTERM)
    stays(lambda: is_alive(child))
    (tmp_path / "gate").touch()
    assert (worker.wait(60), queue.get_job(job.id).state, is_alive(child)) == (
        0,
        "completed",
        False,
    )


def test_200_pauses_against_busy_processes_let_nothing_through(sync_app, sql, isolated, caplog):
    caplog.set_level("ERROR", "conveyor_pg.worker")
    queue = sync_app.queue()
    queue.add_bulk([NewJob("held", max_attempts=10**9, backoff=0)] * 30)
    for _ in range(2):
        isolated(int, concurrency=2).start()  # Every job fails, and comes straight back.
    pauses = [lambda: queue.pause("held"), queue.pause, sync_app.store.pause_all]
    assert count_leaks(sql, pauses, 200) == 0
