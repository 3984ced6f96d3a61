"""With lifo=True, the newest job of the best priority goes first, on every path of the claim."""

import pytest

from conveyor_pg import Batch, NewJob
from tests.support import PROMPTLY, Recorder, wait_for


def newest_first(jobs):
    return [job.id for job in sorted(jobs, key=lambda job: (job.priority, -job.id))]


@pytest.mark.parametrize("path", ["plain", "far apart", "names", "limited", "grouped"])
def test_priority_comes_first_and_then_the_newest(sync_app, sql, path):
    queue, recorder = sync_app.queue(), Recorder()
    if path == "limited":
        queue.set_limit("a", concurrency=1)
        queue.set_limit(concurrency=1)
    added = []
    for _ in range(4):
        group = "acme" if path == "grouped" else None
        names = "aaa" if path == "grouped" else "abb"
        added += queue.add_bulk([NewJob(n, priority=p, group=group) for n in names for p in (1, 0)])
        queue.add("held", priority=-1 if path == "names" else 0)
        if path == "far apart":
            sql("select setval('conveyor.jobs_id_seq', nextval('conveyor.jobs_id_seq') + 5000)")
    if path == "plain":
        queue.purge("held")
    else:
        queue.pause("held")
    sync_app.worker({"a": recorder, "b": recorder} if path == "names" else recorder, lifo=True)
    wait_for(lambda: len(recorder.jobs) == len(added), PROMPTLY)
    assert recorder.ids == newest_first(added)


@pytest.mark.parametrize("group", [None, "acme"])
def test_a_job_that_arrives_in_mid_drain_goes_next(sync_app, group):
    queue, order = sync_app.queue(), []

    def handle(job):
        order.append(job.data)
        if job.data == 3:
            queue.add("n", "new", group=group)

    queue.add_bulk([NewJob("n", n, group=group) for n in range(6)])
    sync_app.worker(handle, lifo=True)
    wait_for(lambda: len(order) == 7, PROMPTLY)
    assert order == [5, 4, 3, "new", 2, 1, 0]


def test_ordered_jobs_keep_their_order(sync_app):
    recorder = Recorder()
    added = sync_app.queue().add_bulk([NewJob("n", group="g", ordered=True)] * 4)
    sync_app.worker(recorder, lifo=True, start=False).drain()
    assert recorder.ids == [job.id for job in added]


@pytest.mark.parametrize("group", [None, "acme"])
def test_the_jobs_of_one_fetch_start_newest_first(sync_app, group):
    calls = []

    async def handle(jobs):
        calls.append([job.data for job in jobs])

    sync_app.queue().add_bulk([NewJob("n", n, group=group) for n in range(8)])
    sync_app.worker(Batch(handle, size=3), lifo=True, concurrency=2)
    wait_for(lambda: len(calls) == 3, PROMPTLY)
    assert calls == [[7, 6, 5], [4, 3, 2], [1, 0]]
