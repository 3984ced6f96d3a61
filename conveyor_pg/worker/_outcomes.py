"""From how a handler ended to what the database should record."""

import traceback
from typing import Any

from conveyor_pg import _payloads
from conveyor_pg._ops.claim import Claim, Outcome

_MESSAGE_CHARS = 2_000
_TRACEBACK_CHARS = 10_000


def completed(claim: Claim, result: object) -> Outcome:
    """Raises if the result cannot be stored."""
    if result is None:
        return Outcome(claim.id, claim.claim, "completed")
    return Outcome(claim.id, claim.claim, "completed", _payloads.encode("the result", result))


def failed(claim: Claim, error: BaseException, *, is_final: bool = False) -> Outcome:
    is_final = is_final or claim.attempt >= claim.max_attempts
    record = _describe(error) | {"attempt": claim.attempt}
    return Outcome(claim.id, claim.claim, "failed" if is_final else "delayed", error=record)


def given_back(claim: Claim, delay: float = 0) -> Outcome:
    return Outcome(claim.id, claim.claim, "delayed" if delay else "waiting", delay=delay)


def cancelled(claim: Claim) -> Outcome:
    return Outcome(claim.id, claim.claim, "cancelled")


def _describe(error: BaseException) -> dict[str, Any]:
    try:
        message = str(error)
    except Exception:
        message = "<the error's __str__ raised>"
    try:
        trace = "".join(traceback.format_exception(error))
    except Exception:  # such as one whose __getattr__ raises KeyError
        trace = "".join(traceback.format_tb(error.__traceback__))
    return {
        "type": _payloads.readable(type(error).__name__, _MESSAGE_CHARS),
        "message": _payloads.readable(message, _MESSAGE_CHARS),
        "traceback": _payloads.readable(trace, _TRACEBACK_CHARS),
    }
