"""A deduplication key belongs to its name and its group, unless its scope is the queue."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from conveyor_pg import NewJob
from tests.support import wait_for

WAITERS = "select from pg_stat_activity where datname = current_database() and wait_event = 'transactionid'"


@pytest.fixture
def queue(sync_app):
    return sync_app.queue(dedup_key="k")


def settle(sql):
    while sql.value("select conveyor.advance_flows()") is not None:
        pass
    return sql.value("select array_agg(state::text order by id) from conveyor.jobs")


def complete(sql, job):
    sql("update conveyor.jobs set state = 'completed', finished_at = now() where id = %s", job.id)


def test_one_groups_key_does_not_swallow_anothers_job(queue, sql):
    groups = ["x", "y", None]
    first = [queue.add("a", group=group, dedup_window="1h") for group in groups]
    assert not any(job.is_duplicate for job in first)
    for job in [None, *first]:
        if job:
            complete(sql, job)
        again = queue.add_bulk([NewJob("a", group=group) for group in groups])
        assert [job.id for job in again] == [job.id for job in first]

    queue.remove(first[2].id)
    for group in ("z", None):
        assert queue.add("b", group=group, dedup_scope="queue").group in ("x", "y")
    assert not queue.add("b", group="x").is_duplicate
    sql("delete from conveyor.jobs")
    assert not sql("select * from conveyor.dedup_keys")


def test_only_adds_to_one_group_wait_for_each_other(queue, sql, console):
    held = queue.add("a", group="x", connection=console)
    assert not any(queue.add("a", group=group).is_duplicate for group in ("y", None))
    with ThreadPoolExecutor() as pool:
        same = pool.submit(queue.add, "a", group="x")
        wait_for(lambda: sql(WAITERS))
        console.commit()
        assert same.result().id == held.id


def test_a_debounce_replaces_its_own_groups_job_and_carries_the_options(queue, sql):
    def rows():
        return sql(
            "select data, group_name, ordered, skip_failed from conveyor.jobs "
            "where state = 'waiting' order by id"
        )

    added = queue.add_bulk(
        [NewJob("a", n, group="xy"[n % 2], dedup_replace=True) for n in range(8)]
    )
    assert [job.group for job in added] == list("xy") * 4
    queue.add("a", 8, group="x", ordered=True, skip_failed=True, dedup_replace=True)
    assert rows() == [(8, "x", True, True), (7, "y", False, False)]

    moved = [
        NewJob("a", group, group=group, dedup_replace=True, dedup_scope="queue") for group in "uvw"
    ]
    assert {job.id for job in queue.add_bulk(moved)} == {added[1].id}
    assert rows() == [("w", "w", False, False)]
    sql("delete from conveyor.jobs")
    assert not sql("select * from conveyor.dedup_keys")


def test_a_retried_job_waits_only_for_those_in_its_scope(queue, sql):
    old = []
    for options in ({"dedup_scope": "queue"}, {"group": "x"}, {"group": "y"}):
        old.append(queue.add("a", **options))
        queue.cancel(old[-1].id)
    new = [queue.add("a", group=group) for group in "xy"]
    assert all(queue.retry(job.id) for job in old)
    assert settle(sql) == ["waiting-children"] * 3 + ["waiting"] * 2
    complete(sql, new[1])
    assert settle(sql)[:3] == ["waiting-children", "waiting-children", "waiting"]
    complete(sql, new[0])
    assert settle(sql)[:2] == ["waiting-children", "waiting"]
    for job, state in ((old[1], "waiting-children"), (old[2], "waiting")):
        complete(sql, job)
        assert settle(sql)[0] == state


def test_an_ordered_job_does_not_wait_for_the_key_of_a_later_one(queue, sql):
    first = queue.add("a", group="g", ordered=True)
    queue.cancel(first.id)
    unordered = queue.add("a", group="g")
    queue.cancel(unordered.id)
    later = queue.add("a", group="g", ordered=True)
    assert queue.retry(first.id) and settle(sql) == ["waiting", "cancelled", "waiting"]
    assert queue.retry(unordered.id) and settle(sql)[1] == "waiting-children"
    for job, state in ((first, "waiting-children"), (later, "waiting")):
        complete(sql, job)
        assert settle(sql)[1] == state


def test_a_debounce_that_moves_an_ordered_head_lets_both_groups_go_on(sync_app, queue):
    head = queue.add("a", group="x", ordered=True, delay="1h")
    behind = sync_app.queue().add("b", group="x", ordered=True)
    sync_app.worker(lambda job: job.group)
    queue.add("a", group="y", dedup_scope="queue", dedup_replace=True)
    assert [queue.wait_until_finished(job.id, 20) for job in (head, behind)] == ["y", "x"]
