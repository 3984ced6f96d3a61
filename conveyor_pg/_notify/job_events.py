"""Lifecycle events. Jobs notify only while a row in `watchers` says that someone is listening."""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable

import msgspec

from conveyor_pg._notify.subscription import Subscription
from conveyor_pg._ops import Op, Statement, statement
from conveyor_pg._sql import JOB_EVENTS_CHANNEL, Schema
from conveyor_pg.values.events import JobChange

_RENEW_SECONDS = 3.0  # A row in `watchers` expires after 10 s.
_decode = msgspec.json.Decoder(JobChange).decode


class JobSubscription(Subscription):
    job_id: int | None = None  # None means every job of the queue.


class Watchers:
    """Keeps one listening connection's rows in `watchers` in step with its job subscriptions."""

    def __init__(self, schema: Schema, subscriptions: Callable[[], list[JobSubscription]]) -> None:
        # Job events have their own channel, so that only listeners that want them receive them.
        self.channel = schema.render(JOB_EVENTS_CHANNEL)
        self._subscriptions = subscriptions
        self._id = secrets.token_hex(8)
        self._registered: dict[tuple[str | None, int | None], list[JobSubscription]] = {}
        self._renew_at = 0.0

    def update(self) -> Op[None]:
        wanted = defaultdict(list)
        for subscription in self._subscriptions():
            wanted[subscription._target.queue_name, subscription.job_id].append(subscription)
        before, self._registered = self._registered, dict(wanted)
        if bool(wanted) != bool(before):
            yield Statement(f"{'listen' if wanted else 'unlisten'} {self.channel}", {})
        if wanted.keys() != before.keys() or (wanted and time.monotonic() >= self._renew_at):
            self._renew_at = time.monotonic() + _RENEW_SECONDS
            by_queue = defaultdict(list)
            for queue_name, job_id in wanted:
                by_queue[queue_name].append(job_id)
            rows = [
                {"queue_name": q, "job_ids": None if None in ids else ids}
                for q, ids in by_queue.items()
            ]
            yield statement(
                "sessions/set_watchers",
                listener=self._id,
                watchers=msgspec.json.encode(rows).decode(),
            )

    def recipients(self, payload: str) -> list[tuple[JobSubscription, JobChange]]:
        """Decodes a notification, and pairs it with each subscription that wants it."""
        change = _decode(payload)
        keys = (change.queue_name, None), (change.queue_name, change.job_id)
        return [(s, change) for key in keys for s in self._registered.get(key, ())]
