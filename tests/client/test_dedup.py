import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy
from sqlalchemy.orm import Session

from conveyor_pg import NewJob
from tests.conftest import Sql
from tests.support import PROMPTLY, Recorder, engine_url, wait_for, wait_for_state


def test_a_key_holds_until_its_job_finishes(app, queue):
    handler = Recorder(is_open=False)
    first = queue.add("a", 1, dedup_key="k")
    second = queue.add("a", 2, dedup_key="k")
    assert (first.is_duplicate, second.is_duplicate) == (False, True)
    assert (second.id, second.name, second.data) == (first.id, "a", 1)
    assert not app.queue("other").add("a", dedup_key="k").is_duplicate
    app.worker(handler)
    wait_for(lambda: handler.jobs)
    assert queue.add("a", dedup_key="k").state == "active"
    handler.gate.set()
    wait_for_state(queue, first, "completed")
    assert not queue.add("a", dedup_key="k").is_duplicate


def test_a_key_belongs_to_a_name_unless_its_scope_is_the_queue(app, queue):
    welcome, invoice = (queue.add(name, dedup_key="user-7") for name in ("welcome", "invoice"))
    assert not invoice.is_duplicate and queue.add("invoice", dedup_key="user-7").id == invoice.id
    assert queue.add("other", dedup_key="user-7", dedup_scope="queue").id == welcome.id
    wide = app.queue(dedup_scope="queue")
    jobs = wide.add_bulk([NewJob("a", dedup_key="k"), NewJob("b", dedup_key="k"), NewJob("c")])
    assert [job.is_duplicate for job in jobs] == [False, True, False]
    replaced = wide.add("b", 2, dedup_key="k", dedup_replace=True)
    assert (replaced.id, replaced.name, replaced.data) == (jobs[0].id, "b", 2)


@pytest.mark.slow
def test_the_command_line_takes_a_scope(cli, sync_app):
    sync_app.queue().add("a", dedup_key="k")
    assert "duplicate" in cli("add", "q", "b", "--dedup-key", "k", "--dedup-scope", "queue").stdout


def test_clean_leaves_a_job_whose_window_is_open_and_remove_ends_it(sync_app):
    queue = sync_app.queue(dedup_key="k", dedup_window="1h")
    queue.cancel((first := queue.add("a")).id)
    assert queue.clean("cancelled", dry_run=True) == queue.clean("cancelled") == 0
    assert queue.add("a").is_duplicate
    assert queue.remove(first.id) and not queue.add("a").is_duplicate


def test_a_key_from_the_name_and_payload(queue):
    payloads = [("a", {"x": 1, "y": 2}), ("a", {"y": 2, "x": 1}), ("a", {"x": 2}), ("b", {"x": 2})]
    jobs = [queue.add(name, data, dedup_key=True) for name, data in payloads]
    assert [job.is_duplicate for job in jobs] == [False, True, False, False]


def test_a_window_outlasts_the_job_and_its_retention(sync_app, sql):
    queue = sync_app.queue()
    sync_app.worker(Recorder(), lease=0.6, retention=0)
    first = queue.add("a", dedup_key="k", dedup_window="1h")
    wait_for_state(queue, first, "completed")
    time.sleep(0.3)
    again = queue.add("a", dedup_key="k", dedup_window="1h")
    assert (again.id, again.is_duplicate, again.state) == (first.id, True, "completed")
    sql("update conveyor.jobs set dedup_until = now()")
    wait_for(lambda: sql("select * from conveyor.dedup_keys") == [])
    assert not queue.add("a", dedup_key="k").is_duplicate


def test_replace_debounces_until_the_job_starts(app, queue):
    handler = Recorder(is_open=False)
    app.worker(handler)
    first = queue.add("a", 1, dedup_key="k", dedup_replace=True, delay="1h")
    second = queue.add("a", 2, dedup_key="k", dedup_replace=True, delay=0.1, priority=4)
    assert (second.id, second.is_duplicate, second.data, second.priority) == (first.id, True, 2, 4)
    wait_for(lambda: [job.data for job in handler.jobs] == [2], PROMPTLY)
    third, fourth = (queue.add("a", n, dedup_key="k", dedup_replace=True) for n in (3, 4))
    assert first.id != third.id == fourth.id
    handler.gate.set()
    wait_for(lambda: [job.data for job in handler.jobs] == [2, 4])


def test_in_bulk_and_in_the_callers_transaction(sync_app, url):
    queue = sync_app.queue()
    old = queue.add("a", dedup_key="old")
    batch = [
        NewJob("a", n, dedup_key=key) for n, key in enumerate(["z", None, None, "old", "z", "b"])
    ]
    with Session(
        sqlalchemy.create_engine(engine_url(url, "psycopg2"), poolclass=sqlalchemy.NullPool)
    ) as session:
        queue.add_bulk(batch, connection=session)
        session.rollback()
        jobs = queue.add_bulk(batch, connection=session)
        session.commit()
    assert [job.is_duplicate for job in jobs] == [False, False, False, True, True, False]
    assert (jobs[3].id, jobs[4].id) == (old.id, jobs[0].id)
    assert [job.data for job in queue.get_jobs(oldest_first=True)] == [None, 0, 1, 2, 5]


def test_a_retried_job_never_collides_with_its_keys_new_job(sync_app):
    queue = sync_app.queue()
    old = queue.add("a", dedup_key="k")
    queue.cancel(old.id)
    new = queue.add("a", dedup_key="k")
    assert queue.retry(old.id) and queue.add("a", dedup_key="k").id == new.id


@pytest.mark.parametrize("with_workers", [False, True])
@pytest.mark.slow
def test_many_producers_of_the_same_keys_all_get_real_jobs(sync_app, url, sql, with_workers):
    queue = sync_app.queue(backoff=0)
    for _ in range(2 * with_workers):
        sync_app.worker(lambda job: 1 / (job.attempt - 1), concurrency=5)

    def produce(seed):
        rng, jobs = random.Random(seed), []
        with Sql.connect(url) as connection:  # on which a deadlock would not be retried
            for _ in range(30):
                keys = rng.sample("abcdefgh", rng.choice([1, 5]))
                batch = [NewJob("a", dedup_key=key) for key in keys]
                jobs += zip(keys, queue.add_bulk(batch, connection=connection), strict=True)
                connection.commit()
        return jobs

    with ThreadPoolExecutor(8) as pool:
        results = [pair for jobs in pool.map(produce, range(8)) for pair in jobs]
    stored = dict(sql("select id, dedup_key from conveyor.jobs"))
    assert all(stored[job.id] == key for key, job in results)
    assert sum(not job.is_duplicate for _, job in results) == len(stored)
    assert with_workers or len(stored) == 8
    assert (
        sql("""select key from conveyor.dedup_keys join conveyor.jobs j on dedup_key = key
                  where j.id <> job_id and finished_at is null""")
        == []
    )


def test_options_that_make_no_sense_are_refused(queue):
    for options, message in [
        ({"dedup_key": ""}, "empty"),
        ({"dedup_window": 5}, "need a dedup_key"),
        ({"dedup_scope": "queue"}, "needs a dedup_key"),
        ({"dedup_key": "k", "dedup_scope": "global"}, "'name' or 'queue'"),
        ({"dedup_key": "k", "dedup_window": 5, "dedup_replace": True}, "not both"),
    ]:
        with pytest.raises(ValueError, match=message):
            queue.add("a", **options)
