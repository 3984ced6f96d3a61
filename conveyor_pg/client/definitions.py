"""A job's name, type and policy, written once and shared by producers and workers."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar, Unpack, overload

from conveyor_pg import _checks
from conveyor_pg._database import Database
from conveyor_pg._ops import Op
from conveyor_pg._ops.enqueue.encoding import check_options, is_stream
from conveyor_pg._payloads.round_trip import DataType
from conveyor_pg.errors import InvalidType, InvalidValue
from conveyor_pg.values.batch import Batch
from conveyor_pg.values.job import Job
from conveyor_pg.values.options import (
    SCHEDULE_OPTIONS,
    Duration,
    JobOptions,
    NewJob,
    NewSchedule,
    Origin,
    ScheduleOptions,
)
from conveyor_pg.values.status import Schedule

T = TypeVar("T")
R = TypeVar("R")
Backoff = Callable[[Job[Any], BaseException], Duration | None]
ErrorTypes = type[BaseException] | Iterable[type[BaseException]]


class Policy(NamedTuple):
    """What a definition tells its workers, and does not store with each job."""

    aliases: Iterable[str]
    retry_on: ErrorTypes | None
    retry_delay: Backoff | None


class BaseDefinition(Generic[T]):
    """What definitions and tasks have in common, and all that a worker needs of either."""

    name: str
    queue_name: str
    aliases: tuple[str, ...]
    """Earlier names, whose jobs it runs too."""
    _data_type: Any
    _origin: Origin

    def __init__(self, queue: Any, name: str, policy: Policy, options: JobOptions) -> None:
        self.name = _checks.name("the job's name", name)
        self.queue_name = queue.name
        self.aliases = _check_aliases(self.name, policy.aliases)
        self._queue, self._options = queue, check_options(options)
        self._database: Database = queue._database
        self._retry_on = _check_retry_on(policy.retry_on)
        self._retry_delay = check_backoff(policy.retry_delay)
        self._function: Callable[[Job[T]], object] | None = None

    def _save_schedule(self, data: T, given: Mapping[str, Any], **timing: Any) -> Op[Schedule]:
        own = {key: value for key, value in given.items() if key in SCHEDULE_OPTIONS}
        for_job = {key: value for key, value in given.items() if key not in own}
        job = NewJob(self.name, data, **check_options(for_job, self._origin.options))
        job._origin = self._origin
        op: Op[Schedule] = self._queue._schedules.save(NewSchedule(job, **timing, **own))
        return op

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} in {self.queue_name!r}>"


class _DefinitionOfData(BaseDefinition[T]):
    def __init__(
        self, queue: Any, name: str, data_type: Any, policy: Policy, options: JobOptions
    ) -> None:
        super().__init__(queue, name, policy, options)
        try:
            self._data_type = DataType(self.name, data_type)
        except (NameError, TypeError) as error:
            raise InvalidType(f"{name!r} cannot have that type of data: {error}") from None
        self._origin = Origin(self._data_type.encode, queue._defaults, self._options)

    @overload
    def handler(self, function: Callable[[Job[T]], R]) -> Callable[[Job[T]], R]: ...
    @overload
    def handler(self, function: Batch[T]) -> Batch[T]: ...
    def handler(self, function: Any) -> Any:
        """Decorates the function that runs this job, or takes a `Batch`."""
        if self._function is not None:
            raise InvalidValue(f"{self.name!r} has a handler already: {self._function!r}")
        self._function = function
        return function

    def new(self, data: T, **options: Unpack[JobOptions]) -> NewJob:
        """This job as a `NewJob`, for a flow or a mixed batch."""
        self._data_type.encode(data)  # so that the error is raised where the mistake is
        [new] = self._new_jobs([data], options)
        return new

    def _new_jobs(self, items: Iterable[T], options: JobOptions) -> Iterable[NewJob]:
        if not isinstance(items, Iterable) or isinstance(items, str | bytes | dict):
            raise _checks.wrong_type("data", "a list of payloads", items)
        merged: Any = check_options(options, self._options) if options else self._options

        def new(data: T) -> NewJob:
            job = NewJob(self.name, data, queue_name=self.queue_name)
            job.options, job._origin = merged.copy(), self._origin
            return job

        return map(new, items) if is_stream(items) else list(map(new, items))


def _check_aliases(name: str, aliases: Iterable[str]) -> tuple[str, ...]:
    if isinstance(aliases, str) or not isinstance(aliases, Iterable):
        raise _checks.wrong_type("aliases", "a list of names", aliases)
    checked = dict.fromkeys(_checks.name("an alias", alias) for alias in aliases)
    if name in checked:
        raise InvalidValue(f"{name!r} cannot be an alias of itself")
    return tuple(checked)


def _check_retry_on(given: ErrorTypes | None) -> tuple[type[BaseException], ...] | None:
    if given is None:
        return None
    kinds = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise _checks.wrong_type("retry_on", "an exception class, or a tuple of them", given)
    return kinds


def check_backoff(function: Backoff | None) -> Backoff | None:
    if function is not None and not callable(function):
        raise _checks.wrong_type("retry_delay", "a function of the job and the error", function)
    return function


class Definition(_DefinitionOfData[T]):
    """From `Queue.define`.

    charge = queue.define("charge-card", Charge, max_attempts=8)

    @charge.handler
    def run(job: Job[Charge]) -> None: ...

    charge.add(Charge(cents=500))
    Worker("payments", [charge], store=store).run()
    """

    def add(self, data: T, *, connection: Any = None, **options: Unpack[JobOptions]) -> Job[T]:
        """`Queue.add`, with this definition's name and options."""
        return self.add_bulk([data], connection=connection, **options)[0]

    def add_bulk(
        self, data: Iterable[T], *, connection: Any = None, **options: Unpack[JobOptions]
    ) -> list[Job[T]]:
        """One job for each item, or none at all."""
        new_jobs = self._new_jobs(data, options)
        return list(self._queue.add_bulk(new_jobs, connection=connection))

    def cron(self, expression: str, data: T, **options: Unpack[ScheduleOptions]) -> Schedule:
        """`Queue.cron`, with this definition's name and options."""
        return self._database.run(self._save_schedule(data, options, cron=expression))

    def every(self, interval: Duration, data: T, **options: Unpack[ScheduleOptions]) -> Schedule:
        """`Queue.every`, with this definition's name and options."""
        return self._database.run(self._save_schedule(data, options, every=interval))


class AsyncDefinition(_DefinitionOfData[T]):
    """From `AsyncQueue.define`."""

    async def add(
        self, data: T, *, connection: Any = None, **options: Unpack[JobOptions]
    ) -> Job[T]:
        """`AsyncQueue.add`, with this definition's name and options."""
        return (await self.add_bulk([data], connection=connection, **options))[0]

    async def add_bulk(
        self, data: Iterable[T], *, connection: Any = None, **options: Unpack[JobOptions]
    ) -> list[Job[T]]:
        """One job for each item, or none at all."""
        new_jobs = self._new_jobs(data, options)
        return list(await self._queue.add_bulk(new_jobs, connection=connection))

    async def cron(self, expression: str, data: T, **options: Unpack[ScheduleOptions]) -> Schedule:
        """`AsyncQueue.cron`, with this definition's name and options."""
        return await self._database.run_async(self._save_schedule(data, options, cron=expression))

    async def every(
        self, interval: Duration, data: T, **options: Unpack[ScheduleOptions]
    ) -> Schedule:
        """`AsyncQueue.every`, with this definition's name and options."""
        return await self._database.run_async(self._save_schedule(data, options, every=interval))
