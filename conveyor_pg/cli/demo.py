"""A short demonstration: a private server, real workers, and each kind of pause."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import click
import psycopg
from rich.console import RenderableType
from rich.live import Live
from rich.text import Text

from conveyor_pg import ConveyorError, Job, NewJob, Queue, Store, Worker, WorkerGroup, migrate
from conveyor_pg.cli.app import configure_logging, exit_on_termination, main
from conveyor_pg.cli.output import console, table
from conveyor_pg.embedded import LocalPostgres

_NAMES = ("send-email", "resize-image", "sync-crm")
_BURST = 60_000
_Tally = dict[str, Counter[str]]  # jobs started, by worker and then by name


class _Demo:
    def __init__(self, url: str, store: Store, seconds: float) -> None:
        self.url, self.seconds = url, seconds
        self.queue = Queue("demo", store=store)
        self.screen = console()
        self.started: _Tally = {label: Counter(dict.fromkeys(_NAMES, 0)) for label in "AB"}
        self.workers = {
            label: Worker("demo", self._handler(tally), store=store, concurrency=100)
            for label, tally in self.started.items()
        }

    def _handler(self, tally: Counter[str]) -> Callable[[Job[Any]], Any]:
        async def handle(job: Job[Any]) -> None:
            tally[job.name] += 1
            if job.data:
                await asyncio.sleep(job.data)

        return handle

    def _sql(self, statement: str) -> None:
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(statement.encode())

    def _counts(self, before: _Tally) -> RenderableType:
        backlog = {row.name: row for row in self.queue.get_backlog()}
        rows = []
        for name in _NAMES:
            row = backlog.get(name)
            rows.append(
                [
                    name,
                    Text("PAUSED", "bold yellow")
                    if row and row.paused
                    else Text("live  ", "green"),
                    *((row.runnable, row.held, row.running) if row else (0, 0, 0)),
                    *(self.started[label][name] - before[label][name] for label in self.workers),
                ]
            )
        headers = "job name, state, runnable, held, running, started by A, started by B"
        return table("", headers, rows, "")

    def _scene(self, title: str, code: str, act: Callable[[], object]) -> None:
        """Acts, then shows the counts while jobs keep arriving."""
        self.screen.print(Text(f"\n{title}", "bold"), Text(code, "cyan"), sep="\n")
        act()
        time.sleep(0.05)  # Jobs that were claimed just before the change get time to start.
        before = {label: tally.copy() for label, tally in self.started.items()}
        ends = time.monotonic() + self.seconds
        with Live(console=self.screen, auto_refresh=False) as live:
            while time.monotonic() < ends:
                self.queue.add_bulk([NewJob(name, 0.15) for name in _NAMES * 30])
                time.sleep(0.1)
                live.update(self._counts(before), refresh=True)
        if not self.screen.is_terminal:
            self.screen.line()

    def _drain(self) -> None:
        deadline = time.monotonic() + 120
        while any(row.runnable or row.running for row in self.queue.get_backlog()):
            if time.monotonic() > deadline:
                raise ConveyorError("the demo's workers did not finish their jobs")
            time.sleep(0.1)

    def play(self) -> None:
        queue, worker = self.queue, self.workers["B"]
        insert = (
            "INSERT INTO paused_job_names (queue_name, job_name) VALUES ('demo', 'send-email');"
        )
        delete = "DELETE FROM paused_job_names WHERE job_name = 'send-email';"
        scenes: list[tuple[str, str, Callable[[], object]]] = [
            ("Two workers share a stream of jobs", "Worker('demo', handle, concurrency=100)", list),
            ("Pause one job name, from any SQL console", insert, lambda: self._sql(insert)),
            ("Pause the whole queue; active jobs finish", "queue.pause()", queue.pause),
            ("Resume the queue; the name stays paused", "queue.resume()", queue.resume),
            ("Resume the name; NOTIFY wakes the workers", delete, lambda: self._sql(delete)),
            ("Pause worker B; A carries on", "worker.pause()", worker.pause),
            ("Resume worker B", "worker.resume()", worker.resume),
        ]
        with WorkerGroup(*self.workers.values()):
            for scene in scenes:
                self._scene(*scene)
            self._drain()
            self._sprint()
        counts = queue.get_job_counts()
        self.screen.print(f"{counts['completed']:,} of {sum(counts.values()):,} jobs completed.")

    def _sprint(self) -> None:
        self.screen.print(Text(f"\nFull speed: {_BURST:,} jobs that do nothing", "bold"))
        self.queue.pause()
        self.queue.add_bulk([NewJob(name) for name in _NAMES * (_BURST // len(_NAMES))])
        goal = sum(tally.total() for tally in self.started.values()) + _BURST
        began = time.monotonic()
        self.queue.resume()
        while sum(tally.total() for tally in self.started.values()) < goal:
            if time.monotonic() > began + 120:
                break
            time.sleep(0.01)
        self.queue.wait_until_idle(timeout=60)
        rate = _BURST / (time.monotonic() - began)
        self._drain()
        self.screen.print(f"{rate:,.0f} jobs/s on this machine, with durable commits.")


@main.command()
@click.option("--seconds", default=2.5, type=click.FloatRange(0.1, 60), help="For each scene.")
def demo(seconds: float) -> None:
    """Show each kind of pause, on a temporary local PostgreSQL."""
    configure_logging()
    exit_on_termination()
    click.echo("Starting a temporary PostgreSQL...")
    with LocalPostgres() as server, Store(server.url, schema="conveyor") as store:
        migrate(server.url, schema="conveyor")
        _Demo(server.url, store, seconds).play()
