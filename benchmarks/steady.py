"""A fixed, mixed load with a short retention. Speed, table size and memory should stay flat.

python -m benchmarks.steady URL steady ARGUMENTS_AS_JSON
"""

import json
import os
import resource
import sys
import time
from itertools import count
from time import perf_counter

from benchmarks.scenarios import sql
from conveyor_pg import AsyncSteps, NewJob, Queue, Store, Worker, migrate

SCENARIOS = {
    "steady load, 10 minutes": ("steady", {"seconds": 600}),
    "steady check, 1 minute": ("steady", {"seconds": 60}),
}
TICKS = 20  # It adds this many batches in a second.
SIZES = """select sum(pg_total_relation_size(oid)), pg_total_relation_size('conveyor.jobs')
           from pg_class where relkind = 'r' and relnamespace = 'conveyor'::regnamespace"""


def new_job(n):
    """Of 20 jobs, 13 are plain, four have a tenant, two are ordered, and one takes three steps."""
    data, kind = {"n": n, "text": "x" * 80}, n % 20
    if kind < 13:
        return NewJob("job", data)
    if kind < 17:  # A few tenants have most of the jobs.
        return NewJob("job", data, group=f"tenant-{5000 // (1 + n * 7919 % 4999)}")
    if kind < 19:  # Each order has four jobs and never comes back, so whatever it leaves shows.
        return NewJob("job", data, group=f"order-{n // 40}", ordered=True)
    return NewJob("steps", data)


async def echo(number):
    return number


def steady(url, seconds, rate=5000):
    """The run has ten periods, and finished jobs are kept for one."""
    period, done, numbers, figures = seconds // 10, 0, count(), {}

    async def handle(job):
        nonlocal done
        if job.name == "steps":
            steps = AsyncSteps(job)
            for n in range(3):
                await steps.run(f"step-{n}", echo, n)
        done += 1

    queue, size = Queue("q", store=Store(url)), rate // TICKS
    with Worker("q", handle, store=Store(url), concurrency=100, retention=period):
        began = then = perf_counter()
        done_then = 0
        for tick in range(1, seconds * TICKS + 1):
            queue.add_bulk([new_job(next(numbers)) for _ in range(size)])
            time.sleep(max(0, began + tick / TICKS - perf_counter()))
            if tick % (period * TICKS) == 0:
                now, done_now, (tables, jobs) = perf_counter(), done, sql(url, SIZES)
                sample = {
                    "jobs/s": (done_now - done_then) / (now - then),
                    "jobs behind": tick * size - done_now,
                    "all tables MiB": int(tables) / 2**20,
                    "other than jobs MiB": int(tables - jobs) / 2**20,
                    "peak process MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10,
                }
                then, done_then = now, done_now
                print({unit: round(value) for unit, value in sample.items()}, file=sys.stderr)
                if tick // (period * TICKS) in (3, 6, 8, 10):
                    figures |= {f"at {tick // TICKS} s, {u}": v for u, v in sample.items()}
    return figures


if __name__ == "__main__":
    url, scenario, arguments = sys.argv[1:]
    migrate(url)
    print(json.dumps(globals()[scenario](url, **json.loads(arguments))), flush=True)
    os._exit(0)
