"""One claim of one job, from the moment it is claimed until its outcome is on record."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from conveyor_pg._ops.claim import Claim, Outcome
from conveyor_pg.client.steps.journal import Journal
from conveyor_pg.values.job import Job, StopReason
from conveyor_pg.values.middleware import Middleware

Report = Callable[["Attempt", bytes | None, str | None], None]
"""Takes an attempt's new progress, or a line for its log."""
AskForSteps = Callable[["Attempt", bytes, Callable[[bytes], object]], None]


class Attempt(msgspec.Struct, eq=False):
    """It is also the `WorkerChannel` of its job, whose methods a handler calls from any thread."""

    claim: Claim
    job: Job[Any]
    worker_id: str
    report: Report
    ask: AskForSteps
    journal: Journal | None = None
    middleware: Sequence[Middleware] = ()
    """What is around its handler, and so goes around the add of its steps' children."""
    stop_reason: StopReason | None = None
    is_told: bool = False
    """Its handler has learnt of `stop_reason`, and so may not have done all of its work."""
    has_returned: bool = False
    outcome: Outcome | None = None
    error: BaseException | None = None
    is_lost: bool = False
    """The database no longer counts this claim, so nothing that it writes is kept."""
    was_locked: bool = False
    """Its outcome has had to wait for a lock on the job's row."""
    is_settled: bool = False
    """The database has recorded its outcome, or has refused it for good."""

    def check_stop(self) -> StopReason | None:
        reason = self.stop_reason
        if reason is not None and not self.has_returned:
            self.is_told = True
        return reason if self.is_told else None

    def on_handler_return(self) -> None:
        self.has_returned = True

    def send_progress(self, encoded: bytes) -> None:
        self.report(self, encoded, None)

    def send_log_line(self, line: str) -> None:
        self.report(self, None, line)

    def ask_for_steps(self, request: bytes, on_reply: Callable[[bytes], object]) -> None:
        self.ask(self, request, on_reply)
