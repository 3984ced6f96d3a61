"""Deletes the old entries that handlers and breakers have left in the pause history."""

from time import monotonic

from conveyor_pg._ops import Op
from conveyor_pg._ops.pauses import prune_history

_LOOK_BACK_INTERVAL = 3600.0


class HistoryPruner:
    """Some old entries must stay until a later one replaces them, so it reads those only hourly."""

    def __init__(self) -> None:
        self._last_id = 0
        self._look_back_at = 0.0

    def __call__(self) -> Op[bool]:
        if monotonic() >= self._look_back_at:
            self._last_id, self._look_back_at = 0, monotonic() + _LOOK_BACK_INTERVAL
        before = self._last_id
        self._last_id = yield from prune_history(before)
        return self._last_id != before
