"""What the queue reports about itself."""

from datetime import datetime, timedelta
from typing import Any, Literal

import msgspec

from conveyor_pg.values.job import JobState
from conveyor_pg.values.pauses import Pause, PauseStatus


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


class Activity(msgspec.Struct, frozen=True):
    """One stretch of time: the jobs that finished in it, and those that were waiting at its end."""

    start: datetime
    length: timedelta
    completed: int
    failed: int
    waiting: int


class WorkerInfo(msgspec.Struct, frozen=True):
    """A live worker. `job_names` is None if it takes every name."""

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


class Status(msgspec.Struct, frozen=True):
    """Everything on the first screen of `conveyor-pg status`."""

    pauses: list[PauseStatus]
    backlog: list[Backlog]
    workers: list[WorkerInfo]
    limits: list[Limit]
    ramps: list[Ramp]
    breakers: list[Breaker]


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
    "children",
    "same-key",
    "breaker",
    "limit",
    "ramp",
    "no-worker",
    "workers-paused",
    "waiting-its-turn",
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
