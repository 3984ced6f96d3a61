"""Running an application's workers, in this process or in several."""

import inspect
import os
import pkgutil
import sys
import traceback
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    ExitStack,
)
from functools import partial
from pathlib import Path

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
from conveyor_pg.cli.endpoints import Reply, address_options, serving
from conveyor_pg.worker.lifecycle import SHUTDOWN_TIMEOUT
from conveyor_pg.worker.own_loop import OwnLoop
from conveyor_pg.worker.supervisor.probes import PASSING, HealthReporter, SharedHealth, probe
from conveyor_pg.worker.supervisor.processes import Serve, Supervisor
from conveyor_pg.worker.supervisor.watchdog import (
    HungHandlers,
    closing_if_hung,
    restart_this_program,
)

_SYNC, _ASYNC = (Worker, WorkerGroup), (AsyncWorker, AsyncWorkerGroup)
_configure_logging = partial(
    configure_logging, default="INFO", layout="%(asctime)s %(levelname)s [%(process)d] %(message)s"
)
_CLOSING_SECONDS = 10  # what a shutdown may take beyond its timeout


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
@address_options("Serve /live, /ready and /metrics.")
def worker(
    target: str,
    processes: int,
    shutdown_timeout: str,
    log_level: str | None,
    port: int | None,
    host: str,
) -> None:
    """Run workers until SIGTERM or Ctrl-C.

    ATTRIBUTE is a worker, a group, or a context manager that yields one, sync or async; or a
    function that returns any of those.
    """
    serve = partial(_serve, target, seconds("--shutdown-timeout", shutdown_timeout), log_level)
    folder, environment = Path.cwd(), dict(os.environ)  # The application may change either.
    try:
        _run_processes(serve, processes, log_level, host, port)
    except HungHandlers:
        restart_this_program(folder, environment)


def _run_processes(
    serve: Serve, processes: int, log_level: str | None, host: str, port: int | None
) -> None:
    with ExitStack() as stack:
        healths = [None if port is None else SharedHealth() for _ in range(processes)]
        if port is not None:
            page = stack.enter_context(metrics.workers_page(processes))
            probes = {path: partial(_probe, path, healths) for path in PASSING}
            stack.enter_context(serving({**probes, "/metrics": page}, host, port))
        if processes == 1:
            serve(healths[0])
        else:
            _configure_logging(log_level)
            in_child, fatal = partial(_exit_on_error, serve), (Exit.BAD_INPUT, Exit.NO_DATABASE)
            sys.exit(Supervisor(in_child, metrics.forget_process, fatal).run(healths))


def _probe(path: str, healths: list[SharedHealth | None]) -> Reply:
    return Reply(*probe(path, healths))


def _exit_on_error(serve: Serve, shared: SharedHealth | None) -> None:
    try:
        serve(shared)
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
        if any(frame.name == "<module>" for frame in traceback.extract_tb(error.__traceback__)):
            traceback.print_exc()  # the application's own code failed
        raise InvalidValue(f"cannot load {target}: {type(error).__name__}: {error}") from None


def _serve(target: str, grace: float, log_level: str | None, shared: SharedHealth | None) -> None:
    with ExitStack() as stack:
        reporter = (
            stack.enter_context(HealthReporter(shared, grace + _CLOSING_SECONDS))
            if shared
            else None
        )
        found = _load(target)
        _configure_logging(log_level)
        if isinstance(found, AbstractContextManager) and not isinstance(found, _SYNC):
            found = stack.enter_context(found)
        if isinstance(found, _SYNC):
            _monitor(found, reporter, log_level)
            with closing_if_hung(found, grace):
                found.run(grace)
        else:
            OwnLoop().run(_serve_async(target, found, grace, reporter, log_level))


async def _serve_async(
    target: str, found: object, grace: float, reporter: HealthReporter | None, log_level: str | None
) -> None:
    async with AsyncExitStack() as stack:
        if inspect.isawaitable(found):
            found = await found
        if isinstance(found, AbstractAsyncContextManager) and not isinstance(found, _ASYNC):
            found = await stack.enter_async_context(found)
        if not isinstance(found, _ASYNC):
            raise InvalidValue(
                f"{target} gave a {type(found).__name__}. It must be a worker, a group, or a "
                "context manager that yields one; an async context manager must yield an async one"
            )
        _monitor(found, reporter, log_level)
        with closing_if_hung(found, grace):
            await found.run(grace)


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
