"""What can be said about a job when it is added."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta, tzinfo
from typing import Any, Literal, NamedTuple, TypedDict, Unpack

Duration = timedelta | float | str
"""A timedelta, a number of seconds, or text such as "90s" or "in 5 minutes"."""

# This repeats the schema's default, because an add returns its jobs without reading them back.
DEFAULT_MAX_ATTEMPTS = 10


class JobOptions(TypedDict, total=False):
    """The keyword options of `Queue.add` and `NewJob`. None means the default."""

    priority: int | None
    """Lower runs first; ties run in the order added. The default is 0."""
    delay: Duration | None
    """How long the job waits before it may start."""
    run_at: datetime | None
    """When the job may start, with a time zone. Give this or `delay`."""
    max_attempts: int | None
    """Tries in all, the first included. The default is 10."""
    backoff: Duration | None
    """The wait before the first retry, which doubles for each later one. The default is 1 s."""
    max_backoff: Duration | None
    """The longest wait between tries; equal to `backoff` for a fixed wait. The default is 1 h."""
    timeout: Duration | None
    """How long one attempt may run. There is no limit by default."""
    max_stalls: int | None
    """The job fails once this many workers have died while running it. The default is 3."""
    group: str | None
    """Its tenant, customer or order. Groups take turns, and each can be limited and paused."""
    ordered: bool | None
    """It starts only once every earlier ordered job of its group has finished."""
    skip_failed: bool | None
    """If this ordered job fails for good, its group goes on. By default the group is held."""
    dedup_key: str | Literal[True] | None
    """Add nothing while an unfinished job has this key. True makes it from the name and data."""
    dedup_scope: Literal["name", "queue"] | None
    """Which jobs the key is compared with: by default this name's in this group, or the queue's."""
    dedup_window: Duration | None
    """Throttle: the key also holds for this long after the add, even if its job has finished."""
    dedup_replace: bool | None
    """Debounce: a duplicate replaces a job that has not started, and supersedes one that has."""
    meta: Mapping[str, str] | None
    """Strings that travel beside the data, such as a tenant or a trace. Up to 8 KiB."""
    expires: Duration | None
    """If it has not started this long after the add, it never does, and is cancelled."""
    expires_at: datetime | None
    """The same as a time, with a time zone. Give this or `expires`."""


class JobChanges(TypedDict, total=False):
    """What `Queue.update_job` can change. One that is left out stays, and None restores a default."""

    data: Any
    """The whole new payload. For a task, `task.new(...)` checks the arguments and encodes them."""
    priority: int | None
    delay: Duration | None
    """It counts from now, as `expires` does."""
    run_at: datetime | None
    max_attempts: int | None
    backoff: Duration | None
    max_backoff: Duration | None
    timeout: Duration | None
    max_stalls: int | None
    meta: Mapping[str, str] | None
    """It replaces all of the job's meta, with what middleware had added."""
    expires: Duration | None
    expires_at: datetime | None


class ScheduleOptions(JobOptions, total=False):
    """The keyword options of a task's or a definition's schedule: these, and any job option."""

    tz: str | tzinfo
    """The time zone of a cron expression. The default is UTC."""
    key: str | None
    """What the schedule is stored under. The default is the job's name."""
    start: datetime | None
    """It adds no job before this."""
    end: datetime | None
    """It adds no job after this."""
    max_runs: int | None
    """It ends after adding this many jobs."""
    overlap: bool
    """If false, a tick adds nothing until the last one's job has finished."""


SCHEDULE_OPTIONS = ("tz", "key", "start", "end", "max_runs", "overlap")


class Origin(NamedTuple):
    """What a definition gives each of its jobs, whichever way that job is then added."""

    encode: Callable[[object], bytes]
    queue_defaults: Mapping[str, Any]
    options: Mapping[str, Any]
    read_result: Callable[[object], Any] | None = None  # Only a task declares its result's type.


class NewJob:
    """A job to add: `NewJob("send-email", {"to": "bo@example.com"}, priority=1)`.

    In a flow it also has a `queue_name`, which like its `group` is by default its parent's, and may
    have `children`. It then runs once they have finished. If one fails for good or is cancelled, so
    does it fail, unless `on_child_failure` is "ignore".
    """

    __slots__ = (
        "_origin",
        "_result_goes_to",
        "children",
        "data",
        "name",
        "on_child_failure",
        "options",
        "queue_name",
    )

    def __init__(
        self,
        name: str,
        data: Any = None,
        *,
        queue_name: str | None = None,
        children: Iterable["NewJob"] = (),
        on_child_failure: Literal["fail", "ignore"] = "fail",
        **options: Unpack[JobOptions],
    ) -> None:
        self.name = name
        self.data = data
        self.options = options
        self.queue_name = queue_name
        self.children = children
        self.on_child_failure = on_child_failure
        self._origin: Origin | None = None
        # In a chain, the parameter that gets the last link's result, or "" if that is all the data.
        self._result_goes_to: str | None = None

    def __repr__(self) -> str:
        options = "".join(f", {key}={value!r}" for key, value in self.options.items())
        return f"NewJob({self.name!r}, {self.data!r}{options})"


class NewSchedule(NamedTuple):
    """A schedule for `Queue.set_schedules`: `NewSchedule(digest.new("sales"), cron="@daily")`.

    It has either `cron` or `every`. The other fields are the arguments of `Queue.cron`.
    """

    job: NewJob
    cron: str | None = None
    every: Duration | None = None
    tz: str | tzinfo = "UTC"
    key: str | None = None
    start: datetime | None = None
    end: datetime | None = None
    max_runs: int | None = None
    overlap: bool = True
