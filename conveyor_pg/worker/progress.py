"""Gathers handlers' progress and log lines, and writes them a few times a second."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any

import msgspec

from conveyor_pg._event_loop import call_on
from conveyor_pg._ops import Op
from conveyor_pg._ops.claim import save_progress
from conveyor_pg.worker.attempt import Attempt

_INTERVAL = 0.1
_BATCH_BYTES = 8 * 1024 * 1024
_MAX_LINES = 1000


class ProgressWriter:
    def __init__(self, worker_id: str, wake_fetcher: Callable[[], None]) -> None:
        self._worker_id, self._wake_fetcher = worker_id, wake_fetcher
        self._loop = asyncio.get_running_loop()
        self._inbox: deque[tuple[Attempt, bytes | None, str | None]] = deque()
        self._unwritten: dict[Attempt, dict[str, Any]] = {}
        self._is_fetcher_coming = False
        self._next_write_at = 0.0

    @property
    def is_empty(self) -> bool:
        return not (self._unwritten or self._inbox)

    @property
    def due_at(self) -> float:
        return math.inf if self.is_empty else self._next_write_at

    def report(self, attempt: Attempt, progress: bytes | None, line: str | None) -> None:
        """May be called from any thread."""
        self._inbox.append((attempt, progress, line))
        if not self._is_fetcher_coming:
            self._is_fetcher_coming = True
            call_on(self._loop, self._wake_fetcher)

    def flush(self) -> Op[None]:
        """Writes if it is time, or if an attempt that has something to write has ended."""
        self._is_fetcher_coming = False
        self._read_inbox()
        if monotonic() < self._next_write_at and not any(each.outcome for each in self._unwritten):
            self._is_fetcher_coming = True  # It comes back at `due_at`.
            return
        self._next_write_at = monotonic() + _INTERVAL
        attempts = list(self._unwritten)
        while attempts:
            batch = self._encode_batch(attempts)
            written = yield from save_progress(self._worker_id, batch.values())
            for attempt in batch:
                # Otherwise someone has the job's row locked, and the next flush tries again.
                if attempt.claim.id in written or attempt.is_settled:
                    del self._unwritten[attempt]

    def _read_inbox(self) -> None:
        for _ in range(len(self._inbox)):
            attempt, progress, line = self._inbox.popleft()
            update = self._unwritten.setdefault(attempt, {"logs": deque(maxlen=_MAX_LINES)})
            if progress is not None:
                update["progress"] = msgspec.Raw(progress)
            if line is not None:
                update["logs"].append(line)

    def _encode_batch(self, attempts: list[Attempt]) -> dict[Attempt, bytes]:
        """Takes from `attempts` as many as fit in one statement."""
        batch: dict[Attempt, bytes] = {}
        size = 0
        while attempts and size < _BATCH_BYTES:
            attempt = attempts.pop()
            update, claim = self._unwritten[attempt], attempt.claim
            fields = update | {"id": claim.id, "claim": claim.claim, "logs": list(update["logs"])}
            batch[attempt] = msgspec.json.encode(fields)
            size += len(batch[attempt])
        return batch
