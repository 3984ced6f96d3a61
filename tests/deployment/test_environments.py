"""Default settings on our side, whatever the database's are and whatever stands in front of it."""

import threading
from datetime import timedelta
from itertools import cycle

import pytest
from psycopg.conninfo import conninfo_to_dict

from conveyor_pg import NewJob, Steps, migrate
from conveyor_pg.doctor import examine
from tests.conftest import Sql
from tests.contrib.test_django import EXTENDED, manage
from tests.support import (
    PROMPTLY,
    App,
    Recorder,
    changed,
    wait_for,
    wait_for_state,
    wait_until_asleep,
)


def exercise(app, caplog):
    """Most of the product at once, with two workers and concurrent pauses."""
    queue, heard, errors = app.queue(), [], []
    queue.events.on("resumed", heard.append)

    def handler(job):
        if job.name == "stepped":
            steps = Steps(job, pausable=True)
            return [steps.run("a", str, "é🙂"), steps.sleep("b", 0.01), steps.wait_for("go", "1h")]
        return 1 / (job.attempt - 1) if job.name == "flaky" else job.data

    for _ in range(2):
        worker = app.worker(handler, store=app.new_store(), concurrency=5, lease=3, poll_interval=1)
        worker.events.on("error", errors.append)
    held = queue.add("held", delay=0.2)
    queue.pause("held")
    flaky = queue.add("flaky", backoff=0.05)
    stepped, pauses = queue.add("stepped", max_attempts=1), []

    def produce_and_pause():
        for n in range(20):
            queue.add_bulk([NewJob("plain", n)] * 5)
            pauses.append(queue.pause("flaky", duration=timedelta(seconds=0.3)))

    threads = [threading.Thread(target=produce_and_pause) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert queue.signal(stepped.id, "go", 0.1)
    wait_for(lambda: queue.get_job_counts()["completed"] == 402)
    assert queue.get_job(stepped.id).result == ["é🙂", None, 0.1]
    done = queue.get_job(flaky.id)
    assert done.created_at == flaky.created_at <= done.errors[0].at < done.finished_at
    assert wait_for_state(queue, held, "waiting") and queue.explain(held.id).obstacles == ["paused"]
    with queue.paused(timeout=10):
        assert app.store.get_status().pauses[0].held == 1
    queue.resume("held")
    wait_for_state(queue, held, "completed", 3)
    wait_for(lambda: {event.job_name for event in heard} == {"flaky", "held", None})
    assert (
        len(pauses) == 80
        and errors == []
        and "will retry: " not in caplog.text.replace("and will", "")
    )


UNUSUAL_DEFAULTS = {
    "formats": [
        "default_transaction_isolation = 'repeatable read'",
        "timezone = 'Asia/Kathmandu'",
        "datestyle = 'German, DMY'",
        "intervalstyle = 'iso_8601'",
        "extra_float_digits = -10",
        "client_encoding = 'LATIN1'",
    ],
    "strictness": ["default_transaction_isolation = 'serializable'", "search_path = ''"],
    "timeouts": [
        "statement_timeout = '2s'",
        "idle_in_transaction_session_timeout = '1s'",
        "idle_session_timeout = '300ms'",
    ],
}


@pytest.mark.parametrize("kind", UNUSUAL_DEFAULTS)
@pytest.mark.slow
def test_a_database_with_unusual_defaults(empty_url, caplog, psql, kind):
    for setting in UNUSUAL_DEFAULTS[kind]:
        psql(f"alter database {conninfo_to_dict(empty_url)['dbname']} set {setting}")
    migrate(empty_url)
    app = App(empty_url)
    with app.cleanup:
        exercise(app, caplog)
        seen = Recorder()
        app.worker(seen, "times")
        job = app.queue("times").add("é🙂", "é🙂")
        wait_for(lambda: seen.jobs)
        assert (seen.jobs[0].created_at, seen.jobs[0].data) == (job.created_at, job.data)


@pytest.mark.parametrize("flavour", ["sync", "async"])
@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
@pytest.mark.slow
def test_pgbouncer_in_transaction_mode(pgbouncer, sql, caplog, flavour, isolation):
    sql(f"alter database {sql.info.dbname} set default_transaction_isolation = '{isolation}'")
    pooled = pgbouncer(
        extra=f"default_pool_size = 3\nserver_round_robin = {int(flavour == 'sync')}"
    )
    migrate(pooled)
    app = App(pooled, flavour)
    with app.cleanup:
        exercise(app, caplog)
        assert caplog.text.count("listen_url=") == 3  # once for each store
        left_on_sessions = """select from pg_locks where objsubid = 2 and mode = 'ExclusiveLock'
            and database = (select oid from pg_database where datname = current_database())"""
        assert sql(f"select count(*) from ({left_on_sessions}) locks") == [(0,)]


@pytest.mark.slow
def test_an_upgrade_through_pgbouncer_leaves_nothing_on_its_session(pgbouncer, sql):
    sql(f"alter database {sql.info.dbname} set statement_timeout = '1min'")
    pooled = pgbouncer(extra="default_pool_size = 1")
    migrate(pooled, schema="old", revision="0001")
    migrate(pooled, schema="old")
    assert sql("table old.conveyor_pg_version") == sql("table conveyor.conveyor_pg_version")
    with Sql.connect(pooled) as next_client:
        assert next_client("show statement_timeout") == [("1min",)]
        assert not next_client(
            "select from pg_locks where pid = pg_backend_pid() and locktype = 'advisory'"
        )


@pytest.mark.parametrize("by", ["listen_url", "session mode"])
def test_a_session_of_its_own_restores_wakeups(pgbouncer, sync_app, url, sql, caplog, by):
    if by == "listen_url":
        store = sync_app.new_store(pgbouncer(), listen_url=url)
    else:
        store = sync_app.new_store(pgbouncer("session"))
    sync_app.worker(Recorder(), store=store)
    wait_until_asleep(sql)
    queue = sync_app.queue(store=store)
    wait_for_state(queue, queue.add("a"), "completed", PROMPTLY)
    assert "listen_url" not in caplog.text


@pytest.mark.slow
def test_two_poolers_behind_one_address_do_not_pass_for_a_session(pgbouncer, sync_app, sql, caplog):
    """Each has one backend, so no client ever changes its backend or meets another's."""
    poolers = cycle([pgbouncer(extra="default_pool_size = 1") for _ in range(2)])
    store = sync_app.new_store(listen_url=lambda: next(poolers))
    sync_app.worker(Recorder(), store=store, poll_interval=0.1)
    assert "listen_url=" in caplog.text
    queue = sync_app.queue()
    wait_for_state(queue, queue.add("a"), "completed")
    for _ in range(2):
        with Sql.connect(next(poolers)) as next_client:
            assert next_client("select pg_listening_channels()") == []


def problems(url, **options):
    found = [f for f in examine(url, **options) if f.remedy and f.check != "durability"]
    return {finding.check: f"{finding.message} -> {finding.remedy}" for finding in found}


def test_the_doctor_sees_a_pooler(pgbouncer, url):
    pooled = pgbouncer()
    assert "listen_url=" in problems(pooled)["NOTIFY"]
    assert problems(pooled, listen_url=url) == {}


@pytest.mark.slow
def test_the_doctor_names_problems_and_remedies(
    sync_app, url, empty_url, sql, console, cli, monkeypatch
):
    assert problems(url) == {}
    assert "conveyor-pg migrate" in problems(empty_url)["schema"]
    migrate(empty_url)
    assert "does not reach" in problems(url, listen_url=empty_url)["NOTIFY"]

    sync_app.queue().add_bulk(
        [NewJob("served", delay="1h"), NewJob("unserved"), NewJob("forgotten")]
    )
    sync_app.worker({"served": print})
    sql(
        "insert into paused_job_names (queue_name, job_name, paused_at) "
        "values ('q', 'forgotten', '2001-01-01')"
    )
    console("select pg_current_xact_id()")
    monkeypatch.setattr("conveyor_pg.doctor._OLD_TRANSACTION", timedelta(0))
    sql("""begin; insert into conveyor.jobs (queue_name, name) select 'x', 'x' from
           generate_series(1, 100001);
           rollback; select pg_stat_force_next_flush()""")
    found = wait_for(lambda: "dead rows" in (now := problems(url)) and now)
    assert found.keys() == {"transactions", "dead rows", "workers", "pauses"}
    assert f"pg_terminate_backend({console.info.backend_pid})" in found["transactions"]
    assert "'unserved'" in found["workers"] and "resume q --job-name forgotten" in found["pauses"]

    sql(f"alter database {sql.info.dbname} set synchronous_commit = off")
    report = cli("doctor")
    assert report.returncode == 1 and "ok      NOTIFY" in report.stdout
    assert "PROBLEM durability" in report.stdout and "synchronous_commit on" in report.stdout


def test_the_doctor_finds_a_groups_old_pause_among_many_new_ones(url, sql):
    pause = "insert into conveyor.paused_groups (queue_name, group_name, paused_at) "
    sql(pause + "values ('q', 'forgotten', '2001-01-01')")
    sql(pause + "select 'q', n, now() from generate_series(1, 100) n")
    [finding] = [each for each in examine(url) if each.check == "pauses"]
    assert finding.remedy.endswith("resume q --group forgotten")


@pytest.mark.slow
@pytest.mark.parametrize("route", ["direct", "session", "transaction"])
def test_a_server_that_closes_idle_sessions_still_sees_rescues(
    pgbouncer, sync_app, url, sql, caplog, route
):
    queue = sync_app.queue()
    job = queue.add("a")
    sql("""insert into conveyor.worker_leases values
           ('dead', 'q', null, 'host', 1, 1, false, '4 s', now(), now() - interval '5 s')""")
    sql("update conveyor.jobs set state = 'active', worker_id = 'dead', attempt = 1, claim = 1")
    sql(f"alter database {sql.info.dbname} set idle_session_timeout = '400ms'")
    store = sync_app.new_store(url if route == "direct" else pgbouncer(route))
    sync_app.worker(Recorder(), store=store, lease=6, poll_interval=1)  # It beats once a second.
    assert wait_for_state(queue, job, "completed").stalls == 1
    assert route != "direct" or "will retry" not in caplog.text


@pytest.mark.slow
def test_a_long_lock_leaves_no_blocked_backends_behind_a_pooler(pgbouncer, sync_app, sql, console):
    pooled = pgbouncer()
    worker = sync_app.worker(Recorder(), store=sync_app.new_store(pooled), lease=3)
    waits = """select pid, query_start from pg_stat_activity where datname = current_database()
               and wait_event_type = 'Lock' and query like '%insert into conveyor.worker_leases%'"""
    console("lock table conveyor.worker_leases")
    seen = set()

    def has_tried_three_times():
        seen.update(blocked := sql(waits))
        assert len(blocked) <= 1
        return len(seen) >= 3

    wait_for(has_tried_three_times)
    console.rollback()
    wait_for(lambda: worker.health == "ok")
    worker.close()
    with Sql.connect(pooled) as next_client:
        assert next_client("show lock_timeout") == [("0",)]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_djangos_assume_role_works_behind_pgbouncer(new_role, pgbouncer, empty_url, mode):
    login, owner = new_role(), new_role()
    with Sql.connect(empty_url, autocommit=True) as sql:
        sql(f"alter role {login} noinherit; grant {owner} to {login}")
        sql(f"alter database {sql.info.dbname} owner to {owner}")
        # Each transaction finds a session with no role, as it may on any pool of several backends.
        forgetful = "server_reset_query = reset role\nserver_reset_query_always = 1"
        pooled = pgbouncer(mode, forgetful, changed(empty_url, user=login, password="secret"))
        script = """if True:
            from conveyor_pg import Queue, Worker, migrate
            from conveyor_pg.contrib.django import get_store, get_url
            migrate(get_url(), revision="0001")
            migrate(get_url())
            queue = Queue("q", store=get_store())
            with Worker("q", lambda job: job.data + 1, store=get_store()):
                assert queue.wait_until_finished(queue.add("a", 1).id, 60) == 2
            queue.pause()"""
        manage(pooled, "shell", "-c", script, settings=EXTENDED, assume_role=owner)
        owners = """select distinct relowner::regrole::text from pg_class
                    where relnamespace = 'conveyor'::regnamespace"""
        assert sql(owners) == [(owner,)]


@pytest.mark.slow
def test_django_says_that_it_has_moved_from_psycopg2(url):
    assert "conveyor_pg.W001" in manage(url, "check")


@pytest.mark.slow
def test_a_server_with_no_md5_runs_cancels_and_reports_jobs(empty_url):
    with Sql.connect(empty_url, autocommit=True) as sql:
        channel = sql.value("select 'conveyor_pg_' || md5('other')")
        for kind in ("text", "bytea"):
            sql(f"alter function md5({kind}) rename to not_allowed")
        migrate(empty_url, schema="other")
        sql(f"listen {channel}")  # as release 0.1 does
        app, heard = App(empty_url), []
        with app.cleanup:
            store = app.new_store(schema="other")
            queue = app.queue(store=store)
            queue.watch(lambda change: heard.append(change.type))
            assert queue.cancel(queue.add("a").id)
            queue.add("b")
            app.worker(Recorder(), store=store)
            wait_for(lambda: heard == ["cancelled", "active", "completed"])
        assert list(sql.notifies(timeout=20, stop_after=1))


def test_health_says_when_the_server_refuses_a_heartbeat(sync_app, sql):
    worker = sync_app.worker(Recorder(), lease=1)
    sql("alter table conveyor.worker_leases add constraint never check (false) not valid")
    wait_for(lambda: worker.health == "refused")
    sql("alter table conveyor.worker_leases drop constraint never")
    wait_for(lambda: worker.health == "ok")
