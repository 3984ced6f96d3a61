"""What is particular to batch handlers: which jobs share a call, and how each of them ended."""

from collections.abc import Iterator, Sequence
from typing import Any

from conveyor_pg.errors import InvalidValue
from conveyor_pg.worker import outcomes
from conveyor_pg.worker.attempt import Attempt
from conveyor_pg.worker.executors import Call
from conveyor_pg.worker.handlers import Handler


class OpenBatches:
    """Gathers the jobs of one fetch into calls. The claim has counted its slots in the same way."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._latest: dict[tuple[str, str | None, int], Call] = {}

    def add(self, handler: Handler, size: int, attempt: Attempt) -> None:
        job = attempt.job
        call = self._latest.get(key := (job.name, job.group, size))
        if call is None or len(call.attempts) == size:
            call = self._latest[key] = Call(handler, [])
            self.calls.append(call)
        call.attempts.append(attempt)


def decide(
    call: Call, result: Any, error: BaseException | None
) -> Iterator[tuple[Attempt, outcomes.Decision]]:
    """Gives each job its own element of what the handler returned."""
    attempts = _in_the_handlers_order(call)
    has_each = isinstance(result, list | tuple) and len(result) == len(attempts)
    # A handler that has seen one job's reason to stop may have left the others undone too.
    has_stopped = any(attempt.is_told for attempt in attempts)
    for place, attempt in enumerate(attempts):
        if has_stopped and (attempt.stop_reason or not (has_each or error)):
            attempt.stop_reason, attempt.is_told = attempt.stop_reason or "release", True
        own = result[place] if has_each else None
        if isinstance(own, BaseException):
            yield attempt, outcomes.decide(attempt, call.handler, None, own)
        elif has_each or result is None or attempt.is_told:
            yield attempt, outcomes.decide(attempt, call.handler, own, error)
        else:  # The work is done, so running it again would not help.
            yield attempt, outcomes.failed(attempt.claim, _misfit(attempts, result), is_final=True)


def _in_the_handlers_order(call: Call) -> Sequence[Attempt]:
    by_job = {id(attempt.job): attempt for attempt in call.attempts}
    order = [id(job) for job in call.given or ()]
    is_whole = len(order) == len(by_job) and by_job.keys() == set(order)
    return [by_job[each] for each in order] if is_whole else call.attempts


def _misfit(attempts: Sequence[Attempt], result: object) -> InvalidValue:
    kind = type(result).__name__
    returned = f"a {kind} of {len(result)}" if isinstance(result, list | tuple) else kind
    return InvalidValue(
        f"a batch handler must return None, or a list with a result or an exception for each of "
        f"its {len(attempts)} jobs, but it returned {returned}"
    )
