"""OpenTelemetry tracing, from `add` to the handler: `Store(middleware=[Tracing()])`."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from conveyor_pg import Job, Middleware, NewJob
from conveyor_pg.values.directives import is_deferral
from conveyor_pg.values.steps import is_suspension

try:
    from opentelemetry import context, propagate, trace
    from opentelemetry.trace import Span, SpanKind, StatusCode, TracerProvider
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'tracing needs opentelemetry-api: pip install ".[opentelemetry]"', name=error.name
    ) from error

__all__ = ["Tracing"]

logger = logging.getLogger("conveyor_pg")

_CONTEXT_BYTES = 2048  # of the 8 KiB that all middleware share


class Tracing(Middleware):
    """A PRODUCER span around each add, and a CONSUMER span, its child, around each attempt.

        store = Store(middleware=[Tracing()])

    The context travels in the job's `meta`, written and read by the global propagator.
    """

    def __init__(self, tracer_provider: TracerProvider | None = None) -> None:
        self._tracer = trace.get_tracer("conveyor_pg", tracer_provider=tracer_provider)
        self._provider, self._has_warned = tracer_provider, False

    def __reduce__(self) -> tuple[Any, ...]:
        """A tracer cannot be copied to a child process, so the child makes its own."""
        state = {name: value for name, value in vars(self).items() if name != "_tracer"}
        return _revive, (type(self), state)

    @contextmanager
    def around_add(self, queue_name: str, jobs: Sequence[NewJob]) -> Iterator[Mapping[str, str]]:
        attributes: dict[str, str | int] = {}
        if len(jobs) > 1:
            attributes["messaging.batch.message_count"] = len(jobs)
        if isinstance(name := jobs[0].name, str) and all(new.name == name for new in jobs):
            attributes["conveyor.job.name"] = name
        with self._span("send", SpanKind.PRODUCER, queue_name, attributes) as span:
            try:
                yield self._inject()
            except Exception as error:
                _record(span, error)
                raise

    @contextmanager
    def around_handler(self, job: Job[Any]) -> Iterator[None]:
        attributes: dict[str, str | int] = {
            "messaging.message.id": str(job.id),
            "conveyor.job.name": job.name,
            "conveyor.job.attempt": job.attempt,
        }
        if job.group is not None:
            attributes["conveyor.job.group"] = job.group
        # This starts from an empty context, since the current one belongs to the worker, not the job.
        token = context.attach(propagate.extract(job.meta, context.Context()))
        try:
            with self._span("process", SpanKind.CONSUMER, job.queue_name, attributes) as span:
                try:
                    yield
                except BaseException as error:
                    _conclude(span, job, error)
                    raise
                _conclude(span, job, None)
        finally:
            context.detach(token)

    @contextmanager
    def _span(
        self, operation: str, kind: SpanKind, queue_name: str, attributes: Mapping[str, str | int]
    ) -> Iterator[Span]:
        with self._tracer.start_as_current_span(
            f"{operation} {queue_name}",
            kind=kind,
            attributes={
                "messaging.system": "conveyor-pg",
                "messaging.operation.name": operation,
                "messaging.operation.type": operation,
                "messaging.destination.name": queue_name,
                **attributes,
            },
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            yield span

    def _inject(self) -> dict[str, str]:
        """The current context, less its largest fields if it is too large."""
        fields: dict[str, str] = {}
        propagate.inject(fields)
        while fields and len(json.dumps(fields)) > _CONTEXT_BYTES:
            largest = max(fields, key=lambda key: (key != "traceparent", len(fields[key])))
            del fields[largest]
            if not self._has_warned:
                self._has_warned = True
                logger.warning("a trace's %r is too large for a job's meta: left out", largest)
        return fields


def _revive(kind: type[Tracing], state: dict[str, Any]) -> Tracing:
    tracing = kind.__new__(kind)
    Tracing.__init__(tracing, state["_provider"])
    vars(tracing).update(state)
    return tracing


def _conclude(span: Span, job: Job[Any], error: BaseException | None) -> None:
    # The worker discards whatever a handler returns or raises once it has been told to stop.
    if job.stop_reason == "timeout":
        if error is not None:
            span.record_exception(error)  # its traceback shows where the handler was
        span.set_attribute("error.type", "timeout")
        span.set_status(StatusCode.ERROR, "the job ran past its timeout")
    elif job.stop_reason is not None:
        span.set_attribute("conveyor.job.stopped_by", job.stop_reason)
    elif is_deferral(error):
        cause = "Suspended" if is_suspension(error) else type(error).__name__
        span.set_attribute("conveyor.job.deferred_by", cause)
    elif error is not None:
        _record(span, error)


def _record(span: Span, error: BaseException) -> None:
    kind = type(error)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    span.record_exception(error)
    span.set_attribute("error.type", name)
    span.set_status(StatusCode.ERROR, name)
