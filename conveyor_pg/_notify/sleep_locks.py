"""The sleeper's half of a wake-up.

A producer notifies only while someone holds the queue's sleep lock (see `wake` in the
schema). A worker that runs out of jobs sets its alarm. The listener then makes sure that the lock
is held, here or by another process, and rings the alarm once, because a job may have committed in
between. From then on every commit notifies.
"""

import time
from collections.abc import Callable, Iterable

from conveyor_pg._ops import Op, statement

# Notifications closer together than this are a stream, and notifying commits are serialised
# across the whole cluster. So the lock is let go, and the workers poll until it is taken again.
_STREAM_GAP = 0.02
_LONGEST_RETRY = 0.05
_RECHECK = 2.0  # how often to see whether another process's hold on the lock has died with it


class Sleeper:
    """One worker's alarm. The worker's thread sets and clears it; the listener's rings it."""

    def __init__(
        self, queue_name: str, on_wake: Callable[[], None], on_cancel: Callable[[], None]
    ) -> None:
        self.queue_name, self.on_wake = queue_name, on_wake
        self.on_change: Callable[[], None] = lambda: None
        self.on_cancel = on_cancel  # of a running job in this queue
        self.is_asleep = False
        self.is_covered = False  # rung since the lock was last known to be held
        self.found_work = False

    def sleep(self) -> None:
        if not self.is_asleep or (self.found_work and not self.is_covered):
            self.is_covered = False
            self.is_asleep = True
            self.on_change()

    def stay_awake(self) -> None:
        if self.is_asleep:
            self.is_asleep = False
            self.on_change()


class _SleepLock:
    def __init__(self) -> None:
        self.is_ours = False
        self.is_held = False  # by anyone, and we are relying on it
        self.try_at = 0.0
        self.retry_delay = 0.0
        self.notified_at = 0.0

    def back_off(self) -> None:
        self.is_held = False
        self.retry_delay = min(_LONGEST_RETRY, self.retry_delay * 2 or 0.001)
        self.try_at = time.monotonic() + self.retry_delay


class SleepLocks:
    """The sleep locks of one listening connection."""

    def __init__(self, alarms: Callable[[], Iterable[Sleeper]]) -> None:
        self._alarms = alarms
        self._locks: dict[str, _SleepLock] = {}

    def _sleepers(self, queue_name: str) -> list[Sleeper]:
        return [a for a in self._alarms() if a.is_asleep and a.queue_name == queue_name]

    def on_jobs(self, queue_name: str) -> bool:
        """A producer notified. Returns whether a round is needed."""
        lock, now = self._locks.get(queue_name), time.monotonic()
        is_stream = lock is not None and lock.is_held and now - lock.notified_at < _STREAM_GAP
        if lock is not None:
            lock.notified_at = now
            if is_stream:
                lock.back_off()
        for alarm in self._sleepers(queue_name):
            alarm.is_covered &= not is_stream
            alarm.on_wake()
        return is_stream

    def on_handover(self, queue_name: str) -> bool:
        """The holder let go, so jobs may now commit unannounced."""
        lock = self._locks.get(queue_name)
        if lock is None or lock.is_ours or not lock.is_held:
            return False
        lock.is_held, lock.try_at = False, 0
        return True

    def update(self) -> Op[float]:
        """Takes and lets go of locks to match the alarms. Returns when to be called again."""
        for alarm in self._alarms():
            lock = self._locks.setdefault(alarm.queue_name, _SleepLock())
            if alarm.found_work:  # waking was worthwhile, so go straight back to being woken
                alarm.found_work, lock.retry_delay = False, 0
                if not lock.is_held:
                    lock.try_at = 0
        wanted = {alarm.queue_name for alarm in self._alarms() if alarm.is_asleep}
        for queue_name in self._locks.keys() - wanted:
            self._locks[queue_name].is_held, self._locks[queue_name].try_at = False, 0

        if spare := [name for name, lock in self._locks.items() if lock.is_ours > lock.is_held]:
            for queue_name in spare:
                self._locks[queue_name].is_ours = False
            yield statement("sessions/hand_over_sleep_locks", queues=spare)

        waiting = {name: self._locks[name] for name in wanted if not self._locks[name].is_ours}
        if due := [name for name, lock in waiting.items() if lock.try_at <= time.monotonic()]:
            yield from self._take(due)

        for alarm in self._alarms():
            lock = self._locks.setdefault(alarm.queue_name, _SleepLock())
            if alarm.is_asleep and not alarm.is_covered and lock.is_held:
                alarm.is_covered = True
                alarm.on_wake()
        return min((lock.try_at for lock in waiting.values() if not lock.is_ours), default=1e18)

    def _take(self, queue_names: list[str]) -> Op[None]:
        # Marked before the call, so that a handover which arrives with the reply is not missed.
        was_held = {name: self._locks[name].is_held for name in queue_names}
        for name in queue_names:
            self._locks[name].is_held = True
            self._locks[name].try_at = time.monotonic() + _RECHECK
        for queue_name, is_ours in (
            yield statement("sessions/take_sleep_locks", queues=queue_names)
        ):
            lock = self._locks[queue_name]
            lock.is_ours = bool(is_ours)
            if is_ours:
                lock.is_held = True
            elif is_ours is None:  # a producer is committing and will not notify
                lock.back_off()
            if is_ours is not False or not was_held[queue_name] or not lock.is_held:
                for alarm in self._sleepers(queue_name):
                    alarm.is_covered = lock.is_held
                    alarm.on_wake()
