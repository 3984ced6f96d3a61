"""Counts a worker's room. It claims only for free slots, so no job waits where a pause misses it."""

from conveyor_pg.worker.attempt import Attempt
from conveyor_pg.worker.executors import Call


class Slots:
    """Each call of a handler fills one slot, however many jobs it has."""

    def __init__(self, concurrency: int) -> None:
        self._concurrency = concurrency
        self.calls: dict[Call, None] = {}  # in the order that they began
        self.overdue_since: dict[Call, float] = {}  # calls that are past their timeout
        self.unready = 0  # slots whose child process is still starting
        self.fault: Exception | None = None  # why no child process could start, while there is none
        # The engine sets these two, from any thread.
        self.is_paused = False
        self.is_closing = False

    @property
    def is_accepting(self) -> bool:
        return not (self.is_closing or self.is_paused)

    def count_free(self, unrecorded: int) -> int:
        """A finished job is active until its outcome is recorded, so it keeps a slot that long."""
        taken = len(self.calls) + unrecorded + self.unready
        return max(0, self._concurrency - taken) if self.is_accepting else 0

    def count_overdue(self, since: float) -> int:
        """How many calls were already past their timeout at that time."""
        return sum(moment <= since for moment in list(self.overdue_since.values()))

    def running(self) -> list[tuple[Call, Attempt]]:
        return [(call, attempt) for call in list(self.calls) for attempt in call.attempts]
