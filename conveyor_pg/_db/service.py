"""A service that the users of one store share: its own thread, event loop and connection.

No handler can block it. It works in rounds, and runs only while it has members, which are the
workers or subscriptions that need it.
"""

import asyncio
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from conveyor_pg._db.dedicated import DedicatedConnection
from conveyor_pg._db.waiting import Wakeup, retry_delay
from conveyor_pg._event_loop import call_on
from conveyor_pg._greenlets import hidden_from_other_greenlets
from conveyor_pg.errors import ConveyorError

logger = logging.getLogger("conveyor_pg")

M = TypeVar("M")


class Service(Generic[M]):
    name: str

    def __init__(self, connection: DedicatedConnection) -> None:
        self.connection = connection
        self.members: tuple[M, ...] = ()  # It is only ever replaced, so any thread may read it.
        self.stopped: Future[None] = Future()
        self.failure: Exception | None = None  # that of the last round
        self._loop = asyncio.SelectorEventLoop()
        self._wakeup = Wakeup()
        self._stopping = asyncio.Event()
        self._waiters: list[Future[Exception | None]] = []

    async def do_round(self, is_awaited: bool) -> float:
        """Does the work that is due, and returns the seconds until the next round.

        `is_awaited` says that someone waits on `next_round`, so no work may be put off.
        """
        raise NotImplementedError

    async def rest(self, seconds: float) -> None:
        await self._wakeup.wait(seconds)

    def on_failure(self, error: Exception) -> None:
        """Called after a round has failed and the connection has been closed."""

    def on_stop(self) -> None:
        """Called after the last member has left."""

    def start(self) -> None:
        threading.Thread(target=self._run, name=f"conveyor-{self.name}", daemon=True).start()

    def stop(self) -> None:
        call_on(self._loop, self._stopping.set)

    def poke(self) -> None:
        """Asks for a round soon."""
        call_on(self._loop, self._wakeup.set)

    def next_round(self) -> Future[Exception | None]:
        """Resolves, with its error if it had one, after a round that begins after this call."""
        waiter: Future[Exception | None] = Future()
        call_on(self._loop, self._add_waiter, waiter)
        return waiter

    def _add_waiter(self, waiter: Future[Exception | None]) -> None:
        self._waiters.append(waiter)
        self._wakeup.set()

    def _run(self) -> None:
        try:
            with (
                hidden_from_other_greenlets(),
                asyncio.Runner(loop_factory=lambda: self._loop) as runner,
            ):
                runner.run(self._serve())
        finally:
            self.on_stop()
            self.stopped.set_result(None)

    async def _serve(self) -> None:
        rounds = asyncio.create_task(self._do_rounds())
        await self._stopping.wait()
        if self.connection.raw is not None:  # One more round releases what the last member held.
            await asyncio.wait([asyncio.wrap_future(self.next_round())], timeout=0.5)
        await self.connection.stop(rounds)

    async def _do_rounds(self) -> None:
        failures = 0
        while True:
            waiters, self._waiters = self._waiters, []
            failure = None
            try:
                delay = await self.do_round(bool(waiters))
                failures = 0
            except Exception as error:
                failure, failures = error, failures + 1
                delay = retry_delay(failures)
                self.connection.close()
                if failures == 1 and not waiters and not self._stopping.is_set():
                    is_ours = isinstance(error, ConveyorError)
                    logger.warning("%s will retry: %s", self.name, error, exc_info=not is_ours)
                self.on_failure(error)
            self.failure = failure
            for waiter in waiters:
                waiter.set_result(failure)
            await self.rest(delay)


S = TypeVar("S", bound=Service)  # type: ignore[type-arg]


class SharedService(Generic[S]):
    """Starts a service for its first member, and stops it after its last."""

    def __init__(self, make: Callable[[], S]) -> None:
        self._make = make
        self._lock = threading.Lock()
        self.current: S | None = None

    def join(self, member: object) -> S:
        with self._lock:
            service = self.current or self._make()
            service.members += (member,)
            if self.current is None:
                self.current = service
                service.start()
        service.poke()
        return service

    def leave(self, member: object) -> Future[None] | Future[Exception | None]:
        """Resolves once the service has released what it held for the member."""
        with self._lock:
            service = self.current
            if service is None or member not in service.members:
                gone: Future[None] = Future()
                gone.set_result(None)
                return gone
            service.members = tuple(other for other in service.members if other is not member)
            if service.members:
                return service.next_round()
            self.current = None
            service.stop()
            return service.stopped
