"""Prometheus metrics on the command line. prometheus-client is optional, so it is imported late."""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from importlib.util import find_spec
from typing import TYPE_CHECKING

import click

from conveyor_pg import AsyncWorker, ConveyorError, Store, Worker
from conveyor_pg._checks import seconds
from conveyor_pg._display import printable
from conveyor_pg.cli.app import Exit, main, with_store
from conveyor_pg.cli.endpoints import Response, address_options, serving

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
_MISSING = 'metrics need prometheus-client: pip install ".[prometheus]"'


@main.command()
@address_options("Serve /metrics until SIGTERM or Ctrl-C.")
@click.option("--timeout", default="8s", show_default=True, help="For the database to answer.")
@with_store
def metrics(store: Store, port: int | None, host: str, timeout: str) -> None:
    """Print or serve every queue's Prometheus gauges."""
    if not _is_installed():
        raise ConveyorError(_MISSING)
    from prometheus_client import CollectorRegistry

    from conveyor_pg.contrib.prometheus import QueueCollector

    registry = CollectorRegistry()
    registry.register(QueueCollector(store, timeout=seconds("--timeout", timeout, at_least=0.001)))
    if port is None:
        text = _scrape(registry).text
        click.echo(printable(text, keep_lines=True) if sys.stdout.isatty() else text, nl=False)
        sys.exit(0 if "\nconveyor_up 1" in text else Exit.NO_DATABASE)
    pages = {
        "/live": lambda: Response(HTTPStatus.OK, "ok\n"),
        "/metrics": lambda: _scrape(registry),
    }
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), serving(pages, host, port):
        while True:
            time.sleep(3600)


@contextmanager
def workers_page(has_children: bool) -> Iterator[Callable[[], Response]]:
    """/metrics for `conveyor-pg worker`. Enter it before any of its processes starts."""
    if not _is_installed():
        yield lambda: Response(HTTPStatus.NOT_IMPLEMENTED, f"{_MISSING}\n")
        return
    from prometheus_client import REGISTRY, CollectorRegistry, multiprocess

    with ExitStack() as stack:
        registry = REGISTRY
        try:
            if has_children and _FOLDER not in os.environ:
                folder = tempfile.TemporaryDirectory(prefix="conveyor-metrics-")
                os.environ[_FOLDER] = stack.enter_context(folder)
            if _FOLDER in os.environ:
                registry = CollectorRegistry()
                multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
        except (OSError, ValueError) as error:
            raise ConveyorError(
                f"processes share their metrics in files: {error}. "
                f"Set {_FOLDER} to an empty, writable folder"
            ) from None
        yield lambda: _scrape(registry)


def instrument_if_installed(workers: Iterable[Worker | AsyncWorker]) -> None:
    if _is_installed():
        from conveyor_pg.contrib.prometheus import instrument

        for worker in workers:
            instrument(worker)


def forget_process(pid: int) -> None:
    """Drops the application's live gauges of an ended process. Its counts stay in the totals."""
    if _FOLDER in os.environ and _is_installed():
        from prometheus_client import multiprocess

        multiprocess.mark_process_dead(pid)  # type: ignore[no-untyped-call]


def _is_installed() -> bool:
    return find_spec("prometheus_client") is not None


def _scrape(registry: "CollectorRegistry") -> Response:
    from prometheus_client import generate_latest

    text = generate_latest(registry).decode()
    return Response(HTTPStatus.OK, text, "text/plain; version=0.0.4; charset=utf-8")
