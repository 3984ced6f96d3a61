"""What each worker of a fleet costs the server while no job starts or ends.

python -m benchmarks.fleet URL upkeep ARGUMENTS_AS_JSON
"""

import asyncio
import json
import os
import sys
import time
from pathlib import Path

import psycopg

from benchmarks.scenarios import fill
from conveyor_pg import Store, Worker, migrate

SLOTS = 100
SECONDS = 20
SETTLE_SECONDS = (
    15  # Connections that only starting needed have closed, and statistics have been sent.
)
COUNTERS = """
select xact_commit, blks_hit + blks_read,
       array(select pid from pg_stat_activity
             where datname = current_database() and application_name = 'conveyor-pg')
from pg_stat_database where datname = current_database()"""


async def take_long(job):
    await asyncio.sleep(3600)


def cpu_seconds(pids):
    """For each backend. It is empty unless the server runs on this machine, under Linux."""
    files = {pid: Path(f"/proc/{pid}/schedstat") for pid in pids}
    return {pid: int(f.read_text().split()[0]) / 1e9 for pid, f in files.items() if f.exists()}


def upkeep(url, workers, is_busy):
    """Each worker has a store of its own, as a process would. A busy one runs 100 long jobs."""
    if is_busy:
        fill(url, workers * SLOTS)
    for _ in range(workers):
        Worker("q", take_long, store=Store(url), concurrency=SLOTS).start()
    samples = []
    with psycopg.connect(url, autocommit=True) as connection:
        for seconds in (SETTLE_SECONDS, SECONDS):
            time.sleep(seconds)
            [(commits, pages, pids)] = connection.execute(COUNTERS)
            samples.append((commits, pages, cpu_seconds(pids)))
    (commits_before, pages_before, cpu_before), (commits, pages, cpu) = samples
    cpu_used = sum(used - cpu_before.get(pid, 0) for pid, used in cpu.items())
    return {
        "commits a second, each": (commits - commits_before) / SECONDS / workers,
        "pages a second, each": (pages - pages_before) / SECONDS / workers,
        "connections, each": len(pids) / workers,
    } | ({"server CPU ms a second, each": 1000 * cpu_used / SECONDS / workers} if cpu else {})


SCENARIOS = {
    f"fleet: {workers} {state} workers": (
        "upkeep",
        {"workers": workers, "is_busy": state == "busy"},
    )
    for state in ("idle", "busy")
    for workers in (10, 100)
}

if __name__ == "__main__":
    url, scenario, arguments = sys.argv[1:]
    migrate(url)
    print(json.dumps(globals()[scenario](url, **json.loads(arguments))), flush=True)
    os._exit(0)
