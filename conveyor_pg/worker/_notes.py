"""Handlers' progress and log lines, on their way to the database."""

from collections import deque
from time import monotonic
from typing import Any

import msgspec

from conveyor_pg._ops import Op, statement
from conveyor_pg.worker._state import Run, WorkerState

_INTERVAL = 0.1
_BATCH_BYTES = 8 * 1024 * 1024


class Notes:
    def __init__(self, state: WorkerState) -> None:
        self._state = state
        self._pending: dict[Run, dict[str, Any]] = {}
        self.due_at = 0.0

    @property
    def is_empty(self) -> bool:
        return not (self._pending or self._state.notes)

    def flush(self) -> Op[None]:
        """Writes them if it is time, or if a run that has some is about to be settled."""
        state = self._state
        state.has_new_notes = False
        for _ in range(len(state.notes)):
            run, progress, line = state.notes.popleft()
            note = self._pending.setdefault(run, {"logs": deque(maxlen=1000)})
            if progress is not None:
                note["progress"] = msgspec.Raw(progress)
            if line is not None:
                note["logs"].append(line)
        if monotonic() < self.due_at and not any(run.outcome for run in self._pending):
            state.has_new_notes = True  # the timer will bring us back, so handlers need not ring
            return
        self.due_at = monotonic() + _INTERVAL
        runs = list(self._pending)
        while runs:
            encoded: dict[Run, bytes] = {}
            size = 0
            while runs and size < _BATCH_BYTES:
                run = runs.pop()
                note = self._pending[run]
                identity = {
                    "id": run.claim.id,
                    "claim": run.claim.claim,
                    "logs": list(note["logs"]),
                }
                encoded[run] = msgspec.json.encode(note | identity)
                size += len(encoded[run])
            notes = f"[{b','.join(encoded.values()).decode()}]"
            written = set(
                (yield statement("claim/annotate_jobs", worker=state.lease.id, notes=notes))
            )
            for run in encoded:
                if (run.claim.id,) in written or run.is_settled:  # else its row is locked
                    del self._pending[run]
