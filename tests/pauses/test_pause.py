"""Pausing at the three levels, and the caveats that come with it."""

import itertools
import time

import pytest

from conveyor_pg import NewJob
from tests.support import PROMPTLY, Recorder, stays, wait_for, wait_for_state, wait_until_asleep


def test_a_paused_queue_starts_nothing_until_resumed(app, queue):
    handler = Recorder()
    app.worker(handler)
    app.worker(handler, "other")
    queue.pause()
    job = queue.add("a")
    wait_for_state(app.queue("other"), app.queue("other").add("a"), "completed")
    stays(lambda: queue.get_job(job.id).state == "waiting")
    queue.resume()
    wait_for_state(queue, job, "completed")


def test_names_pause_additively_and_resume_one_by_one(app, queue):
    handler = Recorder()
    queue.pause(job_name="a")
    queue.pause(job_name="b")
    queue.add_bulk([NewJob(name) for name in "abc"])
    app.worker(handler)
    wait_for(lambda: handler.names == ["c"])
    assert queue.get_paused_job_names() == ["a", "b"]
    queue.resume(job_name="b")
    wait_for(lambda: handler.names == ["c", "b"])
    stays(lambda: handler.names == ["c", "b"])


def test_name_resume_has_no_effect_while_queue_is_paused(app, queue):
    handler = Recorder()
    app.worker(handler)
    queue.pause("A")
    queue.pause("B")
    queue.pause()
    queue.add_bulk([NewJob("A"), NewJob("B")])
    assert queue.get_paused_job_names() == ["__all__", "A", "B"]
    queue.resume("A")
    stays(lambda: not handler.jobs)
    queue.resume()
    wait_for(lambda: handler.names == ["A"])
    assert queue.get_paused_job_names() == ["B"]


def test_active_jobs_finish_under_a_pause(app, queue):
    handler = Recorder(is_open=False)
    active, behind = queue.add_bulk([NewJob("a")] * 2)
    app.worker(handler)
    wait_for(lambda: handler.jobs)
    queue.pause()
    handler.gate.set()
    wait_for_state(queue, active, "completed")
    stays(lambda: queue.get_job(behind.id).state == "waiting")


@pytest.mark.parametrize("level", ["queue", "name", "worker"])
def test_delayed_jobs_are_still_promoted(app, queue, level):
    job = queue.add("a", delay=0.4)
    worker = app.worker(Recorder(), start=False)
    {"queue": queue.pause, "name": lambda: queue.pause("a"), "worker": worker.pause}[level]()
    worker.start()
    wait_for_state(queue, job, "waiting", 3)
    stays(lambda: queue.get_job(job.id).attempt == 0)


@pytest.mark.slow
def test_a_pause_made_before_anything_exists_survives_restarts(app):
    first = app.new_store()
    first.pause_job_name("q", "a")
    first.close()
    job = app.queue().add("a")
    for _ in range(2):
        with app.worker(Recorder(), store=app.new_store(), lease=0.6, start=False):
            stays(lambda: app.queue().get_job(job.id).state == "waiting")
    assert app.store.get_paused_job_names("q") == ["a"]
    app.store.resume_job_name("q", "a")
    assert app.store.get_paused_job_names("q") == []


def test_the_store_takes_the_marker_for_a_whole_queue(app, queue):
    app.store.pause_job_name("q", "__all__")
    assert queue.is_paused() and queue.get_paused_job_names() == ["__all__"]
    app.store.resume_job_name("q", "__all__")
    assert not queue.is_paused()
    with pytest.raises(TypeError, match="queue_name must be a string"):
        app.store.pause_job_name(None, "a")


def test_a_pause_rewrites_no_job(sync_app, sql):
    queue = sync_app.queue()
    queue.add("a")
    before = sql("select xmin::text, ctid from conveyor.jobs")
    queue.pause()
    queue.resume()
    assert sql("select xmin::text, ctid from conveyor.jobs") == before


@pytest.mark.slow
def test_every_way_into_the_queue_meets_the_pause_in_order_and_unspent(sync_app, sql):
    queue, handler = sync_app.queue(), Recorder()
    sql("""insert into conveyor.jobs (queue_name, name, state, attempt, worker_id)
           values ('q', 'rescued', 'active', 1, 'gone')""")
    queue.add("retried", backoff=0.05)

    def fail_and_pause(job):
        queue.pause()
        raise RuntimeError

    with sync_app.worker({"retried": fail_and_pause}, start=False):
        wait_for(queue.is_paused)
    queue.add("delayed", delay=0.05)
    sql("insert into conveyor.jobs (queue_name, name) values ('q', 'inserted')")
    sync_app.worker(handler, lease=1)
    wait_for(lambda: queue.get_job_counts()["waiting"] == 4)
    stays(lambda: not handler.jobs)
    queue.resume()
    wait_for(lambda: len(handler.jobs) == 4)
    assert [(job.name, job.attempt) for job in handler.jobs] == [
        ("rescued", 1),
        ("retried", 2),
        ("delayed", 1),
        ("inserted", 1),
    ]


def test_a_workers_pause_is_local_and_in_memory(app, queue):
    mine, theirs = Recorder(), Recorder()
    worker = app.worker(mine)
    other = app.worker(theirs)
    worker.pause()
    queue.add_bulk([NewJob("a")] * 20)
    wait_for(lambda: len(theirs.jobs) == 20)
    assert not mine.jobs and worker.is_paused and queue.get_paused_job_names() == []
    other.close()
    queue.add("a")
    stays(lambda: not mine.jobs)
    worker.resume()
    wait_for(lambda: mine.jobs, PROMPTLY)


def test_a_worker_paused_before_it_starts_takes_nothing_and_closes(app, queue):
    handler = Recorder()
    worker = app.worker(handler, start=False)
    worker.pause()
    queue.add("a")
    with worker:
        stays(lambda: not handler.jobs)
    assert queue.get_job_counts()["waiting"] == 1


@pytest.mark.slow
def test_toggling_a_worker_fast_loses_no_slot_and_spends_no_attempt(app, queue, sql):
    handler = Recorder()
    worker = app.worker(handler, concurrency=4)
    queue.add_bulk([NewJob("a")] * 500)
    for toggle in itertools.cycle([worker.pause, worker.resume]):
        toggle()
        if queue.get_job_counts()["completed"] == 500:
            break
    assert len(handler.jobs) == 500 and sql("select distinct attempt from conveyor.jobs") == [(1,)]
    worker.resume()
    handler.gate.clear()
    queue.add_bulk([NewJob("a")] * 5)
    wait_for(lambda: len(handler.jobs) == 504)


@pytest.mark.parametrize(
    "name", ["", " ", "*", "__ALL__", "_all_", " __all__", "a ", "\ta", "a\xa0"]
)
def test_a_name_that_could_match_nothing_is_refused_with_the_right_spelling(queue, psql, name):
    right = "a" if name.strip() == "a" else "__all__"
    for call in (queue.pause, queue.resume):
        with pytest.raises(ValueError, match=f"write '{right}'"):
            call(name)
    for row in (f"'q', '{name}'", f"'{name}', 'a'"):
        refused = psql(f"insert into paused_job_names (queue_name, job_name) values ({row})")
        assert refused.returncode and f'write "{right}"' in refused.stderr
    assert queue.get_pauses() == []


@pytest.mark.parametrize("idle_because", ["held", "unhandled", "worker paused"])
def test_a_worker_with_nothing_that_it_may_run_is_quiet(sync_app, sql, idle_because):
    queue = sync_app.queue()
    queue.add_bulk([NewJob("a")] * 100)
    queue.pause("a" if idle_because == "held" else "unused")
    worker = sync_app.worker({"b" if idle_because == "unhandled" else "a": print}, start=False)
    worker.pause() if idle_because == "worker paused" else None
    worker.start()
    if idle_because != "worker paused":
        wait_until_asleep(sql)
    last_call = """select query_start from pg_stat_activity
                   where datname = current_database() and query like 'call conveyor%'"""

    def is_quiet_for_a_while():
        before = set(sql(last_call))
        time.sleep(0.8)
        return set(sql(last_call)) <= before

    wait_for(is_quiet_for_a_while)
    assert sql(last_call)


@pytest.mark.parametrize("is_limited", [False, True])
@pytest.mark.slow
def test_pauses_hold_when_there_are_too_many_for_a_claim_to_list(sync_app, sql, is_limited):
    queue, handler = sync_app.queue(), Recorder()
    sql(
        "insert into conveyor.jobs (queue_name, name) select 'q', 'n' || n from generate_series(100, 499) n"
    )
    sql(
        "insert into paused_job_names select 'q', 'n' || n from generate_series(100, 499) n where n % 10 > 0"
    )
    if is_limited:
        sql("insert into conveyor.limits select 'q', 'n' || n, 1 from generate_series(100, 499) n")
    worker = sync_app.worker(handler, start=False)
    sync_app.store.pause_all()
    sql("insert into paused_job_names select '__all__', 'A' || n from generate_series(1, 100) n")
    worker.drain()
    assert handler.names == []
    sync_app.store.resume_all()
    worker.drain()
    assert handler.names == [f"n{n}" for n in range(100, 500, 10)]
    assert queue.get_job_counts()["waiting"] == 360
