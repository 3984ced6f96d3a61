"""Pause events for subscribers. They are read from the history; NOTIFY only says when to look."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timedelta

from conveyor_pg._checks import ALL
from conveyor_pg._event_loop import call_on
from conveyor_pg._ops import Op, Statement, statement
from conveyor_pg._ops.pauses import get_changes
from conveyor_pg.values.events import Listener, PauseEvent, call_listener
from conveyor_pg.values.pauses import PauseChange

_THREAD_NAME = "conveyor-events"


class Subscription:
    """What `store.subscribe` returns. `close()` ends it, as does leaving its `with` block."""

    def __init__(
        self,
        queue_name: str,
        listener: Listener,
        loop: asyncio.AbstractEventLoop | None,
        leave: Callable[["Subscription"], object],
    ) -> None:
        self._queue_name, self._listener = queue_name, listener
        self._loop, self._leave = loop, leave
        self._created = time.monotonic()
        self._since: datetime | None = None  # the same moment on the database's clock
        self._is_closed = False

    def close(self) -> None:
        """Stop hearing events. It is harmless to repeat."""
        self._is_closed = True
        self._leave(self)

    def __enter__(self) -> "Subscription":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _wants(self, change: PauseChange) -> bool:
        return (self._since is not None and change.happened_at >= self._since) and (
            change.queue_name is None or self._queue_name in (ALL, change.queue_name)
        )

    def _deliver(self, event: object) -> None:
        if not self._is_closed:
            call_listener(self._listener, event)


def on_events_thread() -> bool:
    return threading.current_thread().name.startswith(_THREAD_NAME)


class Feed:
    def __init__(self, subscriptions: Callable[[], list[Subscription]]) -> None:
        self._subscriptions = subscriptions
        self._last_id = 0
        # Listeners get a thread of their own, so that a slow one delays no wake-up.
        self._thread = ThreadPoolExecutor(1, _THREAD_NAME)

    def after_listeners(self, callback: Callable[..., object], *args: object) -> None:
        with suppress(RuntimeError):  # the interpreter is exiting
            self._thread.submit(callback, *args)

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def catch_up(self) -> Op[tuple[bool, float | None]]:
        """Returns whether any pause changed, and the seconds until one next expires."""
        [(removed_some, newest_id, next_expiry)] = yield statement("pauses/check_pauses")
        # Read after the query: a later subscriber can only care about later changes.
        subscriptions = self._subscriptions()
        yield from _find_start_times([s for s in subscriptions if s._since is None])
        has_changed = newest_id != self._last_id
        if has_changed and subscriptions:
            since = min(s._since for s in subscriptions if s._since is not None)
            for change in (yield from get_changes(self._last_id, since)):
                if change.id <= newest_id and change.action != "changed" and not change.worker_id:
                    self._publish(change, subscriptions)
        self._last_id = newest_id
        return has_changed, 0 if removed_some else next_expiry

    def _publish(self, change: PauseChange, subscriptions: list[Subscription]) -> None:
        event = PauseEvent(
            "queue:resumed" if change.action == "expired" else f"queue:{change.action}",
            change.queue_name,
            change.job_name,
            change.hold,
            change.reason,
            change.actor,
            change.happened_at,
            expired=change.action == "expired",
            still_held=change.still_held,
            detail=change.detail,
        )
        for subscription in subscriptions:
            if subscription._wants(change):
                self.deliver(subscription, event)

    def deliver(self, subscription: Subscription, event: object) -> None:
        if subscription._loop is None:
            self.after_listeners(subscription._deliver, event)
        else:
            call_on(subscription._loop, subscription._deliver, event)


def _find_start_times(subscriptions: list[Subscription]) -> Op[None]:
    """Subscribing does no I/O, yet counts from that moment: date it on the database's clock.

    A slow reply makes the date early, never late, so the latest of a few samples is the best.
    """
    samples = []
    for _ in range(5 if subscriptions else 0):
        [(now,)] = yield Statement("select clock_timestamp()", {})
        samples.append((now, time.monotonic()))
    for subscription in subscriptions:
        subscription._since = max(
            now - timedelta(seconds=read_at - subscription._created) for now, read_at in samples
        )
