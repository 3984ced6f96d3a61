"""Each job of a batch or a flow keeps its own options, and no input can exhaust memory."""

import itertools
import sys
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from conveyor_pg import InvalidType, InvalidValue, Middleware, NewJob
from conveyor_pg._ops.enqueue import encoding
from tests.support import run


def test_both_0130s_of_the_night_that_clocks_go_back_are_kept(sync_app, sql):
    first = datetime(2030, 11, 3, 1, 30, tzinfo=ZoneInfo("America/New_York"))
    sync_app.queue().add_bulk([NewJob("a", run_at=first.replace(fold=fold)) for fold in (0, 1)])
    assert sql.value("select max(run_at) - min(run_at) from conveyor.jobs") == timedelta(hours=1)


def test_a_bad_option_is_refused_though_it_equals_the_one_before(sync_app):
    for bad in (True, 1.0):
        with pytest.raises(InvalidType, match=r"jobs\[1\]: priority must be an integer"):
            sync_app.queue().add_bulk([NewJob("a", priority=1), NewJob("a", priority=bad)])


def test_a_generator_may_change_a_job_and_yield_it_again(sync_app, sql):
    def jobs():
        new = NewJob("a", {}, meta={})
        for n in range(4):
            new.data["n"], new.options["priority"] = n, n // 3
            new.options["meta"] |= {"n": str(n)} if 0 < n < 3 else {}
            yield new

    sync_app.queue().add_bulk(jobs())
    stored = sql("select data -> 'n', priority, meta ->> 'n' from conveyor.jobs order by id")
    assert stored == [(0, 0, None), (1, 0, "1"), (2, 0, "2"), (3, 1, "2")]


def test_a_definition_takes_its_queues_defaults_wherever_it_is_added(sync_app):
    queue = sync_app.queue(max_attempts=1, priority=5, meta={"a": "1"}, dedup_key=True)
    new = queue.define("charge", int, priority=7).new(1, meta={"b": "2"})
    [child] = sync_app.store.add_flow(NewJob("root", queue_name="r", children=[new])).children
    [mixed] = sync_app.queue(max_attempts=2).add_bulk([new])
    for job in map(queue.get_job, (child.id, mixed.id)):
        assert (job.max_attempts, job.priority, job.meta) == (1, 7, {"a": "1", "b": "2"})
    assert child.dedup_key is None and mixed.dedup_key


@pytest.mark.parametrize("middleware", [[], [Middleware()]], ids=["bare", "middleware"])
def test_an_iterator_that_never_ends_is_refused(sync_app, sql, monkeypatch, middleware):
    monkeypatch.setattr(encoding, "MAX_STREAM_JOBS", 100)
    monkeypatch.setattr(encoding, "MAX_STREAM_BYTES", 100_000)
    store = sync_app.new_store(middleware=middleware)
    queue = sync_app.queue(store=store)

    def endless_chain():
        yield NewJob("a", children=endless_chain())

    for add in [
        lambda: queue.add_bulk(itertools.repeat(NewJob("a"))),
        lambda: queue.add_bulk(NewJob("a", "x" * 30_000) for _ in range(5)),
        lambda: queue.define("a", int).add_bulk(range(10**15)),
        lambda: store.add_flow(NewJob("a", queue_name="q", children=itertools.repeat(NewJob("b")))),
        lambda: store.add_flow(NewJob("a", queue_name="q", children=endless_chain())),
    ]:
        with pytest.raises(InvalidValue, match="from an iterator"):
            add()
    assert sql("select id from conveyor.jobs") == []
    assert len(queue.add_bulk(NewJob("a") for _ in range(100))) == 100
    assert len(queue.add_bulk([NewJob("a")] * 101)) == 101


UNDER_A_CAP = """
import dataclasses, itertools, resource, typing
import pydantic, pytest
from conveyor_pg import *
from conveyor_pg.testing import make_job

resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
Holder = dataclasses.make_dataclass("Holder", [("x", typing.Any)])
Model = pydantic.create_model("Model", x=(typing.Any, ...))
queue, text, doubled = Queue("q", store=Store()), "x" * (15 << 20), ["x" * 100]
for _ in range(100):
    doubled = [doubled, doubled]
for huge in [
    [text] * 200, [{text: 1}] * 200, [10**4000] * 10**6, doubled, Holder(doubled),
    Holder([text.encode()] * 200), Model(x=[text] * 200), Model(x=itertools.count()),
]:
    for use in [
        lambda: queue.add("a", huge, dedup_key=True),
        lambda: queue.define("a", type(huge)).add(huge),
        lambda: make_job(None).update_progress(huge),
    ]:
        with pytest.raises(ConveyorError, match="16 MiB|never end"):
            use()
job = queue.add("a")
Worker("q", lambda job: [text] * 200, store=queue.store).drain()
assert "16 MiB" in queue.get_job(job.id).errors[0].message
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this cap")
def test_a_value_far_past_the_limit_is_refused_under_a_memory_cap(url):
    done = run([sys.executable, "-c", UNDER_A_CAP], url, MALLOC_ARENA_MAX="2")
    assert done.returncode == 0, done.stderr


def test_the_meta_of_several_middleware_shares_one_limit(sync_app):
    class Adds(Middleware):
        def around_add(self, queue_name, jobs):
            return nullcontext({str(id(self)): "x" * 5000})

    with pytest.raises(InvalidValue, match="8 KiB"):
        sync_app.queue(store=sync_app.new_store(middleware=[Adds(), Adds()])).add("a")


def test_every_way_of_making_a_job_fills_every_field(sync_app):
    queue, compared = sync_app.queue(), []
    options = {"priority": 3, "max_attempts": 2, "meta": {"k": "v"}, "backoff": 0, "max_backoff": 0}

    def compare(where, job, but=()):
        mine, stored = job.as_dict(), queue.get_job(job.id).as_dict()
        compared.append((where, {k for k in stored if mine[k] != stored[k]} - set(but)))

    def handler(job):
        compare("handler", job)
        if job.name == "flaky":
            raise RuntimeError

    def on_outcome(event):
        # These times are by the worker's clock, and only the database knows when a retry is due.
        job, stored = event.job, queue.get_job(event.job.id)
        is_retry = job.state == "delayed"
        compare(
            event.type,
            job,
            ["finished_at", "errors", *["state", "run_at", "attempt", "started_at"] * is_retry],
        )
        same_errors = [(e.type, e.attempt) for e in job.errors] == [
            (e.type, e.attempt) for e in stored.errors
        ]
        compared.append(
            ("outcome", not same_errors or bool(job.finished_at) != bool(stored.finished_at))
        )

    queue.events.on("waiting", lambda event: compare("waiting", event.job))
    past = datetime(2020, 1, 1, tzinfo=UTC)
    root = NewJob(
        "root", 1, queue_name="q", children=[NewJob("child", n, **options) for n in (1, 2)]
    )
    flow = sync_app.store.add_flow(root)
    for job in [
        queue.add("flaky", {"a": 1}, **options),
        queue.add("later", delay=3600.1234565, **options),
        *queue.add_bulk([NewJob("bulk", n, run_at=past, **options) for n in (1, 2)]),
        queue.add("keyed", 1, dedup_key="k", **options),
        queue.add("keyed", 2, dedup_key="k"),
        flow,
        *flow.children,
        *queue.get_jobs(),
        *sync_app.store.get_children(flow.id),
    ]:
        compare("add", job)
    worker = sync_app.worker(handler, start=False, concurrency=1)
    worker.events.on("completed", on_outcome)
    worker.events.on("failed", on_outcome)
    worker.drain()
    assert [entry for entry in compared if entry[1]] == []
    assert [where for where, _ in compared].count("outcome") == 8
