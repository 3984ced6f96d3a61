"""Carries out what handlers' steps ask for. Whatever arrives while one call is under way shares the next.

Many at once are split between the worker's two connections, so that handlers run while the server works.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import msgspec

from conveyor_pg._db.dedicated import DedicatedConnection
from conveyor_pg._db.waiting import retry_delay
from conveyor_pg._event_loop import call_on
from conveyor_pg._ops import steps
from conveyor_pg._ops.steps import LOST, Reply, Request, Stored
from conveyor_pg.errors import DatabaseError, DatabaseUnavailable
from conveyor_pg.worker.attempt import Attempt
from conveyor_pg.worker.connections import FEWEST_TO_OVERLAP, ClaimConnections
from conveyor_pg.worker.slots import Slots

_BATCH_BYTES = 8 * 1024 * 1024
_LOAD_BYTES = _BATCH_BYTES // 32  # A load may be large, and they all come in one reply.
_LONGEST_BUSY_WAIT = 0.1
_LOCK_TIMEOUT = "55P03"


class _Asked(msgspec.Struct):
    request: Request
    on_reply: Callable[[bytes], object]
    busy_wait: float = 0.001
    is_suspect: bool = False
    """It was in a call that the database refused, so it goes alone."""


class StepWriter:
    def __init__(
        self, worker_id: str, schema: str, connections: ClaimConnections, slots: Slots
    ) -> None:
        self._worker_id, self._schema = worker_id, schema
        self._connections, self._slots = connections, slots
        self._loop = asyncio.get_running_loop()
        self._inbox: deque[_Asked] = deque()
        self._busy: dict[int, _Asked] = {}
        self._is_running = self._is_closed = False
        self.task: asyncio.Task[None] | None = None
        self.second_task: asyncio.Task[None] | None = None

    def ask(self, attempt: Attempt, encoded: bytes, on_reply: Callable[[bytes], object]) -> None:
        """May be called from any thread. `on_reply` is called once, on any thread."""
        request = steps.decode_request(encoded)
        request.id, request.claim = attempt.claim.id, attempt.claim.claim
        has_nothing_stored = not request.loads or request.claim == 1
        if has_nothing_stored and not (request.writes or request.pausable):
            on_reply(self._reply(request, None, is_held=False))
        else:
            self._queue(_Asked(request, on_reply))

    def close(self) -> None:
        """Answers everything that is left, so that no handler's thread waits for ever."""
        self._is_closed = True
        while self._busy:
            self._inbox.append(self._busy.popitem()[1])
        self._refuse_all()

    def _queue(self, asked: _Asked) -> None:
        self._inbox.append(asked)
        if self._is_closed:
            self._refuse_all()
        elif not self._is_running:
            self._is_running = True
            call_on(self._loop, self._start)

    def _refuse_all(self) -> None:
        with suppress(IndexError):
            while True:
                self._inbox.popleft().on_reply(LOST)

    def _start(self) -> None:
        if not self._is_closed and (self.task is None or self.task.done()):
            self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        failures = 0
        while True:
            self._is_running = False
            if not self._inbox:
                return
            self._is_running = True
            most = len(self._inbox)
            is_second_free = self.second_task is None or self.second_task.done()
            if (
                most >= 2 * FEWEST_TO_OVERLAP
                and is_second_free
                and self._connections.may_use_second
            ):
                self.second_task, most = asyncio.create_task(self._run_second()), most // 2
            batch = self._next_batch(most)
            try:
                await self._exchange(self._connections.main, batch)
                failures = 0
            except Exception as error:
                failures += 1
                await self._on_fault(batch, error, failures)
            except BaseException:
                self._is_running = False
                raise
            await asyncio.sleep(0)  # Quick steps that were just answered join the next call.

    async def _run_second(self) -> None:
        """Helps for as long as there is much to do. It leaves any fault to the main connection."""
        try:
            while len(self._inbox) >= FEWEST_TO_OVERLAP and not self._inbox[0].is_suspect:
                await self._exchange(self._connections.second, self._next_batch(len(self._inbox)))
                await asyncio.sleep(0)
        except Exception:
            self._connections.on_fault()
            self._start()

    def _next_batch(self, most: int) -> list[_Asked]:
        batch: list[_Asked] = []
        size = 0
        while len(batch) < most and size < _BATCH_BYTES:
            batch.append(asked := self._inbox.popleft())
            asked.request.place = len(batch)
            size += len(asked.request.result) + (_LOAD_BYTES if asked.request.loads else 200)
            if asked.is_suspect:
                break
        return batch

    async def _exchange(self, connection: DedicatedConnection, batch: list[_Asked]) -> None:
        """If it raises, the batch is back in the inbox."""
        op = steps.exchange_steps(self._worker_id, [asked.request for asked in batch])
        try:
            done = await connection.run(op)
        except BaseException:
            self._inbox.extendleft(reversed(batch))
            raise
        found: dict[int, list[Stored]] = {}
        for step in done.steps:
            found.setdefault(step.place, []).append(step)
        for place, asked in enumerate(batch, 1):
            if place in done.busy:
                self._busy[id(asked)] = asked
                asked.busy_wait = min(2 * asked.busy_wait, _LONGEST_BUSY_WAIT)
                self._loop.call_later(asked.busy_wait, self._try_again, asked)
            elif place in done.lost:
                asked.on_reply(LOST)
            else:
                asked.on_reply(self._reply(asked.request, found.get(place), place in done.held))

    def _try_again(self, asked: _Asked) -> None:
        if self._busy.pop(id(asked), None):
            self._queue(asked)

    async def _on_fault(self, batch: list[_Asked], error: Exception, failures: int) -> None:
        """A batch outlasts an outage, but a refusal fails its culprit."""
        is_refusal = not isinstance(error, DatabaseUnavailable) and not (
            isinstance(error, DatabaseError) and error.sqlstate == _LOCK_TIMEOUT
        )
        if not is_refusal:
            await asyncio.sleep(retry_delay(failures))
        elif len(batch) == 1:
            reply = Reply(error=f"the step could not be stored: {error}")
            self._inbox.popleft().on_reply(steps.encode(reply))
        else:
            for asked in batch:
                asked.is_suspect = True

    def _reply(self, request: Request, found: list[Stored] | None, is_held: bool) -> bytes:
        slots = self._slots
        reply = Reply(
            found, slots.is_closing or (request.pausable and (is_held or slots.is_paused))
        )
        if request.loads:
            reply.claim, reply.schema = request.claim, self._schema
        return steps.encode(reply)
