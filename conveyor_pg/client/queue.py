"""A queue: adding jobs, reading them, and pausing them."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from datetime import datetime, tzinfo
from functools import partial
from typing import Any, Unpack, overload

from msgspec import UNSET, UnsetType

from conveyor_pg._notify.subscription import Subscription
from conveyor_pg._ops import enqueue, jobs, limits, pauses, reports, schedules, search, steps
from conveyor_pg._ops.jobs import editing, manage
from conveyor_pg._ops.pauses import idle
from conveyor_pg._ops.search import bulk
from conveyor_pg.client.base_queue import BaseQueue
from conveyor_pg.client.definitions import Backoff, Definition, ErrorTypes, Policy, T
from conveyor_pg.client.store import Store
from conveyor_pg.client.tasks import P, R, Task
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


class Queue(BaseQueue[Store]):
    """A named queue in a store. It needs no creating, and making this object does no I/O.

    Other keyword arguments are the default options of the jobs that this object adds.

    queue = Queue("emails", store=store)
    queue.add("send-email", {"to": "ada@example.com"}, delay="5m")
    queue.pause("send-email", reason="the provider is down", duration="30m")
    """

    _store_type = Store

    def add(
        self, name: str, data: Any = None, *, connection: Any = None, **options: Unpack[JobOptions]
    ) -> Job[Any]:
        """Add one job. With `connection`, it commits or rolls back with the caller's work.

        `connection` is a psycopg or Django connection, or a SQLAlchemy Connection or Session.
        """
        op = enqueue.add_job(
            self.name, NewJob(name, data, **options), self._defaults, self._middleware
        )
        return self._emit_added(self._database.run(op, connection))[0]

    def add_bulk(self, jobs: Iterable[NewJob], *, connection: Any = None) -> list[Job[Any]]:
        """Add all of the jobs, in order, or none of them."""
        op = enqueue.add_jobs(self.name, jobs, self._defaults, self._middleware)
        return self._emit_added(self._database.run(op, connection))

    def define(
        self,
        name: str,
        data_type: type[T],
        *,
        retry_delay: Backoff | None = None,
        retry_on: ErrorTypes | None = None,
        aliases: Iterable[str] = (),
        **options: Unpack[JobOptions],
    ) -> Definition[T]:
        """Write a job's name, type and options once: `charge = queue.define("charge", Charge)`."""
        return Definition(self, name, data_type, Policy(aliases, retry_on, retry_delay), options)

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
    ) -> Task[P, R]: ...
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
    ) -> Callable[[Callable[P, R]], Task[P, R]]: ...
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
        decorate = partial(Task, self, name=name, policy=policy, options=options)
        return decorate if function is None else decorate(function)

    def cron(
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
        """Add a job at each tick: `queue.cron("0 9 * * MON", "digest", tz="Europe/Paris")`.

        It is stored under `key`, by default the job's name, so calling this at every start-up is
        harmless. A second schedule for one name needs a key of its own. A tick adds nothing while
        the last one's job still waits or, if `overlap` is false, until that job has finished.
        """
        new = NewJob(name, data, **options)
        op = self._schedules.save(
            NewSchedule(new, expression, None, tz, key, start, end, max_runs, overlap)
        )
        return self._database.run(op)

    def every(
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
        return self._database.run(op)

    def set_schedules(
        self, schedules: Iterable[NewSchedule], *, name: str = "default", version: int | None = None
    ) -> list[Schedule]:
        """Declare a whole set of schedules: save these, and remove any others that the set had.

        Schedules outside the set called `name` are left alone. A call with a lower `version` than
        an earlier one changes nothing. It returns the set as it now stands.
        """
        return self._database.run(self._schedules.replace_set(schedules, name, version))

    def get_schedules(self) -> list[Schedule]:
        """This queue's schedules, those that have ended included."""
        return self._database.run(schedules.get_schedules(self._target()))

    def remove_schedule(self, key: str) -> bool:
        """Stop a schedule, and say whether there was one. Jobs that it has added stay."""
        return self._database.run(schedules.remove_schedule(self.name, key))

    def get_job(self, job_id: int, *, connection: Any = None) -> Job[Any] | None:
        """The job as it is now, or None if this queue has no such job."""
        return self._database.run(jobs.get_job(self.name, job_id), connection)

    def get_jobs(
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
        result, progress or logs, and with only their last error, less its traceback. The `timeout` is
        10 s by default, or None if only a state, a name or a parent is given.
        """
        chosen = JobFilter.parse(self.name, state, job_name, where)
        op = search.list_jobs(chosen, limit, after, oldest_first, brief, timeout)
        return self._database.run(op, connection)

    def count_jobs(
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
        return self._database.run(search.count_jobs(chosen, after, timeout), connection)

    def get_failures(
        self,
        job_name: str | None = None,
        *,
        after: int | None = None,
        timeout: Duration | None = SEARCH_TIMEOUT,
        **where: Unpack[Where],
    ) -> list[Failure]:
        """The failed jobs that match, by name and type of error, with the commonest first."""
        chosen = JobFilter.parse(self.name, "failed", job_name, where)
        return self._database.run(search.get_failures(chosen, after, timeout))

    def wait_until_finished(self, job_id: int, timeout: Duration | None = None) -> Any:
        """Return the job's result, or raise `JobFailed`, `JobCancelled` or `WaitTimeout`."""
        op = jobs.wait_until_finished(self.name, job_id, timeout, self._database.watch)
        return self._database.run(op)

    def watch(
        self, callback: Callable[[JobChange], object], job_id: int | None = None
    ) -> Subscription:
        """Hear each change of state or progress, in any process, of one job or all of this queue's."""
        op = self._database.start_watching(self.name, callback, job_id, self.store._is_async)
        return self._database.run(op)

    def cancel(self, job_id: int) -> bool:
        """Cancel an unfinished job and its descendants. A running one is asked to stop."""
        return self._database.run(manage.cancel(self.name, job_id))

    def retry(self, job_id: int, *, afresh: bool = False) -> bool:
        """Run a failed, cancelled or completed job again, with all of its attempts.

        It keeps its steps and signals, unless it had completed or starts `afresh`.
        """
        return self._database.run(manage.retry(self.name, job_id, afresh))

    def signal(
        self, job_id: int, name: str, data: Any = None, *, connection: Any = None
    ) -> SignalResult:
        """Answer a job's `steps.wait_for(name)`, before or after it begins to wait."""
        op = steps.signal(self.name, job_id, name, data)
        return self._database.run(op, connection)

    def get_steps(self, job_id: int, *, connection: Any = None) -> list[Step]:
        """A job's steps and signals, oldest first. A job that this queue lacks has none."""
        return self._database.run(jobs.get_steps(self.name, job_id), connection)

    def promote(self, job_id: int) -> bool:
        """Make a delayed job waiting now. It ends a step's sleep, but not a wait for a signal."""
        return self._database.run(manage.promote(self.name, job_id))

    def update_job(self, job_id: int, **changes: Unpack[JobChanges]) -> bool:
        """Edit a job: `update_job(job.id, data=fixed, delay="1h")`. False if it is running or gone.

        A finished job stays so until `retry`. A change that could not hold raises, with the reason.
        """
        return self._database.run(editing.update_job(self.name, job_id, changes))

    def change_priority(self, job_id: int, priority: int) -> bool:
        """Change the priority of a job that is neither running nor finished."""
        return self._database.run(editing.change_priority(self.name, job_id, priority))

    def remove(self, job_id: int) -> bool:
        """Delete a job and its descendants. It refuses one that runs, or that a parent needs."""
        return self._database.run(manage.remove(self.name, job_id))

    def retry_jobs(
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
        return self._database.run(op)

    def cancel_jobs(
        self,
        job_name: str | None = None,
        *,
        state: States | None = None,
        dry_run: bool = False,
        **options: Unpack[BulkOptions],
    ) -> BulkCount:
        """`cancel` the unfinished jobs that match. Returns how many."""
        op = bulk.change("cancel", self.name, state, job_name, dry_run, options)
        return self._database.run(op)

    def promote_jobs(
        self,
        job_name: str | None = None,
        *,
        state: States | None = None,
        dry_run: bool = False,
        **options: Unpack[BulkOptions],
    ) -> BulkCount:
        """`promote` the delayed jobs that match. Returns how many."""
        op = bulk.change("promote", self.name, state, job_name, dry_run, options)
        return self._database.run(op)

    def remove_jobs(
        self,
        job_name: str | None = None,
        *,
        state: States | None = None,
        dry_run: bool = False,
        **options: Unpack[BulkOptions],
    ) -> BulkCount:
        """`remove` the jobs that match, unless they are running. It refuses to go without a filter."""
        op = bulk.change("remove", self.name, state, job_name, dry_run, options)
        return self._database.run(op)

    def clean(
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
        return self._database.run(op)

    def purge(
        self, job_name: str | None = None, *, dry_run: bool = False, **options: Unpack[BulkOptions]
    ) -> BulkCount:
        """Delete the jobs that have never started. Returns how many."""
        op = bulk.change("purge", self.name, None, job_name, dry_run, options)
        return self._database.run(op)

    def get_job_counts(self) -> dict[JobState, int]:
        """How many jobs are in each state. Held jobs are "waiting"; `get_backlog` tells them apart."""
        return self._database.run(jobs.count_jobs(self.name))

    def get_backlog(self) -> list[Backlog]:
        """For each job name: how many are runnable, held, delayed, running and failed."""
        return self._database.run(reports.get_backlog(self._target()))

    def get_demand(self, most: int = 1000) -> int:
        """The figure to scale workers on: the jobs that are running or could start now, up to `most`.

        It allows for pauses, limits and order, and is 0 only if the queue needs no worker.
        """
        return self._database.run(reports.get_demand(self.name, most))

    def get_groups(self, limit: int = 50) -> list[GroupStatus]:
        """The groups with the most unfinished jobs: their counts, limits, and what holds them."""
        return self._database.run(reports.get_groups(self._target(), limit))

    def explain(self, job_id: int) -> Explanation:
        """Why this job is not running, in plain words: `print(queue.explain(job.id))`."""
        return self._database.run(reports.explain(self.name, job_id))

    def pause(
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
        """Pause a job name, a `group` or the whole queue. Once it returns, no such job starts anywhere.

        Active jobs finish. The pause lasts until `resume`, or for `duration`, or `until` a time.
        Pausing again never shortens it. Pauses under different `hold` names are independent.
        `actor` is who the history names, by default user@host.
        """
        op = pauses.pause(self._target(job_name, group), reason, duration, until, hold, actor)
        return self._database.run(self._database.with_events(op))

    def resume(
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
        """Lift one hold on this target, or with `force` all of them. Other targets' pauses stay.

        With `ramp`, the jobs start slowly and reach full speed over that time. If a `group` has no
        pause under the default hold, this lifts the hold of its failed ordered job, and so skips it.
        """
        op = pauses.resume(self._target(job_name, group), reason, hold, force, actor, ramp)
        return self._database.run(self._database.with_events(op))

    def paused(
        self,
        job_name: str | None = None,
        *,
        group: str | None = None,
        reason: str | None = None,
        timeout: Duration | None = None,
        resume_on_error: bool = False,
    ) -> AbstractContextManager[Pause]:
        """A block in which none of these jobs runs: `with queue.paused(reason="reindex"): ...`.

        It takes its own hold, waits until idle, and lifts that hold on exit. If the wait times out
        it lifts the hold and raises. If the block raises, the pause stays unless `resume_on_error`.
        """
        return self.store._paused(self._target(job_name, group), reason, timeout, resume_on_error)

    def wait_until_idle(
        self,
        job_name: str | None = None,
        timeout: Duration | None = None,
        *,
        group: str | None = None,
        on_progress: idle.Progress | None = None,
    ) -> None:
        """Return when none of these jobs is running anywhere, or raise `WaitTimeout` naming them.

        Pause first, or others may start. A handler that calls this does not wait for itself.
        `on_progress` gets the running jobs at each look.
        """
        return self._database.run(
            idle.wait_until_idle(self._target(job_name, group), timeout, on_progress)
        )

    def is_paused(self, job_name: str | None = None, *, group: str | None = None) -> bool:
        """Whether any pause holds every job of this name and `group` or, with neither, the whole queue."""
        return self._database.run(pauses.is_paused(self._target(job_name, group)))

    def get_paused_job_names(self) -> list[str]:
        """The paused names, with "__all__" first if the whole queue is paused."""
        return self._database.run(pauses.get_paused_job_names(self._target()))

    def get_pauses(
        self, *, group: str | None = None, limit: int = 1000, after: str | None = None
    ) -> list[Pause]:
        """The pauses in force on this queue, those on every queue included.

        Pauses of groups come last, by group, and stop with the group in which `limit` of them is
        reached. For the next page, give that group as `after`. With `group`, no other's are listed.
        """
        return self._database.run(pauses.get_pauses(self._target(None, group), limit, after))

    def get_pause_history(
        self,
        job_name: str | None = None,
        *,
        group: str | None = None,
        limit: int = 100,
        of_groups: OfGroups = "people",
    ) -> list[PauseChange]:
        """The latest `limit` pauses, resumes and expiries that reached this queue, oldest first.

        With `group`, they are those that reached that group. Otherwise `of_groups` chooses among the
        entries about groups: "none", those that "people" made, or "all", with those of machines.
        """
        return self._database.run(
            pauses.get_history(self._target(job_name, group), limit, of_groups)
        )

    def set_limit(
        self,
        job_name: str | None = None,
        *,
        concurrency: int | UnsetType | None = UNSET,
        rate: str | UnsetType | None = UNSET,
        actor: str | None = None,
    ) -> Limit:
        """Limit one name or the whole queue, across all workers: `set_limit("call", rate="100/s")`.

        A setting that is left out stays as it is, and None clears one.
        """
        op = limits.set_limit(self._target(job_name), concurrency, rate, actor)
        return self._database.run(self._database.with_events(op))

    def clear_limit(self, job_name: str | None = None, *, actor: str | None = None) -> bool:
        """Remove a limit, and say whether there was one."""
        return self._database.run(
            self._database.with_events(limits.clear_limit(self._target(job_name), actor))
        )

    def get_limits(self) -> list[Limit]:
        """This queue's limits."""
        return self._database.run(limits.get_limits(self._target()))

    def set_group_limit(
        self,
        group: str | None = None,
        *,
        concurrency: int | UnsetType | None = UNSET,
        rate: str | UnsetType | None = UNSET,
        actor: str | None = None,
    ) -> GroupLimit:
        """Limit each group, or one, across all workers: `set_group_limit(concurrency=3)`.

        A setting that is left out stays as it is, and None clears one. Where a group has no
        setting of its own, the default for each group applies.
        """
        op = limits.set_group_limit(self.name, group, concurrency, rate, actor)
        return self._database.run(self._database.with_events(op))

    def clear_group_limit(self, group: str | None = None, *, actor: str | None = None) -> bool:
        """Remove one group's own limit, or the default, and say whether there was one."""
        op = limits.clear_group_limit(self.name, group, actor)
        return self._database.run(self._database.with_events(op))

    def get_group_limits(self) -> list[GroupLimit]:
        """The default for each group, if there is one, and then every group's own limit."""
        return self._database.run(limits.get_group_limits(self._target()))

    def canary(
        self,
        count: int,
        job_name: str | None = None,
        *,
        group: str | None = None,
        actor: str | None = None,
    ) -> list[int]:
        """Let `count` held jobs through while their pause stays, and return their ids."""
        op = limits.canary(self._target(job_name, group), count, actor)
        return self._database.run(self._database.with_events(op))

    def set_breaker(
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
        """Pause a name when this many attempts fail `within` a time, on any workers.

        After `cooldown` it tries one job. Success resumes over `ramp`; failure waits twice as long.
        With `per_group`, it counts, pauses and tests each group of that name alone.
        A setting that is left out stays as it is, or takes [its default](limits.md#circuit-breakers).
        """
        op = limits.set_breaker(
            self.name, job_name, failures, within, cooldown, ramp, per_group, actor
        )
        return self._database.run(self._database.with_events(op))

    def clear_breaker(self, job_name: str, *, actor: str | None = None) -> bool:
        """Remove a breaker and lift its pauses, and say whether there was one."""
        return self._database.run(
            self._database.with_events(limits.clear_breaker(self.name, job_name, actor))
        )

    def get_breakers(self) -> list[Breaker]:
        """This queue's breakers, each followed by up to 20 of the groups that it is open for."""
        return self._database.run(limits.get_breakers(self._target()))
