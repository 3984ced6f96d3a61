"""Starting, running and closing, for one worker or for several together."""

import logging
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol, Self

from conveyor_pg import _checks
from conveyor_pg._db.drivers import drive, drive_async
from conveyor_pg._ops import Op, Rows, Statement, Wait
from conveyor_pg.errors import ConveyorError
from conveyor_pg.values.options import Duration
from conveyor_pg.worker.engine import Engine

logger = logging.getLogger("conveyor_pg.worker")

SHUTDOWN_TIMEOUT = 30


class Member(Protocol):
    _engine: Engine | None

    def _launch(self) -> Engine: ...


class BaseLifecycle:
    _members: Sequence[Member]
    _is_blocking: bool
    _was_told_to_exit = False

    def _engines(self) -> list[Engine]:
        return [member._engine for member in self._members if member._engine is not None]

    def _start(self) -> Op[None]:
        try:
            for engine in [member._launch() for member in self._members]:
                while not engine.started.done():
                    yield Wait(1, engine.started)
                engine.started.result()
        except BaseException:
            yield from self._close(0)
            raise

    def _close(self, timeout: Duration | None) -> Op[None]:
        seconds = _checks.optional_seconds("timeout", timeout)
        for closing in [engine.stop(seconds, self._is_blocking) for engine in self._engines()]:
            yield from closing

    def _run(self, shutdown_timeout: Duration | None) -> Op[None]:
        seconds = _checks.optional_seconds("shutdown_timeout", shutdown_timeout)
        with self._closing_on_os_signals(seconds, signal.SIGINT, signal.SIGTERM):
            yield from self._start()
            try:
                for engine in self._engines():
                    yield from engine.wait()
            except BaseException:
                yield from self._close(seconds)
                raise

    @contextmanager
    def _closing_on_os_signals(self, seconds: float | None, *numbers: int) -> Iterator[None]:
        received: list[int] = []

        def on_signal(number: int, frame: object) -> None:
            for engine in self._engines():
                engine.stop(0 if received else seconds)
            if not received:
                logger.info("finishing active jobs; signal again to release them now")
            received.append(number)
            self._was_told_to_exit = True

        is_main = threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, on_signal) for number in numbers if is_main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler or signal.SIG_DFL)


def _no_sql(step: Statement) -> Rows:
    raise ConveyorError(f"a worker's lifecycle only waits, but it ran {step.sql!r}")


async def _no_sql_async(step: Statement) -> Rows:
    return _no_sql(step)


class Lifecycle(BaseLifecycle):
    _is_blocking = True

    def start(self) -> None:
        """Start working in the background. Raises if the database cannot be used."""
        drive(self._start(), _no_sql)

    def run(self, shutdown_timeout: Duration | None = SHUTDOWN_TIMEOUT) -> None:
        """Work until closed. SIGTERM or SIGINT closes gracefully, and a second one at once."""
        drive(self._run(shutdown_timeout), _no_sql)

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

    async def run(self, shutdown_timeout: Duration | None = SHUTDOWN_TIMEOUT) -> None:
        """Work until closed. SIGTERM or SIGINT closes gracefully, and a second one at once."""
        await drive_async(self._run(shutdown_timeout), _no_sql_async)

    async def close(self, timeout: Duration | None = SHUTDOWN_TIMEOUT) -> None:
        """Stop claiming and wait for active jobs. After `timeout`, release them unspent."""
        await drive_async(self._close(timeout), _no_sql_async)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()
