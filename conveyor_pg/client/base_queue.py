"""What `Queue` and `AsyncQueue` have in common: everything that does no I/O."""

from typing import Any, ClassVar, Generic, TypeVar, Unpack

from conveyor_pg import _checks
from conveyor_pg._notify.subscription import Subscription
from conveyor_pg._ops.enqueue.encoding import check_options
from conveyor_pg._ops.schedules import QueueSchedules
from conveyor_pg.client.async_store import AsyncStore
from conveyor_pg.client.store import Store, check_store
from conveyor_pg.values.events import Events, Listener, PauseEvent, call_listener
from conveyor_pg.values.job import Job
from conveyor_pg.values.options import JobOptions
from conveyor_pg.values.target import Target

_HISTORY_EVENTS = ("paused", "resumed", "limit", "ramp", "canary", "breaker")
_Store = TypeVar("_Store", Store, AsyncStore)
_L = TypeVar("_L", bound=Listener)


class QueueEvents(Events):
    """A queue's events.

    Those in the pause history come from every process. `waiting` and `delayed` come only from
    this object's own adds.
    """

    def __init__(self, queue_name: str, store: Store | AsyncStore) -> None:
        super().__init__(*_HISTORY_EVENTS, "waiting", "delayed")
        self._queue_name, self._store = queue_name, store
        self._subscriptions: list[tuple[str, Listener, Subscription]] = []

    def on(self, type: str, listener: _L) -> _L:
        def relay(event: PauseEvent) -> None:
            if event.type == f"queue:{type}":
                call_listener(listener, event)

        super().on(type, listener)
        if type in _HISTORY_EVENTS and not self._subscribed(type, listener):
            subscription = self._store.subscribe(self._queue_name, relay)
            self._subscriptions.append((type, listener, subscription))
        return listener

    def off(self, type: str, listener: Listener) -> None:
        super().off(type, listener)
        if subscription := self._subscribed(type, listener):
            subscription.close()

    def _subscribed(self, type: str, listener: Listener) -> Subscription | None:
        self._subscriptions = [entry for entry in self._subscriptions if not entry[2]._is_closed]
        return next(
            (entry[2] for entry in self._subscriptions if entry[:2] == (type, listener)), None
        )


class BaseQueue(Generic[_Store]):
    _store_type: ClassVar[type]
    name: str
    store: _Store
    events: Events

    def __init__(self, name: str, *, store: _Store, **defaults: Unpack[JobOptions]) -> None:
        check_store(self, store, self._store_type)
        self.name = _checks.name("the queue's name", name)
        self.store = store
        self.events = QueueEvents(self.name, store)
        self._defaults = check_options(defaults)
        self._schedules = QueueSchedules(self.name, self._defaults)
        self._database, self._middleware = store._database, store.middleware

    def _target(self, job_name: str | None = None, group: str | None = None) -> Target:
        return Target.parse(self.name, job_name, group)

    def _emit_added(self, added: list[Job[Any]]) -> list[Job[Any]]:
        if self.events._listeners["waiting"] or self.events._listeners["delayed"]:
            for job in added:
                if not job.is_duplicate:
                    self.events._emit_job(job.state, job)
        return added

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}>"
