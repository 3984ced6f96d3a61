"""What a handler can raise to choose what happens next."""

from conveyor_pg import _checks, _payloads
from conveyor_pg.errors import ConveyorError
from conveyor_pg.values.options import Duration
from conveyor_pg.values.steps import is_suspension


class Snooze(ConveyorError):
    """Run this job again later, with its attempt unspent: `raise Snooze("5m")`."""

    def __init__(self, duration: Duration) -> None:
        super().__init__(duration)
        self.seconds = _checks.seconds("Snooze's duration", duration)


class Unrecoverable(ConveyorError):
    """Fail this job for good, whatever attempts it has left: `raise Unrecoverable("no such user")`."""


class HandlerPause(ConveyorError):
    """What `PauseJobName` and `PauseGroup` have in common."""

    def __init__(self, duration: Duration, reason: str | BaseException | None = None) -> None:
        super().__init__(duration, reason)
        what = f"{type(self).__name__}'s duration"
        self.seconds = _checks.seconds(what, duration, at_least=0.001)
        if isinstance(reason, BaseException):
            reason = type(reason).__name__
        self.reason = None if reason is None else _payloads.readable(str(reason), 500)


class PauseJobName(HandlerPause):
    """Pause this job's name for everyone, and put the job back with its attempt unspent.

    `raise PauseJobName("30s", reason="HTTP 429")`. The pause is under the hold "handler".
    Operators can read the reason, so an exception that is given as one shows only its type.
    """


class PauseGroup(HandlerPause):
    """As `PauseJobName`, for every job of this job's group in its queue: `raise PauseGroup("30s")`.

    A job that has no group pauses nothing, and waits that long itself, as with `Snooze`.
    """


def is_deferral(error: BaseException | None) -> bool:
    """Whether it puts the job back for later, and so is no failure."""
    return isinstance(error, Snooze | HandlerPause) or is_suspension(error)
