import asyncio
import threading

import pytest

from conveyor_pg import NewJob
from tests.support import Recorder, stays, wait_for, wait_for_state


def listen(queue):
    heard = []
    for kind in ("paused", "resumed"):
        queue.events.on(kind, lambda event, kind=kind: heard.append((kind, event.job_name)))
    return heard


def test_own_changes_are_heard_once_and_before_the_call_returns(queue):
    heard = listen(queue)
    queue.pause()
    assert heard == [("paused", None)]
    queue.pause()
    queue.pause("a")
    queue.resume("never paused")
    queue.resume("a")
    queue.resume()
    queue.resume()
    expected = [("paused", None), ("paused", "a"), ("resumed", "a"), ("resumed", None)]
    wait_for(lambda: heard == expected)
    stays(lambda: heard == expected)


@pytest.mark.slow
def test_changes_by_sql_and_other_processes_are_heard(queue, sql, cli):
    sql("insert into paused_job_names (queue_name, job_name) values ('q', 'before')")
    heard = listen(queue)
    sql("insert into paused_job_names (queue_name, job_name) values ('q', 'a'), ('other', 'a')")
    sql("begin; insert into paused_job_names (queue_name) values ('q'); rollback")
    sql("update paused_job_names set reason = 'no real change to what is held'")
    cli("pause", "--all", "--job-name", "b")
    sql("delete from paused_job_names where job_name = 'before'")
    sql("update paused_job_names set job_name = 'c' where (queue_name, job_name) = ('q', 'a')")
    sql("delete from paused_job_names where job_name = 'b'")
    sql("truncate conveyor.paused_job_names")
    expected = [
        *[("paused", "a"), ("paused", "b"), ("resumed", "before")],
        *[("resumed", "a"), ("paused", "c"), ("resumed", "b"), ("resumed", "c")],
    ]
    wait_for(lambda: len(heard) >= len(expected))
    stays(lambda: heard == expected)


def test_a_pause_that_commits_late_is_not_missed(queue, console):
    heard = listen(queue)
    console("insert into paused_job_names (queue_name, job_name) values ('q', 'slow')")
    queue.pause("quick")
    console.commit()
    wait_for(lambda: heard == [("paused", "quick"), ("paused", "slow")])


def test_a_subscriber_that_lost_its_connection_catches_up(queue, sql, url):
    heard = listen(queue)
    queue.pause("first")
    with sql.transaction():
        sql("""select pg_terminate_backend(pid, 5000) from pg_stat_activity
               where datname = current_database() and pid <> pg_backend_pid()""")
        sql("insert into paused_job_names (queue_name, job_name) values ('q', 'missed')")
        sql("delete from paused_job_names where job_name = 'missed'")
    wait_for(lambda: heard == [("paused", "first"), ("paused", "missed"), ("resumed", "missed")])


def test_store_subscribe_and_close(app):
    one, every = [], []
    subscription = app.store.subscribe("q", one.append)
    app.store.subscribe(None, every.append)
    app.store.pause_job_name("q", "a", reason="why", actor="deploy")
    app.store.pause_job_name("q", "a", hold="second")
    app.store.resume_job_name("q", "a")
    wait_for(lambda: len(one) == 3)
    subscription.close()
    app.store.pause_job_name("q", None)
    app.store.pause_job_name("other", None)
    wait_for(lambda: len(every) == 5)
    assert [event.type for event in one] == ["queue:paused", "queue:paused", "queue:resumed"]
    assert (one[0].queue_name, one[0].job_name, one[0].reason, one[0].actor) == (
        "q",
        "a",
        "why",
        "deploy",
    )
    assert one[2].still_held


def test_off_and_a_listener_that_raises(queue, caplog):
    heard, removed = [], []
    queue.events.on("paused", lambda event: 1 / 0)
    queue.events.on("waiting", lambda event: 1 / 0)
    for listener in (heard.append, heard.append, removed.append):
        queue.events.on("paused", listener)
    queue.events.off("paused", removed.append)
    queue.pause()
    assert queue.get_job(queue.add("a").id)
    wait_for(lambda: heard)
    assert (len(heard), removed) == (1, [])
    assert caplog.text.count("ZeroDivisionError") == 2
    with pytest.raises(ValueError, match="no event 'pause'"):
        queue.events.on("pause", print)


def test_which_thread_calls_a_pause_listener(app, queue):
    places = []

    async def listener(event):
        places.append((threading.current_thread().name, asyncio.get_running_loop()))

    queue.events.on("paused", listener)
    queue.pause()
    [(thread, loop)] = wait_for(lambda: places)
    assert loop is app.loop if app.is_async else thread.startswith("conveyor-events")


def test_a_listener_may_call_the_queue(sync_app):
    queue = sync_app.queue()
    queue.events.on("paused", lambda event: queue.resume())
    queue.pause()
    wait_for(lambda: not queue.is_paused())


def test_waiting_and_delayed_are_for_this_objects_adds(app, queue):
    heard = []
    for kind in ("waiting", "delayed"):
        queue.events.on(kind, lambda event: heard.append((event.type, event.job.name)))
    queue.add("a")
    queue.add_bulk([NewJob("b", delay=9), NewJob("c")])
    app.queue().add("not ours")
    assert heard == [("waiting", "a"), ("delayed", "b"), ("waiting", "c")]


def test_worker_events_follow_a_job_and_come_after_the_commit(app, queue, sql, caplog):
    heard = []

    def handler(job):
        return 1 / (job.attempt - 1)

    def note(event):
        stored = sql.value("select state from conveyor.jobs")
        heard.append((event.type, event.job.state, stored, type(event.error), event.job.result))

    worker = app.worker(handler, start=False)
    for kind in ("active", "failed", "completed"):
        worker.events.on(kind, lambda event: 1 / 0)
        worker.events.on(kind, note)
    worker.start()
    queue.add("a", backoff=0.2)
    wait_for(lambda: len(heard) == 4)
    assert heard == [
        ("active", "active", "active", type(None), None),
        ("failed", "delayed", "delayed", ZeroDivisionError, None),
        ("active", "active", "active", type(None), None),
        ("completed", "completed", "completed", type(None), 1.0),
    ]
    assert "failed on attempt 1 of 10, and will retry" in caplog.text


@pytest.mark.slow
def test_stalled_and_error_events(app, queue, sql, console):
    stalled, failed, errors = [], [], []
    worker = app.worker(Recorder(), lease=1)
    worker.events.on("stalled", stalled.append)
    worker.events.on("failed", failed.append)
    worker.events.on("error", errors.append)
    sql("""insert into conveyor.jobs (queue_name, name, state, attempt, stalls, worker_id)
           values ('q', 'once', 'active', 1, 0, 'gone'), ('q', 'thrice', 'active', 1, 2, 'gone')""")
    wait_for(lambda: len(stalled) == 2 and failed)
    assert [event.job.name for event in failed] == ["thrice"]
    # A session that ends while it is idle is quietly replaced, so this one ends in a fetch.
    console("lock table conveyor.jobs")
    kill = """select pg_terminate_backend(pid) from pg_stat_activity
              where datname = current_database() and wait_event_type = 'Lock'"""
    wait_for(lambda: [sql(kill)] and any("was lost" in str(event.error) for event in errors))
    console.rollback()
    wait_for_state(queue, queue.add("a"), "completed")
