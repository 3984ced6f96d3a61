"""A backend for `django.tasks`, and its workers. It needs Django 6.

    TASKS = {"default": {"BACKEND": "conveyor_pg.contrib.django.backend.ConveyorBackend"}}

A task is a job whose name is its module path. This module is not called `tasks`, because other
queues import every app's module of that name, on any version of Django.
"""

import asyncio
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from traceback import format_exception
from typing import Any

import msgspec
from asgiref.sync import async_to_sync, iscoroutinefunction, sync_to_async
from django.apps import apps
from django.conf import settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections
from django.tasks import Task, TaskContext, TaskResult, TaskResultStatus, task_backends
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.base import TaskError
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist
from django.tasks.signals import task_enqueued, task_finished, task_started
from django.utils import timezone
from django.utils.connection import ConnectionDoesNotExist
from django.utils.module_loading import import_string

from conveyor_pg import (
    ConveyorError,
    Job,
    JobError,
    Queue,
    SignalResult,
    Unrecoverable,
    Worker,
    WorkerGroup,
    errors,
)
from conveyor_pg.contrib.django import _internals
from conveyor_pg.contrib.django._stores import get_store
from conveyor_pg.values.directives import is_deferral

__all__ = ["ConveyorBackend", "get_worker", "get_workers"]

_MAX_PRIORITY = 100  # A task's priority is from -100 to 100.
_STATUS = {
    "active": TaskResultStatus.RUNNING,
    "completed": TaskResultStatus.SUCCESSFUL,
    "failed": TaskResultStatus.FAILED,
    "cancelled": TaskResultStatus.FAILED,
}


class _Call(msgspec.Struct, forbid_unknown_fields=True):
    """A task's `job.data`. All of it is optional, so that a schedule can name a task."""

    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    backend: str | None = None
    run_after: datetime | None = None


class _Record(msgspec.Struct):
    """A task's `job.progress`: what a TaskResult tells that a job does not."""

    started_at: datetime | None = None
    worker_ids: list[str] = []
    error_classes: dict[str, str] = {}


class ConveyorBackend(BaseTaskBackend):
    """Enqueues on Django's own connection, so a task commits or rolls back with `atomic()`.

    OPTIONS has `database`, an alias; `packages`, where tasks live besides the installed apps;
    `worker`, arguments for `Worker`; and any job options, of which `max_attempts` defaults to 1.
    """

    supports_async_task = supports_defer = supports_get_result = supports_priority = True

    def __init__(self, alias: str, params: Mapping[str, Any]) -> None:
        super().__init__(alias, params)
        options: dict[str, Any] = {"max_attempts": 1, **self.options}
        self.database: str = options.pop("database", DEFAULT_DB_ALIAS)
        self._packages: Sequence[str] = options.pop("packages", ())
        self._worker_options: dict[str, Any] = options.pop("worker", {})
        self._job_options = options

    def get_queue(self, name: str = "default") -> Queue:
        """The `Queue` behind a queue name: `backend.get_queue().pause(send.module_path)`."""
        return Queue(name, store=get_store(self.database), **self._job_options)

    def enqueue(self, task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TaskResult:
        self.validate_task(task)
        self._import_task(task.module_path)  # A worker would refuse the same later.
        run_at = task.run_after
        if run_at is not None and timezone.is_naive(run_at):
            run_at = timezone.make_aware(run_at, timezone.get_default_timezone())
        call = _Call(
            _as_json(args), _as_json(kwargs), self.alias, run_at and run_at.astimezone(UTC)
        )
        job = self.get_queue(task.queue_name).add(
            task.module_path,
            call,
            priority=-int(task.priority),
            run_at=run_at,
            connection=connections[self.database],
        )
        result = _build_result(task, job, call)
        task_enqueued.send(type(self), task_result=result)
        return result

    def signal(self, result_id: str, name: str, data: Any = None) -> SignalResult:
        """Answers a task's `Steps().wait_for(name)`. Like `enqueue`, it commits with `atomic()`."""
        if (job := self._find(result_id)) is None:
            return SignalResult.MISSING
        queue = self.get_queue(job.queue_name)
        return queue.signal(job.id, name, data, connection=connections[self.database])

    async def asignal(self, result_id: str, name: str, data: Any = None) -> SignalResult:
        return await sync_to_async(self.signal)(result_id, name, data)

    def _find(self, result_id: str) -> Job[Any] | None:
        if not re.fullmatch(r"[0-9]{1,18}", str(result_id)):
            return None
        store = get_store(self.database)
        return store.get_job(int(result_id), connection=connections[self.database])

    def get_result(self, result_id: str) -> TaskResult:
        job = self._find(result_id)
        if job is None:
            raise TaskResultDoesNotExist(result_id)
        try:
            task, call = self._read(job)
        except InvalidTask as error:
            raise TaskResultDoesNotExist(result_id) from error
        return _build_result(task, job, call)

    def check(self, **kwargs: Any) -> Iterable[checks.CheckMessage]:
        try:
            for name in self.queues or ["default"]:
                self.get_queue(name)
                self._new_worker(name)
        except (ConveyorError, ConnectionDoesNotExist, ImproperlyConfigured, TypeError) as error:
            return [checks.Error(f"TASKS[{self.alias!r}]: {error}", id="conveyor_pg.E001")]
        return []

    def _import_task(self, path: str) -> Task:
        """Anyone who can add a job chooses `path`, and even an import runs code."""
        packages = [*(app.name for app in apps.get_app_configs()), *self._packages]
        if "__main__" in path or not any(path.startswith(f"{name}.") for name in packages):
            raise InvalidTask(
                f"{path!r} is not a task in an installed app: move it to one, or list its package "
                f"in TASKS[{self.alias!r}]['OPTIONS']['packages']"
            )
        try:
            task = import_string(path)
        except ImportError as error:
            raise InvalidTask(f"{path!r} cannot be imported: {error}") from error
        if not isinstance(task, Task) or task.module_path != path:
            raise InvalidTask(f"{path!r} is not a task: decorate its definition with @task")
        return task

    def _read(self, job: Job[Any]) -> tuple[Task, _Call]:
        """The task as it was enqueued, which may have been by another backend on this queue."""
        try:
            call = msgspec.convert({} if job.data is None else job.data, _Call)
        except msgspec.ValidationError as error:
            raise InvalidTask(f"the data of job {job.id} is not a task's: {error}") from None
        backend = task_backends[call.backend] if call.backend in settings.TASKS else self
        if not isinstance(backend, ConveyorBackend):
            backend = self
        task = backend._import_task(job.name).using(
            priority=max(-_MAX_PRIORITY, min(-job.priority, _MAX_PRIORITY)),
            queue_name=job.queue_name,
            run_after=_as_django_time(call.run_after),
            backend=backend.alias,
        )
        return task, call

    def _new_worker(self, queue_name: str, **options: Any) -> Worker:
        store, handler = get_store(self.database), partial(_run_task, self.alias)
        return Worker(queue_name, handler, store=store, **self._worker_options | options)


def get_worker(queue_name: str = "default", *, backend: str = "default", **options: Any) -> Worker:
    """A worker for one queue's tasks: `get_worker().drain()`. `options` are those of `Worker`."""
    found = task_backends[backend]
    if not isinstance(found, ConveyorBackend):
        raise ImproperlyConfigured(
            f"TASKS[{backend!r}] is {type(found).__name__}, but a worker needs ConveyorBackend"
        )
    if found.queues and queue_name not in found.queues:
        raise ImproperlyConfigured(f"{queue_name!r} is not in TASKS[{backend!r}]['QUEUES']")
    return found._new_worker(queue_name, **options)


def get_workers() -> WorkerGroup:
    """A worker for each queue of each ConveyorBackend. `manage.py conveyor worker` runs this."""
    workers: dict[tuple[str, str], Worker] = {}
    for backend in task_backends.all():
        if isinstance(backend, ConveyorBackend):
            if not backend.queues:
                raise ImproperlyConfigured(
                    f"TASKS[{backend.alias!r}]['QUEUES'] is empty, so there is no telling which "
                    "queues to work on: list them, or name a worker made with get_worker()"
                )
            for name in sorted(backend.queues):
                workers.setdefault((backend.database, name), backend._new_worker(name))
    if not workers:
        raise ImproperlyConfigured(
            "TASKS has no ConveyorBackend: add one, or name a worker as MODULE:ATTRIBUTE"
        )
    return WorkerGroup(*workers.values())


def _run_task(alias: str, job: Job[Any]) -> Any:
    """The handler of every task. It takes the backend's alias, as a backend cannot be pickled."""
    task, call = task_backends[alias]._read(job)
    return _run(task, call, job, job._worker().worker_id)


def _run(task: Task, call: _Call, job: Job[Any], worker_id: str) -> Any:
    record = _read_record(job)
    record.started_at = record.started_at or job.started_at
    record.worker_ids = [*_fit(record.worker_ids, job.attempt - 1), worker_id]
    job.update_progress(msgspec.to_builtins(record))
    result, sender = _build_result(task, job, call), type(task.get_backend())

    def finish(status: TaskResultStatus, value: object = None) -> None:
        job._worker().on_handler_return()  # From here on, asking does not count as the task's.
        if not job.should_stop:  # If the task was told to stop, the worker decides its outcome.
            _set(result, status=status, finished_at=timezone.now())
            _internals.set_return_value(result, value)
            task_finished.send_robust(sender, task_result=result)

    task_started.send_robust(sender, task_result=result)
    args = [TaskContext(task_result=result), *call.args] if task.takes_context else call.args
    try:
        if iscoroutinefunction(task.func):
            value = async_to_sync(_until_stopped)(job, lambda: task.acall(*args, **call.kwargs))
        else:
            value = task.call(*args, **call.kwargs)
        value = _as_json(value)
    except BaseException as error:
        if is_deferral(error) or isinstance(error, KeyboardInterrupt):
            raise
        kind = type(error)
        path = f"{kind.__module__}.{kind.__qualname__}"
        record.error_classes[f"{job.attempt} {kind.__name__}"] = path
        job.update_progress(msgspec.to_builtins(record))
        if job.attempt >= job.max_attempts or isinstance(error, Unrecoverable):
            trace = "".join(format_exception(error))
            result.errors.append(TaskError(exception_class_path=path, traceback=trace))
            finish(TaskResultStatus.FAILED)
        raise
    journal = job._worker().journal
    if journal is None or not journal.suspension:  # The task may have caught `Suspended`.
        finish(TaskResultStatus.SUCCESSFUL, value)
    return value


async def _until_stopped(job: Job[Any], call: Callable[[], Any]) -> Any:
    """Cancels an async task at a timeout, a cancel or a shutdown, as a worker does a handler."""

    async def watch(running: asyncio.Task[Any] | None) -> None:
        while not job.should_stop:
            await asyncio.sleep(0.1)
        if running is not None:
            running.cancel()

    watcher = asyncio.create_task(watch(asyncio.current_task()))
    try:
        return await call()
    finally:
        watcher.cancel()


def _build_result(task: Task, job: Job[Any], call: _Call) -> TaskResult:
    record = _read_record(job)
    failures = [_build_error(error, record) for error in job.errors]
    if job.state == "cancelled":
        path = f"{errors.__name__}.JobCancelled"
        failures.append(TaskError(exception_class_path=path, traceback=f"{path}\n"))
    result = TaskResult(
        task=task,
        id=str(job.id),
        status=_STATUS.get(job.state, TaskResultStatus.READY),
        enqueued_at=_as_django_time(job.created_at),
        started_at=_as_django_time(record.started_at or job.started_at),
        last_attempted_at=_as_django_time(job.started_at),
        finished_at=_as_django_time(job.finished_at),
        args=call.args,
        kwargs=call.kwargs,
        backend=task.backend,
        errors=failures,
        worker_ids=_fit(record.worker_ids, job.attempt),
    )
    _internals.set_return_value(result, job.result)
    return result


def _build_error(error: JobError, record: _Record) -> TaskError:
    """What a task did not raise itself, such as JobTimeout or Stalled, is ours."""
    ours = f"{errors.__name__}.{error.type if hasattr(errors, error.type) else 'ConveyorError'}"
    path = record.error_classes.get(f"{error.attempt} {error.type}", ours)
    trace = error.traceback or f"{path}: {error.message}\n"
    return TaskError(exception_class_path=path, traceback=trace)


def _read_record(job: Job[Any]) -> _Record:
    try:
        return msgspec.convert(job.progress, _Record)
    except msgspec.ValidationError:  # The job has no record yet.
        return _Record()


def _fit(worker_ids: list[str], attempts: int) -> list[str]:
    """One id for each attempt, as Django counts them. One that is not yet stored is blank."""
    return (worker_ids + [""] * attempts)[:attempts]


def _as_json(value: object) -> Any:
    """What Django promises: the value after a round trip through JSON."""
    return json.loads(json.dumps(_internals.normalize_task_json(value), allow_nan=False))


def _as_django_time(moment: datetime | None) -> Any:
    if moment is None or settings.USE_TZ:
        return moment
    return timezone.make_naive(moment, timezone.get_default_timezone())


def _set(result: TaskResult, **fields: object) -> None:
    for name, value in fields.items():
        object.__setattr__(result, name, value)  # It is frozen, but backends fill it in.
