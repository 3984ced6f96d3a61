"""Lets a process run only one job at a time of those that are on their last stall.

A job that kills its process stalls every job beside it too. This way only the culprit uses up its
last stall. While the turn is taken, the process's claims step over the other such jobs.
"""

import os
import threading
from collections.abc import Callable

_turn = threading.Lock()
on_free: set[Callable[[], None]] = set()
"""Each running worker's way to look again for the jobs that it has stepped over."""


def is_taken() -> bool:
    return _turn.locked()


def try_to_take() -> bool:
    return _turn.acquire(blocking=False)


def release() -> None:
    _turn.release()
    for wake in list(on_free):
        wake()


def _after_fork() -> None:
    global _turn
    _turn = threading.Lock()
    on_free.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
