"""Has a process replaced when handlers that ignore their timeouts have left it of no use."""

import logging
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from conveyor_pg.worker.lifecycle import BaseLifecycle

logger = logging.getLogger("conveyor_pg.worker")

_INTERVAL = 0.25


class HungHandlers(Exception):
    """The workers have closed, but threads that will not end remain, so the process must go."""


@contextmanager
def closing_if_hung(workers: BaseLifecycle, shutdown_timeout: float) -> Iterator[None]:
    """Closes the workers if one has hung handlers, and then raises `HungHandlers`."""
    is_over, has_closed_them = threading.Event(), threading.Event()

    def watch() -> None:
        while not is_over.wait(_INTERVAL):
            engines = workers._engines()
            if any(engine.has_hung_handlers and not engine.is_closing for engine in engines):
                logger.error(
                    "handlers have hung past their timeouts, so this process will be replaced"
                )
                has_closed_them.set()
                for engine in engines:
                    engine.stop(shutdown_timeout)
                return

    threading.Thread(target=watch, name="conveyor-watchdog", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
    if has_closed_them.is_set() and not workers._was_told_to_exit:
        raise HungHandlers


def exit_at_once(status: int) -> NoReturn:
    """A normal exit could wait for threads that the hung handlers started."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def restart_this_program(folder: Path, environment: Mapping[str, str]) -> NoReturn:
    """It keeps its process id, so whatever started it sees no exit."""
    os.chdir(folder)
    sys.stdout.flush()
    sys.stderr.flush()
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
