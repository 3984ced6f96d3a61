"""A renamed task runs the jobs of its earlier names, and a pause of its name holds them."""

import threading

import pytest

from conveyor_pg import Snooze, WaitTimeout, get_current_job
from conveyor_pg.testing import run_due_jobs
from tests.support import wait_for, wait_for_state

PAUSE = "insert into conveyor.paused_job_names (queue_name, job_name) values (%s, %s)"


def renamed(queue, function=lambda: get_current_job().name, **options):
    return queue.task(function, name="new", **{"aliases": ["old"]} | options)


def drain(app, task):
    return [job.result for job in run_due_jobs(app.worker([task], start=False))]


@pytest.mark.parametrize("group", [None, "acme"])
def test_a_pause_of_either_name_holds_an_aliased_job_and_reports_say_so(sync_app, sql, group):
    queue = sync_app.queue()
    task = renamed(queue, max_attempts=2)
    first, _ = [queue.add("old", group=group) for _ in range(2)]
    task.add()
    sql(PAUSE, "__all__", "new")  # No worker has yet told the database of the alias.
    assert drain(sync_app, task) == []
    assert queue.is_paused("old") and not sync_app.queue("other").is_paused("old")
    assert 'held by the pause of "new" in every queue' in str(queue.explain(first.id))
    assert [(row.name, row.runnable, row.held) for row in queue.get_backlog()] == [
        ("new", 0, 1),
        ("old", 0, 2),
    ]
    assert sql("select held from conveyor.pause_status") == [(3,)]

    sql("delete from conveyor.paused_job_names")
    queue.pause("old")
    assert drain(sync_app, task) == ["new"]
    queue.resume("old")
    queue.pause("new", group=group)
    assert drain(sync_app, task) == []
    assert sql(f"select held from conveyor.{'group_' if group else ''}pause_status") == [(2,)]
    assert [(row.runnable, row.held) for row in queue.get_backlog()] == [(0, 2)]
    assert queue.canary(1, "new", group=group) == [first.id]
    assert drain(sync_app, task) == ["old"] and queue.get_job(first.id).max_attempts == 2
    queue.resume("new", group=group)
    assert drain(sync_app, task) == ["old"]


def test_waiting_until_idle_waits_for_an_aliased_job(sync_app):
    queue, gate = sync_app.queue(), threading.Event()
    sync_app.worker([renamed(queue, lambda: gate.wait(60))])
    sync_app.cleanup.callback(gate.set)
    wait_for_state(queue, queue.add("old"), "active")
    queue.pause("new")
    with pytest.raises(WaitTimeout, match="'old'"):
        queue.wait_until_idle("new", timeout=0)
    gate.set()
    queue.wait_until_idle("new", timeout=20)


@pytest.mark.slow
def test_the_pause_is_a_barrier_for_aliased_jobs(sync_app, sql):
    queue = sync_app.queue()
    sql(
        "insert into conveyor.jobs (queue_name, name) select 'q', 'old' from generate_series(1, 20)"
    )

    def again():
        raise Snooze(0)

    sync_app.worker([renamed(queue, again)], concurrency=4)

    def claims():
        return sql.value("select sum(claim) from conveyor.jobs")

    for _ in range(30):
        before = claims()
        wait_for(lambda: claims() > before, interval=0)  # noqa: B023
        sql(PAUSE, "q", "new")
        at_the_pause = claims()
        queue.wait_until_idle("new", timeout=20)
        assert claims() == at_the_pause
        sql("delete from conveyor.paused_job_names")


def test_an_alias_is_forgotten_only_when_no_worker_declares_it(sync_app, sql):
    queue = sync_app.queue()
    queue.pause("new")
    with sync_app.worker([renamed(queue)], start=False):
        drain(sync_app, renamed(queue, aliases=[]))
        assert queue.is_paused("old")
    drain(sync_app, queue.task(lambda: None, name="unrelated"))
    assert queue.is_paused("old")
    drain(sync_app, renamed(queue, aliases=["older"]))
    assert sql("select * from conveyor.job_aliases") == [("q", "older", "new")]
