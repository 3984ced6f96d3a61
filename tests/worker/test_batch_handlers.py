"""A batch handler takes many jobs in one slot, and each job keeps its own fate."""

import asyncio
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from conveyor_pg import Batch, InvalidType, InvalidValue, Job, Middleware, NewJob, Snooze
from conveyor_pg._ops.claim import fetch_next_jobs
from conveyor_pg._ops.workers import Lease, ServedQueue, renew_leases
from tests.pauses.test_barrier import INSERT, count_leaks
from tests.support import PROMPTLY, Recorder, stays, wait_for, wait_for_state


@dataclass
class Text:
    body: str


class Batches(Recorder):
    """Its `jobs` are the lists that it was called with."""

    @property
    def sizes(self):
        return [len(batch) for batch in self.jobs]


@pytest.fixture
def batches(sync_app):
    handler = Batches()
    yield handler
    handler.gate.set()


def test_each_job_gets_its_own_result_or_error_even_if_the_handler_sorts_them(app, queue):
    entered = []

    class Noting(Middleware):
        @contextmanager
        def around_handler(self, job):
            entered.append(job.id)
            yield

    async def embed(jobs: list[Job[Text]]):
        jobs.sort(key=lambda job: job.data.body)
        special = {"bad": KeyError("no"), "later": Snooze("1h")}
        return [special.get(job.data.body, job.data.body[:3]) for job in jobs]

    data = [Text("zebra"), Text("bad"), 7, Text("later"), Text("large" * 10_000)]
    added = queue.add_bulk([NewJob("embed", each, backoff="1h") for each in data])
    app.worker({"embed": Batch(embed)}, start=False, middleware=[Noting()]).drain()
    jobs = [queue.get_job(job.id) for job in added]
    assert [(job.state, job.attempt, job.result, [e.type for e in job.errors]) for job in jobs] == [
        ("completed", 1, "zeb", []),
        ("delayed", 1, None, ["KeyError"]),
        ("delayed", 1, None, ["PayloadError"]),
        ("delayed", 0, None, []),
        ("completed", 1, "lar", []),
    ]
    assert entered == [job.id for job in added if job.data != 7]


@pytest.mark.parametrize(
    ("handler", "state", "error"),
    [
        (lambda jobs: None, "completed", None),
        (lambda jobs: 1 / 0, "delayed", "division by zero"),
        (lambda jobs: [1], "failed", "each of its 3 jobs, but it returned a list of 1"),
        (lambda jobs: "abc", "failed", "but it returned str"),
    ],
)
def test_what_is_not_a_list_applies_to_every_job(sync_app, handler, state, error):
    queue = sync_app.queue()
    queue.add_bulk([NewJob("n", backoff="1h")] * 3)
    sync_app.worker(Batch(handler), start=False).drain()
    assert len(jobs := queue.get_jobs(state)) == 3
    assert all(error in job.errors[0].message for job in jobs if error)


def test_a_batch_has_one_name_and_one_group_and_fills_one_slot(sync_app, sql, batches):
    kinds = [(name, group) for name in ("a", "b") for group in (None, "x", "y")]
    queue = sync_app.queue()
    queue.add_bulk([NewJob(name, group=group) for _ in range(10) for name, group in kinds])
    batches.gate.clear()
    sync_app.worker(Batch(batches, size=4), concurrency=5)
    wait_for(lambda: len(batches.jobs) == 5)
    stays(lambda: batches.sizes == [4] * 5, 0.1)
    assert queue.get_job_counts()["active"] == 20
    assert "20 jobs running in 5 slots" in queue.explain(queue.get_jobs("waiting")[0].id).text
    batches.gate.set()
    wait_for(lambda: sum(batches.sizes) == 60, PROMPTLY)
    assert all(len({(job.name, job.group) for job in batch}) == 1 for batch in batches.jobs)
    assert Counter(batches.sizes) == {4: 12, 2: 6}


def test_priority_decides_between_a_batch_and_a_plain_handler(sync_app):
    calls = []
    queue = sync_app.queue()
    queue.add_bulk([NewJob(name, priority=n) for n, name in enumerate("pbpbbbp")])
    handlers = {
        "p": lambda job: calls.append(job.priority),
        "b": Batch(lambda jobs: calls.append([job.priority for job in jobs]), size=3),
    }
    sync_app.worker(handlers)
    wait_for(lambda: len(calls) == 5, PROMPTLY)
    assert calls == [0, [1, 3, 4], 2, [5], 6]


@pytest.mark.parametrize("group", [None, "acme"])
def test_the_wait_is_spent_in_the_queue_and_ends_when_the_batch_is_full(sync_app, batches, group):
    queue, others = sync_app.queue(), Recorder()
    sync_app.worker({"n": Batch(batches, size=5, wait="1h"), "other": others}, concurrency=3)
    added = queue.add_bulk([NewJob("n", group=each) for each in [group] * 4 + ["another"] * 4])
    queue.add("other", group=group)
    wait_for(lambda: others.jobs, PROMPTLY)
    stays(lambda: queue.get_job_counts()["waiting"] == 8, 0.1)
    why = queue.explain(added[0].id)
    assert (
        why.obstacles == ["batch"] and "a batch of 5 to fill, for at most another 00:" in why.text
    )
    queue.add_bulk([NewJob("n", group=group)] * 3)
    wait_for(lambda: queue.get_job_counts()["completed"] == 6, PROMPTLY)
    stays(lambda: batches.sizes == [5], 0.1)


@pytest.mark.parametrize("group", [None, "acme"])
def test_a_short_batch_starts_when_its_oldest_job_has_waited(sync_app, batches, group):
    sync_app.worker(Batch(batches, size=5, wait=0.2))
    sync_app.queue().add_bulk([NewJob("n", group=group)] * 2)
    [[first, _]] = wait_for(lambda: batches.jobs, PROMPTLY)
    assert (first.started_at - first.run_at).total_seconds() >= 0.2


def test_a_canary_does_not_wait_for_a_batch_to_fill(sync_app, batches):
    queue = sync_app.queue()
    queue.pause("n")
    queue.add_bulk([NewJob("n")] * 3)
    sync_app.worker(Batch(batches, wait="1h"))
    queue.canary(1, "n")
    wait_for(lambda: batches.sizes == [1], PROMPTLY)


def test_one_claim_stops_at_about_ten_thousand_jobs(sync_app, sql):
    sql(
        "insert into conveyor.jobs (queue_name, name) "
        "select 'q', mod(n, 3) from generate_series(1, 15000) n"
    )
    run = sync_app.store._database.run
    lease = Lease("w", [ServedQueue("q", batches={"__all__": (5000, 0)})], "host", 1, 3, 3600)
    run(renew_leases([lease]))
    fetched = run(fetch_next_jobs(lease, [], 3, None))
    assert Counter(claim.name for claim in fetched.claims) == {"1": 5000, "2": 5000}
    assert fetched.throttled_for < 1


def test_a_drain_does_not_wait_for_a_batch_to_fill(sync_app, batches):
    sync_app.queue().add("n")
    sync_app.worker(Batch(batches, wait="1h"), start=False).drain()
    assert batches.sizes == [1]


@pytest.mark.parametrize("limited", ["queue", "name", "group"])
@pytest.mark.parametrize("group", [None, "acme"])
def test_limits_count_jobs(sync_app, batches, limited, group):
    queue = sync_app.queue()
    if limited == "group":
        queue.set_group_limit(concurrency=6)
    else:
        queue.set_limit("n" if limited == "name" else None, concurrency=6)
    queue.add_bulk([NewJob("n", group=group)] * 20)
    batches.gate.clear()
    sync_app.worker({"n": Batch(batches, size=4)}, concurrency=3)
    expected = [4, 4, 4] if (limited, group) == ("group", None) else [2, 4]
    wait_for(lambda: sorted(batches.sizes) == expected, PROMPTLY)
    assert queue.get_job_counts()["active"] == sum(expected)
    batches.gate.set()
    wait_for(lambda: sum(batches.sizes) == 20, PROMPTLY)


@pytest.mark.parametrize("group", [None, "acme"])
def test_a_batch_is_not_filled_past_a_pause_or_an_order(sync_app, batches, group):
    queue = sync_app.queue()
    queue.add_bulk([NewJob("held", group=group)] * 5 + [NewJob("n", group="g", ordered=True)] * 2)
    queue.pause("held", group=group)
    queue.canary(2, "held", group=group)
    sync_app.worker(Batch(batches, size=4), start=False).drain()
    ran = [[job.name for job in batch] for batch in batches.jobs]
    assert ran.count(["n"]) == 2 and sum(batches.sizes) == 4


def test_a_job_on_its_last_stall_runs_alone(sync_app, sql, batches):
    added = sync_app.queue().add_bulk([NewJob("n")] * 4)
    sql(f"update conveyor.jobs set stalls = 2 where id = {added[1].id}")
    sync_app.worker(Batch(batches), start=False).drain()
    assert sorted(batches.sizes) == [1, 3]


@pytest.mark.parametrize("group", [None, "acme"])
def test_a_job_that_breaks_every_batch_fails_alone(sync_app, group):
    queue = sync_app.queue()
    added = queue.add_bulk(
        [NewJob("n", n, group=group, max_attempts=3, backoff=0) for n in range(5)]
    )
    sync_app.worker(Batch(lambda jobs: [1 / job.data for job in jobs]), start=False).drain()
    assert [queue.get_job(job.id).state for job in added] == ["failed"] + ["completed"] * 4


@pytest.mark.parametrize("stops_early", [False, True])
def test_cancelling_one_job_spares_the_rest_of_its_batch(sync_app, stops_early):
    queue, runs = sync_app.queue(), []
    added = queue.add_bulk([NewJob("n")] * 3)

    async def handle(jobs):
        runs.append(len(jobs))
        while len(runs) == 1 and not any(job.should_stop for job in jobs):
            await asyncio.sleep(0.005)
        return None if stops_early and len(runs) == 1 else ["done"] * len(jobs)

    sync_app.worker(Batch(handle))
    wait_for(lambda: runs)
    queue.cancel(added[0].id)
    wait_for_state(queue, added[0], "cancelled")
    for job in added[1:]:
        now = wait_for_state(queue, job, "completed")
        assert (now.result, now.attempt) == ("done", 1)
    assert runs == ([3, 2] if stops_early else [3])


def test_the_shortest_timeout_fails_the_whole_batch_whichever_job_was_asked(sync_app):
    def handle(jobs):
        wait_for(lambda: jobs[0].should_stop)
        return [None] * len(jobs)

    queue = sync_app.queue()
    added = queue.add_bulk([NewJob("n", timeout=t, max_attempts=1) for t in (None, 0.05, 60)])
    sync_app.worker(Batch(handle))
    for job in added:
        assert "timeout of 0.05 s" in wait_for_state(queue, job, "failed").errors[0].message


def test_a_definition_can_have_a_batch_handler(sync_app, batches):
    embed = sync_app.queue().define("embed", Text)
    embed.handler(Batch(batches))
    embed.add_bulk([Text("a"), Text("b")])
    sync_app.worker([embed], start=False).drain()
    assert [[job.data for job in batch] for batch in batches.jobs] == [[Text("a"), Text("b")]]


def test_a_bad_batch_is_refused():
    with pytest.raises(InvalidValue, match="size must be from 1 to 10,000, not 0"):
        Batch(print, size=0)
    with pytest.raises(InvalidType, match="a function of a list of jobs"):
        Batch("embed")


@pytest.mark.slow
def test_200_pauses_against_busy_batches_let_nothing_through(sync_app, sql):
    async def again(jobs):
        return [Snooze(0)] * len(jobs)

    queue = sync_app.queue()
    queue.add_bulk([NewJob("held", group=group) for group in [None] * 20 + ["acme"] * 10])
    for _ in range(2):
        sync_app.worker(Batch(again, size=4, wait=0.002), concurrency=2)
    assert count_leaks(sql, [lambda: sql(INSERT), queue.pause], 200) == 0
