"""The values of durable steps."""

from enum import StrEnum
from typing import Literal

StepKind = Literal["run", "sleep", "signal", "children"]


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
