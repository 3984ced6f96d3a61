"""Groups: their speed beside plain jobs, and what blocked groups cost an idle worker.

python -m benchmarks.groups URL SCENARIO ARGUMENTS_AS_JSON
"""

import json
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from time import perf_counter

import psycopg

from benchmarks.scenarios import Counting, sql
from conveyor_pg import NewJob, Queue, Store, migrate

SECONDS = 3
DATA = {"n": 1, "text": "x" * 80}
INSERT = """insert into conveyor.jobs
              (queue_name, name, group_name, ordered, run_at, data, max_attempts, max_stalls)
            select 'q', '{name}', {group}, {ordered}, now() + '{delay}',
                   jsonb_build_object('n', n, 'text', repeat('x', 80)), 10, 3
            from generate_series(1, {count}) n"""


def fill(url, count, group="null", name="job", ordered=False, delay="0"):
    """`group` is a SQL expression of n."""
    sql(url, INSERT.format(count=count, group=group, name=name, ordered=ordered, delay=delay))


def settle(url):
    sql(url, "vacuum analyze")
    sql(url, "checkpoint")


def spread(groups):
    return "null" if groups == 0 else f"'tenant-' || mod(n, {groups})"


def block(url, kind):
    """Makes jobs that cannot start, ahead of any others."""
    queue, each = Queue("q", store=Store(url)), "'blocked-' || n"
    if kind == "full":
        fill(url, 1_000_000, "'full'")
        queue.set_group_limit("full", concurrency=1)
        # Its one slot is taken by a worker that lives on.
        sql(url, """insert into conveyor.worker_leases
                      (id, queue_name, host, pid, concurrency, paused_locally, lease)
                    values ('other', 'q', 'host', 1, 1, false, '1 hour');
                    update conveyor.jobs set state = 'active', worker_id = 'other'
                    where id = 1""")  # fmt: skip
    elif kind == "paused":
        fill(url, 100_000, each)
        sql(url, f"""insert into conveyor.paused_groups (queue_name, group_name)
                     select 'q', {each} from generate_series(1, 100000) n""")  # fmt: skip
    elif kind == "backoff":
        fill(url, 100_000, each, ordered=True, delay="1 hour")
        fill(url, 100_000, each, ordered=True)
    elif kind == "name":
        fill(url, 100_000, each, "held")
        queue.pause("held")


def first_sight(url):
    """The seconds that a worker takes to find out, once, that the groups are blocked."""
    with Counting(url, 100).worker:
        began = perf_counter()
        while sql(url, "select exists (select from conveyor.tickets where name = 'job')")[0]:
            time.sleep(0.02)
        return perf_counter() - began


def drain(url, groups, ordered=False, limit=None, concurrency=100, jobs=200_000):
    if limit:
        Queue("q", store=Store(url)).set_group_limit(**limit)
    fill(url, jobs, spread(groups), ordered=ordered)
    settle(url)
    counting = Counting(url, concurrency)
    with counting.worker:
        return {"jobs/s": counting.rate(SECONDS, jobs * 0.99)}


def quiet(url, blocked=None):
    """What a worker that has nothing it may start asks of the server."""
    figures = {}
    if blocked:
        block(url, blocked)
        figures["first sight s"] = first_sight(url)
    settle(url)
    counters = """select xact_commit, blks_hit + blks_read from pg_stat_database
                  where datname = current_database()"""
    with psycopg.connect(url, autocommit=True) as watcher, Counting(url, 100).worker:
        time.sleep(3)
        before, cpu = watcher.execute(counters).fetchone(), time.process_time()
        time.sleep(10)
        after, cpu = watcher.execute(counters).fetchone(), time.process_time() - cpu
    return figures | {
        "commits/s": (after[0] - before[0]) / 10,
        "pages/s": (after[1] - before[1]) / 10,
        "% of a core": 10 * cpu,
    }


class Marking(Counting):
    """Notes how many jobs had started before each one named "new"."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.marks = {}

    async def handle(self, job):
        if job.name == "new":
            self.marks[job.id] = self.count
        self.count += 1


def newcomer(url, flood):
    """How many of a flood's jobs start between a new tenant's add and its job, with 10 slots."""
    fill(url, 1_000_000, "'flood'" if flood == "grouped" else "null")
    settle(url)
    queue, counting, passed = Queue("q", store=Store(url)), Marking(url, 10), []
    with counting.worker:
        for n in range(50):
            time.sleep(0.03)
            job = queue.add("new", DATA, group=f"new-{n}")
            at_commit = counting.count
            queue.wait_until_finished(job.id, 10)
            passed.append(max(0, counting.marks[job.id] - at_commit))
    return {"jobs ahead, median": statistics.median(passed), "jobs ahead, most": max(passed)}


def _add_for(url, groups, seconds, starts_at):
    queue, count = Queue("q", store=Store(url)), 0
    options = [{"group": f"tenant-{n}"} for n in range(groups)] or [{}]
    queue.add("job", DATA, **options[0])
    time.sleep(max(0, starts_at - time.time()))
    while time.time() < starts_at + seconds:
        queue.add("job", DATA, **options[count % len(options)])
        count += 1
    return count


def add(url, groups, producers=1):
    with ProcessPoolExecutor(producers) as pool:
        starts_at = time.time() + 0.5 + 0.3 * producers
        added = [pool.submit(_add_for, url, groups, SECONDS, starts_at) for _ in range(producers)]
        return {"jobs/s": sum(each.result() for each in added) / SECONDS}


def add_bulk(url, groups, size=5000):
    queue, times = Queue("q", store=Store(url)), []
    for batch in range(20):
        numbers = range(batch * size, (batch + 1) * size)
        began = perf_counter()
        if groups:
            queue.add_bulk([NewJob("job", DATA, group=f"tenant-{n % groups}") for n in numbers])
        else:
            queue.add_bulk([NewJob("job", DATA) for _ in numbers])
        times.append(perf_counter() - began)
    return {"jobs/s": size / statistics.median(times)}


BLOCKED = {
    "full": "a full group of 1,000,000",
    "paused": "100,000 paused groups",
    "backoff": "100,000 ordered groups in backoff",
    "name": "a paused name in 100,000 groups",
}
SPREADS = {
    0: "no groups",
    1: "one group",
    1000: "1,000 groups",
    20_000: "20,000 groups",
    10**9: "a group for each job",
}
SCENARIOS = {
    **{f"groups, drain: {text}": ("drain", {"groups": n}) for n, text in SPREADS.items()},
    "groups, drain: ordered in 1,000": ("drain", {"groups": 1000, "ordered": True}),
    **{
        f"groups, drain: a {key} limit on 1,000": (
            "drain",
            {"groups": 1000, "limit": {key: value}},
        )
        for key, value in (("concurrency", 3), ("rate", "1000/s"))
    },
    **{
        f"groups, quiet: {text}": ("quiet", {"blocked": kind})
        for kind, text in ({None: "no jobs"} | BLOCKED).items()
    },
    **{
        f"groups, newcomer: beside 1,000,000 {flood}": ("newcomer", {"flood": flood})
        for flood in ("grouped", "ungrouped")
    },
    **{
        f"groups, add: {count} at once, {SPREADS[n]}": ("add", {"groups": n, "producers": count})
        for count in (1, 32)
        for n in (0, 1)
    },
    **{f"groups, bulk add: {text}": ("add_bulk", {"groups": n}) for n, text in SPREADS.items()},
}

if __name__ == "__main__":
    url, scenario, arguments = sys.argv[1:]
    migrate(url)
    print(json.dumps(globals()[scenario](url, **json.loads(arguments))), flush=True)
    os._exit(0)
