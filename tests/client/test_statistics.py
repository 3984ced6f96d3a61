"""Counts and run times that outlive the jobs, and estimates of backlogs that are too large to count."""

from datetime import timedelta

import pytest

from conveyor_pg import InvalidValue, NewJob, Store, Worker
from conveyor_pg._ops import statement
from conveyor_pg._ops.statistics import count_finished_jobs
from tests.support import Recorder, changed

SECOND = timedelta(seconds=1)


def finish(sql, count, ago, name="'a'", state="completed", run="1", wait="2", queue="q"):
    """Stores jobs that ended `ago` seconds before the start of this hour, or after it if negative."""
    sql(f"""insert into conveyor.jobs
              (queue_name, name, state, created_at, run_at, started_at, finished_at, max_attempts, max_stalls)
            select '{queue}', {name}, '{state}', due, due, started, ended, 1, 1
            from generate_series(1, {count}) n,
                 lateral (select date_bin('1 h', now(), 'epoch') - ({ago}) * interval '1 s') e (ended),
                 lateral (select ended - ({run}) * interval '1 s') s (started),
                 lateral (select started - ({wait}) * interval '1 s') d (due)""")


def count(app, queue="q"):
    calls = 1
    while app.store._database.run(count_finished_jobs(queue)):
        calls += 1
    return calls


def totals(store, *target, last="30d"):
    points = store.get_activity(*target, last=last)
    return sum(p.completed for p in points), sum(p.failed for p in points)


def test_counts_times_and_the_backlog_are_the_same_once_the_jobs_are_gone(app, sql):
    store = app.store
    finish(sql, 100, ago=1800, run="n", wait="7200")
    finish(sql, 3, ago=1800, name="'b'", state="failed", run="0.05", wait="0")
    finish(sql, 5, ago=20 * 86400, queue="other")
    finish(sql, 7, ago=40 * 86400)

    def read():
        return (
            store.get_run_times(last="30d"),
            [totals(store, *target) for target in [(), ("q",), ("q", "b"), (None, "a")]],
            totals(store, "q", last="3h"),
            [p.waiting for p in store.get_activity("q", last="8h", points=8) if p.waiting],
        )

    def without_start(rows, *rest):
        return [(r.name, r.completed, r.run_median, r.wait_p95) for r in rows], *rest

    (a, old, b), *rest = before = read()
    assert rest == [[(105, 3), (100, 3), (0, 3), (105, 0)], (100, 3), [100, 100]]
    assert (a.completed, b.failed, old.queue_name, a.is_sampled) == (100, 3, "other", False)
    times = [t / SECOND for t in (a.run_median, a.run_p95, a.wait_median, b.run_p95)]
    assert times == pytest.approx([50, 95, 7200, 0.05], rel=0.05)
    assert [(r.name, r.total_names) for r in store.get_run_times("q", limit=1)] == [("a", 2)]
    assert (count(app), count(app, "other"), count(app)) == (1, 1, 1)
    assert without_start(*read()) == without_start(*before)
    sql("delete from conveyor.jobs")
    assert without_start(*read()) == without_start(*before)
    with pytest.raises(InvalidValue, match="kept for 30 days"):
        store.get_run_times(last="31d")


def test_a_drain_that_keeps_nothing_counts_what_it_deletes(new_role, url, sync_app, sql, cli):
    role = new_role()
    sql("select conveyor.grant_access(%s, 'worker')", role)
    sync_app.queue().add_bulk([NewJob("a")] * 500)
    with Store(changed(url, user=role, password="secret")) as store:
        Worker("q", Recorder(), store=store, retention=0, concurrency=50).run(until_empty=True)
    assert sql("select id from conveyor.jobs") == []
    assert [totals(sync_app.store, last=last) for last in ("15m", "1h", "30d")] == [(500, 0)] * 3
    [report] = sync_app.store.get_run_times()
    assert report.completed == 500 and report.run_median <= report.run_p95
    shown = cli("run-times", "q", "--last", "1h").stdout
    assert " 500 " in shown and "Counts are exact" in shown


def test_an_ending_counts_once_if_its_job_goes_before_or_while_it_is_counted(
    sync_app, sql, console
):
    queue, store = sync_app.queue(), sync_app.store
    for name in "abcd":
        finish(sql, 150, ago=60, name=f"'{name}'", state="failed" if name == "a" else "completed")
    assert queue.retry_jobs() == queue.clean("completed", "b") == 150
    assert totals(store) == totals(store, "q") == (450, 150)

    # Neither the chore nor retention waits for the other, whichever is first.
    prune = "select conveyor.prune_jobs('q', 'completed', '0', null, '1 min', null, null)"
    console(
        "select conveyor.remove_jobs(array_agg(id), '{completed}', false) from conveyor.jobs where name = 'c'"
    )
    with sql.transaction():
        sql("select conveyor.count_finished_jobs('q', '15 s')")
        console(prune)
    console.commit()
    assert queue.count_jobs("completed") == 0 and totals(store) == totals(store, "q") == (450, 150)
    sql("select conveyor.count_finished_jobs('q', '-1 min')")
    assert totals(store) == (450, 150)


def test_workers_count_in_turn_and_forget_what_is_old(sync_app, sql, console):
    finish(sql, 4, ago=60)
    sql("""insert into conveyor.job_statistics
           values ('gone', 'a', '1 min', now() - interval '3 days', 1, 0, 0, 1, 0)""")
    step = statement("statistics/count_finished_jobs", queue="q", margin=15)
    console.execute(step.sql, step.params)
    count(sync_app)  # It neither waits for the other nor counts the same jobs.
    console.rollback()
    assert sql("select 1 from conveyor.statistics_marks") == []
    sync_app.worker(Recorder(), start=False).drain()
    assert sql("select queue_name, sum(completed) from conveyor.job_statistics "
               "where name = 'a' and length = '1 min' group by 1") == [("q", 4)]  # fmt: skip


@pytest.mark.slow
def test_large_figures_are_sampled_and_say_so_while_small_ones_stay_exact(
    new_role, url, sync_app, sql
):
    queue, operator = sync_app.queue(), new_role()
    sql("select conveyor.grant_access(%s, 'operator')", operator)
    store = sync_app.cleanup.enter_context(Store(changed(url, user=operator, password="secret")))
    sql("alter table conveyor.jobs set (fillfactor = 30)")  # so that few jobs fill many pages
    finish(sql, 51_000, ago="600 + n / 100.0", run="1 + n % 100")
    sql("""insert into conveyor.jobs (queue_name, name, group_name, ordered, max_attempts, max_stalls)
           select 'q', 'big', case when n <= 10000 then 'flood' else 'g' || n % 100 end, n % 3 = 0, 1, 1
           from generate_series(1, 40000) n""")
    queue.add("small", group="flood"), queue.add("small"), queue.add("tiny")
    queue.pause(group="flood"), queue.pause("tiny")

    exact, quick = store.get_status(), store.get_status(exact=False)
    assert not any(row.estimated for row in exact.backlog)
    big, small, tiny = quick.backlog
    assert (big.runnable, big.held) == pytest.approx((30_000, 10_000), rel=0.05)
    assert {"runnable", "held"} < set(big.estimated) and not small.estimated + tiny.estimated
    assert (small.runnable, small.held, tiny.held) == (1, 1, 1)
    assert [(p.held, p.is_estimate) for p in quick.pauses] == [(1, False)]
    [flood] = quick.group_pauses
    assert flood.is_estimate and flood.held == pytest.approx(10_000, rel=0.05)
    queue.pause()
    whole = store.get_status(exact=False).pauses[-1]
    assert whole.is_estimate and whole.held == pytest.approx(40_000, rel=0.05)

    points = store.get_activity(last="3h", exact=False)
    assert sum(p.completed for p in points) == pytest.approx(51_000, rel=0.05)
    assert points[-1].waiting == pytest.approx(40_000, rel=0.05)
    assert {name for p in points for name in p.estimated} == {"completed", "waiting"}
    assert count(sync_app) > 1
    points = store.get_activity(last="3h", exact=False)
    assert sum(p.completed for p in points) == 51_000
    [report] = store.get_run_times()
    assert report.is_sampled and report.run_median / SECOND == pytest.approx(50, rel=0.15)
