"""Middleware, and the `meta` that carries its context from an add to the handler."""

import asyncio
import threading
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

import psycopg
import pytest

from conveyor_pg import InvalidType, InvalidValue, Middleware, NewJob, Snooze
from tests.support import Recorder, wait_for, wait_for_state

tenant = ContextVar("tenant", default=None)


class Tenant(Middleware):
    @contextmanager
    def around_add(self, queue_name, jobs):
        yield {"tenant": f"{queue_name}/{jobs[0].name}/{len(jobs)}"}

    @contextmanager
    def around_handler(self, job):
        token = tenant.set(job.meta["tenant"])
        yield
        tenant.reset(token)  # raises in any other context


class Trail(Middleware):
    def __init__(self, name, trail):
        self.name, self.trail = name, trail

    @contextmanager
    def around_handler(self, job):
        self.trail.append(f"enter {self.name}")
        try:
            yield
        except Exception as error:
            self.trail.append(f"{self.name} saw {type(error).__name__}")
            raise


async def read_tenant(job):
    await asyncio.sleep(0)
    return tenant.get()


@pytest.mark.parametrize(
    "handler", [lambda job: tenant.get(), read_tenant, lambda job: read_tenant(job)]
)
def test_context_travels_from_the_add_to_every_kind_of_handler(app, handler):
    store = app.new_store(middleware=[Tenant()])
    queue = app.queue(store=store)
    added = [
        queue.add("one"),
        queue.add("large", "x" * 20_000),
        queue.add("keyed", dedup_key="k"),
        *queue.add_bulk([NewJob("bulk"), NewJob("own", meta={"tenant": "mine"})]),
        store.add_flow(NewJob("flow", queue_name="q", children=[NewJob("child")])),
    ]
    app.worker(handler, store=store)
    expected = ["q/one/1", "q/large/1", "q/keyed/1", "q/bulk/2", "mine", "q/flow/1"]
    assert [job.meta["tenant"] for job in added] == expected
    assert [queue.wait_until_finished(job.id, 10) for job in added] == expected
    assert store.get_children(added[-1].id)[0].result == "q/flow/1"


def test_a_stores_middleware_is_outside_its_workers_and_sees_errors(app):
    trail = []
    store = app.new_store(middleware=[Trail("a", trail)])
    job = app.queue().add("x", max_attempts=1)
    app.worker(lambda job: 1 / 0, store=store, middleware=[Trail("b", trail), Trail("c", trail)])
    wait_for_state(app.queue(), job, "failed")
    assert trail == [f"enter {n}" for n in "abc"] + [f"{n} saw ZeroDivisionError" for n in "cba"]


@pytest.mark.parametrize("handler", [read_tenant, lambda job: read_tenant(job)])
def test_middleware_can_choose_the_outcome_and_can_await(sync_app, handler):
    threads = []

    class Later(Middleware):
        @asynccontextmanager
        async def around_async_handler(self, job):
            await asyncio.sleep(0)
            threads.append(threading.current_thread().name)
            raise Snooze("1h")
            yield

    queue = sync_app.queue()
    job = queue.add("x")
    sync_app.worker(handler, middleware=[Later()])
    assert wait_for_state(queue, job, "delayed").attempt == 0 and threads == ["conveyor-worker"]


def test_what_is_not_middleware_is_refused(sync_app):
    for wrong in (Tenant(), [Tenant], [print]):
        with pytest.raises(InvalidType, match="middleware must be"):
            sync_app.new_store(middleware=wrong)
    with pytest.raises(InvalidType, match="a NewJob"):
        sync_app.queue(store=sync_app.new_store(middleware=[Tenant()])).add_bulk(["a"])


def test_meta_is_strings_within_a_limit_from_python_and_from_sql(sync_app, sql):
    queue, handler = sync_app.queue(), Recorder()
    largest = {"k": 'é"' * 2045 + "xxx"}
    queue.add("a", meta=largest)
    sync_app.queue(meta={"from": "queue"}).every(0.01, "b", max_runs=1, meta={"own": ""})
    sql("insert into conveyor.jobs (queue_name, name) values ('q', 'c')")
    sync_app.worker(handler)
    wait_for(lambda: len(handler.jobs) == 3)
    assert {j.name: j.meta for j in handler.jobs} == {
        "a": largest,
        "b": {"from": "queue", "own": ""},
        "c": {},
    }
    [bare] = [job for job in handler.jobs if job.name == "c"]
    with pytest.raises(TypeError, match="cannot be changed"):
        bare.meta["leaks to"] = "every other job"
    with pytest.raises(InvalidValue, match="8 KiB"):
        queue.add("a", meta={"k": largest["k"] + "xx"})
    for wrong in ("a", {"a": 1}, {1: "a"}):
        with pytest.raises(InvalidType, match="meta"):
            queue.add("a", meta=wrong)
    for wrong in ("[]", '"a"', '{"a": 1e999}', '{"a": ["b"]}'):
        with pytest.raises(psycopg.errors.CheckViolation):
            sql("insert into conveyor.jobs (queue_name, name, meta) values ('q', 'a', %s)", wrong)
