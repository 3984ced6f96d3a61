"""The errors of the public API. Each derives from `ConveyorError`."""

from typing import Any


class ConveyorError(Exception):
    """The base of every error that this library raises."""


class InvalidValue(ConveyorError, ValueError):
    """An argument has the right type but cannot be used. Nothing was written."""

    index: int | None = None
    """Of the job at fault, in a bulk add."""


class InvalidType(ConveyorError, TypeError):
    """An argument has the wrong type. Nothing was written."""

    index: int | None = None


class NotFound(ConveyorError, LookupError):
    """There is no such job, worker or schedule."""


class DatabaseError(ConveyorError):
    """PostgreSQL refused a statement. `sqlstate` is its five-character code, if it gave one."""

    def __init__(self, message: str, sqlstate: str | None = None) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate


class DatabaseUnavailable(DatabaseError):
    """The server could not be reached, or the connection to it was lost."""


class SchemaError(DatabaseError):
    """The tables are missing or out of date: run `conveyor-pg migrate`."""


class ShardError(DatabaseError):
    """A call failed on some shards. `errors` and the others' `results` are by the shard's name."""

    def __init__(
        self,
        message: str,
        results: dict[str, Any] | None = None,
        errors: dict[str, BaseException] | None = None,
    ) -> None:
        super().__init__(message)
        self.results, self.errors = results or {}, errors or {}


class ShardUnavailable(ShardError, DatabaseUnavailable):
    """A `ShardError` in which every shard that failed was out of reach, or did not reply."""


class WaitTimeout(ConveyorError, TimeoutError):
    """A wait ran out of time. `job_ids` are the jobs that it was still waiting for."""

    def __init__(self, message: str, job_ids: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.job_ids = job_ids


class SearchTimeout(ConveyorError, TimeoutError):
    """A search ran out of time before it had looked at every job. See [the guide](finding.md#long-searches).

    `found` is what the call would have returned, for the jobs that it covered. `share_done` is how
    much that was, from 0 to 1. The same call goes on when it is given this `after`.
    """

    def __init__(
        self, message: str, found: Any = None, after: int = 0, share_done: float = 0
    ) -> None:
        super().__init__(message)
        self.found, self.after, self.share_done = found, after, share_done


class JobFailed(ConveyorError):
    """The job that was waited for has failed for good. `job.errors` says how."""

    def __init__(self, message: str, job: Any = None) -> None:
        super().__init__(message)
        self.job = job


class JobCancelled(JobFailed):
    """The job that was waited for was cancelled, or has expired."""


class JobTimeout(ConveyorError, TimeoutError):
    """The error recorded for an attempt that outran its job's `timeout`."""


class PayloadError(ConveyorError, ValueError):
    """The error recorded for a job whose data does not fit its handler's type."""


class ProcessCrashed(ConveyorError):
    """The error recorded for an attempt whose process ended under it, with `isolation="process"`.

    `exit_code` is the process's status, or minus the number of the signal that killed it.
    """

    def __init__(self, message: str, exit_code: int = -9) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class MemoryExceeded(ProcessCrashed):
    """The error recorded for an attempt whose process was killed for passing `max_memory`."""


class Stalled(ConveyorError):
    """The error recorded for a job whose worker died while running it."""


class ChildFailed(ConveyorError):
    """The error of a parent whose child has failed for good, or was cancelled.

    `Steps.children` raises it in the handler, and `job` is then that child, unless it has been deleted.
    """

    _step: tuple[int, str] | None = None  # the id of the parent, and the name of its step

    def __init__(self, message: str = "", job: Any = None) -> None:
        super().__init__(message)
        self.job = job


class Expired(ConveyorError):
    """The error recorded for a job that was cancelled because it had not started by `expires_at`."""


class SignalTimeout(ConveyorError, TimeoutError):
    """A step's wait for a signal has timed out. Every replay raises it again."""
