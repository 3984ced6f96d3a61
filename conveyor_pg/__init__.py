"""A fast PostgreSQL job queue, with a pause that you can trust.

store = Store("postgresql://app@localhost/app")
queue = Queue("emails", store=store)
queue.add("send-email", {"to": "ada@example.com"})
Worker("emails", send, store=store, concurrency=10).run()
"""

from conveyor_pg._notify.subscription import Subscription
from conveyor_pg.client.async_queue import AsyncQueue
from conveyor_pg.client.async_store import AsyncStore
from conveyor_pg.client.chains import chain
from conveyor_pg.client.definitions import AsyncDefinition, Definition
from conveyor_pg.client.queue import Queue
from conveyor_pg.client.shards import AsyncShards, Shards
from conveyor_pg.client.steps import AsyncSteps, Steps
from conveyor_pg.client.store import Store
from conveyor_pg.client.tasks import AsyncTask, Task
from conveyor_pg.errors import (
    ChildFailed,
    ConveyorError,
    DatabaseError,
    DatabaseUnavailable,
    Expired,
    InvalidType,
    InvalidValue,
    JobCancelled,
    JobFailed,
    JobTimeout,
    MemoryExceeded,
    NotFound,
    PayloadError,
    ProcessCrashed,
    SchemaError,
    SearchTimeout,
    ShardError,
    ShardUnavailable,
    SignalTimeout,
    Stalled,
    WaitTimeout,
)
from conveyor_pg.values.attempts import JobAttempt, JobError
from conveyor_pg.values.batch import Batch
from conveyor_pg.values.directives import PauseGroup, PauseJobName, Snooze, Unrecoverable
from conveyor_pg.values.events import (
    ErrorEvent,
    Events,
    JobChange,
    JobEvent,
    PauseEvent,
    WorkerEvent,
)
from conveyor_pg.values.job import Job, JobState, get_current_job
from conveyor_pg.values.log_fields import JobLogFilter
from conveyor_pg.values.middleware import Middleware
from conveyor_pg.values.options import Duration, JobOptions, NewJob, NewSchedule
from conveyor_pg.values.pauses import GroupPauseStatus, Pause, PauseChange, PauseStatus, Resumed
from conveyor_pg.values.search import BulkCount, Failure
from conveyor_pg.values.statistics import Activity, RunTimes
from conveyor_pg.values.status import (
    Backlog,
    Breaker,
    Explanation,
    GroupLimit,
    GroupStatus,
    GroupTotals,
    Limit,
    Ramp,
    RunningJob,
    Schedule,
    Status,
    WorkerInfo,
)
from conveyor_pg.values.steps import SignalResult, Step, Suspended
from conveyor_pg.worker.workers import AsyncWorker, AsyncWorkerGroup, Worker, WorkerGroup

__all__ = [
    "Activity",
    "AsyncDefinition",
    "AsyncQueue",
    "AsyncShards",
    "AsyncSteps",
    "AsyncStore",
    "AsyncTask",
    "AsyncWorker",
    "AsyncWorkerGroup",
    "Backlog",
    "Batch",
    "Breaker",
    "BulkCount",
    "ChildFailed",
    "ConveyorError",
    "DatabaseError",
    "DatabaseUnavailable",
    "Definition",
    "Duration",
    "ErrorEvent",
    "Events",
    "Expired",
    "Explanation",
    "Failure",
    "GroupLimit",
    "GroupPauseStatus",
    "GroupStatus",
    "GroupTotals",
    "InvalidType",
    "InvalidValue",
    "Job",
    "JobAttempt",
    "JobCancelled",
    "JobChange",
    "JobError",
    "JobEvent",
    "JobFailed",
    "JobLogFilter",
    "JobOptions",
    "JobState",
    "JobTimeout",
    "Limit",
    "MemoryExceeded",
    "Middleware",
    "NewJob",
    "NewSchedule",
    "NotFound",
    "Pause",
    "PauseChange",
    "PauseEvent",
    "PauseGroup",
    "PauseJobName",
    "PauseStatus",
    "PayloadError",
    "ProcessCrashed",
    "Queue",
    "Ramp",
    "Resumed",
    "RunTimes",
    "RunningJob",
    "Schedule",
    "SchemaError",
    "SearchTimeout",
    "ShardError",
    "ShardUnavailable",
    "Shards",
    "SignalResult",
    "SignalTimeout",
    "Snooze",
    "Stalled",
    "Status",
    "Step",
    "Steps",
    "Store",
    "Subscription",
    "Suspended",
    "Task",
    "Unrecoverable",
    "WaitTimeout",
    "Worker",
    "WorkerEvent",
    "WorkerGroup",
    "WorkerInfo",
    "chain",
    "get_current_job",
    "migrate",
]


def migrate(url: str | None = None, *, schema: str | None = None, revision: str = "head") -> None:
    """Create or upgrade the tables, as `alembic upgrade head` does. Safe from many processes."""
    from conveyor_pg.schema.runner import migrate  # only now, because Alembic is slow to load

    migrate(url, schema=schema, revision=revision)
