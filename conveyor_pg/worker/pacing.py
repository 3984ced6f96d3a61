"""Decides when a worker next calls the database, and where its claim starts to look.

It reads no clock and does no I/O: every time is given to it, in seconds on one monotonic clock.
"""

import math
from typing import NamedTuple

from conveyor_pg._ops.claim import Claim, Fetched, Turns

# An older job that comes back lies behind the cursor, and is passed over for at most this long.
CURSOR_LIFETIME = 0.1
# Where a fetch from the head is slow, the cursor lasts longer, so that those take a twentieth of the time.
_LIFETIME_PER_COST, _LONGEST_LIFETIME = 19, 1.0
# After a claim of several jobs, more are likely. Polling for this long spares producers a NOTIFY.
BUSY_PERIOD = 0.02
CHORE_RECHECK = 0.25
_LONGEST_STRIDE = 1_000_000
_SHORTEST_POLL, _LONGEST_POLL = 0.001, 0.05


class Rest(NamedTuple):
    """What to do until the next fetch."""

    until: float
    wants_notify: bool | None
    """Whether producers should wake this worker. None leaves that as it is."""


class Pacing:
    def __init__(self, poll_interval: float) -> None:
        self._poll_interval = poll_interval
        self.turns: Turns | None = None
        self.stride = 0  # how far apart the ids of the last jobs were, or 0 if that is not known
        self._cursor: Claim | None = None
        self._cursor_expires_at = 0.0
        self._next_due = math.inf
        self._busy_until = 0.0
        self._was_idle = False
        self._last_poll = 0.0
        self._began_at = 0.0
        self._cost_with_cursor, self._cost_from_head = math.inf, 0.0

    def drop_cursor(self) -> None:
        """Something has changed, so the next fetch starts at the head of the queue."""
        self._cursor_expires_at = 0

    def before_overlap(self, now: float) -> Claim | None:
        """Returns the cursor for a fetch that overlaps another, or None if there must be no such fetch."""
        self._began_at = now
        return self._cursor if now < min(self._cursor_expires_at, self._next_due) else None

    def before_fetch(self, now: float) -> Claim | None:
        """Returns the cursor: the last job claimed, or None to start at the head.

        Only a fetch from the head also looks for delayed jobs and chores that are due.
        """
        if now >= self._cursor_expires_at or now >= self._next_due:
            self._cursor, self._cursor_expires_at = None, math.inf
        if self.turns is not None and self._cursor is None:
            self.turns.cursor = None
        self._began_at = now
        return self._cursor

    def after_fetch(self, now: float, slots: int, fetched: Fetched) -> Rest:
        self._time_the_cursor(now, now - self._began_at)
        if fetched.next_due is not None:
            self._next_due = now + fetched.next_due
        if fetched.check_due is not None:
            self._next_due = min(self._next_due, now + max(fetched.check_due, _SHORTEST_POLL))
        if self.turns is not None or fetched.ticket_cursor is not None:
            self.turns = Turns(fetched.ticket_cursor)
        if fetched.has_expired_backlog:
            self.drop_cursor()
        if fetched.chores_due:
            # If another worker does them, nobody tells us when they are next due.
            self._next_due = min(self._next_due, now + CHORE_RECHECK)
        until, wants_notify = self._choose_rest(now, slots, fetched)
        self._was_idle = wants_notify is True
        return Rest(min(until, self._next_due), wants_notify)

    def _time_the_cursor(self, now: float, cost: float) -> None:
        if self._cursor is not None:
            self._cost_with_cursor = cost
            return
        # One slow fetch may be chance, so it takes two.
        extra = min(cost, self._cost_from_head) - self._cost_with_cursor
        self._cost_from_head = cost
        lifetime = max(CURSOR_LIFETIME, min(_LIFETIME_PER_COST * extra, _LONGEST_LIFETIME))
        self._cursor_expires_at = min(self._cursor_expires_at, now + lifetime)

    def _choose_rest(self, now: float, slots: int, fetched: Fetched) -> tuple[float, bool | None]:
        claims = fetched.claims
        if claims is None:  # A pause is committing, or the lease needs renewing.
            return now + self._next_poll(), None
        if claims:
            self._last_poll = 0
        if len(claims) > 1 and fetched.throttled_for is None:
            self._busy_until = now + BUSY_PERIOD
        if len(claims) == slots == 1 and self._was_idle:
            # One job is no sign of a backlog, and to stop sleeping would cost two more fetches.
            return now + self._poll_interval, None
        if len(claims) == slots:  # No slot is free, so the next event is a job that finishes.
            last, self._cursor = self._cursor, self._cursor_after(claims)
            if last is not None and self._cursor is not None and slots:
                # It follows a wider gap at once, and a narrower one slowly.
                stride = min(-((last.id - self._cursor.id) // slots), _LONGEST_STRIDE)
                self.stride = max(stride, self.stride * 7 // 8)
            return now + self._poll_interval, False
        if self._cursor is not None:  # Before resting, look once from the head.
            self._cursor = None
            return now, None
        if now < self._busy_until or fetched.throttled_for == 0:
            return now + self._next_poll(), False
        self._last_poll = 0
        return now + min(self._poll_interval, fetched.throttled_for or math.inf), True

    def _cursor_after(self, claims: list[Claim]) -> Claim | None:
        """A job that has a group says nothing of where those that have none are up to."""
        for claim in reversed(claims):
            if self.turns is None or claim.group is None:
                return claim
        return self._cursor or (claims[-1] if claims else None)

    def _next_poll(self) -> float:
        """Each poll that finds nothing doubles the wait before the next."""
        self._last_poll = min(_LONGEST_POLL, self._last_poll * 2 or _SHORTEST_POLL)
        return self._last_poll
