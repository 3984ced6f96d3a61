"""The store's LISTEN connection: it wakes sleeping workers and delivers events."""

import logging
import random
import time
from concurrent.futures import Future

import psycopg

from conveyor_pg._db.dedicated import DedicatedConnection
from conveyor_pg._db.endpoint import Endpoint
from conveyor_pg._db.service import Service
from conveyor_pg._notify.job_events import JobSubscription, Watchers
from conveyor_pg._notify.pause_events import HistoryReader, PauseSubscription, WorkerFollower
from conveyor_pg._notify.pooler import GET_PID, has_own_session
from conveyor_pg._notify.sleep_locks import Sleeper, SleepLocks
from conveyor_pg._notify.subscription import Dispatcher, Subscription
from conveyor_pg._notify.watch import Candidate, Watch
from conveyor_pg._ops import Statement
from conveyor_pg._sql import Schema

logger = logging.getLogger("conveyor_pg")

_CHECK_INTERVAL = 1.0  # how often the pause history is read, even with no notification
_RESERVE_CHECK_INTERVAL = 30.0  # for a listener that leaves that to those on watch
# A worker in reserve looks this long after a notification, in case those on watch are frozen.
_SECOND_LOOK = (3.0, 5.0)
_EVERY_QUEUE = ("__all__", "")
# A resume sets off claims. Reading the history waits this long, so as not to compete with them.
_CHECK_DELAY = 0.003
_DEADLINE = 3.0
# A frozen process would keep its sleep locks, and so make every producer notify. The server
# therefore ends this session once it goes quiet. The regular check keeps a live one connected.
_LISTEN = (
    Statement("set idle_session_timeout = '5s'", {}),
    Statement("listen conveyor", {}),
)


class Listener(Service[Candidate | WorkerFollower | Subscription]):
    name = "listener"

    def __init__(self, endpoint: Endpoint, schema: Schema) -> None:
        super().__init__(DedicatedConnection(endpoint, schema, _DEADLINE, has_state=True))
        self._endpoint, self._schema = endpoint, schema
        self._dispatcher = Dispatcher()
        self._history = HistoryReader(self.pause_subscriptions, self._followers, self._dispatcher)
        self._watchers = Watchers(schema, self._job_subscriptions)
        self._locks: SleepLocks | None = None  # None behind a transaction pooler
        self._watch = Watch(self._candidates)
        self._second_looks: set[str] = set()
        self._check_at = self._checked_at = 0.0
        self._must_check = False
        self._has_warned = False

    def subscriptions(self) -> list[Subscription]:
        return [member for member in self.members if isinstance(member, Subscription)]

    def pause_subscriptions(self) -> list[PauseSubscription]:
        return [member for member in self.members if isinstance(member, PauseSubscription)]

    def _job_subscriptions(self) -> list[JobSubscription]:
        return [member for member in self.members if isinstance(member, JobSubscription)]

    @property
    def can_listen(self) -> bool:
        return self._locks is not None

    def _candidates(self) -> list[Candidate]:
        return [member for member in self.members if isinstance(member, Candidate)]

    def _sleepers(self) -> list[Sleeper]:
        return [sleeper for candidate in self._candidates() for sleeper in candidate.sleepers]

    def _followers(self) -> list[WorkerFollower]:
        return [member for member in self.members if isinstance(member, WorkerFollower)]

    def flush(self) -> Future[None]:
        """Resolves once the subscribers have heard every change committed before this call."""
        heard: Future[None] = Future()
        self.next_round().add_done_callback(
            lambda _: self._dispatcher.submit(heard.set_result, None)
        )
        return heard

    async def do_round(self, is_awaited: bool) -> float:
        if self.connection.raw is None:
            await self._listen()
        if is_awaited or time.monotonic() >= self._next_check():
            self._checked_at, self._must_check = time.monotonic(), False
            self._check_at = self._checked_at + _CHECK_INTERVAL
            has_changed, next_expiry = await self.connection.run(self._history.catch_up())
            if next_expiry is not None:
                self._check_at = min(self._check_at, time.monotonic() + next_expiry)
            if has_changed and self._locks is None:
                self._wake_all()
        if self._locks is None:
            return self._check_at - time.monotonic()
        await self.connection.run(self._watchers.update())
        watch_at = await self.connection.run(self._watch.update())
        retry_at = await self.connection.run(self._locks.update())
        return min(watch_at, retry_at, self._next_check()) - time.monotonic()

    def _next_check(self) -> float:
        """A reserve's tries at a seat keep its session alive, so it has little need to check."""
        if self._watch.is_all_in_reserve and not (self._must_check or self.subscriptions()):
            return self._checked_at + _RESERVE_CHECK_INTERVAL
        return self._check_at

    async def _listen(self) -> None:
        connection = await self.connection.connect()
        self._locks, self._check_at = None, 0
        self._watch = Watch(self._candidates)
        self._watchers = Watchers(self._schema, self._job_subscriptions)
        if await has_own_session(
            self.connection, DedicatedConnection(self._endpoint, self._schema, _DEADLINE)
        ):
            connection.add_notify_handler(
                lambda notify: self._on_notify(notify.channel, notify.payload)
            )
            for step in _LISTEN:
                await self.connection.execute(step)
            [(pid,)] = await self.connection.execute(GET_PID)
            await self.connection.execute(Statement(f"listen conveyor_pg_reserve_{pid:d}", {}))
            self._locks = SleepLocks(self._watch.sleepers)
        elif not self._has_warned:
            self._has_warned = True
            logger.warning(
                "this connection goes through a transaction pooler, where LISTEN hears nothing, so "
                "new jobs are found by polling. For instant wake-ups, give the store a direct "
                "listen_url="
            )
        self._wake_all()  # Jobs may have arrived while nobody was listening.

    async def rest(self, seconds: float) -> None:
        if self.connection.raw is None:
            return await super().rest(seconds)
        socket = self.connection.raw.fileno()
        self._loop.add_reader(socket, self._read, self.connection.raw.pgconn)
        try:
            await super().rest(seconds)
        finally:
            self._loop.remove_reader(socket)

    def _read(self, pgconn: psycopg.pq.abc.PGconn) -> None:
        try:
            pgconn.consume_input()
        except psycopg.OperationalError:
            self._check_at, self._must_check = 0, True  # The next round meets the error.
            self._wakeup.set()
            return
        while notify := pgconn.notifies():
            self._on_notify(notify.relname.decode(), notify.extra.decode())

    def _on_notify(self, channel: str, payload: str) -> None:
        kind, _, queue_name = payload.partition(":")
        if channel == self._watchers.channel:
            for subscription, change in self._watchers.recipients(payload):
                self._dispatcher.deliver(subscription, change)
        elif kind in ("cancel", "schedules"):
            for sleeper in self._sleepers():
                if sleeper.queue_name == queue_name:
                    sleeper.on_cancel() if kind == "cancel" else sleeper.on_wake()
        elif kind == "pauses":
            self._on_pause(queue_name)
        elif kind == "history":  # An entry about a group, which wakes its own queue if need be.
            if self.pause_subscriptions():
                self._check_soon()
        elif kind == "call":
            self._watch.on_call(queue_name)
            self._wakeup.set()
        elif self._locks is not None:
            handle = self._locks.on_jobs if kind == "jobs" else self._locks.on_handover
            if handle(queue_name) | (kind == "jobs" and self._watch.on_work(queue_name, False)):
                self._wakeup.set()
            self._look_again_later(queue_name)

    def _on_pause(self, queue_name: str) -> None:
        """A worker that is not asleep is told too, as its cursor may have passed what is free now."""
        is_for_all, on_watch = queue_name in _EVERY_QUEUE, self._watch.sleepers()
        woken = set()
        for sleeper in self._sleepers():
            if is_for_all or sleeper.queue_name == queue_name:
                if sleeper in on_watch or not sleeper.is_asleep:
                    sleeper.on_wake()
                    woken.add(sleeper.queue_name)
                self._look_again_later(sleeper.queue_name)
        for name in woken:
            if self._watch.on_work(name, may_be_backlog=True):
                self._wakeup.set()
        if woken or is_for_all or self.pause_subscriptions():
            self._check_soon()

    def _look_again_later(self, queue_name: str) -> None:
        if queue_name not in self._second_looks:
            self._second_looks.add(queue_name)
            self._loop.call_later(random.uniform(*_SECOND_LOOK), self._look_again, queue_name)

    def _look_again(self, queue_name: str) -> None:
        self._second_looks.discard(queue_name)
        on_watch = self._watch.sleepers()
        for candidate in self._candidates():
            for sleeper in () if candidate.polls_often else candidate.sleepers:
                if (
                    sleeper.queue_name == queue_name
                    and sleeper.is_asleep
                    and sleeper not in on_watch
                ):
                    sleeper.on_wake()

    def _check_soon(self) -> None:
        self._must_check = True
        self._check_at = min(self._check_at, time.monotonic() + _CHECK_DELAY)
        self._loop.call_later(_CHECK_DELAY, self._wakeup.set)

    def _wake_all(self) -> None:
        for sleeper in self._sleepers():
            sleeper.on_wake()

    def on_stop(self) -> None:
        self._dispatcher.close()
