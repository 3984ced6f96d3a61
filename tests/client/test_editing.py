"""Editing a job, running a completed one again, and the record of attempts."""

from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from conveyor_pg import InvalidType, InvalidValue, NewJob, Snooze, Steps, chain
from conveyor_pg._ops import statement
from tests.support import PROMPTLY, Recorder, wait_for, wait_for_state, wait_until_asleep


def test_an_edit_changes_what_is_given_and_none_restores_a_default(app, queue, sql):
    job = queue.add("a", {"n": 1}, priority=3, timeout=5, meta={"tenant": "x"}, expires="1h")
    assert queue.update_job(job.id, data={"n": 2**70}, delay="10m", max_attempts=2, backoff=0.25)
    now = queue.get_job(job.id)
    assert (now.data, now.state, now.max_attempts) == ({"n": 2**70}, "delayed", 2)
    assert (now.priority, now.meta, now.expires_at) == (3, job.meta, job.expires_at)
    options = "select timeout, backoff, has_default_attempts from conveyor.jobs"
    assert sql(options) == [(timedelta(seconds=5), timedelta(seconds=0.25), False)]

    cleared = ("data", "priority", "delay", "max_attempts", "timeout", "backoff", "meta", "expires")
    assert queue.update_job(job.id, **dict.fromkeys(cleared))
    now = queue.get_job(job.id)
    assert (now.data, now.state, now.priority, now.max_attempts) == (None, "waiting", 0, 10)
    assert (now.meta, now.expires_at) == ({}, None) and sql(options) == [(None, None, True)]
    assert not sql("select from conveyor.expiries")
    assert not app.queue("other").update_job(job.id, priority=1)


def test_an_edit_that_could_not_hold_is_refused_with_the_reason(sync_app, sql):
    queue = sync_app.queue()

    @queue.task
    def resize(image: int, sizes: set[int] = frozenset()) -> int: ...

    plain, expiring = resize.add(1), queue.add("a", expires="1h")
    link = sync_app.store.add_flow(chain(resize.new(1), resize))
    tried, old = queue.add("a"), queue.add("a")
    sql("update conveyor.jobs set attempt = 3, claim = 3 where id = %s", tried.id)
    sql("update conveyor.jobs set superseded_by = 1, state = 'failed' where id = %s", old.id)
    for job, changes, reason in [
        (plain, {}, "nothing to change"),
        (plain, {"group": "g"}, "group cannot be changed"),
        (plain, {"dealy": 1}, "no 'dealy' to change"),
        (plain, {"data": float("nan")}, "NaN"),
        (plain, {"delay": 1, "run_at": datetime.now(UTC)}, "not both"),
        (expiring, {"data": resize.new(2)}, 'the new data is for "resize"'),
        (expiring, {"delay": "2h"}, "could never start"),
        (link, {"data": {"image": 5}}, "link of a chain"),
        (tried, {"max_attempts": 3}, "has used 3 attempts"),
        (old, {"data": 1}, "superseded"),
    ]:
        with pytest.raises((InvalidValue, InvalidType), match=reason):
            queue.update_job(job.id, **changes)
    assert queue.update_job(plain.id, data=resize.new(2, {7}))
    assert queue.get_job(plain.id).data == {"image": 2, "sizes": [7]}
    assert queue.update_job(link.id, data={"sizes": [1]})


def test_edits_reach_sleeping_workers_groups_and_parents(sync_app, sql):
    queue, handler = sync_app.queue(), Recorder()
    head, behind = (queue.add("a", group="g", ordered=True) for _ in range(2))
    plain, grouped = queue.add("a", delay="1h"), queue.add("a", group="h", delay="1h")
    parent = sync_app.store.add_flow(NewJob("a", queue_name="q", children=[NewJob("a")]))
    assert queue.update_job(head.id, delay="1h") and queue.update_job(parent.id, delay="1h")
    sync_app.worker(handler)
    wait_for_state(queue, parent, "delayed")
    wait_until_asleep(sql)
    assert handler.ids == [parent.children[0].id]
    for edited, last in ((plain, plain), (grouped, grouped), (head, behind), (parent, parent)):
        assert queue.update_job(edited.id, delay=0, priority=-1)
        wait_for_state(queue, last, "completed", PROMPTLY)


def test_a_parent_whose_expiry_is_put_off_goes_on(sync_app, sql):
    queue = sync_app.queue()
    parent = sync_app.store.add_flow(NewJob("a", queue_name="q", children=[NewJob("a")]))
    sql("update conveyor.jobs set expires_at = now() where id = %s", parent.id)
    sql("update conveyor.jobs set state = 'completed' where parent_id = %s", parent.id)
    sql("select conveyor.advance_flows()")
    assert queue.update_job(parent.id, expires="1h")
    sync_app.worker(Recorder())
    wait_for_state(queue, parent, "completed")


def test_an_edit_comes_wholly_before_a_claim_or_is_refused(sync_app, url, sql):
    queue, handler = sync_app.queue(), Recorder(is_open=False)
    job = queue.add("a", "old")
    with psycopg.connect(url) as editor:
        editor.execute("""select conveyor.update_job('q', %s, '{"data": "new"}')""", [job.id])
        sync_app.worker(handler)
        wait_until_asleep(sql)
    assert wait_for(lambda: handler.jobs, PROMPTLY)[0].data == "new"
    assert not queue.update_job(job.id, data="late") and queue.get_job(job.id).data == "new"


def test_a_retry_keeps_a_time_that_is_still_to_come(sync_app, sql):
    queue = sync_app.queue()
    reminder, failed, backing_off = (queue.add("a", delay="3d") for _ in range(3))
    sql("update conveyor.jobs set attempt = 1, claim = 1 where id > %s", reminder.id)
    sql("update conveyor.jobs set state = 'failed', run_at = now() where id = %s", failed.id)
    assert queue.cancel(reminder.id) and queue.cancel(backing_off.id)
    assert queue.update_job(failed.id, delay="1h")
    with pytest.raises(InvalidValue, match="Retry it first"):
        queue.update_job(backing_off.id, delay="1h")
    assert all(queue.retry(job.id) for job in (reminder, failed, backing_off))
    assert [job.state for job in queue.get_jobs()] == ["waiting", "delayed", "delayed"]
    assert queue.get_job(reminder.id).run_at == reminder.run_at


def test_a_completed_job_runs_again_from_its_first_step(sync_app):
    queue, calls = sync_app.queue(), []

    def handle(job):
        steps = Steps(job)
        job.update_progress(1)
        steps.run("work", lambda: calls.append(job.data))
        return steps.wait_for("go")

    job = queue.add("a", "first", dedup_key="k", group="g", ordered=True)
    sync_app.worker(handle)
    wait_for_state(queue, job, "delayed")
    with pytest.raises(InvalidValue, match="suspended in a step"):
        queue.update_job(job.id, delay=0)
    assert queue.update_job(job.id, data="second") and queue.signal(job.id, "go", 1)
    assert queue.wait_until_finished(job.id, 20) == 1 and not queue.change_priority(job.id, 1)

    with queue.paused():
        assert queue.retry(job.id)
        wait_for_state(
            queue, job, "waiting"
        )  # The worker may be the one that frees it from its key.
        now = queue.get_job(job.id)
        assert (now.attempt, now.result, now.progress) == (0, None, None)
        assert not queue.get_steps(job.id) and queue.signal(job.id, "go", 2)
        assert queue.add("a", dedup_key="k", group="g").is_duplicate
    assert queue.wait_until_finished(job.id, 20) == 2 and calls == ["first", "second"]


def test_a_completed_child_holds_back_a_waiting_parent_and_is_left_to_a_running_one(sync_app):
    queue, parents, handler = sync_app.queue(), sync_app.queue("p"), Recorder(is_open=False)
    parent = sync_app.store.add_flow(
        NewJob("a", queue_name="p", children=[NewJob("a", queue_name="q")])
    )
    [child] = parent.children
    sync_app.worker(Recorder())
    wait_for_state(parents, parent, "waiting")
    with queue.paused():
        assert queue.retry(child.id) and parents.get_job(parent.id).state == "waiting-children"
    sync_app.worker(handler, "p")
    wait_for(lambda: handler.jobs)
    assert not queue.retry(child.id)
    handler.gate.set()
    wait_for_state(parents, parent, "completed")
    assert queue.retry(child.id) and queue.wait_until_finished(child.id, 20) is None
    assert parents.retry(parent.id) and parents.wait_until_finished(parent.id, 20) is None
    assert [len(job.children) for job in handler.jobs] == [1, 1]


@pytest.mark.parametrize(("lines", "kept"), [(2, [2, 3, 2]), (600, [0, 400, 600])])
def test_each_attempt_has_its_times_its_worker_and_its_log_lines(sync_app, lines, kept):
    queue, snoozes = sync_app.queue(), [Snooze(0.001)]

    def handle(job):
        if job.attempt == 2 and snoozes:
            job.log("2 snoozing")
            raise snoozes.pop()
        for line in range(lines):
            job.log(f"{job.attempt} {line}")
        if job.attempt < 3:
            raise KeyError(job.attempt)

    job = queue.add("a", backoff=0)
    assert not job.attempts
    worker = sync_app.worker(handle)
    job = wait_for_state(queue, job, "completed")
    assert [(a.number, a.worker_id, a.error) for a in job.attempts] == [
        (number, worker.id, error) for number, error in enumerate([*job.errors, None], 1)
    ]
    times = [at for each in job.attempts for at in (each.started_at, each.finished_at)]
    assert times == sorted(times)
    assert [len(each.logs) for each in job.attempts] == kept and len(job.logs) == sum(kept)
    assert all(line[0] == str(each.number) for each in job.attempts for line in each.logs)


def test_a_stall_is_recorded_with_the_worker_that_died(sync_app, sql):
    queue = sync_app.queue()
    job = queue.add("a")
    sql("""update conveyor.jobs set state = 'active', attempt = 1, claim = 1, worker_id = 'gone',
           started_at = now() - interval '1 minute', logs = '["last words"]'""")

    def rescue():
        yield statement("workers/rescue_jobs", queue="q", observed=60, batch=10)

    sync_app.store._database.run(rescue())
    [stall] = queue.get_job(job.id).attempts
    assert (stall.error.type, stall.worker_id, stall.logs) == ("Stalled", "gone", ["last words"])
    assert stall.finished_at - stall.started_at >= timedelta(minutes=1)
