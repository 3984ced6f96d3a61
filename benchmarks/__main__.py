"""Runs the benchmarks on one local server with durable commits: `make bench`.

Every measurement gets a new database and a new process, and repeats are interleaved.
"""

import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import click
import psycopg

from benchmarks import (
    batches,
    fleet,
    groups,
    queues,
    report,
    scenarios,
    shards,
    steady,
    steps,
    tasks,
    tuning,
    wide,
    wide_features,
)
from benchmarks.environments import (
    CACHE,
    OURS,
    PEERS,
    REQUIREMENTS,
    ROOT,
    missing_for,
    python_for,
    variables_for,
)
from benchmarks.races import HEADLINE, NOT_DURABLE, NOT_PYTHON, RACES
from conveyor_pg.embedded import LocalPostgres

SERVER_SETTINGS = {"shared_buffers": "1GB", "max_wal_size": "8GB", "max_connections": 500}

RACE_TIMEOUT = 60
SECONDS_TO_TUNE = 0.8
CONTENDER = 0.7  # A peer with less than this share of the best one's merit is run only once.
WORTH_TUNING = 0.4  # With `--tune contenders`, a peer with less than this share is not tuned.

# Each of these modules has SCENARIOS: for each title, the name of one of its functions, and the arguments.
REPEATED = {
    title: (module, *scenario)
    for module in (scenarios, groups, tasks, queues, batches, steps, shards)
    for title, scenario in module.SCENARIOS.items()
}
ONCE = {title: (scenarios, *scenario) for title, scenario in scenarios.LONG_SCENARIOS.items()}
ONCE |= {title: (steady, *scenario) for title, scenario in steady.SCENARIOS.items()}
ONCE |= {title: (fleet, *scenario) for title, scenario in fleet.SCENARIOS.items()}
WIDE = {
    **{
        f"{name}: {title}": [("scale", {"title": title, "factor": f}) for f in (1, 10)]
        for name, module in (("wide", wide), ("wide_features", wide_features))
        for title in module.CASES
    },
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


def output_of(command, variables=None, timeout=None):
    """The last line that a command prints, as JSON, or None if it fails. Its children end with it."""
    with tempfile.TemporaryFile() as output, tempfile.TemporaryDirectory() as scratch:
        variables = (variables or os.environ) | {"TMPDIR": scratch}
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            process_group=0,
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return None if process.wait() else json.loads(output.read().splitlines()[-1])


class Bench:
    def __init__(self, server, folder, tune):
        self.server, self.folder, self.tune = server, folder, tune
        self.admin = psycopg.connect(server.url, autocommit=True)
        self.url = server.url.removesuffix("postgres") + "bench"
        self.results = {}
        self.setup = (
            f"{datetime.now(UTC):%Y-%m-%d}, "
            f"PostgreSQL {self.admin.info.parameter_status('server_version')}, "
            f"Python {platform.python_version()}, {os.cpu_count()} cores"
        )

    def measure(self, command, variables=None, timeout=None):
        self.admin.execute("drop database if exists bench with (force)")
        self.admin.execute("create database bench")
        self.admin.execute("checkpoint")
        return output_of(command, variables, timeout)

    def _command(self, contestant, race, **more):
        module = [python_for(contestant), "-m", "benchmarks.workloads"]
        return [*module, contestant, self.url, race.workload, json.dumps(race.arguments | more)]

    def race(self, contestant, race, setting, seconds=None):
        variables = variables_for(contestant)
        if seconds:
            variables["BENCHMARK_SECONDS"] = str(seconds)
        command = self._command(contestant, race, setting=setting)
        return self.measure(command, variables, RACE_TIMEOUT)

    def best(self, title, label, contestant, search):
        """A list of the entrant's best setting, which is empty if it cannot take part.

        Without `search`, one that is not remembered is a first guess.
        """
        race, key = RACES[title], f"{title} | {label} | {REQUIREMENTS.get(contestant, [''])[0]}"
        if race.workload in ("add_bulk", "add_async", "add_sync"):
            return [{}]
        if self.tune != "again" and (known := tuning.recall(key)) is not None:
            return known
        settings = steps.ENTRANTS[label][1] if race.workload == "take_steps" else None
        settings = settings or output_of(self._command(contestant, race), variables_for(contestant))
        if settings is None:
            self.record(title, label, None)
            return []
        if len(settings) > 1:
            if not search:
                return settings[:1]
            merits = []
            for setting in settings:
                merits.append(report.merit(self.race(contestant, race, setting, SECONDS_TO_TUNE)))
                click.echo(f"tuning {title} | {label} | {setting} {merits[-1]:.4g}", err=True)
            settings = [settings[merits.index(max(merits))]]
            if not all(merits):  # The setting that failed may be the best, so it gets another try.
                return settings
        tuning.remember(key, settings)
        return settings

    def entrants(self, title, contestants):
        """(label, contestant, setting) for each, at the best of its settings."""
        race = RACES[title]
        field = {c: c for c in contestants if c in (OURS, "released", *race.peers)}
        if race.workload == "take_steps":
            field = {label: e[0] for label, e in steps.ENTRANTS.items() if e[0] in contestants}
        elif race.workload == "drain_in_processes" or "groups" in race.arguments:
            field.pop("released", None)
        for label, contestant in field.items():
            for setting in self.best(title, label, contestant, self.tune in ("missing", "again")):
                yield label, contestant, setting
            if (
                contestant not in PEERS
                and race.workload == "drain"
                and "distant" not in race.arguments
            ):
                yield f"{contestant}, def handlers", contestant, {"threads": True}

    def record(self, title, label, figures, setting=None):
        """Saves at once, so that a run which is cut short loses nothing."""
        click.echo(f"{title} | {label} | {figures or 'FAILED'} {setting or ''}", err=True)
        for unit, value in (figures or {report.FAILED: 1}).items():
            entry = self.results.setdefault(title, {}).setdefault(unit, {})
            entry.setdefault(label, {"setting": setting, "runs": []})["runs"].append(
                round(value, 3)
            )
        results = saved(self.folder) | self.results  # A part replaces just its own results.
        self.folder.mkdir(parents=True, exist_ok=True)
        text = json.dumps({"setup": self.setup, "results": results})
        (self.folder / "results.json").write_text(text + "\n")

    def run_race(self, title, contestants, repeats):
        race, entrants = RACES[title], list(self.entrants(title, contestants))
        if not repeats:
            return
        first = {
            label: self.race(contestant, race, setting) for label, contestant, setting in entrants
        }
        durable = [
            label for label, c, _ in entrants if c in PEERS and c not in (NOT_DURABLE, NOT_PYTHON)
        ]

        def is_near(label, share):
            best = max((report.merit(first[each]) for each in durable), default=0)
            return label == NOT_PYTHON or report.merit(first[label]) > share * best

        for index, (label, contestant, guess) in enumerate(entrants):
            if self.tune == "contenders" and contestant in PEERS and is_near(label, WORTH_TUNING):
                for setting in self.best(title, label, contestant, search=True):
                    if setting != guess:
                        entrants[index] = (label, contestant, setting)
                        first[label] = self.race(contestant, race, setting)
            self.record(title, label, first[label], entrants[index][2])
        for label, contestant, setting in entrants * (repeats - 1):
            if label in (OURS, "released") or (contestant in PEERS and is_near(label, CONTENDER)):
                self.record(title, label, self.race(contestant, race, setting), setting)

    def run_scenario(self, title):
        module, scenario, arguments = (REPEATED | ONCE)[title]
        if scenario == "producers":
            arguments = arguments | {"pgbench": str(self.server.binaries / "pgbench")}
        command = [sys.executable, "-m", module.__name__, self.url, scenario, json.dumps(arguments)]
        self.record(title, OURS, self.measure(command))

    def run_wide(self, title):
        module = [sys.executable, "-m", f"benchmarks.{title.partition(':')[0]}"]
        for measurement, arguments in WIDE[title]:
            command = [*module, self.url, measurement, json.dumps(arguments)]
            self.record(title, OURS, self.measure(command, timeout=1800))


def saved(folder):
    path = folder / "results.json"
    return json.loads(path.read_text())["results"] if path.exists() else {}


def ready(peer):
    """Installs the peer, or says why it is left out."""
    try:
        if not (missing := missing_for(peer)):
            return bool(python_for(peer))
    except subprocess.CalledProcessError:
        missing = "packages that could not be installed"
    click.echo(f"Leaving {peer} out: it needs {missing}.", err=True)
    return False


@click.command()
@click.argument("only", nargs=-1)
@click.option("--peers", default=",".join(PEERS), show_default=True)
@click.option("--repeats", default=3, show_default=True, help="With 0, it only tunes.")
@click.option(
    "--tune",
    type=click.Choice(["missing", "contenders", "again", "never"]),
    default="missing",
    show_default=True,
    help="Whose best setting to search for. One that is not known or searched for is a guess.",
)
@click.option(
    "--save",
    type=click.Path(path_type=Path),
    default=CACHE,
    help="A folder for the results and the chart, in place of .cache.",
)
@click.option("--report", "only_report", is_flag=True, help="Print the saved results, and stop.")
def main(only, peers, repeats, tune, save, only_report):
    """Run every benchmark, or those whose title contains one of the words in ONLY.

    The word `targets` stands for the main races and the old transaction. A word that ends in $
    must end the title.
    """
    words = [each for word in only for each in (HEADLINE if word == "targets" else [word])]

    def chosen(titles):
        if not only:
            return [title for title in titles if "steady check" not in title]
        return [title for title in titles if any(word in f"{title}$" for word in words)]

    if unknown := set(filter(None, peers.split(","))) - set(REQUIREMENTS):
        raise click.UsageError(f"no such peer: {', '.join(sorted(unknown))}")
    if only_report:
        results = saved(save)
    else:
        named = filter(None, peers.split(",")) if chosen(RACES) else ()
        contestants = [OURS, *filter(ready, named)]
        with LocalPostgres(settings=SERVER_SETTINGS) as server:
            bench = Bench(server, save, tune)
            for title in chosen(RACES):
                bench.run_race(title, contestants, repeats)
            for title in chosen(REPEATED) * repeats + chosen(ONCE) * min(repeats, 1):
                bench.run_scenario(title)
            for title in chosen(WIDE) * min(repeats, 1):
                bench.run_wide(title)
        results = bench.results
        click.echo(f"{bench.setup}\n")
    if results:
        (save / "throughput.svg").write_text(report.chart(saved(save), OURS))
        click.echo(f"{report.table(results)}\n\n{report.targets(results, OURS)}")
    sys.exit(any(report.FAILED in units for units in results.values()))


if __name__ == "__main__":
    main()
