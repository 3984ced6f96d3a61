"""A short demonstration: a private server, real workers, and each kind of pause."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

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
_TENANT = "acme"
_OTHER_TENANTS = tuple(f"tenant-{number}" for number in range(1, 30))
_BURST = 60_000
_JOB_SECONDS = 0.15
_Tally = dict[str, Counter[str]]  # jobs started, by worker and then by group or else by name


class _Row(NamedTuple):
    label: str
    members: tuple[str, ...]
    """The job names or the groups that it counts."""
    is_paused: bool = False
    runnable: int = 0
    held: int = 0
    running: int = 0


class _Stream(NamedTuple):
    """The jobs that keep arriving during a scene, and how its table divides them."""

    heading: str
    jobs: list[NewJob]
    read_rows: Callable[[Queue], list[_Row]]


def _rows_by_name(queue: Queue) -> list[_Row]:
    busy = {
        b.name: _Row(b.name, (b.name,), b.paused, b.runnable, b.held, b.running)
        for b in queue.get_backlog()
    }
    return [busy.get(name, _Row(name, (name,))) for name in _NAMES]


def _rows_by_tenant(queue: Queue) -> list[_Row]:
    busy = queue.get_groups()

    def row(label: str, tenants: tuple[str, ...]) -> _Row:
        groups = [g for g in busy if g.group in tenants]
        return _Row(
            label,
            tenants,
            any(g.paused for g in groups),
            sum(g.waiting for g in groups),
            sum(g.held for g in groups),
            sum(g.running for g in groups),
        )

    return [row(_TENANT, (_TENANT,)), row(f"{len(_OTHER_TENANTS)} others", _OTHER_TENANTS)]


_BY_NAME = _Stream("job name", [NewJob(name, _JOB_SECONDS) for name in _NAMES * 30], _rows_by_name)
_BY_TENANT = _Stream(
    "tenant",
    [NewJob("sync-crm", _JOB_SECONDS, group=group) for group in (_TENANT, *_OTHER_TENANTS) * 3],
    _rows_by_tenant,
)


class _Demo:
    def __init__(self, url: str, store: Store, seconds: float) -> None:
        self.url, self.seconds = url, seconds
        self.queue = Queue("demo", store=store)
        self.screen = console()
        # Every key is there from the start, as the workers' threads count while this one reads.
        zeros = dict.fromkeys((*_NAMES, _TENANT, *_OTHER_TENANTS), 0)
        self.started: _Tally = {label: Counter(zeros) for label in "AB"}
        self.workers = {
            label: Worker("demo", self._handler(tally), store=store, concurrency=100)
            for label, tally in self.started.items()
        }

    def _handler(self, tally: Counter[str]) -> Callable[[Job[Any]], Any]:
        async def handle(job: Job[Any]) -> None:
            tally[job.group or job.name] += 1
            if job.data:
                await asyncio.sleep(job.data)

        return handle

    def _counts(self, stream: _Stream, before: _Tally) -> RenderableType:
        since = [tally - before[label] for label, tally in self.started.items()]
        rows = (
            (
                row.label,
                Text("PAUSED", "bold yellow") if row.is_paused else Text("live  ", "green"),
                *(row.runnable, row.held, row.running),
                *(sum(started[member] for member in row.members) for started in since),
            )
            for row in stream.read_rows(self.queue)
        )
        headers = f"{stream.heading}, state, runnable, held, running, started by A, started by B"
        return table("", headers, rows, "")

    def _sql_scene(self, title: str, statement: str, stream: _Stream = _BY_NAME) -> None:
        with psycopg.connect(self.url, autocommit=True) as connection:
            self._scene(title, statement, lambda: connection.execute(statement.encode()), stream)

    def _scene(
        self, title: str, code: str, act: Callable[[], object], stream: _Stream = _BY_NAME
    ) -> None:
        """Acts, then shows the counts while jobs keep arriving."""
        self.screen.print(Text(f"\n{title}", "bold"), Text(code, "cyan"), sep="\n")
        act()
        time.sleep(0.05)  # Jobs that were claimed just before the change get time to start.
        before = {label: tally.copy() for label, tally in self.started.items()}
        ends = time.monotonic() + self.seconds
        with Live(console=self.screen, auto_refresh=False) as live:
            while time.monotonic() < ends:
                self.queue.add_bulk(stream.jobs)
                time.sleep(0.1)
                live.update(self._counts(stream, before), refresh=True)
        if not self.screen.is_terminal:
            self.screen.line()

    def _drain(self) -> None:
        deadline = time.monotonic() + 120
        while any(row.runnable or row.running for row in self.queue.get_backlog()):
            if time.monotonic() > deadline:
                raise ConveyorError("the demo's workers did not finish their jobs")
            time.sleep(0.1)

    def play(self) -> None:
        with WorkerGroup(*self.workers.values()):
            self._show_pauses()
            self._drain()
            self._sprint()
        counts = self.queue.get_job_counts()
        self.screen.print(f"{counts['completed']:,} of {sum(counts.values()):,} jobs completed.")

    def _show_pauses(self) -> None:
        queue, worker = self.queue, self.workers["B"]
        self._scene(
            "Two workers share a stream of jobs",
            "Worker('demo', handle, concurrency=100)",
            lambda: None,
        )
        self._sql_scene(
            "Pause one job name, from any SQL console",
            "INSERT INTO paused_job_names (queue_name, job_name) VALUES ('demo', 'send-email');",
        )
        self._scene("Pause the whole queue; active jobs finish", "queue.pause()", queue.pause)
        self._scene("Resume the queue; the name stays paused", "queue.resume()", queue.resume)
        self._sql_scene(
            "Resume the name; NOTIFY wakes the workers",
            "DELETE FROM paused_job_names WHERE job_name = 'send-email';",
        )
        self._sql_scene(
            "Pause one tenant's group of jobs; the other tenants go on",
            f"INSERT INTO conveyor.paused_groups (queue_name, group_name) VALUES ('demo', '{_TENANT}');",
            _BY_TENANT,
        )
        self._sql_scene(
            "Resume the tenant; its held jobs take their turns",
            f"DELETE FROM conveyor.paused_groups WHERE group_name = '{_TENANT}';",
            _BY_TENANT,
        )
        self._scene("Pause worker B; A carries on", "worker.pause()", worker.pause)
        self._scene("Resume worker B", "worker.resume()", worker.resume)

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
