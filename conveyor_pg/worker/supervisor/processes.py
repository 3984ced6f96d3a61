"""Keeps several worker processes running, and ends them together."""

import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
import time
from collections.abc import Callable, Container, Sequence
from multiprocessing.process import BaseProcess

from conveyor_pg.worker.supervisor.probes import SharedHealth, State
from conveyor_pg.worker.supervisor.watchdog import HungHandlers

logger = logging.getLogger("conveyor_pg.worker")

Serve = Callable[[SharedHealth | None], None]


def _child(serve: Serve, shared: SharedHealth | None) -> None:
    def stop_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

    if hasattr(os, "setpgrp"):
        os.setpgrp()  # Ctrl-C comes through the supervisor only: a second signal means "now"
    threading.Thread(target=stop_with_parent, daemon=True).start()
    try:
        serve(shared)
    except HungHandlers:
        os._exit(1)  # A normal exit could wait for threads that those handlers started.


class Supervisor:
    def __init__(
        self, serve: Serve, on_exit: Callable[[int], None], fatal_codes: Container[int | None]
    ) -> None:
        """`serve` runs in each child, so it must pickle. `on_exit` gets each ended child's pid.

        A child that first exits with one of `fatal_codes` could not start, so neither can the others.
        """
        self._serve, self._on_exit, self._fatal_codes = serve, on_exit, fatal_codes
        self._children: dict[BaseProcess, SharedHealth | None] = {}
        self._is_stopping = False

    def run(self, healths: Sequence[SharedHealth | None]) -> int:
        """Runs a process for each shared health, and returns the exit code once all have ended."""
        for shared in healths:
            self._spawn(shared)
        signal.signal(signal.SIGINT, self._stop)
        signal.signal(signal.SIGTERM, self._stop)
        first_generation, status = set(self._children), 0
        while self._children:
            multiprocessing.connection.wait([child.sentinel for child in self._children])
            for child in [child for child in self._children if child.exitcode is not None]:
                shared = self._reap(child)
                if self._is_stopping or child.exitcode == 0:
                    continue
                if child in first_generation and child.exitcode in self._fatal_codes:
                    status = child.exitcode or 0
                    self._stop()
                    continue
                logger.error(
                    "process %s exited with %s; starting another", child.pid, child.exitcode
                )
                time.sleep(1)
                if not self._is_stopping:
                    self._spawn(shared)
        return status

    def _spawn(self, shared: SharedHealth | None) -> None:
        spawn = multiprocessing.get_context("spawn")
        child = spawn.Process(target=_child, args=(self._serve, shared))
        child.start()
        self._children[child] = shared

    def _reap(self, child: BaseProcess) -> SharedHealth | None:
        """Returns its shared health, which its replacement takes over."""
        assert child.pid is not None
        self._on_exit(child.pid)
        if shared := self._children.pop(child):
            state: State = "stopped" if child.exitcode == 0 else "starting"
            shared.write("stopping" if self._is_stopping else state)
        return shared

    def _stop(self, *signal_info: object) -> None:
        self._is_stopping = True
        for child in self._children:
            child.terminate()
