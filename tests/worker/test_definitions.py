"""What a worker's definitions decide for jobs that were added without them."""

from dataclasses import dataclass

import pytest

from conveyor_pg import Job, NewJob
from tests.support import wait_for, wait_for_state

INSERT = "insert into conveyor.jobs (queue_name, name{}) values ('q', 'charge'{})"
WAYS = {
    "add": lambda queue, sql, cli: queue.add("charge"),
    "bulk": lambda queue, sql, cli: queue.add_bulk([NewJob("charge")]),
    "deduplicated": lambda queue, sql, cli: queue.add("charge", dedup_key="k"),
    "flow": lambda queue, sql, cli: queue.store.add_flow(NewJob("charge", queue_name="q")),
    "schedule": lambda queue, sql, cli: queue.every(0.01, "charge", max_runs=1),
    "command": lambda queue, sql, cli: cli("add", "q", "charge"),
    "sql": lambda queue, sql, cli: sql(INSERT.format("", "")),
}
OPTIONS = """select max_attempts, max_stalls, date_part('epoch', timeout), date_part('epoch', backoff)
             from conveyor.jobs where errors is not null"""


def start_failing_worker(app, **options):
    charge = app.queue(max_stalls=7).define("charge", type(None), **options)
    charge.handler(lambda job: 1 / 0)
    app.worker([charge])


@pytest.mark.parametrize("way", WAYS)
def test_an_option_that_the_add_left_out_comes_from_the_definition(sync_app, sql, cli, way):
    WAYS[way](sync_app.queue(), sql, cli)
    start_failing_worker(sync_app, max_attempts=1, timeout=30, backoff=2)
    [job] = wait_for(lambda: sync_app.queue().get_jobs("failed"))
    assert job.attempt == 1 and sql(OPTIONS) == [(1, 7, 30, 2)]


@pytest.mark.parametrize("way", ["python", "sql"])
def test_one_that_it_gave_stands_even_if_it_equals_the_default(sync_app, sql, way):
    if way == "python":
        sync_app.queue().add("charge", max_attempts=10, max_stalls=3, timeout=5)
    else:
        sql(INSERT.format(", max_attempts, max_stalls, timeout", ", 10, 3, '5 s'"))
    start_failing_worker(sync_app, max_attempts=1, timeout=30, backoff=60)
    assert wait_for(lambda: sql(OPTIONS)) == [(10, 3, 5, 60)]


def test_a_payload_that_does_not_fit_is_retried_so_that_a_newer_worker_can_take_it(sync_app):
    @dataclass
    class Old:
        amount: int

    def old(job: Job[Old]): ...

    queue = sync_app.queue()
    queue.set_breaker("charge", failures=1)
    with sync_app.worker(old, start=False):
        job = queue.add("charge", {"cents": 5}, backoff="1h")
        assert wait_for(lambda: queue.get_job(job.id).errors)[0].type == "PayloadError"
    queue.promote(job.id)
    sync_app.worker(lambda job: job.data["cents"])
    assert wait_for_state(queue, job, "completed").result == 5
    assert queue.get_breakers()[0].trips == 0
