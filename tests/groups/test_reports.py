"""What the counts, `status`, the metrics and `explain` say about groups. No worker runs here."""

import json
from datetime import timedelta

import pytest
from msgspec.structs import astuple
from prometheus_client import CollectorRegistry

from conveyor_pg import InvalidValue, NewJob
from conveyor_pg.contrib.prometheus import QueueCollector
from tests.support import changed

PAUSE = "insert into conveyor.paused_groups (queue_name, job_name, group_name, hold) values (%s, %s, %s, %s)"
LEASE = """insert into conveyor.worker_leases
             (id, queue_name, host, pid, concurrency, paused_locally, lease, revision)
           values (%s, 'q', 'host', 1, 4, false, '1 hour', %s)"""


@pytest.fixture
def operator(new_role, sync_app, url):
    sync_app.store.grant(role := new_role(), "operator")
    return sync_app.queue(store=sync_app.new_store(changed(url, user=role, password="secret")))


def add(sync_app, group, names, **options):
    return sync_app.queue().add_bulk([NewJob(name, group=group, **options) for name in names])


def start(sql, job, worker="w"):
    sql("update conveyor.jobs set state = 'active', worker_id = %s where id = %s", worker, job.id)


def fail_for_good(sql, job):
    sql("update conveyor.jobs set state = 'failed', finished_at = now() where id = %s", job.id)


def backlog(queue):
    return {b.name: (b.runnable, b.held, b.delayed, b.running) for b in queue.get_backlog()}


def test_what_a_groups_pause_holds_is_held_once_and_has_no_age(operator, sync_app, sql):
    sql(LEASE, "w", 2)
    running, abandoned, *_ = add(sync_app, "acme", "aaab")
    start(sql, running), start(sql, abandoned, "dead")
    add(sync_app, "acme", "a", delay="1h")
    add(sync_app, "half", "ab")
    sync_app.queue().every("1h", "b", group="acme")
    sql("update conveyor.schedules set next_run_at = now() - interval '1 day'")
    sql("update conveyor.jobs set created_at = '2020-01-01', run_at = '2020-01-01' where id <= 4")
    for pause in (
        ("q", "__all__", "acme", "default"),
        ("q", "a", "acme", "other"),
        ("__all__", "__all__", "acme", "default"),
        ("q", "b", "half", "default"),
        ("elsewhere", "__all__", "half", "default"),
    ):
        sql(PAUSE, *pause)

    assert backlog(operator) == {"a": (1, 2, 1, 1), "b": (0, 3, 0, 0)}
    a, b = operator.get_backlog()
    assert a.oldest_runnable_age < timedelta(hours=1) and b.oldest_runnable_age is None
    status = operator.store.get_status("q")
    assert status.pauses == []
    assert {
        (p.queue_name, p.job_name, p.group): (p.held, p.running) for p in status.group_pauses
    } == {
        ("q", None, "acme"): (2, 2),
        ("q", "a", "acme"): (1, 2),
        (None, None, "acme"): (2, 2),
        ("q", "b", "half"): (1, 0),
    }
    assert [(g.paused, g.waiting, g.held) for g in operator.get_groups()] == [
        (True, 0, 3),
        (True, 1, 1),
    ]
    operator.pause("a")
    assert backlog(operator)["a"] == (0, 3, 1, 1)


def test_ordered_jobs_are_counted_as_their_head_is(operator, sync_app, sql):
    sql(LEASE, "w", 2)
    head, *_ = add(sync_app, "order", "haa", ordered=True)
    add(sync_app, "order", "a")
    assert backlog(operator)["a"] == (3, 0, 0, 0)
    operator.pause("h")
    assert backlog(operator)["a"] == (1, 2, 0, 0)
    start(sql, head)
    assert backlog(operator)["a"] == (3, 0, 0, 0)
    operator.resume("h")
    sql("update conveyor.jobs set state = 'delayed', run_at = '2200-01-01' where id = %s", head.id)
    assert backlog(operator)["a"] == (1, 0, 2, 0)
    [group] = operator.get_groups()
    assert (group.waiting, group.held, group.delayed) == (1, 0, 3)


def test_groups_are_listed_busiest_first(queue, sync_app, sql):
    sql(LEASE, "w", 2)
    start(sql, add(sync_app, "busy", "aaaab")[0])
    failed, *_ = add(sync_app, "stuck", "aaa", ordered=True)
    fail_for_good(sql, failed)
    add(sync_app, "quiet", "a", delay="1h")
    [done] = add(sync_app, "done", "a")
    sql("update conveyor.jobs set state = 'completed' where id = %s", done.id)
    queue.add("a")
    queue.pause("b")
    queue.set_group_limit(concurrency=3, rate="10/s")
    queue.set_group_limit("busy", concurrency=20)

    assert [astuple(group)[1:-1] for group in queue.get_groups()] == [
        ("busy", 3, 1, 0, 1, 0, False, 20, "10/s", None),
        ("stuck", 0, 2, 0, 0, 1, True, 3, "10/s", failed.id),
        ("quiet", 0, 0, 1, 0, 0, False, 3, "10/s", None),
    ]
    assert [(g.group, g.total_groups) for g in queue.get_groups(1)] == [("busy", 3)]
    assert sync_app.queue("other").get_groups() == []
    with pytest.raises(InvalidValue, match="limit must be from 1"):
        queue.get_groups(0)


def test_listing_groups_reads_no_completed_job(console, sql):
    sql("""insert into conveyor.jobs (queue_name, name, group_name, state)
           select 'q', 'a', 'g' || n, case n when 1 then 'waiting' else 'completed' end
           from generate_series(1, 1000) n;
           analyze conveyor.jobs""")
    assert console("select group_name from conveyor.get_groups('q')") == [("g1",)]
    read = (
        "select seq_tup_read + idx_tup_fetch from pg_stat_xact_user_tables where relname = 'jobs'"
    )
    assert console.value(read) < 10


@pytest.mark.slow
def test_many_groups_make_no_long_report_and_no_series(operator, sync_app, sql, cli):
    sync_app.queue().add_bulk([NewJob("a", group=f"g{n}") for n in range(300)])
    sql(PAUSE, "q", "__all__", "un\x1bpaid", "default")
    [failed] = add(sync_app, "stuck", "a", ordered=True)
    fail_for_good(sql, failed)
    sql("""insert into conveyor.paused_groups (queue_name, group_name, hold)
           select 'q', 'g' || n, hold
           from generate_series(1, 100) n, unnest('{handler,breaker}'::text[]) hold;
           insert into conveyor.group_limits select 'q', 'g' || n, 1 from generate_series(1, 50) n;
           select conveyor.start_ramp('q', '__all__', '1 hour', 'g' || n) from generate_series(1, 130) n""")

    shown = cli("status").stdout
    assert len(shown.splitlines()) < 85 and "\x1b" not in shown
    order = [
        "un\\x1bpaid",
        f"job {failed.id}",
        "and 190 more",
        "and 291 more",
        "and 40 more",
        "and 120 more",
    ]
    assert sorted(order, key=shown.index) == order
    assert "and 299 more" in cli("groups", "q", "--limit", "2").stdout
    assert len(json.loads(cli("groups", "q", "--json").stdout)) == 50

    (registry := CollectorRegistry()).register(QueueCollector(operator.store, timeout=60))
    samples = [sample for gauge in registry.collect() for sample in gauge.samples]
    assert len({(s.name, *s.labels.values()) for s in samples}) == len(samples) < 20
    assert registry.get_sample_value("conveyor_paused_groups", {"queue": "q"}) == 102
    assert registry.get_sample_value("conveyor_groups_held_by_failure", {"queue": "q"}) == 1


def test_explain_says_that_release_0_1_takes_no_job_with_steps(operator, sync_app, sql):
    job = sync_app.queue().add("a")
    sql("update conveyor.jobs set has_steps = true, min_revision = 2")
    sql(LEASE, "old", 1)
    answer = operator.explain(job.id)
    assert answer.obstacles == ["no-worker"] and "has had steps" in answer.text


def test_explain_names_what_the_group_waits_for(operator, sync_app, sql):
    def says(job, obstacles, *phrases):
        answer = operator.explain(job.id)
        assert answer.obstacles == obstacles.split(), answer.text
        assert all(phrase in answer.text for phrase in phrases), answer.text

    first, _, job = add(sync_app, "acme", "aba")
    sql(LEASE, "old", 1)
    says(job, "no-worker", "release 0.1", "Upgrade old.")
    sql(LEASE, "w", 2)
    says(job, "waiting-its-turn", "2 ahead of it in its group, and 0 of 4 slots busy")
    plain = sync_app.queue().add("a")
    operator.pause("b")
    says(job, "waiting-its-turn", "1 ahead of it in its group, 1 other group taking turns")
    (
        add(sync_app, "rival", "aa"),
        add(sync_app, "held", "b"),
        add(sync_app, "later", "a", priority=1),
    )
    says(job, "waiting-its-turn", "2 other groups taking turns")
    says(plain, "waiting-its-turn", "0 ahead of it with no group, 2 other groups taking turns")

    operator.set_group_limit(concurrency=1, rate="5/s")
    says(
        job,
        "limit waiting-its-turn",
        '"acme", has a limit: 1 at once, and a rate of 5/s. It has room',
    )
    start(sql, first)
    says(job, "limit waiting-its-turn", "It is full, with 1 running.")
    operator.clear_group_limit()
    sql(PAUSE, "q", "a", "acme", "billing")
    says(job, "paused", 'Its group, "acme", is paused for "a" ', 'hold "billing".')

    assert [(p.group, p.hold) for p in operator.explain(job.id).pauses] == [("acme", "billing")]
    assert operator.canary(1, "a", group="acme") == [job.id]
    says(job, "waiting-its-turn")
    operator.resume("a", group="acme", hold="billing", ramp="1h")
    says(job, "ramp waiting-its-turn", '"acme", is ramping up "a" after a pause')

    head, second, third = add(sync_app, "order", "aaa", ordered=True)
    says(head, "waiting-its-turn")
    says(third, "ordered", f'job {head.id} "a" of its group, which is waiting to start')
    sql("update conveyor.jobs set state = 'delayed', run_at = '2200-01-01' where id = %s", head.id)
    says(third, "ordered", "which is not due for another")
    fail_for_good(sql, head)
    says(second, "paused", "held by a failure", f"Retry job {head.id} to keep the order")
    says(third, "paused ordered", f'job {second.id} "a" of its group, which is held by a pause')
