"""The store's LISTEN connection: it wakes sleeping workers and delivers events."""

import logging
import time
from concurrent.futures import Future

import psycopg

from conveyor_pg._db.dedicated import DedicatedConnection
from conveyor_pg._db.endpoint import Endpoint
from conveyor_pg._db.service import Service
from conveyor_pg._notify.job_events import JobSubscription, Watchers
from conveyor_pg._notify.pause_events import HistoryReader, PauseSubscription, WorkerFollower
from conveyor_pg._notify.sleep_locks import Sleeper, SleepLocks
from conveyor_pg._notify.subscription import Dispatcher, Subscription
from conveyor_pg._ops import Statement
from conveyor_pg._sql import Schema

logger = logging.getLogger("conveyor_pg")

_CHECK_INTERVAL = 1.0  # how often the pause history is read, even with no notification
# A resume sets off claims. Reading the history waits this long, so as not to compete with them.
_CHECK_DELAY = 0.003
_DEADLINE = 3.0
# A frozen process would keep its sleep locks, and so make every producer notify. The server
# therefore ends this session once it goes quiet. The regular check keeps a live one connected.
_LISTEN = (
    Statement("set idle_session_timeout = '5s'", {}),
    Statement("listen conveyor", {}),
)


class Listener(Service[Sleeper | WorkerFollower | Subscription]):
    name = "listener"

    def __init__(self, endpoint: Endpoint, schema: Schema) -> None:
        super().__init__(DedicatedConnection(endpoint, schema, _DEADLINE, has_state=True))
        self._endpoint, self._schema = endpoint, schema
        self._dispatcher = Dispatcher()
        self._history = HistoryReader(self.pause_subscriptions, self._followers, self._dispatcher)
        self._watchers = Watchers(schema, self._job_subscriptions)
        self._locks: SleepLocks | None = None  # None behind a transaction pooler
        self._check_at = 0.0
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

    def _sleepers(self) -> list[Sleeper]:
        return [member for member in self.members if isinstance(member, Sleeper)]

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
        if is_awaited or time.monotonic() >= self._check_at:
            self._check_at = time.monotonic() + _CHECK_INTERVAL
            has_changed, next_expiry = await self.connection.run(self._history.catch_up())
            if next_expiry is not None:
                self._check_at = min(self._check_at, time.monotonic() + next_expiry)
            if has_changed and self._locks is None:
                self._wake_all()
        if self.can_listen:
            await self.connection.run(self._watchers.update())
        retry_at = (
            await self.connection.run(self._locks.update()) if self._locks else self._check_at
        )
        return min(retry_at, self._check_at) - time.monotonic()

    async def _listen(self) -> None:
        connection = await self.connection.connect()
        self._locks, self._check_at = None, 0
        self._watchers = Watchers(self._schema, self._job_subscriptions)
        if await has_own_session(
            self.connection, DedicatedConnection(self._endpoint, self._schema, _DEADLINE)
        ):
            connection.add_notify_handler(
                lambda notify: self._on_notify(notify.channel, notify.payload)
            )
            for step in _LISTEN:
                await self.connection.execute(step)
            self._locks = SleepLocks(self._sleepers)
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
            self._check_at = 0  # The next round meets the error, and reconnects.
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
            self._wake_all()
            self._check_soon()
        elif kind == "history":  # An entry about a group, which wakes its own queue if need be.
            if self.pause_subscriptions():
                self._check_soon()
        elif self._locks is not None:
            handle = self._locks.on_jobs if kind == "jobs" else self._locks.on_handover
            if handle(queue_name):
                self._wakeup.set()

    def _check_soon(self) -> None:
        self._check_at = min(self._check_at, time.monotonic() + _CHECK_DELAY)
        self._loop.call_later(_CHECK_DELAY, self._wakeup.set)

    def _wake_all(self) -> None:
        for sleeper in self._sleepers():
            sleeper.on_wake()

    def on_stop(self) -> None:
        self._dispatcher.close()


async def has_own_session(connection: DedicatedConnection, other: DedicatedConnection) -> bool:
    """Whether a connection keeps one server session, found out without leaving any state on it.

    Any proxy hides the backend's pid. Only a transaction pooler also moves a client between
    backends, or lends one backend to two clients.
    """
    get_pid = Statement("select pg_backend_pid()", {})
    own = await connection.execute(get_pid)
    if connection.raw is not None and own == [(connection.raw.info.backend_pid,)]:
        return True
    try:
        for _ in range(3):
            if await other.execute(get_pid) == own:
                return False
            if [await connection.execute(get_pid), await connection.execute(get_pid)] != [own, own]:
                return False
        return True
    finally:
        other.close()
