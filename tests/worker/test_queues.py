"""One worker over several queues."""

import json
import threading
from collections import Counter

import pytest

from conveyor_pg import (
    Batch,
    InvalidType,
    InvalidValue,
    NewJob,
    PauseJobName,
    Queue,
    Snooze,
    Store,
    Worker,
)
from conveyor_pg._ops.claim import Ask, fetch_from_queues
from conveyor_pg._ops.workers import Lease, ServedQueue, renew_leases
from conveyor_pg.doctor import examine
from tests.pauses.test_barrier import count_leaks
from tests.support import PROMPTLY, Recorder, changed, count_sleep_locks, wait_for, wait_for_state
from tests.worker.test_abandoned import abandon


def fill(app, **counts):
    queues = [app.queue(name) for name in counts]
    for queue, count in zip(queues, counts.values(), strict=True):
        queue.add_bulk([NewJob("job")] * count)
    return queues


def test_a_list_is_strict_preference(app):
    a, _, _ = fill(app, a=2, b=3, c=2)
    seen = []

    def handler(job):
        seen.append(job.queue_name)
        if len(seen) == 3:
            a.add("job")

    app.worker(handler, ["a", "b", "c"], start=False).drain()
    assert "".join(seen) == "aababbcc"


def test_an_explanation_knows_of_other_queues_and_of_lifo(sync_app):
    _, starved = fill(sync_app, a=2, b=1)
    handler = Recorder()
    handler.gate.clear()
    sync_app.worker(handler, ["a", "b"], concurrency=2, lifo=True)
    wait_for(lambda: len(handler.jobs) == 2)
    text = starved.explain(starved.get_jobs("waiting")[0].id).text
    handler.gate.set()
    assert "newer jobs go first, and 2 of 2 slots busy (2 for other queues)." in text


def test_weights_share_one_slot_and_an_idle_queue_saves_up_no_turns(sync_app):
    _, _, c, held = fill(sync_app, a=80, b=40, c=0, held=5)
    held.pause()
    seen = []

    def handler(job):
        seen.append(job.queue_name)
        if len(seen) == 60:
            c.add_bulk([NewJob("job")] * 20)

    sync_app.worker(handler, {"a": 6, "b": 3, "c": 1, "held": 50}, start=False).drain()
    assert Counter(seen[:60]) == {"a": 40, "b": 20}
    assert Counter(seen[60:100]) == pytest.approx({"a": 24, "b": 12, "c": 4}, abs=1)
    assert len(seen) == 140


def test_slow_jobs_share_the_slots_and_a_limited_queue_leaves_its_share(sync_app):
    *_, limited = fill(sync_app, a=20, b=20, limited=20)
    limited.set_limit(concurrency=1)
    recorder = Recorder(is_open=False)
    sync_app.worker(recorder, {"limited": 9, "a": 6, "b": 3}, concurrency=19)
    wait_for(lambda: len(recorder.jobs) == 19)
    running = Counter(job.queue_name for job in recorder.jobs)
    assert running.pop("limited") == 1 and running == pytest.approx({"a": 12, "b": 6}, abs=1)
    recorder.gate.set()
    wait_for(lambda: len(recorder.jobs) == 60)


def test_no_queue_starves_among_many_with_quick_jobs(sync_app):
    weights = {f"q{n}": 1 + n % 3 for n in range(24)}
    fill(sync_app, **dict.fromkeys(weights, 100))
    seen = []

    async def handler(job):
        seen.append(job.queue_name)

    sync_app.worker(handler, weights, concurrency=10, start=False).run(until_empty=True)
    assert set(seen[:800]) == set(weights) and len(seen) == 2400


def test_it_is_one_worker_that_counts_for_each_queue(sync_app, sql, cli):
    a, b = sync_app.queue("a"), sync_app.queue("b")
    results = []
    on_a, on_b, only_b = a.define("same", int), b.define("same", str), b.define("only-b", str)
    on_a.handler(lambda job: results.append(("a", job.data)))
    on_b.handler(lambda job: results.append(("b", job.data)))
    only_b.handler(lambda job: None)
    worker = sync_app.worker([on_a, on_b, only_b], ["a", "b"], concurrency=3)
    store = sync_app.store
    on_a.add(1), on_b.add("one")
    wait_for(lambda: sorted(results) == [("a", 1), ("b", "one")])

    [info] = store.get_workers()
    assert [each.id for each in store.get_workers("b")] == [worker.id]
    assert info.queue_names == worker.queue_names == ["a", "b"]
    assert (
        info._takes("b", "only-b")
        and not info._takes("a", "only-b")
        and not info._takes("c", "same")
    )
    assert "a, b" in cli("workers").stdout
    assert json.loads(cli("workers", "b", "--json").stdout)[0]["queue_names"] == ["a", "b"]

    sql("update conveyor.workers set paused = true where 'b' = any (queue_names)")
    stray, waiting = a.add("only-b"), only_b.add("x")
    assert b.explain(waiting.id).obstacles[0] == "workers-paused"
    assert a.explain(stray.id).obstacles[0] == "no-worker"
    sql("update conveyor.workers set paused = false")
    wait_for_state(b, waiting, "completed", PROMPTLY)
    [finding] = [each for each in examine(sync_app.url) if each.check == "workers"]
    assert "'only-b' in queue 'a'" in finding.message
    worker.close()
    assert sql("select * from conveyor.served_queues") == sql("table conveyor.other_queues") == []


def test_every_queue_gets_its_wake_ups_cancels_and_chores(sync_app, sql):
    queue = sync_app.queue("q")

    def handler(job):
        if job.name == "endless":
            wait_for(lambda: job.should_stop)

    worker = sync_app.worker(handler, {"first": 1, "second": 1, "q": 1})
    wait_for(lambda: count_sleep_locks(sql) == 3)
    wait_for_state(queue, queue.add("delayed", delay="50ms"), "completed", PROMPTLY)
    wait_for_state(queue, endless := queue.add("endless"), "active", PROMPTLY)
    queue.cancel(endless.id)
    wait_for_state(queue, endless, "cancelled", PROMPTLY)
    parent = NewJob("parent", queue_name="q", children=[NewJob("child", queue_name="second")])
    wait_for_state(queue, sync_app.store.add_flow(parent), "completed", PROMPTLY)
    worker.close()

    abandon(sql, queue.add("abandoned"), lease="0.2 s")
    queue.every("1h", "tick")
    sql("update conveyor.schedules set next_run_at = now()")
    sync_app.worker(recorder := Recorder(), ["first", "q"], lease=1, retention=0)
    wait_for(lambda: sorted(recorder.names) == ["abandoned", "tick"])
    wait_for(lambda: not sql("select from conveyor.jobs where queue_name = 'q'"))


def test_groups_breakers_and_pauses_of_one_name_keep_to_their_own_queue(sync_app, sql):
    a, b = sync_app.queue("a"), sync_app.queue("b")
    a.set_breaker("flaky", failures=3, within="1h", cooldown="1h")
    b.set_breaker("flaky", failures=3, within="1h", cooldown="1h")
    for queue, failures in (a, 2), (b, 3):
        queue.add_bulk([NewJob("flaky", max_attempts=1)] * failures + [NewJob("pauser")])
        queue.add_bulk([NewJob("step", n, group="g", ordered=True) for n in range(5)])
    together, steps = threading.Barrier(2), []

    def handler(job):
        if job.name == "step":
            return steps.append((job.queue_name, job.data))
        if job.name == "pauser":
            together.wait(20)
            raise PauseJobName("1h")
        raise RuntimeError

    sync_app.worker(handler, {"a": 1, "b": 1}, concurrency=20, start=False).run(until_empty=True)
    assert sorted(steps, key=lambda step: step[0]) == [(q, n) for q in "ab" for n in range(5)]
    paused = sorted(sql("select queue_name, job_name from paused_job_names"))
    assert paused == [("a", "pauser"), ("b", "flaky"), ("b", "pauser")]


def test_a_fetch_that_ends_a_hold_in_one_queue_claims_from_none(sync_app, sql):
    child = NewJob("bad", queue_name="b", max_attempts=1)
    parent = NewJob("job", queue_name="b", group="g", ordered=True, children=[child])
    [child] = sync_app.store.add_flow(parent).children
    sync_app.worker(lambda job: 1 / 0, "b", start=False).drain()
    assert sql("select from conveyor.paused_groups")
    sql("delete from conveyor.jobs where id = %s", child.id)
    fill(sync_app, a=1)

    run = sync_app.store._database.run
    lease = Lease("w", [ServedQueue("a"), ServedQueue("b")], "host", 1, 2, 3600)
    run(renew_leases([lease]))
    asks = [Ask("a", share=2), Ask("b", share=2, looks=True)]
    _, answers = run(fetch_from_queues(lease, [], 2, asks))
    assert [answer.fetched.claims for answer in answers] == [None, None]
    assert not sql("select from conveyor.paused_groups")
    _, answers = run(fetch_from_queues(lease, [], 2, asks))
    assert [answer.filled for answer in answers] == [1, 1]


@pytest.mark.slow
def test_child_processes_and_a_workers_role_serve_every_queue(new_role, sync_app, sql, spawn):
    sync_app.store.grant(role := new_role(), "worker")
    _, b = fill(sync_app, a=1, b=1)
    b.set_limit(concurrency=1)
    b.add("job", group="g", ordered=True)
    source = """
        store = Store()
        on_a, on_b = (Queue(name, store=store).define("job", None) for name in "ab")

        @on_a.handler
        def first(job):
            return "a"

        @on_b.handler
        def second(job):
            return "b"

        worker = Worker({"a": 1, "b": 1}, [on_a, on_b], store=store, isolation="process")
    """
    as_url = changed(sync_app.url, user=role, password="secret")
    process = spawn(source, "--until-empty", as_url=as_url)
    assert process.wait(60) == 0 and "WARNING" not in process.log(), process.log()
    results = sql("select queue_name, result from conveyor.jobs order by 1")
    assert results == [("a", "a"), ("b", "b"), ("b", "b")]


def test_a_batch_fills_one_slot_and_has_jobs_of_one_queue(sync_app):
    fill(sync_app, a=8, b=8)
    together, batches = threading.Barrier(4), []

    def handler(jobs):
        together.wait(20)
        batches.append("".join(job.queue_name for job in jobs))
        return [None] * len(jobs)

    worker = sync_app.worker(Batch(handler, size=4), ["a", "b"], concurrency=4, start=False)
    worker.run(until_empty=True)
    assert sorted(batches) == ["aaaa", "aaaa", "bbbb", "bbbb"]


@pytest.mark.parametrize(
    ("queues", "error", "message"),
    [
        ([], InvalidValue, "at least one queue"),
        (["a", "b", "b"], InvalidValue, "'b' is listed twice"),
        ({"a", "b"}, InvalidType, "in order of preference"),
        ({"a": 0}, InvalidValue, "the weight of 'a'"),
        (["a", "__all__"], InvalidValue, "reserved"),
        (["a", "b"], InvalidValue, "no handler in the list is for the queue 'b'"),
        (["b", "c"], InvalidValue, "not for any of this worker's queues"),
    ],
)
def test_bad_queues_are_refused(queues, error, message):
    store = Store("postgresql:///unused")
    definition = Queue("a", store=store).define("job", int)
    definition.handler(lambda job: None)
    with pytest.raises(error, match=message):
        Worker(queues, [definition], store=store)


@pytest.mark.slow
def test_200_pauses_against_busy_workers_of_several_queues_let_nothing_through(sync_app, sql):
    async def again(job):
        raise Snooze(0)

    queue = sync_app.queue()
    queue.add_bulk([NewJob("held")] * 10)
    sync_app.queue("other").add_bulk([NewJob("free")] * 2)
    for queues in {"other": 1, "q": 3}, ["other", "q"]:
        sync_app.worker(again, queues, concurrency=5)
    pauses = [lambda: queue.pause("held"), queue.pause, sync_app.store.pause_all]
    assert count_leaks(sql, pauses, 200) == 0
