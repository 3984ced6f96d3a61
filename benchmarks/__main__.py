"""Runs the benchmarks on one local server with durable commits: `make bench`.

Every measurement gets a new database and a new process, and repeats are interleaved.
"""

import json
import os
import platform
import shutil
import subprocess
import sys
import venv
from datetime import UTC, datetime
from pathlib import Path

import click
import psycopg

from benchmarks import batches, groups, queues, report, scenarios, steps, tasks, wide
from conveyor_pg.embedded import LocalPostgres

ROOT = Path(__file__).parent.parent
OURS = "conveyor"
PEERS = {
    "pgqueuer": "pgqueuer[asyncpg]==1.6.0",
    "awa": "awa-pg==0.6.9",
    "oban": "oban==0.7.0",
    "bullmq": "bullmq[postgres]==3.4.4",
    "procrastinate": "procrastinate==3.10.0",
    "dbos": "dbos==3.9.0",
    "celery": "celery[redis]==5.7.0",
}
REQUIREMENTS = PEERS | {"released": f"conveyor-pg @ git+{ROOT.resolve().as_uri()}@d613aa7"}
SERVER_SETTINGS = {"shared_buffers": "1GB", "max_wal_size": "8GB"}

DRAINS = {1: 20_000, 10: 100_000, 100: 150_000, 1000: 150_000}
ORDERED = "groups, ordered race: 1,000 groups"
PROCESSES = "isolation race: handlers in child processes"
RACES = {
    **{
        f"drain, concurrency {c}": ("drain", {"concurrency": c, "jobs": n})
        for c, n in DRAINS.items()
    },
    ORDERED: ("drain", {"concurrency": 100, "jobs": 150_000, "groups": 1000}),
    PROCESSES: ("drain_in_processes", {}),
    steps.RACE: ("take_steps", {}),
    "bulk enqueue": ("add_bulk", {}),
    "single enqueue, async": ("add_async", {}),
    "single enqueue, sync": ("add_sync", {}),
    "latency from enqueue": ("latency", {"event": "add"}),
    "latency from resume": ("latency", {"event": "resume"}),
}
# Each of these modules has SCENARIOS: for each title, the name of one of its functions, and the arguments.
REPEATED = {
    title: (module, *scenario)
    for module in (scenarios, groups, tasks, queues, batches, steps)
    for title, scenario in module.SCENARIOS.items()
}
ONCE = {title: (scenarios, *scenario) for title, scenario in scenarios.LONG_SCENARIOS.items()}
WIDE = {
    **{f"wide: {t}": [("scale", {"title": t, "factor": f}) for f in (1, 10)] for t in wide.CASES},
    **{
        f"wide: reads, {rows:,} rows": [("reads", {"rows": rows})]
        for rows in (1_000_000, 10_000_000)
    },
    **{
        f"wide: dashboard, 1,000,000 {state}": [("dashboard", {"state": state})]
        for state in ("waiting", "completed")
    },
    "overview: 10,000,000 rows": [("speed", {"rows": 10_000_000})],
    **{
        f"overview: {of}": [("size", {"of": of})]
        for of in ("10,000 names", "500 queues", "100,000 groups")
    },
    "overview: the cost of counting": [("cost", {"jobs": 300_000})],
}


def python_for(contestant):
    if contestant == OURS:
        return sys.executable
    folder = ROOT / ".cache" / f"{contestant}-{platform.python_version()}"
    python, stamp = folder / "bin/python", folder / "installed"
    if not stamp.exists() or stamp.read_text() != REQUIREMENTS[contestant]:
        venv.create(folder, with_pip=True, clear=True)
        packages = [REQUIREMENTS[contestant], "uvloop", "psycopg[binary]"]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        stamp.write_text(REQUIREMENTS[contestant])
    return python


class Bench:
    def __init__(self, server):
        self.server = server
        self.admin = psycopg.connect(server.url, autocommit=True)
        self.url = server.url.removesuffix("postgres") + "bench"
        self.results = {}

    def measure(self, *command):
        self.admin.execute("drop database if exists bench with (force)")
        self.admin.execute("create database bench")
        self.admin.execute("checkpoint")
        done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True)
        return json.loads(done.stdout.splitlines()[-1])

    def race(self, contestant, workload, arguments):
        module = [python_for(contestant), "-m", "benchmarks.workloads"]
        return self.measure(*module, contestant, self.url, workload, json.dumps(arguments))

    def best(self, contestant, workload, arguments, settings):
        options = [arguments | {"setting": setting} for setting in settings]
        if len(options) > 1:
            options.sort(key=lambda option: report.merit(self.race(contestant, workload, option)))
        return options[-1]

    def entrants(self, contestants, workload, arguments):
        """(label, contestant, arguments) for each, at the best of its settings."""
        if workload == "take_steps":
            for label, (contestant, settings) in steps.ENTRANTS.items():
                if contestant in contestants:
                    yield label, contestant, self.best(contestant, workload, arguments, settings)
            return
        for contestant in contestants:
            if workload not in ("drain", "drain_in_processes", "latency"):
                yield contestant, contestant, arguments
                continue
            if workload == "drain_in_processes":
                settings = self.race(contestant, "process_settings", {})
            else:
                cap = {"concurrency": arguments.get("concurrency", 10)}
                settings = self.race(contestant, "settings", cap)
            if settings:
                yield contestant, contestant, self.best(contestant, workload, arguments, settings)
            if contestant in (OURS, "released") and workload == "drain":
                in_threads = arguments | {"setting": {"threads": True}}
                yield f"{contestant}, def handlers", contestant, in_threads

    def record(self, title, label, figures, setting=None):
        click.echo(f"{title} | {label} | {figures} {setting or ''}", err=True)
        for unit, value in (figures or {}).items():
            entry = self.results.setdefault(title, {}).setdefault(unit, {})
            entry.setdefault(label, {"setting": setting, "runs": []})["runs"].append(
                round(value, 3)
            )

    def run_race(self, title, contestants, repeats):
        workload, arguments = RACES[title]
        if title == ORDERED:
            contestants = [each for each in contestants if each in (OURS, "dbos", "procrastinate")]
        elif title == PROCESSES:
            contestants = [each for each in contestants if each in (OURS, "celery")]
        elif title != steps.RACE:
            contestants = [each for each in contestants if each not in ("dbos", "celery")]
        entrants = list(self.entrants(contestants, workload, arguments))
        for _ in range(repeats):
            for label, contestant, tuned in entrants:
                self.record(
                    title, label, self.race(contestant, workload, tuned), tuned.get("setting")
                )

    def run_scenario(self, title):
        module, scenario, arguments = (REPEATED | ONCE)[title]
        if scenario == "producers":
            arguments = arguments | {"pgbench": str(self.server.binaries / "pgbench")}
        command = [sys.executable, "-m", module.__name__, self.url, scenario, json.dumps(arguments)]
        self.record(title, OURS, self.measure(*command))

    def run_wide(self, title):
        for measurement, arguments in WIDE[title]:
            command = [
                sys.executable,
                "-m",
                f"benchmarks.{title.partition(':')[0]}",
                self.url,
                measurement,
                json.dumps(arguments),
            ]
            self.record(title, OURS, self.measure(*command))


@click.command()
@click.argument("only", nargs=-1)
@click.option("--peers", default=",".join(PEERS), show_default=True)
@click.option("--repeats", default=3, show_default=True)
@click.option(
    "--save", type=click.Path(path_type=Path), help="A folder for the results and the chart."
)
def main(only, peers, repeats, save):
    """Run every benchmark, or those whose title contains one of the words in ONLY."""

    def chosen(titles):
        return [title for title in titles if not only or any(word in title for word in only)]

    contestants = [OURS, *filter(None, peers.split(","))]
    if "oban" in contestants and sys.version_info < (3, 12):
        click.echo("Leaving Oban out: it needs Python 3.12.", err=True)
        contestants.remove("oban")
    if "celery" in contestants and not shutil.which("redis-server"):
        click.echo("Leaving Celery out: it needs redis-server on the PATH.", err=True)
        contestants.remove("celery")
    with LocalPostgres(settings=SERVER_SETTINGS) as server:
        bench = Bench(server)
        for title in chosen(RACES):
            bench.run_race(title, contestants, repeats)
        for title in chosen(REPEATED) * repeats + chosen(ONCE):
            bench.run_scenario(title)
        for title in chosen(WIDE):
            bench.run_wide(title)
        version = bench.admin.info.parameter_status("server_version")
        setup = (
            f"{datetime.now(UTC):%Y-%m-%d}, PostgreSQL {version}, "
            f"Python {platform.python_version()}, {os.cpu_count()} cores"
        )
    click.echo(f"{setup}\n\n{report.table(bench.results, OURS)}")
    if save:
        path = save / "results.json"  # a part of the benchmarks replaces just its own results
        results = (json.loads(path.read_text())["results"] if path.exists() else {}) | bench.results
        path.write_text(json.dumps({"setup": setup, "results": results}) + "\n")
        (save / "throughput.svg").write_text(report.chart(results, OURS))


if __name__ == "__main__":
    main()
