"""Keeps several worker processes running, and ends them together."""

import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess

from conveyor_pg import ConveyorError
from conveyor_pg.cli.app import Exit, report
from conveyor_pg.worker.supervisor.probes import Pulse, State

logger = logging.getLogger("conveyor_pg.worker")

Serve = Callable[[Pulse | None], None]


def _child(serve: Serve, pulse: Pulse | None) -> None:
    def stop_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
        os.kill(os.getpid(), signal.SIGTERM)

    if hasattr(os, "setpgrp"):
        os.setpgrp()  # Ctrl-C comes through the supervisor only: a second signal means "now"
    threading.Thread(target=stop_with_parent, daemon=True).start()
    try:
        serve(pulse)
    except ConveyorError as error:
        sys.exit(report(error))


class Supervisor:
    def __init__(self, serve: Serve, on_exit: Callable[[int], None]) -> None:
        """`serve` runs in each child, so it must pickle. `on_exit` gets each ended child's pid."""
        self._serve, self._on_exit = serve, on_exit
        self._children: dict[BaseProcess, Pulse | None] = {}
        self._is_stopping = False

    def run(self, pulses: Sequence[Pulse | None]) -> int:
        """Runs a process for each pulse, and returns the exit code once all have ended."""
        for pulse in pulses:
            self._spawn(pulse)
        signal.signal(signal.SIGINT, self._stop)
        signal.signal(signal.SIGTERM, self._stop)
        first_generation, status = set(self._children), 0
        while self._children:
            multiprocessing.connection.wait([child.sentinel for child in self._children])
            for child in [child for child in self._children if child.exitcode is not None]:
                pulse = self._reap(child)
                if self._is_stopping or child.exitcode == 0:
                    continue
                if child in first_generation and child.exitcode in (
                    Exit.BAD_INPUT,
                    Exit.NO_DATABASE,
                ):
                    status = child.exitcode or 0  # it could not start, so neither will the others
                    self._stop()
                    continue
                logger.error(
                    "process %s exited with %s; starting another", child.pid, child.exitcode
                )
                time.sleep(1)
                if not self._is_stopping:
                    self._spawn(pulse)
        return status

    def _spawn(self, pulse: Pulse | None) -> None:
        spawn = multiprocessing.get_context("spawn")
        child = spawn.Process(target=_child, args=(self._serve, pulse))
        child.start()
        self._children[child] = pulse

    def _reap(self, child: BaseProcess) -> Pulse | None:
        """Returns its pulse, which its replacement takes over."""
        assert child.pid is not None
        self._on_exit(child.pid)
        if pulse := self._children.pop(child):
            state: State = "stopped" if child.exitcode == 0 else "starting"
            pulse.write("stopping" if self._is_stopping else state)
        return pulse

    def _stop(self, *signal_info: object) -> None:
        self._is_stopping = True
        for child in self._children:
            child.terminate()
