"""The health of the processes that run workers, as /live and /ready report it."""

import multiprocessing
import threading
import time
from collections.abc import Iterable, Sequence
from http import HTTPStatus
from typing import Literal, Self, get_args

from conveyor_pg.worker.workers import AsyncWorker, Worker

State = Literal["ok", "starting", "stopping", "refused", "no-database", "stopped", "stuck"]
_STATES: tuple[State, ...] = get_args(State)  # from best to worst

_BEAT_SECONDS = 0.1
_SILENT_SECONDS = 30  # as long as the default lease


def _worst(states: Iterable[State]) -> State:
    return max(states, key=_STATES.index, default="starting")


class SharedHealth:
    """One process's state, in shared memory. It has no lock that a killed process could keep."""

    def __init__(self) -> None:
        self._cells = multiprocessing.RawArray("d", 2)
        self.write("starting")

    def write(self, state: State) -> None:
        self._cells[:] = _STATES.index(state), time.monotonic()

    def read(self) -> State:
        index, written_at = self._cells[:]
        state = _STATES[int(index)]
        is_silent = time.monotonic() - written_at > _SILENT_SECONDS
        return "stuck" if is_silent and state not in ("stopping", "stopped") else state


class HealthReporter:
    """Keeps a process's shared health up to date with some workers, from a thread, while it is entered.

    In a shutdown, one worker stops while another, or the application's clean-up, goes on. So a
    worker is only "stopping" until it has been stopped for longer than `patience`.
    """

    def __init__(self, shared: SharedHealth, patience: float) -> None:
        self._workers: Sequence[Worker | AsyncWorker] = ()
        self._shared, self._patience = shared, patience
        self._running_at: dict[object, float] = {}
        self._loaded_at = 0.0
        self._is_over = threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._beat, name="conveyor-health", daemon=True).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._is_over.set()

    def follow(self, workers: Sequence[Worker | AsyncWorker]) -> None:
        self._loaded_at = time.monotonic()
        self._workers = workers

    def _beat(self) -> None:
        while not self._is_over.wait(_BEAT_SECONDS):
            self._shared.write(_worst(map(self._state_of, self._workers)))

    def _state_of(self, worker: Worker | AsyncWorker) -> State:
        health, now = worker.health, time.monotonic()
        if health != "stopped":
            self._running_at[worker] = now
            return health
        if worker._engine is not None and not worker._engine.started.done():
            return "starting"  # Its child processes may take minutes to load.
        if now - self._running_at.get(worker, self._loaded_at) > self._patience:
            return "stopped"
        return "stopping" if worker in self._running_at else "starting"


# /live fails only for what a restart would mend.
PASSING: dict[str, tuple[State, ...]] = {
    "/live": ("ok", "starting", "stopping", "refused", "no-database"),
    "/ready": ("ok",),
}


def probe(path: str, processes: Sequence[SharedHealth | None]) -> tuple[HTTPStatus, str]:
    """The status and the body of the reply to a probe."""
    state = _worst(process.read() for process in processes if process)
    return HTTPStatus.OK if state in PASSING[path] else HTTPStatus.SERVICE_UNAVAILABLE, f"{state}\n"
