"""A job's name, type and policy, written once and shared by producers and workers."""

from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar, Unpack, overload

from conveyor_pg import _checks
from conveyor_pg._ops.enqueue.encoding import check_options, is_stream
from conveyor_pg._payloads.round_trip import DataType
from conveyor_pg.errors import InvalidType, InvalidValue
from conveyor_pg.values.batch import Batch
from conveyor_pg.values.job import Job
from conveyor_pg.values.options import Duration, JobOptions, NewJob, Origin

T = TypeVar("T")
R = TypeVar("R")
Backoff = Callable[[Job[Any], BaseException], Duration | None]


class BaseDefinition(Generic[T]):
    def __init__(
        self,
        queue: Any,
        name: str,
        data_type: Any,
        retry_delay: Backoff | None,
        options: JobOptions,
    ) -> None:
        self.name = _checks.name("the job's name", name)
        self.queue_name: str = queue.name
        self._queue, self._options = queue, check_options(options)
        self._retry_delay = check_backoff(retry_delay)
        self._function: Callable[[Job[T]], object] | None = None
        try:
            self._data_type = DataType(self.name, data_type)
        except (NameError, TypeError) as error:
            raise InvalidType(f"{name!r} cannot have that type of data: {error}") from None
        self._origin = Origin(self._data_type.encode, queue._defaults)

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
        [new] = self._news([data], options)
        return new

    def _news(self, items: Iterable[T], options: JobOptions) -> Iterable[NewJob]:
        if not isinstance(items, Iterable) or isinstance(items, str | bytes | dict):
            raise _checks.wrong_type("data", "a list of payloads", items)
        merged: Any = check_options(options, self._options) if options else self._options

        def new(data: T) -> NewJob:
            job = NewJob(self.name, data, queue_name=self.queue_name)
            job.options, job._origin = merged.copy(), self._origin
            return job

        return map(new, items) if is_stream(items) else list(map(new, items))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} in {self.queue_name!r}>"


def check_backoff(function: Backoff | None) -> Backoff | None:
    if function is not None and not callable(function):
        raise _checks.wrong_type("retry_delay", "a function of the job and the error", function)
    return function


class Definition(BaseDefinition[T]):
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
        news = self._news(data, options)
        return list(self._queue.add_bulk(news, connection=connection))


class AsyncDefinition(BaseDefinition[T]):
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
        news = self._news(data, options)
        return list(await self._queue.add_bulk(news, connection=connection))
