"""Running until nothing more can start, or for a limited time."""

import threading

import pytest

from conveyor_pg import InvalidType, InvalidValue, NewJob, WorkerGroup
from tests.support import Recorder, wait_for
from tests.worker.test_abandoned import abandon


def test_it_fills_every_slot_and_does_all_that_can_start(app, queue, sql):
    abandon(sql, queue.add("abandoned"), lease="0.2 s")
    queue.every("1h", "tick")
    sql("update conveyor.schedules set next_run_at = now()")
    queue.add_bulk([NewJob("together")] * 4 + [NewJob("held"), NewJob("later", delay="1h")])
    queue.pause("held")
    together, names = threading.Barrier(4), []

    def handler(job):
        if job.name == "together":
            together.wait(20)
        names.append(job.name)

    worker = app.worker(handler, concurrency=4, start=False)
    worker.run(until_empty=True, max_time="1h")
    assert sorted(names) == ["abandoned", "tick", *["together"] * 4]
    assert worker.health == "stopped" and app.store.get_workers() == []


def test_a_group_runs_until_all_of_its_queues_are_empty_at_once(sync_app):
    queues, hops = {name: sync_app.queue(name) for name in "ab"}, []

    def hop(job):
        hops.append(job.queue_name)
        if job.data:
            queues["b" if job.queue_name == "a" else "a"].add("hop", job.data - 1)

    queues["a"].add("hop", 5)
    WorkerGroup(*[sync_app.worker(hop, name, start=False) for name in "ab"]).run(until_empty=True)
    assert hops == list("ababab")


def test_at_max_time_it_stops_claiming_and_lets_active_jobs_finish(sync_app):
    queue = sync_app.queue()
    jobs = queue.add_bulk([NewJob("a")] * 2)
    worker = sync_app.worker(lambda job: wait_for(lambda: worker._engine.is_closing))
    wait_for(lambda: queue.get_job(jobs[0].id).state == "active")
    worker.run(max_time="50ms")
    assert [queue.get_job(job.id).state for job in jobs] == ["completed", "waiting"]


def test_bad_options_are_refused(sync_app):
    worker = sync_app.worker(Recorder())
    with pytest.raises(InvalidValue, match="max_time"):
        worker.run(max_time=0)
    with pytest.raises(InvalidType, match="until_empty"):
        worker.run(until_empty="yes")
    with pytest.raises(InvalidValue, match="running already"):
        worker.run(until_empty=True)
