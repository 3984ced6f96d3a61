"""Keeps a process that a handler forks, as `multiprocessing.Pool` does, from acting as the worker."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

depth = 0
"""How many forks lie between the first process and this one."""

_replaced: list[dict[int, Any]] = []  # the signal handlers that each `handling` has set aside
_forking = threading.local()


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handles these signals inside the block, in this process only, if this is the main thread."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _replaced.append(previous := {number: signal.signal(number, handler) for number in numbers})
    try:
        yield
    finally:
        _restore(previous)
        with suppress(ValueError):  # A child has already forgotten it.
            _replaced.remove(previous)


def end_child(error: BaseException | None) -> NoReturn:
    """Ends a child that has left its handler, as if that handler were the whole program."""
    status = error.code if isinstance(error, SystemExit) else int(error is not None)
    try:
        if not isinstance(status, int | None):
            print(status, file=sys.stderr)
        elif error is not None and not isinstance(error, SystemExit):
            traceback.print_exception(error)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status or 0 if isinstance(status, int | None) else 1)


def _restore(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler or signal.SIG_DFL)


def _before_fork() -> None:
    # Python drops a signal that reaches a child before its hooks have run, so it is made to wait.
    numbers = [number for handlers in _replaced for number in handlers]
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    global depth
    depth += 1
    while _replaced:
        _restore(_replaced.pop())
    _unblock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_unblock, after_in_child=_in_child)
