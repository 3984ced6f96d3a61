"""The store's LISTEN connection: it wakes sleeping workers and feeds pause events."""

import logging
import time
from concurrent.futures import Future
from typing import Any

import psycopg

from conveyor_pg._db.dedicated import DedicatedConnection
from conveyor_pg._db.service import Service
from conveyor_pg._notify.job_events import JobSubscription, Watchers
from conveyor_pg._notify.pause_events import Feed, Subscription
from conveyor_pg._notify.sleep_locks import Sleeper, SleepLocks
from conveyor_pg._ops import Statement
from conveyor_pg._sql import Schema

logger = logging.getLogger("conveyor_pg")

_PULSE = 1.0
_AFTER_THE_CLAIMS = 0.003
_DEADLINE = 3.0
# A frozen process would keep its sleep locks and make every producer notify; the pulse is what
# keeps a live one connected.
_LISTEN = (
    Statement("set idle_session_timeout = '5s'", {}),
    Statement("listen conveyor", {}),
)


class Listener(Service[Sleeper | Subscription]):
    name = "listener"

    def __init__(self, params: dict[str, Any], schema: Schema) -> None:
        super().__init__(DedicatedConnection(params, schema, _DEADLINE))
        self._params, self._schema = params, schema
        self._feed = Feed(self.pause_subscriptions)
        self._watchers = Watchers(schema, self._job_subscriptions)
        self._locks: SleepLocks | None = None  # None behind a transaction pooler
        self._pulse_at = 0.0
        self._has_warned = False

    def subscriptions(self) -> list[Subscription]:
        return [member for member in self.members if isinstance(member, Subscription)]

    def pause_subscriptions(self) -> list[Subscription]:
        return [member for member in self.members if type(member) is Subscription]

    def _job_subscriptions(self) -> list[JobSubscription]:
        return [member for member in self.members if isinstance(member, JobSubscription)]

    @property
    def can_hear(self) -> bool:
        return self._locks is not None

    def _alarms(self) -> list[Sleeper]:
        return [member for member in self.members if isinstance(member, Sleeper)]

    def flush(self) -> Future[None]:
        """Resolves once the subscribers have heard every change committed before this call."""
        heard: Future[None] = Future()
        self.next_round().add_done_callback(
            lambda _: self._feed.after_listeners(heard.set_result, None)
        )
        return heard

    async def do_round(self, is_awaited: bool) -> float:
        if self.connection.raw is None:
            await self._listen()
        if is_awaited or time.monotonic() >= self._pulse_at:
            self._pulse_at = time.monotonic() + _PULSE
            has_changed, next_expiry = await self.connection.run(self._feed.catch_up())
            if next_expiry is not None:
                self._pulse_at = min(self._pulse_at, time.monotonic() + next_expiry)
            if has_changed and self._locks is None:
                self._ring_all()
        if self.can_hear:
            await self.connection.run(self._watchers.update())
        retry_at = (
            await self.connection.run(self._locks.update()) if self._locks else self._pulse_at
        )
        return min(retry_at, self._pulse_at) - time.monotonic()

    async def _listen(self) -> None:
        connection = await self.connection.connect()
        self._locks, self._pulse_at = None, 0
        self._watchers = Watchers(self._schema, self._job_subscriptions)
        if await has_own_session(
            self.connection, DedicatedConnection(self._params, self._schema, _DEADLINE)
        ):
            connection.add_notify_handler(
                lambda notify: self._on_notify(notify.channel, notify.payload)
            )
            for step in _LISTEN:
                await self.connection.execute(step)
            self._locks = SleepLocks(self._alarms)
        elif not self._has_warned:
            self._has_warned = True
            logger.warning(
                "this connection goes through a transaction pooler, where LISTEN hears nothing, so "
                "new jobs are found by polling. For instant wake-ups, give the store a direct "
                "listen_url="
            )
        self._ring_all()  # for whatever happened while nobody was listening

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
            self._pulse_at = 0  # the next round meets the error and reconnects
            self._wakeup.set()
            return
        while notify := pgconn.notifies():
            self._on_notify(notify.relname.decode(), notify.extra.decode())

    def _on_notify(self, channel: str, payload: str) -> None:
        kind, _, queue_name = payload.partition(":")
        if channel == self._watchers.channel:
            for subscription, change in self._watchers.audience(payload):
                self._feed.deliver(subscription, change)
        elif kind in ("cancel", "schedules"):
            for alarm in self._alarms():
                if alarm.queue_name == queue_name:
                    alarm.on_cancel() if kind == "cancel" else alarm.on_wake()
        elif kind == "pauses":
            self._ring_all()
            # Reading the history competes with the claims that a resume has just set off.
            self._pulse_at = min(self._pulse_at, time.monotonic() + _AFTER_THE_CLAIMS)
            self._loop.call_later(_AFTER_THE_CLAIMS, self._wakeup.set)
        elif self._locks is not None:
            hear = self._locks.on_jobs if kind == "jobs" else self._locks.on_handover
            if hear(queue_name):
                self._wakeup.set()

    def _ring_all(self) -> None:
        for alarm in self._alarms():
            alarm.on_wake()

    def on_stop(self) -> None:
        self._feed.close()


async def has_own_session(connection: DedicatedConnection, other: DedicatedConnection) -> bool:
    """Whether a connection keeps one server session, found out without leaving any state on it.

    Any proxy hides the backend's pid. Only a transaction pooler also moves a client between
    backends, or lends one backend to two clients.
    """
    ask = Statement("select pg_backend_pid()", {})
    own = await connection.execute(ask)
    if connection.raw is not None and own == [(connection.raw.info.backend_pid,)]:
        return True
    try:
        for _ in range(3):
            if await other.execute(ask) == own:
                return False
            if [await connection.execute(ask), await connection.execute(ask)] != [own, own]:
                return False
        return True
    finally:
        other.close()
