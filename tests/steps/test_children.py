"""A step's children are a flow, and are added once."""

import asyncio
import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from conveyor_pg import (
    AsyncSteps,
    ChildFailed,
    InvalidValue,
    Middleware,
    NewJob,
    Steps,
    Suspended,
    chain,
)
from conveyor_pg._ops import enqueue, steps
from conveyor_pg.client.steps import journal
from conveyor_pg.errors import DatabaseUnavailable
from conveyor_pg.testing import make_job, running
from tests.support import PROMPTLY, Recorder, wait_for, wait_for_state


@dataclass
class Page:
    number: int


def test_results_come_in_order_with_their_types_whatever_list_a_replay_gives(sync_app):
    queue, seen, lists = sync_app.queue(), [], iter([[3, 1, 2], [7], [8, 9]])

    @sync_app.queue("other").task
    def render(number: int) -> Page:
        return Page(number)

    def handle(job):
        steps = Steps(job)
        assert steps.children("none", []) == []
        seen.append(steps.children("pages", (render.new(n) for n in next(lists, [0]))))
        tree = NewJob("sum", children=[NewJob("echo", 1), NewJob("echo", 2)])
        return steps.children("more", [tree, chain(NewJob("echo", 5), NewJob("echo"))])

    job = queue.add("parent", group="acme", max_attempts=1, expires="1h")
    handlers = {
        "parent": handle,
        "echo": lambda job: job.data,
        "sum": lambda job: sum(child.result for child in job.children),
    }
    sync_app.worker(handlers)
    assert wait_for_state(queue, job, "waiting-children").attempt == 0
    inherited = {(c.queue_name, c.group, c.expires_at) for c in sync_app.store.get_children(job.id)}
    assert inherited == {("other", "acme", job.expires_at)}
    sync_app.worker([render], "other")
    assert wait_for_state(queue, job, "completed", PROMPTLY).result == [3, 5]
    assert seen == [[Page(3), Page(1), Page(2)]] * 2
    assert len(sync_app.store.get_children(job.id)) == 5


def fan_out(job):
    return job.data or Steps().children("a", [NewJob("n", 1), NewJob("n", 2)])


def fan_out_and_fail(job):
    if job.name == "n":
        return fan_out(job)
    assert job.name == "parent" and fan_out(job) == [1, 2]
    return Steps().children("b", [NewJob("bad", "x" * 1000, max_attempts=1)])


@pytest.mark.slow
def test_children_work_in_a_child_process(sync_app):
    queue = sync_app.queue()
    job = queue.add("parent")
    sync_app.worker(fan_out_and_fail, isolation="process")
    [error] = wait_for_state(queue, job, "failed").errors
    assert error.type == "ChildFailed" and "'bad' failed: AssertionError" in error.message


def test_a_lost_reply_adds_nothing_twice_and_middleware_sees_one_add(sync_app, monkeypatch):
    queue, adds, exchange, lost = sync_app.queue(), [], steps.exchange_steps, []

    class Tracing(Middleware):
        @contextmanager
        def around_add(self, queue_name, jobs):
            adds.append((queue_name, len(jobs)))
            yield {"trace": "t"}

    def lose_first_reply(worker_id, requests):
        done = yield from exchange(worker_id, requests)
        if requests[0].kind and not lost:
            lost.append(done)
            raise DatabaseUnavailable("the reply was lost")
        return done

    monkeypatch.setattr(steps, "exchange_steps", lose_first_reply)
    job = queue.add("n")
    sync_app.worker(fan_out, store=sync_app.new_store(middleware=[Tracing()]), concurrency=3)
    assert wait_for_state(queue, job, "completed").result == [1, 2]
    assert [child.meta for child in sync_app.store.get_children(job.id)] == [{"trace": "t"}] * 2
    assert lost and adds == [("q", 2)]


@pytest.mark.parametrize("change", ["claim = claim + 1", "cancel_requested = true"])
def test_an_attempt_that_is_over_adds_no_children(sync_app, sql, change):
    queue, recorder, ended = sync_app.queue(), Recorder(is_open=False), []

    def handle(job):
        recorder(job)
        try:
            fan_out(job)
        finally:
            ended.append(job)

    job = queue.add("n")
    sync_app.worker(handle)
    wait_for(lambda: recorder.ids)
    sql(f"update conveyor.jobs set {change}")
    recorder.gate.set()
    wait_for(lambda: ended)
    assert not sync_app.store.get_children(job.id)


@pytest.mark.parametrize("retried", ["child", "parent", "afresh"])
def test_a_failure_can_be_caught_and_one_that_is_not_is_mended_as_in_a_flow(sync_app, sql, retried):
    queue, broken, runs, seen = sync_app.queue(), {"a", "b", "c"}, [], []

    def work(job):
        runs.append(job.data)
        assert job.data not in broken, "it broke"
        return job.data

    def parent(job):
        steps, new = Steps(), lambda data: NewJob("work", data, max_attempts=1)
        try:
            steps.children("caught", [new("a")])
        except ChildFailed as error:
            seen.append(error.job.data)
        ignored = steps.children("ignored", [new("b"), new("ok")], on_child_failure="ignore")
        return [type(ignored[0]).__name__, ignored[1], *steps.children("last", [new("c")])]

    handlers = {"work": work, "parent": parent, "top": lambda job: job.children[-1].result}
    flow = NewJob("parent", children=[NewJob("work", "static")], max_attempts=1)
    top = sync_app.store.add_flow(NewJob("top", queue_name="q", children=[flow]))
    [job] = top.children
    sync_app.worker(handlers)
    assert "it broke" in wait_for_state(queue, top, "failed", PROMPTLY).errors[-1].message
    [error] = queue.get_job(job.id).errors
    assert error.type == "ChildFailed" and "'last'" in error.message
    *_, caught, _, _, last = sync_app.store.get_children(job.id)
    assert f"job {last.id} " in str(queue.explain(top.id))
    sql(f"select conveyor.recheck_parent({job.id})")
    wait_for(lambda: not sql.value("select count(*) from conveyor.flow_checks"))
    assert len(queue.get_job(job.id).errors) == 1 and queue.get_job(job.id).state == "failed"

    broken.clear()
    runs.clear()
    seen.clear()
    if retried == "child":
        assert queue.retry(caught.id)  # A replay still sees the failure that it caught.
        wait_for_state(queue, caught, "completed")
        assert queue.retry(last.id)
    else:
        assert queue.retry(top.id, afresh=retried == "afresh")
    result = wait_for_state(queue, top, "completed", PROMPTLY).result
    if retried == "afresh":
        assert (result, sorted(runs)) == (["str", "ok", "c"], ["a", "b", "c", "ok"])
        assert len(sync_app.store.get_children(job.id)) == 5
    else:
        assert result == ["ChildFailed", "ok", "c"] and set(seen) == {"a"}
        assert runs == (["a", "c"] if retried == "child" else ["c"])
        assert queue.get_job(job.id).attempt == 1


def test_cancel_retry_purge_and_remove_treat_them_as_a_flow(sync_app, sql):
    queue, other = sync_app.queue(), sync_app.queue("other")
    job = queue.add("n")
    sync_app.worker(lambda job: Steps().children("a", [NewJob("n", queue_name="other")] * 2))
    wait_for_state(queue, job, "waiting-children")
    first, second = sync_app.store.get_children(job.id)

    def states():
        return {child.state for child in sync_app.store.get_children(job.id)}

    assert queue.cancel(job.id) and states() == {"cancelled"}
    assert queue.retry(job.id) and states() == {"waiting"}
    wait_for_state(queue, job, "waiting-children")
    with pytest.raises(InvalidValue, match="needed by its parent"):
        other.remove(first.id)
    sql(f"delete from conveyor.jobs where id = {first.id}")
    other.purge()
    assert "has been deleted" in wait_for_state(queue, job, "failed", PROMPTLY).errors[-1].message
    assert queue.remove(job.id) and other.get_job(second.id) is None


def test_a_cancel_reaches_children_that_were_added_while_it_waited(sync_app, sql, console):
    queue = sync_app.queue()
    job = queue.add("n")
    sql("update conveyor.jobs set state = 'active', claim = 1")
    runs = enqueue.encode_children(job, [NewJob("n")], {})
    console.execute("select conveyor.take_children_step(%s, 1, 'a', %s)", [job.id, runs])
    with ThreadPoolExecutor() as threads:
        cancelled = threads.submit(queue.cancel, job.id)
        wait_for(
            lambda: sql.value("""select count(*) from pg_stat_activity
                                 where datname = current_database() and wait_event_type = 'Lock'""")
        )
        console.commit()
    assert cancelled.result()
    assert [child.state for child in sync_app.store.get_children(job.id)] == ["cancelled"]


@pytest.mark.parametrize("first", ["sleep", "signal", "children"])
def test_each_branch_goes_on_as_soon_as_its_own_wait_is_over(sync_app, first):
    queue, other = sync_app.queue(), sync_app.queue("other")

    async def parent(job):
        steps = AsyncSteps()

        async def release_the_other_branch():
            if first == "sleep":
                await steps.sleep("first", 0.05)
            elif first == "signal":
                await steps.wait_for("first")
            else:
                await steps.children("first", [NewJob("echo", 1)])
            await steps.run("resume", lambda: asyncio.to_thread(lambda: bool(other.resume())))

        async def wait_for_the_held():
            [result] = await steps.children("held", [NewJob("echo", 2, queue_name="other")])
            await steps.run("signal", lambda: asyncio.to_thread(queue.signal, job.id, "last", 3))
            return result

        last = [] if first == "children" else [steps.wait_for("last", 3600)]
        return await asyncio.gather(wait_for_the_held(), release_the_other_branch(), *last)

    other.pause()
    job = queue.add("parent")
    sync_app.worker({"parent": parent, "echo": lambda job: job.data})
    sync_app.worker(lambda job: job.data, "other")
    if first == "signal":
        wait_for_state(queue, job, "delayed")
        assert 'the children of the step "held"' in queue.explain(job.id).text
        queue.signal(job.id, "first")
    assert wait_for_state(queue, job, "completed", PROMPTLY).result[0] == 2


def test_a_test_can_give_the_results_of_children():
    with running(make_job(None, steps={"a": [3, 4]})) as job:
        assert fan_out(job) == [3, 4] and Steps().children("none", []) == []
        with pytest.raises(Suspended):
            Steps().children("b", [NewJob("n")])


def test_a_task_group_fails_for_its_children_too(sync_app):
    queue = sync_app.queue()

    async def parent(job):
        async with asyncio.TaskGroup() as group:
            group.create_task(AsyncSteps().children("a", [NewJob("work", max_attempts=1)]))

    job, answers = queue.add("parent"), [0, 1]
    sync_app.worker({"parent": parent, "work": lambda job: 1 / answers.pop(0)})
    assert len(wait_for_state(queue, job, "failed", PROMPTLY).errors) == 1
    queue.retry(job.id)
    wait_for_state(queue, job, "completed", PROMPTLY)


def test_mistakes_are_refused_and_add_nothing(sync_app, sql, monkeypatch):
    monkeypatch.setattr(enqueue, "MAX_STEP_JOBS", 3)
    monkeypatch.setattr(journal, "MAX_CHILDREN", 2)
    one = NewJob("n")
    cases = {
        "a list of NewJob": one,
        "each child": ["n"],
        "cannot have a dedup_key": [NewJob("n", dedup_key="k")],
        "one step may add 3 jobs": itertools.repeat(one),
        "with their descendants": [NewJob("n", children=[one] * 3)],
        "may have 2 children": [one] * 3,
        "as 'n' above it is": [NewJob("n", ordered=True)],
        "a job above it in the flow is": [NewJob("n", ordered=True)],
    }
    queue, (*direct, nested) = sync_app.queue(), cases
    jobs = [queue.add("n", case, group=case, ordered=True, max_attempts=1) for case in direct]
    below = [NewJob("n", nested, max_attempts=1)]
    top = NewJob("top", queue_name="q", group="g", ordered=True, children=below)
    jobs += sync_app.store.add_flow(top).children
    sync_app.worker(lambda job: Steps().children("a", cases[job.data]))
    for job in jobs:
        assert job.data in wait_for_state(queue, job, "failed").errors[-1].message
    assert sql.value("select count(*) from conveyor.jobs") == len(jobs) + 1
