"""One of a worker's queues, with what the worker knows of it."""

from collections.abc import Callable

import msgspec

from conveyor_pg._notify.sleep_locks import Sleeper
from conveyor_pg._ops.claim import Fetched
from conveyor_pg.worker.maintenance import Chores
from conveyor_pg.worker.pacing import Pacing


class Source:
    sleeper: Sleeper
    chores: Chores

    def __init__(self, name: str, pacing: Pacing, wake_fetcher: Callable[[], None]) -> None:
        self.name, self.pacing = name, pacing
        self._wake_fetcher = wake_fetcher
        self.due_at = 0.0
        self.has_changed = False

    def look_from_the_head(self) -> None:
        """Something has changed in the database."""
        self.forget_position()
        self._wake_fetcher()

    def forget_position(self) -> None:
        self.pacing.drop_cursor()
        self.has_changed = True

    def rest(self, now: float, slots: int, fetched: Fetched) -> None:
        """Decides when to ask this queue again, and whether its producers should wake the worker."""
        if fetched.claims:
            self.sleeper.found_work = True
        self.due_at, wants_notify = self.pacing.after_fetch(now, slots, fetched)
        if wants_notify:
            self.sleeper.sleep()
        elif wants_notify is not None:
            self.sleeper.stay_awake()


class Reply(msgspec.Struct, gc=False):
    """What a fetch says of one queue."""

    source: Source
    room: int
    """The slots that the queue was offered, and one more for each of its jobs that joined a batch."""
    fetched: Fetched
