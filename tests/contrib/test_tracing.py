"""OpenTelemetry spans, from `add` to the handler."""

import asyncio

import pytest
from opentelemetry import baggage, context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from conveyor_pg import AsyncSteps, InvalidType, InvalidValue, NewJob, PauseJobName, Snooze, Steps
from conveyor_pg.contrib.opentelemetry import Tracing
from tests.support import wait_for, wait_for_state


class Spans:
    def __init__(self):
        self._exporter, self.provider = InMemorySpanExporter(), TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self.start = self.provider.get_tracer("test").start_as_current_span

    def named(self, name, count=1):
        def found():
            spans = [span for span in self._exporter.get_finished_spans() if span.name == name]
            return len(spans) == count and spans

        return wait_for(found)


@pytest.fixture
def spans(caplog):
    yield Spans()
    complaints = [r for r in caplog.get_records("call") if r.name.startswith("opentelemetry")]
    assert complaints == []  # such as a context detached in the wrong place


@pytest.fixture
def traced(sync_app, spans):
    sync_app.store.middleware.append(Tracing(spans.provider))
    return sync_app


@pytest.mark.parametrize("style", ["def", "async def", "lambda"])
def test_a_trace_runs_from_the_caller_through_the_add_into_the_handler(app, spans, style):
    def handle(job):
        with spans.start("work"):
            return baggage.get_baggage("tenant")

    async def handle_async(job):
        await asyncio.sleep(0)
        return handle(job)

    app.store.middleware.append(Tracing(spans.provider))
    queue = app.queue()
    token = context.attach(baggage.set_baggage("tenant", "acme"))
    with spans.start("request"):
        job = queue.add("a", {"card": "secret"})
    context.detach(token)
    app.worker({"def": handle, "async def": handle_async}.get(style, lambda j: handle_async(j)))

    assert wait_for_state(queue, job, "completed").result == "acme"
    [request], [send], [process], [work] = map(
        spans.named, ["request", "send q", "process q", "work"]
    )
    for parent, child in [(request, send), (send, process), (process, work)]:
        assert child.parent.span_id == parent.context.span_id
        assert child.context.trace_id == request.context.trace_id
    assert (send.kind, process.kind) == (SpanKind.PRODUCER, SpanKind.CONSUMER)
    assert process.attributes == {
        "messaging.system": "conveyor-pg",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": "q",
        "messaging.message.id": str(job.id),
        "conveyor.job.name": "a",
        "conveyor.job.attempt": 1,
    }
    assert "secret" not in send.to_json() + process.to_json()


def test_a_bulk_add_and_a_flow_each_have_one_span_above_all_their_jobs(traced, spans):
    traced.queue().add_bulk([NewJob("a"), NewJob("b")])
    traced.store.add_flow(NewJob("root", queue_name="q", children=iter([NewJob("leaf")])))
    traced.worker(lambda job: None)
    bulk, flow = spans.named("send q", 2)
    assert bulk.attributes["messaging.batch.message_count"] == 2
    assert "conveyor.job.name" not in bulk.attributes
    assert {
        span.attributes["conveyor.job.name"]: span.parent.span_id
        for span in spans.named("process q", 4)
    } == dict.fromkeys("ab", bulk.context.span_id) | dict.fromkeys(
        ["root", "leaf"], flow.context.span_id
    )


def test_each_attempt_has_a_span_and_a_failure_is_recorded(traced, spans):
    traced.queue().add("a", backoff=0)
    traced.worker(lambda job: 1 / (job.attempt - 1))
    first, second = spans.named("process q", 2)
    assert first.parent == second.parent
    assert (first.status.status_code, second.status.status_code) == (
        StatusCode.ERROR,
        StatusCode.UNSET,
    )
    assert first.attributes["error.type"] == "ZeroDivisionError"
    assert [event.name for event in first.events] == ["exception"]


@pytest.mark.parametrize("signal", [Snooze, PauseJobName])
def test_putting_a_job_off_is_no_error(traced, spans, signal):
    def handle(job):
        raise signal("1h")

    traced.queue().add("a")
    traced.worker(handle)
    [span] = spans.named("process q")
    assert (span.status.status_code, span.events) == (StatusCode.UNSET, ())
    assert span.attributes["conveyor.job.deferred_by"] == signal.__name__


def test_a_suspension_is_no_error(traced, spans):
    async def in_a_group(job):
        async with asyncio.TaskGroup() as group:
            group.create_task(AsyncSteps().sleep("nap", "1h"))

    traced.queue().add_bulk([NewJob("a"), NewJob("b")])
    traced.worker({"a": lambda job: Steps().wait_for("approval"), "b": in_a_group})
    for span in spans.named("process q", 2):
        assert (span.status.status_code, span.events) == (StatusCode.UNSET, ())
        assert span.attributes["conveyor.job.deferred_by"] == "Suspended"


@pytest.mark.parametrize(
    "handler", [lambda job: wait_for(lambda: job.should_stop), lambda job: asyncio.sleep(60)]
)
def test_a_timeout_is_an_error_even_if_the_handler_returns(traced, spans, handler):
    traced.queue().add("a", timeout=0.05, max_attempts=1)
    traced.worker(handler)
    [span] = spans.named("process q")
    assert (span.status.status_code, span.attributes["error.type"]) == (StatusCode.ERROR, "timeout")


def test_a_cancel_is_no_error(traced, spans):
    job = traced.queue().add("a")
    traced.worker(lambda job: traced.queue().cancel(job.id) and wait_for(lambda: job.should_stop))
    [span] = spans.named("process q")
    assert span.status.status_code == StatusCode.UNSET
    assert span.attributes["conveyor.job.stopped_by"] == "cancel"
    wait_for_state(traced.queue(), job, "cancelled")


def test_a_refused_add_is_recorded_and_keeps_its_own_error(traced, spans):
    with pytest.raises(InvalidType, match="meta"):
        traced.queue().add("a", meta={"tenant": object()})
    assert spans.named("send q")[0].attributes["error.type"] == "conveyor_pg.errors.InvalidType"
    loop = NewJob("a", queue_name="q")
    loop.children = [loop]
    with pytest.raises(InvalidValue, match="twice"):
        traced.store.add_flow(loop)


def test_a_context_that_does_not_fit_is_trimmed_and_never_fails_the_add(traced, caplog):
    queue, full = traced.queue(), {"own": "x" * 8170}
    token = context.attach(
        baggage.set_baggage("a", "x" * 4080, baggage.set_baggage("b", "x" * 4080))
    )
    try:
        assert queue.add("a").meta.keys() == {"traceparent"}
        assert queue.add("a", meta=full).meta.keys() == {"own", "traceparent"}
        flow = NewJob("root", queue_name="q", children=[NewJob("leaf", meta=full)])
        assert traced.store.add_flow(flow).children[0].meta.keys() == {"own", "traceparent"}
    finally:
        context.detach(token)
    assert caplog.text.count("too large for a job's meta") == 1


def test_a_job_without_a_usable_context_starts_its_own_trace(app, spans):
    app.queue().add_bulk([NewJob("a"), NewJob("a", meta={"traceparent": "nonsense"})])
    with spans.start("start-up"):
        app.worker(lambda job: None, middleware=[Tracing(spans.provider)])
    one, other = spans.named("process q", 2)
    assert one.parent is other.parent is None
    assert one.context.trace_id != other.context.trace_id


def test_without_an_sdk_jobs_run_as_ever(sync_app):
    sync_app.store.middleware.append(Tracing(trace.NoOpTracerProvider()))
    queue = sync_app.queue()
    sync_app.worker(lambda job: dict(job.meta))
    assert wait_for_state(queue, queue.add("a"), "completed").result == {}
