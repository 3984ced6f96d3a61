"""Every feature at a usual size and at ten times it. The time for each item should not grow.

Each case prepares a database for `size` items, and returns the work to time.
"""

import asyncio
import http.client
import json
import logging
import os
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from functools import partial

import sqlalchemy
from sqlalchemy.orm import Session

from benchmarks.scenarios import fill, settle, sql, timed
from conveyor_pg import (
    AsyncQueue,
    AsyncStore,
    Middleware,
    NewJob,
    Queue,
    Store,
    Worker,
    WorkerGroup,
    migrate,
)

DATA = {"n": 1, "text": "x" * 80}
CASES = {}


def case(title, size):
    return lambda function: CASES.setdefault(title, (function, size))[0]


def queue_at(url, name="q", **defaults):
    queue = Queue(name, store=Store(url), **defaults)
    queue.get_pauses()  # connects
    return queue


def work(url, count, handler=lambda job: None, queues=("q",), concurrency=100, middleware=()):
    """Runs workers until they have had `count` jobs."""
    store, seen = Store(url, middleware=middleware), []

    async def handle(job):
        seen.append(None)
        return handler(job)

    def run():
        WorkerGroup(
            *(Worker(name, handle, store=store, concurrency=concurrency) for name in queues)
        ).start()
        while len(seen) < count:
            time.sleep(0.002)

    return run


@case("add, sync", 500)
def add_sync(url, size):
    queue = queue_at(url)
    return lambda: [queue.add("job", DATA) for _ in range(size)]


@case("add, async", 500)
def add_async(url, size):
    async def run():
        async with AsyncStore(url) as store:
            queue = AsyncQueue("q", store=store)
            for _ in range(size):
                await queue.add("job", DATA)

    return lambda: asyncio.run(run())


@case("add and commit, SQLAlchemy session", 500)
def add_in_session(url, size):
    queue, session = (
        queue_at(url),
        Session(sqlalchemy.create_engine(url.replace("://", "+psycopg://"))),
    )
    return lambda: [
        (queue.add("job", DATA, connection=session), session.commit()) for _ in range(size)
    ]


@case("bulk add, SQL", 20_000)
def add_by_sql(url, size):
    return lambda: fill(url, size)


@case("bulk add, command line", 20_000)
def add_file(url, size):
    command = [sys.executable, "-m", "conveyor_pg", "add", "q", "--file", "-", "--url", url]
    lines = (json.dumps({"name": "job", "data": DATA}) + "\n").encode() * size
    return lambda: subprocess.run(command, input=lines, check=True, capture_output=True)


@case("bulk add, each with its own options", 10_000)
def add_varied(url, size):
    queue = queue_at(url)
    return lambda: queue.add_bulk(
        [NewJob(f"job-{n % 7}", DATA, priority=n % 5) for n in range(size)]
    )


@case("bulk add, deduplicated, half duplicates", 5000)
def add_deduplicated(url, size):
    queue = queue_at(url)
    return lambda: queue.add_bulk([NewJob("job", DATA, dedup_key=str(n // 2)) for n in range(size)])


def payload_case(label, length, size):
    @case(f"add and run, {label} payloads", size)
    def add_and_run(url, size):
        queue, data = queue_at(url), [os.urandom(48).hex() for _ in range(length // 100)]
        run = work(url, size)
        return lambda: (queue.add_bulk([NewJob("job", data)] * size), run())


payload_case("100 B", 100, 10_000)
payload_case("10 kB", 10_000, 500)
payload_case("1 MB", 1_000_000, 20)


@case("run, one of 200 queues", 10_000)
def many_queues(url, size):
    fill(url, 50 * size, queue="case when n % 50 = 0 then 'q' else 'q' || n % 199 end")
    return work(url, size)


@case("run, under 1,000 pauses", 10_000)
def many_pauses(url, size):
    fill(url, 2 * size, "case when n % 2 = 0 then 'job' else 'held-' || n % 2000 end")
    sql(
        url,
        "insert into paused_job_names select 'q', 'held-' || n from generate_series(1, 2000, 2) n",
    )
    return work(url, size)


@case("run, every job failing", 2000)
def failures(url, size):
    queue_at(url, backoff="1h").add_bulk([NewJob("job")] * size)
    return work(url, size, lambda job: 1 / 0)


@case("run, with meta and middleware", 10_000)
def wrapped(url, size):
    queue_at(url, meta={"tenant": "acme"}).add_bulk([NewJob("job", DATA)] * size)
    return work(url, size, middleware=[Middleware()])


@case("run, under a limit", 10_000)
def limited(url, size):
    fill(url, size)
    queue_at(url).set_limit("job", concurrency=100, rate="1000000/s")
    return work(url, size)


@case("run, with progress and a log line", 5000)
def annotated(url, size):
    fill(url, size)
    return work(url, size, lambda job: job.update_progress(1) or job.log("a line"))


@case("run, delays falling due together", 100_000)
def delays(url, size):
    fill(url, size, state="delayed")
    return work(url, size, concurrency=1000)


@case("add and run a flow's children", 10_000)
def flow(url, size):
    store, run = Store(url), work(url, size + 1)
    return lambda: (
        store.add_flow(NewJob("root", queue_name="q", children=[NewJob("job")] * size)),
        run(),
    )


@case("fire schedules", 1000)
def schedules(url, size):
    queue = queue_at(url)
    for n in range(size):
        queue.cron("@daily", "job", key=str(n))
    sql(url, "update conveyor.schedules set next_run_at = now()")
    return work(url, size)


@case("retry_jobs", 10_000)
def retry(url, size):
    fill(url, size, state="failed")
    return queue_at(url).retry_jobs


@case("purge", 10_000)
def purge(url, size):
    fill(url, size)
    return queue_at(url).purge


def searchable(url, size, state):
    """Failed jobs have three causes."""
    fill(url, size, state=state, run_at="now() + '1 day'" if state == "delayed" else "now()")
    if state == "failed":
        sql(url, """update conveyor.jobs set errors = conveyor.with_error(
                      null, jsonb_build_object('type', 'Error' || id % 3, 'message', 'no'))""")  # fmt: skip
    settle(url)
    return queue_at(url)


def search_case(title, size, state, method, /, **where):
    def prepare(url, size):
        return partial(getattr(searchable(url, size, state), method), timeout=None, **where)

    case(title, size)(prepare)


search_case("get_jobs, scanning for text", 100_000, "completed", "get_jobs", text="Émile")
search_case("get_jobs, scanning for data", 100_000, "completed", "get_jobs", data={"n": 7})
search_case("count_jobs", 100_000, "completed", "count_jobs", since="1h")
search_case("get_failures", 10_000, "failed", "get_failures")
search_case("retry_jobs, by text", 10_000, "failed", "retry_jobs", text="error")
search_case("cancel_jobs", 10_000, "waiting", "cancel_jobs")
search_case("promote_jobs", 10_000, "delayed", "promote_jobs")
search_case("remove_jobs", 10_000, "completed", "remove_jobs", state="completed")
search_case("clean", 10_000, "completed", "clean", state="completed")


def scale(url, title, factor):
    function, size = CASES[title]
    return {
        f"µs each, of {size * factor:,}": 1000
        * timed(function(url, size * factor))
        / (size * factor)
    }


def reads(url, rows):
    """Nine in ten finished, as after a day's work."""
    fill(url, 20, state="failed")
    fill(url, rows * 9 // 10, "'job-' || n % 10", "completed")
    fill(url, rows // 10, "'job-' || n % 10")
    settle(url)
    queue = queue_at(url)
    queue.pause("job-1")
    calls = {
        "get_status": queue.store.get_status,
        "get_job_counts": queue.get_job_counts,
        "get_jobs": queue.get_jobs,
        "get_jobs, a rare state": lambda: queue.get_jobs("failed"),
        "get_jobs, the newest completed": lambda: queue.get_jobs("completed", "job-3"),
        "get_jobs, the oldest waiting": lambda: queue.get_jobs("waiting", oldest_first=True),
        "explain": lambda: queue.explain(rows + 20),
    }
    times = {f"{name} ms": timed(call, 3) for name, call in calls.items()}
    sql(url, "create index on conveyor.jobs using gin (data jsonb_path_ops)")
    by_data = partial(queue.get_jobs, data={"n": 7})
    return times | {"get_jobs, by data with its index ms": timed(by_data, 3)}


@contextmanager
def dashboard_address(url):
    """Runs `conveyor-pg dashboard`, and yields its address and its token."""
    command = [sys.executable, "-m", "conveyor_pg", "dashboard", "--port", "0", "--url", url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip().removeprefix("http://").split("/?token=")
        finally:
            server.terminate()


@contextmanager
def dashboard_at(url):
    """Runs `conveyor-pg dashboard`, and yields a function from a path to its page."""
    with dashboard_address(url) as (address, token):

        def get(path):
            with closing(http.client.HTTPConnection(address)) as connection:
                connection.request("GET", f"/{path}", headers={"Authorization": f"Bearer {token}"})
                response = connection.getresponse()
                assert response.status == 200, path
                return response.read()

        yield get


def dashboard(url, state):
    """A million jobs in one state, all within the charts' reach, through `conveyor-pg dashboard`."""
    fill(url, 20, state="failed")
    fill(url, 1_000_000, "'job-' || n % 10", state)
    settle(url)
    queue_at(url).pause("job-1")
    pages = ["", "charts", "jobs", f"jobs?state={state}&job_name=job-3", "jobs?state=failed"]
    pages += ["job?id=1000000", "workers", "limits", "schedules", "history"]
    with dashboard_at(url) as get:
        return {f"/{path} ms": timed(partial(get, path), 3) for path in pages}


if __name__ == "__main__":
    url, measurement, arguments = sys.argv[1:]
    logging.basicConfig(filename=os.devnull)  # formatted, but unseen
    migrate(url)
    print(json.dumps(globals()[measurement](url, **json.loads(arguments))), flush=True)
    os._exit(0)
