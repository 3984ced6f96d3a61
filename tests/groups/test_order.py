"""An ordered job starts when every earlier ordered job of its group has finished."""

import random
import time
from collections import defaultdict

import pytest

from conveyor_pg import NewJob, Snooze, Unrecoverable
from tests.support import PROMPTLY, Recorder, stays, wait_for, wait_for_state, wait_until_asleep

INSERT = """insert into conveyor.jobs (queue_name, name, group_name, ordered)
            values ('q', 'job', 'a', true) returning id"""


@pytest.fixture
def queue(sync_app):
    return sync_app.queue(group="a", ordered=True)


def fails(job):
    if job.data == "bad":
        raise Unrecoverable("a secret")


def test_order_holds_through_names_priorities_retries_and_snoozes_on_many_workers(sync_app):
    queue, rng = sync_app.queue(ordered=True, backoff=0.001, max_attempts=99), random.Random(0)
    added = queue.add_bulk(
        NewJob(rng.choice("xy"), group=rng.choice("abcde"), priority=rng.randrange(3))
        for _ in range(200)
    )
    started, running, overlaps = defaultdict(list), set(), []

    def handle(job):
        overlaps.extend({job.group} & running)
        running.add(job.group)
        started[job.group].append(job.id)
        time.sleep(0.001)
        running.remove(job.group)
        if (luck := rng.random()) < 0.2:
            raise Snooze(0.001) if luck < 0.1 else RuntimeError

    for names in ("x", "y", "xy"):
        sync_app.worker(dict.fromkeys(names, handle), store=sync_app.new_store(), concurrency=3)
    wait_for(lambda: queue.get_job_counts()["completed"] == len(added), 50)
    assert overlaps == []
    assert all(ids == sorted(ids) for ids in started.values())


def test_a_head_that_cannot_start_holds_back_only_the_ordered_jobs_of_its_group(sync_app, queue):
    head, second = queue.add("job", delay="1h"), queue.add("job", priority=-1)
    free = [queue.add("job", ordered=False), queue.add("job", group="b")]
    sync_app.worker(recorder := Recorder(), concurrency=9)
    wait_for(lambda: sorted(recorder.ids) == [job.id for job in free])
    stays(lambda: len(recorder.jobs) == 2)
    queue.cancel(head.id)
    wait_for_state(queue, second, "completed", PROMPTLY)


@pytest.mark.parametrize("way", ["retry", "remove", "resume", "sql"])
def test_a_head_that_fails_for_good_holds_its_group_until_someone_acts(sync_app, sql, queue, way):
    head, following = queue.add("job", "bad"), queue.add("job")
    sync_app.worker(fails, start=False, retention=0).drain()
    sync_app.worker(fails, concurrency=9)
    wait_until_asleep(sql)
    assert [queue.get_job(job.id).state for job in (head, following)] == ["failed", "waiting"]
    [pause] = queue.get_pauses()
    assert (pause.group, pause.hold) == ("a", f"job {head.id}")
    assert pause.reason == f"its ordered job {head.id} (job) failed: Unrecoverable"
    if way == "retry":
        sql("update conveyor.jobs set data = 'null'")
    {
        "retry": lambda: queue.retry(head.id),
        "remove": lambda: queue.remove(head.id),
        "resume": lambda: queue.resume(group="a"),
        "sql": lambda: sql("delete from conveyor.paused_groups"),
    }[way]()
    done = wait_for_state(queue, following, "completed", PROMPTLY)
    assert queue.get_pauses() == []
    if way == "retry":
        assert queue.get_job(head.id).finished_at <= done.started_at


def test_retention_keeps_a_job_that_holds_its_group(sync_app, sql, queue):
    holder = queue.add("job", "bad")
    queue.add("job", "bad", group="b", skip_failed=True)
    sync_app.worker(fails, start=False).drain()
    sql("select conveyor.prune_jobs('q', 'failed', '0', null, '1 s', null, null)")
    assert [job.id for job in queue.get_jobs()] == [holder.id]


def test_skip_failed_lets_the_group_go_on(sync_app, queue):
    queue.add("job", "bad", skip_failed=True)
    following = queue.add("job")
    sync_app.worker(fails, concurrency=9)
    wait_for_state(queue, following, "completed", PROMPTLY)
    assert queue.get_pauses() == []


def test_an_earlier_job_that_commits_late_waits_for_the_one_that_runs(sync_app, console, queue):
    late = console.value(INSERT)
    running, last = queue.add("job"), queue.add("job")
    sync_app.worker(recorder := Recorder(is_open=False), concurrency=9)
    wait_for(lambda: recorder.jobs)
    console.commit()
    stays(lambda: recorder.ids == [running.id])
    recorder.gate.set()
    wait_for(lambda: recorder.ids == [running.id, late, last.id], PROMPTLY)


def test_a_parent_that_fails_for_its_child_holds_its_group_until_it_revives(sync_app, sql, queue):
    child = NewJob("job", "bad", group="b")
    root = NewJob("job", queue_name="q", group="a", ordered=True, children=[child])
    [child] = sync_app.store.add_flow(root).children
    following = queue.add("job")
    sync_app.worker(fails, concurrency=9)
    wait_for(queue.get_pauses)
    assert queue.get_job(following.id).state == "waiting"
    sql("delete from conveyor.jobs where id = %s", child.id)
    wait_for_state(queue, following, "completed", PROMPTLY)


def test_no_canary_runs_ahead_of_a_failed_head(sync_app, queue):
    head, _ = queue.add("job", "bad"), queue.add("job")
    sync_app.worker(fails, start=False).drain()
    with pytest.raises(ValueError, match=f"ahead of the failed ordered job {head.id}"):
        queue.canary(1, group="a")
