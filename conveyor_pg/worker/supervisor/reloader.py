"""Restarts the processes that run workers whenever a source file changes, for development."""

import logging
import os
import signal
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from importlib.util import cache_from_source
from multiprocessing.process import BaseProcess
from pathlib import Path

from conveyor_pg.errors import ConveyorError
from conveyor_pg.worker.supervisor.probes import SharedHealth, State
from conveyor_pg.worker.supervisor.processes import HUNG, Processes, Serve

logger = logging.getLogger("conveyor_pg.worker")

_TICK_MILLISECONDS = 100
_LIBRARY_FOLDERS = ("site-packages", "dist-packages", "node_modules")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


class Reloader(Processes):
    """A child that fails is not replaced before the next change, which may be what mends it."""

    def __init__(
        self, serve: Serve, on_exit: Callable[[int], None], folders: Sequence[Path], patience: float
    ) -> None:
        """A child that has not ended `patience` seconds after it was asked to is killed."""
        super().__init__(serve, on_exit)
        self._folders, self._patience = [folder.resolve() for folder in folders], patience

    def run(self, healths: Sequence[SharedHealth | None]) -> int:
        """Runs a process for each shared health until a signal comes, and returns the exit code."""
        self._stop_on_signals()
        try:
            with closing(_watch(self._folders)) as ticks:
                next(ticks)  # Watching has begun, so no child can read a file that changes unseen.
                logger.info("watching %s for changes", ", ".join(map(str, self._folders)))
                while not self._is_stopping:
                    for shared in healths:
                        self._spawn(shared)
                    changed = self._wait_for_change(ticks)
                    self._end_children()
                    _forget_bytecode(changed)
        finally:
            self._end_children()
        return 0

    def _wait_for_change(self, ticks: Iterator[list[Path]]) -> list[Path]:
        while not self._is_stopping:
            if changed := next(ticks):
                logger.info("%s has changed, so the workers will restart", changed[0])
                return changed
            for child in self._ended():
                shared = self._reap(child, "stopped")
                if self._is_stopping:
                    continue
                if child.exitcode == HUNG:
                    self._spawn(shared)
                else:
                    logger.warning(
                        "process %s exited with %s; save a file to start it again",
                        child.pid,
                        child.exitcode,
                    )
        return []

    def _end_children(self) -> None:
        if not self._is_stopping:  # Otherwise they have been told, and twice would mean "now".
            for child in self._children:
                child.terminate()
        kill_at = time.monotonic() + self._patience
        while self._children:
            time.sleep(0.02)
            for child in self._ended():
                self._reap(child, "starting")
            if time.monotonic() > kill_at:
                for child in self._children:
                    child.kill()

    def _reap(self, child: BaseProcess, state: State) -> SharedHealth | None:
        """Also ends whatever the child has started, or each restart could leave one more behind."""
        if child.pid is not None and hasattr(os, "killpg"):
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
        return super()._reap(child, state)


def _watch(folders: Sequence[Path]) -> Generator[list[Path], None, None]:
    """Yields the source files that have changed, or an empty list, several times a second."""
    try:
        import watchfiles
    except ModuleNotFoundError:
        raise ConveyorError('--reload needs watchfiles: pip install ".[reload]"') from None
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    try:
        # With a filter of its own, it would not yield for as long as other files kept changing.
        for changes in watchfiles.watch(
            *folders,
            watch_filter=None,
            rust_timeout=_TICK_MILLISECONDS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        ):
            paths = {Path(path) for _, path in changes if path.endswith(".py")}
            yield sorted(path for path in paths if any(_is_source(path, top) for top in folders))
    except (OSError, RuntimeError) as error:
        raise ConveyorError(
            f"cannot watch for changes: {error}. Name a smaller folder with --reload-dir, or set "
            "WATCHFILES_FORCE_POLLING=1"
        ) from None


def _is_source(path: Path, top: Path) -> bool:
    """Whether it is under `top`, and is neither hidden nor part of an environment there."""
    if not path.is_relative_to(top):
        return False
    inner = path.relative_to(top)
    if any(part.startswith(".") or part in _LIBRARY_FOLDERS for part in inner.parts):
        return False
    marks = (top / folder / mark for folder in inner.parents[:-1] for mark in _ENVIRONMENT_MARKS)
    return not any(mark.exists() for mark in marks)


def _forget_bytecode(sources: Sequence[Path]) -> None:
    """Python would trust it after an edit that kept the file's size, within the same second."""
    for source in sources:
        with suppress(OSError):
            Path(cache_from_source(source)).unlink()
