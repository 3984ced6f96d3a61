"""Timed pauses, holds, history, waiting and explaining, from Python and from real psql."""

import threading
from datetime import UTC, datetime, timedelta

import pytest

from conveyor_pg import DatabaseError, NewJob, NotFound, WaitTimeout
from tests.support import PROMPTLY, Recorder, changed, stays, wait_for, wait_for_state

INSERT = "insert into paused_job_names (queue_name, job_name, hold, reason, expires_at) values"


def actions(queue):
    return [(change.action, change.job_name) for change in queue.get_pause_history()]


def test_who_when_and_why_are_recorded(queue, psql, sql):
    began = sql.value("select now()")
    pause = queue.pause("a", reason="python")
    psql(f"{INSERT} ('q', 'b', default, 'psql', null)")
    psql("select conveyor.pause('q', 'c', reason => 'function', actor => 'runbook')")
    queue.resume("a", reason="fixed", actor="deploy")
    psql("delete from paused_job_names where job_name = 'b'")
    psql("select conveyor.resume('q', 'c', reason => 'done')")
    role = sql.info.user
    assert "@" in pause.paused_by and pause.paused_at > began
    history = queue.get_pause_history()
    assert [(c.action, c.job_name, c.actor, c.reason) for c in history] == [
        ("paused", "a", pause.paused_by, "python"),
        ("paused", "b", role, "psql"),
        ("paused", "c", "runbook", "function"),
        ("resumed", "a", "deploy", "fixed"),
        ("resumed", "b", role, None),
        ("resumed", "c", role, "done"),
    ]
    assert {c.db_role for c in history} == {role}
    assert sorted(history, key=lambda c: c.happened_at) == history
    assert queue.get_pause_history("b", limit=1) == [history[4]]
    assert psql("select count(*) from conveyor.pause_history").stdout == "6\n"


@pytest.mark.parametrize("by", ["duration", "until", "psql"])
def test_a_timed_pause_ends_on_time_wakes_workers_and_says_so(app, queue, psql, sql, by):
    handler, resumed = Recorder(), []
    app.worker(handler)
    queue.events.on("resumed", resumed.append)
    if by == "psql":
        psql(f"{INSERT} ('q', 'a', default, null, now() + '0.7 s')")
    elif by == "until":
        queue.pause("a", until=sql.value("select now() + '0.7 s'"))
    else:
        queue.pause("a", duration="700ms")
    ends = queue.get_pause_history()[0].expires_at
    queue.add("a")
    [job] = wait_for(lambda: handler.jobs, 0.7 + PROMPTLY)
    [event] = wait_for(lambda: resumed)
    assert job.started_at >= ends == event.happened_at and event.expired
    assert actions(queue) == [("paused", "a"), ("expired", "a")]


@pytest.mark.parametrize("conflict", ["", "on conflict do nothing"])
def test_an_expired_row_holds_nothing_and_gives_way_to_a_new_pause(queue, psql, conflict):
    ends = queue.pause("a", duration=0.05).expires_at
    wait_for(lambda: not queue.is_paused("a"))
    assert (
        queue.get_paused_job_names() == []
        and psql("select * from conveyor.pause_status").stdout == ""
    )
    assert psql(f"{INSERT} ('q', 'a', default, null, null) {conflict}").returncode == 0
    assert queue.is_paused("a")
    assert actions(queue) == [("paused", "a"), ("expired", "a"), ("paused", "a")]
    assert queue.get_pause_history()[1].happened_at == ends


def test_pausing_again_never_shortens(queue, psql):
    hour = queue.pause("a", duration="1h", reason="first")
    assert queue.pause("a", duration="1m") == hour
    merged = psql(f"{INSERT} ('q', 'a', default, null, now() + '1 min')")
    assert merged.returncode == 0 and "already paused" in merged.stderr
    assert queue.get_pauses() == [hour]
    assert queue.pause("a", duration="2h").expires_at > hour.expires_at
    assert queue.pause("a", reason="second").expires_at is None
    forever = queue.pause("a", duration="1m")
    assert (forever.expires_at, forever.reason, forever.paused_at) == (
        None,
        "second",
        hour.paused_at,
    )
    assert actions(queue) == [("paused", "a"), ("changed", "a"), ("changed", "a")]


def test_a_pause_that_is_already_over_is_loud(queue, psql):
    with pytest.raises(ValueError, match="has passed"):
        queue.pause(until=datetime.now(UTC) - timedelta(hours=1))
    with pytest.raises(ValueError, match="no time zone"):
        queue.pause(until=datetime(2100, 1, 1))  # noqa: DTZ001
    with pytest.raises(ValueError, match="not both"):
        queue.pause(duration=1, until=datetime.now(UTC))
    assert actions(queue) == []
    assert (
        "holds nothing" in psql(f"{INSERT} ('q', 'a', default, null, now() - interval '1h')").stderr
    )


def test_holds_are_independent_and_force_lifts_them_all(queue, psql):
    deploy = queue.pause("a", hold="deploy")
    flag = queue.pause("a")
    whole = queue.pause()
    resumed = queue.resume("a")
    assert (resumed.lifted, resumed.remaining) == ([flag], [deploy, whole])
    psql(f"{INSERT} ('q', 'a', 'console', null, null)")
    assert psql("select hold from conveyor.resume('q', 'a', hold => 'nobody')").stdout == ""
    forced = queue.resume("a", force=True)
    assert ({p.hold for p in forced.lifted}, forced.remaining) == ({"deploy", "console"}, [whole])
    assert queue.is_paused("a") and queue.resume().remaining == []


@pytest.mark.parametrize("by", ["python", "psql"])
def test_pause_all_covers_future_queues_and_outranks_their_resume(app, psql, by):
    app.store.pause_all("a") if by == "python" else psql(
        f"{INSERT} ('__all__', 'a', default, null, null)"
    )
    queue, handler = app.queue("new"), Recorder()
    app.worker(handler, "new")
    queue.add_bulk([NewJob("a"), NewJob("b")])
    resumed = queue.resume("a", force=True)
    assert resumed.lifted == [] and [p.queue_name for p in resumed.remaining] == [None]
    assert queue.get_paused_job_names() == ["a"] and queue.is_paused("a") and not queue.is_paused()
    wait_for(lambda: handler.names == ["b"])
    app.store.pause_all()
    app.store.resume_all("a")
    stays(lambda: handler.names == ["b"])
    app.store.resume_all()
    wait_for(lambda: handler.names == ["b", "a"], PROMPTLY)


@pytest.mark.slow
def test_a_console_that_holds_the_same_key_gets_a_clear_error_not_a_hang(sync_app, console):
    console("insert into paused_job_names (queue_name) values ('q')")
    with pytest.raises(DatabaseError, match=r"nothing was paused.*another hold"):
        sync_app.queue().pause()


def test_wait_until_idle_waits_for_just_those_jobs_and_names_them(app, queue, psql):
    handler = Recorder(is_open=False)
    job = queue.add("slow")
    app.worker(handler, store=app.new_store())
    wait_for(lambda: handler.jobs)
    queue.wait_until_idle("another name", timeout=0)
    app.queue("another").wait_until_idle(timeout=0)
    for scope in (queue, app.store):
        with pytest.raises(WaitTimeout, match=f"job {job.id} 'slow' in 'q' on worker") as caught:
            scope.wait_until_idle(timeout=0.05)
        assert caught.value.job_ids == (job.id,)
    assert f"job {job.id} " in psql("call conveyor.wait_until_idle('q', timeout => '50ms')").stderr
    threading.Timer(0.2, handler.gate.set).start()
    assert psql("call conveyor.wait_until_idle('q', 'slow')").returncode == 0
    assert queue.get_job(job.id).state == "completed"


def test_a_dead_workers_job_does_not_block_the_wait_for_ever(sync_app, sql):
    sql("""insert into conveyor.worker_leases values
             ('dead', 'q', null, 'host', 1, 1, false, '1 s', now(), now() - interval '1 min');
           insert into conveyor.jobs (queue_name, name, state, worker_id)
           values ('q', 'a', 'active', 'dead')""")
    with pytest.raises(WaitTimeout):
        sync_app.queue().wait_until_idle(timeout=0.05)  # it might only have lost its connection
    sync_app.queue().wait_until_idle(timeout=10)
    assert "gone silent" in sync_app.queue().explain(1).text


@pytest.mark.parametrize("scope", ["queue", "store"])
def test_paused_waits_until_idle_and_lifts_only_its_own_hold(app, queue, scope):
    handler = Recorder(is_open=False)
    running, behind = queue.add_bulk([NewJob("a")] * 2)
    app.worker(handler)
    wait_for(lambda: handler.jobs)
    threading.Timer(0.2, handler.gate.set).start()
    with (queue if scope == "queue" else app.store).paused(reason="reindex") as pause:
        assert [queue.get_job(job.id).state for job in (running, behind)] == [
            "completed",
            "waiting",
        ]
        assert queue.get_pauses() == [pause] and pause.reason == "reindex"
        other = queue.pause()
    assert queue.get_pauses() == [other]


def test_paused_lifts_its_hold_if_the_wait_times_out(app, queue):
    handler = Recorder(is_open=False)
    queue.add("a")
    app.worker(handler)
    wait_for(lambda: handler.jobs)
    with pytest.raises(WaitTimeout), queue.paused("a", timeout=0.05):
        pytest.fail("the block must not run")
    assert queue.get_pauses() == []


@pytest.mark.slow
def test_paused_stays_if_the_block_raises_and_the_error_says_how_to_lift_it(queue, cli):
    with pytest.raises(KeyError), queue.paused("a", resume_on_error=True):
        raise KeyError
    assert not queue.is_paused("a")
    with pytest.raises(KeyError) as caught, queue.paused("a"):
        raise KeyError
    assert queue.is_paused("a")
    assert cli(*caught.value.__notes__[0].split("run: conveyor-pg ")[1].split()).returncode == 0
    assert not queue.is_paused("a")


def test_a_handler_does_not_wait_for_itself(app, queue):
    def plain(job):
        with (queue.sync if app.is_async else queue).paused(timeout=5):
            return "done"

    async def coroutine(job):
        await app.store.target.wait_until_idle(timeout=5)
        return "done"

    app.worker({"plain": plain, "async": coroutine if app.is_async else plain})
    for name in ("plain", "async"):
        assert wait_for_state(queue, queue.add(name), "completed", 4).result == "done"


def test_pause_status_counts_held_and_running_jobs(app, queue, psql):
    handler = Recorder(is_open=False)
    queue.add_bulk([NewJob("a")] * 5 + [NewJob("b")] * 2 + [NewJob("a", delay="1h")])
    app.queue("r").add("a")
    app.worker(handler, concurrency=2)
    wait_for(lambda: len(handler.jobs) == 2)
    queue.pause("a")
    assert [(b.name, b.runnable, b.held, b.delayed, b.running) for b in queue.get_backlog()] == [
        ("a", 0, 3, 1, 2),
        ("b", 2, 0, 0, 0),
    ]
    queue.pause()
    app.store.pause_all("a")
    app.store.pause_job_name("empty", None)
    shown = psql("""select queue_name, job_name, held, running, age < '1 min'
                    from conveyor.pause_status order by paused_at""").stdout
    assert shown.split() == [
        "q|a|3|2|t",
        "q|__all__|5|2|t",
        "__all__|a|4|2|t",
        "empty|__all__|0|0|t",
    ]
    assert [p.held for p in app.store.get_status("q").pauses] == [3, 5, 4]
    assert app.store.get_queue_names() == ["empty", "q", "r"]


@pytest.mark.parametrize("state", ["waiting", "delayed", "completed", "handled"])
def test_an_unknown_name_is_accepted_with_the_closest_known_one(sync_app, sql, psql, caplog, state):
    if state == "handled":
        sync_app.worker({"send-email": print, "resize": print}, "emails")
    else:
        sql("""insert into conveyor.jobs (queue_name, name, state)
               select q, n, %s
               from unnest('{alpha,emails}'::text[]) q, unnest('{resize,send-email}'::text[]) n""",
            state)  # fmt: skip
    store = sync_app.store
    store.pause_job_name("emails", "send-email")
    store.pause_all("send-email")
    assert caplog.text == ""
    store.pause_job_name("emails", "send_emial")
    assert 'Did you mean "send-email"?' in caplog.text
    assert "send_emial" in store.get_paused_job_names("emails")
    assert 'Did you mean "emails"?' in psql("insert into paused_job_names values ('email')").stderr
    assert (
        'Did you mean "__all__"?'
        in psql("insert into paused_job_names values ('emails', 'all')").stderr
    )
    unlike = psql("insert into paused_job_names values ('zzz')")
    assert "no job or worker is known" in unlike.stderr and "Did you mean" not in unlike.stderr


@pytest.mark.slow
def test_explain_names_every_obstacle(app, queue, psql):
    def explained(job):
        explanation = queue.explain(job.id)
        assert (
            psql(f"select conveyor.explain({job.id})").stdout.count("\n")
            == str(explanation).count("\n") + 1
        )
        return explanation.obstacles, str(explanation)

    first, _, job = queue.add_bulk([NewJob("a")] * 3)
    queue.pause("held")
    queue.add("held", priority=-1)
    app.worker({"other": print})
    assert explained(job)[0] == ["no-worker"]
    handler = Recorder(is_open=False)
    worker = app.worker(handler)
    wait_for(lambda: handler.jobs)
    assert f"is running on worker {worker.id}" in explained(first)[1]
    obstacles, text = explained(job)
    assert obstacles == ["waiting-its-turn"] and "1 ahead of it, and 1 of 1 slots busy" in text
    app.store.pause_worker(worker.id)
    app.store.pause_all("a", reason="vendor outage", actor="on-call")
    obstacles, text = explained(queue.add("a", delay="2h"))
    assert obstacles == ["paused", "not-due", "workers-paused"]
    assert "vendor outage" in text and "on-call" in text and "every queue" in text
    handler.gate.set()
    wait_for(lambda: "is completed" in explained(first)[1])
    for missing in (lambda: queue.explain(999), lambda: app.queue("r").explain(job.id)):
        with pytest.raises(NotFound):
            missing()


@pytest.mark.parametrize("by", ["python", "psql", "cli"])
@pytest.mark.slow
def test_a_worker_is_listed_and_can_be_paused_from_outside(app, queue, psql, cli, by):
    def set_paused(paused):
        if by == "python":
            (app.store.pause_worker if paused else app.store.resume_worker)(worker.id)
        elif by == "psql":
            psql(f"update conveyor.workers set paused = {paused} where id = '{worker.id}'")
        else:
            assert cli("pause" if paused else "resume", "--worker", worker.id).returncode == 0

    handler = Recorder(is_open=False)
    worker = app.worker({"a": handler}, concurrency=3)
    app.cleanup.callback(handler.gate.set)
    queue.add("a")
    wait_for(lambda: handler.jobs)
    set_paused(True)
    queue.add("a")
    [info] = app.store.get_workers()
    assert (info.id, info.queue_name, info.job_names) == (worker.id, "q", ["a"])
    assert (info.running, info.concurrency, info.paused) == (1, 3, True) and info.host and info.pid
    stays(lambda: len(handler.jobs) == 1)
    set_paused(False)
    wait_for(lambda: len(handler.jobs) == 2, PROMPTLY)
    assert [(c.action, c.worker_id) for c in queue.get_pause_history()] == [
        ("paused", worker.id),
        ("resumed", worker.id),
    ]
    set_paused(True)
    handler.gate.set()
    worker.close()
    worker.start()
    wait_for_state(queue, queue.add("a"), "completed")


def test_a_local_pause_is_listed_and_cannot_be_lifted_from_outside(app, caplog):
    worker = app.worker(print)
    worker.pause()
    wait_for(lambda: app.store.get_workers()[0].paused, PROMPTLY)
    assert app.store.resume_worker(worker.id).paused and "only that process" in caplog.text
    with pytest.raises(NotFound, match="no live worker"):
        app.store.pause_worker("nobody")


def role_url(url, role):
    return changed(url, user=role, password="secret")


@pytest.mark.slow
def test_an_operator_can_pause_and_look_but_not_read_payloads_or_edit_history(
    new_role, sync_app, url, psql, cli
):
    role, queue = new_role(), sync_app.queue()
    assert cli("grant", role, "--as", "operator").returncode == 0
    as_url, job = role_url(url, role), queue.add("a", "private")
    worker = sync_app.worker({"b": print})
    for allowed in [
        "insert into paused_job_names (queue_name, job_name) values ('q', 'a'), ('q', 'a'), ('x', 'y')",
        "update paused_job_names set reason = 'why' where queue_name = 'q'",
        "select * from conveyor.pause_status, conveyor.pause_history, conveyor.workers, conveyor.backlog",
        "select state, count(*) from conveyor.jobs group by state",
        f"select conveyor.explain({job.id})",
        "call conveyor.wait_until_idle('q')",
        "update conveyor.workers set paused = true",
        "insert into conveyor.limits (queue_name, rate) values ('q', '5/s')",
        "select conveyor.canary('q', 1, 'a'), conveyor.set_breaker('q', 'a')",
        "select conveyor.pause('q', 'z'), conveyor.resume('q', 'z', ramp => '1 min')",
        "delete from paused_job_names where queue_name = 'x'",
    ]:
        assert psql(allowed, as_url).returncode == 0, allowed
    for command in (
        *("pause q --wait", "status", "history", "workers", f"explain {job.id}", "resume q"),
        f"resume --worker {worker.id}",
    ):
        assert cli(*command.split(), as_url=as_url).returncode == 0, command
    for refused in [
        *(f"select {column} from conveyor.jobs" for column in ("data", "result", "errors", "*")),
        "update conveyor.jobs set priority = 1",
        "insert into conveyor.jobs (queue_name, name) values ('q', 'a')",
        "delete from conveyor.pause_history",
        "update conveyor.pause_history set actor = 'x'",
        "insert into conveyor.pause_history (action, queue_name, job_name) values ('paused', 'q', 'a')",
        "select conveyor.record_pause_end(p) from conveyor.paused_job_names p",
        "truncate conveyor.paused_job_names",
    ]:
        assert "permission denied" in psql(refused, as_url).stderr, refused
    assert "only the role" in cli("grant", role, "--as", "worker", as_url=as_url).stderr
    assert {change.db_role for change in queue.get_pause_history()} == {role}


@pytest.mark.slow
def test_a_producer_and_a_worker_need_nothing_but_their_grants(new_role, app, url, psql, caplog):
    stores = {}
    for part in ("producer", "worker"):
        app.store.grant(role := new_role(), part)
        stores[part] = app.new_store(role_url(url, role))
        assert (
            "permission denied" in psql("delete from paused_job_names", role_url(url, role)).stderr
        )
    producer, queue = app.queue(store=stores["producer"]), app.queue()
    queue.pause(duration=0.3)
    queue.set_limit(rate="100/s")
    queue.set_breaker("a", failures=1, cooldown=0.1, ramp=0.1)
    caplog.clear()
    job = producer.add("a", backoff=0, timeout=9, priority=1, dedup_key="k")
    producer.every(0.1, "b", max_runs=1)
    stores["producer"].add_flow(NewJob("b", queue_name="q", children=[NewJob("b")]))
    with pytest.raises(DatabaseError, match="conveyor-pg grant"):
        producer.cancel(job.id)
    worker = app.worker(
        lambda job: job.name == "b" or 1 / (job.attempt - 1),
        store=stores["worker"],
        lease=0.6,
        retention=0,
    )
    wait_for(lambda: not queue.get_jobs() and queue.get_schedules()[0].runs)
    worker.close()
    assert "will retry: " not in caplog.text.replace("and will retry: ", "")
    assert app.store.get_workers() == []
    with pytest.raises(ValueError, match="no role"):
        app.store.grant("nobody at all", "worker")


def test_handlers_that_pause_together_take_turns(sync_app):
    queue, together, inside = sync_app.queue(), threading.Barrier(3), []

    def handler(job):
        together.wait(10)
        with queue.paused(timeout=10):
            inside.append(job.id)
            stays(lambda: inside == [job.id], 0.1)
            inside.remove(job.id)

    jobs = queue.add_bulk([NewJob("a", max_attempts=1)] * 3)
    sync_app.worker(handler, concurrency=3)
    for job in jobs:
        wait_for_state(queue, job, "completed")
