"""Pause events for subscribers. They are read from the history; NOTIFY only says when to look."""

import time
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from conveyor_pg._notify.subscription import Dispatcher, Subscription
from conveyor_pg._ops import Op, Statement, statement
from conveyor_pg._ops.pauses import get_changes, get_history_id_at, get_worker_changes
from conveyor_pg.values.events import PauseEvent
from conveyor_pg.values.pauses import PauseChange
from conveyor_pg.values.target import Target

_PAGE = 1000


class PauseSubscription(Subscription):
    """A subscriber to the changes that are made after it subscribed."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._created = time.monotonic()
        self._since: datetime | None = None  # `_created` on the database's clock, once it is known

    def _wants(self, change: PauseChange) -> bool:
        is_new = self._since is not None and change.happened_at >= self._since
        return is_new and self._target.overlaps(Target.of(change))


class WorkerFollower(NamedTuple):
    """A worker that wants to hear when it is paused or resumed from outside."""

    worker_id: str
    on_change: Callable[[PauseChange], None]


class HistoryReader:
    """Reads new entries of the pause history, and sends them to subscribers as events."""

    def __init__(
        self,
        subscriptions: Callable[[], list[PauseSubscription]],
        followers: Callable[[], list[WorkerFollower]],
        dispatcher: Dispatcher,
    ) -> None:
        self._subscriptions, self._dispatcher = subscriptions, dispatcher
        self._last_id = 0
        self._followers = followers
        self._followed_to: int | None = None

    def catch_up(self) -> Op[tuple[bool, float | None]]:
        """Returns whether any pause changed, and the seconds until one next expires."""
        [(removed_some, newest_id, next_expiry)] = yield statement("pauses/check_pauses")
        # Anyone who subscribes after this line wants only changes that are newer than `newest_id`.
        subscriptions = self._subscriptions()
        yield from _find_start_times([s for s in subscriptions if s._since is None])
        yield from self._tell_workers(newest_id)
        has_changed = newest_id != self._last_id
        if has_changed and subscriptions:
            yield from self._publish_up_to(newest_id, subscriptions)
        self._last_id = newest_id
        return has_changed, 0 if removed_some else next_expiry

    def _tell_workers(self, newest_id: int) -> Op[None]:
        """A worker waits for one reading before it takes its lease, so nothing earlier is about it."""
        followers = dict(self._followers())
        if followers and self._followed_to is not None and newest_id > self._followed_to:
            changes = yield from get_worker_changes(list(followers), self._followed_to, newest_id)
            for change in changes:
                followers[change.worker_id or ""](change)
        self._followed_to = newest_id

    def _publish_up_to(self, newest_id: int, subscriptions: list[PauseSubscription]) -> Op[None]:
        if not self._last_id:
            since = min(s._since for s in subscriptions if s._since is not None)
            self._last_id = yield from get_history_id_at(since)
        while self._last_id < newest_id and (
            page := (yield from get_changes(self._last_id, _PAGE))
        ):
            for change in page:
                if change.id <= newest_id and change.action != "changed" and not change.worker_id:
                    self._publish(change, subscriptions)
            self._last_id = min(page[-1].id, newest_id)

    def _publish(self, change: PauseChange, subscriptions: list[PauseSubscription]) -> None:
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
            group=change.group,
        )
        for subscription in subscriptions:
            if subscription._wants(change):
                self._dispatcher.deliver(subscription, event)


def _find_start_times(subscriptions: list[PauseSubscription]) -> Op[None]:
    """Works out when each subscription began on the database's clock, which dates the history.

    Subscribing does no I/O, so this is done afterwards. A slow reply makes the estimate early,
    never late, so the latest of a few estimates is the best.
    """
    samples = []
    for _ in range(5 if subscriptions else 0):
        [(now,)] = yield Statement("select clock_timestamp()", {})
        samples.append((now, time.monotonic()))
    for subscription in subscriptions:
        subscription._since = max(
            now - timedelta(seconds=read_at - subscription._created) for now, read_at in samples
        )
