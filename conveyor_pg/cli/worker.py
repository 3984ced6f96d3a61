"""Running an application's workers, in this process or in several."""

import inspect
import os
import pkgutil
import signal
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
    contextmanager,
)
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

from conveyor_pg import (
    AsyncWorker,
    AsyncWorkerGroup,
    ConveyorError,
    InvalidValue,
    Worker,
    WorkerGroup,
)
from conveyor_pg._checks import seconds
from conveyor_pg.cli import metrics
from conveyor_pg.cli.app import Exit, configure_logging, main, report
from conveyor_pg.cli.endpoints import Response, address_options, serving
from conveyor_pg.worker.lifecycle import SHUTDOWN_TIMEOUT
from conveyor_pg.worker.own_loop import OwnLoop
from conveyor_pg.worker.supervisor.probes import PASSING, HealthReporter, SharedHealth, probe
from conveyor_pg.worker.supervisor.processes import OneRun, Supervisor
from conveyor_pg.worker.supervisor.reloader import Reloader
from conveyor_pg.worker.supervisor.watchdog import (
    HungHandlers,
    closing_if_hung,
    exit_at_once,
    restart_this_program,
)

_SYNC, _ASYNC = (Worker, WorkerGroup), (AsyncWorker, AsyncWorkerGroup)
_configure_logging = partial(
    configure_logging, default="INFO", layout="%(asctime)s %(levelname)s [%(process)d] %(message)s"
)
_CLOSING_SECONDS = 10  # what a shutdown may take beyond its timeout


class _Plan(NamedTuple):
    """What each process is to run, and how."""

    target: str
    shutdown_timeout: float
    log_level: str | None
    until_empty: bool
    ends_at: float | None
    """On the monotonic clock, which all processes share."""

    @property
    def has_an_end(self) -> bool:
        return self.until_empty or self.ends_at is not None

    @property
    def time_left(self) -> float | None:
        return None if self.ends_at is None else max(self.ends_at - time.monotonic(), 0.001)


@main.command()
@click.argument("target", metavar="MODULE:ATTRIBUTE")
@click.option("--processes", default=1, type=click.IntRange(1, 1024), help="Restarted if they die.")
@click.option(
    "--shutdown-timeout",
    default=f"{SHUTDOWN_TIMEOUT}s",
    show_default=True,
    help="For active jobs to end.",
)
@click.option(
    "--log-level",
    help="By default INFO, or what the application has set on the root logger.",
    type=click.Choice(["DEBUG", "INFO", "WARNING", "ERROR"], case_sensitive=False),
)
@click.option("--until-empty", is_flag=True, help="Exit once no more jobs can start.")
@click.option("--max-time", help="Shut down gracefully after this long, such as 10m.")
@click.option("--reload", is_flag=True, help="For development: restart when a .py file changes.")
@click.option(
    "--reload-dir",
    "reload_dirs",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Reload, watching this folder in place of the current one. It can be repeated.",
)
@address_options("Serve /live, /ready and /metrics.")
def worker(
    target: str,
    processes: int,
    shutdown_timeout: str,
    log_level: str | None,
    until_empty: bool,
    max_time: str | None,
    reload: bool,
    reload_dirs: tuple[Path, ...],
    port: int | None,
    host: str,
) -> None:
    """Run workers until SIGTERM or Ctrl-C.

    ATTRIBUTE is a worker, a group, or a context manager that yields one, sync or async; or a
    function that returns any of those.
    """
    grace, ends_at = seconds("--shutdown-timeout", shutdown_timeout), None
    if max_time is not None:
        ends_at = time.monotonic() + seconds("--max-time", max_time, at_least=0.001)
    plan = _Plan(target, grace, log_level, until_empty, ends_at)
    folder, environment = Path.cwd(), dict(os.environ)  # The application may change either.
    watched = reload_dirs or ((folder,) if reload else ())
    if watched and plan.has_an_end:
        raise InvalidValue(
            "--reload runs until it is stopped: leave out --until-empty and --max-time"
        )
    if os.getpid() == 1:  # A container's first process gets no signal that it does not handle.
        signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
    has_children = processes > 1 or bool(watched)
    try:
        with _serving_probes(processes, has_children, host, port) as healths:
            if has_children:
                _configure_logging(log_level)
                sys.exit(_supervisor(plan, watched).run(healths))
            _serve(plan, healths[0])
    except HungHandlers:
        if plan.has_an_end:
            exit_at_once(Exit.FAILED)
        restart_this_program(folder, environment)


def _supervisor(plan: _Plan, watched: tuple[Path, ...]) -> Supervisor | OneRun | Reloader:
    serve, on_exit = partial(_serve_in_child, plan), metrics.forget_process
    if watched:
        return Reloader(serve, on_exit, watched, plan.shutdown_timeout + _CLOSING_SECONDS)
    if plan.has_an_end:
        return OneRun(serve, on_exit)
    return Supervisor(serve, on_exit, fatal_codes=(Exit.BAD_INPUT, Exit.NO_DATABASE))


@contextmanager
def _serving_probes(
    processes: int, has_children: bool, host: str, port: int | None
) -> Iterator[list[SharedHealth | None]]:
    """Yields the place where each process reports its health, if there is a port."""
    healths = [None if port is None else SharedHealth() for _ in range(processes)]
    with ExitStack() as stack:
        if port is not None:
            page = stack.enter_context(metrics.workers_page(has_children))
            probes = {path: partial(_probe, path, healths) for path in PASSING}
            stack.enter_context(serving({**probes, "/metrics": page}, host, port))
        yield healths


def _probe(path: str, healths: list[SharedHealth | None]) -> Response:
    return Response(*probe(path, healths))


def _serve_in_child(plan: _Plan, shared: SharedHealth | None) -> None:
    try:
        _serve(plan, shared)
    except ConveyorError as error:
        sys.exit(report(error))


def _load(target: str) -> object:
    if not all(target.partition(":")):
        raise InvalidValue(f"{target!r} is not module:attribute, such as myapp.jobs:worker")
    sys.path.insert(0, str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(target)
        return found() if inspect.isroutine(found) else found
    except ConveyorError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if isinstance(error, SyntaxError) or any(frame.name == "<module>" for frame in frames):
            traceback.print_exc()  # the application's own code failed
        raise InvalidValue(f"cannot load {target}: {type(error).__name__}: {error}") from None


def _serve(plan: _Plan, shared: SharedHealth | None) -> None:
    grace, log_level = plan.shutdown_timeout, plan.log_level
    with ExitStack() as stack:
        reporter = (
            stack.enter_context(HealthReporter(shared, grace + _CLOSING_SECONDS))
            if shared
            else None
        )
        found = _load(plan.target)
        _configure_logging(log_level)
        if isinstance(found, AbstractContextManager) and not isinstance(found, _SYNC):
            found = stack.enter_context(found)
        if isinstance(found, _SYNC):
            _monitor(found, reporter, log_level)
            with closing_if_hung(found, grace):
                found.run(grace, until_empty=plan.until_empty, max_time=plan.time_left)
        else:
            OwnLoop().run(_serve_async(plan, found, reporter))


async def _serve_async(plan: _Plan, found: object, reporter: HealthReporter | None) -> None:
    grace, log_level = plan.shutdown_timeout, plan.log_level
    async with AsyncExitStack() as stack:
        if inspect.isawaitable(found):
            found = await found
        if isinstance(found, AbstractAsyncContextManager) and not isinstance(found, _ASYNC):
            found = await stack.enter_async_context(found)
        if not isinstance(found, _ASYNC):
            raise InvalidValue(
                f"{plan.target} gave a {type(found).__name__}. It must be a worker, a group, or a "
                "context manager that yields one; an async context manager must yield an async one"
            )
        _monitor(found, reporter, log_level)
        with closing_if_hung(found, grace):
            await found.run(grace, until_empty=plan.until_empty, max_time=plan.time_left)


def _monitor(
    found: Worker | AsyncWorker | WorkerGroup | AsyncWorkerGroup,
    reporter: HealthReporter | None,
    log_level: str | None,
) -> None:
    _configure_logging(log_level)  # again, as a context manager may have set logging up since
    if reporter is not None:
        workers = found.workers if isinstance(found, WorkerGroup | AsyncWorkerGroup) else (found,)
        reporter.follow(workers)
        metrics.instrument_if_installed(workers)
