"""Real worker processes, run by `conveyor-pg worker`."""

import os
import re
import signal
import subprocess
import sys
from collections import Counter

import pytest

from conveyor_pg import ConveyorError, NewJob
from conveyor_pg.embedded import LocalPostgres
from tests.support import CLI, changed, environment, kill, run, wait_for, wait_for_state

RECORDING = """
    runs = open("runs", "a", buffering=1)
    async def handle(job):
        runs.write(f"{job.id} {os.getpid()}\\n")
        await asyncio.sleep(0.05)
    worker = Worker("q", handle, store=Store(), concurrency=10, lease=2)
"""


@pytest.mark.slow
def test_after_sigkill_every_job_completes_and_only_its_jobs_run_twice(
    sync_app, spawn, sql, tmp_path
):
    queue = sync_app.queue()
    victim, *_ = (spawn(RECORDING) for _ in range(3))
    workers = wait_for(lambda: len(found := sync_app.store.get_workers()) == 3 and found)
    [victim_id] = [worker.id for worker in workers if worker.pid == victim.pid]
    queue.add_bulk([NewJob("a")] * 1000)
    wait_for(lambda: queue.get_job_counts()["completed"] > 200)
    kill(victim)
    wait_for(lambda: queue.get_job_counts()["completed"] == 1000)

    stalled = dict(sql("select id, errors->0->>'message' from conveyor.jobs where stalls > 0"))
    assert 0 < len(stalled) <= 10 and all(victim_id in message for message in stalled.values())
    runs = [tuple(map(int, line.split())) for line in (tmp_path / "runs").read_text().splitlines()]
    counts = Counter(job_id for job_id, _ in runs)
    repeated = {job_id for job_id, count in counts.items() if count > 1}
    assert len(counts) == 1000 and max(counts.values()) <= 2
    assert repeated <= stalled.keys() & {job_id for job_id, pid in runs if pid == victim.pid}
    assert sql("select distinct attempt from conveyor.jobs") == [(1,)]


@pytest.mark.slow
def test_a_job_that_kills_its_worker_fails_and_its_neighbours_complete(sync_app, spawn):
    queue = sync_app.queue()
    *innocent, poison = queue.add_bulk([NewJob("innocent")] * 3 + [NewJob("poison")])
    source = """
        async def handle(job):
            if job.name == "poison":
                os._exit(9)
            await asyncio.sleep(0.2)
        worker = Worker("q", handle, store=Store(), concurrency=4, lease=1)
    """
    process = spawn(source)

    def all_finished():
        nonlocal process
        if process.poll() is not None:
            process = spawn(source)
        counts = queue.get_job_counts()
        return counts["completed"] + counts["failed"] == 4

    wait_for(all_finished, 90, 0.05)
    failed = queue.get_job(poison.id)
    assert (failed.state, failed.stalls) == ("failed", 3)
    assert "max_stalls is 3" in failed.errors[-1].message
    assert [queue.get_job(job.id).state for job in innocent] == ["completed"] * 3


@pytest.mark.parametrize("api", ["", "Async"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_a_signal_finishes_short_jobs_and_releases_long_ones(sync_app, spawn, api, number):
    queue = sync_app.queue()
    handler = "lambda job: job.log('begun') or time.sleep(job.data)"
    source = f"worker = {api}Worker('q', {handler}, store={api}Store(), concurrency=2)"
    process = spawn(source, "--shutdown-timeout", "1.5s")
    short, long = queue.add_bulk([NewJob("a", 0.3), NewJob("a", 600)])
    wait_for(lambda: queue.get_job(long.id).logs)
    process.send_signal(number)
    assert process.wait(20) == 0, process.log()
    assert queue.get_job(short.id).state == "completed"
    assert (queue.get_job(long.id).state, queue.get_job(long.id).attempt) == ("waiting", 0)
    assert "Traceback" not in process.log()


@pytest.mark.slow
def test_a_second_signal_ends_the_wait(sync_app, spawn):
    queue = sync_app.queue()
    process = spawn("worker = Worker('q', lambda job: time.sleep(600), store=Store())")
    job = wait_for_state(queue, queue.add("a"), "active")
    process.terminate()
    wait_for(lambda: "signal again" in process.log())
    process.terminate()
    assert process.wait(15) == 0
    assert queue.get_job(job.id).state == "waiting"


@pytest.mark.parametrize(
    "source",
    [
        """
        import contextlib
        @contextlib.contextmanager
        def worker():
            with Store() as store:
                yield WorkerGroup(Worker("q", lambda job: "shared", store=store))
            open("cleaned up", "w").close()
        """,
        """
        import contextlib
        @contextlib.asynccontextmanager
        async def make():
            loop = asyncio.get_running_loop()
            async def handle(job):
                return asyncio.get_running_loop() is loop and "shared"
            async with AsyncStore() as store:
                yield AsyncWorkerGroup(AsyncWorker("q", handle, store=store))
            open("cleaned up", "w").close()
        worker = make()
        """,
    ],
    ids=["sync", "async"],
)
@pytest.mark.slow
def test_the_target_may_be_a_context_manager(sync_app, spawn, tmp_path, source):
    queue, process = sync_app.queue(), spawn(source)
    assert wait_for_state(queue, queue.add("a"), "completed").result == "shared"
    process.terminate()
    assert process.wait(20) == 0 and (tmp_path / "cleaned up").exists()


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_processes_are_restarted_and_end_with_their_supervisor(sync_app, spawn, ending):
    def pids():
        return {worker.pid for worker in sync_app.store.get_workers()}

    supervisor = spawn("worker = Worker('q', print, store=Store(), lease=1)", "--processes", "2")
    victim, survivor = wait_for(lambda: len(found := pids()) == 2 and found)
    os.kill(victim, signal.SIGKILL)
    wait_for(lambda: len(found := pids()) == 2 and victim not in found and survivor in found)
    supervisor.send_signal(ending)
    assert supervisor.wait(20) == (0 if ending == signal.SIGTERM else -ending)
    wait_for(lambda: supervisor.log().count(" stopped") == 2)


@pytest.mark.parametrize("processes", ["1", "2"])
@pytest.mark.slow
def test_a_worker_that_cannot_start_says_why(spawn, empty_url, processes):
    for source, as_url, status, message in [
        ("worker = 7", None, 2, "must be a worker"),
        ("other = 7", None, 2, "has no attribute 'worker'"),
        ("1 / 0", None, 2, "ZeroDivisionError"),
        ("worker = Worker('q', print, store=Store())", empty_url, 3, "conveyor-pg migrate"),
    ]:
        process = spawn(source, "--processes", processes, as_url=as_url)
        assert process.wait(30) == status and message in process.log()


@pytest.mark.slow
def test_a_started_worker_touches_no_signal_and_does_not_outlive_its_program(url, sql):
    script = """
import asyncio, signal, time
from conveyor_pg import *
before = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)
store = Store()
Queue("q", store=store).add("a")
Worker("q", lambda job: time.sleep(0.3) or store.get_pauses(), store=store).start()
while not Queue("q", store=store).get_job(1).attempt: time.sleep(0.01)
assert before == (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT))

async def never_closed():
    store = AsyncStore()
    job = await AsyncQueue("r", store=store).add("a")
    await AsyncWorker("r", lambda job: asyncio.sleep(60), store=store).start()
    await asyncio.sleep(0.3)
asyncio.run(never_closed())
"""
    done = run([sys.executable, "-c", script], url)
    assert (done.returncode, done.stderr) == (0, "")
    assert sql("select state, attempt from conveyor.jobs order by id") == [
        ("completed", 1),
        ("waiting", 0),
    ]
    assert sql("select * from conveyor.worker_leases") == []


@pytest.mark.slow
def test_parent_and_children_all_work_after_a_fork(url, sql):
    script = """
import asyncio, gc, os, sys, time
from conveyor_pg import *
store, async_store = Store(), AsyncStore()
queue, heard = Queue("q", store=store), []
queue.events.on("paused", heard.append)
queue.add("before")
asyncio.run(AsyncQueue("q", store=async_store).add("before"))
worker = Worker("q", lambda job: None, store=store, poll_interval=60)
worker.start()
errors = []
worker.events.on("error", errors.append)
children = []
for n in range(3):
    if (pid := os.fork()) == 0:
        for _ in range(50):
            queue.add("child")
        asyncio.run(AsyncQueue("q", store=async_store).add("child"))
        with worker:
            pass
        if n:
            store.close()
        gc.collect()
        sys.exit(0)
    children.append(pid)
for _ in range(50):
    queue.add("parent")
assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
queue.add("after")
while queue.get_job_counts()["completed"] < 206: time.sleep(0.01)
queue.pause()
assert len(heard) == 1 and not errors
"""
    done = run([sys.executable, "-W", "ignore::DeprecationWarning", "-c", script], url)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_the_demo_pauses_resumes_and_leaves_nothing_behind(local_binaries, public_folder):
    done = run([*CLI, "demo", "--seconds", "0.3"], TMPDIR=str(public_folder))
    assert (done.returncode, done.stderr) == (0, "")
    assert "INSERT INTO paused_job_names" in done.stdout
    assert re.search(r"send-email +PAUSED +0 +[1-9]", done.stdout)
    _, paused, resumed = done.stdout.split("conveyor.paused_groups")
    assert re.search(r"acme +PAUSED +0 +[1-9]\d* +0 +0 +0 *\n *29 others +live +\d+ +0 ", paused)
    assert re.search(r"acme +live +\d+ +0 ", resumed)
    assert re.search(r"([\d,]+) of \1 jobs completed", done.stdout)
    assert list(public_folder.iterdir()) == []


@pytest.mark.slow
def test_dev_prints_a_url_and_keeps_its_data(local_binaries, public_folder):
    command, urls = [*CLI, "dev", "--data-dir", public_folder / "a folder"], []
    for count in (1, 2):
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as dev:
            try:
                urls.append(dev.stdout.readline().strip().partition("=")[2])
                assert f"Added job {count}" in run([*CLI, "add", "q", "a"], urls[-1]).stdout
                second = run(command)
                assert second.returncode == 1 and "already exists" in second.stderr
                assert run([*CLI, "status"], changed(urls[-1], password="wrong")).returncode == 3
            finally:
                dev.terminate()
        assert dev.returncode == 0
    assert urls[0] == urls[1] and run([*CLI, "status"], urls[0]).returncode == 3


def test_dev_leaves_a_folder_with_other_data_alone(local_binaries, public_folder):
    (public_folder / "data").mkdir()
    for name in ("data/orders.csv", "password"):
        (public_folder / name).write_text("mine")
    with pytest.raises(ConveyorError, match="holds other files"), LocalPostgres(public_folder):
        pass
    assert (public_folder / "password").read_text() == "mine"


@pytest.mark.slow
def test_one_claim_of_more_payload_than_a_reply_can_hold(sync_app, spawn, sql):
    sql("""insert into conveyor.jobs (queue_name, name, data)
           select 'q', 'a', to_jsonb(repeat('x', 16 * 1024 * 1024 - 2)) from generate_series(1, 70)""")
    spawn("worker = Worker('q', lambda job: len(job.data), store=Store(), concurrency=70)")
    wait_for(lambda: sync_app.queue().get_job_counts()["completed"] == 70, 120, 0.1)
    assert sql("select distinct result, attempt from conveyor.jobs") == [(2**24 - 2, 1)]
