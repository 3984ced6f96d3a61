"""What a handler can raise to choose what happens next."""

from conveyor_pg import _checks, _payloads
from conveyor_pg.errors import ConveyorError
from conveyor_pg.values.options import Duration


class Snooze(ConveyorError):
    """Run this job again later, with its attempt unspent: `raise Snooze("5m")`."""

    def __init__(self, duration: Duration) -> None:
        super().__init__(duration)
        self.seconds = _checks.seconds("Snooze's duration", duration)


class Unrecoverable(ConveyorError):
    """Fail this job for good, whatever attempts it has left: `raise Unrecoverable("no such user")`."""


class PauseJobName(ConveyorError):
    """Pause this job's name for everyone, and put the job back with its attempt unspent.

    `raise PauseJobName("30s", reason="HTTP 429")`. The pause is under the hold "handler".
    Operators can read the reason, so an exception that is given as one shows only its type.
    """

    def __init__(self, duration: Duration, reason: str | BaseException | None = None) -> None:
        super().__init__(duration, reason)
        self.seconds = _checks.seconds("PauseJobName's duration", duration, at_least=0.001)
        if isinstance(reason, BaseException):
            reason = type(reason).__name__
        self.reason = None if reason is None else _payloads.readable(str(reason), 500)
