"""The values of durable steps."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Any, Literal

import msgspec

StepKind = Literal["run", "sleep", "signal", "children"]

NO_TIMEOUT = datetime(9000, 1, 1, tzinfo=UTC)
"""The `run_at` that the SQL function wake_time gives a job that only a signal can wake."""


class Step(msgspec.Struct, frozen=True):
    """A step that a job has recorded, or a signal that it has been sent."""

    name: str
    kind: StepKind
    created_at: datetime
    finished_at: datetime | None
    """None for a wait that has not ended."""
    due_at: datetime | None
    """When a sleep ends, or a wait for a signal times out."""
    has_timed_out: bool
    result: Any
    """A function's result or a signal's data, as plain JSON values."""


class SignalResult(StrEnum):
    """What became of a signal. It is true only for "sent".

    A job keeps one signal of each name, so a second is a "duplicate", and sending again after a lost
    reply is safe. "timed-out" means that the job has given up waiting for it.
    """

    SENT = "sent"
    DUPLICATE = "duplicate"
    TIMED_OUT = "timed-out"
    FINISHED = "finished"
    MISSING = "missing"

    def __bool__(self) -> bool:
        return self is SignalResult.SENT


class Suspended(BaseException):
    """Unwinds a handler whose job must wait, or make way for a pause or a shutdown.

    It is no `Exception`, so that `except Exception` lets it pass. The job is suspended even if it is caught.
    """


def is_suspension(error: BaseException | None) -> bool:
    """Whether it is `Suspended`, or a group of nothing else, as a `TaskGroup` raises."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_suspension, error.exceptions))
    return isinstance(error, Suspended)
