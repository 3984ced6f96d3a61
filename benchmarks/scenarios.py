"""conveyor-pg against itself: how much of its speed it keeps when conditions turn bad.

python -m benchmarks.scenarios URL SCENARIO ARGUMENTS_AS_JSON
"""

import compileall
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from time import perf_counter

import psycopg

import conveyor_pg
from conveyor_pg import Queue, Store, Worker, migrate

SECONDS = 3


def sql(url, statement, *params):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, params or None)
        return cursor.fetchone() if cursor.description else None


def fill(url, count, name="'job'", state="waiting", run_at="now()", queue="'q'"):
    """`name` and `queue` are SQL expressions of n."""
    finished_at = "now()" if state in ("completed", "failed") else "null"
    sql(url, f"""insert into conveyor.jobs (queue_name, name, state, run_at, finished_at, data)
                 select {queue}, {name}, '{state}', {run_at}, {finished_at},
                        jsonb_build_object('n', n, 'text', repeat('x', 80))
                 from generate_series(1, {count}) n""")  # fmt: skip


def settle(url):
    """As autovacuum and the checkpointer would have, so that they do not run in the measurement."""
    sql(url, "vacuum analyze conveyor.jobs")
    sql(url, "checkpoint")


def timed(call, repeats=1):
    """The median, in milliseconds."""
    times = []
    for _ in range(repeats):
        began = perf_counter()
        call()
        times.append(1000 * (perf_counter() - began))
    return statistics.median(times)


class Counting:
    """A worker whose handler does nothing but count."""

    def __init__(self, url, concurrency, **options):
        self.count = 0
        self.worker = Worker("q", self.handle, store=Store(url), concurrency=concurrency, **options)

    async def handle(self, job):
        self.count += 1

    def rate(self, seconds, up_to=float("inf")):
        began, first = perf_counter(), self.count
        while perf_counter() < began + seconds and self.count < up_to:
            time.sleep(0.01)
        return (self.count - first) / (perf_counter() - began)


def drain(url, ahead=None, names=1, paused=0, jobs=150_000, concurrency=10):
    if ahead == "held":
        fill(url, 1_000_000, "'held'")
        sql(url, "insert into paused_job_names values ('q', 'held')")
    elif ahead:
        fill(url, 1_000_000, state=ahead, run_at="now() + '1 day'")
    fill(url, jobs, f"'job-' || n % {names}")
    sql(
        url,
        f"insert into paused_job_names select 'q', 'job-' || n from generate_series(0, {paused - 1}) n",
    )
    settle(url)
    counting = Counting(url, concurrency)
    with counting.worker:
        return {"jobs/s": counting.rate(SECONDS, jobs * 0.99 * (1 - paused / names))}


def operate(url, waiting):
    """The on-call engineer's calls, with a worker connected but paused."""
    fill(url, waiting + 10, "'job-' || n % 10")
    settle(url)
    with Store(url) as store:
        queue = Queue("q", store=store)
        times = [
            (timed(lambda: queue.pause("job-1")), timed(lambda: queue.resume("job-1")))
            for _ in range(100)
        ]
        queue.pause("job-1")
    command = [sys.executable, "-m", "conveyor_pg", "status", "--url", url]
    return {
        "pause ms": statistics.median(pause for pause, _ in times),
        "resume ms": statistics.median(resume for _, resume in times),
        "status command ms": timed(
            lambda: subprocess.run(command, check=True, capture_output=True), 3
        ),
    }


def old_transaction(url, seconds=60):
    fill(url, 3_000_000)
    settle(url)
    counting = Counting(url, 10)
    with counting.worker, psycopg.connect(url) as old:
        before = counting.rate(5)
        old.execute("select pg_current_xact_id()")
        counting.rate(seconds - 5)
        during = counting.rate(5)
        old.rollback()
        counting.rate(2)
        return {
            "before jobs/s": before,
            "at its end jobs/s": during,
            "% of full speed at its end": 100 * during / before,
            "after jobs/s": counting.rate(5),
        }


def _work_until_killed(url):
    Counting(url, 100).worker.run()


def processes(url, count, jobs=300_000):
    fill(url, jobs)
    settle(url)
    queue = Queue("q", store=Store(url))
    queue.pause()
    context = multiprocessing.get_context("spawn")
    children = [context.Process(target=_work_until_killed, args=[url]) for _ in range(count)]
    for child in children:
        child.start()
    while len(queue.store.get_workers()) < count:
        time.sleep(0.05)
    queue.resume()
    time.sleep(SECONDS)
    queue.pause()
    for child in children:
        child.terminate()
        child.join()
    rate = "select count(*) / date_part('epoch', max(finished_at) - min(started_at)) from conveyor.jobs"
    return {"jobs/s": sql(url, f"{rate} where state = 'completed'")[0]}


def producers(url, notify, worker, pgbench):
    """32 pgbench clients behind a 1 ms WAL flush. With NOTIFY the worker never polls."""
    for setting in ("commit_delay = 1000", "commit_siblings = 0"):
        sql(url, f"alter database {psycopg.conninfo.conninfo_to_dict(url)['dbname']} set {setting}")
    if not notify:
        sql(url, "alter table conveyor.jobs disable trigger wake_on_insert")
    counting = Counting(url, 100, poll_interval=60 if notify else 0.05, lease=600)
    if worker:
        counting.worker.start()
    report = subprocess.run(
        [pgbench, "-n", "-c32", "-j1", f"-T{SECONDS}", "-Mprepared", "-f-", url],
        input="insert into conveyor.jobs (queue_name, name) values ('q', 'job')",
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    figures = {"commits/s": float(report.split("tps = ")[1].split()[0])}
    if notify:
        time.sleep(1)
        figures["jobs left after 1 s"] = (
            sql(url, "select count(*) from conveyor.jobs")[0] - counting.count
        )
    return figures


def idle(url):
    compileall.compile_dir(Path(conveyor_pg.__file__).parent, quiet=1)  # as pip does on install

    def import_time(module):
        return timed(
            lambda: subprocess.run([sys.executable, "-c", f"import {module}"], check=True), 9
        )

    with Counting(url, 10).worker:
        time.sleep(1)
        before = time.process_time()
        time.sleep(10)
        share = (time.process_time() - before) / 10
    return {
        "% of a core": 100 * share,
        "import psycopg ms": import_time("psycopg"),
        "import conveyor_pg ms": import_time("conveyor_pg"),
    }


SCENARIOS = {
    "backlog: none": ("drain", {}),
    "backlog: 1,000,000 held ahead": ("drain", {"ahead": "held"}),
    "backlog: 1,000,000 delayed": ("drain", {"ahead": "delayed"}),
    "backlog: 1,000,000 finished": ("drain", {"ahead": "completed"}),
    "backlog: 1,000 names": ("drain", {"names": 1000}),
    "backlog: 1,000 names, one paused": ("drain", {"names": 1000, "paused": 1}),
    "operate: 10 waiting": ("operate", {"waiting": 0}),
    "operate: 1,000,000 waiting": ("operate", {"waiting": 1_000_000}),
    "processes: one": ("processes", {"count": 1}),
    "processes: four": ("processes", {"count": 4}),
    "producers: no NOTIFY, no worker": ("producers", {"notify": False, "worker": False}),
    "producers: no NOTIFY, a polling worker": ("producers", {"notify": False, "worker": True}),
    "producers: NOTIFY, a worker": ("producers", {"notify": True, "worker": True}),
    "idle": ("idle", {}),
}
LONG_SCENARIOS = {  # once each
    "old transaction, 60 s": ("old_transaction", {}),
}

if __name__ == "__main__":
    url, scenario, arguments = sys.argv[1:]
    migrate(url)
    print(json.dumps(globals()[scenario](url, **json.loads(arguments))), flush=True)
    os._exit(0)
