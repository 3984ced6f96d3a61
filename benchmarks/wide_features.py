"""The features of release 0.2, as in `wide`: at two sizes, and through each interface.

The inputs are untidy: payloads are nested and not ASCII, and a few groups have most of the jobs.
"""

import asyncio
import http.client
import json
import logging
import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from urllib.parse import urlencode
from uuid import UUID

import psycopg

from benchmarks.scenarios import settle, sql, timed
from benchmarks.wide import dashboard_address, queue_at, work
from conveyor_pg import (
    AsyncQueue,
    AsyncSteps,
    AsyncStore,
    AsyncWorker,
    Batch,
    NewJob,
    Steps,
    Store,
    Worker,
    migrate,
)

CASES = {}
WORDS = ["Zoë", "Łódź", "東京", "مرحبا", "naïve 'café'", "🚚", 'a "b"\\c', "plain"]
ANSWER = {"ok": True, "by": "Zoë", "notes": WORDS}
RUNNING = ExitStack()  # The programs that a case has started end after the measurement.
chance = random.Random(0)


def case(title, size, function=None, /, **options):
    """A case prepares a database for `size` items, and returns the work to time."""
    if function is None:
        return partial(case, title, size, **options)
    CASES[title] = (partial(function, **options), size)
    return function


def payload(n):
    lines = [{"sku": chance.choice(WORDS), "price": chance.random()} for _ in range(n % 6)]
    return {
        "n": n,
        "customer": {"name": chance.choice(WORDS), "tags": WORDS[: n % 4]},
        "lines": lines,
    }


def tenant(size):
    """There is a tenant for every ten jobs, and the share of the nth is about 1/n."""
    number = int((size / 10 + 1) ** chance.random())
    return f"{WORDS[number % 4]}-{number}"


def rows(size, grouped=False, **options):
    return [
        {"name": "job", "data": payload(n), **options}
        | ({"group": tenant(size)} if grouped else {})
        for n in range(size)
    ]


def add(url, size, queue_name="q", **options):
    return queue_at(url, queue_name).add_bulk([NewJob(**row) for row in rows(size, **options)])


def until_none(url, condition="state <> 'completed'"):
    with psycopg.connect(url, autocommit=True) as connection:
        left = f"select exists (select from conveyor.jobs where {condition})"
        while connection.execute(left).fetchone()[0]:
            time.sleep(0.02)


def drained_by(url, worker, *condition):
    def run():
        RUNNING.enter_context(worker)
        until_none(url, *condition)

    return run


def command(url, *words, text=None):
    words = [sys.executable, "-m", "conveyor_pg", *map(str, words), "--url", url]
    return partial(
        subprocess.run, words, input=text, check=True, stdout=subprocess.DEVNULL, text=True
    )


def dashboard(url):
    """Starts the dashboard, and returns a function that gets a path, or posts a body to it."""
    address, token = RUNNING.enter_context(dashboard_address(url))
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def request(path, body=None):
        with closing(http.client.HTTPConnection(address)) as connection:
            method, text = ("POST", json.dumps(body)) if body else ("GET", None)
            connection.request(method, f"/{path}", text, headers)
            response = connection.getresponse()
            assert response.status == 200, response.read()
            return response.read()

    request("api/names")
    return request


def one_by_one(url, via, items, call, statement=None, post=None):
    """Does something for each item. Each interface has a function from the item to its request."""
    if via == "sync":
        queue = queue_at(url)
        return lambda: [call(queue, item) for item in items]
    if via == "SQL":
        connection = psycopg.connect(url, autocommit=True)
        return lambda: [connection.execute(*statement(item)) for item in items]
    if via == "dashboard":
        request = dashboard(url)
        return lambda: [request(*post(item)) for item in items]

    async def run():
        async with AsyncStore(url) as store:
            queue = AsyncQueue("q", store=store)
            for item in items:
                await call(queue, item)

    return lambda: asyncio.run(run())


# Groups, order and expiry


def add_each(url, size, via, **options):
    def post(row):
        body = {"queue_name": "q", "job_name": "job", "group": row["group"]}
        return "api/add", body | {"data_json": json.dumps(row["data"])}

    return one_by_one(
        url, via, rows(size, **options), lambda queue, row: queue.add(**row), post=post
    )


def add_together(url, size, via, **options):
    jobs = rows(size, **options)
    if via == "command line":
        text = "".join(json.dumps(row) + "\n" for row in jobs)
        return command(url, "add", "q", "--file", "-", text=text)
    insert = """insert into conveyor.jobs (queue_name, name, data, group_name, ordered, expires_at)
                select 'q', name, data, "group", coalesce(ordered, false), now() + expires
                from jsonb_to_recordset(%s::jsonb)
                  as r (name text, data jsonb, "group" text, ordered boolean, expires interval)"""
    return one_by_one(
        url,
        via,
        [jobs],
        lambda queue, jobs: queue.add_bulk([NewJob(**row) for row in jobs]),
        lambda jobs: (insert, [json.dumps(jobs)]),
    )


def run_all(url, size, limit=None, **options):
    add(url, size, **options)
    if limit:
        queue_at(url).set_group_limit(**limit)
    return work(url, size)


for kind, options in {
    "groups": {"grouped": True},
    "order": {"grouped": True, "ordered": True},
    "expiry": {"expires": "1h"},
}.items():
    for via in ("sync", "async", *(["dashboard"] if kind == "groups" else [])):
        case(f"{kind}, add, {via}", 100, add_each, via=via, **options)
    for via in ("sync", "async", "command line", "SQL"):
        case(f"{kind}, bulk add, {via}", 3000, add_together, via=via, **options)
    case(f"{kind}, run", 2000, run_all, **options)
case("group limits, run", 2000, run_all, grouped=True, limit={"concurrency": 3, "rate": "9999/s"})


@case("expiry, cancel the expired", 3000)
def expire(url, size):
    add(url, size, expires="1h")
    sql(url, "update conveyor.jobs set expires_at = now()")
    return drained_by(url, Worker("q", nothing, store=Store(url)), "state <> 'cancelled'")


def tenants(url, size):
    names = [f"{WORDS[n % 4]}-{n}" for n in range(size)]
    queue_at(url).add_bulk([NewJob("job", payload(3), group=name) for name in names * 3])
    return names


def pause_groups(url, size, via):
    insert = "insert into conveyor.paused_groups (queue_name, group_name) values ('q', %s)"
    return one_by_one(
        url,
        via,
        tenants(url, size),
        lambda queue, name: queue.pause(group=name),
        lambda name: (insert, [name]),
        lambda name: ("api/pause", {"queue_name": "q", "group": name}),
    )


def limit_groups(url, size, via):
    insert = """insert into conveyor.group_limits (queue_name, group_name, concurrency)
                values ('q', %s, 3)"""
    return one_by_one(
        url,
        via,
        tenants(url, size),
        lambda queue, name: queue.set_group_limit(name, concurrency=3),
        lambda name: (insert, [name]),
    )


for via in ("sync", "async", "SQL", "dashboard"):
    case(f"groups, pause each, {via}", 100, pause_groups, via=via)
    if via != "dashboard":
        case(f"group limits, set each, {via}", 100, limit_groups, via=via)


def beside_groups(url, size, start):
    """One call, beside `size` grouped jobs."""
    add(url, size, grouped=True)
    queue_at(url).set_group_limit(concurrency=3)
    settle(url)
    return start(url)


BUSIEST = f"{WORDS[1]}-1"
for title, start in {
    "groups, list, sync": lambda url: queue_at(url).get_groups,
    "groups, list, command line": lambda url: command(url, "groups", "q"),
    "groups, overview, dashboard": lambda url: partial(dashboard(url), ""),
    "groups, one's jobs, dashboard": lambda url: partial(
        dashboard(url), f"jobs?{urlencode({'queue_name': 'q', 'group': BUSIEST})}"
    ),
    "groups, pause one, command line": lambda url: command(url, "pause", "q", "--group", BUSIEST),
    "group limits, change the default, command line": lambda url: command(
        url, "limit", "q", "--each-group", "--concurrency", 5
    ),
}.items():
    case(f"{title}, for each job there", 5000, beside_groups, start=start)


# Tasks, processes, several queues and batches


@dataclass
class Line:
    sku: str
    price: Decimal


def invoice(order: UUID, at: datetime, lines: list[Line], tags: set[str], note: str | None = None):
    return len(lines)


def arguments(n):
    lines = [Line(chance.choice(WORDS), Decimal(n) / 100) for _ in range(n % 6)]
    return UUID(int=n), datetime.fromtimestamp(n, UTC), lines, set(WORDS[: n % 4])


def add_tasks(url, size, via, in_bulk):
    made, calls = {}, [arguments(n) for n in range(size)]

    def call(queue, item):
        task = made.get("task") or made.setdefault("task", queue.task(invoice))
        return task.add_bulk(item) if in_bulk else task.add(*item)

    return one_by_one(url, via, [calls] if in_bulk else calls, call)


for via in ("sync", "async"):
    case(f"tasks, typed, add, {via}", 100, add_tasks, via=via, in_bulk=False)
    case(f"tasks, typed, bulk add, {via}", 2000, add_tasks, via=via, in_bulk=True)


@case("tasks, typed, run", 2000)
def run_tasks(url, size):
    task = queue_at(url).task(invoice)
    task.add_bulk([arguments(n) for n in range(size)])
    return drained_by(url, Worker("q", [task], store=Store(url), concurrency=100))


def nothing(job):
    return None


def echo(job):
    return job.data


def echo_all(jobs):
    return [job.data for job in jobs]


async def echo_all_async(jobs):
    return echo_all(jobs)


def run_with(url, size, via, handler, queues=1, grouped=False, **options):
    """Several queues have uneven weights, and uneven shares of the jobs."""
    weights = {f"q{n}": 1 + n % 3 for n in range(queues)}
    shares = chance.choices(list(weights), [1 / (n + 1) for n in range(queues)], k=size)
    for name in weights:
        add(url, shares.count(name), name, grouped=grouped)
    names = weights if queues > 1 else "q0"
    if via == "sync":
        return drained_by(url, Worker(names, handler, store=Store(url), **options))

    async def run():
        await AsyncWorker(names, handler, store=AsyncStore(url), **options).start()
        await asyncio.to_thread(until_none, url)

    return lambda: asyncio.new_event_loop().run_until_complete(run())


IN_PROCESSES = {"handler": echo, "isolation": "process", "concurrency": 4}
for via, function in (("sync", echo_all), ("async", echo_all_async)):
    batches = {"handler": {"job": Batch(function, size=64)}, "concurrency": 4}
    case(f"processes, run, {via}", 1000, run_with, via=via, **IN_PROCESSES)
    case(
        f"queues, run 20, {via}", 2000, run_with, via=via, handler=echo, queues=20, concurrency=100
    )
    case(f"batches, run, {via}", 3000, run_with, via=via, **batches)
    case(f"batches, run in groups, {via}", 2000, run_with, via=via, grouped=True, **batches)


def worker_for_the_command():
    """It has several queues and child processes, and reads CONVEYOR_DATABASE_URL."""
    return Worker({"q": 3, "other": 1}, store=Store(), **IN_PROCESSES)


@case("processes and queues, run, command line", 1000)
def run_command(url, size):
    add(url, size // 2)
    add(url, size // 2, "other", grouped=True)
    os.environ["CONVEYOR_DATABASE_URL"] = url
    words = ["worker", "benchmarks.wide_features:worker_for_the_command", "--until-empty"]
    words = [sys.executable, "-m", "conveyor_pg", *words, "--log-level", "error"]
    return partial(subprocess.run, words, check=True, stdout=subprocess.DEVNULL)


# Steps, signals and editing


def take_steps(job):
    steps = Steps(job)
    for n in range(job.data):
        steps.run(f"étape-{n}", payload, n)


async def take_steps_async(job):
    steps = AsyncSteps(job)

    async def step(n):
        return payload(n)

    for n in range(job.data):
        await steps.run(f"étape-{n}", step, n)


def run_steps(url, size, handler, each=None):
    each = each or size
    queue_at(url).add_bulk([NewJob("job", each)] * (size // each))
    return drained_by(url, Worker("q", handler, store=Store(url), concurrency=100))


for via, handler in (("sync", take_steps), ("async", take_steps_async)):
    case(f"steps, five in each job, {via}", 2000, run_steps, handler=handler, each=5)
    case(f"steps, all in one job, {via}", 200, run_steps, handler=handler)


async def await_approval(job):
    return await AsyncSteps(job).wait_for("approval")


def waiting_for_signals(url, size):
    ids = [job.id for job in add(url, size, grouped=True)]
    with Worker("q", await_approval, store=Store(url), concurrency=100):
        until_none(url, "state <> 'delayed'")
    return ids


def signal_each(url, size, via):
    text = json.dumps(ANSWER)
    return one_by_one(
        url,
        via,
        waiting_for_signals(url, size),
        lambda queue, id: queue.signal(id, "approval", ANSWER),
        lambda id: ("select conveyor.signal(%s, 'approval', %s)", [id, text]),
        lambda id: ("api/signal", {"id": str(id), "name": "approval", "data_json": text}),
    )


@case("signals, wake and run all, SQL", 1000)
def signal_all(url, size):
    waiting_for_signals(url, size)
    run = drained_by(url, Worker("q", await_approval, store=Store(url), concurrency=100))
    return lambda: (
        sql(url, "select conveyor.signal(id, 'approval', '1') from conveyor.jobs"),
        run(),
    )


def edit_each(url, size, via):
    text = json.dumps(ANSWER)
    return one_by_one(
        url,
        via,
        [job.id for job in add(url, size, grouped=True, ordered=True)],
        lambda queue, id: queue.update_job(id, data=ANSWER, priority=3),
        post=lambda id: ("api/edit", {"id": str(id), "data_json": text, "priority": 3}),
    )


for via in ("sync", "async", "SQL", "dashboard"):
    case(f"signals, send each, {via}", 100, signal_each, via=via)
    if via != "SQL":
        case(f"editing, each job, {via}", 100, edit_each, via=via)


@case("signals, send one, command line, for each job there", 1000)
def signal_one(url, size):
    return command(
        url, "signal", waiting_for_signals(url, size)[-1], "approval", json.dumps(ANSWER)
    )


@case("editing, one job, command line, for each job there", 3000)
def edit_one(url, size):
    last = add(url, size, grouped=True)[-1]
    return command(url, "jobs", "update", last.id, "--data", json.dumps(ANSWER))


# Finding and mending. `wide` has the same calls in Python.


def among_failed(url, size, request):
    """One call that has to read or change every job."""
    add(url, size, grouped=True)
    fail = """update conveyor.jobs set state = 'failed', started_at = now(), finished_at = now(),
              errors = jsonb_build_array(jsonb_build_object(
                'attempt', 1, 'at', now(), 'type', 'Error' || mod(id, 7), 'message', data::text))"""
    sql(url, fail)
    settle(url)
    return partial(dashboard(url), *request) if type(request) is tuple else command(url, *request)


for title, (words, request) in {
    "count by text": (["jobs", "count", "--text", "ŁÓDŹ"], ("api/count?text=%C5%81%C3%93D%C5%B9",)),
    "failures": (["failures"], ("api/failures",)),
    "retry all": (
        ["jobs", "retry", "--queue", "q", "--yes"],
        ("api/retry-jobs", {"queue_name": "q"}),
    ),
    "export": (["jobs", "export", "--format", "csv"], ("api/export?format=csv",)),
    "run times": (["run-times"], ("api/run-times",)),
}.items():
    case(f"finding, {title}, command line", 5000, among_failed, request=words)
    case(f"finding, {title}, dashboard", 5000, among_failed, request=request)


def scale(url, title, factor):
    function, size = CASES[title]
    size = int(size * factor)
    with RUNNING:
        return {f"µs each, of {size:,}": 1000 * timed(function(url, size)) / size}


if __name__ == "__main__":
    from benchmarks import wide_features  # Child processes import the handlers by this name.

    url, _, options = sys.argv[1:]
    logging.basicConfig(level=logging.ERROR)
    migrate(url)
    print(json.dumps(wide_features.scale(url, **json.loads(options))), flush=True)
    os._exit(0)
