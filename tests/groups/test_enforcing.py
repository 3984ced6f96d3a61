"""Limits, ramps and canaries bind grouped jobs exactly, and groups hold up nobody else."""

import time
from collections import Counter, defaultdict

import pytest

from conveyor_pg import NewJob
from tests.support import PROMPTLY, Recorder, stays, wait_for, wait_for_state, wait_until_asleep


@pytest.fixture
def queue(sync_app):
    return sync_app.queue()


def fill(queue, groups, count, name="job", **options):
    return queue.add_bulk([NewJob(name, group=g, **options) for g in groups for _ in range(count)])


def running(recorder):
    return Counter(job.group for job in recorder.jobs)


def test_concurrency_is_exact_for_each_group_across_workers(sync_app, sql, queue):
    fill(queue, ["a", "big", None], 40)
    fill(queue, ["a", "big"], 5, "other", ordered=True, priority=-1)
    queue.set_group_limit(concurrency=2)
    queue.set_group_limit("big", concurrency=5)
    recorder = Recorder(is_open=False)
    for _ in range(3):
        sync_app.worker(recorder, store=sync_app.new_store(), concurrency=8)
    wait_for(lambda: running(recorder) == {"a": 2, "big": 5, None: 17})
    recorder.gate.set()
    wait_for(lambda: queue.get_job_counts()["completed"] == 130)
    peaks = dict(
        sql("""select group_name, max((select count(*) from conveyor.jobs other
                 where other.group_name is not distinct from j.group_name
                   and other.started_at <= j.started_at and other.finished_at > j.started_at))
               from conveyor.jobs j group by 1""")
    )
    assert (peaks["a"], peaks["big"]) == (2, 5)


def test_a_full_group_has_no_ticket_and_a_changed_limit_wakes_the_worker(sync_app, sql, queue):
    fill(queue, "a", 9)
    queue.set_group_limit(concurrency=1)
    sync_app.worker(recorder := Recorder(is_open=False), concurrency=20)
    wait_until_asleep(sql)
    wait_for(lambda: len(recorder.jobs) == 1 and sql("table conveyor.tickets") == [])
    for change, expected in (
        (lambda: queue.set_group_limit(concurrency=2), 2),
        (lambda: queue.set_group_limit("a", concurrency=4), 4),
        (lambda: sql("truncate conveyor.group_limits"), 9),
    ):
        change()
        wait_for(lambda: len(recorder.jobs) == expected, PROMPTLY)  # noqa: B023


def test_no_window_sees_more_starts_than_a_groups_rate(sync_app, sql, queue):
    fill(queue, "abc", 25)
    queue.set_group_limit(rate="20/s")
    starts = defaultdict(list)
    for _ in range(2):
        sync_app.worker(
            lambda job: starts[job.group].append(job.started_at),
            store=sync_app.new_store(),
            concurrency=9,
        )
    wait_for(lambda: queue.get_job_counts()["completed"] == 75)
    for times in map(sorted, starts.values()):
        assert all((b - a).total_seconds() >= 1 for a, b in zip(times, times[20:], strict=False))
    sql("update conveyor.buckets set counted_at = now() - interval '1 min'")
    sql("select conveyor.sweep_groups('q', '', '')")
    assert sql("table conveyor.buckets") == []


def test_a_group_that_waits_for_its_rate_gathers_no_checks_and_heeds_a_new_one(
    sync_app, sql, queue
):
    queue.set_group_limit(rate="1/h")
    sync_app.worker(recorder := Recorder(), concurrency=9)
    for _ in range(5):
        queue.add("job", group="a")
        wait_for(lambda: not sql("table conveyor.tickets"))
    wait_for(lambda: recorder.jobs)
    assert len(recorder.jobs) == len(sql("table conveyor.group_checks")) == 1
    queue.set_group_limit(rate="1000/s")
    wait_for(lambda: len(recorder.jobs) == 5, PROMPTLY)


@pytest.mark.parametrize("name", ["job", None])
def test_a_limit_on_a_name_or_the_queue_binds_groups_which_still_take_turns(sync_app, queue, name):
    fill(queue, [None, "a", "b", "c"], 3)
    queue.set_limit(name, concurrency=1)
    sync_app.worker(recorder := Recorder(is_open=False), concurrency=9)
    wait_for(lambda: recorder.jobs)
    stays(lambda: len(recorder.jobs) == 1, 0.1)
    recorder.gate.set()
    wait_for(lambda: len(recorder.jobs) == 12)
    assert [job.group for job in recorder.jobs] == [None, "a", "b", "c"] * 3


def test_room_under_a_queues_limit_reaches_a_worker_whose_jobs_have_groups(sync_app, queue):
    [ours] = fill(queue, "a", 1, "ours", delay=0.2)
    fill(queue, "c", 3000, "theirs")
    queue.set_limit(concurrency=1)
    sync_app.worker(
        {"theirs": lambda job: time.sleep(0.01)}, store=sync_app.new_store(), concurrency=9
    )
    sync_app.worker({"ours": Recorder()})
    wait_for_state(queue, ours, "completed", 10)


@pytest.mark.parametrize("name", ["job", None])
def test_a_ramp_slows_only_what_was_resumed(sync_app, sql, queue, name):
    fill(queue, "ab", 20)
    fill(queue, "a", 20, "other")
    queue.pause(name, group="a")
    queue.resume(name, group="a", ramp="1h")
    sync_app.worker(recorder := Recorder(), concurrency=9)
    free = 20 if name else 0
    wait_for(lambda: running(recorder)["b"] == 20 and running(recorder)["a"] >= free + 2)
    [ramp] = sync_app.store.get_ramps()
    slowed = [job for job in recorder.jobs if job.group == "a" and name in (job.name, None)]
    assert (slowed[1].started_at - slowed[0].started_at).total_seconds() > 0.9
    assert ramp.started_at is not None and running(recorder)["a"] < 40


def test_canaries_pass_one_pause_but_neither_order_nor_limits(sync_app, sql, queue):
    fill(queue, "a", 6)
    queue.set_group_limit(concurrency=2)
    queue.pause(group="a")
    sync_app.worker(recorder := Recorder(is_open=False), concurrency=9)
    wait_until_asleep(sql)
    passed = queue.canary(3, group="a")
    wait_for(lambda: len(recorder.jobs) == 2, PROMPTLY)
    stays(lambda: len(recorder.jobs) == 2, 0.1)
    recorder.gate.set()
    wait_for(lambda: sorted(recorder.ids) == sorted(passed), PROMPTLY)

    queue.pause("held")
    head, _ = fill(queue, "b", 2, "held", ordered=True)
    assert queue.canary(2, "held") == [head.id]
    wait_for_state(queue, head, "completed", PROMPTLY)
    stays(lambda: len(recorder.jobs) == 4, 0.1)


def test_blocked_groups_lose_their_tickets_and_a_pause_that_expires_frees_one(sync_app, sql, queue):
    fill(queue, map(str, range(1500)), 1)
    sql("""insert into conveyor.paused_groups (queue_name, group_name)
           select 'q', n::text from generate_series(1, 1499) n""")
    queue.pause(group="0", duration=0.5)
    healthy = queue.add("job", group="healthy")
    sync_app.worker(recorder := Recorder(), concurrency=1)
    wait_for(lambda: len(recorder.jobs) == 2 and not sql("table conveyor.tickets"))
    assert set(running(recorder)) == {"0", healthy.group}


@pytest.fixture
def full_name(sync_app, queue):
    """The name "scarce" is at its limit, on a worker that has no other slot."""
    queue.set_limit("scarce", concurrency=1)
    queue.add("scarce")
    sync_app.worker(recorder := Recorder(is_open=False), concurrency=1)
    wait_for(lambda: recorder.jobs)


def drained(app):
    ran = []
    app.worker(ran.append, start=False, concurrency=1).drain()
    return ran


def test_a_names_limit_binds_a_group_that_got_its_turn_by_another_name(sync_app, queue, full_name):
    first, *_ = [queue.add(name, group="a") for name in ("free", "scarce", "free")]
    queue.cancel(first.id)  # Its ticket stays at the front.
    assert [job.name for job in drained(sync_app)] == ["free"]


def test_a_job_of_a_full_name_does_not_keep_its_group_at_the_front(sync_app, queue, full_name):
    fill(queue, "a", 1, "scarce")
    fill(queue, "ab", 3)
    assert "".join(job.group for job in drained(sync_app)) == "ababab"


def test_a_groups_canaries_wait_for_room_under_a_names_limit(sync_app, queue):
    fill(queue, "a", 4)
    queue.set_limit("job", concurrency=1)
    queue.pause(group="a")
    sync_app.worker(recorder := Recorder(), concurrency=9)
    passed = queue.canary(3, group="a")
    wait_for(lambda: sorted(recorder.ids) == sorted(passed))


def test_a_canary_whose_group_is_locked_for_a_moment_still_starts(sync_app, sql, console, queue):
    """The lock goes after the claim has stepped over the canary, and before it reads the line."""
    fill(queue, "ab", 1)
    queue.pause(group="a")
    [canary] = queue.canary(1, group="a")
    sql("delete from conveyor.group_checks")  # The group has a ticket already.
    sql("""create function stall() returns trigger language plpgsql as
           'begin perform pg_advisory_xact_lock(1); return null; end';
           create trigger stall after update on conveyor.jobs execute function stall()""")
    console("select pg_advisory_xact_lock(conveyor.group_lock_key('q', 'a'))")
    console("select pg_advisory_xact_lock(1)")
    sync_app.worker(recorder := Recorder(), concurrency=9)
    is_stalled = "select from pg_stat_activity where %s = any (pg_blocking_pids(pid))"
    wait_for(lambda: sql(is_stalled, console.info.backend_pid))
    console.commit()
    wait_for(lambda: canary in recorder.ids, PROMPTLY)


def test_a_canary_that_is_debounced_into_a_paused_group_is_held_there(sync_app, queue):
    key = {"dedup_key": "k", "dedup_scope": "queue", "dedup_replace": True}
    job = queue.add("job", group="a", **key)
    fill(queue, "b", 1, "other")
    queue.pause("job")
    queue.pause(group="b")
    assert queue.canary(1, "job") == [job.id]
    assert queue.add("job", group="b", **key).id == job.id
    assert drained(sync_app) == []
    queue.resume(group="b")
    assert job.id in [each.id for each in drained(sync_app)]


def test_room_in_a_group_goes_to_its_best_job_whichever_worker_runs_it(sync_app, queue):
    fill(queue, "a", 3, "x", priority=5)
    queue.set_group_limit(concurrency=1)
    recorder = Recorder(is_open=False)
    sync_app.worker({"x": recorder}, concurrency=9)
    rival = sync_app.worker({"y": recorder}, store=sync_app.new_store())
    wait_for(lambda: recorder.jobs)
    fill(queue, "a", 1, "y")
    recorder.gate.set()
    wait_for(lambda: recorder.names == ["x", "y", "x", "x"])
    rival.close()
    fill(queue, "a", 1, "y")
    wait_for_state(queue, fill(queue, "a", 1, "x", priority=5)[0], "completed")


def test_a_limited_name_is_shared_with_the_ungrouped_jobs_beside_a_busy_tenant(sync_app, queue):
    fill(queue, [None, "a"], 30, "x")
    fill(queue, "b", 400, "y")
    queue.set_limit("x", concurrency=1)
    ran = []

    def limited(job):
        ran.append(job.group)
        time.sleep(0.005)

    sync_app.worker({"x": limited, "y": lambda job: None}, concurrency=2)
    wait_for(lambda: len(ran) >= 20)
    assert ran[:20].count("a") >= 7
