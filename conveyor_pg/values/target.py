"""Which jobs a pause, a limit or a report is about."""

import itertools
import shlex
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

from conveyor_pg import _checks
from conveyor_pg._checks import ALL

T = TypeVar("T")


class Target(NamedTuple):
    """A set of jobs, chosen by queue and by name. A part that is None matches every job.

    The database writes "__all__" where Python has None. `stored` and `from_row` convert.
    """

    queue_name: str | None = None
    job_name: str | None = None

    @classmethod
    def parse(cls, *parts: str | None) -> Self:
        """Checks a caller's arguments, in which None and "__all__" both mean all."""
        return cls._from_stored(list(map(_checks.target, cls._fields, parts)))

    @classmethod
    def parse_explicit(cls, queue_name: str, *parts: str | None) -> Self:
        """As `parse`, but refuses None as the queue, so that a slip cannot pause every queue."""
        return cls.parse(_checks.text("queue_name", queue_name, _checks.MAX_NAME_BYTES), *parts)

    @classmethod
    def of(cls, value: object) -> Self:
        """The target of a pause, a history entry, a limit, a ramp or a breaker."""
        return cls(*(getattr(value, field) for field in cls._fields))

    @classmethod
    def of_job(cls, job: Any) -> Self:
        """The narrowest target that includes this job, or the jobs of this schedule."""
        return cls(job.queue_name, job.name)

    @classmethod
    def _from_stored(cls, parts: Sequence[str]) -> Self:
        return cls(*(None if part == ALL else part for part in parts))

    @property
    def stored(self) -> tuple[str, ...]:
        """The parts as the database writes them."""
        return tuple(ALL if part is None else part for part in self)

    @property
    def params(self) -> dict[str, str]:
        """The SQL parameters `%(queue)s` and `%(name)s`."""
        return dict(zip(("queue", "name"), self.stored, strict=True))

    def covering_targets(self) -> set["Target"]:
        """Every target that includes all of this one's jobs, itself among them."""
        return {Target(*parts) for parts in itertools.product(*((part, None) for part in self))}

    def covers(self, other: "Target") -> bool:
        """Whether a pause of this target holds every job of the other."""
        return self in other.covering_targets()

    def overlaps(self, other: "Target") -> bool:
        """Whether a job could belong to both."""
        return all(None in pair or pair[0] == pair[1] for pair in zip(self, other, strict=True))

    def resume_command(self, hold: str) -> str:
        """The shell command that lifts this hold on this target."""
        options = [] if self.job_name is None else ["--job-name", self.job_name]
        options += [] if hold == "default" else ["--hold", hold]
        if self.queue_name is not None and self.queue_name.startswith("-"):
            return shlex.join(["conveyor-pg", "resume", *options, "--", self.queue_name])
        return shlex.join(["conveyor-pg", "resume", self.queue_name or "--all", *options])

    def __str__(self) -> str:
        jobs = "every job" if self.job_name is None else repr(self.job_name)
        queues = "every queue" if self.queue_name is None else f"queue {self.queue_name!r}"
        return f"{jobs} in {queues}"


def from_row(kind: Callable[..., T], row: Sequence[Any]) -> T:
    """Builds a value from a row whose first columns are a target."""
    width = len(Target._fields)
    return kind(*Target._from_stored(row[:width]), *row[width:])
