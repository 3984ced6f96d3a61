"""Which jobs a pause, a limit or a report is about."""

import itertools
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeVar

import msgspec

from conveyor_pg import _checks
from conveyor_pg._checks import ALL
from conveyor_pg._display import quoted

T = TypeVar("T", bound=msgspec.Struct)


class Target(NamedTuple):
    """A set of jobs, chosen by queue, name and group. A part that is None matches every job.

    The database writes "__all__" where Python has None. `stored` and `from_row` convert.
    """

    queue_name: str | None = None
    job_name: str | None = None
    group: str | None = None

    @classmethod
    def parse(
        cls, queue_name: str | None, job_name: str | None = None, group: str | None = None
    ) -> Self:
        """Checks a caller's arguments. None means all, as does "__all__" for a queue or a name."""
        names = _checks.target("queue_name", queue_name), _checks.target("job_name", job_name)
        return cls(*_from_stored(*names), None if group is None else _checks.name("group", group))

    @classmethod
    def parse_explicit(cls, queue_name: str, *parts: str | None) -> Self:
        """As `parse`, but refuses None as the queue, so that a slip cannot pause every queue."""
        return cls.parse(_checks.text("queue_name", queue_name, _checks.MAX_NAME_BYTES), *parts)

    @classmethod
    def of(cls, value: Any) -> Self:
        """The target of a pause, a history entry, a limit, a ramp or a breaker."""
        return cls(value.queue_name, value.job_name, getattr(value, "group", None))

    @classmethod
    def of_job(cls, job: Any) -> Self:
        """The narrowest target that includes this job, or the jobs of this schedule."""
        return cls(job.queue_name, job.name, getattr(job, "group", None))

    @property
    def stored(self) -> tuple[str, str]:
        """The queue and the name as the database writes them."""
        return self.queue_name or ALL, self.job_name or ALL

    @property
    def params(self) -> dict[str, str]:
        """The SQL parameters `%(queue)s`, `%(name)s` and `%(group)s`."""
        return dict(zip(("queue", "name", "group"), (*self.stored, self.group or ALL), strict=True))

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
        options += [] if self.group is None else ["--group", self.group]
        options += [] if hold == "default" else ["--hold", hold]
        if self.queue_name is not None and self.queue_name.startswith("-"):
            return shlex.join(["conveyor-pg", "resume", *options, "--", self.queue_name])
        return shlex.join(["conveyor-pg", "resume", self.queue_name or "--all", *options])

    def __str__(self) -> str:
        jobs = "every job" if self.job_name is None else quoted(self.job_name)
        if self.group is not None:
            jobs += " of each group" if self.group == ALL else f" of group {quoted(self.group)}"
        queues = "every queue" if self.queue_name is None else f"queue {quoted(self.queue_name)}"
        return f"{jobs} in {queues}"


def _from_stored(queue_name: str, job_name: str) -> tuple[str | None, str | None]:
    return None if queue_name == ALL else queue_name, None if job_name == ALL else job_name


def from_row(kind: type[T], row: Sequence[Any]) -> T:
    """Builds a value from a row of its fields, in order, of which the first are a queue and a name."""
    values = (*_from_stored(*row[:2]), *row[2:])
    return kind(**dict(zip(kind.__struct_fields__, values, strict=False)))
