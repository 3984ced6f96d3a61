"""From how a handler ended to what the database should record."""

import logging
import traceback
from typing import Any, Literal

from conveyor_pg import _payloads
from conveyor_pg._checks import optional_seconds
from conveyor_pg._ops.claim import Claim, Outcome
from conveyor_pg.errors import ChildFailed, JobTimeout, PayloadError, ProcessCrashed, Stalled
from conveyor_pg.values.directives import HandlerPause, PauseGroup, Snooze, Unrecoverable
from conveyor_pg.values.log_fields import job_fields
from conveyor_pg.values.steps import is_suspension
from conveyor_pg.worker.attempt import Attempt
from conveyor_pg.worker.handlers import Handler

logger = logging.getLogger("conveyor_pg.worker")

_MESSAGE_CHARS = 2_000
_TRACEBACK_CHARS = 10_000
# These are not errors that a handler chose to raise, so `retry_on` need not name them.
_ALWAYS_RETRIED = (JobTimeout, PayloadError, ProcessCrashed, Stalled)

Decision = tuple[Outcome, BaseException | None]
"""What to record, and the error behind it."""


def decide(
    attempt: Attempt, handler: Handler, result: Any, error: BaseException | None
) -> Decision:
    claim = attempt.claim
    # A handler that was told to stop may have stopped halfway, whatever it returns.
    if attempt.is_told:
        if attempt.stop_reason == "release":
            return given_back(claim), None
        if attempt.stop_reason == "cancel":
            return Outcome(claim.id, claim.claim, "cancelled"), None
        timeout = JobTimeout(f"the job ran past its timeout of {claim.timeout:g} s")
        timeout.__cause__, error = error, timeout  # The traceback shows where it was stuck.
    if attempt.journal is not None and attempt.journal.suspension and _is_only_unwinding(error):
        is_waiting = attempt.journal.suspension == "wait"
        state: Literal["delayed", "waiting"] = "delayed" if is_waiting else "waiting"
        return Outcome(claim.id, claim.claim, state, is_suspended=is_waiting), None
    if error is not None:
        return _after_error(attempt, handler, error)
    if result is None:
        return Outcome(claim.id, claim.claim, "completed"), None
    try:
        encoded = _payloads.encode("the result", result)
    except Exception as problem:  # The work is done, so running it again would not help.
        return failed(claim, problem, is_final=True)
    attempt.job.result = result
    return Outcome(claim.id, claim.claim, "completed", encoded), None


def failed(claim: Claim, error: BaseException, *, is_final: bool) -> Decision:
    """`is_final` is for an error that no retry would mend."""
    is_own_fault = is_final or isinstance(error, PayloadError)
    is_final = is_final or claim.attempt >= claim.max_attempts
    record = _describe(error) | {"attempt": claim.attempt}
    outcome = Outcome(claim.id, claim.claim, "failed" if is_final else "delayed", error=record)
    outcome.is_own_fault = is_own_fault
    return outcome, error


def given_back(claim: Claim, delay: float = 0) -> Outcome:
    """The job waits again, with its attempt unspent."""
    return Outcome(claim.id, claim.claim, "delayed" if delay else "waiting", delay=delay)


def _is_only_unwinding(error: BaseException | None) -> bool:
    """Whether a suspended handler has ended with no fault of its own, even if it caught `Suspended`."""
    return error is None or is_suspension(error)


def _after_error(attempt: Attempt, handler: Handler, error: BaseException) -> Decision:
    if handler.batch is not None and _is_only_unwinding(error):  # Another of its jobs must wait.
        return given_back(attempt.claim), None
    if isinstance(error, Snooze) or (isinstance(error, PauseGroup) and attempt.job.group is None):
        return given_back(attempt.claim, error.seconds), None
    if isinstance(error, HandlerPause):
        return given_back(attempt.claim), error
    uncaught = _uncaught_steps(attempt.claim.id, error)
    is_final = bool(uncaught) or isinstance(error, Unrecoverable)
    outcome, _ = failed(attempt.claim, error, is_final=is_final)
    if uncaught and outcome.error:
        outcome.error["steps"] = sorted(uncaught)
    if handler.retry_on is not None and not _is_among(error, handler.retry_on + _ALWAYS_RETRIED):
        outcome.state = "failed"  # Unlike `Unrecoverable`, it still counts towards a breaker.
    if outcome.state == "delayed" and handler.retry_delay is not None:
        try:
            chosen = handler.retry_delay(attempt.job, error)
            outcome.delay = optional_seconds("retry_delay's result", chosen)
        except Exception:
            logger.exception(
                "retry_delay failed for job %d, so its own backoff applies",
                outcome.id,
                extra=job_fields(attempt.job),
            )
    return outcome, error


def _uncaught_steps(job_id: int, error: BaseException) -> set[str]:
    """The job's steps whose `ChildFailed` this is, or is a group with."""
    if isinstance(error, BaseExceptionGroup):
        return {name for each in error.exceptions for name in _uncaught_steps(job_id, each)}
    step = error._step if isinstance(error, ChildFailed) else None
    return {step[1]} if step and step[0] == job_id else set()


def _is_among(error: BaseException, kinds: tuple[type[BaseException], ...]) -> bool:
    """A group, such as a `TaskGroup` raises, is among them if all of its errors are."""
    if isinstance(error, BaseExceptionGroup) and not isinstance(error, kinds):
        return all(_is_among(each, kinds) for each in error.exceptions)
    return isinstance(error, kinds)


def _describe(error: BaseException) -> dict[str, Any]:
    try:
        message = str(error)
    except Exception:
        message = "<the error's __str__ raised>"
    try:
        trace = "".join(traceback.format_exception(error))
    except Exception:  # One whose __getattr__ raises KeyError cannot be formatted.
        trace = "".join(traceback.format_tb(error.__traceback__))
    return {
        "type": _payloads.readable(type(error).__name__, _MESSAGE_CHARS),
        "message": _payloads.readable(message, _MESSAGE_CHARS),
        "traceback": _payloads.readable(trace, _TRACEBACK_CHARS),
    }
