"""Starting, running and closing, for one worker or for several together."""

import logging
import math
import os
import signal
from collections.abc import Sequence
from contextlib import AbstractContextManager
from time import monotonic
from typing import Protocol, Self

from conveyor_pg import _checks
from conveyor_pg._db.drivers import drive, drive_async
from conveyor_pg._ops import Op, Rows, Statement, Wait
from conveyor_pg.errors import ConveyorError
from conveyor_pg.values.options import Duration
from conveyor_pg.worker import forks
from conveyor_pg.worker.draining import Drain
from conveyor_pg.worker.engine import Engine

logger = logging.getLogger("conveyor_pg.worker")

# Kubernetes kills a process 30 s after SIGTERM. This leaves ten for releasing jobs and for closing.
SHUTDOWN_TIMEOUT = 20


class Member(Protocol):
    _engine: Engine | None

    def _launch(self, drain: Drain | None) -> Engine: ...


class BaseLifecycle:
    _members: Sequence[Member]
    _is_blocking: bool
    _was_told_to_exit = False

    def _engines(self) -> list[Engine]:
        """Those of this process. One that came through a fork has no threads here."""
        engines = [member._engine for member in self._members]
        return [engine for engine in engines if engine and engine.lease.pid == os.getpid()]

    def _start(self, drain: Drain | None = None, until: float = math.inf) -> Op[None]:
        """If it fails, it closes what it has started, and leaves alone what was running before."""
        earlier = self._engines()
        try:
            for engine in [member._launch(drain) for member in self._members]:
                while not engine.started.done():
                    if monotonic() >= until:  # Child processes may take any time to start.
                        yield from self._close(0)
                    yield Wait(1, engine.started)
                engine.started.result()
        except BaseException:
            yield from self._close(0, but=earlier)
            raise

    def _close(self, timeout: Duration | None, but: Sequence[Engine] = ()) -> Op[None]:
        seconds = _checks.optional_seconds("timeout", timeout)
        engines = [engine for engine in self._engines() if engine not in but]
        for closing in [engine.stop(seconds, self._is_blocking) for engine in engines]:
            yield from closing

    def _run(
        self, shutdown_timeout: Duration | None, until_empty: bool, max_time: Duration | None
    ) -> Op[None]:
        seconds = _checks.optional_seconds("shutdown_timeout", shutdown_timeout)
        _checks.flag("until_empty", until_empty)
        until = math.inf
        if max_time is not None:
            until = monotonic() + _checks.seconds("max_time", max_time, at_least=0.001)
        self._was_told_to_exit = False
        with self._closing_on_os_signals(seconds, signal.SIGINT, signal.SIGTERM):
            yield from self._start(Drain(len(self._members)) if until_empty else None, until)
            engines = self._engines()
            try:
                if self._was_told_to_exit:  # The signal may have come before there was an engine.
                    yield from self._close(seconds)
                for engine in engines:
                    yield from engine.wait(until=until)
                if monotonic() >= until:
                    logger.info("max_time has passed; finishing active jobs")
                    yield from self._close(seconds)
            except BaseException:
                yield from self._close(seconds)
                raise
        for engine in engines:
            engine.raise_if_gave_up()

    def _closing_on_os_signals(
        self, seconds: float | None, *numbers: int
    ) -> AbstractContextManager[None]:
        received: list[int] = []

        def on_signal(number: int, frame: object) -> None:
            for engine in self._engines():
                engine.stop(0 if received else seconds)
            if not received:
                logger.info("finishing active jobs; signal again to release them now")
            received.append(number)
            self._was_told_to_exit = True

        return forks.handling(numbers, on_signal)


def _no_sql(step: Statement) -> Rows:
    raise ConveyorError(f"a worker's lifecycle only waits, but it ran {step.sql!r}")


async def _no_sql_async(step: Statement) -> Rows:
    return _no_sql(step)


class Lifecycle(BaseLifecycle):
    _is_blocking = True

    def start(self) -> None:
        """Start working in the background. Raises if the database cannot be used."""
        drive(self._start(), _no_sql)

    def run(
        self,
        shutdown_timeout: Duration | None = SHUTDOWN_TIMEOUT,
        *,
        until_empty: bool = False,
        max_time: Duration | None = None,
    ) -> None:
        """Work until closed. SIGTERM or SIGINT closes gracefully, and a second one at once.

        It also closes gracefully after `max_time`, and with `until_empty` once nothing more can start.
        """
        drive(self._run(shutdown_timeout, until_empty, max_time), _no_sql)

    def close(self, timeout: Duration | None = SHUTDOWN_TIMEOUT) -> None:
        """Stop claiming and wait for active jobs. After `timeout`, release them unspent."""
        drive(self._close(timeout), _no_sql)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class AsyncLifecycle(BaseLifecycle):
    _is_blocking = False

    async def start(self) -> None:
        """Start working in the background. Raises if the database cannot be used."""
        await drive_async(self._start(), _no_sql_async)

    async def run(
        self,
        shutdown_timeout: Duration | None = SHUTDOWN_TIMEOUT,
        *,
        until_empty: bool = False,
        max_time: Duration | None = None,
    ) -> None:
        """Work until closed. SIGTERM or SIGINT closes gracefully, and a second one at once.

        It also closes gracefully after `max_time`, and with `until_empty` once nothing more can start.
        """
        await drive_async(self._run(shutdown_timeout, until_empty, max_time), _no_sql_async)

    async def close(self, timeout: Duration | None = SHUTDOWN_TIMEOUT) -> None:
        """Stop claiming and wait for active jobs. After `timeout`, release them unspent."""
        await drive_async(self._close(timeout), _no_sql_async)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()
