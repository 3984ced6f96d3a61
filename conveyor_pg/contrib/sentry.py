"""Reports jobs' errors to Sentry, each in its job's own scope: `Store(middleware=[Sentry()])`."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import msgspec

from conveyor_pg import ChildFailed, Events, Job, JobEvent, Middleware, NewJob
from conveyor_pg.values.directives import is_deferral
from conveyor_pg.values.job import current_job
from conveyor_pg.values.log_fields import job_fields

try:
    import sentry_sdk
    from sentry_sdk.scope import add_global_event_processor
    from sentry_sdk.utils import event_from_exception
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'this middleware needs sentry-sdk: pip install ".[sentry]"', name=error.name
    ) from error

__all__ = ["Sentry"]

# Releases 2 and 3 of the SDK differ in how a trace is started and an event is made.
_sdk: Any = sentry_sdk
_IS_RELEASE_2 = sentry_sdk.VERSION.startswith("2.")

_TRACE, _BAGGAGE = "sentry-trace", "sentry-baggage"  # OpenTelemetry has the key "baggage".
_BAGGAGE_CHARS = 1024  # of the 8 KiB that all middleware share
_CAPTURED = "_conveyor_sent_to_sentry"

_jobs_in_scope: ContextVar[Sequence[Job[Any]]] = ContextVar("jobs_in_scope", default=())


class Sentry(Middleware):
    """Gives each call of a handler its own scope and trace, and captures each failed attempt once.

        sentry_sdk.init(...)
        store = Store(middleware=[Sentry()])

    Without `send_data`, a job's events have neither its payload nor local variables, which hold it.
    """

    def __init__(self, *, send_data: bool = False) -> None:
        self._send_data = send_data

    def around_add(
        self, queue_name: str, jobs: Sequence[NewJob]
    ) -> AbstractContextManager[Mapping[str, str] | None]:
        if sentry_sdk.get_current_span() is None:
            return nullcontext()
        meta = {_TRACE: sentry_sdk.get_traceparent(), _BAGGAGE: sentry_sdk.get_baggage()}
        return nullcontext({k: v for k, v in meta.items() if v and len(v) <= _BAGGAGE_CHARS})

    def around_handler(self, job: Job[Any]) -> AbstractContextManager[object]:
        jobs = _jobs_in_scope.get()
        if isinstance(jobs, list) and jobs[0] is current_job.get():
            if job is not jobs[0]:
                jobs.append(job)  # The rest of a batch shares its first job's scope.
            return nullcontext()
        return self._around_call([job])

    def _listen_to(self, events: Events) -> None:
        events.on("failed", self._on_failed)

    @contextmanager
    def _around_call(self, jobs: list[Job[Any]]) -> Iterator[None]:
        _jobs_in_scope.set(jobs)  # Each call has a context of its own.
        with self._scope(jobs), ExitStack() as span:
            span.enter_context(_start_span(jobs[0]))
            try:
                yield
            except BaseException as error:
                # The worker discards whatever a handler raises once it has been told to stop.
                reasons = {job.stop_reason for job in jobs} - {None}
                if is_deferral(error) or reasons - {"timeout"}:
                    span.close()  # It ends without seeing the error.
                elif isinstance(error, Exception) and not reasons:
                    _capture(error)
                raise

    def _on_failed(self, event: JobEvent) -> None:
        """Captures what no handler raised, such as a timeout, a crash or a payload that is unfit."""
        error = event.error
        if error is None or isinstance(error, ChildFailed) or _CAPTURED in vars(error):
            return
        with self._scope([event.job]):
            sentry_sdk.continue_trace(_headers(event.job))
            _capture(error)

    @contextmanager
    def _scope(self, jobs: list[Job[Any]]) -> Iterator[None]:
        job = jobs[0]

        def describe(event: Any, hint: Any) -> Any:
            about: dict[str, object] = {"max_attempts": job.max_attempts}
            if len(jobs) > 1:
                about["batch"] = [each.id for each in jobs]
            if self._send_data:
                about["data"] = msgspec.to_builtins(job.data, enc_hook=repr)
            else:
                _remove_local_variables(event)
            event.setdefault("contexts", {})["conveyor"] = about
            return event

        with sentry_sdk.isolation_scope() as scope:
            scope.clear_breadcrumbs()
            scope.set_tags({k: str(v) for k, v in job_fields(job).items() if v is not None})
            scope.add_event_processor(describe)
            sentry_sdk.get_current_scope().set_transaction_name(job.name, "task")
            yield


def _headers(job: Job[Any]) -> dict[str, str]:
    found = {"sentry-trace": job.meta.get(_TRACE), "baggage": job.meta.get(_BAGGAGE)}
    return {name: value for name, value in found.items() if value}


def _start_span(job: Job[Any]) -> Any:
    """A child of the span that added the job, or else the root of a new trace."""
    about = {"messaging.destination.name": job.queue_name, "messaging.message.id": str(job.id)}
    if _IS_RELEASE_2:
        span = _sdk.continue_trace(_headers(job), "queue.process", job.name, "task")
        for key, value in about.items():
            span.set_data(key, value)
        return _sdk.start_transaction(span)
    _sdk.continue_trace(_headers(job))
    about |= {"sentry.op": "queue.process", "sentry.segment.name.source": "task"}
    return _sdk.start_span(name=job.name, attributes=about, parent_span=None)


def _capture(error: BaseException) -> None:
    if not sentry_sdk.is_initialized():
        return
    options: Any = {"client_options": sentry_sdk.get_client().options} if _IS_RELEASE_2 else {}
    mechanism = {"type": "conveyor-pg", "handled": False}
    sentry_sdk.capture_event(*event_from_exception(error, mechanism=mechanism, **options))
    vars(error)[_CAPTURED] = True


def _remove_local_variables(event: Any) -> None:
    for kind in ("exception", "threads"):
        for each in event.get(kind, {}).get("values", ()):
            for frame in (each.get("stacktrace") or {}).get("frames", ()):
                frame.pop("vars", None)


def _drop_if_captured(event: Any, hint: Any) -> Any:
    """The worker logs a final failure, of which Sentry's logging integration makes a second event."""
    record = hint.get("log_record")
    is_ours = record is not None and record.name == "conveyor_pg.worker" and record.exc_info
    return None if is_ours and _CAPTURED in vars(record.exc_info[1]) else event


add_global_event_processor(_drop_if_captured)
