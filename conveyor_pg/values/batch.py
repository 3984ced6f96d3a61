"""A handler that takes many jobs in one call."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from conveyor_pg import _checks
from conveyor_pg.values.job import Job
from conveyor_pg.values.options import Duration

T = TypeVar("T")


class Batch(Generic[T]):
    """Stands wherever a handler does: `{"embed": Batch(embed_all, size=64, wait="200ms")}`.

    `function` takes a list of up to `size` jobs of one name and one group, and fills one slot. It
    returns a list with a result or an exception for each job, or None if all have succeeded. Raising
    fails each one's attempt.

    Fewer than `size` jobs are claimed only once the oldest of them has been due for `wait`.
    """

    def __init__(
        self, function: Callable[[list[Job[T]]], Any], *, size: int = 100, wait: Duration = 0
    ) -> None:
        if not callable(function):
            raise _checks.wrong_type("a batch's function", "a function of a list of jobs", function)
        self.function = function
        self.size = _checks.integer("a batch's size", size, 1, 10_000)
        self.wait = _checks.seconds("a batch's wait", wait)

    def __repr__(self) -> str:
        return f"Batch({self.function!r}, size={self.size}, wait={self.wait:g})"
