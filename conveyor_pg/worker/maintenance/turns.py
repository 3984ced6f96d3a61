"""Spares the rest of the fleet the periodic chores that one worker is already doing."""

from collections.abc import Callable
from time import monotonic

from conveyor_pg._ops import Op
from conveyor_pg._ops.workers import take_chore_turn

_INTERVALS_BEFORE_TAKEOVER = 1.5


class Turn:
    """Workers whose `name()` is the same must be able to do the same chores, with the same settings."""

    def __init__(self, worker_id: str, name: Callable[[], str], interval: float) -> None:
        self._worker_id, self._name, self._interval = worker_id, name, interval
        self._is_ours = self._has_failed = False
        self._ask_at = 0.0

    def take(self) -> Op[bool]:
        """Whether to do the chores now."""
        if self._has_failed:
            self._has_failed = False
            return True
        if monotonic() >= self._ask_at:
            patience = _INTERVALS_BEFORE_TAKEOVER * self._interval
            self._is_ours = yield from take_chore_turn(self._worker_id, self._name(), patience)
            self._ask_at = monotonic() + self._interval / 2
        return self._is_ours

    def on_fault(self) -> None:
        """It tries again without renewing its turn, so that a worker which fares better takes over."""
        self._has_failed = True
