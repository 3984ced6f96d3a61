"""What the queue reports about itself."""

from datetime import datetime, timedelta
from typing import Any, Literal

import msgspec

from conveyor_pg.values.job import JobState
from conveyor_pg.values.pauses import GroupPauseStatus, Pause, PauseStatus


class Backlog(msgspec.Struct, frozen=True):
    """One name's jobs. Waiting ones are `runnable` or `held`; a flow's parent counts once it is ready."""

    queue_name: str
    name: str
    paused: bool
    runnable: int
    held: int
    delayed: int
    running: int
    failed: int
    oldest_runnable_age: timedelta | None
    """How long the oldest runnable job has been due."""
    abandoned: int = 0
    """Of the runnable or held: active jobs whose worker has died, which another must put back."""
    due_schedules: int = 0
    """Of the runnable or held: schedules that are due, which a worker must turn into jobs."""
    estimated: list[str] = []
    """The fields that come from a sample. Only `get_status(exact=False)` has any."""


class GroupStatus(msgspec.Struct, frozen=True):
    """One group's jobs. Those that are due are `held` if a pause holds them, and else `waiting`."""

    queue_name: str
    group: str
    waiting: int
    held: int
    delayed: int
    """Jobs that are not due, and ordered jobs behind one that is not."""
    running: int
    failed: int
    paused: bool
    """Whether the group has a pause of its own. Like a breaker's, it may cover only one job name."""
    concurrency: int | None
    """With `rate`, the limit that applies: the group's own, or else the default."""
    rate: str | None
    failed_job_id: int | None
    """The failed ordered job that holds the group, if one does."""
    total_groups: int
    """How many groups of this queue have unfinished or failed jobs and fit `containing`, listed or not."""


class GroupTotals(msgspec.Struct, frozen=True):
    """How many of a queue's groups are paused, limited or ramping. None counts the pauses on every queue."""

    queue_name: str | None
    paused: int
    """Groups with any pause."""
    held_by_failure: int
    """Of those, the groups that a failed ordered job holds."""
    pauses: int
    limits: int
    ramps: int


class WorkerInfo(msgspec.Struct, frozen=True):
    """A live worker. `queue_name` is its first queue, and `job_names` None if it takes every name there."""

    id: str
    queue_name: str
    job_names: list[str] | None
    host: str
    pid: int
    concurrency: int
    running: int
    paused: bool
    paused_locally: bool
    paused_by: str | None
    """Who paused it from outside, if anyone did."""
    started_at: datetime
    seen_at: datetime
    queue_names: list[str] = []
    """All of its queues, which share its `concurrency`."""
    job_names_by_queue: dict[str, list[str] | None] = {}
    has_batches: bool = False
    """Whether one of its slots may hold many jobs, so that `running` may exceed `concurrency`."""
    pause_reason: str | None = None
    """Why it was paused from outside."""

    def _takes(self, queue_name: str, job_name: str) -> bool:
        """Whether it has a handler for such a job, paused or not."""
        names = self.job_names_by_queue.get(queue_name, ())
        return names is None or job_name in names


class Limit(msgspec.Struct, frozen=True):
    """A limit on one job name or, with None, a whole queue."""

    queue_name: str
    job_name: str | None
    concurrency: int | None
    rate: str | None


class GroupLimit(msgspec.Struct, frozen=True):
    """The limit of one group or, with None, the default for each group."""

    queue_name: str
    group: str | None
    concurrency: int | None
    rate: str | None


class Ramp(msgspec.Struct, frozen=True):
    """A slow start. `started_at` is None until a worker first finds its jobs unpaused."""

    queue_name: str
    job_name: str | None
    duration: timedelta
    started_at: datetime | None
    per_second: float
    group: str | None = None


class Breaker(msgspec.Struct, frozen=True):
    """A circuit breaker. While "open" it waits for `retry_at`; while "testing", for its canary."""

    queue_name: str
    job_name: str
    failures: int
    within: timedelta
    cooldown: timedelta
    ramp: timedelta
    state: Literal["closed", "open", "testing"]
    trips: int
    retry_at: datetime | None
    per_group: bool = False
    """It trips for one group at a time, and stays "closed" for the name."""
    group: str | None = None
    """Set if this is the state of one such group, and not the breaker itself."""
    open_groups: int = 0
    """How many groups the breaker is open for, or is testing."""


class Status(msgspec.Struct, frozen=True):
    """Everything on the first screen of `conveyor-pg status`."""

    pauses: list[PauseStatus]
    backlog: list[Backlog]
    workers: list[WorkerInfo]
    limits: list[Limit]
    ramps: list[Ramp]
    breakers: list[Breaker]
    groups: list[GroupStatus] = []
    """The busiest few of each queue."""
    group_pauses: list[GroupPauseStatus] = []
    """The latest few that people made, then failed ordered jobs', then breakers' and handlers'."""
    group_limits: list[GroupLimit] = []
    """The first few, with the defaults first."""
    group_totals: list[GroupTotals] = []


class RunningJob(msgspec.Struct, frozen=True):
    """An active job that a wait is waiting for."""

    id: int
    queue_name: str
    name: str
    worker_id: str | None
    started_at: datetime | None
    group: str | None = None


Obstacle = Literal[
    "paused",
    "not-due",
    "signal",
    "sleep",
    "children",
    "same-key",
    "ordered",
    "breaker",
    "limit",
    "ramp",
    "no-worker",
    "workers-paused",
    "batch",
    "waiting-its-turn",
    "expired",
]


class Explanation(msgspec.Struct, frozen=True):
    """Why a job is not running. `str()` of it is the answer in plain words."""

    job_id: int
    state: JobState
    obstacles: list[Obstacle]
    pauses: list[Pause]
    text: str

    def __str__(self) -> str:
        return self.text


class Schedule(msgspec.Struct, frozen=True):
    """A repeating job. `next_run_at` is None once it has ended."""

    queue_name: str
    key: str
    name: str
    data: Any
    cron: str | None
    tz: str | None
    every: timedelta | None
    start: datetime | None
    end: datetime | None
    max_runs: int | None
    runs: int
    next_run_at: datetime | None
    last_job_id: int | None
    group: str | None = None
    overlap: bool = True
    set_name: str | None = None
    """The set that declares it, if it came from `set_schedules`."""
