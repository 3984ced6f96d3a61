"""Sleep locks, which tell producers that a worker is waiting to be notified.

A producer notifies only while someone holds the queue's sleep lock (see `wake` in the schema).
When a worker runs out of jobs, the listener makes sure that the lock is held, by this process or
another. It then wakes the worker for one more claim, because a job may have committed before the
lock was taken. From then on, every commit notifies. Only the workers on watch take part: see `watch`.
"""

import time
from collections.abc import Callable, Iterable

from conveyor_pg._ops import Op, statement

# PostgreSQL commits transactions that notify one at a time, across the whole cluster. So when
# notifications come closer together than this, the lock is released, and the workers poll until
# it is taken again.
_STREAM_GAP = 0.02
_LONGEST_RETRY = 0.05
_KEEP = 0.1  # A lock is kept for this long after waking, so that a quick job costs no handover.
_RECHECK = 2.0  # how often to try a lock that another process holds, in case it has died


class Sleeper:
    """One queue of one worker, as the listener sees it.

    The worker's thread calls `sleep` and `stay_awake`. The listener's thread calls `on_wake` when
    there may be work, and `on_cancel` when someone has cancelled a running job of this queue.
    """

    def __init__(
        self, queue_name: str, on_wake: Callable[[], None], on_cancel: Callable[[], None]
    ) -> None:
        self.queue_name, self.on_wake = queue_name, on_wake
        self.on_change: Callable[[], None] = lambda: None  # asks the listener for a round
        self.on_cancel = on_cancel
        self.keep_lock_until = 0.0
        self.is_asleep = False
        # True once it has been woken with the lock held. That claim finds every earlier job, and
        # every later job notifies, so it can miss none.
        self.is_caught_up = False
        self.found_work = False  # The worker sets this when a claim returns jobs.

    def sleep(self) -> None:
        if not self.is_asleep or (self.found_work and not self.is_caught_up):
            self.is_caught_up = False
            self.is_asleep = True
            self.on_change()

    def stay_awake(self) -> None:
        if self.is_asleep:
            self.keep_lock_until = time.monotonic() + _KEEP
            self.is_asleep = False
            self.on_change()


class _SleepLock:
    def __init__(self) -> None:
        self.is_ours = False
        self.is_held = False  # Some process holds it, and our sleepers rely on that.
        self.try_at = 0.0
        self.retry_delay = 0.0
        self.notified_at = 0.0

    def back_off(self) -> None:
        self.is_held = False
        self.retry_delay = min(_LONGEST_RETRY, self.retry_delay * 2 or 0.001)
        self.try_at = time.monotonic() + self.retry_delay


class SleepLocks:
    """The sleep locks of one listening connection."""

    def __init__(self, sleepers: Callable[[], Iterable[Sleeper]]) -> None:
        self._sleepers = sleepers
        self._locks: dict[str, _SleepLock] = {}

    def _asleep_on(self, queue_name: str) -> list[Sleeper]:
        return [s for s in self._sleepers() if s.is_asleep and s.queue_name == queue_name]

    def on_jobs(self, queue_name: str) -> bool:
        """Wakes the queue's sleepers. Returns whether `update` must run, to release the lock."""
        lock, now = self._locks.get(queue_name), time.monotonic()
        is_stream = lock is not None and lock.is_held and now - lock.notified_at < _STREAM_GAP
        if lock is not None:
            lock.notified_at = now
            if is_stream:
                lock.back_off()
        for sleeper in self._asleep_on(queue_name):
            sleeper.is_caught_up &= not is_stream
            sleeper.on_wake()
        return is_stream

    def on_handover(self, queue_name: str) -> bool:
        """Another process released the lock. Returns whether `update` must run, to take it."""
        lock = self._locks.get(queue_name)
        if lock is None or lock.is_ours or not lock.is_held:
            return False
        lock.is_held, lock.try_at = False, 0
        return True

    def update(self) -> Op[float]:
        """Holds the locks of just the queues that have a sleeper. Returns when to call it again."""
        for sleeper in self._sleepers():
            lock = self._locks.setdefault(sleeper.queue_name, _SleepLock())
            if sleeper.found_work:  # Waking paid off, so take the lock again without delay.
                sleeper.found_work, lock.retry_delay = False, 0
                if not lock.is_held:
                    lock.try_at = 0
        wanted = {sleeper.queue_name for sleeper in self._sleepers() if sleeper.is_asleep}
        now = time.monotonic()
        just_woken = [s for s in self._sleepers() if not s.is_asleep and s.keep_lock_until > now]
        kept = wanted | {sleeper.queue_name for sleeper in just_woken}
        for queue_name in self._locks.keys() - kept:
            self._locks[queue_name].is_held, self._locks[queue_name].try_at = False, 0

        if unwanted := [
            name for name, lock in self._locks.items() if lock.is_ours and not lock.is_held
        ]:
            for queue_name in unwanted:
                self._locks[queue_name].is_ours = False
            yield statement("sessions/hand_over_sleep_locks", queues=unwanted)

        waiting = {name: self._locks[name] for name in wanted if not self._locks[name].is_ours}
        if due := [name for name, lock in waiting.items() if lock.try_at <= time.monotonic()]:
            yield from self._take(due)

        for sleeper in self._sleepers():
            lock = self._locks.setdefault(sleeper.queue_name, _SleepLock())
            if sleeper.is_asleep and not sleeper.is_caught_up and lock.is_held:
                sleeper.is_caught_up = True
                sleeper.on_wake()
        tries = [lock.try_at for lock in waiting.values() if not lock.is_ours]
        return min(tries + [sleeper.keep_lock_until for sleeper in just_woken], default=1e18)

    def _take(self, queue_names: list[str]) -> Op[None]:
        # Marked before the call, so that a handover which arrives with the reply is not missed.
        was_held = {name: self._locks[name].is_held for name in queue_names}
        for name in queue_names:
            self._locks[name].is_held = True
            self._locks[name].try_at = time.monotonic() + _RECHECK
        for queue_name, is_ours in (
            yield statement("sessions/take_sleep_locks", queues=queue_names)
        ):
            # `is_ours` is False if another listener holds the lock, and None if nobody got it.
            lock = self._locks[queue_name]
            lock.is_ours = bool(is_ours)
            if is_ours:
                lock.is_held = True
            elif is_ours is None:  # A producer is committing, and will not notify.
                lock.back_off()
            if is_ours is not False or not was_held[queue_name] or not lock.is_held:
                for sleeper in self._asleep_on(queue_name):
                    sleeper.is_caught_up = lock.is_held
                    sleeper.on_wake()
