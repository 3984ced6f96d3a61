"""`Store` for asyncio. Only the waiting differs: both run the same operations."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from datetime import datetime
from functools import cached_property
from typing import Any, Self, Unpack

from msgspec import UNSET, UnsetType

from conveyor_pg._checks import ALL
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
from conveyor_pg.client.store import BaseStore, Store
from conveyor_pg.values.job import Job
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


class AsyncStore(BaseStore):
    """`Store` for asyncio: `async with AsyncStore(url) as store: ...`."""

    _is_async = True

    @cached_property
    def sync(self) -> Store:
        """The sync twin, for `def` handlers. It is closed with this store."""
        twin = Store.__new__(Store)
        twin._database, twin.middleware = self._database, self.middleware
        return twin

    async def add_flow(self, root: NewJob, *, connection: Any = None) -> Job[Any]:
        """Add a tree of jobs, across queues, or none of it. Returns the root, with its `children`."""
        return await self._database.run_async(enqueue.add_flow(root, self.middleware), connection)

    async def get_job(self, job_id: int, *, connection: Any = None) -> Job[Any] | None:
        """`AsyncQueue.get_job`, for a job of any queue."""
        return await self._database.run_async(jobs.get_job(ALL, job_id), connection)

    async def get_jobs(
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
        """`AsyncQueue.get_jobs`, for any queue or all of them."""
        chosen = JobFilter.parse(queue_name, state, job_name, where)
        op = search.list_jobs(chosen, limit, after, oldest_first, brief, timeout)
        return await self._database.run_async(op, connection)

    async def count_jobs(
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
        """`AsyncQueue.count_jobs`, for any queue or all of them."""
        chosen = JobFilter.parse(queue_name, state, job_name, where)
        return await self._database.run_async(search.count_jobs(chosen, after, timeout), connection)

    async def get_failures(
        self,
        queue_name: str | None = None,
        job_name: str | None = None,
        *,
        after: int | None = None,
        timeout: Duration | None = SEARCH_TIMEOUT,
        **where: Unpack[Where],
    ) -> list[Failure]:
        """`AsyncQueue.get_failures`, for any queue or all of them."""
        chosen = JobFilter.parse(queue_name, "failed", job_name, where)
        return await self._database.run_async(search.get_failures(chosen, after, timeout))

    async def retry_jobs(
        self,
        queue_name: str,
        job_name: str | None = None,
        *,
        state: States = "failed",
        dry_run: bool = False,
        afresh: bool = False,
        **options: Unpack[BulkOptions],
    ) -> BulkCount:
        """`AsyncQueue.retry_jobs`, for any queue or, with "__all__", for every one."""
        op = bulk.retry(queue_name, state, job_name, dry_run, afresh, options)
        return await self._database.run_async(op)

    async def cancel_jobs(
        self,
        queue_name: str,
        job_name: str | None = None,
        *,
        state: States | None = None,
        dry_run: bool = False,
        **options: Unpack[BulkOptions],
    ) -> BulkCount:
        """`AsyncQueue.cancel_jobs`, for any queue or, with "__all__", for every one."""
        op = bulk.change("cancel", queue_name, state, job_name, dry_run, options)
        return await self._database.run_async(op)

    async def promote_jobs(
        self,
        queue_name: str,
        job_name: str | None = None,
        *,
        state: States | None = None,
        dry_run: bool = False,
        **options: Unpack[BulkOptions],
    ) -> BulkCount:
        """`AsyncQueue.promote_jobs`, for any queue or, with "__all__", for every one."""
        op = bulk.change("promote", queue_name, state, job_name, dry_run, options)
        return await self._database.run_async(op)

    async def remove_jobs(
        self,
        queue_name: str,
        job_name: str | None = None,
        *,
        state: States | None = None,
        dry_run: bool = False,
        **options: Unpack[BulkOptions],
    ) -> BulkCount:
        """`AsyncQueue.remove_jobs`, for any queue or, with "__all__", for every one."""
        op = bulk.change("remove", queue_name, state, job_name, dry_run, options)
        return await self._database.run_async(op)

    async def clean(
        self,
        queue_name: str,
        state: States,
        job_name: str | None = None,
        *,
        older_than: Duration = 0,
        dry_run: bool = False,
        **options: Unpack[BulkOptions],
    ) -> BulkCount:
        """`AsyncQueue.clean`, for any queue or, with "__all__", for every one."""
        op = bulk.clean(queue_name, state, job_name, older_than, dry_run, options)
        return await self._database.run_async(op)

    async def purge(
        self,
        queue_name: str,
        job_name: str | None = None,
        *,
        dry_run: bool = False,
        **options: Unpack[BulkOptions],
    ) -> BulkCount:
        """`AsyncQueue.purge`, for any queue or, with "__all__", for every one."""
        op = bulk.change("purge", queue_name, None, job_name, dry_run, options)
        return await self._database.run_async(op)

    async def get_children(self, job_id: int) -> list[Job[Any]]:
        """A parent's children as they are now, in the order added."""
        return await self._database.run_async(jobs.get_children(job_id))

    async def get_schedules(self, queue_name: str | None = None) -> list[Schedule]:
        """The schedules of every queue, or of one."""
        return await self._database.run_async(schedules.get_schedules(Target.parse(queue_name)))

    async def pause_job_name(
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
        """`AsyncQueue.pause`, for any queue. Either name may be "__all__"."""
        op = pauses.pause(
            Target.parse_explicit(queue_name, job_name, group), reason, duration, until, hold, actor
        )
        return await self._database.run_async(self._database.with_events(op))

    async def resume_job_name(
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
        """`AsyncQueue.resume`, for any queue."""
        op = pauses.resume(
            Target.parse_explicit(queue_name, job_name, group), reason, hold, force, actor, ramp
        )
        return await self._database.run_async(self._database.with_events(op))

    async def pause_all(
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
        return await self._database.run_async(self._database.with_events(op))

    async def resume_all(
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
        return await self._database.run_async(self._database.with_events(op))

    async def get_paused_job_names(self, queue_name: str) -> list[str]:
        """The paused names of a queue, with "__all__" first if the whole queue is paused."""
        return await self._database.run_async(
            pauses.get_paused_job_names(Target.parse_explicit(queue_name))
        )

    async def get_pauses(
        self,
        queue_name: str | None = None,
        *,
        group: str | None = None,
        limit: int = 1000,
        after: str | None = None,
    ) -> list[Pause]:
        """Every pause in force, or those that reach one queue."""
        return await self._database.run_async(
            pauses.get_pauses(Target.parse(queue_name, None, group), limit, after)
        )

    async def get_pause_history(
        self,
        queue_name: str | None = None,
        job_name: str | None = None,
        *,
        group: str | None = None,
        limit: int = 100,
        of_groups: OfGroups = "people",
    ) -> list[PauseChange]:
        """The latest `limit` changes, oldest first."""
        return await self._database.run_async(
            pauses.get_history(Target.parse(queue_name, job_name, group), limit, of_groups)
        )

    async def wait_until_idle(
        self,
        job_name: str | None = None,
        timeout: Duration | None = None,
        *,
        group: str | None = None,
        on_progress: idle.Progress | None = None,
    ) -> None:
        """`AsyncQueue.wait_until_idle`, for every queue."""
        return await self._database.run_async(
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
    ) -> AbstractAsyncContextManager[Pause]:
        """`AsyncQueue.paused`, for every queue."""
        return self._paused(Target.parse(None, job_name, group), reason, timeout, resume_on_error)

    @asynccontextmanager
    async def _paused(
        self,
        target: Target,
        reason: str | None,
        timeout: Duration | None,
        resume_on_error: bool,
    ) -> AsyncIterator[Pause]:
        window = idle.MaintenanceWindow(target, self._database.with_events)
        taken = await self._database.run_async(window.open(reason, timeout))
        failure = None
        try:
            yield taken
        except BaseException as error:
            failure = error
            raise
        finally:
            await self._database.run_async(window.close(failure, resume_on_error))

    async def get_queue_names(self) -> list[str]:
        """Every queue that has a job, a pause or a worker."""
        return await self._database.run_async(reports.get_queue_names())

    async def get_job_names(self) -> dict[str, list[str]]:
        """For every queue with a job or a worker: the names that it has jobs of, or handlers for."""
        return await self._database.run_async(reports.get_job_names())

    async def get_activity(
        self,
        queue_name: str | None = None,
        job_name: str | None = None,
        *,
        last: Duration = "1h",
        points: int = 60,
        exact: bool = True,
    ) -> list[Activity]:
        """Throughput, backlog and run times over time, oldest first. The last point is still under way."""
        return await self._database.run_async(
            statistics.get_activity(Target.parse(queue_name, job_name), last, points, exact)
        )

    async def get_run_times(
        self,
        queue_name: str | None = None,
        job_name: str | None = None,
        *,
        last: Duration = "24h",
        limit: int = 100,
    ) -> list[RunTimes]:
        """The median and p95 of each name's run time and wait, busiest first, over up to 30 days."""
        return await self._database.run_async(
            statistics.get_run_times(Target.parse(queue_name, job_name), last, limit)
        )

    async def get_status(
        self, queue_name: str | None = None, *, groups: int = 10, exact: bool = True
    ) -> Status:
        """The pauses with what they hold, the backlog of each job name, and the live workers."""
        return await self._database.run_async(
            reports.get_status(Target.parse(queue_name), groups, exact)
        )

    async def get_limits(self) -> list[Limit]:
        """The limits of every queue."""
        return await self._database.run_async(limits.get_limits(Target()))

    async def get_ramps(self) -> list[Ramp]:
        """The ramps that are under way, or waiting to start, in every queue."""
        return await self._database.run_async(limits.get_ramps(Target()))

    async def get_groups(
        self, queue_name: str | None = None, *, containing: str = "", limit: int = 50
    ) -> list[GroupStatus]:
        """`AsyncQueue.get_groups`, for any queue or each of them, or only the names that contain a text."""
        return await self._database.run_async(
            reports.get_groups(Target.parse(queue_name), limit, containing)
        )

    async def get_group_limits(self) -> list[GroupLimit]:
        """Every queue's limits for groups."""
        return await self._database.run_async(limits.get_group_limits(Target()))

    async def get_breakers(self) -> list[Breaker]:
        """The breakers of every queue."""
        return await self._database.run_async(limits.get_breakers(Target()))

    async def explain(self, job_id: int) -> Explanation:
        """`AsyncQueue.explain`, for a job of any queue."""
        return await self._database.run_async(reports.explain(None, job_id))

    async def get_workers(self, queue_name: str | None = None) -> list[WorkerInfo]:
        """The live workers, in every process."""
        return await self._database.run_async(reports.get_workers(Target.parse(queue_name)))

    async def pause_worker(
        self, worker_id: str, *, reason: str | None = None, actor: str | None = None
    ) -> WorkerInfo:
        """Stop one worker from taking jobs, until `resume_worker` or the end of its process."""
        return await self._database.run_async(
            reports.set_worker_paused(worker_id, True, reason, actor)
        )

    async def resume_worker(
        self, worker_id: str, *, reason: str | None = None, actor: str | None = None
    ) -> WorkerInfo:
        """Undo `pause_worker`. A pause that the worker's own process made stays."""
        return await self._database.run_async(
            reports.set_worker_paused(worker_id, False, reason, actor)
        )

    async def grant(self, role: str, part: str) -> None:
        """Give a database role the least that an "operator", "producer" or "worker" needs."""
        return await self._database.run_async(access.grant(role, part))

    async def close(self) -> None:
        """Close this store's workers, subscriptions and connections. A later call reconnects."""
        await self._database.close_async()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()
