"""Stands in for the worker of a job from `make_job`, and keeps its steps in memory."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from conveyor_pg import _payloads
from conveyor_pg._ops.steps import Reply, Request, Stored, decode_request, encode
from conveyor_pg._payloads.round_trip import write_instance
from conveyor_pg.values.job import StopReason

_NULL = msgspec.Raw(b"null")


def _encode_each(what: str, values: Mapping[str, Any]) -> dict[str, msgspec.Raw]:
    return {
        name: msgspec.Raw(_payloads.encode(f"{what}[{name!r}]", value, write_instance))
        for name, value in values.items()
    }


class InMemoryChannel:
    """The `WorkerChannel` of a job that has no worker."""

    worker_id = "test"
    journal: Any = None

    def __init__(
        self,
        should_stop: bool,
        steps: Mapping[str, Any],
        signals: Mapping[str, Any],
        skip_waits: bool,
    ) -> None:
        self._should_stop, self._skip_waits = should_stop, skip_waits
        self._signals = _encode_each("signals", signals)
        self.results = _encode_each("steps", steps)
        self.logs: list[str] = []

    def check_stop(self) -> StopReason | None:
        return "release" if self._should_stop else None

    def on_handler_return(self) -> None:
        """No worker is waiting for it."""

    def send_progress(self, encoded: bytes) -> None:
        """The job keeps its own progress."""

    def send_log_line(self, line: str) -> None:
        self.logs.append(line)

    def ask_for_steps(self, request: bytes, on_reply: Callable[[bytes], object]) -> None:
        """The reply names no schema, so nothing is written to a step's `connection`."""
        on_reply(encode(Reply(self._carry_out(decode_request(request)), claim=1)))

    def _carry_out(self, request: Request) -> list[Stored]:
        kind, name = request.kind, request.name
        if request.loads:
            return [Stored(0, "run", *each) for each in self.results.items()] + [
                Stored(0, "signal", *each) for each in self._signals.items()
            ]
        if kind is None or name is None:
            return []
        if kind == "run":
            self.results[name] = request.result.copy()
            return []
        is_due = request.seconds == 0 or (self._skip_waits and request.seconds is not None)
        if kind == "signal":
            return [Stored(0, kind, name, _NULL, is_finished=is_due, has_timed_out=is_due)]
        if is_due:
            self.results.setdefault(name, _NULL)
        return [Stored(0, kind, name, self.results.get(name, _NULL), name in self.results)]
