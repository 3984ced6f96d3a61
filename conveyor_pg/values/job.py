"""A job, as it stood when it was read."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    NoReturn,
    Protocol,
    get_args,
    overload,
)

import msgspec

from conveyor_pg import _payloads
from conveyor_pg.errors import InvalidValue
from conveyor_pg.values.attempts import JobAttempt, JobError, list_attempts

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Data = TypeVar("Data", default=Any)
else:
    from typing import TypeVar

    Data = TypeVar("Data")

JobState = Literal[
    "waiting", "delayed", "waiting-children", "active", "completed", "failed", "cancelled"
]
StopReason = Literal["timeout", "cancel", "release"]
STATES: tuple[JobState, ...] = get_args(JobState)
FINISHED: tuple[JobState, ...] = ("completed", "failed", "cancelled")


def parse_state(text: object) -> object:
    """The state that someone means by "FAILED" or "canceled". Anything else is returned as it is."""
    spelt = isinstance(text, str) and text.strip().lower().replace("_", "-").replace(" ", "-")
    return "cancelled" if spelt == "canceled" else spelt if spelt in STATES else text


class WorkerChannel(Protocol):
    """All that a job in a handler asks of its worker.

    Only text and bytes cross it, so the worker may be in another thread or another process.
    """

    worker_id: str
    journal: Any
    """What `Steps` knows of this attempt, once the handler has used it."""

    def check_stop(self) -> StopReason | None:
        """Any reason to stop. A handler that has been given one may have stopped halfway."""

    def on_handler_return(self) -> None:
        """From now on, `check_stop` answers only with a reason that the handler was given."""

    def send_progress(self, encoded: bytes) -> None: ...

    def send_log_line(self, line: str) -> None: ...

    def ask_for_steps(self, request: bytes, on_reply: Callable[[bytes], object]) -> None:
        """See _ops/steps. `on_reply` is called once, on any thread."""


class _EmptySequence(tuple[Any, ...]):
    """One shared default that equals [], so that a job does not cost three new lists."""

    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and not other

    def __ne__(self, other: object) -> bool:
        return not self == other


class _EmptyMeta(dict[str, str]):
    """One shared default for `meta`. It is a dict so that it encodes as JSON, but cannot be changed."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a job's meta cannot be changed")

    __setitem__ = __ior__ = setdefault = update = _refuse


_EMPTY = _EmptySequence()


class Job(msgspec.Struct, Generic[Data]):
    """A job. Annotate a handler's argument as `Job[Email]` to get `data` as that type."""

    id: int
    queue_name: str
    name: str
    data: Data
    state: JobState
    priority: int
    attempt: int
    """1 on the first run, and 0 before it."""
    max_attempts: int
    created_at: datetime
    run_at: datetime
    started_at: datetime | None = None
    _channel: Any = None  # A WorkerChannel, while it is in a handler.
    stalls: int = 0
    """How many workers have died while running it."""
    finished_at: datetime | None = None
    parent_id: int | None = None
    dedup_key: str | None = None
    result: Any = None
    errors: Sequence[JobError] = _EMPTY
    """The last 50 failures, oldest first."""
    progress: Any = None
    logs: Sequence[str] = _EMPTY
    """The last 1,000 lines from `log`. In a handler, this is empty."""
    children: Sequence["Job[Any]"] = _EMPTY
    """In a parent's handler, and from `add_flow`: its children, in the order given.

    In a handler, a child's `data`, `progress` and `logs` are read from the database on first use.
    """
    is_duplicate: bool = False
    """From `add`: this job already had the `dedup_key`, and no new one was added."""
    meta: Mapping[str, str] = _EmptyMeta()
    """The option `meta`, with whatever middleware added to it."""
    group: str | None = None
    """The tenant or other group that it belongs to."""
    ordered: bool = False
    """It takes its place in its group's order."""
    expires_at: datetime | None = None
    """From then on it never starts, and is cancelled with the error `Expired` unless it is active."""
    worker_id: str | None = None
    """The worker that claimed it last. It is None after a rescue."""
    cancel_requested: bool = False
    """It was cancelled while it ran. If it is still active, it has been asked to stop."""

    @property
    def attempts(self) -> list[JobAttempt]:
        """Each of `errors`, and the latest attempt if that has not failed, with their log lines."""
        is_spent = self.state in ("active", "completed") or self.cancel_requested
        number = max(1, self.attempt + (not is_spent))
        ended = self.finished_at if is_spent else None
        latest = JobAttempt(number, self.started_at, ended, self.worker_id, None, [])
        return list_attempts(self.errors, self.logs, latest)

    @property
    def should_stop(self) -> bool:
        """In a handler: whether a timeout, a cancel or a shutdown has asked it to stop.

        A long `def` handler checks this and returns; an `async def` handler is cancelled. One that
        ends without having been told has done its work, so its result stands.
        """
        return self.stop_reason is not None

    @property
    def stop_reason(self) -> StopReason | None:
        """Why it should stop: "timeout", "cancel", or "release" at a shutdown or a lost lease."""
        return None if self._channel is None else self._worker().check_stop()

    def update_progress(self, value: object) -> None:
        """In a handler: set `progress` to any JSON value. It is stored within 100 ms.

        This does not wait on the database, so an `async def` handler does not await it.
        """
        encoded = _payloads.encode("progress", value)
        self._worker().send_progress(encoded)
        self.progress = value

    def log(self, text: str) -> None:
        """In a handler: add a line to `logs`. It is stored as `update_progress` is."""
        self._worker().send_log_line(_payloads.readable(str(text), 2_000))

    def as_dict(self) -> dict[str, Any]:
        """Its stored fields, for JSON."""
        fields = msgspec.structs.asdict(self)
        return {
            k: v for k, v in fields.items() if k not in ("_channel", "children", "is_duplicate")
        }

    def _worker(self) -> WorkerChannel:
        if self._channel is None:
            raise InvalidValue(f"job {self.id} is not in a handler, so it cannot report on itself")
        channel: WorkerChannel = self._channel
        return channel

    def __repr__(self) -> str:
        # No payload: this is what reaches the logs.
        return f"<Job {self.id} {self.name!r} in {self.queue_name!r}: {self.state}>"


class PartialJob(Job[Any], dict=True):
    """A child that was loaded without some large fields. Using one reads it from the database."""

    @classmethod
    def without(
        cls, job: Job[Any], fields: Iterable[str], read: Callable[[int, str], None]
    ) -> "PartialJob":
        """`read` takes the job's id and a field, and sets that field."""
        partial = cls(*msgspec.structs.astuple(job))
        vars(partial)["_read"] = read
        for field in fields:
            delattr(partial, field)
        return partial

    def __getattr__(self, field: str) -> Any:
        if field in Job.__struct_fields__:
            vars(self)["_read"](self.id, field)
        return object.__getattribute__(self, field)

    def _whole(self) -> Job[Any]:
        return Job(*[getattr(self, field) for field in Job.__struct_fields__])

    def as_dict(self) -> dict[str, Any]:
        return self._whole().as_dict()

    def __eq__(self, other: object) -> bool:
        return self._whole() == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __copy__(self) -> Job[Any]:
        return self._whole()

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._whole().__reduce__()


_DETAILS = frozenset(Job.__struct_fields__[Job.__struct_fields__.index("stalls") :])


def build_job(
    id: int,
    queue_name: str,
    name: str,
    data: Any,
    state: JobState,
    priority: int,
    attempt: int,
    max_attempts: int,
    created_at: datetime,
    run_at: datetime,
    started_at: datetime | None,
    details: Mapping[str, Any] | None,
) -> Job[Any]:
    """The one way to make a job, whether from an add, a claim or a row.

    `details` has the other fields by name. One that is None keeps its default, and one that this
    release does not know is ignored, since a newer schema may send it.
    """
    job: Job[Any] = Job(
        id, queue_name, name, data, state, priority, attempt, max_attempts, created_at, run_at, started_at
    )  # fmt: skip
    if details:
        for field, value in details.items():
            if value is not None and field in _DETAILS:
                setattr(job, field, value)
    return job


current_job: ContextVar[Job[Any] | None] = ContextVar("current_job", default=None)


@overload
def get_current_job() -> Job[Any]: ...
@overload
def get_current_job(*, required: bool) -> Job[Any] | None: ...
def get_current_job(*, required: bool = True) -> Job[Any] | None:
    """The job that this task or handler is running. Elsewhere it raises or, unless `required`, is None."""
    if (job := current_job.get()) is None and required:
        raise InvalidValue(
            "no job is running here, as in a plain call of a task or a thread that it has started. "
            "Pass required=False to get None, or in a test use conveyor_pg.testing.running"
        )
    return job
