"""`Queue` for asyncio. Only the waiting differs: both run the same operations."""

from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from datetime import datetime, tzinfo
from functools import cached_property, partial
from typing import Any, Unpack, overload

from msgspec import UNSET, UnsetType

from conveyor_pg._notify.subscription import Subscription
from conveyor_pg._ops import enqueue, jobs, limits, pauses, reports, schedules, search, steps
from conveyor_pg._ops.jobs import editing, manage
from conveyor_pg._ops.pauses import idle
from conveyor_pg._ops.search import bulk
from conveyor_pg.client.async_store import AsyncStore
from conveyor_pg.client.base_queue import BaseQueue
from conveyor_pg.client.definitions import AsyncDefinition, Backoff, ErrorTypes, Policy, T
from conveyor_pg.client.queue import Queue
from conveyor_pg.client.tasks import AsyncTask, P, R
from conveyor_pg.values.events import JobChange
from conveyor_pg.values.job import Job, JobState
from conveyor_pg.values.options import Duration, JobChanges, JobOptions, NewJob, NewSchedule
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
from conveyor_pg.values.status import (
    Backlog,
    Breaker,
    Explanation,
    GroupLimit,
    GroupStatus,
    Limit,
    Schedule,
)
from conveyor_pg.values.steps import SignalResult, Step


class AsyncQueue(BaseQueue[AsyncStore]):
    """`Queue` for asyncio: `await queue.add("send-email", {"to": "ada@example.com"})`."""

    _store_type = AsyncStore

    @cached_property
    def sync(self) -> Queue:
        """The sync twin, for `def` handlers that enqueue. It shares this queue's events."""
        twin = Queue(self.name, store=self.store.sync)
        vars(twin).update({key: value for key, value in vars(self).items() if key != "store"})
        return twin

    async def add(
        self, name: str, data: Any = None, *, connection: Any = None, **options: Unpack[JobOptions]
    ) -> Job[Any]:
        """Add one job. With `connection`, it commits or rolls back with the caller's work."""
        op = enqueue.add_job(
            self.name, NewJob(name, data, **options), self._defaults, self._middleware
        )
        return self._emit_added(await self._database.run_async(op, connection))[0]

    async def add_bulk(self, jobs: Iterable[NewJob], *, connection: Any = None) -> list[Job[Any]]:
        """Add all of the jobs, in order, or none of them."""
        op = enqueue.add_jobs(self.name, jobs, self._defaults, self._middleware)
        return self._emit_added(await self._database.run_async(op, connection))

    def define(
        self,
        name: str,
        data_type: type[T],
        *,
        retry_delay: Backoff | None = None,
        retry_on: ErrorTypes | None = None,
        aliases: Iterable[str] = (),
        **options: Unpack[JobOptions],
    ) -> AsyncDefinition[T]:
        """Write a job's name, type and options once: `charge = queue.define("charge", Charge)`."""
        return AsyncDefinition(
            self, name, data_type, Policy(aliases, retry_on, retry_delay), options
        )

    @overload
    def task(
        self,
        function: Callable[P, R],
        /,
        *,
        name: str | None = None,
        retry_delay: Backoff | None = None,
        retry_on: ErrorTypes | None = None,
        aliases: Iterable[str] = (),
        **options: Unpack[JobOptions],
    ) -> AsyncTask[P, R]: ...
    @overload
    def task(
        self,
        /,
        *,
        name: str | None = None,
        retry_delay: Backoff | None = None,
        retry_on: ErrorTypes | None = None,
        aliases: Iterable[str] = (),
        **options: Unpack[JobOptions],
    ) -> Callable[[Callable[P, R]], AsyncTask[P, R]]: ...
    def task(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        name: str | None = None,
        retry_delay: Backoff | None = None,
        retry_on: ErrorTypes | None = None,
        aliases: Iterable[str] = (),
        **options: Unpack[JobOptions],
    ) -> Any:
        """Make a function a [task](tasks.md): `@queue.task`, or `@queue.task(max_attempts=5)`.

        Its name is by default the function's own. With `retry_on`, any other error is final.
        It also runs the jobs that are stored under `aliases`, and a pause of its name holds those.
        """
        policy = Policy(aliases, retry_on, retry_delay)
        decorate = partial(AsyncTask, self, name=name, policy=policy, options=options)
        return decorate if function is None else decorate(function)

    async def cron(
        self,
        expression: str,
        name: str,
        data: Any = None,
        *,
        tz: str | tzinfo = "UTC",
        key: str | None = None,
        start: datetime | None = None,
        end: datetime | None = None,
        max_runs: int | None = None,
        overlap: bool = True,
        **options: Unpack[JobOptions],
    ) -> Schedule:
        """Add a job at each tick: `queue.cron("0 9 * * MON", "digest", tz="Europe/Paris")`."""
        new = NewJob(name, data, **options)
        op = self._schedules.save(
            NewSchedule(new, expression, None, tz, key, start, end, max_runs, overlap)
        )
        return await self._database.run_async(op)

    async def every(
        self,
        interval: Duration,
        name: str,
        data: Any = None,
        *,
        key: str | None = None,
        start: datetime | None = None,
        end: datetime | None = None,
        max_runs: int | None = None,
        overlap: bool = True,
        **options: Unpack[JobOptions],
    ) -> Schedule:
        """As `cron`, at a fixed interval. The first run is at `start`, or one interval from now."""
        new = NewJob(name, data, **options)
        op = self._schedules.save(
            NewSchedule(new, None, interval, "UTC", key, start, end, max_runs, overlap)
        )
        return await self._database.run_async(op)

    async def set_schedules(
        self, schedules: Iterable[NewSchedule], *, name: str = "default", version: int | None = None
    ) -> list[Schedule]:
        """Declare a whole set of schedules: save these, and remove any others that the set had.

        Schedules outside the set called `name` are left alone. A call with a lower `version` than
        an earlier one changes nothing. It returns the set as it now stands.
        """
        return await self._database.run_async(self._schedules.replace_set(schedules, name, version))

    async def get_schedules(self) -> list[Schedule]:
        """This queue's schedules, those that have ended included."""
        return await self._database.run_async(schedules.get_schedules(self._target()))

    async def remove_schedule(self, key: str) -> bool:
        """Stop a schedule, and say whether there was one. Jobs that it has added stay."""
        return await self._database.run_async(schedules.remove_schedule(self.name, key))

    async def get_job(self, job_id: int, *, connection: Any = None) -> Job[Any] | None:
        """The job as it is now, or None if this queue has no such job."""
        return await self._database.run_async(jobs.get_job(self.name, job_id), connection)

    async def get_jobs(
        self,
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
        """A page of the jobs that [match](finding.md), newest first: `get_jobs("failed", text="cus_7")`.

        For the next page, pass the last job's id as `after`. With `brief`, the jobs come without data,
        result, progress or logs, and with only their last error, less its traceback.
        """
        chosen = JobFilter.parse(self.name, state, job_name, where)
        op = search.list_jobs(chosen, limit, after, oldest_first, brief, timeout)
        return await self._database.run_async(op, connection)

    async def count_jobs(
        self,
        state: States | None = None,
        job_name: str | None = None,
        *,
        after: int | None = None,
        timeout: Duration | None = SEARCH_TIMEOUT,
        connection: Any = None,
        **where: Unpack[Where],
    ) -> int:
        """How many jobs match. Like every search, it raises `SearchTimeout` if it cannot finish."""
        chosen = JobFilter.parse(self.name, state, job_name, where)
        return await self._database.run_async(search.count_jobs(chosen, after, timeout), connection)

    async def get_failures(
        self,
        job_name: str | None = None,
        *,
        after: int | None = None,
        timeout: Duration | None = SEARCH_TIMEOUT,
        **where: Unpack[Where],
    ) -> list[Failure]:
        """The failed jobs that match, by name and type of error, with the commonest first."""
        chosen = JobFilter.parse(self.name, "failed", job_name, where)
        return await self._database.run_async(search.get_failures(chosen, after, timeout))

    async def wait_until_finished(self, job_id: int, timeout: Duration | None = None) -> Any:
        """Return the job's result, or raise `JobFailed`, `JobCancelled` or `WaitTimeout`."""
        op = jobs.wait_until_finished(self.name, job_id, timeout, self._database.watch)
        return await self._database.run_async(op)

    async def watch(
        self, callback: Callable[[JobChange], object], job_id: int | None = None
    ) -> Subscription:
        """Hear each change of state or progress, in any process, of one job or all of this queue's."""
        op = self._database.start_watching(self.name, callback, job_id, self.store._is_async)
        return await self._database.run_async(op)

    async def cancel(self, job_id: int) -> bool:
        """Cancel an unfinished job and its descendants. A running one is asked to stop."""
        return await self._database.run_async(manage.cancel(self.name, job_id))

    async def retry(self, job_id: int, *, afresh: bool = False) -> bool:
        """Run a failed, cancelled or completed job again, with all of its attempts.

        It keeps its steps and signals, unless it had completed or starts `afresh`.
        """
        return await self._database.run_async(manage.retry(self.name, job_id, afresh))

    async def signal(
        self, job_id: int, name: str, data: Any = None, *, connection: Any = None
    ) -> SignalResult:
        """Answer a job's `steps.wait_for(name)`, before or after it begins to wait."""
        op = steps.signal(self.name, job_id, name, data)
        return await self._database.run_async(op, connection)

    async def get_steps(self, job_id: int, *, connection: Any = None) -> list[Step]:
        """A job's steps and signals, oldest first. A job that this queue lacks has none."""
        return await self._database.run_async(jobs.get_steps(self.name, job_id), connection)

    async def promote(self, job_id: int) -> bool:
        """Make a delayed job waiting now. It ends a step's sleep, but not a wait for a signal."""
        return await self._database.run_async(manage.promote(self.name, job_id))

    async def update_job(self, job_id: int, **changes: Unpack[JobChanges]) -> bool:
        """Edit a job: `update_job(job.id, data=fixed, delay="1h")`. False if it is running or gone.

        A finished job stays so until `retry`. A change that could not hold raises, with the reason.
        """
        return await self._database.run_async(editing.update_job(self.name, job_id, changes))

    async def change_priority(self, job_id: int, priority: int) -> bool:
        """Change the priority of a job that is neither running nor finished."""
        return await self._database.run_async(editing.change_priority(self.name, job_id, priority))

    async def remove(self, job_id: int) -> bool:
        """Delete a job and its descendants. It refuses one that runs, or that a parent needs."""
        return await self._database.run_async(manage.remove(self.name, job_id))

    async def retry_jobs(
        self,
        job_name: str | None = None,
        *,
        state: States = "failed",
        dry_run: bool = False,
        afresh: bool = False,
        **options: Unpack[BulkOptions],
    ) -> BulkCount:
        """`retry` the failed jobs that match, or those in another finished `state`. Returns how many."""
        op = bulk.retry(self.name, state, job_name, dry_run, afresh, options)
        return await self._database.run_async(op)

    async def cancel_jobs(
        self,
        job_name: str | None = None,
        *,
        state: States | None = None,
        dry_run: bool = False,
        **options: Unpack[BulkOptions],
    ) -> BulkCount:
        """`cancel` the unfinished jobs that match. Returns how many."""
        op = bulk.change("cancel", self.name, state, job_name, dry_run, options)
        return await self._database.run_async(op)

    async def promote_jobs(
        self,
        job_name: str | None = None,
        *,
        state: States | None = None,
        dry_run: bool = False,
        **options: Unpack[BulkOptions],
    ) -> BulkCount:
        """`promote` the delayed jobs that match. Returns how many."""
        op = bulk.change("promote", self.name, state, job_name, dry_run, options)
        return await self._database.run_async(op)

    async def remove_jobs(
        self,
        job_name: str | None = None,
        *,
        state: States | None = None,
        dry_run: bool = False,
        **options: Unpack[BulkOptions],
    ) -> BulkCount:
        """`remove` the jobs that match, unless they are running. It refuses to go without a filter."""
        op = bulk.change("remove", self.name, state, job_name, dry_run, options)
        return await self._database.run_async(op)

    async def clean(
        self,
        state: States,
        job_name: str | None = None,
        *,
        older_than: Duration = 0,
        dry_run: bool = False,
        **options: Unpack[BulkOptions],
    ) -> BulkCount:
        """Delete the jobs that finished in `state` at least `older_than` ago. Returns how many."""
        op = bulk.clean(self.name, state, job_name, older_than, dry_run, options)
        return await self._database.run_async(op)

    async def purge(
        self, job_name: str | None = None, *, dry_run: bool = False, **options: Unpack[BulkOptions]
    ) -> BulkCount:
        """Delete the jobs that have never started. Returns how many."""
        op = bulk.change("purge", self.name, None, job_name, dry_run, options)
        return await self._database.run_async(op)

    async def get_job_counts(self) -> dict[JobState, int]:
        """How many jobs are in each state. Held jobs are "waiting"; `get_backlog` tells them apart."""
        return await self._database.run_async(jobs.count_jobs(self.name))

    async def get_backlog(self) -> list[Backlog]:
        """For each job name: how many are runnable, held, delayed, running and failed."""
        return await self._database.run_async(reports.get_backlog(self._target()))

    async def get_demand(self, most: int = 1000) -> int:
        """The figure to scale workers on: the jobs that are running or could start now, up to `most`."""
        return await self._database.run_async(reports.get_demand(self.name, most))

    async def get_groups(self, limit: int = 50) -> list[GroupStatus]:
        """The groups with the most unfinished jobs: their counts, limits, and what holds them."""
        return await self._database.run_async(reports.get_groups(self._target(), limit))

    async def explain(self, job_id: int) -> Explanation:
        """Why this job is not running, in plain words: `print(queue.explain(job.id))`."""
        return await self._database.run_async(reports.explain(self.name, job_id))

    async def pause(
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
        """Pause one job name, or the whole queue. Once it returns, no such job starts anywhere."""
        op = pauses.pause(self._target(job_name, group), reason, duration, until, hold, actor)
        return await self._database.run_async(self._database.with_events(op))

    async def resume(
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
        """Lift one hold on this target, or with `force` all of them. Other targets' pauses stay."""
        op = pauses.resume(self._target(job_name, group), reason, hold, force, actor, ramp)
        return await self._database.run_async(self._database.with_events(op))

    def paused(
        self,
        job_name: str | None = None,
        *,
        group: str | None = None,
        reason: str | None = None,
        timeout: Duration | None = None,
        resume_on_error: bool = False,
    ) -> AbstractAsyncContextManager[Pause]:
        """A block in which none of these jobs runs: `async with queue.paused(reason="reindex"): ...`."""
        return self.store._paused(self._target(job_name, group), reason, timeout, resume_on_error)

    async def wait_until_idle(
        self,
        job_name: str | None = None,
        timeout: Duration | None = None,
        *,
        group: str | None = None,
        on_progress: idle.Progress | None = None,
    ) -> None:
        """Return when none of these jobs is running anywhere, or raise `WaitTimeout` naming them."""
        return await self._database.run_async(
            idle.wait_until_idle(self._target(job_name, group), timeout, on_progress)
        )

    async def is_paused(self, job_name: str | None = None, *, group: str | None = None) -> bool:
        """Whether any pause holds this name or, with no name, the whole queue."""
        return await self._database.run_async(pauses.is_paused(self._target(job_name, group)))

    async def get_paused_job_names(self) -> list[str]:
        """The paused names, with "__all__" first if the whole queue is paused."""
        return await self._database.run_async(pauses.get_paused_job_names(self._target()))

    async def get_pauses(
        self, *, group: str | None = None, limit: int = 1000, after: str | None = None
    ) -> list[Pause]:
        """The pauses in force on this queue, those on every queue included."""
        return await self._database.run_async(
            pauses.get_pauses(self._target(None, group), limit, after)
        )

    async def get_pause_history(
        self,
        job_name: str | None = None,
        *,
        group: str | None = None,
        limit: int = 100,
        of_groups: OfGroups = "people",
    ) -> list[PauseChange]:
        """The latest `limit` pauses, resumes and expiries that reached this queue, oldest first."""
        return await self._database.run_async(
            pauses.get_history(self._target(job_name, group), limit, of_groups)
        )

    async def set_limit(
        self,
        job_name: str | None = None,
        *,
        concurrency: int | UnsetType | None = UNSET,
        rate: str | UnsetType | None = UNSET,
        actor: str | None = None,
    ) -> Limit:
        """Limit one name or the whole queue, across all workers: `set_limit("call", rate="100/s")`."""
        op = limits.set_limit(self._target(job_name), concurrency, rate, actor)
        return await self._database.run_async(self._database.with_events(op))

    async def clear_limit(self, job_name: str | None = None, *, actor: str | None = None) -> bool:
        """Remove a limit, and say whether there was one."""
        return await self._database.run_async(
            self._database.with_events(limits.clear_limit(self._target(job_name), actor))
        )

    async def get_limits(self) -> list[Limit]:
        """This queue's limits."""
        return await self._database.run_async(limits.get_limits(self._target()))

    async def set_group_limit(
        self,
        group: str | None = None,
        *,
        concurrency: int | UnsetType | None = UNSET,
        rate: str | UnsetType | None = UNSET,
        actor: str | None = None,
    ) -> GroupLimit:
        """Limit each group, or one, across all workers: `set_group_limit(concurrency=3)`."""
        op = limits.set_group_limit(self.name, group, concurrency, rate, actor)
        return await self._database.run_async(self._database.with_events(op))

    async def clear_group_limit(
        self, group: str | None = None, *, actor: str | None = None
    ) -> bool:
        """Remove one group's own limit, or the default, and say whether there was one."""
        op = limits.clear_group_limit(self.name, group, actor)
        return await self._database.run_async(self._database.with_events(op))

    async def get_group_limits(self) -> list[GroupLimit]:
        """The default for each group, if there is one, and then every group's own limit."""
        return await self._database.run_async(limits.get_group_limits(self._target()))

    async def canary(
        self,
        count: int,
        job_name: str | None = None,
        *,
        group: str | None = None,
        actor: str | None = None,
    ) -> list[int]:
        """Let `count` held jobs through while their pause stays, and return their ids."""
        op = limits.canary(self._target(job_name, group), count, actor)
        return await self._database.run_async(self._database.with_events(op))

    async def set_breaker(
        self,
        job_name: str,
        failures: int | UnsetType | None = UNSET,
        within: Duration | UnsetType | None = UNSET,
        cooldown: Duration | UnsetType | None = UNSET,
        *,
        ramp: Duration | UnsetType | None = UNSET,
        per_group: bool | UnsetType = UNSET,
        actor: str | None = None,
    ) -> None:
        """Pause a name when this many attempts fail `within` a time, on any workers."""
        op = limits.set_breaker(
            self.name, job_name, failures, within, cooldown, ramp, per_group, actor
        )
        return await self._database.run_async(self._database.with_events(op))

    async def clear_breaker(self, job_name: str, *, actor: str | None = None) -> bool:
        """Remove a breaker and lift its pauses, and say whether there was one."""
        return await self._database.run_async(
            self._database.with_events(limits.clear_breaker(self.name, job_name, actor))
        )

    async def get_breakers(self) -> list[Breaker]:
        """This queue's breakers, each followed by up to 20 of the groups that it is open for."""
        return await self._database.run_async(limits.get_breakers(self._target()))
