"""The store: one database, and what concerns all of its queues."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from typing import Any, Self, Unpack

from msgspec import UNSET, UnsetType

from conveyor_pg._checks import ALL
from conveyor_pg._database import Database
from conveyor_pg._event_loop import running_loop
from conveyor_pg._notify.subscription import Subscription
from conveyor_pg._ops import (
    access,
    enqueue,
    jobs,
    limits,
    pauses,
    reports,
    schedules,
    search,
    statistics,
)
from conveyor_pg._ops.pauses import idle
from conveyor_pg._ops.search import bulk
from conveyor_pg.errors import InvalidType
from conveyor_pg.values.events import PauseEvent
from conveyor_pg.values.job import Job
from conveyor_pg.values.middleware import Middleware, check_middleware
from conveyor_pg.values.options import Duration, NewJob
from conveyor_pg.values.pauses import OfGroups, Pause, PauseChange, Resumed
from conveyor_pg.values.search import (
    SEARCH_TIMEOUT,
    BulkCount,
    BulkOptions,
    Failure,
    JobFilter,
    States,
    Where,
)
from conveyor_pg.values.statistics import Activity, RunTimes
from conveyor_pg.values.status import (
    Breaker,
    Explanation,
    GroupLimit,
    GroupStatus,
    Limit,
    Ramp,
    Schedule,
    Status,
    WorkerInfo,
)
from conveyor_pg.values.target import Target


class BaseStore:
    _is_async: bool
    middleware: list[Middleware]

    def __init__(
        self,
        url: str | Callable[[], str] | None = None,
        *,
        schema: str | None = None,
        pool_size: int = 10,
        listen_url: str | Callable[[], str] | None = None,
        middleware: Iterable[Middleware] = (),
    ) -> None:
        self._database = Database(url, schema, pool_size, listen_url)
        self.middleware = check_middleware(middleware)

    def using(self, url: str, *, schema: str | None = None) -> AbstractContextManager[None]:
        """A block in which this store, with its queues and workers, uses another database.

        It is for tests: `with store.using(conveyor_url): ...`. What the block opens, it closes.
        """
        return self._database.redirected(url, schema)

    def subscribe(
        self, queue_name: str | None, callback: Callable[[PauseEvent], object]
    ) -> Subscription:
        """Hear each pause and resume of a queue, or of all with None, from now on.

        `event.type` is "queue:paused" or "queue:resumed", whichever process or console did it.
        """
        loop = running_loop() if self._is_async else None
        return self._database.subscribe(queue_name, callback, loop)


def check_store(owner: object, store: object, kind: type) -> None:
    if not isinstance(store, kind):
        hint = ": its `.sync` is one" if hasattr(store, "sync") else ""
        raise InvalidType(
            f"{type(owner).__name__} needs store={kind.__name__}(...), "
            f"not {type(store).__name__}{hint}"
        )


class Store(BaseStore):
    """A PostgreSQL database that holds queues. It connects on first use, and is thread-safe.

        with Store("postgresql://app@localhost/app") as store:
            Queue("emails", store=store).add("send-email", {"to": "ada@example.com"})

    With no `url`, it reads CONVEYOR_DATABASE_URL, DATABASE_URL, then libpq's PG* variables, when it
    first connects. A function that returns the URL is called for each new connection.
    `listen_url` is a direct connection for wake-ups, for when `url` is a transaction pooler.
    """

    _is_async = False

    def add_flow(self, root: NewJob, *, connection: Any = None) -> Job[Any]:
        """Add a tree of jobs, across queues, or none of it. Returns the root, with its `children`.

        store.add_flow(NewJob("zip", queue_name="files", children=[NewJob("render", 1)]))
        """
        return self._database.run(enqueue.add_flow(root, self.middleware), connection)

    def get_job(self, job_id: int, *, connection: Any = None) -> Job[Any] | None:
        """`Queue.get_job`, for a job of any queue."""
        return self._database.run(jobs.get_job(ALL, job_id), connection)

    def get_jobs(
        self,
        queue_name: str | None = None,
        state: States | None = None,
        job_name: str | None = None,
        *,
        limit: int = 100,
        after: int | None = None,
        oldest_first: bool = False,
        brief: bool = False,
        timeout: Duration | UnsetType | None = UNSET,
        connection: Any = None,
        **where: Unpack[Where],
    ) -> list[Job[Any]]:
        """`Queue.get_jobs`, for any queue or all of them."""
        chosen = JobFilter.parse(queue_name, state, job_name, where)
        op = search.list_jobs(chosen, limit, after, oldest_first, brief, timeout)
        return self._database.run(op, connection)

    def count_jobs(
        self,
        queue_name: str | None = None,
        state: States | None = None,
        job_name: str | None = None,
        *,
        after: int | None = None,
        timeout: Duration | None = SEARCH_TIMEOUT,
        connection: Any = None,
        **where: Unpack[Where],
    ) -> int:
        """`Queue.count_jobs`, for any queue or all of them."""
        chosen = JobFilter.parse(queue_name, state, job_name, where)
        return self._database.run(search.count_jobs(chosen, after, timeout), connection)

    def get_failures(
        self,
        queue_name: str | None = None,
        job_name: str | None = None,
        *,
        after: int | None = None,
        timeout: Duration | None = SEARCH_TIMEOUT,
        **where: Unpack[Where],
    ) -> list[Failure]:
        """`Queue.get_failures`, for any queue or all of them."""
        chosen = JobFilter.parse(queue_name, "failed", job_name, where)
        return self._database.run(search.get_failures(chosen, after, timeout))

    def retry_jobs(
        self,
        queue_name: str,
        job_name: str | None = None,
        *,
        state: States = "failed",
        dry_run: bool = False,
        afresh: bool = False,
        **options: Unpack[BulkOptions],
    ) -> BulkCount:
        """`Queue.retry_jobs`, for any queue or, with "__all__", for every one."""
        op = bulk.retry(queue_name, state, job_name, dry_run, afresh, options)
        return self._database.run(op)

    def cancel_jobs(
        self,
        queue_name: str,
        job_name: str | None = None,
        *,
        state: States | None = None,
        dry_run: bool = False,
        **options: Unpack[BulkOptions],
    ) -> BulkCount:
        """`Queue.cancel_jobs`, for any queue or, with "__all__", for every one."""
        op = bulk.change("cancel", queue_name, state, job_name, dry_run, options)
        return self._database.run(op)

    def promote_jobs(
        self,
        queue_name: str,
        job_name: str | None = None,
        *,
        state: States | None = None,
        dry_run: bool = False,
        **options: Unpack[BulkOptions],
    ) -> BulkCount:
        """`Queue.promote_jobs`, for any queue or, with "__all__", for every one."""
        op = bulk.change("promote", queue_name, state, job_name, dry_run, options)
        return self._database.run(op)

    def remove_jobs(
        self,
        queue_name: str,
        job_name: str | None = None,
        *,
        state: States | None = None,
        dry_run: bool = False,
        **options: Unpack[BulkOptions],
    ) -> BulkCount:
        """`Queue.remove_jobs`, for any queue or, with "__all__", for every one."""
        op = bulk.change("remove", queue_name, state, job_name, dry_run, options)
        return self._database.run(op)

    def clean(
        self,
        queue_name: str,
        state: States,
        job_name: str | None = None,
        *,
        older_than: Duration = 0,
        dry_run: bool = False,
        **options: Unpack[BulkOptions],
    ) -> BulkCount:
        """`Queue.clean`, for any queue or, with "__all__", for every one."""
        op = bulk.clean(queue_name, state, job_name, older_than, dry_run, options)
        return self._database.run(op)

    def purge(
        self,
        queue_name: str,
        job_name: str | None = None,
        *,
        dry_run: bool = False,
        **options: Unpack[BulkOptions],
    ) -> BulkCount:
        """`Queue.purge`, for any queue or, with "__all__", for every one."""
        op = bulk.change("purge", queue_name, None, job_name, dry_run, options)
        return self._database.run(op)

    def get_children(self, job_id: int) -> list[Job[Any]]:
        """A parent's children as they are now, in the order added."""
        return self._database.run(jobs.get_children(job_id))

    def get_schedules(self, queue_name: str | None = None) -> list[Schedule]:
        """The schedules of every queue, or of one."""
        return self._database.run(schedules.get_schedules(Target.parse(queue_name)))

    def pause_job_name(
        self,
        queue_name: str,
        job_name: str | None,
        *,
        group: str | None = None,
        reason: str | None = None,
        duration: Duration | None = None,
        until: datetime | None = None,
        hold: str = "default",
        actor: str | None = None,
    ) -> Pause:
        """`Queue.pause`, for any queue. Either name may be "__all__"."""
        op = pauses.pause(
            Target.parse_explicit(queue_name, job_name, group), reason, duration, until, hold, actor
        )
        return self._database.run(self._database.with_events(op))

    def resume_job_name(
        self,
        queue_name: str,
        job_name: str | None,
        *,
        group: str | None = None,
        reason: str | None = None,
        hold: str = "default",
        force: bool = False,
        ramp: Duration | None = None,
        actor: str | None = None,
    ) -> Resumed:
        """`Queue.resume`, for any queue."""
        op = pauses.resume(
            Target.parse_explicit(queue_name, job_name, group), reason, hold, force, actor, ramp
        )
        return self._database.run(self._database.with_events(op))

    def pause_all(
        self,
        job_name: str | None = None,
        *,
        group: str | None = None,
        reason: str | None = None,
        duration: Duration | None = None,
        until: datetime | None = None,
        hold: str = "default",
        actor: str | None = None,
    ) -> Pause:
        """Pause every queue, present or future, or one job name in all of them."""
        op = pauses.pause(Target.parse(None, job_name, group), reason, duration, until, hold, actor)
        return self._database.run(self._database.with_events(op))

    def resume_all(
        self,
        job_name: str | None = None,
        *,
        group: str | None = None,
        reason: str | None = None,
        hold: str = "default",
        force: bool = False,
        ramp: Duration | None = None,
        actor: str | None = None,
    ) -> Resumed:
        """Lift a `pause_all`. Each queue's own pauses stay."""
        op = pauses.resume(Target.parse(None, job_name, group), reason, hold, force, actor, ramp)
        return self._database.run(self._database.with_events(op))

    def get_paused_job_names(self, queue_name: str) -> list[str]:
        """The paused names of a queue, with "__all__" first if the whole queue is paused."""
        return self._database.run(pauses.get_paused_job_names(Target.parse_explicit(queue_name)))

    def get_pauses(
        self,
        queue_name: str | None = None,
        *,
        group: str | None = None,
        limit: int = 1000,
        after: str | None = None,
    ) -> list[Pause]:
        """`Queue.get_pauses`, for any queue or all of them."""
        return self._database.run(
            pauses.get_pauses(Target.parse(queue_name, None, group), limit, after)
        )

    def get_pause_history(
        self,
        queue_name: str | None = None,
        job_name: str | None = None,
        *,
        group: str | None = None,
        limit: int = 100,
        of_groups: OfGroups = "people",
    ) -> list[PauseChange]:
        """`Queue.get_pause_history`, for any queue or all of them."""
        return self._database.run(
            pauses.get_history(Target.parse(queue_name, job_name, group), limit, of_groups)
        )

    def wait_until_idle(
        self,
        job_name: str | None = None,
        timeout: Duration | None = None,
        *,
        group: str | None = None,
        on_progress: idle.Progress | None = None,
    ) -> None:
        """`Queue.wait_until_idle`, for every queue."""
        return self._database.run(
            idle.wait_until_idle(Target.parse(None, job_name, group), timeout, on_progress)
        )

    def paused(
        self,
        job_name: str | None = None,
        *,
        group: str | None = None,
        reason: str | None = None,
        timeout: Duration | None = None,
        resume_on_error: bool = False,
    ) -> AbstractContextManager[Pause]:
        """`Queue.paused`, for every queue."""
        return self._paused(Target.parse(None, job_name, group), reason, timeout, resume_on_error)

    @contextmanager
    def _paused(
        self,
        target: Target,
        reason: str | None,
        timeout: Duration | None,
        resume_on_error: bool,
    ) -> Iterator[Pause]:
        window = idle.MaintenanceWindow(target, self._database.with_events)
        taken = self._database.run(window.open(reason, timeout))
        failure = None
        try:
            yield taken
        except BaseException as error:
            failure = error
            raise
        finally:
            self._database.run(window.close(failure, resume_on_error))

    def get_queue_names(self) -> list[str]:
        """Every queue that has a job, a pause or a worker."""
        return self._database.run(reports.get_queue_names())

    def get_job_names(self) -> dict[str, list[str]]:
        """For every queue with a job or a worker: the names that it has jobs of, or handlers for."""
        return self._database.run(reports.get_job_names())

    def get_activity(
        self,
        queue_name: str | None = None,
        job_name: str | None = None,
        *,
        last: Duration = "1h",
        points: int = 60,
        exact: bool = True,
    ) -> list[Activity]:
        """Throughput, backlog and run times over time, oldest first. The last point is still under way.

        It reaches back 30 days, whatever the retention. A point of over a minute is rounded up to whole
        minutes, or to whole hours if `last` is over two days. Finer points may reach back only as far as
        retention. With `exact=False` it is quick at any size, as it samples what is too much to read.
        """
        return self._database.run(
            statistics.get_activity(Target.parse(queue_name, job_name), last, points, exact)
        )

    def get_run_times(
        self,
        queue_name: str | None = None,
        job_name: str | None = None,
        *,
        last: Duration = "24h",
        limit: int = 100,
    ) -> list[RunTimes]:
        """The median and p95 of each name's run time and wait, busiest first, over up to 30 days."""
        return self._database.run(
            statistics.get_run_times(Target.parse(queue_name, job_name), last, limit)
        )

    def get_status(
        self, queue_name: str | None = None, *, groups: int = 10, exact: bool = True
    ) -> Status:
        """The pauses with what they hold, the backlog of each job name, and the live workers.

        `groups` bounds each list about groups. With 0 they are empty, and are not worked out. With
        `exact=False`, very large counts are estimated and marked so, and the busiest groups are left out.
        """
        return self._database.run(reports.get_status(Target.parse(queue_name), groups, exact))

    def get_limits(self) -> list[Limit]:
        """The limits of every queue."""
        return self._database.run(limits.get_limits(Target()))

    def get_ramps(self) -> list[Ramp]:
        """The ramps that are under way, or waiting to start, in every queue."""
        return self._database.run(limits.get_ramps(Target()))

    def get_groups(
        self, queue_name: str | None = None, *, containing: str = "", limit: int = 50
    ) -> list[GroupStatus]:
        """`Queue.get_groups`, for any queue or each of them, or only the names that contain a text."""
        return self._database.run(reports.get_groups(Target.parse(queue_name), limit, containing))

    def get_group_limits(self) -> list[GroupLimit]:
        """Every queue's limits for groups."""
        return self._database.run(limits.get_group_limits(Target()))

    def get_breakers(self) -> list[Breaker]:
        """The breakers of every queue."""
        return self._database.run(limits.get_breakers(Target()))

    def explain(self, job_id: int) -> Explanation:
        """`Queue.explain`, for a job of any queue."""
        return self._database.run(reports.explain(None, job_id))

    def get_workers(self, queue_name: str | None = None) -> list[WorkerInfo]:
        """The live workers, in every process."""
        return self._database.run(reports.get_workers(Target.parse(queue_name)))

    def pause_worker(
        self, worker_id: str, *, reason: str | None = None, actor: str | None = None
    ) -> WorkerInfo:
        """Stop one worker from taking jobs, until `resume_worker` or the end of its process."""
        return self._database.run(reports.set_worker_paused(worker_id, True, reason, actor))

    def resume_worker(
        self, worker_id: str, *, reason: str | None = None, actor: str | None = None
    ) -> WorkerInfo:
        """Undo `pause_worker`. A pause that the worker's own process made stays."""
        return self._database.run(reports.set_worker_paused(worker_id, False, reason, actor))

    def grant(self, role: str, part: str) -> None:
        """Give a database role the least that an "operator", "producer" or "worker" needs."""
        return self._database.run(access.grant(role, part))

    def close(self) -> None:
        """Close this store's workers, subscriptions and connections. A later call reconnects."""
        self._database.run(self._database.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()
