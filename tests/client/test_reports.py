"""What the dashboard and the metrics read."""

from datetime import timedelta

from conveyor_pg import NewJob
from tests.support import Recorder, wait_for_state


def test_a_due_job_is_runnable_even_with_no_worker_to_promote_it(queue, sql):
    queue.add_bulk([NewJob("a", delay="1h"), NewJob("a", delay="1h"), NewJob("held")])
    queue.pause("held")
    sql("""update conveyor.jobs set run_at = now() - interval '5 min',
           created_at = now() - interval '1 day' where id <> 1""")
    due, held = queue.get_backlog()
    assert (due.runnable, due.delayed, held.held, held.oldest_runnable_age) == (1, 1, 1, None)
    assert timedelta(minutes=5) <= due.oldest_runnable_age < timedelta(minutes=6)


def test_activity_is_worked_out_from_the_jobs_own_times(app, sql):
    # In days before the middle of today, so that no step's edge is near.
    for queue, name, state, due, started, finished in [
        ("q", "a", "completed", 9, 8, 7),
        ("q", "a", "completed", 9, 2, 2),
        ("q", "a", "failed", 3, 3, 1),
        ("q", "a", "cancelled", 2, None, 1),
        ("q", "a", "active", 2, 1, None),
        ("q", "b", "waiting", 1, None, None),
        ("other", "a", "waiting", 9, None, None),
    ]:
        sql(
            """insert into conveyor.jobs
                 (queue_name, name, state, created_at, run_at, started_at, finished_at)
               select %s, %s, %s, noon - 10 * one, noon - %s * one, noon - %s * one, noon - %s * one
               from (select date_trunc('day', now(), 'UTC') + '12 h' as noon, interval '24 h' as one) t""",
            *(queue, name, state, due, started, finished),
        )

    def activity(*target):
        points = app.store.get_activity(*target, last="5d", points=5)
        assert {point.length for point in points} == {timedelta(days=1)}
        return [(p.completed, p.failed, p.waiting) for p in points]

    assert activity("q", "a") == [(0, 0, 1), (0, 0, 1), (1, 0, 2), (0, 1, 0), (0, 0, 0)]
    assert [waiting for *_, waiting in activity("q")] == [1, 1, 2, 1, 1]
    assert [waiting for *_, waiting in activity()] == [2, 2, 3, 2, 2]
    assert activity("none") == [(0, 0, 0)] * 5


def test_jobs_are_listed_across_queues_by_parent_and_in_brief(app):
    children = [NewJob("child", n, queue_name="other") for n in range(3)]
    root = app.store.add_flow(NewJob("root", queue_name="q", children=children))
    job = app.queue().add("a", "large", max_attempts=2, backoff=0)
    app.worker({"a": lambda job: 1 / 0, "idle": Recorder()})
    wait_for_state(app.queue(), job, "failed")
    page = app.store.get_jobs(parent_id=root.id, oldest_first=True, limit=2)
    assert [child.data for child in page] == [0, 1] and len(app.store.get_jobs()) == 5
    [brief] = app.store.get_jobs(state="failed", brief=True)
    assert (brief.data, [(e.attempt, e.traceback) for e in brief.errors]) == (None, [(2, None)])
    assert app.store.get_job_names() == {"other": ["child"], "q": ["a", "idle", "root"]}


def test_the_wait_of_a_retried_job_or_a_released_parent_starts_afresh(sync_app, sql):
    queue = sync_app.queue()
    cancelled = queue.add("retried")
    queue.cancel(cancelled.id)
    sync_app.store.add_flow(NewJob("parent", queue_name="q", children=[NewJob("child")]))
    sql("update conveyor.jobs set (created_at, run_at) = ('2020-01-01', '2020-01-01')")
    queue.retry(cancelled.id)
    sync_app.worker({"child": Recorder()}, start=False).drain()
    ages = {row.name: row.oldest_runnable_age for row in queue.get_backlog()}
    assert ages.keys() == {"parent", "retried"} and max(ages.values()) < timedelta(hours=1)


def test_times_that_only_sql_can_write_do_not_break_a_listing(sync_app, sql):
    sql("""insert into conveyor.jobs (queue_name, name, state, started_at, finished_at, errors)
           values ('q', 'a', 'failed', '-infinity', 'infinity',
                   '[{"type": "a", "message": "b", "at": "2020-01-01T00:00:00"}]')""")
    [job] = sync_app.store.get_jobs()
    assert (job.started_at, job.finished_at, job.errors) == (None, None, [])
    assert len(sync_app.store.get_activity(points=3)) == 3
