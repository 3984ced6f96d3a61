"""The overview and its charts over HTTP: their time with very many jobs, their size with very many names,
and what the statistics cost a drain. Run as `python -m benchmarks.overview URL MEASUREMENT ARGUMENTS`.
"""

import json
import sys
from functools import partial

from benchmarks.scenarios import fill, settle, sql, timed
from benchmarks.wide import dashboard_at
from conveyor_pg import Queue, Store, Worker, migrate
from conveyor_pg._ops.statistics import count_finished_jobs

POLLS = ["", "?queue_name=q", "charts", "charts?last=24h", "charts?last=30d"]


def add(url, count, name="'job-' || n % 10", group="null", queue="'q'", over=None):
    """Waiting jobs or, with `over`, jobs that completed evenly through that last stretch of time."""
    state, ended = "waiting", "null::timestamptz"
    if over:
        state, ended = "completed", f"now() - interval '{over}' * (1 - n::float8 / {count})"
    sql(url, f"""set session_replication_role = replica;
        insert into conveyor.jobs (queue_name, name, group_name, state, created_at, run_at, started_at,
                                   finished_at, max_attempts, max_stalls, data)
        select {queue}, {name}, {group}, '{state}', due, due, started, ended, 10, 3,
               jsonb_build_object('n', n, 'text', repeat('x', 80))
        from generate_series(1, {count}) n, lateral (select {ended}) e (ended),
             lateral (select ended - n % 997 * interval '1 ms') s (started),
             lateral (select coalesce(started, now()) - n % 101 * interval '1 s') d (due)""")  # fmt: skip


def count(store, margin=15):
    while store._database.run(count_finished_jobs("q", margin)):
        pass


def speed(url, rows):
    """A tenth of the jobs wait, and one name is paused. The backlog is plain, and then in 100,000 groups."""
    store, figures = Store(url), {}
    add(url, rows * 9 // 10, over="24 h")
    settle(url)
    with dashboard_at(url) as get:

        def measure(when):
            for path in POLLS:
                figures[f"{when}: /{path} ms"] = timed(partial(get, path), 5)

        measure("not yet counted")
        figures["counting them all, s"] = timed(partial(count, store)) / 1000
        figures["/run-times ms"] = timed(partial(get, "run-times"), 3)
        Queue("q", store=store).pause("job-1")
        for kind, group in [("plain", "null"), ("grouped", "'group-' || n % 100000")]:
            sql(url, "delete from conveyor.jobs where state = 'waiting'")
            settle(url)
            add(url, rows // 10, group=group)
            measure(f"{kind}, fresh")
            settle(url)
            measure(f"{kind}, vacuumed")
    return figures


def size(url, of):
    """The largest poll, with every one of those names, queues or groups paused."""
    columns, table = "queue_name, name", "paused_job_names (queue_name, job_name, reason)"
    if of == "100,000 groups":
        add(url, 100_000, group="'customer-' || n")
        columns, table = "queue_name, group_name", "paused_groups (queue_name, group_name, reason)"
    else:
        many = {"name": "'send-a-reminder-' || n"}
        if of == "500 queues":
            many["queue"] = "case n % 500 when 0 then 'q' else 'queue-of-tenant-' || n % 500 end"
        add(url, 10_000, **many)
        add(url, 10_000, **many, over="10 min")
    sql(url, f"""set session_replication_role = replica; insert into conveyor.{table}
                 select {columns}, 'The vendor is down'
                 from conveyor.jobs where state = 'waiting'""")  # fmt: skip
    settle(url)
    pages = [*POLLS, "run-times", "jobs", "workers", "limits", "schedules", "history"]
    with dashboard_at(url) as get:
        figures = {f"/{path} kB": len(get(path)) / 1000 for path in pages}
        return figures | {f"/{path} ms": timed(partial(get, path), 3) for path in ("", "charts")}


def cost(url, jobs):
    """The time to count a drain's jobs, beside the time of the drain."""

    async def handle(job):
        pass

    store = Store(url)
    fill(url, jobs, "'job-' || n % 10")
    settle(url)
    # With its mark in the future the worker counts nothing, so all of the counting is timed below.
    sql(url, "insert into conveyor.statistics_marks values ('q', 'infinity')")
    [began] = sql(url, "select now()")
    drain = timed(partial(Worker("q", handle, store=store, concurrency=100).run, until_empty=True))
    sql(url, "update conveyor.statistics_marks set counted_until = %s", began)
    counting = timed(partial(count, store, margin=-15))
    assert sum(row.completed for row in store.get_run_times()) == jobs
    return {"drain, µs a job": 1000 * drain / jobs, "counting, µs a job": 1000 * counting / jobs}


if __name__ == "__main__":
    url, measurement, arguments = sys.argv[1:]
    migrate(url)
    print(json.dumps(globals()[measurement](url, **json.loads(arguments))), flush=True)
