"""What a task costs beside a plain handler with the same payload. The two take turns in one run.

python -m benchmarks.tasks URL SCENARIO ARGUMENTS_AS_JSON
"""

import json
import os
import statistics
import sys
import time
from time import perf_counter

from benchmarks.scenarios import fill, settle, sql
from conveyor_pg import NewJob, Queue, Store, Worker, migrate

TEXT = "x" * 80
SCENARIOS = {
    **{f"tasks: {how}": ("add", {"how": how}) for how in ("add", "using", "add_bulk", "new")},
    "tasks: drain, async def": ("drain", {}),
    "tasks: drain, def": ("drain", {"is_async": False}),
}


def compare(plain, task, rounds):
    """Each function does some jobs and returns their rate. They swap places in every round."""
    pairs = [(plain(), task()) if n % 2 else (task(), plain())[::-1] for n in range(rounds)]
    return {
        "plain jobs/s": statistics.median(rate for rate, _ in pairs),
        "task jobs/s": statistics.median(rate for _, rate in pairs),
        "extra cost %": 100 * (statistics.median(a / b for a, b in pairs) - 1),
    }


def add(url, how="add", size=None, rounds=40):
    """`how` is "add", "using", "add_bulk" or "new"."""
    queue = Queue("q", store=Store(url))
    numbers = range(size or (300 if how in ("add", "using") else 5000))

    @queue.task
    def job(n: int, text: str) -> None: ...

    def plain_bulk():
        return queue.add_bulk([NewJob("job", {"n": n, "text": TEXT}) for n in numbers])

    plain, task = {
        "add": (
            lambda: [queue.add("job", {"n": n, "text": TEXT}) for n in numbers],
            lambda: [job.add(n, TEXT) for n in numbers],
        ),
        "using": (
            lambda: [queue.add("job", {"n": n, "text": TEXT}, priority=1) for n in numbers],
            lambda: [job.using(priority=1).add(n, TEXT) for n in numbers],
        ),
        "add_bulk": (plain_bulk, lambda: job.add_bulk([(n, TEXT) for n in numbers])),
        "new": (plain_bulk, lambda: queue.add_bulk([job.new(n, TEXT) for n in numbers])),
    }[how]

    def rate(adding):
        began = perf_counter()
        return len(adding()) / (perf_counter() - began)

    return compare(lambda: rate(plain), lambda: rate(task), rounds)


def drain(url, is_async=True, concurrency=10, jobs=20_000, rounds=10):
    queue, done = Queue("q", store=Store(url)), []

    def plain(job):
        done.append(job.data["n"])

    def task(n: int, text: str) -> None:
        done.append(n)

    async def plain_async(job):
        done.append(job.data["n"])

    async def task_async(n: int, text: str) -> None:
        done.append(n)

    def rate(handlers):
        sql(url, "truncate conveyor.jobs cascade")
        fill(url, jobs)
        settle(url)
        done.clear()
        with Worker("q", handlers, store=queue.store, concurrency=concurrency):
            began, first = perf_counter(), len(done)
            while len(done) < 0.95 * jobs:
                time.sleep(0.005)
            return (len(done) - first) / (perf_counter() - began)

    as_task = queue.task(task_async if is_async else task, name="job")
    as_plain = {"job": plain_async if is_async else plain}
    return compare(lambda: rate(as_plain), lambda: rate([as_task]), rounds)


if __name__ == "__main__":
    url, scenario, arguments = sys.argv[1:]
    migrate(url)
    print(json.dumps(globals()[scenario](url, **json.loads(arguments))), flush=True)
    os._exit(0)
