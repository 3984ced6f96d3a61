"""Tasks: definitions whose payload is the arguments of a function."""

import functools
import inspect
import pickle
import sys
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any, Generic, NoReturn, ParamSpec, Self, TypeVar, Unpack, overload

from conveyor_pg import _checks
from conveyor_pg._ops import Op, enqueue, jobs
from conveyor_pg._ops.enqueue.encoding import check_options, is_stream
from conveyor_pg.client.arguments import Arguments
from conveyor_pg.client.definitions import BaseDefinition, Policy
from conveyor_pg.errors import InvalidType, InvalidValue
from conveyor_pg.values import celery
from conveyor_pg.values.job import FINISHED, Job
from conveyor_pg.values.options import (
    SCHEDULE_OPTIONS,
    Duration,
    JobOptions,
    NewJob,
    Origin,
    ScheduleOptions,
)
from conveyor_pg.values.status import Schedule

P = ParamSpec("P")
R = TypeVar("R", covariant=True)
T = TypeVar("T")
Calls = Iterable[tuple[Any, ...] | dict[str, Any]]


class BaseTask(BaseDefinition[dict[str, Any]], Generic[P, R]):
    __name__: str
    __qualname__: str
    __wrapped__: Callable[P, R]
    _data_type: Arguments
    # These differ in a copy that `using` has made.
    _original: "BaseTask[P, R] | None" = None
    _given: Mapping[str, Any] = {}
    _connection: Any = None
    _is_for_schedule = False

    def __init__(
        self,
        queue: Any,
        function: Callable[P, R],
        name: str | None,
        policy: Policy,
        options: JobOptions,
    ) -> None:
        if not callable(function) or isinstance(function, type | BaseDefinition):
            error = _checks.wrong_type("a task", "a function", function)
            raise (
                InvalidType(f"{error}. For a name, write name=")
                if isinstance(function, str)
                else error
            )
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise InvalidType(f"{function!r} is a generator, so its body would never run")
        own_name: str = getattr(function, "__name__", "")
        if name is None and not own_name.isidentifier():
            raise InvalidValue(f"{function!r} has no name of its own, so give its task a name=")
        super().__init__(queue, own_name if name is None else name, policy, options)
        functools.update_wrapper(self, function, updated=())
        self._data_type = Arguments(self.name, function)
        self._function = self._data_type.handler()
        self._origin = Origin(
            self._data_type.encode, queue._defaults, self._options, self._data_type.read_result
        )
        self._emit_added: Callable[[list[Job[Any]]], list[Job[Any]]] = queue._emit_added

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the function here and now, with no job."""
        return self.__wrapped__(*args, **kwargs)

    def using(self, *, connection: Any = None, **options: Unpack[ScheduleOptions]) -> Self:
        """This task with other options, or in your transaction: `resize.using(delay="5m").add(7)`."""
        changed = object.__new__(type(self))
        changed.__dict__ = self.__dict__.copy()
        changed._original = self._original or self
        if connection is not None:
            changed._connection = connection
        if options:
            changed._given = {**self._given, **options}
            for_job = {key: value for key, value in options.items() if key not in SCHEDULE_OPTIONS}
            changed._options = check_options(for_job, self._options)
            changed._is_for_schedule |= len(for_job) < len(options)
        return changed

    def new(self, /, *args: P.args, **kwargs: P.kwargs) -> NewJob:
        """This call as a `NewJob`, for a flow, a mixed batch or a `NewSchedule`."""
        return self._checked_new(self._data_type.bind(args, kwargs))

    def _checked_new(self, arguments: dict[str, Any]) -> NewJob:
        if self._connection is not None:
            raise InvalidValue("a NewJob cannot keep a connection: give it to add_bulk or add_flow")
        if not self._data_type.is_evidently_right(arguments):
            self._data_type.encode(arguments)  # so that the error is raised where the mistake is
        return self._new(arguments)

    @overload
    def result_of(self: "BaseTask[..., Coroutine[Any, Any, T]]", job: Job[Any]) -> T: ...
    @overload
    def result_of(self, job: Job[Any]) -> R: ...
    def result_of(self, job: Job[Any]) -> Any:
        """A finished job's result as the return annotation's type, such as one of `job.children`."""
        self._check_ours(job)
        if job.state not in FINISHED:
            raise InvalidValue(
                f"job {job.id} was {job.state} when it was read, so it has no result. "
                f"To wait for one, call {self.name}.wait_until_finished(job)"
            )
        return self._data_type.read_result(jobs.result_of(job, job.id, self.queue_name))

    def _check_ours(self, job: Job[Any]) -> None:
        if not isinstance(job, Job):
            raise _checks.wrong_type("job", "a Job", job)
        if job.queue_name != self.queue_name or job.name not in (self.name, *self.aliases):
            raise InvalidValue(f"{job!r} is not a job of {self!r}")

    def _wait(self, job: Job[Any] | int, timeout: Duration | None) -> Op[Any]:
        if isinstance(job, Job):
            self._check_ours(job)
            job = job.id
        op = jobs.wait_until_finished(self.queue_name, job, timeout, self._database.watch)
        return self._data_type.read_result((yield from op))

    def _new(self, arguments: dict[str, Any]) -> NewJob:
        if self._is_for_schedule:
            option = next(key for key in self._given if key in SCHEDULE_OPTIONS)
            raise InvalidValue(
                f"the option {option} is for cron, every or a NewSchedule, not for a job"
            )
        job = NewJob(self.name, arguments, queue_name=self.queue_name)
        job.options, job._origin = self._options.copy(), self._origin  # type: ignore[assignment]
        return job

    def _add(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op[list[Job[Any]]]:
        new, queue = self._new(self._data_type.bind(args, kwargs)), self._queue
        return enqueue.add_job(self.queue_name, new, queue._defaults, queue._middleware)

    def _new_jobs(self, calls: Calls) -> Iterable[NewJob]:
        if not isinstance(calls, Iterable) or isinstance(calls, str | bytes | dict):
            raise _checks.wrong_type("calls", "a list of tuples or dicts of arguments", calls)
        bind = self._data_type.bind

        def new(call: object) -> NewJob:
            if isinstance(call, tuple):
                return self._new(bind(call, {}))
            if isinstance(call, dict) and all(isinstance(key, str) for key in call):
                return self._new(bind((), call))
            raise _checks.wrong_type(
                "each call", "a tuple of arguments, or a dict of them by name", call
            )

        return map(new, calls) if is_stream(calls) else list(map(new, calls))

    def _save(self, args: tuple[Any, ...], kwargs: dict[str, Any], **timing: Any) -> Op[Schedule]:
        if self._connection is not None:
            raise InvalidValue("a schedule is saved at once, so it cannot take a connection")
        return self._save_schedule(self._data_type.bind(args, kwargs), self._given, **timing)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A task is pickled by its function's name, as the function itself would be.

        A worker's child process also finds one under any other global name: see `pickling.py`.
        """
        if self._original is not None:
            return functools.partial(
                self._original.using, connection=self._connection, **self._given
            ), ()
        found: Any = sys.modules.get(self.__module__)
        for part in getattr(self, "__qualname__", "").split("."):
            found = getattr(found, part, None)
        if found is self:
            return str(self.__qualname__)
        raise pickle.PicklingError(
            f"another process cannot import {self!r}: decorate a function at the top level of a module"
        )


def _refusal(method: str, ours: str) -> property:
    def refuse(task: BaseTask[..., Any]) -> NoReturn:
        raise AttributeError(f"{method} is Celery's: write {ours.format(task=task.name)}")

    return property(refuse)


# They are set here so that a type checker does not know of them, and reports each use as well.
for _method, _ours in celery.METHODS.items():
    setattr(BaseTask, _method, _refusal(_method, _ours))


class Task(BaseTask[P, R]):
    """From `Queue.task`. Calling it calls the function.

    @queue.task(max_attempts=5)
    def resize(image_id: int, width: int = 200) -> str: ...

    resize.add(7, width=100)
    Worker("images", [resize], store=store).run()
    """

    def add(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[dict[str, Any]]:
        """Add a job that calls the function with these arguments. Options go in `using`."""
        return self._emit_added(self._database.run(self._add(args, kwargs), self._connection))[0]

    def add_bulk(self, calls: Calls) -> list[Job[dict[str, Any]]]:
        """One job for each tuple of arguments, or dict of them by name, or else none at all."""
        return list(self._queue.add_bulk(self._new_jobs(calls), connection=self._connection))

    def cron(self, expression: str, /, *args: P.args, **kwargs: P.kwargs) -> Schedule:
        """`Queue.cron`, with these arguments. The schedule's options go in `using`."""
        return self._database.run(self._save(args, kwargs, cron=expression))

    def every(self, interval: Duration, /, *args: P.args, **kwargs: P.kwargs) -> Schedule:
        """`Queue.every`, with these arguments. The schedule's options go in `using`."""
        return self._database.run(self._save(args, kwargs, every=interval))

    @overload
    def wait_until_finished(
        self: "Task[..., Coroutine[Any, Any, T]]",
        job: Job[Any] | int,
        timeout: Duration | None = None,
    ) -> T: ...
    @overload
    def wait_until_finished(self, job: Job[Any] | int, timeout: Duration | None = None) -> R: ...
    def wait_until_finished(self, job: Job[Any] | int, timeout: Duration | None = None) -> Any:
        """`Queue.wait_until_finished`, with the result as the return annotation's type."""
        return self._database.run(self._wait(job, timeout))


class AsyncTask(BaseTask[P, R]):
    """From `AsyncQueue.task`."""

    @property
    def sync(self) -> Task[P, R]:
        """The sync twin, for `def` handlers that enqueue."""
        twin: Task[P, R] = object.__new__(Task)
        twin.__dict__ = self.__dict__ | {"_queue": self._queue.sync, "_original": None}
        return twin

    async def add(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[dict[str, Any]]:
        """Add a job that calls the function with these arguments. Options go in `using`."""
        op = self._add(args, kwargs)
        return self._emit_added(await self._database.run_async(op, self._connection))[0]

    async def add_bulk(self, calls: Calls) -> list[Job[dict[str, Any]]]:
        """One job for each tuple of arguments, or dict of them by name, or else none at all."""
        return list(await self._queue.add_bulk(self._new_jobs(calls), connection=self._connection))

    async def cron(self, expression: str, /, *args: P.args, **kwargs: P.kwargs) -> Schedule:
        """`AsyncQueue.cron`, with these arguments. The schedule's options go in `using`."""
        return await self._database.run_async(self._save(args, kwargs, cron=expression))

    async def every(self, interval: Duration, /, *args: P.args, **kwargs: P.kwargs) -> Schedule:
        """`AsyncQueue.every`, with these arguments. The schedule's options go in `using`."""
        return await self._database.run_async(self._save(args, kwargs, every=interval))

    @overload
    async def wait_until_finished(
        self: "AsyncTask[..., Coroutine[Any, Any, T]]",
        job: Job[Any] | int,
        timeout: Duration | None = None,
    ) -> T: ...
    @overload
    async def wait_until_finished(
        self, job: Job[Any] | int, timeout: Duration | None = None
    ) -> R: ...
    async def wait_until_finished(
        self, job: Job[Any] | int, timeout: Duration | None = None
    ) -> Any:
        """`AsyncQueue.wait_until_finished`, with the result as the return annotation's type."""
        return await self._database.run_async(self._wait(job, timeout))
