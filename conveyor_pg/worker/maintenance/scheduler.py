"""Adds the job of each schedule that is due."""

import logging
from time import monotonic

from conveyor_pg._ops import Op, schedules
from conveyor_pg._ops.schedules.timing import Timing
from conveyor_pg.errors import InvalidValue

logger = logging.getLogger("conveyor_pg.worker")

_BATCH = 1000
_LOOK_BACK_INTERVAL = 5.0


class Scheduler:
    """A schedule whose timing this worker cannot read stays due, as a newer worker may read it.

    Those gather at the head of the due schedules, so the worker reads on from the last of them. Now
    and then it looks from the head again, for any schedule that has been saved among them.
    """

    def __init__(self, queue_name: str) -> None:
        self._queue_name = queue_name
        self._last_unusable: schedules.Tick | None = None
        self._look_back_at = 0.0
        self._logged: set[Timing] = set()

    def __call__(self) -> Op[bool]:
        if monotonic() >= self._look_back_at:
            self._last_unusable = None
        due = yield from schedules.get_due_ticks(self._queue_name, self._last_unusable, _BATCH)
        usable = []
        for tick in due:
            try:
                usable.append((tick, tick.timing.next_tick(tick.due_at, tick.now)))
            except InvalidValue as error:
                self._step_over(tick, error)
        has_fired = bool(usable) and (yield from schedules.fire(self._queue_name, usable))
        return has_fired or (len(due) == _BATCH and len(usable) < _BATCH)

    def _step_over(self, tick: schedules.Tick, error: InvalidValue) -> None:
        self._last_unusable, self._look_back_at = tick, monotonic() + _LOOK_BACK_INTERVAL
        if tick.timing not in self._logged:
            self._logged.add(tick.timing)
            logger.error(
                "the schedule %r in %r, and any with its timing, cannot run here: %s",
                tick.key,
                self._queue_name,
                error,
            )
