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
from conveyor_pg.worker.supervisor.watchdog import HungHandlers, exit_at_once

logger = logging.getLogger("conveyor_pg.worker")

Serve = Callable[[SharedHealth | None], None]

HUNG = 75
"""The exit code of a child whose handlers have hung."""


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
        exit_at_once(HUNG)


class Processes:
    """The children that run workers. They end when this process does, however it ends."""

    def __init__(self, serve: Serve, on_exit: Callable[[int], None]) -> None:
        """`serve` runs in each child, so it must pickle. `on_exit` gets each ended child's pid."""
        self._serve, self._on_exit = serve, on_exit
        self._children: dict[BaseProcess, SharedHealth | None] = {}
        self._is_stopping = False

    def _spawn(self, shared: SharedHealth | None) -> None:
        spawn = multiprocessing.get_context("spawn")
        child = spawn.Process(target=_child, args=(self._serve, shared))
        child.start()
        self._children[child] = shared
        if self._is_stopping:  # The signal came too early to reach this one.
            child.terminate()

    def _ended(self) -> list[BaseProcess]:
        return [child for child in self._children if child.exitcode is not None]

    def _wait_for_ends(self) -> list[BaseProcess]:
        # A process that a handler has forked can keep a dead child's sentinel open.
        multiprocessing.connection.wait([child.sentinel for child in self._children], timeout=1)
        return self._ended()

    def _reap(self, child: BaseProcess, state: State) -> SharedHealth | None:
        """Returns its shared health, which says `state` until a replacement takes it over."""
        assert child.pid is not None
        self._on_exit(child.pid)
        if shared := self._children.pop(child):
            shared.write("stopping" if self._is_stopping else state)
        return shared

    def _stop_on_signals(self) -> None:
        signal.signal(signal.SIGINT, self._stop)
        signal.signal(signal.SIGTERM, self._stop)

    def _stop(self, *signal_info: object) -> None:
        self._is_stopping = True
        for child in self._children:
            child.terminate()


class Supervisor(Processes):
    """Replaces each child that dies."""

    def __init__(
        self, serve: Serve, on_exit: Callable[[int], None], fatal_codes: Container[int | None]
    ) -> None:
        """If a first child exits with one of `fatal_codes`, it could not start, and nor can others."""
        super().__init__(serve, on_exit)
        self._fatal_codes = fatal_codes

    def run(self, healths: Sequence[SharedHealth | None]) -> int:
        """Runs a process for each shared health, and returns the exit code once all have ended."""
        for shared in healths:
            self._spawn(shared)
        self._stop_on_signals()
        first_generation, status = set(self._children), 0
        while self._children:
            for child in self._wait_for_ends():
                shared = self._reap(child, "stopped" if child.exitcode == 0 else "starting")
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


class OneRun(Processes):
    """Replaces no child, or one that always failed could keep a run from ever ending."""

    def run(self, healths: Sequence[SharedHealth | None]) -> int:
        """Returns, once all have ended, the exit code of the first child that failed, or else 0."""
        self._stop_on_signals()
        for shared in healths:
            self._spawn(shared)
        status = 0
        while self._children:
            for child in self._wait_for_ends():
                self._reap(child, "stopping")
                code = child.exitcode
                # A child that is still loading has no handler for the signal that stops it.
                if code and not (self._is_stopping and code == -signal.SIGTERM):
                    logger.error("process %s exited with %s", child.pid, code)
                    status = status or (1 if code < 0 or code == HUNG else code)
        return status
