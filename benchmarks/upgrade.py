"""How long release 0.1's adds and jobs wait while a large table is upgraded behind an open reader.

`python -m benchmarks.upgrade`, in a clone that has the release's commit and the extra `test`.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

import psycopg

from conveyor_pg.embedded import LocalPostgres
from tests.releases.rolling import RELEASE_COMMIT, Fleet, export_release, migrate_with, open_reader
from tests.support import CLI, environment

TARGET = 3.0
# Of every ten jobs: five completed, two waiting, two delayed, and one that needs the backfill.
FILL = """
insert into conveyor.jobs (queue_name, name, data, state, run_at, finished_at, on_child_failure)
select 'backlog', 'name-' || n %% 7, jsonb_build_object('n', n), state,
       now() + case state when 'delayed' then interval '1 day' else '0' end,
       case when state in ('completed', 'failed') then now() end,
       case state when 'failed' then 'fail' end
from generate_series(1, %s) n, lateral (
  select case when n %% 10 < 5 then 'completed' when n %% 10 < 7 then 'waiting'
              when n %% 10 < 9 then 'delayed' else 'failed' end) chosen (state)"""


def measure(release, url, jobs, reader_seconds):
    migrate_with(release, url)
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(FILL, [jobs])
        connection.execute("vacuum analyze conveyor.jobs")
    with Fleet(release, url) as fleet:
        fleet.reset()
        time.sleep(reader_seconds)
        show("before the upgrade", fleet)
        fleet.reset()
        began = time.monotonic()
        with open_reader(url):
            migration = subprocess.Popen([*CLI, "migrate"], env=environment(url))
            time.sleep(reader_seconds)
        if migration.wait():
            raise SystemExit("the migration failed")
        print(f"The upgrade of {jobs:,} jobs took {time.monotonic() - began:.1f} s.")
        fleet.wait_for("tours", 1)
        longest = show("during the upgrade", fleet)
        fleet.check_slots()
        if any(each.report()["late heartbeats"] for each in (fleet.producer, fleet.worker)):
            raise SystemExit("a heartbeat timed out")
        return longest


def show(when, fleet):
    add, job = fleet.producer.report()["longest"]["add"], fleet.worker.report()["longest"]["job"]
    print(f"Longest wait {when}: {add:.2f} s for an add, {job:.2f} s for a job.", flush=True)
    return max(add, job)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument("--reader-seconds", type=float, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, LocalPostgres() as server:
        if not export_release(folder):
            raise SystemExit(f"this needs git, and a clone with the commit {RELEASE_COMMIT}")
        if measure(Path(folder), server.url, options.jobs, options.reader_seconds) > TARGET:
            raise SystemExit(f"that is over the target of {TARGET} s")


if __name__ == "__main__":
    main()
